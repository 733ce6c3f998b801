"""Delimited text: CSV, TSV and the text exports of instruments."""

import csv
import math
from functools import partial
from pathlib import Path

import charset_normalizer
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.tables.config import CONFIG
from ppfusion.io.tables.delimited import detect_dialect, parse_stream
from ppfusion.io.tables.headers import escape_formula
from ppfusion.io.tables.layout import interpret_table
from ppfusion.io.tables.rows import iterate_rows

# The encodings in which Excel and instrument software save text.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def _detect_encoding(path: Path) -> str:
    """Return the first of `ENCODINGS` that decodes the file. Numbers are no basis for a score."""
    with path.open("rb") as stream:
        if all(chunk.isascii() for chunk in iter(partial(stream.read, CONFIG.chunk_length), b"")):
            return "ascii"  # this saves loading a large file whole
    matches = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
    if not matches:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252.")
    encoding = min((match.encoding for match in matches), key=ENCODINGS.index)
    return "utf_8_sig" if encoding == "utf_8" else encoding


def read_text(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read a table of spectra."""
    if (size := path.stat().st_size) > CONFIG.max_text_bytes:
        raise ValueError(
            f"it has {size:,} bytes, over the limit of {CONFIG.max_text_bytes:,} for text. "
            "Use .npy or netCDF."
        )
    with path.open(encoding=_detect_encoding(path)) as stream:
        blocks = list(parse_stream(stream, detect_dialect(stream, options.decimal)))
    return interpret_table(blocks, options, is_ragged=False)


def write_text(array: xr.DataArray, path: Path) -> None:
    """Write a labelled table, with tabs if the suffix is .tsv."""
    labels = [*array.dims, array.attrs.get("units", "")]
    for name, coord in array.coords.items():
        labels += [name, coord.attrs.get("units", "")]
        labels += coord.values.ravel().tolist() if coord.dtype.kind in "OUT" else []
    # Excel needs a byte order mark to recognise UTF-8. ASCII goes without, for simpler parsers.
    encoding = "utf_8" if all(str(label).isascii() for label in labels) else "utf_8_sig"
    with path.open("w", newline="", encoding=encoding) as stream:
        writer = csv.writer(stream, delimiter="\t" if path.suffix == ".tsv" else ",")
        for row in iterate_rows(array):
            writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)


FORMAT = FileFormat(
    name="text",
    suffixes=(".csv", ".tsv", ".txt", ".dat", ".dpt", ".asc", ".xy", ".prn"),
    read=read_text,
    write=write_text,
    output_suffix=".csv",
)
