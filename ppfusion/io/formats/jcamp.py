"""JCAMP-DX, through jcamp."""

from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.tables.headers import AxisTitle
from ppfusion.io.tables.spectra import Spectrum, combine_spectra
from ppfusion.optional import import_optional

AXIS_TITLES = {
    "1/cm": AxisTitle("wavenumber", "1/cm"),
    "nanometers": AxisTitle("wavelength", "nm"),
    "micrometers": AxisTitle("wavelength", "µm"),
}


def read_jcamp(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one spectrum, or the linked spectra of a compound file."""
    with redirect_stdout(StringIO()) as log:  # the library prints the checks that fail
        file = import_optional("jcamp", "instruments").readfile(path)
    if "Y-Check failed" in log.getvalue():
        raise ValueError(f"it is damaged: {log.getvalue().splitlines()[0]}")
    blocks = [block for block in file.get("children", [file]) if len(block["y"])]
    if not blocks:
        raise ValueError("it contains no XYDATA or XYPOINTS. NTUPLES are not supported.")
    is_cut = "end" not in file or any(len(b["y"]) != b.get("npoints", len(b["x"])) for b in blocks)
    if is_cut:
        raise ValueError("it is truncated: it lacks ##END, or has fewer values than ##NPOINTS.")
    spectra = [
        Spectrum(
            str(block.get("title", "")),
            block["x"],
            block["y"],
            str(block.get("yunits", "")).lower(),
        )
        for block in blocks
    ]
    axis_units = str(blocks[0].get("xunits", "")).lower()
    title = AXIS_TITLES.get(axis_units, AxisTitle("", axis_units))
    return combine_spectra(spectra, title, options.variable)


FORMAT = FileFormat(name="JCAMP-DX", suffixes=(".jdx", ".dx", ".jcamp", ".jcm"), read=read_jcamp)
