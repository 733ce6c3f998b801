"""A unit Gaussian centred on `t` and truncated to x >= 0, accurate for any negative `t`.

Everything follows from one smooth function, the ratio E[x^2] / E[x] at t = -|t|. It is the second
tail of Laplace's continued fraction for the Mills ratio, so the mean and the normaliser come from
it by two more steps of that fraction, without cancellation.
"""

import math
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from numpy.polynomial import Chebyshev, Polynomial

ROOT_TWO_PI = math.sqrt(2 * math.pi)
# Depth a maps to (PIVOT - a) / (PIVOT + a); the series converges fastest with a pivot near 4.
PIVOT = 4.0
# The lowest degree of the series that reaches rounding error, by bytes per float.
SERIES_DEGREE = {4: 9, 8: 25}
# Below this centre the Gaussian quantile function loses digits, so Newton's method replaces it.
TAIL_THRESHOLD = -2.0
NEWTON_STEP_COUNT = 5


class StandardMoments(NamedTuple):
    """The normaliser and moments of the truncated unit Gaussian."""

    mass: Array
    """The integral over x >= 0 of exp(-(x - t)^2 / 2), divided by the integrand's peak there."""
    excess: Array
    """The mean minus the mode max(t, 0)."""
    variance: Array


def _compute_exact_ratio(depth: float) -> float:
    """Return E[x^2] / E[x] at t = -depth, in double precision."""
    if depth < 1:
        mills = ROOT_TWO_PI / 2 * math.exp(depth**2 / 2) * math.erfc(depth / math.sqrt(2))
        return 1 / (1 / mills - depth) - depth
    tail = 0.0
    for term in range(600, 1, -1):
        tail = term / (depth + tail)
    return tail


@cache
def _fit_series_coefficients(degree: int) -> list[float]:
    """Return the polynomial that approximates the scaled ratio, highest power first."""

    def evaluate_scaled_ratio(u: np.ndarray) -> np.ndarray:
        depths = PIVOT * (1 - u) / (1 + u)
        return np.array([_compute_exact_ratio(depth) * (depth + PIVOT) for depth in depths])

    series = Chebyshev.interpolate(evaluate_scaled_ratio, degree).convert(kind=Polynomial)
    return [float(coefficient) for coefficient in series.coef[::-1]]


@jax.jit
def compute_moments(t: Array) -> StandardMoments:
    """Return the normaliser and moments for each centre `t`."""
    is_negative = t < 0
    depth = jnp.where(is_negative, -t, t)
    reciprocal = 1 / (depth + PIVOT)
    u = 2 * PIVOT * reciprocal - 1
    series = jnp.zeros_like(t)
    for coefficient in _fit_series_coefficients(SERIES_DEGREE[t.dtype.itemsize]):
        series = series * u + coefficient
    ratio = series * reciprocal
    tail_mean = 1 / (depth + ratio)
    mills = 1 / (depth + tail_mean)
    gaussian = jnp.exp(-0.5 * t * t)
    mass = ROOT_TWO_PI - gaussian * mills
    hazard = gaussian / mass
    return StandardMoments(
        jnp.where(is_negative, mills, mass),
        jnp.where(is_negative, tail_mean, hazard),
        jnp.where(is_negative, tail_mean * (ratio - tail_mean), 1 - hazard * (depth + hazard)),
    )


def split_sign(t: Array) -> tuple[Array, Array]:
    """Return max(t, 0) and min(t, 0), with the same branch at 0 as `compute_moments`."""
    return jnp.where(t < 0, 0, t), jnp.where(t < 0, t, 0)


@jax.jit
def log_density(x: Array, t: Array) -> Array:
    """Return the log density at `x` >= 0."""
    mode, slope = split_sign(t)
    return slope * x - 0.5 * (x - mode) ** 2 - jnp.log(compute_moments(t).mass)


@jax.jit
def log_survival(x: Array, t: Array) -> Array:
    """Return the log probability of exceeding `x` >= 0."""
    mode, slope = split_sign(t)
    overshoot = jnp.where(x > mode, x - mode, 0)
    log_mass_ratio = jnp.log(compute_moments(t - x).mass / compute_moments(t).mass)
    return log_mass_ratio - overshoot * (overshoot / 2 - slope)


def compute_entropy(t: Array) -> Array:
    """Return the entropy, in nats, for each centre `t`."""
    mass, excess, variance = compute_moments(t)
    return jnp.asarray(jnp.log(mass) - split_sign(t)[1] * excess + 0.5 * (excess**2 + variance))


@jax.jit
def sample_truncated(key: Array, t: Array) -> Array:
    """Return one sample for each centre `t`, by inverting the survival function."""
    epsilon = np.finfo(t.dtype).eps
    survival = jax.random.uniform(key, t.shape, t.dtype, epsilon / 2, 1 - epsilon)
    return jnp.asarray(invert_survival(survival, t))


@jax.jit
def invert_survival(survival: Array, t: Array) -> Array:
    """Return the value that is exceeded with probability `survival`, for each centre `t`."""
    epsilon = np.finfo(t.dtype).eps
    body_centre = jnp.maximum(t, TAIL_THRESHOLD)
    tail_centre = jnp.minimum(t, TAIL_THRESHOLD)
    body = body_centre - ndtri(survival * jax.scipy.special.ndtr(body_centre))

    target = jnp.log(survival)

    def take_newton_step(_: int, x: Array) -> Array:
        return jnp.asarray(
            x + (log_survival(x, tail_centre) - target) * compute_moments(tail_centre - x).mass
        )

    initial_value = -2 * target / (jnp.sqrt(tail_centre**2 - 2 * target) - tail_centre)
    tail = jax.lax.fori_loop(0, NEWTON_STEP_COUNT, take_newton_step, initial_value)
    # Rounding can give a value <= 0, which a transform to the real line would reject.
    return jnp.maximum(jnp.where(t < TAIL_THRESHOLD, tail, body), epsilon / (1 - tail_centre))
