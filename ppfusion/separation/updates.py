"""One sweep of exact coordinate updates for `models.separation`.

Pixels are split into blocks that fit the cache. Each block updates its own sources and returns
small sums, from which the mixing weights and the scales are updated. The sums are of residuals,
not of the data, which avoids cancellation in float32. Arrays have capacity for more sources than
are in use, so a change of count compiles nothing. Given `rng_key`, a sweep samples each factor
instead of taking its mean, which makes it a Gibbs sampler.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm
from jaxtyping import Float

from ppfusion.distributions.tilt import Pieces
from ppfusion.inference.coordinate_ascent import ArrayLeaf, SweepResult
from ppfusion.inference.row_updates import RowPosterior, SitePosterior, update_rows
from ppfusion.models.components import BASELINE_SD, CLOSURE_SD
from ppfusion.noise.precision import update_noise_precision
from ppfusion.priors import Prior, SufficientStatistics
from ppfusion.separation.compression import Compression


class Blocks(NamedTuple):
    """Arrays of shape (block, row, pixel). All but the first two may be None."""

    y: ArrayLeaf
    """Zero where missing."""
    pixel_mask: ArrayLeaf
    """One row, which is 0 on the padding."""
    weight: ArrayLeaf
    """Each cell's multiple of the noise precision. Its row or pixel axis may have length 1."""
    basis: ArrayLeaf
    known_sources: ArrayLeaf


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SweepData:
    """The constant input of a sweep: a `Table` in blocks."""

    blocks: Blocks
    channel_mask: ArrayLeaf
    """Shape (channel,); 0 on the padding."""
    known_mixing: ArrayLeaf
    closure: ArrayLeaf
    num_cells: ArrayLeaf
    num_observed: ArrayLeaf
    known_precision: ArrayLeaf
    model_error: ArrayLeaf
    extra_squared_error: ArrayLeaf
    source_prior: Prior = field(metadata={"static": True})
    mixing_prior: Prior = field(metadata={"static": True})
    compression: Compression | None = None
    """If given, the weights vary by channel or by pixel, but not by both."""


class VariationalState(NamedTuple):
    """The means and hyperparameters that a sweep starts from."""

    num_sources: ArrayLeaf
    sources: ArrayLeaf
    """Shape (block, capacity, pixel)."""
    mixing: ArrayLeaf
    """Shape (capacity, channel), as is `mixing_variance`."""
    mixing_variance: ArrayLeaf
    baseline: ArrayLeaf
    """Shape (term, channel), or (term, 1) if the channels share it."""
    log_noise_precision: ArrayLeaf
    source_hyper: ArrayLeaf
    mixing_hyper: ArrayLeaf


class Ensemble(NamedTuple):
    """The factors of the guide at the end of a sweep."""

    sources: SitePosterior
    mixing: SitePosterior
    baseline_variance: Float[Array, "term #channel"]
    noise_precision: tuple[Array, Array]
    """The shape and rate of its Gamma factor."""
    source_kl: Float[Array, " capacity"]
    scale_transfer: Float[Array, "capacity 1"]
    """The next state has the sources divided by this, and the mixing weights multiplied."""


class PixelSums(NamedTuple):
    """Weighted sums over pixels. The regressors are the sources, then the baseline's basis."""

    squared_residual: Float[Array, " #channel"]
    residual_product: Float[Array, "regressor channel"]
    gram: Float[Array, "regressor regressor #channel"]
    variance: Float[Array, "regressor #channel"]
    source_kl: Float[Array, " capacity"]
    statistics: SufficientStatistics


class PixelUpdate(NamedTuple):
    """The sources' factors, laid out like `VariationalState.sources`, and their float64 sums."""

    mean: Array
    variance: Array
    linear: Array
    precision: Array
    sums: PixelSums


