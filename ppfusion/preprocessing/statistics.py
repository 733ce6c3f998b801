"""Statistics and resampling of raw data, which need no model."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import ndimage

# The median of |x| for a standard Gaussian.
NORMAL_MAD = 0.6745
# The variance of the n-th difference of unit white noise, binomial(2n, n).
DIFFERENCE_VARIANCES = (1, 2, 6, 20, 70)


@dataclass(frozen=True)
class StatisticsConfig:
    """Thresholds of the estimates in this module."""

    clip_count_ratio: int = 3
    """Clipping makes the extreme value at least this many times as frequent as its neighbours."""
    min_peak_snr: float = 6
    """Well above the 99.9% quantile of pure noise, which is 3.1 standard deviations."""
    max_binning_factor: int = 4
    """Coarser bins would erase a typical kernel."""
    min_binned_size: int = 32
    """Along each axis, so that the binned image stays larger than a kernel."""


STATISTICS_CONFIG = StatisticsConfig()


def fill_missing(y: Float[np.ndarray, "*cell"], num_axes: int) -> Float[np.ndarray, "*cell"]:
    """Return `y` with each NaN replaced by the nearest value along the last `num_axes` axes.

    A slice with no value becomes 0.
    """
    y = y.copy()
    for index in np.ndindex(y.shape[:-num_axes]):
        missing = np.isnan(y[index])
        if missing.any():
            nearest = ndimage.distance_transform_edt(
                missing, return_distances=False, return_indices=True
            )
            y[index] = y[index][tuple(nearest)]
    return np.asarray(np.nan_to_num(y, copy=False))


def estimate_noise_sd(y: np.ndarray, num_axes: int) -> float:
    """Return the sd of white noise, from finite differences along the last `num_axes` axes."""
    variance_gain = 1.0
    for axis in range(-num_axes, 0):
        order = min(2 if num_axes > 1 else 4, y.shape[axis] - 1)
        y = np.diff(y, order, axis)
        variance_gain *= DIFFERENCE_VARIANCES[order]
    magnitudes = np.abs(y[np.isfinite(y)])
    return (
        float(np.median(magnitudes) / NORMAL_MAD / np.sqrt(variance_gain))
        if magnitudes.size
        else 0.0
    )


def downsample_image(image: np.ndarray, factor: float) -> np.ndarray:
    """Return `image` anti-aliased and shrunk by `factor`, with NaN where most was missing."""
    smoothed = ndimage.gaussian_filter(
        fill_missing(image, image.ndim), 0.4 * np.sqrt(factor**2 - 1)
    )
    resized, missing_fraction = (
        ndimage.zoom(layer, 1 / factor, order=1, mode="nearest", grid_mode=True)
        for layer in (smoothed, np.isnan(image).astype(image.dtype))
    )
    return np.asarray(np.where(missing_fraction > 0.5, np.nan, resized))


def bin_image(image: np.ndarray, factor: int) -> np.ndarray:
    """Return the means over blocks of width `factor`, ignoring NaN. White noise stays white."""
    image = image[tuple(slice(length - length % factor) for length in image.shape)]
    blocks = image.reshape([size for length in image.shape for size in (length // factor, factor)])
    block_axes = tuple(range(1, blocks.ndim, 2))
    counts = np.isfinite(blocks).sum(block_axes, dtype=image.dtype)
    means: np.ndarray = np.nansum(blocks, block_axes) / np.where(counts > 0, counts, np.nan)
    return means


def select_binning_factor(image: np.ndarray) -> int:
    """Return the smallest binning at which the image's peak reaches `min_peak_snr`."""
    config = STATISTICS_CONFIG
    noise_sd = estimate_noise_sd(image, image.ndim)
    factor = 1
    while factor < config.max_binning_factor:
        if min(image.shape) < config.min_binned_size * (factor + 1):
            break
        median, peak = np.nanquantile(bin_image(image, factor), [0.5, 0.999])
        if peak - median > config.min_peak_snr * noise_sd / factor ** (image.ndim / 2):
            break
        factor += 1
    return factor


def detect_clip_level(values: np.ndarray, upper: bool = True) -> float | None:
    """Return the maximum, or the minimum unless `upper`, if its frequency implies clipping."""
    extreme = (np.fmax if upper else np.fmin).reduce(values, None)
    count = np.count_nonzero(values == extreme)
    if values.dtype.kind in "iu" and upper and extreme == np.iinfo(values.dtype).max:
        return float(extreme) if count < values.size else None
    if count < STATISTICS_CONFIG.clip_count_ratio:
        return None
    others = values[(values < extreme) if upper else (values > extreme)]
    if not others.size:
        return None
    neighbour_count = min(int(count), others.size)
    if upper:
        neighbours = np.partition(others, -neighbour_count)[-neighbour_count:]
    else:
        neighbours = np.partition(others, neighbour_count - 1)[:neighbour_count]
    threshold = STATISTICS_CONFIG.clip_count_ratio * np.unique_counts(neighbours).counts.max()
    return float(extreme) if count >= threshold else None
