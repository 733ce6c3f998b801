"""The solver's data and state, and the fusion model's linearization at a state."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppfusion.distributions import Reading
from ppfusion.fusion.config import SWEEP, FusionOptions
from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.models.fusion import (
    ENVELOPE_BLOCK_SIZES,
    compute_envelope_shape,
    compute_pixel_log_joints,
    expand_envelope,
)
from ppfusion.models.responses import (
    Response,
    SensorArray,
    SensorNoise,
    broadcast_per_sensor,
    get_response,
)
from ppfusion.operators import PeriodicGrid


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FusionData:
    """The program's arguments, as a pytree."""

    y: ArrayLeaf
    """Zero where missing."""
    observed: ArrayLeaf
    limits: ArrayLeaf | None
    least_noise: ArrayLeaf
    free_taps: ArrayLeaf
    """1 for each tap that is unknown."""
    known_taps: ArrayLeaf
    log_exposures: ArrayLeaf | None
    outlier_rate: ArrayLeaf | None
    grid: PeriodicGrid = field(metadata={"static": True})
    curve: Response = field(metadata={"static": True})
    noise: SensorNoise = field(metadata={"static": True})
    heavy_tails: bool = field(metadata={"static": True})
    kernel_sd: float = field(metadata={"static": True})
    envelope_shape: tuple[int, ...] = field(metadata={"static": True})
    """Empty unless the signal is modulated."""

    @classmethod
    def from_options(
        cls, y: np.ndarray, options: FusionOptions, dtype: Any = np.float32
    ) -> FusionData:
        """Return the arguments of `models.fusion(y, **options)` as arrays of `dtype`."""
        if options.log_exposures is not None:
            known_taps = np.ones(len(y))
        elif options.known_taps is not None:
            known_taps = options.known_taps
        else:
            known_taps = np.full((len(y), *options.kernel_shape), np.nan)
        observed = ~np.isnan(y)
        arrays = {
            "y": np.where(observed, y, 0),
            "observed": observed,
            "limits": options.limits,
            "least_noise": options.least_noise,
            "free_taps": np.isnan(known_taps),
            "known_taps": np.nan_to_num(known_taps),
            "log_exposures": options.log_exposures,
            "outlier_rate": options.outlier_rate,
        }
        assert options.margin is not None
        spatial_shape = y.shape[y.ndim - len(options.kernel_shape) :]
        grid = PeriodicGrid.with_margin(spatial_shape, options.margin)
        curve = get_response(options.response, options.curvature_sd)
        # These are copies: JAX reuses its conversion of an array that the program saw in float32.
        return cls(
            **jax.tree.map(lambda values: np.array(values, dtype), arrays),
            grid=grid,
            curve=curve,
            noise=SensorNoise(options.noise_varies, curve.max_drive),
            heavy_tails=options.heavy_tails,
            kernel_sd=options.kernel_sd,
            envelope_shape=compute_envelope_shape(grid) if options.prior == "modulated" else (),
        )

    @property
    def has_filters(self) -> bool:
        """False if each reading depends on one sample of the signal."""
        return bool(self.grid.shape)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The shape of the axes of `y` along which the filters act."""
        return tuple(self.y.shape[self.y.ndim - len(self.grid.shape) :])

    @property
    def censoring(self) -> SensorArray:
        """1 where a reading is only a lower bound, -1 where it is an upper bound, and else 0."""
        low, high = (-jnp.inf, jnp.inf) if self.limits is None else self.limits
        sides: Array = (self.y >= high).astype(self.y.dtype) - (self.y <= low)
        return sides

    @property
    def frame(self) -> tuple[Any, ...]:
        """The index of the observed part of the periodic grid."""
        return self.grid.get_corner_index(self.spatial_shape)


def reshape_options(options: FusionOptions, y: np.ndarray) -> FusionOptions:
    """Return `options` with the per-sensor arrays shaped to broadcast against `y`."""
    shape = (len(y), *[1] * (y.ndim - 1))
    limits = None if options.limits is None else options.limits.reshape(2, *shape)
    return replace(options, least_noise=options.least_noise.reshape(shape), limits=limits)


def select_dtype(options: FusionOptions) -> type:
    """Return the solver's float type. A spline's Gram matrix is too ill-conditioned for float32."""
    if options.response in ("flexible", "camera") or not options.kernel_shape:
        return np.float64
    return np.float32


class FusionState(NamedTuple):
    """The sites' means, the prior's parameters, and the log of q(signal)'s scale."""

    signal: ArrayLeaf
    kernels: ArrayLeaf
    response: ArrayLeaf
    log_noise: ArrayLeaf
    cepstrum: ArrayLeaf
    log_envelope: ArrayLeaf
    log_scale: ArrayLeaf
    damping_exponent: ArrayLeaf
    """An integer that increases after a step that needed backtracking."""

    def to_initial_state(self, dtype: Any) -> FusionState:
        """Return the state as NumPy arrays of `dtype`, with moderate damping."""
        return FusionState._make([*(np.asarray(value, dtype) for value in self[:-1]), np.int32(4)])


