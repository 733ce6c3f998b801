"""Initial filters, from second-order statistics.

At each frequency, sensors that share one signal have a cross-spectral matrix of rank one, and its
leading eigenvector is their frequency response, up to a common factor. The short filters that best
align with those vectors are an eigenvector too (the subspace method of Moulines et al. 1994).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float, Int
from scipy import fft, linalg, ndimage

from ppfusion.fusion.config import INITIALIZATION

type TapMask = Bool[np.ndarray, "sensor *kernel"]
type Kernels = Float[np.ndarray, "sensor *kernel"]


class SubspaceFit(NamedTuple):
    """Filters, and the mean squared sine of their angle to the subspace."""

    error: float
    kernels: Kernels


class SignalSubspace(NamedTuple):
    """For each frequency of a coarse grid, a unit vector over the sensors and its weight."""

    vectors: Complex[np.ndarray, "*frequency sensor"]
    weight: Float[np.ndarray, "*frequency"]

    @classmethod
    def from_drives(cls, drives: np.ndarray, max_lags: tuple[int, ...]) -> SignalSubspace:
        """Estimate the subspace from centred (sensor, *planes, *space) `drives`."""
        axes = range(-len(max_lags), 0)
        spatial_shape = drives.shape[-len(max_lags) :]
        for axis, size in zip(axes, spatial_shape):
            edge_distance = np.minimum(np.arange(size), np.arange(size)[::-1])
            taper = np.sin(np.pi / 2 * np.minimum(edge_distance / 8, 1))
            drives = drives * np.expand_dims(taper, tuple(range(1, -axis))).astype(drives.dtype)
        shape = [fft.next_fast_len(size) for size in spatial_shape]
        spectra = fft.fftn(drives.reshape(len(drives), -1, *spatial_shape), shape, axes)
        width = [max(size // (8 * lag), 3) | 1 for size, lag in zip(shape, max_lags)]
        power = (np.abs(spectra) ** 2).sum((0, 1))
        spectra /= np.sqrt(ndimage.uniform_filter(power, width, mode="wrap") + 1e-9 * power.mean())
        lags = np.ix_(*(np.r_[: lag + 1, -lag:0] % size for lag, size in zip(max_lags, shape)))
        correlations = [
            fft.ifftn((spectrum * spectra.conj()).sum(1), axes=axes)[:, *lags].real
            for spectrum in spectra
        ]
        cross_spectra = np.moveaxis(fft.fftn(correlations, axes=axes), (0, 1), (-2, -1))
        values, vectors = np.linalg.eigh(cross_spectra)
        noise_power = np.abs(values[..., :-1]).mean(-1) + 1e-9 * values.max()
        noise_power = ndimage.uniform_filter(noise_power, 3, mode="wrap")
        weight = np.maximum(values[..., -1] / noise_power - 1, 1e-6)
        max_weight = INITIALIZATION.max_frequency_weight * np.median(weight)
        return cls(vectors[..., -1], np.minimum(weight, max_weight))

    def replace_kernels(self, kernels: Kernels) -> SignalSubspace:
        """Return the subspace that `kernels` span, with the same weights."""
        response = np.moveaxis(fft.fftn(kernels, self.weight.shape, range(1, kernels.ndim)), 0, -1)
        norm = np.linalg.norm(response, axis=-1, keepdims=True) + 1e-12
        return SignalSubspace(response / norm, self.weight)

    def fit_kernels(
        self, free_taps: TapMask, shifts: Int[np.ndarray, "sensor axis"] | None = None
    ) -> SubspaceFit:
        """Return the best filters on `free_taps`, with each sensor's taps delayed by `shifts`."""
        axes = range(self.weight.ndim)
        identity = np.eye(len(free_taps))
        sensor, *indices = np.nonzero(free_taps)
        if shifts is not None:
            indices = list(indices + shifts[sensor].T)
        lags = [(index[:, None] - index) % size for index, size in zip(indices, self.weight.shape)]

        def to_tap_matrix(form: np.ndarray) -> np.ndarray:
            by_lag = fft.ifftn(self.weight[..., None, None] * form, axes=axes).real
            return np.asarray(by_lag[*lags, sensor[:, None], sensor])

        complement = identity - self.vectors[..., None] * self.vectors[..., None, :].conj()
        error_matrix = to_tap_matrix(complement)
        norm_matrix = to_tap_matrix(identity)
        norm_matrix += 1e-6 * norm_matrix[0, 0] * np.eye(len(norm_matrix))
        (error,), vector = linalg.eigh(error_matrix, norm_matrix, subset_by_index=(0, 0))
        kernels = np.zeros(free_taps.shape)
        kernels[free_taps] = vector[:, 0]
        return SubspaceFit(max(float(error), 1e-12), kernels)

    def compute_relative_kernels(self, free_taps: TapMask) -> Kernels:
        """Return filters of unit total power, with zero phase in the strongest sensor."""
        reference = np.abs(self.vectors).reshape(-1, len(free_taps)).mean(0).argmax()
        response = self.vectors * np.exp(-1j * np.angle(self.vectors[..., [reference]]))
        kernels = fft.ifftn(np.moveaxis(response, -1, 0), axes=range(1, free_taps.ndim)).real
        lags = [
            (np.arange(width) - width // 2) % size
            for width, size in zip(free_taps.shape[1:], self.weight.shape)
        ]
        return np.asarray(kernels[:, *np.ix_(*lags)] * free_taps)
