"""Plots of labelled arrays with any number of grid dimensions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppfusion.report.config import CONFIG
from ppfusion.report.layout import GridLayout

type Limits = tuple[float, float]

STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's label is not TeX.
    "font.size": 11,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "axes.formatter.useoffset": False,
}


def create_axes_grid(count: int, column_count: int, aspect: float) -> tuple[Figure, list[Axes]]:
    """Return a figure of `count` axes, each `aspect` times as tall as it is wide."""
    row_count = math.ceil(count / column_count)
    row_height = CONFIG.figure_width / column_count * aspect + 0.35
    figure = Figure((CONFIG.figure_width, row_count * row_height), layout=GridLayout())
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    return figure, axes


def set_integer_ticks(axis: Axis, max_interval_count: int = 10) -> None:
    """Restrict the ticks of `axis` to integers."""
    axis.set_major_locator(MaxNLocator(max_interval_count, integer=True, min_n_ticks=1))


def format_label(label: object) -> str:
    """Return `label` as at most 24 characters."""
    text = f"{label:.6g}" if isinstance(label, float) else str(label)
    return text if len(text) <= 24 else f"{text[:11]}…{text[-12:]}"


def format_labels(array: xr.DataArray, dim: Hashable) -> list[str]:
    """Return a label for each coordinate of `dim`. A number is prefixed with the name `dim`."""
    prefix = format_label(dim)
    return [
        format_label(value) if isinstance(value, str) else f"{prefix} {format_label(value)}"
        for value in array[dim].values.tolist()
    ]


def get_axis_positions(array: xr.DataArray, dim: Hashable) -> tuple[np.ndarray, str]:
    """Return numeric positions along `dim`, and the axis label with any units."""
    coord = array[dim]
    units = coord.attrs.get("units")
    positions = coord.values if coord.dtype.kind in "iuf" else np.arange(coord.size)
    return positions, f"{dim} ({units})" if units else str(dim)


def move_colour_last(array: xr.DataArray) -> xr.DataArray:
    """Return `array` with its dimension `colour`, if any, where `imshow` expects it."""
    return array.transpose(..., "colour", missing_dims="ignore")


def subsample_for_display(array: xr.DataArray, dims: Sequence[Hashable]) -> xr.DataArray:
    """Return every n-th element along `dims`. A short dimension keeps at least 25 elements."""
    max_size = CONFIG.max_image_side if len(dims) > 1 else 50 * CONFIG.max_curve_points
    stride = math.ceil(max(array.sizes[dim] for dim in dims) / max_size)
    return array.isel(
        {dim: slice(None, None, min(stride, array.sizes[dim] // 50 + 1)) for dim in dims}
    )


def unflatten_pixels(array: xr.DataArray, data_attrs: Mapping[Any, Any]) -> xr.DataArray:
    """Return the last dimension as (row, column), if the data are images stored as a table."""
    shape = data_attrs.get("picture_shape")
    if shape is None or array.shape[-1] != math.prod(shape):
        return array
    values = array.values.reshape(*array.shape[:-1], *shape[::-1]).swapaxes(-1, -2)
    coords = {dim: array[dim] for dim in array.dims[:-1] if dim in array.coords}
    return xr.DataArray(values, coords, (*array.dims[:-1], "row", "column"))


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else np.nan


def compute_display_limits(values: np.ndarray, is_signed: bool = False) -> Limits:
    """Return colour limits that ignore the extreme 0.2%. They are symmetric if `is_signed`."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 1
    low, high = np.quantile(np.abs(finite) if is_signed else finite, [0.002, 0.998])
    if high <= low:
        low = finite.min()
        high = max(finite.max(), np.abs(finite).max() * 2 or 1)
    return (-high, high) if is_signed else (low, high)


