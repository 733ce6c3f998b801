"""Identification of a site's prior as one that the fast method takes."""

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from ppfusion import priors
from ppfusion.custom.probe import Probe
from ppfusion.custom.sites import is_latent
from ppfusion.distributions import PieceMixture
from ppfusion.inference.tracing import unwrap_distribution

# The stock prior for each distribution whose scale is a latent site.
SCALE_PRIORS = {
    dist.Exponential: priors.HalfLaplace(),
    dist.Laplace: priors.Laplace(),
    dist.HalfNormal: priors.HalfNormal(),
    dist.Normal: priors.Normal(),
}


class IdentifiedPrior(NamedTuple):
    """A value for an option such as `prior`, and the sites that it accounts for."""

    option: Any
    parents: tuple[str, ...] = ()
    """One latent scale, or the `numpyro.param` sites of a mixture."""


def compute_log_inverse_scale(distribution: Any) -> float:
    """Return the log of the rate or precision of a key of `SCALE_PRIORS`, as its prior has it."""
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, dist.Exponential):
        return float(np.mean(np.log(distribution.rate)))
    power = 1 if isinstance(distribution, dist.Laplace) else 2
    return -power * float(np.mean(np.log(distribution.scale)))


def _extract_scalar_distribution(site: dict[str, Any]) -> Any:
    """Return the distribution of one entry if all entries are independent and alike, or None."""
    distribution = site["fn"]
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    is_masked = isinstance(distribution, dist.MaskedDistribution)
    if is_masked or site["scale"] is not None or distribution.event_shape:
        return None
    if not distribution.batch_shape:
        return distribution
    try:
        arguments = {
            key: np.ravel(getattr(distribution, key)) for key in distribution.arg_constraints
        }
        if not arguments or any(np.ptp(values) for values in arguments.values()):
            return None
        return type(distribution)(**{key: values[0] for key, values in arguments.items()})
    except AttributeError, TypeError:
        return None


def _identify_mixture(name: str, prior: PieceMixture, parents: list[str]) -> IdentifiedPrior | None:
    pieces = prior.pieces
    weights = tuple(np.asarray(pieces.weights, float).tolist())
    if {*parents} == {f"{name}.weights", f"{name}.rates"} and pieces.precisions is None:
        scales = tuple((1 / np.asarray(pieces.rates, float)).tolist())
        mixture_type: Any = priors.LaplaceMixture
    elif {*parents} == {f"{name}.weights", f"{name}.precisions"} and not np.any(pieces.rates):
        scales = tuple((np.asarray(pieces.precisions, float) ** -0.5).tolist())
        mixture_type = priors.NormalMixture
    else:
        return None
    # Rounding makes the prior equal to the stock one that built it, so they share a compilation.
    weights, scales = (tuple(float(f"{x:.6g}") for x in values) for values in (weights, scales))
    return IdentifiedPrior(mixture_type(weights, scales, pieces.signed), tuple(parents))


def identify_prior(probe: Probe, name: str) -> IdentifiedPrior | None:
    """Return the prior of the site `name` as the fast method takes it, or None if it cannot."""
    prior = _extract_scalar_distribution(probe.trace[name])
    parents = probe.list_parents(name)
    if prior is None or any(probe.effects[parent].dependents != {name} for parent in parents):
        return None
    if isinstance(prior, PieceMixture):
        return _identify_mixture(name, prior, parents)
    if not parents:
        is_numpyro_class = type(prior).__module__.startswith("numpyro.")
        has_density = not isinstance(prior, dist.ImproperUniform | dist.Delta)
        return IdentifiedPrior(prior) if is_numpyro_class and has_density else None
    parent, *others = parents
    site = probe.trace[parent]
    if others or type(prior) not in SCALE_PRIORS or not is_latent(site):
        return None
    if np.size(site["value"]) > 1 or np.any(getattr(prior, "loc", 0)):
        return None
    return IdentifiedPrior(SCALE_PRIORS[type(prior)], (parent,))
