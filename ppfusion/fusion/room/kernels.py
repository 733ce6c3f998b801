"""Long filters whose outer taps shrink by empirical Bayes (Roweis, section III)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from scipy import fft, linalg

from ppfusion.fusion.room.config import ROOM

type Taps = Float[np.ndarray, " tap"]

# Keeps the scale of a tap that the data do not need within the range of float32.
MIN_TAP_VARIANCE = 1e-12


class KernelFactor(NamedTuple):
    """One kernel's mean-field factor, and the variance of its prior."""

    mean: Taps
    variance: Taps
    prior_variance: Taps


def _sum_over_frequencies(values: Complex[np.ndarray, " frequency"]) -> Taps:
    """Return 2 Re sum(values exp(i w lag)) at each lag from 0."""
    weighted = values.astype(complex)
    weighted[[0, -1]] *= 2
    return np.asarray(2 * (len(values) - 1) * fft.irfft(weighted))


def factorize_precision(precision: Float[np.ndarray, " frequency"], prior_variance: Taps) -> Taps:
    """Return the upper Cholesky factor of the taps' precision, given that of their response."""
    matrix = linalg.circulant(_sum_over_frequencies(precision))
    matrix[np.diag_indices_from(matrix)] += 1 / prior_variance + 1e-10 * matrix[0, 0]
    return np.asarray(linalg.cholesky(matrix, overwrite_a=True, check_finite=False))


def fit_kernel(
    precision: Float[np.ndarray, " frequency"], linear_term: Complex[np.ndarray, " frequency"]
) -> KernelFactor:
    """Fit taps to a response H with log likelihood 2 Re(conj(H) linear_term) - precision |H|^2.

    Taps at similar distances on one side of the origin share a prior variance, which MacKay's rule
    sets to their power over the number of them that the data determine.
    """
    tap_count = 2 * (len(precision) - 1)
    lags = np.arange(tap_count) - tap_count // 2
    levels = np.sign(lags) * np.round(np.log1p(np.abs(lags)) / np.log(ROOM.lag_group_ratio))
    groups = np.unique(levels, return_inverse=True)[1]
    gradient = fft.fftshift(_sum_over_frequencies(linear_term))
    group_sizes = np.bincount(groups)
    variances = 1 / group_sizes
    for iteration in range(ROOM.shrinkage_iteration_count + 1):
        factor = factorize_precision(precision, variances[groups])
        mean = linalg.cho_solve((factor, False), gradient, check_finite=False)
        if iteration < ROOM.shrinkage_iteration_count:
            ratios = tap_count * np.outer(variances, precision)
            determined = group_sizes * (ratios / (1 + ratios)).mean(1)
            variances = np.bincount(groups, mean**2) / (determined + 1e-9) + MIN_TAP_VARIANCE
    prior_variance = variances[groups]
    return KernelFactor(mean, 1 / (2 * precision.sum() + 1 / prior_variance), prior_variance)
