"""Noise whose precision has a Gamma-distributed weight for each channel, bin or cell.

`InstrumentNoise` can combine levels by channel and by bin with other terms. These models have one
term and a closed-form ELBO. Their site `noise_weight` is part of the saved format.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy

from ppfusion.distributions.reading import STUDENT_T_DF
from ppfusion.guide import Posterior, Sites, make_gamma_factor
from ppfusion.noise.base import NoiseModel
from ppfusion.noise.terms import CONFIG, compute_weight_terms


class GammaWeightedNoise(NoiseModel):
    """The site `noise_weight` is Gamma(a, a). `state` is the shape and rate of its factor."""

    learns_weights = True
    concentration: ClassVar[float] = CONFIG.level_concentration
    """The prior's a. With a weight for each cell, it is half the degrees of freedom."""

    def get_weight_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of `noise_weight` for data of that `shape`."""
        num_channels, *grid = shape
        return (
            num_channels if self.varies_by_channel else 1,
            *(size if self.varies_by_bin else 1 for size in grid),
        )

    def sample_precision(self, shape: tuple[int, ...]) -> Any:
        prior = dist.Gamma(self.concentration, self.concentration)
        return super().sample_precision(shape) * numpyro.sample(
            "noise_weight", prior.expand(self.get_weight_shape(shape)).to_event()
        )

    @property
    def weights(self) -> np.ndarray | None:
        if self.state is None:
            return super().weights
        return np.asarray(self.state[0] / self.state[1] / self.scale**2)

    def update(self, y: np.ndarray, mean: np.ndarray, variance: Any, precision: Any) -> Self:
        if self.model_error and self.state is not None and not self.is_robust:
            # Refitted levels would rise to cancel the floor.
            return self
        squared_error = ((y - mean) ** 2 + variance) * precision / self.scale**2
        shared_axes = tuple(np.flatnonzero(np.equal(self.get_weight_shape(y.shape), 1)))
        shape, rate = (
            self.concentration + np.nansum(values, shared_axes, float, keepdims=True) / 2
            for values in (~np.isnan(y), squared_error)
        )
        return replace(self, state=(shape, rate))

    def complete_solution(
        self, posterior: Posterior, means: Sites, terms: dict[str, Any], y: np.ndarray
    ) -> tuple[Posterior, Sites, dict[str, Any]]:
        posterior, means, terms = super().complete_solution(posterior, means, terms, y)
        if self.state is None:
            return posterior, means, terms
        shape, rate = self.state
        excess, terms["noise_weight"] = compute_weight_terms(shape, rate, self.concentration)
        terms["likelihood"] += excess
        means["noise_weight"] = (shape / rate).astype(np.float32)
        return posterior | make_gamma_factor("noise_weight", shape, rate), means, terms

    def compute_cell_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        precision = sites.get("noise_precision", 1.0) * sites.get("noise_weight", 1.0)
        return np.asarray(np.asarray(self.scale) * precision**-0.5)


class ChannelNoise(GammaWeightedNoise):
    """A learned level for each channel."""

    name = "channel"
    varies_by_channel = True


class BinNoise(GammaWeightedNoise):
    """A learned level for each bin of the grid."""

    name = "bin"
    varies_by_bin = True


class StudentTNoise(GammaWeightedNoise):
    """A weight for each cell, which makes Student's t. `compute_sd` returns its scale."""

    name = "student_t"
    is_robust = True
    concentration = STUDENT_T_DF / 2
    outlier_weight: ClassVar[float] = 0.2
    """A cell has less weight than this if its residual exceeds 4.6 times the scale."""

    @property
    def outlier_mask(self) -> np.ndarray | None:
        if self.state is None:
            return None
        return np.asarray(self.state[0] < self.outlier_weight * self.state[1])

    def get_weight_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def compute_robust_weights(self, residuals: np.ndarray, sites: Sites) -> Any:
        return (2 * self.concentration + 1) / (2 * self.concentration + residuals**2)

    def compute_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        return NoiseModel.compute_cell_sd(self, sites, predict)

    def compute_log_density(self, y: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.stats.t(2 * self.concentration, mean, sd).logpdf(y))
