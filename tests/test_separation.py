from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from scipy.special import gammaln, logsumexp

import ppfusion as ppf
from analysis.scores import source_snr, spectral_angle
from ppfusion import priors, simulate
from ppfusion.guide import Posterior
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.separation import layout, order_search
from ppfusion.separation.config import OrderSearchConfig, SweepConfig
from ppfusion.separation.fitting import SeparationFitter
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table
from ppfusion.separation.updates import run_sweep
from tests.oracles import assert_elbo_matches_numpyro, estimate_monte_carlo_elbo


@pytest.mark.slow
def test_program_simulates_and_runs_under_nuts():
    rng_key = jax.random.key(0)
    predictive = Predictive(ppf.models.separation, num_samples=50)
    simulated = predictive(rng_key, num_sources=2, shape=(3, 4, 5))
    assert simulated["y"].shape == (50, 3, 4, 5)
    assert np.isfinite(simulated["y"]).all()
    expected = np.einsum("dck,dkij->dcij", simulated["mixing"], simulated["sources"])
    np.testing.assert_allclose(simulated["prediction"], expected, rtol=1e-5)

    noise = 0.05 * np.random.default_rng(0).normal(size=(3, 6))
    y = np.outer([1.0, 2, 0.5], [0, 1, 2, 0, 0.5, 1]) + noise
    mcmc = MCMC(NUTS(ppf.models.separation), num_warmup=200, num_samples=200, progress_bar=False)
    mcmc.run(rng_key, y, num_sources=1)
    draws = mcmc.get_samples()
    assert np.abs((draws["mixing"] @ draws["sources"]).mean(0) - y).max() < 0.2


def test_elbo_matches_numpyro(table_fit):
    assert_elbo_matches_numpyro(table_fit)


@pytest.mark.slow
def test_elbo_matches_numpyro_with_missing_cells_and_blocks(table, monkeypatch):
    monkeypatch.setattr(layout, "CONFIG", SweepConfig(block_size=16))
    y = np.where(np.random.default_rng(0).random(table.y.shape) < 0.2, np.nan, table.y)
    assert_elbo_matches_numpyro(ppf.separate(y, num_sources=3))


@pytest.mark.parametrize(
    ("prior", "mixing_prior"),
    [("spike_and_slab", "half_normal"), ("laplace", "normal")],
)
@pytest.mark.slow
def test_elbo_matches_numpyro_under_other_priors(table, prior, mixing_prior):
    fit = ppf.separate(table.y, num_sources=3, prior=prior, mixing_prior=mixing_prior)
    assert_elbo_matches_numpyro(fit)


def test_sweeps_never_decrease_elbo(table):
    """The loop would hide a decrease by rejecting the sweep, so this runs without the loop."""
    data = Table(table.y, table.y.std(), priors.LaplaceMixture(), priors.HalfLaplace())
    solver = SeparationSolver(data, 5, SolverConfig(), np.float64)
    state = next(solver.initialize_states(4))
    elbos = []
    with jax.enable_x64(True):
        for _ in range(150):
            state, terms, _ = jax.jit(run_sweep)(solver.data, state)
            elbos.append(float(sum(terms.values())))
    assert np.diff(elbos).min() > -1e-6
    assert elbos[-1] > elbos[0] + 10


def test_elbo_is_below_evidence_by_quadrature():
    """The noise and the rates are integrated analytically, and the four entries on a grid."""
    y = np.array([[1.3, 0.2], [0.9, 1.2]])
    y /= np.sqrt(np.mean(y**2))
    fit = ppf.separate(y, num_sources=1, prior="half_laplace")

    def compute_log_prior(a, b):
        shape, rate = priors.SCALE_PRIOR
        return (
            shape * np.log(rate)
            + gammaln(shape + 2)
            - gammaln(shape)
            - (shape + 2) * np.log(rate + a + b)
        )

    log_grid = np.linspace(-9, 6, 50)
    w0, w1, x0, x1 = np.meshgrid(*[np.exp(log_grid)] * 4, sparse=True)
    squared_error = sum(
        (y[c, p] - w * x) ** 2 for c, w in enumerate((w0, w1)) for p, x in enumerate((x0, x1))
    )
    shape, rate = ppf.models.noise_prior(4)
    likelihood = shape * np.log(rate) + gammaln(shape + 2) - gammaln(shape) - 2 * np.log(2 * np.pi)
    likelihood -= (shape + 2) * np.log(rate + squared_error / 2)
    jacobian = np.log(w0 * w1 * x0 * x1) + 4 * np.log(log_grid[1] - log_grid[0])
    evidence = logsumexp(
        likelihood + compute_log_prior(w0, w1) + compute_log_prior(x0, x1) + jacobian
    )
    assert evidence - 2 < fit.elbo < evidence