def run_sweep(
    data: SweepData,
    state: VariationalState,
    damping_factor: Array | float = 1.0,
    rng_key: Array | None = None,
) -> SweepResult:
    """Update the sources, the mixing weights, the baseline, and then the scales.

    Args:
        data: The table.
        state: The starting means.
        damping_factor: Unused, since every update is exact.
        rng_key: If given, factors are sampled, and the noise and hyperparameters stay fixed.
    """
    return update_instrument(data, state, update_pixels(data, state, rng_key), rng_key)


def update_pixels(
    data: SweepData, state: VariationalState, rng_key: Array | None = None
) -> PixelUpdate:
    """Update the sources. This half of a sweep treats each pixel alone."""
    block_keys = None if rng_key is None else jax.random.split(rng_key, len(state.sources))
    update_blocks = _update_blocks if data.compression is None else _update_compressed_blocks
    return update_blocks(data, state, block_keys)


def update_instrument(
    data: SweepData, state: VariationalState, pixels: PixelUpdate, rng_key: Array | None = None
) -> SweepResult:
    """Update everything but the sources. This half sees the data only through `pixels.sums`."""
    dtype, capacity = data.blocks.y.dtype, len(state.mixing)
    sources, _, source_linear_term, source_precision, sums = pixels
    mixing_key = baseline_key = None
    if rng_key is not None:
        mixing_key = jax.random.fold_in(rng_key, 2**30)
        baseline_key = jax.random.fold_in(rng_key, 2**30 + 1)

    previous_mixing = state.mixing.astype(jnp.float64)
    noise_precision = jnp.exp(state.log_noise_precision.astype(jnp.float64))
    mixing = _update_mixing(data, state, sums, previous_mixing, noise_precision, mixing_key)
    mean, variance, mixing_kl, mixing_statistics = jax.tree.map(
        jnp.float64, (mixing.mean, mixing.variance, mixing.kl, mixing.statistics)
    )
    terms = {}
    if data.closure is not None:
        closure_variance = ((data.closure[:, None] / CLOSURE_SD) ** 2 * variance).sum(0)
        log_density = norm.logpdf(data.closure @ mean, 1, CLOSURE_SD) - closure_variance / 2
        terms["closure"] = log_density.sum()

    # The expected squared error follows from the sums and the change in their coefficients.
    change = mean - previous_mixing
    squared_error = sums.squared_residual.sum() + (mean**2 * sums.variance[:capacity]).sum()
    baseline = baseline_variance = state.baseline
    if data.blocks.basis is not None:
        gradient = sums.residual_product[capacity:]
        gradient -= (sums.gram[capacity:, :capacity] * change).sum(1)
        gram = noise_precision * sums.gram[capacity:, capacity:]
        baseline, baseline_variance = _update_baseline(
            noise_precision * gradient, gram, state.baseline, baseline_key
        )
        ratio = baseline_variance / BASELINE_SD**2
        terms["baseline"] = (jnp.log(ratio) + 1 - ratio - (baseline / BASELINE_SD) ** 2).sum() / 2
        change = jnp.vstack([change, baseline - state.baseline + 0 * gradient])
        variance = jnp.vstack([variance, baseline_variance + 0 * gradient])
    squared_error += (change * ((sums.gram * change).sum(1) - 2 * sums.residual_product)).sum()
    squared_error += (variance * (jnp.diagonal(sums.gram).T + sums.variance)).sum()

    shape, rate, noise_terms = update_noise_precision(
        data.num_cells,
        data.num_observed,
        squared_error + data.extra_squared_error,
        data.known_precision,
        data.model_error,
    )
    source_hyper, source_term = data.source_prior.update_hyper(state.source_hyper, sums.statistics)
    mixing_hyper, mixing_term = data.mixing_prior.update_hyper(
        state.mixing_hyper, mixing_statistics
    )
    terms |= noise_terms
    terms["sources"] = source_term - sums.source_kl.sum()
    terms["mixing"] = mixing_term - mixing_kl.sum()

    next_state = state
    scale_transfer = jnp.ones((capacity, 1), dtype)
    if rng_key is None:
        next_state = state._replace(
            source_hyper=source_hyper,
            mixing_hyper=mixing_hyper,
            log_noise_precision=jnp.log(shape / rate),
        )
        scales = _compute_scale_transfer(data, next_state, sums.statistics, mixing_statistics)
        scale_transfer = scales[:, None].astype(dtype)
    ensemble = Ensemble(
        SitePosterior(state.source_hyper, sums.statistics, source_linear_term, source_precision),
        SitePosterior(state.mixing_hyper, mixing_statistics, mixing.linear, mixing.precision),
        baseline_variance,
        (shape, rate),
        sums.source_kl,
        scale_transfer,
    )
    next_state = next_state._replace(
        sources=sources / scale_transfer,
        mixing=mixing.mean * scale_transfer,
        mixing_variance=mixing.variance * scale_transfer**2,
        baseline=baseline,
    )
    next_state = jax.tree.map(lambda new, old: new.astype(old.dtype), next_state, state)
    return SweepResult(next_state, terms, ensemble)


