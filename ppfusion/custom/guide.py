"""Construction of the mean-field guide for a user's program."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from ppfusion.custom.config import CONFIG
from ppfusion.custom.estimates import Estimate
from ppfusion.custom.sites import is_latent, is_unconstrained, sample_unconstrained
from ppfusion.distributions import PieceMixture
from ppfusion.guide import CORRELATED_FAMILIES, Posterior, Supports
from ppfusion.inference.tracing import Trace, unwrap_distribution

# Times a Gaussian likelihood, these priors give a rectified Gaussian.
RECTIFIABLE_PRIORS = dist.Exponential, dist.HalfNormal

type Factor = tuple[str, dict[str, Any]]
"""A family, and its arguments."""


def build_guide(
    trace: Trace, estimates: Mapping[str, Estimate], linear_sites: Collection[str]
) -> Posterior:
    """Return a factor for each latent site, and the initial values of the program's parameters.

    Args:
        trace: The trace of the program, whose values are used where there is no estimate.
        estimates: Initializes the sites whose names and shapes it shares.
        linear_sites: Their likelihood is nearly Gaussian, so they get the paper's factors.
    """
    estimates = {
        name: estimate
        for name, estimate in estimates.items()
        if name in trace and estimate.mean.shape == np.shape(trace[name]["value"])
    }
    factors = {
        name: _build_factor(site, estimates.get(name), name in linear_sites)
        for name, site in trace.items()
        if is_latent(site)
    }
    params = {
        name: estimates[name].mean if name in estimates else site["value"]
        for name, site in trace.items()
        if site["type"] == "param"
    }
    return assemble_guide(trace, factors, params)


def assemble_guide(
    trace: Trace, factors: Mapping[str, Factor], params: Mapping[str, Any]
) -> Posterior:
    """Return the guide with these `factors`, and these values of the program's parameters."""
    values = {
        f"{name}.{argument}": value
        for name, (_, arguments) in factors.items()
        for argument, value in arguments.items()
    }
    supports = Supports(
        {name: trace[name]["fn"].support for name in factors if factors[name][0] == "mapped"}
    )
    supports.update({k: trace[k]["kwargs"].get("constraint", constraints.real) for k in params})
    dtype = jax.dtypes.canonicalize_dtype(float)
    return Posterior(
        tuple((name, family) for name, (family, _) in factors.items()),
        {name: np.asarray(value, dtype) for name, value in (values | dict(params)).items()},
        supports,
        tuple((name, trace[name]["fn"].event_dim) for name in factors),
    )


def _build_factor(site: dict[str, Any], estimate: Estimate | None, is_linear: bool) -> Factor:
    prior = unwrap_distribution(site["fn"])
    support = site["fn"].support
    is_positive = prior.support in (constraints.positive, constraints.nonnegative)
    if estimate is not None:
        # One Gamma factor is no better than a log-normal one, and is slower to sample.
        if estimate.family == "gamma" and is_positive and estimate.mean.size > 1:
            return "gamma", estimate.arguments
        is_one_event = not site["fn"].batch_shape
        if estimate.family in CORRELATED_FAMILIES and is_unconstrained(support) and is_one_event:
            return str(estimate.family), estimate.arguments

    is_mixture = isinstance(prior, PieceMixture) and not prior.batch_shape
    if is_mixture or (is_linear and isinstance(prior, RECTIFIABLE_PRIORS)):
        arguments = _get_gaussian_arguments(site, estimate)
        if not is_mixture:
            return "rectified", arguments
        for key in ("weights", "rates", "precisions"):
            if getattr(prior.pieces, key) is not None:
                arguments[key] = getattr(prior.pieces, key)
        return "signed_mixture" if prior.pieces.signed else "mixture", arguments
    if is_linear and is_positive:
        return "softplus", _get_softplus_arguments(site, estimate)
    family = "normal" if is_unconstrained(support) else "mapped"
    return family, _get_unconstrained_arguments(site, estimate)


