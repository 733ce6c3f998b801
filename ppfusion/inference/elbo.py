"""Monte Carlo estimates of a program's ELBO, term by term, from antithetic pairs of draws.

The two draws of a pair mirror each other about the centre of the guide. That cancels the part of
the gradient's noise that is linear in the draw, which is nearly all of it in a narrow posterior.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import ELBO

from ppfusion.distributions.quadrature import TiltedDensity
from ppfusion.distributions.tilt import Pieces, tilt_prior
from ppfusion.distributions.truncated_normal import invert_survival
from ppfusion.guide import CORRELATED_FAMILIES, TILTED_PREFIX, Posterior, ProgramGuide
from ppfusion.inference.tracing import Trace, is_factor

# A prior may have a pole at zero. Nearer than this many scales, the gradients of log p and log q
# do not cancel in float32.
POLE_RADIUS = 1e-4

type Values = dict[str, Array]


class Draws(NamedTuple):
    """Draws of a guide. The arrays share leading axes, the last of which is the antithetic pair."""

    values: Values
    """The value of each site. A mapped site is unconstrained, until `constrain_sites`."""
    log_q: Values
    """The log density of each value."""


def is_tilted(family: str) -> bool:
    """Return whether `family` is a prior times a Gaussian factor."""
    return family in ("rectified", "mixture", "signed_mixture") or family.startswith(TILTED_PREFIX)


def _sample_tilted(factor: Any, key: Array, sign: Array) -> Array:
    """Return a draw of a tilted `factor` by inversion. `sign` = -1 gives the antithetic one."""
    dtype = factor.loc.dtype
    limit = 0.5 - np.finfo(dtype).eps
    offsets = jax.random.uniform(key, (2, *factor.batch_shape), dtype, -limit, limit)
    survival, remaining = 0.5 + sign.astype(dtype) * offsets
    if isinstance(factor, TiltedDensity):
        return jnp.asarray(factor.icdf(survival))
    centre, scale = factor.loc / factor.scale, factor.scale
    if hasattr(factor, "weights"):
        pieces = Pieces(factor.weights, factor.rates, factor.precisions, factor.signed)
        # The arguments are written as in `log_prob`, so that the compiler evaluates one tilt.
        for component in tilt_prior(pieces, factor.loc / scale**2, scale**-2).components:
            centre = jnp.where(remaining > 0, component.centre, centre)
            scale = jnp.where(remaining > 0, component.sign * component.scale, scale)
            remaining -= component.weight
    return jnp.asarray(scale * invert_survival(survival, jnp.broadcast_to(centre, survival.shape)))


def _sample_factor(posterior: Posterior, name: str, key: Array, sign: Array) -> tuple[Array, Array]:
    """Return a draw of one site, and its log q with only the path derivative (Roeder 2017).

    A draw of a tilted family has unit derivative in its Gaussian's `loc`. That is the natural
    gradient, which unlike the plain one does not vanish for an entry near zero.
    """
    family = dict(posterior.sites)[name]
    arguments = posterior.get_arguments(name)
    if family in ("mapped", "softplus"):
        # The density is evaluated before the transform, whose inverse is unstable in float32.
        loc, scale = arguments["loc"], arguments["scale"]
        unconstrained = loc + scale * sign * jax.random.normal(key, loc.shape, loc.dtype)
        gaussian = dist.Normal(*lax.stop_gradient((loc, scale)), validate_args=False)
        log_q = gaussian.log_prob(unconstrained).sum()
        if family == "mapped":
            return unconstrained, log_q
        ratio = unconstrained / arguments["width"]
        return arguments["width"] * jax.nn.softplus(ratio), log_q - jax.nn.log_sigmoid(ratio).sum()

    detached: Any = lax.stop_gradient(posterior).build_distribution(name)
    if is_tilted(family):
        value = _sample_tilted(detached, key, sign)
        # Both changes have the value zero, and only carry gradients.
        scale_change = arguments["scale"] / detached.scale - 1
        change = arguments["loc"] - detached.loc + scale_change * (value - detached.mean)
        if isinstance(detached, TiltedDensity):
            change = jnp.where(jnp.abs(value) > POLE_RADIUS * detached.scale, change, 0)
        value += change
    else:
        factor = posterior.build_distribution(name)
        value = factor.sample(key)
        if family in ("normal", *CORRELATED_FAMILIES):
            value = factor.mean + sign * (value - factor.mean)
    return value, detached.log_prob(value).sum()


def _sum_log_density(site: dict[str, Any]) -> Array:
    arguments = (site["intermediates"],) if site["intermediates"] else ()
    log_density = site["fn"].log_prob(site["value"], *arguments)
    return jnp.sum(log_density if site["scale"] is None else site["scale"] * log_density)


def sample_pair(posterior: Posterior, key: Array) -> Draws:
    """Return an antithetic pair of draws. Those of a user's guide are independent."""

    def sample_draw(sign: Array) -> Draws:
        if isinstance(posterior, ProgramGuide):
            trace = posterior.trace_guide(jax.random.fold_in(key, sign > 0))
            sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
            values = {name: site["value"] for name, site in sites.items()}
            return Draws(values, {name: _sum_log_density(site) for name, site in sites.items()})
        draw = Draws({}, {})
        for (name, _), site_key in zip(
            posterior.sites, jax.random.split(key, len(posterior.sites))
        ):
            draw.values[name], draw.log_q[name] = _sample_factor(posterior, name, site_key, sign)
        return draw

    return jax.vmap(sample_draw)(jnp.array([1.0, -1.0], jnp.float32))


