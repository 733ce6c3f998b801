"""Continues the fit of a window on all of the chunked data, by Newton steps on the sensors.

Workers infer the signal tile by tile. They return the ELBO's gradient in the sensors' parameters,
and its curvature with the signal eliminated, since the signal can undo most of any change to them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from ppfusion.chunked.blocks import Block, BlockSet, Sums, add_sums
from ppfusion.chunked.passes import replace_solution, run_passes
from ppfusion.compilation.programs import compile_program
from ppfusion.fusion import updates
from ppfusion.fusion.config import MERGE, SWEEP
from ppfusion.fusion.merge import merge_readings
from ppfusion.fusion.newton import NewtonSystem, SensorJacobian, Unknowns
from ppfusion.fusion.pixels import PixelMerger
from ppfusion.fusion.problem import FusionProblem
from ppfusion.fusion.solver import FusionSolver
from ppfusion.fusion.state import FusionData, FusionState
from ppfusion.guide import make_factor
from ppfusion.inference.coordinate_ascent import SolverConfig, SweepResult, enable_high_precision
from ppfusion.inference.solution import Solution
from ppfusion.preprocessing.tiling import TILE_CELL_COUNT, generate_tiles
from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class FusionPassConfig:
    """Tuned values of the passes."""

    cg_iteration_count: int = 4
    """For the signal's response to one parameter. The curvature's error is of second order."""
    prior_curvature_factor: float = 6.0
    """The cepstrum's step corrects the signal's scale too, so the sensors' step must not."""
    damping: float = 1e-6
    """Relative to the curvature's diagonal. It bounds the step in a nearly straight curve."""
    max_jacobian_size: int = 2**24
    """Parameters times cells of a tile, which bounds a worker's memory."""
    pointwise_pixel_count: int = 2**12
    """Without filters, a tile of this size stays in the processor's cache."""


CONFIG = FusionPassConfig()


@compile_program()
def _step_signal(data: FusionData, state: FusionState) -> FusionState:
    """Return `state` after a Newton step from the signal's mode towards the ELBO's optimum."""
    linearization, covariance = updates.linearize_model(data, state)
    system = NewtonSystem(data, state, linearization, covariance)

    def compute_elbo(signal: Array) -> Any:
        terms = updates.compute_cell_terms(data, state._replace(signal=signal), covariance)
        return sum(terms.values())

    gradient = system.whiten_gradient(jax.grad(compute_elbo)(state.signal))
    step, _ = system.solve_step(gradient, MERGE.cg_max_iterations, MERGE.cg_tolerance)
    # No line search follows, so the step stays within the posterior's spread.
    limit = covariance.scale * jnp.linalg.norm(data.grid.ifft(covariance.gain).ravel())
    log_scale = (jnp.log(covariance.scale) + state.log_scale) / 2
    return state._replace(signal=state.signal + step.clip(-limit, limit), log_scale=log_scale)


def _sum_reduced_gram(
    system: NewtonSystem, jacobian: SensorJacobian, shape: tuple[int, ...], counted: Array
) -> Float[Array, "parameter parameter"]:
    """Return the Gram matrix of what the signal cannot undo of each parameter's effect."""
    data, weight = system.data, system.linearization.weight
    columns = jacobian.map_sensors(jnp.multiply, weight**0.5)
    sensor_rows = jnp.arange(len(columns))[:, None] % shape[0]  # A camera's frames share one row.

    def apply_curvature(whitened: Unknowns) -> Unknowns:
        return system.apply_adjoint(system.apply_forward(whitened))

    def compute_remainder(index: Array) -> Array:
        row, parameter = jnp.divmod(index, shape[1])
        change = ((sensor_rows == row) * columns[:, parameter]).reshape(weight.shape)
        whitened = system.apply_adjoint([change, jnp.zeros_like(counted)])
        if data.has_filters:
            whitened = cg(apply_curvature, whitened, maxiter=CONFIG.cg_iteration_count)[0]
        fitted, innovations = system.apply_forward(whitened)
        innovations *= CONFIG.prior_curvature_factor**0.5
        return jnp.append(counted[data.frame] * (fitted - change), counted * innovations)

    rows = lax.map(compute_remainder, jnp.arange(math.prod(shape)))
    gram: Array = jnp.matmul(rows, rows.T, preferred_element_type=jnp.float64)
    return gram


