"""Lays a result out as the rows of a table."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.tables.headers import AxisTitle, Corner

# The labels of these columns need no title.
UNTITLED_DIMS = ("bin", "channel", "source", "value", "drive", "axis")
# These coordinates come from the metadata of files, and not from the columns of a table.
FILE_COORDS = ("exposure_time", "exposure", "sample_rate", "rate")


def _build_title(array: xr.DataArray, dim: Any) -> AxisTitle:
    return AxisTitle(str(dim), str(array[dim].attrs.get("units", "")))


def _to_cells(values: Any) -> list[Any]:
    """Return built-in values. A float32 becomes the float with its shortest spelling."""
    if values.dtype.kind != "f":
        values = values.astype(int if values.dtype.kind in "biu" else str)
    elif values.dtype != float:
        values = values.astype(str).astype(float)
    cells: list[Any] = values.tolist()
    return cells


def iterate_rows(array: xr.DataArray, max_width: float = math.inf) -> Iterator[list[Any]]:
    """Yield a header, and then the labelled rows of `array`.

    Spectra lie in columns if they did in the input, or if a row would exceed `max_width` cells.
    Axes after the second are flattened into it.
    """
    if array.ndim < 2:
        array = array.expand_dims("dim_0") if array.ndim == 0 else array
        array = array.expand_dims(value=[str(array.name or "value")], axis=1)
    elif array.ndim == 2:
        file_dims = list(array.attrs.get("file_sizes", ()))
        was_in_columns = array.attrs.get("spectra") == "columns" and file_dims[-1:] == [
            array.dims[1]
        ]
        array = array.T if was_in_columns or array.shape[1] >= max_width else array
    row_dim, column_dim = array.dims[:2]
    values = array.values.reshape(len(array), -1)
    column_labels = _to_cells(
        array[column_dim].values if array.ndim == 2 else np.arange(values.shape[1])
    )
    if column_dim == "source" and array.ndim == 2:
        column_labels = [f"source {label}" for label in column_labels]
    column_title = _build_title(array, column_dim)
    is_titled = column_title.units or column_dim not in UNTITLED_DIMS
    corner = Corner(
        _build_title(array, row_dim),
        column_title
        if is_titled and array.ndim == 2 and column_dim in array.coords
        else AxisTitle(),
        str(array.attrs.get("units", "")),
    )
    positions = {
        str(name): coord.values
        for name, coord in array.coords.items()
        if coord.dims == (row_dim,) and name not in (row_dim, *FILE_COORDS)
    }
    yield [str(corner), *positions, *column_labels]
    row_labels = zip(*map(_to_cells, (array[row_dim].values, *positions.values())))
    for labels, row in zip(row_labels, values):
        yield [*labels, *_to_cells(row)]
