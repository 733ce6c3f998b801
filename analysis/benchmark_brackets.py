"""Brackets with a moving object or a wrong exposure time, and their speed beside Robertson's."""

import time

import numpy as np

import ppfusion as ppf
from analysis.benchmark_fusion import load_bracket, merge_with_opencv
from analysis.ghosts import compute_ghost_fraction, simulate_moving_object
from analysis.harness import get_seeds, print_figures, run_benchmark
from ppfusion import simulate


def measure_ghosts(options):
    fractions = []
    for seed in get_seeds(options, 3):
        frames, times, scenes = simulate_moving_object(seed)
        radiance = ppf.fuse(frames, exposure_times=times).mean["signal"].values
        fractions.append(compute_ghost_fraction(radiance, scenes))
    print_figures("moving object", mean_ghosted=np.mean(fractions), worst=max(fractions))


def measure_wrong_times(options):
    for count, stops in ((3, 7), (5, 10)):
        y, radiance, times = simulate.bracket(options.seed, 96, stops, count)
        factors = [np.ones(count), *4.0 ** np.eye(count), *0.25 ** np.eye(count)]
        fits = [ppf.fuse(y, exposure_times=times * factor) for factor in factors]
        errors = np.array([np.std(np.log(fit.mean["signal"].values / radiance)) for fit in fits])
        print_figures(
            f"{count} frames, each in turn listed 2 stops off",
            within_twice=np.mean(errors[1:] < 2 * errors[0]),
            worst_ratio=errors.max() / errors[0],
        )


def measure_bracket_time(options):
    for name in ("memorial", "night"):
        frames, times = (values[::2] for values in load_bracket(options.data / name))
        ppf.fuse(frames, exposure_times=times)
        start = time.process_time()
        fit = ppf.fuse(frames, exposure_times=times)
        _ = fit.mean
        seconds = time.process_time() - start
        _, peer = merge_with_opencv(frames, times, time.process_time)["Robertson"]
        print_figures(name, cpu_seconds=seconds, robertson=peer, warnings=fit.warnings)


if __name__ == "__main__":
    cases = measure_ghosts, measure_wrong_times, measure_bracket_time
    run_benchmark(__doc__, cases, need_data=(measure_bracket_time,))
