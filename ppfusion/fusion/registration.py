"""Estimation of which tracks show one signal, and of the integer lags between them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Int
from scipy import fft, ndimage

from ppfusion.fusion.config import REGISTRATION
from ppfusion.preprocessing.statistics import fill_missing
from ppfusion.preprocessing.subsampling import select_window

type Lag = Int[np.ndarray, " axis"]


class LagEstimate(NamedTuple):
    """A lag, and the height of its correlation peak in standard deviations."""

    lag: Lag
    peak_score: float


def _compress_range(track: np.ndarray) -> np.ndarray:
    """Return the centred track with its extremes compressed, so that bright cells weigh less."""
    sample = track.ravel()[:: track.size // REGISTRATION.sample_count | 1]
    sample = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1, np.float32)
    median = np.median(sample)
    spread = np.abs(sample - median).mean() + 1e-6
    values = np.arcsinh((track - median) / spread)
    if values.ndim > 1:
        values = fill_missing(values, values.ndim)
    return np.asarray(np.nan_to_num(values, copy=False))


def _sample_pairs(first: np.ndarray, second: np.ndarray, cell_count: int) -> np.ndarray:
    """Return (2, cell): about `cell_count` cells that are finite in both tracks, or all if 0."""
    step = max(int((first.size / cell_count) ** (1 / first.ndim)), 1) | 1 if cell_count else 1
    index = (slice(None, None, step),) * first.ndim
    pairs = np.array([first[index].ravel(), second[index].ravel()], float)
    return pairs.compress(np.isfinite(pairs[0] + pairs[1]), 1)


def compute_correlation(first: np.ndarray, second: np.ndarray, cell_count: int = 0) -> float:
    """Return Pearson's correlation on about `cell_count` cells, or 0 if it is undefined."""
    pairs = _sample_pairs(first, second, cell_count)
    if pairs.size <= 4 or not np.ptp(pairs, axis=1).all():
        return 0.0
    first, second = pairs - pairs.mean(1, keepdims=True)
    first_norm = np.sqrt(first @ first)
    second_norm = np.sqrt(second @ second)
    return float(first @ second / first_norm / second_norm)


def compute_matched_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation after histogram matching, which undoes any increasing curve."""
    pairs = _sample_pairs(first, second, REGISTRATION.sample_count)
    ordered = np.sort(pairs)
    return max(
        compute_correlation(ordered[target][ordered[row].searchsorted(pairs[row])], pairs[target])
        for row, target in ((0, 1), (1, 0))
    )


def crop_to_overlap(
    first: np.ndarray, second: np.ndarray, lag: Lag
) -> tuple[np.ndarray, np.ndarray]:
    """Return the corresponding parts of two tracks, of which `second` is later by `lag`."""
    low = np.maximum(-lag, 0)
    end: np.ndarray = np.minimum(first.shape, np.array(second.shape) - lag)
    high = np.maximum(end, low)
    return first[*map(slice, low, high)], second[*map(slice, low + lag, high + lag)]


def _correlate_gradients(first: np.ndarray, second: np.ndarray) -> float:
    """Return the absolute correlation of the tracks' differences, on a sample."""
    step = max(round((first.size / REGISTRATION.sample_count) ** (1 / first.ndim)), 1)
    index: tuple[Any, ...] = (slice(0, -1, step),) * first.ndim
    next_index: tuple[Any, ...] = (slice(1, None, step),) * first.ndim
    first_gradient: np.ndarray = first[index] - first[next_index]
    second_gradient: np.ndarray = second[index] - second[next_index]
    return abs(compute_correlation(np.cbrt(first_gradient), np.cbrt(second_gradient)))


