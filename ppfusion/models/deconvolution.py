"""Blind deconvolution: section 3 of Miskin & MacKay, and its form for photographs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Bool

from ppfusion.models.noise import observe_noisy
from ppfusion.models.scene import (
    create_polynomial_basis,
    sample_parametric_kernels,
    sample_points,
    sample_smooth_field,
)
from ppfusion.noise import NoiseModel
from ppfusion.operators import ConvolutionGrid, blur
from ppfusion.priors import HalfLaplace, LaplaceMixture, NormalMixture, Prior

# The prior of the background, which is weak for data of unit scale.
BACKGROUND_SD = 10.0
# The prior of a sparse scene of unit scale: most pixels are near zero, and a few are bright.
INK = LaplaceMixture((0.8, 0.2), (0.1, 2.0))
# The prior of a photograph's differences at unit scale: flat regions, texture and edges.
EDGES = NormalMixture((0.5, 0.35, 0.15), (0.1, 0.8, 4.0), mirrored=True)


def deconvolution(
    y: ArrayLike | None = None,
    *,
    kernel_size: int | tuple[int, ...] = 9,
    num_sources: int = 1,
    shape: tuple[int, ...] | None = None,
    kernels: ArrayLike | None = None,
    clipped: Bool[np.ndarray, "channel *grid"] | None = None,
    zero_border: bool = False,
    background: bool = True,
    background_degree: int = 0,
    prior: Prior | None = INK,
    num_points: int = 0,
    smooth: bool = False,
    smooth_period: tuple[int, ...] | None = None,
    kernel_form: str = "free",
    mixing_prior: Prior = HalfLaplace(),
    kernel_prior: Prior = HalfLaplace(),
    noise: str | NoiseModel = "gaussian",
    noise_scale: Any = 1.0,
) -> None:
    """y[channel] = kernels[channel] convolved with a mixture of sources, plus background and noise.

    That is eq. 34, with e for `kernels`. A source is the sum of the terms that are switched on:
    the paper's independent pixels, points at continuous positions, and a smooth field.

    Args:
        y: Shape (channel, *grid), of about unit scale, NaN where missing. None simulates data.
        kernel_size: The kernel's width, or one for each axis. If a tuple has fewer axes than the
            grid, the grid's leading axes are planes, such as colours, that share the kernel.
        num_sources: The number of sources.
        shape: The shape of the data, if `y` is None.
        kernels: Known kernels, shape (channel, *taps). By default they are latent.
        clipped: The cells in which `y` is a lower bound.
        zero_border: Whether the sources are zero outside the frame, as in the paper. By default
            they extend past it by the kernel's width minus one.
        background: Whether each channel and plane has a constant offset.
        background_degree: The degree of a polynomial that is added to that offset.
        prior: The prior of the sources' independent pixels, or None to omit them.
        num_points: The number of points. They belong to the first source.
        smooth: Whether each source has a smooth, non-negative field.
        smooth_period: The field repeats with this shape. A period between the sizes of the frame
            and the scene saves the cells that only a large kernel's far wings reach.
        kernel_form: "free" for independent taps, "gaussian" or "moffat".
        mixing_prior: The prior of the mixing weights.
        kernel_prior: The prior of independent taps.
        noise: As for `observe_noisy`.
        noise_scale: As for `observe_noisy`.
    """
    num_channels, *grid = jnp.shape(y) if y is not None else shape or ()
    taps = (kernel_size,) * len(grid) if isinstance(kernel_size, int) else kernel_size
    if kernels is not None:
        taps = jnp.shape(kernels)[1:]
    planes = tuple(grid[: len(grid) - len(taps)])
    geometry = ConvolutionGrid(tuple(grid[len(planes) :]), tuple(taps))

    weight_prior = mixing_prior("mixing", num_sources)
    mixing = numpyro.sample("mixing", weight_prior.expand((num_channels, num_sources)).to_event())
    if kernels is None and kernel_form == "free":
        tap_prior = kernel_prior("kernels")
        kernels = numpyro.sample("kernels", tap_prior.expand((num_channels, *taps)).to_event())
    elif kernels is None:
        kernels = sample_parametric_kernels(kernel_form, num_channels, taps)

    sources = jnp.zeros((num_sources, *planes, *geometry.scene))
    if num_points:
        sources = sources.at[0].add(sample_points(num_points, planes, geometry))
    if smooth:
        sources += sample_smooth_field(num_sources, planes, geometry, smooth_period)
    if zero_border:
        sources = sources[geometry.interior_index]
    if prior is not None:
        sources += numpyro.sample("sources", prior("sources").expand(sources.shape).to_event())
    scene = jnp.tensordot(mixing, sources, 1)
    if zero_border:
        scene = jnp.pad(scene, [(0, 0)] * (1 + len(planes)) + geometry.margins)
    mean = blur(scene, jnp.expand_dims(kernels, range(1, 1 + len(planes))), len(taps))

    if background:
        level_prior = dist.Normal(0.0, BACKGROUND_SD).expand((num_channels, *planes))
        level = numpyro.sample("background", level_prior.to_event())
        mean += jnp.expand_dims(level, range(-len(taps), 0))
    if background_degree:
        basis = create_polynomial_basis(geometry.grid, background_degree)[1:]
        shape_prior = dist.Normal(0.0, BACKGROUND_SD).expand((num_channels, *planes, len(basis)))
        mean += jnp.tensordot(numpyro.sample("background_shape", shape_prior.to_event()), basis, 1)

    numpyro.deterministic("prediction", mean)
    observe_noisy(mean, y, noise, noise_scale, clipped)
