"""Combines the arrays of several files into one, with a channel for each file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import are_axes_equal
from ppfusion.io.frames import collect_frame_attrs
from ppfusion.io.pictures import EXPOSURE_EXPONENTS
from ppfusion.validation import validate_size

PER_FILE_ATTRS = ("file", "exposure_time", *EXPOSURE_EXPONENTS)


def _are_units_equal(first: xr.DataArray, second: xr.DataArray) -> bool:
    units = {
        str(array.attrs["units"]).lower() for array in (first, second) if "units" in array.attrs
    }
    return len(units) < 2


def find_mismatch(arrays: Sequence[xr.DataArray]) -> str | None:
    """Return why the arrays cannot be the channels of one array, or None if they can."""
    first = arrays[0]
    for array in arrays[1:]:
        pair = f"{first.attrs['file']} and {array.attrs['file']}"
        if array.shape != first.shape:
            return f"{pair} differ in shape: {first.shape} and {array.shape}."
        if array.attrs.get("sample_rate") != first.attrs.get("sample_rate"):
            return f"{pair} differ in sampling rate."
        if not _are_units_equal(first, array):
            return f"{pair} differ in units: {first.attrs['units']} and {array.attrs['units']}."
        if array.dims != first.dims and set(array.dims) == set(first.dims):
            return f"{pair} differ in axis order: {first.dims} and {array.dims}."
        for first_dim, dim in zip(first.dims, array.dims):
            axes = first[first_dim], array[dim]
            if not (are_axes_equal(axes[0].values, axes[1].values) and _are_units_equal(*axes)):
                return (
                    f"{pair} differ in their values along {first_dim!r}. Resample them to one axis."
                )
    return None


def _stack_tracks(arrays: Sequence[xr.DataArray]) -> xr.DataArray:
    """Stack every track, padded with NaN. Unequal tracks are labelled by their rates."""
    names, rates, tracks = [], [], []
    for array in arrays:
        for index, track in enumerate(np.atleast_2d(array.values)):
            names.append(array.attrs["file"] + (f":{index}" if array.ndim > 1 else ""))
            rates.append(array.attrs["sample_rate"])
            tracks.append(track)
    shape = len(tracks), max(map(len, tracks))
    validate_size(shape, "the recordings")
    values = np.full(shape, np.nan, np.float32)
    for row, track in zip(values, tracks):
        row[: len(track)] = track
    coords: dict[str, Any] = {"channel": names}
    if len({*zip(rates, map(len, tracks))}) > 1:
        coords["sample_rate"] = "channel", rates
    attrs = {key: arrays[0].attrs[key] for key in ("suffix", "format")}
    return xr.DataArray(
        values, coords, ("channel", "sample"), attrs=attrs | {"sample_rate": max(rates)}
    )


def _compute_exposure_times(arrays: Sequence[xr.DataArray]) -> list[float]:
    """Return each frame's equivalent exposure time at the first frame's ISO and aperture."""
    if not all("shutter_time" in array.attrs for array in arrays):
        return [array.attrs["exposure_time"] for array in arrays]
    times = np.full(len(arrays), arrays[0].attrs["shutter_time"])
    for key, exponent in EXPOSURE_EXPONENTS.items():
        if all(key in array.attrs for array in arrays):
            settings = np.array([array.attrs[key] for array in arrays])
            times *= (settings / settings[0]) ** exponent
    return [float(time) for time in times]


def stack_files(arrays: Sequence[xr.DataArray]) -> xr.DataArray:
    """Stack the arrays along a new first axis, labelled by file name. One array is returned as is.

    Raises:
        ValueError: If the arrays differ in shape, axes or units. Recordings may differ.
    """
    first = arrays[0]
    if len(arrays) == 1:
        return first
    mismatch = find_mismatch(arrays)
    if all("sample_rate" in array.attrs for array in arrays) and (first.ndim > 1 or mismatch):
        return _stack_tracks(arrays)
    if mismatch:
        raise ValueError(mismatch)
    dim = "file" if "channel" in first.dims else "channel"
    coords: dict[Any, Any] = {name: coord.variable for name, coord in first.coords.items()}
    coords[dim] = [array.attrs["file"] for array in arrays]
    if all("exposure_time" in array.attrs for array in arrays):
        coords["exposure_time"] = dim, _compute_exposure_times(arrays)
    dropped_attrs = (*PER_FILE_ATTRS, "channel_axis")
    attrs = {key: value for key, value in first.attrs.items() if key not in dropped_attrs}
    attrs |= collect_frame_attrs(arrays)
    values = np.stack([array.values for array in arrays])
    return xr.DataArray(values, coords, (dim, *first.dims), first.name, attrs)
