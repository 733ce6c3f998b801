"""JPEG. Results are written as PNG, which is lossless."""

from pathlib import Path

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.formats.png import can_write_png, write_png
from ppfusion.io.pictures import label_picture
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size


def read_jpeg(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read grey or RGB pixels, upright, with their exposure."""
    # Image.open would apply Pillow's own size limit, which is lower than ours.
    with import_optional("PIL.JpegImagePlugin").JpegImageFile(path) as image:
        validate_size((image.height, image.width, len(image.getbands())), "the image")
        pixels = np.array(image if image.mode in ("L", "RGB") else image.convert("RGB"))
        return label_picture(pixels, image.getexif(), image.info.get("icc_profile"))


FORMAT = FileFormat(
    name="JPEG",
    suffixes=(".jpg", ".jpeg"),
    read=read_jpeg,
    write=write_png,
    can_write=can_write_png,
    output_suffix=".png",
)
