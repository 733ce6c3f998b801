"""The CF conventions of netCDF and Zarr: missing values, packing, times and grid mappings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import Variable, is_spectral_name

# netCDF fills unwritten cells with these. It treats no value of a byte as missing by default.
DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
SPATIAL_NAMES = {"x", "y", "row", "column", "col", "lat", "lon", "latitude", "longitude"}


def _decode_variable(variable: Variable, decode_times: bool) -> Variable:
    dataset = xr.Dataset({"variable": variable.to_base_variable()})
    decoded = xr.decode_cf(
        dataset, decode_times=decode_times, decode_coords=False, decode_timedelta=False
    )
    return decoded["variable"].variable


def _decode_coordinate(variable: Variable) -> Variable:
    """Decode a coordinate. Times that NumPy cannot represent stay numbers with their units."""
    with suppress(ValueError, OverflowError, ImportError):
        decoded = _decode_variable(variable, decode_times=True).load()
        if decoded.dtype.kind != "O":
            return decoded
    decoded = _decode_variable(variable, decode_times=False).load()
    return decoded.astype(str) if decoded.dtype.kind in "OS" else decoded


def _decode_values(packed: Variable, has_default_fill: bool) -> Variable:
    packed = packed.copy(deep=False)
    attrs = packed.attrs
    low, high = attrs.pop("valid_min", None), attrs.pop("valid_max", None)
    low, high = attrs.pop("valid_range", (low, high))
    decoded = _decode_variable(packed, decode_times=False)
    masks = []
    for limit, compare in ((low, np.less), (high, np.greater)):
        if limit is not None:
            # A limit is in packed units, unless its type shows that it is in unpacked units.
            is_unpacked = packed.dtype.kind in "iu" and np.asarray(limit).dtype.kind == "f"
            masks.append(compare(decoded if is_unpacked else packed, limit))
    default_fill = DEFAULT_FILL_VALUES.get(packed.dtype.str[1:])
    if has_default_fill and default_fill is not None and "_FillValue" not in attrs:
        masks.append(packed == packed.dtype.type(default_fill))
    for mask in masks:
        if packed.chunks or mask.any():
            decoded = xr.DataArray(decoded).where(~mask).variable
    return decoded


def decode_array(dataset: xr.Dataset, name: str, has_default_fill: bool) -> xr.DataArray:
    """Return the variable `name` of an undecoded dataset, unpacked and with NaN where missing.

    Args:
        dataset: The variable, in memory or as a Dask array, and those that it refers to.
        name: The variable to decode.
        has_default_fill: Whether netCDF's default fill values apply.
    """
    variable = _decode_values(dataset.variables[name], has_default_fill)
    references = str(variable.attrs.pop("coordinates", "")).split()
    references += str(variable.attrs.get("grid_mapping", "")).split()
    coords = {
        key: _decode_coordinate(dataset.variables[key])
        for key in (*variable.dims, *references)
        if key in dataset.variables and key != name
    }
    coords = {key: value for key, value in coords.items() if set(value.dims) <= set(variable.dims)}
    array = xr.DataArray(variable if variable.chunks else variable.load(), coords, name=name)
    other_dims = [dim for dim in array.dims if str(dim).lower() not in SPATIAL_NAMES]
    if array.ndim == 3 and len(other_dims) == 1 and is_spectral_name(other_dims[0]):
        array.attrs["channel_axis"] = other_dims[0]
    return array.drop_encoding()


def build_dataset(arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """Return results as a dataset with their units and grid mapping, in the input's axis order."""
    variables: dict[str, Any] = {}
    for name, array in arrays.items():
        attrs = {key: array.attrs[key] for key in ("units", "sample_rate") if key in array.attrs}
        if array.attrs.get("grid_mapping") in array.coords:
            attrs["grid_mapping"] = array.attrs["grid_mapping"]
        file_dims = list(array.attrs.get("file_sizes", ()))
        if array.attrs.get("band_last") or file_dims[-1:] == [array.attrs.get("channel_axis")]:
            spatial_dims = [dim for dim in array.dims if str(dim).lower() in SPATIAL_NAMES]
            array = array.transpose(*spatial_dims, ...)
        variables[name] = array.drop_attrs(deep=False).assign_attrs(attrs)
    dataset = xr.Dataset(variables).drop_encoding()
    names = {str(name) for name in (*dataset.dims, *dataset.variables)}
    return dataset.rename({name: name.replace("/", "_") for name in names if "/" in name})
