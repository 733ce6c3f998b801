"""The analysis before a fit: which channels take part, their placements, and their ranges."""

from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ppfusion.fusion.clocks import ClockComparison, Gap, compare_clocks, insert_gaps
from ppfusion.fusion.config import CLOCKS, SURVEY
from ppfusion.fusion.duplicate_channels import find_duplicates
from ppfusion.fusion.motion import estimate_motion, smooth_unclipped
from ppfusion.fusion.registration import (
    compute_matched_correlation,
    crop_to_overlap,
    estimate_lag,
    register_tracks,
)
from ppfusion.fusion.tracks import Placement
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.preprocessing.digitization import measure_levels


class ChannelGeometry(NamedTuple):
    """The signal's grid, and each channel's sensor and placement on it."""

    grid_shape: tuple[int, ...]
    sensor_indices: Int[np.ndarray, " channel"]
    placements: list[Placement]


class ChannelRanges(NamedTuple):
    """The standardization of the channels. The fields are as in `FusionPreprocessing`."""

    offsets: Float[np.ndarray, " channel"]
    scales: Float[np.ndarray, " channel"]
    clip_levels: Float[np.ndarray, "2 sensor"]
    censoring_limits: Float[np.ndarray, "2 sensor"]
    middle_reading: float
    quantization_sd: Float[np.ndarray, " sensor"]


