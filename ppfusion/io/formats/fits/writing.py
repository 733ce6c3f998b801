"""Writes a result as FITS, with the input's header adapted to the result's axes."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import get_pixel_origin, is_image
from ppfusion.io.formats.fits import wcs
from ppfusion.io.formats.fits.reading import LABELS_EXTENSION, STORAGE_KEYWORDS
from ppfusion.optional import import_optional

STALE_KEYWORDS = (*STORAGE_KEYWORDS, "BUNIT", "SATURATE", "EXTNAME", "EXTVER", "INHERIT", "WCSAXES")


def can_write_fits(array: xr.DataArray) -> bool:
    """Return whether a result lies on the grid of the data."""
    return is_image(array) or "bin" in array.dims


def _arrange_axes(array: xr.DataArray, header: Any) -> list[str]:
    """Return the result's dimension along each FITS axis, or "" for an axis of length 1.

    Every axis that the result shares with the input keeps its number, and so its keywords. A new
    dimension replaces an axis that the fit consumed, or else follows the last.
    """
    file_axes = array.attrs.get("fits_axes", [])
    new_dims = [str(dim) for dim in reversed(array.dims) if dim not in file_axes]
    axes, replaced_numbers = [], []
    for number, dim in enumerate(file_axes, 1):
        if dim and dim not in array.dims:
            wcs.remove_axis(header, number)
            replaced_numbers.append(number)
            dim = new_dims.pop(0) if new_dims else ""
        axes.append(dim)
    while axes and not axes[-1] and not new_dims and len(axes) in replaced_numbers:
        axes.pop()
    axes += new_dims
    has_wcs = any(wcs.AXIS_KEYWORD.fullmatch(keyword) for keyword in header)
    for number, dim in enumerate(axes, 1):
        if (
            has_wcs
            and f"CTYPE{number}" not in header
            and f"CRVAL{number}" not in header
            and number > 1
        ):
            wcs.add_index_axis(header, number, dim or "index")
    return axes


def _place_axes(array: xr.DataArray, header: Any, axes: list[str]) -> list[Any]:
    """Shift the world coordinates of cropped axes. Return tables for the labels of other axes."""
    fits, tables = import_optional("astropy.io.fits"), []
    file_axes, file_sizes = array.attrs.get("fits_axes", []), array.attrs.get("file_sizes", {})
    is_on_file_grid = not is_image(array) or get_pixel_origin(array) is not None
    for number, dim in enumerate(axes, 1):
        if dim in file_axes and dim and not is_on_file_grid:
            wcs.remove_axis(header, number)
        if dim not in array.coords or dim == "source":
            continue
        labels = array[dim].values
        if dim in file_axes and wcs.is_spectral_axis(header, number, len(file_sizes) == 1):
            original = wcs.compute_axis_values(header, number, file_sizes[dim])
            wcs.shift_axis(header, number, int(np.abs(original - labels[0]).argmin()))
        elif dim in file_axes and labels.dtype.kind == "i":
            wcs.shift_axis(header, number, int(labels[0]))
        else:
            is_text = labels.dtype.kind not in "iuf"
            labels = (
                np.strings.encode(labels.astype(str), "ascii", "replace") if is_text else labels
            )
            table = fits.BinTableHDU(np.rec.fromarrays([labels], names=["labels"]))
            table.name, table.columns[0].unit = (
                LABELS_EXTENSION.format(number=number),
                array[dim].attrs.get("units"),
            )
            tables.append(table)
    return tables


def write_fits(array: xr.DataArray, path: Path) -> None:
    """Write a result in floating point, or a mask as bytes."""
    fits = import_optional("astropy.io.fits")
    with warnings.catch_warnings(action="ignore"):  # about the syntax of the input's header
        header = fits.Header.fromstring(array.attrs.get("fits_header", ""))
        for keyword in STALE_KEYWORDS:
            header.remove(keyword, ignore_missing=True, remove_all=True)
        if units := array.attrs.get("units"):
            header["BUNIT"] = units
        axes = _arrange_axes(array, header)
        tables = _place_axes(array, header, axes)
        values = array.transpose(*filter(None, reversed(axes))).values
        values = values.reshape([array.sizes.get(dim, 1) for dim in reversed(axes)])
        values = values.astype(
            np.uint8 if array.dtype == bool else np.result_type(values, np.float32)
        )
        # astropy applies SIP distortion only to two axes, so each plane gets its own extension.
        if "A_ORDER" in header and len(axes) > 2:
            for number in range(3, len(axes) + 1):
                wcs.remove_axis(header, number)
            first, *others = values.reshape(-1, *values.shape[-2:])
            hdus = [
                fits.PrimaryHDU(first, header),
                *(fits.ImageHDU(plane, header) for plane in others),
            ]
        else:
            hdus = [fits.PrimaryHDU(values, header), *tables]
        fits.HDUList(hdus).writeto(path, output_verify="silentfix+ignore")
