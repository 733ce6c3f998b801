"""The world coordinate keywords of a FITS header. Axes are numbered from 1, fastest first."""

import re
import warnings
from typing import Any

import numpy as np

from ppfusion.io.axes import Vector
from ppfusion.optional import import_optional

SPECTRAL_TYPE = re.compile(
    r"WAV|AWAV|FREQ|ENER|VRAD|VOPT|VELO|FELO|ZOPT|BETA|LAMBDA", re.IGNORECASE
)
CELESTIAL_TYPE = re.compile(r"RA--|DEC-|.LON|.LAT|..LN|..LT")
AXIS_KEYWORD = re.compile(
    r"(?:CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA|CNAME|CRDER|CSYER)(\d+)[A-Z]?"
    r"|(?:PC|CD)(\d+)_(\d+)[A-Z]?|PC(\d{3})(\d{3})|PC0(\d)_0(\d)|P[VS](\d+)_\d+[A-Z]?"
)


def is_spectral_axis(header: Any, number: int, is_only_axis: bool) -> bool:
    """Return whether an axis has wavelengths, frequencies or velocities."""
    axis_type = str(header.get(f"CTYPE{number}", ""))
    if axis_type == "MULTISPE":
        raise ValueError("its wavelengths are in IRAF's MULTISPE form. Linearise them first.")
    is_calibrated = f"CRVAL{number}" in header and not CELESTIAL_TYPE.match(axis_type)
    is_dispersed = is_only_axis or header.get("DISPAXIS") == number
    return is_calibrated and (is_dispersed or SPECTRAL_TYPE.match(axis_type) is not None)


def compute_axis_values(header: Any, number: int, length: int) -> Vector:
    """Return the world coordinates along a spectral axis, in the header's units."""
    if re.fullmatch(r".{4}-(LOG|[FWVA]2[FWVA]|GR[IA]|TAB)", str(header.get(f"CTYPE{number}", ""))):
        with warnings.catch_warnings(action="ignore"):  # about keywords that astropy repairs
            wcs = import_optional("astropy.wcs").WCS(header).sub([number])
        (values,) = wcs.wcs_pix2world(np.arange(length), 0)
        units = header.get(f"CUNIT{number}") or wcs.wcs.cunit[0]
        return np.asarray(wcs.wcs.cunit[0].to(units, values))
    step = header.get(f"CDELT{number}", 1.0) * header.get(f"PC{number}_{number}", 1.0)
    pixels = np.arange(1, length + 1) - header.get(f"CRPIX{number}", 1.0)
    values = header[f"CRVAL{number}"] + header.get(f"CD{number}_{number}", step) * pixels
    return np.asarray(10.0**values if header.get("DC-FLAG") == 1 else values, float)


def remove_axis(header: Any, number: int) -> None:
    """Remove the keywords of an axis. Celestial axes go together, since they are coupled."""
    numbers = {number}
    if CELESTIAL_TYPE.match(str(header.get(f"CTYPE{number}", ""))):
        numbers = {
            n for n in range(1, 10) if CELESTIAL_TYPE.match(str(header.get(f"CTYPE{n}", "")))
        }
    for keyword in set(header):
        match = AXIS_KEYWORD.fullmatch(keyword)
        if match and numbers & {int(group) for group in match.groups() if group}:
            header.remove(keyword, remove_all=True)


def add_index_axis(header: Any, number: int, name: str) -> None:
    """Describe an axis that only counts, such as the sources, from 0."""
    step_keyword = (
        f"CD{number}_{number}" if "CD1_1" in header or "CD1_2" in header else f"CDELT{number}"
    )
    header.update({f"CTYPE{number}": name.upper()[:8], f"CRPIX{number}": 1.0})
    header.update({f"CRVAL{number}": 0.0, step_keyword: 1.0})


def shift_axis(header: Any, number: int, offset: int) -> None:
    """Move the reference pixel for an array that begins `offset` pixels into the original."""
    if f"CRVAL{number}" in header:
        header.setdefault(f"CRPIX{number}", 0.0 if f"CTYPE{number}" in header else 1.0)
    for keyword in set(header):
        if re.fullmatch(rf"CRPIX{number}[A-Z]?|LTV{number}", keyword):
            header[keyword] -= offset
