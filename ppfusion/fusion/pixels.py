"""The signal's posterior without filters, where each pixel is a problem of its own.

A reading's likelihood depends only on its level and its drive. So the program's likelihood is
tabulated once, and each pixel takes Newton steps by lookups, whatever the size of the image.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from ppfusion.compilation.programs import compile_program
from ppfusion.fusion.config import GHOSTS, MERGE, FusionOptions
from ppfusion.fusion.merge import InvertedReadings, differentiate_likelihood, invert_responses
from ppfusion.fusion.state import FusionData, FusionState, build_likelihood, reshape_options
from ppfusion.models.fusion import OUTLIER_DENSITY

type Pixels = Float[np.ndarray, "sensor plane pixel"]

# Keeps ratios of vanishing weights finite in float32.
TINY = np.float32(1e-25)


class MergedPixels(NamedTuple):
    """The mode and the standard deviation of each cell's posterior."""

    signal: Float[np.ndarray, "plane pixel"]
    sd: Float[np.ndarray, "plane pixel"]
    is_outlier: Bool[np.ndarray, " pixel"]
    """Whether some frame more likely than not shows something else."""


@compile_program()
def _tabulate_likelihood(data: FusionData, state: FusionState) -> tuple[Any, ...]:
    """Return the inverse of the ascending levels `data.y`, each level's row, and three tables.

    A row is a level, and a column is a distance from the drive that this level implies. The
    tables hold the density over that of an outlier, the curvature, and the curvature times the
    distance at which a Newton step ends.
    """
    inverted = invert_responses(data, state)
    row_count, column_count = MERGE.likelihood_table_shape
    # Rows are spaced evenly in both level and drive. The extreme levels have rows of their own.
    level_position, drive_position = (
        (values - values[:, :1]) / (jnp.ptp(values, 1, keepdims=True) + 1e-12)
        for values in (data.y, lax.cummax(inverted.drive, 1))
    )
    position = level_position + drive_position
    position *= (row_count - 1) / position[:, -1:]
    rows = position.round().clip(1, row_count - 2).at[:, 0].set(0).at[:, -1].set(row_count - 1)
    levels, drives, precisions = (
        jax.vmap(jnp.interp, (None, 0, 0))(jnp.arange(row_count), position, values)[..., None]
        for values in (data.y, inverted.drive, inverted.precision)
    )
    companded = (2 * jnp.arange(column_count) + 1) / column_count - 1
    distances = MERGE.companding_width * companded / (1 - jnp.abs(companded)) / precisions**0.5
    drives = (drives + distances).reshape(len(levels), -1)
    table = replace(data, y=(levels + 0 * distances).reshape(drives.shape), observed=1 + 0 * drives)
    likelihood = build_likelihood(table, state, drives)
    _, slope = jax.jvp(
        lambda drive: data.curve(state.response, drive), (drives,), (1 + 0 * drives,)
    )
    curvature = slope**2 * likelihood.compute_precision(table.y)
    moment = differentiate_likelihood(table, state, drives) + curvature * distances.reshape(
        drives.shape
    )
    ratio = jnp.exp(likelihood.log_prob(table.y)) / OUTLIER_DENSITY
    return inverted, column_count * rows, ratio, curvature, moment


