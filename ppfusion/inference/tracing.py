"""Inspection of a NumPyro program's trace."""

from typing import Any

import numpy as np
import numpyro.distributions as dist

type Trace = dict[str, dict[str, Any]]


def unwrap_distribution(distribution: Any) -> Any:
    """Return the distribution inside any `to_event`, `expand` and `mask`."""
    wrappers = dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def is_factor(site: dict[str, Any]) -> bool:
    """Return whether `site` comes from `numpyro.factor`."""
    return site["type"] == "sample" and isinstance(unwrap_distribution(site["fn"]), dist.Unit)


def find_observed_site(trace: Trace) -> dict[str, Any]:
    """Return the observed site `y`, or else the largest one. A factor counts as one of size 0.

    Raises:
        ValueError: No site is observed.
    """
    sites = [site for site in trace.values() if site["type"] == "sample" and site["is_observed"]]
    if not sites:
        raise ValueError("The program observes nothing. Give one site obs=y.")
    return max(sites, key=lambda site: (site["name"] == "y", np.size(site["value"])))
