"""The map from the value that a program observes to the user's data, and programs that use it."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from numpyro.distributions.transforms import AffineTransform
from numpyro.primitives import Messenger


class DataMap(NamedTuple):
    """data = offsets + scales * the program's value, with arrays that broadcast against both."""

    scales: Float[np.ndarray, "channel *#grid"]
    offsets: Float[np.ndarray, "channel *#grid"]


def find_data_map(value: np.ndarray, data: Float[np.ndarray, "channel *grid"]) -> DataMap | None:
    """Return the affine map of each channel from `value` to `data`, or None if there is none."""
    if np.shape(value) != data.shape:
        return None
    coefficients = []
    for source, target in zip(np.asarray(value, float), np.asarray(data, float)):
        is_valid = np.isfinite(source) & np.isfinite(target)
        source, target = source[is_valid], target[is_valid]
        if not source.size or not source.std():
            coefficients.append((np.nan, np.nan))
            continue
        scale = np.cov(source, target, bias=True)[0, 1] / source.var()
        offset = target.mean() - scale * source.mean()
        if not np.abs(offset + scale * source - target).max() <= 1e-4 * np.abs(target).max():
            return None
        coefficients.append((scale, offset))
    table = np.array(coefficients)
    if np.isnan(table).all():
        return None
    table = np.where(np.isnan(table), np.nanmedian(table, 0), table)
    scales, offsets = table.T.reshape(2, -1, *[1] * (data.ndim - 1))
    return DataMap(scales, offsets)


class SimulateData(Messenger):  # type: ignore[misc]
    """Makes a program sample the sites `site_names`, the first in the units of the user's data."""

    def __init__(self, function: Any, site_names: tuple[str, ...], data_map: DataMap | None):
        super().__init__(function)
        self.site_names = site_names
        self.data_map = data_map

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample" or message["name"] not in self.site_names:
            return
        distribution, shape = message["fn"], np.shape(message["value"])
        batch_shape = shape[: len(shape) - distribution.event_dim]
        distribution = distribution.expand(
            np.broadcast_shapes(distribution.batch_shape, batch_shape)
        )
        is_continuous = not distribution.support.is_discrete
        if message["name"] == self.site_names[0] and self.data_map and is_continuous:
            transform = AffineTransform(self.data_map.offsets, self.data_map.scales)
            distribution = dist.TransformedDistribution(
                distribution, transform, validate_args=False
            )
        message.update(fn=distribution, value=None, is_observed=False)
