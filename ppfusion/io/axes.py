"""Naming, recognising and comparing the axes of arrays."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Shaped

type Variable = xr.Variable[Any, Any, Any]
type Vector = Shaped[np.ndarray, " index"]

DEFAULT_DIMS = {1: ("bin",), 2: ("channel", "bin"), 3: ("channel", "row", "column")}
SPECTRAL_NAME = re.compile(
    r"wave|lambda|shift|energy|freq|theta|m/z|cm\^?-1|1/cm"
    r"|(?<![a-z])(bands?|wl|wv|wvl|wn|nm|k?ev|ppm)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class AxisConfig:
    """Thresholds for recognising and comparing axes."""

    min_length: int = 6
    """Fewer values are monotonic by chance too often to identify an axis."""
    max_step_ratio: float = 2.01
    """Rounding an even axis to integers gives steps of 1 and 2."""
    tolerance: float = 0.02
    """Axes this close, in steps, differ only by rounding or recalibration."""
    prefix_length: int = 64
    """Testing a prefix first rejects most long vectors without a full pass."""


AXIS_CONFIG = AxisConfig()


def label_default_dims(values: Any, name: str | None = None) -> xr.DataArray:
    """Wrap an array whose file does not name its axes."""
    # Given no name, xarray would take a Dask array's, which is a random key.
    return xr.DataArray(values, dims=DEFAULT_DIMS.get(values.ndim)).rename(name)


def is_spectral_name(name: Hashable) -> bool:
    """Return whether `name` denotes a spectral axis, such as "Wavelength (nm)"."""
    return SPECTRAL_NAME.search(str(name)) is not None


def is_image(array: xr.DataArray) -> bool:
    """Return whether `array` has the dimensions "row" and "column"."""
    return {"row", "column"} <= set(array.dims)


def is_monotonic(values: Vector) -> bool:
    """Return whether at least two numbers strictly increase or strictly decrease."""
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return False
    compare = np.greater if values[1] > values[0] else np.less
    prefix = values[: AXIS_CONFIG.prefix_length]
    return bool(compare(prefix[1:], prefix[:-1]).all() and compare(values[1:], values[:-1]).all())


def is_evenly_spaced(values: Vector) -> bool:
    """Return whether numbers are monotonic with steps of similar size."""
    if not is_monotonic(values):
        return False
    steps = np.abs(np.diff(values))
    return bool(steps.max() <= AXIS_CONFIG.max_step_ratio * steps.min())


def are_axes_equal(first: Vector, second: Vector) -> bool:
    """Return whether labels are equal, or numbers agree to a small fraction of the local step."""
    if first.shape != second.shape:
        return False
    if not (is_monotonic(first) and is_monotonic(second)):
        return bool(
            np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
        )
    positions = first.astype(float)
    tolerance = AXIS_CONFIG.tolerance * np.abs(np.gradient(positions))
    return bool((np.abs(positions - second) <= tolerance).all())


def build_coordinate(dim: str, values: Any, units: str | None = None) -> Variable:
    """Return the coordinate of `dim`, with a "units" attribute if there are units."""
    return xr.Variable(dim, values, {"units": units} if units else {})


def build_spectra(
    values: Any, axis: Any, axis_name: str | None, axis_units: str | None, units: str | None
) -> xr.DataArray:
    """Return spectra as (channel, axis), or (axis,) if there is only one."""
    dim = axis_name or "bin"
    array = xr.DataArray(
        np.atleast_2d(values),
        {dim: build_coordinate(dim, np.asarray(axis, float), axis_units)},
        ("channel", dim),
        attrs={"spectra": "columns"} | ({"units": units} if units else {}),
    )
    return array[0] if len(array) == 1 else array


def add_pixel_coordinates(array: xr.DataArray) -> xr.DataArray:
    """Number the pixels of an array with world coordinates, so that a crop keeps its origin."""
    spatial_dims = {"plane", "row", "column"} & set(array.dims) - set(array.coords)
    return array.assign_coords({dim: np.arange(array.sizes[dim]) for dim in sorted(spatial_dims)})


def get_pixel_origin(array: xr.DataArray) -> tuple[int, int] | None:
    """Return the (row, column) of a result's first pixel in the input file.

    Returns None if the result is on another grid, to which the file's world coordinates do not
    apply.
    """
    if "row" in array.coords and "column" in array.coords:
        return int(array["row"][0]), int(array["column"][0])
    file_sizes = array.attrs.get("file_sizes", {})
    is_whole = all(file_sizes.get(dim) == array.sizes[dim] for dim in ("row", "column"))
    return (0, 0) if is_whole else None
