"""The scene of frames that are larger than the program's window.

All tiles share one sky, one prior on the field, and the window's instrument and noise. Sweeps over
the tiles alternate with updates of the sky. The results are the derived sites `scene` (the smooth
field), `scene_precisions` (its prior), `sky`, `catalog_flux` and `catalog_position`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG
from ppfusion.deconvolution.scene import field_fit, periodic, point_search, proposals, refinement
from ppfusion.deconvolution.scene.config import FIELD_CONFIG, PROPOSAL_CONFIG
from ppfusion.deconvolution.scene.config import SEARCH_CONFIG as CONFIG
from ppfusion.deconvolution.scene.state import KNOWN, Points, SceneData, SceneState
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.guide import Sites
from ppfusion.models.scene import create_polynomial_basis
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.statistics import fill_missing
from ppfusion.preprocessing.tiling import Tile, generate_tiles

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem

SITE_NAMES = "scene", "scene_precisions", "sky", "catalog_flux", "catalog_position"


def weigh_cells(
    problem: DeconvolutionProblem, means: Sites, index: tuple[Any, ...], prediction: Frames | None
) -> SceneData:
    """Return `frames[index]` with the weights of the fitted noise, and none at its outliers.

    Without a `prediction`, smoothed data stand in for it, and only spikes are outliers.
    """
    y, axes = problem.frames[index], range(2, problem.frames.ndim)
    masks_spikes = not proposals.resembles_spike(problem.extract_instrument(means).kernels)
    level = prediction
    if level is None:
        level = ndimage.gaussian_filter(fill_missing(y, len(axes)), 1, axes=axes)
    noise_sd = problem.compute_frame_noise_sd(means, index, level).astype(np.float32)
    noise_sd = np.broadcast_to(noise_sd, y.shape)
    is_used = ~np.isnan(y)
    if prediction is None and masks_spikes:
        is_used &= ~proposals.detect_spikes(y, noise_sd)
    elif prediction is not None and problem.noise_model.is_robust:
        # A few photons on a dark sky are far in a Gaussian's tail, but are not an outlier.
        scale = np.maximum(noise_sd, getattr(problem.noise_model, "step", 0.0))
        is_used &= np.abs(y - prediction) < PROPOSAL_CONFIG.spike_threshold * scale
    zero_border = problem.options.zero_border and y.shape == problem.frames.shape
    clipped = problem.find_clipped(index)
    return SceneData(y, clipped, is_used * noise_sd**-2.0, noise_sd, zero_border, masks_spikes)


def list_tiles(problem: DeconvolutionProblem, means: Sites) -> list[Tile]:
    """Return the tiles that hold any data."""
    grid, kernels = problem.grid, problem.extract_instrument(means).kernels
    reach = np.minimum(np.array(grid.taps) // 2 + periodic.compute_core_shape(kernels), grid.taps)
    overlaps = (reach + FINAL_IMAGE_CONFIG.tile_overlap).tolist()
    fraction = CONFIG.tile_fraction if problem.options.num_points else 1
    tiles = generate_tiles(grid.grid, overlaps, grid.margins, fraction)
    return [tile for tile in tiles if not np.isnan(problem.frames[tile.input_index]).all()]


def _get_origin(tile: Tile) -> np.ndarray:
    return np.array([part.start for part in tile.input_index[1:]])


def _find_owned(tile: Tile, position: np.ndarray, grid: ConvolutionGrid) -> np.ndarray:
    """Return which of the whole frame's `position` belong to the tile's result."""
    low, high = np.transpose([(part.start, part.stop) for part in tile.output_index[1:]])
    pixels = position.round() + np.array(grid.margins)[:, 0]
    pixels = pixels.clip(0, np.array(grid.scene) - 1)
    return np.asarray(((pixels >= low) & (pixels < high)).all(1))


def find_nearby_points(problem: DeconvolutionProblem, sites: Sites, tile: Tile) -> np.ndarray:
    """Return the indices in the catalogue of the points whose light reaches `tile`."""
    low, high = np.transpose([(part.start, part.stop) for part in tile.input_index[1:]])
    before, after = np.transpose(problem.grid.margins)
    position = sites["catalog_position"]
    is_inside = (position >= low - before - 0.5) & (position <= high + after - 0.5)
    return np.flatnonzero(is_inside.all(1))


def restore_tile(
    problem: DeconvolutionProblem, sites: Sites, tile: Tile, is_fitted: bool = True
) -> tuple[SceneData, SceneState]:
    """Return a tile's data without the sky, and its part of the scene in `sites`."""
    kernels, mixing, _ = problem.extract_instrument(sites)
    index, shape = tile.input_index, problem.frames[tile.input_index].shape
    points = problem.get_points(sites).select_points(find_nearby_points(problem, sites, tile))
    points = points._replace(position=points.position - _get_origin(tile))
    grid, background = ConvolutionGrid(shape[2:], problem.grid.taps), np.zeros((*shape[:2], 0))
    state = SceneState(grid, KNOWN, kernels, mixing, background, points, learns_mixing=False)
    zero_border = problem.options.zero_border and shape == problem.frames.shape
    if "scene_precisions" in sites:
        scene = sites["scene"][problem.get_scene_index(index)]
        state = field_fit.restore_field(state, scene, sites["scene_precisions"], zero_border)
    sky = sites["sky"][index]
    prediction = sky + state.predict_light(zero_border) if is_fitted else None
    data = weigh_cells(problem, sites, index, prediction).subtract_frames(sky)
    data = replace(data, has_background=False, frame_cell_count=math.prod(problem.grid.grid))
    return data, state


