"""One sweep of updates for `models.deconvolution` (Miskin & MacKay, eqs. 38-49, rederived).

Arrays are (channel or source, plane, *padded), on the padded grid of a `ConvolutionGrid`; the
planes of a channel share its kernel. Pixels interact through the kernel, so they cannot all take
their own optimum at once. Where the paper uses a line search, each update here maximizes a
separable lower bound on the ELBO.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Complex, Float, Int

from ppfusion.deconvolution.config import SWEEP_CONFIG
from ppfusion.distributions import Pieces, truncated_normal
from ppfusion.distributions.tilt import Tilted, tilt_prior
from ppfusion.inference.coordinate_ascent import ArrayLeaf, SweepResult
from ppfusion.inference.row_updates import MIN_PRECISION, RowPosterior, SitePosterior, update_rows
from ppfusion.models.deconvolution import BACKGROUND_SD
from ppfusion.noise.precision import update_noise_precision
from ppfusion.operators import ConvolutionGrid, mix_sources
from ppfusion.priors import Hyper, Prior, compute_statistics

type ChannelArray = Float[Array, "channel plane *padded"]
type SourceArray = Float[Array, "source plane *padded"]


@dataclass(frozen=True)
class ModelStructure:
    """The part of the model that a sweep is compiled for."""

    grid: ConvolutionGrid
    source_prior: Prior
    mixing_prior: Prior
    kernel_prior: Prior | None
    """None if the kernels are known."""
    background: bool
    zero_border: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SweepData:
    """The input that is constant across sweeps."""

    y: ArrayLeaf
    weight: ArrayLeaf
    """Each cell's multiple of the noise precision; 0 outside the observed cells."""
    clipped: ArrayLeaf | None
    """1 where `y` is a lower bound."""
    support: ArrayLeaf
    """1 on the part of the padded grid that holds the scene."""
    num_cells: ArrayLeaf
    num_observed: ArrayLeaf
    known_precision: ArrayLeaf
    added_noise_variance: ArrayLeaf
    """Positive while annealing."""
    learns_hyperparameters: ArrayLeaf
    """False while annealing, which fixes the sources' prior and the background."""
    pixel_step_count: ArrayLeaf
    structure: ModelStructure = field(metadata={"static": True})


class VariationalState(NamedTuple):
    """The means, variances and log scales that a sweep starts from."""

    sources: ArrayLeaf
    source_loc: ArrayLeaf
    """The location of each pixel's Gaussian factor."""
    mixing: ArrayLeaf
    """(channel, source)"""
    mixing_variance: ArrayLeaf
    kernels: ArrayLeaf
    """(channel, *taps)"""
    kernel_variance: ArrayLeaf
    background: ArrayLeaf
    """(channel, plane)"""
    excess: ArrayLeaf
    """How far each clipped cell lies above its bound."""
    log_noise_precision: ArrayLeaf
    source_hyper: ArrayLeaf
    mixing_hyper: ArrayLeaf
    kernel_hyper: ArrayLeaf


class Ensemble(NamedTuple):
    """The parameters of the guide that the state does not hold."""

    sources: SitePosterior
    mixing: SitePosterior
    kernels: SitePosterior | None
    background_variance: Array
    excess: tuple[Array, Array] | None
    """The location and scale of a rectified Gaussian."""
    noise: tuple[Array, Array]
    """The shape and rate of a Gamma distribution."""
    source_kl: Array


class _KernelMoments(NamedTuple):
    spectrum: Complex[Array, "channel 1 *frequency"]
    energy: Array
    """For each pixel, the sum of the squared taps, weighted by the cells that they reach."""
    variance: Array
    """The same sum of the taps' variances."""


def _sum_trailing(values: Array, kept_axis_count: int = 0) -> Array:
    """Return the sum over all but the first `kept_axis_count` axes, completed in float64."""
    return values.sum(-1).sum(tuple(range(kept_axis_count, values.ndim - 1)), dtype=jnp.float64)


def compute_kernel_moments(data: SweepData, state: VariationalState) -> _KernelMoments:
    """Return the kernels' spectra, and their weighted moments at each pixel."""
    grid = data.structure.grid
    weight_spectrum = grid.fft(data.weight)

    def correlate_with_weights(taps: Array) -> Array:
        total = grid.ifft(weight_spectrum * grid.fft(taps[:, None]).conj())
        return jnp.asarray(jnp.maximum(total, 0) * data.support)

    if data.structure.kernel_prior is None:
        variance = jnp.zeros((), data.y.dtype)
    else:
        variance = correlate_with_weights(state.kernel_variance)
    spectrum = grid.fft(state.kernels[:, None])
    return _KernelMoments(spectrum, correlate_with_weights(state.kernels**2), variance)