def _sum_moments(
    mean: Float[Array, "row entry"],
    variance: Float[Array, "row entry"],
    weight: Float[Array, "#entry #column"] | None,
) -> tuple[Float[Array, "row row #column"], Float[Array, "row #column"]]:
    """Return the sums over entries of mean mean^T and of variance, for each column of weights."""
    if weight is None:
        weight = jnp.ones((1, 1), mean.dtype)
    if len(weight) == 1:
        return (mean @ mean.T)[..., None] * weight, variance.sum(-1, keepdims=True) * weight
    if weight.shape[1] == 1:
        return ((mean * weight.T) @ mean.T)[..., None], variance @ weight
    return (mean[:, None] * mean) @ weight, variance @ weight


def _update_blocks(
    data: SweepData,
    state: VariationalState,
    block_keys: Array | None,
    extra_likelihood: tuple[Array, Array, Array] | None = None,
) -> PixelUpdate:
    """Update the sources, one block at a time.

    `extra_likelihood` is that of other channels, before any weights by pixel: a linear term for
    each block, and the Gram matrix and extra precision that all blocks share.
    """
    pieces = data.source_prior.pieces(state.source_hyper)
    extra_linear_terms, *shared_terms = extra_likelihood or [None]

    def update_block(inputs: tuple[Blocks, Array, Array | None, Array | None]) -> PixelUpdate:
        block, sources, rng_key, extra_linear_term = inputs
        extra_terms = [] if extra_linear_term is None else [extra_linear_term, *shared_terms]
        rows, block_sums = _update_sources(pieces, state, block, sources, rng_key, extra_terms)
        return PixelUpdate(rows.mean, rows.variance, rows.linear, rows.precision, block_sums)

    pixels: PixelUpdate = lax.map(
        update_block, (data.blocks, state.sources, block_keys, extra_linear_terms)
    )
    sums = jax.tree.map(lambda values: values.sum(0, dtype=jnp.float64), pixels.sums)
    return pixels._replace(sums=sums)


