"""NumPy's format for one array."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import label_default_dims
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.lazy_array import LazyArray
from ppfusion.validation import validate_size


def _read_slice(path: Path, index: Any) -> Any:
    return np.array(np.load(path, mmap_mode="r")[index])


def read_npy(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the array, in memory or in chunks."""
    mapped = np.lib.format.open_memmap(path, mode="r")
    array = LazyArray(partial(_read_slice, path.resolve()), mapped.shape, mapped.dtype)
    if options.chunked:
        return label_default_dims(array.to_dask())
    validate_size(array.shape, "its array")
    return label_default_dims(np.load(path))


def write_npy(array: xr.DataArray, path: Path) -> None:
    """Write the values. The format cannot store labels."""
    np.save(path, array.values)


FORMAT = FileFormat(name="NumPy array", suffixes=(".npy",), read=read_npy, write=write_npy)
