"""The optimisation loop that every model shares: coordinate ascent with momentum.

A model supplies `sweep(data, state, damping_factor) -> SweepResult`. The *state* is the pytree of
means and log scales that a sweep starts from. It need not come from any distribution, so it can be
extrapolated; the sweep still ends on a proper posterior, and reports that posterior's exact ELBO.
A sweep that lowers the ELBO is rejected and the momentum restarts, so the ELBO never decreases.
Each further rejection doubles `damping_factor`, by which a sweep shortens its approximate steps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppfusion.compilation.programs import compile_program

type ArrayLeaf = Any
"""An array in a pytree: NumPy's on the host, and JAX's inside a sweep."""


@dataclass(frozen=True)
class AscentConfig:
    """Tuned values of the loop."""

    window_size: int = 10
    """The gain is averaged over this many sweeps, since momentum makes single gains uneven."""
    sweeps_per_call: int = 100
    """The compiled loop returns to Python this often, for progress bars and Ctrl-C."""
    early_stop_window_count: int = 10
    """A trial stops if this many more windows at its current gain would not reach `best_elbo`."""
    relative_tolerance: float = 1e-3
    """With this gain for each nat below `reference_elbo`, that gap is right to a few percent."""


ASCENT_CONFIG = AscentConfig()


class SolverConfig(NamedTuple):
    """The user's settings for any optimiser."""

    seed: int = 0
    max_sweeps: int = 3000
    progress: Callable[[int], object] | None = None
    """Called with the number of sweeps done since its last call."""


class SweepResult(NamedTuple):
    """The output of one update of every factor."""

    state: Any
    """The input of the next sweep."""
    terms: dict[str, Array]
    """The ELBO, term by term, in float64."""
    factors: Any
    """The parameters of the posterior factors, from which the model builds the guide."""


class OptimizationResult(NamedTuple):
    """The output of `maximize_elbo`."""

    last_sweep: SweepResult
    """The last sweep that was accepted."""
    trace: Float[np.ndarray, " sweep"]
    """The ELBO after each sweep."""
    converged: bool

    @property
    def elbo(self) -> float:
        """The final ELBO, in nats."""
        return float(self.trace[-1])


type Sweep = Callable[..., SweepResult]


class _LoopState(NamedTuple):
    last_sweep: SweepResult
    previous_state: Any
    accepted_count: ArrayLeaf
    """The number of consecutive accepted sweeps or, if negative, of rejected ones."""
    recent_elbos: ArrayLeaf
    """The latest values, newest last."""
    sweep_count: ArrayLeaf
    has_accepted: ArrayLeaf
    """Whether this call of `_run_iterations` accepted a sweep, without which it has no factors."""


@contextmanager
def enable_high_precision() -> Iterator[None]:
    """Allow float64 totals, and forbid a GPU to round the factors of a matrix product."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def _extrapolate_leaf(current: Array, previous: Array, momentum: Array) -> Array:
    if not jnp.issubdtype(current.dtype, jnp.floating):
        return current
    return current + momentum.astype(current.dtype) * (current - previous)


def _compute_mean_gain(elbos: ArrayLeaf, window_size: int) -> ArrayLeaf:
    """Return the ELBO's increase per sweep over the last `window_size` sweeps."""
    return (elbos[-1] - elbos[-1 - window_size]) / window_size


def _has_converged(elbos: ArrayLeaf, tolerance: Any, reference_elbo: Any, window_size: Any) -> Any:
    gain = _compute_mean_gain(elbos, window_size)
    gap = reference_elbo - elbos[-1]
    return (gain < tolerance) | (gain < ASCENT_CONFIG.relative_tolerance * gap)


def _initialize_loop(state: Any) -> _LoopState:
    state = jax.tree.map(np.asarray, state)
    return _LoopState(
        last_sweep=SweepResult(state, {}, None),
        previous_state=state,
        accepted_count=np.int32(0),
        recent_elbos=np.full(ASCENT_CONFIG.sweeps_per_call, -np.inf),
        sweep_count=np.int32(0),
        has_accepted=np.False_,
    )


