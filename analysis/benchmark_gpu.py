"""The same fits on a GPU and on its host's CPU: their times, and how far their answers differ."""

import jax
import numpy as np

import ppfusion as ppf
from analysis.benchmark_separation import simulate_large_scene
from analysis.benchmark_speed import simulate_job
from analysis.harness import print_figures, run_benchmark, time_call


def compare_devices(case, function, y, **options):
    estimate, figures = [], {}
    for platform in ("gpu", "cpu"):
        with jax.default_device(jax.devices(platform)[0]):
            for _ in range(2):
                fit, figures[platform] = time_call(function, y, **options)
        estimate.append(fit.predict().values)
    print_figures(
        case, **figures, difference=np.std(estimate[0] - estimate[1]) / np.std(estimate[1])
    )


def measure_small_jobs(options):
    for name in ("separate", "deconvolve", "fuse"):
        y, _, fit_options = simulate_job(name, 1, options.seed)
        compare_devices(name, getattr(ppf, name), y, **fit_options)


def measure_large_jobs(options):
    compare_devices("separate, 200 x 262,144", ppf.separate, simulate_large_scene(options.seed)[0])
    for name in ("deconvolve", "fuse"):
        y, _, fit_options = simulate_job(name, 10, options.seed)
        compare_devices(f"{name} x 10", getattr(ppf, name), y, **fit_options)


if __name__ == "__main__":
    run_benchmark(__doc__, (measure_small_jobs, measure_large_jobs))
