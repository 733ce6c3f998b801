"""The fit of the room program, and its score against short filters."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppfusion.choices import Choice
from ppfusion.fusion.config import FusionPreprocessing
from ppfusion.fusion.room.config import ROOM, RoomOptions
from ppfusion.fusion.room.coupling import compute_covariance, get_variances, has_steady_interference
from ppfusion.fusion.room.problem import RoomProblem
from ppfusion.fusion.room.solver import SENSOR_SITE_NAMES, RoomSolver, select_lag_count
from ppfusion.fusion.room.spectrogram import FrameTransform, Spectrogram
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.preprocessing.observations import Observations


class ShortFilterComparison(NamedTuple):
    """What short filters must reach, and whether it is clear without a fit that they cannot."""

    cell_elbo: float
    """The room program's ELBO for each standardized reading."""
    is_excluded: bool


def _bound_white_noise_fit(readings: np.ndarray) -> float:
    """Return the log likelihood for each reading of any linear filters, under white noise.

    It is a factor analysis at each frequency, with one noise level for each sensor.
    """
    covariance = compute_covariance(readings, np.ones_like(readings[:, 0], np.float32))
    variances = get_variances(covariance)[..., 0]
    noise = variances.mean(0) / 10
    for _ in range(ROOM.factor_iteration_count):
        values, vectors = np.linalg.eigh(covariance / np.sqrt(np.outer(noise, noise)))
        power = np.maximum(values[:, -1:], 1)
        cost = np.log(np.pi * noise) + variances / noise
        cost += (np.log(power) - power + 1) / len(noise)
        explained = noise * (power - 1) * np.abs(vectors[..., -1]) ** 2
        noise = np.maximum((variances - explained).mean(0), 1e-9)
    return float(-cost.mean() - np.log(2)) / 2


def _compute_distortion(prediction: np.ndarray, track: np.ndarray) -> float:
    """Return the fraction of a linear prediction's squared error that a cubic curve removes."""
    errors = [
        np.var(
            track
            - np.polynomial.Polynomial.fit(prediction, track, degree, full=True)[0](prediction)
        )
        for degree in (1, 3)
    ]
    return float(1 - errors[1] / (errors[0] + 1e-20))


class RoomResult(NamedTuple):
    """A problem and its solution."""

    problem: RoomProblem
    solution: Solution
    choices: tuple[Choice, ...] = ()

    def compare_short_filters(self, other: FusionPreprocessing) -> ShortFilterComparison:
        """Return the figures by which to compare short filters on the windows of `other`."""
        problem, terms = self.problem, self.solution.terms
        # Frames at the ends are cut off or lack the past that predicts echoes, and are not scored.
        ((start, stop),), hop = other.window, problem.frame_transform.hop
        lead_count = problem.options.num_lags + 2 * ROOM.overlap
        window = ((max(start - hop * lead_count, 0), stop),)
        y = problem.replace_preprocessing(window=window, extra_windows=other.extra_windows).y
        solver, frames = (
            problem.solve_signal(self.solution.means, y),
            slice(lead_count, -ROOM.overlap),
        )
        cell_count = max(int(np.isfinite(y[:, :, frames]).sum()), 1)
        cell_elbo = sum(solver.compute_signal_terms(frames).values()) / cell_count
        sensor_terms = sum(terms[name] for name in SENSOR_SITE_NAMES)
        cell_elbo += sensor_terms / np.isfinite(problem.y).sum() - np.log(2) / 2
        linear_bound = _bound_white_noise_fit(solver.readings[..., frames])
        linear_bound += solver.compute_modulation_gain() / max(solver.cell_count, 1)
        if not solver.is_complete[frames].all():
            linear_bound = np.inf
        spectra = np.array([solver.readings - solver.compute_residuals(), solver.readings])
        sample_count = problem.frame_transform.hop * (y.shape[2] - ROOM.overlap)
        tracks = problem.frame_transform.compute_samples(spectra.swapaxes(1, 2), sample_count)
        distortion = np.mean([_compute_distortion(*pair) for pair in zip(*tracks)])
        is_excluded = (
            distortion < ROOM.max_distortion and linear_bound < cell_elbo - ROOM.short_filter_margin
        )
        return ShortFilterComparison(float(cell_elbo - ROOM.short_filter_margin), bool(is_excluded))


def compute_min_length(sample_rate: float | None) -> int:
    """Return the fewest samples to which the room program can be fitted."""
    return ROOM.min_frame_count * FrameTransform.from_sample_rate(sample_rate).hop


def _fit_free_responses(y: Spectrogram, options: RoomOptions) -> RoomSolver:
    solver = RoomSolver(y, options)
    solver.initialize_sensors()
    solver.fit_free_responses()
    return solver


def _select_noise(independent: RoomSolver, y: Spectrogram) -> tuple[RoomSolver, Choice]:
    """Fit coupled noise too, and return the solver that the ELBO prefers."""
    coupled = _fit_free_responses(y, replace(independent.options, couples_noise=True))
    elbos = [sum(solver.compute_signal_terms().values()) for solver in (coupled, independent)]
    frequency_count, sensor_count, *_ = y.shape
    cost = ROOM.coupling_cost * frequency_count * sensor_count * (sensor_count - 1)
    lead = elbos[0] - elbos[1] - cost - ROOM.coupling_margin * coupled.cell_count
    options = ("shared", "independent") if lead > 0 else ("independent", "shared")
    return coupled if lead > 0 else independent, Choice("noise", *options, abs(lead), "noise")


def fit_room(
    observations: Observations,
    preprocessing: FusionPreprocessing,
    solver_config: SolverConfig,
    allows_coupling: bool,
) -> RoomResult:
    """Fit the room program. If `preprocessing.reference` is None, the clearest sensor is used."""
    frame_length = FrameTransform.from_sample_rate(preprocessing.sample_rate).length
    problem = RoomProblem(observations, RoomOptions(), preprocessing)
    problem = problem.replace_preprocessing(frame_length=frame_length).select_window()
    lag_count = select_lag_count(*problem.y.shape[1:3])
    solver = _fit_free_responses(problem.y, RoomOptions(num_lags=lag_count))
    choices: tuple[Choice, ...] = ()
    if allows_coupling and has_steady_interference(solver.readings[..., solver.is_complete]):
        solver, choice = _select_noise(solver, problem.y)
        choices = (choice,)
    reference = preprocessing.reference
    if reference is None:
        reference = problem.select_reference(solver.compute_signal_ratios())
    solution = solver.fit_reference(reference, solver_config)
    problem = problem.replace_settings(options=solver.options)
    return RoomResult(problem.replace_preprocessing(reference=reference), solution, choices)
