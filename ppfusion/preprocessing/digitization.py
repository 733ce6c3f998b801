"""Detection of the quantization step and the clipping limits of an instrument's readings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppfusion.preprocessing.statistics import detect_clip_level


@dataclass(frozen=True)
class DigitizationConfig:
    """Tuned values of the detection."""

    sample_size: int = 2**16
    """Readings are examined on about this many cells."""
    min_repeat_count: int = 4
    """Data are quantized only if each level occurs this often on average."""
    min_level_count: int = 16
    """With fewer levels, a pile-up at an extreme is part of the signal and not clipping."""


CONFIG = DigitizationConfig()


class Digitization(NamedTuple):
    """The quantization step, or 0; and the (low, high) limits at which readings clip, or None."""

    step: float
    limits: tuple[float, float] | None

    def standardize_levels(self, scale: float, offset: float = 0.0) -> Digitization:
        """Return the same for (data - offset) / scale."""
        if self.limits is None:
            return Digitization(self.step / scale, None)
        low, high = ((limit - offset) / scale for limit in self.limits)
        return Digitization(self.step / scale, (low, high))


class Levels(NamedTuple):
    """The sorted distinct readings, their step or 0, and the extremes at which they pile up."""

    values: np.ndarray
    step: float
    low: float | None
    high: float | None


def measure_levels(sample: np.ndarray) -> Levels:
    """Return the levels of a flat `sample` of finite readings."""
    values, step = np.unique(sample).astype(float), 0.0
    if len(values) > 2 and CONFIG.min_repeat_count * len(values) < sample.size:
        gaps = np.diff(values)
        multiples = gaps / gaps.min()
        if np.median(np.abs(multiples - multiples.round())) < 0.05:
            step = float(gaps.min())
    return Levels(values, step, detect_clip_level(sample, upper=False), detect_clip_level(sample))


def detect_digitization(values: np.ndarray) -> Digitization:
    """Return the step and limits that the histogram of `values` shows."""
    sample = values.flat[:: values.size // CONFIG.sample_size | 1]
    sample = sample[np.isfinite(sample)].astype(float)
    if not sample.size:
        return Digitization(0.0, None)
    levels, step, low, high = measure_levels(sample)
    if len(levels) < CONFIG.min_level_count:
        return Digitization(step, None)
    if step and levels[0] == 0:  # Zero counts pile up without being clipped.
        low = None
    if low is None and high is None:
        return Digitization(step, None)
    # A limit lies half a step inward, and far enough that rounding to float32 keeps its readings.
    margin = max(step / 2, 1e-6 * np.abs(levels).max())
    inactive_limit = 1e6 * np.abs(levels).max()
    lower_limit = float(-inactive_limit if low is None else low + margin)
    upper_limit = float(inactive_limit if high is None else high - margin)
    return Digitization(step, (lower_limit, upper_limit))
