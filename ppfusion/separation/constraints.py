"""Known sources, known mixing weights and closure: validation, and matching to a free fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.inference.factorization import Factors
from ppfusion.operators import flatten_grid
from ppfusion.preprocessing.observations import to_numeric_array
from ppfusion.priors import Prior
from ppfusion.separation.config import ConstraintConfig
from ppfusion.separation.table import Table

CONFIG = ConstraintConfig()


@dataclass(frozen=True)
class Constraints:
    """What the user knows of the first sources, in the data's units. NaN marks a free entry."""

    sources: Float[np.ndarray, "known_source pixel"]
    mixing: Float[np.ndarray, "known_weight channel"]
    sum_to_one: bool

    @property
    def min_sources(self) -> int:
        """The number of sources that the constraints imply; 0 if there are no constraints."""
        return max(len(self.sources), len(self.mixing), int(self.sum_to_one))

    @property
    def argument_names(self) -> str:
        """The arguments of `separate` that were given, for messages."""
        is_given = {
            "known_sources": len(self.sources),
            "known_mixing": len(self.mixing),
            "sum_to_one": self.sum_to_one,
        }
        return " and ".join(name for name in is_given if is_given[name])

    def validate_closure(self, num_sources: int) -> None:
        """Raise ValueError if all weights of a channel are known and do not sum to 1."""
        if not self.sum_to_one or len(self.mixing) != num_sources:
            return
        channels = np.flatnonzero(np.abs(self.mixing.sum(0) - 1) > 1e-3)
        if channels.size:
            raise ValueError(
                f"known_mixing gives every weight of channel {channels[0]}, and their sum "
                "contradicts sum_to_one."
            )


def validate_constraints(
    table: Table, grid: tuple[int, ...], known_sources: Any, known_mixing: Any, sum_to_one: bool
) -> Constraints:
    """Return those arguments of `separate` as `Constraints`, or raise ValueError."""
    num_channels = len(table.y)
    sources: np.ndarray = np.zeros((0, *grid))
    if known_sources is not None:
        sources = to_numeric_array(known_sources, "known_sources").astype(float)
    if sources.shape == grid:
        sources = sources[None]
    mixing: np.ndarray = np.zeros((num_channels, 0))
    if known_mixing is not None:
        mixing = to_numeric_array(known_mixing, "known_mixing").astype(float)
    if mixing.ndim == 1:
        mixing = mixing[:, None]

    if sources.shape[1:] != grid or mixing.ndim != 2 or len(mixing) != num_channels:
        raise ValueError(
            f"known_sources must be (source, *{grid}) and known_mixing ({num_channels}, source), "
            f"with NaN where free; their shapes are {sources.shape} and {mixing.shape}."
        )
    _validate_support("known_sources", sources, table.source_prior)
    _validate_support("known_mixing", mixing, table.mixing_prior)
    excess_channels = np.flatnonzero(np.nansum(mixing, 1) > 1 + 1e-6)
    if sum_to_one and excess_channels.size:
        raise ValueError(
            f"known_mixing sums to more than 1 in channel {excess_channels[0]}, which contradicts "
            "sum_to_one."
        )
    return Constraints(flatten_grid(sources), mixing.T, sum_to_one)


def _validate_support(name: str, values: np.ndarray, prior: Prior) -> None:
    """Raise ValueError if `values` lie outside the support of `prior` by more than noise."""
    minimum = -CONFIG.max_negative_fraction * np.fmax.reduce(values, None, initial=0)
    if np.isinf(values).any() or (not prior.signed and (values < minimum).any()):
        raise ValueError(f"{name} has infinite or negative values, which contradicts its prior.")


def match_constraints(
    table: Table, factors: Factors, constraints: Constraints
) -> tuple[Table, Factors, Float[np.ndarray, " source"]]:
    """Assign the sources of a free fit to the constraints.

    Returns:
        The constrained table; `factors` in the order of the constraints; and the gains that convert
        each source's weights to the user's, which are NaN where the scale is free.
    """
    count, num_channels = factors.mixing.shape
    known_sources, known_mixing = (
        np.pad(known, [(0, count - len(known)), (0, 0)], constant_values=np.nan)
        for known in (constraints.sources / table.scale, constraints.mixing)
    )
    closure_gains = np.full(count, np.nan)
    if constraints.sum_to_one:
        closure_gains = scipy.optimize.nnls(factors.mixing.T, np.ones(num_channels))[0]
        closure_gains = np.maximum(closure_gains, 1e-3 * closure_gains.max())

    pair_gains, costs = np.zeros((2, count, count))
    for known, fitted in np.ndindex(count, count):
        source_gain, source_error = _fit_gain(factors.sources[fitted], known_sources[known])
        mixing_gain, mixing_error = _fit_gain(
            factors.mixing[fitted], known_mixing[known], closure_gains[fitted]
        )
        positive_gains = (gain for gain in (1 / source_gain, mixing_gain) if gain > 0)
        pair_gains[known, fitted] = next(positive_gains, closure_gains[fitted])
        # The last term keeps unconstrained sources in their order.
        costs[known, fitted] = source_error + mixing_error + 1e-9 * (known - fitted) ** 2
    order = scipy.optimize.linear_sum_assignment(costs)[1]
    gains = pair_gains[np.arange(count), order]

    scale = np.nan_to_num(gains, nan=1.0)[:, None]
    table = replace(
        table,
        known_sources=None if np.isnan(known_sources).all() else known_sources * scale,
        known_mixing=None if np.isnan(known_mixing).all() else known_mixing / scale,
        closure=gains if constraints.sum_to_one else None,
    )
    return table, Factors(factors.mixing[order], factors.sources[order]), gains


def _fit_gain(fitted: np.ndarray, known: np.ndarray, gain: float = np.nan) -> tuple[float, float]:
    """Return the least-squares multiple of `fitted` in `known`, and its relative squared error.

    A `gain` that is not NaN is used as given. The result is NaN if `known` has no nonzero entry.
    """
    mean_square = np.mean(fitted**2) + 1e-30
    is_known = ~np.isnan(known)
    fitted, known = fitted[is_known], known[is_known]
    if not known.any():
        return np.nan, float(np.sum(fitted**2) / mean_square / max(len(fitted), 1))
    if np.isnan(gain):
        min_gain = 1e-3 * np.abs(known).max() / mean_square**0.5
        gain = max(fitted @ known / (fitted @ fitted + 1e-30), min_gain)
    squared_error = np.mean((gain * fitted - known) ** 2)
    return gain, float(squared_error / max(np.mean(known**2), gain**2 * mean_square))
