"""Fusion in rooms, the reference microphone, and separate recorders."""

import re

import dask.array as da
import numpy as np
import pytest
import soundfile
from scipy import signal

import ppfusion as ppf
from analysis import rooms
from analysis.scores import filtered_sdr
from ppfusion import simulate
from ppfusion.cli import main
from ppfusion.fusion.clocks import compare_clocks, insert_gaps, remove_gaps
from ppfusion.fusion.room.kernels import fit_kernel
from ppfusion.fusion.room.spectrogram import FrameTransform
from ppfusion.fusion.windows import select_extra_windows
from tests.oracles import estimate_monte_carlo_elbo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ppfusion.FitWarning")]


def fuse_sound(y, **options):
    return ppf.fuse(y, sample_rates=[rooms.SAMPLE_RATE] * len(y), **options)


def compute_baseline_sdr(sound, y):
    return max(filtered_sdr(sound, track) for track in (*y, rooms.delay_and_sum(y)))


def compute_snr(expected, actual):
    """Return decibels, without the first and last samples, which alignment may leave out."""
    error = (np.asarray(actual) - expected)[..., 300:-300]
    return 10 * np.log10(np.mean(expected**2) / np.mean(error**2))


@pytest.fixture(scope="module")
def voice():
    return rooms.simulate_voice(0)


@pytest.fixture(scope="module")
def tracks(voice):
    return rooms.simulate_room(voice, 1, 4, 0.3, 15)


@pytest.fixture(scope="module")
def fused(tracks):
    return fuse_sound(tracks)


def test_room_beats_delay_and_sum_and_best_microphone(voice, tracks, fused):
    assert fused.problem.program is ppf.models.room
    assert fused.converged
    assert filtered_sdr(voice, fused.mean["signal"]) > compute_baseline_sdr(voice, tracks) + 3
    assert {choice.argument for choice in fused.choices} == {"kernel_size", "reference"}


def test_noise_does_not_collapse_with_two_microphones(voice):
    y = rooms.simulate_room(voice, 3, 2, 0.5, 10)
    noise_sd = y.std() / np.sqrt(11)
    fit = fuse_sound(y, kernel_size="long")
    assert (fit.mean["noise_sd"] > 0.7 * noise_sd).all()
    assert all(check.passed for check in fit.diagnose())


def test_sustained_notes_are_not_removed_as_echoes():
    melody = rooms.simulate_melody(0)
    y = rooms.simulate_room(melody, 1, 4, 0.12, 20)
    fit = fuse_sound(y, kernel_size="long")
    assert filtered_sdr(melody, fit.mean["signal"]) > compute_baseline_sdr(melody, y) - 0.5


@pytest.fixture(scope="module")
def hiss():
    """A loudspeaker that plays white noise in the room of `tracks`."""
    return rooms.simulate_room(np.random.default_rng(0).normal(size=32_000), 1, 4, 0.3, 30, 1)


def test_steady_second_source_is_removed_and_reported(voice, tracks, hiss):
    y = tracks + hiss * tracks.std() / hiss.std()
    fit = fuse_sound(y)
    assert filtered_sdr(voice, fit.mean["signal"]) > compute_baseline_sdr(voice, y) + 6
    assert any("steady second source" in message for message in fit.warnings)
    assert not fuse_sound(hiss, kernel_size="long").problem.options.couples_noise


@pytest.mark.parametrize("couples_noise", [False, True])
def test_room_bound_equals_numpyros_elbo(tracks, hiss, couples_noise):
    y = (tracks + 2 * couples_noise * hiss * tracks.std() / hiss.std())[:3, 2000:8000]
    y = y if couples_noise else y[:, 2000:3600]
    y[1, 700:800] = np.nan
    fit = ppf.fuse(y, kernel_size="long", sample_rates=[4000] * 3)
    assert fit.problem.options.couples_noise == couples_noise
    estimate, standard_error = estimate_monte_carlo_elbo(fit, 2000)
    assert standard_error < 3
    assert abs(fit.elbo - estimate) < 4 * standard_error + 0.1


@pytest.mark.parametrize("mute_level", [np.nan, 0, 0.1])
def test_track_that_is_live_in_part_is_used_there_and_harmless_elsewhere(mute_level):
    voice, rng = rooms.simulate_voice(1, 120_000), np.random.default_rng(0)
    y = np.array([np.roll(voice, lag) for lag in (0, 3, -2)])
    y += np.c_[[0.5, 0.5, 0.1]] * rng.normal(size=y.shape)
    y[2, :100_000] = mute_level * rng.normal(size=100_000)
    signals = [
        ppf.fuse(part, kernel_size="long", sample_rates=[4000] * len(part), reference=0)
        .mean["signal"]
        .values
        for part in (y, y[:2])
    ]
    early, late = (
        np.subtract(*(compute_snr(voice[part], values[part]) for values in signals))
        for part in (np.s_[:100_000], np.s_[100_000:])
    )
    assert early > -0.5
    assert late > 3


