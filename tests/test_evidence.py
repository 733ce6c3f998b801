"""The annealed evidence and its symmetries, held-out scores, and the outputs of `compare`."""

import math
from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import ppfusion as ppf
from ppfusion.held_out import compute_held_out_densities, select_held_out_cells
from ppfusion.inference.symmetry import estimate_log_multiplicity, find_symmetries
from tests.oracles import estimate_monte_carlo_elbo

RNG = np.random.default_rng(4)
NOISE_SD = 0.4
MIXTURES = np.array([[1.5, 0.1], [0.8, 0.8], [0.1, 1.5]]) @ RNG.normal(size=(2, 12))
MIXTURES += NOISE_SD * RNG.normal(size=MIXTURES.shape)


def find_product_symmetries(sites, signed_names, source_weights=1.0):
    def compute_energy(values):
        prediction = values["mixing"] @ values["sources"]
        return np.sin(prediction + np.arange(prediction.size).reshape(prediction.shape)).sum() + (
            np.sum(source_weights * values["sources"] ** 2)
        )

    return find_symmetries(
        sites,
        signed_names,
        lambda transform: math.isclose(compute_energy(transform(sites)), compute_energy(sites)),
    )


@pytest.mark.parametrize(
    ("signed_names", "source_weights", "group_size"),
    [
        ({"sources"}, 1.0, 6),
        ({"sources", "mixing"}, 1.0, 48),
        (set(), np.array([[2.0], [1.0], [1.0]]), 2),
        (set(), np.array([[3.0], [2.0], [1.0]]), 1),
    ],
)
def test_multiplicity_is_group_size_until_draws_mix(signed_names, source_weights, group_size):
    rng = np.random.default_rng(0)
    sites = {"mixing": rng.normal(size=(3, 3)), "sources": rng.normal(size=(3, 7))}
    symmetries = find_product_symmetries(sites, signed_names, source_weights)
    multiplicity = estimate_log_multiplicity(symmetries, [sites], np.ones(1), sites)
    assert multiplicity == pytest.approx(math.log(group_size))

    draws = [
        {name: rng.normal(size=value.shape) for name, value in sites.items()} for _ in range(2000)
    ]
    weights = np.full(len(draws), 1 / len(draws))
    assert estimate_log_multiplicity(symmetries, draws, weights, sites) < 0.25


def model_with_signed_product(y):
    first, second = (numpyro.sample(name, dist.Normal()) for name in ("first", "second"))
    numpyro.sample("y", dist.Normal(first * second, 0.5), obs=y)


@pytest.mark.slow
def test_log_evidence_counts_an_isolated_mirror_mode():
    y = np.array([5.8, 6.2, 6.1])
    grid, step = np.linspace(-8, 8, 1201, retstep=True)
    log_prior = stats.norm.logpdf(grid)
    log_likelihood = stats.norm(np.outer(grid, grid)[..., None], 0.5).logpdf(y).sum(-1)
    expected = logsumexp(log_likelihood + np.add.outer(log_prior, log_prior)) + 2 * np.log(step)
    fit = ppf.fit(model_with_signed_product, y)
    assert fit.log_evidence(500)[0] == pytest.approx(expected, abs=0.15)


def model_with_gaussian_sources(y, *, num_sources):
    mixing = numpyro.sample("mixing", dist.HalfNormal().expand((3, num_sources)).to_event())
    sources = numpyro.sample("sources", dist.Normal().expand((num_sources, 12)).to_event())
    numpyro.sample("y", dist.Normal(mixing @ sources, NOISE_SD).to_event(2), obs=y)


def integrate_mixing(count, draw_count=200_000):
    mixing = np.abs(np.random.default_rng(0).normal(size=(draw_count, 3, count)))
    covariances = mixing @ mixing.mT + NOISE_SD**2 * np.eye(3)
    squares = (np.linalg.inv(covariances) * (MIXTURES @ MIXTURES.T)).sum((1, 2))
    log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
    return logsumexp(-(squares + 12 * log_determinants) / 2) - np.log(draw_count)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The best num_sources")
