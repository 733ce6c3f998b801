"""NumPy's archive of named arrays."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.variables import flatten_variables, label_from_vectors, select_variable


def read_npz(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one array, labelled by the vectors beside it. Pickled arrays are ignored."""
    shapes, numeric_shapes = {}, {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as stream:
                if np.lib.format.read_magic(stream) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
            if dtype.kind in "biufcU":
                shapes[member.removesuffix(".npy")] = shape
            if dtype.kind in "biufc":
                numeric_shapes[member.removesuffix(".npy")] = shape
    name = select_variable(numeric_shapes, options.variable)
    with np.load(path) as arrays:
        return label_from_vectors(arrays[name], name, shapes, arrays.__getitem__)


def write_npz(arrays: Mapping[str, xr.DataArray], path: Path) -> None:
    """Write the results with their coordinates and units."""
    # np.savez would take a coordinate named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in flatten_variables(arrays).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, values, allow_pickle=False)


FORMAT = FileFormat(
    name="NumPy archive", suffixes=(".npz",), read=read_npz, write_dataset=write_npz
)
