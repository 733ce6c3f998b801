"""Bruker OPUS, through brukeropus."""

import re
from pathlib import Path

import xarray as xr

from ppfusion.io.axes import build_spectra
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.optional import import_optional

# The keys of raw measurements: single-channel spectra, interferograms and phases.
RAW_KEY = re.compile(r"(ig|ph|pw)?(sm|rf).*")
AXIS_TITLES = {"WN": ("wavenumber", "1/cm"), "MI": ("wavelength", "µm"), "MIN": ("time", "min")}


def read_opus(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the result spectrum, such as the absorbance, or the block `options.variable`."""
    file = import_optional("brukeropus", "instruments").read_opus(str(path))
    if not file.is_opus:
        raise ValueError("it is not an OPUS file.")
    if max(block["start"] + block["size"] for block in file.directory.toc) > path.stat().st_size:
        raise ValueError("it is truncated: its directory lists blocks beyond its end.")
    keys = file.all_data_keys
    candidates = [key for key in keys if not RAW_KEY.fullmatch(key)] or [
        k for k in keys if k == "sm"
    ]
    key = options.variable or (candidates[0] if len(candidates) == 1 else "")
    if key not in keys:
        listing = ", ".join(f"{key} ({getattr(file, key).label})" for key in keys)
        raise ValueError(f"it contains {listing}. Select one with variable (--variable).")
    block = getattr(file, key)
    axis_name, axis_units = AXIS_TITLES.get(block.dxu, (None, None))
    return build_spectra(block.y, block.x, axis_name, axis_units, block.label)


FORMAT = FileFormat(
    name="OPUS",
    suffixes=(".0", ".opus"),
    read=read_opus,
    matches=lambda path: path.suffix[1:].isdigit(),  # OPUS numbers its files: .0, .1, .0000
)
