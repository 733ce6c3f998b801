"""Files that hold several named arrays: selecting the data, and labelling it by the others."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import (
    Vector,
    build_coordinate,
    is_image,
    is_monotonic,
    is_spectral_name,
    label_default_dims,
)
from ppfusion.preprocessing.observations import RESERVED_DIMS
from ppfusion.validation import validate_size

type Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class SelectionConfig:
    """How the data are told from the arrays that describe them."""

    min_size_ratio: int = 5
    """An array this many times larger than every other is the data."""
    max_listed_count: int = 12
    """An error lists this many arrays, to stay readable."""


SELECTION_CONFIG = SelectionConfig()


def select_variable(shapes: Shapes, variable: str | None, is_chunked: bool = False) -> str:
    """Return the name of the array to read.

    Args:
        shapes: The shape of each numeric array in the file.
        variable: The user's selection, if any.
        is_chunked: Whether the array stays on disk, so that the size limit does not apply.

    Raises:
        ValueError: If the selection is ambiguous, absent or over the size limit.
    """
    names = sorted(shapes, key=lambda name: -math.prod(shapes[name]))
    if not names:
        raise ValueError("it contains no numeric array.")
    listing = ", ".join(
        f"{name} {tuple(shapes[name])}" for name in names[: SELECTION_CONFIG.max_listed_count]
    )
    if variable is None:
        sizes = [size for name in names if (size := math.prod(shapes[name])) > 1]
        matrices = [name for name in names if sum(size > 1 for size in shapes[name]) > 1]
        is_dominant = len(sizes) < 2 or sizes[0] >= SELECTION_CONFIG.min_size_ratio * sizes[1]
        if not is_dominant and matrices != names[:1]:
            raise ValueError(
                f"it contains several arrays: {listing}. Select one with variable (--variable)."
            )
        variable = names[0]
    if variable not in shapes:
        raise ValueError(f"it has no variable {variable!r}. It contains {listing}.")
    if not is_chunked:
        validate_size(shapes[variable], variable)
    return variable


def _load_axis_candidates(
    length: int, name: str, shapes: Shapes, load: Callable[[str], Any]
) -> dict[str, Vector]:
    """Return the vectors of text or monotonic numbers that have `length` values."""
    vectors = {
        key: np.ravel(load(key))
        for key, shape in shapes.items()
        if key not in (name, *RESERVED_DIMS)
        and not key.endswith("_units")
        and math.prod(shape) == length
        and length in shape
    }
    axes = {key: v for key, v in vectors.items() if v.dtype.kind == "U" or is_monotonic(v)}
    spectral_axes = {key: vector for key, vector in axes.items() if is_spectral_name(key)}
    return spectral_axes if len(spectral_axes) == 1 else axes


def label_from_vectors(
    values: Any, name: str, shapes: Shapes, load: Callable[[str], Any]
) -> xr.DataArray:
    """Label each axis by the one vector in the file that fits it.

    A string named "<array>_units" gives the units of that array. A cube of rows x columns x bands,
    recognised by a wavelength vector along its last axis, is returned with the bands first.

    Args:
        values: The array `name`.
        name: Its name in the file.
        shapes: The shapes of all the file's arrays, text included.
        load: Returns the values of one of them.
    """

    def load_units(key: str) -> str | None:
        return str(np.ravel(load(f"{key}_units"))[0]) if f"{key}_units" in shapes else None

    attrs: dict[str, Any] = {"units": units} if (units := load_units(name)) else {}
    candidates = [_load_axis_candidates(length, name, shapes, load) for length in values.shape]
    is_spectral = [len(axes) == 1 and is_spectral_name(*axes) for axes in candidates]
    is_band_last = (
        values.ndim == 3
        and is_spectral[2]
        and not (is_spectral[1] and candidates[1].keys() != candidates[2].keys())
        and not (values.shape[0] != values.shape[2] and is_spectral[0])
        and not any(vector.dtype.kind == "U" for vector in candidates[0].values())
    )
    if is_band_last:
        values, candidates = values.transpose(2, 0, 1), [candidates[2], {}, {}]
        attrs |= {"band_last": True, "channel_axis": next(iter(candidates[0]))}
    array = label_default_dims(values, name).assign_attrs(attrs)
    for dim, axes in zip(array.dims, candidates):
        if len(axes) == 1 and (is_band_last or values.shape.count(array.sizes[dim]) == 1):
            ((key, vector),) = axes.items()
            array = array.rename({dim: key}) if key != dim else array
            array = array.assign_coords({key: build_coordinate(key, vector, load_units(key))})
    return array


def flatten_variables(arrays: Mapping[str, xr.DataArray]) -> dict[str, Any]:
    """Return results, their coordinates and their units as plain named arrays.

    This is the inverse of `label_from_vectors`.
    """
    flattened: dict[str, Any] = {}
    for name, array in arrays.items():
        if array.attrs.get("band_last") and is_image(array):
            array = array.transpose("row", "column", ...)
        coordinates = {str(dim): array[dim] for dim in array.dims if dim in array.coords}
        for key, variable in (coordinates | {name: array}).items():
            values = variable.values
            flattened[key] = values.astype(str) if values.dtype.kind in "OT" else values
            if units := variable.attrs.get("units"):
                flattened[f"{key}_units"] = str(units)
    return {key: values for key, values in flattened.items() if key != "source"}
