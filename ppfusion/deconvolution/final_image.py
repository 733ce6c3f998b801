"""Adds the image of independent pixels or of a photograph, restored tile by tile, to the means."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from ppfusion.deconvolution.admm import ADMMData, restore_lamps, restore_scene
from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG as CONFIG
from ppfusion.deconvolution.kernels import Kernels
from ppfusion.distributions.reading import STUDENT_T_DF
from ppfusion.guide import Sites
from ppfusion.preprocessing.statistics import fill_missing
from ppfusion.preprocessing.tiling import generate_tiles

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem

type Scene = Float[np.ndarray, "source plane *scene"]
type TileSolver = Callable[[ADMMData, Kernels, int, tuple[Any, ...]], Array]
"""From a tile's data, the kernels, the tile's number and its index in the frames, to its scene."""


def compute_weights(problem: DeconvolutionProblem, sites: Sites, index: tuple[Any, ...]) -> Any:
    """Return the precision of each cell of `frames[index]`, relative to that of a typical cell."""
    prediction = None
    if problem.noise_model.varies_by_cell:
        frames = problem.frames[index]
        axes = range(2, frames.ndim)
        prediction = scipy.ndimage.gaussian_filter(fill_missing(frames, len(axes)), 1, axes=axes)
    noise_sd = problem.compute_frame_noise_sd(sites, index, prediction)
    weights = (problem.compute_typical_noise_sd(sites) + 1e-9) ** 2 / (noise_sd + 1e-9) ** 2
    return weights * sites["outliers"][index] if "outliers" in sites else weights


def solve_tiles(problem: DeconvolutionProblem, sites: Sites, solve_tile: TileSolver) -> Scene:
    """Return the assembled results of `solve_tile`, on the scale of the program's sources.

    In a tile, each source is scaled so that its largest mixing weight is 1.
    """
    kernels, mixing, background = problem.extract_instrument(sites)
    kernels = kernels.astype(np.float32)
    grid = problem.grid
    noise_sd = problem.compute_effective_noise_sd(sites)
    max_weights = np.abs(mixing).max(0)
    overlaps = [width + CONFIG.tile_overlap for width in grid.taps]
    tiles = list(generate_tiles(grid.grid, overlaps, grid.margins))
    scene = np.empty((len(max_weights), problem.frames.shape[1], *grid.scene), np.float32)
    for tile_number, (read_index, keep_index, write_index) in enumerate(tiles):
        data = ADMMData.from_frames(
            problem.frames[read_index] - problem.expand_to_space(background),
            problem.find_clipped(read_index),
            grid.taps,
            mixing / max_weights,
            noise_sd,
            problem.preprocessing.differenced,
            zero_border=problem.options.zero_border and len(tiles) == 1,
            weights=compute_weights(problem, sites, read_index),
            source_scales=max_weights,
        )
        tile_scene = solve_tile(data, kernels, tile_number, read_index)
        scene[write_index] = np.asarray(tile_scene)[keep_index]
    scene /= problem.expand_to_space(max_weights[:, None])
    return scene


def add_scene(problem: DeconvolutionProblem, means: Sites) -> Sites:
    """Return `means` with the final image `scene` and, for robust noise, the weights `outliers`."""
    pieces = problem.get_source_pieces(means)

    def restore_tile(data: ADMMData, kernels: Kernels, _: int, index: tuple[Any, ...]) -> Array:
        has_highlights = problem.preprocessing.is_srgb and len(kernels) == 1 and data.clipped.any()
        if not has_highlights:
            scene: Array = restore_scene(data, kernels, pieces)
            return scene
        glare = data.grid.embed_values(problem.find_glare(index), data.grid.frame)
        scene = restore_scene(replace(data, weight=data.weight * ~glare), kernels, pieces)
        scene = restore_lamps(data, jax.device_put(kernels), scene, jax.device_put(glare))
        return scene

    means = means | {"scene": solve_tiles(problem, means, restore_tile)}
    if problem.allows_outliers and not problem.noise_model.is_discrete:
        for _ in range(CONFIG.reweighting_count):
            residuals = np.nan_to_num(problem.frames - problem.predict_frames(means))
            residuals = residuals / problem.compute_effective_noise_sd(means)
            means["outliers"] = np.asarray(STUDENT_T_DF / (STUDENT_T_DF + residuals**2), np.float32)
            means["scene"] = solve_tiles(problem, means, restore_tile)
    return means
