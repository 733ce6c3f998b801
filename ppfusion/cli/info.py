"""`ppfusion info`: prints what is read from files. It does not import JAX."""

from collections.abc import Iterator
from typing import Any

import xarray as xr

from ppfusion.io.file_format import ReadOptions
from ppfusion.io.reading import read_files
from ppfusion.io.stacking import stack_files

LABEL_COUNT = 4
SHOWN_ATTRS = ("units", "sample_rate", "exposure_time", "saturation", "voxel_size", "voxel_units")
KEPT_METADATA = {
    "fits_header": "FITS header",
    "geotiff_tags": "georeferencing",
    "envi_header": "ENVI header",
    "icc_profile": "colour profile",
}


def format_shape(array: xr.DataArray) -> str:
    """Return the sizes of the axes, as in "12 channel x 120 bin"."""
    return " x ".join(f"{size} {dim}" for dim, size in array.sizes.items())


def _format_labels(coord: xr.DataArray) -> str:
    values = coord.values.ravel()
    shown = values if len(values) <= LABEL_COUNT else values[[*range(LABEL_COUNT - 1), -1]]
    labels = [f"{value:g}" if values.dtype.kind == "f" else str(value) for value in shown]
    if len(values) > LABEL_COUNT:
        labels.insert(-1, "...")
    return f"{', '.join(labels)} {coord.attrs.get('units', '')}".rstrip()


def describe_array(array: xr.DataArray, title: str) -> Iterator[str]:
    """Yield the lines that describe an array's axes, labels, units and missing cells."""
    variable = f", variable {array.name}" if array.name else ""
    yield f"{title} ({array.attrs['format']}{variable}): {format_shape(array)}, {array.dtype}"
    for name in dict.fromkeys((*array.dims, *array.coords)):
        yield f"  {name}: {_format_labels(array[name]) if name in array.coords else 'no labels'}"
    if "spectra" in array.attrs and array.ndim > 1:
        yield f"  spectra in: {array.attrs['spectra']}"
    for key in SHOWN_ATTRS:
        if key in array.attrs:
            yield f"  {key.replace('_', ' ')}: {array.attrs[key]}"
    if kept := [description for key, description in KEPT_METADATA.items() if key in array.attrs]:
        yield f"  kept for the results: {', '.join(kept)}"
    missing_count = int(array.isnull().sum())
    if missing_count < array.size:
        yield f"  range: {float(array.min()):g} to {float(array.max()):g}"
    yield f"  missing cells: {missing_count:,} of {array.size:,} ({missing_count / array.size:.1%})"


def run_command(arguments: dict[str, Any]) -> None:
    """Describe the array that a fit would get, or each file if they do not form one array."""
    del arguments["command"]
    paths = arguments.pop("files")
    arrays = read_files(paths, ReadOptions(**arguments))
    try:
        stacked = stack_files(arrays)
    except ValueError as error:
        for array in arrays:
            print(*describe_array(array, array.attrs["file"]), sep="\n")
        print(f"These files do not form one array: {error}")
    else:
        print(*describe_array(stacked, stacked.attrs.get("file", f"{len(arrays)} files")), sep="\n")
