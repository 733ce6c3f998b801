"""TIFF, with the ImageJ, OME and GeoTIFF conventions."""

from ppfusion.io.axes import is_image
from ppfusion.io.file_format import FileFormat
from ppfusion.io.formats.tiff.reading import read_tiff
from ppfusion.io.formats.tiff.writing import write_tiff

__all__ = ["FORMAT", "read_tiff", "write_tiff"]

FORMAT = FileFormat(
    name="TIFF",
    suffixes=(".tif", ".tiff"),
    read=read_tiff,
    write=write_tiff,
    can_write=is_image,
    output_suffix=".tif",
)