@compile_program()
def _sum_tile(data: FusionData, state: FusionState, counted: Array) -> Sums:
    """Return the sufficient statistics of the cells at which the signal is `counted`."""
    linearization, covariance = updates.linearize_model(data, state)
    system = NewtonSystem(data, state, linearization, covariance)
    jacobian = SensorJacobian.from_state(data, state, linearization)
    data = replace(data, observed=data.observed * counted[data.frame])

    def compute_elbo(means: Any) -> tuple[Any, updates.Terms]:
        moved = updates.replace_means(state, means)
        terms = updates.compute_cell_terms(data, moved, covariance, counted)
        return sum(terms.values()), terms

    gradients, terms = jax.grad(compute_elbo, has_aux=True)(state[:4])
    gradient = updates.join_gradients(gradients, len(jacobian.patches))
    is_uncensored = data.observed * (data.censoring == 0)
    return {
        **terms,
        **updates.sum_curvatures(data, state, linearization.drive, jacobian),
        "gradient": gradient,
        "noise_gradient": gradients[3],
        "gram": _sum_reduced_gram(system, jacobian, gradient.shape, counted),
        "spectra": updates.sum_spectra(data.grid, state, covariance, counted),
        "counted_fraction": counted.mean(),
        "uncensored_count": is_uncensored.reshape(len(data.y), -1).sum(1),
    }


type InferredTile = tuple[FusionData, FusionState, np.ndarray]
"""A tile's data, its state, and 1 where its signal is counted."""


def _infer_pointwise_tiles(
    block: Block, problem: FusionProblem, sensors: FusionState
) -> Iterator[InferredTile]:
    core_index: tuple[Any, ...] = (..., *block.core)
    frames, dtype = problem.frames[core_index], sensors.response.dtype
    frames = frames.reshape(*frames.shape[:2], -1)
    size, count = CONFIG.pointwise_pixel_count, frames.shape[2]
    frames = np.pad(frames, [(0, 0), (0, 0), (0, -count % size)], constant_values=np.nan)
    signal, sd, _ = PixelMerger(frames, problem.options, sensors).merge_pixels()
    for start in range(0, count, size):
        y, mean, scale = (values[..., start : start + size] for values in (frames, signal, sd))
        state = sensors._replace(signal=mean, log_scale=np.log(scale)).to_initial_state(dtype)
        counted = np.isfinite(y).any(0).astype(dtype)
        yield FusionData.from_options(y, problem.options, dtype), state, counted


def _infer_filtered_tiles(
    block: Block, problem: FusionProblem, sensors: FusionState, cell_count: int
) -> Iterator[InferredTile]:
    options, space, dtype = problem.options, problem.frames.shape[2:], sensors.response.dtype
    frames = problem.frames[:, 0] if problem.preprocessing.colour_axis is None else problem.frames
    halo = MERGE.image_halo if len(space) > 1 else MERGE.sound_halo
    halos, is_core = [size + halo for size in options.kernel_shape], block.create_core_mask(space)
    margins, fraction = [(0, 0)] * len(space), cell_count / TILE_CELL_COUNT
    for read, keep, write in generate_tiles(space, halos, margins, fraction, is_exact=True):
        if is_core[write].any() and not np.isnan(frames[write]).all():
            data = FusionData.from_options(frames[read], options, dtype)
            state = merge_readings(data, sensors).state
            counted = np.zeros_like(state.signal)
            counted[keep] = is_core[write]
            yield data, state, counted


def _sum_block(block: Block, problem: FusionProblem, sensors: FusionState, cell_count: int) -> Sums:
    """Return the sufficient statistics of `block`. A filtered tile has `cell_count` cells."""
    problem = problem.replace_block(block.values)
    if problem.options.kernel_shape:
        tiles = _infer_filtered_tiles(block, problem, sensors, cell_count)
    else:
        tiles = _infer_pointwise_tiles(block, problem, sensors)

    def sum_tile(data: FusionData, state: FusionState, counted: Any) -> Any:
        with enable_high_precision():
            return jax.device_get(_sum_tile(data, _step_signal(data, state), counted))

    return add_sums(sum_tile(*tile) for tile in tiles)


