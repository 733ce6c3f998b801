"""The count of `separate` and `compare` under model error, backgrounds and drift."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import ppfusion as ppf
from analysis.scores import spectral_angle
from ppfusion import simulate
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.models.components import shift_channels
from ppfusion.noise import GaussianNoise, InstrumentNoise, StudentTNoise
from ppfusion.noise.instrument import TERM_DESCRIPTIONS
from ppfusion.separation.drift import remove_drift
from ppfusion.separation.low_rank import compute_noise_edge, fit_low_rank
from ppfusion.separation.preprocessing import build_table, validate_mixtures
from ppfusion.separation.survey import survey_table
from ppfusion.separation.tolerance import ToleranceScan
from tests.oracles import assert_elbo_matches_numpyro

AUTOMATIC_NOISE = InstrumentNoise(candidates=tuple(TERM_DESCRIPTIONS))


@pytest.fixture(scope="module")
def imperfect_table(table):
    """The shared table, with twelve patterns that decay from 1.5% of the data into the noise."""
    rng = np.random.default_rng(0)
    mean = table.mixing @ table.sources
    patterns = (rng.normal(size=(60, 12)) * 0.7 ** np.arange(12)) @ rng.normal(size=(12, 40))
    return mean + mean.std() * (0.015 * patterns + 0.002 * rng.normal(size=mean.shape))


@pytest.fixture(scope="module")
def imperfect_fit(imperfect_table):
    return ppf.separate(imperfect_table)


def get_choices(fit):
    return {choice.subject: choice for choice in fit.choices}


def test_clean_data_get_the_exact_model(table, table_fit):
    exact = ppf.separate(table.y, noise="gaussian", model_error=0, baseline="none", drift=False)
    assert table_fit.elbo == pytest.approx(exact.elbo, abs=1e-3)
    assert set(table_fit.mean) == {"sources", "mixing", "noise_sd"}
    choices = get_choices(table_fit)
    assert {choices[subject].value for subject in TERM_DESCRIPTIONS.values()} == {"omitted"}
    assert choices["count"].margin > 10


@pytest.mark.slow
def test_model_error_tolerates_small_patterns(table, imperfect_table, imperfect_fit):
    fit = imperfect_fit
    assert fit.num_sources == 3
    assert fit.problem.options.model_error > 0
    assert_elbo_matches_numpyro(fit)
    residual = imperfect_table - fit.predict().values
    assert fit.mean["noise_sd"].mean() < 2 * residual.std()
    departures = fit.mean["departure_weights"].values @ fit.mean["departures"].values
    assert np.std(residual - departures) < 0.3 * residual.std()
    assert {"The count", "Departures from the model"} < fit.plot().keys()


@pytest.mark.slow
def test_model_error_sets_the_count(imperfect_table):
    with pytest.warns(ppf.FitWarning, match="Failed check"):
        exact = ppf.separate(imperfect_table, model_error=0)
    assert exact.num_sources > 5
    assert ppf.separate(imperfect_table, model_error=0.1).num_sources == 3


@pytest.mark.slow
def test_compare_agrees_with_separate_and_allows_for_tolerance(imperfect_table, imperfect_fit):
    table = ppf.compare(ppf.models.separation, imperfect_table, num_sources=range(1, 7))
    assert table["probability"].idxmax() == table["elbo"].idxmax() == 3
    assert 0.2 < table["probability"].max() < 0.9
    assert table["elbo"].max() == pytest.approx(imperfect_fit.elbo, abs=3)


@pytest.mark.slow
def test_saved_fit_keeps_choices_and_probabilities(imperfect_fit, tmp_path):
    imperfect_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.choices == imperfect_fit.choices
    assert loaded.diagnose() == imperfect_fit.diagnose()
    np.testing.assert_allclose(loaded.residuals, imperfect_fit.residuals)


def test_shares_are_fractions_of_the_log_range():
    scan = ToleranceScan(np.array([1e4, 2e3, 100, 10]), 0.01, False, has_model_error=True)
    np.testing.assert_allclose(scan.compute_shares(), [0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert scan.count_at(scan.select_level(3)) == 3
    assert scan.to_level(scan.to_model_error(12.5)) == pytest.approx(12.5)


@pytest.mark.parametrize("shape", [(30, 300), (200, 50), (5, 2000)])
def test_relaxation_keeps_a_component_only_above_the_edge(shape):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=shape)
    pattern = np.outer(*(rng.normal(size=size) for size in shape))
    pattern *= compute_noise_edge(shape) / np.linalg.norm(pattern)
    assert fit_low_rank(noise, GaussianNoise(), 4).rank == 0
    assert fit_low_rank(noise + 1.2 * pattern, GaussianNoise(), 4).rank == 1


@pytest.mark.parametrize("nuisance", ["spikes", "shot", "overdispersed", "levels", "faint", "rare"])
def test_relaxation_finds_the_rank_under_each_noise(nuisance):
    y = simulate.measured_spectra(0, nuisance).y
    scale = np.quantile(y, 0.99)
    step = 1 / scale if np.array_equal(y, y.round()) else 0
    model = replace(AUTOMATIC_NOISE, step=step)
    assert fit_low_rank(y / scale, model, 20).rank == 3


@pytest.mark.slow
@pytest.mark.parametrize("nuisance", simulate.NUISANCES)
def test_defaults_recover_sources_despite_nuisance(nuisance):
    y, sources, _ = simulate.measured_spectra(1, nuisance)
    fit = ppf.separate(y)
    assert fit.num_sources == 3
    assert spectral_angle(sources, fit.mean["sources"]) < (0.2 if nuisance == "levels" else 0.1)


@pytest.mark.parametrize("value", [5, -999, 1e7])
def test_extreme_cell_is_an_outlier_and_changes_nothing(table, table_fit, value):
    y = table.y.copy()
    y[5, 20] = value
    fit = ppf.separate(y)
    np.testing.assert_array_equal(np.argwhere(fit.mean["outliers"].values > 0.5), [[5, 20]])
    np.testing.assert_allclose(fit.mean["sources"], table_fit.mean["sources"], atol=0.01)
    assert get_choices(fit)["outliers"].margin > 100


@pytest.mark.parametrize("noise", [StudentTNoise(), AUTOMATIC_NOISE], ids=lambda model: model.name)
def test_relaxation_takes_no_component_from_frequent_spikes(noise):
    y = simulate.spectra(5, 3, 20, 100).y
    for seed in range(4):
        rng = np.random.default_rng(seed)
        spikes = np.where(rng.random(y.shape) < 0.02, rng.uniform(0.2, 3, y.shape), 0)
        assert fit_low_rank((y + spikes) / y.std(), noise, 20).rank == 3


@pytest.mark.slow
@pytest.mark.parametrize("levels", [0.02, [0.1, 0.02, 0.05, 0.2, 0.03]])
def test_black_level_of_few_pictures_is_not_a_source(levels):
    for seed in range(3):
        y = simulate.drawings(seed, size=48, noise=0.05).y
        assert ppf.separate(y + y.max() * np.reshape(levels, (-1, 1, 1))).num_sources == 3


@pytest.mark.slow
def test_report_shows_outliers_and_choices(table, tmp_path):
    y = table.y.copy()
    y[5, 20] = 5
    ppf.separate(y).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "1 of 2,400 cells are more likely outliers" in page
    assert "<th>outliers</th><td>included</td>" in page


@pytest.mark.parametrize("offset", [0.2, 1000, 1e7])
@pytest.mark.slow
def test_offset_is_removed_at_any_size(table, offset):
    fit = ppf.separate(table.y + offset)
    assert fit.mean["baseline"] == pytest.approx(offset, abs=0.002)
    assert spectral_angle(table.sources, fit.mean["sources"]) < 0.02
    assert np.abs(fit.predict() - offset - table.y).max() < 0.01
    new_weights = fit.transform(table.y[:2] + offset).mean["mixing"]
    np.testing.assert_allclose(new_weights, fit.mean["mixing"][:2], atol=0.005)


@pytest.mark.slow
def test_offset_fit_has_the_elbo_of_its_program(table):
    assert_elbo_matches_numpyro(ppf.separate(table.y + 1000))


@pytest.mark.slow
def test_smooth_background_is_recovered_and_applied_to_new_spectra():
    y, sources, mixing = simulate.measured_spectra(2, "fluorescence")
    fit = ppf.separate(y)
    assert get_choices(fit)["background"].value == "smooth curves"
    assert np.std(y - mixing @ sources - fit.mean["baseline"]) < 0.005
    np.testing.assert_allclose(fit.transform(y).mean["mixing"], fit.mean["mixing"], atol=0.01)
    assert_elbo_matches_numpyro(fit)


@pytest.mark.slow
def test_broad_bands_are_not_taken_for_background_or_drift():
    rng = np.random.default_rng(0)
    distance = np.linspace(0, 1, 300) - np.array([[0.3], [0.5], [0.7]])
    for width in (0.05, 0.1, 0.2):
        mean = rng.gamma(3, size=(30, 3)) @ np.exp(-0.5 * (distance / width) ** 2)
        fit = ppf.separate(mean + 0.01 * mean.std() * rng.normal(size=mean.shape))
        assert fit.num_sources == 3
        assert not {"baseline", "drift"} & set(fit.mean)


@pytest.mark.slow
def test_drift_is_recovered_and_applied_to_new_spectra():
    y = simulate.measured_spectra(2, "drift").y
    fit = ppf.separate(y)
    shifts = np.linspace(-1, 1, 30)
    np.testing.assert_allclose(fit.mean["drift"], shifts, atol=0.04)
    assert np.std(fit.residuals) == pytest.approx(1, abs=0.1)
    transformed = fit.transform(y[:3])
    np.testing.assert_allclose(transformed.mean["drift"], shifts[:3], atol=0.04)
    np.testing.assert_allclose(transformed.mean["mixing"], fit.mean["mixing"][:3], atol=0.01)
    assert ppf.separate(y, drift=False, model_error=0).num_sources > 3


def test_shift_matches_scipy_and_its_removal_permutes_the_residual():
    values = np.exp(-0.5 * ((np.arange(60) - 30) / 3) ** 2) * np.ones((3, 1))
    shifts = np.array([-2.3, 0, 0.5])
    shifted = shift_channels(values, shifts, np)
    expected = [ndimage.shift(row, shift, order=5) for row, shift in zip(values, shifts)]
    np.testing.assert_allclose(shifted, expected, atol=2e-4)
    shifted[0, 10] += 7
    residual = remove_drift(shifted, values, shifts) - values
    np.testing.assert_array_equal(np.argwhere(np.abs(residual) > 1e-9), [[0, 12]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_error": -0.1}, "model_error must"),
        ({"model_error": 4}, "model_error must"),
        ({"model_error": "small"}, "model_error must"),
        ({"model_error": 0.1, "noise": 0.01}, "cannot be combined with known noise"),
        ({"drift": "linear"}, "drift must"),
    ],
)
def test_invalid_option_raises_error_naming_it(table, options, cause):
    with pytest.raises(ValueError, match=cause):
        ppf.separate(table.y, **options)


def survey_data(y, **options):
    table, request, _ = build_table(validate_mixtures(y, 0), **options)
    return survey_table(table, request, 20, SolverConfig())


def test_shot_noise_in_many_pixels_adds_no_components():
    rng = np.random.default_rng(1)
    sources = rng.exponential(size=(3, 2000)) * (rng.random((3, 2000)) < 0.6)
    mean = rng.gamma(1, 1, (32, 3)) @ sources
    survey = survey_data(rng.normal(mean, 0.03 * np.sqrt(0.1 + mean)), baseline="none")
    assert survey.table.noise_model.terms == ("shot",)
    assert (survey.scan.best_count, survey.scan.has_model_error) == (3, False)


def test_varying_spectra_in_a_scene_are_model_error():
    y, _ = simulate.scene(3, 4, 48)
    assert survey_data(y, prior="abundance", noise="bin").scan.best_count == 4


@pytest.mark.slow
def test_shot_noise_is_found_with_a_source_for_each_channel():
    rng = np.random.default_rng(0)
    sources = 300 * rng.exponential(size=(3, 3000)) * (rng.random((3, 3000)) < 0.3)
    y = rng.normal(rng.poisson((np.eye(3) + 0.3 * rng.random((3, 3))) @ sources), 2)
    fit = ppf.separate(y, prior="sparse", baseline="none")
    assert (fit.num_sources, fit.problem.noise_model.terms) == (3, ("shot",))


@pytest.mark.parametrize(("channel_count", "count"), [(6, 2), (8, 3)])
def test_spikes_among_few_channels_are_the_only_outliers(channel_count, count):
    rng = np.random.default_rng(3)
    sources = rng.exponential(size=(count, 3000)) * (rng.random((count, 3000)) < 0.6)
    is_spike = rng.random((channel_count, 3000)) < 1e-3
    y = rng.normal(rng.gamma(1, 1, (channel_count, count)) @ sources, 0.05) + 30 * is_spike
    survey = survey_data(y, baseline="none")
    assert (survey.table.noise_model.terms, survey.scan.best_count) == (("outliers",), count)
    np.testing.assert_array_equal(survey.table.noise_model.outlier_mask, is_spike)
