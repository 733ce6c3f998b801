"""An instrument's reading: Gaussian noise with rare outliers, quantization and clipping."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from numpyro.distributions import Distribution, constraints

# An outlier is Cauchy with this multiple of the noise as its scale. That tail covers any size of
# spike, and takes little probability from ordinary cells.
OUTLIER_SCALE = 10.0
# Student's t with this many degrees of freedom has an algebraic density and distribution function.
STUDENT_T_DF = 4


def _compute_student_probability(residual: Any, side: Any, scale: Any, xp: Any) -> Any:
    """Return the density of `residual` x `scale` or, where `side` is 1 or -1, that of its tail."""
    inverse_root = 1 / xp.sqrt(STUDENT_T_DF + residual**2)
    density = 12 * inverse_root**5 / scale
    if side is None:
        return density
    # This form of the smaller tail has no cancellation.
    beta_argument = STUDENT_T_DF * inverse_root**2 / (1 + xp.abs(residual) * inverse_root)
    beta_argument = xp.where(side * residual > 0, beta_argument, 1 - side * residual * inverse_root)
    return xp.where(side == 0, density, beta_argument**2 * (3 - beta_argument) / 4)


def _standardize_residual(
    value: Any, loc: Any, scale: Any, limits: Any, xp: Any
) -> tuple[Any, Any]:
    """Return the residual over `scale`, and -1, 1 or 0 at the low, the high or no limit."""
    if limits is None:
        return (value - loc) / scale, None
    side = (value >= limits[1]).astype(np.int8) - (value <= limits[0])
    return (xp.clip(value, *limits) - loc) / scale, side


def compute_reading_log_density(
    value: Any,
    loc: Any,
    scale: Any,
    outlier_rate: Any = None,
    step: Any = 0.0,
    limits: tuple[Any, Any] | None = None,
    heavy_tails: bool = False,
    xp: Any = np,
) -> Any:
    """Return `Reading.log_prob`, computed with the array module `xp` (NumPy or `jax.numpy`)."""
    residual, side = _standardize_residual(xp.asarray(value), loc, scale, limits, xp)
    squared = residual**2 + (step / scale) ** 2 / 12
    if heavy_tails:
        inlier = xp.log(_compute_student_probability(residual, side, scale, xp))
    else:
        inlier = -squared / 2 - xp.log(scale) - math.log(2 * math.pi) / 2
        if side is not None:
            log_ndtr = (scipy.special if xp is np else jax.scipy.special).log_ndtr
            inlier = xp.where(side == 0, inlier, log_ndtr(-side * residual))
    if outlier_rate is None:
        return inlier
    outlier = -xp.log1p(squared / OUTLIER_SCALE**2) - xp.log(math.pi * OUTLIER_SCALE * scale)
    if side is not None:
        tail = xp.log(xp.arctan2(OUTLIER_SCALE, side * residual) / math.pi)
        outlier = xp.where(side == 0, outlier, tail)
    return xp.logaddexp(xp.log1p(-outlier_rate) + inlier, xp.log(outlier_rate) + outlier)


class Reading(Distribution):  # type: ignore[misc]
    """Gaussian noise about `loc`, as an instrument records it.

    Args:
        loc: The noise-free value.
        scale: The standard deviation of an ordinary cell.
        outlier_rate: The probability that a cell is an outlier, or None for no outliers.
        step: The quantization step. `log_prob` is then the log density averaged over the step,
            a lower bound on log(probability / step) that a vanishing `scale` cannot inflate.
        limits: (low, high). A reading at or beyond a limit has the probability of that tail.
        heavy_tails: Whether an ordinary cell's noise is Student's t, with `STUDENT_T_DF` degrees
            of freedom and the scale `scale`. Its density is not averaged over `step`.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real
    pytree_data_fields = ("loc", "scale", "outlier_rate", "step", "limits")
    pytree_aux_fields = ("heavy_tails",)

    def __init__(
        self,
        loc: Any,
        scale: Any,
        outlier_rate: Any = None,
        step: Any = 0.0,
        limits: Any = None,
        heavy_tails: bool = False,
    ):
        self.loc, self.scale, self.outlier_rate = loc, scale, outlier_rate
        self.step, self.limits, self.heavy_tails = step, limits, heavy_tails
        super().__init__(jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale)))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return readings, without rounding them to the step."""
        shape = sample_shape + self.batch_shape
        noise_key, choice_key, outlier_key = jax.random.split(key, 3)
        if self.heavy_tails:
            noise = jax.random.t(noise_key, STUDENT_T_DF, shape)
        else:
            noise = jax.random.normal(noise_key, shape)
        if self.outlier_rate is not None:
            outliers = OUTLIER_SCALE * jax.random.cauchy(outlier_key, shape)
            is_outlier = jax.random.bernoulli(choice_key, self.outlier_rate, shape)
            noise = jnp.where(is_outlier, outliers, noise)
        value = jnp.asarray(self.loc + self.scale * noise)
        return value if self.limits is None else jnp.clip(value, *self.limits)

    def log_prob(self, value: Any) -> Array:
        arguments = self.loc, self.scale, self.outlier_rate, self.step, self.limits
        return jnp.asarray(compute_reading_log_density(value, *arguments, self.heavy_tails, jnp))

    def compute_precision(self, value: Array) -> Array:
        """Return an ordinary cell's weight in iteratively reweighted least squares on `loc`."""
        residual, side = _standardize_residual(value, self.loc, self.scale, self.limits, jnp)
        robust_weight = 1 / (1 + residual**2 / STUDENT_T_DF)
        weight: Any = 1 + 0 * residual
        if self.heavy_tails:
            weight = (1 + 1 / STUDENT_T_DF) * robust_weight
        elif side is not None:
            # A satisfied limit keeps a small precision, which bounds the step.
            weight = jnp.where(side * residual < 0, robust_weight**2, 1)
        return jnp.asarray(weight / self.scale**2)
