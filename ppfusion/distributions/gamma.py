"""A Gamma distribution whose sampler has no loops.

`jax.random.gamma` nests two rejection loops, which take seconds to compile for each site.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float

# Each is rejected with probability below 0.05, so all of them with probability below 2e-8.
PROPOSAL_COUNT = 6


@jax.custom_jvp
def _transform_uniforms(
    concentration: Float[Array, "*entry"], uniforms: Float[Array, "row *entry"]
) -> Float[Array, "*entry"]:
    """Return the first accepted proposal of Marsaglia and Tsang (2000), or else their centre."""
    is_boosted = concentration < 1
    centre = concentration + is_boosted - 1 / 3
    normals = 2**0.5 * lax.erf_inv(2 * uniforms[:PROPOSAL_COUNT] - 1)
    steps = normals / jnp.sqrt(9 * centre)
    # This is 1 - v + log(v) for v = (1 + step)^3, without the cancellation of the ones.
    exponents = 3 * (jnp.log1p(steps) - steps - steps**2) - steps**3
    is_accepted = jnp.log(uniforms[PROPOSAL_COUNT:-1]) < normals**2 / 2 + centre * exponents
    step = jnp.zeros_like(centre)
    for index in reversed(range(PROPOSAL_COUNT)):
        step = jnp.where(is_accepted[index], steps[index], step)
    boost = jnp.where(is_boosted, uniforms[-1] ** (1 / concentration), 1)
    return jnp.maximum(centre * (1 + step) ** 3 * boost, np.finfo(centre.dtype).tiny)


@_transform_uniforms.defjvp
def _differentiate_at_fixed_quantile(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value = _transform_uniforms(*primals)
    return value, lax.random_gamma_grad(primals[0], value) * tangents[0]


@jax.jit
def sample_gamma(key: Array, concentration: Float[Array, "*entry"]) -> Float[Array, "*entry"]:
    """Return one draw at unit rate for each `concentration`, differentiable in it."""
    shape, dtype = (2 * PROPOSAL_COUNT + 1, *concentration.shape), concentration.dtype
    return _transform_uniforms(concentration, jax.random.uniform(key, shape, dtype))


class Gamma(dist.Gamma):  # type: ignore[misc]
    """NumPyro's `Gamma`, drawn by `sample_gamma`."""

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        concentration = jnp.asarray(self.concentration, jnp.result_type(self.concentration, float))
        draws = sample_gamma(key, jnp.broadcast_to(concentration, sample_shape + self.batch_shape))
        return jnp.asarray(draws / self.rate)
