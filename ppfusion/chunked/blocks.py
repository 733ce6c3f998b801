"""`BlockSet`: the passes over all blocks of a Dask array, from which only small results return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from ppfusion.chunked import config
from ppfusion.chunked.checkpoint import resume_arrays
from ppfusion.chunked.layout import get_spatial_axes
from ppfusion.chunked.part import sample_all_blocks
from ppfusion.optional import import_optional

type Sums = dict[str, Any]
"""Sufficient statistics by name. Those of two blocks add, and an absent one is zero."""


def add_sums(parts: Iterable[Sums]) -> Sums:
    """Return the total of each statistic, in double precision."""
    total: Sums = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, np.float64(0)) + np.asarray(value)
    return total


class Block(NamedTuple):
    """One block, with its overlap."""

    values: Float[np.ndarray, "channel *grid"]
    core: tuple[slice, ...]
    """Along each spatial axis, the part of `values` that no other block counts."""
    origin: tuple[int, ...]
    """The spatial index of the first of `values` in the whole grid."""

    def create_core_mask(self, space: tuple[int, ...]) -> Bool[np.ndarray, "*space"]:
        """Return `core` as a mask, given the block's spatial shape."""
        mask = np.zeros(space, bool)
        mask[self.core] = True
        return mask


@dataclass(frozen=True)
class BlockSet:
    """Chunked data whose blocks are independent given the instrument and their overlap."""

    y: xr.DataArray
    """Lazy, with shape (channel, *grid)."""
    blocks: Any
    """The same values as a Dask array with all channels in each block."""
    seed: int
    directory: Path | None = None
    """The checkpoint directory of these data."""
    overlap: dict[int, int] = field(default_factory=dict)
    """The number of cells that each block shares with a neighbour, by axis."""

    def add_overlap(self, reach: Int[np.ndarray, " axis"]) -> Self:
        """Return the set whose `blocks` extend by `reach` and a margin along each split axis."""
        axes = get_spatial_axes(self.y.dims)
        margin = config.CONFIG.margin_1d if len(axes) == 1 else config.CONFIG.margin_nd
        overlap = {
            axis: int(size) + margin
            for axis, size in zip(axes, reach)
            if self.blocks.numblocks[axis] > 1
        }
        blocks = import_optional("dask.array", "dask").overlap.overlap(self.blocks, overlap, "none")
        return replace(self, blocks=blocks, overlap=overlap)

    def sample_pixels(self, direction: Float[np.ndarray, " channel"] | None = None) -> xr.DataArray:
        """Return a sample that includes the most novel pixels, or those farthest on `direction`."""
        return sample_all_blocks(self.y, self.blocks, self.seed, direction)

    def _locate_block(self, index: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[int, ...]]:
        """Return the `core` and the `origin` of the block at `index`."""
        core, origin = [], []
        for axis in get_spatial_axes(self.y.dims):
            sizes, position = self.blocks.chunks[axis], index[axis]
            depth = self.overlap.get(axis, 0)
            stop = sizes[position] - depth * (position + 1 < len(sizes))
            core.append(slice(depth * (position > 0), stop))
            origin.append(sum(sizes[:position]) - 2 * depth * position)
        return tuple(core), tuple(origin)

    def sum_blocks(self, function: Callable[..., Sums], *inputs: Any) -> Sums:
        """Return the sum of `function(block, *inputs)` over each `Block`.

        A checkpoint holds the sum under a hash of the arrays in `inputs`.
        """
        dask = import_optional("dask", "dask")
        shared = [dask.delayed(value, traverse=False) for value in inputs]
        tasks = [
            dask.delayed(function)(dask.delayed(Block)(values, *self._locate_block(index)), *shared)
            for index, values in np.ndenumerate(self.blocks.to_delayed())
        ]
        while len(tasks) > config.CONFIG.reduction_width:
            groups = batched(tasks, config.CONFIG.reduction_width)
            tasks = [dask.delayed(add_sums)(group) for group in groups]
        return resume_arrays(
            self.directory and self.directory / "passes",
            [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, np.ndarray)],
            lambda: add_sums(dask.compute(*tasks)),
        )