def _update_compressed_blocks(
    data: SweepData, state: VariationalState, block_keys: Array | None
) -> PixelUpdate:
    """Run `_update_blocks` on the coordinates, and add the terms of the remainder."""
    assert data.compression is not None
    coordinates, encoder, decoder, channel_weights, remainder_energy, is_exact = data.compression
    y, basis, capacity = data.blocks.y, data.blocks.basis, len(state.mixing)
    weight = data.blocks.weight
    pixel_weights = weight if weight is not None and weight.shape[2] > 1 else None
    coefficients = state.mixing
    if basis is not None:
        coefficients = jnp.vstack([coefficients, state.baseline + 0 * channel_weights])
    inside = coefficients @ encoder.T
    outside = coefficients - inside @ decoder
    weighted_outside = outside[:capacity] * channel_weights

    linear_terms = lax.cond(
        is_exact,
        lambda: lax.map(lambda block: weighted_outside @ block, y),
        lambda: jnp.zeros_like(state.sources),
    )
    gram = weighted_outside @ outside.T
    if basis is not None:
        linear_terms -= gram[:, capacity:] @ basis
    extra_precision = jnp.maximum(state.mixing_variance, 0) @ channel_weights[:, None]
    pixels = _update_blocks(
        replace(data, blocks=data.blocks._replace(y=coordinates, weight=pixel_weights)),
        state._replace(
            mixing=inside[:capacity],
            mixing_variance=0 * inside[:capacity],
            baseline=inside[capacity:],
        ),
        block_keys,
        (linear_terms, gram[:, :capacity, None], extra_precision),
    )
    sources, sums = pixels.mean, pixels.sums

    def multiply_remainder() -> Float[Array, "regressor channel"]:
        regressors = sources if basis is None else jnp.concatenate([sources, basis], 1)
        regressors = regressors if pixel_weights is None else regressors * pixel_weights
        product = (y @ regressors.mT).sum(0, dtype=jnp.float64).T
        return jnp.asarray(product - product @ encoder.T @ decoder)

    product = lax.cond(is_exact, multiply_remainder, lambda: jnp.zeros(outside.shape, jnp.float64))
    outside_product = product - sums.gram[..., 0] @ outside
    outside_error = -(channel_weights * outside * (outside_product + product)).sum()
    column_weights = 1.0 if weight is None or pixel_weights is not None else channel_weights
    sums = sums._replace(
        squared_residual=sums.squared_residual.sum(keepdims=True)
        + (outside_error + remainder_energy),
        residual_product=(sums.residual_product @ decoder + outside_product) * channel_weights,
        gram=sums.gram * column_weights,
        variance=sums.variance * column_weights,
    )
    return pixels._replace(sums=sums)


def _update_sources(
    pieces: Pieces,
    state: VariationalState,
    block: Blocks,
    sources: Float[Array, "capacity pixel"],
    rng_key: Array | None,
    extra_terms: list[Array],
) -> tuple[RowPosterior, PixelSums]:
    """Return the optimal factor of one block's sources, and the sums over its pixels."""
    y = block.y
    weight = None if block.weight is None else block.weight.astype(y.dtype)
    if block.basis is not None:
        y -= state.baseline.T @ block.basis
    gram, variance_sum = _sum_moments(state.mixing, jnp.maximum(state.mixing_variance, 0), weight)
    linear_term = state.mixing @ (y if weight is None else weight * y)
    likelihood = [linear_term, gram, variance_sum]
    for index, term in enumerate(extra_terms):
        likelihood[index] += term if weight is None else term * weight
    likelihood = [jnp.exp(state.log_noise_precision) * term for term in likelihood]
    rows = update_rows(
        pieces,
        sources,
        likelihood,
        block.pixel_mask[0],
        state.num_sources,
        block.known_sources,
        rng_key,
    )

    residual = y - state.mixing.T @ rows.mean
    weighted_residual = residual if weight is None else weight * residual
    mean, variance = rows.mean, rows.variance
    if block.basis is not None:
        mean = jnp.vstack([mean, block.basis])
        variance = jnp.vstack([variance, 0 * block.basis])
    gram, variance_sum = _sum_moments(mean, variance, None if weight is None else weight.T)
    squared_residual = (weighted_residual * residual).sum(-1)
    residual_product = (weighted_residual @ mean.T).T  # twice as fast as its transpose on a CPU
    return rows, PixelSums(
        squared_residual, residual_product, gram, variance_sum, rows.kl, rows.statistics
    )


