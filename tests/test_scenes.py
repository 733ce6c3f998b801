"""`prior="abundance"`. All scenes have 4 materials and one shape, to compile once."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import ppfusion as ppf
from analysis.scores import spectral_angle
from ppfusion import simulate
from ppfusion.distributions.abundance import ABSENT_RATE, FaceMixture, list_faces
from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.separation.scene.likelihood import SceneParameters, compute_log_joint
from tests.oracles import estimate_monte_carlo_elbo

pytestmark = pytest.mark.slow

SHAPE = 30, 32, 32


@pytest.fixture(scope="module")
def scene():
    y, spectra = simulate.scene(2, 4, side=32, num_bands=30)
    return y.reshape(SHAPE), spectra


@pytest.fixture(scope="module")
def scene_fit(scene):
    return ppf.separate(scene[0], num_sources=4, prior="abundance")


def test_recovers_dark_variable_material(scene, scene_fit):
    assert spectral_angle(scene[1], scene_fit.mean["mixing"].T) < 0.03
    np.testing.assert_allclose(scene_fit.mean["sources"].sum("source"), 1, atol=1e-4)
    assert scene_fit.mean["brightness"].median() == pytest.approx(1, abs=0.15)
    assert scene_fit.problem.options.known_sources is None
    assert "Materials" in scene_fit.plot()


@pytest.mark.parametrize("brightness_sd", [0.0, 0.2])
def test_recovers_materials_without_pure_pixels(scene, brightness_sd):
    rng, spectra = np.random.default_rng(0), scene[1] / scene[1].mean(1, keepdims=True)
    fractions = rng.dirichlet(np.full(4, 0.7), 4000)
    fractions = fractions[fractions.max(1) < 0.75][:1024].T
    y = spectra.T @ fractions * np.exp(brightness_sd * rng.normal(size=1024))
    y += 0.005 * rng.normal(size=y.shape)
    fit = ppf.separate(y.reshape(SHAPE), num_sources=4, prior="abundance")
    purest_pixels = y[:, fractions.argmax(1)].T
    assert spectral_angle(spectra, purest_pixels) > 0.05
    assert spectral_angle(spectra, fit.mean["mixing"].T) < 0.015

    order = np.corrcoef(spectra, fit.mean["mixing"].T)[:4, 4:].argmax(1)
    lower, upper = fit.interval("sources").values[:, order].reshape(2, 4, -1)
    assert np.abs(fit.mean["sources"].values[order].reshape(4, -1) - fractions).mean() < 0.02
    assert np.mean((lower - 0.02 <= fractions) & (fractions <= upper + 0.02)) > 0.85


def test_elbo_matches_numpyro(scene_fit):
    estimate, standard_error = estimate_monte_carlo_elbo(scene_fit, 64)
    assert abs(scene_fit.elbo - estimate) < 4 * np.hypot(standard_error, scene_fit.elbo_error)


def test_transform_reproduces_fractions(scene, scene_fit):
    new_fit = scene_fit.transform(scene[0][:, :16])
    np.testing.assert_allclose(new_fit.mean["mixing"], scene_fit.mean["mixing"], atol=1e-5)
    np.testing.assert_allclose(
        new_fit.mean["sources"], scene_fit.mean["sources"][:, :16], atol=1e-3
    )


def test_saved_fit_has_same_draws(scene_fit, tmp_path):
    scene_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(loaded.sd["sources"], scene_fit.sd["sources"], atol=1e-5)
    np.testing.assert_allclose(loaded.predict(), scene_fit.predict(), atol=1e-5)


def test_face_mixture_density_matches_scipy():
    weights = np.arange(1, 9) / 36
    prior = FaceMixture(weights, np.array([2.0, 3.0, 4.0]), (0.1, 0.5), (1,))
    brightness = stats.lognorm(0.5, scale=np.exp(0.1))
    edge, interior = np.array([0.6, 2e-4, 0.9]), np.array([0.6, 0.3, 0.9])
    assert list_faces(3)[4].tolist() == [True, False, True]
    expected = weights[4] * brightness.pdf(1.5) / 1.5 * stats.expon(0, 1 / ABSENT_RATE).pdf(2e-4)
    assert prior.log_prob(edge[:, None]) == pytest.approx(np.log(expected), abs=0.01)
    expected = weights[6] * 2 + weights[7] * stats.dirichlet([2, 3, 4]).pdf(interior / 1.8)
    expected *= brightness.pdf(1.8) / 1.8**2
    assert prior.log_prob(interior[:, None]) == pytest.approx(np.log(expected), abs=1e-3)


def test_marginal_likelihood_matches_program_samples():
    """The sum over cells is a density, and has the mean and spread of the program's pixels."""
    rng, vertices = np.random.default_rng(0), np.array([[0.0, 0.0], [1.0, 0.0], [0.3, 1.0]])
    weights, concentration = np.arange(1, 9) / 36, np.array([2.0, 3.0, 4.0])
    covariances = np.tile(0.02**2 * np.eye(2), (3, 1, 1))
    parameters = SceneParameters(
        vertices, covariances, np.log(weights), concentration, np.full(2, 1e-8)
    )
    axis = np.linspace(-0.5, 1.5, 400)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    with enable_high_precision():
        log_joint = np.asarray(jax.jit(compute_log_joint)(parameters, points))
    masses = np.exp(special.logsumexp(log_joint, 1)) * (axis[1] - axis[0]) ** 2
    assert masses.sum() == pytest.approx(1, abs=0.02)

    prior = FaceMixture(weights, concentration, (0.0, 1e-6), (20_000,))
    fractions = np.asarray(prior.sample(jax.random.key(0))).T
    noise = 0.02 * np.linalg.norm(fractions, axis=1, keepdims=True) * rng.standard_t(6, (20_000, 2))
    samples = fractions @ vertices + noise
    np.testing.assert_allclose(np.average(points, 0, masses), samples.mean(0), atol=0.01)
    np.testing.assert_allclose(np.cov(points.T, aweights=masses), np.cov(samples.T), atol=0.01)
