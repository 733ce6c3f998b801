"""PNG, at its full bit depth."""

import zlib
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.formats.tiff import write_tiff
from ppfusion.io.pictures import decode_icc_profile, label_picture
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

# The length of the signature and the IHDR chunk, after which a colour profile goes.
HEADER_LENGTH = 33
# Values up to this are fractions, such as abundances, and not grey levels.
MAX_FRACTION = 1.5


def read_png(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read (row, column[, colour]) pixels. Transparent pixels are missing."""
    # Image.open would apply Pillow's own size limit, which is lower than ours.
    with import_optional("PIL.PngImagePlugin").PngImageFile(path) as image:
        validate_size((image.height, image.width, len(image.getbands())), "the image")
        content = path.read_bytes()
        # Pillow decodes the whole image to look for EXIF data after it.
        has_exif = b"eXIf" in content or any("exif" in key or "xmp" in key for key in image.info)
        exif = image.getexif() if has_exif else import_optional("PIL.Image").Exif()
        icc_profile = image.info.get("icc_profile")
    # Pillow would reduce 16-bit colour to 8 bits.
    return label_picture(import_optional("imagecodecs").png_decode(content), exif, icc_profile)


def encode_png(pixels: Any, icc_profile: bytes | None = None) -> bytes:
    """Return the PNG file of 8-bit or 16-bit pixels."""
    content = bytes(import_optional("imagecodecs").png_encode(np.ascontiguousarray(pixels)))
    chunk = BytesIO()
    if icc_profile:
        payload = b"ICC profile\0\0" + zlib.compress(icc_profile)
        import_optional("PIL.PngImagePlugin").putchunk(chunk, b"iCCP", payload)
    return content[:HEADER_LENGTH] + chunk.getvalue() + content[HEADER_LENGTH:]


def can_write_png(array: xr.DataArray) -> bool:
    """Return whether a result is a grey or RGB image of sources, which are in grey levels."""
    dims = [dim for dim in array.dims if dim not in ("source", "colour")]
    return (
        array.name == "sources" and dims == ["row", "column"] and array.sizes.get("colour", 3) == 3
    )


def write_png(array: xr.DataArray, path: Path) -> None:
    """Write one file for each source, at the bit depth of the input.

    Fractions are stretched to the full range. A float TIFF is written as well whenever the grey
    levels are stretched or clipped.
    """
    dtype = np.dtype("uint8" if array.attrs.get("stored_dtype") == "uint8" else "uint16")
    max_level, low, high = np.iinfo(dtype).max, float(array.min()), float(array.max())
    is_fraction = 0 < high <= MAX_FRACTION
    images = array if "source" in array.dims else array.expand_dims("source")
    for index, image in enumerate(images.transpose("source", "row", "column", ...).values):
        levels = np.nan_to_num(image) * (max_level / high if is_fraction else 1)
        pixels = np.clip(levels.round(), 0, max_level).astype(dtype)
        image_path = path.with_stem(f"{path.stem}_{index}") if len(images) > 1 else path
        image_path.write_bytes(encode_png(pixels, decode_icc_profile(array)))
    if is_fraction or high > max_level + 0.5 or low < -0.5:
        write_tiff(array, path.with_suffix(".tif"))


FORMAT = FileFormat(
    name="PNG", suffixes=(".png",), read=read_png, write=write_png, can_write=can_write_png
)
