"""FITS images, cubes and spectra, with their world coordinates."""

from ppfusion.io.file_format import FileFormat
from ppfusion.io.formats.fits.reading import read_fits
from ppfusion.io.formats.fits.writing import can_write_fits, write_fits

FORMAT = FileFormat(
    name="FITS",
    suffixes=tuple(
        suffix + compression
        for suffix in (".fits", ".fit", ".fts")
        for compression in ("", ".gz", ".fz")
    ),
    read=read_fits,
    write=write_fits,
    can_write=can_write_fits,
    output_suffix=".fits",
)
