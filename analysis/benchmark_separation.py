"""Separation beside FastICA, NMF and AutoNormal. Peers are given the true count."""

import jax
import numpy as np
import numpyro
import scipy.io
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import ndimage, special
from sklearn.decomposition import NMF, FastICA

import ppfusion as ppf
from analysis.harness import (
    call_in_subprocess,
    get_seeds,
    print_figures,
    read_memory_bytes,
    run_benchmark,
    time_call,
    time_cpu,
)
from analysis.scores import source_snr, spectral_angle
from ppfusion import simulate

# The widths of the spectra's peaks, their floor, and the noise. The abundances differ too:
# independent fractions, smooth maps that sum to 1, and sparse particles of any brightness.
# The solver was not tuned on the last two: two materials in each pixel, and all in every pixel.
SCENE_KINDS = {
    "dirichlet": ((0.03, 0.15), 0.0, 0.03),
    "maps": ((0.05, 0.25), 0.2, 0.01),
    "particles": ((0.005, 0.03), 0.0, 0.2),
    "pairs": ((0.02, 0.1), 0.1, 0.02),
    "dense": ((0.01, 0.06), 0.0, 0.05),
}


def measure_drawings(options):
    rows = []
    for seed in get_seeds(options):
        y, sources, _ = simulate.drawings(seed)
        fit, seconds = time_cpu(ppf.separate, y)
        ica = FastICA(3, max_iter=1000, random_state=0).fit_transform(y.reshape(5, -1).T).T
        snr = [source_snr(sources, estimate).mean() for estimate in (fit.mean["sources"], ica)]
        rows.append([fit.num_sources == 3, *snr, seconds])
    accuracy, snr, ica_snr, _ = np.mean(rows, 0)
    seconds = np.median(rows, 0)[3]
    print_figures(
        "drawings", count_accuracy=accuracy, snr=snr, fastica_snr=ica_snr, seconds=seconds
    )


def measure_spectra(options):
    rows = []
    for seed in get_seeds(options):
        count = 2 + seed % 7
        y, sources, _ = simulate.spectra(seed, count)
        fit = ppf.separate(y)
        table = ppf.compare(ppf.models.separation, y, num_sources=range(1, 11))
        nmf = NMF(count, max_iter=2000, random_state=0).fit(y.clip(0)).components_
        angles = [spectral_angle(sources, estimate) for estimate in (fit.mean["sources"], nmf)]
        rows.append([fit.num_sources == count, table["elbo"].idxmax() == fit.num_sources, *angles])
    accuracy, agreement = np.mean(rows, 0)[:2]
    angle, nmf_angle = np.median(rows, 0)[2:]
    print_figures(
        "spectra",
        count_accuracy=accuracy,
        compare_agreement=agreement,
        median_angle=angle,
        nmf_angle=nmf_angle,
    )


def measure_pure_noise(options):
    shapes = (30, 300), (5, 64, 64)
    counts = [
        ppf.separate(np.random.default_rng(seed).normal(size=shapes[seed % 2])).num_sources
        for seed in get_seeds(options)
    ]
    print_figures("pure noise", no_sources=np.mean(np.equal(counts, 0)))


def measure_dtypes(options):
    y = simulate.spectra(options.seed).y
    y = np.round(255 * (y / y.max()).clip(0))
    reference = ppf.separate(y).mean["sources"]
    copies = [
        y.astype("u1"),
        (y * 256).astype(">u2"),
        y.astype("i8") << 54,
        (y / 1e32).astype("f4"),
    ]
    fits = [ppf.separate(copy).mean["sources"] for copy in copies]
    worst_angle = max(spectral_angle(reference, fit) for fit in fits)
    print_figures(
        "dtypes",
        same_count=all(len(fit) == len(reference) for fit in fits),
        worst_angle=worst_angle,
    )


def measure_swimmer(options):
    y = scipy.io.loadmat(options.data / "swimmer/swimmer.mat")["Y"]
    limbs = np.load(options.data / "swimmer/parts.npz")["parts"][:16]
    fit = ppf.separate(y, channel_axis=2, seed=options.seed)
    snr = source_snr(limbs, fit.mean["sources"])
    print_figures(
        "swimmer", sources=fit.num_sources, limbs_over_20_dB=(snr > 20).sum(), worst_dB=snr.min()
    )


def measure_dorrit(options):
    data = np.load(options.data / "spectra/dorrit.npz")
    linear_rows = np.r_[0, 5:27]
    mixing = ppf.separate(data["X"][linear_rows], num_sources=4, seed=options.seed).mean["mixing"]
    snr = source_snr(data["C"][linear_rows].T, mixing.T)
    print_figures("dorrit", correlations=np.sqrt(1 - 10 ** (-snr / 10)).round(3))


