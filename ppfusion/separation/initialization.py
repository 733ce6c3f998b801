"""Estimates of a table's baseline, before any source is fitted."""

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import compute_svd, estimate_signal_rank
from ppfusion.separation.config import InitializationConfig

CONFIG = InitializationConfig()


def estimate_offset(y: Float[np.ndarray, "channel pixel"]) -> float:
    """Return the common level of the bins that hold only noise, or 0 if there is none."""
    num_channels, num_pixels = y.shape
    singular_values = compute_svd(y, 1).values
    rank = estimate_signal_rank(singular_values, y.shape)
    if not 0 < rank < num_channels:
        return 0.0
    degrees_of_freedom = (num_channels - rank) * (num_pixels - rank)
    noise_sd = np.sqrt(np.sum(singular_values[rank:] ** 2) / degrees_of_freedom)
    standard_error = noise_sd / np.sqrt(num_channels)
    bin_means = y.mean(0)
    offset = float(np.quantile(bin_means, CONFIG.min_offset_fraction / 2))
    is_constant = y.std(0) < 1.5 * noise_sd
    # The first window is centred on the low tail of the noise, and the second on its median.
    for _ in range(2):
        is_flat = is_constant & (np.abs(bin_means - offset) < 3 * standard_error)
        if is_flat.mean() < CONFIG.min_offset_fraction or is_flat.sum() < CONFIG.min_offset_bins:
            return 0.0
        offset = float(np.median(bin_means[is_flat]))
    if noise_sd < 1e-5:
        return 0.0
    threshold = CONFIG.offset_standard_errors + 4 / np.sqrt(is_flat.sum())
    return offset if abs(offset) > threshold * standard_error else 0.0


def estimate_baseline(
    y: Float[np.ndarray, "channel pixel"], basis: Float[np.ndarray, "term pixel"]
) -> Float[np.ndarray, "term channel"]:
    """Return the coefficients of a baseline beneath each channel's peaks, by iterated clipping."""
    pseudoinverse = np.linalg.pinv(basis.T)
    for _ in range(CONFIG.baseline_iterations):
        coefficients: np.ndarray = pseudoinverse @ y.T
        y = np.minimum(y, coefficients.T @ basis)
    return coefficients
