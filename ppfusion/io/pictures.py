"""What PNG, JPEG and TIFF share: orientation, alpha, exposure and colour profiles."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.optional import import_optional

# EXIF orientation: whether to swap rows and columns, then the step along each.
ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# The exposure is the product of these settings, each raised to its exponent.
EXPOSURE_EXPONENTS = {"shutter_time": 1, "iso": 1, "f_number": -2}
EXIF_TAGS = {"shutter_time": "ExposureTime", "iso": "ISOSpeedRatings", "f_number": "FNumber"}
REFERENCE_ISO = 100
# The bytes of an ICC profile's header that name its colour space.
ICC_COLOUR_SPACE = slice(16, 20)


def apply_alpha(array: xr.DataArray, dim: str) -> xr.DataArray:
    """Drop the last plane along `dim`, and mark the pixels that it hides as missing."""
    colours, is_visible = array.isel({dim: slice(-1)}), array.isel({dim: -1}) > 0
    colours = colours if is_visible.all() else colours.where(is_visible)
    return colours.squeeze(dim) if colours.sizes[dim] == 1 else colours


def apply_orientation(array: xr.DataArray, orientation: int) -> xr.DataArray:
    """Rotate and flip an image as its EXIF `orientation` prescribes."""
    if orientation not in ORIENTATIONS:
        return array
    is_swapped, row_step, column_step = ORIENTATIONS[orientation]
    if is_swapped:
        values = array.values.swapaxes(*array.get_axis_num(("row", "column")))
        array = xr.DataArray(values, dims=array.dims, attrs=array.attrs)
    return array.isel(row=slice(None, None, row_step), column=slice(None, None, column_step))


def parse_exposure(exif: Mapping[str, Any]) -> dict[str, float]:
    """Return a frame's settings, and its "exposure_time": time x (ISO / 100) / f-number squared.

    Args:
        exif: Values by tag name. A rational is a number or a (numerator, denominator) pair.
    """
    settings = {}
    for name, tag in EXIF_TAGS.items():
        value = exif.get(tag, 0)
        if isinstance(value, tuple):
            value = value[0] if name == "iso" else value[1] and value[0] / value[1]
        if 0 < float(value) < math.inf:
            settings[name] = float(value)
    if "shutter_time" not in settings:
        return {}
    exposure = math.prod(value ** EXPOSURE_EXPONENTS[name] for name, value in settings.items())
    return settings | {"exposure_time": exposure / (REFERENCE_ISO if "iso" in settings else 1)}


def encode_icc_profile(profile: bytes | None) -> dict[str, str]:
    """Return the attribute that stores an ICC profile, if there is one."""
    return {"icc_profile": base64.b64encode(profile).decode()} if profile else {}


def decode_icc_profile(array: xr.DataArray) -> bytes | None:
    """Return the input's ICC profile, if it describes the colours of `array`."""
    profile = base64.b64decode(array.attrs.get("icc_profile", ""))
    expected_space = b"RGB " if array.sizes.get("colour") == 3 else b"GRAY"
    return profile if profile[ICC_COLOUR_SPACE] == expected_space else None


def label_picture(pixels: Any, exif: Any, icc_profile: bytes | None) -> xr.DataArray:
    """Label (row, column[, colour]) pixels with the metadata of a Pillow image."""
    tags = import_optional("PIL.ExifTags")
    settings = {tags.TAGS.get(tag): value for tag, value in exif.get_ifd(tags.IFD.Exif).items()}
    attrs = {"stored_dtype": np.dtype(pixels.dtype).name, **parse_exposure(settings)}
    array = xr.DataArray(pixels, dims=("row", "column", "colour")[: pixels.ndim])
    if array.sizes.get("colour") in (2, 4):
        array = apply_alpha(array, "colour")
    array = apply_orientation(array, exif.get(tags.Base.Orientation, 1))
    return array.assign_attrs(attrs | encode_icc_profile(icc_profile))
