"""Validation of a known kernel, and its conversion from the forms in which people store one."""

from typing import Any

import numpy as np

from ppfusion.deconvolution.config import KERNEL_CONFIG as CONFIG
from ppfusion.deconvolution.kernels import Kernel, Kernels
from ppfusion.preprocessing.observations import Observations, to_numeric_array


def _extract_shell(kernel: Kernel, depth_fraction: float) -> np.ndarray:
    """Return the taps on the surface of the box that lies `depth_fraction` inside the kernel."""
    box = kernel[
        tuple(slice(depth := round(depth_fraction * size), size - depth) for size in kernel.shape)
    ]
    is_surface = np.ones(box.shape, bool)
    is_surface[tuple(slice(1, -1) if size > 2 else slice(None) for size in box.shape)] = False
    return box[is_surface]


def _estimate_offset(kernel: Kernel) -> float:
    """Return the level of a flat border, or 0. A kernel's own wings keep falling outward."""
    if max(kernel.shape) < CONFIG.min_offset_width:
        return 0.0
    border = _extract_shell(kernel, 0)
    outer, inner = float(np.median(border)), np.median(_extract_shell(kernel, 1 / 8))
    is_flat = abs(inner - outer) < CONFIG.max_border_slope * abs(outer)
    is_flat &= np.median(np.abs(border - outer)) < abs(outer) / 2
    matters = abs(outer) * kernel.size > 0.01 * abs(kernel.sum()) and outer < kernel.max() / 2
    return outer if is_flat and matters and kernel.max() > 2 * outer - kernel.min() else 0.0


def _is_centred_in_corner(kernel: Kernel) -> bool:
    """Return whether the kernel wraps around its corners, as one that is stored for an FFT does."""
    lowered = np.maximum(kernel - np.median(kernel), 0)
    wrapping_axes = []
    for axis, size in enumerate(kernel.shape):
        profile = np.moveaxis(lowered, axis, 0).reshape(size, -1).sum(1)
        if size < 5:
            continue
        if profile[size // 2] > 0.2 * profile[0]:
            return False
        # A causal kernel also starts in the corner, but has nothing at the far end.
        wrapping_axes.append(min(profile[1], profile[-1]) > 0.02 * profile[0] > 0)
    return any(wrapping_axes)


def _convert_kernel(kernel: Kernel) -> tuple[Kernel, list[str]]:
    messages = []
    if _is_centred_in_corner(kernel):
        kernel = np.fft.fftshift(kernel)
        messages.append("The kernel was centred in its corner, and was moved to size // 2.")
    if offset := _estimate_offset(kernel):
        kernel = kernel - offset
        messages.append(f"The kernel lay on an offset of {offset:.3g}, which was subtracted.")
    if abs(kernel.sum()) <= 1e-6 * np.abs(kernel).sum():
        raise ValueError("The kernel sums to zero, so it is not a blur.")
    return kernel / kernel.sum(), messages


def _trim_negligible_taps(kernels: Kernels, space: tuple[int, ...]) -> Kernels:
    """Remove equal margins of negligible taps along each axis that is longer than the data's."""
    for axis, size in enumerate(space, 1):
        width = kernels.shape[axis]
        if width > size:
            mass = np.moveaxis(np.abs(kernels), axis, 0).reshape(width, -1).sum(1)
            tails = np.cumsum(mass + mass[::-1])[: (width - 1) // 2]
            margin = int(np.sum(tails < CONFIG.negligible_mass * mass.sum()))
            kernels = np.take(kernels, range(margin, width - margin), axis)
    return np.stack([kernel / kernel.sum() for kernel in kernels])


def resolve_known_kernels(
    kernel: Any, observations: Observations, space: tuple[int, ...]
) -> tuple[Kernels, tuple[str, ...]]:
    """Return a centred kernel that sums to 1 for each channel, and a warning for each change.

    Raises:
        ValueError: `kernel` is not finite, sums to zero, or does not match the data's axes.
    """
    kernels = to_numeric_array(kernel, "The kernel").astype(float)
    if not np.isfinite(kernels).all() or not kernels.size:
        raise ValueError("The kernel is empty, or holds NaN or infinite values.")
    channel_count = len(observations.values)
    if kernels.ndim == len(space):
        kernels = kernels[None]
    elif kernels.ndim != len(space) + 1 or len(kernels) not in (1, channel_count):
        raise ValueError(
            f"The kernel has shape {kernels.shape}. It needs the {len(space)} axes of the grid "
            f"{space}, after an optional axis for the {channel_count} channel(s)."
        )
    converted, messages = zip(*map(_convert_kernel, kernels))
    kernels = _trim_negligible_taps(np.array(converted), space).astype(np.float32)
    kernels = np.repeat(kernels, channel_count // len(kernels), 0)
    return kernels, tuple(dict.fromkeys(message for group in messages for message in group))
