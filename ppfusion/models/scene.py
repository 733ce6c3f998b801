"""The terms of a non-negative scene, and parametric kernels, for data of unit scale.

Functions with an argument `xp` take NumPy or `jax.numpy`, so that solvers share their definitions.
"""

import string
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpy.typing import DTypeLike
from numpyro.distributions import constraints

from ppfusion.distributions import Stationary
from ppfusion.operators import ConvolutionGrid, PeriodicGrid

INTERPOLATION_RADIUS = 5
"""A point spreads over twice this many pixels, which shifts a well-sampled kernel to 0.1%."""


def compute_interpolation_weights(distance: Any, xp: Any = np) -> Any:
    """Return the windowed sinc that a point of unit flux gives a pixel at `distance`."""
    window = xp.cos(np.pi / 2 * xp.clip(distance / INTERPOLATION_RADIUS, -1, 1)) ** 3
    return xp.sinc(distance) * window


def sample_points(
    count: int, planes: tuple[int, ...], grid: ConvolutionGrid
) -> Float[Array, "*scene"]:
    """Declare `point_flux` (point, *planes) and `point_position` (point, axis); return their image.

    Positions are continuous, in pixels of the frame. The image is band-limited, so that blurring
    it shifts the kernel by a fraction of a pixel without widening it.
    """
    median = numpyro.param("points.median", 1.0, constraint=constraints.positive)
    log_sd = numpyro.param("points.log_sd", 1.0, constraint=constraints.positive)
    flux_prior = dist.LogNormal(jnp.log(median), log_sd).expand((count, *planes))
    flux = numpyro.sample("point_flux", flux_prior.to_event())
    extent = np.array(grid.grid, np.float32)
    position_prior = dist.Normal(extent / 2, extent / 2).expand((count, len(extent)))
    position = jnp.asarray(numpyro.sample("point_position", position_prior.to_event()))
    weights = [
        compute_interpolation_weights(jnp.arange(size) - margin - position[:, axis, None], jnp)
        for axis, (size, (margin, _)) in enumerate(zip(grid.scene, grid.margins))
    ]
    axes = string.ascii_uppercase[: len(extent)]
    return jnp.einsum(f"n...,{','.join('n' + axis for axis in axes)}->...{axes}", flux, *weights)


def create_roughness_spectra(shape: tuple[int, ...]) -> Float[np.ndarray, "term *frequency"]:
    """Return the terms of the smooth field's spectral precision: 1, then one for each axis.

    Each axis's term is its squared first difference, and its share of the squared Laplacian.
    """
    frequencies = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    differences = [2 - 2 * np.cos(2 * np.pi * f) for f in np.meshgrid(*frequencies, indexing="ij")]
    laplacian = np.sum(differences, 0)
    terms = [difference * (1 + laplacian) for difference in differences]
    return np.array([np.ones_like(laplacian), *terms], np.float32)


def sample_smooth_field(
    num_sources: int,
    planes: tuple[int, ...],
    grid: ConvolutionGrid,
    period: tuple[int, ...] | None = None,
) -> Float[Array, "source *scene"]:
    """Declare a stationary Gaussian field `smooth_root_<source>` for each source; return squares.

    A square is non-negative, and varies most where it is bright, as fluorescence and ink do.
    `smooth.precisions`, shape (source, term), weights `create_roughness_spectra`. The fields
    repeat with that `period`, which by default exceeds the scene.
    """
    period = tuple(period or grid.shape)
    spectra = create_roughness_spectra(period)
    precisions = numpyro.param(
        "smooth.precisions", jnp.ones((num_sources, len(spectra))), constraint=constraints.positive
    )
    roots = []
    for source in range(num_sources):
        log_gain = -jnp.log(jnp.tensordot(jnp.asarray(precisions)[source], spectra, 1)) / 2
        cepstrum = PeriodicGrid(period).extract_kernels(log_gain, period)
        prior = Stationary(jnp.zeros((*planes, *period)), 1.0, cepstrum)
        roots.append(jnp.asarray(numpyro.sample(f"smooth_root_{source}", prior)))
    padding = [(0, max(size - length, 0)) for size, length in zip(grid.scene, period)]
    squares = jnp.pad(jnp.stack(roots) ** 2, [(0, 0)] * (1 + len(planes)) + padding, "wrap")
    return squares[grid.get_corner_index(grid.scene)]


def get_shape_prior(form: str, taps: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations of a parametric kernel's parameters.

    They are a centre and a log width for each axis, a shear for each pair of axes, and Moffat's
    log beta.
    """
    axis_count = len(taps)
    parameters = [(0.0, width / 4) for width in taps] + [(0.5, 1.0)] * axis_count
    parameters += [(0.0, 0.5)] * (axis_count * (axis_count - 1) // 2)
    parameters += [(1.2, 1.0)] if form == "moffat" else []
    loc, scale = np.array(parameters, np.float32).T
    return loc, scale


def build_parametric_kernels(form: str, shapes: Any, taps: tuple[int, ...], xp: Any = np) -> Any:
    """Return (channel, *taps) kernels that sum to 1, from (channel, parameter) `shapes`.

    The first channel's centre is 0, which fixes the position of the scene.
    """
    axis_count = len(taps)
    columns = iter(xp.reshape(shapes.T, (*shapes.T.shape, *[1] * axis_count)))
    has_centre = (np.arange(len(shapes)) > 0).reshape(-1, *[1] * axis_count)
    offsets = [
        (index - width // 2).astype(np.float32) - next(columns) * has_centre
        for index, width in zip(np.indices(taps, sparse=True), taps)
    ]
    log_widths = [next(columns) for _ in taps]
    squared_radius = 0.0
    for axis, offset in enumerate(offsets):
        sheared = offset + sum(next(columns) * earlier for earlier in offsets[:axis])
        squared_radius = squared_radius + (sheared * xp.exp(-log_widths[axis])) ** 2
    exponent = squared_radius / 2
    if form == "moffat":
        beta = xp.exp(next(columns))
        exponent = beta * xp.log1p(exponent / beta)
    axes = tuple(range(1, axis_count + 1))
    kernels = xp.exp(xp.min(exponent, axes, keepdims=True) - exponent)
    return kernels / kernels.sum(axes, keepdims=True)


def sample_parametric_kernels(
    form: str, num_channels: int, taps: tuple[int, ...]
) -> Float[Array, "channel *taps"]:
    """Declare `kernel_shape`, shape (channel, parameter), and return the kernels of that `form`."""
    loc, scale = get_shape_prior(form, taps)
    prior = dist.Normal(loc, scale).expand((num_channels, len(loc)))
    shapes = numpyro.sample("kernel_shape", prior.to_event())
    return jnp.asarray(build_parametric_kernels(form, shapes, taps, jnp))


def create_polynomial_basis(
    axes: Sequence[int | np.ndarray], degree: int, dtype: DTypeLike = np.float32
) -> Float[np.ndarray, "term *grid"]:
    """Return Legendre polynomials up to that total degree. The first is constant.

    Each of `axes` is a length, or an array of coordinates.
    """
    bases = []
    for axis in axes:
        coordinates = np.asarray(axis) if np.ndim(axis) else np.arange(int(axis))
        normalized = np.interp(coordinates, (coordinates.min(), coordinates.max()), (-1, 1))
        bases.append(np.polynomial.legendre.legvander(normalized, degree).T.astype(dtype))
    terms = [
        reduce(np.multiply.outer, [basis[index] for basis, index in zip(bases, degrees)])
        for degrees in np.ndindex((degree + 1,) * len(bases))
        if sum(degrees) <= degree
    ]
    return np.array(terms)
