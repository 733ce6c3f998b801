"""Checks of standardized residuals. Each judges the size of an effect, and not its significance.

Large data make any misfit significant. Residuals smaller than the model's noise, as under
`model_error`, never fail.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from ppfusion.inference.factorization import compute_svd
from ppfusion.results.checks import Check

type Cells = Float[np.ndarray, "channel bin"]
"""The grid is flattened, and missing cells are NaN."""


@dataclass(frozen=True)
class ResidualCheckConfig:
    """The sizes at which an effect matters."""

    outlier_threshold: float = 4.5
    """In standard deviations. Gaussian noise exceeds it in 7 cells of a million."""
    max_outlier_energy: float = 0.05
    """Outliers with a smaller fraction of the squared error have little effect on the fit."""
    chance_threshold: float = 5.5
    """In a small table, one cell of up to this many standard deviations passes as chance."""
    max_outlier_fraction: float = 0.06
    """A model with outliers may set aside this fraction of the cells."""
    max_noise_ratio: float = 1.5
    """Residuals this much above the stated noise make the intervals too narrow to trust."""
    max_level_gain: float = 0.05
    """In nats for each cell: what separate noise levels would gain, beyond chance."""
    min_level_cell_count: int = 8
    """A level from fewer cells is too uncertain to compare."""
    signal_level_count: int = 16
    """The number of quantiles of the prediction whose noise levels are compared."""
    max_singular_value_ratio: float = 1.5
    """The residuals' largest singular value, relative to that of white noise."""
    max_lag_correlation: float = 0.3
    """Between neighbouring residuals, in addition to three standard errors."""
    min_pattern_size: float = 0.01
    """A pattern below this fraction of the data's standard deviation barely moves the results."""


CONFIG = ResidualCheckConfig()


@dataclass(frozen=True)
class ResidualChecker:
    """Runs the checks on one fit's residuals."""

    residuals: Cells
    """In units of the noise."""
    relative_error: float
    """The root mean square of the raw residuals, over the standard deviation of the data."""
    get_advice: Callable[[str], str]

    def _create_check(self, name: str, passed: bool | np.bool_, finding: str, cause: str) -> Check:
        return Check(name, bool(passed), finding, self.get_advice(cause))

    @property
    def _variance(self) -> float:
        """The mean squared residual, or the model's noise if that is larger."""
        return max(float(np.nanmean(self.residuals**2)), 1.0)

    def check_outliers(self, allows_outliers: bool) -> Check:
        """Check that outliers are rare or, unless the model `allows_outliers`, harmless."""
        squared = self.residuals[np.isfinite(self.residuals)] ** 2
        extreme = squared[squared > CONFIG.outlier_threshold**2]
        finding = (
            f"{extreme.size} of {squared.size:,} residuals exceed {CONFIG.outlier_threshold} "
            "standard deviations"
        )
        if allows_outliers:
            passed = extreme.size <= CONFIG.max_outlier_fraction * squared.size
            return self._create_check("Outliers", passed, f"{finding}.", "frequent_outliers")
        energy = extreme.sum() / (squared.size * self._variance)
        is_chance = extreme.sum() < CONFIG.chance_threshold**2
        passed = energy < CONFIG.max_outlier_energy or is_chance
        finding += f", and hold {energy:.0%} of the squared error."
        return self._create_check("Outliers", passed, finding, "outliers")

    def check_noise_level(self) -> Check:
        """Check the residuals against a noise level that the user stated."""
        ratio = float(np.sqrt(np.nanmean(self.residuals**2)))
        finding = f"The residuals are {ratio:.1f} times the stated noise."
        passed = ratio < CONFIG.max_noise_ratio
        return self._create_check("Noise level", passed, finding, "noise_level")

    def check_even_noise(self, axis_name: str, prediction: Cells) -> Iterator[Check]:
        """Compare the levels by "channel", "bin" or "signal", if two have enough cells."""
        is_observed = np.isfinite(self.residuals)
        groups = _assign_groups(axis_name, prediction)[is_observed]
        counts = np.bincount(groups)
        is_measured = counts >= CONFIG.min_level_cell_count
        if is_measured.sum() < 2:
            return
        totals = np.bincount(groups, self.residuals[is_observed] ** 2)[is_measured]
        counts = counts[is_measured]
        variances = totals / counts
        excess = np.maximum(variances / self._variance, 1)
        gain = np.sum(counts * (excess - 1 - np.log(excess)) - 0.5) / (2 * counts.sum())
        ratio = np.sqrt(variances.max() / (np.median(variances) + 1e-12))
        group_name = "level of the signal" if axis_name == "signal" else axis_name
        yield self._create_check(
            f"Even noise by {axis_name}",
            gain < CONFIG.max_level_gain,
            f"The noisiest {group_name} has {ratio:.1f} times the median residual.",
            f"noise_by_{axis_name}",
        )

    def check_channel_pattern(self) -> Check:
        """Compare the largest singular value with sqrt(rows) + sqrt(columns), that of noise."""
        filled = np.nan_to_num(self.residuals)
        singular_value = compute_svd(filled, 0).values[0]
        ratio = singular_value / self._variance**0.5 / np.sqrt(filled.shape).sum()
        size = self.relative_error * singular_value / (np.linalg.norm(filled) + 1e-12)
        finding = (
            f"The strongest pattern in the residuals is {ratio:.1f} times that of the noise, and "
            f"{size:.1%} of the data's variation."
        )
        passed = ratio < CONFIG.max_singular_value_ratio or size < CONFIG.min_pattern_size
        return self._create_check("Patterns across channels", passed, finding, "channel_pattern")

    def check_grid_pattern(self) -> Check:
        """Check the correlation of neighbouring residuals."""
        filled = np.nan_to_num(self.residuals)
        product = float(np.vdot(filled[:, 1:], filled[:, :-1]))
        correlation = product / (float(np.vdot(filled, filled)) + 1e-12)
        covariance = product / (np.isfinite(self.residuals).sum() * self._variance)
        size = self.relative_error * max(correlation, 0) ** 0.5
        finding = (
            f"Neighbouring residuals correlate at {correlation:.2f}, in patterns that are "
            f"{size:.1%} of the data's variation."
        )
        passed = covariance < CONFIG.max_lag_correlation + 3 / np.sqrt(filled.size)
        passed |= size < CONFIG.min_pattern_size
        return self._create_check("Patterns along the grid", passed, finding, "grid_pattern")


def _assign_groups(axis_name: str, prediction: Cells) -> Int[np.ndarray, "channel bin"]:
    if axis_name == "signal":
        levels = np.linspace(0, 1, CONFIG.signal_level_count + 1)[1:-1]
        return np.asarray(np.searchsorted(np.nanquantile(prediction, levels), prediction))
    return np.asarray(np.indices(prediction.shape)[0 if axis_name == "channel" else 1])
