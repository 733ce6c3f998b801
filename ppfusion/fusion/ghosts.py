"""Detection of what moved between the frames of a bracket.

A moving object is an outlier in all colours of a pixel at once, and in its neighbours. Deciding
each cell alone would mix the colours of the object and its background.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from ppfusion.fusion.config import GHOSTS
from ppfusion.fusion.merge import InvertedReadings

type FrameMasks = Bool[np.ndarray, "sensor row column"]


def select_stride(shape: tuple[int, ...]) -> int:
    """Return the spacing of the pixels at which frames of this `shape` are compared."""
    return 1 + int(np.searchsorted(GHOSTS.stride_pixel_counts, shape[0] * shape[1]))


def _compute_interval(
    readings: InvertedReadings, sensor: int, log_exposure: float, is_excluded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of log radiance that one frame allows. A clipped cell has only one bound."""
    drive, precision, censoring = (np.asarray(values[sensor]) for values in readings)
    estimate = drive - np.float32(log_exposure)
    margin = GHOSTS.noise_threshold / np.sqrt(precision + 1e-12) + GHOSTS.tolerance
    low = np.where(is_excluded | (censoring < 0), -np.inf, estimate - margin)
    return low, np.where(is_excluded | (censoring > 0), np.inf, estimate + margin)


def _reduce_neighbours(function: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Return the `function`, np.minimum or np.maximum, of each 3 x 3 window of the last axes."""
    for _ in range(2):
        padded = np.pad(values, [(0, 0), (1, 1), (0, 0)], "edge")
        values = function(function(padded[:, :-2], padded[:, 2:]), values).swapaxes(1, 2)
    return values


def _find_fill_colour_pixels(censoring: np.ndarray) -> FrameMasks:
    """Return the pixels near any whose colours all clip, at both ends, as a fill colour does."""
    is_painted = (censoring != 0).all(1) & (np.ptp(censoring, axis=1) == 2)
    return _reduce_neighbours(np.maximum, is_painted) if is_painted.any() else is_painted


def find_moved_pixels(
    readings: InvertedReadings, log_exposures: Float[np.ndarray, " sensor"]
) -> FrameMasks:
    """Return the pixels at which each frame shows something other than the middle exposure does.

    The frames are taken outwards from that one, and each is compared with all that were accepted
    before it. So the result also shows one moment where the middle exposure is clipped.

    Args:
        readings: Arrays of shape (sensor, plane, row, column).
        log_exposures: One for each sensor.
    """
    ranks = np.argsort(np.argsort(log_exposures))
    anchor, *others = np.argsort(np.abs(ranks - (len(ranks) - 1) // 2 + 0.25)).tolist()
    is_moved = _find_fill_colour_pixels(np.asarray(readings.censoring))
    low, high = _compute_interval(readings, anchor, log_exposures[anchor], is_moved[anchor])
    for sensor in others:
        frame_low, frame_high = _compute_interval(
            readings, sensor, log_exposures[sensor], is_moved[sensor]
        )
        # A neighbour's value is no conflict, since leaves and edges sway by a pixel.
        is_above = frame_low > _reduce_neighbours(np.maximum, high)
        is_conflict = (is_above | (frame_high < _reduce_neighbours(np.minimum, low))).any(0)
        density = ndimage.uniform_filter(is_conflict.astype(np.float32), GHOSTS.window_size)
        if (is_object := density > GHOSTS.min_density).any():
            is_moved[sensor] |= ndimage.maximum_filter(is_object, GHOSTS.dilation_size)
        is_accepted = ~(is_moved[sensor] | is_conflict)
        np.maximum(low, frame_low, out=low, where=is_accepted)
        np.minimum(high, frame_high, out=high, where=is_accepted)
    return np.asarray(is_moved & ~is_moved.all(0))


def expand_masks(masks: FrameMasks, shape: tuple[int, ...]) -> FrameMasks:
    """Return `masks` of every `select_stride`-th pixel on the whole grid of `shape`."""
    stride = select_stride(shape)
    return masks.repeat(stride, 1).repeat(stride, 2)[:, : shape[0], : shape[1]]
