"""A spectral axis that moves between channels: its estimate, and the data that a sweep sees."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.guide import make_factor
from ppfusion.inference.factorization import compute_svd
from ppfusion.inference.solution import Solution
from ppfusion.models.components import DRIFT_SD, shift_channels

type Matrix = Float[np.ndarray, "channel bin"]


@dataclass(frozen=True)
class DriftConfig:
    """Tuned values of the proposal of a drift."""

    min_bin_count: int = 32
    """Fewer bins are separate bands, which cannot be interpolated."""
    min_explained_fraction: float = 0.4
    """One linearized step must explain this much of the components that it would replace."""
    min_slope_overlap: float = 0.1
    """A squared cosine, which bounds that fraction if the noise is even."""
    step_count: int = 6
    """Gauss-Newton steps, which converge for shifts of up to about a peak's width."""
    max_shift_rms: float = 4.0
    """In bins. Larger shifts can mimic a mixture of broad bands at different positions."""


CONFIG = DriftConfig()


class Drift(NamedTuple):
    """The Gaussian factor of the site `drift`, in bins."""

    mean: Float[np.ndarray, " channel"]
    sd: Float[np.ndarray, " channel"]

    def add_to_solution(self, solution: Solution) -> Solution:
        """Return `solution` with this site, and its KL divergence and the error that it adds."""
        ratio = (self.sd / DRIFT_SD) ** 2
        kl = np.sum(ratio + (self.mean / DRIFT_SD) ** 2 - 1 - np.log(ratio)) / 2
        likelihood = solution.terms["likelihood"] - np.sum(1 - ratio) / 2
        return solution.replace_terms(
            solution.posterior | make_factor("drift", "normal", loc=self.mean, scale=self.sd),
            solution.means | {"drift": self.mean.astype(np.float32)},
            solution.terms | {"drift": -kl, "likelihood": likelihood},
        )


def remove_drift(y: Matrix, mean: Matrix, shifts: Float[np.ndarray, " channel"]) -> Matrix:
    """Return the unshifted prediction `mean`, plus the residual of `y` moved by whole bins.

    The residual is only permuted, so noise stays white, and gaps and spikes stay one cell wide.
    """
    residual = y - shift_channels(mean, shifts, np)
    indices = (np.arange(y.shape[1]) + np.rint(shifts).astype(int)[:, None]) % y.shape[1]
    return np.asarray(mean + np.take_along_axis(residual, indices, 1))


def update_drift(
    residual: Matrix, slopes: Matrix, precision: Any, shifts: Float[np.ndarray, " channel"]
) -> Drift:
    """Return the factor after a Gauss-Newton step from `shifts`, given the prediction's slopes."""
    information = (precision * slopes**2).sum(1) + DRIFT_SD**-2
    gradient = -(precision * slopes * np.nan_to_num(residual)).sum(1) - shifts / DRIFT_SD**2
    return Drift(shifts + gradient / information, information**-0.5)


def estimate_drift(
    y: Matrix, mean: Matrix, rank: int, precision: Matrix
) -> tuple[Drift, Matrix] | None:
    """Return shifts that lower the `rank` of `y`, and the aligned prediction.

    `y` has no gaps or outliers, `mean` is its denoised value, and `precision` is that of each
    cell's noise. The result is None if no shifts come close.
    """
    if rank < 2 or mean.shape[1] < CONFIG.min_bin_count:
        return None
    # A shift adds the slope of one component as another, so their spans must overlap.
    patterns = compute_svd(mean, rank).right
    slopes = compute_svd(np.gradient(patterns, axis=1), rank).right
    if np.linalg.norm(slopes @ patterns.T, 2) ** 2 < CONFIG.min_slope_overlap:
        return None
    zeros = np.zeros(len(mean))
    fractions = [_take_step(mean, count, precision, zeros)[2] for count in range(1, rank)]
    if max(fractions) < CONFIG.min_explained_fraction:
        return None
    count, drift = int(np.argmax(fractions)) + 1, Drift(zeros, zeros)
    for _ in range(CONFIG.step_count):
        aligned = shift_channels(mean, -drift.mean, np)
        drift, prediction, _ = _take_step(aligned, count, precision, drift.mean)
        if drift.mean.std() > CONFIG.max_shift_rms:
            return None
    # Shifting the data back is approximate, so the last steps shift the prediction instead.
    for _ in range(CONFIG.step_count):
        aligned = remove_drift(y, prediction, drift.mean)
        drift, prediction, _ = _take_step(aligned, count, precision, drift.mean)
    return drift, prediction


def _take_step(
    aligned: Matrix, count: int, precision: Matrix, shifts: np.ndarray
) -> tuple[Drift, Matrix, float]:
    """Return the next drift, the prediction of rank `count`, and the fraction explained."""
    _, _, right = compute_svd(aligned, count)
    prediction = aligned @ right.T @ right
    residual, slopes = aligned - prediction, np.gradient(prediction, axis=1)
    drift = update_drift(residual, slopes - slopes @ right.T @ right, precision, shifts)
    explained = np.sum(((drift.mean - shifts) / drift.sd) ** 2)
    # The sources absorb a common shift, and the prior prefers none.
    drift = drift._replace(mean=drift.mean - drift.mean.mean())
    return drift, prediction, float(explained / (np.sum(precision * residual**2) + 1e-30))
