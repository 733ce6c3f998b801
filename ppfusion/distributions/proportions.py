"""A prior on mixing weights: each channel's total, times fractions that may be zero."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float
from numpyro.distributions import Distribution, MultivariateNormal, constraints

from ppfusion.distributions.smooth import log_soft_step

ZERO_FRACTION_SD = 0.006
"""The width of a zero, relative to the source's mean fraction: the purity of a good standard."""
REPLICATE_SD = 0.03
"""The repeatability of a mixture, relative to the spread of all mixtures in each direction."""
TOTAL_PRECISION_PRIOR = (0.1, 1e-7)
"""The Gamma prior on the precision of free log totals: nearly log-uniform, up to exact closure."""
TOTAL_LOCATION_WEIGHT = 0.01
"""The prior on the mean of free log totals counts as this many channels."""


def compute_fraction_log_density(
    fraction: Array,
    concentration: Array,
    total_concentration: Array,
    zero_logit: Array,
    noise_sd: Any = 1e-12,
    zero_sd: Any = ZERO_FRACTION_SD,
) -> Array:
    """Return one source's factor in the density of the fractions, convolved with `noise_sd`.

    It is a mixture of the Dirichlet's factor and a spike at zero. The spike's weight renormalizes
    the Dirichlet over the other sources: exactly for one zero in a channel, and to less than 1 for
    several. The convolution takes the Dirichlet's factor at the mean of the truncated Gaussian.
    """
    root = jnp.sqrt(fraction**2 + 1.5 * noise_sd**2) + jnp.abs(fraction)
    truncated_mean = 0.5 * jnp.where(fraction > 0, root, 1.5 * noise_sd**2 / root)
    mean_fraction = concentration / total_concentration
    # Noise lowers the peak of the density, so that an ill-conditioned rotation gains nothing.
    truncated_mean /= jnp.sqrt(1 + (noise_sd / mean_fraction) ** 2)
    log_present = (concentration - 1) * jnp.log(truncated_mean) + log_soft_step(fraction / noise_sd)
    # A half-normal spike plus Gaussian noise is skew-normal.
    variance = noise_sd**2 + (zero_sd * mean_fraction) ** 2
    log_absent = -0.5 * (fraction**2 / variance + jnp.log(jnp.pi / 2 * variance))
    log_absent += log_soft_step(fraction / noise_sd * (zero_sd * mean_fraction / variance**0.5))
    log_absent += gammaln(concentration) + gammaln(total_concentration - concentration)
    log_absent += zero_logit - gammaln(total_concentration)
    return jnp.logaddexp(log_present, log_absent) - jax.nn.softplus(zero_logit)


def compute_total_log_density(
    totals: Float[Array, " channel"], concentration: Float[Array, " source"], mask: Array
) -> Array:
    """Return the terms of the log density of the weights that no single fraction enters.

    With probability 1/2 the totals are Gamma-distributed, which makes the weights independent.
    Otherwise they are log-normal with an unknown spread, which covers closure and dilution.
    """
    count, log_totals, shape = mask.sum(), jnp.log(totals), concentration.sum()
    mean_log = (mask * log_totals).sum() / count
    log_independent = count * (shape * (jnp.log(shape) + mean_log) - gammaln(shape))
    log_independent -= shape * (mask * totals).sum()

    prior_shape, prior_rate = TOTAL_PRECISION_PRIOR
    shrinkage = TOTAL_LOCATION_WEIGHT / (TOTAL_LOCATION_WEIGHT + count)
    scatter = (mask * (log_totals - mean_log) ** 2).sum() + shrinkage * count * mean_log**2
    log_free = gammaln(prior_shape + count / 2) + jnp.log(shrinkage) / 2
    log_free += prior_shape * math.log(prior_rate) - math.lgamma(prior_shape)
    log_free -= (prior_shape + count / 2) * jnp.log(prior_rate + scatter / 2)
    log_free -= count / 2 * math.log(2 * math.pi)

    # The Dirichlet's normalizer, and the Jacobian from (log total, fractions) to the weights.
    log_rest = gammaln(shape) - gammaln(concentration).sum() - len(concentration) * mean_log
    return jnp.logaddexp(log_independent, log_free) - math.log(2) + count * log_rest


class ScaledProportions(Distribution):  # type: ignore[misc]
    """Rows of non-negative weights, each a total times Dirichlet fractions with zeros.

    Args:
        num_channels: The number of rows.
        concentration: The Dirichlet's parameters, shape (source,), with at least 2 sources.
        zero_logit: The log odds that a weight is zero.
        originals: For each row, the index of the first row that it replicates, or its own. A
            replicate is Gaussian about that row, and is no further evidence on the fractions.
            Empty means that no row is a replicate.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative, 2)
    pytree_data_fields = ("concentration", "zero_logit")
    pytree_aux_fields = ("originals",)

    def __init__(
        self,
        num_channels: int,
        concentration: Any,
        zero_logit: Any,
        originals: tuple[int, ...] = (),
        *,
        validate_args: bool | None = None,
    ):
        self.concentration, self.zero_logit = concentration, zero_logit
        self.originals = originals or tuple(range(num_channels))
        super().__init__((), (num_channels, len(concentration)), validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return a sample of the component with independent weights."""
        weight_key, zero_key = jax.random.split(key)
        shape = sample_shape + self.event_shape
        weights = jax.random.gamma(weight_key, self.concentration, shape) / self.concentration.sum()
        is_zero = jax.random.bernoulli(zero_key, jax.nn.sigmoid(self.zero_logit), shape)
        weights *= jnp.where(is_zero, ZERO_FRACTION_SD, 1)
        return jnp.asarray(weights[..., np.array(self.originals), :])

    def log_prob(self, value: Any) -> Array:
        originals = np.array(self.originals)
        is_replicate = originals != np.arange(len(originals))

        def compute_log_density(rows: Float[Array, "channel source"]) -> Array:
            weights = rows[~is_replicate]
            totals = weights.sum(1)
            log_fractions = compute_fraction_log_density(
                weights / totals[:, None],
                self.concentration,
                self.concentration.sum(),
                self.zero_logit,
            )
            mask = jnp.ones_like(totals)
            log_density = log_fractions.sum()
            if is_replicate.any():
                # This covariance rotates with the weights, so replicates favour no rotation.
                covariance = REPLICATE_SD**2 * weights.T @ weights / len(weights)
                replicates = MultivariateNormal(rows[originals[is_replicate]], covariance)
                log_density += replicates.log_prob(rows[is_replicate]).sum()
            return log_density + compute_total_log_density(totals, self.concentration, mask)

        return jnp.asarray(jnp.vectorize(compute_log_density, signature="(c,s)->()")(value))
