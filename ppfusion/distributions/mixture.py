"""Mixture priors, as NumPyro distributions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from ppfusion.distributions import truncated_normal
from ppfusion.distributions.tilt import Pieces


class PieceMixture(Distribution):  # type: ignore[misc]
    """The distribution whose density `Pieces` describes.

    Args:
        pieces: The components, along the last axis. Leading axes are the batch shape.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("pieces",)

    def __init__(self, pieces: Pieces, *, validate_args: bool | None = None):
        self.pieces = pieces
        shape = jnp.broadcast_shapes(pieces.weights.shape, pieces.rates.shape)
        super().__init__(shape[:-1], validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.real if self.pieces.signed else constraints.nonnegative

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        pieces = self.pieces
        shape = sample_shape + self.batch_shape
        component_key, value_key, sign_key = jax.random.split(key, 3)
        component = jax.random.categorical(component_key, jnp.log(pieces.weights), shape=shape)
        indicator = jax.nn.one_hot(component, pieces.rates.shape[-1])
        rate = (indicator * pieces.rates).sum(-1)
        if pieces.precisions is None:
            value = jax.random.exponential(value_key, shape, rate.dtype) / rate
        else:
            scale = (indicator * pieces.precisions).sum(-1) ** -0.5
            value = scale * truncated_normal.sample_truncated(value_key, -rate * scale)
        if pieces.signed:
            value *= jax.random.rademacher(sign_key, shape, value.dtype)
        return value

    @validate_sample  # type: ignore[untyped-decorator]
    def log_prob(self, value: Array) -> Array:
        if self.pieces.density is not None:
            return self.pieces.density.compute_log_density(jnp.asarray(value))
        magnitude = jnp.abs(jnp.asarray(value))[..., None]
        exponent = self.pieces.log_heights - self.pieces.rates * magnitude
        if self.pieces.precisions is not None:
            exponent -= 0.5 * self.pieces.precisions * magnitude**2
        return logsumexp(exponent, -1)


class LaplaceMixture(PieceMixture):
    """p(x) = sum_a weights[a] rates[a] exp(-rates[a] x) for x >= 0 (Miskin & MacKay, eq. 4).

    A high rate mixed with a low one favours sparse images.

    Args:
        weights: Mixture weights that sum to 1, shape (*batch, component).
        rates: Positive rates, shape (*batch, component).
        validate_args: As in NumPyro.
    """

    def __init__(self, weights: ArrayLike, rates: ArrayLike, *, validate_args: bool | None = None):
        pieces = Pieces(jnp.asarray(weights), jnp.asarray(rates))
        super().__init__(pieces, validate_args=validate_args)