def constrain_sites(posterior: Posterior, values: Values) -> tuple[Values, Values]:
    """Return one draw's `values` in their supports, and the log Jacobian of each mapped site."""
    constrained, log_jacobians = dict(values), {}
    for name, family in posterior.sites:
        if family == "mapped":
            transform = biject_to(posterior.supports[name])
            constrained[name] = transform(values[name])
            log_jacobian = transform.log_abs_det_jacobian(values[name], constrained[name])
            log_jacobians[name] = jnp.sum(log_jacobian)
    return constrained, log_jacobians


def trace_at(model: Callable[[], None], values: dict[str, Any]) -> Trace:
    """Return the trace of `model` with its latent and `numpyro.param` sites set to `values`."""
    return dict(handlers.trace(handlers.substitute(model, values)).get_trace())


def compute_log_densities(trace: Trace) -> Values:
    """Return the log density of each site. Those of the data are summed as "likelihood"."""
    terms: Values = {}
    for name, site in trace.items():
        if site["type"] == "sample":
            term = "likelihood" if site["is_observed"] and not is_factor(site) else name
            terms[term] = terms.get(term, 0) + _sum_log_density(site)
    return terms


def average_over_pair(function: Callable[[Draws], Values], pair: Draws) -> Values:
    """Return the mean of `function(draw)` over the two draws of `pair`."""
    results = jax.vmap(function, axis_size=2)(pair)
    return {name: values.mean(0) for name, values in results.items()}


def compute_elbo_terms(model: Callable[[], None], posterior: Posterior, pair: Draws) -> Values:
    """Return an unbiased estimate of log p - log q for each site, from one `pair` of draws."""

    def compute_terms(draw: Draws) -> Values:
        values, log_jacobians = constrain_sites(posterior, draw.values)
        log_q = {name: value - log_jacobians.get(name, 0) for name, value in draw.log_q.items()}
        log_p = compute_log_densities(trace_at(model, posterior.params | values))
        return {
            name: jnp.subtract(log_p.get(name, 0), log_q.get(name, 0)) for name in log_p | log_q
        }

    return average_over_pair(compute_terms, pair)


class AntitheticELBO(ELBO):  # type: ignore[misc]
    """The loss of `Trace_ELBO` for the guide `template`, as `compute_elbo_terms` estimates it."""

    def __init__(self, template: Posterior):
        super().__init__()
        self.template = template

    def loss_with_mutable_state(
        self, rng_key: Any, param_map: Any, model: Any, *_: Any, **__: Any
    ) -> Any:
        posterior = replace(self.template, params=param_map)
        terms = compute_elbo_terms(model, posterior, sample_pair(posterior, rng_key))
        return {"loss": -sum(terms.values()), "mutable_state": None}
