"""Overlapping tiles of one shape, so that a large grid needs bounded memory and one compilation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# Cells in a tile: enough that the overlap costs little, and few enough for fast FFTs.
TILE_CELL_COUNT = 2**19


class Tile(NamedTuple):
    """Indices into the last axes."""

    input_index: tuple[Any, ...]
    """The tile's input, within the data."""
    crop_index: tuple[Any, ...]
    """The part of the tile's result that is used."""
    output_index: tuple[Any, ...]
    """The destination of that part, within the full result."""


def compute_box_shape(grid: Sequence[int], cell_count: int) -> list[int]:
    """Return the most nearly square shape of about `cell_count` cells that fits in `grid`."""
    shape = list(grid)
    # Short axes come first, so that the long ones make up for what they cannot hold.
    for assigned_count, axis in enumerate(sorted(range(len(grid)), key=grid.__getitem__)):
        shape[axis] = min(
            grid[axis], math.ceil(cell_count ** (1 / (len(grid) - assigned_count)) - 1e-6)
        )
        cell_count = math.ceil(cell_count / shape[axis])
    return shape


def _split_axis(
    size: int, length: int, halo: int, margin: tuple[int, int], is_exact: bool
) -> list[Tile]:
    """Return the tiles of one axis, with (start, stop) pairs as their fields."""
    length = max(length, 6 * halo)
    count = max(math.ceil((size - 2 * halo) / (length - 2 * halo)), 1)
    length = min(length, size) if is_exact else math.ceil((size - 2 * halo) / count) + 2 * halo
    starts = np.linspace(0, size - length, count).round().astype(int).tolist()
    boundaries = [
        (left + right + length) // 2 + margin[0] for left, right in itertools.pairwise(starts)
    ]
    edges = itertools.pairwise([0, *boundaries, size + sum(margin)])
    return [
        Tile((start, start + length), (low - start, high - start), (low, high))
        for start, (low, high) in zip(starts, edges)
    ]


def generate_tiles(
    grid: Sequence[int],
    halos: Sequence[int],
    margins: Sequence[tuple[int, int]],
    size_fraction: float = 1,
    is_exact: bool = False,
) -> Iterator[Tile]:
    """Yield overlapping tiles of one shape that cover `grid`.

    Args:
        grid: The shape to cover.
        halos: Along each axis, how far a tile's input extends beyond the part that is used.
        margins: Along each axis, how far a result extends before and after its input.
        size_fraction: The size of a tile, as a fraction of `TILE_CELL_COUNT`.
        is_exact: Keep that size and let the tiles overlap more, so that grids share a compilation.
    """
    shape = compute_box_shape(grid, math.ceil(size_fraction * TILE_CELL_COUNT))
    for spans in itertools.product(
        *map(_split_axis, grid, shape, halos, margins, itertools.repeat(is_exact))
    ):
        yield Tile(
            *((..., *(slice(*interval) for interval in intervals)) for intervals in zip(*spans))
        )
