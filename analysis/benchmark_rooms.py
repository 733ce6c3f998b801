"""Simulated rooms and recorders beside delay-and-sum, and the checks of right and wrong fusions."""

import time

import jax
import numpy as np

import ppfusion as ppf
from analysis import rooms
from analysis.harness import (
    call_in_subprocess,
    get_seeds,
    print_figures,
    read_memory_bytes,
    run_benchmark,
)
from analysis.scores import filtered_sdr
from ppfusion import simulate

MAX_DRY_SECONDS = 0.2


def load_voice(options):
    """Return the second recorded voice. The settings were chosen on the first."""
    return ppf.read(sorted((options.data / "speech").glob("*.wav"))[-1]).values


def fuse_sound(y, **options):
    return ppf.fuse(y, sample_rates=[rooms.SAMPLE_RATE] * len(y), **options)


def is_passed(fit):
    return all(check.passed for check in fit.diagnose())


def measure_rooms(options):
    voice, rows = load_voice(options), []
    for index, seed in enumerate(get_seeds(options)):
        rng = np.random.default_rng([seed, 7])
        count, snr = 2 + index % 7, rng.uniform(5, 25)
        reverberation = 0.1 * 6 ** rng.uniform()
        y = rooms.simulate_room(voice, seed, count, reverberation, snr)
        start = time.process_time()
        fit = fuse_sound(y)
        sdr = filtered_sdr(voice, fit.mean["signal"].values)
        duration = (time.process_time() - start) * rooms.SAMPLE_RATE / len(voice)
        over_sum = sdr - filtered_sdr(voice, rooms.delay_and_sum(y))
        over_best = sdr - max(filtered_sdr(voice, track) for track in y)
        rows.append([over_sum, over_best, reverberation, is_passed(fit)])
        print_figures(
            f"{count} microphones, {reverberation:.2f} s, {snr:.0f} dB",
            over_delay_and_sum=over_sum,
            over_best_microphone=over_best,
            cpu_time_over_duration=duration,
            passed=is_passed(fit),
        )
    over_sum, over_best, reverberation, passed = np.transpose(rows)
    print_figures(
        "rooms",
        worst_over_delay_and_sum=over_sum.min(),
        median=np.median(over_sum),
        worst_over_best_microphone=over_best.min(),
        worst_dry=over_sum[reverberation < MAX_DRY_SECONDS].min(initial=np.inf),
        passed=passed.mean(),
    )


def measure_drift(options):
    voice, losses, errors = load_voice(options), [], []
    voice = np.r_[voice, voice[::-1]]
    for seed in get_seeds(options, 5):
        y = rooms.simulate_room(voice, seed, 3, 0.3, 15)
        drifts = np.r_[0, np.random.default_rng(seed).permutation([-50, 50])]
        drifted = np.array([rooms.apply_clock_drift(*pair) for pair in zip(y, drifts)])
        steady, corrected = fuse_sound(y).mean, fuse_sound(drifted).mean
        losses.append(
            np.subtract(*(filtered_sdr(voice, m["signal"].values) for m in (steady, corrected)))
        )
        errors.append(np.abs(np.asarray(corrected.get("clock_drift", 0)) - drifts).max())
    print_figures("clocks 100 ppm apart", worst_loss_dB=max(losses), worst_error_ppm=max(errors))


def measure_steady_noise(options):
    voice, leads = load_voice(options), []
    for seed in get_seeds(options, 5):
        count, hiss = 2 + seed % 5, np.random.default_rng(seed).normal(size=len(voice))
        y = rooms.simulate_room(voice, seed, count, 0.3, 20)
        noise = rooms.simulate_room(hiss, seed, count, 0.3, 30, source_seed=1)
        y += noise * y.std() / noise.std()
        baseline = max(filtered_sdr(voice, track) for track in (*y, rooms.delay_and_sum(y)))
        leads.append(filtered_sdr(voice, fuse_sound(y).mean["signal"].values) - baseline)
    print_figures("an equally loud hiss", worst_lead_dB=min(leads), median=np.median(leads))


