"""Selection of the cells that stand for a large data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from ppfusion.preprocessing.tiling import compute_box_shape


def select_window(
    score: Float[np.ndarray, "*grid"], cell_count: int, min_shape: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the (start, stop) pairs of the window with the highest total `score`.

    It has about `cell_count` cells and at least `min_shape`, or is the whole grid if that is
    less than 1.5 times as large.
    """
    shape = np.minimum(
        np.maximum(compute_box_shape(score.shape, cell_count), min_shape), score.shape
    )
    if score.size <= 1.5 * shape.prod():
        return [(0, size) for size in score.shape]
    return locate_window(score, shape)


def locate_window(
    score: Float[np.ndarray, "*grid"], shape: Int[np.ndarray, " axis"]
) -> list[tuple[int, int]]:
    """Return the (start, stop) pairs of the window of `shape` with the highest total `score`."""
    mean_scores = ndimage.uniform_filter(np.nan_to_num(score), shape, origin=-(shape // 2))
    mean_scores = mean_scores[
        tuple(slice(size - width + 1) for size, width in zip(score.shape, shape))
    ]
    corner = np.unravel_index(mean_scores.argmax(), mean_scores.shape)
    return [(int(start), int(start + size)) for start, size in zip(corner, shape)]


def select_central_window(grid: Sequence[int], cell_count: int) -> tuple[slice, ...]:
    """Return the most nearly square window of about `cell_count` cells at the centre of `grid`."""
    shape = compute_box_shape(grid, cell_count)
    return tuple(
        slice((size - width) // 2, (size + width) // 2) for size, width in zip(grid, shape)
    )


def get_window_index(window: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    """Return the index of the last axes that the (start, stop) pairs of `window` select."""
    return (..., *(slice(start, stop) for start, stop in window))
