"""Separation with a smooth baseline for each spectrum, on a cosine basis."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from ppfusion.models import observe_noisy
from ppfusion.priors import HalfLaplace, LaplaceMixture


def model(y, *, num_sources, num_waves=4):
    """`y` has shape (channel, bin). `num_waves` is the number of cosines, the constant included."""
    num_channels, num_bins = y.shape
    mixing_prior = HalfLaplace()("mixing").expand((num_channels, num_sources))
    mixing = numpyro.sample("mixing", mixing_prior.to_event())
    source_prior = LaplaceMixture()("sources").expand((num_sources, num_bins))
    sources = numpyro.sample("sources", source_prior.to_event())

    basis = jnp.cos(jnp.pi * jnp.outer(jnp.arange(num_waves), jnp.linspace(0, 1, num_bins)))
    coefficient_prior = dist.Normal(0, jnp.nanstd(y)).expand((num_channels, num_waves))
    coefficients = numpyro.sample("heights", coefficient_prior.to_event())
    observe_noisy(mixing @ sources + numpyro.deterministic("baseline", coefficients @ basis), y)