def _update_pixels(
    data: SweepData,
    state: VariationalState,
    kernels: _KernelMoments,
    target: ChannelArray,
    damping_factor: Array,
) -> tuple[Tilted, SourceArray, SourceArray]:
    """Return q after accelerated steps on all pixels, and its linear term and precision."""
    grid, mixing = data.structure.grid, state.mixing
    pieces = data.structure.source_prior.pieces(state.source_hyper)
    noise_precision = jnp.exp(state.log_noise_precision)
    mixing_square = mixing**2 + state.mixing_variance
    precision = noise_precision * mix_sources(mixing_square.T, kernels.energy + kernels.variance)
    precision = jnp.maximum(precision, MIN_PRECISION + 1e-6 * precision.max())
    # An upper bound on the likelihood's curvature in any direction (Gershgorin).
    gain = grid.sum_grid(jnp.abs(state.kernels)) ** 2 + grid.sum_grid(state.kernel_variance)
    max_weight = data.weight.max(range(1, data.weight.ndim))
    overlap = jnp.abs(mixing) * jnp.abs(mixing).sum(1, keepdims=True) + state.mixing_variance
    curvature = damping_factor * noise_precision * ((gain * max_weight) @ overlap)
    damping = jnp.maximum(grid.expand_dims(curvature[:, None]) - precision, 0)
    # The variance of the mixing weights couples each source with itself through the kernel.
    self_coupling = mix_sources(
        state.mixing_variance.T * max_weight, jnp.abs(kernels.spectrum) ** 2
    )

    def compute_gradient(mean: SourceArray) -> SourceArray:
        spectrum = grid.fft(mean)
        prediction = grid.ifft(kernels.spectrum * mix_sources(mixing, spectrum))
        residual = target - data.weight * prediction
        adjoint = mix_sources(mixing.T, kernels.spectrum.conj() * grid.fft(residual))
        adjoint -= self_coupling * spectrum
        variance_term = mix_sources(mixing.T, kernels.variance * mix_sources(mixing, mean))
        kernel_variance = kernels.variance * jnp.ones_like(target)
        variance_term += mix_sources(state.mixing_variance.T, kernel_variance) * mean
        return noise_precision * (grid.ifft(adjoint) - variance_term)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        extrapolated, previous, linear = carry
        right_side = compute_gradient(extrapolated) + (damping + precision) * extrapolated
        # Solve linear + damping * mean(linear) = right_side: a Newton step, then a secant step.
        mean, variance, *_ = tilt_prior(pieces, linear, precision)
        error = right_side - linear - damping * mean
        newton_step = error / (1 + damping * variance)
        slope = (tilt_prior(pieces, linear + newton_step, precision).mean - mean) / newton_step
        slope = jnp.where(jnp.abs(newton_step) * variance**0.5 > 0.01, slope, variance)
        linear = linear + error / (1 + damping * slope)
        mean = tilt_prior(pieces, linear, precision).mean * data.support
        momentum = (index / (index + 2)).astype(mean.dtype)
        return mean + momentum * (mean - previous), mean, linear

    initial = state.sources, state.sources, state.source_loc * precision
    linear = lax.fori_loop(0, data.pixel_step_count, step, initial)[2]
    return tilt_prior(pieces, linear, precision), linear, precision


def _compute_lag_indices(taps: tuple[int, ...]) -> Int[np.ndarray, " tap"]:
    """Return each tap's flat index in a window of shape 2 * taps - 1. Differences index lags."""
    window = [2 * width - 1 for width in taps]
    indices = np.ravel_multi_index(tuple(np.indices(taps).reshape(len(window), -1)), window)
    return np.asarray(indices, np.int32)


def update_sources(
    data: SweepData,
    state: VariationalState,
    kernels: _KernelMoments,
    target: ChannelArray,
    damping_factor: Array | float,
    is_owned: Array,
) -> RowPosterior:
    """Return q of the pixels, with its KL and statistics summed where the mask `is_owned` is 1."""
    tilted, linear, precision = _update_pixels(
        data, state, kernels, target, jnp.asarray(damping_factor, data.y.dtype)
    )
    pieces = data.structure.source_prior.pieces(state.source_hyper)
    sums, kl = compute_statistics(pieces, tilted, is_owned), _sum_trailing(tilted.kl * is_owned, 1)
    moments = tilted.mean * data.support, tilted.variance * data.support
    return RowPosterior(*moments, linear, precision, kl, sums)


def compute_scene_variance(state: VariationalState, pixels: RowPosterior) -> ChannelArray:
    """Return the variance of each channel's mixture of the sources."""
    variance = mix_sources(state.mixing**2 + state.mixing_variance, pixels.variance)
    return variance + mix_sources(state.mixing_variance, pixels.mean**2)


