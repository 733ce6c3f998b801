"""Blind separation: section 2 of Miskin & MacKay."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ppfusion.joint_priors import JointPrior
from ppfusion.models.components import (
    CLOSURE_SD,
    apply_known_values,
    build_site_prior,
    sample_baseline,
    sample_departures,
    sample_drift,
    sample_variation,
)
from ppfusion.models.noise import observe_noisy
from ppfusion.noise import NoiseModel
from ppfusion.priors import HalfLaplace, LaplaceMixture, Prior


def separation(
    y: ArrayLike | None = None,
    *,
    num_sources: int,
    shape: tuple[int, ...] | None = None,
    prior: Prior | JointPrior = LaplaceMixture(),
    mixing_prior: Prior | JointPrior = HalfLaplace(),
    noise: str | NoiseModel = "gaussian",
    noise_scale: Any = 1.0,
    model_error: float = 0.0,
    known_sources: ArrayLike | None = None,
    known_mixing: ArrayLike | None = None,
    log_chance_of_zeros: float = 0.0,
    closure: ArrayLike | None = None,
    basis: ArrayLike | None = None,
    shared_baseline: bool = False,
    drift: bool = False,
    num_departures: int = 0,
    variation_basis: ArrayLike | None = None,
    variation_covariances: ArrayLike | None = None,
) -> None:
    """y[channel] = sum over sources of mixing[channel, source] * sources[source], plus noise.

    That is eq. 1, with w for `mixing` and x for `sources`.

    Args:
        y: Data of about unit scale, shape (channel, *grid), NaN where missing. None simulates.
        num_sources: The number of sources.
        shape: The shape of `y`, if that is None.
        prior: On each pixel of the sources, or on all of them jointly.
        mixing_prior: The same for the mixing weights.
        noise: The noise model, as for `observe_noisy`.
        noise_scale: As for `observe_noisy`.
        model_error: A floor on the noise, below which a misfit is not worth another source.
        known_sources: Fixed values, shape (source, *grid), NaN where an entry is free.
        known_mixing: Fixed values, shape (channel, source), NaN where an entry is free.
        log_chance_of_zeros: The log prior probability of known zeros, in fits of format version 1.
        closure: Shape (source,). Constrains `mixing @ closure` to be 1.
        basis: The basis functions of a baseline, shape (term, *grid).
        shared_baseline: Whether all channels have the same baseline.
        drift: Whether each channel is shifted along a grid of one axis.
        num_departures: The rank of a small signed term for model error.
        variation_basis: The directions, shape (channel, term), in which the columns of `mixing`
            vary from pixel to pixel.
        variation_covariances: Their covariances, shape (source, term, term).
    """
    num_channels, *grid = jnp.shape(y) if y is not None else shape or ()

    mixing_shape = num_channels, num_sources
    mixing = numpyro.sample(
        "mixing", build_site_prior(mixing_prior, "mixing", mixing_shape, num_sources)
    )
    sources = numpyro.sample("sources", build_site_prior(prior, "sources", (num_sources, *grid)))

    mixing = apply_known_values(mixing, known_mixing)
    sources = apply_known_values(sources, known_sources)
    mean = jnp.tensordot(mixing, sources, 1)

    if log_chance_of_zeros:
        numpyro.factor("zeros", log_chance_of_zeros)
    if closure is not None:
        numpyro.factor("closure", dist.Normal(1.0, CLOSURE_SD).log_prob(mixing @ closure).sum())
    if basis is not None:
        mean += sample_baseline(basis, 1 if shared_baseline else num_channels)
    if drift:
        mean = sample_drift(mean)
    if num_departures:
        mean += sample_departures(num_departures, mean.shape)
    if variation_basis is not None and variation_covariances is not None:
        mean += sample_variation(variation_basis, variation_covariances, sources)

    numpyro.deterministic("prediction", mean)
    observe_noisy(mean, y, noise, noise_scale, model_error=model_error)
