"""Separation of spectroscopic data. Most tests share one shape, to compile once."""

import warnings

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import ppfusion as ppf
from analysis.scores import spectral_angle
from ppfusion import simulate
from ppfusion.sklearn import Separator
from tests.oracles import assert_elbo_matches_numpyro

WHITE_NOISE = np.random.default_rng(1).normal(size=(60, 40))


@pytest.fixture(scope="module")
def noise_free(table):
    return table.mixing @ table.sources


def test_nan_and_masked_cells_are_imputed_identically(table, noise_free):
    is_missing = np.random.default_rng(0).random(noise_free.shape) < 0.2
    is_missing[7] = True
    with pytest.warns(ppf.FitWarning, match=r"dead \(empty\) along channel: 7"):
        fit = ppf.separate(np.where(is_missing, np.nan, table.y))
        masked = ppf.separate(np.ma.array(np.where(is_missing, 1e30, table.y), mask=is_missing))
    assert fit.num_sources == 3
    assert masked.mean.identical(fit.mean)
    is_missing[7] = False
    assert np.sqrt(np.mean((fit.predict().values - noise_free)[is_missing] ** 2)) < 2 * np.std(
        table.y - noise_free
    )


@pytest.mark.slow
def test_heteroscedastic_noise_is_known_or_learned(noise_free):
    noise_sd = 0.01 * noise_free.std() * np.where(np.arange(40) % 4, 1, 30)
    y = noise_free + noise_sd * WHITE_NOISE
    with pytest.warns(ppf.FitWarning, match="Failed check"):
        ppf.separate(y, noise="gaussian", num_sources=3)
    with warnings.catch_warnings(action="ignore", category=ppf.FitWarning):
        uniform = ppf.separate(y, noise="gaussian", model_error=0)
    known, learned = (ppf.separate(y, noise=noise) for noise in (noise_sd, "bin"))
    errors = [np.std(fit.predict() - noise_free) for fit in (uniform, known, learned)]
    assert max(errors[1:]) < 0.5 * errors[0]
    assert known.num_sources == learned.num_sources == 3
    # A peak that is one bin wide is indistinguishable from that bin's noise.
    is_identifiable = noise_free.max(0) < 0.5 * noise_free.max()
    np.testing.assert_allclose(
        learned.mean["noise_sd"][is_identifiable], noise_sd[is_identifiable], rtol=0.3
    )
    assert all(check.passed for check in known.diagnose())
    assert_elbo_matches_numpyro(learned)


@pytest.mark.slow
def test_compare_selects_true_noise_model(noise_free):
    spikes = np.where(np.random.default_rng(0).random(noise_free.shape) < 0.02, 30, 1)
    noises = {
        "gaussian": WHITE_NOISE,
        "channel": WHITE_NOISE * np.geomspace(0.3, 3, 60)[:, None],
        "student_t": WHITE_NOISE * spikes,
    }
    for name, noise in noises.items():
        y = noise_free + 0.002 * noise
        comparison = ppf.compare(ppf.models.separation, y, noise=list(noises), num_restarts=1)
        assert comparison["elbo"].idxmax() == name
    assert ppf.separate(y, noise="student_t").num_sources == 3


def test_dead_channels_are_reported_and_do_not_bias_sources(table, table_fit):
    y = table.y.copy()
    y[[3, 9]] = y[:, :5] = 0
    with pytest.warns(ppf.FitWarning) as caught:
        fit = ppf.separate(y)
    assert [str(warning.message).split("along ")[1] for warning in caught] == [
        "channel: 3, 9.",
        "bin: 0, 1, 2, 3, 4.",
    ]
    assert np.isfinite(fit.elbo)
    assert spectral_angle(table.sources[:, 5:], fit.mean["sources"][:, 5:]) < 0.02


def test_negative_baseline_is_reported_and_fitted(table):
    with pytest.warns(ppf.FitWarning, match="need a baseline"):
        fit = ppf.separate(table.y - 5)
    assert fit.mean["baseline"] == pytest.approx(-5, abs=0.002)
    assert spectral_angle(table.sources, fit.mean["sources"]) < 0.02


@pytest.mark.slow
def test_linear_baselines_are_recovered_under_per_source_prior(table):
    slopes = 0.1 * (WHITE_NOISE[:, :1] + WHITE_NOISE[:, 1:2] * np.linspace(-1, 1, 40))
    fit = ppf.separate(table.y + slopes, baseline="linear", mixing_prior="per_source")
    assert fit.num_sources == 3
    np.testing.assert_allclose(fit.mean["baseline"], slopes, atol=0.01)
    assert_elbo_matches_numpyro(fit)


