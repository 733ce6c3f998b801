"""`read`: from files to one labelled array."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr
from natsort import natsorted

from ppfusion.io.file_format import ReadOptions
from ppfusion.io.registry import find_format
from ppfusion.io.stacking import stack_files
from ppfusion.validation import validate_size

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand_paths(paths: Paths) -> list[Path]:
    """Return existing paths as given, and the matches of patterns in natural order (2 before 10).

    Raises:
        ValueError: If a path or pattern matches nothing.
    """
    files: list[Path] = []
    for item in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(item).expanduser()
        matches = [str(path)] if path.exists() else natsorted(glob.glob(str(path)))  # noqa: PTH207
        if not matches:
            raise ValueError(f"No such file: {item}")
        files += map(Path, matches)
    if not files:
        raise ValueError("No files were given.")
    return files


def _to_json_value(value: Any) -> Any:
    """Convert an attribute to built-in types, since attributes are saved with the fit."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    return value if isinstance(value, str | int | float | None) else str(value)


def _validate_values(array: xr.DataArray) -> xr.DataArray:
    """Return real values in native byte order."""
    if array.dtype.kind == "c":
        raise ValueError("its values are complex. Save the magnitude or the real part.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its values must be numbers, not {array.dtype}.")
    if array.size == 0:
        raise ValueError(f"its array is empty, with shape {array.shape}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def read_file(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one file, and record its name, format and axes in the attributes.

    Raises:
        ValueError: If the file cannot be read. The message names it.
    """
    file_format = find_format(path)
    try:
        if path.is_file() and not path.stat().st_size:
            raise ValueError("the file is empty.")
        array = _validate_values(file_format.read(path, options))
        if options.chunked and not array.chunks:
            raise ValueError("only .npy, netCDF, HDF5 and Zarr files can be read in chunks.")
    except Exception as error:  # each library has its own exceptions for a damaged file
        reason = str(error) or type(error).__name__
        if not isinstance(error, ValueError | OSError | MemoryError):
            reason = f"it is damaged or not valid {file_format.name} ({reason})."
        raise ValueError(f"Cannot read {path}: {reason}") from error
    for variable in (array, *array.coords.values()):
        variable.attrs = _to_json_value(variable.attrs)
    return array.assign_attrs(
        file=path.name,
        suffix=path.suffix.lower(),
        format=file_format.name,
        file_sizes={str(dim): size for dim, size in array.sizes.items()},
    )


def read_files(paths: Paths, options: ReadOptions) -> list[xr.DataArray]:
    """Read each file, after checking from the first that all are within the size limit."""
    files = expand_paths(paths)
    if options.chunked and len(files) > 1:
        raise ValueError(f"chunked=True reads one file, but {len(files)} were given.")
    first = read_file(files[0], options)
    if len(files) > 1:
        validate_size((len(files), *first.shape), f"{len(files)} files like {files[0]}")
    return [first, *(read_file(path, options) for path in files[1:])]


def read(
    paths: Paths,
    *,
    variable: str | None = None,
    spectra: Literal["rows", "columns"] | None = None,
    header: bool | None = None,
    index: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    chunked: bool = False,
) -> xr.DataArray:
    """Read data files into a labelled array.

    The options resolve what a file leaves ambiguous. An error says when one is needed.

    Args:
        paths: A path, a glob or a list of them. Several files become the channels of one array.
        variable: The array, sheet, extension or spectrum to read from a file that has several.
        spectra: Whether a table's spectra are in its "rows" or its "columns".
        header: Whether a table's first row of numbers labels its columns.
        index: Whether a table's first column of numbers labels its rows.
        decimal: A table's decimal mark, "." or ",".
        chunked: Leave the values in the file, and return them as a Dask array.

    Returns:
        Spectra as (channel, bin), images as (row, column) with any "colour" axis, stacks and cubes
        as (channel, [plane,] row, column), and sound as (channel, sample). Axes that the file names
        keep their names. Missing values are NaN.

    Raises:
        ValueError: If a file is absent, damaged, ambiguous or over a size limit, or if the files
            do not share their axes and units.
    """
    options = ReadOptions(variable, spectra, header, index, decimal, chunked)
    return stack_files(read_files(paths, options))
