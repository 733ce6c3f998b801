"""The checks of `Fit.diagnose`, on residuals with a known fault and on fits made wrong."""

import numpy as np
import pytest
from scipy import ndimage

import ppfusion as ppf
from ppfusion.results.checks import DEFAULT_ADVICE
from ppfusion.results.residual_checks import ResidualChecker

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(40, 500))
PREDICTION = RNG.exponential(size=NOISE.shape)
PATTERN = np.outer(RNG.normal(size=40), RNG.normal(size=500))
SMOOTH_NOISE = 2 * ndimage.uniform_filter1d(NOISE, 4)


def list_failures(residuals, relative_error=0.1):
    checker = ResidualChecker(residuals, relative_error, DEFAULT_ADVICE.__getitem__)
    checks = [checker.check_outliers(False)]
    checks += checker.check_channel_pattern(), checker.check_grid_pattern()
    for axis_name in ("channel", "bin", "signal"):
        checks += checker.check_even_noise(axis_name, PREDICTION)
    return {check.name for check in checks if not check.passed}


@pytest.mark.parametrize(
    ("name", "residuals"),
    [
        ("Outliers", NOISE + 100 * (PREDICTION.max() == PREDICTION)),
        ("Even noise by channel", NOISE * np.geomspace(0.1, 2, 40)[:, None]),
        ("Even noise by bin", NOISE * np.geomspace(0.1, 2, 500)),
        ("Even noise by signal", NOISE * PREDICTION**0.5),
        ("Patterns across channels", NOISE + 0.5 * PATTERN),
        ("Patterns along the grid", SMOOTH_NOISE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_large_effect_fails_its_check_unless_the_noise_floor_covers_it(name, residuals):
    assert name in list_failures(residuals)
    assert not list_failures(residuals / 30)


def test_significant_but_small_effects_pass():
    assert not list_failures(NOISE)
    assert not list_failures(NOISE * np.where(np.arange(500) == 7, 2.5, 1))
    assert not list_failures(NOISE + 0.5 * PATTERN, relative_error=0.002)
    assert not list_failures(SMOOTH_NOISE, relative_error=0.002)


@pytest.mark.parametrize(
    ("fault", "options", "name", "advice"),
    [
        (None, {"num_sources": 2}, "Count", "favour 3"),
        (None, {"num_sources": 4}, "Count", "favour 3"),
        (None, {"noise": 1e-4, "num_sources": 3}, "Noise level", "known noise"),
        ("spike", {"noise": "gaussian"}, "Spikes as sources", 'noise="auto"'),
        ("offset", {"baseline": "none"}, "Offset as a source", 'baseline="auto"'),
        (
            "shot",
            {"noise": "gaussian", "model_error": 0, "num_sources": 3},
            "Even noise by signal",
            'noise="auto"',
        ),
    ],
)
@pytest.mark.slow
def test_wrong_fit_warns_with_advice_for_its_cause(table, fault, options, name, advice):
    y = table.y.copy()
    if fault == "spike":
        y[5, 20] += 5
    elif fault == "offset":
        y = y * np.linspace(0.5, 2, 60)[:, None] + 0.3
    elif fault == "shot":
        y = np.random.default_rng(0).poisson(1000 * table.mixing @ table.sources)
    with pytest.warns(ppf.FitWarning):
        fit = ppf.separate(y, **options)
    (check,) = (check for check in fit.diagnose() if check.name == name)
    assert not check.passed
    assert advice in check.advice
    assert check.message in fit.warnings
