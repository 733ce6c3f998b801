"""Tests share shapes where they can, since each new shape compiles."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import soundfile
import tifffile
import xarray as xr
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import ndimage, signal, stats

import ppfusion as ppf
from analysis.ghosts import compute_ghost_fraction, simulate_moving_object
from analysis.scores import filtered_sdr, signal_snr
from ppfusion import simulate
from ppfusion.cli import main
from ppfusion.distributions import Reading, Stationary
from ppfusion.fusion.pixels import PixelMerger
from ppfusion.fusion.solver import FusionSolver
from ppfusion.fusion.updates import run_sweep
from ppfusion.inference.coordinate_ascent import SolverConfig, enable_high_precision
from ppfusion.operators import PeriodicGrid
from ppfusion.tone_mapping import tone_map
from tests.oracles import assert_elbo_matches_numpyro

LENGTH = 4000


def simulate_recording(seed, length=LENGTH):
    return simulate.microphones(simulate.hum(seed, length + 4), seed, order=5)


@pytest.fixture(scope="module")
def sound():
    return simulate_recording(0)


@pytest.fixture(scope="module")
def fused(sound):
    return ppf.fuse(sound.y, kernel_size=5)


@pytest.mark.parametrize("taps", [(3, 2), (1, 4)])
def test_periodic_convolution_matches_scipy(taps):
    rng = np.random.default_rng(0)
    scene, kernel = rng.normal(size=(9, 10)), rng.normal(size=taps)
    actual = PeriodicGrid(scene.shape).convolve_signal(scene, kernel[None], scene.shape)[0]
    np.testing.assert_allclose(actual, ndimage.convolve(scene, kernel, mode="wrap"), atol=1e-5)


def test_stationary_density_is_a_multivariate_normal():
    rng = np.random.default_rng(0)
    loc, scale, value, cepstrum = (
        rng.normal(size=6),
        rng.uniform(1, 2, 6),
        rng.normal(size=6),
        [0.3, 0.1, 0.3],
    )
    gain = np.exp(0.1 + 0.6 * np.cos(2 * np.pi * np.arange(6) / 6))
    root = np.fft.ifft(gain[:, None] * np.fft.fft(np.diag(scale), axis=0), axis=0).real
    actual = Stationary(loc, scale, cepstrum)
    assert actual.log_prob(value) == pytest.approx(
        stats.multivariate_normal(loc, root @ root.T).logpdf(value), abs=1e-4
    )
    np.testing.assert_allclose(
        np.cov(actual.sample(jax.random.key(0), (40_000,)).T), root @ root.T, atol=0.15
    )


@pytest.mark.parametrize(("heavy_tails", "oracle"), [(False, stats.norm), (True, stats.t(4))])
def test_censored_log_prob_matches_tail_probability(heavy_tails, oracle):
    loc = np.linspace(-30, 30, 7)
    actual = Reading(loc[:, None], 2.0, limits=(-1.0, 1.0), heavy_tails=heavy_tails).log_prob(
        np.array([-1, 0.5, 1])
    )
    expected = (
        oracle.logcdf((-1 - loc) / 2),
        oracle.logpdf((0.5 - loc) / 2) - np.log(2),
        oracle.logsf((1 - loc) / 2),
    )
    np.testing.assert_allclose(actual.T, expected, rtol=1e-4, atol=1e-5)


def test_program_simulates():
    draws = Predictive(ppf.models.fusion, num_samples=2)(jax.random.key(0), shape=(3, 20))
    assert draws["y"].shape == (2, 3, 20)


def test_signal_sensors_and_noise_are_recovered(sound, fused):
    assert fused.converged
    assert signal_snr(sound.signal, fused.mean["signal"]) > 24
    assert (fused.mean["signal"].mean(), fused.mean["signal"].std()) == pytest.approx(
        (0, 1), abs=1e-3
    )
    np.testing.assert_allclose(fused.mean["noise_sd"], 0.03, rtol=0.1)
    sign = np.sign(fused.mean["signal"].values @ sound.signal)
    np.testing.assert_allclose(sign * fused.mean["kernels"], sound.kernels, atol=0.04)
    assert np.std(fused.predict() - sound.y) < 0.03


def test_each_sweep_raises_the_elbo(sound, fused):
    """The fit's trace is a running maximum, so this runs the sweeps without the loop."""
    solver = FusionSolver(fused.problem.y, fused.problem.options, SolverConfig())
    state = solver.initialize_state(sound.kernels + 0.1)
    elbos = []
    with enable_high_precision():
        compiled_sweep = jax.jit(run_sweep)
        for _ in range(12):
            state, terms, _ = compiled_sweep(solver.data, state)
            elbos.append(float(sum(terms.values())))
    assert np.diff(elbos).min() > -0.1 * solver.tolerance
    assert elbos[-1] > elbos[0] + 100


