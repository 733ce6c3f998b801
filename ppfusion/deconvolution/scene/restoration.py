"""Draws of a fit's scene, in the program's window and in the tiles of a larger frame."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ppfusion.deconvolution.scene import sampling, sites, tiles
from ppfusion.guide import Posterior, Sites
from ppfusion.results.problem import sample_ensemble

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


def _sample_tiles(
    problem: DeconvolutionProblem, means: Sites, count: int, rng: np.random.Generator
) -> list[Sites]:
    """Return draws of the derived sites, for the instrument and the sky at their means."""
    names = "scene", "catalog_flux", "catalog_position"
    draws = [{name: means[name].copy() for name in names} for _ in range(count)]
    for tile in tiles.list_tiles(problem, means):
        data, state = tiles.restore_tile(problem, means, tile)
        nearby = tiles.find_nearby_points(problem, means, tile)
        is_owned = tiles.write_tile(problem, draws[0]["scene"], tile, data, state)[1]
        for results, draw in zip(draws, sampling.sample_states(data, state, rng)):
            points = tiles.write_tile(problem, results["scene"], tile, data, draw)[0]
            results["catalog_flux"][nearby[is_owned]] = points.flux[is_owned]
            results["catalog_position"][nearby[is_owned]] = points.position[is_owned]
    return draws


def sample_posterior(
    problem: DeconvolutionProblem, posterior: Posterior, means: Sites, count: int, seed: int
) -> Iterator[Sites]:
    """Yield joint draws of the scene and the instrument, with the guide's draws of the noise."""
    rng = np.random.default_rng(seed)
    state = problem.convert_to_state(means)
    state = replace(state, learns_mixing="mixing" not in problem.conditioned_sites)
    if problem.options.kernel_prior.signed:  # The guide's draws stand in, as taps have no roots.
        state = replace(state.fix_instrument(), learns_mixing=state.learns_mixing)
    prediction = problem.predict_frames(means, problem.window_index)
    data = tiles.weigh_cells(problem, means, problem.window_index, prediction)
    states = sampling.sample_states(data, state, rng)
    tile_draws = _sample_tiles(problem, means, count, rng) if "scene" in means else [{}] * count
    has_planes = problem.preprocessing.colour_axis is not None
    sampled_jointly = sites.convert_to_sites(state, has_planes)
    others = sample_ensemble(posterior.drop_sites(*sampled_jointly), count, seed)
    for other, draw, derived in zip(others, states, tile_draws):
        yield means | other | sites.convert_to_sites(draw, has_planes) | derived