def test_checked_probabilities_match_brute_force():
    table = ppf.compare(model_with_gaussian_sources, MIXTURES, num_sources=[2, 3], check=True)
    expected = [integrate_mixing(count) for count in (2, 3)]
    np.testing.assert_allclose(table["log_evidence"], expected, atol=1)
    np.testing.assert_allclose(np.log2(table["probability"] / softmax(expected)), 0, atol=1)
    assert np.isfinite(table["held_out"]).all()


def model_with_one_level(y):
    level = numpyro.sample("level", dist.Normal(0.0, 10.0))
    numpyro.sample("readings", dist.Normal(level, 1.0), obs=y)


@pytest.mark.slow
def test_held_out_cells_are_masked_and_scored_by_the_program():
    y = np.random.default_rng(0).normal(size=40)
    is_held_out = select_held_out_cells(y.shape)
    y[is_held_out] += 3
    fit_function = partial(ppf.fit, model_with_one_level)
    densities = compute_held_out_densities(fit_function, y, fit_function(y))
    training = y[~is_held_out]
    predictive = stats.norm(training.mean(), np.sqrt(1 + 1 / len(training)))
    np.testing.assert_allclose(densities, predictive.logpdf(y[is_held_out]), atol=0.25)


def test_compare_returns_fits_plot_and_report(table, tmp_path):
    result, fits = ppf.compare(
        ppf.models.separation, table.y, num_sources=[2, 3, 4], return_fits=True
    )
    assert {count: fit.num_sources for count, fit in fits.items()} == {2: 2, 3: 3, 4: 4}
    np.testing.assert_allclose([fit.elbo for fit in fits.values()], result["elbo"])
    bars = ppf.plot_comparison(result).axes[1].patches
    np.testing.assert_allclose([bar.get_height() for bar in bars], result["probability"])

    path = tmp_path / "comparison.html"
    named = {"<b>three": fits[3], "two": fits[2]}
    ppf.report_comparison(ppf.compare(named), path, named)
    page = path.read_text()
    assert "most probable model is &lt;b&gt;three" in page and "<b>" not in page
    assert f"{fits[2].elbo:,.1f}" in page and "<h2>Sources" in page
    with pytest.raises(FileExistsError):
        ppf.report_comparison(result, path)


@pytest.mark.slow
def test_approximate_elbo_reports_its_error(table_fit):
    assert table_fit.elbo_error == 0
    rng = np.random.default_rng(0)
    y = np.tanh(np.outer([1, 2, 0.5], rng.normal(size=200))) + 0.05 * rng.normal(size=(3, 200))
    fit = ppf.fuse(y)
    estimate, standard_error = estimate_monte_carlo_elbo(fit)
    assert 0 < fit.elbo_error < 10
    assert abs(fit.elbo - estimate) < 3 * math.hypot(fit.elbo_error, standard_error)


def model_with_one_source(y):
    mixing = numpyro.sample("mixing", dist.HalfNormal().expand((len(y), 1)).to_event())
    sources = numpyro.sample("sources", dist.HalfNormal().expand((1, y.shape[1])).to_event())
    numpyro.sample("y", dist.Normal(mixing @ sources, 0.1), obs=y)


@pytest.mark.slow
def test_held_out_cells_do_not_reach_the_fast_method():
    rng = np.random.default_rng(0)
    clean = np.outer(rng.uniform(0.5, 1, 10), rng.uniform(0.5, 2, 20))
    y = clean + 0.1 * rng.normal(size=clean.shape) + select_held_out_cells(clean.shape)
    fit_function = partial(ppf.fit, model_with_one_source)
    densities = compute_held_out_densities(fit_function, y, fit_function(y))
    # An error of 10 standard deviations costs about 45 nats, and under 35 if it was fitted.
    assert densities.mean() < -40
