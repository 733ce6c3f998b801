"""`log_evidence` against brute force on each stock model, and bounds under NumPyro's priors."""

import time

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.infer import Trace_ELBO
from scipy.special import softmax

import ppfusion as ppf
from analysis.brute_force import integrate_evidence
from analysis.harness import get_seeds, print_figures, run_benchmark


def print_errors(case, fits, gaussian_sites):
    """Print each fit's error in nats, and the worst ratio between the two sets of probabilities."""
    exact, exact_errors = np.transpose([integrate_evidence(fit, gaussian_sites) for fit in fits])
    estimates, errors = np.transpose([fit.log_evidence() for fit in fits])
    print_figures(
        case,
        elbo_error=np.round([fit.elbo for fit in fits] - exact, 2),
        log_evidence_error=np.round(estimates - exact, 2),
        reported_standard_error=np.round(errors, 2),
        oracle_standard_error=np.round(exact_errors, 2),
        worst_probability_ratio=np.exp(np.abs(np.log(softmax(estimates) / softmax(exact))).max()),
    )


def separation(options):
    for seed in get_seeds(options, 10):
        rng = np.random.default_rng(seed)
        mixing = np.array([[1.5, 0.1], [0.8, 0.8], [0.1, 1.5]])
        y = mixing @ rng.normal(size=(2, 10)) + 0.4 * rng.normal(size=(3, 10))
        settings = {"prior": "normal", "noise": 0.4, "baseline": "none"}
        fits = [ppf.separate(y, num_sources=count, **settings) for count in (1, 2, 3)]
        print_errors("separation, 1 to 3 sources", fits, {"sources"})


def deconvolution(options):
    for seed in get_seeds(options, 10):
        rng = np.random.default_rng(seed)
        y = np.convolve(rng.normal(size=26), [0.3, 1, 0.3], "valid") + 0.3 * rng.normal(size=24)
        fits = [ppf.deconvolve(y, kernel_size=size, prior="normal", noise=0.3) for size in (3, 5)]
        print_errors("deconvolution, 3 or 5 taps", fits, {"sources", "background"})


def fusion(options):
    for seed in get_seeds(options, 10):
        rng = np.random.default_rng(seed)
        y = np.outer([1, 0.7, 1.3], rng.normal(size=24)) + 0.4 * rng.normal(size=(3, 24))
        fits = [ppf.fuse(y, kernel_size=size, response="linear") for size in (1, 2)]
        print_errors("fusion, 1 or 2 taps", fits, {"signal", "response"})


def scalar_priors(options):
    """The fast method under NumPyro's distributions, and its ELBO against `Trace_ELBO`."""
    y, sources, mixing = ppf.simulate.spectra(options.seed, 3, 20, 100)
    clean = mixing @ sources
    priors = dist.Gamma(0.3, 3.0), dist.LogNormal(-3.0, 2.0), dist.HalfCauchy(0.05)
    for prior in ("sparse", *priors, dist.Uniform(0.0, 2.0), dist.StudentT(2.0, 0.0, 0.05)):
        settings = {"num_sources": 3, "prior": prior, "noise": "gaussian", "baseline": "none"}
        ppf.separate(y, **settings)
        start = time.process_time()
        fit = ppf.separate(y, **settings)
        cpu_seconds = time.process_time() - start

        def sample_elbo(key, fit=fit):
            return -Trace_ELBO().loss(key, fit.params, fit.model, fit.guide)

        elbos = jax.lax.map(sample_elbo, jax.random.split(jax.random.key(0), 400))
        print_figures(
            fit.prior,
            converged=fit.converged,
            cpu_seconds=cpu_seconds,
            elbo=fit.elbo,
            gap_to_numpyro=fit.elbo - float(elbos.mean()),
            standard_error=float(elbos.std()) / np.sqrt(len(elbos)),
            prediction_error_in_noise_sds=np.std(fit.predict().values - clean) / np.std(y - clean),
        )


if __name__ == "__main__":
    run_benchmark(__doc__, [separation, deconvolution, fusion, scalar_priors])
