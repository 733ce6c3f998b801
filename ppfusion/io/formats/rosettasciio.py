"""Renishaw WDF, EMSA/MSA, HyperSpy and DigitalMicrograph, through RosettaSciIO.

RosettaSciIO is under the GPL, so it is only ever an optional extra.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import build_coordinate
from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.formats.netcdf import list_datasets
from ppfusion.io.variables import select_variable
from ppfusion.optional import import_optional
from ppfusion.preprocessing.observations import RESERVED_DIMS
from ppfusion.validation import validate_size

type Signal = Mapping[str, Any]


@contextmanager
def _silence_logger() -> Iterator[None]:
    """Silence remarks about HyperSpy's plugins, which do not concern the values."""
    logger = logging.getLogger("rsciio")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _name_dims(axes: list[Mapping[str, Any]]) -> list[str]:
    """Name the axes: a map or an image has rows and columns, and a spectral axis keeps its name."""
    signal_indices = [index for index, axis in enumerate(axes) if not axis.get("navigate")]
    dims: dict[int, str] = {}
    if len(signal_indices) == 1:
        name = str(axes[signal_indices[0]].get("name") or "bin")
        dims[signal_indices[0]] = "bin" if name in (*RESERVED_DIMS, "<undefined>") else name
    else:
        dims |= zip(reversed(signal_indices), ("column", "row", "plane"))
    others = [index for index in range(len(axes)) if index not in dims]
    is_map = len(signal_indices) == 1 and len(others) > 1
    names = ("plane", "row", "column")[-len(others) :] if is_map else ("channel", "page", "frame")
    dims |= zip(others, names)
    return [dims[index] for index in range(len(axes))]


def _label_signal(signal: Signal) -> xr.DataArray:
    values = np.asarray(signal["data"])
    axes = signal["axes"]
    if all("index_in_array" in axis for axis in axes):
        axes = sorted(axes, key=lambda axis: axis["index_in_array"])
    dims, coords = _name_dims(axes), {}
    for dim, axis, size in zip(dims, axes, values.shape):
        if axis.get("size", size) != size:
            raise ValueError(
                f"it is truncated: it has {size} of {axis['size']} values along {dim}."
            )
        if "axis" in axis or "scale" in axis:
            positions = (
                axis["axis"]
                if "axis" in axis
                else float(axis.get("offset", 0)) + float(axis["scale"]) * np.arange(size)
            )
            units = axis.get("units") if isinstance(axis.get("units"), str) else None
            coords[dim] = build_coordinate(dim, np.asarray(positions, float), units)
    array = xr.DataArray(values, coords, dims)
    if quantity := signal["metadata"].get("Signal", {}).get("quantity"):
        array.attrs["units"] = str(quantity)
    if "row" not in dims:
        return array.assign_attrs(spectra="columns")
    steps = {
        dim: abs(float(c[1] - c[0]))
        for dim, c in coords.items()
        if dim in ("row", "column") and c.size > 1
    }
    if len(steps) == 2 and (units := coords["row"].attrs.get("units")):
        resolution = [1 / steps["column"], 1 / steps["row"], 1]
        array.attrs |= {
            "tiff_kind": "imagej",
            "tiff_resolution": resolution,
            "voxel_size": steps,
            "voxel_units": units,
        }
    if dims[-1] != "column":
        return array.transpose(dims[-1], ...).assign_attrs(channel_axis=dims[-1])
    return array


def read_signal(plugin: str, path: Path, options: ReadOptions) -> xr.DataArray:
    """Read one signal with a plugin of RosettaSciIO. A map has its spectral axis first."""
    reader = import_optional(f"rsciio.{plugin}", "instruments")
    if plugin == "hspy":  # it is compressed, so the file's size is no bound on the array's
        with import_optional("h5py").File(path) as file:
            for name, dataset in list_datasets(file).items():
                validate_size(dataset.shape, name)
    if plugin == "msa" and b"#ENDOFDATA" not in path.read_bytes().upper():
        raise ValueError("it is truncated: it lacks #ENDOFDATA.")
    with _silence_logger():
        signals = reader.file_reader(str(path))
    # Camera snapshots of the sample have a structured RGB type.
    signals = [signal for signal in signals if signal["data"].dtype.kind in "biufc"]
    shapes = {str(index): signal["data"].shape for index, signal in enumerate(signals)}
    return _label_signal(signals[int(select_variable(shapes, options.variable))])


FORMATS = (
    FileFormat("Renishaw WDF", (".wdf",), partial(read_signal, "renishaw")),
    FileFormat("EMSA/MSA", (".msa", ".emsa", ".ems"), partial(read_signal, "msa")),
    FileFormat("HyperSpy", (".hspy",), partial(read_signal, "hspy")),
    FileFormat("DigitalMicrograph", (".dm3", ".dm4"), partial(read_signal, "digitalmicrograph")),
)
