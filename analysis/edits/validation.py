"""Edits that were written after the method was finished, on other data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import sigmoid, softmax

from analysis.edits import data
from analysis.edits.data import SOURCE_COUNT, TAP_COUNT, Edit
from analysis.edits.parts import (
    observe_gaussian,
    sample_array,
    sample_drives,
    sample_mixtures,
    sample_response,
    sample_scene,
    sample_signal,
)
from ppfusion.operators import blur


def create_overdispersed_counts():
    clean = 200 * data.create_spectra(12)[1] + 2
    rng = np.random.default_rng(0)
    return rng.poisson(clean * rng.gamma(50, 1 / 50, clean.shape)), clean


def create_saturated_spectra():
    return data.add_noise(-np.expm1(-2 * data.create_spectra(13)[1]))


def weibull_sources(y):
    mixtures = sample_mixtures(y, dist.HalfNormal(2.0), dist.Weibull(0.05, 0.5), ("w", "x"))
    observe_gaussian(mixtures, y, dist.HalfCauchy(0.1))


def hierarchical_gamma_sources(y):
    weights = sample_array("w", dist.Exponential(1.0), len(y), SOURCE_COUNT)
    concentration = numpyro.sample("concentration", dist.Uniform(0.15, 2.0))
    rates = sample_array("rates", dist.LogNormal(1, 1), SOURCE_COUNT, 1)
    spectra = sample_array("x", dist.Gamma(concentration, rates), SOURCE_COUNT, y.shape[1])
    observe_gaussian(weights @ spectra, y)


def matern_sources(y):
    distances = jnp.abs(jnp.arange(y.shape[1])[:, None] - jnp.arange(y.shape[1])) / 8
    covariance = 4 * (1 + distances) * jnp.exp(-distances) + 1e-3 * jnp.eye(y.shape[1])
    prior = dist.MultivariateNormal(jnp.full(y.shape[1], -3.0), covariance)
    weights = sample_array("w", dist.LogNormal(-1, 1), len(y), SOURCE_COUNT)
    observe_gaussian(weights @ jnp.exp(sample_array("log_x", prior, SOURCE_COUNT)), y)


def softmax_weights(y):
    logits = sample_array("logits", dist.Normal(0, 1.5), len(y), SOURCE_COUNT)
    spectra = sample_array("x", dist.HalfNormal(0.5), SOURCE_COUNT, y.shape[1])
    observe_gaussian(softmax(logits) @ spectra, y)


def negative_binomial_counts(y):
    mixtures = sample_mixtures(y, dist.Gamma(2.0, 2.0), dist.Gamma(0.3, 0.02), ("w", "x"))
    mean = mixtures + numpyro.sample("dark", dist.HalfNormal(5.0))
    concentration = numpyro.sample("concentration", dist.LogNormal(3, 1))
    likelihood = dist.NegativeBinomial2(numpyro.deterministic("prediction", mean), concentration)
    numpyro.sample("y", likelihood, obs=y)


def saturating_detector(y):
    weights = sample_array("w", dist.HalfNormal(1.0), len(y), SOURCE_COUNT)
    spectra = sample_array("x", dist.Exponential(3.0), SOURCE_COUNT, y.shape[1])
    capacity = numpyro.sample("capacity", dist.LogNormal(0, 0.5))
    observe_gaussian(-capacity * jnp.expm1(-weights @ spectra / capacity), y)


def lognormal_scene(y):
    scene = sample_scene(y, dist.LogNormal(-5, 3))
    kernel = sample_array("psf", dist.Gamma(2.0, 14.0), 1, TAP_COUNT)
    observe_gaussian(blur(scene, kernel, 1) + numpyro.sample("level", dist.Normal()), y)


def laplace_noise_scene(y):
    scene = sample_scene(y, dist.Gamma(0.15, 0.7))
    kernel = softmax(sample_array("logits", dist.Normal(), 1, TAP_COUNT))
    mean = blur(scene, kernel, 1) + numpyro.sample("level", dist.Normal())
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Laplace(numpyro.deterministic("prediction", mean), scale), obs=y)


def logistic_signal(y):
    signal = sample_signal(y, dist.Logistic(0, 0.6))
    observe_gaussian(sample_response(sample_drives(signal, len(y), dist.StudentT(4, 0, 0.5))), y)


def autoregressive_signal(y):
    signal = sample_array("x", dist.ImproperUniform(dist.constraints.real, (), ()), y.shape[1] + 2)
    memory = numpyro.sample("memory", dist.Beta(2, 2))
    innovations = signal - memory * jnp.concatenate([jnp.zeros(1), signal[:-1]])
    numpyro.factor("dynamics", dist.Normal(0, 0.6).log_prob(innovations).sum())
    drives = sample_drives(signal, len(y))
    observe_gaussian(sample_response(drives, lambda drive: 2 * sigmoid(2 * drive) - 1), y)


EDITS = [
    Edit(weibull_sources, lambda: data.create_spectra(10), "prior"),
    Edit(hierarchical_gamma_sources, lambda: data.create_spectra(11), "prior"),
    Edit(matern_sources, lambda: data.create_bands(9), "other"),
    Edit(softmax_weights, lambda: data.create_bands(10), "other"),
    Edit(negative_binomial_counts, create_overdispersed_counts, "other"),
    Edit(saturating_detector, create_saturated_spectra, "other"),
    Edit(lognormal_scene, lambda: data.create_lines(8), "prior"),
    Edit(laplace_noise_scene, lambda: data.create_lines(9), "other"),
    Edit(logistic_signal, lambda: data.create_tracks(7), "prior"),
    Edit(autoregressive_signal, lambda: data.create_tracks(8), "other"),
]
