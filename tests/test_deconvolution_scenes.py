"""Points, smooth fields and known kernels. Tests share shapes, since each new one compiles."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import optimize, signal, stats
from skimage.restoration import richardson_lucy

import ppfusion as ppf
from analysis.scores import kernel_match, source_snr
from ppfusion import simulate
from ppfusion.deconvolution import encoding
from ppfusion.deconvolution.config import SIZE_CONFIG
from ppfusion.deconvolution.kernels import compute_width, create_gaussian_kernel
from ppfusion.deconvolution.known_kernels import resolve_known_kernels
from ppfusion.deconvolution.scene import periodic, point_fit
from ppfusion.deconvolution.scene.state import Points, SceneData, SceneState, render_points
from ppfusion.inference import lbfgs
from ppfusion.models import scene as terms
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing import tiling
from ppfusion.preprocessing.observations import Observations
from tests.oracles import estimate_monte_carlo_elbo

pytestmark = pytest.mark.slow

GAUSSIAN_KERNEL = create_gaussian_kernel((13, 13), 1.5)


def match_points(fit, field):
    """Return the index of the fitted point nearest to each star, and its distance."""
    distances = np.linalg.norm(fit.mean["point_position"].values[:, None] - field.position, axis=-1)
    return distances.argmin(0), distances.min(0)


@pytest.fixture(scope="module")
def star_field():
    return simulate.star_field(0, "moffat", 96, sky_slope=80, cosmic_ray_count=6, pair_count=3)


@pytest.fixture(scope="module")
def star_fit(star_field):
    return ppf.deconvolve(star_field.y)


def test_blind_star_field_gives_kernel_fluxes_and_sky(star_field, star_fit):
    mean = star_fit.mean
    index, distance = match_points(star_fit, star_field)
    assert kernel_match(star_field.kernel, mean["kernels"][0]) > 0.999
    np.testing.assert_allclose(mean["kernel_width"], 3.5, atol=0.15)
    assert mean.sizes["point"] == len(star_field.flux)
    assert distance.max() < 0.4
    assert np.median(np.abs(mean["point_flux"].values[index] / star_field.flux - 1)) < 0.02
    assert np.median(np.abs(mean["sources"][0] - star_field.sky)) < 1
    assert (mean["sources"][0] - star_field.sky).sum() == pytest.approx(
        star_field.flux.sum(), rel=0.02
    )
    choices = {choice.subject: choice.value for choice in star_fit.choices}
    assert choices.items() >= {"kernel form": "moffat", "outliers": "included"}.items()
    assert all(check.passed for check in star_fit.diagnose())


def test_flux_errors_match_their_standard_deviations(star_field, star_fit):
    index, _ = match_points(star_fit, star_field)
    errors = star_fit.mean["point_flux"].values[index] - star_field.flux
    assert 0.6 < np.sqrt(np.mean((errors / star_fit.sd["point_flux"].values[index]) ** 2)) < 1.6


def test_star_fit_prediction_and_elbo_are_the_programs(star_fit):
    model = handlers.substitute(star_fit.model, star_fit.site_means)
    prediction = handlers.trace(handlers.seed(model, 0)).get_trace()["prediction"]["value"][0]
    problem = star_fit.problem
    expected = problem.scale * np.asarray(prediction) + problem.preprocessing.offsets.item()
    np.testing.assert_allclose(star_fit.predict(), expected, atol=0.05)
    estimate, error = estimate_monte_carlo_elbo(star_fit, 100)
    assert star_fit.elbo == pytest.approx(estimate, abs=4 * np.hypot(error, star_fit.elbo_error))


def test_loaded_star_fit_gives_same_results(star_fit, tmp_path):
    star_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.sd.identical(star_fit.sd)
    assert loaded.predict().identical(star_fit.predict())


@pytest.mark.parametrize("seed", range(2))
def test_lopsided_stars_get_free_kernel_and_no_companions(seed):
    field = simulate.star_field(seed, "lopsided", 96, cosmic_ray_count=4)
    fit = ppf.deconvolve(field.y)
    assert kernel_match(field.kernel, fit.mean["kernels"][0]) > 0.99
    assert fit.mean.sizes["point"] == len(field.flux)


@pytest.mark.parametrize(
    ("factor", "name"), [(1.25, "fit of the light"), (0.75, "separate points")]
)
def test_kernel_of_wrong_width_emits_warning(star_field, factor, name):
    wrong = simulate.compute_star_profile("moffat", *np.mgrid[-10:11, -10:11], 3.5 * factor)
    with pytest.warns(ppf.FitWarning, match="Failed check"):
        fit = ppf.deconvolve(star_field.y, kernel=wrong)
    assert any(name in message for message in fit.warnings)


def test_galaxy_goes_to_smooth_field(star_field):
    rows, columns = np.indices(star_field.y.shape)
    galaxy = 60 * np.exp(-((rows - 48) ** 2 + (columns - 48) ** 2) / (2 * 7**2))
    fit = ppf.deconvolve(
        star_field.y + signal.convolve(galaxy, star_field.kernel, "same"), kernel=star_field.kernel
    )
    index, _ = match_points(fit, star_field)
    assert fit.choices[0].value == "points and smooth"
    assert np.delete(fit.mean["point_flux"].values, index).sum() < 0.1 * galaxy.sum()
    assert np.median(np.abs(fit.mean["point_flux"].values[index] / star_field.flux - 1)) < 0.02
    assert np.isfinite(fit.sd["sources"]).all()


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_CELL_COUNT", 1)
    monkeypatch.setattr(
        "ppfusion.deconvolution.fitting.SIZE_CONFIG", replace(SIZE_CONFIG, window_cell_count=96**2)
    )


@pytest.mark.usefixtures("small_tiles")
def test_tiles_share_one_sky_under_a_halo():
    rows, columns = np.indices((192, 192))
    halo = 80 * np.exp(-((rows - 60) ** 2 + (columns - 70) ** 2) / (2 * 22**2))
    truth = halo + 100 + 0.05 * rows
    y = signal.convolve(np.pad(truth, 6, "edge"), GAUSSIAN_KERNEL, "valid")
    y += np.random.default_rng(0).normal(0, 5, y.shape)
    fit = ppf.deconvolve(y, kernel=GAUSSIAN_KERNEL, prior="smooth")
    sky = fit.problem.scale * fit.site_means["sky"][0, 0]
    assert max(np.abs(np.diff(sky, 3, axis)).max() for axis in (0, 1)) < 1e-3
    assert np.std(fit.mean["sources"][0] - truth) < 2


@pytest.mark.usefixtures("small_tiles")
def test_tiles_find_each_star_once():
    field = simulate.star_field(1, "gaussian", 192, 2.5, sky_slope=50)
    fit = ppf.deconvolve(field.y, kernel=field.kernel)
    index, distance = match_points(fit, field)
    errors = fit.mean["point_flux"].values[index] - field.flux
    assert "catalog_flux" in fit.site_means
    assert fit.mean.sizes["point"] == len(field.flux)
    assert distance.max() < 0.4
    assert np.median(np.abs(fit.mean["sources"][0] - field.sky)) < 1
    assert 0.6 < np.sqrt(np.mean((errors / fit.sd["point_flux"].values[index]) ** 2)) < 1.6


@pytest.mark.parametrize("noise", ["auto", "poisson"])
def test_faint_photon_counts_keep_their_total(noise):
    _, scene, _ = simulate.stars(0, 96)
    y = np.random.default_rng(0).poisson(signal.convolve(scene / 12, GAUSSIAN_KERNEL, "same") + 0.1)
    sources = ppf.deconvolve(y, kernel=GAUSSIAN_KERNEL, noise=noise).mean["sources"]
    assert sources.sum() == pytest.approx(y.sum(), rel=0.04)


def test_pure_noise_is_returned_unchanged():
    y = np.random.default_rng(0).normal(100, 5, (64, 64))
    with pytest.warns(ppf.FitWarning, match="No blur could be identified"):
        fit = ppf.deconvolve(y)
    np.testing.assert_array_equal(fit.mean["sources"][0], y)
    assert fit.mean["sources"].attrs["estimator"] == "unchanged input"


def test_membranes_beat_richardson_lucy_and_blind_fit_finds_widths():
    y, truth, kernel = simulate.specimen(0, "membranes")
    restorations = (
        richardson_lucy(np.pad(y, 8, "edge"), kernel, n, clip=False) for n in (30, 100, 300)
    )
    peer_snr = max(source_snr([truth], [image[8:-8, 8:-8, 8:-8]]) for image in restorations)
    assert source_snr([truth], ppf.deconvolve(y, kernel=kernel).mean["sources"]) > peer_snr + 1
    blind = ppf.deconvolve(y).mean
    assert source_snr([truth], blind["sources"]) > source_snr([truth], [y]) + 1
    np.testing.assert_allclose(blind["kernel_width"][0], compute_width(kernel), rtol=0.2)


def test_puncta_with_a_size_are_restored_as_a_field():
    y, truth, kernel = simulate.specimen(904, "puncta")
    fit = ppf.deconvolve(y, kernel=kernel)
    assert "point_flux" not in fit.mean
    assert source_snr([truth], fit.mean["sources"]) > 14


def test_field_under_wide_kernel_has_short_period_and_the_programs_elbo():
    kernel = 1 / (1 + np.hypot(*np.mgrid[-40:41, -40:41]) ** 3)
    truth = simulate.drawing(np.random.default_rng(1), 64)
    y = signal.convolve(truth, kernel / kernel.sum(), "same")
    fit = ppf.deconvolve(y + np.random.default_rng(0).normal(0, 0.01, y.shape), kernel=kernel)
    assert fit.model_options["smooth_period"] == (80, 80)
    assert source_snr([truth], fit.mean["sources"]) > source_snr([truth], [y]) + 8
    estimate, error = estimate_monte_carlo_elbo(fit, 100)
    assert fit.elbo == pytest.approx(estimate, abs=4 * error + 5)


def test_misfit_of_wrong_kernel_is_not_discarded_as_outliers():
    """The data lack the kernel's haze, which no non-negative scene can cancel."""
    radius = np.hypot(*np.mgrid[-40:41, -40:41])
    disc = 1000.0 * (np.hypot(*np.mgrid[-32:32, -32:32]) < 7)
    y = signal.convolve(disc, GAUSSIAN_KERNEL, "same")
    y += np.random.default_rng(0).normal(100, 1, y.shape)
    with pytest.warns(ppf.FitWarning, match="Failed check"):
        fit = ppf.deconvolve(y, kernel=1 / (1 + radius**1.5), prior="smooth")
    assert "outliers" not in fit.model_options["noise"].terms
    assert np.median(fit.predict().values[disc > 0]) > 700


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 20))
def test_folding_is_adjoint_of_unfolding(period, length, origin):
    rng = np.random.default_rng(0)
    values, cycle = rng.normal(size=length), rng.normal(size=period)
    expected = values @ cycle[(origin + np.arange(length)) % period]
    assert periodic.fold_values(values, [origin], (period,)) @ cycle == pytest.approx(expected)
    assert periodic.unfold_values(cycle, [origin], (length,)) @ values == pytest.approx(expected)


