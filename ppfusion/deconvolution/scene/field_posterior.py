"""The Gaussian posterior of a smooth field's root, with the kernels, gains and background.

Where the root is m, the data give it the precision h |K(f)|^2 at frequency f, with h = 4 m^2 times
the cells' weight. The covariance is taken to be stationary within a window of a few pixels, so its
log determinant is a sum over pixels of psi(h) = mean_f log(1 + h |K|^2 / Q) / 2, where Q is the
prior's precision. Since psi is concave in m^2 and in |K|^2, its tangent bounds it from above, and
L-BFGS minimizes that bound. The tangent in m^2 is what keeps empty regions dark.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ppfusion.deconvolution.scene.config import FIELD_CONFIG as CONFIG
from ppfusion.deconvolution.scene.state import KNOWN
from ppfusion.inference import lbfgs
from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.models.scene import build_parametric_kernels
from ppfusion.operators import PeriodicGrid, mix_sources


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FieldData:
    """The frames as (channel, plane, *period), and the constants of the model."""

    y: ArrayLeaf
    weight: ArrayLeaf
    clipped: ArrayLeaf
    support: ArrayLeaf
    basis: ArrayLeaf
    """(term, *period)"""
    roughness: ArrayLeaf
    """(term, *frequency)"""
    pooling: ArrayLeaf
    """The spectrum of the window in which the covariance is stationary."""
    mixing: ArrayLeaf
    known_kernels: ArrayLeaf | None
    """Folded into the period, so that kernels of any size share one compilation."""
    grid: PeriodicGrid = field(metadata={"static": True})
    taps: tuple[int, ...] = field(metadata={"static": True})
    """The shape of kernels that are fitted."""
    kernel_form: str = field(metadata={"static": True})


class Parameters(NamedTuple):
    root: ArrayLeaf
    background: ArrayLeaf
    log_gains: ArrayLeaf
    """Multiply `FieldData.mixing`, which keeps its signs."""
    kernels: ArrayLeaf
    """The square roots of free taps, the shapes of parametric kernels, or None if known."""


class Covariance(NamedTuple):
    """The local stationary covariance of each source. Arrays have a leading source axis."""

    precisions: Array
    """The weights of the terms of Q."""
    prior_spectrum: Array
    data_precision: Array
    """h at each pixel."""
    pixel_penalty: Array
    """The derivative of the sum of psi by m^2."""
    kernel_penalty: Array
    """Its derivative by |K|^2."""
    leverage: Array
    """The effective number of parameters at each pixel."""
    complexity: Array
    """The sum of psi, plus the prior's energy at the root."""


def _sum_values(values: Array) -> Array:
    return values.sum(-1).sum(dtype=jnp.float64)


def _compute_power(spectrum: Array) -> Array:
    return spectrum.real**2 + spectrum.imag**2


