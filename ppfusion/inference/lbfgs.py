"""Limited-memory BFGS with one evaluation in each step, for use inside a compiled function."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

type Vector = Float[Array, " parameter"]

MEMORY_SIZE = 5
# A rejected step is retried at this fraction of its length.
BACKTRACKING_FACTOR = 0.25
# The first step, as a fraction of the gradient, for parameters whose curvature is about 1.
INITIAL_STEP_SIZE = 0.05
# The gain of a step is averaged over this many, since the first ones are short.
GAIN_WINDOW = 6


class _Memory(NamedTuple):
    """Pairs of a step s and the gradient's change y. A pair that is absent is 0."""

    pairs: Float[Array, "row parameter"]
    """Alternate rows are s and y. With a third axis, XLA would copy it in each step."""
    projections: Float[Array, "memory 2"]
    """The products of `pairs` with the current gradient."""
    cross_products: Float[Array, "memory memory"]
    """s_i . y_j, or 0 if pair i is newer than pair j."""
    change_products: Float[Array, "memory memory"]
    """y_i . y_j"""
    step_size: Array
    next_slot: Array


class _State(NamedTuple):
    position: Vector
    gradient: Vector
    step: Vector
    values: Float[Array, " window"]
    """The best value after each of the last evaluations, newest first."""
    memory: _Memory
    evaluation_count: Array


def _record_pair(
    memory: _Memory, step: Vector, change: Vector, gradient: Vector, is_accepted: Array
) -> _Memory:
    """Replace the oldest pair, by zeros unless the step `is_accepted` and has curvature."""
    curvature, squared_change, slot = step @ change, change @ change, memory.next_slot
    is_used = is_accepted & (curvature > 0)
    pairs = memory.pairs
    for row, vector in (2 * slot, step), (2 * slot + 1, change):
        pairs = lax.dynamic_update_index_in_dim(pairs, jnp.where(is_used, vector, 0), row, 0)
    projections = (pairs @ gradient).reshape(-1, 2)
    products = (projections - memory.projections).at[slot].set([curvature, squared_change])
    crosses, changes = jnp.where(is_used, products, 0).T
    return _Memory(
        pairs,
        projections,
        memory.cross_products.at[slot].set(0).at[:, slot].set(crosses),
        memory.change_products.at[slot].set(changes).at[:, slot].set(changes),
        jnp.where(is_used, curvature / squared_change, memory.step_size),
        (slot + is_used) % MEMORY_SIZE,
    )


def _compute_step(memory: _Memory, gradient: Vector) -> Vector:
    """Return the quasi-Newton step, by the compact form of Byrd, Nocedal and Schnabel (1994)."""
    curvatures = jnp.diag(memory.cross_products)
    inverse = jnp.linalg.inv(memory.cross_products + jnp.diag(curvatures == 0))
    by_step, by_change = memory.projections.T
    first = inverse @ by_step
    second = curvatures * first + memory.step_size * (memory.change_products @ first - by_change)
    weights = jnp.column_stack([inverse.T @ second, -memory.step_size * first])
    return -memory.step_size * gradient - weights.ravel() @ memory.pairs


def minimize_objective(
    objective: Callable[[Vector], Array],
    size: int,
    step_count: Array | int,
    tolerance: Array | float = 0.0,
) -> Vector:
    """Return the float32 position after at most `step_count` evaluations from 0.

    The value never rises, and the search ends when a step lowers it by less than `tolerance` on
    average. Unlike `optax.lbfgs`, it traces `objective` once and skips pairs of negative
    curvature, which an objective that is not convex produces.
    """

    def take_step(state: _State) -> _State:
        position = state.position + state.step
        value, gradient = jax.value_and_grad(objective)(position)
        is_accepted = value <= state.values[0]
        gradient = jnp.where(is_accepted, gradient, state.gradient)
        change = gradient - state.gradient
        memory = _record_pair(state.memory, state.step, change, gradient, is_accepted)
        retry = BACKTRACKING_FACTOR * state.step
        return _State(
            jnp.where(is_accepted, position, state.position),
            gradient,
            jnp.where(is_accepted, _compute_step(memory, gradient), retry),
            jnp.append(jnp.fmin(value, state.values[0]), state.values[:-1]),
            memory,
            state.evaluation_count + 1,
        )

    def should_continue(state: _State) -> Array:
        has_converged = state.values[-1] - state.values[0] < GAIN_WINDOW * tolerance
        return (state.evaluation_count < step_count) & ~has_converged

    shapes = (2 * MEMORY_SIZE, size), (MEMORY_SIZE, 2), *[(MEMORY_SIZE, MEMORY_SIZE)] * 2, size
    pairs, projections, crosses, changes, zeros = (jnp.zeros(s, jnp.float32) for s in shapes)
    memory = _Memory(
        pairs, projections, crosses, changes, jnp.float32(INITIAL_STEP_SIZE), jnp.int32(0)
    )
    values = jnp.full(GAIN_WINDOW + 1, jnp.inf, float)
    initial = _State(zeros, zeros, zeros, values, memory, jnp.int32(0))
    final: _State = lax.while_loop(should_continue, take_step, initial)
    return final.position
