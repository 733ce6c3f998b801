"""The factors of the paper's mean-field posterior, as reparameterised NumPyro distributions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from ppfusion.distributions import truncated_normal
from ppfusion.distributions.tilt import Pieces, Tilted, tilt_prior


@jax.custom_jvp
def _attach_gradient(value: Array, slope: Array, carrier: Array) -> Array:
    """Return `value`, whose derivative gains `slope` times that of `carrier`.

    Unless it is differentiated, the compiler removes the computation of `slope` and `carrier`.
    """
    return value


@_attach_gradient.defjvp
def _differentiate_attached(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return _attach_gradient(*primals), tangents[0] + primals[1] * tangents[2]


class _ImplicitlyReparameterized(Distribution):  # type: ignore[misc]
    """Samples carry the gradient that keeps their quantile fixed (Figurnov et al. 2018)."""

    support = constraints.nonnegative

    def sample_without_gradient(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Return a sample of `shape`, batch axes included. It compiles faster than `sample`."""
        raise NotImplementedError

    def log_tail_probability(self, value: Array) -> Array:
        """Return log P(x > value) where `value` >= 0, and log P(x < value) elsewhere."""
        raise NotImplementedError

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        value = lax.stop_gradient(
            self.sample_without_gradient(key, sample_shape + self.batch_shape)
        )
        log_tail_probability = self.log_tail_probability(value)
        inverse_hazard = lax.stop_gradient(
            jnp.sign(value) * jnp.exp(log_tail_probability - self.log_prob(value))
        )
        return _attach_gradient(value, inverse_hazard, log_tail_probability)

    def cdf(self, value: Any) -> Array:
        log_tail_probability = self.log_tail_probability(value)
        return jnp.where(value < 0, jnp.exp(log_tail_probability), -jnp.expm1(log_tail_probability))


def _promote_to_float(*values: ArrayLike) -> list[Array]:
    dtype = jnp.result_type(*values, float)
    return [jnp.asarray(value, dtype) for value in values]


class RectifiedGaussian(_ImplicitlyReparameterized):
    """A Gaussian truncated to x >= 0 (Miskin & MacKay, eq. 18).

    Args:
        loc: The mean of the Gaussian before truncation.
        scale: Its standard deviation.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    reparametrized_params: ClassVar = ["loc", "scale"]

    def __init__(self, loc: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None):
        self.loc, self.scale = _promote_to_float(loc, scale)
        shape = jnp.broadcast_shapes(self.loc.shape, self.scale.shape)
        super().__init__(shape, validate_args=validate_args)

    @property
    def _centre(self) -> Array:
        return self.loc / self.scale

    def sample_without_gradient(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.asarray(
            self.scale
            * truncated_normal.sample_truncated(key, jnp.broadcast_to(self._centre, shape))
        )

    @validate_sample  # type: ignore[untyped-decorator]
    def log_prob(self, value: Array) -> Array:
        return jnp.asarray(
            truncated_normal.log_density(value / self.scale, self._centre) - jnp.log(self.scale)
        )

    def log_tail_probability(self, value: Array) -> Array:
        log_survival = truncated_normal.log_survival(jnp.abs(value) / self.scale, self._centre)
        return jnp.where(value < 0, -jnp.inf, log_survival)

    @property
    def mean(self) -> Array:
        mode = truncated_normal.split_sign(self.loc)[0]
        return jnp.asarray(
            mode + self.scale * truncated_normal.compute_moments(self._centre).excess
        )

    @property
    def variance(self) -> Array:
        return jnp.asarray(self.scale**2 * truncated_normal.compute_moments(self._centre).variance)

    def entropy(self) -> Array:
        return truncated_normal.compute_entropy(self._centre) + jnp.log(self.scale)


class RectifiedMixture(_ImplicitlyReparameterized):
    """A mixture prior times the Gaussian factor N(loc, scale) (Miskin & MacKay, eq. 19).

    The product is a mixture of rectified Gaussians, one for each of the prior's `Pieces`.

    Args:
        loc: The mean of the Gaussian factor.
        scale: Its standard deviation.
        weights: The prior's mixture weights, shape (*batch, piece).
        rates: The prior's rates, shape (*batch, piece).
        precisions: The prior's precisions, or None for half-Laplace pieces.
        signed: Mirror the prior about zero.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "weights": constraints.simplex,
        "rates": constraints.real_vector,
    }
    reparametrized_params: ClassVar = ["loc", "scale", "weights", "rates"]
    pytree_data_fields = ("loc", "scale", "weights", "rates", "precisions")
    pytree_aux_fields = ("signed",)

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike,
        weights: ArrayLike,
        rates: ArrayLike,
        precisions: ArrayLike | None = None,
        signed: bool = False,
        *,
        validate_args: bool | None = None,
    ):
        self.loc, self.scale, self.weights, self.rates = _promote_to_float(
            loc, scale, weights, rates
        )
        self.precisions = None if precisions is None else jnp.asarray(precisions, self.loc.dtype)
        self.signed = signed
        shape = jnp.broadcast_shapes(
            self.loc.shape, self.scale.shape, self.weights.shape[:-1], self.rates.shape[:-1]
        )
        super().__init__(shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.real if self.signed else constraints.nonnegative

    @property
    def _tilted(self) -> Tilted:
        pieces = Pieces(self.weights, self.rates, self.precisions, self.signed)
        return tilt_prior(pieces, self.loc / self.scale**2, self.scale**-2)

    def _stack_components(self) -> list[Array]:
        """Return the sign, log weight, centre and scale, each of shape (*batch, component)."""
        components = self._tilted.components
        sign, weight, centre, scale = (
            jnp.stack(
                [jnp.broadcast_to(component[field], self.batch_shape) for component in components],
                -1,
            )
            for field in range(4)
        )
        # The floor is far enough above the smallest float for a finite gradient of the log.
        floor = np.finfo(weight.dtype).tiny ** 0.5
        log_weight = jnp.where(weight > floor, jnp.log(jnp.maximum(weight, floor)), -jnp.inf)
        return [sign.astype(weight.dtype), log_weight, centre, scale]

    def sample_without_gradient(self, key: Array, shape: tuple[int, ...]) -> Array:
        component_key, value_key = jax.random.split(key)
        stacked = self._stack_components()
        log_weights = stacked[1]
        component = jax.random.categorical(component_key, log_weights, shape=shape)
        indicator = component[..., None] == jnp.arange(log_weights.shape[-1], dtype=component.dtype)
        sign, _, centre, scale = (jnp.where(indicator, field, 0).sum(-1) for field in stacked)
        return jnp.asarray(sign * scale * truncated_normal.sample_truncated(value_key, centre))

    @validate_sample  # type: ignore[untyped-decorator]
    def log_prob(self, value: Array) -> Array:
        sign, log_weight, centre, scale = self._stack_components()
        value = jnp.asarray(value)[..., None]
        log_density = truncated_normal.log_density(sign * value / scale, centre) - jnp.log(scale)
        return logsumexp(log_weight + log_density, -1, where=(value < 0) == (sign < 0))

    def log_tail_probability(self, value: Array) -> Array:
        sign, log_weight, centre, scale = self._stack_components()
        value = jnp.asarray(value)[..., None]
        log_survival = truncated_normal.log_survival(jnp.abs(value) / scale, centre)
        return logsumexp(log_weight + log_survival, -1, where=(value < 0) == (sign < 0))

    @property
    def mean(self) -> Array:
        return self._tilted.mean

    @property
    def variance(self) -> Array:
        return self._tilted.variance
