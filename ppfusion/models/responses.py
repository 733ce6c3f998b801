"""Response curves and noise levels, as functions of a few parameters for each sensor.

Parameters have shape (sensor, parameter), or (1, parameter) if all sensors share them. A *drive*
has shape (sensor, *grid), and is the filtered signal that a response curve acts on.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppfusion.noise.precision import NOISE_FLOOR

type Parameters = Float[Array, "sensor parameter"]
type SensorArray = Float[Array, "sensor *grid"]

PARAMETER_SD = 5.0
"""The prior's standard deviation of offsets, gains and logarithms: weak for data of unit scale."""


def broadcast_per_sensor(values: Any, drive: SensorArray) -> Array:
    """Return (..., sensor) `values` with an axis of length 1 for each grid axis of `drive`."""
    new_axes = range(np.ndim(values), np.ndim(values) + drive.ndim - 1)
    return jnp.expand_dims(jnp.asarray(values), new_axes)


def _build_smoothness_prior(
    size: int, order: int, difference_sd: float, start: int = 0
) -> dist.MultivariateNormal:
    """Return a Gaussian that penalizes differences of `order` among the entries from `start` on."""
    differences = np.diff(np.eye(size)[start:], order, axis=0) / difference_sd
    precision = differences.T @ differences + np.eye(size) / PARAMETER_SD**2
    scale_tril = np.linalg.cholesky(np.linalg.inv(precision))
    return dist.MultivariateNormal(np.zeros(size), scale_tril=scale_tril, validate_args=False)


def _gather_knots(knots: Parameters, position: Array, width: int) -> tuple[list[Array], Array]:
    """Return the `width` knots around each `position` in [0, 1], and its offset in the interval."""
    interval_count = knots.shape[-1] - width + 1
    position = jnp.clip(position, 0, 1) * interval_count
    interval = jnp.minimum(position.astype(jnp.int32), interval_count - 1)
    row_starts = np.arange(len(knots), dtype=np.int32) * knots.shape[-1]
    first = interval + broadcast_per_sensor(row_starts, position)
    flat = knots.ravel()
    neighbours = [flat.at[first + step].get(mode="promise_in_bounds") for step in range(width)]
    return neighbours, position - interval


@dataclass(frozen=True)
class Response:
    """The linear response, reading = offset + drive, and the base class of the others."""

    max_drive: float = 30.0
    """The curve is tabulated for drives between minus and plus this value."""

    def build_prior(self) -> dist.MultivariateNormal:
        """Return the prior on one sensor's parameters."""
        return _build_smoothness_prior(1, 1, PARAMETER_SD)

    def __call__(self, parameters: Parameters, drive: SensorArray) -> SensorArray:
        """Return the noise-free reading at each `drive`."""
        return broadcast_per_sensor(parameters[:, 0], drive) + drive

    def apply_step(self, parameters: Parameters, step: Parameters) -> tuple[Array, Array, Array]:
        """Apply a Newton `step` in coordinates in which the model is most nearly linear.

        Returns:
            The new parameters, and factors a and b of shape (sensor,) such that each sensor's
            kernel becomes a (kernel + its step) + b kernel.
        """
        return parameters + step, jnp.ones_like(step[:, 0]), jnp.zeros_like(step[:, 0])


@dataclass(frozen=True)
class Tanh(Response):
    """reading = offset + gain tanh(drive + bias): the paper's beta, alpha and b."""

    max_drive: float = 5.0

    def build_prior(self) -> dist.MultivariateNormal:
        return _build_smoothness_prior(3, 3, PARAMETER_SD)

    def __call__(self, parameters: Parameters, drive: SensorArray) -> SensorArray:
        offset, gain, bias = broadcast_per_sensor(parameters.T, drive)
        return offset + gain * jnp.tanh(drive + bias)

    def apply_step(self, parameters: Parameters, step: Parameters) -> tuple[Array, Array, Array]:
        # A nearly straight curve is linear in gain x drive, and in the gain's inverse square.
        offset, gain, bias = parameters.T
        relative_gain_step = step[:, 1] / parameters[:, 1]
        drive_factor = jnp.sqrt(jnp.maximum(1 - 2 * relative_gain_step, 0.25))
        bias = drive_factor * (bias * (1 + relative_gain_step) + step[:, 2])
        updated = jnp.stack([offset + step[:, 0], gain / drive_factor, bias], 1)
        return updated, drive_factor, drive_factor * relative_gain_step


