"""World coordinates for a result of several frames, each of which has its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import is_image

WORLD_ATTRS = ("fits_header", "geotiff_tags", "envi_header")


def collect_frame_attrs(arrays: Sequence[xr.DataArray]) -> dict[str, Any]:
    """Return the attribute that keeps each image's world coordinates, if they differ."""
    frame_attrs = [{k: array.attrs[k] for k in WORLD_ATTRS if k in array.attrs} for array in arrays]
    are_equal = all(attrs == frame_attrs[0] for attrs in frame_attrs)
    return {"frame_attrs": frame_attrs} if is_image(arrays[0]) and not are_equal else {}


def _extract_detail(image: xr.DataArray) -> Any:
    """Return the differences between neighbouring pixels, which decorrelate under a shift."""
    values = image.mean([dim for dim in image.dims if dim not in ("row", "column")]).values
    differences = [np.diff(values.astype(np.float32), axis=axis).ravel() for axis in (0, 1)]
    detail = np.nan_to_num(np.concatenate(differences))
    return detail / (np.linalg.norm(detail) or 1)


def select_frame_attrs(result: xr.DataArray, observed: xr.DataArray) -> dict[str, Any]:
    """Return the world coordinates of the frame on whose grid `result` lies.

    A fit of shifted frames may adopt the grid of any one. That frame matches the result best.
    """
    frame_attrs = observed.attrs.get("frame_attrs", ())
    has_grid = all(result.sizes.get(dim) == observed.sizes.get(dim) for dim in ("row", "column"))
    if len(frame_attrs) != len(observed) or not has_grid:
        return {}
    detail = _extract_detail(result)
    correlations = [abs(detail @ _extract_detail(frame)) for frame in observed]
    return dict(frame_attrs[np.argmax(correlations)])
