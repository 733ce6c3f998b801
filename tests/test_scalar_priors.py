"""Any scalar NumPyro distribution as a prior on the fast method."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

import ppfusion as ppf
from ppfusion.distributions.quadrature import TiltedDensity, compute_tilted_moments
from ppfusion.distributions.scalar import ScalarDensity
from ppfusion.priors import resolve_prior
from tests.oracles import assert_elbo_matches_numpyro


class UserLogistic(dist.Distribution):
    support = dist.constraints.real

    def log_prob(self, value):
        return -value - 2 * jnp.logaddexp(0, -value)

    def sample(self, key, sample_shape=()):
        return jax.random.logistic(key, sample_shape)


def compute_spike_and_slab(x):
    return np.logaddexp(stats.norm(0, 0.01).logpdf(x), stats.norm(2, 0.5).logpdf(x)) - np.log(2)


PRIORS = {
    "gamma": (lambda: dist.Gamma(0.3, 3.0), stats.gamma(0.3, scale=1 / 3).logpdf),
    "lognormal": (lambda: dist.LogNormal(-1.0, 1.5), stats.lognorm(1.5, scale=np.exp(-1)).logpdf),
    "student_t": (lambda: dist.StudentT(3.0, 0.5, 0.2), stats.t(3, 0.5, 0.2).logpdf),
    "normal": (lambda: dist.Normal(1.0, 0.5), stats.norm(1, 0.5).logpdf),
    "uniform": (lambda: dist.Uniform(0.0, 2.0), stats.uniform(0, 2).logpdf),
    "half_cauchy": (lambda: dist.HalfCauchy(0.1), stats.halfcauchy(scale=0.1).logpdf),
    "truncated": (
        lambda: dist.TruncatedNormal(1.0, 1.0, low=0.0),
        stats.truncnorm(-1, np.inf, 1).logpdf,
    ),
    "mixture": (
        lambda: dist.MixtureSameFamily(
            dist.Categorical(jnp.array([0.5, 0.5])),
            dist.Normal(jnp.array([0.0, 2.0]), jnp.array([0.01, 0.5])),
        ),
        compute_spike_and_slab,
    ),
    "user_class": (UserLogistic, stats.logistic.logpdf),
}


def integrate_tilted(log_prior, loc, scale):
    """Return the mean, variance and KL divergence on a dense grid, in float64."""
    offsets = np.geomspace(1e-30, 200, 60_000)
    edges = np.unique(
        [*-offsets, 0, *offsets, *(2 - offsets), *(loc + scale * np.linspace(-9, 9, 2000))]
    )
    x = (edges[1:] + edges[:-1]) / 2
    log_factor = -0.5 * ((x - loc) / scale) ** 2
    log_weights = log_prior(x) + log_factor + np.log(np.diff(edges))
    weights = np.exp(log_weights - logsumexp(log_weights))
    mean = weights @ x
    return mean, weights @ (x - mean) ** 2, weights @ log_factor - logsumexp(log_weights)


@pytest.mark.parametrize("name", PRIORS)
def test_quadrature_matches_dense_integration(name):
    create_prior, log_prior = PRIORS[name]
    density = resolve_prior("prior", create_prior()).density
    loc, scale = np.reshape(
        np.meshgrid([-2, -0.05, 0, 0.03, 0.7, 1.9, 4], [0.01, 0.2, 1, 10]), (2, -1)
    )
    moments = compute_tilted_moments(density, np.float32(loc / scale**2), np.float32(scale**-2))
    mean, variance, kl = np.transpose(
        [integrate_tilted(log_prior, *factor) for factor in zip(loc, scale)]
    )
    np.testing.assert_allclose((moments.mean - mean) / variance**0.5, 0, atol=0.02)
    np.testing.assert_allclose(moments.variance, variance, rtol=0.03)
    np.testing.assert_allclose(moments.kl, kl, atol=0.02)


def test_tilted_samples_and_gradients_match_moments():
    density = resolve_prior("prior", dist.Gamma(0.3, 3.0)).density
    loc, scale = jnp.array([-0.1, 0.2, 1.0]), 0.1

    def sample(loc):
        return TiltedDensity(density, loc, scale).sample(jax.random.key(0), (20_000,))

    draws, tangents = jax.jvp(sample, (loc,), (jnp.ones(3),))
    tilted = TiltedDensity(density, loc, scale)
    np.testing.assert_allclose(draws.mean(0), tilted.mean, rtol=0.04)
    np.testing.assert_allclose(draws.var(0), tilted.variance, rtol=0.08)
    np.testing.assert_allclose(tangents.mean(0), tilted.variance / scale**2, rtol=0.08)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda: dist.Poisson(2.0), "normalized density"),
        (lambda: dist.Normal(jnp.zeros(3)), r"has shape \(3,\)"),
    ],
)
def test_unsupported_distribution_raises(prior, message):
    with pytest.raises(ValueError, match=f"mixing_prior.*{message}"):
        resolve_prior("mixing_prior", prior())


def test_definition_accepts_only_distribution_classes():
    with pytest.raises(ValueError, match="not a distribution"):
        ScalarDensity('{"class": "biject_to", "arguments": {}}', 0, 1).build_distribution()


@pytest.mark.slow
def test_separation_uses_the_distribution_in_data_units(tmp_path):
    rng = np.random.default_rng(0)
    sources = rng.gamma(0.5, 4000, (2, 60))
    clean = rng.uniform(0, 1, (8, 2)) @ sources
    y = clean + 50 * rng.normal(size=clean.shape)
    priors = {"prior": dist.Gamma(0.5, 1 / 4000), "mixing_prior": dist.Uniform(0.0, 1.0)}
    fit = ppf.separate(y, num_sources=2, baseline="none", noise="gaussian", **priors)
    assert fit.converged and fit.prior == "Gamma(0.5, 0.00025)"
    assert_elbo_matches_numpyro(fit)
    assert np.std(fit.predict() - clean) < 0.7 * 50
    assert float(fit.mean["sources"].mean()) == pytest.approx(sources.mean(), rel=0.3)
    assert 0.9 < fit.mean["mixing"].max() <= 1

    fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.problem.options.prior == fit.problem.options.prior
    np.testing.assert_allclose(loaded.ensemble.sd["sources"], fit.ensemble.sd["sources"])
    for draw, expected in zip(loaded.sample_sites(8, 0), fit.sample_sites(8, 0), strict=True):
        np.testing.assert_allclose(draw["sources"], expected["sources"], rtol=1e-5)
        assert draw["sources"].min() > 0 and draw["mixing"].max() <= 1


@pytest.mark.slow
def test_deconvolution_accepts_distributions():
    rng = np.random.default_rng(0)
    scene = rng.gamma(0.2, 50, 84)
    y = np.convolve(scene, [0.1, 0.2, 0.4, 0.2, 0.1], "valid") + 0.3 * rng.normal(size=80)
    priors = {"prior": dist.Gamma(0.2, 0.02), "kernel_prior": dist.LogNormal(-3.0, 2.0)}
    fit = ppf.deconvolve(y, kernel_size=9, noise="gaussian", **priors)
    assert_elbo_matches_numpyro(fit)
    assert np.corrcoef(fit.mean["sources"][0], scene[2:-2])[0, 1] > 0.9
