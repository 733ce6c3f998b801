"""Tests share shapes where they can, since each new shape compiles."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import ndimage, signal
from skimage import data

import ppfusion as ppf
from analysis.benchmark_deconvolution import run_richardson_lucy
from analysis.benchmark_photographs import compute_grey_psnr, create_shake_kernel, simulate_jpeg
from analysis.scores import kernel_match, shifted_psnr, source_snr
from ppfusion import priors, simulate
from ppfusion.deconvolution import pyramid
from ppfusion.deconvolution.api import create_problem
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.solver import DeconvolutionSolver
from ppfusion.deconvolution.updates import ModelStructure
from ppfusion.distributions.tilt import tilt_prior
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.models.deconvolution import EDGES, INK
from ppfusion.operators import ConvolutionGrid, blur
from ppfusion.preprocessing import tiling
from ppfusion.preprocessing.observations import Observations
from tests.oracles import assert_elbo_matches_numpyro

ASYMMETRIC_KERNEL = simulate.stars(0).kernels


@pytest.fixture(scope="module")
def drawing():
    truth, kernel = simulate.drawing(np.random.default_rng(1), 64), simulate.kernel("ring", 7)
    return truth, kernel, simulate.blurred(truth, kernel, 0.01) + 3


@pytest.fixture(scope="module")
def blind_fit(drawing):
    return ppf.deconvolve(drawing[2], kernel_size=9)


@pytest.fixture(scope="module")
def photograph():
    """A crop of a larger scene, with a bright and a dark edge."""
    scene = data.camera()[100:260:2, 180:340:2] / 255
    y = simulate.blurred(scene, ASYMMETRIC_KERNEL, 0.01)
    return scene[8:72, 8:72], y[8:72, 8:72]


@pytest.mark.parametrize(
    ("shape", "taps"), [((9,), (4,)), ((7, 8), (3, 2)), ((4, 5, 6), (2, 1, 3))]
)
def test_blur_equals_scipy_convolution(shape, taps):
    rng = np.random.default_rng(0)
    scene, kernel = rng.normal(size=shape), rng.normal(size=taps)
    expected = signal.convolve(scene, kernel, "valid")
    np.testing.assert_allclose(blur(scene, kernel, len(taps)), expected, atol=1e-5)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 30), st.integers(0, 9))
def test_tiles_write_each_scene_cell_once(row_count, column_count, halo, margin):
    write_counts = np.zeros((row_count + 2 * margin, column_count + 2 * margin), np.int8)
    shapes = set()
    for read_index, _, write_index in tiling.generate_tiles(
        (row_count, column_count), [halo] * 2, [(margin, margin)] * 2
    ):
        write_counts[write_index] += 1
        shapes.add(write_counts[read_index].shape)
    assert (write_counts == 1).all()
    assert len(shapes) == 1


def test_blind_fit_recovers_drawing_and_kernel(drawing, blind_fit):
    truth, kernel, y = drawing
    assert (blind_fit.prior, blind_fit.converged) == ("sparse", True)
    assert kernel_match(kernel, blind_fit.mean["kernels"][0]) > 0.98
    assert blind_fit.mean["kernels"].sum() == pytest.approx(1)
    assert shifted_psnr(truth + 3, blind_fit.mean["sources"][0], border=6, reach=2) > 28
    assert blind_fit.mean["background"].item() == pytest.approx(3, abs=0.005)
    assert np.std(blind_fit.predict() - y) < 0.02 * y.std()


@pytest.mark.slow
def test_pixel_prior_elbo_equals_numpyro_estimate_and_image_is_restored(drawing):
    truth, kernel, y = drawing
    fit = ppf.deconvolve(y, kernel=np.pad(kernel, 1), prior=INK, noise="gaussian")
    assert_elbo_matches_numpyro(fit)
    assert fit.mean["sources"].attrs["estimator"] == "expectation propagation"
    assert source_snr([truth], fit.mean["sources"]) > 30


@pytest.mark.slow
def test_pixel_prior_reaches_the_image(drawing):
    _, kernel, y = drawing
    positive, signed = (
        ppf.deconvolve(y, kernel=np.pad(kernel, 1), prior=prior, noise="gaussian").mean
        for prior in (INK, "normal")
    )
    assert positive["sources"].min() >= positive["background"].item() - 1e-6
    assert (signed["sources"] < signed["background"].item()).mean() > 0.3


def test_blind_drawing_has_plain_noise_and_beats_richardson_lucy(drawing, blind_fit):
    truth, kernel, y = drawing
    assert blind_fit.problem.noise_model.description == "gaussian"
    peer_images = [run_richardson_lucy(y - 3, kernel, count) for count in (160, 640)]
    peer_psnr = max(shifted_psnr(truth, image, border=6, reach=0) for image in peer_images)
    psnr = shifted_psnr(truth + 3, blind_fit.mean["sources"][0], border=6, reach=1)
    assert psnr > peer_psnr + 2


@pytest.mark.slow
def test_field_intervals_cover_most_of_the_ink(drawing, blind_fit):
    truth = drawing[0]
    lower, upper = blind_fit.interval("sources").values[:, 0] - 3
    is_covered = (lower <= truth) & (truth <= upper)
    assert 0.8 < is_covered[truth > 0.1].mean() < 0.97


@pytest.mark.slow
def test_kernel_sd_has_the_size_of_its_error(drawing, blind_fit):
    kernel = np.pad(drawing[1], 1)
    scores = (blind_fit.mean["kernels"][0] - kernel) / blind_fit.sd["kernels"][0]
    assert 0.5 < np.sqrt(np.mean(scores.values[kernel > 0.1 * kernel.max()] ** 2)) < 2


def test_prediction_equals_scipy_convolution_of_results(blind_fit):
    mean = blind_fit.mean
    expected = signal.convolve(mean["sources"][0], mean["kernels"][0], "valid")
    np.testing.assert_allclose(blind_fit.predict()[4:-4, 4:-4], expected, atol=1e-5)


@pytest.mark.slow
def test_sharp_image_is_returned_unchanged_with_warning(drawing):
    y = drawing[0] + 0.002 * np.random.default_rng(0).normal(size=(64, 64))
    with pytest.warns(ppf.FitWarning, match="No blur could be identified"):
        fit = ppf.deconvolve(y, kernel_size=9)
    assert fit.mean["kernels"][0, 4, 4] == 1
    np.testing.assert_array_equal(fit.mean["sources"][0], y)


@pytest.mark.slow
def test_truncated_kernel_emits_warning(drawing):
    with pytest.warns(ppf.FitWarning, match="reaches the edge"):
        ppf.deconvolve(
            simulate.blurred(drawing[0], simulate.kernel("disc", 13), 0.01), kernel_size=9
        )


def test_loaded_fit_equals_original_and_renders_report(blind_fit, tmp_path):
    blind_fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.mean.identical(blind_fit.mean)
    assert loaded.predict().identical(blind_fit.predict())
    loaded.report(tmp_path / "report.html")
    assert "Before and after" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def spectra():
    """Two sparse spectra in three mixtures, each with its own line shape, a gap and clipping."""
    rng = np.random.default_rng(0)
    sources = rng.exponential(size=(2, 400)) * (rng.random((2, 400)) < 0.05)
    kernels = np.array([[0, 1, 3, 5, 3, 1, 0], [0, 0, 2, 5, 4, 3, 0], [0, 3, 3, 3, 3, 3, 0]])
    mixtures = np.array([[1, 0.2], [0.6, 0.7], [0.2, 1]]) @ sources
    y = np.stack([np.convolve(m, k / k.sum(), "same") for m, k in zip(mixtures, kernels)])
    y = np.minimum(y + 0.002 * rng.normal(size=y.shape), np.sort(y, None)[-6])
    y[0, 50:53] = np.nan
    return y, sources, kernels


@pytest.fixture(scope="module")
def mixture_fit(spectra):
    return ppf.deconvolve(spectra[0], kernel_size=7, channel_axis=0)


@pytest.mark.slow
def test_blurred_mixtures_give_source_count_and_kernels(spectra, mixture_fit):
    _, sources, kernels = spectra
    assert mixture_fit.num_sources == 2
    assert min(map(kernel_match, kernels, mixture_fit.mean["kernels"])) > 0.98
    assert source_snr(sources, mixture_fit.mean["sources"]).min() > 15


@pytest.mark.slow
def test_transform_holds_kernels_and_mixing(spectra, mixture_fit):
    """The new data hold only one of the sources, so they could not determine the mixing."""
    _, sources, _ = spectra
    mean = mixture_fit.mean
    y = np.stack(
        [np.convolve(sources[0][::-1], kernel, "same") for kernel in mean["kernels"].values]
    )
    y = y * mean["mixing"].values[:, 1:] + 0.002 * np.random.default_rng(1).normal(size=y.shape)
    new = mixture_fit.transform(y).mean
    np.testing.assert_allclose(new["mixing"], mean["mixing"], atol=1e-5)
    assert source_snr(sources[:1, ::-1], new["sources"][1:]) > 15
    assert new["sources"][0].sum() < 0.03 * new["sources"][1].sum()


@pytest.mark.slow
def test_paper_model_of_mixtures_gives_source_count_kernels_and_elbo(spectra):
    y, sources, kernels = spectra
    fit = ppf.deconvolve(y, kernel_size=7, channel_axis=0, prior=INK, noise="gaussian")
    assert fit.num_sources == 2
    assert min(map(kernel_match, kernels, fit.mean["kernels"])) > 0.98
    assert source_snr(sources, fit.mean["sources"]).min() > 15
    assert "excess" in fit.history["term"]
    assert_elbo_matches_numpyro(fit)


@pytest.mark.slow
def test_one_tap_deconvolution_equals_separation(table, table_fit):
    y, means = table_fit.problem.y, table_fit.site_means
    sites = {name: means[name] for name in ("sources", "mixing", "noise_precision", "mixing_rate")}
    shared_options = {"num_sources": 3, "prior": priors.LaplaceMixture()}
    one_tap_options = shared_options | {"kernels": np.ones((60, 1)), "background": False}
    densities = [
        log_density(handlers.substitute(model, table_fit.params), (y,), options, sites)[0]
        for model, options in (
            (ppf.models.separation, shared_options),
            (ppf.models.deconvolution, one_tap_options),
        )
    ]
    assert densities[0] == pytest.approx(densities[1], abs=0.5)

    grid = ConvolutionGrid((40,), (1,))
    structure = ModelStructure(grid, shared_options["prior"], priors.HalfLaplace(), None, False)
    solver = DeconvolutionSolver(y[:, None], structure, SolverConfig())
    solver.tolerance = 1e-5
    state = solver.create_state(sites["sources"][:, None], sites["mixing"], np.ones((60, 1)), 0.1)
    elbo = solver.maximize_elbo(state).elbo + table_fit.problem.log_jacobian
    assert elbo == pytest.approx(table_fit.elbo, abs=1)


def test_point_sources_keep_flux_and_position_across_dead_column():
    y, truth, kernel = simulate.stars(0, 48)
    y[:, np.argwhere(truth)[0, 1] + 1] = 0
    with pytest.warns(ppf.FitWarning, match="Column .* is dead"):
        sources = ppf.deconvolve(y, kernel=kernel).mean["sources"][0].values
    for row, column in np.argwhere(truth):
        patch = sources[row - 3 : row + 4, column - 3 : column + 4]
        assert patch.sum() == pytest.approx(truth[row, column], rel=0.02)
        assert ndimage.center_of_mass(patch) == pytest.approx((3, 3), abs=0.1)


def test_clipped_pixels_are_lower_bounds():
    y, truth, kernel = simulate.stars(0, 48, noise=0.01)
    sources = ppf.deconvolve(np.minimum(y, 0.6 * y.max()), kernel=kernel).mean["sources"]
    assert sources.max() == pytest.approx(truth.max(), rel=0.05)


def test_constant_image_stays_constant():
    fit = ppf.deconvolve(np.full((48, 48), 7.0), kernel=ASYMMETRIC_KERNEL)
    np.testing.assert_allclose(fit.mean["sources"], 7, rtol=0.01)


@pytest.mark.slow
def test_photograph_is_restored_at_borders_and_across_tiles(photograph, monkeypatch):
    truth, y = photograph
    fit = ppf.deconvolve(y, kernel=ASYMMETRIC_KERNEL)
    squared_error = (fit.mean["sources"][0].values - truth) ** 2
    inner = squared_error[4:-4, 4:-4]
    assert fit.prior == "photo"
    assert inner.mean() < 0.3 * np.mean((y - truth) ** 2)
    assert (squared_error.sum() - inner.sum()) / (
        squared_error.size - inner.size
    ) < 4 * inner.mean()
    assert_elbo_matches_numpyro(fit)

    monkeypatch.setattr(tiling, "TILE_CELL_COUNT", 1)
    wide = np.hstack([y, y[:, ::-1], y])
    tiled = ppf.deconvolve(wide, kernel=ASYMMETRIC_KERNEL).mean["sources"]
    monkeypatch.undo()
    whole = ppf.deconvolve(wide, kernel=ASYMMETRIC_KERNEL).mean["sources"]
    assert 0 < np.std(tiled - whole) < 0.3 * fit.mean["noise_sd"]


def test_colours_share_kernel_and_alpha_masks_pixels(photograph):
    truth, y = photograph
    rgb = y[..., None] * [200, 150, 100] + 10
    planes = ppf.deconvolve(np.moveaxis(rgb, -1, 0), kernel=ASYMMETRIC_KERNEL)
    assert planes.mean["sources"].dims == ("source", "colour", "row", "column")
    rgba = np.dstack([256 * rgb, np.full_like(y, 65535)]).astype(np.uint16)
    rgba[:8, :8] = 0
    sources = ppf.deconvolve(rgba, kernel=ASYMMETRIC_KERNEL).mean["sources"][0] / 256
    assert np.std(sources[8:, 8:] - (truth[..., None] * [200, 150, 100] + 10)[8:, 8:]) < 8
    assert sources[8:, 8:].mean() == pytest.approx(rgb[8:, 8:].mean(), rel=0.01)


def test_pyramid_moments_equal_those_of_the_program_prior():
    linear, precision = np.geomspace(0.01, 300, 20, dtype=np.float32), np.float32(7)
    expected = jax.jit(tilt_prior)(EDGES.pieces(EDGES.initialize_hyper()), linear, precision)
    moments = pyramid.compute_edge_moments(linear, precision)
    np.testing.assert_allclose(moments, [expected.mean, expected.variance], rtol=1e-3)


def test_pyramid_finds_asymmetric_kernel_despite_missing_pixels():
    kernel = create_shake_kernel(np.random.default_rng(3))
    y = ndimage.convolve(data.camera() / 255, kernel)[80:240, 160:320]
    y[:20, :30] = np.nan
    match = kernel_match(kernel, pyramid.estimate_photo_kernel(y, kernel.shape))
    assert match > max(0.85, kernel_match(kernel, kernel[::-1, ::-1]))


@given(st.integers(3, 600), st.integers(1, 81))
def test_shared_fft_grid_holds_the_scene_with_bounded_padding(size, width):
    grid = ConvolutionGrid((size,), (width,), shares_shape=True)
    assert grid.scene[0] <= grid.shape[0] <= 1.6 * grid.scene[0]
    assert grid.maximize_frame().shape == grid.shape


def test_photographs_of_similar_sizes_get_one_fft_grid():
    shapes = set()
    for height, width in ((255, 255), (230, 240), (280, 280), (235, 280), (512, 512)):
        observations, _ = Observations.from_colour_array(
            data.camera()[:height, :width], None, False
        )
        options = DeconvolutionOptions()
        problem = create_problem(observations, None, options, None, "photo", "auto", None, None)
        shapes.add(ConvolutionGrid(problem.y.shape[2:], (31, 31), shares_shape=True).shape)
    assert shapes == {(288, 288)}


@pytest.mark.slow
def test_blind_fit_recovers_photograph_and_kernel():
    truth, kernel = data.camera()[60:300:2, 160:400:2] / 255, simulate.kernel("streak", 5, 1.0)
    y = ndimage.convolve(truth, kernel) + 0.003 * np.random.default_rng(0).normal(size=truth.shape)
    fit = ppf.deconvolve(y, kernel_size=7)
    assert kernel_match(kernel, fit.mean["kernels"][0]) > 0.9
    assert shifted_psnr(truth, fit.mean["sources"][0]) > shifted_psnr(truth, y) + 2


@pytest.mark.slow
def test_jpeg_with_saturated_lamps_is_sharpened_in_linear_light():
    y, truth, kernel = simulate_jpeg(data.astronaut(), "lamps", 0)
    sources = ppf.deconvolve(y, kernel=kernel).mean["sources"]
    assert sources.attrs["estimator"].startswith("second stage")
    assert compute_grey_psnr(truth, sources.values[0]) > compute_grey_psnr(truth, y) + 2

    sources_16_bit = ppf.deconvolve(257 * y.astype(np.uint16), kernel=kernel).mean["sources"]
    assert np.abs(sources_16_bit / 257 - sources).mean() < 0.5


@pytest.mark.slow
def test_stack_is_restored_with_even_kernel_shape():
    scene, kernel = np.zeros((12, 14, 16)), np.random.default_rng(0).random((2, 4, 3))
    scene[5, 6, 9] = 100
    y = signal.convolve(scene, kernel / kernel.sum())[1:, 2:-1, 1:-1]
    sources = ppf.deconvolve(y, kernel=kernel, zero_border=True).mean["sources"][0]
    np.testing.assert_allclose(sources, scene, atol=2)


@pytest.fixture(scope="module")
def spectrum(spectra):
    y = np.convolve(spectra[1][0], [1, 2, 4, 2, 1], "same")
    y += 0.01 * np.random.default_rng(0).normal(size=400)
    return y, ppf.deconvolve(y)


@pytest.mark.slow
def test_selected_kernel_size_gives_same_elbo_as_compare(spectrum):
    options = {"prior": INK, "noise": "gaussian"}
    y, fit = spectrum[0], ppf.deconvolve(spectrum[0], **options)
    assert kernel_match([1, 2, 4, 2, 1], fit.mean["kernels"][0]) > 0.99
    sizes = [3, fit.mean["kernels"].size]
    with pytest.warns(ppf.FitWarning, match="edge of the range"):
        table = ppf.compare(ppf.models.deconvolution, y, kernel_size=sizes, **options)
    assert fit.elbo == pytest.approx(table["elbo"][1].item(), abs=1e-3)


@pytest.mark.slow
def test_svi_raises_elbo_of_guide_about_mode(spectrum):
    options = {"kernel": [1, 2, 4, 2, 1], "prior": "smooth", "noise": "gaussian"}
    start, fit = (
        ppf.deconvolve(spectrum[0], method=name, **options) for name in ("ensemble", "svi")
    )
    assert jax.tree.all(jax.tree.map(lambda value: np.isfinite(value).all(), fit.params))
    assert fit.elbo > start.elbo + 4 * np.hypot(fit.elbo_error, start.elbo_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 9}, "larger than"),
        ({"kernel": np.ones(3)}, "axes"),
        ({"kernel": [[1, -1]]}, "sums to zero"),
        ({"kernel": [[1, np.nan]]}, "NaN"),
        ({"kernel": [[1]], "kernel_size": 3}, "not both"),
        ({"kernel_size": 0}, "kernel_size"),
        ({"prior": "flat"}, "prior"),
        ({"prior": "smooth", "linear_light": False}, "only to photographs"),
        ({"num_sources": 2}, "num_sources"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        ppf.deconvolve(np.eye(8), **options)


@pytest.mark.slow
def test_transform_restores_new_frame_with_fitted_kernel(drawing, blind_fit):
    truth = simulate.drawing(np.random.default_rng(2), 64)
    new = blind_fit.transform(simulate.blurred(truth, drawing[1], 0.01))
    np.testing.assert_allclose(new.mean["kernels"], blind_fit.mean["kernels"], atol=1e-6)
    assert shifted_psnr(truth, new.mean["sources"][0], border=6, reach=2) > 28


@pytest.mark.parametrize("is_noise_known", [False, True])
@pytest.mark.slow
@pytest.mark.filterwarnings(r"ignore:Failed check \(outliers\)")  # Gaussian noise is the baseline.
def test_robust_or_known_noise_suppresses_hot_pixels(drawing, is_noise_known):
    truth, kernel, y = drawing
    is_hot, kernel = np.random.default_rng(0).random(y.shape) < 0.005, np.pad(kernel, 1)
    noise = np.where(is_hot, 1, 0.01 * y.std()) if is_noise_known else "student_t"
    plain, robust = (
        shifted_psnr(truth + 3, fit.mean["sources"][0], border=6, reach=1)
        for fit in (
            ppf.deconvolve(y + is_hot, kernel=kernel, prior="sparse", noise=noise_option)
            for noise_option in ("gaussian", noise)
        )
    )
    assert robust > max(plain + 10, 28)
