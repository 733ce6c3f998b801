"""Detection of channels that are copies of others, which the model would fit as noise-free."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy

from ppfusion.fusion.config import REGISTRATION, SURVEY
from ppfusion.fusion.registration import Lag, compute_correlation, crop_to_overlap
from ppfusion.preprocessing.subsampling import select_window


class Duplicate(NamedTuple):
    """A standardized channel that equals `sign` times the channel `original`, delayed by `lag`."""

    original: int
    sign: float
    lag: Lag


def _find_residual_lag(first: np.ndarray, second: np.ndarray) -> Lag:
    """Return the lag of the highest correlation between two nearly aligned tracks."""
    if first.ndim == 1:
        ranges = select_window(np.abs(first), REGISTRATION.sample_count, [1])
        window = [slice(*ends) for ends in ranges]
    else:
        window = [slice(max(size // 2 - 48, 0), size // 2 + 48) for size in first.shape]
    differences = [np.nan_to_num(np.diff(track[*window], axis=-1)) for track in (second, first)]
    correlation = np.abs(scipy.signal.correlate(*differences))
    peak = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
    return np.asarray(peak - np.array(differences[0].shape) + 1)


def find_duplicates(
    tracks: dict[int, np.ndarray], lags: dict[int, Lag], max_filter_lag: int
) -> dict[int, Duplicate]:
    """Return the duplicates among standardized `tracks` within `max_filter_lag` of `lags`."""
    tolerance = SURVEY.near_duplicate_tolerance
    candidates = []
    for original, channel in combinations(lags, 2):
        lag = lags[channel] - lags[original]
        first, second = crop_to_overlap(tracks[original], tracks[channel], lag)
        if min(first.shape) < 2:
            continue
        if max_filter_lag:
            lag = lag + _find_residual_lag(first, second)
        first, second = crop_to_overlap(tracks[original], tracks[channel], lag)
        correlation = compute_correlation(first, second, REGISTRATION.sample_count)
        if 1 - correlation**2 < tolerance:
            correlation = compute_correlation(first, second, 2**20)
        duplicate = Duplicate(original, float(np.sign(correlation)), lag)
        candidates.append((1 - correlation**2, channel, duplicate))
    threshold = SURVEY.duplicate_tolerance
    if len(lags) > 3 and max_filter_lag:
        distinct = min((value for value, _, _ in candidates if value > tolerance), default=0)
        threshold = max(threshold, min(tolerance, distinct / SURVEY.near_duplicate_ratio))
    duplicates: dict[int, Duplicate] = {}
    for unexplained, channel, duplicate in candidates:
        if unexplained < threshold and duplicate.original not in duplicates:
            duplicates.setdefault(channel, duplicate)
    return duplicates
