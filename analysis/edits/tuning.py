"""The edits that were used while the method was developed."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.nn import softplus

from analysis.edits import data
from analysis.edits.data import FILTER_ORDER, SOURCE_COUNT, TAP_COUNT, Edit
from analysis.edits.parts import (
    observe_counts,
    observe_gaussian,
    sample_array,
    sample_drives,
    sample_mixtures,
    sample_response,
    sample_scene,
    sample_signal,
)
from ppfusion.operators import blur
from ppfusion.priors import HalfLaplace, LaplaceMixture


def sample_weights(y):
    return sample_array("weights", dist.HalfNormal(1.0), len(y), SOURCE_COUNT)


def gamma_sources(y):
    spectra = sample_array("spectra", dist.Gamma(0.3, 3.0), SOURCE_COUNT, y.shape[1])
    observe_gaussian(sample_weights(y) @ spectra, y)


def renamed_sites(y):
    weights = sample_array("w", HalfLaplace()("w"), len(y), SOURCE_COUNT)
    spectra = sample_array("x", LaplaceMixture()("x"), y.shape[1], SOURCE_COUNT)
    observe_gaussian(weights @ spectra.T, y, dist.Exponential(1.0))


def horseshoe_sources(y):
    shape = SOURCE_COUNT, y.shape[1]
    global_scale = numpyro.sample("global_scale", dist.HalfCauchy(0.1))
    local_scale = sample_array("local_scale", dist.HalfCauchy(1.0), *shape)
    spectra = global_scale * local_scale * sample_array("z", dist.HalfNormal(1.0), *shape)
    observe_gaussian(sample_weights(y) @ spectra, y)


def gaussian_process_sources(y):
    bins = jnp.arange(y.shape[1])
    covariance = 4 * jnp.exp(-0.5 * ((bins[:, None] - bins) / 1.5) ** 2)
    factor = jnp.linalg.cholesky(covariance + 1e-3 * jnp.eye(len(bins)))
    z = sample_array("z", dist.Normal(), SOURCE_COUNT, len(bins))
    observe_gaussian(sample_weights(y) @ jnp.exp(z @ factor.T - 4), y)


def dirichlet_weights(y):
    weights = sample_array("weights", dist.Dirichlet(jnp.ones(SOURCE_COUNT)), len(y))
    spectra = sample_array("spectra", LaplaceMixture()("spectra"), SOURCE_COUNT, y.shape[1])
    observe_gaussian(weights @ spectra, y)


def student_t_noise(y):
    spectra = sample_array("spectra", LaplaceMixture()("spectra"), SOURCE_COUNT, y.shape[1])
    mean = numpyro.deterministic("prediction", sample_weights(y) @ spectra)
    df = numpyro.sample("df", dist.Gamma(2, 0.1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.StudentT(df, mean, sigma), obs=y)


def poisson_counts(y):
    spectra = sample_array("spectra", dist.Exponential(0.1), SOURCE_COUNT, y.shape[1])
    rate = sample_weights(y) @ spectra + numpyro.sample("dark", dist.Exponential(1.0))
    observe_counts(rate, y)


def gamma_scene(y):
    scene = sample_scene(y, dist.Gamma(0.1, 0.5), "scene")
    kernel = sample_array("kernel", dist.Exponential(7.0), 1, TAP_COUNT)
    gain = numpyro.sample("gain", dist.LogNormal(0, 0.3))
    level = numpyro.sample("level", dist.Normal(0, 3))
    observe_gaussian(gain * blur(scene, kernel, 1) + level, y)


def dirichlet_kernel(y):
    scene = sample_array("scene", LaplaceMixture()("scene"), *(n + 4 for n in y.shape[1:]))
    kernel = numpyro.sample("kernel", dist.Dirichlet(jnp.ones(25))).reshape(5, 5)
    observe_gaussian(blur(scene, kernel, 2)[None], y)


def laplace_taps(y):
    signal = sample_signal(y, dist.Normal())
    observe_gaussian(sample_response(sample_drives(signal, len(y), dist.Laplace(0, 0.5))), y)


def arctan_response(y):
    signal = sample_signal(y, dist.StudentT(5))
    observe_gaussian(sample_response(sample_drives(signal, len(y)), jnp.arctan), y)


def lognormal_sources(y):
    mixtures = sample_mixtures(y, dist.Exponential(1.0), dist.LogNormal(-3, 2))
    observe_gaussian(mixtures, y, dist.LogNormal(-2, 2))


def beta_weights(y):
    with numpyro.plate("component", SOURCE_COUNT, dim=-1), numpyro.plate("sample", len(y), dim=-2):
        weights = numpyro.sample("a", dist.Beta(1, 2))
    spectra = sample_array("s", dist.HalfCauchy(0.3), SOURCE_COUNT, y.shape[1])
    observe_gaussian(weights @ spectra, y)


def relevance_priors(y):
    scales = sample_array("scales", dist.HalfNormal(1.0), SOURCE_COUNT)
    mixtures = sample_mixtures(y, dist.HalfNormal(scales), dist.Exponential(5.0))
    observe_gaussian(mixtures, y)


def random_walk_sources(y):
    weights = sample_array("a", dist.HalfNormal(1.0), len(y), SOURCE_COUNT)
    walk = sample_array("walk", dist.GaussianRandomWalk(0.7, y.shape[1]), SOURCE_COUNT)
    observe_gaussian(weights @ softplus(walk - 4), y)


def sloping_baseline(y):
    mixtures = sample_mixtures(y, dist.HalfNormal(1.0), dist.Exponential(3.0))
    slopes = sample_array("slopes", dist.Normal(0, 0.1), len(y), 2)
    observe_gaussian(mixtures + slopes @ jnp.vander(jnp.linspace(-1, 1, y.shape[1]), 2).T, y)


def noise_by_channel(y):
    mixtures = sample_mixtures(y, dist.Uniform(0, 1), dist.HalfNormal(1.0))
    observe_gaussian(mixtures, y, dist.LogNormal(-4, 1).expand((len(y), 1)).to_event())


def half_cauchy_scene(y):
    scene = sample_array("x", dist.HalfCauchy(0.01), y.shape[1] + TAP_COUNT - 1)
    kernels = sample_array("psf", dist.HalfNormal(0.3), len(y), TAP_COUNT)
    levels = sample_array("levels", dist.Normal(), len(y), 1)
    observe_gaussian(blur(scene[None], kernels, 1) + levels, y)


def gaussian_kernel(y):
    widths = sample_array("widths", dist.LogNormal(0, 0.5), 2, 1)
    profiles = jnp.exp(-0.5 * (jnp.arange(-2, 3) / widths) ** 2)
    kernel = jnp.outer(*(profiles / profiles.sum(1, keepdims=True)))
    scene = sample_array("x", dist.Gamma(0.2, 1.0), *(size + 4 for size in y.shape[1:]))
    observe_gaussian(blur(scene, kernel, 2)[None], y)


def blurred_counts(y):
    scene = sample_scene(y, dist.LogNormal(0, 2.5))
    kernel = sample_array("psf", dist.Dirichlet(jnp.ones(TAP_COUNT)), 1)
    rate = blur(scene, kernel, 1) + numpyro.sample("dark", dist.Gamma(2, 0.3))
    observe_counts(rate, y)


def random_walk_signal(y):
    signal = numpyro.sample("x", dist.GaussianRandomWalk(0.6, y.shape[1] + FILTER_ORDER - 1))
    observe_gaussian(sample_response(sample_drives(signal, len(y))), y)


def robust_sensors(y):
    signal = sample_signal(y, dist.Normal())
    mean = numpyro.deterministic("prediction", sample_response(sample_drives(signal, len(y))))
    sigma = sample_array("sigma", dist.HalfNormal(0.3), len(y), 1)
    numpyro.sample("y", dist.StudentT(3, mean, sigma), obs=y)


EDITS = [
    Edit(gamma_sources, data.create_spectra, "prior"),
    Edit(renamed_sites, data.create_spectra, "prior"),
    Edit(horseshoe_sources, data.create_spectra, "other"),
    Edit(gaussian_process_sources, data.create_spectra, "other"),
    Edit(dirichlet_weights, data.create_spectra, "other"),
    Edit(student_t_noise, data.create_spiky_spectra, "other"),
    Edit(poisson_counts, data.create_counts, "other"),
    Edit(gamma_scene, data.create_lines, "prior"),
    Edit(dirichlet_kernel, data.create_stars, "other"),
    Edit(laplace_taps, data.create_tracks, "prior"),
    Edit(arctan_response, lambda: data.create_tracks(curve=jnp.arctan), "other"),
    Edit(lognormal_sources, data.create_drawings, "prior"),
    Edit(beta_weights, data.create_bands, "prior"),
    Edit(relevance_priors, data.create_drawings, "prior"),
    Edit(random_walk_sources, data.create_bands, "other"),
    Edit(sloping_baseline, data.create_sloping_bands, "other"),
    Edit(noise_by_channel, data.create_unevenly_noisy_bands, "other"),
    Edit(half_cauchy_scene, lambda: data.create_lines(3, channel_count=2), "prior"),
    Edit(gaussian_kernel, lambda: data.create_stars(2), "other"),
    Edit(blurred_counts, data.create_line_counts, "other"),
    Edit(random_walk_signal, lambda: data.create_tracks(5), "prior"),
    Edit(robust_sensors, data.create_spiky_tracks, "other"),
]
