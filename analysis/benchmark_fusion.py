"""Fusion beside the paper's optimiser, the best single sensor, and OpenCV's exposure merges."""

import time

import cv2
import numpy as np
from scipy import special
from skimage import color, data, transform

import ppfusion as ppf
from analysis import roweis
from analysis.harness import (
    call_in_subprocess,
    get_seeds,
    print_figures,
    read_memory_bytes,
    run_benchmark,
    time_call,
)
from analysis.scores import filtered_sdr, signal_snr, unseen_exposure_error
from ppfusion import simulate

PICTURES = "camera", "astronaut", "coins", "moon", "brick", "grass", "gravel", "text", "coffee"


def crop_photograph(name, seed, size=130):
    picture = getattr(data, name)()
    picture = color.rgb2gray(picture) if picture.ndim == 3 else picture / 255
    if name not in ("brick", "grass", "gravel", "text"):
        picture = transform.downscale_local_mean(picture, 2)[:-1, :-1]
    row, column = np.random.default_rng(seed).integers(np.subtract(picture.shape, size))
    return picture[row : row + size, column : column + size]


def measure_pictures(options):
    for name in PICTURES:
        rows = []
        for seed in get_seeds(options, 6):
            y, truth, _ = simulate.sensed(
                crop_photograph(name, seed), simulate.edge_filters(), 0.02, seed
            )
            fit, seconds = time_call(ppf.fuse, y, kernel_size=3)
            error = np.abs(fit.mean["noise_sd"] / 0.02 - 1).max()
            rows.append([signal_snr(truth, fit.mean["signal"]), error, seconds])
        (snr, _, seconds), (_, error, _) = np.min(rows, 0), np.max(rows, 0)
        print_figures(name, worst_snr=snr, worst_noise_error=error, seconds=seconds)


def measure_paper(options):
    for name in ("camera", "grass"):
        y, truth, _ = simulate.sensed(
            crop_photograph(name, options.seed), simulate.edge_filters(), 0.02
        )
        ppf.fuse(y, kernel_size=3)
        _, ours = time_call(ppf.fuse, y, kernel_size=3)
        estimate, seconds = roweis.estimate_signal(
            y, 3, 10_000, lambda s, t=truth: signal_snr(t, s) > 34
        )
        print_figures(
            f"the paper's optimiser, {name}",
            snr=signal_snr(truth, estimate),
            seconds=seconds,
            ours=ours,
        )


def load_voices(options):
    return [ppf.read(path).values for path in sorted((options.data / "speech").glob("*.wav"))]


def measure_speech(options):
    rows, clean = [], load_voices(options)
    for seed in get_seeds(options, 2):
        y, truth, _ = simulate.microphones(clean[seed % 2], seed)
        unrelated = np.resize(clean[1 - seed % 2], len(truth))
        corrupted = np.vstack([np.zeros_like(truth), y, -y[1], unrelated / unrelated.std()])
        best = max(filtered_sdr(truth, track, 64) for track in y)
        (fit, seconds), other = (
            time_call(ppf.fuse, y, kernel_size=11),
            ppf.fuse(corrupted, kernel_size=11),
        )
        gains = [filtered_sdr(truth, one.mean["signal"], 64) - best for one in (fit, other)]
        rows.append([*gains, other.problem.active_channels == [1, 2, 3, 4], seconds])
    gain, corrupted, named, seconds = np.min(rows, 0)
    print_figures(
        "speech",
        worst_lead_dB=gain,
        with_bad_tracks=corrupted,
        all_named=bool(named),
        seconds=seconds,
    )


def measure_orders(options):
    for by in ("bound", "held_out"):
        rows = []
        for seed in get_seeds(options):
            y, _, kernels = simulate.microphones(
                simulate.hum(seed, 8000 + seed % 9), seed, 1 + seed % 9
            )
            fit, seconds = time_call(ppf.fuse, y, order_by=by)
            rows.append([fit.mean["kernels"].shape == kernels.shape, seconds])
        print_figures(
            f"orders 1 to 9, by {by}", right=np.mean(rows, 0)[0], seconds=np.median(rows, 0)[1]
        )


def merge_with_opencv(frames, times, read_clock=time.perf_counter):
    """Each method's radiance and seconds. OpenCV wants 8-bit colour."""
    frames = list(frames if frames.ndim == 4 else np.repeat(frames[..., None], 3, -1))
    times, results = np.float32(times), {}
    for name in ("Debevec", "Robertson"):
        start = read_clock()
        curve = getattr(cv2, f"createCalibrate{name}")().process(frames, times)
        radiance = getattr(cv2, f"createMerge{name}")().process(frames, times, curve)
        results[name] = np.nan_to_num(radiance), read_clock() - start
    return results


