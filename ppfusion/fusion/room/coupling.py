"""Noise that the microphones share, such as that of a fan or of a loudspeaker that hisses."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from scipy import ndimage

from ppfusion.fusion.room.config import ROOM

type Matrices = Complex[np.ndarray, "frequency sensor sensor"]
type Readings = Complex[np.ndarray, "frequency sensor frame"]


class NoiseCoupling(NamedTuple):
    """The program's parameters `noise.coupling` and `noise.marginal_ratios`."""

    whitening: Matrices
    """The identity minus the coupling. It makes the sensors' noise independent."""
    marginal_ratios: Float[np.ndarray, "frequency sensor 1"]
    """Each sensor's noise variance, over its variance given the sensors before it."""

    @classmethod
    def from_covariance(cls, covariance: Matrices) -> NoiseCoupling:
        """Return the coupling under which the noise has this `covariance`."""
        factor = np.linalg.cholesky(covariance)
        conditional_sd = factor.diagonal(0, 1, 2).real[..., None]
        whitening = conditional_sd * np.linalg.inv(factor)
        ratios = get_variances(covariance) / conditional_sd**2
        return cls(whitening.astype(np.complex64), ratios.astype(np.float32))


def get_variances(covariance: Matrices) -> Float[np.ndarray, "frequency sensor 1"]:
    """Return the diagonal of `covariance`."""
    return np.asarray(covariance.diagonal(0, 1, 2).real[..., None])


def compute_covariance(readings: Readings, weights: np.ndarray) -> Matrices:
    """Return the mean outer product under (frequency, frame) `weights`, as positive definite."""
    weights = weights / (weights.sum(1, keepdims=True) + np.float32(1e-20))
    products = (readings * weights[:, None]) @ readings.conj().mT
    jitter = ROOM.covariance_jitter * get_variances(products) + 1e-12
    return np.asarray(products + jitter * np.eye(readings.shape[1]))


def estimate_background(readings: Readings) -> tuple[Matrices, Complex[np.ndarray, "f sensor 1"]]:
    """Return the covariance of the quiet frames, and the response of what rises above them."""
    is_quiet = np.ones_like(readings[:, 0], np.float32)
    for _ in range(ROOM.background_iteration_count):
        factor = np.linalg.cholesky(compute_covariance(readings, is_quiet))
        whitened = np.linalg.inv(factor).astype(np.complex64) @ readings
        power = (whitened.real**2 + whitened.imag**2).mean(1)
        level = ndimage.uniform_filter(power, ROOM.activity_window_shape)
        threshold = np.quantile(level, ROOM.quiet_fraction, 1, keepdims=True)
        is_quiet = (level <= threshold).astype(np.float32)
    excess = np.maximum(level / (threshold + np.float32(1e-20)) - 1, 0)
    directions = np.linalg.eigh(compute_covariance(whitened, excess))[1][..., -1:]
    responses = factor @ directions
    responses /= np.linalg.norm(responses, axis=1, keepdims=True)
    return compute_covariance(readings, is_quiet), responses.astype(np.complex64)


def has_steady_interference(readings: Readings) -> bool:
    """Return whether the sensors share a steady background, with another sound rising above it."""
    _, sensor_count, frame_count = readings.shape
    if frame_count < ROOM.min_frame_count + ROOM.frames_per_regressor * sensor_count:
        return False
    covariance, responses = estimate_background(readings)
    ratios = NoiseCoupling.from_covariance(covariance).marginal_ratios
    if np.log(ratios[:, 1:]).mean() < ROOM.min_coherence:
        return False
    beamformers = np.linalg.solve(covariance, responses).conj().astype(np.complex64)
    power = np.abs(beamformers.mT @ readings)[:, 0] ** 2
    power /= np.median(power, 1, keepdims=True) + 1e-20
    level = ndimage.uniform_filter(power, ROOM.activity_window_shape)
    level = level[:, ROOM.overlap : -ROOM.overlap]
    is_burst = level > ROOM.burst_ratio * np.median(level, 1, keepdims=True)
    return bool(is_burst.mean() > ROOM.min_burst_fraction)