def measure_first_calls(kind, seed):
    """Return the CPU and wall seconds of three calls, in a process without a compilation cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    if kind == "room":
        y = rooms.simulate_room(rooms.simulate_voice(seed, 64_000), seed, 4, 0.2, 20)
    else:
        y = simulate.microphones(simulate.hum(seed, 64_010), seed).y
    figures, _ = {}, ppf.fuse
    for name, length in (("first", 48_000), ("repeated", 48_000), ("other_length", 44_500)):
        start, wall_start = time.process_time(), time.perf_counter()
        _ = fuse_sound(y[:, :length], kernel_size=11 if kind == "11 taps" else None).mean
        figures[name] = time.process_time() - start
        figures[f"{name}_wall"] = time.perf_counter() - wall_start
    return figures


def measure_first_call(options):
    for kind in ("room", "overdriven", "11 taps"):
        figures = call_in_subprocess(
            "analysis.benchmark_rooms", "measure_first_calls", kind, options.seed
        )
        print_figures(kind, **figures)


def measure_memory(options):
    """Fuse 100 recordings of different lengths, of which every fifth has short filters."""
    seed = options.seed
    room = rooms.simulate_room(rooms.simulate_voice(seed, 64_000), seed, 2, 0.2, 20)
    overdriven = simulate.microphones(simulate.hum(seed, 64_000), seed, 5).y
    for index, length in enumerate(range(32_000, 62_100, 301), 1):
        y, kernel_size = (room, None) if index % 5 else (overdriven, 5)
        _ = fuse_sound(y[:, :length], kernel_size=kernel_size).mean
        if index % 25 == 0:
            print_figures(f"{index} recordings", GB=read_memory_bytes("VmRSS") / 1e9)


def measure_checks(options):
    results = {}
    for seed in get_seeds(options, 4):
        y, other = (simulate.microphones(simulate.hum(s, 4004), s, 5).y for s in (seed, seed + 1))
        first, second = (
            rooms.simulate_room(rooms.simulate_voice(seed + k), seed, 4, 0.3, 20, k) for k in (0, 1)
        )
        fits = {
            "right: short filters": ppf.fuse(y, kernel_size=5),
            "right: a room": fuse_sound(first, kernel_size="long"),
            "wrong: too few taps": ppf.fuse(y, kernel_size=3),
            "wrong: a linear response": ppf.fuse(y, kernel_size=5, response="linear"),
            "wrong: a second source": ppf.fuse(y + 0.3 * other, kernel_size=5),
            "wrong: a second talker": fuse_sound(
                first / first.std() + second / second.std(), kernel_size="long"
            ),
        }
        for name, fit in fits.items():
            results.setdefault(name, []).append(is_passed(fit))
    for name, passed in results.items():
        print_figures(name, passed=np.mean(passed))


def measure_intervals(options):
    rows = []
    for seed in get_seeds(options, 2):
        y, truth, kernels = simulate.microphones(simulate.hum(seed, 4004), seed, 5)
        fit = ppf.fuse(y, kernel_size=5)
        sign = np.sign(fit.mean["signal"].values @ truth)
        # These are the first draws of `simulate.sensed`.
        biases = np.random.default_rng([seed, 1]).normal(0, 0.2, 4) + truth.mean() * kernels.sum(1)
        truths = {
            "signal": sign * (truth - truth.mean()) / truth.std(),
            "kernels": sign * truth.std() * kernels,
            "response": np.tanh(fit.mean["drive"].values + biases[:, None]),
        }
        intervals = [fit.interval(name).values for name in truths]
        rows.append([np.mean((b[0] < t) & (t < b[1])) for b, t in zip(intervals, truths.values())])
    print_figures("90% intervals, overdriven microphones", **dict(zip(truths, np.mean(rows, 0))))


if __name__ == "__main__":
    with_data = measure_rooms, measure_drift, measure_steady_noise
    cases = measure_checks, measure_intervals, measure_first_call, measure_memory
    run_benchmark(__doc__, (*with_data, *cases), need_data=with_data)
