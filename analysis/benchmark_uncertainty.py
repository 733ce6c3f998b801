"""Coverage and cost of the intervals, and how often the evidence selects the true model."""

import arviz as az
import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_value
from scipy import signal, stats
from scipy.optimize import linear_sum_assignment

import ppfusion as ppf
from analysis.benchmark_deconvolution import KERNEL_SHAPES, create_kernel
from analysis.benchmark_fusion import crop_photograph
from analysis.harness import get_seeds, print_figures, run_benchmark, time_call
from ppfusion import simulate
from ppfusion.results.draws import Draws
from ppfusion.results.problem import iterate_draws

# The rows of a coverage table: the intervals of `fit`, then those of `fit.ensemble`.
INTERVAL_KINDS = "calibrated", "raw"


def measure_coverage(draws, name, truth, mask=..., probability=0.9):
    """Return the fraction of the entries in `mask` whose interval contains `truth`."""
    low, high = draws.interval(name, probability).values
    return np.mean(((low <= truth) & (truth <= high))[mask])


def measure_spectra_coverage(options):
    """The true sources are first permuted and rescaled to match the fit's."""
    for noise in (0.01, 0.15):
        coverages = []
        for seed in get_seeds(options, 2):
            y, sources, mixing = simulate.spectra(seed, num_bins=200, noise=noise)
            fit = ppf.separate(y, num_sources=3)
            estimate = fit.mean["sources"].values
            order = linear_sum_assignment(-np.corrcoef(estimate, sources)[:3, 3:])[1]
            gains = (estimate**2).sum(1) / (estimate * sources[order]).sum(1)
            sources = sources[order] * gains[:, None]
            mixing = mixing[:, order] / gains
            is_peak = sources > 0.1 * sources.max(1, keepdims=True)
            coverages.append(
                [
                    [
                        measure_coverage(draws, "sources", sources, is_peak),
                        measure_coverage(draws, "sources", sources, is_peak, 0.5),
                        measure_coverage(draws, "mixing", mixing),
                    ]
                    for draws in (fit, fit.ensemble)
                ]
            )
        for kind, (peaks_90, peaks_50, mixing_90) in zip(INTERVAL_KINDS, np.mean(coverages, 0)):
            case = f"spectra at {noise:.0%}, {kind}"
            print_figures(case, peaks_90=peaks_90, peaks_50=peaks_50, mixing_90=mixing_90)


def simulate_blurred_drawing(shape, seed, size):
    rng = np.random.default_rng(seed)
    scene, kernel = simulate.drawing(rng, size), create_kernel(shape, rng.uniform(0, 3))
    return simulate.blurred(scene, kernel, 0.01, seed), scene, kernel


def measure_drawing_coverage(fit, scene, kernel):
    """The truth is first shifted to match the fit. Entries above 10% of the peak are counted."""
    correlation = signal.correlate(fit.mean["kernels"][0], kernel)
    shift = np.subtract(np.unravel_index(correlation.argmax(), correlation.shape), 8)
    truths = {
        "sources": np.roll(scene, -shift, (0, 1))[None],
        "kernels": np.roll(kernel, shift, (0, 1))[None],
    }
    return [
        measure_coverage(fit, name, truth, truth > 0.1 * truth.max())
        for name, truth in truths.items()
    ]


def measure_blind_deconvolution_coverage(options):
    for shape in KERNEL_SHAPES:
        coverages = []
        for seed in get_seeds(options, 5):
            y, scene, kernel = simulate_blurred_drawing(shape, seed, 64)
            fit = ppf.deconvolve(y, kernel_size=9)
            coverages.append(measure_drawing_coverage(fit, scene, kernel))
        strokes_90, kernel_90 = np.mean(coverages, 0)
        print_figures(f"blind drawings, {shape}", strokes_90=strokes_90, kernel_90=kernel_90)


def measure_deconvolution_spread(options):
    """The median ratio of standard deviations to NUTS's, over entries above 10% of the peak."""
    settings = {"num_chains": 1, "num_warmup": 100, "num_samples": 100, "max_tree_depth": 9}
    for shape in ("ring", "gaussian"):
        y = simulate_blurred_drawing(shape, options.seed, 48)[0]
        fit = ppf.deconvolve(y, kernel_size=9)
        peer = ppf.deconvolve(y, kernel_size=9, method="nuts", **settings)
        ratios = {}
        for name in ("sources", "kernels"):
            is_large = fit.mean[name].values > 0.1 * fit.mean[name].values.max()
            ratios[name] = np.median(fit.sd[name].values[is_large] / peer.sd[name].values[is_large])
        print_figures(f"blind drawing, {shape}", **ratios)


