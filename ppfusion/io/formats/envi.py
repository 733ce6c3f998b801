"""ENVI cubes: raw values beside a text header."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import (
    Variable,
    add_pixel_coordinates,
    build_coordinate,
    get_pixel_origin,
    is_image,
)
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

DATA_SUFFIXES = (".dat", ".img", ".raw", ".bsq", ".bil", ".bip")
INTERLEAVES = {
    "bsq": ("band", "row", "column"),
    "bil": ("row", "band", "column"),
    "bip": ("row", "column", "band"),
}
GEOREFERENCE_KEYS = ("map info", "coordinate system string", "projection info", "geo points")
SPATIAL_KEYS = (*GEOREFERENCE_KEYS, "pixel size", "x start", "y start")


def _find_header_path(path: Path) -> Path | None:
    """Return the header of a cube, given the path of its header or its values."""
    candidates = (
        Path(f"{stem}{suffix}")
        for stem in (path.with_suffix(""), path)
        for suffix in (".hdr", ".HDR")
    )
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _is_envi_data(path: Path) -> bool:
    is_candidate = path.suffix.lower() in (*DATA_SUFFIXES, "") and path.is_file()
    return is_candidate and _find_header_path(path) is not None


def _list_data_paths(header_path: Path) -> list[Path]:
    suffixes = "", *DATA_SUFFIXES, *map(str.upper, DATA_SUFFIXES)
    return [path for path in map(header_path.with_suffix, suffixes) if path.is_file()]


def _find_companions(path: Path) -> list[Path]:
    if path.suffix.lower() == ".hdr":
        return _list_data_paths(path)[:1]
    return [header_path] if (header_path := _find_header_path(path)) else []


def _get_band_values(header: Mapping[str, Any], key: str, band_count: int) -> Variable:
    values = np.array([item for item in np.ravel(header[key]) if item], float)
    if len(values) != band_count:
        raise ValueError(f"its header has {len(values)} values of {key!r} for {band_count} bands.")
    return xr.Variable("band", values)


def _apply_calibration(array: xr.DataArray, header: Mapping[str, Any]) -> xr.DataArray:
    """Mark ignored values and bad bands as missing, and convert to physical units."""
    band_count, dtype = array.sizes["band"], np.result_type(array.dtype, np.float32)
    if "data ignore value" in header:
        with np.errstate(over="ignore"):
            array = array.where(array != float(header["data ignore value"]))
    if "bbl" in header and not (is_good := _get_band_values(header, "bbl", band_count) != 0).all():
        array = array.where(is_good)
    if "data gain values" in header:
        array = array * _get_band_values(header, "data gain values", band_count).astype(dtype)
    if "data offset values" in header:
        array = array + _get_band_values(header, "data offset values", band_count).astype(dtype)
    if (scale := float(header.get("reflectance scale factor", 1))) not in (0, 1):
        array = array.astype(dtype) / scale
    return array


def read_envi(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read a cube as (band, row, column)."""
    envi = import_optional("spectral.io.envi", "envi")
    header_path = path if path.suffix.lower() == ".hdr" else _find_header_path(path)
    if header_path is None:
        raise ValueError(f"an ENVI cube needs its header, {path.stem}.hdr.")
    with warnings.catch_warnings(action="ignore"):  # about the case of the header's keys
        header = {"byte order": 0, "header offset": 0} | envi.read_envi_header(str(header_path))
    data_path = next(iter(_list_data_paths(path)), None) if path == header_path else path
    if data_path is None:
        raise ValueError(f"there is no data file beside it, such as {path.stem}.dat.")
    layout = envi.gen_params(header)
    sizes = {"band": layout.nbands, "row": layout.nrows, "column": layout.ncols}
    validate_size(list(sizes.values()), "the cube")
    interleave = header["interleave"].lower()
    shape = tuple(sizes[dim] for dim in INTERLEAVES[interleave])
    values = np.fromfile(data_path, layout.dtype, math.prod(shape), offset=layout.offset)
    if values.size < math.prod(shape):
        raise ValueError(
            f"{data_path.name} is truncated: it has {values.size:,} of {math.prod(shape):,} values."
        )
    array = xr.DataArray(values.reshape(shape), dims=INTERLEAVES[interleave])
    array = _apply_calibration(array.transpose(*INTERLEAVES["bsq"]), header)
    if "wavelength" in header:
        wavelengths = _get_band_values(header, "wavelength", sizes["band"]).values
        array.coords["band"] = build_coordinate("band", wavelengths, header.get("wavelength units"))
    if any(key in header for key in GEOREFERENCE_KEYS):
        array = add_pixel_coordinates(array)
    attrs = {
        "envi_header": {key: header[key] for key in ("interleave", *SPATIAL_KEYS) if key in header}
    }
    attrs |= {"units": header["data units"]} if "data units" in header else {}
    return array.assign_attrs(attrs, channel_axis="band")


