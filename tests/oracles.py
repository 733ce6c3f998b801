"""Independent computations of values that the package reports."""

from functools import partial

import jax
import numpy as np
from numpyro.infer import Trace_ELBO


def estimate_monte_carlo_elbo(fit, num_draws=400):
    """Return NumPyro's Monte Carlo estimate of the ELBO of `fit`, and its standard error."""

    def sample_elbo(params, key):
        return -Trace_ELBO().loss(key, params, fit.model, fit.guide)

    @jax.jit  # The parameters are arguments, so that fits of one model and data compile once.
    def sample_elbos(params):
        keys = jax.random.split(jax.random.key(0), num_draws)
        return jax.lax.map(partial(sample_elbo, params), keys)

    draws = np.asarray(sample_elbos(fit.params), float)
    return draws.mean(), draws.std() / np.sqrt(num_draws)


def assert_elbo_matches_numpyro(fit, tolerance=0.05, num_draws=400):
    """Assert that `fit.elbo` is within 4 standard errors plus `tolerance` nats of NumPyro's.

    Only fusion needs more `tolerance`: it takes expectations by quadrature and to second order.
    """
    estimate, standard_error = estimate_monte_carlo_elbo(fit, num_draws)
    assert standard_error < 3, (
        f"The standard error, {standard_error:.2f} nats, is too large to test the ELBO."
    )
    assert abs(fit.elbo - estimate) < 4 * standard_error + tolerance
