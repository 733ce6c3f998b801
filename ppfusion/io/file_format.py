"""The interface that every file format implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xarray as xr

from ppfusion.validation import validate_choice


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `ppfusion.read`, which documents them."""

    variable: str | None = None
    spectra: Literal["rows", "columns"] | None = None
    header: bool | None = None
    index: bool | None = None
    decimal: Literal[".", ","] | None = None
    chunked: bool = False

    def __post_init__(self) -> None:
        validate_choice("spectra", self.spectra, (None, "rows", "columns"))
        validate_choice("decimal", self.decimal, (None, ".", ","))


@dataclass(frozen=True)
class FileFormat:
    """How to read one file format, and how to write results in it.

    A reader returns a labelled array with NaN for missing values. Whatever its writer needs, such
    as a header, goes in the array's attributes as JSON-serialisable values. The writer gets them
    back in the attributes of each result.

    Attributes:
        name: The name shown to users.
        suffixes: Lower-case file name endings.
        read: Reads a file. It may raise any exception for a damaged one.
        write: Writes one result to a path.
        write_dataset: Writes all results to one path, for formats that hold named arrays.
        can_write: Whether `write` can store a result. The others go to TIFF, NumPy or CSV.
        output_suffix: The suffix of results, if it is not that of the input.
        companion_suffixes: The suffixes of other files that `write` creates beside its path.
        find_companions: Returns the other files that `read` opens for a path.
        matches: Recognises a path that its suffix does not identify. It has priority over suffixes.
    """

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, ReadOptions], xr.DataArray]
    write: Callable[[xr.DataArray, Path], None] | None = None
    write_dataset: Callable[[Mapping[str, xr.DataArray], Path], None] | None = None
    can_write: Callable[[xr.DataArray], bool] = lambda array: True
    output_suffix: str | None = None
    companion_suffixes: tuple[str, ...] = ()
    find_companions: Callable[[Path], list[Path]] = lambda path: []
    matches: Callable[[Path], bool] = lambda path: False
