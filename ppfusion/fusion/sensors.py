"""The maps between the sensors' readings and the fusion program's signal, in both directions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from ppfusion import models
from ppfusion.fusion.channels import ChannelProblem, Readings, Scene
from ppfusion.fusion.config import MERGE, FusionOptions
from ppfusion.fusion.ghosts import expand_masks, find_moved_pixels, select_stride
from ppfusion.fusion.merge import merge_readings, sample_deviation
from ppfusion.fusion.pixels import PixelMerger
from ppfusion.fusion.state import FusionData, FusionState, reshape_options
from ppfusion.fusion.windows import Ranges, select_extra_windows, select_track_length
from ppfusion.guide import Sites
from ppfusion.inference.forward import compute_prediction
from ppfusion.models.fusion import EXTRA_MARGIN
from ppfusion.models.responses import Response, SensorNoise, get_response
from ppfusion.operators import get_central_slices
from ppfusion.preprocessing.tiling import TILE_CELL_COUNT, Tile, generate_tiles


@partial(jax.jit, static_argnums=0)
def _call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _generate_filter_tiles(
    shape: tuple[int, ...], halos: Sequence[int], image_fraction: float
) -> Iterator[Tile]:
    """Yield tiles of `shape`. A track's are as long as its window, which is compiled."""
    margins = [(0, 0)] * len(shape)
    if len(shape) > 1:
        return generate_tiles(shape, halos, margins, image_fraction)
    fraction = select_track_length(shape[0]) / TILE_CELL_COUNT
    return generate_tiles(shape, halos, margins, fraction, is_exact=True)