def test_bound_equals_numpyros_elbo(fused):
    assert_elbo_matches_numpyro(fused, tolerance=2)


@pytest.mark.slow
def test_intervals_cover_the_signal_and_filters(sound, fused):
    low, high = fused.interval("signal").values
    truth = stats.zscore(sound.signal) * np.sign(fused.mean["signal"].values @ sound.signal)
    assert 0.87 < np.mean((low < truth) & (truth < high)) < 0.93
    low, high = fused.interval("kernels").values
    kernels = sound.kernels * sound.signal.std() * np.sign(truth @ sound.signal)
    assert np.mean((low < kernels) & (kernels < high)) >= 0.8


def test_fuse_excludes_dead_and_duplicate_channels(sound, fused):
    y = np.vstack(
        [sound.y, np.zeros(LENGTH), -2 * np.roll(sound.y[1], 2), simulate_recording(1).y[0]]
    )
    y[5, :2] = np.nan
    with pytest.warns(ppf.FitWarning) as caught:
        fit = ppf.fuse(y, kernel_size=5)
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(
        part in messages
        for part in ("4 is dead", "5 is a duplicate of 1, with its sign", "6 is unrelated")
    )
    np.testing.assert_allclose(fit.mean["signal"], fused.mean["signal"], atol=1e-3)
    assert np.nanstd(fit.predict()[5] - y[5]) < 0.07


@pytest.mark.filterwarnings("ignore:Failed check .patterns")
def test_fuse_warns_of_second_source_and_missing_band(sound):
    with pytest.warns(ppf.FitWarning, match="One signal does not explain"):
        ppf.fuse(sound.y + 0.3 * simulate_recording(1).y, kernel_size=5)
    low = signal.lfilter(*signal.butter(8, 0.5), simulate.hum(0, LENGTH + 4))
    with pytest.warns(ppf.FitWarning, match=r"from 0\.[23]\d* to 0\.5 cycles"):
        ppf.fuse(simulate.microphones(low, 0, order=5).y, kernel_size=5)


def test_fuse_recovers_large_integer_lag(sound):
    y, truth, _ = simulate_recording(0, LENGTH + 300)
    with pytest.warns(ppf.FitWarning, match=r"Sensor\(s\) 2 lay shifted"):
        fit = ppf.fuse(np.stack([y[0, 300:], y[1, 300:], y[2, :-300], y[3, 300:]]), kernel_size=5)
    assert fit.problem.preprocessing.placement_offsets.ravel().tolist() == [0, 0, 300, 0]
    assert signal_snr(truth[300:], fit.mean["signal"]) > 24


def test_fuse_accepts_kernel_size_per_channel(sound):
    kernels = sound.kernels * [[1] * 5, [0, 1, 1, 1, 0], [1] * 5, [0, 0, 1, 0, 0]]
    y, truth, _ = simulate.sensed(simulate.hum(0, LENGTH + 4), kernels, 0.03)
    fit = ppf.fuse(y, kernel_size=[5, 3, 5, 1])
    np.testing.assert_array_equal(fit.mean["kernels"] == 0, kernels == 0)
    assert signal_snr(truth, fit.mean["signal"]) > 20


@pytest.mark.parametrize("order_by", ["bound", "held_out"])
@pytest.mark.slow
def test_fuse_selects_true_kernel_size(sound, order_by):
    fit = ppf.fuse(sound.y, order_by=order_by)
    assert fit.mean["kernels"].shape == (4, 5)
    assert fit.history["evidence"].sel(kernel_size=4) < -100


@pytest.mark.slow
def test_noise_can_vary_with_position(sound):
    extra = np.linspace(0, 0.1, LENGTH)
    y = sound.y + np.outer([1, 0, 0, 0], extra * np.random.default_rng(5).normal(size=LENGTH))
    profile = ppf.fuse(y, kernel_size=5, noise="position").mean["noise_profile"]
    np.testing.assert_allclose(profile[0], np.hypot(0.03, extra), rtol=0.3)