def _get_frequency_weights(grid: PeriodicGrid) -> Float[Array, " frequency"]:
    """Return the weights that turn a sum over a real FFT into the mean over all frequencies."""
    counts = jnp.ones(grid.shape[-1] // 2 + 1, jnp.float32)
    return counts.at[1 : (grid.shape[-1] + 1) // 2].set(2) / grid.size


def build_kernels(data: FieldData, parameters: Parameters) -> Float[Array, "channel *taps"]:
    if data.kernel_form == KNOWN:
        return jnp.asarray(data.known_kernels)
    if data.kernel_form == "free":
        squares = parameters.kernels**2
        return jnp.asarray(squares / squares.sum(data.grid.axes, keepdims=True))
    form = data.kernel_form
    return jnp.asarray(build_parametric_kernels(form, parameters.kernels, data.taps, jnp))


def build_mixing(data: FieldData, parameters: Parameters) -> Float[Array, "channel source"]:
    """Return the weights at a fixed norm for each source, since its root could absorb any other."""
    mixing = data.mixing * jnp.exp(parameters.log_gains)
    return jnp.asarray(
        mixing * jnp.linalg.norm(data.mixing, axis=0) / jnp.linalg.norm(mixing, axis=0)
    )


def predict(
    data: FieldData, parameters: Parameters, kernel_spectra: Array | None = None
) -> Float[Array, "channel plane *period"]:
    grid = data.grid
    if kernel_spectra is None:
        kernel_spectra = grid.fft(build_kernels(data, parameters))
    scene = mix_sources(build_mixing(data, parameters), data.support * parameters.root**2)
    blurred = grid.ifft(kernel_spectra[:, None] * grid.fft(scene))
    return blurred + jnp.tensordot(parameters.background, data.basis, 1)


def _compute_transfer(
    data: FieldData, parameters: Parameters, kernel_spectra: Array | None = None
) -> Float[Array, "source *frequency"]:
    """Return |K|^2 for each source, averaged over the channels by the precision that they give."""
    if kernel_spectra is None:
        kernel_spectra = data.grid.fft(build_kernels(data, parameters))
    mean_weights = data.weight.mean(range(1, data.weight.ndim))[:, None]
    shares = build_mixing(data, parameters) ** 2 * mean_weights
    shares /= (data.mixing**2 * mean_weights).sum(0) + 1e-30
    return mix_sources(shares.T, _compute_power(kernel_spectra))


def _compute_source_covariance(
    data: FieldData,
    update_count: Array,
    root: Array,
    coverage: Array,
    transfer: Array,
    precisions: Array,
) -> Covariance:
    """Return one source's covariance, after `update_count` fixed-point updates of `precisions`."""
    grid, level_count = data.grid, CONFIG.level_count
    frequency_weights = _get_frequency_weights(grid)

    def pool_values(values: Array) -> Array:
        return jnp.maximum(grid.ifft(data.pooling * grid.fft(values)), 0)

    data_precision = 4 * coverage * pool_values(root**2) + 1e-20
    log_levels = CONFIG.level_spacing * jnp.arange(1 - level_count, 1, dtype=jnp.float32)
    log_levels += jnp.log(data_precision.max())

    def locate_levels(values: Array) -> tuple[Array, Array]:
        """Return the index of the level below each value, and the fraction towards the next."""
        position = ((jnp.log(values) - log_levels[0]) / CONFIG.level_spacing).clip(
            0, level_count - 1.001
        )
        return position.astype(jnp.int32), position % 1

    lower, fraction = locate_levels(data_precision)
    counts = jnp.zeros_like(log_levels).at[lower].add(1 - fraction).at[lower + 1].add(fraction)
    # Pixels below the table count in proportion, as psi is linear there.
    counts = (
        counts.at[0].add(-jnp.maximum(1 - data_precision / jnp.exp(log_levels[0]), 0).sum()).clip(0)
    )
    levels = jnp.exp(log_levels)

    def sum_variances(prior: Array) -> Array:
        """Return the sum over pixels of h times the posterior variance, at each frequency."""

        def add_level(index: Array, total: Array) -> Array:
            return total + counts[index] * levels[index] / (prior + levels[index] * transfer)

        total: Array = lax.fori_loop(0, level_count, add_level, jnp.zeros_like(prior))
        return total * frequency_weights

    energies = grid.sum_grid(
        data.roughness * _compute_power(grid.fft(root)).sum(0) * frequency_weights
    )

    def update_precisions(_: Array, precisions: Array) -> Array:
        """MacKay's update: each term's well-determined parameters over its energy."""
        prior = jnp.tensordot(precisions, data.roughness, 1)
        determined = grid.sum_grid(data.roughness * sum_variances(prior) * transfer / prior)
        return (precisions * (determined / (energies + 1e-20)).clip(0.3, 3)).clip(1e-8, 1e8)

    precisions = lax.fori_loop(0, update_count, update_precisions, precisions)
    prior = jnp.tensordot(precisions, data.roughness, 1)

    def tabulate_level(level: Array) -> tuple[Array, Array]:
        ratio = transfer / prior
        psi, slope = jnp.log1p(level * ratio), ratio / (1 + level * ratio)
        return (psi * frequency_weights).sum() / 2, (slope * frequency_weights).sum() / 2

    psi, slopes = lax.map(tabulate_level, levels)
    log_slopes = jnp.log(slopes + 1e-30)

    def interpolate_slope(values: Array) -> Array:
        index, weight = locate_levels(values)
        return jnp.exp(log_slopes[index] * (1 - weight) + log_slopes[index + 1] * weight)

    # Pooling would count the dark pixels beside a thin line, and so inflate the noise there.
    own_precision = 4 * coverage * root**2 + 1e-20
    return Covariance(
        precisions=precisions,
        prior_spectrum=prior,
        data_precision=data_precision,
        pixel_penalty=pool_values(4 * coverage * interpolate_slope(data_precision)),
        kernel_penalty=sum_variances(prior) / 2,
        leverage=2 * interpolate_slope(own_precision) * own_precision,
        complexity=counts @ psi + precisions @ energies / 2,
    )


def _compute_coverage(
    data: FieldData, parameters: Parameters
) -> Float[Array, "channel plane *period"]:
    """Return the mean weight of the cells that each pixel of the scene is blurred into."""
    grid, squares = data.grid, build_kernels(data, parameters) ** 2
    squares /= squares.sum(grid.axes, keepdims=True)
    coverage = grid.ifft(grid.fft(data.weight) * grid.fft(squares[:, None]).conj())
    return jnp.asarray(jnp.maximum(coverage, 0) * data.support)


def compute_covariance(
    data: FieldData, parameters: Parameters, precisions: Array, update_count: Array
) -> Covariance:
    coverage = mix_sources(data.mixing.T**2, _compute_coverage(data, parameters))
    arguments = parameters.root, coverage, _compute_transfer(data, parameters), precisions
    covariance: Covariance = lax.map(
        lambda source: _compute_source_covariance(data, update_count, *source), arguments
    )
    return covariance


def _add_tap_floor(data: FieldData, kernels: Array) -> Array:
    """Return `kernels` plus 2% of each peak, since a root of 0 has no curvature."""
    return kernels + 0.02 * kernels.max(data.grid.axes, keepdims=True)


def compute_conditional_sds(
    data: FieldData, parameters: Parameters, covariance: Covariance
) -> Parameters:
    """Return each parameter's standard deviation given all others: the mean-field guide's."""
    grid, frequency_weights = data.grid, _get_frequency_weights(data.grid)
    kernels = build_kernels(data, parameters)

    def average_spectra(spectra: Array) -> Array:
        return grid.expand_dims(grid.sum_grid(spectra * frequency_weights))[:, None]

    root = covariance.data_precision * average_spectra(_compute_transfer(data, parameters))
    root += average_spectra(covariance.prior_spectrum) + 2 * covariance.pixel_penalty
    background = jnp.tensordot(data.weight, data.basis**2, (grid.axes, grid.axes)) + 1e-2
    axes = tuple(range(1, data.weight.ndim))
    energy = jnp.tensordot(_compute_coverage(data, parameters), parameters.root**4, (axes, axes))
    energy = data.mixing**2 * energy + 1e-2
    scene_energy = energy.sum(1, keepdims=True)
    kernel_energy = grid.sum_grid(kernels**2)[:, None]
    kernel_sds = None
    if data.kernel_form == "free":
        tap_energy = _add_tap_floor(data, kernels) * grid.expand_dims(scene_energy[:, 0])
        kernel_sds = (4 * tap_energy) ** -0.5
    elif data.kernel_form != KNOWN:
        kernel_sds = (1 + scene_energy * kernel_energy) ** -0.5 * jnp.ones_like(parameters.kernels)
    return Parameters(
        root**-0.5, background**-0.5, (1 + energy * kernel_energy) ** -0.5, kernel_sds
    )


def _rescale_parameters(
    parameters: Parameters, sds: Parameters, learns: tuple[Array, Array]
) -> tuple[Callable[[Array], Parameters], Array]:
    """Return a map from offsets in conditional standard deviations, and those deviations."""
    # The background trades light with the whole field, so it moves further than its sd suggests.
    sds = sds._replace(background=3 * sds.background, log_gains=sds.log_gains * learns[0])
    if sds.kernels is not None:
        sds = sds._replace(kernels=sds.kernels * learns[1])
    origin, unravel = ravel_pytree(parameters)
    scales = ravel_pytree(sds)[0]
    return lambda offsets: unravel(origin + scales * offsets), scales


@jax.jit
def run_round(
    data: FieldData,
    parameters: Parameters,
    precisions: Array,
    update_count: Array,
    learns: tuple[Array, Array],
    step_count: Array,
    tolerance: Array,
) -> tuple[Parameters, Array, Array, Covariance, Parameters]:
    """Update the covariance, then the mode.

    Args:
        data: The frames.
        parameters: The current mode.
        precisions: The weights of the prior's terms, shape (source, term).
        update_count: The number of updates of `precisions`.
        learns: Whether the mixing weights, and the kernels, may change.
        step_count: The largest number of L-BFGS steps.
        tolerance: The steps end when they gain fewer nats.

    Returns:
        The new mode, its kernels and its mixing weights; the covariance and the conditional
        standard deviations at the old mode.
    """
    covariance = compute_covariance(data, parameters, precisions, update_count)
    sds = compute_conditional_sds(data, parameters, covariance)
    move, scales = _rescale_parameters(parameters, sds, learns)
    prior_weights = covariance.prior_spectrum[:, None] * _get_frequency_weights(data.grid)
    is_known = data.kernel_form == KNOWN
    known_spectra = data.grid.fft(build_kernels(data, parameters))

    def compute_bound(offsets: Array) -> Array:
        moved = move(offsets)
        spectra = known_spectra if is_known else data.grid.fft(build_kernels(data, moved))
        residual = data.y - predict(data, moved, spectra)
        residual = jnp.where(data.clipped & (residual < 0), 0, residual)
        bound = _sum_values(data.weight * residual**2) / 2
        bound += _sum_values(prior_weights * _compute_power(data.grid.fft(moved.root))) / 2
        bound += _sum_values(covariance.pixel_penalty * moved.root**2)
        if is_known and len(spectra) == 1:
            return bound
        transfer = _compute_transfer(data, moved, spectra)
        return bound + _sum_values(covariance.kernel_penalty * transfer)

    moved = move(lbfgs.minimize_objective(compute_bound, len(scales), step_count, tolerance))
    return moved, build_kernels(data, moved), build_mixing(data, moved), covariance, sds


@jax.jit
def sample_parameters(
    data: FieldData,
    parameters: Parameters,
    covariance: Covariance,
    learns: tuple[Array, Array],
    step_count: Array,
    rng_key: Array,
) -> tuple[Parameters, Array, Array]:
    """Return a draw of the Gaussian about `parameters`, with its kernels and mixing weights.

    It solves the linearized problem with noise in place of the data and of the prior's mean
    (Papandreou and Yuille 2010).
    """
    grid = data.grid
    sds = compute_conditional_sds(data, parameters, covariance)
    move, scales = _rescale_parameters(parameters, sds, learns)
    kernel_prior_sd: ArrayLeaf = 1.0
    if data.kernel_form == "free":
        # The linearization omits the square of a root's change. This bounds that square by the
        # tap's own value plus its conditional standard deviation.
        kernels = build_kernels(data, parameters)
        kernel_prior_sd = (kernels + 2 * sds.kernels * _add_tap_floor(data, kernels) ** 0.5) ** 0.5

    def compute_residuals(offsets: Array) -> tuple[Array, ...]:
        moved = move(offsets)
        filtered = grid.ifft(covariance.prior_spectrum[:, None] ** 0.5 * grid.fft(moved.root))
        pixels = (2 * covariance.pixel_penalty) ** 0.5 * moved.root
        taps = jnp.zeros(()) if moved.kernels is None else moved.kernels / kernel_prior_sd
        return data.weight**0.5 * predict(data, moved), filtered, pixels, taps

    zeros = jnp.zeros_like(scales)
    outputs, apply_jacobian = jax.linearize(compute_residuals, zeros)
    apply_transpose = jax.linear_transpose(apply_jacobian, zeros)
    noise = [
        jax.random.normal(key, output.shape, output.dtype)
        for key, output in zip(jax.random.split(rng_key, len(outputs)), outputs)
    ]
    offsets, _ = jax.scipy.sparse.linalg.cg(
        lambda vector: apply_transpose(apply_jacobian(vector))[0] + 1e-5 * vector,
        apply_transpose(tuple(noise))[0],
        tol=1e-4,
        maxiter=step_count,
    )
    moved = move(offsets)
    return moved, build_kernels(data, moved), build_mixing(data, moved)