def write_tile(
    problem: DeconvolutionProblem, scene: np.ndarray, tile: Tile, data: SceneData, state: SceneState
) -> tuple[Points, np.ndarray]:
    """Write a tile's field to `scene`. Return its points in the frame, and which ones it owns."""
    scene[tile.output_index] = state.render_field(data.zero_border)[tile.crop_index]
    points = state.points._replace(position=state.points.position + _get_origin(tile))
    return points, _find_owned(tile, points.position, problem.grid)


def _assemble_tiles(
    problem: DeconvolutionProblem, sites: Sites, fits: Iterator[tuple[Tile, SceneData, SceneState]]
) -> Sites:
    """Return `sites` with the scene of `fits`."""
    scene, catalog = np.zeros_like(sites["scene"]), problem.get_points(sites).select_points([])
    derived = {"scene": scene}
    for tile, data, state in fits:
        points, is_owned = write_tile(problem, scene, tile, data, state)
        catalog = catalog.join_points(points.select_points(is_owned))
        if state.field is not None:
            derived["scene_precisions"] = state.field.precisions
    return sites | derived | {"catalog_flux": catalog.flux, "catalog_position": catalog.position}


def _initialize_sky(problem: DeconvolutionProblem, means: Sites) -> Frames:
    """Return the frame's lower envelope, less any haze that the window's fit found in it."""
    basis = create_polynomial_basis(problem.grid.grid, problem.options.background_degree)
    weights = [
        [proposals.fit_lower_envelope(plane, basis) for plane in planes]
        for planes in problem.frames
    ]
    sky = np.tensordot(np.array(weights, np.float32), basis, 1)
    # A block of chunked data has no window of its own.
    if problem.options.smooth and not problem.window_covers_frame:
        levels = sky[problem.window_index].mean(problem.grid.axes)
        haze = np.maximum(levels - problem.extract_instrument(means).background, 0)
        sky -= problem.expand_to_space(haze)
    return sky


def _update_sky(problem: DeconvolutionProblem, sites: Sites) -> Sites:
    """Return `sites` with the sky that fits the whole frame best, given the scene."""
    prediction = problem.predict_frames(sites)
    data = weigh_cells(problem, sites, (...,), prediction)
    basis = data.basis.reshape(len(data.basis), -1)
    residual, sky = data.compute_residual(prediction), sites["sky"].copy()
    for index in np.ndindex(sky.shape[:2]):
        weighted = basis * data.weight[index].ravel()
        step = np.linalg.lstsq(weighted @ basis.T, weighted @ residual[index].ravel())[0]
        sky[index] += np.tensordot(step, data.basis, 1)
    return sites | {"sky": sky}


