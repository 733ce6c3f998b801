"""Model-free statistics that start the fit of a scene. The evidence accepts or rejects them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from ppfusion.deconvolution.kernels import Kernel, Kernels
from ppfusion.deconvolution.scene.config import PROPOSAL_CONFIG as CONFIG
from ppfusion.deconvolution.scene_statistics import Frames, Image
from ppfusion.preprocessing.statistics import estimate_noise_sd, fill_missing


def detect_spikes(
    frames: Frames, noise_sd: Frames | float
) -> Bool[np.ndarray, "channel plane *space"]:
    """Return the small groups of cells that are sharper than any sampled blur allows."""
    axes = tuple(range(2, frames.ndim))
    filled = fill_missing(frames, len(axes))
    median = ndimage.median_filter(filled, 3, axes=axes, mode="mirror")
    height = median - ndimage.minimum_filter(median, 5, axes=axes)
    excess = filled - median
    is_spike = excess > CONFIG.spike_threshold * noise_sd
    is_spike &= excess > CONFIG.spike_sharpness * height
    for index in np.ndindex(frames.shape[:2]):
        labels, _ = ndimage.label(is_spike[index], np.ones((3,) * len(axes)))
        is_spike[index] &= (np.bincount(labels.ravel()) <= CONFIG.max_spike_size)[labels]
    return np.asarray(is_spike)


def resembles_spike(kernels: Kernels) -> bool:
    """Return whether a kernel is so sharp that `detect_spikes` could take a point for one."""
    padded = np.pad(kernels[:, None], [(0, 0)] * 2 + [(4, 4)] * (kernels.ndim - 1))
    peak = np.unravel_index(np.abs(padded).max((0, 1)).argmax(), padded.shape[2:])
    core = padded[:, :, *(slice(max(index - 8, 0), index + 9) for index in peak)]
    return bool(detect_spikes(core, 0.02 * kernels.max()).any())


def fit_lower_envelope(
    image: Image, basis: Float[np.ndarray, "term *space"]
) -> Float[np.ndarray, " term"]:
    """Return the weights of `basis` that follow the darkest parts of `image`, within the noise."""
    noise_sd = estimate_noise_sd(image, image.ndim) / 3 ** (image.ndim / 2)
    stride = image.size // 2**14 | 1
    values = ndimage.uniform_filter(fill_missing(image, image.ndim), 3).ravel()[::stride]
    design = basis.reshape(len(basis), -1)[:, ::stride].T.astype(float)
    is_dark = values <= np.quantile(values, 0.7)
    weights = np.zeros(len(basis))
    for fraction in (0.6, 0.5, 0.4, 0.3, 0.3, 0.2, 0.2, 0.2):
        weights = np.linalg.lstsq(design[is_dark], values[is_dark], rcond=1e-3)[0]
        residual = values - design @ weights
        is_dark = residual <= max(np.quantile(residual, fraction), 2 * noise_sd)
    return weights


def estimate_extended_light(frames: Frames, width: float) -> Frames:
    """Return the running median over about five times `width`, which omits points that wide."""
    axes, stride = tuple(range(2, frames.ndim)), max(round(width), 1)
    smoothed = ndimage.uniform_filter(frames, stride, axes=axes)
    coarse = ndimage.median_filter(
        smoothed[:, :, *[slice(None, None, stride)] * len(axes)], 5, axes=axes
    )
    for axis in axes:
        coarse = np.take(
            coarse,
            np.minimum(
                (np.arange(frames.shape[axis]) + stride // 2) // stride, coarse.shape[axis] - 1
            ),
            axis,
        )
    return np.asarray(ndimage.gaussian_filter(coarse, stride * 0.7, axes=axes))


class Peaks(NamedTuple):
    """The brightest compact peaks of an image."""

    position: Int[np.ndarray, "peak axis"]
    width: float
    """Their standard deviation in pixels."""


def _find_peaks(image: Image, scale: float, noise_sd: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of a band-pass filter's maxima, and their heights above the noise."""
    filtered = ndimage.gaussian_filter(image, scale) - ndimage.gaussian_filter(image, 2 * scale)
    threshold = (
        CONFIG.peak_threshold * noise_sd * min((4 * np.pi * scale**2) ** (-image.ndim / 4), 1)
    )
    is_peak = filtered == ndimage.maximum_filter(filtered, 2 * round(4 * scale) + 1)
    is_peak &= filtered > threshold
    order = np.argsort(-filtered[is_peak])[: CONFIG.peak_count]
    return np.argwhere(is_peak)[order], filtered[is_peak][order] - threshold


def _is_compact(image: Image, position: np.ndarray, radius: np.ndarray) -> bool:
    padded_index = [
        np.arange(centre - reach, centre + reach + 1).clip(0, size - 1)
        for centre, reach, size in zip(position, radius, image.shape)
    ]
    patch = image[np.ix_(*padded_index)]
    patch = patch - np.quantile(patch, 0.25)
    labels, _ = ndimage.label(patch > CONFIG.isolation_level * patch[*radius])
    region = labels == labels[*radius]
    return bool(region.sum() == region[(slice(1, -1),) * image.ndim].sum())


def find_compact_peaks(image: Image, noise_sd: float, kernel: Kernel | None = None) -> Peaks | None:
    """Return the brightest peaks, or None unless enough of them are compact to suggest points.

    Args:
        image: It has no missing cells or spikes.
        noise_sd: The noise of a dark cell.
        kernel: A known kernel. A peak that is no larger than its bright part counts as compact.
    """
    candidates = {scale: _find_peaks(image, scale, noise_sd) for scale in CONFIG.peak_scales}
    scale = max(candidates, key=lambda key: np.sum(candidates[key][1] ** 0.5))
    # A difference of Gaussians responds most to a peak that is this much wider than the first.
    width = np.sqrt(2) * scale
    radius = np.full(image.ndim, round(4.5 * width) + 2)
    if kernel is not None:
        bright_taps = np.argwhere(kernel > CONFIG.isolation_level * kernel.max())
        radius = np.maximum(radius, np.ptp(bright_taps, 0) + 2)
    smoothed = ndimage.gaussian_filter(image, scale)
    position = candidates[scale][0]
    is_compact = np.array([_is_compact(smoothed, peak, radius) for peak in position], bool)
    if not is_compact.any() or is_compact.mean() < CONFIG.min_compact_fraction:
        return None
    return Peaks(position[is_compact], float(width))
