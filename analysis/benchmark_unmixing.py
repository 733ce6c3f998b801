"""Overlapping bands, concentrations and scenes, beside NMF, pyMCR and VCA. All get the count."""

import numpy as np
import scipy.io
from pymcr.constraints import ConstraintNonneg
from pymcr.mcr import McrAR
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import NMF

import ppfusion as ppf
from analysis.benchmark_real import compute_vca_angle, run_vca
from analysis.harness import get_seeds, print_figures, run_benchmark
from analysis.scores import compute_coverage, spectral_angle
from ppfusion import simulate


def compute_worst_correlation(truth, estimate):
    """Return the lowest correlation between matched columns of two (mixture, source) tables."""
    count = truth.shape[1]
    correlations = np.nan_to_num(np.corrcoef(truth.T, np.asarray(estimate).T)[:count, count:])
    return correlations[linear_sum_assignment(-correlations)].min()


def simulate_lorentzian_bands(seed):
    """Return three spectra of two broad Lorentzian bands each, with Gamma(3) weights."""
    rng = np.random.default_rng(seed)
    centres = (np.array([0.2, 0.5, 0.8])[:, None] + rng.normal(0, 0.1, (3, 2)))[..., None]
    distances = (np.linspace(0, 1, 200) - centres) / rng.uniform(0.1, 0.25, (3, 2, 1))
    sources = (1 / (1 + distances**2)).sum(1)
    return simulate.mix(sources, rng.gamma(3, size=(30, 3)), 0.01, rng)


def measure_bands(options):
    for name, generate in (("Gaussian", simulate.bands), ("Lorentzian", simulate_lorentzian_bands)):
        rows = []
        for seed in get_seeds(options):
            y, sources, _ = generate(seed)
            fit = ppf.separate(y, num_sources=3)
            sparse_fit = ppf.separate(y, num_sources=3, prior="sparse")
            nmf = NMF(3, max_iter=2000, random_state=0).fit(y.clip(0)).components_
            estimates = fit.mean["sources"], sparse_fit.mean["sources"], nmf
            angles = [spectral_angle(sources, estimate) for estimate in estimates]
            rows.append([compute_coverage(sources, fit), *angles])
        names = "coverage", "angle", "sparse_angle", "nmf_angle"
        print_figures(f"broad {name} bands", **dict(zip(names, np.mean(rows, 0))))


def compute_peer_mixings(y, count):
    """Return the weights of NMF, and of pyMCR from NMF's spectra and from the purest samples."""
    nmf = NMF(count, max_iter=2000, random_state=0)
    mixings = [nmf.fit_transform(y.clip(0))]
    for start in (nmf.components_, run_vca(y[y.sum(1) > 0.1 * y.sum(1).max()].T, count, 0)):
        constraints = [ConstraintNonneg()]
        mcr = McrAR("OLS", "NNLS", c_constraints=constraints, st_constraints=constraints)
        mcr.fit(y, ST=start)
        mixings.append(mcr.C_opt_)
    return mixings


def measure_concentrations(options):
    tables = {}
    for name in ("metals3", "pah", "rat_tissues"):
        data = np.load(options.data / f"mixtures/{name}.npz")
        tables[name] = data["y"], data["mixing"]
    carbs, dorrit = (np.load(options.data / f"spectra/{name}.npz") for name in ("carbs", "dorrit"))
    tables["carbs"] = carbs["D"], carbs["C"]
    tables["dorrit"] = dorrit["X"][np.r_[0, 5:27]], dorrit["C"][np.r_[0, 5:27]]
    for name, (y, truth) in tables.items():
        count = truth.shape[1]
        mixings = [ppf.separate(y, num_sources=count).mean["mixing"].values]
        mixings += compute_peer_mixings(y.reshape(len(y), -1).astype(float), count)
        if name == "rat_tissues":
            mixings = [mixing / mixing.sum(1, keepdims=True) for mixing in mixings]
        ours, nmf, *mcr = (compute_worst_correlation(truth, mixing) for mixing in mixings)
        print_figures(name, worst_correlation=ours, nmf=nmf, pymcr=max(mcr))


def print_scene_angles(name, y, truth):
    fit = ppf.separate(y, num_sources=len(truth), prior="abundance")
    angle = spectral_angle(truth, fit.mean["mixing"].T)
    print_figures(name, angle=angle, vca=compute_vca_angle(y.reshape(len(y), -1), truth))


def measure_real_scenes(options):
    y = scipy.io.loadmat(options.data / "samson/samson_1.mat")["V"]
    print_scene_angles("samson", y, scipy.io.loadmat(options.data / "samson/end3.mat")["M"].T)
    for name in ("urban4", "moffett", "sim1"):
        data = np.load(options.data / f"mixtures/{name}.npz")
        print_scene_angles(name, data["y"], data["spectra"])


def measure_library_scenes(options):
    """Five minerals at 30 dB, none above 80% of a pixel. Odd seeds vary the brightness by 20%."""
    library = np.load(options.data / "mixtures/usgs_library.npz")["spectra"]
    for seed in get_seeds(options, 5):
        rng = np.random.default_rng(seed)
        spectra = rng.choice(library, 5, replace=False)
        fractions = rng.dirichlet(np.full(5, 0.5), 8192)
        y = spectra.T @ fractions[fractions.max(1) < 0.8][:4096].T
        y *= np.exp(0.2 * (seed % 2) * rng.normal(size=y.shape[1]))
        y += np.sqrt(np.mean(y**2) / 1000) * rng.normal(size=y.shape)
        print_scene_angles(f"no pure pixel, seed {seed}", y, spectra)


if __name__ == "__main__":
    data_cases = measure_concentrations, measure_real_scenes, measure_library_scenes
    run_benchmark(__doc__, (measure_bands, *data_cases), need_data=data_cases)