def _detect_points(
    problem: DeconvolutionProblem, sites: Sites, tiles: list[Tile], significances: list[float]
) -> Iterator[tuple[Tile, SceneData, SceneState]]:
    """Yield each tile's points, and append the significance of the extended light they leave."""
    for tile in tiles:
        data, state = restore_tile(problem, sites, tile, is_fitted=False)
        state = point_search.add_points(data, state)
        # Near the edges are the wings of points outside the tile, which need no field.
        widths = np.minimum(state.grid.taps, np.array(data.space) // 2) // 2
        interior = tuple(slice(width, size - width) for width, size in zip(widths, data.space))
        significances.append(refinement.measure_extended_light(data, state, interior))
        yield tile, data, state


def _start_field(
    problem: DeconvolutionProblem, sites: Sites, tile: Tile
) -> tuple[SceneData, SceneState]:
    data, state = restore_tile(problem, sites, tile, is_fitted=False)
    light = point_search.estimate_remainder(data, state) if len(state.points.flux) else None
    return data, field_fit.initialize_field(data, state, light)


def _learn_precisions(problem: DeconvolutionProblem, sites: Sites, tiles: list[Tile]) -> np.ndarray:
    """Return the field's prior in the tile with the most light. Dark cells barely affect it."""

    def measure_light(tile: Tile) -> float:
        light = (problem.frames[tile.input_index] - sites["sky"][tile.input_index]).clip(0)
        return float(np.nansum(np.log1p(light**2)))

    data, state = _start_field(problem, sites, max(tiles, key=measure_light))
    field = refinement.update_field(data, state, FIELD_CONFIG.prior_round_count, 1).field
    assert field is not None
    return field.precisions


def _fit_fields(
    problem: DeconvolutionProblem, sites: Sites, tiles: list[Tile]
) -> Iterator[tuple[Tile, SceneData, SceneState]]:
    """Yield each tile with a new field."""
    precisions, round_count = (
        _learn_precisions(problem, sites, tiles),
        FIELD_CONFIG.tile_round_count,
    )
    for tile in tiles:
        data, state = _start_field(problem, sites, tile)
        assert state.field is not None
        state = replace(state, field=state.field._replace(precisions=precisions))
        yield tile, data, refinement.update_field(data, state, round_count, round_count)


def _refine_tiles(
    problem: DeconvolutionProblem, sites: Sites, tiles: list[Tile]
) -> Iterator[tuple[Tile, SceneData, SceneState]]:
    """Yield each tile, refitted under the noise that its prediction implies."""
    round_count = FIELD_CONFIG.tile_round_count
    for tile in tiles:
        data, state = restore_tile(problem, sites, tile)
        if problem.options.num_points:
            state = refinement.reveal_points(data, state)
        if state.field is not None:
            state = refinement.update_field(data, state, round_count, round_count)
        yield tile, data, state


def add_tiled_scene(problem: DeconvolutionProblem, means: Sites) -> Sites:
    """Return `means` with the derived sites of the whole frame."""
    plane_count, options = problem.frames.shape[1], problem.options
    flux, position = Points.create_empty(plane_count, len(problem.grid.taps))
    sites = {name: value for name, value in means.items() if name not in SITE_NAMES} | {
        "scene": np.zeros((options.num_sources, plane_count, *problem.grid.scene), np.float32),
        "sky": _initialize_sky(problem, means),
        "catalog_flux": flux,
        "catalog_position": position,
    }
    tiles, has_field = list_tiles(problem, means), options.smooth
    if options.num_points:
        significances: list[float] = []
        sites = _assemble_tiles(
            problem, sites, _detect_points(problem, sites, tiles, significances)
        )
        has_field |= max(significances, default=0) > CONFIG.min_extended_significance
    if tiles and has_field and problem.preprocessing.scene_prior != "points":
        sites = _assemble_tiles(problem, sites, _fit_fields(problem, sites, tiles))
    sites = _update_sky(problem, sites)
    sites = _assemble_tiles(problem, sites, _refine_tiles(problem, sites, tiles))
    return _update_sky(problem, sites)
