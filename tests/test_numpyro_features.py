"""Ordinary NumPyro programs under `ppf.fit`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

import ppfusion as ppf
from ppfusion.inference.compilation import compute_fingerprint
from tests.oracles import assert_elbo_matches_numpyro

Y = np.random.default_rng(0).normal(2, 1, 12)
IS_OBSERVED = np.arange(12) % 4 > 0
slow = pytest.mark.slow


def compute_log_evidence(y):
    """Return that of mu ~ N(0, 2), y ~ N(mu, 1)."""
    return stats.multivariate_normal(np.zeros(len(y)), 4 + np.eye(len(y))).logpdf(y)


def sample_mu():
    return numpyro.sample("mu", dist.Normal(0, 2))


def plain_model(y):
    numpyro.sample("y", dist.Normal(sample_mu()), obs=y)


def subsampled_model(y):
    mu = sample_mu()
    with numpyro.plate("row", len(y), subsample_size=3) as indices:
        numpyro.sample("y", dist.Normal(mu), obs=y[indices])


def split_model(y):
    mu = sample_mu()
    numpyro.sample("head", dist.Normal(mu), obs=y[:5])
    numpyro.sample("tail", dist.Normal(mu), obs=y[5:])


def multivariate_model(y):
    numpyro.sample("y", dist.MultivariateNormal(jnp.full(12, sample_mu()), jnp.eye(12)), obs=y)


def transformed_model(y):
    transform = dist.transforms.AffineTransform(sample_mu(), 1.0)
    numpyro.sample("y", dist.TransformedDistribution(dist.Normal(), transform), obs=y)


def factor_model(y):
    mu = numpyro.deterministic("prediction", sample_mu())
    numpyro.factor("likelihood", dist.Normal(mu).log_prob(y).sum())


def scanned_model(y):
    mu = sample_mu()
    scan(lambda _, t: (None, numpyro.sample("y", dist.Normal(mu), obs=y[t])), None, jnp.arange(12))


@pytest.mark.parametrize(
    "model",
    [subsampled_model, split_model, factor_model]
    + [pytest.param(m, marks=slow) for m in (multivariate_model, transformed_model, scanned_model)],
)
def test_equivalent_programs_give_exact_posterior(model):
    fit = ppf.fit(model, Y)
    assert fit.converged
    assert fit.elbo == pytest.approx(compute_log_evidence(Y), abs=0.02)
    assert fit.mean["mu"] == pytest.approx(Y.sum() / 12.25, abs=0.01)
    np.testing.assert_allclose(fit.predict(), Y.sum() / 12.25, atol=0.02)


@slow
def test_obs_mask_integrates_out_missing_counts():
    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        with numpyro.plate("row", 12):
            numpyro.sample("y", dist.Poisson(rate), obs=y, obs_mask=IS_OBSERVED)

    counts = np.uint8(np.round(Y**2))
    fit = ppf.fit(model, counts)
    assert fit.mean["rate"] == pytest.approx((2 + counts[IS_OBSERVED].sum()) / 10, rel=0.02)


@slow
def test_obs_mask_imputes_values_that_other_sites_use():
    def model(y):
        with numpyro.plate("row", 12):
            x = numpyro.sample("x", dist.Normal(), obs=y["x"], obs_mask=IS_OBSERVED)
            numpyro.sample("y", dist.Normal(x), obs=y["y"])

    x = np.where(IS_OBSERVED, Y - 1, np.nan)
    fit = ppf.fit(model, {"x": x, "y": Y})
    expected = 2 * np.count_nonzero(IS_OBSERVED) * stats.norm.logpdf(0) - np.nansum(x**2 + 1) / 2
    expected += stats.norm(0, 2**0.5).logpdf(Y[~IS_OBSERVED]).sum()
    assert fit.converged
    assert fit.elbo == pytest.approx(expected, abs=0.1)
    np.testing.assert_allclose(fit.mean["x"], np.where(IS_OBSERVED, x, Y / 2), atol=0.03)


def grouped_model(data):
    with handlers.scope(prefix="prior"), numpyro.plate("group", 3):
        effect = numpyro.sample("effect", dist.Normal(0, 2))
        numpyro.deterministic("level", jnp.exp(numpyro.sample("free", dist.Normal())))
    with numpyro.plate("row", 12):
        numpyro.sample("y", dist.Normal(effect[data["group"]]), obs=data["y"])


@pytest.fixture(scope="module")
def grouped_fit():
    labelled = xr.DataArray(Y, {"day": np.arange(100, 112)})
    return ppf.fit(grouped_model, {"y": labelled, "group": np.arange(12) % 3, "title": "run 1"})


def test_dict_data_keep_labels_and_plates_name_dimensions(grouped_fit):
    effect = grouped_fit.mean["prior/effect"]
    assert effect.dims == grouped_fit.mean["prior/level"].dims == ("prior/group",)
    np.testing.assert_allclose(effect, Y.reshape(4, 3).sum(0) / 4.25, atol=0.01)
    assert grouped_fit.predict()["day"][0] == 100
    assert_elbo_matches_numpyro(grouped_fit)


def test_deterministic_site_has_its_mean_not_its_median(grouped_fit):
    np.testing.assert_allclose(grouped_fit.mean["prior/level"], np.exp(0.5), rtol=0.06)


def test_predictive_samples_data_when_y_is_none(grouped_fit):
    fit = grouped_fit
    predictive = Predictive(fit.model, guide=fit.guide, params=fit.params, num_samples=400)
    draws = predictive(jax.random.key(0), y=None)["y"]
    assert draws.var(0).mean() == pytest.approx(1 + 1 / 4.25, rel=0.1)


@slow
def test_scoped_fit_saves_reports_and_exports(grouped_fit, tmp_path):
    grouped_fit.save(tmp_path / "fit.nc")
    assert ppf.load(tmp_path / "fit.nc").sd.identical(grouped_fit.sd)
    grouped_fit.report(tmp_path / "report.html")
    assert grouped_fit.to_datatree()["log_likelihood"]["y"].dims == ("chain", "draw", "day")


@slow
def test_scan_over_latent_states_matches_kalman_smoother():
    def model(y):
        def step(previous, reading):
            state = numpyro.sample("state", dist.Normal(previous))
            numpyro.sample("y", dist.Normal(state), obs=reading)
            return state, None

        scan(step, 0.0, y)

    covariance = np.minimum.outer(np.arange(1, 13), np.arange(1, 13))
    fit = ppf.fit(model, Y)
    expected = covariance @ np.linalg.solve(covariance + np.eye(12), Y)
    np.testing.assert_allclose(fit.mean["state"], expected, atol=0.03)
    assert_elbo_matches_numpyro(fit)


@slow
def test_any_param_reaches_maximum_likelihood_in_any_units():
    def model(y):
        line = numpyro.param("line", {"slope": 0.0, "intercept": jnp.zeros(1)})
        sd = numpyro.param("noise.sd", lambda key: 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(line["intercept"] + line["slope"] * x, sd), obs=y)

    x = np.linspace(-1, 1, 12)
    y = 1e3 * (Y + 3 * x)
    fit = ppf.fit(model, y)
    expected = np.polyval(np.polyfit(x, y, 1), x)
    assert fit.converged
    np.testing.assert_allclose(fit.predict(), expected, atol=20)
    assert fit.mean["noise.sd"] == pytest.approx(np.std(y - expected), rel=0.02)


@slow
def test_constrained_site_has_its_mean():
    def model(y):
        fractions = numpyro.sample("fractions", dist.Dirichlet(jnp.ones(3)))
        numpyro.sample("y", dist.Categorical(fractions), obs=y)

    fit = ppf.fit(model, np.array([0, 0, 0, 0, 0, 1]))
    np.testing.assert_allclose(fit.mean["fractions"], np.array([6, 2, 1]) / 9, atol=0.015)


@slow
def test_float64_resolves_what_float32_cannot():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(1e9, 2))), obs=y)

    with jax.enable_x64(True):
        fit = ppf.fit(model, 1e9 + Y)
    assert fit.elbo == pytest.approx(compute_log_evidence(Y), abs=0.02)
    assert fit.mean["mu"] - 1e9 == pytest.approx(Y.sum() / 12.25, abs=0.01)


@slow
def test_ill_conditioned_program_reaches_mean_field_optimum():
    def model(y):
        weights = numpyro.sample("weights", dist.Normal().expand((30,)).to_event())
        numpyro.sample("y", dist.Normal(design @ weights, 1.0), obs=y)

    rng = np.random.default_rng(0)
    rotation = stats.ortho_group.rvs(30, random_state=rng)
    design = np.geomspace(1, 1e3, 30)[:, None] * rotation
    y = design @ rng.normal(size=30) + rng.normal(size=30)
    precision = np.eye(30) + design.T @ design
    error = ppf.fit(model, y).mean["weights"].values - np.linalg.solve(precision, design.T @ y)
    # That is the ELBO's distance from its optimum, in nats.
    assert error @ precision @ error / 2 < 2


@slow
def test_sparse_positive_site_has_nearly_exact_evidence():
    def model(y):
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Gamma(0.3, 0.3))), obs=y)

    y = np.append(Y - 2, [6.0, 9.0])
    quantiles = stats.gamma(0.3, scale=1 / 0.3).ppf((np.arange(10**5) + 0.5) / 10**5)
    likelihoods = stats.norm.pdf(y[:, None], quantiles)
    fit = ppf.fit(model, y)
    # The best log-normal factors lose over 3 nats.
    assert fit.elbo == pytest.approx(np.log(likelihoods.mean(1)).sum(), abs=1.5)
    np.testing.assert_allclose(
        fit.mean["x"], likelihoods @ quantiles / likelihoods.sum(1), atol=0.1
    )
    assert_elbo_matches_numpyro(fit)


def correlated_model(y):
    numpyro.sample("y", dist.Normal(sample_mu() + numpyro.sample("nu", dist.Normal(0, 2))), obs=y)


@slow
def test_full_rank_autoguide_closes_mean_field_gap():
    expected = stats.multivariate_normal(np.zeros(12), 8 + np.eye(12)).logpdf(Y)
    fit = ppf.fit(correlated_model, Y, guide=AutoMultivariateNormal)
    assert fit.converged
    assert fit.elbo == pytest.approx(expected, abs=0.3)
    assert ppf.fit(correlated_model, Y).elbo < expected - 1
    assert fit.ensemble.sd["mu"] == pytest.approx(2**0.5, rel=0.25)
    assert fit.log_evidence(200)[0] == pytest.approx(expected, abs=0.6)
    assert_elbo_matches_numpyro(fit, tolerance=0.3)


def normal_guide(y):
    scale = numpyro.param("sd", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("mu", dist.Normal(numpyro.param("centre", 0.0), scale))


@slow
@pytest.mark.parametrize("guide", [normal_guide, AutoNormal(plain_model)])
def test_user_guide_and_optimizer_are_used(guide):
    fit = ppf.fit(plain_model, Y, guide=guide, optimizer=numpyro.optim.Adam(0.02))
    assert fit.converged
    assert fit.params.keys() in ({"sd", "centre"}, {"mu_auto_loc", "mu_auto_scale"})
    assert fit.mean["mu"] == pytest.approx(Y.sum() / 12.25, abs=0.1)


def test_stalled_optimizer_is_not_converged():
    with pytest.warns(ppf.FitWarning, match="did not converge|optimizer stopped short"):
        fit = ppf.fit(plain_model, Y, optimizer=optax.sgd(0.0), init={"mu": -3.0})
    assert not fit.converged
    assert fit.mean["mu"] == pytest.approx(-3, abs=0.01)


def test_step_limit_is_not_converged():
    with pytest.warns(ppf.FitWarning, match="max_sweeps=2"):
        assert not ppf.fit(plain_model, Y, max_sweeps=2).converged


@slow
def test_init_selects_mode():
    def model(y):
        numpyro.sample("y", dist.Normal(sample_mu() ** 2), obs=y)

    negative_fit = ppf.fit(model, Y, init={"mu": -1.0})
    assert negative_fit.mean["mu"] < -1
    assert ppf.fit(model, Y, init={"mu": 1.0}).mean["mu"] > 1
    assert ppf.fit(model, Y, init=negative_fit).mean["mu"] < -1


def nan_gradient_model(y):
    mu = sample_mu()
    numpyro.sample("y", dist.Normal(jnp.where(True, mu, jnp.sqrt(-1 - mu**2))), obs=y)


def branching_model(y):
    numpyro.sample("y", dist.Normal(1.0 if sample_mu() > 9 else 0.0), obs=y)


def exponential_model(y):
    numpyro.sample("y", dist.Exponential(jnp.exp(sample_mu()), validate_args=False), obs=y - 2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nan_gradient_model, {}, "gradient at site 'mu'"),
        (nan_gradient_model, {"optimizer": optax.adam(0.1)}, "gradient at site 'mu'"),
        (branching_model, {}, "after site 'mu'"),
        (exponential_model, {}, "'y' observes .* outside its support"),
        (plain_model, {"init": {"nu": 0.0}}, "init names 'nu'"),
        (plain_model, {"init": {"mu": np.ones(2)}}, r"init\['mu'\]"),
        (correlated_model, {"guide": normal_guide}, "does not sample the latent site 'nu'"),
    ],
)
def test_error_names_site(model, options, message):
    with pytest.raises(ValueError, match=message):
        ppf.fit(model, Y, **options)


def test_fingerprint_changes_with_captured_array():
    def compute_digest(constant):
        return compute_fingerprint(jax.jit(lambda x: x * constant), np.float32(1))

    constant = np.ones(5000, np.float32)
    changed = constant.copy()
    changed[2500] += 1e-6
    assert compute_digest(constant) == compute_digest(constant.copy()) != compute_digest(changed)