@pytest.mark.slow
def test_svi_recovers_elbo_from_perturbed_guide(table, table_fit, monkeypatch):
    params = dict(table_fit.posterior.params)
    params["mixing.loc"] = 1.05 * params["mixing.loc"]
    params["sources.scale"] = 3 * params["sources.scale"]
    perturbed = Posterior(table_fit.posterior.sites, params)
    assert (
        estimate_monte_carlo_elbo(replace(table_fit, posterior=perturbed))[0]
        < table_fit.elbo - 1000
    )
    build_solution = SeparationFitter.build_solution

    def build_perturbed_solution(fitter, observations):
        problem, solution = build_solution(fitter, observations)
        return problem, solution._replace(posterior=perturbed)

    monkeypatch.setattr(SeparationFitter, "build_solution", build_perturbed_solution)
    fit = ppf.separate(table.y, method="svi")
    assert fit.converged
    estimate, error = estimate_monte_carlo_elbo(fit)
    assert fit.elbo == pytest.approx(estimate, abs=4 * np.hypot(error, fit.elbo_error))
    assert estimate == pytest.approx(table_fit.elbo, abs=2)


@pytest.mark.slow
def test_svi_stays_at_coordinate_ascent_optimum(table, table_fit):
    fit = ppf.separate(table.y, method="svi")
    assert (fit.method, fit.num_sources, fit.converged) == ("svi", 3, True)
    assert 0 < fit.elbo_error < 1
    assert fit.elbo == pytest.approx(table_fit.elbo, abs=4 * fit.elbo_error + 2)


def test_separate_recovers_sources_count_and_noise(table, table_fit):
    assert table_fit.num_sources == 3
    assert table_fit.converged
    assert spectral_angle(table.sources, table_fit.mean["sources"]) < 0.02
    noise_free = table.mixing @ table.sources
    assert table_fit.mean["noise_sd"] == pytest.approx(np.std(table.y - noise_free), rel=0.05)
    assert np.std(table_fit.predict() - noise_free) < 0.5 * np.std(table.y - noise_free)
    mean = table_fit.mean
    energy = (mean["mixing"] ** 2).sum("channel") * (mean["sources"] ** 2).sum("bin")
    assert (np.diff(energy) < 0).all()


def test_count_from_subsample_extends_to_all_pixels(monkeypatch):
    config = OrderSearchConfig(subsample_pixel_limits=(1500, 1500))
    monkeypatch.setattr(order_search, "CONFIG", config)
    y, sources, _ = simulate.drawings(seed=1, size=64)
    fit = ppf.separate(y)
    assert fit.mean["sources"].dims == ("source", "row", "column")
    assert fit.num_sources == 3
    assert source_snr(sources, fit.mean["sources"]).mean() > 22


def test_component_shared_by_all_channels_becomes_a_source():
    rng = np.random.default_rng(0)
    sources = np.kron(np.eye(40)[:7], np.ones(5))
    sources[-1, 35:] = 0.5
    mixing = np.hstack([np.eye(3)[rng.integers(3, size=30)] for _ in range(2)] + [np.ones((30, 1))])
    fit = ppf.separate(mixing @ sources + 0.01 * rng.normal(size=(30, 200)))
    assert source_snr(sources, fit.mean["sources"]).min() > 20


@pytest.mark.slow
def test_pure_noise_has_no_sources(tmp_path):
    y = np.random.default_rng(0).normal(size=(60, 40))
    fit = ppf.separate(y)
    assert fit.num_sources == 0
    assert not fit.predict().any()
    assert_elbo_matches_numpyro(fit)
    # Without sources the model is conjugate, and its evidence is a multivariate Student's t.
    shape, rate = ppf.models.noise_prior(y.size)
    evidence = shape * np.log(rate) - gammaln(shape) + gammaln(shape + y.size / 2)
    evidence -= (shape + y.size / 2) * np.log(rate + y.size / 2)
    evidence -= y.size / 2 * np.log(2 * np.pi * np.mean(y**2))
    assert fit.elbo == pytest.approx(evidence, abs=0.01)
    fit.report(tmp_path / "report.html")
    fit.save(tmp_path / "fit.nc")
    assert ppf.load(tmp_path / "fit.nc").mean["sources"].shape == (0, 40)


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [("u1", 1), (">u2", 256), ("i8", 2**54), ("f4", 1e-32), ("f8", 1e-200), ("f8", 1e200)],
)
@pytest.mark.slow
def test_dtype_and_units_affect_only_scale(table, dtype, unit):
    levels = np.round(255 * (table.y / table.y.max()).clip(0))
    reference = ppf.separate(levels)
    fit = ppf.separate((levels * unit).astype(dtype))
    assert fit.num_sources == reference.num_sources
    np.testing.assert_allclose(fit.mean["sources"] / unit, reference.mean["sources"], atol=0.5)
    assert fit.elbo == pytest.approx(reference.elbo - levels.size * np.log(float(unit)), abs=0.25)


