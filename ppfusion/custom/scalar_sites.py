"""Transfer of a stock fit's Gamma factors to a program's scalar sites, however parameterized."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to
from scipy import special

from ppfusion.custom.config import CONFIG
from ppfusion.custom.estimates import Estimate
from ppfusion.custom.probe import Probe
from ppfusion.custom.sites import is_latent
from ppfusion.inference.tracing import Trace, unwrap_distribution

# Exact for a log prior that is a polynomial of degree 17 in the unconstrained value.
NODES, WEIGHTS = special.roots_hermitenorm(9)


def find_noise_site(probe: Probe) -> str | None:
    """Return the scalar latent site that sets the noise level, if there is exactly one."""
    names = [k for k, effect in probe.effects.items() if effect.changes_sd]
    if len(names) != 1 or probe.effects[names[0]].changes_mean:
        return None
    site = probe.trace[names[0]]
    return names[0] if is_latent(site) and np.size(site["value"]) == 1 else None


def compute_log_precision(probe: Probe, trace: Trace) -> float:
    """Return the mean log precision of the noise in `trace`."""
    return -2 * float(np.mean(np.log(probe.predict(trace)[1])))


def match_gamma_factor(
    probe: Probe, name: str, compute_log_value: Callable[[Trace], float], gamma: Estimate
) -> tuple[Estimate, bool] | None:
    """Return a factor of the site `name` under which a quantity has the moments of `gamma`.

    Args:
        probe: The program.
        name: A scalar latent site, such as a standard deviation or a log variance.
        compute_log_value: Returns the log of the quantity, such as a precision, from a trace.
        gamma: A Gamma factor of that quantity.

    Returns:
        A Gaussian in unconstrained space, and whether the match is exact, as it is if the log of
        the quantity is affine in that space. None if the site cannot reach the value.
    """
    site = probe.trace[name]
    transform = biject_to(site["fn"].support)
    concentration, rate = (gamma.arguments[key].item() for key in ("concentration", "rate"))
    target = special.digamma(concentration) - np.log(rate)
    log_sd = np.sqrt(2 * (np.log(concentration) - special.digamma(concentration)))

    traces = probe.trace, probe.effects[name].trace
    first, second = (np.asarray(transform.inv(t[name]["value"]), float) for t in traces)
    first_value, second_value = map(compute_log_value, traces)
    if not abs(second_value - first_value) > 0:
        return None
    slope = (second_value - first_value) / (second - first)
    loc, errors = first + (target - first_value) / slope, []
    for _ in range(2):  # The second step removes the rounding error of the slope.
        value = np.asarray(transform(jnp.asarray(loc, float)))
        try:
            errors.append(compute_log_value(probe.trace_at({name: value})) - target)
        except ValueError:
            return None
        loc = loc - errors[-1] / slope
    if not abs(errors[-1]) < 1:
        return None
    arguments = {"loc": loc, "scale": log_sd / np.abs(slope)}
    sd = np.abs(np.asarray(transform(jnp.asarray(loc + arguments["scale"], float))) - value)
    return Estimate(value, sd, "mapped", arguments), abs(errors[0]) < 1e-2


def integrate_site_term(site: dict[str, Any], loc: np.ndarray, scale: np.ndarray) -> float | None:
    """Return the ELBO term of a Gaussian factor in unconstrained space, by quadrature.

    Returns:
        E[log p - log q], or None if the prior is strong enough to move the factor's optimum.
    """
    prior = unwrap_distribution(site["fn"])
    if prior.event_shape or site["scale"] is not None:
        return None
    transform = biject_to(prior.support)
    nodes = NODES.reshape(-1, *[1] * np.ndim(loc))
    unconstrained = jnp.asarray(loc + scale * nodes, float)
    values = transform(unconstrained)
    log_prior = prior.log_prob(values) + transform.log_abs_det_jacobian(unconstrained, values)
    weighted = np.asarray(log_prior, float) * WEIGHTS.reshape(nodes.shape) / WEIGHTS.sum()
    slope, curvature = (weighted * nodes).sum(0), (weighted * (nodes**2 - 1)).sum(0)
    if not np.sum(slope**2 / 2 + curvature**2 / 4) < CONFIG.max_prior_mismatch:
        return None
    return float(weighted.sum() + np.sum(np.log(scale) + (np.log(2 * np.pi) + 1) / 2))