def sum_kernel_terms(
    data: SweepData,
    scene_spectrum: Complex[Array, "channel plane *frequency"],
    power: Array,
    scene_variance: ChannelArray,
    residual: ChannelArray,
) -> dict[str, Array]:
    """Return the statistics of `update_kernels`. `power` is the scene's power spectrum.

    The taps' Gram matrix is bounded above by the scene's autocorrelation, which is far cheaper.
    """
    grid, channel_count = data.structure.grid, len(scene_spectrum)

    def extract_taps(spectrum: Array) -> Float[Array, "tap channel"]:
        taps = grid.ifft(spectrum.sum(1))[grid.get_corner_index(grid.taps)]
        return taps.reshape(channel_count, -1).T

    max_weight = data.weight.max(range(1, data.weight.ndim), keepdims=True)
    variance_term = extract_taps(grid.fft(data.weight) * grid.fft(scene_variance).conj())
    return {
        "tap_gradient": extract_taps(grid.fft(residual) * scene_spectrum.conj()),
        "tap_lags": grid.extract_lags((power * max_weight).sum(1)).reshape(channel_count, -1).T,
        "tap_variance": jnp.maximum(variance_term, 0),
    }


def expand_lags(taps: tuple[int, ...], sums: dict[str, Array]) -> Float[Array, "tap tap channel"]:
    """Return the bound on the taps' Gram matrix, from the result of `sum_kernel_terms`."""
    lags = jnp.asarray(_compute_lag_indices(taps))
    return sums["tap_lags"][lags[:, None] - lags + lags[-1]]


def update_kernels(
    taps: tuple[int, ...],
    pieces: Pieces,
    mean: Float[Array, "tap channel"],
    sums: dict[str, Array],
    noise_precision: Array | float,
) -> RowPosterior:
    """Return q of the taps, from the result of `sum_kernel_terms` at their `mean`."""
    gram = expand_lags(taps, sums)
    terms = sums["tap_gradient"] + (gram * mean).sum(1), gram, sums["tap_variance"]
    factor = [(noise_precision * term).astype(mean.dtype) for term in terms]
    for _ in range(SWEEP_CONFIG.kernel_pass_count):
        rows = update_rows(pieces, mean, factor, jnp.ones((), mean.dtype), len(mean))
        mean = rows.mean
    return rows


def _update_mixing(
    data: SweepData,
    state: VariationalState,
    kernels: _KernelMoments,
    sources: RowPosterior,
    blurred: Float[Array, "channel source plane *padded"],
    target: ChannelArray,
) -> RowPosterior:
    """Return q of the weights as (source, channel). `blurred` is each source by each kernel."""
    mean = sources.mean
    weighted = blurred * data.weight[:, None]
    kernel_variance = (kernels.variance * jnp.ones_like(target))[:, None]
    gram = _sum_trailing(
        weighted[:, :, None] * blurred[:, None] + (kernel_variance * mean)[:, :, None] * mean, 3
    )
    linear_term = _sum_trailing(blurred * target[:, None], 2)
    variance_term = _sum_trailing((kernels.energy[:, None] + kernel_variance) * sources.variance, 2)
    noise_precision = jnp.exp(state.log_noise_precision)
    factor = [
        (noise_precision * term.T).astype(mean.dtype) for term in (linear_term, gram, variance_term)
    ]
    pieces = data.structure.mixing_prior.pieces(state.mixing_hyper)
    return update_rows(pieces, state.mixing.T, factor, jnp.ones((), mean.dtype), len(mean))


def update_hyper(
    prior: Prior, hyper: Hyper, rows: RowPosterior
) -> tuple[SitePosterior, Hyper, Array]:
    """Return a site's factor, its new hyperparameters and its term of the ELBO."""
    sums, kl = jax.tree.map(jnp.float64, (rows.statistics, rows.kl))
    new_hyper, hyper_term = prior.update_hyper(hyper, sums)
    return SitePosterior(hyper, sums, rows.linear, rows.precision), new_hyper, hyper_term - kl.sum()


