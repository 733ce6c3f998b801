"""The smooth prior, and the posterior over rotations. Most tests share one shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import fft, integrate, stats

import ppfusion as ppf
from analysis.scores import compute_coverage, spectral_angle
from ppfusion import simulate
from ppfusion.distributions.proportions import ScaledProportions
from ppfusion.distributions.smooth import CosineGaussian, SmoothSpectra, log_soft_step
from ppfusion.joint_priors import Proportions
from ppfusion.separation.rotation import sampler
from ppfusion.separation.rotation.subspace import fit_subspace
from tests.oracles import estimate_monte_carlo_elbo

pytestmark = pytest.mark.slow

BIN_COUNT = 64


def simulate_bands(seed, **options):
    return simulate.bands(seed, num_bins=BIN_COUNT, **options)


@pytest.fixture(scope="module")
def bands():
    return simulate_bands(0)


@pytest.fixture(scope="module")
def bands_fit(bands):
    return ppf.separate(bands.y)


def test_elbo_selects_smooth_prior_for_broad_bands(bands, bands_fit):
    sparse_fit = ppf.separate(bands.y, prior="sparse")
    [choice] = [choice for choice in bands_fit.choices if choice.argument == "prior"]
    assert (bands_fit.num_sources, bands_fit.prior, choice.value) == (3, "smooth", "smooth")
    assert choice.margin == pytest.approx(bands_fit.elbo - sparse_fit.elbo, abs=0.1)
    assert spectral_angle(bands.sources, sparse_fit.mean["sources"]) > 0.2
    assert "rotations" in bands_fit.mean["sources"].attrs["estimator"]


def test_narrow_peaks_keep_sparse_prior(table_fit):
    assert table_fit.prior == "sparse"


def test_intervals_cover_broad_bands():
    angles, coverages = [], []
    for seed in range(100, 108):
        y, sources, _ = simulate_bands(seed)
        fit = ppf.separate(y, num_sources=3)
        angles.append(spectral_angle(sources, fit.mean["sources"]))
        coverages.append(compute_coverage(sources, fit))
    assert np.mean(angles) < 0.12
    assert 0.8 < np.mean(coverages) < 0.97


@pytest.mark.parametrize("name", ["sources", "mixing"])
def test_mean_lies_inside_interval(bands_fit, name):
    lower, upper = bands_fit.interval(name).values
    assert np.all((lower <= bands_fit.mean[name]) & (bands_fit.mean[name] <= upper))


def test_means_and_draws_reproduce_data(bands, bands_fit):
    noise_sd = np.std(bands.y - bands.mixing @ bands.sources)
    assert np.std(bands_fit.predict().values - bands.y) < noise_sd
    draws = bands_fit.draws.samples.isel(chain=0, draw=slice(50))
    assert np.std(draws["mixing"].values @ draws["sources"].values - bands.y) < 1.2 * noise_sd


def test_elbo_matches_numpyro(bands_fit):
    estimate, standard_error = estimate_monte_carlo_elbo(bands_fit)
    assert abs(bands_fit.elbo - estimate) < 4 * np.hypot(standard_error, bands_fit.elbo_error) + 1


@pytest.mark.parametrize("seed", [0, 1])
def test_absent_sources_determine_rotation(seed):
    rng = np.random.default_rng(seed)
    _, sources, mixing = simulate_bands(seed, offset=0.3)
    mixing = mixing * (np.arange(len(mixing))[:, None] % 4 != [0, 1, 2])
    fit = ppf.separate(simulate.mix(sources, mixing, 0.01, rng).y)
    assert spectral_angle(sources, fit.mean["sources"]) < 0.01
    assert fit.problem.options.known_mixing is None
    assert fit.mean["rotation_sd"].max() < 0.02


def test_replicates_count_once():
    """Five readings of each of six mixtures must not pass for thirty that lie on the faces."""
    rng = np.random.default_rng(0)
    _, sources, mixing = simulate_bands(0)
    fit = ppf.separate(simulate.mix(sources, np.repeat(mixing[:6], 5, 0), 0.002, rng).y)
    assert fit.problem.options.mixing_prior.originals == tuple(np.repeat(range(0, 30, 5), 5))
    assert fit.mean["rotation_sd"].min() > 0.05


def test_zero_regions_determine_rotation():
    y, sources, _ = simulate_bands(0, width=0.04, offset=0)
    fit = ppf.separate(y, prior="smooth")
    assert spectral_angle(sources, fit.mean["sources"]) < 0.01


def test_missing_cells_and_channels_keep_rotation(bands):
    is_missing = np.random.default_rng(0).random(bands.y.shape) < 0.2
    is_missing[7] = True
    with pytest.warns(ppf.FitWarning, match="dead"):
        fit = ppf.separate(np.where(is_missing, np.nan, bands.y))
    assert fit.prior == "smooth"
    assert spectral_angle(bands.sources, fit.mean["sources"]) < 0.12
    assert np.isfinite(fit.sd["mixing"]).all()


def test_saved_fit_has_same_intervals(bands_fit, tmp_path):
    bands_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.problem.options.prior == bands_fit.problem.options.prior
    np.testing.assert_allclose(loaded.interval("sources"), bands_fit.interval("sources"), atol=1e-4)


def test_transform_reproduces_weights(bands, bands_fit):
    mixing = bands_fit.transform(bands.y).mean["mixing"]
    np.testing.assert_allclose(mixing, bands_fit.mean["mixing"], atol=0.02)


def test_report_names_undetermined_sources(bands_fit, tmp_path):
    bands_fit.report(tmp_path / "report.html")
    assert bands_fit.mean["rotation_sd"].min() > 0.03
    assert "do not determine" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_sources": 1}, "at least 2 sources"), ({"mixing_prior": "normal"}, "mixing_prior")],
)
def test_smooth_prior_rejects_incompatible_options(bands, options, message):
    with pytest.raises(ValueError, match=message):
        ppf.separate(bands.y, prior="smooth", **options)


def test_sampler_target_matches_program():
    """Without noise, the collapsed target changes along the orbit as the program's density does."""
    rng = np.random.default_rng(0)
    y, _, mixing = simulate_bands(0, noise=1e-5, offset=0.5)
    mixing /= mixing.sum(1).mean()
    subspace = fit_subspace(y, np.full(y.shape, 1e9), mixing, (BIN_COUNT,))
    prior, hyper = subspace.build_prior(), np.float32([0.5, 1.0, 0.2, -3.0])
    target = sampler.build_target(subspace, prior, rng)
    program = handlers.block(ppf.models.separation, hide=["y", "noise_precision"])
    options = {"num_sources": 3, "prior": prior, "mixing_prior": Proportions()}
    compute_expected = jax.jit(
        lambda sites: log_density(handlers.seed(program, 0), (y,), options, sites)[0]
    )
    compute_actual = jax.jit(lambda rotation: sampler.compute_log_density(target, rotation, hyper))
    differences, log_densities = [], []
    for _ in range(5):
        rotation = np.float32(np.eye(3) + 0.04 * rng.normal(size=(3, 3)))
        unmixing, log_determinant = np.linalg.inv(rotation), np.linalg.slogdet(rotation)[1]
        sites = {"mixing": subspace.mixing @ rotation, "sources": unmixing @ subspace.sources}
        sites["mixing_hyper"] = hyper
        expected = compute_expected(sites) + (len(y) - BIN_COUNT) * log_determinant
        differences.append(compute_actual(rotation) - expected)
        log_densities.append(expected)
    # The target takes the sources' scatter matrix at its expectation, so they differ slightly.
    assert np.ptp(differences) < 0.05 * np.ptp(log_densities)


