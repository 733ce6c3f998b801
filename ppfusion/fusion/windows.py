"""Selection of the part of the data that a program sees."""

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from ppfusion.fusion.config import CLOCKS, WINDOWS
from ppfusion.fusion.registration import compute_correlation
from ppfusion.preprocessing.subsampling import select_window

type Frames = Float[np.ndarray, "sensor plane *space"]
type Ranges = tuple[tuple[int, int], ...]


def mask_silences(tracks: Float[np.ndarray, "sensor sample"], sample_rate: float | None) -> None:
    """Set to NaN the runs in which one standardized track is muted while the others are not."""
    length = max(round(WINDOWS.block_seconds * (sample_rate or CLOCKS.default_sample_rate)), 256)
    block_count = tracks.shape[1] // length
    if block_count < 2 * WINDOWS.min_silent_block_count:
        return
    blocks = tracks[:, : block_count * length].reshape(len(tracks), block_count, length)
    powers = np.ma.masked_invalid(np.einsum("sbn,sbn->sb", blocks, blocks) / length)
    floors = np.array([np.quantile(row.compressed(), 0.1) if row.count() else 0 for row in powers])
    for sensor, track in enumerate(tracks):
        is_quiet = (powers[sensor] <= WINDOWS.quiet_ratio * floors[sensor]).filled(False)
        is_quiet = ndimage.binary_opening(is_quiet, np.ones(WINDOWS.min_silent_block_count))
        live_levels = powers[:, ~is_quiet & ~np.ma.getmaskarray(powers[sensor])].mean(1)
        for (run,) in ndimage.find_objects(ndimage.label(is_quiet)[0]):
            levels = powers[:, run].mean(1)
            is_active = levels > floors + WINDOWS.min_activity * (live_levels - floors)
            is_active &= levels > WINDOWS.active_ratio * floors
            is_below = live_levels[sensor] > WINDOWS.quiet_ratio * levels[sensor]
            is_muted = bool(np.ma.filled(is_below, False))
            if not np.ptp(blocks[sensor, run]):  # Digital silence needs only live neighbours.
                is_muted, is_active = True, levels > WINDOWS.quiet_ratio * levels[sensor]
            if is_muted and is_active.filled(False).sum() > (levels.count() - 1) / 2:
                track[run.start * length : run.stop * length] = np.nan


def find_sensor_changes(tracks: Float[np.ndarray, "sensor sample"], min_length: int) -> list[int]:
    """Return 0, the ends of the gaps of `min_length` samples or more, and the tracks' length."""
    sample_count, candidates, edges = tracks.shape[1], [], [0]
    for track in tracks:
        changes = np.flatnonzero(np.diff(np.isnan(track), prepend=False, append=False))
        gaps = changes.reshape(-1, 2)
        candidates += gaps[gaps[:, 1] - gaps[:, 0] >= min_length].ravel().tolist()
    for edge in sorted(candidates):
        if edges[-1] + min_length <= edge <= sample_count - min_length:
            edges.append(edge)
    return [*edges, sample_count]


def _score_cells(frames: Frames) -> Float[np.ndarray, "*space"]:
    """Return a score that grows with the number of readings of a cell, and with their variation."""
    score = np.ones(frames.shape[2:], np.float32)
    for planes in frames:
        plane = planes[0]
        activity = np.abs(plane - np.roll(plane, 1, -1)) if plane.ndim > 1 else np.abs(plane)
        score += np.sqrt(np.nan_to_num(activity, copy=False), out=activity) + 3 * ~np.isnan(plane)
    return score


def select_informative_window(frames: Frames, min_size: int, cell_count: int) -> Ranges:
    """Return the (start, stop) ranges of the window with the most readings and variation."""
    score = _score_cells(frames)
    return tuple(select_window(score, cell_count // frames.shape[1], [min_size] * score.ndim))


def _find_best_range(score: Float[np.ndarray, " sample"], length: int) -> tuple[int, int]:
    totals = np.r_[0, np.cumsum(score, dtype=float)]
    start = int(np.argmax(totals[length:] - totals[:-length]))
    return start, start + length


def select_track_length(sample_count: int) -> int:
    """Return the longest of `track_lengths` that fits, or all of a track that is shorter."""
    lengths = [length for length in WINDOWS.track_lengths if length <= sample_count]
    return max(lengths, default=sample_count)


def select_track_window(frames: Frames) -> Ranges:
    """Return the most informative window of `select_track_length` samples."""
    return (_find_best_range(_score_cells(frames), select_track_length(frames.shape[2])),)


def select_extra_windows(frames: Frames, window: Ranges) -> Ranges:
    """Return further ranges of tracks, for the sensors that have few readings in `window`.

    In each, such a sensor overlaps one that an earlier range has identified.
    """
    (start, stop), *other_axes = window
    if other_axes or stop - start == frames.shape[2]:
        return ()
    is_observed, is_selected = ~np.isnan(frames[:, 0]), np.zeros(frames.shape[2], bool)
    is_selected[start:stop] = True
    length = int(WINDOWS.extra_fraction * (stop - start))
    counts = is_observed[:, start:stop].sum(1)
    is_identified = np.arange(len(frames)) == counts.argmax()
    ranges = []
    while not is_identified.all():
        is_shared = is_observed & is_observed[is_identified].any(0)
        counts = np.where(is_identified, 0, is_shared.sum(1))
        if not counts.any():
            break
        sensor = counts.argmax()
        is_identified[sensor] = True
        selected_count = is_shared[sensor, is_selected].sum()
        if selected_count < WINDOWS.min_coverage * min(length, counts[sensor]):
            score = _score_cells(frames) * (is_shared[sensor] & ~is_selected)
            ranges.append(_find_best_range(score, length))
            is_selected[slice(*ranges[-1])] = True
    return tuple(ranges)


def select_stratified_cells(frames: Frames, seed: int) -> Int[np.ndarray, "plane pixel"]:
    """Return the flat indices of pixels that cover all brightnesses, including rare ones."""
    count, rng = WINDOWS.pointwise_cell_count // frames.shape[1], np.random.default_rng(seed)
    flat = frames.reshape(*frames.shape[:2], -1)
    plane_starts = flat.shape[2] * np.arange(flat.shape[1])[:, None]
    candidate_count = min(flat.shape[2], 16 * WINDOWS.pointwise_cell_count)
    candidates = rng.choice(flat.shape[2], candidate_count, replace=False)
    if len(candidates) <= count:
        return np.asarray(plane_starts + np.sort(candidates))
    values = flat[..., candidates].mean(1)
    reference = values[len(values) // 2]
    signs = np.sign([compute_correlation(reference, row, count) + 0.2 for row in values])
    brightness = signs @ np.nan_to_num(values)
    bins = np.digitize(brightness, np.histogram_bin_edges(brightness, 64))
    priority = rng.random(len(candidates)) * np.bincount(bins)[bins] ** 0.7
    priority += 1e6 * np.isnan(values).mean(0) ** 2
    selected: np.ndarray = candidates[np.argsort(priority)[:count]]
    return np.asarray(plane_starts + np.sort(selected))
