"""Passes for a scene of points and smooth fields.

Workers restore their block as they do for the result, with a sky of its own. They return the normal
equations of the instrument with the points eliminated, and the sums for the noise and the fluxes.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from ppfusion.chunked.blocks import Block, BlockSet, Sums, add_sums
from ppfusion.chunked.passes import replace_solution, run_passes
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.passes import noise
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.deconvolution.scene import ensemble, field_fit, periodic, point_fit, tiles
from ppfusion.deconvolution.scene.noise import compute_log_density
from ppfusion.deconvolution.scene.sites import convert_to_sites
from ppfusion.deconvolution.scene.state import SceneData, SceneState
from ppfusion.deconvolution.transform import replace_block
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import SweepResult
from ppfusion.inference.solution import Solution
from ppfusion.preprocessing.tiling import Tile
from ppfusion.results.fit import Fit
from ppfusion.results.problem import drop_derived_sites

FLUX_PRIOR_NAMES = "points.median", "points.log_sd"
UPDATED_NAMES = "kernels", "kernel_shape", "mixing", "noise_precision", *FLUX_PRIOR_NAMES


@dataclass(frozen=True)
class ScenePassConfig:
    """Tuned values of the passes."""

    tolerance: float = 2e-3
    """In nats for each cell. Faint points that come and go change the bound by less."""


CONFIG = ScenePassConfig()


def _learns_instrument(options: DeconvolutionOptions) -> bool:
    """Return whether points determine the kernels. The ensemble alone applies a user's prior."""
    defaults = DeconvolutionOptions()
    priors = options.kernel_prior, options.mixing_prior
    has_default_priors = priors == (defaults.kernel_prior, defaults.mixing_prior)
    return bool(options.num_points) and options.kernels is None and has_default_priors


def _measure_light(data: SceneData, state: SceneState) -> float:
    """Return the scene's weighted energy, to which the instrument's precision is proportional."""
    return float(np.sum(data.weight * state.predict_light(data.zero_border) ** 2, dtype=float))


def _sum_instrument(
    problem: DeconvolutionProblem, sites: Sites, data: SceneData, state: SceneState
) -> Sums:
    """Return a tile's normal equations in the gains and the kernels."""
    data = replace(data.subtract_frames(state.predict_field(data)), has_background=True)
    state = replace(
        state,
        kernel_form=problem.options.kernel_form,
        kernel_parameters=sites.get("kernel_shape", state.kernels).astype(float),
        background=np.zeros((*data.y.shape[:2], len(data.basis))),
        learns_mixing=True,
    )
    equations = point_fit.build_normal_equations(data, state, np.ones(state.kernels.shape, bool))
    return dict(zip(("curvature", "gradient"), point_fit.eliminate_scene(equations)))


def _sum_tile(
    problem: DeconvolutionProblem, sites: Sites, tile: Tile, block: Block, space: tuple[int, ...]
) -> Sums:
    """Return the statistics of the part of `tile` in the block's core. `space` is that of all."""
    data, state = tiles.restore_tile(problem, sites, tile)
    grid, model, sky = state.grid, problem.noise_model, sites["sky"][tile.input_index]
    is_owned = np.zeros(grid.scene, bool)
    is_core = np.pad(block.create_core_mask(problem.grid.grid), grid.margins, "edge")
    is_owned[tile.crop_index] = is_core[tile.output_index]
    is_counted = is_owned[grid.interior_index] & ~np.isnan(data.y)
    counted = replace(data, weight=data.weight * is_counted, clipped=data.clipped & is_counted)

    factors: list[ensemble.Factor] = []
    sums: Sums = {}
    field_mask: np.ndarray | int = 1
    leverage: np.ndarray | float = 0.0
    if state.field is not None:
        is_inside = is_owned[grid.interior_index].astype(np.float32)
        field_mask = periodic.fold_values(is_inside, state.interior_origin, state.field.period)
        remainder = data.subtract_frames(state.predict_points(data))
        leverage = field_fit.run_round(remainder, state, step_count=0).compute_leverage()
    pixels = state.points.position.round().astype(int) + np.array(grid.margins)[:, 0]
    owned = np.flatnonzero(is_owned[*pixels.clip(0, np.array(grid.scene) - 1).T])
    if owned.size:
        points = state.points.select_points(owned)
        origin = np.add(block.origin, [part.start for part in tile.input_index[1:]])
        points = points._replace(position=points.position + origin)
        sds = ensemble.compute_point_sds(data, state).select_points(owned)
        flux_prior = float(sites["points.median"]), float(sites["points.log_sd"])
        factors += ensemble.build_point_factors(points, sds, flux_prior, space, slice(None))
        sums["log_flux"] = point_fit.sum_log_flux(points)
        point_leverage = sum(values.size for values in points) / max(int(is_counted.sum()), 1)
        leverage = np.minimum(leverage + point_leverage, 0.9)
        if _learns_instrument(problem.options):
            sums |= _sum_instrument(problem, sites, counted, state)
    cell_factors, *moments = ensemble.build_cell_factors(
        replace(data, clipped=counted.clipped), state, state, slice(None), field_mask
    )
    factors += cell_factors

    def sum_log_density(
        y: np.ndarray, mask: np.ndarray, prediction: np.ndarray, sd_factor: float
    ) -> float:
        cells = y + sky, prediction + sky, sd_factor * data.noise_sd
        densities = compute_log_density(model, sites, *(values[mask] for values in cells))
        return float(densities.sum(dtype=float))

    y, mean, variance = moments
    likelihood = noise.integrate_likelihood(partial(sum_log_density, y, is_counted), mean, variance)
    # As in memory, the noise is fitted to the mode's residuals, corrected for their leverage.
    mode, is_measured = state.predict(data), is_counted & ~data.clipped
    inflated = mode + (data.y - mode) / np.sqrt(1 - leverage)
    sums |= noise.sum_noise_terms(
        partial(sum_log_density, inflated, is_measured), mode, np.zeros(()), int(is_measured.sum())
    )
    return sums | {
        **{f"term {factor.name}": factor.elbo_term for factor in factors},
        "term likelihood": likelihood - math.fsum(factor.misfit for factor in factors),
        "observed_count": is_counted.sum(),
        "light": _measure_light(counted, state),
    }


