"""Galactic (Thermo GRAMS) SPC, through spc-io."""

import warnings
from pathlib import Path

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.tables.headers import AxisTitle
from ppfusion.io.tables.spectra import Spectrum, combine_spectra
from ppfusion.optional import import_optional

AXIS_TITLES = {
    "XWAVEN": AxisTitle("wavenumber", "1/cm"),
    "XRAMANS": AxisTitle("Raman shift", "1/cm"),
    "XNMETR": AxisTitle("wavelength", "nm"),
    "XUMETR": AxisTitle("wavelength", "µm"),
    "XEV": AxisTitle("energy", "eV"),
    "XPPM": AxisTitle("chemical shift", "ppm"),
    "XMUNITS": AxisTitle("mass", "m/z"),
    "XHERTZ": AxisTitle("frequency", "Hz"),
    "XSECS": AxisTitle("time", "s"),
    "XMINUTS": AxisTitle("time", "min"),
}
VALUE_UNITS = {
    "YABSRB": "absorbance",
    "YCOUNT": "counts",
    "YTRANS": "transmittance",
    "YREFLEC": "reflectance",
}


def read_spc(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the spectra of a file in the little-endian format of 1996."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about ctypes
        spc_io = import_optional("spc_io", "instruments")
    with path.open("rb") as stream:
        try:
            file = spc_io.SPC.from_bytes_io(stream)
        except NotImplementedError as error:
            raise ValueError(
                "it is a variant of SPC that is not supported, such as the format before 1996. "
                "Save it again from GRAMS, or export it as text or JCAMP-DX."
            ) from error
    units = VALUE_UNITS.get(file.ytype, "")
    spectra = [Spectrum("", np.array(one.xarray), np.array(one.yarray), units) for one in file]
    positions = {"z": np.array([one.z for one in file])} if file[0].z is not None else None
    return combine_spectra(
        spectra, AXIS_TITLES.get(file.xtype, AxisTitle()), options.variable, positions
    )


FORMAT = FileFormat(name="SPC", suffixes=(".spc",), read=read_spc)
