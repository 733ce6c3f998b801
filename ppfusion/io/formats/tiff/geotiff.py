"""The GeoTIFF tags of georeferencing, and GDAL's tags for missing values, scaling and units."""

from typing import Any
from xml.etree import ElementTree

import numpy as np
import xarray as xr

from ppfusion.io.axes import get_pixel_origin

TIEPOINTS, TRANSFORMATION, GDAL_METADATA, GDAL_NODATA = 33922, 34264, 42112, 42113
# The data type of each georeferencing tag, in the notation of `struct`.
GEO_TAG_TYPES = {
    33550: "d",
    TIEPOINTS: "d",
    TRANSFORMATION: "d",
    34735: "H",
    34736: "d",
    34737: "s",
}


def read_geo_tags(page: Any) -> dict[str, Any]:
    """Return the attribute that stores a page's georeferencing, if it has any."""
    tags = {str(code): page.tags[code].value for code in GEO_TAG_TYPES if code in page.tags}
    return {"geotiff_tags": tags} if tags else {}


def apply_gdal_metadata(array: xr.DataArray, page: Any) -> xr.DataArray:
    """Mark the nodata value as missing, and apply the scale, offset and units of each band."""
    if GDAL_NODATA in page.tags:
        with np.errstate(over="ignore"):
            is_missing = array == float(page.tags[GDAL_NODATA].value.replace(",", "."))
        array = array.where(~is_missing) if is_missing.any() else array
    if GDAL_METADATA not in page.tags:
        return array
    band_dims = [dim for dim in array.dims if dim in ("band", "colour")]
    shape = [array.sizes[dim] for dim in band_dims] or [1]
    factors = {"scale": np.ones(shape, np.float32), "offset": np.zeros(shape, np.float32)}
    units = set()
    for item in ElementTree.fromstring(page.tags[GDAL_METADATA].value):
        role, band = item.get("role"), int(item.get("sample", 0))
        if role in factors and band < shape[0]:
            factors[role][band] = float(item.text or "")
        elif role == "unittype":
            units.add(item.text)
    if (factors["scale"] != 1).any() or factors["offset"].any():
        scale, offset = (xr.Variable(band_dims, v if band_dims else v[0]) for v in factors.values())
        array = array * scale + offset
    return array.assign_attrs(units=units.pop()) if len(units) == 1 else array


def build_geo_tags(array: xr.DataArray, band_count: int) -> list[tuple[int, str, int, Any, bool]]:
    """Return the tags that place a result, as tifffile's `extratags`."""
    origin = get_pixel_origin(array)
    if "geotiff_tags" not in array.attrs or origin is None:
        return []
    row, column = origin
    tags = {int(code): value for code, value in array.attrs["geotiff_tags"].items()}
    if TIEPOINTS in tags:
        tags[TIEPOINTS] = (np.reshape(tags[TIEPOINTS], (-1, 6)) - [column, row, 0, 0, 0, 0]).ravel()
    if TRANSFORMATION in tags:
        matrix = np.array(tags[TRANSFORMATION], float).reshape(4, 4)
        matrix[:, 3] += matrix[:, 0] * column + matrix[:, 1] * row
        tags[TRANSFORMATION] = matrix.ravel()
    if array.dtype.kind == "f":
        tags[GDAL_NODATA] = "nan"
    if units := array.attrs.get("units"):
        root = ElementTree.Element("GDALMetadata")
        for band in range(band_count):
            item = ElementTree.SubElement(
                root, "Item", name="UNITTYPE", sample=str(band), role="unittype"
            )
            item.text = units
        tags[GDAL_METADATA] = ElementTree.tostring(root).decode()
    return [
        (code, "s", 0, value, True)
        if isinstance(value, str)
        else (code, GEO_TAG_TYPES[code], np.size(value), np.ravel(value).tolist(), True)
        for code, value in tags.items()
    ]
