"""Estimation of the clock drift and the dropped buffers of separate recorders.

Two microphones in a room have a cross-correlation of many peaks, but its shape is constant. So
each block's lag is measured by matching its whole cross-correlation to that of earlier blocks.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float
from scipy import fft, ndimage

from ppfusion.fusion.config import CLOCKS

type Track = Float[np.ndarray, " sample"]
type Gap = tuple[int, int]
"""The index at which samples were dropped, and their number."""


class ClockComparison(NamedTuple):
    """Sample i of the first track is sample (1 + drift) i + lag of the second, up to any gap."""

    drift: float = 0.0
    lag: float | None = None
    first_gaps: tuple[Gap, ...] = ()
    second_gaps: tuple[Gap, ...] = ()
    """Gaps are listed from the last to the first, so inserting one does not move the next."""


def insert_gaps(values: np.ndarray, gaps: Sequence[Gap]) -> np.ndarray:
    """Return float `values` with NaN inserted along the last axis, for one gap after another."""
    for start, length in gaps:
        values = np.insert(values, np.full(length, start), np.nan, -1)
    return values


def remove_gaps(values: np.ndarray, gaps: Sequence[Gap]) -> np.ndarray:
    """Invert `insert_gaps`."""
    for start, length in reversed(gaps):
        values = np.delete(values, slice(start, start + length), -1)
    return values


def _extract_samples(track: Track, start: int, length: int) -> Track:
    """Return `length` samples from `start`, with 0 where they are missing or outside `track`."""
    result = np.zeros(length, np.float32)
    low, high = np.clip([start, start + length], 0, len(track))
    # The edge of digital silence, whose offset is not 0, would correlate with any pulse.
    if high > low and np.ptp(track[low:high]) != 0:
        result[low - start : high - start] = np.nan_to_num(track[low:high])
    return result


class _LagTracker:
    """Follows the lag between two tracks, outwards from the block in which it is clearest."""

    def __init__(self, first: Track, second: Track, block_length: int):
        self.first, self.second, self.length = first, second, block_length
        self.window = scipy.signal.get_window(("tukey", 0.5), block_length).astype(np.float32)
        self.size = 3 * block_length
        self.phase_rates = 2j * np.pi * fft.rfftfreq(self.size)

    def _compute_cross_spectrum(self, start: int, lag: int) -> np.ndarray:
        """Return the whitened cross-spectrum of the block at `start`, relative to `lag`."""
        length = self.length
        block = np.pad(self.window * _extract_samples(self.first, start, length), length)
        context = _extract_samples(self.second, start + lag - length, self.size)
        cross = fft.rfft(context) * fft.rfft(block).conj()
        magnitude = ndimage.uniform_filter1d(np.abs(cross), CLOCKS.whitening_width)
        divisor = (np.abs(magnitude) + 1e-20) ** CLOCKS.whitening_exponent
        return np.asarray(cross / divisor)

    def _find_peak(self, spectrum: np.ndarray) -> tuple[float, float]:
        """Return the highest peak of the inverse of `spectrum`, and its height in deviations."""
        correlation = fft.irfft(spectrum, self.size)
        index = int(correlation.argmax())
        score = correlation[index] / (correlation.std() + 1e-30)
        position = float((index + self.size // 2) % self.size - self.size // 2)
        for _ in range(2):  # Newton's method on the band-limited interpolation.
            terms = self.phase_rates * spectrum * np.exp(self.phase_rates * position)
            curvature = (self.phase_rates * terms).real.sum() - 1e-30
            position -= float(np.clip(terms.real.sum() / curvature, -0.5, 0.5))
        return position, float(score)

    def _find_largest_peak(self, spectrum: np.ndarray) -> tuple[float, float]:
        """Return the same for a peak of either sign."""
        return max(self._find_peak(spectrum), self._find_peak(-spectrum), key=lambda peak: peak[1])

    def measure_lags(self, starts: np.ndarray, initial_lag: int) -> Float[np.ndarray, " block"]:
        """Return the lag of each block, or NaN where it is unclear. This sets `template`."""
        trials = np.arange(len(starts))[:: len(starts) // CLOCKS.trial_count + 1]
        peaks = [
            self._find_largest_peak(self._compute_cross_spectrum(starts[index], initial_lag))
            for index in trials
        ]
        best = int(np.argmax([score for _, score in peaks]))
        origin, origin_lag = int(trials[best]), initial_lag + round(peaks[best][0])
        self.template = self._compute_cross_spectrum(starts[origin], origin_lag)
        lags = np.full(len(starts), np.nan)
        lags[origin] = origin_lag
        for indices in (range(origin + 1, len(starts)), range(origin - 1, -1, -1)):
            recent = [origin_lag] * 3
            for index in indices:
                centre = int(np.median(recent[-3:]))
                spectrum = self._compute_cross_spectrum(starts[index], centre)
                shift, score = self._find_peak(spectrum * self.template.conj())
                if score > CLOCKS.min_peak_score:
                    lags[index] = centre + shift
                    recent.append(round(lags[index]))
                    self.template = self.template + spectrum * np.exp(self.phase_rates * shift)
        return lags

    def locate_jump(self, start: int, stop: int, lag: int, jump: int) -> int:
        """Return the index in the first track, within (start, stop), at which `lag` jumps."""
        length, reach = stop - start, CLOCKS.template_reach
        taps = np.roll(fft.irfft(self.template, self.size), reach)[: 2 * reach + 1]
        predicted = scipy.signal.oaconvolve(
            _extract_samples(self.first, start, length), taps, "same"
        )
        before, after = (
            np.cumsum(predicted * _extract_samples(self.second, start + shift, length), dtype=float)
            for shift in (lag, lag + jump)
        )
        # What the second track dropped matches at neither lag.
        resumption = np.minimum(np.arange(length) + max(-jump, 0), length - 1)
        return start + int(np.argmax(before - after[resumption]))


def _split_segments(times: np.ndarray, lags: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each run of blocks whose lags lie on one line."""
    limit = CLOCKS.max_drift
    slopes = np.diff(lags) / np.diff(times)
    slope = np.clip(np.median(slopes), -limit, limit)
    levels = ndimage.median_filter(lags - slope * times, 5, mode="mirror")
    is_inlier = np.abs(lags - slope * times - levels) < CLOCKS.min_dropout_length / 8
    indices = np.flatnonzero(is_inlier)

    def split_at_jumps(indices: np.ndarray) -> list[np.ndarray]:
        is_jump = np.abs(np.diff(levels[indices])) > CLOCKS.min_dropout_length
        return np.split(indices, np.flatnonzero(is_jump) + 1)

    runs = [run for run in split_at_jumps(indices) if len(run) >= CLOCKS.min_block_count]
    return split_at_jumps(np.concatenate(runs)) if runs else []