def test_subspace_matches_dense_solution():
    rng = np.random.default_rng(0)
    y, _, mixing = simulate_bands(0)
    weights = 300 * rng.uniform(0.05, 1, y.shape)
    subspace = fit_subspace(y, weights, mixing, (BIN_COUNT,))
    cosines = fft.idct(np.eye(BIN_COUNT), axis=0, norm="ortho")
    kernel = cosines * subspace.prior_variances @ cosines.T
    covariance = np.kron(subspace.factor @ subspace.factor.T, kernel)
    design = np.kron(subspace.mixing, np.eye(BIN_COUNT))
    weighted = design.T * weights.ravel()
    system = np.eye(len(covariance)) + covariance @ weighted @ design
    expected = np.linalg.solve(system, covariance @ weighted @ y.ravel())
    np.testing.assert_allclose(subspace.sources.ravel(), expected, atol=2e-3)


def test_soft_step_approximates_normal_distribution_function():
    z = np.linspace(-4, 4, 81)
    np.testing.assert_allclose(np.exp(log_soft_step(z)), stats.norm.cdf(z), atol=0.035)


def test_process_density_matches_quadrature():
    """For one source, the density is a scale mixture: chi-square energy, reweighted."""
    variances, value = np.float32([4, 1, 0.5, 0.1]), np.float32([[1.0, 0.7, 0.2, 0.4]])
    process = SmoothSpectra(1, variances, np.ones(4), 1.0, 1.0, 1)
    whitened = fft.dct(value[0], norm="ortho") / variances**0.5
    energy = whitened @ whitened
    expected = stats.norm(0, variances**0.5).logpdf(fft.dct(value[0], norm="ortho")).sum()
    expected += stats.lognorm(5, scale=4).logpdf(energy) - stats.chi2(4).logpdf(energy)
    assert process.compute_process_log_density(value) == pytest.approx(expected, abs=1e-4)
    assert process.compute_log_potential(value) < 0


