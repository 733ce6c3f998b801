"""The demo's edited program: `models.separation` with weights that follow a rate law."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ppfusion.models import observe_noisy
from ppfusion.priors import LaplaceMixture


def separate_reaction(y: ArrayLike, *, times: ArrayLike) -> None:
    """Spectra, shape (time, bin), of a first-order reaction A -> B with an unknown `rate`."""
    rate = numpyro.sample("rate", dist.LogNormal(-1.0, 1.0))
    remaining = jnp.exp(-rate * jnp.asarray(times))
    mixing = numpyro.deterministic("mixing", jnp.stack([remaining, 1 - remaining], 1))
    source_prior = LaplaceMixture()("sources").expand((2, jnp.shape(y)[1]))
    sources = numpyro.sample("sources", source_prior.to_event())
    observe_noisy(mixing @ sources, y)
