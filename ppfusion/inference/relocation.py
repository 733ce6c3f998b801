"""A move of a guide's locations by L-BFGS, with the guide's draws held fixed.

Correlated sites make the ELBO so ill-conditioned that stochastic gradient steps appear to have
converged far below the optimum. On fixed draws the ELBO is deterministic, so a quasi-Newton method
applies. The factors' shapes are held, since a few draws would overfit them.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ppfusion.guide import Posterior
from ppfusion.inference import lbfgs
from ppfusion.inference.elbo import (
    Values,
    compute_log_densities,
    constrain_sites,
    is_tilted,
    trace_at,
)

# These factors are translated. The ones with a boundary at zero are rescaled, which makes the
# exchange of scale between two factors of a product a straight line.
TRANSLATED_FAMILIES = "normal", "stationary", "mapped"
# An entry within this many scales of zero has the shape of its prior there, and is held.
BOUNDARY_DISTANCE = 4.0


def broadcast_scales(posterior: Posterior) -> Posterior:
    """Return `posterior` with a scale for each entry of the factors that a relocation rescales.

    Otherwise the first relocation would change their shapes, and SVI would compile again.
    """
    params = dict(posterior.params)
    for name, family in posterior.sites:
        if family == "softplus" or is_tilted(family):
            for key in params.keys() & {f"{name}.scale", f"{name}.width"}:
                params[key] = np.broadcast_to(params[key], np.shape(params[f"{name}.loc"]))
    return replace(posterior, params=params)


def _compute_units(posterior: Posterior) -> Values:
    """Return the standard deviation of each movable site or, if it is rescaled, of its log."""
    units = {}
    for name, family in posterior.sites:
        if family in TRANSLATED_FAMILIES or family == "softplus" or is_tilted(family):
            loc, scale = (posterior.params[f"{name}.{key}"] for key in ("loc", "scale"))
            units[name] = jnp.broadcast_to(scale, loc.shape)
            if family not in TRANSLATED_FAMILIES:
                size = jnp.abs(loc) if family == "signed_mixture" else loc
                units[name] = jnp.where(size > BOUNDARY_DISTANCE * scale, scale / size, 0)
    return units


def relocate_guide(
    model: Callable[[], None], posterior: Posterior, draws: Values, step_count: Array
) -> Values:
    """Return the parameters after `step_count` steps on `draws`, which have one leading axis."""
    families, params = dict(posterior.sites), posterior.params
    units = _compute_units(posterior)
    origin, unravel = ravel_pytree(units)
    if not len(origin):
        return params

    def compute_changes(position: Array) -> Values:
        steps: Values = unravel(position.astype(origin.dtype))
        return {name: unit * steps[name] for name, unit in units.items()}

    def compute_log_target(draw: Values, changes: Values) -> Array:
        values, total = dict(draw), jnp.zeros(())
        for name, change in changes.items():
            if families[name] in TRANSLATED_FAMILIES:
                values[name] += change
            else:
                values[name] *= jnp.exp(change)
                total += change.sum()
        values, log_jacobians = constrain_sites(posterior, values)
        total += sum(log_jacobians.values())
        return total + sum(compute_log_densities(trace_at(model, params | values)).values())

    def compute_loss(position: Array) -> Array:
        return -jax.vmap(compute_log_target, (0, None))(draws, compute_changes(position)).mean()

    moved = dict(params)
    position = lbfgs.minimize_objective(compute_loss, len(origin), step_count)
    for name, change in compute_changes(position).items():
        if families[name] in TRANSLATED_FAMILIES:
            moved[f"{name}.loc"] += change
        else:
            for key in moved.keys() & {f"{name}.loc", f"{name}.scale", f"{name}.width"}:
                moved[key] *= jnp.exp(change)
    return moved