def _get_gaussian_arguments(site: dict[str, Any], estimate: Estimate | None) -> dict[str, Any]:
    """Return the Gaussian that tilts the prior of `site`."""
    if (
        estimate is not None
        and estimate.family not in ("mapped", "cosine")
        and "loc" in estimate.arguments
    ):
        return {key: estimate.arguments[key] for key in ("loc", "scale")}
    loc = np.asarray(site["value"] if estimate is None else estimate.mean)
    size = np.abs(loc).mean() or 1.0
    return {"loc": loc, "scale": np.full(loc.shape, CONFIG.initial_relative_scale * size)}


def _get_softplus_arguments(site: dict[str, Any], estimate: Estimate | None) -> dict[str, Any]:
    """Return the arguments of `build_softplus_gaussian` with about the mean of `estimate`."""
    if estimate is not None and estimate.family == "softplus":
        return estimate.arguments
    # The scale of a tilting Gaussian is the distance from zero at which the likelihood takes over.
    width = np.asarray(_get_gaussian_arguments(site, estimate)["scale"], float)
    mean = np.asarray(site["value"] if estimate is None else estimate.mean, float)
    ratio: np.ndarray = np.maximum(mean / width, CONFIG.min_initial_width_ratio)
    slope: np.ndarray = -np.expm1(-ratio)
    loc = width * (ratio + np.log(slope))
    return {"loc": loc, "scale": width, "width": width}


def _get_unconstrained_arguments(site: dict[str, Any], estimate: Estimate | None) -> dict[str, Any]:
    """Return a Gaussian in unconstrained space, at `estimate` wherever that is valid."""
    transform = biject_to(site["fn"].support)
    loc = np.asarray(transform.inv(site["value"]))
    if estimate is not None and _is_mapped_by(transform, estimate):
        return estimate.arguments
    draws = np.asarray(sample_unconstrained(site, jax.random.key(0)), float)
    with np.errstate(all="ignore"):
        spread = np.nan_to_num(np.median(np.abs(draws - loc), 0), nan=1.0, posinf=1.0)
        if not is_unconstrained(site["fn"].support):
            spread = np.minimum(spread, 1)
        scale = CONFIG.initial_relative_scale * np.where(spread > 0, spread, 1)
        if estimate is None:
            return {"loc": loc, "scale": scale}
        estimated_loc = np.asarray(transform.inv(jnp.asarray(estimate.mean, float)))
        is_valid = np.isfinite(estimated_loc)
        if not is_unconstrained(site["fn"].support):
            is_valid &= np.abs(estimated_loc) < CONFIG.max_initial_log_value
        if estimate.sd is not None and loc.shape == estimate.mean.shape:
            shifted = np.asarray(transform.inv(jnp.asarray(estimate.mean + estimate.sd, float)))
            change = np.abs(shifted - estimated_loc)
            scale = np.where(is_valid & np.isfinite(change) & (change > 0), change, scale)
    return {"loc": np.where(is_valid, estimated_loc, loc), "scale": scale}


def _is_mapped_by(transform: Any, estimate: Estimate) -> bool:
    """Return whether `estimate` is a mapped Gaussian that was fitted under this `transform`."""
    shape = transform.inverse_shape(estimate.mean.shape)
    if estimate.family != "mapped" or np.shape(estimate.arguments["loc"]) != shape:
        return False
    loc, scale = (jnp.asarray(estimate.arguments[key], float) for key in ("loc", "scale"))
    width = np.abs(transform(loc + 3 * scale) - transform(loc - 3 * scale))
    return bool(np.mean(np.abs(transform(loc) - estimate.mean) <= width) > 0.5)


def reset_estimates(trace: Trace, estimates: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """Return only what makes `build_guide` choose the same families, at the prior's median."""
    reset = {name: value for name, value in estimates.items() if value.family == "gamma"}
    for name, estimate in estimates.items():
        if estimate.family == "stationary" and name in trace:
            loc = np.asarray(trace[name]["value"])
            reset[name] = replace(estimate, arguments=estimate.arguments | {"loc": loc})
    return reset
