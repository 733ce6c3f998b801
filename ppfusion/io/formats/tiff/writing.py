"""Writes TIFF files with the axis order, calibration and georeferencing of the input."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.formats.tiff.geotiff import build_geo_tags
from ppfusion.io.formats.tiff.reading import AXIS_DIMS
from ppfusion.io.pictures import decode_icc_profile
from ppfusion.optional import import_optional

DIM_AXES = {dim: axis for axis, dim in AXIS_DIMS.items() if axis != "C"}
IMAGEJ_ORDER = "TZCYXS"


def _assign_axes(array: xr.DataArray) -> dict[str, str]:
    """Return the axis letter of each dimension, in the order in which they are stored."""
    file_axes: dict[str, str] = array.attrs.get("tiff_axes", {})
    is_hyperstack = "tiff_kind" in array.attrs
    dims = [str(dim) for dim in array.dims]
    known_axes = {dim: DIM_AXES[dim] for dim in dims if dim in DIM_AXES}
    known_axes |= {dim: file_axes[dim] for dim in dims if dim in file_axes}
    if "colour" in dims and (array.sizes["colour"] == 3 or not is_hyperstack):
        known_axes["colour"] = "S"
    if is_hyperstack:
        known_axes = {dim: axis for dim, axis in known_axes.items() if axis in IMAGEJ_ORDER}
    # A new axis, such as the sources, is stored as the bands or channels of the input were.
    has_bands = "band" in file_axes or "geotiff_tags" in array.attrs
    candidates = "CTZ" if is_hyperstack else "S" * has_bands + "QIR"
    unused_axes = (axis for axis in candidates if axis not in known_axes.values())
    axes = {dim: known_axes.get(dim) or next(unused_axes) for dim in dims}
    order = "".join(file_axes.values()) or "YX"
    if array.attrs.get("tiff_kind") == "imagej":
        order = IMAGEJ_ORDER
    elif "S" not in order:
        order = order + "S" if axes.get("colour") == "S" else order.replace("YX", "SYX")
    return dict(sorted(axes.items(), key=lambda item: order.find(item[1])))


def _build_metadata(array: xr.DataArray) -> dict[str, Any]:
    """Return the calibration in the terms of the input's convention."""
    attrs = array.attrs
    voxel_size = attrs.get("voxel_size", {})
    if attrs.get("tiff_kind") == "imagej":
        metadata = {
            "spacing": voxel_size.get("plane"),
            "unit": attrs.get("voxel_units", "")
            .replace("µ", "u")
            .encode("unicode_escape")
            .decode(),
            "finterval": attrs.get("frame_interval"),
        }
    elif attrs.get("tiff_kind") == "ome":
        metadata = {f"PhysicalSize{DIM_AXES[dim]}": size for dim, size in voxel_size.items()}
        metadata |= attrs.get("ome_units", {}) | {"TimeIncrement": attrs.get("frame_interval")}
    else:
        metadata = {"units": attrs.get("units")}
    return {key: value for key, value in metadata.items() if value}


def write_tiff(array: xr.DataArray, path: Path) -> None:
    """Write an image or a stack as 32-bit floats, or a mask as bytes."""
    axes = _assign_axes(array)
    letters = "".join(axes.values())
    values = array.transpose(*axes).values.astype(np.uint8 if array.dtype == bool else np.float32)
    kind = array.attrs.get("tiff_kind")
    is_rgb = axes.get("colour") == "S" and array.sizes["colour"] == 3
    options: dict[str, Any] = {}
    if "S" in letters and values.shape[letters.index("S")] == 1:
        values, letters = values.squeeze(letters.index("S")), letters.replace("S", "")
    if "S" in letters:
        options["planarconfig"] = "contig" if letters.endswith("S") else "separate"
    if resolution := array.attrs.get("tiff_resolution"):
        options |= {"resolution": tuple(resolution[:2]), "resolutionunit": resolution[2]}
    if kind == "imagej" and is_rgb:  # ImageJ's RGB has only 8 bits, so colours become channels
        write_tiff(array.rename(colour="component").assign_attrs(tiff_axes={}), path)
        return
    band_count = math.prod(size for axis, size in zip(letters, values.shape) if axis == "S")
    import_optional("tifffile").imwrite(
        path,
        values,
        imagej=kind == "imagej",
        ome=kind == "ome",
        photometric="rgb" if is_rgb else "minisblack",
        iccprofile=decode_icc_profile(array),
        metadata={"axes": letters} | _build_metadata(array),
        extratags=build_geo_tags(array, band_count),
        **options,
    )
