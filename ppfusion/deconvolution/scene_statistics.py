"""Statistics of blurred frames, which settle the arguments that the user left out."""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from ppfusion.deconvolution.config import SCENE_CONFIG, SIZE_CONFIG
from ppfusion.preprocessing.statistics import estimate_noise_sd, fill_missing, select_binning_factor

SCENE_PRIORS = ("sparse", "points", "smooth")
"""The priors of non-negative scenes. The first selects among points, a smooth field, and both."""

type Image = Float[np.ndarray, "*space"]
type Frames = Float[np.ndarray, "channel plane *space"]
"""The planes of a channel are colours, which share its kernel."""


def compute_differences(
    images: Float[np.ndarray, "channel *space"],
) -> Float[np.ndarray, "channel direction ..."]:
    """Return the forward differences in each direction. Every spatial axis is shorter by one."""
    num_axes = images.ndim - 1
    current: tuple[Any, ...] = (slice(None), *[slice(-1)] * num_axes)
    following: list[tuple[Any, ...]] = [
        (*current[:axis], slice(1, None), *current[axis + 1 :]) for axis in range(1, images.ndim)
    ]
    differences: list[np.ndarray] = [images[index] - images[current] for index in following]
    return np.stack(differences, axis=1)


def estimate_background(image: Image) -> float:
    """Return the median of the pixels that lie within the noise of the lowest ones."""
    values = image[np.isfinite(image)][:: image.size // 2**20 | 1]
    if not values.size:
        return 0.0
    noise_sd = estimate_noise_sd(image, image.ndim)
    level = np.quantile(values, 0.1)
    for _ in range(10):
        upper_limit = level + 2 * noise_sd
        level = np.median(values[values <= upper_limit])
    return float(level)


def is_sparse(image: Image) -> bool:
    """Return whether `image` has thin bright features on a constant background."""
    noise_sd = estimate_noise_sd(image, image.ndim)
    image = fill_missing(image, image.ndim) - estimate_background(image)
    smoothed = ndimage.uniform_filter(image, 3)
    peak = np.quantile(smoothed, 0.99)
    tolerance = noise_sd / 3 ** (image.ndim / 2) + 0.015 * peak
    background_limit = np.quantile(smoothed, 0.02) + 3 * tolerance
    background_fraction = np.mean(smoothed <= background_limit)
    if background_fraction < SCENE_CONFIG.min_background_fraction:
        return False
    if image.ndim != 2:
        return True
    flux = np.maximum(smoothed, 0)
    extended_flux = ndimage.grey_opening(flux, SCENE_CONFIG.extended_width).sum()
    return bool(extended_flux <= SCENE_CONFIG.max_extended_flux_fraction * flux.sum())


def compute_edge_strength(image: Image, clipped: Bool[np.ndarray, "*space"]) -> Image:
    """Return how well each pixel constrains a kernel.

    That takes gradients in every direction, away from missing and clipped pixels.
    """
    filter_width = 3 * select_binning_factor(image) ** 2
    smoothed = ndimage.uniform_filter(fill_missing(image, image.ndim), filter_width)
    gradients = [
        np.abs(np.diff(smoothed, axis=axis, append=smoothed.take([-1], axis)))
        for axis in range(image.ndim)
    ]
    is_excluded = np.isnan(image) | ndimage.maximum_filter(clipped, 9)
    strength = np.prod(gradients, 0) ** (1 / image.ndim)
    return np.asarray(np.where(is_excluded, 0, strength))


def _estimate_correlation_length(image: Image) -> int:
    """Return the largest lag, over the axes, at which the gradient's autocorrelation reaches 0."""
    smoothed = ndimage.gaussian_filter(fill_missing(image, image.ndim), 0.7)
    lengths = []
    for axis in range(image.ndim):
        gradient = np.moveaxis(np.gradient(smoothed, axis=axis), axis, -1)
        by_line = scipy.signal.fftconvolve(gradient, gradient[..., ::-1], axes=-1)
        autocorrelation = by_line.reshape(-1, by_line.shape[-1]).sum(0)[gradient.shape[-1] - 1 :]
        lengths.append(int(np.argmax(autocorrelation < 0)))
    return max(lengths)


def propose_kernel_shapes(image: Image, is_photo: bool) -> list[tuple[int, ...]]:
    """Return the kernel shapes to try, smallest first."""
    widths = SIZE_CONFIG.photo_kernel_widths
    if not is_photo:
        min_width = 2.5 * _estimate_correlation_length(image)
        *smaller, largest = SIZE_CONFIG.sparse_kernel_widths
        widths = (*(width for width in smaller if width >= min_width), largest)
    shapes = [tuple(min(width, (size // 3) | 1) for size in image.shape) for width in widths]
    shapes = [taps for taps in dict.fromkeys(shapes) if np.prod(taps) <= SIZE_CONFIG.max_tap_count]
    return shapes or [(SIZE_CONFIG.fallback_kernel_width,) * image.ndim]


def detect_dead_lines(frames: Frames) -> Int[np.ndarray, "line 2"]:
    """Return the (axis, index) of each constant row or column between two that vary."""
    dead_lines = []
    for axis in (-2, -1) if frames.ndim > 3 else ():
        lines = np.moveaxis(frames, axis, 0)
        other_axes = tuple(range(1, lines.ndim))
        low: np.ndarray = np.fmin.reduce(lines, other_axes)
        high: np.ndarray = np.fmax.reduce(lines, other_axes)
        varies: np.ndarray = low < high
        is_candidate: np.ndarray = (low == high)[1:-1] & varies[:-2] & varies[2:]
        for index in np.flatnonzero(is_candidate) + 1:
            before, after = (np.abs(lines[index + side] - low[index]) for side in (-1, 1))
            contrast = np.fmax.reduce(np.minimum(before, after), None)
            value_range = np.nanmax(high) - np.nanmin(low)
            if contrast > SCENE_CONFIG.min_dead_line_contrast * value_range:
                dead_lines.append((axis, index))
    return np.array(dead_lines, int).reshape(-1, 2)
