"""Spectra at equal time steps during the reaction A -> B -> C, with unknown rate constants."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import expm

from ppfusion.models import observe_noisy


def model(y):
    """`y` has shape (time, bin). The unit of time for `rates` is the duration of the series."""
    num_times, num_bins = y.shape
    rate_prior = dist.LogNormal(jnp.log(3), 1).expand((2,))
    rate_ab, rate_bc = numpyro.sample("rates", rate_prior.to_event())
    rate_matrix = jnp.array([[-rate_ab, rate_ab, 0], [0, -rate_bc, rate_bc], [0, 0, 0]])
    transition_matrix = expm(rate_matrix / (num_times - 1))
    _, concentrations = lax.scan(
        lambda state, _: (state @ transition_matrix, state), jnp.eye(3)[0], length=num_times
    )
    mixing = numpyro.deterministic("mixing", concentrations)

    source_prior = dist.HalfNormal(3 * jnp.nanstd(y)).expand((3, num_bins))
    sources = numpyro.sample("sources", source_prior.to_event())
    observe_noisy(mixing @ sources, y)
