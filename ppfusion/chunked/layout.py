"""Axes and chunk sizes of a Dask array."""

import math
from collections.abc import Hashable
from itertools import batched
from typing import Any

import xarray as xr

from ppfusion.chunked import config
from ppfusion.io.lazy_array import find_contiguous_source
from ppfusion.preprocessing.observations import GRID_DIMS, rename_channel_dim
from ppfusion.preprocessing.tiling import compute_box_shape


def label_axes(y: Any, channel_axis: int | str | None) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the data with named axes, and the same data as (channel, *grid).

    Raises:
        ValueError: The shape or the type does not suit `channel_axis`.
    """
    grid_ndim = y.ndim - (channel_axis is not None)
    is_axis = channel_axis in (None, *range(-y.ndim, y.ndim), *getattr(y, "dims", ()))
    if grid_ndim not in GRID_DIMS or not is_axis or y.dtype.kind not in "biuf" or not y.size > 0:
        raise ValueError(
            f"Chunked data of shape {y.shape} and type {y.dtype} do not suit "
            f"channel_axis={channel_axis!r}."
        )
    if not isinstance(y, xr.DataArray):
        has_colour = grid_ndim == 3 and y.shape[-1] == 3 and channel_axis not in (-1, 3)
        dims = ["row", "column", "colour"] if has_colour else list(GRID_DIMS[grid_ndim])
        if isinstance(channel_axis, int):
            dims.insert(channel_axis % y.ndim, "channel")
        y = xr.DataArray(xr.Variable(dims, y))
    if channel_axis is None:
        y = rename_channel_dim(y)
        return y, y.expand_dims("channel")
    channel_dim = channel_axis if isinstance(channel_axis, str) else y.dims[channel_axis]
    return y, y.transpose(channel_dim, ...)


def get_spatial_axes(dims: tuple[Hashable, ...]) -> list[int]:
    """Return the axes of (channel, *grid) data that are neither channels nor colours."""
    return [axis for axis, dim in enumerate(dims) if axis > 0 and dim != "colour"]


def rechunk_blocks(y: xr.DataArray, original: xr.DataArray) -> Any:
    """Return the Dask array of (channel, *grid) data, with all channels and colours in each block.

    Stored chunks are kept if their size is suitable. `original` is `y` with its axes as given. If
    it is a file without chunks, each block is read directly, so none passes between workers.
    """
    data: Any = y.data
    spatial_axes = get_spatial_axes(y.dims)
    unsplit = {axis: -1 for axis in range(y.ndim) if axis not in spatial_axes}
    cells_per_pixel = math.prod(y.shape[axis] for axis in unsplit)
    pixel_count = max(config.CONFIG.max_block_cell_count // cells_per_pixel, 1)
    grid = [y.shape[axis] for axis in spatial_axes]
    if source := find_contiguous_source(original.data):
        chunks: dict[Hashable, tuple[int, ...]] = {
            y.dims[axis]: _align_chunks((y.shape[axis],), size)
            for axis, size in zip(spatial_axes, compute_box_shape(grid, pixel_count))
        }
        blocks = source.to_dask(tuple(chunks.get(dim, -1) for dim in original.dims))
        return xr.Variable(original.dims, blocks).set_dims(y.dims).data
    stored_shape = [int(data.chunksize[axis]) for axis in spatial_axes]
    if pixel_count / 16 < math.prod(stored_shape) <= pixel_count:
        return data.rechunk(unsplit)
    is_too_large = math.prod(stored_shape) > pixel_count
    block_shape = compute_box_shape(stored_shape if is_too_large else grid, pixel_count)
    aligned = {
        axis: _align_chunks(data.chunks[axis], size)
        for axis, size in zip(spatial_axes, block_shape)
    }
    return data.rechunk(unsplit | aligned)


def _align_chunks(stored_sizes: tuple[int, ...], max_size: int) -> tuple[int, ...]:
    """Return sizes of at most `max_size` that each join whole stored chunks, or divide one."""
    if max(stored_sizes) <= max_size:
        return tuple(map(sum, batched(stored_sizes, max_size // max(stored_sizes))))
    sizes = []
    for stored_size in stored_sizes:
        count = math.ceil(stored_size / max_size)
        sizes += [(stored_size + index) // count for index in range(count)]
    return tuple(sizes)
