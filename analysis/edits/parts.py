"""Statements that many edits share."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from analysis.edits.data import FILTER_ORDER, SOURCE_COUNT, TAP_COUNT
from ppfusion.operators import blur


def sample_array(name, prior, *shape):
    return numpyro.sample(name, prior.expand(shape).to_event())


def sample_mixtures(y, weight_prior, source_prior, names=("a", "s")):
    """Declare the weights and the sources under those site `names`, and return their product."""
    weights = sample_array(names[0], weight_prior, len(y), SOURCE_COUNT)
    return weights @ sample_array(names[1], source_prior, SOURCE_COUNT, y.shape[1])


def sample_scene(y, prior, name="x"):
    return sample_array(name, prior, 1, y.shape[1] + TAP_COUNT - 1)


def sample_signal(y, prior):
    return sample_array("x", prior, y.shape[1] + FILTER_ORDER - 1)


def observe_counts(rate, y):
    numpyro.sample("y", dist.Poisson(numpyro.deterministic("prediction", rate)), obs=y)


def observe_gaussian(mean, y, noise_prior=None):
    sigma = numpyro.sample("sigma", noise_prior or dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("prediction", mean), sigma), obs=y)


def sample_drives(signal, channel_count, tap_prior=None):
    taps = sample_array("taps", tap_prior or dist.Normal(), channel_count, FILTER_ORDER)
    return blur(jnp.asarray(signal)[None], taps, 1)


def sample_response(drives, curve=jnp.tanh):
    gain = sample_array("gain", dist.Normal(0, 3), len(drives), 1)
    return gain * curve(drives + sample_array("bias", dist.Normal(), len(drives), 1))
