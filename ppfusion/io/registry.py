"""The list of file formats."""

from pathlib import Path

from ppfusion.io.file_format import FileFormat
from ppfusion.io.formats import (
    envi,
    excel,
    fits,
    jcamp,
    jpeg,
    matlab,
    netcdf,
    npy,
    npz,
    omnic,
    opus,
    png,
    rosettasciio,
    sound,
    spc,
    text,
    tiff,
    zarr,
)

FORMATS: tuple[FileFormat, ...] = (
    text.FORMAT,
    excel.FORMAT,
    npy.FORMAT,
    npz.FORMAT,
    matlab.FORMAT,
    netcdf.FORMAT,
    zarr.FORMAT,
    png.FORMAT,
    jpeg.FORMAT,
    tiff.FORMAT,
    fits.FORMAT,
    envi.FORMAT,
    sound.FORMAT,
    opus.FORMAT,
    spc.FORMAT,
    omnic.FORMAT,
    jcamp.FORMAT,
    *rosettasciio.FORMATS,
)


def find_format(path: Path) -> FileFormat:
    """Return the format of `path`.

    Raises:
        ValueError: If no format recognises it.
    """
    candidates = [file_format for file_format in FORMATS if file_format.matches(path)] or [
        file_format for file_format in FORMATS if path.name.lower().endswith(file_format.suffixes)
    ]
    if not candidates:
        problem = "is a directory" if path.is_dir() else "has an unsupported file format"
        suffixes = " ".join(suffix for file_format in FORMATS for suffix in file_format.suffixes)
        raise ValueError(f"{path} {problem}. The supported suffixes are {suffixes}.")
    return candidates[0]


def get_format(name: str) -> FileFormat:
    """Return the format with the `name` that `read` recorded in `attrs["format"]`."""
    return {file_format.name: file_format for file_format in FORMATS}[name]
