"""Users' programs, the examples in models/, and NUTS as an oracle for the stock models."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import linalg, ndimage, stats

import ppfusion as ppf
from analysis.scores import source_snr, spectral_angle
from ppfusion import simulate
from ppfusion.cli import main

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "models"
OBSERVATIONS = np.array([3.1, 2.4, 4.0, 3.3])
WHITE_NOISE = np.random.default_rng(1).normal(size=(20, 40))


def fit_example(name, y, **options):
    return ppf.fit(runpy.run_path(EXAMPLE_DIRECTORY / f"{name}.py")["model"], y, **options)


@pytest.fixture(scope="module")
def mixture():
    return simulate.spectra(seed=3, num_sources=2, num_channels=20, num_bins=40, noise=0.02)


def conjugate_model(y):
    centre = numpyro.sample("centre", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("prediction", centre), 0.5), obs=y)


@pytest.fixture(scope="module")
def conjugate_fit():
    return ppf.fit(conjugate_model, OBSERVATIONS)


@pytest.mark.slow
def test_conjugate_program_matches_exact_posterior(conjugate_fit):
    fit = conjugate_fit
    precision = 1 / 4 + 4 / 0.25
    log_evidence = stats.multivariate_normal(np.zeros(4), 4 + 0.25 * np.eye(4)).logpdf(OBSERVATIONS)
    assert (fit.method, fit.converged) == ("svi", True)
    assert fit.mean["centre"] == pytest.approx(OBSERVATIONS.sum() / 0.25 / precision, abs=0.05)
    assert fit.sd["centre"] == pytest.approx(precision**-0.5, rel=0.2)
    assert fit.elbo == pytest.approx(log_evidence, abs=0.2)
    assert fit.log_evidence(200)[0] == pytest.approx(log_evidence, abs=0.1)


def test_prediction_site_is_not_reported(conjugate_fit):
    assert set(conjugate_fit.mean) == {"centre", "noise_sd"}
    np.testing.assert_allclose(
        conjugate_fit.predict(), np.full(4, conjugate_fit.mean["centre"].item())
    )


@pytest.mark.slow
def test_loaded_program_fit_keeps_results_without_code(conjugate_fit, tmp_path):
    conjugate_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.mean.identical(conjugate_fit.mean)
    assert loaded.sd.identical(conjugate_fit.sd)
    assert loaded.prior == "as in conjugate_model"
    assert "log_likelihood" in conjugate_fit.to_datatree().children
    assert "log_likelihood" not in loaded.to_datatree().children
    with pytest.raises(ValueError, match="holds no code"):
        loaded.model()


def test_compare_rejects_fits_of_different_data(conjugate_fit, table_fit):
    with pytest.raises(ValueError, match="different data"):
        ppf.compare([conjugate_fit, table_fit])


@pytest.mark.slow
def test_compare_command_selects_best_program(tmp_path):
    np.save(tmp_path / "y.npy", OBSERVATIONS.reshape(2, 2))
    (tmp_path / "programs.py").write_text(
        "import numpyro, numpyro.distributions as dist\n"
        "def create_model(prior_mean):\n"
        "    def model(y):\n"
        "        mu = numpyro.sample('mu', dist.Normal(prior_mean))\n"
        "        numpyro.sample('y', dist.Normal(mu), obs=y)\n"
        "    return model\n"
        "near, far = create_model(2.0), create_model(-3.0)\n"
    )
    models = f"{tmp_path}/programs.py:far,{tmp_path}/programs.py:near"
    assert main(["compare", str(tmp_path / "y.npy"), "--model", models, "-o", str(tmp_path)]) == 0
    expected = (2.0 + OBSERVATIONS.sum()) / 5
    assert ppf.load(tmp_path / "fit.nc").mean["mu"] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_conditioned_stock_program_uses_conditioned_sources(mixture):
    sources = 7 * np.float32(mixture.sources[::-1])
    program = handlers.condition(ppf.models.separation, {"sources": sources})
    fit = ppf.fit(program, mixture.y, num_sources=2)
    np.testing.assert_array_equal(fit.mean["sources"], sources)
    np.testing.assert_allclose(7 * fit.mean["mixing"], mixture.mixing[:, ::-1], atol=0.02)
    with pytest.raises(ValueError, match="only the stock programs"):
        ppf.fit(program, mixture.y, num_sources=2, method="ensemble")


@pytest.mark.slow
def test_smooth_baseline_example_recovers_baseline(mixture):
    baseline = 0.02 * WHITE_NOISE[:, :1] * np.cos(np.pi * np.linspace(0, 1, 40))
    fit = fit_example("smooth_baseline", mixture.y + baseline, num_sources=2)
    assert np.std(fit.mean["baseline"] - baseline) < 0.3 * baseline.std()


@pytest.mark.slow
def test_gamma_response_example_recovers_exponent(mixture):
    # The exponent is identifiable only where sources overlap.
    sources = ndimage.gaussian_filter1d(mixture.sources, 5)
    y = (mixture.mixing @ sources / sources.max()) ** 0.7 + 0.003 * WHITE_NOISE
    fit = fit_example("gamma_response", y, num_sources=2)
    assert fit.mean["gamma"] == pytest.approx(0.7, abs=0.05)


@pytest.mark.slow
def test_poisson_counts_example_recovers_dark_count(mixture):
    y = np.random.default_rng(0).poisson(60 * mixture.mixing @ mixture.sources + 2)
    fit = fit_example("poisson_counts", y, num_sources=2)
    assert fit.mean["dark"] == pytest.approx(2, abs=0.3)
    assert spectral_angle(mixture.sources, fit.mean["sources"]) < 0.15


@pytest.mark.slow
def test_smooth_spectra_example_recovers_spectra(mixture):
    spectra = ndimage.gaussian_filter1d(mixture.sources, 1.0)
    y = mixture.mixing @ spectra + 0.003 * WHITE_NOISE
    fit = fit_example("smooth_spectra", y, num_sources=2)
    assert source_snr(spectra, fit.mean["spectra"]).min() > 25


@pytest.mark.slow
def test_kinetics_example_recovers_rates(table):
    rate_matrix = np.array([[-6, 6, 0], [0, -2, 2], [0, 0, 0]])
    concentrations = np.array([linalg.expm(rate_matrix * t)[0] for t in np.linspace(0, 1, 20)])
    fit = fit_example("kinetics", concentrations @ table.sources + 0.01 * WHITE_NOISE)
    np.testing.assert_allclose(fit.mean["rates"], [6, 2], rtol=0.15)


@pytest.mark.slow
def test_gaussian_psf_example_recovers_width():
    image = ndimage.gaussian_filter(simulate.stars(0, 32).sources, 1.1) / 50
    y = image[None] + 0.01 * np.random.default_rng(0).normal(size=(32, 32))
    fit = fit_example("gaussian_psf", y, kernel_size=7)
    assert fit.mean["width"] == pytest.approx(1.1, abs=0.05)
    assert fit.mean["sources"].shape == (1, 32, 32)
    assert list(fit.plot()) == ["kernels", "Sources", "Residuals", "The bound"]


def discrete_site_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("coin", dist.Bernoulli(0.5))), obs=y)


def shape_mismatch_model(y):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * jnp.ones(3) + y), obs=y)


def nan_site_model(y):
    root = numpyro.deterministic("root", jnp.sqrt(numpyro.sample("x", dist.Normal(-9))))
    numpyro.sample("y", dist.Normal(root, validate_args=False), obs=y)


def dependent_support_model(y):
    upper_bound = numpyro.sample("upper_bound", dist.Exponential())
    numpyro.sample("y", dist.Normal(numpyro.sample("inner", dist.Uniform(0, upper_bound))), obs=y)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (discrete_site_model, "'coin' is discrete"),
        (shape_mismatch_model, "after site 'slope'"),
        (nan_site_model, "'root' yields NaN"),
        (dependent_support_model, "'inner' is unsupported"),
        (lambda y: None, "observes nothing"),
    ],
)
def test_invalid_program_error_names_site(program, message):
    with pytest.raises(ValueError, match=message):
        ppf.fit(program, OBSERVATIONS)


@pytest.mark.slow
def test_separation_agrees_with_nuts_and_annealing(tmp_path):
    y = np.outer([1.0, 2, 0.5, 1.5], [0.3, 1, 2, 0.2, 0.5, 1]) + 0.1 * WHITE_NOISE[:4, :6]
    fit = ppf.separate(y, num_sources=1, prior="half_laplace")
    nuts_fit = ppf.separate(
        y,
        num_sources=1,
        prior="half_laplace",
        method="nuts",
        num_chains=2,
        num_warmup=300,
        num_samples=400,
        max_tree_depth=6,
    )
    mean_gap = abs(nuts_fit.mean["sources"] - fit.mean["sources"]) / nuts_fit.sd["sources"]
    assert mean_gap.max() < 0.5
    np.testing.assert_allclose(fit.sd["sources"], nuts_fit.sd["sources"], rtol=0.3)
    assert nuts_fit.crosscheck()["r_hat"].max() < 1.1
    assert fit.elbo < fit.log_evidence(500)[0] < fit.elbo + 8

    nuts_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.draws.samples.identical(nuts_fit.draws.samples)
    loaded.report(tmp_path / "report.html")
    assert "beside NUTS" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_fusion_agrees_with_nuts():
    y = simulate.microphones(simulate.hum(0, 300), 0, 3).y
    fit = ppf.fuse(y, kernel_size=3)
    nuts_fit = ppf.fuse(y, kernel_size=3, method="nuts", num_warmup=200, num_samples=300)
    nuts_sd = nuts_fit.sd["signal"]
    assert np.median(abs(fit.mean["signal"] - nuts_fit.mean["signal"]) / nuts_sd) < 0.3
    assert np.median(fit.sd["signal"] / nuts_sd) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_deconvolution_intervals_contain_nuts_spike_heights():
    kernel = np.array([0.1, 0.2, 0.4, 0.25, 0.05])
    spike_indices = [12, 30, 36, 60]
    scene = np.zeros(80)
    scene[spike_indices] = 1, 0.6, 0.8, 0.5
    y = simulate.blurred(scene, kernel, 0.05)
    fit = ppf.deconvolve(y, kernel=kernel)
    nuts_fit = ppf.deconvolve(y, kernel=kernel, method="nuts", num_warmup=300, num_samples=300)
    mean, sd, nuts_mean, nuts_sd = (
        results["sources"].values[0, spike_indices]
        for results in (fit.mean, fit.sd, nuts_fit.mean, nuts_fit.sd)
    )
    np.testing.assert_allclose(nuts_mean, scene[spike_indices], atol=0.03)
    np.testing.assert_array_less(abs(mean - nuts_mean), 1.65 * sd)
    np.testing.assert_array_less(0.8 * nuts_sd, sd)
    np.testing.assert_array_less(sd, 3 * nuts_sd)
