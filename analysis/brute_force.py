"""The evidence of a small program without its guide, as an oracle for `Fit.log_evidence`.

The sites that are jointly Gaussian given the others are integrated exactly. The few others are
integrated by importance sampling, from a mixture that starts at the prior and adapts in stages.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import potential_energy
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture

COMPONENT_COUNT = 16
DEFENSIVE_FRACTION = 0.1
TAIL_DEGREES = 5
MAX_ROUND_COUNT = 25
TARGET_ERROR = 0.04


def build_marginal_density(model, gaussian_sites):
    """Return the log density of the other sites' unconstrained vector, and draws of its prior."""

    def sample_unconstrained(key):
        trace = handlers.trace(handlers.seed(model, key)).get_trace()
        return {
            name: biject_to(site["fn"].support).inv(site["value"])
            for name, site in trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }

    draws = jax.jit(jax.vmap(sample_unconstrained))(jax.random.split(jax.random.key(0), 2000))
    inner = {name: jnp.zeros(draws.pop(name).shape[1:]) for name in gaussian_sites & draws.keys()}
    origin, unravel_inner = ravel_pytree(inner)
    unravel_outer = ravel_pytree({name: values[0] for name, values in draws.items()})[1]

    def compute_log_marginal(outer):
        def compute_energy(vector):
            return potential_energy(model, (), {}, unravel_outer(outer) | unravel_inner(vector))

        gradient, multiply_hessian = jax.linearize(jax.grad(compute_energy), origin)
        factor = jnp.linalg.cholesky(jax.vmap(multiply_hessian)(jnp.eye(len(origin))))
        mode = -jax.scipy.linalg.cho_solve((factor, True), gradient)
        log_volume = len(origin) * np.log(2 * np.pi) / 2 - jnp.log(jnp.diag(factor)).sum()
        return log_volume - compute_energy(mode)

    prior_draws = np.asarray(jax.vmap(lambda sites: ravel_pytree(sites)[0])(draws))
    return jax.jit(lambda x: jax.lax.map(compute_log_marginal, x, batch_size=250)), prior_draws


def integrate_evidence(fit, gaussian_sites, draw_count=6000):
    """Return the log evidence of the program of `fit`, and its standard error.

    An error of e means that 1 / e^2 draws were effective.
    """
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        params = jax.tree.map(jnp.float64, fit.params)
        model = handlers.substitute(fit.model, params)
        compute_log_marginal, prior_draws = build_marginal_density(model, set(gaussian_sites))
        wide = stats.multivariate_t(prior_draws.mean(0), np.diag(prior_draws.var(0)), TAIL_DEGREES)
        components, fractions = [wide], np.ones(1)
        for _ in range(MAX_ROUND_COUNT):
            counts = rng.multinomial(draw_count, fractions)
            draws = [
                c.rvs(count, rng).reshape(count, c.dim) for c, count in zip(components, counts)
            ]
            points = np.concatenate(draws)
            log_proposal = logsumexp([c.logpdf(points) for c in components], 0, fractions[:, None])
            log_weights = np.asarray(compute_log_marginal(points)) - log_proposal
            log_weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
            if (error := np.linalg.norm(softmax(log_weights))) < TARGET_ERROR:
                break
            components, fractions = fit_proposal(rng, wide, points, log_weights)
    return logsumexp(log_weights) - np.log(draw_count), error


def fit_proposal(rng, wide, points, log_weights):
    """Return the components and fractions of `wide` mixed with a fit to the tempered draws."""
    for power in np.geomspace(1, 1e-6, 60):
        weights = softmax(power * log_weights)
        if np.linalg.norm(weights) < TARGET_ERROR:
            break
    resampled = points[rng.choice(len(points), len(points) // 2, p=weights)]
    mixture = GaussianMixture(COMPONENT_COUNT, tol=0.05, random_state=0).fit(resampled)
    # A component that fits a few repeated draws would be too narrow.
    floor = 0.1 * np.average(mixture.covariances_, 0, mixture.weights_)
    components = [
        stats.multivariate_t(mean, covariance + floor, TAIL_DEGREES)
        for mean, covariance in zip(mixture.means_, mixture.covariances_)
    ]
    fractions = np.append((1 - DEFENSIVE_FRACTION) * mixture.weights_, DEFENSIVE_FRACTION)
    return [*components, wide], fractions
