"""Copies of the stock programs, and programs with a stock structure under other names."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

import ppfusion as ppf
from analysis.edits import data, tuning
from analysis.edits.parts import observe_gaussian, sample_array
from ppfusion import simulate
from ppfusion.priors import HalfLaplace, LaplaceMixture
from tests.oracles import assert_elbo_matches_numpyro


def copy_program(program):
    return lambda y, **options: program(y, **options)


def compute_error(fit, y, clean):
    """Return the error of the prediction, in standard deviations of the noise."""
    return np.sqrt(np.mean((fit.predict().values - clean) ** 2)) / np.std(y - clean)


@pytest.mark.parametrize("unit", [1e-6, 1e9])
def test_copy_with_model_options_repeats_fit_in_any_units(table, table_fit, unit):
    fit = ppf.fit(copy_program(ppf.models.separation), unit * table.y, **table_fit.model_options)
    assert fit.method == "ensemble"
    assert fit.elbo == pytest.approx(table_fit.elbo - table.y.size * np.log(unit), abs=0.5)
    expected = table_fit.mean["sources"]
    np.testing.assert_allclose(
        fit.mean["sources"] / unit, expected, atol=0.01 * expected.max().item()
    )


def test_model_options_are_arguments_of_program(table_fit):
    program = numpyro.handlers.seed(ppf.models.separation, 0)
    trace = numpyro.handlers.trace(program).get_trace(None, **table_fit.model_options)
    assert trace["y"]["value"].shape == table_fit.observed.shape


def test_copy_without_model_options_fits_program_as_written(table):
    y = 1e-6 * (table.y + 0.3 * table.y.std())
    fit = ppf.fit(copy_program(ppf.models.separation), y, num_sources=3)
    assert fit.method == "ensemble"
    assert set(fit.mean) == {"sources", "mixing", "noise_sd"}


@pytest.mark.slow
def test_edited_copy_with_model_options_is_comparable_in_any_units(table):
    def model(y, **options):
        numpyro.sample("unused", dist.Normal())
        ppf.models.separation(y, **options)

    y = 1e-6 * table.y
    stock_fit = ppf.separate(y, prior="sparse", num_sources=3)
    fit = ppf.fit(model, y, **stock_fit.model_options)
    assert (fit.method, fit.converged) == ("svi", True)
    assert fit.elbo == pytest.approx(stock_fit.elbo, abs=3)
    assert fit.problem.describes_same_data(stock_fit.problem)
    noise_sd = stock_fit.mean["noise_sd"].item()
    assert fit.mean["noise_sd"] == pytest.approx(noise_sd, rel=0.02)
    np.testing.assert_allclose(fit.predict(), stock_fit.predict(), atol=noise_sd)


@pytest.mark.slow
def test_stock_program_takes_its_own_arguments_and_axes():
    y, clean = data.create_lines(channel_count=2)
    kernel = [0.03, 0.15, 0.35, 0.25, 0.13, 0.06, 0.03]
    kernels = np.stack([kernel, np.roll(kernel, 1)])
    fit = ppf.fit(ppf.models.deconvolution, 1e4 * y, kernels=kernels)
    assert fit.method == "ensemble"
    np.testing.assert_allclose(fit.mean["kernels"], kernels, atol=1e-5)
    assert compute_error(fit, 1e4 * y, 1e4 * clean) < 0.7


@pytest.mark.slow
def test_fusion_copy_takes_raw_units():
    sensed = simulate.microphones(simulate.hum(0, 300), 0, 3)
    fit = ppf.fit(copy_program(ppf.models.fusion), 3e4 * sensed.y, kernel_size=3)
    expected = ppf.fuse(
        sensed.y, kernel_size=3, response="tanh", noise="channel", prior="stationary"
    )
    np.testing.assert_allclose(fit.mean["signal"], expected.mean["signal"], atol=0.02)


def test_predictive_of_stock_fit_has_data_units(table, table_fit):
    fit = table_fit
    predictive = Predictive(fit.model, guide=fit.guide, params=fit.params, num_samples=20)
    draws = predictive(jax.random.key(0), y=None)["y"]
    noise_sd = fit.mean["noise_sd"].item()
    assert np.std(draws - fit.predict().values) == pytest.approx(noise_sd, rel=0.15)


def create_renamed_model(noise_prior=None, transform=lambda mean: mean):
    def model(y):
        # The names are swapped, and the sources transposed.
        weights = sample_array("sources", HalfLaplace()("sources"), len(y), 3)
        spectra = sample_array("mixing", LaplaceMixture()("mixing"), y.shape[1], 3)
        observe_gaussian(transform(weights @ spectra.T), y, noise_prior)

    return model


def test_renamed_program_gets_fast_method_with_exact_elbo(table):
    fit = ppf.fit(create_renamed_model(), 30 * table.y)
    assert (fit.method, fit.converged, fit.elbo_error) == ("ensemble", True, 0)
    assert (fit.mean["mixing"].shape, fit.num_sources) == ((40, 3), 3)
    assert compute_error(fit, 30 * table.y, 30 * table.mixing @ table.sources) < 0.5
    assert_elbo_matches_numpyro(fit)


@pytest.mark.slow
def test_fast_method_respects_mask(table):
    is_used = np.random.default_rng(0).random(table.y.shape) > 0.1

    def model(y):
        weights = sample_array("w", HalfLaplace()("w"), 60, 3)
        spectra = sample_array("x", LaplaceMixture()("x"), 3, 40)
        sd = jax.numpy.exp(numpyro.sample("log_variance", dist.Normal(0, 10)) / 2)
        with numpyro.plate("run", 60, dim=-2), numpyro.plate("band", 40):
            likelihood = dist.Normal(weights @ spectra, sd)
            numpyro.sample("y", likelihood, obs=y, obs_mask=is_used)

    fit = ppf.fit(model, np.where(is_used, table.y, 9.0))
    assert (fit.method, fit.predict().dims) == ("ensemble", ("run", "band"))
    assert compute_error(fit, table.y, table.mixing @ table.sources) < 0.5
    assert_elbo_matches_numpyro(fit)


@pytest.mark.parametrize(
    "model",
    [
        create_renamed_model(transform=lambda mean: mean**1.01),
        create_renamed_model(noise_prior=dist.LogNormal(0, 0.1)),
    ],
    ids=["response", "informative_noise_prior"],
)
def test_fast_method_refuses_program_that_differs(table, model):
    with pytest.raises(ValueError, match="only the stock programs"):
        ppf.fit(model, table.y, method="ensemble")


@pytest.mark.slow
@pytest.mark.parametrize("edit", [e for e in tuning.EDITS if e.model.__name__.startswith("gamma")])
def test_scalar_priors_get_fast_method_with_exact_elbo(edit):
    y, clean = edit.create_data()
    fit = ppf.fit(edit.model, y)
    assert (fit.method, fit.converged) == ("ensemble", True)
    assert compute_error(fit, y, clean) < 0.6
    assert_elbo_matches_numpyro(fit, tolerance=1)


@pytest.mark.slow
@pytest.mark.parametrize("model", [tuning.gaussian_process_sources, tuning.dirichlet_weights])
def test_svi_fits_reparameterized_separation(model):
    y, clean = data.create_spectra()
    fit = ppf.fit(model, y)
    assert (fit.method, fit.converged) == ("svi", True)
    assert compute_error(fit, y, clean) < 0.45
    assert (np.diff(fit.history["trace"]) < 0).any()
    assert_elbo_matches_numpyro(fit, tolerance=4 * fit.elbo_error, num_draws=2000)


@pytest.mark.slow
def test_deconvolve_is_unaffected_by_x64():
    y = data.create_lines()[0][0]
    options = {"kernel_size": 7, "prior": "half_laplace", "noise": "gaussian"}
    expected = ppf.deconvolve(y, **options)
    with jax.enable_x64(True):
        fit = ppf.deconvolve(y, **options)
        np.testing.assert_allclose(fit.predict(), expected.predict(), atol=1e-3)
        assert np.isfinite(fit.sd["sources"]).all()
    assert fit.elbo == pytest.approx(expected.elbo, abs=0.01)
