"""The registry of model families. Each model's package registers itself when it is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ppfusion.results.problem import Problem, ProgramOptions

if TYPE_CHECKING:
    from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class BlockProcessor:
    """How a fit to part of a Dask array is applied to each of its blocks."""

    output_name: str
    """The result that covers the whole grid."""
    process_block: Callable[[Fit, np.ndarray, bool], np.ndarray]
    """From the fit and a (channel, *grid) block to (source, *grid); if True, to the prediction."""
    compute_reach: Callable[[Fit], np.ndarray] | None = None
    """The cells along each spatial axis that one result depends on. None if cells are independent,
    in which case the fitted part is sampled from all blocks."""
    default_channel_axis: int | None = 0
    default_options: tuple[tuple[str, Any], ...] = ()
    """Replace the defaults of the public function that would tie the model to the whole grid."""
    fit_all_blocks: Callable[[xr.DataArray, Any, dict[str, Any]], Fit] | None = None
    """From a sample, its `BlockSet` and the options to a fit whose instrument suits all blocks."""
    continue_fit: Callable[[Fit, Any], Fit] | None = None
    """From the fit of a window and the overlapping `BlockSet` to the same."""
    shrink_fit: Callable[[Fit], Fit] = lambda fit: fit
    """Removes from a fit what its blocks do not need, since it is sent to every worker."""
    returns_sd: bool = False
    """Whether the result of `process_block` has its standard deviations below it. Otherwise they
    come from the draws of `Fit.transform`, and are saved only on request."""


@dataclass(frozen=True)
class ModelFamily:
    """Everything that generic code needs from one model's package."""

    problem_type: type[Problem[Any, Any]]
    options_type: type[ProgramOptions]
    preprocessing_type: type
    program: Callable[..., None] | None = None
    """The stock program; None for users' programs."""
    fit_data: Callable[..., Fit] | None = None
    """The public function, such as `separate`."""
    transform: Callable[[Fit, Any, Any], Fit] | None = None
    """Implements `Fit.transform(y, channels)`."""
    simulate: Callable[[Fit, Any, int | None], xr.DataArray] | None = None
    """Implements `Fit.simulate(signal, seed)`."""
    block_processor: BlockProcessor | None = None


FAMILIES: dict[str, ModelFamily] = {}
"""By `Problem.family_name`, which is also the model's name in a saved fit."""


def register_family(family: ModelFamily) -> None:
    """Add `family` to `FAMILIES`."""
    FAMILIES[family.problem_type.family_name] = family


def find_family(program: Any) -> ModelFamily | None:
    """Return the family whose stock program is `program` itself."""
    return next((family for family in FAMILIES.values() if family.program is program), None)
