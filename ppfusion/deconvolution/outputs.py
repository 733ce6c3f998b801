"""Converts the sites of a deconvolution to results in the user's axes and units."""

from typing import TYPE_CHECKING

import numpy as np

from ppfusion.deconvolution.encoding import encode_srgb
from ppfusion.deconvolution.kernels import compute_width
from ppfusion.deconvolution.scene.state import render_points
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.guide import Sites
from ppfusion.inference.alignment import compute_relative_scale, transfer_source_scale
from ppfusion.results.problem import Variables

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


def align_draw(problem: DeconvolutionProblem, draw: Sites, reference: Sites) -> Sites:
    """Return `draw` with its kernels and mixing weights at the scale of `reference`.

    A draw with a final image has no free scale, and is returned unchanged.
    """
    if "scene" in draw:
        return draw
    draw = dict(draw)
    if "kernels" in draw:
        channel_count = len(draw["kernels"])
        gains = draw["kernels"].reshape(channel_count, -1).sum(1)
        reference_gains = reference["kernels"].reshape(channel_count, -1).sum(1)
        draw["kernels"] = (draw["kernels"].T * reference_gains / gains).T
        draw["mixing"] = (draw["mixing"].T * gains / reference_gains).T
    mixing_scale = compute_relative_scale(
        problem.extract_instrument(draw).mixing.T, problem.extract_instrument(reference).mixing.T
    )
    if "sources" in draw:
        return transfer_source_scale(draw, 1 / mixing_scale)
    draw["mixing"] = draw["mixing"] / mixing_scale
    if "point_flux" in draw:
        draw["point_flux"] = draw["point_flux"] * mixing_scale[0]
    for source, scale in enumerate(mixing_scale if problem.options.smooth else ()):
        # The sign of a root is free, so its draws are averaged without it.
        draw[f"smooth_root_{source}"] = np.abs(draw[f"smooth_root_{source}"]) * abs(scale) ** 0.5
    return draw


def _compute_linear_weights(distance: np.ndarray) -> np.ndarray:
    weights: np.ndarray = 1 - abs(distance)
    return weights.clip(0)


def _compute_quadratic_weights(distance: np.ndarray) -> np.ndarray:
    """Return the quadratic B-spline, whose standard deviation is half a pixel at any position."""
    outer: np.ndarray = np.maximum(1.5 - abs(distance), 0)
    inner: np.ndarray = np.maximum(0.5 - abs(distance), 0)
    return np.asarray((outer**2 - 3 * inner**2) / 2)


def _compute_sources(
    problem: DeconvolutionProblem, sites: Sites, max_weights: np.ndarray
) -> Frames | None:
    """Return (source, plane, *space) in the data's units, or None if `sites` do not cover them."""
    scene = problem.get_scene(sites)
    if scene is None:
        return None
    grid, preprocessing = problem.grid, problem.preprocessing
    scene = scene[grid.interior_index] * problem.expand_to_space(max_weights[:, None])
    points = problem.get_points(sites)
    if len(points.flux):
        # Each point's flux is shared among the nearest pixels, which keeps its centroid.
        # In a blind fit of a stack the kernel takes up the objects' own size, which is not 0.
        has_size = len(grid.taps) > 2 and problem.options.kernels is None
        interpolate = _compute_quadratic_weights if has_size else _compute_linear_weights
        image = render_points(points, grid, problem.options.zero_border, interpolate)
        scene[0] += max_weights[0] * image[grid.interior_index]
    sources = problem.to_data_units(scene)
    if len(sources) == 1 or preprocessing.differenced:
        unmixing = np.linalg.pinv(problem.extract_instrument(sites).mixing / max_weights)
        sky = problem.expand_to_space(preprocessing.offsets) + problem.scale * problem.compute_sky(
            sites
        )
        sources += np.tensordot(unmixing, sky, 1)
    return encode_srgb(sources, preprocessing.white_level) if preprocessing.is_srgb else sources


def compute_outputs(problem: DeconvolutionProblem, sites: Sites, reference: Sites) -> Variables:
    """Return the results. Each source has its brightness in the channel that holds most of it."""
    preprocessing, colour_axis = problem.preprocessing, problem.preprocessing.colour_axis
    channel_dim, *grid_dims = problem.observations.dims
    colour_dims = [] if colour_axis is None else [grid_dims[colour_axis - 1]]
    plane = slice(None) if colour_dims else 0
    tap_dims = [f"{dim}_offset" for dim in grid_dims if dim not in colour_dims]
    kernels, mixing, background = problem.extract_instrument(sites)
    max_weights = np.abs(problem.extract_instrument(reference).mixing).max(0)

    variables: Variables = {}
    sources = _compute_sources(problem, sites, max_weights)
    if sources is not None:
        if not preprocessing.is_blur_identified and len(kernels) == 1:
            # The mean is the input, and a draw differs from it as the draw's scene does.
            observed = problem.observations.to_planes(colour_axis)
            error = sources - _compute_sources(problem, reference, max_weights)
            sources = np.where(np.isnan(problem.frames), sources, observed + error).astype(
                sources.dtype
            )
        variables["sources"] = (
            ("source", *grid_dims),
            problem.observations.from_planes(sources, colour_axis),
        )
    variables["mixing"] = (channel_dim, "source"), mixing / max_weights
    variables["kernels"] = (channel_dim, *tap_dims), kernels
    variables["kernel_width"] = (
        (channel_dim, "axis"),
        np.array([compute_width(kernel) for kernel in kernels]),
    )
    points = problem.get_points(sites)
    if sources is not None and len(points.flux) and preprocessing.is_blur_identified:
        variables["point_flux"] = (
            ("point", *colour_dims),
            problem.to_data_units(max_weights[0] * points.flux[:, plane]),
        )
        variables["point_position"] = ("point", "axis"), points.position
    if not preprocessing.differenced:
        levels = preprocessing.offsets + problem.scale * background.astype(float)
        variables["background"] = (channel_dim, *colour_dims), levels[:, plane]
    noise_sd = problem.to_data_units(problem.compute_channel_noise_sd(sites))
    if problem.noise_varies_by_channel:
        variables["noise_sd"] = (channel_dim,), noise_sd
    else:
        variables["noise_sd"] = (), np.asarray(np.median(noise_sd))
    return variables
