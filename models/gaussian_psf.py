"""Deconvolution of one image by a Gaussian point spread function of unknown width."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from ppfusion.models import observe_noisy
from ppfusion.operators import blur
from ppfusion.priors import HalfLaplace, LaplaceMixture

# Most pixels are near zero and a few are bright, for an image of unit scale.
SPARSE_PRIOR = LaplaceMixture((0.8, 0.2), (0.1, 2.0))


def model(y, *, kernel_size=9):
    """`y` has shape (1, row, column). The site `width` is the standard deviation in pixels."""
    width = numpyro.sample("width", dist.LogNormal(jnp.log(kernel_size / 7), 0.5))
    profile = jnp.exp(-0.5 * ((jnp.arange(kernel_size) - kernel_size // 2) / width) ** 2)
    kernel = jnp.outer(profile, profile) / profile.sum() ** 2
    kernels = numpyro.deterministic("kernels", kernel[None])

    # Pixels outside the frame also contribute to the image.
    padded_shape = [size + kernel_size - 1 for size in y.shape[1:]]
    source_prior = SPARSE_PRIOR("sources").expand((1, *padded_shape))
    sources = numpyro.sample("sources", source_prior.to_event())
    mixing = numpyro.sample("mixing", HalfLaplace()("mixing").expand((1, 1)).to_event())
    background_prior = dist.Normal(0, 10 * jnp.nanstd(y)).expand((1,))
    background = numpyro.sample("background", background_prior.to_event())
    observe_noisy(mixing * blur(sources, kernels, 2) + background, y)
