"""The default optimizer of SVI: Adam, with each step measured in posterior standard deviations.

It therefore behaves alike in any units. An entry that keeps moving one way lengthens its step in
proportion to the distance covered, so an optimum that is thousands of standard deviations away is
reached in hundreds of steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.example_libraries.optimizers import Optimizer
from numpyro.distributions import constraints

from ppfusion.guide import Posterior, ProgramGuide
from ppfusion.inference.elbo import Values, is_tilted


@dataclass(frozen=True)
class OptimizerConfig:
    """Tuned values of the optimizer."""

    momentum: float = 0.9
    """Averages the gradient over about ten pairs of draws."""
    anchor_rate: float = 0.05
    """The distance covered is measured from an average over about 20 steps."""
    acceleration: float = 0.15
    """The fraction of that distance that is added to the step's unit."""
    max_acceleration_unit: float = 0.2
    """The limit of that addition for a constrained value, which an overshoot can saturate."""
    log_scale_unit: float = 0.2
    """A factor's standard deviation changes by up to this fraction, times the step size."""
    max_param_unit: float = 0.1
    """Other parameters use their inverse gradient as the unit, up to this."""
    gradient_floor: float = 0.1
    """Smaller gradients, in nats per standard deviation, give proportionally smaller steps."""
    tilted_scale_floor: float = 1.0
    """The same for a tilted factor's scale, which an entry near zero barely constrains."""
    max_log_param: float = 40.0
    """Keeps a positive parameter finite, such as the rate of a piece that fits exact zeros."""
    max_gradient: float = 1e15
    """Keeps the squared gradient finite in float32."""


CONFIG = OptimizerConfig()


class Moments(NamedTuple):
    """The optimizer's running averages for one parameter."""

    gradient: Array
    squared_gradient: Array
    anchor: Array
    """The average of the recent iterates."""
    invalid_count: Array
    """The number of steps in which some entry's gradient was not finite."""


class OptimizerState(NamedTuple):
    """The state of `create_optimizer`. A caller sets the last three fields between steps."""

    params: Values
    """Unconstrained."""
    moments: dict[str, Moments]
    variance_weight: Array
    """The total weight in `squared_gradient`, which corrects its bias."""
    step_size: Array
    variance_rate: Array
    """The weight of each step in `squared_gradient`."""
    is_free: Values
    """For each parameter, 1 if it is optimized and 0 if it is held."""


def _compute_unit(
    template: Posterior, params: Values, name: str, gradient_size: Array
) -> tuple[Array, Array, Array | float]:
    """Return a parameter's unit of step, its gradient floor, and the limit of its acceleration."""
    site, _, argument = name.rpartition(".")
    family = None if isinstance(template, ProgramGuide) else dict(template.sites).get(site)
    limit = CONFIG.max_acceleration_unit
    if family is not None and name not in template.supports:
        if argument == "loc" and f"{site}.scale" in params:
            sd = jnp.exp(params[f"{site}.scale"])
            return sd, CONFIG.gradient_floor / sd, limit if family == "mapped" else jnp.inf
        if argument == "scale":
            floor = CONFIG.tilted_scale_floor if is_tilted(family) else CONFIG.gradient_floor
            return jnp.asarray(CONFIG.log_scale_unit), jnp.asarray(floor), 0.0
    unit = jnp.minimum(CONFIG.max_param_unit, 1 / gradient_size)
    return unit, jnp.asarray(1e-20), limit + CONFIG.max_param_unit * jnp.abs(params[name])


def create_optimizer(template: Posterior) -> Any:
    """Return the optimizer for guides with the sites and families of `template`."""

    def initialize_state(params: Values) -> OptimizerState:
        moments = {
            name: Moments(jnp.zeros_like(value), jnp.zeros_like(value), value, jnp.int32(0))
            for name, value in params.items()
        }
        is_free = {name: jnp.float32(1) for name in params}
        zero = jnp.float32(0)
        return OptimizerState(params, moments, zero, zero, zero, is_free)

    def update_state(_: Array, gradients: Values, state: OptimizerState) -> OptimizerState:
        rate = state.variance_rate
        weight = state.variance_weight + rate * (1 - state.variance_weight)
        params, moments = {}, {}
        for name, value in state.params.items():
            previous = state.moments[name]
            is_finite = jnp.isfinite(gradients[name])
            gradient = jnp.clip(gradients[name], -CONFIG.max_gradient, CONFIG.max_gradient)
            gradient = jnp.where(is_finite, gradient, 0)
            current = moments[name] = Moments(
                gradient + CONFIG.momentum * (previous.gradient - gradient),
                previous.squared_gradient + rate * (gradient**2 - previous.squared_gradient),
                previous.anchor + CONFIG.anchor_rate * (value - previous.anchor),
                previous.invalid_count + ~is_finite.all(),
            )
            gradient_size = jnp.sqrt(current.squared_gradient / weight)
            unit, floor, limit = _compute_unit(template, state.params, name, gradient_size)
            unit += jnp.minimum(CONFIG.acceleration * jnp.abs(value - current.anchor), limit)
            direction = jnp.clip(current.gradient / (gradient_size + floor), -1, 1)
            step = state.is_free[name] * state.step_size * unit * direction
            params[name] = (value - step).astype(value.dtype)
            if template.supports.get(name) is constraints.positive:
                params[name] = jnp.clip(params[name], -CONFIG.max_log_param, CONFIG.max_log_param)
        return state._replace(params=params, moments=moments, variance_weight=weight)

    def get_params(state: OptimizerState) -> Values:
        return state.params

    functions: Any = jax.jit(initialize_state), update_state, get_params
    return Optimizer(*functions)