@pytest.mark.slow
def test_known_values_and_closure_are_jointly_satisfied(table):
    known = np.full((60, 2), np.nan)
    known[4, 1] = table.mixing[4, 0]
    fit = ppf.separate(table.y, known_sources=table.sources[2], known_mixing=known, sum_to_one=True)
    np.testing.assert_allclose(fit.mean["sources"][0], table.sources[2], atol=1e-5)
    assert fit.mean["mixing"][4, 1] == pytest.approx(known[4, 1])
    np.testing.assert_allclose(fit.mean["mixing"].sum("source"), 1, atol=1e-5)
    np.testing.assert_allclose(fit.mean["mixing"], table.mixing[:, [2, 0, 1]], atol=0.02)
    assert_elbo_matches_numpyro(fit)
    with pytest.raises(ValueError, match="contradict"):
        ppf.separate(table.y, known_mixing=known + 1, sum_to_one=True)


@pytest.mark.slow
def test_poisson_noise_predicts_held_out_counts_better():
    _, sources, mixing = simulate.spectra(0, 3, 400, 200)
    rate = (mixing @ sources).T.reshape(200, 20, 20)
    rate *= 0.3 / rate.mean()
    rng = np.random.default_rng(0)
    counts, is_held_out = rng.poisson(rate), rng.random(rate.shape) < 0.1
    y = np.where(is_held_out, np.nan, counts)
    with warnings.catch_warnings(
        action="ignore", category=ppf.FitWarning
    ):  # Some bands are all zero.
        fits = ppf.separate(y, num_sources=3, noise="gaussian"), ppf.separate(y, noise="poisson")
    scores = [
        stats.poisson.logpmf(counts, fit.predict().values.clip(1e-3))[is_held_out].sum()
        for fit in fits
    ]
    assert scores[1] > scores[0]
    assert fits[1].num_sources == 3
    assert fits[1].elbo < stats.poisson.logpmf(counts, rate)[~is_held_out].sum()
    with pytest.raises(ValueError, match="needs counts"):
        ppf.separate(rate, noise="poisson")


def test_transform_aligns_by_label_and_warns_of_novel_components(table, tmp_path):
    y = xr.DataArray(table.y, {"nm": np.arange(400, 440)}, ("sample", "nm"))
    ppf.separate(y).save(tmp_path / "fit.nc")
    fit = ppf.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(
        fit.transform(y[:, ::-1]).mean["mixing"], fit.mean["mixing"], atol=0.003
    )
    single_fit = fit.transform(y[5])
    np.testing.assert_allclose(single_fit.mean["mixing"][0], fit.mean["mixing"][5], atol=0.003)
    np.testing.assert_allclose(single_fit.mean["sources"], fit.mean["sources"], atol=1e-5)
    with pytest.warns(ppf.FitWarning, match=r"Channel\(s\) 0 have a component"):
        fit.transform(y[5] + 0.2 * (np.arange(40) // 3 == 6))


def test_separate_many_matches_separate(table, table_fit):
    fits = ppf.separate_many([table.y, table.y[:50, 2:], table.y])
    assert [fit.num_sources for fit in fits] == [3, 3, 3]
    assert fits[2].mean.identical(table_fit.mean)


@pytest.mark.parametrize("index", [0, 1])
def test_separate_many_names_index_of_invalid_table(table, index):
    tables = [table.y, table.y]
    tables[index] = np.ones((3, 5))
    with pytest.raises(ValueError, match=rf"tables\[{index}\]: .*constant"):
        ppf.separate_many(tables)


@pytest.mark.filterwarnings(
    "ignore::ppfusion.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning"
)
@pytest.mark.slow
def test_separator_passes_scikit_learn_checks(table):
    check_estimator(Separator(2))
    pipeline = make_pipeline(Separator(), LinearRegression()).fit(table.y[:50], table.mixing[:50])
    assert pipeline.score(table.y[50:], table.mixing[50:]) > 0.999


def test_transform_refuses_another_grid(table, table_fit):
    with pytest.raises(ValueError, match="not on the fit's grid"):
        table_fit.transform(table.y[:, 1:])


@pytest.mark.slow
def test_transform_and_separator_use_the_fitted_noise(table, noise_free):
    noise_sd = 0.001 * np.where(np.arange(40) % 4, 1, 50)
    y = noise_free + noise_sd * WHITE_NOISE
    y[3, 17] += 4
    separator = Separator().fit(y)
    expected = separator.fit_.mean["mixing"].values
    new = y[:10].copy()
    new[:, 27] += 50
    for weights in (separator.transform(new), separator.fit_.transform(new).mean["mixing"]):
        np.testing.assert_allclose(weights, expected[:10], atol=0.01)
