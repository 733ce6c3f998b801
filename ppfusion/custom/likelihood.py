"""The mean and the spread of a program's observed sites, laid out like the data."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppfusion.custom.config import CONFIG
from ppfusion.custom.sites import PREDICTION_SITE, is_unconstrained
from ppfusion.inference.tracing import Trace, unwrap_distribution


def get_location_and_scale(distribution: Any, key: Array) -> tuple[Any, Any]:
    """Return a likelihood's `loc` and `scale` if they are in the data's units, else its moments.

    Moments without a closed form are estimated from draws with `key`.
    """
    likelihood = unwrap_distribution(distribution)
    is_location_scale = hasattr(likelihood, "loc") and hasattr(likelihood, "scale")
    if is_location_scale and is_unconstrained(likelihood.support):
        return likelihood.loc, likelihood.scale
    with suppress(NotImplementedError):
        return likelihood.mean, likelihood.variance**0.5
    with suppress(NotImplementedError):
        draws = distribution.sample(key, (CONFIG.likelihood_draw_count,))
        return draws.mean(0), draws.std(0, ddof=1)
    return getattr(likelihood, "loc", jnp.nan), getattr(likelihood, "scale", jnp.nan)


def _broadcast_to_shape(values: Any, shape: tuple[int, ...]) -> Array:
    """Return `values` broadcast to `shape`, or NaN if that is impossible."""
    with suppress(ValueError):
        return jnp.broadcast_to(jnp.asarray(values, float), shape)
    return jnp.full(shape, jnp.nan)


def compute_predictive_moments(
    trace: Trace, data_sites: Sequence[str], shape: tuple[int, ...], key: Array
) -> tuple[Array, Array]:
    """Return the noise-free data and the noise's standard deviation, each of that `shape`.

    Args:
        trace: The program at one value of its sites.
        data_sites: The observed sites whose values, flattened and joined, are the data. If there
            are none, the prediction is the deterministic site of that name, or NaN.
        shape: The shape of the data.
        key: As for `get_location_and_scale`.
    """
    if not data_sites:
        prediction = trace.get(PREDICTION_SITE, {}).get("value", jnp.nan)
        return _broadcast_to_shape(prediction, shape), jnp.full(shape, jnp.nan)
    parts = [
        [
            _broadcast_to_shape(moment, np.shape(trace[name]["value"])).ravel()
            for moment in get_location_and_scale(trace[name]["fn"], key)
        ]
        for name in data_sites
    ]
    mean, sd = (jnp.concatenate(moments).reshape(shape) for moments in zip(*parts))
    return mean, sd
