"""Validation and labelling of the data that a user passes."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Shaped

from ppfusion.validation import validate_integer, validate_size

GRID_DIMS = {1: ("bin",), 2: ("row", "column"), 3: ("plane", "row", "column")}
# Names that results use for their own axes.
RESERVED_DIMS = ("source", "chain", "draw", "bound")
# Cells examined at a time, so that validation needs no copy of the data.
BUFFER_CELL_COUNT = 2**18


class _Summary(NamedTuple):
    observed_count: int
    root_mean_square: float
    minimum: float
    maximum: float


def rename_channel_dim(y: xr.DataArray) -> xr.DataArray:
    """Return data that have no channel axis without the name "channel", which results need."""
    return y.rename(channel="slice" if y.ndim == 3 else "line") if "channel" in y.dims else y


def to_numeric_array(y: Any, name: str = "The data") -> np.ndarray:
    """Return `y` as a real array in native byte order, with NaN for masked cells.

    Raises:
        ValueError: `y`, described by `name`, is empty, ragged, complex, not numeric or too large.
    """
    if hasattr(y, "shape"):
        validate_size(y.shape, name)
    if hasattr(y, "toarray"):
        y = y.toarray()
    try:
        array = y if np.ma.isMaskedArray(y) else np.asarray(y)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must be real, not complex. Pass the magnitude or the real part.")
    if array.dtype.kind not in "biuf":
        hint = " To load a file, use ppf.read." if array.dtype.kind in "US" else ""
        raise ValueError(f"{name} must be numbers, not {array.dtype}.{hint}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty; the shape is {array.shape}.")
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
    return np.asarray(array).astype(array.dtype.newbyteorder("="), copy=False)


@dataclass(frozen=True)
class Observations:
    """Labelled data.

    Attributes:
        array: The data in the user's layout, type and units. NaN marks a missing cell.
        channel_dim: The dimension of the channels, or None for a single channel without one.
    """

    array: xr.DataArray
    channel_dim: Hashable | None

    @classmethod
    def from_array(cls, y: Any, channel_axis: int | str | None) -> Observations:
        """Validate and label `y`.

        Args:
            y: An array, DataFrame or DataArray with 1 to 3 grid axes.
            channel_axis: The index or name of the channel axis, or None if there is none.

        Raises:
            ValueError: The values, the shape, a dimension's name or `channel_axis` is invalid.
        """
        if isinstance(y, pd.DataFrame):
            y = xr.DataArray(y.rename_axis(index=y.index.name or "channel"))
            y = y.rename({"dim_1": "bin"}) if "dim_1" in y.dims else y
        if isinstance(y, xr.DataArray) and "sample_rate" in y.coords:
            raise ValueError("These tracks differ in rate or length, which only `fuse` allows.")
        values = to_numeric_array(y)
        grid_axis_count = values.ndim if channel_axis is None else values.ndim - 1
        if grid_axis_count not in GRID_DIMS:
            channels = "" if channel_axis is None else "an axis of channels and "
            raise ValueError(
                f"The data need {channels}1 to 3 grid axes, but their shape is {values.shape}."
            )
        is_labelled = isinstance(y, xr.DataArray)
        if isinstance(channel_axis, str) and is_labelled and channel_axis in y.dims:
            channel_axis = y.dims.index(channel_axis)
        if channel_axis is not None and channel_axis not in range(-values.ndim, values.ndim):
            raise ValueError(
                f"channel_axis={channel_axis!r} is not an axis of shape {values.shape}."
            )
        axis = None if channel_axis is None else int(channel_axis) % values.ndim
        if is_labelled:
            array = y.copy(deep=False, data=values)
            if axis is None:
                array = rename_channel_dim(array)
            reserved_names = [
                name for name in RESERVED_DIMS if name in array.dims or name in array.coords
            ]
            if reserved_names:
                raise ValueError(
                    f"Results use the name {reserved_names[0]!r}; rename that axis of the data."
                )
        else:
            dims = list(GRID_DIMS[grid_axis_count])
            if axis is not None:
                dims.insert(axis, "channel")
            array = xr.DataArray(values, dims=dims)
        observations = cls(array, None if axis is None else array.dims[axis])
        observations.scale  # noqa: B018 - rejects infinite data before any fit starts
        return observations

    @classmethod
    def from_colour_array(
        cls, y: Any, channel_axis: int | str | None, is_volume: bool = False
    ) -> tuple[Observations, int | None]:
        """Return observations without alpha, and the colour axis of their `values` or None.

        `is_volume` declares that three grid axes are all spatial, even if one has length 3 or 4.
        So does an axis's entry in the attribute `voxel_size`.
        """
        observations = cls.from_array(y, channel_axis)
        dims = observations.dims
        shape = observations.values.shape
        candidate_axes = [axis for axis in (3, 1) if len(shape) == 4 and shape[axis] in (3, 4)]
        calibrated_dims = observations.array.attrs.get("voxel_size", ())
        candidate_axes = [axis for axis in candidate_axes if dims[axis] not in calibrated_dims]
        if "colour" not in dims[1:] and (is_volume or not candidate_axes):
            return observations, None
        axis = dims.index("colour") if "colour" in dims[1:] else candidate_axes[0]
        array = observations.array
        if not isinstance(y, xr.DataArray):
            names = ["row", "column"]
            names.insert(axis - 1, "colour")
            array = array.rename(dict(zip(dims[1:], names)))
        colour_dim = cls(array, observations.channel_dim).dims[axis]
        alpha = array.isel({colour_dim: -1})
        # A fourth plane is alpha if most of it is opaque. Transparent pixels become missing.
        if shape[axis] == 4 and axis == 3 and 2 * (alpha == alpha.max()).sum() > alpha.size:
            colours = array.isel({colour_dim: slice(3)})
            array = colours if (alpha > 0).all() else colours.where(alpha.variable > 0)
        return cls(array, observations.channel_dim), axis

    @property
    def grid_dims(self) -> tuple[Hashable, ...]:
        """The dimensions other than `channel_dim`."""
        return tuple(dim for dim in self.array.dims if dim != self.channel_dim)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        """The axes of `values`."""
        return (self.channel_dim or "channel", *self.grid_dims)

    @cached_property
    def values(self) -> Shaped[np.ndarray, "channel *grid"]:
        """The data as (channel, *grid), in their own type and units."""
        if self.channel_dim is None:
            return self.array.values[None]
        return self.array.transpose(*self.dims).values

    @property
    def dtype(self) -> np.dtype:
        """The type of results: the smallest float that holds the data."""
        return np.result_type(self.array.dtype, np.float32)

    @cached_property
    def _summary(self) -> _Summary:
        values = self.array.values
        low = float(np.fmin.reduce(values, None))
        high = float(np.fmax.reduce(values, None))
        if np.isnan(low):
            raise ValueError("Every value is missing (NaN).")
        if np.isinf([low, high]).any():
            position = tuple(int(index) for index in np.argwhere(np.isinf(values))[0])
            raise ValueError(f"The data hold an infinite value at {position}. Mark gaps with NaN.")
        # Dividing by the peak keeps the squares from overflowing.
        peak = max(-low, high) or 1.0
        count = 0
        sum_of_squares = 0.0
        for chunk in np.nditer(values, ["external_loop", "buffered"], buffersize=BUFFER_CELL_COUNT):
            normalized = np.divide(chunk, np.float64(peak))
            if np.isnan(chunk_sum := np.einsum("i,i", normalized, normalized)):
                normalized = normalized[~np.isnan(normalized)]
                chunk_sum = np.einsum("i,i", normalized, normalized)
            count += normalized.size
            sum_of_squares += chunk_sum
        return _Summary(count, peak * float(np.sqrt(sum_of_squares / count)), low, high)

    @property
    def num_observed(self) -> int:
        """The number of cells that are not NaN."""
        return self._summary.observed_count

    @property
    def scale(self) -> float:
        """The root mean square. Models see the data divided by it."""
        return self._summary.root_mean_square or 1.0

    @property
    def range(self) -> tuple[float, float]:
        """The minimum and the maximum."""
        return self._summary.minimum, self._summary.maximum

    def to_planes(self, colour_axis: int | None) -> np.ndarray:
        """Return `values` as (channel, plane, *space), where planes are colours."""
        if colour_axis is None:
            return self.values[:, None]
        return np.moveaxis(self.values, colour_axis, 1)

    @staticmethod
    def from_planes(values: np.ndarray, colour_axis: int | None) -> np.ndarray:
        """Invert `to_planes`."""
        return values[:, 0] if colour_axis is None else np.moveaxis(values, 1, colour_axis)

    def validate_not_constant(self) -> None:
        """Raise ValueError if all observed values are equal."""
        if self.range[0] == self.range[1]:
            raise ValueError(f"The data are constant: every value is {self.range[0]:g}.")

    def standardize_values(self) -> Float[np.ndarray, "channel *grid"]:
        """Return `values / scale` in float32."""
        result = np.empty(self.values.shape, np.float32)
        return np.divide(self.values, np.float64(self.scale), out=result)

    def to_dataset(
        self, variables: dict[str, tuple[tuple[Hashable, ...], np.ndarray]]
    ) -> xr.Dataset:
        """Return `variables` as a Dataset, with the data's coordinates on shared dimensions."""
        result = xr.Dataset(variables)
        coords = {
            name: coord.variable
            for name, coord in self.array.coords.items()
            if coord.sizes.items() <= result.sizes.items() and name not in result
        }
        if "source" in result.dims:
            coords["source"] = xr.Variable("source", np.arange(result.sizes["source"]))
        return result.assign_coords(coords)

    def to_data_array(self, values: np.ndarray) -> xr.DataArray:
        """Return (channel, *grid) `values` with the layout and labels of the data."""
        if self.channel_dim is None:
            return self.array.copy(deep=False, data=values[0])
        ordered = self.array.transpose(*self.dims).copy(deep=False, data=values)
        return ordered.transpose(*self.array.dims)

    def align_channels(self, y: Any, channels: Any = None) -> Observations:
        """Return new data with this object's channels and layout, and NaN for absent channels.

        Args:
            y: The new data, on a grid of any size.
            channels: The index here of each channel of `y`. Defaults to matching by label or order.

        Raises:
            ValueError: The axes or channels of `y` do not match.
        """
        dim = self.dims[0]
        reference = self.array
        if np.ndim(y) == len(self.grid_dims):
            has_label = isinstance(y, xr.DataArray) and dim in y.coords
            y = y.expand_dims(dim) if has_label else to_numeric_array(y)[None]
        elif (
            self.channel_dim is not None
            and dim not in getattr(y, "dims", ())
            and np.ndim(y) == reference.ndim
        ):
            y = np.moveaxis(to_numeric_array(y), reference.dims.index(dim), 0)
        if np.ndim(y) != len(self.dims):
            raise ValueError(
                f"The new data have shape {np.shape(y)}, but the fit's axes are {reference.dims}."
            )
        if not isinstance(y, xr.DataArray) or set(y.dims) != set(self.dims):
            y = xr.DataArray(to_numeric_array(y), dims=self.dims)
        new = Observations.from_array(y.transpose(dim, ...), 0)
        count = len(self.values)
        if channels is not None:
            indices = np.array(
                [validate_integer("channels", c, 0, count - 1) for c in np.atleast_1d(channels)]
            )
        elif dim in new.array.coords and reference.indexes.get(dim, pd.Index([0, 0])).is_unique:
            indices = reference.indexes[dim].get_indexer(new.array[dim].values)
            if (indices < 0).all() and len(indices) == count:  # no label matches, so use the order
                indices = np.arange(count)
        else:
            indices = np.arange(count)
        if len({*indices} - {-1}) != len(new.values) or len(indices) != len(new.values):
            raise ValueError(
                f"The new data's {len(new.values)} channel(s) do not match the fit's {count}. "
                "Use the fit's labels, or pass their indices as `channels`."
            )
        array = (
            new.array.assign_coords({dim: indices}).reindex({dim: range(count)}).drop_vars([dim])
        )
        array = array.transpose(*self.dims).assign_coords(
            {dim: reference[dim].variable} if dim in reference.coords else {}
        )
        if self.channel_dim is None:
            return Observations(array[0], None).copy()
        return Observations(array.transpose(*reference.dims), dim).copy()

    def copy(self) -> Observations:
        """Return a copy that shares no memory with the user's array."""
        result = Observations(self.array.copy(deep=True), self.channel_dim)
        result.__dict__["_summary"] = self._summary  # fills the cache, to save a pass over the data
        return result