def test_cosine_gaussian_matches_scipy():
    rng = np.random.default_rng(0)
    loc, scale, factor = rng.normal(size=(2, 5)), rng.uniform(1, 2, (2, 5)), rng.normal(size=(2, 2))
    synthesis = np.kron(factor, fft.idct(np.eye(5), axis=0, norm="ortho"))
    expected = stats.multivariate_normal(
        synthesis @ loc.ravel(), synthesis * scale.ravel() ** 2 @ synthesis.T
    )
    guide = CosineGaussian(loc, scale, factor)
    draws = guide.sample(jax.random.key(0), (4000,))
    np.testing.assert_allclose(
        guide.log_prob(draws[:5]), expected.logpdf(draws[:5].reshape(5, -1)), 1e-3
    )
    np.testing.assert_allclose(draws.reshape(4000, -1).var(0), np.diag(expected.cov), rtol=0.1)


def test_fractions_with_zeros_integrate_to_one():
    """With two sources the spike is exactly normalized, given the total."""
    fractions = np.linspace(1e-6, 1 - 1e-6, 20_001)
    rows = np.column_stack([fractions, 1 - fractions])[:, None]

    def integrate_density(zero_logit):
        prior = ScaledProportions(1, jnp.array([2.0, 3.0]), zero_logit)
        return integrate.trapezoid(np.exp(prior.log_prob(rows)), fractions)

    # One of two weights is zero with probability 2 p (1 - p), and both cannot be.
    zero_probability = 0.3
    ratio = integrate_density(np.log(0.3 / 0.7)) / integrate_density(-30.0)
    assert ratio == pytest.approx(1 - zero_probability**2, abs=0.01)


@pytest.mark.slow
def test_undetermined_source_keeps_sparse_prior():
    y = ppf.simulate.measured_spectra(1105, "offset").y
    fit = ppf.separate(y, baseline="none")
    assert "mixing_hyper" not in fit.site_means and np.isfinite(fit.elbo)
    with pytest.raises(ValueError, match="determine every source"):
        ppf.separate(y, baseline="none", prior="smooth")