class SignalCovariance(NamedTuple):
    """q(signal) minus its mean is white noise, times `scale`, through a filter with `gain`."""

    scale: ArrayLeaf
    gain: ArrayLeaf


def combine_taps(data: FusionData, state: FusionState) -> Array:
    """Return the kernels with known taps substituted, shape (sensor, *kernel)."""
    return jnp.asarray(data.free_taps * state.kernels + data.known_taps)


def compute_kernel_spectra(data: FusionData, state: FusionState) -> Array:
    """Return each sensor's frequency response, which broadcasts against the signal's spectrum."""
    return data.grid.broadcast_kernel_spectra(combine_taps(data, state), state.signal)


def get_drive_offsets(data: FusionData) -> Array | float:
    """Return the log exposures, shaped to broadcast against the drive, or 0 if there are none."""
    return 0.0 if data.log_exposures is None else broadcast_per_sensor(data.log_exposures, data.y)


def compute_drive(data: FusionData, state: FusionState) -> SensorArray:
    """Return the input of each sensor's response curve."""
    filtered: Array = data.grid.convolve_signal(
        state.signal, combine_taps(data, state), data.spatial_shape
    )
    return filtered + get_drive_offsets(data)


def build_likelihood(data: FusionData, state: FusionState, drive: SensorArray) -> Reading:
    """Return the distribution of the readings given `drive`."""
    noise_sd = data.noise(state.log_noise, drive, data.least_noise)
    mean = data.curve(state.response, drive)
    return Reading(mean, noise_sd, limits=data.limits, heavy_tails=data.heavy_tails)


def compute_inlier_probability(data: FusionData, likelihood: Reading) -> SensorArray:
    """Return the posterior probability that each cell shows the signal, or 0 if it is missing."""
    if data.outlier_rate is None:
        return jnp.asarray(data.observed)
    log_probs = likelihood.log_prob(data.y)
    inlier, outlier = compute_pixel_log_joints(log_probs, data.observed, data.outlier_rate)
    return jnp.asarray(data.observed * jax.nn.sigmoid(inlier - outlier))


def compute_prior_gain(grid: PeriodicGrid, state: FusionState) -> Array:
    """Return the amplitude spectrum of the signal's prior."""
    return jnp.exp(grid.transform_kernels(state.cepstrum).real)


def compute_innovations(grid: PeriodicGrid, state: FusionState) -> Array:
    """Return the signal's mean, whitened by its prior."""
    whitened = grid.ifft(grid.fft(state.signal) / compute_prior_gain(grid, state))
    return whitened / expand_envelope(grid, state.log_envelope)


def spread_whitening(grid: PeriodicGrid, state: FusionState, gain: Array, values: Array) -> Array:
    """Convolve `values` with the squared filter from q(signal)'s white noise to the prior's."""
    squared_filter = grid.ifft(gain / compute_prior_gain(grid, state)) ** 2
    if not state.log_envelope.ndim:  # Only the sum of the result is then used.
        return jnp.asarray(values * squared_filter.sum())
    return grid.ifft(grid.fft(squared_filter).real * grid.fft(values))