def measure_photograph_coverage(options):
    kernel = simulate.stars(0).kernels
    coverages = []
    for seed, name in zip(get_seeds(options), ("camera", "astronaut", "coins", "grass")):
        scene = crop_photograph(name, seed, 104)
        y = simulate.blurred(scene, kernel, 0.01, seed)[4:-4, 4:-4]
        fit = ppf.deconvolve(y, kernel=kernel, prior="photo")
        coverages.append(measure_coverage(fit, "sources", scene[None, 4:-4, 4:-4]))
    print_figures(
        "photographs, known kernel",
        pixels_90=np.mean(coverages),
        minimum=min(coverages),
        maximum=max(coverages),
    )


def measure_fusion_coverage(options):
    coverages = []
    for seed in get_seeds(options, 4):
        image = crop_photograph("astronaut", seed, 66)
        y, true_signal, kernels = simulate.sensed(image, simulate.edge_filters(), 0.02, seed)
        fit = ppf.fuse(y, kernel_size=3)
        truths = {"signal": stats.zscore(true_signal, None), "kernels": kernels * true_signal.std()}
        coverages.append(
            [
                [measure_coverage(draws, name, truth) for name, truth in truths.items()]
                for draws in (fit, fit.ensemble)
            ]
        )
    for kind, (signal_90, kernel_90) in zip(INTERVAL_KINDS, np.mean(coverages, 0)):
        print_figures(f"fused images, {kind}", signal_90=signal_90, kernel_90=kernel_90)


def measure_sampling_cost(options):
    """NUTS starts at the fit. Both samplers are timed after compilation, and NUTS after warm-up."""
    y = simulate.spectra(options.seed, num_bins=200, noise=0.05).y
    ppf.separate(y).interval("mixing")
    fit = ppf.separate(y)
    mixing_draws, seconds = time_call(lambda: fit.draws.samples["mixing"])

    num_draws = 300
    model = handlers.substitute(fit.model, fit.params)
    kernel = NUTS(model, init_strategy=init_to_value(values=fit.site_means))
    mcmc = MCMC(kernel, num_warmup=300, num_samples=num_draws, progress_bar=False)
    mcmc.warmup(jax.random.key(0))
    mcmc.run(jax.random.key(1))

    def sample_chain():
        mcmc.run(jax.random.key(2))
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    chains, nuts_seconds = time_call(sample_chain)
    sites = iterate_draws(chains | {"diverging": np.zeros((1, num_draws))}, fit.site_means)
    nuts_mixing_draws = Draws.from_sites(fit.problem, sites, fit.site_means).samples["mixing"]
    print_figures(
        "effective draws per second",
        ppfusion=float(az.ess(mixing_draws).median()) / seconds,
        nuts=float(az.ess(nuts_mixing_draws).median()) / nuts_seconds,
    )


def select_by_elbo(y, **alternatives):
    """Return the value of the one option in `alternatives` that has the highest ELBO."""
    table = ppf.compare(ppf.models.separation, y, num_sources=3, num_restarts=1, **alternatives)
    return table["elbo"].idxmax().item()


def measure_model_selection(options):
    noise_matches, prior_matches = [], []
    for seed in get_seeds(options, 3):
        rng = np.random.default_rng(seed)
        y, _, mixing = simulate.spectra(seed, noise=0)
        white_noise = rng.normal(size=y.shape)
        noises = {
            "gaussian": white_noise,
            "channel": white_noise * rng.lognormal(0, 0.7, (30, 1)),
            "student_t": rng.standard_t(3, y.shape),
        }
        for name, noise in noises.items():
            selected = select_by_elbo(y + 0.03 * y.std() * noise, noise=list(noises))
            noise_matches.append(selected == name)

        normal = rng.normal(size=(3, 300))
        sources_by_prior = {
            "half_normal": np.abs(normal),
            "sparse": rng.exponential(size=(3, 300)) * (normal > 0.5),
            "normal": normal,
        }
        for name, sources in sources_by_prior.items():
            mixtures = mixing @ sources + 0.02 * white_noise
            prior_matches.append(select_by_elbo(mixtures, prior=list(sources_by_prior)) == name)
    print_figures(
        "the true model is selected", noise=np.mean(noise_matches), prior=np.mean(prior_matches)
    )


if __name__ == "__main__":
    run_benchmark(
        __doc__,
        (
            measure_spectra_coverage,
            measure_blind_deconvolution_coverage,
            measure_deconvolution_spread,
            measure_photograph_coverage,
            measure_fusion_coverage,
            measure_sampling_cost,
            measure_model_selection,
        ),
    )