@pytest.mark.slow
def test_loaded_fit_transforms_and_simulates(sound, fused, tmp_path):
    fused.save(tmp_path / "fit.nc")
    fit, new = ppf.load(tmp_path / "fit.nc"), stats.zscore(simulate.hum(7, LENGTH))
    assert fit.mean.identical(fused.mean)
    readings = fit.simulate(new, seed=0)
    assert np.std(readings - fit.simulate(new)) == pytest.approx(0.03, rel=0.1)
    from_all, from_one = fit.transform(readings), fit.transform(readings.values[2], channels=2)
    assert np.std(from_all.mean["signal"] - new) < 0.07
    assert np.std(from_all.mean["signal"] - new) < np.std(from_one.mean["signal"] - new) < 0.5
    np.testing.assert_allclose(from_one.mean["kernels"], fit.mean["kernels"])


@pytest.mark.slow
def test_cli_fuses_files_of_unequal_rate_and_length(tmp_path):
    """Two tracks at 8 kHz, and a late, short one at 5 kHz."""
    source = signal.lfilter(*signal.butter(6, 0.4), simulate.hum(0, 8002))
    kernels = 0.3 * np.array([[0.2, 1, 0.1], [-0.3, 1, 0.2], [0, 1, 0]])
    y, truth, _ = simulate.sensed(source, kernels, 0.0)
    tracks = [(y[0], 8000), (y[1], 8000), (signal.resample_poly(y[2, 2400:7200], 5, 8), 5000)]
    for index, (track, rate) in enumerate(tracks):
        noise = 0.005 * np.random.default_rng(index).normal(size=len(track))
        soundfile.write(tmp_path / f"mic{index}.wav", 0.5 * track + noise, rate)
    assert (
        main(
            ["fuse", str(tmp_path / "mic*.wav"), "-o", str(tmp_path / "out"), "--kernel-size", "3"]
        )
        == 0
    )
    written, rate = soundfile.read(tmp_path / "out/signal.wav")
    assert (rate, len(written)) == (8000, 8000)
    assert np.abs(written).max() < 1
    assert filtered_sdr(truth, written, 16) > 25
    assert ppf.load(tmp_path / "out/fit.nc").mean["shift"][2].item() == pytest.approx(-2400, abs=1)
    assert (tmp_path / "out/report.html").read_text().count("<audio") == 4


@pytest.fixture(scope="module")
def scene():
    return simulate.bracket(0, 96, stops=6).radiance


def simulate_frames(scene, max_level=255, seed=0):
    """Three frames two stops apart, with a gamma of 2.2."""
    light = np.multiply.outer([1, 4, 16], scene) if scene.ndim == 2 else (scene.T * [1, 4, 16]).T
    levels = light ** (1 / 2.2) + 0.004 * np.random.default_rng(seed).normal(size=light.shape)
    return (
        (max_level * levels.clip(0, 1)).round().astype(np.uint8 if max_level == 255 else np.uint16)
    )


@pytest.mark.slow
def test_fuse_marks_saturated_radiance_as_lower_bound(scene):
    disc = np.hypot(*np.indices(scene.shape) - 40) < 6
    fit = ppf.fuse(
        simulate_frames(np.where(disc, 5, 0.9 * scene), max_level=15_000), exposure_times=[1, 4, 16]
    )
    radiance = fit.mean["signal"].values
    np.testing.assert_array_equal(fit.mean["lower_bound"], disc)
    assert radiance[disc].min() > radiance[~disc].max()
    assert np.std(np.log(radiance / scene)[~disc]) < 0.02
    assert_elbo_matches_numpyro(fit, tolerance=3, num_draws=3000)


@pytest.mark.slow
def test_response_is_independent_of_bit_depth_and_uncertain_outside_data(scene):
    scene = np.interp(np.log(scene), np.log([scene.min(), 1]), np.log([20 / 255, 0.22]) * 2.2)
    fits = [
        ppf.fuse(simulate_frames(np.exp(scene), max_level), exposure_times=[1, 4, 16])
        for max_level in (255, 65535)
    ]
    coarse, fine = (fit.mean["response"][0] for fit in fits)
    is_observed = (coarse > 25) & (coarse < 190)
    assert (np.diff(coarse) > 0).all()
    np.testing.assert_allclose(coarse[is_observed], fine[is_observed] / 257, atol=3)
    assert fits[0].sd["response"][0, -1] > 20 * fits[0].sd["response"][0][is_observed].max()


