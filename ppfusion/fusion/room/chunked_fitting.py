"""Continues the fit of a room on all of the chunked data.

The kernels, the noise and the reverberation's gains are updated from sums over all frames. The
echoes' normal equations would be larger than a block, so the segments' own estimates are averaged
by their precision. The noise's coupling is that of the window.
"""

from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from ppfusion.chunked.blocks import Block, BlockSet, Sums, add_sums
from ppfusion.chunked.passes import replace_solution, run_passes
from ppfusion.fusion.room.config import ROOM
from ppfusion.fusion.room.kernels import KernelFactor
from ppfusion.fusion.room.problem import RoomProblem
from ppfusion.fusion.room.solver import TINY, RoomSolver
from ppfusion.fusion.room.spectrogram import Spectrogram
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import SweepResult
from ppfusion.models.room import NOISE_CONCENTRATION, to_pairs
from ppfusion.results.fit import Fit

GAIN_NAMES = "gain_errors", "gain_counts"
PRECISION_NAMES = "errors", "frame_counts"
KERNEL_NAMES = "response_precision", "response_linear_term", "response_curvatures"


class RoomSensors(NamedTuple):
    """What the passes update."""

    kernels: KernelFactor
    noise_precision: np.ndarray
    gains: np.ndarray
    echoes: np.ndarray
    echo_precision: np.ndarray


def _solve_signal(
    problem: RoomProblem, sites: Sites, sensors: RoomSensors, y: Spectrogram
) -> RoomSolver:
    """Return a solver that has fitted the signal in `y`, allowing for the sensors' variances."""
    changes = {
        "kernels": sensors.kernels.mean,
        "noise_precision": sensors.noise_precision,
        "reverberation_gains": sensors.gains,
        "echoes": sensors.echoes,
    }
    solver = problem.solve_signal(sites | changes, y)
    solver.load_kernels(sensors.kernels)
    solver.update_echo_variance(sensors.echo_precision)
    solver.update_signal()
    return solver


def _weigh_echoes(sums: Sums) -> np.ndarray:
    """Return one weight for each frequency, which broadcasts against the site `echoes`."""
    return np.asarray(sums["echo_precision"].sum((0, 2, 3), keepdims=True)[..., None])


def _sum_block(block: Block, problem: RoomProblem, sites: Sites, sensors: RoomSensors) -> Sums:
    """Return the sufficient statistics of the frames whose centres are in the block's core."""
    problem = problem.replace_block(block.values)
    transform, sample_count, (core,) = problem.frame_transform, block.values.shape[1], block.core

    def sum_segment(start: int, stop: int) -> Sums:
        halo = transform.hop * ROOM.halo_frame_count
        first = max(start - halo, 0)
        first += -(block.origin[0] + first) % transform.hop  # All blocks share one grid of frames.
        y = transform.compute_spectrogram(problem.tracks[:, first : stop + halo])
        centres = first + transform.compute_centres(y.shape[2])
        frames = slice(*np.searchsorted(centres.clip(0, sample_count - 1), [start, stop]))
        is_counted = np.zeros(len(centres), bool)
        is_counted[frames] = True
        solver = _solve_signal(problem, sites, sensors, y)
        sums: Sums = solver.compute_signal_terms(frames)
        sums["likelihood"] += problem.compute_log_jacobian(y[:, :, frames])
        is_observed = solver.is_observed
        solver.is_observed = is_observed & is_counted
        errors = solver.compute_noise_errors()
        sums.update(zip(GAIN_NAMES, solver.sum_gain_terms(errors)))
        sums.update(zip(PRECISION_NAMES, solver.sum_precision_terms(errors)))
        sums.update(zip(KERNEL_NAMES, solver.sum_kernel_terms()))
        sums |= {"echo_precision": solver.sum_echo_precision(), "count": is_counted.sum()}
        solver.is_observed = is_observed
        solver.update_echoes()
        return sums | {"echoes": _weigh_echoes(sums) * to_pairs(solver.echoes)}

    count = max(round((core.stop - core.start) / transform.hop / ROOM.window_frame_count), 1)
    edges = np.linspace(core.start, core.stop, count + 1, dtype=int)
    return add_sums(sum_segment(start, stop) for start, stop in pairwise(edges))


def _update_sensors(solver: RoomSolver, sums: Sums) -> RoomSensors:
    """Update the sensors of `solver`, and return them."""
    solver.update_precision(*(sums[name] for name in PRECISION_NAMES))
    solver.update_gains(*(sums[name] for name in GAIN_NAMES))
    precision, linear_term, curvatures = (sums[name] for name in KERNEL_NAMES)
    # The signal is rescaled so that the reference's free response is 1, which converges faster.
    factor = ((linear_term + TINY) / (precision + TINY))[:, [solver.options.reference]]
    power = np.abs(factor) ** 2
    solver.update_kernels(precision * power, linear_term * factor.conj(), curvatures * power)
    echoes = sums["echoes"] / (_weigh_echoes(sums) + TINY)
    arrays = solver.noise_precision, solver.gains, echoes, sums["echo_precision"]
    return RoomSensors(solver.kernels, *(np.asarray(values, np.float32) for values in arrays))


def continue_fit(start: Fit, blocks: BlockSet) -> Fit:
    """Return the fit of the window under the sensors that suit all `blocks`."""
    problem, params = cast(RoomProblem, start.problem), start.posterior.params
    if problem.covers_grid and start.observed.size == blocks.y.size:
        return start
    sites = {
        name: mean for name, mean in start.site_means.items() if name not in ("signal", "scene")
    }
    echo_precision = 0.5 * (params["echoes.scale"][..., 0] ** -2 - problem.options.echo_sd**-2)
    initial = RoomSensors(
        KernelFactor(sites["kernels"], params["kernels.scale"] ** 2, params["taps.sd"] ** 2),
        sites["noise_precision"],
        sites["reverberation_gains"],
        sites["echoes"],
        echo_precision,
    )

    def load_solver(sensors: RoomSensors, sums: Sums, y: Spectrogram) -> RoomSolver:
        solver = _solve_signal(problem, sites, sensors, y)
        solver.frame_count = int(sums["count"])
        solver.noise_shape = NOISE_CONCENTRATION + sums["frame_counts"]
        return solver

    def run_pass(sensors: RoomSensors) -> SweepResult:
        sums = blocks.sum_blocks(_sum_block, problem, sites, sensors)
        # The updates read only `sums`, so a few frames suffice.
        solver = load_solver(sensors, sums, problem.y[:, :, : ROOM.min_frame_count])
        terms: Sums = {name: float(sums[name]) for name in ("likelihood", "signal")}
        terms |= solver.compute_sensor_terms()
        terms["likelihood"] += terms.pop("noise_spread")
        return SweepResult(_update_sensors(solver, sums), terms, (sensors, sums))

    result = run_passes(run_pass, initial, ROOM.tolerance * ROOM.overlap * blocks.y.size)
    _, terms, (sensors, sums) = result.last_sweep
    solver = load_solver(sensors, sums, problem.y)
    solution = solver.build_solution(cast(Sums, terms), result.trace, result.converged)
    solution = solution._replace(means=problem.complete_means(solution.means))
    return replace_solution(start, solution, solver.frame_count / problem.y.shape[2])
