"""Reads a FITS image extension, or a spectrum in a binary table."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import add_pixel_coordinates, build_coordinate, build_spectra
from ppfusion.io.file_format import ReadOptions
from ppfusion.io.formats.fits.wcs import AXIS_KEYWORD, compute_axis_values, is_spectral_axis
from ppfusion.io.variables import select_variable
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

HEADER_ATTRS = {"BUNIT": "units", "EXPTIME": "exposure_time", "SATURATE": "saturation"}
STORAGE_KEYWORDS = ("BZERO", "BSCALE", "BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")
AXIS_COLUMN = re.compile(r"wave.*|lambda|loglam|freq.*|energy", re.IGNORECASE)
FLUX_COLUMN = re.compile(r"flux|spec|counts|intensity", re.IGNORECASE)
# The extension that holds the labels of an axis which the world coordinates do not describe.
LABELS_EXTENSION = "AXIS{number}"


def _merge_headers(hdus: Any, hdu: Any) -> Any:
    """Return the extension's header, with the keywords that it inherits from the primary one."""
    header = hdu.header.copy(strip=True)
    if hdu is not hdus[0]:
        for card in hdus[0].header.copy(strip=True).cards:
            is_inherited = card.keyword not in STORAGE_KEYWORDS and not AXIS_KEYWORD.fullmatch(
                card.keyword
            )
            if is_inherited and card.keyword not in header:
                header.append(card)
    return header


def _get_attrs(header: Any) -> dict[str, Any]:
    attrs = {"units": str(header["BUNIT"])} if header.get("BUNIT") else {}
    numbers = {name: header.get(key) for key, name in HEADER_ATTRS.items() if key != "BUNIT"}
    return attrs | {name: value for name, value in numbers.items() if type(value) in (int, float)}


def _select_image(hdus: Any, variable: str | None) -> Any:
    images = {index: hdu for index, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
    name_counts = Counter(hdu.name for hdu in images.values())
    by_name = {
        str(index)
        if not hdu.name
        else hdu.name
        if name_counts[hdu.name] == 1
        else f"{hdu.name},{hdu.ver}": hdu
        for index, hdu in images.items()
    }
    if len(by_name) < len(images):  # the versions are not distinct either
        by_name = {str(index): hdu for index, hdu in images.items()}
    if variable is not None and variable.isdigit() and int(variable) in images:
        by_name = {variable: images[int(variable)]}
    elif variable is None and name_counts["SCI"]:
        by_name = {name: hdu for name, hdu in by_name.items() if hdu.name == "SCI"}
    shapes = {name: hdu.shape for name, hdu in by_name.items()}
    return by_name[select_variable(shapes, variable and variable.upper())]


def _read_image(hdus: Any, hdu: Any) -> xr.DataArray:
    header, blank = _merge_headers(hdus, hdu), hdu.header.get("BLANK")
    offset = hdu.header.get("BZERO", 0)
    values = hdu.data
    if blank is not None and values.dtype.kind in "iu":  # astropy skips unsigned integers
        is_blank = values == blank + offset
        values = np.where(is_blank, np.float32("nan"), values) if is_blank.any() else values
    numbers = [values.ndim - axis for axis, size in enumerate(values.shape) if size > 1] or [1]
    spectral_numbers = [n for n in numbers if is_spectral_axis(header, n, len(numbers) == 1)]
    dims = ["channel", "plane", "page"][: len(numbers) - 2] + ["row", "column"]
    if len(numbers) == 1 or (len(numbers) == 2 and spectral_numbers == numbers[1:]):
        dims = ["channel", "bin"][-len(numbers) :]
    array = xr.DataArray(values.reshape([values.shape[-n] for n in numbers]), dims=dims)
    attrs = _get_attrs(header)
    for dim, number in zip(dims, numbers):
        if (extension := LABELS_EXTENSION.format(number=number)) in hdus:
            labels = np.array(hdus[extension].data.field(0))
            labels = labels.astype(str if labels.dtype.kind in "SU" else float)
            array.coords[dim] = build_coordinate(dim, labels, hdus[extension].columns[0].unit)
        elif number in spectral_numbers:
            axis = compute_axis_values(header, number, array.sizes[dim])
            array.coords[dim] = build_coordinate(dim, axis, header.get(f"CUNIT{number}"))
            attrs |= {"channel_axis": dim} if dim == "channel" else {}
    axis_dims = dict(zip(numbers, dims))
    attrs["fits_axes"] = [axis_dims.get(n, "") for n in range(1, values.ndim + 1)]
    attrs["fits_header"] = header.tostring()
    has_wcs = any(AXIS_KEYWORD.fullmatch(keyword) for keyword in header)
    return (add_pixel_coordinates(array) if has_wcs else array).assign_attrs(attrs)


def _read_table(hdus: Any, variable: str | None) -> xr.DataArray | None:
    """Read the flux column, or the column `variable`, of the first table that has wavelengths."""
    for hdu in hdus:
        columns = {column.name: column for column in getattr(hdu, "columns", ())}
        axis_name = next(filter(AXIS_COLUMN.fullmatch, columns), None)
        flux_name = (
            variable if variable in columns else next(filter(FLUX_COLUMN.fullmatch, columns), None)
        )
        if axis_name and flux_name and (variable is None or variable in (flux_name, hdu.name)):
            validate_size((hdu.header["NAXIS1"] // 4, hdu.header["NAXIS2"]), "its table")
            axis, flux = (np.squeeze(np.array(hdu.data[name])) for name in (axis_name, flux_name))
            if axis.ndim != 1:
                raise ValueError(
                    f"each row of its table has its own {axis_name}. Merge them first."
                )
            axis = 10.0 ** axis.astype(float) if axis_name.lower() == "loglam" else axis
            array = build_spectra(
                flux, axis, "bin", columns[axis_name].unit, columns[flux_name].unit
            )
            return array.assign_attrs(_get_attrs(hdus[0].header) | array.attrs)
    return None


def read_fits(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the SCI extension or the only image, without its axes of length 1."""
    fits = import_optional("astropy.io.fits")
    with warnings.catch_warnings(record=True) as caught, path.open("rb") as stream:
        warnings.simplefilter("always")
        with fits.open(stream, memmap=False, lazy_load_hdus=False) as hdus:
            # astropy only warns of a truncated file. Its other warnings are about header syntax.
            for warning in caught:
                if re.search("truncated|corrupt", str(warning.message)):
                    raise ValueError(f"it is truncated or damaged: {warning.message}")
            has_image = any(hdu.is_image and hdu.shape for hdu in hdus)
            if not has_image and (array := _read_table(hdus, options.variable)) is not None:
                return array
            return _read_image(hdus, _select_image(hdus, options.variable))
