"""The periodic grid of a smooth field. Index i of the scene is index i % period of that grid."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Int

from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene.config import FIELD_CONFIG as CONFIG
from ppfusion.operators import ConvolutionGrid


def compute_core_shape(kernels: Kernels) -> Int[np.ndarray, " axis"]:
    """Return the length along each axis that holds `core_energy` of the squared taps."""
    lengths = []
    for axis, size in enumerate(kernels.shape[1:], 1):
        profile = np.moveaxis(kernels**2, axis, 0).reshape(size, -1).sum(1)
        fractions = np.cumsum(profile) / profile.sum()
        tail = (1 - CONFIG.core_energy) / 2
        first, last = np.searchsorted(fractions, [tail, 1 - tail])
        lengths.append(last - first + 1)
    return np.array(lengths)


def select_period(grid: ConvolutionGrid, kernels: Kernels) -> tuple[int, ...]:
    """Return a period that omits the part of the scene that only the kernels' far wings reach."""
    paddings = np.maximum(2 * compute_core_shape(kernels), CONFIG.min_padding * np.array(grid.grid))
    return tuple(
        min(scipy.fft.next_fast_len(size + math.ceil(padding), real=True), limit)
        for size, padding, limit in zip(grid.grid, paddings, grid.shape)
    )


def _split_at_periods(start: int, length: int, period: int) -> list[tuple[slice, slice]]:
    """Return the parts of an axis that lie within one period, and their slices of that period."""
    edges = [0, *range(period - start % period, length, period), length]
    return [
        (slice(low, high), slice((start + low) % period, (start + high - 1) % period + 1))
        for low, high in itertools.pairwise(edges)
    ]


def fold_values(values: np.ndarray, origin: Sequence[int], period: tuple[int, ...]) -> np.ndarray:
    """Return the periodic sum of `values`, whose last axes start at the index `origin`."""
    lead_count = values.ndim - len(period)
    folded = np.zeros(values.shape[:lead_count] + period, values.dtype)
    pieces = map(_split_at_periods, origin, values.shape[lead_count:], period)
    for pairs in itertools.product(*pieces):
        source, target = zip(*pairs)
        folded[..., *target] += values[..., *source]
    return folded


def extend_values(values: np.ndarray, origin: Sequence[int], period: tuple[int, ...]) -> np.ndarray:
    """Return one period about the centre of `values`, whose edges are repeated to fill it."""
    for axis, (start, size) in enumerate(zip(origin, period), values.ndim - len(period)):
        before = (size - values.shape[axis]) // 2
        index = (np.arange(size) - start + before) % size - before
        values = values.take(index, axis, mode="clip")
    return values


def unfold_values(values: np.ndarray, origin: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    """Return the block of `shape` that starts at the index `origin` of periodic `values`."""
    for axis, (start, size) in enumerate(zip(origin, shape), values.ndim - len(shape)):
        values = values.take(np.arange(start, start + size), axis, mode="wrap")
    return values


def convolve_values(values: np.ndarray, kernels: Kernels, is_adjoint: bool = False) -> np.ndarray:
    """Convolve periodic (channel, plane, *period) `values` with each channel's kernel."""
    period, axes = values.shape[2:], tuple(range(2, values.ndim))
    folded = fold_values(kernels[:, None].astype(values.dtype), [0] * len(period), period)
    transfer = scipy.fft.rfftn(folded, axes=axes)
    spectrum = scipy.fft.rfftn(values, axes=axes) * (transfer.conj() if is_adjoint else transfer)
    return np.asarray(scipy.fft.irfftn(spectrum, period, axes))