def time_autonormal(model, step_count):
    """Return AutoNormal's ELBO under Adam with a decaying step, and its time after compilation."""
    adam = numpyro.optim.Adam(lambda step: 0.1 * 0.02 ** (step / step_count))
    svi = SVI(model, AutoNormal(model), adam, Trace_ELBO())
    initial_state = svi.init(jax.random.key(0))

    def run_steps(state):
        return jax.lax.scan(lambda current, _: svi.update(current), state, length=step_count)

    compiled = jax.jit(run_steps).lower(initial_state).compile()
    (_, losses), seconds = time_cpu(lambda: jax.block_until_ready(compiled(initial_state)))
    return -float(np.mean(losses[-200:])), seconds


def measure_autonormal(options):
    y = simulate.drawings(options.seed).y
    ppf.separate(y)
    fit, separate_seconds = time_cpu(ppf.separate, y)
    for step_count in (3000, 10_000):
        elbo, seconds = time_autonormal(fit.model, step_count)
        print_figures(
            f"AutoNormal, {step_count} steps",
            seconds=seconds,
            separate_seconds=separate_seconds,
            elbo_deficit=fit.elbo - elbo,
        )


def simulate_large_scene(seed, num_pixels=262_144, kind="dirichlet"):
    """Return 200 x `num_pixels` mixtures of a kind in `SCENE_KINDS`, and their 200 x 8 spectra."""
    rng = np.random.default_rng(seed)
    width_limits, floor, noise = SCENE_KINDS[kind]
    bands = np.linspace(0, 1, 200)[:, None, None]
    peaks = np.exp(-0.5 * ((bands - rng.random((8, 4))) / rng.uniform(*width_limits, (8, 4))) ** 2)
    if kind == "dirichlet":
        fractions = rng.dirichlet(np.full(8, 0.3), num_pixels).T
    elif kind == "maps":
        fields = ndimage.gaussian_filter(rng.normal(size=(8, num_pixels // 128, 128)), (0, 4, 4))
        fractions = special.softmax(3 * fields / fields.std(), 0).reshape(8, -1)
    elif kind == "pairs":
        fractions = np.zeros((8, num_pixels))
        share = rng.random(num_pixels)
        for weights in (share, 1 - share):
            fractions[rng.integers(8, size=num_pixels), np.arange(num_pixels)] += weights
    elif kind == "dense":
        fractions = rng.gamma(1.0, 1.0, (8, num_pixels))
    else:
        fractions = rng.lognormal(0, 0.7, (8, num_pixels)) * (rng.random((8, num_pixels)) < 0.15)
    mixing = floor + (peaks * rng.uniform(0.3, 1, (8, 4))).sum(-1)
    y = mixing.astype(np.float32) @ fractions.astype(np.float32)
    noise_sd = noise * y[:, :10_000].std()
    for channel in y:
        channel += noise_sd * rng.standard_normal(num_pixels, np.float32)
    return y, mixing


def profile_large_fit(seed):
    """Return the time of a first fit, and its peak memory as a multiple of the data's size."""
    separate = ppf.separate
    jax.numpy.zeros(1).block_until_ready()
    initial_memory = read_memory_bytes("VmRSS")
    y, _ = simulate_large_scene(seed)
    _, cold = time_cpu(separate, y)
    return {"cold": cold, "memory": (read_memory_bytes() - initial_memory) / y.nbytes}


def measure_large_memory(options):
    print_figures(
        "200 x 262,144",
        **call_in_subprocess("analysis.benchmark_separation", "profile_large_fit", options.seed),
    )


def measure_large_scenes(options):
    ppf.separate(simulate_large_scene(options.seed + 1)[0])
    for kind in SCENE_KINDS:
        y, mixing = simulate_large_scene(options.seed, kind=kind)
        fit, seconds = time_call(ppf.separate, y)
        angle = spectral_angle(mixing.T, fit.mean["mixing"].T)
        print_figures(kind, sources=fit.num_sources, seconds=seconds, angle=angle)
        del fit
        y = y.clip(0)
        for name, table in (("channels", y), ("pixels", np.ascontiguousarray(y.T))):
            nmf = NMF(8, random_state=0)
            weights, seconds = time_call(nmf.fit_transform, table)
            angle = spectral_angle(mixing.T, weights.T if name == "channels" else nmf.components_)
            print_figures(f"  NMF with {name} as rows", seconds=seconds, angle=angle)


if __name__ == "__main__":
    cases = (
        measure_drawings,
        measure_spectra,
        measure_pure_noise,
        measure_dtypes,
        measure_swimmer,
        measure_dorrit,
        measure_autonormal,
        measure_large_scenes,
        measure_large_memory,
    )
    run_benchmark(__doc__, cases, need_data=(measure_swimmer, measure_dorrit))
