import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from ppfusion.distributions import (
    LaplaceMixture,
    PieceMixture,
    Pieces,
    RectifiedGaussian,
    RectifiedMixture,
)
from ppfusion.distributions.gamma import Gamma
from ppfusion.distributions.tilt import sample_tilted, tilt_prior

CENTRES = [-1e6, -1e3, -40.0, -13.5, -3.0, -2.0, -0.5, 0.0, 0.5, 3.0, 40.0, 1e6]
FLOAT_TOLERANCES = [
    pytest.param(False, 1e-4, id="float32"),
    pytest.param(True, 1e-11, id="float64"),
]
WEIGHTS = np.array([0.7, 0.3])
RATES = np.array([8.0, 0.5])
KEY = jax.random.key(0)


def compute_exact_moments(t):
    """Return the mean, variance and entropy of a unit Gaussian at `t`, truncated at zero."""
    hazard = mpmath.npdf(t) / mpmath.ncdf(t)
    entropy = mpmath.log(mpmath.sqrt(2 * mpmath.pi * mpmath.e) * mpmath.ncdf(t)) - t * hazard / 2
    return t + hazard, 1 - hazard * (t + hazard), entropy


@pytest.mark.parametrize(("x64", "tolerance"), FLOAT_TOLERANCES)
def test_moments_entropy_and_their_gradients_are_exact_in_the_tails(x64, tolerance):
    def compute_summary(t):
        distribution = RectifiedGaussian(t, 1.0)
        return jnp.stack([distribution.mean, distribution.variance, distribution.entropy()])

    with mpmath.workdps(90):
        values = [compute_exact_moments(mpmath.mpf(t)) for t in CENTRES]
        step = mpmath.mpf(10) ** -20
        gradients = [
            [(b - a) / step for a, b in zip(v, compute_exact_moments(t + step))]
            for t, v in zip(CENTRES, values)
        ]
    with jax.enable_x64(x64):
        evaluate = jax.jit(jax.vmap(lambda t: (compute_summary(t), jax.jacrev(compute_summary)(t))))
        actual, actual_gradients = evaluate(jnp.array(CENTRES))
    np.testing.assert_allclose(actual, np.array(values, float), rtol=tolerance)
    np.testing.assert_allclose(
        actual_gradients, np.array(gradients, float), rtol=30 * tolerance, atol=1e-30
    )


def test_gamma_draws_and_their_gradients_match_scipy():
    concentrations = np.float32([0.2, 0.99, 1, 2.5, 40, 1e4, 1e7])
    draws = Gamma(concentrations, 2.0).sample(KEY, (20_000,))
    for concentration, values in zip(concentrations.tolist(), np.asarray(draws, float).T):
        assert stats.kstest(values, stats.gamma(concentration, scale=0.5).cdf).pvalue > 1e-3

    def compute_mean(concentration):
        return Gamma(concentration, 2.0).sample(KEY, (4000,)).mean()

    slopes = jax.jit(jax.vmap(jax.grad(compute_mean)))(concentrations[:5])
    np.testing.assert_allclose(slopes, 0.5, rtol=0.1)


@pytest.mark.parametrize("x64", [False, True])
def test_sample_moments_and_gradients_are_exact_in_the_tails(x64):
    def sample_values(t):
        return RectifiedGaussian(t, 1.0).sample(KEY, (20_000,))

    with jax.enable_x64(x64):
        centres = jnp.array(CENTRES)
        values, gradients = jax.jit(lambda t: jax.jvp(sample_values, (t,), (jnp.ones_like(t),)))(
            centres
        )
    for t, value, gradient in zip(CENTRES, np.array(values, float).T, np.array(gradients, float).T):
        with mpmath.workdps(90):
            mean, variance, _ = map(float, compute_exact_moments(mpmath.mpf(t)))
        assert value.min() > 0
        assert abs(value.mean() - mean) < 0.03 * np.sqrt(variance)
        assert value.var() == pytest.approx(variance, rel=0.06)
        assert gradient.mean() == pytest.approx(variance, rel=0.04)  # d mean / d loc


