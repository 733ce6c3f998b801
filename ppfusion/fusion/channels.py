"""The maps between the user's channels and the signal's grid, which both fusion programs share."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from jaxtyping import Float

from ppfusion.fusion.clocks import insert_gaps, remove_gaps
from ppfusion.fusion.config import FusionPreprocessing
from ppfusion.fusion.tracks import Placement, drop_colour_axis, stack_tracks
from ppfusion.fusion.windows import Frames, mask_silences
from ppfusion.preprocessing.observations import Observations
from ppfusion.preprocessing.subsampling import get_window_index
from ppfusion.results.problem import Problem, ProgramOptions, Variables

type Scene = Float[np.ndarray, "plane *space"]
"""The program's signal on the whole grid."""
type Readings = Float[np.ndarray, "sensor *grid"]


@dataclass(frozen=True)
class ChannelProblem[Options: ProgramOptions](Problem[Options, FusionPreprocessing]):
    """Channels that are standardized and placed on one grid, where the program sees a part."""

    masks_interpolated_cells: ClassVar[bool] = True
    """Whether a slow sensor has only one cell of the grid for each of its samples."""
    max_draw_count = 52
    has_independent_draws = True
    runs_residual_checks = False

    @property
    def channel_scales(self) -> np.ndarray:
        return np.asarray(self.preprocessing.channel_scales)

    @property
    def planes(self) -> np.ndarray:
        """The observations as (channel, plane, *space), where planes are colours."""
        return self.observations.to_planes(self.preprocessing.colour_axis)

    def from_planes(self, values: np.ndarray) -> np.ndarray:
        """Return (channel, plane, *space) `values` with the axes of the observations."""
        return self.observations.from_planes(values, self.preprocessing.colour_axis)

    @property
    def active_channels(self) -> list[int]:
        """The channel of each sensor, as an index for arrays."""
        return list(self.preprocessing.active_channels)

    def get_placement(self, channel: int) -> Placement:
        """Return the map from the signal's grid to the samples of `channel`, gaps included."""
        matrix = self.preprocessing.placement_matrices[channel]
        return Placement(matrix, self.preprocessing.placement_offsets[channel])

    def get_channel_index(self, channel: int) -> tuple[Any, ...]:
        """Return the index of the part of `planes` that `channel` occupies."""
        return (channel, ..., *map(slice, self.preprocessing.channel_shapes[channel]))

    def _get_gaps(self, sensor: int) -> list[tuple[int, int]]:
        channel, dropouts = self.active_channels[sensor], self.preprocessing.dropouts
        return [(start, length) for index, start, length in dropouts if index == channel]

    @cached_property
    def frames(self) -> Frames:
        """The sensors' standardized readings, on the signal's grid."""
        preprocessing, planes = self.preprocessing, self.planes
        shape = tuple(preprocessing.grid_shape)
        frames = np.empty((len(self.active_channels), planes.shape[1], *shape), np.float32)
        for sensor, channel in enumerate(self.active_channels):
            offset = float(preprocessing.channel_offsets[channel])
            scale = float(preprocessing.channel_scales[channel])
            limits = preprocessing.censoring_limits[:, sensor]
            placement = self.get_placement(channel)
            for frame, plane in zip(frames[sensor], planes[self.get_channel_index(channel)]):
                values = np.subtract(plane, offset, dtype=self.observations.dtype)
                values = np.divide(values, scale, out=values).astype(np.float32, copy=False)
                values = insert_gaps(values, self._get_gaps(sensor))
                frame[...] = placement.resample_track(values, shape, limits)
                if self.masks_interpolated_cells:
                    placement.mask_interpolated_cells(frame)
        if self.observations.values.ndim == 2:
            mask_silences(frames[:, 0], preprocessing.sample_rate)
        return frames

    def extract_windows(self, gap_length: int) -> Frames:
        """Return the window of `frames`, then any extra ones, each after `gap_length` NaNs."""
        parts = [self.frames[get_window_index(self.preprocessing.window)]]
        for start, stop in self.preprocessing.extra_windows:
            gap = np.full((*self.frames.shape[:2], gap_length), np.nan, np.float32)
            parts += [gap, self.frames[..., start:stop]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)

    def replace_settings(self, **changes: Any) -> Self:
        """Return the problem with changed fields that leave `frames` as they are.

        It shares that cache, since resampling is expensive.
        """
        other = replace(self, **changes)
        vars(other)["frames"] = self.frames
        return other

    def replace_options(self, **changes: Any) -> Self:
        """Return the problem with changed fields of `options`."""
        return self.replace_settings(options=replace(self.options, **changes))

    def replace_preprocessing(self, **changes: Any) -> Self:
        """Return the problem with another subset or reference."""
        return self.replace_settings(preprocessing=replace(self.preprocessing, **changes))

    def replace_data(self, y: Any, channels: Any) -> Self:
        """Return the problem for new readings `y` of all sensors, or of those in `channels`.

        Raises:
            ValueError: `y` has no reading of any sensor.
        """
        preprocessing, tracks = self.preprocessing, stack_tracks(y)
        observations = self.observations.align_channels(tracks.y, channels)
        grid_shape = observations.to_planes(preprocessing.colour_axis).shape[2:]
        shapes = np.array([grid_shape] * len(observations.values))
        if tracks.shapes is not None and len(tracks.shapes) == len(shapes):
            shapes = drop_colour_axis(tracks.shapes, preprocessing.colour_axis)
        values = observations.values
        present = [index for index in self.active_channels if np.isfinite(values[index]).any()]
        if not present:
            raise ValueError("None of the sensors that took part in the fit has a reading.")
        fitted_shape = preprocessing.channel_shapes[self.active_channels[0]]
        if (fitted_shape != preprocessing.grid_shape).any() or np.ptp(shapes, axis=0).any():
            extents = []
            for channel in present:
                matrix, offset = self.get_placement(channel).compute_inverse()
                extents.append(matrix @ shapes[channel] + offset)
            grid_shape = tuple(np.max(extents, 0).round().astype(int).tolist())
        preprocessing = replace(
            preprocessing, channel_shapes=shapes, grid_shape=grid_shape, dropouts=()
        )
        return replace(self, observations=observations, preprocessing=preprocessing)

    def replace_block(self, block: np.ndarray) -> Self:
        """Return the problem for a (channel, *grid) `block` of chunked data."""
        dims = self.observations.dims
        observations = Observations(xr.DataArray(block, dims=dims), dims[0])
        shape = observations.to_planes(self.preprocessing.colour_axis).shape[2:]
        shapes = np.array([shape] * len(block))
        preprocessing = replace(self.preprocessing, grid_shape=shape, channel_shapes=shapes)
        return replace(self, observations=observations, preprocessing=preprocessing)

    def compute_max_shift(self) -> np.ndarray:
        """Return the largest shift of a sensor along each spatial axis, for chunked data.

        Raises:
            ValueError: The sensors differ in clock or orientation, or have dropouts.
        """
        preprocessing = self.preprocessing
        identity = np.eye(len(preprocessing.grid_shape))
        if preprocessing.dropouts or (preprocessing.placement_matrices != identity).any():
            raise ValueError(
                "Chunked sensors must share one clock and orientation, and drop no samples. "
                "Resample them first, or fuse them in memory."
            )
        return np.asarray(np.ceil(np.abs(preprocessing.placement_offsets).max(0)), int)

    def select_reference(self, ratios: Float[np.ndarray, " sensor"]) -> int:
        """Return the sensor with the highest of `ratios`, among the fastest and longest."""
        rates = self.preprocessing.placement_matrices[self.active_channels, 0, 0]
        counts = (rates > 0.99 * rates.max()) * np.isfinite(self.frames[:, 0]).sum(1)
        return int(np.argmax(np.where(counts > 0.9 * counts.max(), ratios, -np.inf)))

    def expand_to_channels(self, values: Readings, in_data_units: bool = False) -> np.ndarray:
        """Return a row of `values` for each channel, and zeros for dead or unrelated ones."""
        indices, scales = self.preprocessing.sensor_indices, self.preprocessing.channel_scales
        factors = np.where(indices >= 0, scales if in_data_units else 1.0, 0)
        return np.asarray((values[indices].T * factors).T)

    def expand_noise_sd(self, noise_sd: Float[np.ndarray, " sensor"]) -> Variables:
        """Return the result `noise_sd`. A dead or unrelated channel is all noise."""
        preprocessing = self.preprocessing
        expanded = self.expand_to_channels(noise_sd, in_data_units=True)
        values = np.where(preprocessing.sensor_indices >= 0, expanded, preprocessing.channel_scales)
        return {"noise_sd": (self.observations.dims[:1], np.abs(values))}

    def clip_readings(self, readings: Scene, sensor: int) -> Scene:
        """Return standardized `readings`, limited to the range of `sensor`."""
        low, high = self.preprocessing.clip_levels[:, sensor].tolist()
        return np.asarray(np.clip(readings, low, high))

    def convert_readings(self, rows: Iterable[Scene]) -> Float[np.ndarray, "channel *grid"]:
        """Invert `frames`, one sensor at a time. A dead or unrelated channel is its mean."""
        preprocessing = self.preprocessing
        result = np.full(self.planes.shape, np.nan, self.observations.dtype)
        for channel in np.flatnonzero(preprocessing.sensor_indices < 0).tolist():
            result[self.get_channel_index(channel)] = preprocessing.channel_offsets[channel]
        for sensor, readings in enumerate(rows):
            readings, gaps = self.clip_readings(readings, sensor), self._get_gaps(sensor)
            gap_length = sum(length for _, length in gaps)
            for channel in np.flatnonzero(preprocessing.sensor_indices == sensor).tolist():
                placement = self.get_placement(channel).compute_inverse()
                for target, plane in zip(result[self.get_channel_index(channel)], readings):
                    shape = tuple(size + gap_length for size in target.shape)
                    target[...] = remove_gaps(placement.resample_track(plane, shape), gaps)
                    target *= preprocessing.channel_scales[channel]
                    target += preprocessing.channel_offsets[channel]
        return self.from_planes(result)

    def label_readings(self, rows: Iterable[Scene]) -> xr.DataArray:
        """Return the sensors' standardized `rows` as channels on the signal's grid."""
        readings = np.stack([self.clip_readings(row, sensor) for sensor, row in enumerate(rows)])
        readings = self.expand_to_channels(readings, in_data_units=True)
        readings = self.from_planes((readings.T + self.preprocessing.channel_offsets).T)
        dims = self.observations.dims
        return xr.DataArray(readings, {dims[0]: self.observations.array[dims[0]]}, dims)

    @property
    def kernel_dims(self) -> list[Hashable]:
        """The dimensions of the result `kernels` after the channel's."""
        dims = enumerate(self.observations.grid_dims, 1)
        return [f"{dim}_offset" for axis, dim in dims if axis != self.preprocessing.colour_axis]

    def compute_geometry(self, kernels: Float[np.ndarray, "sensor *kernel"]) -> Variables:
        """Return `shift`, the placement plus the filter's centre of energy, and any `rotation`,
        `clock_drift` and `dropped_samples`."""
        preprocessing, dims = self.preprocessing, self.observations.dims[:1]
        matrices = preprocessing.placement_matrices
        zoom = 1 / np.linalg.norm(matrices, axis=2)
        centre = (np.array(preprocessing.grid_shape) - 1) / 2
        position = matrices @ centre + preprocessing.placement_offsets
        if len(centre) > 1:
            position -= (1 / zoom - 1) / 2
        energy = self.expand_to_channels(kernels).reshape(len(position), -1) ** 2 + 1e-30
        tap_lags = np.array(list(np.ndindex(kernels.shape[1:]))) - np.array(kernels.shape[1:]) // 2
        shift = position * zoom + energy @ tap_lags / energy.sum(1, keepdims=True)
        first = self.active_channels[0]
        outputs: Variables = {"shift": ((*dims, "axis"), shift - shift[first])}
        if len(centre) == 2 and matrices[:, 1, 0].any():
            sines: np.ndarray = matrices[:, 1, 0]
            cosines: np.ndarray = matrices[:, 0, 0]
            angle = np.arctan2(sines, cosines)
            outputs["rotation"] = dims, np.degrees(angle)
        if preprocessing.clock_drifts is not None:
            outputs["clock_drift"] = dims, 1e6 * preprocessing.clock_drifts
        if preprocessing.dropouts:
            channels, _, lengths = np.transpose(preprocessing.dropouts)
            counts = np.bincount(channels, lengths, len(matrices))
            outputs["dropped_samples"] = dims, counts.astype(int)
        return outputs

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        result = super().label_outputs(variables)
        preprocessing = self.preprocessing
        if "signal" in result and preprocessing.sample_rate:
            result["signal"].attrs["sample_rate"] = round(preprocessing.sample_rate)
        if "signal" in result and preprocessing.reference is not None:
            result["signal"].attrs["reference"] = self.active_channels[preprocessing.reference]
        return result
