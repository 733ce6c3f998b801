"""Separation through a detector whose reading is a power of the intensity."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from ppfusion.models import observe_noisy
from ppfusion.priors import HalfLaplace, LaplaceMixture


def model(y, *, num_sources):
    """`y` has shape (channel, *grid)."""
    num_channels, *grid = y.shape
    mixing_prior = HalfLaplace()("mixing").expand((num_channels, num_sources))
    mixing = numpyro.sample("mixing", mixing_prior.to_event())
    source_prior = LaplaceMixture()("sources").expand((num_sources, *grid))
    sources = numpyro.sample("sources", source_prior.to_event())

    gamma = numpyro.sample("gamma", dist.LogNormal(0, 0.3))
    data_scale = jnp.nanstd(y)
    # The offset keeps the gradient of the power finite at zero.
    intensity = jnp.tensordot(mixing, sources, 1) / data_scale + 1e-6
    observe_noisy(data_scale * intensity**gamma, y)