def _fit_lines(
    times: np.ndarray, lags: np.ndarray, segments: list[np.ndarray]
) -> tuple[float, np.ndarray, float]:
    """Return the segments' common slope if it is significant, their intercepts, and the scatter."""
    indices = np.concatenate(segments)
    membership = np.repeat(np.eye(len(segments)), list(map(len, segments)), 0)
    span = np.ptp(times[indices])
    design, targets = np.column_stack([times[indices] / span, membership]), lags[indices]
    weight = np.ones(len(indices))
    for _ in range(5):
        covariance = np.linalg.inv((design.T * weight) @ design)
        coefficients = covariance @ (design.T * weight) @ targets
        residuals = targets - design @ coefficients
        scatter = 1.5 * np.median(np.abs(residuals)) + 1e-6
        weight = 1 / (1 + (residuals / scatter / 2) ** 2)
    threshold = CLOCKS.min_drift_score * scatter * covariance[0, 0] ** 0.5
    if abs(coefficients[0]) > max(threshold, CLOCKS.min_displacement):
        return coefficients[0] / span, coefficients[1:], scatter
    medians: list[float] = [float(np.median(lags[segment])) for segment in segments]
    return 0.0, np.array(medians), scatter


def compare_clocks(first: Track, second: Track, lag: int, sample_rate: float) -> ClockComparison:
    """Compare two standardized tracks of one nominal rate. `second` is later by about `lag`."""
    length = fft.next_fast_len(round(CLOCKS.block_seconds * sample_rate), real=True)
    low, high = max(-lag, 0), min(len(first), len(second) - lag) - length
    starts = np.arange(low, high, max(length // 2, (high - low) // CLOCKS.max_block_count))
    if len(starts) < 2 * CLOCKS.min_block_count:
        return ClockComparison()
    tracker = _LagTracker(first, second, length)
    lags = tracker.measure_lags(starts, lag)
    times, lags = starts[np.isfinite(lags)] + length // 2, lags[np.isfinite(lags)]
    segments = _split_segments(times, lags) if len(lags) >= 2 * CLOCKS.min_block_count else []
    if 2 * sum(map(len, segments)) <= len(lags):
        return ClockComparison()
    drift, intercepts, scatter = _fit_lines(times, lags, segments)
    if scatter > CLOCKS.max_scatter or abs(drift) > CLOCKS.max_drift:
        return ClockComparison()
    # A lag that returns to an earlier value after a short excursion is a second talker's.
    distances = np.abs(np.subtract.outer(intercepts, intercepts))
    has_return = np.triu(distances < CLOCKS.min_dropout_length, 1).any()
    if has_return and distances.max() < CLOCKS.max_acoustic_seconds * sample_rate:
        return ClockComparison(drift, intercepts[np.argmax(list(map(len, segments)))])
    first_gaps: list[Gap] = []
    second_gaps: list[Gap] = []
    for (before, after), (level, next_level) in zip(pairwise(segments), pairwise(intercepts)):
        start, stop = times[before[-1]] - length // 2, times[after[0]] + length // 2
        jump, local_lag = round(next_level - level), round(level + drift * (start + stop) / 2)
        index = tracker.locate_jump(max(start + min(jump, 0), 0), stop, local_lag, jump)
        if jump > 0:
            first_gaps.insert(0, (int(index), jump))
        else:
            second_gaps.insert(0, (max(int(index) + local_lag, 0), -jump))
    return ClockComparison(drift, intercepts[0], tuple(first_gaps), tuple(second_gaps))