@pytest.mark.slow
def test_fuse_registers_moved_frames_but_not_stripes(scene):
    moved = ndimage.shift(scene, (2.3, -1.6), mode="reflect")
    turned = ndimage.rotate(scene, 0.5, reshape=False, mode="reflect")
    with pytest.warns(ppf.FitWarning, match="turned by"):
        fit = ppf.fuse(
            simulate_frames(np.stack([moved, scene, turned]) / 2), exposure_times=[1, 4, 16]
        )
    np.testing.assert_allclose(fit.mean["shift"][0] - fit.mean["shift"][1], (2.3, -1.6), atol=0.2)
    assert abs(fit.mean["rotation"][2]) == pytest.approx(0.5, abs=0.15)
    stripes = np.broadcast_to(0.1 * np.exp(2 * np.sin(np.arange(96))), (96, 96))
    assert not ppf.fuse(simulate_frames(stripes), exposure_times=[1, 4, 16]).mean["shift"].any()


@pytest.mark.slow
def test_cli_fuses_colour_bracket(scene, tmp_path):
    tint = np.array([1, 0.5, 0.25])
    for index, frame in enumerate(
        np.stack([simulate_frames(scene * t, seed=n) for n, t in enumerate(tint)], -1)
    ):
        tifffile.imwrite(tmp_path / f"{index}.tif", frame, photometric="rgb")
    command = ["fuse", str(tmp_path / "*.tif"), "--exposure-times", "1/16,1/4,1"]
    assert main([*command, "-o", str(tmp_path / "out")]) == 0
    radiance = tifffile.imread(tmp_path / "out/signal.tif")
    np.testing.assert_allclose(np.median(radiance / radiance[..., :1], (0, 1)), tint, rtol=0.02)
    assert ppf.read(tmp_path / "out/preview.png").shape == (96, 96, 3)
    untimed = ppf.fuse(ppf.read(tmp_path / "*.tif")).mean["signal"]
    assert np.corrcoef(untimed.values.ravel(), np.log(radiance).ravel())[0, 1] > 0.999


@pytest.mark.slow
def test_fuse_combines_images_of_different_resolution():
    scene = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(66, 66)), 1.2)
    y, truth, _ = simulate.sensed(scene, simulate.edge_filters(), 0.02)
    small = np.tanh(truth).reshape(32, 2, 32, 2).mean((1, 3))
    frames = [*y, small + 0.02 * np.random.default_rng(0).normal(size=(32, 32))]
    # The smoothed scene is far below the noise at the highest frequencies.
    with pytest.warns(ppf.FitWarning, match="No sensor shows the signal"):
        fit = ppf.fuse(frames, kernel_size=3)
    assert signal_snr(truth, fit.mean["signal"]) > 30
    assert fit.mean["signal"].values.ravel() @ truth.ravel() > 0
    assert np.std(fit.predict()[4, :32, :32] - small) < 0.15


NOISE = np.random.default_rng(0).normal(size=(3, 500))


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (NOISE[:1], {}, "needs 2"),
        (NOISE, {}, "do not overlap"),
        (NOISE[[0, 0]], {}, "duplicate"),
        (NOISE, {"exposure_times": [1, 2]}, "there are 3 channels"),
        (NOISE, {"exposure_times": [1, 2, 0]}, "positive"),
        (NOISE, {"kernel_size": [3, 3]}, "2 orders for 3"),
        (NOISE, {"response": "cubic"}, "response"),
        (NOISE, {"noise": "poisson"}, "needs counts"),
        (NOISE, {"noise": NOISE**2}, "noise has shape"),
        (NOISE, {"kernel_prior": dist.Laplace()}, "kernel_prior must be a scalar Normal"),
        (NOISE, {"curvature_sd": 0}, "curvature_sd must be positive"),
        ([NOISE, NOISE[0]], {}, "differ in their axes"),
        (xr.DataArray(np.ones((3, 9))), {}, "constant"),
    ],
)
def test_fuse_rejects_invalid_input(y, options, cause):
    with pytest.raises(ValueError, match=cause):
        ppf.fuse(y, **options)


@pytest.mark.slow
def test_two_frame_bracket_preserves_shadow_order():
    frames, radiance, _ = simulate.bracket(0, 96, stops=10, count=4)
    estimate = ppf.fuse(frames[[0, 3]]).mean["signal"].values
    dark = radiance < np.median(radiance)
    assert stats.spearmanr(estimate[dark], radiance[dark]).statistic > 0.95


def test_noise_on_a_black_level_does_not_brighten_shadows():
    frames, _, times = simulate.bracket(0, 96, stops=12, count=3)
    noise = 2 * np.random.default_rng(0).normal(size=(2, 96, 96))
    y = 18 + np.maximum(frames[::2] - 25.0, 0) * 237 / 230 + noise
    with pytest.warns(ppf.FitWarning):
        fit = ppf.fuse(y.round().clip(0, 255).astype(np.uint8), exposure_times=times[::2])
    radiance, levels = fit.mean["signal"].values, frames[2]
    assert radiance[levels < 25].max() < np.median(radiance[(levels > 50) & (levels < 60)])