def _shift_map_info(items: list[str], row: int, column: int) -> list[str]:
    """Move the reference point of a "map info" value by some pixels."""
    easting, northing, width, height = map(float, items[3:7])
    rotations = [item.partition("=")[2] for item in items if item.lower().startswith("rotation")]
    angle = math.radians(float(rotations[0])) if rotations else 0.0
    easting += width * (column * math.cos(angle) + row * math.sin(angle))
    northing += height * (column * math.sin(angle) - row * math.cos(angle))
    return [*items[:3], repr(easting), repr(northing), *items[5:]]


def _build_georeference(array: xr.DataArray) -> dict[str, Any]:
    """Return the input's spatial keys, with their pixel positions moved to the result's origin."""
    origin = get_pixel_origin(array)
    if origin is None:
        return {}
    row, column = origin
    header = array.attrs.get("envi_header", {})
    metadata = {key: header[key] for key in SPATIAL_KEYS if key in header}
    if row or column:
        if "map info" in metadata:
            metadata["map info"] = _shift_map_info(metadata["map info"], row, column)
        if "geo points" in metadata:  # each is a column, a row, a latitude and a longitude
            points = np.array(metadata["geo points"], float).reshape(-1, 4) - [column, row, 0, 0]
            metadata["geo points"] = points.ravel().astype(str).tolist()
        for key, offset in (("x start", column), ("y start", row)):
            metadata[key] = f"{float(metadata.get(key, 1)) + offset:g}"
    # The library splits a value at its commas, and would rejoin it with spaces that break WKT.
    return {
        key: "{" + ",".join(value) + "}" if isinstance(value, list) else value
        for key, value in metadata.items()
        if value
    }


def write_envi(array: xr.DataArray, path: Path) -> None:
    """Write a header at `path`, and the values beside it as .dat."""
    metadata = _build_georeference(array)
    cube = array.transpose("row", "column", ...)
    if "band" in cube.coords:
        metadata["wavelength"] = cube["band"].values.tolist()
        if units := cube["band"].attrs.get("units"):
            metadata["wavelength units"] = units
    elif "source" in cube.dims:
        metadata["band names"] = [f"source {index}" for index in range(cube.sizes["source"])]
    if units := array.attrs.get("units"):
        metadata["data units"] = units
    import_optional("spectral.io.envi", "envi").save_image(
        str(path),
        np.atleast_3d(cube.values.astype(np.uint8 if array.dtype == bool else np.float32)),
        interleave=array.attrs.get("envi_header", {}).get("interleave", "bsq").lower(),
        metadata=metadata,
        ext=".dat",
    )


FORMAT = FileFormat(
    name="ENVI",
    suffixes=(".hdr", ".img", ".bsq", ".bil", ".bip"),
    read=read_envi,
    write=write_envi,
    can_write=lambda array: is_image(array) and array.ndim <= 3,
    output_suffix=".hdr",
    companion_suffixes=(".dat",),
    find_companions=_find_companions,
    matches=_is_envi_data,
)