def test_extra_windows_link_every_sensor_to_the_first_window():
    frames = np.full((4, 1, 4000), np.nan, np.float32)
    for sensor, frame in enumerate(frames):
        frame[:, 900 * sensor :][:, :1300] = 1
    starts, stops = np.transpose(select_extra_windows(frames, ((700, 1500),)))
    assert (starts.tolist(), stops.tolist()) == ([1800, 2700], [2200, 3100])


def test_svi_continues_room_fit(tracks):
    y, options = tracks[:2, 4000:5600], {"kernel_size": "long", "sample_rates": [4000] * 2}
    fast, refined = ppf.fuse(y, **options), ppf.fuse(y, method="svi", max_sweeps=200, **options)
    assert refined.elbo > fast.elbo - 3 * refined.elbo_error
    assert compute_snr(fast.mean["signal"].values, refined.mean["signal"]) > 10


def test_frame_transform_is_invertible_and_preserves_noise_power():
    noise, transform = np.random.default_rng(0).normal(size=9000), FrameTransform(256)
    spectra = transform.compute_spectra(noise)
    np.testing.assert_allclose(transform.compute_samples(spectra, len(noise)), noise, atol=1e-5)
    assert np.mean(np.abs(spectra[:, 4:-4]) ** 2) == pytest.approx(1, rel=0.05)


def test_outer_taps_shrink():
    rng, taps = np.random.default_rng(0), np.zeros(256)
    taps[126:131] = 0.3, -0.5, 1, 0.4, -0.2
    noisy = taps + 0.02 * rng.normal(size=256)
    precision = np.full(129, 1 / (256 * 0.02**2))
    mean = fit_kernel(precision, precision * np.fft.rfft(np.fft.ifftshift(noisy))).mean
    assert np.linalg.norm(mean - taps) < 0.4 * np.linalg.norm(noisy - taps)


@pytest.mark.parametrize("kernel_size", [pytest.param(3, marks=pytest.mark.slow), "long"])
def test_signal_has_tone_and_level_of_reference(voice, kernel_size):
    kernels = np.array([[0.2, 1, -0.1], [10, -12, 3], [-0.5, -0.3, 0.4]])
    clean = np.array([np.convolve(voice[:8000], kernel, "same") for kernel in kernels])
    noise = 0.1 * clean.std(1, keepdims=True) * np.random.default_rng(0).normal(size=clean.shape)
    for reference in (1, 2):
        fit = fuse_sound(clean + noise, kernel_size=kernel_size, reference=reference)
        assert fit.mean["signal"].attrs["reference"] == reference
        assert compute_snr(clean[reference], fit.mean["signal"]) > 22
    assert compute_snr(clean[0], fit.simulate(clean[2])[0]) > 18
    low, high = fit.interval("signal").values
    assert 0.8 < np.mean((low < clean[2]) & (clean[2] < high)) < 0.97


def test_short_filters_win_where_they_are_right():
    fit = ppf.fuse(simulate.microphones(simulate.hum(0, 8004), 0, order=5).y)
    assert fit.mean["kernels"].shape == (4, 5)
    assert (fit.choices[0].value, fit.choices[0].margin > 1000) == ("short", True)


def test_band_warning_is_raised_only_for_empty_band(voice):
    broadband = voice * (1 + 0.5 * np.random.default_rng(1).normal(size=len(voice)))
    assert not fuse_sound(
        rooms.simulate_room(broadband, 1, 4, 0.3, 15), kernel_size="long"
    ).warnings
    low_passed = signal.sosfilt(signal.butter(16, 0.4, output="sos"), voice)
    fit = fuse_sound(rooms.simulate_room(low_passed, 1, 4, 0.3, 15), kernel_size="long")
    assert re.search(r"[34]\d\d\d to 8000 Hz", " ".join(fit.warnings))


def test_loaded_room_fit_predicts_transforms_and_converts(tracks, fused, tmp_path):
    fused.save(tmp_path / "fit.nc")
    fit = ppf.load(tmp_path / "fit.nc")
    assert fit.mean.identical(fused.mean)
    assert compute_snr(tracks, fit.predict()) > 10
    assert compute_snr(fit.mean["signal"].values, fit.transform(tracks).mean["signal"]) > 20
    assert np.isfinite(fit.transform(tracks[2], channels=2).mean["signal"]).all()
    assert np.isfinite(fit.to_datatree(4)["log_likelihood"]["y"]).all()


