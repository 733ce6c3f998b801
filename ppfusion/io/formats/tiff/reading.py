"""Reads TIFF files. The axes and the meaning of the values come from the file's own tags."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import xarray as xr

from ppfusion.io.axes import add_pixel_coordinates
from ppfusion.io.file_format import ReadOptions
from ppfusion.io.formats.tiff.geotiff import apply_gdal_metadata, read_geo_tags
from ppfusion.io.pictures import apply_alpha, apply_orientation, encode_icc_profile, parse_exposure
from ppfusion.io.variables import select_variable
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

AXIS_DIMS = {"C": "channel", "T": "frame", "Z": "plane", "Y": "row", "X": "column"}
UNNAMED_DIMS = ("channel", "plane", "page", "frame", "series")
ALPHA_SAMPLES = (1, 2)
JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# tifffile logs these and goes on with the pages that it found.
DAMAGE_MESSAGE = re.compile(
    r"page offset|first page|corrupted (file|tag list of page)|is missing (\d+|files)"
    r"|Missing data|series failed to read|failed to reshape"
)


@dataclass(frozen=True)
class PaletteConfig:
    """How a display lookup table is told from a palette of colours."""

    max_step: float = 0.125
    """Neighbouring entries of a lookup table differ by at most this fraction of the range."""


@contextmanager
def _raise_logged_damage() -> Iterator[None]:
    """Raise the damage that tifffile only logs, and silence its remarks about tags."""
    messages = []

    def collect_message(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(collect_message)
    try:
        yield
    finally:
        logger.removeFilter(collect_message)
    for message in filter(DAMAGE_MESSAGE.search, messages):
        raise ValueError(f"it is truncated or damaged: {message}")


def _select_series(file: Any, variable: str | None) -> list[Any]:
    """Return the image series to read: all of them if they are pages of one size."""
    series = [one for one in file.series if not one.keyframe.is_mask] or file.series
    if not series:
        raise ValueError("it is truncated, or contains no image.")
    is_stack = len({one.shape for one in series}) == 1 and (len(series) == 1 or not file.is_ome)
    if is_stack and variable is None:
        return list(series)
    shapes = {str(index): one.shape for index, one in enumerate(series)}
    return [series[int(select_variable(shapes, variable))]]


def _validate_complete(file: Any, series: Any) -> None:
    page = series.keyframe
    declared_count = (file.imagej_metadata or {}).get("images", 0)
    end = max(
        (start + size for start, size in zip(page.dataoffsets, page.databytecounts)), default=0
    )
    is_cut = page.parent is file and end > file.filehandle.size
    if is_cut or (series.size // (page.imagelength * page.imagewidth) < declared_count):
        raise ValueError("it is truncated: it contains fewer pixels than its header declares.")


def _is_rgb_stack(series: Any, pixels: Any) -> bool:
    """Return whether planar RGB is an array of 3 or 4 planes, as tifffile once saved by default."""
    if series.kind != "shaped" or not series.axes.endswith("SYX"):
        return False
    last_plane = pixels[..., -1, :, :]
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    return bool(pixels.shape[-3] == 3 or 2 * (last_plane == opaque).sum() <= last_plane.size)


def _name_dims(axes: str, sample_dim: str | None) -> list[str]:
    names = AXIS_DIMS | ({"S": sample_dim} if sample_dim else {})
    unused = (dim for dim in UNNAMED_DIMS if dim not in map(names.get, axes))
    return [names.get(axis) or next(unused) for axis in axes]


def _is_lookup_table(file: Any, page: Any) -> bool:
    """Return whether a colour map only displays grey levels, which are then the data."""
    steps = np.abs(np.diff(page.colormap.astype(float)))
    is_smooth = steps.max() <= PaletteConfig().max_step * page.colormap.max()
    return bool(file.is_imagej or file.is_ome or page.bitspersample > 8 or is_smooth)


def _decode_colours(file: Any, page: Any, array: xr.DataArray) -> xr.DataArray:
    """Return grey levels or RGB, in which larger values are brighter."""
    photometric = getattr(page.photometric, "name", str(page.photometric))
    if photometric == "PALETTE" and not _is_lookup_table(file, page):
        return xr.DataArray(page.colormap.T[array.values], dims=(*array.dims, "colour"))
    # ImageJ uses MINISWHITE for an inverted display, and its values are the measurements.
    if photometric == "MINISWHITE" and not file.is_imagej and array.dtype.kind in "bu":
        inverted: xr.DataArray = (
            ~array if array.dtype == bool else (2**page.bitspersample - 1) - array
        )
        return inverted
    is_decoded = (
        photometric == "YCBCR" and page.compression in JPEG_COMPRESSIONS and page.planarconfig == 1
    )
    is_raw = photometric in ("MINISBLACK", "RGB", "PALETTE", "CFA", "LINEAR_RAW")
    if not (is_decoded or is_raw or (photometric == "MINISWHITE" and file.is_imagej)):
        raise ValueError(
            f"its photometric interpretation is {photometric}. Convert it to grey or RGB."
        )
    return array


def _read_calibration(file: Any, page: Any, series_index: int) -> dict[str, Any]:
    """Return the attributes that give the size of a voxel and the interval between frames."""
    attrs: dict[str, Any] = {}
    rationals = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    is_calibrated = all(rational and all(rational) for rational in rationals)
    if is_calibrated:
        attrs["tiff_resolution"] = [*(n / d for n, d in rationals), int(page.resolutionunit)]
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[series_index]
        sizes = {AXIS_DIMS[axis]: pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"}
        units = pixels.get("PhysicalSizeXUnit", "µm")
        interval = pixels.get("TimeIncrement")
        attrs |= {
            "tiff_kind": "ome",
            "ome_units": {k: v for k, v in pixels.items() if k.endswith("Unit")},
        }
    elif file.is_imagej:
        metadata = file.imagej_metadata
        sizes = {"plane": metadata.get("spacing")}
        units, interval = metadata.get("unit"), metadata.get("finterval")
        if is_calibrated and units:
            sizes |= {
                "row": 1 / attrs["tiff_resolution"][1],
                "column": 1 / attrs["tiff_resolution"][0],
            }
        attrs["tiff_kind"] = "imagej"
    else:
        return attrs
    if voxel_size := {dim: float(size) for dim, size in sizes.items() if size}:
        attrs |= {"voxel_size": voxel_size} | ({"voxel_units": units} if units else {})
    return attrs | ({"frame_interval": float(interval)} if interval else {})


def _apply_mask_page(file: Any, array: xr.DataArray) -> xr.DataArray:
    """Mark as missing the pixels that a transparency mask, as GDAL writes one, hides."""
    for series in file.series:
        if series.keyframe.is_mask and series.shape == (array.sizes["row"], array.sizes["column"]):
            return array.where(xr.Variable(("row", "column"), series.asarray() > 0))
    return array


def _read_image(file: Any, variable: str | None) -> xr.DataArray:
    selected = _select_series(file, variable)
    series, page = selected[0], selected[0].keyframe
    validate_size((len(selected), *series.shape), "the stack")
    for one in selected:
        _validate_complete(file, one)
    pixels, axes = series.asarray(), series.axes
    if len(selected) > 1:
        pixels, axes = np.stack([one.asarray() for one in selected]), "I" + axes
    attrs = read_geo_tags(page) | _read_calibration(file, page, file.series.index(series))
    attrs |= parse_exposure(page.tags.valueof("ExifTag", {}))
    attrs |= encode_icc_profile(page.tags.valueof("InterColorProfile"))
    if series.kind == "shaped" and (units := file.shaped_metadata[0].get("units")):
        attrs["units"] = units

    is_rgb = getattr(page.photometric, "name", "") in ("RGB", "YCBCR")
    is_stack = is_rgb and _is_rgb_stack(series, pixels)
    sample_dim = None if is_stack else "colour" if is_rgb else "band"
    array = xr.DataArray(pixels, dims=_name_dims(axes, sample_dim))
    attrs["tiff_axes"] = {str(dim): axis for dim, axis in zip(array.dims, axes)}
    alpha_dim = sample_dim if page.extrasamples and page.extrasamples[-1] in ALPHA_SAMPLES else None
    if alpha_dim in array.dims:
        array = apply_alpha(array, str(alpha_dim))
    array = _decode_colours(file, page, array)
    attrs["stored_dtype"] = (pixels if array.dtype.kind == "f" else array).dtype.name
    array = apply_gdal_metadata(_apply_mask_page(file, array), page)
    array = apply_orientation(array, page.tags.valueof("Orientation", 1))
    if "C" in axes or "T" in axes or "band" in array.dims:
        attrs["channel_axis"] = (
            "band" if "band" in array.dims else AXIS_DIMS["C" if "C" in axes else "T"]
        )
        array = array.transpose(attrs["channel_axis"], ...)
    array = array.transpose(..., *(dim for dim in ("row", "column", "colour") if dim in array.dims))
    return (add_pixel_coordinates(array) if "geotiff_tags" in attrs else array).assign_attrs(attrs)


def read_tiff(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read an image or a stack, with channels first and colours last."""
    with _raise_logged_damage(), import_optional("tifffile").TiffFile(path) as file:
        return _read_image(file, options.variable)