def _sum_block(
    block: Block, fitted: DeconvolutionProblem, sites: Sites, space: tuple[int, ...]
) -> Sums:
    """Return the sufficient statistics of `block`, which is part of a frame of shape `space`."""
    if np.isnan(block.values).all():
        return {}
    problem = replace_block(fitted, block.values)
    sites = problem.add_scene(sites)
    return add_sums(
        _sum_tile(problem, sites, tile, block, space) for tile in tiles.list_tiles(problem, sites)
    )


def continue_fit(start: Fit, blocks: BlockSet) -> Fit:
    """Implement `passes.continue_fit` for a problem with a scene prior."""
    problem = cast(DeconvolutionProblem, start.problem)
    model, means = problem.noise_model, drop_derived_sites(start.site_means)
    colour_axis = problem.preprocessing.colour_axis
    space = tuple(size for axis, size in enumerate(blocks.y.shape) if axis not in (0, colour_axis))
    plane = 0 if colour_axis is None else slice(None)
    prediction = problem.predict_frames(start.site_means, problem.window_index)
    window_data = tiles.weigh_cells(problem, start.site_means, problem.window_index, prediction)

    def run_pass(instrument: Sites) -> SweepResult:
        sites = means | instrument
        sums = blocks.sum_blocks(_sum_block, problem, sites, space)
        state = problem.convert_to_state(sites)
        ratio = sums["light"] / (_measure_light(window_data, state) + 1e-30)
        data = replace(window_data, weight=window_data.weight * ratio)
        factors = ensemble.build_instrument_factors(data, state, problem.options)[0]
        precision, posterior, terms = noise.update_noise(instrument, sums, blocks.y.size)
        updated = instrument | precision
        terms |= {
            name.removeprefix("term "): term
            for name, term in sums.items()
            if name.startswith("term ")
        }
        for factor in ensemble.build_background_factors(window_data, state, plane):
            terms[factor.name] = blocks.blocks.npartitions * factor.elbo_term
            terms["likelihood"] -= blocks.blocks.npartitions * factor.misfit
        for factor in factors:
            posterior |= factor.posterior
            terms[factor.name] = factor.elbo_term
            terms["likelihood"] -= factor.misfit
        if not model.is_discrete:
            terms["likelihood"] -= sums["observed_count"] * math.log(problem.scale)
        if "log_flux" in sums:
            for name, value in zip(
                FLUX_PRIOR_NAMES, point_fit.compute_flux_prior(sums["log_flux"])
            ):
                updated[name] = np.asarray(value, np.float32)
        if "curvature" in sums:
            moved = point_fit.step_instrument(state, sums["curvature"], sums["gradient"])
            moved_sites = convert_to_sites(moved, colour_axis is not None)
            updated |= {name: moved_sites[name] for name in moved_sites.keys() & instrument}
        return SweepResult(updated, terms, (sites, posterior))

    initial = {name: means[name] for name in UPDATED_NAMES if name in means}
    result = run_passes(run_pass, initial, CONFIG.tolerance * blocks.y.size)
    sites, posterior = result.last_sweep.factors
    if problem.options.num_points:
        state = problem.convert_to_state(sites).fix_instrument()
        remainder = window_data.subtract_frames(state.predict_field(window_data))
        state = point_fit.fit_points(remainder, state)[0]
        sites |= convert_to_sites(state, colour_axis is not None)
        sds = ensemble.compute_point_sds(window_data, state)
        flux_prior = float(sites["points.median"]), float(sites["points.log_sd"])
        for factor in ensemble.build_point_factors(state.points, sds, flux_prior, space, plane):
            posterior |= factor.posterior
    solution = Solution.from_result(result, posterior, problem.complete_means(sites), np.zeros(0))
    return replace_solution(start, solution, blocks.y.size / problem.y.size)
