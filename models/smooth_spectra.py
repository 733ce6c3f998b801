"""Separation of spectra that are sparse lines convolved with a Gaussian of known width."""

import jax.numpy as jnp
import numpyro

from ppfusion.models import observe_noisy
from ppfusion.priors import HalfLaplace, LaplaceMixture


def model(y, *, num_sources, width=1.0):
    """`y` has shape (channel, bin). `width` is the line shape's standard deviation in bins."""
    num_channels, num_bins = y.shape
    mixing_prior = HalfLaplace()("mixing").expand((num_channels, num_sources))
    mixing = numpyro.sample("mixing", mixing_prior.to_event())
    source_prior = LaplaceMixture()("sources").expand((num_sources, num_bins))
    sources = numpyro.sample("sources", source_prior.to_event())

    bins = jnp.arange(num_bins)
    line_shapes = jnp.exp(-0.5 * ((bins[:, None] - bins) / width) ** 2)
    spectra = numpyro.deterministic("spectra", sources @ (line_shapes / line_shapes.sum(0)))
    observe_noisy(mixing @ spectra, y)
