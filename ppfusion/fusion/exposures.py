"""Comparison of a bracket's listed exposures with those that its frames show."""

from itertools import combinations

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.fusion.config import EXPOSURES, INITIALIZATION
from ppfusion.fusion.initialization import estimate_log_exposures
from ppfusion.fusion.state import FusionData

type LogExposures = Float[np.ndarray, " sensor"]


def validate_direction(listed: LogExposures, brightness: Float[np.ndarray, " sensor"]) -> None:
    """Raise ValueError if the frames get darker as their `listed` exposures get longer."""
    if scipy.stats.kendalltau(listed, brightness).statistic < EXPOSURES.min_rank_correlation:
        times = ", ".join(f"{time:.4g}" for time in np.exp(listed))
        raise ValueError(
            f"The exposure times ({times}) run backwards: the longest has the darkest frame. "
            "List them in the order of the frames, and a shutter speed of 250 as 1/250."
        )


def _find_informative_frames(data: FusionData) -> np.ndarray:
    """Return the frames with enough mid-tones to show their exposure."""
    y = np.where(data.observed, data.y, np.nan).reshape(len(data.y), -1)
    levels = (y - np.nanmin(y)) / (np.nanmax(y) - np.nanmin(y))
    return np.flatnonzero((np.abs(levels - 0.5) < 0.4).mean(1) > EXPOSURES.min_midtone_fraction)


def propose_exposures(data: FusionData, black_level: float) -> LogExposures | None:
    """Return the listed exposures with any that the frames contradict replaced, or else None.

    The frames give the log exposures only up to a factor, which is the camera's gamma. So most
    listed values must be right. Among equally large sets, the one with a usual gamma is trusted.
    `black_level` is the standardized value of a reading of 0.
    """
    frames, listed = _find_informative_frames(data), np.asarray(data.log_exposures, float)
    if len(frames) < 3:
        return None
    shown, given = estimate_log_exposures(data, black_level)[frames], listed[frames]
    usual_slopes = np.array([EXPOSURES.usual_slope, 1 / INITIALIZATION.default_gamma])
    best_cost, is_trusted = np.inf, np.ones(len(frames), bool)
    for first, second in combinations(range(len(frames)), 2):
        slope = (given[second] - given[first]) / (shown[second] - shown[first] + 1e-12)
        if slope <= 0:
            continue
        errors = np.abs(given - given[first] - slope * (shown - shown[first]))
        is_consistent = errors < EXPOSURES.tolerance
        # Linear data are rarer than data with a gamma.
        gamma_costs = np.log(slope / usual_slopes) ** 2 / 2 / EXPOSURES.log_gamma_sd**2 + [0, 1]
        cost = EXPOSURES.error_cost * np.sum(~is_consistent) + gamma_costs.min()
        if cost < best_cost:
            best_cost, is_trusted = cost, is_consistent
    if is_trusted.all():
        return None
    line = np.polyfit(shown[is_trusted], given[is_trusted], 1)
    proposal = listed.copy()
    proposal[frames[~is_trusted]] = np.polyval(line, shown[~is_trusted])
    return proposal
