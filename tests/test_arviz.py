"""The groups of `Fit.to_datatree`, the settings of NUTS, and warnings about chains."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import ppfusion as ppf
from ppfusion.results.convergence import compute_r_hat, describe_sampling_problems

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
READINGS = 1 + RNG.normal(size=(3, 8))
CALIBRATION = np.array([0.8, 1.1, 1.4, 0.9])


def model_with_two_observed_sites(y):
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))
    numpyro.sample("readings", dist.Normal(level, 1.0).expand(y.shape).to_event(), obs=y)
    with numpyro.plate("standard", len(CALIBRATION)):
        numpyro.sample("calibration", dist.Normal(level, 0.5), obs=CALIBRATION)


@pytest.fixture(scope="module")
def nuts_tree():
    settings = {"num_warmup": 150, "num_samples": 200, "num_chains": 3, "target_accept_prob": 0.9}
    return ppf.fit(model_with_two_observed_sites, READINGS, method="nuts", **settings).to_datatree()


def test_log_densities_match_scipy_at_the_posterior_draws(nuts_tree):
    level = nuts_tree["posterior"]["level"].values
    assert level.shape == (3, 200)
    log_likelihood = nuts_tree["log_likelihood"]
    assert log_likelihood["calibration"].dims == ("chain", "draw", "standard")
    expected = stats.norm(level[..., None, None]).logpdf(READINGS)
    np.testing.assert_allclose(log_likelihood["readings"], expected, atol=1e-4)
    calibration = stats.norm(level[..., None], 0.5).logpdf(CALIBRATION)
    np.testing.assert_allclose(log_likelihood["calibration"], calibration, atol=1e-4)
    log_prior = stats.norm(0, 2).logpdf(level)
    np.testing.assert_allclose(nuts_tree["log_prior"]["level"], log_prior, atol=1e-4)
    log_joint = log_prior + expected.sum((2, 3)) + calibration.sum(2)
    np.testing.assert_allclose(nuts_tree["sample_stats"]["lp"], log_joint, atol=1e-3)
    assert float(nuts_tree["prior"]["level"].std()) == pytest.approx(2, rel=0.15)
    assert float(nuts_tree["sample_stats"]["acceptance_rate"].mean()) > 0.85


def run_arviz_diagnostics(tree, name):
    with warnings.catch_warnings(action="ignore"):  # ArviZ warns of high Pareto k
        for plot in (az.plot_rank, az.plot_prior_posterior):
            plot(tree, var_names=[name], backend="matplotlib")
        az.plot_energy(tree, backend="matplotlib")
        plt.close("all")
        return az.loo_pit(tree), az.psense_summary(tree, var_names=[name])


def test_arviz_diagnostics_run_on_nuts(nuts_tree):
    statistics = nuts_tree["sample_stats"]
    assert statistics["energy"].var() > statistics["lp"].var()  # It includes the momentum.
    pit, sensitivity = run_arviz_diagnostics(nuts_tree, "level")
    np.testing.assert_allclose(pit["readings"], stats.norm(1).cdf(READINGS), atol=0.15)
    assert sensitivity.loc["level", "prior"] < 0.05 < sensitivity.loc["level", "likelihood"]


def test_separation_log_likelihood_has_the_labels_and_draws_of_the_fit(table):
    y = xr.DataArray(1e3 * table.y.T, dims=("wavelength", "sample"))
    y[0, 0] = np.nan
    fit = ppf.separate(y, num_sources=3, channel_axis="sample", noise="gaussian", baseline="none")
    tree = fit.to_datatree()
    posterior, log_likelihood = tree["posterior"], tree["log_likelihood"]["y"]
    assert log_likelihood.dims == ("chain", "draw", *y.dims) and posterior.sizes["chain"] == 4
    mean = xr.dot(posterior["mixing"].rename(sample_="sample"), posterior["sources"], dim="source")
    standardized = ((y - mean) / posterior["noise_sd"]).transpose(*log_likelihood.dims)
    expected = -(standardized**2) / 2 - np.log(posterior["noise_sd"] * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(log_likelihood, expected.fillna(0), atol=2e-3)
    simulated = (tree["posterior_predictive"]["y"] - mean) / posterior["noise_sd"]
    assert float(simulated.std()) == pytest.approx(1, abs=0.01)
    pit, sensitivity = run_arviz_diagnostics(tree, "noise_sd")
    assert float(pit["y"].std()) == pytest.approx(12**-0.5, abs=0.02)
    assert np.isfinite(sensitivity[["prior", "likelihood"]].values).all()


@pytest.mark.parametrize("family", ["deconvolution", "fusion"])
def test_other_stock_models_predict_in_data_units(family):
    rng = np.random.default_rng(0)
    if family == "fusion":
        clean = np.outer([30, 900, 5], np.tanh(0.5 * rng.normal(size=200))) + 100
        y = clean + np.outer([0.3, 9, 0.05], np.ones(200)) * rng.normal(size=clean.shape)
        fit = ppf.fuse(y)
    else:
        kernel = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
        clean = np.convolve(rng.gamma(0.1, 500, 204), kernel, "valid") + 100
        y = clean + 3 * rng.normal(size=200)
        fit = ppf.deconvolve(y, kernel=kernel)
    tree = fit.to_datatree()
    log_likelihood = tree["log_likelihood"]["y"]
    assert log_likelihood.dims == ("chain", "draw", *fit.observed.dims)
    noise_sd = (y - clean).std(-1, keepdims=True)
    expected = stats.norm(clean, noise_sd).logpdf(y).mean(-1)
    np.testing.assert_allclose(log_likelihood.values.mean((0, 1, -1)), expected, atol=0.5)
    errors = (tree["posterior_predictive"]["y"].values - y) / noise_sd
    assert 0.8 < np.sqrt(np.mean(errors**2)) < 2.2
    assert set(tree["prior"].data_vars) == set(tree["posterior"].data_vars)


def test_r_hat_matches_arviz():
    values = RNG.gamma(1, size=(4, 60, 5)) + np.outer(range(4), np.linspace(0, 1, 5))[:, None]
    expected = az.rhat(xr.DataArray(values, dims=("chain", "draw", "entry"), name="x"))
    np.testing.assert_allclose(compute_r_hat(values), expected, rtol=1e-6)


def test_only_failed_chains_are_described():
    values = RNG.normal(size=(4, 13, 500))
    samples = xr.Dataset({"x": (("chain", "draw", "entry"), values)})
    assert describe_sampling_problems(samples.isel(entry=0), [{"diverging": False}]) == []
    values[0] += 5
    r_hat, divergences = describe_sampling_problems(samples, [{"diverging": True}, {}])
    assert "for x" in r_hat and "1 of 2" in divergences


def model_with_funnel(y):
    log_scale = numpyro.sample("log_scale", dist.Normal(0.0, 6.0))
    effects = numpyro.sample("effects", dist.Normal(0.0, np.e**log_scale).expand([8]).to_event())
    numpyro.sample("y", dist.Normal(effects, 10.0), obs=y)


def test_funnel_raises_warnings_from_nuts_and_from_sd():
    with pytest.warns(ppf.FitWarning, match="R-hat|diverged"):
        ppf.fit(model_with_funnel, READINGS, method="nuts", num_warmup=50, num_samples=50)
    fit = ppf.fit(model_with_funnel, READINGS)
    with pytest.warns(ppf.FitWarning, match="behind sd.*(R-hat|diverged)"):
        assert fit.sd["log_scale"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 10}, 'num_samples can be set only with method="nuts"'),
        ({"method": "nuts", "num_chains": 0}, "num_chains"),
        ({"method": "nuts", "target_accept_prob": 1.5}, "target_accept_prob"),
    ],
)
def test_invalid_nuts_settings_raise(options, message):
    with pytest.raises(ValueError, match=message):
        ppf.separate(READINGS, **options)