def _update_mixing(
    data: SweepData,
    state: VariationalState,
    sums: PixelSums,
    previous_mixing: Float[Array, "capacity channel"],
    noise_precision: Array,
    rng_key: Array | None,
) -> RowPosterior:
    """Return the optimal factor of the mixing weights. The last arrays given are in float64."""
    capacity = len(previous_mixing)
    gram = sums.gram[:capacity, :capacity]
    linear_term = sums.residual_product[:capacity] + (gram * previous_mixing).sum(1)
    linear_term, gram, variance_sum = (
        noise_precision * term for term in (linear_term, gram, sums.variance[:capacity])
    )
    if data.closure is not None:
        scaled_closure = data.closure[:, None] / CLOSURE_SD
        linear_term += scaled_closure / CLOSURE_SD
        gram += (scaled_closure * scaled_closure.T)[..., None]
    return update_rows(
        data.mixing_prior.pieces(state.mixing_hyper),
        state.mixing,
        [term.astype(data.blocks.y.dtype) for term in (linear_term, gram, variance_sum)],
        data.channel_mask,
        state.num_sources,
        data.known_mixing,
        rng_key,
    )


def _update_baseline(
    gradient: Float[Array, "term channel"],
    gram: Float[Array, "term term #channel"],
    previous: Float[Array, "term #channel"],
    rng_key: Array | None,
) -> tuple[Float[Array, "term #channel"], Float[Array, "term #channel"]]:
    """Return the coefficients' means and variances, from the likelihood expanded at `previous`."""
    if previous.shape[1] == 1:
        num_channels = gradient.shape[1]
        gradient, gram = (
            jnp.broadcast_to(term, (*term.shape[:-1], num_channels)).sum(-1, keepdims=True)
            for term in (gradient, gram)
        )
    gram += jnp.eye(len(previous))[..., None] / BASELINE_SD**2
    variance = 1 / jnp.diagonal(gram).T + 0 * previous
    gradient -= previous / BASELINE_SD**2
    if rng_key is not None:
        standard_normal = jax.random.normal(rng_key, (previous.shape[1], len(previous), 1))
        gradient += (jnp.linalg.cholesky(gram.T) @ standard_normal)[..., 0].T
    return previous + jnp.linalg.solve(gram.T, gradient.T[..., None])[..., 0].T, variance


def _compute_prior_penalties(
    pieces: Pieces, statistics: SufficientStatistics
) -> tuple[Float[Array, " capacity"], Float[Array, " capacity"]]:
    """Return the parts of the expected negative log prior that are linear and quadratic."""
    precisions = 0 if pieces.precisions is None else pieces.precisions
    return (pieces.rates * statistics.absolute_sum).sum(-1), (
        0.5 * precisions * statistics.square_sum
    ).sum(-1)


def _compute_scale_transfer(
    data: SweepData,
    state: VariationalState,
    source_statistics: SufficientStatistics,
    mixing_statistics: SufficientStatistics,
) -> Float[Array, " capacity"]:
    """Return the scale to move from each source to its weights, by a Newton step on the ELBO.

    The likelihood is invariant in this direction, so coordinate updates converge slowly along it.
    """
    mixing_l1, mixing_l2 = _compute_prior_penalties(
        data.mixing_prior.pieces(state.mixing_hyper), mixing_statistics
    )
    source_l1, source_l2 = _compute_prior_penalties(
        data.source_prior.pieces(state.source_hyper), source_statistics
    )
    entropy_slope = mixing_statistics.entry_count.sum(-1) - source_statistics.entry_count.sum(-1)
    slope = entropy_slope - mixing_l1 - 2 * mixing_l2 + source_l1 + 2 * source_l2
    curvature = mixing_l1 + 4 * mixing_l2 + source_l1 + 4 * source_l2
    step = jnp.clip(slope / curvature, -0.5, 0.5)
    gain = entropy_slope * step - mixing_l1 * jnp.expm1(step) - mixing_l2 * jnp.expm1(2 * step)
    gain -= source_l1 * jnp.expm1(-step) + source_l2 * jnp.expm1(-2 * step)

    # Closure, or a known value that is not zero, fixes the scale.
    is_accepted = (gain > 0) & (data.closure is None)
    if data.blocks.known_sources is not None:
        is_accepted &= ~(jnp.abs(data.blocks.known_sources) > 0).any((0, 2))
    if data.known_mixing is not None:
        is_accepted &= ~(jnp.abs(data.known_mixing) > 0).any(1)
    return jnp.where(is_accepted, jnp.exp(step), 1)
