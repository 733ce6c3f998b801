"""Seeded fits across all models, whose results `test_regression.py` holds fixed.

After a change that is meant to alter results, record them again:
`uv run python -m tests.regression_cases [NAME ...]`.
"""

import tests.conftest  # noqa: F401 - sets the tests' XLA flags before JAX starts

# isort: split
import sys
import warnings
from pathlib import Path

import numpy as np
from scipy import ndimage

import ppfusion as ppf
from ppfusion import simulate

RECORD_DIRECTORY = Path(__file__).parent / "recorded"
MAX_RECORDED_VALUES = 512
# This search ends at another of several near-equal optima if the processor rounds differently.
PATH_DEPENDENT_CASES = {"deconvolution_blind"}


def simulate_table():
    return simulate.spectra(seed=3, num_channels=60, num_bins=40, noise=0.01)


def fit_constrained_table():
    y, sources, _ = simulate_table()
    return ppf.separate(y, known_sources=sources[:1], sum_to_one=True)


def fit_counts():
    y = simulate_table().y
    counts = np.random.default_rng(0).poisson(200 * np.maximum(y, 0) / y.max())
    return ppf.separate(counts, num_sources=3, noise="poisson")


def fit_stars(blind, **options):
    y, _, kernel = simulate.stars(seed=0, size=48)
    return ppf.deconvolve(y, **({"kernel_size": 7} if blind else {"kernel": kernel}), **options)


def fit_photograph():
    rng = np.random.default_rng(0)
    sharp = np.digitize(ndimage.gaussian_filter(rng.normal(size=(52, 52)), 4), [-0.05, 0, 0.05])
    kernel = np.eye(5) / 5
    y = ndimage.convolve(sharp / 3, kernel)[2:-2, 2:-2] + 0.005 * rng.normal(size=(48, 48))
    return ppf.deconvolve(y, kernel_size=5, prior="photo")


def fit_microphones(**options):
    y = simulate.microphones(simulate.hum(seed=0, length=4004), seed=0, order=5).y
    return ppf.fuse(y, **options)


def fit_bracket():
    frames, _, times = simulate.bracket(seed=0, size=96, stops=6, count=3)
    return ppf.fuse(frames, exposure_times=times)


CASES = {
    "separation": lambda: ppf.separate(simulate_table().y),
    "separation_student_t": lambda: ppf.separate(
        simulate_table().y, noise="student_t", baseline="linear"
    ),
    "separation_bin_noise": lambda: ppf.separate(simulate_table().y, noise="bin"),
    "separation_constrained": fit_constrained_table,
    "separation_poisson": fit_counts,
    "deconvolution_known": lambda: fit_stars(blind=False),
    "deconvolution_student_t": lambda: fit_stars(blind=False, noise="student_t"),
    "deconvolution_blind": lambda: fit_stars(blind=True),
    "deconvolution_photo": fit_photograph,
    "fusion": lambda: fit_microphones(kernel_size=5),
    "fusion_order_search": fit_microphones,
    "fusion_bracket": fit_bracket,
}


def run_case(name):
    with warnings.catch_warnings(action="ignore", category=ppf.FitWarning):
        return CASES[name]()


def summarize_fit(name, fit):
    """Return the bound, the source count and a regular subsample of each reproducible result."""
    results = {"prediction": fit.predict()} if name in PATH_DEPENDENT_CASES else fit.mean
    samples = {
        f"mean.{key}": array.values.ravel()[:: array.size // MAX_RECORDED_VALUES | 1]
        for key, array in results.items()
    }
    return {"elbo": fit.elbo, "num_sources": fit.num_sources, **samples}


if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        np.savez(
            RECORD_DIRECTORY / f"{case_name}.npz", **summarize_fit(case_name, run_case(case_name))
        )
