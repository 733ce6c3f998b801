"""The number of sources under the defaults, and the verdict on right and wrong fits."""

import time

import numpy as np
import scipy.io

import ppfusion as ppf
from analysis.harness import PAPER_MODEL, get_seeds, print_figures, run_benchmark
from ppfusion import simulate

SCENE_NAMES = "sim1", "samson", "urban4", "moffett"
# Each is a nuisance, and the arguments of `separate` that fit it wrongly.
WRONG_FITS = {
    "too few sources": ("rare", {"num_sources": 2}),
    "a faint source left out": ("faint", {"num_sources": 2}),
    "too many sources": ("offset", {"num_sources": 5}),
    "spikes under Gaussian noise": ("spikes", {"noise": "gaussian"}),
    "counts under the paper's model": ("overdispersed", PAPER_MODEL),
    "no baseline": ("offset", {"baseline": "none"}),
    "a flat baseline under a hump": ("fluorescence", {"baseline": "flat", "num_sources": 3}),
    "no drift": ("drift", {"drift": False, "model_error": 0, "num_sources": 3}),
    "understated noise": ("rare", {"noise": 3e-4, "num_sources": 3}),
    "too few sweeps": ("rare", {"max_sweeps": 5}),
}


def passes_checks(fit):
    return all(check.passed for check in fit.diagnose())


def load_sets(directory):
    """Yield the name, the data and the known count of each public set."""
    for name in ("metals3", "pah", "hplc_pesticides", "rat_tissues", "sbs_pancreas"):
        arrays = np.load(directory / f"mixtures/{name}.npz")
        yield name, arrays["y"], int(arrays["count"])
    yield "carbs", np.load(directory / "spectra/carbs.npz")["D"], 3
    yield "amino", np.load(directory / "spectra/amino.npz")["X"], 3
    yield "als2004", scipy.io.loadmat(directory / "spectra/als2004dataset.MAT")["MATRIX"], 4
    yield "dorrit", np.load(directory / "spectra/dorrit.npz")["X"][np.r_[0, 5:27]], 4
    yield "nir", np.load(directory / "spectra/nir.npz")["D"], 3
    yield "samson", scipy.io.loadmat(directory / "samson/samson_1.mat")["V"], 3
    for name in ("sim1", "urban4", "moffett"):
        arrays = np.load(directory / f"mixtures/{name}.npz")
        yield name, arrays["y"], int(arrays["count"])


def measure_public_sets(options):
    for name, y, count in load_sets(options.data):
        prior = "abundance" if name in SCENE_NAMES else "auto"
        fit = ppf.separate(y, prior=prior)
        counts = range(max(fit.num_sources - 1, 1), fit.num_sources + 2)
        table = ppf.compare(
            ppf.models.separation, y, num_sources=counts, prior=prior, num_restarts=1
        )
        probabilities = fit.history["count_probability"].reindex(count=[count], fill_value=0)
        print_figures(
            name,
            known=count,
            found=fit.num_sources,
            probability_of_known=probabilities.item(),
            most_probable=int(table["probability"].idxmax()),
            highest_elbo=int(table["elbo"].idxmax()),
            passes_checks=passes_checks(fit),
        )


def measure_scene_counts(options):
    """The count precedes the abundance prior's own fit, so `compare` gives it sooner."""
    errors = []
    for seed in get_seeds(options, 2):
        y, spectra = simulate.scene(seed, 3 + seed % 4, 48)
        arguments = {"num_sources": [3], "prior": "abundance", "return_fits": True}
        _, fits = ppf.compare(ppf.models.separation, y, **arguments)
        errors.append(int(fits[3].history["count_probability"].idxmax()) - len(spectra))
    print_figures("scenes of 3 to 6 materials", count_errors=errors)


def measure_nuisances(options):
    for nuisance in simulate.NUISANCES:
        tables = [simulate.measured_spectra(seed, nuisance).y for seed in get_seeds(options)]
        fits = list(map(ppf.separate, tables))
        right_fits = [fit for fit in fits if fit.num_sources == 3]
        print_figures(
            nuisance,
            count_accuracy=len(right_fits) / len(fits),
            right_fits_passed=np.mean(list(map(passes_checks, right_fits))),
        )


def measure_wrong_fits(options):
    for name, (nuisance, arguments) in WRONG_FITS.items():
        tables = [simulate.measured_spectra(seed, nuisance).y for seed in get_seeds(options, 4)]
        passed = [passes_checks(ppf.separate(y, **arguments)) for y in tables]
        print_figures(name, flagged=1 - np.mean(passed))


def measure_time(options):
    tables = [simulate.spectra(seed).y for seed in get_seeds(options)]
    for name, arguments in (("defaults", {}), ("the paper's model", PAPER_MODEL)):
        seconds = []
        for y in tables:
            start = time.process_time()
            ppf.separate(y, **arguments)
            seconds.append(time.process_time() - start)
        print_figures(f"30 x 300, {name}", cpu_seconds=np.median(seconds))


if __name__ == "__main__":
    cases = (
        measure_public_sets,
        measure_scene_counts,
        measure_nuisances,
        measure_wrong_fits,
        measure_time,
    )
    run_benchmark(__doc__, cases, need_data=(measure_public_sets,))
