"""NumPy operations on one kernel, whose origin is at size // 2."""

import math

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from ppfusion.deconvolution.config import KERNEL_CONFIG as CONFIG
from ppfusion.deconvolution.config import SIZE_CONFIG
from ppfusion.operators import get_central_slices
from ppfusion.preprocessing.tiling import compute_box_shape

type Kernel = Float[np.ndarray, "*taps"]
type Kernels = Float[np.ndarray, "channel *taps"]

WIDTH_PER_SD = math.sqrt(8 * math.log(2))
"""A Gaussian's full width at half maximum, over its standard deviation."""


def normalize_kernel(kernel: Kernel) -> Kernel:
    """Return the positive part of `kernel`, scaled to sum to 1."""
    kernel = np.maximum(kernel, 0) + 1e-20
    return np.asarray(kernel / kernel.sum())


def _compute_offsets(taps: tuple[int, ...]) -> Int[np.ndarray, "*taps axis"]:
    return np.asarray(np.moveaxis(np.indices(taps), 0, -1) - np.array(taps) // 2)


def create_gaussian_kernel(taps: tuple[int, ...], sd: float) -> Kernel:
    """Return an isotropic Gaussian that sums to 1. An infinite `sd` gives a uniform kernel."""
    return normalize_kernel(np.exp(-0.5 * (_compute_offsets(taps) ** 2).sum(-1) / sd**2))


def threshold_kernel(kernel: Kernel) -> Kernel:
    """Return the normalized kernel without its constant offset and its noisy taps."""
    kernel = kernel - min(np.median(kernel), CONFIG.noise_threshold * kernel.max())
    return normalize_kernel(np.where(kernel > CONFIG.noise_threshold * kernel.max(), kernel, 0))


def compute_centroid(kernel: Kernel) -> Float[np.ndarray, " axis"]:
    """Return the centroid relative to the origin."""
    return np.tensordot(threshold_kernel(kernel), _compute_offsets(kernel.shape), kernel.ndim)


def shift_kernel(kernel: Kernel, shift: np.ndarray) -> Kernel:
    """Return the normalized kernel, moved by `shift` taps with linear interpolation."""
    return normalize_kernel(ndimage.shift(kernel, shift, order=1, mode="grid-constant"))


def centre_kernel(kernel: Kernel) -> Kernel:
    """Return the kernel moved by whole taps towards a zero centroid, keeping every large tap."""
    is_large = kernel > CONFIG.truncation_threshold * kernel.max()
    offsets = _compute_offsets(kernel.shape)[is_large]
    taps = np.array(kernel.shape)
    min_shift = -(taps // 2) - offsets.min(0)
    max_shift = (taps - 1) // 2 - offsets.max(0)
    shift = np.clip(-compute_centroid(kernel).round(), min_shift, max_shift)
    return shift_kernel(kernel, shift.astype(int))


def downsample_shape(taps: tuple[int, ...], factor: float) -> tuple[int, ...]:
    """Return the odd shape that covers `taps` with pixels `factor` times as wide."""
    return tuple(int(np.ceil(width / factor - 0.5)) | 1 for width in taps)


def upsample_kernel(kernel: Kernel, taps: tuple[int, ...], factor: float) -> Kernel:
    """Return the kernel magnified about its centroid, which becomes the origin of `taps`."""
    origin = np.array(kernel.shape) // 2
    coordinates = _compute_offsets(taps) / factor + compute_centroid(kernel) + origin
    coordinates = np.moveaxis(coordinates, -1, 0)
    magnified = ndimage.map_coordinates(kernel, coordinates, order=1, mode="grid-constant")
    return normalize_kernel(magnified)


def is_truncated(kernel: Kernel) -> bool:
    """Return whether a large tap lies on the kernel's edge."""
    edge_maxima = [
        np.take(kernel, [0, -1], axis).max() for axis, size in enumerate(kernel.shape) if size > 1
    ]
    return bool(max(edge_maxima, default=0) > CONFIG.truncation_threshold * kernel.max())


def compute_width(kernel: Kernel) -> Float[np.ndarray, " axis"]:
    """Return the kernel's full width at half maximum along each axis, in pixels.

    It is the extent of the region above half the peak, with linear interpolation at its ends.
    """
    widths = []
    for axis in range(kernel.ndim):
        other_axes = tuple(other for other in range(kernel.ndim) if other != axis)
        profile = np.pad(kernel.max(other_axes) / kernel.max(), 1)
        first, last = np.flatnonzero(profile >= 0.5)[[0, -1]]
        before = (profile[first] - 0.5) / (profile[first] - profile[first - 1])
        after = (profile[last] - 0.5) / (profile[last] - profile[last + 1])
        widths.append(last - first + before + after)
    return np.array(widths)


def is_near_identity(kernel: Kernel) -> bool:
    """Return whether a block two taps wide holds nearly all of a non-negative kernel."""
    block_sums = ndimage.correlate(kernel, np.ones((2,) * kernel.ndim), mode="constant")
    return bool(block_sums.max() > CONFIG.identity_fraction * kernel.sum())


def crop_known_kernels(kernels: Kernels, space: tuple[int, ...]) -> Kernels:
    """Return the central taps that the ensemble can hold on a grid of shape `space`, normalized."""
    taps = kernels.shape[1:]
    shape = compute_box_shape(np.minimum(taps, space).tolist(), SIZE_CONFIG.max_known_tap_count)
    return np.stack(
        [kernel / kernel.sum() for kernel in kernels[:, *get_central_slices(taps, shape)]]
    )