@given(st.floats(-0.5, 0.5), st.floats(-0.5, 0.5))
def test_point_shifts_kernel_without_widening_it(row_shift, column_shift):
    grid = ConvolutionGrid((13, 13), (13, 13))
    points = Points(np.ones((1, 1)), np.array([[6 + row_shift, 6 + column_shift]]))
    image = signal.convolve(render_points(points, grid, False)[0], GAUSSIAN_KERNEL, "valid")
    expected = np.outer(*(stats.norm.pdf(range(13), centre, 1.5) for centre in points.position[0]))
    np.testing.assert_allclose(image, expected, atol=2e-3 * expected.max())


@pytest.mark.parametrize("form", ["known", "free", "moffat"])
def test_point_gradient_equals_autodiff_of_program(form):
    rng, grid = np.random.default_rng(0), ConvolutionGrid((14, 12), (5, 4))
    kernels = np.stack([kernel / kernel.sum() for kernel in rng.uniform(0.5, 1, (2, 5, 4))])
    shapes = terms.get_shape_prior("moffat", grid.taps)[0] + 0.1 * rng.normal(size=(2, 6))
    points = Points(rng.uniform(5, 9, (3, 2)), np.array([[3.3, 4.6], [9.8, 7.1], [-0.7, 11.4]]))
    parameters = shapes if form == "moffat" else kernels
    state = SceneState(grid, form, parameters, np.array([[1], [0.7]]), np.zeros((2, 2, 6)), points)
    y = rng.normal(size=(2, 2, 14, 12)).astype(np.float32)
    data = SceneData(y, np.zeros(y.shape, bool), np.ones_like(y), np.ones_like(y))
    equations = point_fit.build_normal_equations(data, state)

    def compute_log_likelihood(sites):
        if "kernels" in sites:
            sites = sites | {
                "kernels": sites["kernels"] / sites["kernels"].sum((1, 2), keepdims=True)
            }
        options = {
            "prior": None,
            "num_points": 3,
            "background": False,
            "noise": "known",
            "kernel_size": grid.taps,
        }
        options |= {"kernels": kernels} if form == "known" else {"kernel_form": form}
        visible = handlers.block(
            handlers.substitute(
                ppf.models.deconvolution,
                sites | {"mixing": state.mixing, "mixing_rate": 1.0, "kernels_rate": 1.0},
            ),
            expose=["y", "kernel_shape"],
        )
        return log_density(visible, (y,), options, {})[0]

    sites = {"point_flux": points.flux, "point_position": points.position}
    indices = {"point_flux": equations.layout.flux, "point_position": equations.layout.position}
    if form != "known":
        name = "kernels" if form == "free" else "kernel_shape"
        sites[name], indices[name] = (
            parameters,
            np.reshape(equations.layout.kernels, parameters.shape),
        )
    expected = jax.jit(jax.grad(compute_log_likelihood))(jax.tree.map(jnp.asarray, sites))
    for name, index in indices.items():
        np.testing.assert_allclose(equations.gradient[index], expected[name], rtol=5e-3, atol=5e-3)