@pytest.mark.parametrize(
    ("options", "count", "warning"),
    [
        ({"max_sources": 5}, 3, None),
        ({"max_sources": 30}, 3, None),
        ({"max_sources": 2}, 2, "cap|Failed check"),
        ({"num_sources": 5}, 5, "data favour 3"),
        ({"num_sources": 3, "max_sweeps": 3}, 3, "did not converge|Failed check"),
    ],
)
def test_source_and_sweep_limits_are_enforced(table, options, count, warning):
    with pytest.warns(ppf.FitWarning, match=warning) if warning else nullcontext():
        fit = ppf.separate(table.y, **options)
    assert fit.num_sources == count
    assert fit.converged == ("max_sweeps" not in options)


def test_seeds_agree_on_count_and_order(table, table_fit):
    assert ppf.separate(table.y).mean.identical(table_fit.mean)
    for seed in range(1, 10):
        sources = ppf.separate(table.y, seed=seed).mean["sources"]
        np.testing.assert_allclose(sources, table_fit.mean["sources"], atol=0.02)


def test_compare_ranks_counts(table, table_fit):
    result = ppf.compare(ppf.models.separation, table.y, num_sources=range(6))
    assert result["probability"].sel(num_sources=3) > 0.99
    assert result["probability"].sum() == pytest.approx(1)
    np.testing.assert_allclose(result["terms"].sum("term"), result["elbo"])
    assert result["elbo"].max() == pytest.approx(table_fit.elbo, abs=0.5)
    assert (result["restart_elbo"] <= result["elbo"]).all()
    with pytest.warns(ppf.FitWarning, match="edge of the range"):
        ppf.compare(ppf.models.separation, table.y, num_sources=[1, 2])


def test_restart_gaps_are_measured_from_best_restart(table_fit):
    gaps, cell_count = table_fit.problem.measure_restart_gaps(table_fit.site_means, 3)
    assert cell_count == table_fit.observed.size
    assert len(gaps) == 3
    assert min(gaps) == 0


RAMP = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (np.zeros((0, 5)), {}, "empty"),
        (np.ones((3, 5)), {}, "constant"),
        (np.where(RAMP == 5, np.inf, RAMP), {}, r"infinite value at \(1, 1\)"),
        (RAMP * np.nan, {}, "missing"),
        (RAMP * 1j, {}, "complex"),
        (RAMP.ravel(), {}, "shape"),
        (RAMP[:1], {}, "at least 2 channels"),
        (RAMP.reshape(1, 1, 2, 2, 3), {}, "grid axes"),
        ([[1, 2], [3]], {}, "rectangular"),
        ("data.csv", {}, "ppf.read"),
        (np.broadcast_to(0.0, (50_000, 20_000)), {}, "over the limit"),
        (RAMP, {"num_sources": 1.5}, "num_sources"),
        (RAMP, {"num_sources": 3, "max_sources": 2}, "num_sources"),
        (RAMP, {"channel_axis": 2}, "channel_axis"),
        (RAMP, {"method": "fast"}, "method"),
        (RAMP, {"prior": "flat"}, "prior"),
        (RAMP, {"baseline": "curved"}, "baseline"),
        (RAMP, {"known_sources": np.ones(5)}, "known_sources"),
        (RAMP, {"known_mixing": -np.ones(3)}, "known_mixing has infinite or negative"),
        (RAMP, {"prior": "abundance", "sum_to_one": True}, "combined with sum_to_one"),
    ],
)
def test_invalid_input_raises_error_naming_cause(y, options, cause):
    with pytest.raises(ValueError, match=cause):
        ppf.separate(y, **options)


@pytest.mark.parametrize("model_error", [0.0, 0.02])
@pytest.mark.slow
def test_elbo_matches_numpyro_under_instrument_noise(table, model_error):
    y = table.y + 0.02 * np.random.default_rng(0).normal(size=table.y.shape) * (np.arange(40) < 6)
    y[5, 20] += 3
    fit = ppf.separate(y, noise="auto", model_error=model_error)
    assert fit.num_sources == 3
    assert fit.problem.noise_model.terms == ("bin", "outliers")
    assert_elbo_matches_numpyro(fit)