class PixelMerger:
    """Merges `frames`, which are NaN where missing, under the sensors in `state`."""

    def __init__(self, frames: Pixels, options: FusionOptions, state: FusionState):
        self.frames, self.outlier_rate = frames, options.outlier_rate
        flat = frames.reshape(len(frames), -1)
        low, high = np.nan_to_num([np.fmin.reduce(flat, 1), np.fmax.reduce(flat, 1)])
        self.low, self.level_step = low, (high - low + 1e-6) / (MERGE.table_size - 1)
        levels = np.linspace(low, high + 1e-6, MERGE.table_size, axis=1)
        data = FusionData.from_options(levels, reshape_options(options, levels))
        sensors = state._replace(signal=0, log_scale=0).to_initial_state(np.float32)
        inverted, row_starts, *tables = jax.device_get(_tabulate_likelihood(data, sensors))
        self.gains = (data.free_taps * sensors.kernels + data.known_taps).ravel()
        self.offsets = 0 * self.gains if data.log_exposures is None else data.log_exposures
        self.prior_precision = np.exp(-2 * sensors.cepstrum)

        def append_missing(table: np.ndarray, value: float, count: int = 1) -> np.ndarray:
            return np.pad(table, [(0, 0), (0, count)], constant_values=value)

        # A missing reading has the last level, and a row that carries no information.
        self.inverted = [append_missing(table, 0) for table in inverted]
        self.row_starts = append_missing(row_starts, tables[0].shape[1]).astype(np.intp)
        column_count = MERGE.likelihood_table_shape[1]
        self.tables = [append_missing(*pair, column_count) for pair in zip(tables, (1, 0, 0))]

    def _find_levels(self, sensor: int, readings: np.ndarray) -> Int[np.ndarray, "*cell"]:
        position = (readings - self.low[sensor]) / self.level_step[sensor] + np.float32(0.5)
        return np.asarray(np.fmin(position, MERGE.table_size).astype(np.intp))

    def invert_frames(self, frames: Float[np.ndarray, "sensor *cell"]) -> InvertedReadings:
        """Return the drive that each reading implies, for a part of the frames."""
        levels = [self._find_levels(*pair) for pair in enumerate(frames)]
        return InvertedReadings._make(
            [row.take(index) for row, index in zip(table, levels)] for table in self.inverted
        )

    def _initialize_signal(self, levels: list[np.ndarray], is_trusted: np.ndarray) -> np.ndarray:
        """Return the weighted mean of the values that the readings imply, or else their bound."""
        drives, precisions, censoring = self.inverted
        gains = self.gains[:, None] + TINY
        estimates = (drives - self.offsets[:, None]) / gains
        # Among bounds alone, this tiny weight favours the tightest.
        sides = censoring * np.sign(gains)
        bound_weights = np.exp(np.clip(2 * sides * (estimates + 4) - 50, -80, -15))
        weights = np.where(censoring == 0, precisions * gains**2, bound_weights)
        total, total_weight = np.zeros((2, *levels[0].shape), np.float32)
        for sensor, index in enumerate(levels):
            weight = weights[sensor].take(index) * is_trusted[sensor]
            total += weight * estimates[sensor].take(index)
            total_weight += weight
        return np.asarray(total / np.maximum(total_weight, 1e-37))

    def _merge_tile(self, frames: Pixels, is_moving: np.ndarray) -> MergedPixels:
        signal, sd, is_outlier = self._find_modes(frames, is_moving, ~is_moving)
        # A reading at the curve's floor has no weight in the start, so the noise of a shorter
        # exposure can make it an outlier. A start from that reading finds the mode where all agree.
        indices = np.flatnonzero(is_outlier.any(0) & ~is_moving.any(0))
        if indices.size:
            other_signal, other_sd, is_still_outlier = self._find_modes(
                frames[..., indices], is_moving[:, indices], is_outlier[:, indices]
            )
            is_consistent = ~is_still_outlier.any(0)
            indices = indices[is_consistent]
            signal[:, indices] = other_signal[:, is_consistent]
            sd[:, indices] = other_sd[:, is_consistent]
            is_outlier[:, indices] = False
        return MergedPixels(signal, sd, np.asarray(is_outlier.any(0)))

    def _find_modes(
        self, frames: Pixels, is_moving: np.ndarray, is_trusted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the modes nearest the trusted frames, their sd, and each frame's outlier mask."""
        levels = [self._find_levels(*pair) for pair in enumerate(frames)]
        signal = self._initialize_signal(levels, is_trusted)
        rates = np.where(is_moving, GHOSTS.moving_outlier_rate, self.outlier_rate or 0)
        prior_odds = (rates / (1 - rates)).astype(np.float32)
        half_width = np.float32(MERGE.likelihood_table_shape[1] / 2 - 1e-3)
        origins = [
            (self.inverted[0][sensor] - self.offsets[sensor]).take(index)
            for sensor, index in enumerate(levels)
        ]
        widths = MERGE.companding_width / np.sqrt(self.inverted[1] + TINY)
        widths = [row.take(index) for row, index in zip(widths, levels)]
        centres = [
            (row + int(half_width + 1)).take(index) for row, index in zip(self.row_starts, levels)
        ]
        for _ in range(MERGE.pointwise_iteration_count):
            precision, linear_term, inlier_precision = np.zeros((3, *signal.shape), np.float32)
            is_outlier = np.zeros(is_moving.shape, bool)
            for sensor, gain in enumerate(self.gains):
                distance = gain * signal - origins[sensor]
                column = np.floor(half_width * distance / (np.abs(distance) + widths[sensor]))
                index = centres[sensor] + column.astype(np.intp)
                ratio, curvature, moment = (table[sensor].take(index) for table in self.tables)
                moment += curvature * origins[sensor]
                weight = gain
                if self.outlier_rate is not None:
                    odds = ratio.prod(0)
                    is_outlier[sensor] = odds < prior_odds[sensor]
                    weight = gain * odds / (odds + prior_odds[sensor])
                inlier_precision += gain**2 * ~is_moving[sensor] * curvature
                precision += gain * weight * curvature
                linear_term += weight * moment
            # Between frames that disagree, all can be outliers. The step then seeks the nearest.
            prior_precision = self.prior_precision * (precision + TINY) / (inlier_precision + TINY)
            target = linear_term / (precision + np.minimum(prior_precision, self.prior_precision))
            signal += np.clip(target - signal, -MERGE.max_step_size, MERGE.max_step_size)
        return signal, (precision + self.prior_precision) ** -0.5, is_outlier

    def merge_pixels(
        self, is_moving: Bool[np.ndarray, "sensor pixel"] | None = None
    ) -> MergedPixels:
        """Return the posterior. Where `is_moving`, a frame's pixel is an outlier a priori."""
        sensor_count, plane_count, pixel_count = self.frames.shape
        if is_moving is None:
            is_moving = np.zeros((sensor_count, pixel_count), bool)
        signal, sd = np.empty((2, plane_count, pixel_count), np.float32)
        merged = MergedPixels(signal, sd, np.empty(pixel_count, bool))
        for start in range(0, pixel_count, size := MERGE.pointwise_tile_size // plane_count):
            tile = ..., slice(start, start + size)
            for target, values in zip(merged, self._merge_tile(self.frames[tile], is_moving[tile])):
                target[tile] = values
        return merged
