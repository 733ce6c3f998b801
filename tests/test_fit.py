import shutil
import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import pytest
import xarray as xr
from playwright.sync_api import sync_playwright
from scipy import stats

import ppfusion as ppf
from ppfusion.preprocessing.observations import Observations


def test_results_keep_labels_and_units(labelled_fit, labelled_table):
    fit, labelled = labelled_fit, labelled_table
    assert fit.mean["mixing"].dims == ("sample", "source")
    assert fit.mean["sources"].attrs["units"] == "counts"
    assert fit.sd["sources"]["shift (1/cm)"].identical(labelled["shift (1/cm)"])
    assert fit.predict().dims == labelled.dims
    assert abs(fit.predict() - labelled).max() < 6 * fit.mean["noise_sd"]


def test_fit_copies_its_data(table):
    y = table.y.copy()
    fit = ppf.separate(y)
    y[:] = 0
    np.testing.assert_array_equal(fit.observed, table.y)


def test_arviz_summary_matches_fit(labelled_fit):
    fit = labelled_fit
    tree = fit.to_datatree()
    summary = az.summary(tree, var_names=["mixing"], kind="stats", round_to="none")
    np.testing.assert_allclose(summary["mean"], fit.mean["mixing"].values.ravel(), atol=0.01)
    np.testing.assert_allclose(summary["sd"], fit.sd["mixing"].values.ravel(), rtol=0.25)


def test_report_has_every_panel_and_escapes_labels(labelled_fit, tmp_path):
    fit = labelled_fit
    fit.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for title in ("Sources", "Mixing", "Residuals", "each source&#39;s KL", "Evidence"):
        assert f"{title}</h2>" in page
    assert "<b>" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]


@pytest.mark.slow
def test_intervals_cover_peaks_at_nominal_rate():
    is_covered = []
    for seed in range(8):
        y, sources, _ = ppf.simulate.spectra(seed, 3, num_channels=60, num_bins=40, noise=0.01)
        fit = ppf.separate(y, num_sources=3)
        estimate = fit.mean["sources"].values
        expected = sources[np.corrcoef(estimate, sources)[:3, 3:].argmax(1)]
        expected *= ((estimate**2).sum(1) / (estimate * expected).sum(1))[:, None]
        lower, upper = fit.interval("sources").values
        is_covered.extend(((lower < expected) & (expected < upper))[expected > 0.02])
    assert 0.83 < np.mean(is_covered) < 0.96


@pytest.mark.slow
def test_loo_matches_expected_gaussian_log_density(table, table_fit):
    assert (table_fit.sd["mixing"] / table_fit.ensemble.sd["mixing"]).mean() > 1
    with warnings.catch_warnings(action="ignore"):  # a few cells have a high Pareto k
        loo = az.loo(table_fit.to_datatree())
    noise = table.y - table.mixing @ table.sources
    true_log_density = stats.norm(0, noise.std()).logpdf(noise).sum()
    # Each estimated parameter costs about half a nat, and there are 3 x (60 + 40).
    assert true_log_density - loo.elpd == pytest.approx(150, abs=50)


def test_thorough_checks_pass_on_data_from_the_model(table_fit):
    checks = table_fit.diagnose(thorough=True)
    assert {"Prior", "Restarts", "Outliers"} < {check.name for check in checks}
    assert all(check.passed for check in checks)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_report_renders_in_browser(labelled_fit, tmp_path):
    fit = labelled_fit
    name = '<img src=x onerror="document.title=1">'
    observations = replace(fit.problem.observations, array=fit.observed.rename(name))
    replace(fit, problem=replace(fit.problem, observations=observations)).report(
        path := tmp_path / "report.html"
    )
    requests, errors = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 375, "height": 700})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        assert name in page.inner_text("body")
        assert page.inner_text("#verdict").startswith("This fit passes")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not errors


@pytest.mark.slow
def test_annealing_and_held_out_score_agree_with_elbo():
    y = ppf.simulate.spectra(0, 2, 8, 24, 0.05).y
    assert ppf.compare(ppf.models.separation, y, num_sources=[1, 2, 3])["elbo"].idxmax() == 2
    with pytest.warns(ppf.FitWarning, match="edge of the range"):
        table = ppf.compare(ppf.models.separation, y, num_sources=[1, 2], check=True)
    assert (table["log_evidence"] > table["elbo"] - 2 * table["log_evidence_error"]).all()
    assert table["held_out"].sel(num_sources=2) > table["held_out"].sel(num_sources=1)


def test_short_calibrated_axis_is_not_colour():
    stack = xr.DataArray(np.ones((3, 8, 8)), dims=("plane", "row", "column"))
    assert Observations.from_colour_array(stack, None)[1] == 1
    calibrated = stack.assign_attrs(voxel_size={"plane": 0.5, "row": 0.1, "column": 0.1})
    assert Observations.from_colour_array(calibrated, None)[1] is None