def plot_curve(
    ax: Axes, array: xr.DataArray, interval: xr.DataArray | None = None, **style: Any
) -> None:
    """Plot a 1-D array, with a band for its (bound, bin) `interval`, or its envelope if long."""
    positions, axis_label = get_axis_positions(array, array.dims[0])
    block_size = array.size // CONFIG.max_curve_points
    if block_size > 1:
        blocks = array.values[: array.size // block_size * block_size].reshape(-1, block_size)
        low, high = np.fmin.reduce(blocks, 1), np.fmax.reduce(blocks, 1)
        ax.fill_between(positions[::block_size][: len(blocks)], low, high, linewidth=0.5, **style)
    else:
        (line,) = ax.plot(positions, array.values, **style)
        if interval is not None:
            low, high = interval.values
            ax.fill_between(positions, low, high, color=line.get_color(), alpha=0.3, linewidth=0)
    ax.set_xlabel(axis_label)
    ax.margins(x=0.01)


def plot_image(
    ax: Axes, array: xr.DataArray, is_signed: bool = False, limits: Limits | None = None
) -> None:
    """Plot a 2-D or RGB array, or a stack's maximum projection (its central plane if signed)."""
    is_rgb = array.ndim == 3 and array.shape[-1] == 3
    if array.ndim == 3 and not is_rgb:
        array = array[len(array) // 2] if is_signed else array.max(array.dims[:1])
    values = subsample_for_display(array, array.dims[:2]).values.astype(float)
    low, high = limits or compute_display_limits(values, is_signed)
    if is_rgb:
        values = np.clip(np.nan_to_num((values - low) / (high - low)), 0, 1)

    has_coords = not is_rgb and all(dim in array.coords for dim in array.dims[:2])
    extent = None
    if has_coords:
        rows, row_label = get_axis_positions(array, array.dims[0])
        columns, column_label = get_axis_positions(array, array.dims[1])
        ax.set(xlabel=column_label, ylabel=row_label)
        if min(array.shape) > 1:
            extent = columns[0], columns[-1], rows[-1], rows[0]
    else:
        ax.set(xticks=[], yticks=[], frame_on=False)

    colormap = "viridis" if has_coords else "gray"
    has_square_pixels = not has_coords and 0.2 < array.shape[0] / array.shape[1] < 5
    ax.imshow(
        values,
        "RdBu_r" if is_signed else colormap,
        vmin=low,
        vmax=high,
        extent=extent,
        aspect="equal" if has_square_pixels else "auto",
    )


def plot_gallery(
    arrays: Sequence[xr.DataArray],
    titles: Sequence[str],
    intervals: Sequence[xr.DataArray | None] | None = None,
    is_compact: bool = False,
    limits: Limits | None = None,
) -> Figure:
    """Return a figure with a curve for each 1-D array, or an image for each larger one.

    Args:
        arrays: Arrays of one shape.
        titles: One for each array.
        intervals: For each curve, its (bound, bin) interval.
        is_compact: Uses smaller axes, and gives each image its full range of values.
        limits: Colour limits that all images share.
    """
    if arrays[0].ndim == 1:
        column_count = 1 if len(arrays) <= 3 and not is_compact else 2
        figure, axes = create_axes_grid(len(arrays), column_count, 0.19 * column_count)
        for index, (ax, array) in enumerate(zip(axes, arrays)):
            plot_curve(ax, array, None if intervals is None else intervals[index])
    else:
        figure, axes = _create_image_grid(len(arrays), arrays[0].shape, is_compact)
        for ax, array in zip(axes, arrays):
            if limits is None and is_compact:
                plot_image(ax, array, limits=(float(array.min()), float(array.max())))
            else:
                plot_image(ax, array, limits=limits)
    for ax, title in zip(axes, titles):
        ax.set_title(title, loc="left")
    return figure


def _create_image_grid(
    count: int, shape: tuple[int, ...], is_compact: bool
) -> tuple[Figure, list[Axes]]:
    if count > 12:
        column_count = 5
    elif count > 4 or is_compact:
        column_count = 4
    else:
        column_count = count
    height, width = shape[:2] if shape[-1] == 3 else shape[-2:]
    if 0.4 < height / width < 1.6:
        aspect = min(height / width, 0.7 * column_count)
    else:
        aspect = min(0.9, 0.5 * column_count)
    return create_axes_grid(count, column_count, aspect)
