"""The noise precision that all cells share: its Gamma prior and its closed-form update."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from ppfusion.priors import update_gamma

# The smallest noise that float32 distinguishes from rounding error, for data of unit scale.
NOISE_FLOOR = 1e-4


def noise_prior(num_cells: Any, model_error: Any = 0.0) -> tuple[float, Any]:
    """Return the shape and rate of the Gamma prior on a precision that `num_cells` cells share.

    The rate adds `NOISE_FLOOR` and `model_error` to the noise of every cell, in quadrature. The
    first lets noise-free data converge. The second makes smaller misfits not worth explaining.
    """
    return 0.5, 0.5 * num_cells * (NOISE_FLOOR**2 + model_error**2)


def update_noise_precision(
    num_cells: Any,
    num_observed: Any,
    squared_error: Any,
    known_precision: Any = np.nan,
    model_error: Any = 0.0,
) -> tuple[Array, Array, dict[str, Array]]:
    """Return the optimal Gamma q(noise_precision) (Miskin & MacKay, eq. 17).

    Args:
        num_cells: The number of cells, missing ones included.
        num_observed: The number of observed cells.
        squared_error: The expected weighted sum of squared residuals.
        known_precision: A fixed precision, or NaN if it is learned.
        model_error: As for `noise_prior`.

    Returns:
        The shape, the rate, and the ELBO terms "likelihood" and "noise_precision".
    """
    half_count, is_learned = num_observed / 2, jnp.isnan(known_precision)
    shape, rate, total = update_gamma(
        noise_prior(num_cells, model_error), half_count, squared_error / 2
    )
    expected = half_count * (digamma(shape) - jnp.log(rate)) - squared_error / 2 * shape / rate
    fixed = half_count * jnp.log(known_precision) - known_precision * squared_error / 2
    terms = {
        "likelihood": jnp.where(is_learned, expected, fixed) - half_count * jnp.log(2 * jnp.pi),
        "noise_precision": is_learned * (total - expected),
    }
    return shape, jnp.where(is_learned, rate, shape / known_precision), terms
