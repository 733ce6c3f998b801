"""Reads a command's files, and derives the channel axis from what the files say of their axes."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import xarray as xr

from ppfusion.cli.info import format_shape
from ppfusion.io.file_format import ReadOptions
from ppfusion.io.reading import expand_paths, read, read_files
from ppfusion.io.registry import find_format
from ppfusion.io.stacking import find_mismatch, stack_files

type ModelName = Literal["separation", "deconvolution", "fusion"]

READ_OPTIONS = tuple(field.name for field in fields(ReadOptions))
# The options that name a file of values, and the argument of the fit that each becomes.
FILE_OPTIONS = {
    "kernel": "kernel",
    "known_sources": "known_sources",
    "known_mixing": "known_mixing",
    "noise_file": "noise",
}


def list_input_paths(options: dict[str, Any]) -> list[Path]:
    """Return every file that the command reads, the data first."""
    paths = expand_paths([*options["files"], *(options[n] for n in FILE_OPTIONS if n in options)])
    paths += [other for path in paths for other in find_format(path).find_companions(path)]
    models = options.get("model", [])
    names = [models] if isinstance(models, str) else models
    return paths + [Path(name.rpartition(":")[0]) for name in names if ":" in name]


def _prepare_deconvolution(y: xr.DataArray, options: dict[str, Any]) -> xr.DataArray:
    """Keep the blur off an axis that holds frames, spectra, stains or bands."""
    is_several_files = "file" not in y.attrs
    if is_several_files or (
        y.ndim == 2
        and "row" not in y.dims
        and y.attrs.keys() & {"spectra", "sample_rate", "channel_axis"}
    ):
        options.setdefault("channel_axis", 0)
    dim = y.attrs.get("channel_axis")
    if dim is None or "channel_axis" in options:
        return y
    kernel_ndim = options["kernel"].ndim if "kernel" in options else 0
    if y.ndim == 3 and kernel_ndim == 3:
        return y  # the kernel says that all three axes are spatial
    if y.ndim == 3 and not (options.keys() & {"num_sources", "max_sources"} or y.chunks):
        return y.rename({dim: "colour"})  # each plane is restored, through one shared kernel
    options["channel_axis"] = dim
    if "max_sources" not in options:
        options.setdefault("num_sources", y.sizes[dim] if dim != "frame" else 1)
    return y


def _prepare_channels(y: xr.DataArray, model_name: ModelName, options: dict[str, Any]) -> None:
    """Find the axis of mixtures or sensors, if it is not the first."""
    if "channel_axis" in options:
        return
    if "channel_axis" in y.attrs:
        options["channel_axis"] = y.attrs["channel_axis"]
    elif y.dims[0] == "row" and model_name == "fusion":
        raise ValueError("One image is a single sensor. Fusion needs at least 2.")
    elif y.dims[0] == "row" and "colour" not in y.dims:
        raise ValueError(
            "One grey image contains no mixtures. Give several images, or --channel-axis 0 if "
            "each of its rows is a spectrum."
        )
    elif y.dims[0] == "row":
        options["channel_axis"] = "colour"


def read_inputs(
    model_name: ModelName, options: dict[str, Any]
) -> xr.DataArray | list[xr.DataArray]:
    """Return the data, and replace the file options in `options` by arguments of the fit.

    Images of several sizes, which only fusion accepts, are returned as a list.
    """
    read_options = ReadOptions(
        **{name: options.pop(name) for name in READ_OPTIONS if name in options}
    )
    arrays = read_files(options.pop("files"), read_options)
    for option, argument in FILE_OPTIONS.items():
        if option in options:
            values = read(options.pop(option)).values
            options[argument] = values.T if option == "known_mixing" else values
    if model_name == "fusion" and "row" in arrays[0].dims and find_mismatch(arrays):
        return arrays
    y = stack_files(arrays)
    print(f"Read {y.name or 'data'}: {format_shape(y)}")
    if model_name == "deconvolution":
        y = _prepare_deconvolution(y, options)
        options.setdefault("channel_axis", None)
        return y
    _prepare_channels(y, model_name, options)
    return y
