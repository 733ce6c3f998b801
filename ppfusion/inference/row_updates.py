"""Coordinate updates for the rows of one factor of a product, given the other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppfusion.distributions.tilt import Pieces, sample_tilted, tilt_prior
from ppfusion.guide import Posterior
from ppfusion.models.components import apply_known_values
from ppfusion.priors import Hyper, Prior, SufficientStatistics, compute_statistics

# Entries without data get this precision, so that their posterior equals their prior.
MIN_PRECISION = 1e-10


class RowPosterior(NamedTuple):
    """The posterior factors of a (row, entry) array."""

    mean: Float[Array, "row entry"]
    variance: Float[Array, "row entry"]
    linear: Float[Array, "row entry"]
    """With `precision`, the Gaussian factor that tilts the prior."""
    precision: Float[Array, "row #entry"]
    kl: Float[Array, " row"]
    statistics: SufficientStatistics
    """Summed over the entries of each row."""


class SitePosterior(NamedTuple):
    """The parameters of one site's posterior factor, in the sweep's layout."""

    hyper: Hyper
    statistics: SufficientStatistics
    linear: Array
    precision: Array

    def build_posterior(
        self, name: str, prior: Prior, to_program_layout: Callable[[Any], Any]
    ) -> Posterior:
        """Return the guide's factors for the site `name`, in the layout of the program."""
        factor = to_program_layout(self.linear), to_program_layout(self.precision)
        hyper_and_statistics = self.hyper, self.statistics
        if prior.per_source:
            hyper_and_statistics = jax.tree.map(to_program_layout, hyper_and_statistics)
        return prior.build_posterior(name, *hyper_and_statistics, *factor)


def update_rows(
    pieces: Pieces,
    mean: Float[Array, "row entry"],
    factor: Sequence[Array],
    mask: Array,
    row_count: Array | int,
    known: Float[Array, "row entry"] | None = None,
    key: Array | None = None,
) -> RowPosterior:
    """Update the posterior of x, one row after another (eqs. 20-23).

    The expected log likelihood is linear_term . x - x . gram . x / 2 - extra_precision x^2 / 2.

    Args:
        pieces: The prior, shared by all rows or with a leading row axis.
        mean: The current posterior mean.
        factor: `linear_term` (row, entry), `gram` (row, row, entry) and `extra_precision`
            (row, entry). An entry axis of length 1 broadcasts.
        mask: 0 on padding entries, and 1 elsewhere.
        row_count: The number of leading rows to update. The others keep their mean.
        known: Values that replace entries, and NaN where an entry is free. The factor of a
            replaced entry sees no data.
        key: If given, each row is sampled from its factor, which makes this a Gibbs sweep.

    Returns:
        The updated factors.
    """
    linear_term, gram, extra_precision = factor
    diagonal = jnp.diagonal(gram).T
    precision = jnp.maximum(diagonal + extra_precision, MIN_PRECISION)
    if known is not None:
        precision = jnp.where(jnp.isnan(known), precision, MIN_PRECISION)

    def update_row(row: Array, posterior: RowPosterior) -> RowPosterior:
        row_pieces = pieces
        if pieces.rates.ndim != 1:
            row_pieces = jax.tree.map(lambda leaf: leaf[row], pieces)
        off_diagonal = jnp.where(jnp.arange(len(mean))[:, None] == row, 0, gram[row])
        if off_diagonal.shape[-1] == 1:
            linear = linear_term[row] - off_diagonal[:, 0] @ posterior.mean
        else:
            linear = linear_term[row] - (off_diagonal * posterior.mean).sum(0)
        free_mask = True if known is None else jnp.isnan(known[row])
        # Without the barrier, XLA recomputes this term in every loop of the tilt.
        linear = lax.optimization_barrier(linear * free_mask)
        tilted = tilt_prior(row_pieces, linear, precision[row])
        value = tilted.mean
        variance = tilted.variance * free_mask
        if key is not None:
            value = sample_tilted(row_pieces, tilted, jax.random.fold_in(key, row))
            variance = 0 * variance
        row_posterior = RowPosterior(
            apply_known_values(value, None if known is None else known[row]) * mask,
            variance * mask,
            linear,
            precision[row],
            (tilted.kl * mask).sum(),
            compute_statistics(row_pieces, tilted, mask),
        )
        updated: RowPosterior = jax.tree.map(
            lambda rows, new_row: lax.dynamic_update_index_in_dim(rows, new_row, row, 0),
            posterior,
            row_posterior,
        )
        return updated

    zeros = jnp.zeros_like(mean)
    zero_sums = jnp.zeros((len(mean), pieces.rates.shape[-1]), mean.dtype)
    statistics = SufficientStatistics(zero_sums, zero_sums, zero_sums)
    initial = RowPosterior(mean, zeros, zeros, precision, zeros[:, 0], statistics)
    result: RowPosterior = lax.fori_loop(0, row_count, update_row, initial)
    return result
