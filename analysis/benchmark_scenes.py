"""Star fields beside corrected apertures, and confocal stacks beside Richardson-Lucy."""

import itertools
import time
from collections import defaultdict

import numpy as np
from scipy import ndimage
from skimage.restoration import richardson_lucy

import ppfusion as ppf
from analysis.harness import get_seeds, print_figures, run_benchmark
from analysis.scores import kernel_match, source_snr
from ppfusion import simulate

STAR_FORMS = "gaussian", "moffat", "lopsided"
STRUCTURES = "membranes", "filaments", "puncta"
PAIR_COUNT = 4


def compute_aperture_errors(field, form, width, radius):
    """Return relative flux errors on the input, given the true sky, positions and profile."""
    rows, columns = np.indices(field.y.shape)
    errors = []
    for flux, (row, column) in zip(field.flux, field.position):
        is_inside = np.hypot(rows - row, columns - column) <= radius
        profile = simulate.compute_star_profile(form, rows - row, columns - column, width)
        errors.append((field.y - field.sky)[is_inside].sum() / profile[is_inside].sum() / flux - 1)
    return np.array(errors)


def compute_image_errors(field, image):
    """Return relative flux errors in the restored image, and its number of false stars."""
    light = image - ndimage.median_filter(image, 15)
    distances = np.linalg.norm(
        np.indices(image.shape).T.swapaxes(0, 1)[:, :, None] - field.position, axis=-1
    )
    labels = np.where(distances.min(-1) <= 3, distances.argmin(-1), -1)
    fluxes = ndimage.sum_labels(light, labels, range(len(field.flux)))
    return fluxes / field.flux - 1, ndimage.label((light > 100) & (labels < 0), np.ones((3, 3)))[1]


def measure_star_fields(options):
    """Apertures get the radius that suits each group of stars best."""
    for form in STAR_FORMS:
        records, errors, aperture_errors = [], [], []
        for seed, is_hard in zip(get_seeds(options, 2), itertools.cycle([True, False])):
            width = np.random.default_rng(seed).uniform(2.5, 4.5)
            field = simulate.star_field(
                seed, form, 128, width, 100 * is_hard, 10 * is_hard, PAIR_COUNT
            )
            fit = ppf.deconvolve(field.y)
            image_errors, false_count = compute_image_errors(field, fit.mean["sources"].values[0])
            errors.append(image_errors)
            aperture_errors.append(
                [
                    compute_aperture_errors(field, form, width, r * width)
                    for r in (0.5, 0.75, 1, 1.5)
                ]
            )
            match = kernel_match(field.kernel, fit.mean["kernels"][0])
            records.append([match, false_count, not fit.warnings])
        is_blended = np.roll(np.arange(len(field.flux)) < 2 * PAIR_COUNT, -PAIR_COUNT)
        figures = {}
        for name, is_selected in ("single", ~is_blended), ("blended", is_blended):
            figures[f"{name}_rms"] = np.sqrt(np.mean(np.array(errors)[:, is_selected] ** 2))
            peer = np.array(aperture_errors)[..., is_selected]
            figures[f"{name}_aperture_rms"] = np.sqrt(np.mean(peer**2, (0, 2))).min()
        matches, false_counts, passes = np.transpose(records)
        print_figures(
            form,
            worst_match=matches.min(),
            false_stars=false_counts.mean(),
            checks_pass=passes.mean(),
            **figures,
        )


def time_cpu(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def run_richardson_lucy(y, truth, kernel):
    """Return the best score, and the CPU time that it takes to reach."""
    records = []
    for steps in 25 * 2 ** np.arange(6):
        padded = np.pad(y, 8, "edge").astype("f4")
        image, seconds = time_cpu(richardson_lucy, padded, kernel.astype("f4"), steps, clip=False)
        records.append((source_snr([truth], [image[8:-8, 8:-8, 8:-8]])[0], seconds))
        if len(records) > 1 and records[-1][0] < records[-2][0] + 0.05:
            return max(records[-2:])[0], records[-2][1]
    return records[-1]


def measure_stacks(options):
    y, _, kernel = simulate.specimen(0, "membranes")
    ppf.deconvolve(y, kernel=kernel)  # Compiles, untimed.
    for structure in STRUCTURES:
        records = []
        for seed in get_seeds(options, 4):
            y, truth, kernel = simulate.specimen(seed, structure)
            peer, peer_seconds = run_richardson_lucy(y, truth, kernel)
            fit, seconds = time_cpu(ppf.deconvolve, y, kernel=kernel)
            blind_fit = ppf.deconvolve(y)
            known, blind, before = (
                source_snr([truth], image)[0]
                for image in (fit.mean["sources"], blind_fit.mean["sources"], [y])
            )
            passes = [not fit.warnings, not blind_fit.warnings]
            records.append([known - peer, blind - before, seconds, peer_seconds, *passes])
        names = "lead_dB", "blind_gain_dB", "seconds", "peer_seconds", "passes", "blind_passes"
        print_figures(structure, **dict(zip(names, np.round(records, 2).T)))


def generate_wrong_options(seed):
    """Yield the name of a mistake, the data, and the options that make it."""
    offsets = np.mgrid[-10:11, -10:11]
    y = simulate.star_field(seed, size=96).y
    for name, factor in ("too wide", 1.25), ("too narrow", 0.75):
        kernel = simulate.compute_star_profile("moffat", *offsets, 3.5 * factor)
        yield f"stars, {name}", y, {"kernel": kernel}
    yield "stars, kernel_size too small", y, {"kernel_size": 5}
    lopsided = simulate.star_field(seed, "lopsided", 96)
    yield "stars, flipped", lopsided.y, {"kernel": np.flip(lopsided.kernel)}
    y, _, kernel = simulate.specimen(seed, STRUCTURES[seed % len(STRUCTURES)])
    for name, factor in ("too wide", 1.5), ("too narrow", 0.5):
        yield f"stack, {name}", y, {"kernel": kernel ** (1 / factor**2)}
    yield "stack, axes swapped", y, {"kernel": kernel.T}


def measure_wrong_kernels(options):
    flags = defaultdict(list)
    for seed in get_seeds(options, 4):
        for name, y, fit_options in generate_wrong_options(seed):
            flags[name].append(bool(ppf.deconvolve(y, **fit_options).warnings))
    for name, values in flags.items():
        print_figures(name, flagged=sum(values), count=len(values))


if __name__ == "__main__":
    run_benchmark(__doc__, (measure_star_fields, measure_stacks, measure_wrong_kernels))