def test_smooth_root_density_equals_dense_gaussian():
    grid, precisions = ConvolutionGrid((9,), (4,)), np.array([[0.3, 2.0]])
    difference = np.roll(np.eye(12), 1, 0) - np.eye(12)
    laplacian = difference.T @ difference
    covariance = np.linalg.inv(0.3 * np.eye(12) + 2 * (laplacian + laplacian @ laplacian))
    root = np.random.default_rng(0).normal(size=12)
    sites = {"smooth_root_0": root, "smooth.precisions": precisions}
    actual = log_density(terms.sample_smooth_field, (1, (), grid), {}, sites)[0]
    assert actual == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(root), rel=1e-4)


def test_lbfgs_finds_scipys_minimum_of_nonconvex_function():
    def compute_rosenbrock(x):
        return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    expected = optimize.minimize(compute_rosenbrock, np.zeros(6)).x
    np.testing.assert_allclose(
        lbfgs.minimize_objective(compute_rosenbrock, 6, 200), expected, atol=1e-2
    )


def resolve_kernel(kernel, shape=(30, 30)):
    return resolve_known_kernels(kernel, Observations.from_array(np.zeros(shape), None), shape)


@pytest.mark.parametrize("size", [13, 14])
@pytest.mark.parametrize(("offset", "is_wrapped"), [(0.01, False), (0, True), (0.02, True)])
def test_stored_kernel_is_converted_with_warning(size, offset, is_wrapped):
    kernel = create_gaussian_kernel((size, size), 1.1)
    stored = np.fft.ifftshift(kernel) if is_wrapped else kernel
    kernels, messages = resolve_kernel(500 * (stored + offset))
    np.testing.assert_allclose(kernels[0], kernel, atol=1e-5)
    assert len(messages) == bool(offset) + is_wrapped