def run_sweep(
    data: SweepData, state: VariationalState, damping_factor: Array | float = 1.0
) -> SweepResult:
    """Update pixels, kernels, mixing weights, backgrounds, clipped cells and scales, in turn."""
    structure, grid, dtype = data.structure, data.structure.grid, data.y.dtype
    state = state._replace(
        mixing_variance=jnp.maximum(state.mixing_variance, 0),
        kernel_variance=jnp.maximum(state.kernel_variance, 0),
    )
    initial_state = state
    noise_precision = jnp.exp(state.log_noise_precision)
    target = data.weight * (data.y + state.excess - grid.expand_dims(state.background))
    kernels = compute_kernel_moments(data, state)
    terms = {}

    pixels = update_sources(data, state, kernels, target, damping_factor, data.support)
    mean, variance, linear, precision, source_kl, _ = pixels
    source_factor, source_hyper, terms["sources"] = update_hyper(
        structure.source_prior, state.source_hyper, pixels
    )
    spectrum = grid.fft(mean)

    kernel_factor = None
    if structure.kernel_prior is not None:
        scene_spectrum = mix_sources(state.mixing, spectrum)
        scene_variance = compute_scene_variance(state, pixels)
        residual = target - data.weight * grid.ifft(kernels.spectrum * scene_spectrum)
        pieces = structure.kernel_prior.pieces(state.kernel_hyper)
        power = jnp.abs(scene_spectrum) ** 2
        sums = sum_kernel_terms(data, scene_spectrum, power, scene_variance, residual)
        rows = state.kernels.reshape(len(state.kernels), -1).T
        taps = update_kernels(grid.taps, pieces, rows, sums, noise_precision)
        kernel_factor, kernel_hyper, terms["kernels"] = update_hyper(
            structure.kernel_prior, state.kernel_hyper, taps
        )
        state = state._replace(
            kernels=taps.mean.T.reshape(state.kernels.shape),
            kernel_variance=taps.variance.T.reshape(state.kernels.shape),
            kernel_hyper=kernel_hyper,
        )
        kernels = compute_kernel_moments(data, state)

    blurred = grid.ifft(kernels.spectrum[:, None] * spectrum)
    weights = _update_mixing(data, state, kernels, pixels, blurred, target)
    mixing_factor, mixing_hyper, terms["mixing"] = update_hyper(
        structure.mixing_prior, state.mixing_hyper, weights
    )
    state = state._replace(mixing=weights.mean.T, mixing_variance=weights.variance.T)
    prediction = (grid.expand_dims(state.mixing[..., None]) * blurred).sum(1)

    total_weight = _sum_trailing(data.weight * jnp.ones_like(target), 2)
    background = jnp.zeros_like(total_weight)
    background_variance = jnp.zeros_like(total_weight)
    if structure.background:
        background_variance = 1 / (noise_precision * total_weight + BACKGROUND_SD**-2)
        total_residual = _sum_trailing(data.weight * (data.y + state.excess - prediction), 2)
        background = background_variance * noise_precision * total_residual
        background = jnp.where(data.learns_hyperparameters, background, state.background)
        ratio = background_variance / BACKGROUND_SD**2
        terms["background"] = (
            jnp.log(ratio) + 1 - ratio - (background / BACKGROUND_SD) ** 2
        ).sum() / 2
        prediction += grid.expand_dims(background.astype(dtype))
    squared_error = (total_weight * background_variance).sum()

    excess_factor = None
    if data.clipped is not None:
        excess_loc = prediction - data.y
        excess_scale = noise_precision**-0.5
        excess_factor = excess_loc, excess_scale
        z_score = excess_loc / excess_scale
        _, mean_above_mode, excess_variance = truncated_normal.compute_moments(z_score)
        excess = data.clipped * excess_scale * (jnp.maximum(z_score, 0) + mean_above_mode)
        state = state._replace(excess=excess)
        entropy = truncated_normal.compute_entropy(z_score) + jnp.log(excess_scale)
        terms["excess"] = _sum_trailing(data.clipped * entropy)
        squared_error += (
            _sum_trailing(data.weight * data.clipped * excess_variance) / noise_precision
        )

    # The expected squared error: that of the means, then the variances of pixels, taps and weights.
    squared_error += _sum_trailing(data.weight * (data.y + state.excess - prediction) ** 2)
    scene_variance = mix_sources(state.mixing**2 + state.mixing_variance, variance)
    squared_error += _sum_trailing(scene_variance * (kernels.energy + kernels.variance))
    scene_square = mix_sources(state.mixing, mean) ** 2
    scene_square += mix_sources(state.mixing_variance, mean**2)
    squared_error += _sum_trailing(kernels.variance * scene_square)
    blurred_energy = _sum_trailing(data.weight[:, None] * blurred**2, 2)
    squared_error += (state.mixing_variance * blurred_energy).sum()
    squared_error += total_weight.sum() * data.added_noise_variance
    shape, rate, noise_terms = update_noise_precision(
        data.num_cells, data.num_observed, squared_error, data.known_precision
    )

    state = state._replace(
        sources=mean,
        source_loc=linear / precision,
        background=background,
        log_noise_precision=jnp.log(shape / rate),
        source_hyper=jax.tree.map(
            lambda new, old: jnp.where(data.learns_hyperparameters, new, old),
            source_hyper,
            initial_state.source_hyper,
        ),
        mixing_hyper=mixing_hyper,
    )
    state = jax.tree.map(lambda new, old: new.astype(old.dtype), state, initial_state)
    ensemble = Ensemble(
        source_factor,
        mixing_factor,
        kernel_factor,
        background_variance,
        excess_factor,
        (shape, rate),
        source_kl,
    )
    return SweepResult(state, terms | noise_terms, ensemble)
