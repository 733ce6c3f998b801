"""Poisson counts, fitted by iteratively reweighted Gaussian sweeps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy
from jax import Array

from ppfusion.guide import Sites
from ppfusion.noise.base import NoiseModel


class PoissonNoise(NoiseModel):
    """`scale` is the number of counts in one unit of the data. `state` is the predicted mean."""

    name = "poisson"
    learns_weights = True
    learns_precision = False
    is_discrete = True
    min_rate: ClassVar[float] = 1e-6
    """Keeps the logarithm of the rate finite, in counts."""
    weight_offset: ClassVar[float] = 0.1
    """A cell is weighted as if its mean were higher by this fraction of the average."""

    @classmethod
    def from_data(cls, y: np.ndarray, data_scale: float) -> Self:
        if (y < 0).any() or (y.dtype.kind == "f" and (y % 1 > 0).any()):
            raise ValueError('noise="poisson" needs counts: integers that are not negative.')
        return cls(data_scale)

    def build_likelihood(self, mean: Array) -> dist.Distribution:
        return dist.Poisson(jnp.maximum(mean * self.scale, self.min_rate))

    def encode_data(self, y: Any) -> Any:
        return jnp.round(y * self.scale)

    @property
    def weights(self) -> np.ndarray | None:
        if self.state is None:
            return None
        return np.asarray(self.scale / (self.state + self.weight_offset * self.state.mean()))

    def update(self, y: np.ndarray, mean: np.ndarray, variance: Any, precision: Any) -> Self:
        return replace(self, state=np.maximum(mean, 0))

    def compute_cell_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        return np.asarray(np.sqrt(np.maximum(predict() * self.scale, 0) + 0.1) / self.scale)

    def compute_log_density(self, y: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.stats.poisson.logpmf(y, np.maximum(mean, 1e-3)))
