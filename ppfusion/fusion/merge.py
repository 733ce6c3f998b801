"""The signal's posterior, given the sensors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppfusion.compilation.programs import compile_program
from ppfusion.fusion.config import MERGE
from ppfusion.fusion.newton import NewtonSystem
from ppfusion.fusion.state import (
    FusionData,
    FusionState,
    Linearization,
    SignalCovariance,
    build_likelihood,
    compute_innovations,
    compute_prior_gain,
    fit_signal_covariance,
    get_drive_offsets,
    update_envelope,
)
from ppfusion.inference.coordinate_ascent import ArrayLeaf, enable_high_precision
from ppfusion.models.responses import broadcast_per_sensor
from ppfusion.operators import PeriodicGrid


class InvertedReadings(NamedTuple):
    """The drive that each reading implies."""

    drive: ArrayLeaf
    precision: ArrayLeaf
    censoring: ArrayLeaf
    """1 where `drive` is only a lower bound, -1 where it is an upper bound, and else 0."""


def invert_responses(data: FusionData, state: FusionState) -> InvertedReadings:
    """Map each reading back through its sensor's response curve, by a lookup table."""
    sensor_count, dtype, size = len(data.y), data.y.dtype, MERGE.table_size

    def expand_to_grid(values: Array) -> Array:
        return broadcast_per_sensor(values, data.y)

    drives = data.curve.max_drive * jnp.linspace(-1, 1, size, dtype=dtype)
    drives += jnp.zeros((sensor_count, 1), dtype)
    values, slopes = jax.jvp(
        lambda drive: data.curve(state.response, drive), (drives,), (1 + 0 * drives,)
    )
    grid_axes = range(1, data.y.ndim)
    low = data.y.min(grid_axes)
    span = jnp.ptp(data.y, grid_axes) + 1e-6
    levels = low[:, None] + span[:, None] * jnp.linspace(0, 1, size, dtype=dtype)
    position = (data.y - expand_to_grid(low)) * expand_to_grid((size - 1) / span) + 0.5
    row_starts = size * jnp.arange(sensor_count, dtype=jnp.int32)
    index = position.astype(jnp.int32) + expand_to_grid(row_starts)

    varies_with_position = data.noise.varies == "position"
    noise_sd: Any = 1
    if not varies_with_position:
        noise_sd = data.noise(state.log_noise, drives, data.least_noise.reshape(-1, 1))
    min_slope = jnp.minimum(noise_sd / MERGE.max_drive_sd, slopes.max(1, keepdims=True) / 3)
    is_informative = slopes > min_slope
    lowest = jnp.where(is_informative, drives, jnp.inf).min(1, keepdims=True)
    highest = jnp.where(is_informative, drives, -jnp.inf).max(1, keepdims=True)
    drives = jnp.clip(drives, lowest, highest)
    slopes = jnp.maximum(slopes, noise_sd / MERGE.max_drive_sd / 2)

    def look_up(column: Array) -> Array:
        table = jax.vmap(jnp.interp)(levels, values, column)
        return table.ravel().at[index].get(mode="promise_in_bounds")

    drive = look_up(drives)
    precision = look_up((slopes / noise_sd) ** 2)
    if varies_with_position:
        precision /= data.noise(state.log_noise, drive, data.least_noise) ** 2
    is_above = drive >= expand_to_grid(highest[:, 0])
    saturation = is_above.astype(dtype) - (drive <= expand_to_grid(lowest[:, 0]))
    if data.log_exposures is not None:
        toe_index = is_informative.argmax(1, keepdims=True)
        toe_value = jnp.take_along_axis(values, toe_index, 1)[:, 0]
        toe_slope = jnp.take_along_axis(slopes, toe_index, 1)[:, 0]
        extrapolation = (data.y - expand_to_grid(toe_value)) / expand_to_grid(toe_slope)
        drive += jnp.clip(extrapolation, -MERGE.toe_length, 0)
    censoring = jnp.sign(saturation + 2 * data.censoring) * data.observed
    return InvertedReadings(drive, precision * data.observed, censoring)


