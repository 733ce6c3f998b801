"""MATLAB files, of version 5 or 7.3."""

import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.formats.netcdf import list_datasets
from ppfusion.io.variables import flatten_variables, label_from_vectors, select_variable
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size


def _collect_arrays(struct: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the arrays of numbers or text in nested structs, named as "struct.field"."""
    arrays: dict[str, Any] = {}
    for name, value in struct.items():
        is_text_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if name.startswith(("#", "__")):
            continue
        if isinstance(value, Mapping):
            arrays |= _collect_arrays(value, f"{prefix}{name}.")
        elif isinstance(value, str) or (is_text_list and value):
            arrays[prefix + name] = np.array(value, str)
        elif getattr(value, "dtype", np.dtype(object)).kind in "biufc":
            arrays[prefix + name] = value
    return arrays


def _list_shapes(path: Path) -> list[tuple[int, ...]]:
    h5py = import_optional("h5py")
    if not h5py.is_hdf5(path):
        return [shape for _, shape, _ in import_optional("scipy.io").whosmat(path)]
    with h5py.File(path) as file:
        return [dataset.shape for dataset in list_datasets(file).values()]


def read_matlab(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one array, labelled by the vectors beside it."""
    for shape in _list_shapes(path):
        validate_size(shape, "one of its arrays")
    with warnings.catch_warnings(action="ignore"):  # about objects, which are not read
        contents = import_optional("pymatreader").read_mat(path)
    arrays = _collect_arrays(contents)
    shapes = {name: array.shape for name, array in arrays.items()}
    numeric_shapes = {name: shapes[name] for name in arrays if arrays[name].dtype.kind != "U"}
    name = select_variable(numeric_shapes, options.variable)

    def load_array(key: str) -> Any:
        return arrays[key].toarray() if hasattr(arrays[key], "toarray") else np.asarray(arrays[key])

    array = label_from_vectors(load_array(name), name, shapes, load_array)
    # Hyperspectral scenes are shared as bands x pixels, with the image size beside them.
    image_shape = [contents.get(key, 0) for key in ("nRow", "nCol")]
    is_given = all(np.ndim(size) == 0 and size for size in image_shape)
    if is_given and array.shape[-1:] == (math.prod(map(int, image_shape)),):
        array.attrs["picture_shape"] = [int(size) for size in image_shape]
    return array


def write_matlab(arrays: Mapping[str, xr.DataArray], path: Path) -> None:
    """Write the results with their coordinates and units. Labels become cell arrays."""
    variables = {}
    for name, values in flatten_variables(arrays).items():
        is_labels = isinstance(values, np.ndarray) and values.dtype.kind == "U"
        identifier = re.sub(r"^(?=[^A-Za-z])", "x", re.sub(r"\W", "_", name, flags=re.ASCII))
        variables[identifier] = values.astype(object) if is_labels else values
    import_optional("scipy.io").savemat(path, variables)


FORMAT = FileFormat(name="MATLAB", suffixes=(".mat",), read=read_matlab, write_dataset=write_matlab)