def test_density_and_cdf_match_scipy():
    x = np.linspace(0, 5, 11)
    for loc in (-4.0, 0.0, 2.0):
        actual = RectifiedGaussian(loc, 0.7)
        expected = stats.truncnorm(-loc / 0.7, np.inf, loc, 0.7)
        np.testing.assert_allclose(actual.log_prob(x), expected.logpdf(x), rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(actual.cdf(x), expected.cdf(x), atol=1e-6)


DISTRIBUTION_FACTORIES = {
    "rectified": lambda loc: RectifiedGaussian(loc, 0.6),
    "mixture": lambda loc: RectifiedMixture(loc, 0.6, WEIGHTS, RATES),
    "signed": lambda loc: RectifiedMixture(loc, 0.6, WEIGHTS, RATES, signed=True),
    "gaussian pieces": lambda loc: RectifiedMixture(loc, 0.6, WEIGHTS, -RATES, np.array([9.0, 1])),
}
GRID = np.linspace(-25, 25, 200_000)


def evaluate_on_grid(distribution):
    grid = GRID[np.asarray(distribution.support(GRID))]
    return grid, np.exp(np.asarray(jax.jit(distribution.log_prob)(grid), float)) * (50 / 199_999)


def make_numerical_cdf(grid, mass):
    return lambda x: np.interp(x, grid, mass.cumsum() - mass / 2)


@pytest.mark.parametrize("name", DISTRIBUTION_FACTORIES)
def test_density_moments_draws_and_gradients_agree(name):
    make_distribution = DISTRIBUTION_FACTORIES[name]
    distribution = make_distribution(0.9)
    grid, mass = evaluate_on_grid(distribution)
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert mass @ grid == pytest.approx(float(distribution.mean), abs=1e-4)
    assert mass @ grid**2 == pytest.approx(
        float(distribution.variance + distribution.mean**2), abs=1e-4
    )
    assert np.isfinite(distribution.log_prob(0.0))
    assert distribution.has_rsample

    def sample_values(loc):
        return make_distribution(loc).rsample(KEY, (20_000,))

    values, gradients = jax.jit(lambda loc: jax.jvp(sample_values, (loc,), (1.0,)))(0.9)
    cdf = make_numerical_cdf(grid, mass)
    assert stats.kstest(values, cdf).pvalue > 0.001
    np.testing.assert_allclose(distribution.cdf(values), cdf(values), atol=1e-3)
    assert gradients.mean() == pytest.approx(float(distribution.variance) / 0.6**2, rel=0.04)


def test_draws_carry_the_gradient_of_the_mixture_weights():
    def make_mixture(weight):
        return RectifiedMixture(0.9, 0.6, jnp.stack([weight, 1 - weight]), RATES)

    sampled_gradient = jax.jit(jax.grad(lambda w: make_mixture(w).sample(KEY, (20_000,)).mean()))(
        0.7
    )
    assert sampled_gradient == pytest.approx(
        float(make_mixture(0.71).mean - make_mixture(0.69).mean) / 0.02, rel=0.04
    )


@pytest.mark.parametrize(
    "prior",
    [
        LaplaceMixture(WEIGHTS, RATES),
        PieceMixture(Pieces(WEIGHTS, np.array([-4.0, 1]), np.array([4.0, 1]), signed=True)),
    ],
)
def test_priors_are_normalised_and_draw_from_their_density(prior):
    grid, mass = evaluate_on_grid(prior)
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    draws = prior.sample(KEY, (5000,))
    assert stats.kstest(draws, make_numerical_cdf(grid, mass)).pvalue > 0.001


@given(st.floats(-30, 30), st.floats(0.2, 50), st.booleans(), st.booleans())
def test_tilting_matches_quadrature(loc, precision, signed, gaussian):
    linear = loc * np.sqrt(precision) / 5
    precisions = np.array([30.0, 0.2]) if gaussian else None
    heights = WEIGHTS * RATES
    if gaussian:
        densities = [
            lambda x, r=r, p=p: np.exp(-r * x - p * x * x / 2) for r, p in zip(RATES, precisions)
        ]
        heights = WEIGHTS / [integrate.quad(density, 0, np.inf)[0] for density in densities]
    x = GRID if signed else GRID[GRID > 0]
    decay = RATES * np.abs(x)[:, None] + (precisions if gaussian else 0) * x[:, None] ** 2 / 2
    factor = linear * x - precision * x**2 / 2
    mass = np.exp(-decay) @ heights / (1 + signed) * np.exp(factor) * (x[1] - x[0])
    probability = mass / mass.sum()
    expected = (
        probability @ x,
        probability @ x**2 - (probability @ x) ** 2,
        probability @ factor - np.log(mass.sum()),
    )
    pieces = Pieces(WEIGHTS, RATES, precisions, signed)
    actual = jax.jit(tilt_prior)(pieces, jnp.float32(linear), jnp.float32(precision))[:3]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "pieces",
    [
        Pieces(WEIGHTS, RATES, signed=True),
        Pieces(WEIGHTS, np.zeros(2), np.array([30.0, 0.2]), signed=True, gaussian=True),
    ],
    ids=["laplace", "gaussian"],
)
def test_tilted_moments_and_samples_match_prior_times_factor(pieces):
    linear, precision = 1.5, 2.0
    grid, prior_mass = evaluate_on_grid(PieceMixture(pieces))
    log_factor = linear * grid - precision * grid**2 / 2
    mass = prior_mass * np.exp(log_factor)
    normalizer = mass.sum()
    mass /= normalizer

    @jax.jit
    def tilt_and_sample(linear_terms):
        tilted = tilt_prior(pieces, linear_terms, jnp.full_like(linear_terms, precision))
        return [field[0] for field in tilted[:3]], sample_tilted(pieces, tilted, KEY)

    actual, samples = tilt_and_sample(jnp.full(20_000, linear))
    mean = mass @ grid
    expected = mean, mass @ (grid - mean) ** 2, mass @ log_factor - np.log(normalizer)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert stats.kstest(samples, make_numerical_cdf(grid, mass)).pvalue > 0.001


def test_tilting_in_float32_matches_float64_at_extreme_centres():
    centres = np.array(CENTRES[:-1] + [1e5])
    precision = 1e6
    results = []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            arguments = Pieces(WEIGHTS, RATES), centres * precision**0.5, jnp.array(precision)
            results.append(np.array(jax.jit(tilt_prior)(*arguments)[:3]))
    np.testing.assert_allclose(*results, rtol=2e-4)