@compile_program()
def _update_sensors(data: FusionData, sensors: FusionState, sums: Sums) -> SweepResult:
    """Return the next sensors, with the ELBO and the factors of `sensors`."""
    terms = {name: sums[name] for name in ("likelihood", "signal")}
    terms |= updates.compute_prior_terms(data, sensors)
    variances, terms = updates.fit_sensor_variances(data, sensors, sums, terms)

    def compute_log_prior(means: Any) -> Any:
        moved = updates.replace_means(sensors, means)
        return sum(updates.compute_prior_terms(data, moved).values())

    prior_gradients, tap_count = jax.grad(compute_log_prior)(sensors[:4]), sums["kernels"].shape[1]
    gradient = sums["gradient"] + updates.join_gradients(prior_gradients, tap_count)
    root = block_diag(
        np.eye(tap_count) / data.kernel_sd, updates.compute_prior_roots(data)["response"]
    )
    gram = sums["gram"] + CONFIG.damping * jnp.diag(sums["gram"].diagonal())
    gram += jnp.kron(jnp.eye(len(gradient)), root.T @ root)
    step = jnp.linalg.solve(gram, gradient.ravel()).reshape(gradient.shape)
    noise_gradient = sums["noise_gradient"] + prior_gradients[3]
    noise_step = updates.solve_noise_step(data, sums["noise_gram"], noise_gradient)
    updated = updates.apply_steps(data, sensors, (sensors.signal, step, noise_step))
    lags = sums["spectra"] / sums["counted_fraction"]
    cepstrum = sensors.cepstrum + updates.compute_cepstrum_step(data.grid, lags)
    updated = jax.tree.map(
        lambda new, old: new.astype(old.dtype), updated._replace(cepstrum=cepstrum), sensors
    )
    return SweepResult(updated, terms, (sensors, variances))


def continue_fit(start: Fit, blocks: BlockSet) -> Fit:
    """Return the fit of the window under the sensors and the spectrum that suit all `blocks`."""
    problem = cast(FusionProblem, start.problem)
    if problem.covers_grid and start.observed.size == blocks.y.size:
        return start
    solver = FusionSolver(problem.y, problem.options, SolverConfig())
    sensors = problem.build_state(start.site_means)._replace(signal=0, log_scale=0, log_envelope=0)
    jacobian_size = (sensors.kernels.size + sensors.response.size) * problem.y.size
    cell_count = math.prod(solver.data.spatial_shape)
    cell_count = min(cell_count, cell_count * CONFIG.max_jacobian_size // jacobian_size)
    log_scales = np.log(problem.preprocessing.channel_scales[problem.active_channels])

    def run_pass(current: FusionState) -> SweepResult:
        sums = blocks.sum_blocks(_sum_block, problem, current, cell_count)
        sums["likelihood"] = sums["likelihood"] - sums["uncensored_count"] @ log_scales
        with enable_high_precision():
            sweep: SweepResult = jax.device_get(_update_sensors(solver.data, current, sums))
        return sweep

    tolerance = SWEEP.tolerance if problem.options.kernel_shape else SWEEP.pointwise_tolerance
    result = run_passes(run_pass, sensors.to_initial_state(solver.dtype), tolerance * blocks.y.size)
    sensors, variances = result.last_sweep.factors
    solution = solver.solve_signal(sensors)
    posterior, means = solution.posterior, dict(solution.means)
    for name, variance in variances.items():
        means[name] = getattr(sensors, name).astype(np.float32)
        posterior |= make_factor(name, "normal", loc=means[name], scale=variance**0.5)
    means = problem.complete_means(means)
    solution = Solution.from_result(result, posterior, means, np.zeros(0))
    return replace_solution(start, solution, blocks.y.size / problem.y.size)