@pytest.mark.parametrize(
    "kernel",
    [
        simulate.star_field(0, "moffat", 24).kernel,
        simulate.kernel("ring"),
        np.ones((9, 9)),
        np.exp(-np.add.outer(range(9), range(9))),
        np.eye(9),
    ],
    ids=["wings", "ring", "box", "causal", "diagonal"],
)
def test_ordinary_kernel_is_unchanged(kernel):
    kernels, messages = resolve_kernel(kernel)
    np.testing.assert_allclose(kernels[0], kernel / kernel.sum(), rtol=1e-5)
    assert not messages


def test_kernel_may_be_deeper_than_stack():
    kernel, scene = create_gaussian_kernel((21, 7, 7), 1.3), np.zeros((8, 16, 16))
    scene[4, 8, 7] = 3e4
    y = signal.convolve(scene, kernel, "same") + np.random.default_rng(0).normal(
        100, 3, scene.shape
    )
    assert ppf.deconvolve(y, kernel=kernel).mean["point_flux"].item() == pytest.approx(
        3e4, rel=0.01
    )


def test_each_channel_of_colour_frames_takes_its_own_kernel():
    observations = Observations.from_array(np.zeros((2, 20, 20, 3)), 0)
    given = np.stack([create_gaussian_kernel((5, 5), sd) for sd in (0.7, 1.2)])
    np.testing.assert_allclose(
        resolve_known_kernels(given, observations, (20, 20))[0], given, rtol=1e-5
    )


def test_srgb_curve_round_trips_and_matches_standard():
    levels = np.arange(256)
    np.testing.assert_allclose(
        encoding.encode_srgb(encoding.decode_srgb(levels, 255), 255), levels, atol=1e-3
    )
    assert encoding.decode_srgb(np.array(128), 255) / 255 == pytest.approx(0.21586, abs=1e-5)