def _is_aligned(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the tracks' gradients correlate clearly better at lag 0 than at lag 2."""
    correlation = _correlate_gradients(*crop_to_overlap(first, second, np.zeros(first.ndim, int)))
    return correlation > 0.2 and all(
        _correlate_gradients(*crop_to_overlap(first, second, direction * step)) < 0.8 * correlation
        for direction in np.eye(first.ndim, dtype=int)
        for step in (-2, 2)
    )


def _cross_correlate(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, Lag]:
    """Return the squared whitened correlation with a window of `first`, and the window's start."""
    strides = [4 if size > 64 else 1 for size in first.shape]
    coarse = np.abs(first[*(slice(None, None, stride) for stride in strides)])
    cell_count = REGISTRATION.template_cell_count // 4**first.ndim
    window = np.array(select_window(coarse, cell_count, [1] * first.ndim)) * np.c_[strides]
    template = first[*(slice(*ends) for ends in window)]
    shape = [fft.next_fast_len(n + k, real=True) for n, k in zip(second.shape, template.shape)]
    cross_spectrum = fft.rfftn(second, shape) * fft.rfftn(template, shape).conj()
    widths = [size // 64 + 3 for size in shape]
    magnitude = ndimage.uniform_filter(np.abs(cross_spectrum), widths, mode="wrap")
    divisor = np.abs(magnitude) + 1e-4 * magnitude.mean() + 1e-30
    whitened = cross_spectrum / divisor
    return fft.irfftn(whitened, shape) ** 2, window[:, 0]


def estimate_lag(first: np.ndarray, second: np.ndarray, max_filter_lag: int) -> LagEstimate:
    """Return how much later `second` is than `first`, by whitened cross-correlation.

    Lags up to `max_filter_lag` are left to the filters, and are reported as 0.
    """
    config, zero_lag = REGISTRATION, np.zeros(first.ndim, int)

    def correlate_at(lag: Lag) -> float:
        return abs(compute_correlation(*crop_to_overlap(first, second, lag), config.sample_count))

    zero_lag_correlation = correlate_at(zero_lag)
    is_related = zero_lag_correlation > config.min_related_correlation
    if not max_filter_lag and is_related and _is_aligned(first, second):
        return LagEstimate(zero_lag, np.inf)
    differences = [np.diff(_compress_range(track), axis=-1) for track in (first, second)]
    power, start = _cross_correlate(*differences)
    width = round(config.neighbour_count ** (1 / power.ndim))
    local_power = ndimage.uniform_filter(power, width, mode="wrap")
    reference_power = np.abs(local_power) + 0.05 * power.mean() + 1e-30
    squared_score = power / reference_power
    is_significant = squared_score > config.min_peak_score**2
    peak = np.array(np.unravel_index((power * is_significant).argmax(), power.shape))
    filter_lags = np.arange(-max_filter_lag, max_filter_lag + 1)
    near = np.ix_(*((origin + filter_lags) % size for origin, size in zip(start, power.shape)))
    if is_significant[*peak] and power[near].max() < config.max_near_peak_ratio**2 * power[*peak]:
        lag = np.where(peak >= differences[1].shape, peak - power.shape, peak) - start
        if max_filter_lag or correlate_at(lag) > zero_lag_correlation:
            return LagEstimate(lag, float(squared_score[*peak] ** 0.5))
    # Few lags lie this near zero, so a lower peak among them is significant.
    peak_score = 1.4 * float(squared_score[near].max()) ** 0.5
    if is_related:
        peak_score = max(peak_score, config.min_peak_score + 1)
    return LagEstimate(zero_lag, peak_score)


def _whiten_track(track: np.ndarray) -> np.ndarray:
    """Return the track with its short-time spectrum flattened, so that no loud sound dominates."""
    window = scipy.signal.get_window("hann", REGISTRATION.cluster_width)
    transform = scipy.signal.ShortTimeFFT(window, len(window) // 2, 1)
    spectra = transform.stft(np.nan_to_num(track))
    magnitude = np.abs(spectra)
    floor = magnitude.mean(1, keepdims=True) + 0.01 * magnitude.mean() + 1e-30
    whitened = spectra / (magnitude + floor)
    return np.asarray(transform.istft(whitened, k1=len(track)), np.float32)


def estimate_reverberant_lag(first: np.ndarray, second: np.ndarray) -> LagEstimate:
    """Return the lag of two tracks whose correlation is a cluster of many low peaks."""
    config, width = REGISTRATION, REGISTRATION.cluster_width
    if min(len(first), len(second)) < 8 * width:
        return LagEstimate(np.zeros(1, int), 0.0)
    ((start, stop),) = select_window(np.abs(first), config.template_cell_count, [1])
    track, template = _whiten_track(second), _whiten_track(first[start:stop])
    power = scipy.signal.correlate(track, template, method="fft") ** 2
    # For unrelated tracks this is the expected power, up to a factor.
    expected = np.abs(scipy.signal.correlate(track**2, template**2, method="fft"))
    reference_power = expected + 0.05 * expected.max() + 1e-30
    cluster = ndimage.uniform_filter1d(power / reference_power, width)
    background = np.median(cluster[expected >= expected.max() / 2])
    centre = int(cluster.argmax())
    low = max(centre - width, 0)
    lag = low + power[low : centre + width].argmax() - (len(template) - 1) - start
    is_related = cluster[centre] > config.min_cluster_ratio * background
    return LagEstimate(np.array([lag]), np.inf if is_related else 0.0)


def _iterate_lag_estimates(
    first: np.ndarray, second: np.ndarray, max_filter_lag: int
) -> Iterator[LagEstimate]:
    """Yield estimates of how much later `second` is than `first`, the cheapest first."""
    yield estimate_lag(first, second, max_filter_lag)
    if first.ndim > 1:
        return
    yield estimate_reverberant_lag(first, second)
    # A template of `first` can lie where `second` is silent.
    if len(first) > REGISTRATION.template_cell_count:
        lag, peak_score = estimate_lag(second, first, max_filter_lag)
        yield LagEstimate(-lag, peak_score)
        lag, peak_score = estimate_reverberant_lag(second, first)
        yield LagEstimate(-lag, peak_score)


def register_tracks(tracks: dict[int, np.ndarray], max_filter_lag: int) -> dict[int, Lag]:
    """Return the lag of each channel in the largest group of related tracks."""
    groups: list[dict[int, Lag]] = []
    for channel, track in tracks.items():
        merged = {channel: np.zeros(track.ndim, int)}
        for group in list(groups):
            for other in reversed(group):
                estimates = _iterate_lag_estimates(tracks[other], track, max_filter_lag)
                threshold = REGISTRATION.min_peak_score
                if estimate := next((one for one in estimates if one.peak_score > threshold), None):
                    groups.remove(group)
                    shift = group[other] + estimate.lag - merged[channel]
                    merged = group | {member: lag + shift for member, lag in merged.items()}
                    break
        groups.append(merged)
    return dict(sorted(max(groups, key=len, default={}).items()))
