"""A prior on the amounts of materials in a pixel, most of which hold only one to three."""

import itertools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, logsumexp
from jaxtyping import Bool
from numpyro.distributions import Distribution, constraints

ABSENT_RATE = 1e4
"""An absent material's amount is exponential at this rate: zero, but with a density."""
MAX_TRIPLE_SOURCE_COUNT = 10
"""With more materials the triples are too many, and the whole simplex stands in for them."""


def list_faces(num_sources: int) -> Bool[np.ndarray, "face source"]:
    """Return the materials in each pure pixel, pair and triple, and last the whole simplex."""
    max_size = min(3 if num_sources <= MAX_TRIPLE_SOURCE_COUNT else 2, num_sources - 1)
    faces = [
        np.isin(range(num_sources), members)
        for size in (*range(1, max_size + 1), num_sources)
        for members in itertools.combinations(range(num_sources), size)
    ]
    return np.array(faces)


class FaceMixture(Distribution):  # type: ignore[misc]
    """A log-normal brightness times fractions from a mixture over the faces of the simplex.

    Args:
        weights: The probability of each of `list_faces`, on which the fractions are uniform, and
            last that of one Dirichlet, for a common mixture of all materials.
        concentration: That Dirichlet's parameters, shape (source,).
        log_brightness: The mean and the standard deviation of the log of the sum of the amounts.
        grid: The shape of the scene. The event is (source, *grid).
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("weights", "concentration", "log_brightness")

    def __init__(
        self,
        weights: Any,
        concentration: Any,
        log_brightness: Any,
        grid: tuple[int, ...],
        *,
        validate_args: bool | None = None,
    ):
        self.weights, self.concentration = jnp.asarray(weights), jnp.asarray(concentration)
        self.log_brightness = jnp.asarray(log_brightness)
        super().__init__((), (len(concentration), *grid), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative, len(self.event_shape))

    def _get_components(self) -> tuple[Array, Array]:
        """Return each component's members, and its Dirichlet parameters (1 for a non-member)."""
        faces = list_faces(len(self.concentration))
        members = jnp.asarray(np.vstack([faces, faces[-1]]), self.concentration.dtype)
        return members, jnp.ones_like(members).at[-1].set(self.concentration)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        component_key, gamma_key, brightness_key = jax.random.split(key, 3)
        shape = sample_shape + self.event_shape[1:]
        indices = jax.random.categorical(component_key, jnp.log(self.weights), shape=shape)
        members, concentrations = (values[indices] for values in self._get_components())
        gammas = jax.random.gamma(gamma_key, concentrations)
        brightness = dist.LogNormal(*self.log_brightness).sample(brightness_key, (*shape, 1))
        present = brightness * gammas / (members * gammas).sum(-1, keepdims=True)
        amounts = jnp.where(members > 0, present, gammas / ABSENT_RATE)
        return jnp.moveaxis(amounts, -1, len(sample_shape))

    def log_prob(self, value: Any) -> Array:
        grid_ndim = len(self.event_shape) - 1
        amounts = jnp.maximum(jnp.moveaxis(value, -1 - grid_ndim, -1), 1e-30)
        members, concentrations = self._get_components()
        total_concentration = (members * concentrations).sum(1)
        log_brightness = jnp.log(amounts @ members.T)
        log_density = dist.Normal(*self.log_brightness).log_prob(log_brightness)
        log_density += jnp.log(amounts) @ (concentrations - 1).T
        log_density -= total_concentration * log_brightness
        log_density += gammaln(total_concentration) - gammaln(concentrations).sum(1)
        log_density += (np.log(ABSENT_RATE) - ABSENT_RATE * amounts) @ (1 - members).T
        return logsumexp(log_density + jnp.log(self.weights), -1).sum(range(-grid_ndim, 0))