@dataclass(frozen=True)
class Flexible(Response):
    """An increasing quadratic spline: an offset, then the log increments between its knots."""

    max_drive: float = 5.0
    num_increments: int = 24
    curvature_sd: float = 0.1
    """The prior's standard deviation of the second differences of the log increments."""

    def build_prior(self) -> dist.MultivariateNormal:
        return _build_smoothness_prior(1 + self.num_increments, 2, self.curvature_sd, start=1)

    def __call__(self, parameters: Parameters, drive: SensorArray) -> SensorArray:
        increments = jnp.exp(parameters[:, 1:])
        middle = self.num_increments // 2
        below = -jnp.cumsum(increments[:, middle - 1 :: -1], 1)[:, ::-1]
        knots = jnp.hstack([below, 0 * increments[:, :1], jnp.cumsum(increments[:, middle:], 1)])
        (left, centre, right), fraction = _gather_knots(
            parameters[:, :1] + knots, (drive / self.max_drive + 1) / 2, 3
        )
        return (left + centre) / 2 + fraction * (
            centre - left + fraction * (left - 2 * centre + right) / 2
        )


RESPONSES = {
    "tanh": Tanh(),
    "linear": Response(),
    "flexible": Flexible(),
    # Evenly spaced exposures cannot identify a ripple of their own period, so the prior is strong.
    "camera": Flexible(max_drive=10.0, num_increments=70, curvature_sd=0.03),
}
"""The curves that the program's `response` argument names."""


def get_response(name: str, curvature_sd: float | None = None) -> Response:
    """Return the curve in `RESPONSES`, with another `curvature_sd` if it is a spline."""
    curve = RESPONSES[name]
    if curvature_sd is None or not isinstance(curve, Flexible):
        return curve
    return replace(curve, curvature_sd=curvature_sd)


@dataclass(frozen=True)
class SensorNoise:
    """Each sensor's noise: one level, or one that `varies` with "level" or with "position".

    If `varies` is "known", the noise is `least_noise` alone, and `log_noise` has no effect.
    """

    varies: str | None
    max_drive: float
    """That of the response curve."""
    num_knots: int = 16
    """The log of a varying standard deviation is piecewise linear between this many knots."""
    knot_difference_sd: float = 0.3
    """The prior's standard deviation of the change from one knot to the next."""
    min_axis_length: int = 8
    """Shorter axes hold colours, along which the noise does not vary."""

    def _find_spatial_axes(self, shape: tuple[int, ...]) -> list[int]:
        return [axis for axis in range(1, len(shape)) if shape[axis] >= self.min_axis_length]

    def build_prior(self, shape: tuple[int, ...]) -> dist.MultivariateNormal:
        """Return the prior on one sensor's `log_noise`, for data of shape (sensor, *grid)."""
        if self.varies in (None, "known"):
            return _build_smoothness_prior(1, 1, PARAMETER_SD)
        profile_count = len(self._find_spatial_axes(shape)) if self.varies == "position" else 1
        return _build_smoothness_prior(self.num_knots * profile_count, 1, self.knot_difference_sd)

    def __call__(
        self, log_noise: Parameters, drive: SensorArray, least_noise: Any = NOISE_FLOOR
    ) -> Array:
        """Return standard deviations that broadcast against `drive`."""
        if self.varies == "known":
            return jnp.asarray(least_noise + 0 * broadcast_per_sensor(log_noise[:, 0], drive))
        positions = []
        if self.varies == "level":
            positions.append((drive / self.max_drive + 1) / 2)
        elif self.varies == "position":
            for axis in self._find_spatial_axes(drive.shape):
                coordinate = jnp.linspace(0, 1, drive.shape[axis], dtype=drive.dtype)
                other_axes = [other for other in range(drive.ndim) if other != axis]
                positions.append(jnp.expand_dims(coordinate, other_axes))
        log_sd = 0 if positions else broadcast_per_sensor(log_noise[:, 0], drive)
        for knots, position in zip(jnp.split(log_noise, len(positions) or 1, 1), positions):
            (left, right), fraction = _gather_knots(knots, position, 2)
            log_sd += (left + fraction * (right - left)) / len(positions)
        return jnp.sqrt(jnp.exp(2 * log_sd) + least_noise**2)