class MergedSignal(NamedTuple):
    """The signal's posterior, given the sensors."""

    state: FusionState
    """Holds the signal's mean, its envelope and the log of its scale."""
    covariance: SignalCovariance


def differentiate_likelihood(data: FusionData, state: FusionState, drive: Array) -> Array:
    """Return the gradient of each cell's log likelihood in its `drive`."""
    _, gradient = jax.jvp(
        lambda value: build_likelihood(data, state, value).log_prob(data.y),
        (drive,),
        (jnp.ones_like(drive),),
    )
    return jnp.asarray(gradient)


@compile_program()
def _merge_from_zero(data: FusionData, state: FusionState, max_iterations: int) -> MergedSignal:
    """Solve least squares on the inverted readings, then take Newton steps on the model."""
    grid, dtype = data.grid, data.y.dtype
    zeros = jnp.zeros(data.y.shape[1 : data.y.ndim - len(grid.shape)] + grid.shape, dtype)
    log_envelope = jnp.zeros(data.envelope_shape, dtype)
    state = state._replace(signal=zeros, log_scale=zeros, log_envelope=log_envelope)
    drive, precision, _ = invert_responses(data, state)
    precision *= data.censoring == 0
    inverted = (
        Linearization(drive, jnp.ones_like(drive), precision),
        precision * (drive - get_drive_offsets(data)),
    )

    def update_signal(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (current, _), iteration, _ = carry
        linearization = Linearization.from_state(data, current)
        gradient = data.observed * differentiate_likelihood(data, current, linearization.drive)
        # The first solve shares this loop's body, which halves the compilation.
        is_first = iteration == 0
        linearization, gradient = jax.tree.map(
            partial(jnp.where, is_first), inverted, (linearization, gradient)
        )
        covariance = fit_signal_covariance(data, current, linearization.drive_precision)
        system = NewtonSystem(data, current, linearization, covariance)
        spectrum = (system.kernel_spectra.conj() * grid.fft(gradient)).sum(0)
        spectrum -= (
            grid.fft(compute_innovations(grid, current) / system.envelope) / system.prior_gain
        )
        step, _ = system.solve_step(
            system.whiten_gradient(grid.ifft(spectrum)), MERGE.cg_max_iterations, MERGE.cg_tolerance
        )
        step = jnp.where(is_first, step, jnp.clip(step, -MERGE.max_step_size, MERGE.max_step_size))
        current = current._replace(
            signal=current.signal + step, log_scale=jnp.log(covariance.scale)
        )
        log_envelope = update_envelope(grid, current, covariance)
        current = current._replace(log_envelope=jnp.where(max_iterations, log_envelope, 0))
        has_converged = jnp.mean((step / covariance.scale) ** 2) < MERGE.step_tolerance**2
        return MergedSignal(current, covariance), iteration + 1, has_converged

    initial = MergedSignal(state, SignalCovariance(state.signal, compute_prior_gain(grid, state)))
    merged: MergedSignal = lax.while_loop(
        lambda carry: (carry[1] <= max_iterations) & ~carry[2], update_signal, (initial, 0, False)
    )[0]
    return merged


def merge_readings(
    data: FusionData, state: FusionState, max_iterations: int = MERGE.max_iterations
) -> MergedSignal:
    """Return the signal's posterior given the sensors in `state`, as NumPy arrays."""
    # The sites that are replaced are left out, so that their shapes cause no compilation.
    sensors = state._replace(signal=0, log_scale=0, log_envelope=0).to_initial_state(data.y.dtype)
    with enable_high_precision():
        merged: MergedSignal = jax.device_get(_merge_from_zero(data, sensors, max_iterations))
    return merged


def sample_deviation(grid: PeriodicGrid, covariance: SignalCovariance, rng_key: Array) -> Array:
    """Return a draw from q(signal), minus its mean."""
    white_noise = jax.random.normal(rng_key, covariance.scale.shape, covariance.scale.dtype)
    return grid.ifft(covariance.gain * grid.fft(covariance.scale * white_noise))
