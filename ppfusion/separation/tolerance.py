"""The number of sources as a function of the misfit that is tolerated.

Precise data reward every pattern above their noise, so the count depends on `model_error`. Its
prior is uniform in the logarithm, from the noise up to a fraction of the strongest component, with
an atom at zero if the residuals look like noise.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import compute_svd
from ppfusion.separation.low_rank import (
    LowRankFit,
    Matrix,
    compute_noise_edge,
    find_components,
    standardize_residual,
)


@dataclass(frozen=True)
class ToleranceConfig:
    """The prior on the tolerance, and the signs of model error."""

    max_fraction: float = 0.1
    """A component above this fraction of the strongest one is never model error."""
    exact_probability: float = 0.9
    """The atom at zero, for data without signs of model error."""
    low_end_factor: float = 1.25
    """The fitted tolerance exceeds the first rejected component's by this, to reject it firmly."""
    near_edge_level: float = 4.0
    """Model error trails into the noise, so it has a component below this multiple of the edge."""
    sphericity_standard_errors: float = 3.5
    """The residuals' eigenvalues spread more than white noise's, beyond chance."""
    max_lag_correlation: float = 0.15
    """Neighbouring residuals of white noise correlate less, even after a fit."""
    weak_component_count: int = 3
    """Sources rarely lie this many together just above the noise, as correlated noise does."""
    weak_component_level: float = 1.5
    """The multiple of the edge below which they are counted."""
    variation_level: float = 2.2
    """A scene's varying spectra add components that decay gradually, two of them to below this."""
    cluster_count: int = 4
    """This many components, all far below the others, are model error even above white noise."""
    cluster_gap: float = 5.0
    """The range of tolerances that sets such a cluster apart, as a ratio."""


CONFIG = ToleranceConfig()


@dataclass(frozen=True)
class ToleranceScan:
    """A level is a tolerance in multiples of the noise: hypot(noise, model_error) / noise."""

    levels: Float[np.ndarray, " component"]
    """The level above which each component lowers the ELBO, in decreasing order."""
    noise_sd: float
    is_truncated: bool
    """Whether there may be more components than `levels`."""
    is_saturated: bool = False
    """Whether the components leave at most one channel or pixel to measure the noise."""
    has_model_error: bool = False

    @classmethod
    def from_fit(cls, y: Matrix, fit: LowRankFit, max_rank: int) -> Self:
        """Return the scan of the relaxation `fit` of `y`, whose rank was limited to `max_rank`."""
        strengths = find_components(y, fit, 0).strengths[: fit.rank]
        levels = np.sort(strengths / compute_noise_edge(y.shape))[::-1]
        levels = levels[levels > 1]
        scan = cls(levels, fit.precision**-0.5, fit.rank >= max_rank, fit.rank + 1 >= min(y.shape))
        if not scan.count_at(1) > scan.count_at(scan.max_level):
            return scan
        log_ranges = scan._compute_log_ranges()
        count = int(log_ranges.argmax())
        has_cluster = 1 < count <= len(levels) - CONFIG.cluster_count
        has_cluster &= log_ranges[count] > math.log(CONFIG.cluster_gap)
        has_tail = levels[-1] < CONFIG.near_edge_level and not _is_white(y, fit)
        has_tail |= np.sum(levels < CONFIG.weak_component_level) >= CONFIG.weak_component_count
        return replace(scan, has_model_error=bool(has_cluster or has_tail))

    def allow_variation(self) -> Self:
        """Return the scan of a scene, whose spectra may vary although its residuals are white."""
        has_tail = np.sum(self.levels < CONFIG.variation_level) >= 2 and self.max_level > 1
        return replace(self, has_model_error=self.has_model_error or bool(has_tail))

    @property
    def max_level(self) -> float:
        """The upper limit of the prior."""
        return max(CONFIG.max_fraction * float(self.levels.max(initial=0)), 1.0)

    @property
    def exact_probability(self) -> float:
        """The probability that there is no model error."""
        if self.has_model_error:
            return 0.0
        return CONFIG.exact_probability if self.max_level > 1 else 1.0

    @property
    def best_count(self) -> int:
        """The most probable count under the relaxation."""
        return int(self.compute_shares().argmax()) if self.has_model_error else len(self.levels)

    def count_at(self, level: float) -> int:
        """Return the number of components that raise the ELBO at `level`."""
        return int(np.sum(self.levels > level))

    def _compute_log_ranges(self) -> Float[np.ndarray, " count"]:
        lowest = self.levels[-1] if self.is_truncated and len(self.levels) else 1.0
        edges = np.clip([np.inf, *self.levels, lowest], 1, self.max_level)
        return np.asarray(-np.diff(np.log(edges)))

    def compute_shares(self) -> Float[np.ndarray, " count"]:
        """Return the fraction of the prior's range in which each count, from 0 up, wins."""
        log_ranges = self._compute_log_ranges()
        return np.asarray(log_ranges / (log_ranges.sum() or 1))

    def select_level(self, count: int) -> float:
        """Return a level at the low end of `count`'s range, since a high floor shrinks sources."""
        if not self.has_model_error or not 0 < count < len(self.levels):
            return 1.0
        upper, lower = self.levels[count - 1 : count + 1]
        return float(min(CONFIG.low_end_factor * lower, math.sqrt(lower * upper)))

    def to_model_error(self, level: float) -> float:
        """Return the program's `model_error` for `level`."""
        return self.noise_sd * math.sqrt(max(level**2 - 1, 0))

    def to_level(self, model_error: float) -> float:
        """Invert `to_model_error`."""
        return math.hypot(1, model_error / self.noise_sd)


def _is_white(y: Matrix, fit: LowRankFit) -> bool:
    """Return whether the residuals are uncorrelated along the grid, and spherical (John 1971)."""
    residual = standardize_residual(y, fit)
    lag_product = np.vdot(residual[:, 1:], residual[:, :-1])
    if abs(lag_product) > CONFIG.max_lag_correlation * np.vdot(residual, residual):
        return False
    small, large = sorted(size - fit.rank for size in y.shape)
    if small < 2:
        return True
    eigenvalues = compute_svd(residual, 0).values[:small] ** 2
    spread = (np.mean(eigenvalues**2) / np.mean(eigenvalues) ** 2 - 1) * large
    return bool(spread - small - 1 < 2 * CONFIG.sphericity_standard_errors)
