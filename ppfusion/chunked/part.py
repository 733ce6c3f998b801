"""Selection of the part of a Dask array on which the instrument is fitted."""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from ppfusion.chunked import config
from ppfusion.chunked.layout import get_spatial_axes
from ppfusion.optional import import_optional
from ppfusion.pixel_selection import select_pixels
from ppfusion.preprocessing.subsampling import get_window_index, select_window
from ppfusion.preprocessing.tiling import compute_box_shape


def _sample_block(
    block: Float[np.ndarray, "channel *grid"],
    fraction: float,
    seed: int,
    direction: Float[np.ndarray, " channel"] | None,
) -> Float[np.ndarray, "channel pixel"]:
    """Return that `fraction` of the block's pixels, with its most novel ones among them."""
    pixels = block.reshape(len(block), -1)
    pixel_count = pixels.shape[1]
    priority = np.random.default_rng(seed).random(pixel_count)
    scaled = np.nan_to_num(pixels.astype(np.float32), copy=False)
    scaled /= max(scaled.max(), -scaled.min()) or 1
    count = int(np.ceil(fraction * pixel_count))
    if direction is None:
        novel_fraction = config.CONFIG.novel_fraction
        is_sampled = priority < max(fraction, config.CONFIG.min_novelty_sample_size / pixel_count)
        sample = scaled[:, is_sampled]
        rank = min(config.CONFIG.novelty_rank, len(block) // 2)
        components = np.linalg.eigh(sample @ sample.T)[1][:, -rank:]
        novelty = np.einsum("cp,cp->p", scaled, scaled) - ((components.T @ scaled) ** 2).sum(0)
    else:
        novel_fraction = config.CONFIG.directed_novel_fraction
        count = max(count, int(np.ceil(1 / novel_fraction)))
        distance = direction.astype(np.float32) @ scaled
        novelty = np.abs(distance - np.median(distance))
    return pixels[:, select_pixels(priority, novelty, min(count, pixel_count), novel_fraction)]


def sample_all_blocks(
    y: xr.DataArray, blocks: Any, seed: int, direction: Float[np.ndarray, " channel"] | None
) -> xr.DataArray:
    """Return (channel, sampled_pixel) data, drawn from every block of (channel, *grid) `y`."""
    dask = import_optional("dask", "dask")
    pixel_count = max(config.CONFIG.part_cell_count // len(y), config.CONFIG.min_part_pixel_count)
    samples = [
        dask.delayed(_sample_block)(block, pixel_count / y[0].size, seed + index, direction)
        for index, block in enumerate(blocks.to_delayed().ravel())
    ]
    coords = {name: coord for name, coord in y.coords.items() if coord.dims == y.dims[:1]}
    attrs = {key: value for key, value in y.attrs.items() if key != "picture_shape"}
    values = np.hstack(dask.compute(*samples))
    return xr.DataArray(values, coords, (y.dims[0], "sampled_pixel"), y.name, attrs)


def _measure_activity(block: np.ndarray, axes: list[int]) -> tuple[float, np.ndarray]:
    """Return the block's mean absolute difference, and the centre of its most active window."""
    values = block.astype(np.float32)
    differences = np.diff(values, axis=axes[-1], append=values.take([-1], axes[-1]))
    other_axes = tuple(axis for axis in range(block.ndim) if axis not in axes)
    activity = np.nan_to_num(np.abs(differences)).sum(other_axes)
    cell_count = config.CONFIG.part_cell_count // len(block)
    window = select_window(activity, cell_count, [1] * len(axes))
    return float(activity[get_window_index(window)].mean()), np.mean(window, 1)


def load_active_window(y: xr.DataArray, blocks: Any) -> xr.DataArray:
    """Return the window of (channel, *grid) `y` about its most active region, in memory."""
    dask = import_optional("dask", "dask")
    axes = get_spatial_axes(y.dims)
    tasks = [dask.delayed(_measure_activity)(block, axes) for block in blocks.to_delayed().ravel()]
    activities, centres = zip(*dask.compute(*tasks))
    best = int(np.argmax(activities))
    block_index = np.unravel_index(best, blocks.numblocks)
    grid = [y.shape[axis] for axis in axes]
    shape = compute_box_shape(grid, config.CONFIG.part_cell_count // len(y))
    window = {}
    for axis, size, centre in zip(axes, shape, centres[best]):
        block_start = sum(blocks.chunks[axis][: block_index[axis]])
        start = int(np.clip(block_start + centre - size / 2, 0, y.shape[axis] - size))
        window[y.dims[axis]] = slice(start, start + size)
    return y.isel(window).compute()