def estimate_with_true_curve(y, times):
    """The mean radiance under the simulation's own curve, noise and rounding, by quadrature."""
    exposures = np.linspace(0, 1, 200_001) ** 2.2
    edges = np.interp(np.arange(0.5, 255), 255 * simulate.s_curve(exposures), exposures)
    logs, total = np.linspace(-9.5, 0.5, 4000), 0
    for frame, exposure_time in zip(y.reshape(len(y), -1), times):
        mean = simulate.FULL_WELL * exposure_time * np.exp(logs)
        below = special.pdtr(np.floor(simulate.FULL_WELL * edges)[:, None], mean)
        table = np.log(np.diff(below, axis=0, prepend=0, append=1).clip(1e-30)).astype("f4")
        total = total + table[frame]
    return np.exp(special.softmax(total, 1) @ logs).reshape(y.shape[1:])


def measure_bracket(options):
    rows = []
    for seed in get_seeds(options, 4):
        y, truth, times = simulate.bracket(seed)
        estimate = [
            ppf.fuse(y, exposure_times=times).mean["signal"].values,
            estimate_with_true_curve(y, times),
        ]
        estimate += [radiance[..., 0] for radiance, _ in merge_with_opencv(y, times).values()]
        rows.append([np.std(np.log(np.maximum(one, 1e-9) / truth)) for one in estimate])
    errors = dict(zip(("ours", "true_curve", "debevec", "robertson"), np.mean(rows, 0)))
    print_figures(
        "12 stops, error in log radiance", **errors, worst_ratio=max(r[0] / r[1] for r in rows)
    )


def load_bracket(directory):
    lines = [line.split() for line in (directory / "image_list.txt").read_text().splitlines()]
    names, times = zip(*((line[0], float(line[1])) for line in lines if line and line[0][0] != "#"))
    return ppf.read([directory / name for name in names]).values, np.array(times)


def measure_exposures(options):
    """Merge alternate frames, and score the result on the held-out ones."""
    for name in ("memorial", "night"):
        frames, times = load_bracket(options.data / name)
        inside = (..., slice(12, -12), slice(12, -12), slice(None))
        training, held_out = frames[::2], frames[1::2][inside]
        results = merge_with_opencv(training, times[::2])
        for label, given in (("ours", times[::2]), ("ours without times", None)):
            ppf.fuse(training, kernel_size=1, exposure_times=given)
            fit, seconds = time_call(ppf.fuse, training, kernel_size=1, exposure_times=given)
            results[label] = fit.mean["signal"].values, seconds
        for label, (scene, seconds) in results.items():
            error = np.mean(
                [unseen_exposure_error(scene[inside][..., c], held_out[..., c]) for c in range(3)]
            )
            print_figures(f"{name}, {label}", unseen_error=error, seconds=seconds)


def measure_array(options):
    y, voice = (ppf.read(options.data / f"array/{name}.wav") for name in ("xmas_noise_rec", "xmas"))
    fit, seconds = time_call(ppf.fuse, y)
    ours, plain = (
        filtered_sdr(voice.values, one.values) for one in (fit.mean["signal"], y.mean("channel"))
    )
    print_figures(
        "array", sdr=ours, plain_mean=plain, taps=fit.mean["kernels"].shape[1], seconds=seconds
    )
    print("\n".join(fit.warnings))


def measure_large_fit(kind, fraction):
    if kind == "sound":
        y = simulate.microphones(simulate.hum(0, 2**20), 0).y.astype("f4")
        y, options = np.resize(y.T, (int(fraction * 600 * 48_000), 4)).T.copy(), {"kernel_size": 11}
    else:
        y, _, times = simulate.bracket(0, 1000, 10, 5)
        y = np.tile(y[..., None], (1, 3, 4, 3))[:, : int(3000 * fraction)].copy()
        options = {"exposure_times": times}
    _, seconds = time_call(lambda: ppf.fuse(y, **options).mean)
    return {
        "million_cells": y.size / 1e6,
        "cold_seconds": seconds,
        "peak_GB": read_memory_bytes() / 1e9,
    }


def measure_large(options):
    for kind in ("sound", "exposures"):
        for fraction in (0.25, 1):
            print_figures(
                kind,
                **call_in_subprocess(
                    "analysis.benchmark_fusion", "measure_large_fit", kind, fraction
                ),
            )


if __name__ == "__main__":
    with_data = measure_speech, measure_exposures, measure_array
    cases = measure_pictures, measure_paper, measure_orders, measure_bracket, measure_large
    run_benchmark(__doc__, (*cases, *with_data), need_data=with_data)