def test_long_and_chunked_tracks_are_merged_in_blocks():
    voice = rooms.simulate_voice(1, 240_000)
    y = rooms.simulate_room(voice, 1, 3, 0.3, 15)
    fit = ppf.fuse(y, kernel_size="long")
    assert not fit.problem.covers_grid
    assert compute_snr(y, fit.predict()) > 10
    chunked = ppf.fuse(da.from_array(y, (3, 80_000)), kernel_size="long")
    for result in (fit, chunked):
        assert (
            filtered_sdr(voice, result.mean["signal"].values) > compute_baseline_sdr(voice, y) + 3
        )


def test_cli_takes_reference_by_file_name(tracks, tmp_path):
    for index, track in enumerate(tracks):
        soundfile.write(tmp_path / f"mic{index}.wav", track / (5 * index + 5), rooms.SAMPLE_RATE)
    arguments = [str(tmp_path / "mic*.wav"), "--kernel-size", "long", "-o", str(tmp_path / "out")]
    assert main(["fuse", *arguments, "--reference", str(tmp_path / "mic3.wav")]) == 0
    written, _ = soundfile.read(tmp_path / "out/signal.wav")
    assert 0.6 < written.std() / (tracks[3] / 20).std() < 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reference": 4}, "reference"),
        ({"reference": "left.wav"}, "does not name"),
        ({"reference": 0}, "dead"),
        ({"kernel_size": "short"}, "kernel_size"),
        ({"kernel_size": "long", "response": "tanh"}, "needs tracks"),
    ],
)
def test_fuse_rejects_invalid_sound_options(tracks, options, cause):
    with pytest.raises(ValueError, match=cause):
        ppf.fuse(tracks * np.c_[[0, 1, 1, 1]], **options)


def test_clock_drift_is_corrected_and_reported():
    voice = rooms.simulate_voice(2, 96_000)
    y = rooms.simulate_room(voice, 2, 3, 0.2, 15)
    drifted = np.array([rooms.apply_clock_drift(*pair) for pair in zip(y, (0, 60, -100))])
    steady, fit = (fuse_sound(data, kernel_size="long") for data in (y, drifted))
    assert "clock_drift" not in steady.mean
    np.testing.assert_allclose(fit.mean["clock_drift"], [0, 60, -100], atol=2)
    assert any("ppm" in message for message in fit.warnings)
    sdrs = [filtered_sdr(voice, result.mean["signal"]) for result in (steady, fit)]
    assert sdrs[1] > sdrs[0] - 1


@pytest.mark.parametrize("channel", [0, 2])
def test_dropped_buffer_is_corrected_and_reported(channel):
    voice = rooms.simulate_voice(2, 96_000)
    y = list(rooms.simulate_room(voice, 2, 3, 0.2, 15))
    baseline = compute_baseline_sdr(voice, np.array(y))
    y[channel] = np.r_[np.delete(y[channel], slice(50_000, 50_512)), np.full(512, np.nan)]
    fit = fuse_sound(np.array(y), kernel_size="long")
    assert fit.mean["dropped_samples"].values.tolist() == (512 * np.eye(3)[channel]).tolist()
    # The buffer was dropped in a pause, which starts at sample 48,750.
    assert 48_700 < fit.problem.preprocessing.dropouts[0][1] < 50_300
    assert filtered_sdr(voice, fit.mean["signal"]) > baseline + 3
    assert compute_snr(y[channel][:-512], fit.predict()[channel, :-512]) > 10


def test_alternating_talkers_are_not_dropouts():
    voice, is_first = rooms.simulate_voice(3, 96_000), np.arange(96_000) // 24_000 % 2
    noise = 0.1 * np.random.default_rng(0).normal(size=(2, 96_000))
    second = np.where(is_first, np.roll(voice, 40), np.roll(voice, -60))
    comparison = compare_clocks(voice + noise[0], second + noise[1], 0, rooms.SAMPLE_RATE)
    assert (comparison.drift, comparison.first_gaps, comparison.second_gaps) == (0, (), ())


def test_gaps_are_inserted_and_removed_in_order():
    values, gaps = np.arange(6.0), [(4, 1), (1, 2)]
    restored = insert_gaps(values, gaps)
    np.testing.assert_array_equal(restored, [0, np.nan, np.nan, 1, 2, 3, np.nan, 4, 5])
    np.testing.assert_array_equal(remove_gaps(restored, gaps), values)


def test_second_talker_fails_check(tracks, fused):
    assert all(check.passed for check in fused.diagnose())
    second = rooms.simulate_room(rooms.simulate_voice(5), 1, 4, 0.3, 30, source_seed=1)
    fit = fuse_sound(tracks + second * tracks.std() / second.std(), kernel_size="long")
    assert any("One signal does not explain" in message for message in fit.warnings)