def compute_innovation_variance(
    grid: PeriodicGrid, state: FusionState, covariance: SignalCovariance
) -> Array:
    """Return the variance of `compute_innovations` under q(signal)."""
    variance = spread_whitening(grid, state, covariance.gain, covariance.scale**2)
    return variance / expand_envelope(grid, state.log_envelope) ** 2


def update_envelope(grid: PeriodicGrid, state: FusionState, covariance: SignalCovariance) -> Array:
    """Return MacKay's update of each block's log scale, as for the cepstrum."""
    shape = state.log_envelope.shape
    if not shape:
        return jnp.asarray(state.log_envelope)
    width = ENVELOPE_BLOCK_SIZES[len(shape)]
    padding = [(0, width * count - size) for count, size in zip(shape, grid.shape)]

    def sum_blocks(values: Array) -> Array:
        values = jnp.pad(values.reshape(-1, *grid.shape).sum(0), padding)
        blocks = values.reshape([size for count in shape for size in (count, width)])
        return blocks.sum(range(1, blocks.ndim, 2)) + SWEEP.envelope_damping

    determined = jnp.clip(1 - compute_innovation_variance(grid, state, covariance), 0, 1)
    ratio = sum_blocks(compute_innovations(grid, state) ** 2) / sum_blocks(determined)
    return jnp.clip(state.log_envelope + jnp.log(ratio) / 2, *SWEEP.log_envelope_range)


class Linearization(NamedTuple):
    """Each cell's drive, the response's slope there, and the cell's least-squares weight."""

    drive: Array
    slope: Array
    weight: Array

    @classmethod
    def from_state(cls, data: FusionData, state: FusionState) -> Linearization:
        """Linearize the model at the means in `state`."""
        drive = compute_drive(data, state)
        _, slope = jax.jvp(
            lambda value: data.curve(state.response, value), (drive,), (jnp.ones_like(drive),)
        )
        likelihood = build_likelihood(data, state, drive)
        weight = compute_inlier_probability(data, likelihood) * likelihood.compute_precision(data.y)
        return cls(drive, slope, weight)

    @property
    def drive_precision(self) -> SensorArray:
        """The precision with which each reading determines its drive."""
        return self.weight * self.slope**2


def fit_signal_covariance(
    data: FusionData, state: FusionState, drive_precision: SensorArray
) -> SignalCovariance:
    """Fit the gain to each sensor's mean `drive_precision`, then the scale to its variation."""
    grid = data.grid
    spectra = compute_kernel_spectra(data, state)
    prior_gain = compute_prior_gain(grid, state)
    if not data.has_filters:
        scale = ((drive_precision * spectra**2).sum(0) + prior_gain**-2) ** -0.5
        return SignalCovariance(scale, jnp.ones_like(prior_gain))
    grid_variance = jnp.exp(2 * state.log_scale)
    variance = grid_variance[data.frame]
    grid_axes = range(1, drive_precision.ndim)
    mean_precision = (drive_precision * variance).mean(grid_axes, keepdims=True) / variance.mean()
    envelope_precision = expand_envelope(grid, state.log_envelope) ** -2
    mean_prior_precision = (envelope_precision * grid_variance)[data.frame].mean() / variance.mean()
    gain = (mean_precision * jnp.abs(spectra) ** 2).sum(0) + mean_prior_precision / prior_gain**2
    gain **= -0.5
    gain = gain.reshape(prior_gain.shape)
    gain /= jnp.exp(grid.ifft(jnp.log(gain)).ravel()[0])
    energy = grid.fft(grid.ifft(spectra * gain) ** 2)
    data_precision = grid.ifft((energy.conj() * grid.fft(drive_precision)).sum(0))
    prior_precision = spread_whitening(grid, state, gain, envelope_precision)
    # The FFT's rounding error is about this fraction of the maximum, and can be negative.
    data_precision = jnp.maximum(data_precision, 1e-6 * data_precision.max())
    return SignalCovariance((data_precision + prior_precision) ** -0.5, gain)
