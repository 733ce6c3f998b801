"""netCDF 3, netCDF 4 and plain HDF5.

HDF5 is read through h5py, and only the selected array and its coordinates are opened. Dangling
links and inconsistent groups elsewhere in the file therefore do not matter.
"""

import posixpath
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import DEFAULT_DIMS, Variable
from ppfusion.io.cf_conventions import build_dataset, decode_array
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.lazy_array import LazyArray
from ppfusion.io.variables import label_from_vectors, select_variable
from ppfusion.optional import import_optional

INTERNAL_ATTRS = ("CLASS", "NAME", "DIMENSION_", "REFERENCE_LIST", "_Netcdf4", "_nc", "_NC")
# netCDF stores a dimension that has no coordinate as an empty dataset with this name.
PLACEHOLDER_NAME = "This is a netCDF dimension but not a netCDF variable"


def list_datasets(file: Any) -> dict[str, Any]:
    """Return the datasets of an open HDF5 file by path. Links are not followed."""
    datasets = {}

    def visit_item(name: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            datasets[name] = item

    file.visititems(visit_item)
    return datasets


def _read_attrs(dataset: Any) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs:
        if not key.startswith(INTERNAL_ATTRS):
            value = dataset.attrs[key]
            value = value[0] if np.shape(value) == (1,) else value
            attrs[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return attrs


def _read_values(dataset: Any) -> Any:
    if import_optional("h5py").check_string_dtype(dataset.dtype):
        return np.array(dataset.asstr("utf-8", "replace")[()], str)
    return dataset[()]


def _read_slice(path: Path, name: str, index: Any) -> Any:
    with import_optional("h5py").File(path) as file:
        return file[name][index]


def _get_scales(dataset: Any) -> list[Any]:
    """Return the dimension scale of each axis, or None where it has none."""
    if dataset.is_scale and dataset.ndim == 1:
        return [dataset]
    return [dim[0] if len(dim) else None for dim in dataset.dims]


def _get_dims(dataset: Any) -> list[str]:
    """Return the name of each axis, or "" where the file has none."""
    return [
        dim.label if scale is None else posixpath.basename(scale.name)
        for dim, scale in zip(dataset.dims, _get_scales(dataset))
    ]


def _is_placeholder(dataset: Any) -> bool:
    return PLACEHOLDER_NAME in str(dataset.attrs.get("NAME", ""))


def _read_coordinates(dataset: Any, attrs: Mapping[str, Any]) -> dict[str, Variable]:
    """Read the scales of `dataset`, and the variables that its attributes refer to."""
    names = f"{attrs.get('coordinates', '')} {attrs.get('grid_mapping', '')}".split()
    candidates = _get_scales(dataset) + [dataset.parent.get(name) for name in names]
    sizes = dict(zip(_get_dims(dataset), dataset.shape))
    coordinates: dict[str, Variable] = {}
    for candidate in candidates:
        if candidate is None or _is_placeholder(candidate):
            continue
        dims = _get_dims(candidate)
        if tuple(map(sizes.get, dims)) == candidate.shape:
            variable = xr.Variable(dims, _read_values(candidate), _read_attrs(candidate))
            coordinates[posixpath.basename(candidate.name)] = variable
    return coordinates


def _read_hdf5(path: Path, options: ReadOptions) -> xr.DataArray:
    with import_optional("h5py").File(path) as file:
        datasets = list_datasets(file)
        references = {
            posixpath.join(posixpath.dirname(key), name)
            for key, dataset in datasets.items()
            if "coordinates" in dataset.attrs
            for name in str(_read_attrs(dataset)["coordinates"]).split()
        }
        shapes = {
            key: dataset.shape
            for key, dataset in datasets.items()
            if dataset.dtype.kind in "biufc" and not dataset.is_scale and key not in references
        }
        key = select_variable(
            shapes, options.variable and options.variable.lstrip("/"), options.chunked
        )
        dataset, name = datasets[key], posixpath.basename(key)
        lazy_array = LazyArray(
            partial(_read_slice, path.resolve(), key), dataset.shape, dataset.dtype, dataset.chunks
        )
        values = lazy_array.to_dask() if options.chunked else dataset[()]
        attrs, file_dims = _read_attrs(dataset), _get_dims(dataset)
        default_dims = DEFAULT_DIMS.get(dataset.ndim) or [f"dim_{n}" for n in range(dataset.ndim)]
        dims = [dim or default for dim, default in zip(file_dims, default_dims)]
        variables = _read_coordinates(dataset, attrs) | {name: xr.Variable(dims, values, attrs)}
        is_netcdf = "_NCProperties" in file.attrs or "_Netcdf4Dimid" in dataset.attrs
        array = decode_array(xr.Dataset(variables), name, has_default_fill=is_netcdf)
        if any(file_dims):
            return array
        siblings = {
            posixpath.basename(other_key): other
            for other_key, other in datasets.items()
            if posixpath.dirname(other_key) == posixpath.dirname(key) and not _is_placeholder(other)
        }
        sibling_shapes = {sibling: other.shape for sibling, other in siblings.items()}
        labelled = label_from_vectors(
            array.data, name, sibling_shapes, lambda sibling: _read_values(siblings[sibling])
        )
        for dim in map(str, labelled.coords):
            if units := _read_attrs(siblings[dim]).get("units"):
                labelled[dim].attrs["units"] = units
        return labelled.assign_attrs(array.attrs)


def _read_netcdf3(path: Path, options: ReadOptions) -> xr.DataArray:
    if options.chunked:
        import_optional("dask", "dask")
    chunks = "auto" if options.chunked else None
    with xr.open_dataset(
        path.resolve(),
        engine="scipy",
        chunks=chunks,
        mask_and_scale=False,
        decode_times=False,
        decode_timedelta=False,
        decode_coords=False,
    ) as dataset:
        references = {
            n for v in dataset.values() for n in str(v.attrs.get("coordinates", "")).split()
        }
        shapes = {
            str(name): array.shape
            for name, array in dataset.items()
            if array.dtype.kind in "biuf" and name not in references
        }
        name = select_variable(shapes, options.variable, options.chunked)
        return decode_array(dataset, name, has_default_fill=True)


def read_netcdf(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one variable from any group, with its coordinates and units."""
    with path.open("rb") as stream:
        is_netcdf3 = stream.read(3) == b"CDF"
    return _read_netcdf3(path, options) if is_netcdf3 else _read_hdf5(path, options)


def write_netcdf(arrays: Mapping[str, xr.DataArray], path: Path) -> None:
    """Write the results as netCDF 4, which is also HDF5."""
    build_dataset(arrays).to_netcdf(path, engine="h5netcdf")


FORMAT = FileFormat(
    name="netCDF or HDF5",
    suffixes=(".nc", ".nc4", ".h5", ".hdf5"),
    read=read_netcdf,
    write_dataset=write_netcdf,
)