def _sample_finite(values: np.ndarray) -> np.ndarray:
    """Return a regular sample. Its stride is coprime to 2 and 3, so it includes every colour."""
    values = values.ravel(order="K")[:: values.size // SURVEY.sample_count // 6 * 6 + 1]
    return values[np.isfinite(values)]


def _measure_range(sample: np.ndarray, saturation: float | None) -> list[float]:
    """Return the lower and upper clip levels, the quantization step, and the mid-range."""
    values, step, low, high = measure_levels(sample)
    high = high if saturation is None else saturation
    middle = (values[0] + values[-1]) / 2
    return [-np.inf if low is None else low, np.inf if high is None else high, step, middle]


class ChannelSurvey:
    """Finds the related, distinct channels and the lags between them.

    Args:
        planes: The data. Each channel occupies the corner that its entry of `shapes` gives.
        shapes: Each channel's spatial shape.
        sample_rates: Each channel's rate, if known.
        max_filter_lag: The largest lag that the filters can represent.
    """

    def __init__(
        self,
        planes: Shaped[np.ndarray, "channel plane *space"],
        shapes: Int[np.ndarray, "channel axis"],
        sample_rates: Float[np.ndarray, " channel"] | None,
        max_filter_lag: int,
    ):
        self.shapes = shapes
        self.channels = [values[:, *map(slice, shape)] for values, shape in zip(planes, shapes)]
        self.offsets = np.zeros(len(planes))
        self.scales = np.zeros(len(planes))
        tracks = {}
        for channel, values in enumerate(self.channels):
            sample = _sample_finite(values).astype(float)
            peak = np.abs(sample).max(initial=0)
            if peak:
                self.offsets[channel] = sample.mean()
                self.scales[channel] = peak * (sample / peak).std()
            if self.scales[channel] > 1e-12 * abs(self.offsets[channel]):
                tracks[channel] = self._standardize_grey(channel)
        self.zooms = np.ones(shapes.shape)
        if sample_rates is not None:
            self.zooms *= sample_rates.max() / sample_rates[:, None]
        elif shapes.shape[1] > 1:
            self._infer_zooms(tracks)
        self.tracks = {index: self._zoom_track(index, track) for index, track in tracks.items()}
        self.lags = register_tracks(self.tracks, max_filter_lag)
        self.duplicates = find_duplicates(self.tracks, self.lags, max_filter_lag)
        self.active_channels = [channel for channel in self.lags if channel not in self.duplicates]
        self.clock_drifts = np.zeros(len(planes))
        self.dropouts: list[tuple[int, int, int]] = []

    def _standardize_grey(self, channel: int) -> np.ndarray:
        planes = self.channels[channel]
        grey: Any = planes[0]
        if len(planes) > 1:
            grey = sum(plane / np.float32(len(planes)) for plane in planes)
        standardized = (grey - float(self.offsets[channel])) / float(self.scales[channel])
        return np.asarray(standardized, np.float32)

    def _mask_saturated(self, channel: int) -> np.ndarray:
        """Return the track with NaN where any colour is at its maximum."""
        planes = self.channels[channel]
        is_saturated = reduce(np.logical_or, planes >= _sample_finite(planes).max())
        return np.where(is_saturated, np.nan, self.tracks[channel])

    def _zoom_track(self, channel: int, track: np.ndarray) -> np.ndarray:
        zoom = self.zooms[channel]
        if (zoom == 1).all():
            return track
        shape = tuple((track.shape * zoom).round().astype(int))
        return Placement.from_zoom(zoom, np.zeros_like(zoom)).resample_track(track, shape)

    def _infer_zooms(self, tracks: dict[int, np.ndarray]) -> None:
        """Decide whether each smaller image is a crop, or the whole scene in larger pixels."""
        largest = max(tracks, key=lambda channel: tracks[channel].size, default=0)
        for channel, track in tracks.items():
            if track.shape != tracks[largest].shape:
                as_crop = estimate_lag(tracks[largest], track, 2)
                self.zooms[channel] = self.shapes[largest] / self.shapes[channel]
                as_zoom = estimate_lag(tracks[largest], self._zoom_track(channel, track), 2)
                if as_zoom.peak_score < as_crop.peak_score:
                    self.zooms[channel] = 1

    def _insert_gaps(self, channel: int, gaps: tuple[Gap, ...]) -> None:
        """Record dropouts that were found in the zoomed track, and restore its timing."""
        self.tracks[channel] = insert_gaps(self.tracks[channel], gaps)
        for gap in gaps:
            start, length = (round(value / float(self.zooms[channel, 0])) for value in gap)
            self.dropouts.append((channel, min(start, int(self.shapes[channel, 0])), length))

    def synchronize_clocks(self, sample_rate: float | None) -> None:
        """Correct the drift and dropouts of tracks, against the clock of the longest one."""
        rate, tracks = sample_rate or CLOCKS.default_sample_rate, self.tracks
        anchor = max(self.active_channels, key=lambda channel: len(tracks[channel]))
        comparisons: dict[int, ClockComparison] = {}
        for _ in range(CLOCKS.max_pass_count):
            dropout_count = len(self.dropouts)
            for channel in self.active_channels:
                if channel != anchor:
                    lag = int((self.lags[channel] - self.lags[anchor])[0])
                    comparison = compare_clocks(tracks[anchor], tracks[channel], lag, rate)
                    self._insert_gaps(anchor, comparison.first_gaps)
                    self._insert_gaps(channel, comparison.second_gaps)
                    comparisons[channel] = comparison
            if len(self.dropouts) == dropout_count:
                break
        for channel, (drift, start_lag, *_) in comparisons.items():
            if start_lag is not None and (drift or self.dropouts):
                self.clock_drifts[channel] = drift
                self.lags[channel] = self.lags[anchor] + round(start_lag / (1 + drift))

    @cached_property
    def is_bracket(self) -> bool:
        """Whether the channels are similar images that range from dark to bright."""
        if self.shapes.shape[1] == 1:
            return False
        order = sorted(self.active_channels, key=lambda channel: self.offsets[channel])
        correlations = []
        for darker, brighter in pairwise(order):
            lag = self.lags[brighter] - self.lags[darker]
            overlap = crop_to_overlap(self.tracks[darker], self.tracks[brighter], lag)
            correlations.append(compute_matched_correlation(*overlap))
        darkest, brightest = self.offsets[[order[0], order[-1]]]
        # A night scene's few lights give it a scale far above its mean, so a ratio also counts.
        is_nonnegative = _sample_finite(self.channels[order[0]]).min() >= 0
        has_ratio = is_nonnegative and brightest > SURVEY.min_brightness_ratio * darkest
        has_difference = brightest - darkest > np.median(self.scales[order]) / 2
        is_similar = min(correlations) > 0 and np.median(correlations) > 0.7
        return bool((has_ratio or has_difference) and is_similar)

    def shift_sensors(self, shifts: Int[np.ndarray, "sensor axis"]) -> None:
        """Add `shifts` to the lags of the active channels."""
        for channel, shift in zip(self.active_channels, shifts):
            self.lags[channel] = self.lags[channel] + shift

    def _register_frames(self, placements: list[Placement], lags: np.ndarray, anchor: int) -> None:
        """Refine `placements` by the motion between successive frames, outwards from `anchor`."""
        for channels in (self.active_channels, self.active_channels[::-1]):
            channels = channels[channels.index(anchor) :]
            images = (smooth_unclipped(self._mask_saturated(channel)) for channel in channels)
            for (previous, first), (channel, second) in pairwise(zip(channels, images)):
                motion = estimate_motion(first, second, lags[channel] - lags[previous])
                matrix, offset = placements[previous]
                placements[channel] = Placement(
                    motion.matrix @ matrix, motion.matrix @ offset + motion.offset
                )

    def compute_geometry(self, allow_subpixel: bool) -> ChannelGeometry:
        """Place the channels. Tracks of one size keep their grid; otherwise it covers them all."""
        active = self.active_channels
        lags = np.zeros(self.shapes.shape)
        lags[active] = [self.lags[channel] for channel in active]
        anchor = active[np.abs(lags[active] - np.median(lags[active], 0)).sum(1).argmin()]
        lags[active] -= lags[anchor]
        shapes, zooms = self.shapes.copy(), self.zooms / (1 + self.clock_drifts[:, None])
        for channel, _, length in self.dropouts:
            shapes[channel] += length
        grid_shape = shapes[anchor]
        is_uniform = not np.ptp(shapes[active], axis=0).any() and (self.zooms == 1).all()
        if not is_uniform:
            lags[active] -= lags[active].max(0)
            extent = (shapes * zooms - lags)[active].max(0)
            grid_shape = np.ceil(extent - 1e-6).astype(int)
        placements = [Placement.from_zoom(zoom, lag) for zoom, lag in zip(zooms, lags)]
        if allow_subpixel and is_uniform and len(grid_shape) == 2:
            self._register_frames(placements, lags, anchor)
        sensor_indices = np.full(len(lags), -1)
        sensor_indices[active] = range(len(active))
        for channel, duplicate in self.duplicates.items():
            matrix, offset = placements[duplicate.original]
            placements[channel] = Placement(matrix, offset + duplicate.lag / self.zooms[channel])
            sensor_indices[channel] = sensor_indices[duplicate.original]
        return ChannelGeometry(tuple(grid_shape.tolist()), sensor_indices, placements)

    def compute_ranges(
        self, is_camera: bool, saturation: float | None, shares_scale: bool
    ) -> ChannelRanges:
        """Measure units, clipping and quantization, which a camera's frames share.

        Sensors with one noise level need one unit, and so `shares_scale`.
        """
        active, offsets, scales = self.active_channels, self.offsets.copy(), self.scales.copy()
        samples = [_sample_finite(self.channels[channel]) for channel in active]
        if is_camera:
            samples = [np.concatenate([sample[:: len(samples) // 2 | 1] for sample in samples])]
            offsets[active] = samples[0].mean(dtype=float)
            scales[active] = np.ptp(samples[0].astype(float)) / 4
        elif shares_scale:
            scales[active] = np.median(scales[active])
        for channel, duplicate in self.duplicates.items():
            gain = self.scales[channel] / self.scales[duplicate.original] * duplicate.sign
            offsets[channel] += gain * (offsets - self.offsets)[duplicate.original]
            scales[channel] = gain * scales[duplicate.original]
        low, high, step, middle = np.transpose([_measure_range(row, saturation) for row in samples])
        offset, scale = offsets[active], scales[active]
        # Values within half a step of a clip level round to it. The minimum survives float32.
        inset = np.maximum(step / 2, 1e-5 * scale)
        limits = np.stack([low + inset, high - inset])
        rounding_sd = step / np.sqrt(12) / scale
        return ChannelRanges(
            offsets,
            scales,
            clip_levels=(np.stack([low, high]) - offset) / scale,
            censoring_limits=(limits - offset) / scale,
            middle_reading=float(((middle - offset) / scale)[0]),
            quantization_sd=np.maximum(rounding_sd, NOISE_FLOOR),
        )