@compile_program("sweep")
def _run_iterations(
    sweep: Sweep,
    data: Any,
    initial_loop: _LoopState,
    sweep_limit: int,
    tolerance: float,
    best_elbo: float,
    reference_elbo: float,
    window_size: int,
) -> _LoopState:
    """Sweep until a stopping rule holds, or the total number of sweeps is `sweep_limit`."""
    horizon = ASCENT_CONFIG.early_stop_window_count * ASCENT_CONFIG.window_size
    # Under `jit`, the loop and the shapes of its result share one slow trace.
    run_sweep = jax.jit(partial(sweep))
    initial_state = initial_loop.last_sweep.state
    shapes = run_sweep.eval_shape(data, initial_state, jnp.ones((), jnp.float64))
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def should_continue(loop: _LoopState) -> Array:
        gain = _compute_mean_gain(loop.recent_elbos, window_size)
        should_stop = _has_converged(loop.recent_elbos, tolerance, reference_elbo, window_size)
        should_stop |= loop.recent_elbos[-1] + horizon * gain < best_elbo
        return jnp.logical_and(loop.sweep_count < sweep_limit, ~should_stop)

    def take_step(loop: _LoopState) -> _LoopState:
        count = loop.accepted_count
        momentum = jnp.maximum(count - 1, 0) / (jnp.abs(count) + 2)
        extrapolate = partial(_extrapolate_leaf, momentum=momentum)
        state = jax.tree.map(extrapolate, loop.last_sweep.state, loop.previous_state)
        damping_factor = jnp.float64(2) ** jnp.maximum(-count - 1, 0)
        proposal = run_sweep(data, state, damping_factor)
        elbo = sum(proposal.terms.values())
        is_accepted = elbo >= loop.recent_elbos[-1]
        elbo = jnp.where(is_accepted, elbo, loop.recent_elbos[-1])
        return _LoopState(
            last_sweep=lax.cond(is_accepted, lambda: proposal, lambda: loop.last_sweep),
            previous_state=loop.last_sweep.state,
            accepted_count=jnp.where(
                is_accepted, jnp.maximum(count, 0) + 1, jnp.minimum(count, 0) - 1
            ),
            recent_elbos=jnp.append(loop.recent_elbos[1:], elbo),
            sweep_count=loop.sweep_count + 1,
            has_accepted=loop.has_accepted | is_accepted,
        )

    last_sweep = zeros._replace(state=initial_state)
    return lax.while_loop(should_continue, take_step, initial_loop._replace(last_sweep=last_sweep))


def maximize_elbo(
    sweep: Sweep,
    data: Any,
    state: Any,
    solver_config: SolverConfig,
    tolerance: float,
    best_elbo: float = -np.inf,
    reference_elbo: float = -np.inf,
    window_size: int = ASCENT_CONFIG.window_size,
) -> OptimizationResult:
    """Repeat `sweep` until the ELBO converges.

    Args:
        sweep: The model's update. It is a static argument, so pass a module-level function.
        data: The pytree that `sweep` takes as its first argument.
        state: The initial state.
        solver_config: The limit on sweeps, and the progress callback.
        tolerance: The gain, in nats per sweep, below which the ELBO has converged.
        best_elbo: Stop early if the current gain is too small to reach this value.
        reference_elbo: That of a better model. A fit far below it needs less precision.
        window_size: The number of sweeps over which the gain is averaged.

    Returns:
        The last accepted sweep as NumPy arrays, and the ELBO after each sweep.
    """
    sweeps_per_call = ASCENT_CONFIG.sweeps_per_call
    trace: list[float] = []
    limits = float(tolerance), float(best_elbo), float(reference_elbo), window_size
    with enable_high_precision():
        loop = _initialize_loop(state)
        while True:
            sweep_limit = min(len(trace) + sweeps_per_call, solver_config.max_sweeps)
            loop = _run_iterations(sweep, data, loop, sweep_limit, *limits)
            if loop.has_accepted or not trace:
                last_sweep = loop.last_sweep
            new_sweep_count = int(loop.sweep_count) - len(trace)
            recent_elbos = np.array(loop.recent_elbos)
            trace.extend(recent_elbos[sweeps_per_call - new_sweep_count :])
            if solver_config.progress:
                solver_config.progress(new_sweep_count)
            if len(trace) < sweep_limit or len(trace) == solver_config.max_sweeps:
                break
            loop = loop._replace(
                last_sweep=SweepResult(last_sweep.state, {}, None), has_accepted=np.False_
            )
    converged = bool(
        np.isfinite(recent_elbos[-1])
        and _has_converged(recent_elbos, tolerance, reference_elbo, window_size)
    )
    return OptimizationResult(jax.tree.map(np.asarray, last_sweep), np.array(trace), converged)
