"""Separation of Poisson counts, with a dark count that all cells share."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from ppfusion.models import observe
from ppfusion.priors import HalfLaplace, LaplaceMixture


def model(y, *, num_sources):
    """`y` has shape (channel, *grid)."""
    num_channels, *grid = y.shape
    mixing_prior = HalfLaplace()("mixing").expand((num_channels, num_sources))
    mixing = numpyro.sample("mixing", mixing_prior.to_event())
    source_prior = LaplaceMixture()("sources").expand((num_sources, *grid))
    sources = numpyro.sample("sources", source_prior.to_event())

    dark_count = numpyro.sample("dark", dist.Exponential(1.0))
    observe(dist.Poisson(jnp.tensordot(mixing, sources, 1) + dark_count), y)
