"""Tracks of different sizes and rates, and the placement of each on the signal's grid."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from scipy import ndimage

from ppfusion.preprocessing.observations import to_numeric_array
from ppfusion.preprocessing.statistics import fill_missing
from ppfusion.validation import validate_size


class StackedTracks(NamedTuple):
    """Data as one array, with each track's own shape and sample rate where they are known."""

    y: Any
    shapes: Int[np.ndarray, "channel axis"] | None = None
    sample_rates: Float[np.ndarray, " channel"] | None = None


def stack_tracks(y: Any) -> StackedTracks:
    """Stack a list of tracks, padding shorter ones with NaN. Arrays are passed through.

    Raises:
        ValueError: The tracks differ in their number of axes, or are too large.
    """
    if isinstance(y, xr.DataArray) and "sample_rate" in y.coords:
        lengths = y.sizes["sample"] - y[..., ::-1].notnull().values.argmax(y.get_axis_num("sample"))
        return StackedTracks(
            y.rename(sample_rate="rate"), lengths[:, None], y["sample_rate"].values
        )
    if not isinstance(y, list | tuple) or not y:
        return StackedTracks(y)
    rows, row_attrs = [], []
    for track in y:
        attrs = getattr(track, "attrs", {})
        is_multichannel_sound = "sample_rate" in attrs and np.ndim(track) == 2
        for row in track if is_multichannel_sound else [track]:
            rows.append(to_numeric_array(row, "Each track"))
            row_attrs.append(attrs)
    if len({row.ndim for row in rows}) > 1:
        raise ValueError(f"The tracks differ in their axes: {[row.shape for row in rows]}.")
    shapes = np.array([row.shape for row in rows], int)
    shape = len(rows), *shapes.max(0)
    validate_size(shape, "The tracks")
    if (shapes == shapes[0]).all():
        values = np.zeros(shape, np.result_type(*rows))
    else:
        values = np.full(shape, np.nan, np.result_type(*rows, np.float32))
    for target, row in zip(values, rows):
        target[tuple(map(slice, row.shape))] = row
    if not isinstance(y[0], xr.DataArray):
        return StackedTracks(values, shapes)
    coords: dict[str, Any] = {}
    for name, key in (("channel", "file"), ("exposure_time", "exposure_time")):
        if all(key in attrs for attrs in row_attrs) and len(rows) == len(y):
            coords[name] = "channel", [attrs[key] for attrs in row_attrs]
    dims = "channel", *y[0].dims[-shapes.shape[1] :]
    attrs = {
        key: value for key, value in y[0].attrs.items() if key not in ("file", "exposure_time")
    }
    rates = np.array([attrs.get("sample_rate", np.nan) for attrs in row_attrs], float)
    array = xr.DataArray(values, coords, dims, attrs=attrs)
    return StackedTracks(array, shapes, None if np.isnan(rates).any() else rates)


def drop_colour_axis(shapes: np.ndarray, colour_axis: int | None) -> np.ndarray:
    """Return the spatial part of (channel, axis) `shapes`. `colour_axis` is that of the data."""
    return shapes if colour_axis is None else np.delete(shapes, colour_axis - 1, 1)


class Placement(NamedTuple):
    """A sensor's sample at `matrix @ index + offset` reads the signal at `index`."""

    matrix: Float[np.ndarray, "axis axis"]
    offset: Float[np.ndarray, " axis"]

    @classmethod
    def from_zoom(cls, zoom: np.ndarray, lag: np.ndarray) -> Placement:
        """`lag` is in the signal's samples. Sounds share their first sample; images their edges."""
        edge_offset = (1 / zoom - 1) / 2 if len(zoom) > 1 else 0.0
        return cls(np.diag(1 / zoom), lag / zoom + edge_offset)

    def compute_inverse(self) -> Placement:
        """Return the placement that maps the signal's grid to the sensor's."""
        matrix = np.linalg.inv(self.matrix)
        return Placement(matrix, -matrix @ self.offset)

    def resample_track(
        self, values: np.ndarray, shape: tuple[int, ...], limits: Any = (-np.inf, np.inf)
    ) -> np.ndarray:
        """Return the track on a grid of `shape`, with NaN outside it.

        Readings next to gaps or to (low, high) `limits` are not interpolated, so that clipped
        readings stay clipped.
        """
        if np.array_equal(self.matrix, np.eye(len(shape))) and not (self.offset % 1).any():
            return self._shift_track(values, shape)

        def interpolate_image(image: np.ndarray, order: int, **boundary: Any) -> np.ndarray:
            result: np.ndarray = ndimage.affine_transform(
                image, self.matrix, self.offset, shape, np.float32, order, **boundary
            )
            return result

        is_near_limit = ndimage.maximum_filter(~((values > limits[0]) & (values < limits[1])), 3)
        nearest = interpolate_image(values, 0, mode="grid-constant", cval=np.nan)
        order = 5 if values.ndim == 1 else 3
        spline = interpolate_image(fill_missing(values, values.ndim), order, mode="nearest")
        use_nearest = np.isnan(nearest) | (interpolate_image(is_near_limit, 0, mode="nearest") > 0)
        return np.where(use_nearest, nearest, spline)

    def _shift_track(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if values.shape == shape and not self.offset.any():
            return values
        result = np.full(shape, np.nan, np.float32)
        start = self.offset.astype(int)
        target = np.clip([-start, values.shape - start], 0, shape).T
        source = np.maximum(target + start[:, None], 0)
        result[*(slice(*ends) for ends in target)] = values[*(slice(*ends) for ends in source)]
        return result

    def mask_interpolated_cells(self, values: np.ndarray) -> None:
        """Keep one cell of an upsampled track for each original sample, so none counts twice."""
        for axis, (step, start) in enumerate(zip(np.diag(self.matrix), self.offset)):
            if step < 0.99:
                position = step * np.arange(values.shape[axis]) + start
                np.moveaxis(values, axis, 0)[(position + step / 2 - 1e-9) % 1 >= step] = np.nan
