"""Optional components of the stock programs, for data of unit scale."""

import math
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ppfusion.joint_priors import JointPrior
from ppfusion.priors import Prior

BASELINE_SD = 10.0
"""The prior standard deviation of a baseline's coefficients, which is weakly informative."""
DEPARTURE_SD = 0.03
"""The prior standard deviation of a departure's weights: model error is a few percent."""
DRIFT_SD = 2.0
"""The prior standard deviation of a channel's shift along the grid, in bins."""
VARIATION_DF = 6.0
"""The degrees of freedom of a pixel's variation. Scenes hold rare objects of other materials."""
CLOSURE_SD = 0.003
"""The tolerance of `sum_to_one`. A smaller one slows the convergence of coordinate updates."""


def build_site_prior(
    prior: Prior | JointPrior, name: str, shape: tuple[int, ...], num_sources: int = 1
) -> dist.Distribution:
    """Declare the hyperparameters of the site `name`, and return the prior of the whole site.

    Args:
        prior: On each entry, or on all of them jointly.
        name: The name of the site.
        shape: Its shape.
        num_sources: The length of its last axis, for a prior with one scale for each source.
    """
    if isinstance(prior, JointPrior):
        return prior(name, shape)
    return prior(name, num_sources).expand(shape).to_event()


def apply_known_values(values: Any, known: ArrayLike | None) -> Array:
    """Return `values` with the entries of `known` that are not NaN substituted.

    Args:
        values: The value of a site.
        known: Broadcasts against `values`, or is None if every entry is free.
    """
    return values if known is None else jnp.where(jnp.isnan(known), values, jnp.nan_to_num(known))


def sample_baseline(basis: ArrayLike, num_channels: int) -> Float[Array, "channel *grid"]:
    """Declare the site `baseline`, shape (channel, term), and return the baseline that it weights.

    Args:
        basis: The basis functions, shape (term, *grid).
        num_channels: The number of channels, or 1 if they share a baseline.
    """
    prior = dist.Normal(0.0, BASELINE_SD).expand((num_channels, jnp.shape(basis)[0]))
    return jnp.tensordot(numpyro.sample("baseline", prior.to_event()), basis, 1)


def shift_channels(values: Any, shifts: Any, xp: Any = jnp) -> Any:
    """Return each row of `values`, shape (channel, bin), moved towards higher bins by its shift.

    The interpolation is Lagrange's on eight points, and the values beyond each end repeat it.
    `xp` is the array module: NumPy or `jax.numpy`.
    """
    integer_offsets, nodes, bin_count = xp.floor(-shifts), range(-3, 5), values.shape[1]
    fraction = (-shifts - integer_offsets)[:, None]
    starts = integer_offsets.astype(int)[:, None] + xp.arange(bin_count)
    result = 0
    for node in nodes:
        weight = math.prod((fraction - other) / (node - other) for other in nodes if other != node)
        result += weight * xp.take_along_axis(values, xp.clip(starts + node, 0, bin_count - 1), 1)
    return result


def sample_drift(mean: Float[Array, "channel bin"]) -> Float[Array, "channel bin"]:
    """Declare the site `drift`, shape (channel,), and return `mean` shifted by that many bins."""
    shifts = numpyro.sample("drift", dist.Normal(0.0, DRIFT_SD).expand((len(mean),)).to_event())
    return jnp.asarray(shift_channels(mean, shifts))


def sample_departures(count: int, shape: tuple[int, ...]) -> Float[Array, "channel *grid"]:
    """Declare the sites `departure_weights` and `departures`, and return their product.

    Args:
        count: The rank of this small signed term, which absorbs model error.
        shape: The shape of the data, (channel, *grid).
    """
    num_channels, *grid = shape
    weight_prior = dist.Normal(0.0, DEPARTURE_SD).expand((num_channels, count))
    weights = numpyro.sample("departure_weights", weight_prior.to_event())
    departures = numpyro.sample("departures", dist.Normal().expand((count, *grid)).to_event())
    return jnp.tensordot(weights, departures, 1)


def build_variation_prior(
    covariances: ArrayLike, sources: Float[Array, "source *grid"]
) -> dist.Distribution:
    """Return the prior on how much each pixel's spectra differ from `mixing`, in total.

    Each material varies independently, so a pixel's covariance is the sum of the materials'
    `covariances`, shape (source, term, term), times their squared amounts. The event is
    (*grid, term).
    """
    scale_tril = jnp.linalg.cholesky(jnp.tensordot(sources**2 + 1e-12, covariances, (0, 0)))
    return dist.MultivariateStudentT(VARIATION_DF, 0.0, scale_tril).to_event()


def sample_variation(
    basis: ArrayLike, covariances: ArrayLike, sources: Float[Array, "source *grid"]
) -> Float[Array, "channel *grid"]:
    """Declare the site `variation`, and return its product with `basis`, shape (channel, term)."""
    variation = numpyro.sample("variation", build_variation_prior(covariances, sources))
    return jnp.tensordot(basis, variation, (1, -1))
