"""Sensor fusion and identification: section II of Roweis, with priors."""

import math
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppfusion.distributions import Reading, Stationary
from ppfusion.models.components import apply_known_values
from ppfusion.models.noise import observe
from ppfusion.models.responses import SensorNoise, broadcast_per_sensor, get_response
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.operators import PeriodicGrid

KERNEL_SD = 2.0
"""The prior's standard deviation of each tap, which is weak for a signal of unit scale."""
EXTRA_MARGIN = 4
"""Samples by which the periodic signal exceeds the filters' support, so its ends are separate."""
CEPSTRUM_SIZES = {1: 65, 2: 13, 3: 7}
"""The number of terms of the signal's cepstrum along each of one, two or three axes."""
ENVELOPE_BLOCK_SIZES = {1: 128, 2: 8, 3: 5}
"""A modulated signal has one scale in each block of this width, on one, two or three axes."""
OUTLIER_DENSITY = 1 / 6
"""An outlier is uniform over a camera's range of 4, with a sixth at each clip level."""


def compute_cepstrum_shape(grid: PeriodicGrid, prior: str = "stationary") -> tuple[int, ...]:
    """Return the shape of the parameter `spectrum.cepstrum` for a signal on `grid`."""
    if prior == "normal":
        return (1,) * len(grid.shape)
    return tuple(min(CEPSTRUM_SIZES[len(grid.shape)], size // 4 * 2 + 1) for size in grid.shape)


def compute_envelope_shape(grid: PeriodicGrid) -> tuple[int, ...]:
    """Return the shape of the parameter `spectrum.log_envelope` for a signal on `grid`."""
    return tuple(math.ceil(size / ENVELOPE_BLOCK_SIZES[len(grid.shape)]) for size in grid.shape)


def expand_envelope(grid: PeriodicGrid, log_envelope: Any) -> Array:
    """Return the scale of each cell of `grid`, from the log scale of each block, or from one."""
    envelope = jnp.exp(log_envelope)
    for axis in range(envelope.ndim):
        envelope = envelope.repeat(ENVELOPE_BLOCK_SIZES[envelope.ndim], axis)
    return envelope[grid.get_corner_index(grid.shape[: envelope.ndim])]


def compute_pixel_log_joints(log_probs: Array, is_observed: Any, rate: Any) -> tuple[Array, Array]:
    """Return each pixel's log joint density as an inlier, and as an outlier in all its colours.

    The arguments have the axes (sensor, colour, pixel), and the results have one colour.
    """
    inlier = jnp.log1p(-rate) + (is_observed * log_probs).sum(1, keepdims=True)
    colour_counts = is_observed.sum(1, dtype=log_probs.dtype, keepdims=True)
    return inlier, jnp.log(rate) + colour_counts * math.log(OUTLIER_DENSITY)


def fusion(
    y: ArrayLike | None = None,
    *,
    kernel_size: int | tuple[int, ...] = 3,
    shape: tuple[int, ...] | None = None,
    margin: int | None = None,
    known_taps: ArrayLike | None = None,
    log_exposures: ArrayLike | None = None,
    response: str = "tanh",
    noise_varies: str | None = None,
    heavy_tails: bool = False,
    least_noise: Any = NOISE_FLOOR,
    limits: Any = None,
    shares_noise: bool = False,
    prior: str = "stationary",
    kernel_sd: float = KERNEL_SD,
    curvature_sd: float | None = None,
    outlier_rate: Any = None,
) -> None:
    """y[channel] = response[channel] of (kernels[channel] convolved with the signal), plus noise.

    Args:
        y: Shape (channel, *grid), of about unit scale, and NaN where missing. None simulates it.
        kernel_size: The filters' width. If it is a tuple with fewer axes than the grid, the
            leading axes are planes that share the sensors.
        shape: The shape of the data, if `y` is None.
        margin: The number of samples by which the signal extends past the data.
        known_taps: Shaped like the kernels, and NaN where a tap is unknown.
        log_exposures: One for each channel. The signal is then log radiance, and the channels
            are frames of one camera.
        response: A name in `RESPONSES`.
        noise_varies: None, "level" or "position"; or "known" if `least_noise` is all of it.
        heavy_tails: Whether the noise is Student's t.
        least_noise: A standard deviation that is added in quadrature, such as that of rounding.
        limits: (low, high). Readings at or beyond them are censored.
        shares_noise: Whether all sensors have one noise level.
        prior: The signal's prior: "stationary" has a fitted spectrum, "modulated" also has a
            fitted level in each block, and "normal" is white.
        kernel_sd: The prior's standard deviation of each tap.
        curvature_sd: That of the second differences of a spline's log slopes, if not its default.
        outlier_rate: The probability that a pixel of a frame shows something else in all colours,
            which lie along axis 1. One number, or shape (channel, 1, pixel).
    """
    shape = jnp.shape(y) if y is not None else shape or ()
    num_channels, *data_grid = shape
    kernel_shape = (kernel_size,) * len(data_grid) if isinstance(kernel_size, int) else kernel_size
    num_plane_axes = len(data_grid) - len(kernel_shape)
    plane_shape = data_grid[:num_plane_axes]
    spatial_shape = tuple(data_grid[num_plane_axes:])
    if margin is None:
        margin = max(kernel_shape, default=0) + EXTRA_MARGIN
    grid = PeriodicGrid.with_margin(spatial_shape, margin)

    cepstrum = numpyro.param("spectrum.cepstrum", jnp.zeros(compute_cepstrum_shape(grid, prior)))
    log_envelope = jnp.zeros(())
    if prior == "modulated" and grid.shape:
        blocks = jnp.zeros(compute_envelope_shape(grid))
        log_envelope = numpyro.param("spectrum.log_envelope", blocks)
    envelope = expand_envelope(grid, log_envelope)
    signal_prior = Stationary(jnp.zeros((*plane_shape, *grid.shape)), envelope, cepstrum)
    signal = numpyro.sample("signal", signal_prior)

    if log_exposures is None:
        num_sensors = num_channels
        kernel_prior = dist.Normal(0.0, kernel_sd).expand((num_channels, *kernel_shape))
        kernels = apply_known_values(numpyro.sample("kernels", kernel_prior.to_event()), known_taps)
        drive = grid.convolve_signal(signal, kernels, spatial_shape)
    else:
        num_sensors = 1
        drive = signal + broadcast_per_sensor(log_exposures, signal[None])

    curve = get_response(response, curvature_sd)
    parameters = numpyro.sample("response", curve.build_prior().expand((num_sensors,)).to_event())
    prediction = numpyro.deterministic("prediction", curve(parameters, drive))

    noise = SensorNoise(noise_varies, curve.max_drive)
    noise_prior = noise.build_prior(shape).expand((1 if shares_noise else num_sensors,)).to_event()
    noise_sd = noise(numpyro.sample("log_noise", noise_prior), drive, least_noise)
    likelihood = Reading(prediction, noise_sd, limits=limits, heavy_tails=heavy_tails)
    observe(likelihood, y)
    if outlier_rate is not None and y is not None:
        log_probs = likelihood.log_prob(jnp.nan_to_num(y))
        inlier, outlier = compute_pixel_log_joints(log_probs, ~jnp.isnan(y), outlier_rate)
        gain = jnp.logaddexp(0, outlier - inlier) + jnp.log1p(-outlier_rate)
        numpyro.factor("outliers", gain.sum())
