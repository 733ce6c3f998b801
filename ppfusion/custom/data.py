"""Conversion of the user's data for a program, and their match with its observed sites."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ppfusion.custom.program import find_mask
from ppfusion.inference.tracing import Trace, find_observed_site, is_factor
from ppfusion.preprocessing.observations import (
    GRID_DIMS,
    RESERVED_DIMS,
    Observations,
    to_numeric_array,
)

ARRAY_TYPES = np.ndarray, jax.Array, xr.DataArray, pd.Series, pd.DataFrame


def _convert_array(values: Any) -> np.ndarray:
    """Return a copy in JAX's default float or, for integers that fit it, in int32."""
    array = to_numeric_array(values)
    limits = np.iinfo(np.int32)
    if array.dtype.kind in "biu" and limits.min <= array.min() and array.max() <= limits.max:
        return array.astype(np.int32)
    return array.astype(jax.dtypes.canonicalize_dtype(float))


def convert_data(y: Any) -> Any:
    """Return `y` as the program receives it: an array, or a dict whose arrays are NumPy's.

    Raises:
        ValueError: `y` is neither a mapping nor a real array.
    """
    if not isinstance(y, Mapping):
        return _convert_array(y)
    data = dict(y)
    for name, value in y.items():
        if isinstance(value, Mapping):
            data[name] = convert_data(value)
        elif isinstance(value, ARRAY_TYPES):
            array = np.array(value)
            is_convertible = array.dtype.kind in "iuf" and array.size
            data[name] = _convert_array(value) if is_convertible else array
    return data


def label_array(y: Any) -> Observations:
    """Return a copy of `y` with its first axis as the channels. Axes past the limit are merged."""
    if np.ndim(y) == 0:
        y = np.reshape(y, 1)
    elif np.ndim(y) > 1 + max(GRID_DIMS):
        y = np.reshape(np.asarray(y), (*np.shape(y)[: max(GRID_DIMS)], -1))
    return Observations.from_array(y, 0 if np.ndim(y) > 1 else None).copy()


def _has_same_values(observed: np.ndarray, array: Any) -> bool:
    """Return whether most cells agree. A program may fill in the missing and the clipped ones."""
    if np.size(array) != observed.size:
        return False
    values = to_numeric_array(array).ravel()
    is_equal = np.isclose(observed.ravel(), values, rtol=1e-6, atol=0)
    return bool(is_equal.sum() > 0.9 * np.isfinite(values).sum())


def get_plate_dims(site: dict[str, Any]) -> list[str]:
    """Return the name of the plate along each axis of the value of `site`, or "" for none."""
    shape = np.shape(site["value"])
    event_axis_count = site["fn"].event_dim if site["type"] == "sample" else 0
    dims = [""] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        axis = frame.dim - event_axis_count
        if -axis <= len(shape) and shape[axis] == frame.size:
            dims[axis] = frame.name + "_" * (frame.name in RESERVED_DIMS and frame.name != "source")
    return dims


class DataMatch(NamedTuple):
    """The data that a fit predicts."""

    observations: Observations
    sites: tuple[str, ...]
    """The observed sites whose values, flattened and joined, are `observations`."""
    other_sites: tuple[str, ...] = ()
    """The sites that observe other parts of the user's data."""
    digest: str = ""
    """Identifies those parts; empty if there are none."""


def match_data(y: Any, trace: Trace) -> DataMatch:
    """Return the array in `y` that the program observes, or else the value that it observes.

    The axes of an array without labels take the names of the observed site's plates.
    """
    observed = {
        name: np.asarray(site["value"])
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and not is_factor(site)
    }
    entries = y.values() if isinstance(y, Mapping) else [y]
    arrays = [
        entry
        for entry in entries
        if entry is y or (isinstance(entry, ARRAY_TYPES) and np.asarray(entry).dtype.kind in "biuf")
    ]
    if not observed:
        if not arrays:
            raise ValueError("The data hold no array of numbers.")
        return DataMatch(label_array(max(arrays, key=np.size)), ())

    main_site = find_observed_site(trace)
    array: Any = observed[main_site["name"]]
    sites: tuple[str, ...] = (main_site["name"],)
    joined = np.concatenate([values.ravel() for values in observed.values()])
    if matches := [entry for entry in arrays if _has_same_values(array, entry)]:
        array = matches[0]
    elif matches := [entry for entry in arrays if _has_same_values(joined, entry)]:
        array, sites = matches[0], tuple(observed)
    elif (mask := find_mask(main_site["fn"])) is not None and np.shape(mask) == array.shape:
        array = np.where(mask, array, np.nan)

    observations = label_array(array)
    if not hasattr(array, "dims") and not hasattr(array, "index") and len(sites) == 1:
        observations = _name_axes(observations, main_site)
    # An observed site whose value is not in `y` is conditioned, and belongs to the model.
    others = tuple(
        name
        for name, values in observed.items()
        if name not in sites and any(_is_part_of(values, entry) for entry in arrays)
    )
    content = b"".join(sorted(observed[name].astype(float).tobytes() for name in others))
    digest = hashlib.sha256(content).hexdigest() if others else ""
    return DataMatch(observations, sites, others, digest)


def _is_part_of(values: np.ndarray, array: Any) -> bool:
    is_known = np.isfinite(values) & (values != 0)
    return bool(
        np.isin(values[is_known], np.nan_to_num(to_numeric_array(array)).astype(values.dtype)).all()
    )


def _name_axes(observations: Observations, site: dict[str, Any]) -> Observations:
    array = observations.array
    if array.shape != np.shape(site["value"]):
        return observations
    dims = [plate or dim for plate, dim in zip(get_plate_dims(site), array.dims)]
    has_channels = observations.channel_dim is not None
    if len({*dims}) < len(dims) or "source" in dims or (not has_channels and "channel" in dims):
        return observations
    return Observations(xr.DataArray(array.values, dims=dims), dims[0] if has_channels else None)


def list_site_dims(
    trace: Trace, names: tuple[str, ...], match: DataMatch
) -> tuple[tuple[Hashable, ...], ...]:
    """Return (site, *dims) for each of `names` that is in a plate. An axis in none has "".

    A plate along an axis of the data takes that axis's name, so that it keeps its coordinates.
    """
    data_dims: dict[str, Hashable] = {}
    array = match.observations.array
    if len(match.sites) == 1 and np.shape(trace[match.sites[0]]["value"]) == array.shape:
        data_dims = dict(zip(get_plate_dims(trace[match.sites[0]]), array.dims))
    data_dims[""] = ""
    plate_dims = {name: get_plate_dims(trace[name]) for name in names}
    return tuple(
        (name, *(data_dims.get(dim, dim) for dim in dims))
        for name, dims in plate_dims.items()
        if any(dims)
    )
