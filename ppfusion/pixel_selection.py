"""The choice of the pixels that stand for a large table."""

import numpy as np


def select_pixels(
    priority: np.ndarray, novelty: np.ndarray, count: int, novel_fraction: float = 0.1
) -> np.ndarray:
    """Return the sorted indices of `count` pixels: the most novel, then those of least `priority`.

    With random priorities this is a uniform sample that cannot miss a rare source or a spike.
    """
    novel_count = int(novel_fraction * count)
    priority = priority.copy()
    priority[np.argpartition(-novelty, novel_count)[:novel_count]] = -1
    return np.sort(np.argpartition(priority, count - 1)[:count])
