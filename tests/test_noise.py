from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from scipy import integrate, special, stats

import ppfusion as ppf
from ppfusion.distributions.reading import OUTLIER_SCALE, Reading
from ppfusion.guide import make_factor, make_gamma_factor
from ppfusion.noise import InstrumentNoise
from ppfusion.noise.instrument import TERM_DESCRIPTIONS
from ppfusion.noise.precision import update_noise_precision
from ppfusion.noise.weighted import StudentTNoise
from ppfusion.preprocessing.digitization import detect_digitization
from ppfusion.priors import compute_gamma_kl

SHAPE = 30, 100


def simulate_readings(terms, seed=0):
    """Return readings with those noise terms, their noise-free mean and their noise level."""
    rng = np.random.default_rng(seed)
    mean = np.outer(rng.uniform(0.2, 1, SHAPE[0]), 1 + np.sin(np.arange(SHAPE[1]))) * rng.gamma(
        2, 0.5, SHAPE
    )
    sd = np.full(SHAPE, 0.02)
    if "shot" in terms:
        sd *= np.sqrt(0.1 + mean)
    if "channel" in terms:
        sd *= rng.lognormal(0, 0.6, (SHAPE[0], 1))
    if "bin" in terms:
        sd *= rng.lognormal(0, 0.6, SHAPE[1])
    y = rng.normal(mean, sd)
    if "outliers" in terms:
        y.flat[[5, 700, 2100]] += 0.5, 3, 300
    return y, mean, sd


TERM_SETS = [(), *((term,) for term in TERM_DESCRIPTIONS), ("bin", "outliers", "shot")]


@pytest.mark.parametrize("terms", TERM_SETS, ids="+".join)
@pytest.mark.parametrize("seed", range(3))
def test_elbo_selects_true_terms_and_levels(terms, seed):
    y, mean, sd = simulate_readings(terms, seed)
    model = InstrumentNoise(candidates=tuple(TERM_DESCRIPTIONS)).update(y, mean, 0.0, 1.0)
    assert model.terms == terms
    assert [choice.value == "included" for choice in model.choices] == [
        term in terms for term in TERM_DESCRIPTIONS
    ]
    if terms:
        log_ratio = np.log(sd**2 * model.precision * model.weights) / 2
        assert np.median(np.abs(log_ratio)) < 0.12


@pytest.mark.parametrize(
    "settings",
    [
        {"terms": ("outliers", "shot")},
        {"terms": ("bin", "channel"), "step": 0.02, "model_error": 0.01},
        {"terms": ("outliers",), "limits": (0.05, 1.5)},
    ],
    ids=str,
)
def test_elbo_terms_match_numpyro(settings):
    y, mean, _ = simulate_readings(settings["terms"])
    y, prediction_sd = np.clip(y, *settings.get("limits", (None, None))), 0.002
    y[3, :5] = np.nan
    model = InstrumentNoise(**settings).update(y, mean, prediction_sd**2, 1.0)

    squared_error = np.nansum(model.weights * ((y - mean) ** 2 + prediction_sd**2))
    with jax.enable_x64(True):
        shape, rate, terms = jax.device_get(
            update_noise_precision(
                y.size,
                np.isfinite(y).sum(),
                squared_error + model.extra_squared_error,
                model_error=model.model_error,
            )
        )
    posterior = make_gamma_factor("noise_precision", shape, rate)
    posterior |= make_factor("mean", "normal", loc=mean, scale=np.full(SHAPE, prediction_sd))
    posterior, _, terms = model.complete_solution(posterior, {}, jax.tree.map(float, terms), y)

    def run_program():
        value = numpyro.sample("mean", dist.Normal(mean, prediction_sd).to_event())
        ppf.models.observe_noisy(value, y, model.to_option(), model_error=model.model_error)

    loss = partial(
        Trace_ELBO().loss, param_map=posterior.params, model=run_program, guide=posterior.guide
    )
    draws = -jax.jit(lambda keys: jax.lax.map(loss, keys))(jax.random.split(jax.random.key(0), 400))
    draws = np.asarray(draws, float)
    assert sum(terms.values()) == pytest.approx(draws.mean(), abs=0.5 + 4 * draws.std() / 20)


def test_reading_probabilities_sum_to_one():
    reading = Reading(0.3, 0.5, outlier_rate=0.05, limits=(-1.0, 1.0))
    grid = np.linspace(-1, 1, 2001)
    inside = integrate.trapezoid(np.exp(reading.log_prob(0.99999 * grid)), grid)
    low, high = np.exp(reading.log_prob(np.array([-1.0, 1.0])))
    assert inside + low + high == pytest.approx(1, abs=1e-4)
    expected = 0.95 * stats.norm.sf(1, 0.3, 0.5) + 0.05 * stats.cauchy.sf(
        1, 0.3, 0.5 * OUTLIER_SCALE
    )
    assert high == pytest.approx(expected, rel=1e-4)
    samples = reading.sample(jax.random.key(0), (20_000,))
    assert np.mean(samples == 1) == pytest.approx(expected, abs=0.007)


@pytest.mark.parametrize("scale", [1e-3, 0.1, 0.3, 1, 10])
def test_quantized_density_is_below_exact_probability(scale):
    probability = np.diff(special.ndtr(np.array([-0.5, 0.5]) / scale))[0]
    log_density = Reading(0.0, scale, step=1.0).log_prob(0.0)
    assert log_density <= np.log(probability) + 1e-6
    assert scale < 1 or log_density > np.log(probability) - 0.002


def test_digitization_is_detected_only_where_present():
    rng = np.random.default_rng(0)
    values = rng.normal(5, 2, 5000)
    assert detect_digitization(values) == (0, None)
    assert detect_digitization(rng.poisson(rng.exponential(5, 5000))) == (1, None)
    step, (low, high) = detect_digitization(np.round(np.minimum(values, 7) * 4) / 4)
    assert (step, high) == (0.25, 6.875)
    assert low < values.min()


def test_student_t_subclass_uses_its_own_degrees_of_freedom():
    class MildOutliers(StudentTNoise):
        concentration = 5.0

    residuals, model = np.array([0.0, 1.0, 6.0]), MildOutliers()
    assert np.allclose(model.compute_log_density(residuals, 0, 1), stats.t(10).logpdf(residuals))
    expected_weights = model.update(residuals[None], 0, 0, 1).weights[0]
    assert np.allclose(model.compute_robust_weights(residuals, {}), expected_weights)


def test_gamma_kl_matches_quadrature():
    factor, prior = stats.gamma(3.5, scale=1 / 2), stats.gamma(0.5, scale=1 / 0.1)
    expected = factor.expect(lambda value: factor.logpdf(value) - prior.logpdf(value))
    assert compute_gamma_kl(3.5, 2.0, (0.5, 0.1)) == pytest.approx(expected)