@pytest.mark.slow
def test_moving_object_leaves_no_ghost():
    frames, times, scenes = simulate_moving_object(0)
    with pytest.warns(ppf.FitWarning, match="`moved` marks"):
        fit = ppf.fuse(frames, exposure_times=times)
    is_path, is_moved = np.ptp(scenes, axis=0).any(-1), fit.mean["moved"].values
    assert compute_ghost_fraction(fit.mean["signal"].values, scenes) < 0.05
    assert is_moved[is_path].mean() > 0.7
    assert not is_moved[~ndimage.binary_dilation(is_path, iterations=12)].any()


def test_merged_radiance_is_the_mode_of_the_programs_posterior(scene):
    fit = ppf.fuse(simulate_frames(scene), exposure_times=[1, 4, 16])
    problem, sites = fit.problem, fit.site_means
    y = problem.y[..., ::20].copy()
    y[2, :, ::10] *= -1
    merged = PixelMerger(y, problem.options, problem.build_state(sites)).merge_pixels()

    def compute_log_joint(values):
        substitutes = sites | fit.params | {"signal": values}
        return log_density(ppf.models.fusion, (y,), problem.options.to_kwargs(), substitutes)[0]

    # The pixels are independent, so the gradient of the total is that of each one's posterior.
    steps = np.abs(jax.jit(jax.grad(compute_log_joint))(merged.signal) * merged.sd)
    assert np.quantile(steps, 0.9) < 0.2
    assert merged.is_outlier[::10].mean() > 0.5
    assert not np.delete(merged.is_outlier, np.s_[::10]).any()


@pytest.mark.parametrize("frame", [1, 2])
@pytest.mark.slow
def test_frames_overrule_wrong_exposure_time(scene, frame):
    times = np.array([1.0, 4, 16])
    listed = times * 4.0 ** (np.arange(3) == frame)
    with pytest.warns(ppf.FitWarning, match=f"overrule the exposure time of frame {frame}"):
        fit = ppf.fuse(simulate_frames(0.9 * scene), exposure_times=listed)
    np.testing.assert_allclose(fit.mean["fitted_exposure"], times, rtol=0.03)
    assert np.std(np.log(fit.mean["signal"] / scene)) < 0.03
    assert not fit.mean["moved"].any()


def test_fuse_rejects_reversed_exposure_times(scene):
    with pytest.raises(ValueError, match=r"exposure times \(240, 60, 15\) run backwards"):
        ppf.fuse(simulate_frames(scene), exposure_times=[240, 60, 15])


def test_tone_map_keeps_grey_and_detail_in_shadows():
    texture = np.exp(0.3 * np.random.default_rng(0).normal(size=(100, 100)))
    radiance = texture * np.where(np.arange(100) < 50, 1, 1000)
    levels = tone_map(np.repeat(radiance[..., None], 3, -1))
    assert not np.ptp(levels, axis=-1).any()
    dark, bright = levels[:, :35], levels[:, 65:]
    assert 0.1 < dark.mean() < bright.mean() < 0.95
    assert min(dark.std(), bright.std()) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["gaussian", 0.03])
def test_shared_and_known_noise_give_one_level(sound, noise):
    fit = ppf.fuse(sound.y, kernel_size=5, noise=noise)
    np.testing.assert_allclose(fit.mean["noise_sd"], fit.mean["noise_sd"][0], rtol=1e-4)
    np.testing.assert_allclose(fit.mean["noise_sd"], 0.03, rtol=0.05)
    assert signal_snr(sound.signal, fit.mean["signal"]) > 24
    assert_elbo_matches_numpyro(fit, tolerance=2)


@pytest.mark.slow
def test_priors_are_arguments_of_program_and_solver(sound, fused):
    fit = ppf.fuse(sound.y, kernel_size=5, prior="normal", kernel_prior=dist.Normal(0, 0.5))
    assert (fit.prior, fit.problem.options.kernel_sd) == ("normal", 0.5)
    assert fit.elbo < fused.elbo - 1000
    assert_elbo_matches_numpyro(fit, tolerance=2)


def test_checks_pass_right_fit_and_advise_on_wrong_response(sound, fused):
    assert all(check.passed for check in fused.diagnose())
    with pytest.warns(ppf.FitWarning) as caught:
        ppf.fuse(sound.y**3 + sound.y / 3, kernel_size=5)
    assert any('response="flexible"' in str(warning.message) for warning in caught)
