"""Zarr 2 and 3: a bare array, a group, or an OME-Zarr image."""

import posixpath
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import build_coordinate, label_default_dims
from ppfusion.io.cf_conventions import build_dataset, decode_array
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.variables import label_from_vectors, select_variable
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

OME_DIMS = {"t": "frame", "c": "channel", "z": "plane", "y": "row", "x": "column"}


def _get_dims(array: Any) -> list[str] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(names) if names and all(names) else None


def _load_values(array: Any, options: ReadOptions) -> Any:
    if options.chunked:
        return import_optional("dask.array", "dask").from_array(array, array.chunks, name=False)
    validate_size(array.shape, "its array")
    return np.asarray(array[...])


def _read_bare_array(array: Any, options: ReadOptions) -> xr.DataArray:
    values, dims = _load_values(array, options), _get_dims(array)
    labelled = xr.DataArray(values, dims=dims) if dims else label_default_dims(values)
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    if not isinstance(attrs.get("_FillValue"), int | float):
        attrs.pop("_FillValue", None)
    dataset = labelled.assign_attrs(attrs).to_dataset(name="values")
    return decode_array(dataset, "values", has_default_fill=False).rename(None)


def _read_ome_image(
    group: Any, multiscale: Mapping[str, Any], options: ReadOptions
) -> xr.DataArray:
    """Read the finest level of the pyramid, with physical coordinates."""
    level = multiscale["datasets"][0]
    values = _load_values(group[level["path"]], options)
    axes = [
        {"name": axis} if isinstance(axis, str) else axis
        for axis in multiscale.get("axes") or list(OME_DIMS)[-values.ndim :]
    ]
    transforms = level.get("coordinateTransformations", [])
    transforms = transforms + multiscale.get("coordinateTransformations", [])
    dims, coords = [OME_DIMS.get(axis["name"].lower(), axis["name"]) for axis in axes], {}
    for index, (dim, axis) in enumerate(zip(dims, axes)):
        positions = np.arange(values.shape[index], dtype=float)
        for transform in transforms:
            positions *= transform["scale"][index] if "scale" in transform else 1
            positions += transform["translation"][index] if "translation" in transform else 0
        if transforms and dim != "channel":
            coords[dim] = build_coordinate(dim, positions, axis.get("unit"))
    array = xr.DataArray(values, coords, dims).squeeze(drop=True)
    channel_dims = [dim for dim in ("channel", "frame") if dim in array.dims]
    if channel_dims:
        return array.transpose(channel_dims[0], ...).assign_attrs(channel_axis=channel_dims[0])
    return array


def _read_labelled_variable(
    path: Path, key: str, arrays: Mapping[str, Any], options: ReadOptions
) -> xr.DataArray:
    group, name = posixpath.split(key)
    unlabelled = [
        posixpath.basename(other)
        for other, array in arrays.items()
        if array.ndim and not _get_dims(array)
    ]
    if options.chunked:
        import_optional("dask", "dask")
    dataset = xr.open_dataset(
        path,
        engine="zarr",
        group=group or None,
        consolidated=False,
        decode_cf=False,
        drop_variables=unlabelled,
        chunks={} if options.chunked else None,
    )
    # In Zarr 2, 0 is the default for unwritten chunks, and does not mark missing values.
    for variable in dataset.variables.values():
        is_default = arrays[key].metadata.zarr_format == 2 and "scale_factor" not in variable.attrs
        if is_default and variable.attrs.get("_FillValue") == 0:
            del variable.attrs["_FillValue"]
    return decode_array(dataset, name, has_default_fill=False)


def read_zarr(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one array, with the axis names and coordinates that the store has."""
    path = path.resolve()
    array = _read_store(path, options)
    if options.chunked:
        return array.copy(data=array.data.map_blocks(_require_store, path, meta=array.data._meta))
    return array


def _require_store(block: np.ndarray, path: Path) -> np.ndarray:
    """Return `block`, unless this worker lacks the store. Zarr reads an absent chunk as zeros."""
    if not path.exists():
        raise FileNotFoundError(f"A worker cannot see {path}. All workers need it at that path.")
    return block


def _read_store(path: Path, options: ReadOptions) -> xr.DataArray:
    zarr = import_optional("zarr", "zarr")
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return _read_bare_array(root, options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about foreign files
        members = {"": root} | dict(root.members(max_depth=None))
    images = {
        key: multiscales[0]
        for key, member in members.items()
        if (multiscales := member.attrs.get("ome", member.attrs).get("multiscales"))
        and "labels" not in key.split("/")
    }
    if images and (options.variable is None or options.variable in images):
        shapes = {
            key: members[key][image["datasets"][0]["path"]].shape for key, image in images.items()
        }
        key = select_variable(shapes, options.variable, options.chunked)
        return _read_ome_image(members[key], images[key], options)
    arrays = {key: member for key, member in members.items() if isinstance(member, zarr.Array)}
    references = {
        n for array in arrays.values() for n in array.attrs.get("coordinates", "").split()
    }
    shapes = {
        key: array.shape
        for key, array in arrays.items()
        if array.dtype.kind in "biufc"
        and posixpath.basename(key) not in {*references, *(_get_dims(array) or ())}
    }
    key = select_variable(shapes, options.variable, options.chunked)
    if _get_dims(arrays[key]):
        return _read_labelled_variable(path, key, arrays, options)
    group, name = posixpath.split(key)
    siblings = {
        posixpath.basename(k): a for k, a in arrays.items() if posixpath.dirname(k) == group
    }
    array = _read_bare_array(arrays[key], options)
    sibling_shapes = {sibling: other.shape for sibling, other in siblings.items()}
    labelled = label_from_vectors(array.data, name, sibling_shapes, lambda n: siblings[n][...])
    return labelled.assign_attrs(array.attrs)


def write_zarr(arrays: Mapping[str, xr.DataArray], path: Path) -> None:
    """Write the results as a group that xarray opens."""
    dataset = build_dataset(arrays)
    # Zarr 3 specifies only strings of variable length.
    labels = {name: c.astype(object) for name, c in dataset.coords.items() if c.dtype.kind == "U"}
    dataset.assign_coords(labels).to_zarr(path, mode="w-", consolidated=False)


FORMAT = FileFormat(name="Zarr", suffixes=(".zarr",), read=read_zarr, write_dataset=write_zarr)
