"""The likelihood's sums over a tile, and the update of the noise precision from them."""

import math
from collections.abc import Callable

import numpy as np

from ppfusion.chunked.blocks import Sums
from ppfusion.guide import Posterior, Sites, make_gamma_factor
from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.noise.precision import update_noise_precision
from ppfusion.noise.terms import QUADRATURE

type LogLikelihood = Callable[[np.ndarray, float], float]
"""From a prediction, and a factor on the noise level, to the sum over the counted cells."""

# The step in the log of the noise level, for the central difference of the log likelihood.
LOG_SD_STEP = 0.01


def integrate_likelihood(
    likelihood: LogLikelihood, mean: np.ndarray, variance: np.ndarray, sd_factor: float = 1.0
) -> float:
    """Return the expectation of `likelihood` under a Gaussian prediction."""
    sd = np.sqrt(variance)
    rule = QUADRATURE if sd.any() else [(0.0, 1.0)]
    return math.fsum(weight * likelihood(mean + node * sd, sd_factor) for node, weight in rule)


def sum_noise_terms(
    likelihood: LogLikelihood, mean: np.ndarray, variance: np.ndarray, cell_count: int
) -> Sums:
    """Return the statistics of `update_noise` for `cell_count` uncensored cells.

    The likelihood's slope in the noise level gives the squared error with each outlier's weight.
    """
    above, below = (
        integrate_likelihood(likelihood, mean, variance, math.exp(step))
        for step in (LOG_SD_STEP, -LOG_SD_STEP)
    )
    squared_error = cell_count + (above - below) / (2 * LOG_SD_STEP)
    return {"uncensored_count": cell_count, "squared_error": squared_error}


def update_noise(sites: Sites, sums: Sums, cell_count: int) -> tuple[Sites, Posterior, Sums]:
    """Return the next `noise_precision`, with the factor and the ELBO term of that in `sites`."""
    if "noise_precision" not in sites:
        return {}, Posterior((), {}), {}
    precision = float(sites["noise_precision"])
    with enable_high_precision():
        shape, rate, terms = update_noise_precision(
            cell_count, sums["uncensored_count"], sums["squared_error"] / precision
        )
    return (
        {"noise_precision": np.asarray(float(shape) / float(rate), np.float32)},
        make_gamma_factor("noise_precision", float(shape), float(shape) / precision),
        {"noise_precision": float(terms["noise_precision"])},
    )
