"""Thermo Omnic spectra and groups of spectra, through spectrochempy-omnic."""

from pathlib import Path

import xarray as xr

from ppfusion.io.axes import build_spectra
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.optional import import_optional


def read_omnic(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the spectra, labelled by their titles if there are several."""
    file = import_optional("spectrochempy_omnic", "instruments").OMNICReader(path)
    if file.data.shape[-1] != len(file.x):
        raise ValueError(f"it is truncated: it has {file.data.shape[-1]} of {len(file.x)} values.")
    array = build_spectra(file.data, file.x, file.x_title, file.x_units, file.units)
    if array.ndim == 1:
        return array
    return array.assign_coords(channel=[str(title) for title in file.y_labels[-1]])


FORMAT = FileFormat(name="Omnic", suffixes=(".spa", ".spg"), read=read_omnic)
