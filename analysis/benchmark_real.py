"""Real spectra and scenes, beside NMF, pyMCR and VCA. Peers are given the true count."""

import numpy as np
import scipy.io
from pymcr.constraints import ConstraintNonneg
from pymcr.mcr import McrAR
from sklearn.decomposition import NMF

import ppfusion as ppf
from analysis.harness import get_seeds, print_figures, run_benchmark, time_call
from analysis.scores import spectral_angle
from ppfusion import simulate


def run_vca(y, count, seed):
    """Return endmembers by vertex component analysis (Nascimento & Bioucas-Dias 2005)."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.svd(y @ y.T)[0][:, :count]
    reduced = axes.T @ y
    points = reduced / (reduced.mean(1) @ reduced)
    vertices = np.zeros((count, count))
    vertices[-1, 0] = 1
    indices = []
    for index in range(count):
        direction = rng.normal(size=count)
        direction -= vertices @ np.linalg.pinv(vertices) @ direction
        indices.append(np.abs(direction @ points).argmax())
        vertices[:, index] = points[:, indices[-1]]
    return (axes @ reduced[:, indices]).T


def compute_vca_angle(y, truth):
    return np.median([spectral_angle(truth, run_vca(y, len(truth), seed)) for seed in range(9)])


def compute_peer_angles(y, truth):
    """Return the angles of NMF and of pyMCR, at the better of two starts: NMF's and VCA's."""
    nmf = NMF(len(truth), max_iter=5000, random_state=0).fit(y.clip(0)).components_
    angles = []
    for start in (nmf, run_vca(y[y.sum(1) > 0.1 * y.sum(1).max()].T, len(truth), 0)):
        mcr = McrAR(
            "NNLS",
            "NNLS",
            c_constraints=[ConstraintNonneg()],
            st_constraints=[ConstraintNonneg()],
            max_iter=200,
        )
        mcr.fit(y, ST=start)
        angles.append(spectral_angle(truth, mcr.ST_opt_))
    return {"nmf": spectral_angle(truth, nmf), "pymcr": min(angles)}


def measure_scenes(options):
    rows = []
    for seed in get_seeds(options, 2):
        y, truth = simulate.scene(seed, 4 + seed % 3)
        fit = ppf.separate(y, num_sources=len(truth), prior="abundance")
        rows.append([spectral_angle(truth, fit.mean["mixing"].T), compute_vca_angle(y, truth)])
    angle, vca_angle = np.median(rows, 0)
    print_figures(
        "scenes",
        median_angle=angle,
        vca=vca_angle,
        fraction_below_half_of_vca=np.mean([row[0] < row[1] / 2 for row in rows]),
    )


def measure_tables(options):
    carbs = np.load(options.data / "spectra/carbs.npz")
    als = scipy.io.loadmat(options.data / "spectra/als2004dataset.MAT")
    for name, y, truth in (
        ("carbs", carbs["D"], carbs["S"].T),
        ("als2004", als["MATRIX"], als["spure"]),
    ):
        print_figures(
            name,
            angle=spectral_angle(truth, ppf.separate(y).mean["sources"]),
            **compute_peer_angles(y, truth),
        )
    known = np.linalg.lstsq(
        carbs["C"], carbs["D"] - np.mean(carbs["D"] - carbs["C"] @ carbs["S"].T)
    )[0]
    print_figures(
        "carbs, given its fractions and baseline", angle=spectral_angle(carbs["S"].T, known)
    )


def measure_missing_cells(options):
    rows = []
    for seed in get_seeds(options):
        y, truth, _ = simulate.spectra(seed, 2 + seed % 7)
        incomplete = np.where(np.random.default_rng(seed).random(y.shape) < 0.3, np.nan, y)
        fit, seconds = time_call(ppf.separate, incomplete)
        _, complete_seconds = time_call(ppf.separate, y)
        rows.append(
            [
                fit.num_sources == len(truth),
                spectral_angle(truth, fit.mean["sources"]),
                seconds / complete_seconds,
            ]
        )
    _, angle, ratio = np.median(rows, 0)
    print_figures(
        "30% missing", count_accuracy=np.mean(rows, 0)[0], median_angle=angle, time_ratio=ratio
    )


if __name__ == "__main__":
    cases = measure_scenes, measure_tables, measure_missing_cells
    run_benchmark(__doc__, cases, need_data=(measure_tables,))