@dataclass(frozen=True)
class SensorProblem(ChannelProblem[FusionOptions]):
    """The program sees a window of the sensors or, if they have no filters, a sample of cells."""

    # The program's input.

    def replace_subset(self, window: Ranges = (), cell_indices: np.ndarray | None = None) -> Self:
        """Return the problem whose program sees `window`, or else `cell_indices`."""
        extra_windows = select_extra_windows(self.frames, window) if window else ()
        subset = self.replace_preprocessing(
            window=window, extra_windows=extra_windows, cell_indices=cell_indices
        )
        return subset.replace_settings(options=reshape_options(self.options, subset.y))

    @cached_property
    def y(self) -> Readings:
        if self.preprocessing.cell_indices is not None:
            return self.frames.reshape(len(self.frames), -1)[:, self.preprocessing.cell_indices]
        window = self.extract_windows(self.options.margin or 0)
        return window[:, 0] if self.preprocessing.colour_axis is None else window

    @property
    def covers_grid(self) -> bool:
        """Whether the program's signal covers the whole grid."""
        is_window = self.preprocessing.cell_indices is None and not self.preprocessing.extra_windows
        return is_window and self.y.size == self.frames.size

    @property
    def is_uncensored(self) -> Bool[np.ndarray, "sensor *grid"]:
        """The cells of `y` that are neither missing nor clipped."""
        low, high = (-np.inf, np.inf) if self.options.limits is None else self.options.limits
        return np.asarray((self.y > low) & (self.y < high))

    @property
    def log_jacobian(self) -> float:
        counts = self.is_uncensored.reshape(len(self.y), -1).sum(1)
        return -float(counts @ np.log(self.preprocessing.channel_scales[self.active_channels]))

    # From readings to the signal.

    def get_kernels(self, sites: Sites) -> Float[np.ndarray, "sensor *kernel"]:
        """Return the kernels with known taps substituted. A camera's are 1."""
        kernels = sites.get("kernels", np.ones(len(self.active_channels)))
        known_taps = self.options.known_taps
        if known_taps is not None:
            kernels = np.where(np.isnan(known_taps), kernels, known_taps)
        return kernels.astype(np.float32)

    def build_state(self, sites: Sites, dtype: Any = np.float32) -> FusionState:
        """Return the solver's state for the means in `sites`."""
        return FusionState(
            signal=sites["signal"],
            kernels=self.get_kernels(sites),
            response=sites["response"],
            log_noise=sites["log_noise"],
            cepstrum=sites["cepstrum"],
            log_envelope=sites.get("log_envelope", 0),
            log_scale=np.zeros_like(sites["signal"]),
            damping_exponent=0,
        ).to_initial_state(dtype)

    def _merge_pixels(self, state: FusionState, seed: int | None) -> Sites:
        frames, shape = self.frames, self.frames.shape[2:]
        merger = PixelMerger(frames.reshape(*frames.shape[:2], -1), self.options, state)
        is_moving = None
        if self.options.outlier_rate is not None and len(shape) == 2:
            stride = select_stride(shape)
            readings = merger.invert_frames(frames[..., ::stride, ::stride])
            is_moving = expand_masks(find_moved_pixels(readings, merger.offsets), shape)
            is_moving = is_moving.reshape(len(frames), -1)
        signal, sd, is_outlier = merger.merge_pixels(is_moving)
        if seed is not None:
            signal += sd * np.random.default_rng(seed).standard_normal(sd.shape, np.float32)
        scene = {"scene": signal.reshape(frames.shape[1:])}
        return scene if is_moving is None else scene | {"moved": is_outlier.reshape(shape)}

    def merge_frames(self, sites: Sites, seed: int | None = None) -> Sites:
        """Return "scene", the signal given the sensors in `sites`, and for a bracket "moved".

        It is the posterior's mean or, with a `seed`, a draw.
        """
        frames, state = self.frames, self.build_state(sites)
        if self.preprocessing.cell_indices is not None:
            return self._merge_pixels(state, seed)
        # The kernels take the shape that they had in the fit, which is compiled already.
        options, kernel_shape = self.options, self.options.kernel_shape
        if len(kernel_shape) == 1:
            capacity = (max((options.margin or 0) - EXTRA_MARGIN, *kernel_shape),)
            kernels = np.zeros((len(frames), *capacity), np.float32)
            (taps,) = get_central_slices(capacity, kernel_shape)
            kernels[:, taps] = state.kernels
            state = state._replace(kernels=kernels)
            options = replace(options, kernel_size=capacity, known_taps=None)
        scene = np.empty(frames.shape[1:], np.float32)
        if self.preprocessing.colour_axis is None:
            frames = frames[:, 0]
        halo = MERGE.image_halo if len(kernel_shape) > 1 else MERGE.sound_halo
        halos = [size + halo for size in kernel_shape]
        tiles: Iterable[Tile] = [Tile((...,), (..., *map(slice, scene.shape[1:])), (...,))]
        # Noise that varies with position is defined on the whole grid, which is then one tile.
        if options.noise_varies != "position":
            tiles = _generate_filter_tiles(scene.shape[1:], halos, MERGE.tile_fraction)
        for index, (read, keep, write) in enumerate(tiles):
            data = FusionData.from_options(frames[read], reshape_options(options, frames))
            merged = merge_readings(data, state)
            signal = merged.state.signal
            if seed is not None:
                rng_key = jax.random.fold_in(jax.random.key(seed), index)
                signal = signal + sample_deviation(data.grid, merged.covariance, rng_key)
            scene[write] = np.asarray(signal)[keep]
        return {"scene": scene}

    def get_scene(self, sites: Sites) -> Scene | None:
        """Return the merged signal, or the program's if that covers the grid, or else None."""
        if "scene" in sites or not self.covers_grid:
            return sites.get("scene")
        signal = sites["signal"]
        planes = signal[None] if self.preprocessing.colour_axis is None else signal
        return planes[tuple(map(slice, self.frames.shape[1:]))]

    # The sensors' drives, curves and noise levels, which are results in their own right.

    @property
    def curve(self) -> Response:
        """The family of the sensors' response curves."""
        return get_response(self.options.response, self.options.curvature_sd)

    def _run_program(
        self, sites: Sites, shape: tuple[int, ...], is_linear: bool, **changes: Any
    ) -> Readings:
        """Return the program's prediction of data of `shape` or, if `is_linear`, their drives."""
        options = replace(self.options, shape=shape, **changes)
        if is_linear:
            options = replace(options, response="linear")
            sites = sites | {"response": np.zeros_like(sites["response"][:, :1])}
        return compute_prediction(models.fusion, sites, **options.to_kwargs())

    def compute_drives(self, sites: Sites) -> Readings:
        """Return the drive of each cell of `y`."""
        return self._run_program(sites, self.y.shape, is_linear=True)

    def evaluate_curves(self, sites: Sites, drives: Readings) -> Readings:
        """Return the standardized, noise-free reading at each of `drives`."""
        return np.asarray(_call_compiled(self.curve, sites["response"], drives.astype(np.float32)))

    def evaluate_noise(
        self, sites: Sites, drives: Readings, sensors: Any = slice(None)
    ) -> Readings:
        """Return the standardized noise level at each of `drives`, which belong to `sensors`."""
        noise = SensorNoise(self.options.noise_varies, self.curve.max_drive)
        least_noise = self.options.least_noise[sensors].reshape(-1, *[1] * (drives.ndim - 1))
        noise_sd = _call_compiled(noise, sites["log_noise"], drives, least_noise)
        return np.broadcast_to(noise_sd, drives.shape)

    # From the signal to readings.

    def predict_sensor(
        self, sites: Sites, sensor: int, scene: Scene, is_linear: bool = False
    ) -> Scene:
        """Return one sensor's standardized, unclipped reading of `scene`, or else its drive."""
        options, kernel_shape = self.options, self.options.kernel_shape
        sensor_sites = {
            "kernels": self.get_kernels(sites)[[sensor]],
            "response": sites["response"][[sensor % len(sites["response"])]],
        }
        log_exposures = None if options.log_exposures is None else options.log_exposures[[sensor]]
        changes = {"margin": 0, "known_taps": None, "log_exposures": log_exposures}
        halos = kernel_shape or (0,) * (scene.ndim - 1)
        margins = [(max(size - 1, 0) // 2, size // 2) for size in halos]
        interior = (..., *(slice(before, -after or None) for before, after in margins))
        readings = np.empty(scene.shape, np.float32)
        for read, keep, write in _generate_filter_tiles(scene.shape[1:], halos, 1):
            signal = np.pad(scene[read].astype(np.float32), [(0, 0), *margins], "edge")
            tile_sites = sensor_sites | {"signal": signal}
            prediction = self._run_program(tile_sites, (1, *signal.shape), is_linear, **changes)
            readings[write] = prediction[0][interior][keep]
        return readings

    def _iterate_predictions(self, sites: Sites) -> Iterator[Scene]:
        if "scene" in sites:
            for sensor in range(len(self.active_channels)):
                yield self.predict_sensor(sites, sensor, sites["scene"])
        else:
            prediction = self._run_program(sites, self.y.shape, is_linear=False)
            yield from prediction.reshape(self.frames.shape)

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        return self.convert_readings(self._iterate_predictions(sites))
