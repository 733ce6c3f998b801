"""Uses of microphones that have been identified in a room."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.fusion.room.config import ROOM
from ppfusion.fusion.room.problem import RoomProblem
from ppfusion.fusion.room.solver import SENSOR_SITE_NAMES
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.models.room import to_complex, to_pairs
from ppfusion.pipeline import build_fit
from ppfusion.preprocessing.observations import to_numeric_array
from ppfusion.results.fit import Fit


def _get_problem(fit: Fit) -> RoomProblem:
    assert isinstance(fit.problem, RoomProblem)
    return fit.problem


def transform(fit: Fit, y: Any, channels: Any) -> Fit:
    """Implement `Fit.transform`: infer the signal in `y`, with the sensors of `fit` fixed."""
    sensors = {name: fit.site_means[name] for name in SENSOR_SITE_NAMES}
    problem = _get_problem(fit).replace_data(y, channels)
    problem = replace(problem, conditioned_sites=sensors).select_window()
    solver = problem.solve_signal(fit.site_means, problem.y)
    (posterior, means), terms = solver.build_signal_factor(), solver.compute_signal_terms()
    trace = np.array([sum(terms.values())])
    solution = Solution(posterior, sensors | means, terms, trace, True, np.zeros(0))
    return build_fit(problem, solution, "ensemble", SolverConfig())


def simulate(fit: Fit, signal: Any, seed: int | None) -> xr.DataArray:
    """Implement `Fit.simulate`: return each channel's reading of `signal`, without late echoes."""
    problem = _get_problem(fit)
    frame_transform, sensor_count = problem.frame_transform, len(problem.active_channels)
    values = to_numeric_array(signal, "The signal").astype(float)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ValueError(f"The signal must be finite, with axes {fit.mean['signal'].dims}.")
    spectra = frame_transform.compute_spectra(values / problem.reference_scale)
    y = np.full((len(spectra), sensor_count, spectra.shape[1], 2), np.nan, np.float32)
    rows = problem.predict_tracks(fit.site_means | {"signal": to_pairs(spectra)}, y, len(values))
    if seed is not None:
        white_noise = np.random.default_rng(seed).standard_normal(rows.shape, np.float32)
        noise = frame_transform.compute_spectra(white_noise).transpose(1, 0, 2)
        noise *= fit.site_means["noise_precision"] ** -0.5
        if problem.options.couples_noise:
            noise = np.linalg.inv(to_complex(fit.site_means["noise_whitening"])) @ noise
        rows += frame_transform.compute_samples(noise.transpose(1, 0, 2), len(values))
    return problem.label_readings(rows[:, None])


def process_block(fit: Fit, block: np.ndarray, predict: bool) -> np.ndarray:
    """Return the (1, sample) signal of a (channel, sample) `block`, or else its prediction."""
    problem = _get_problem(fit).replace_block(block)
    if predict:
        return problem.predict_blocks(fit.site_means)
    return problem.reference_scale * problem.merge_tracks(fit.site_means)[None].astype(float)


def compute_reach(fit: Fit) -> np.ndarray:
    """Return the number of samples on which one sample of the signal mostly depends."""
    problem = _get_problem(fit)
    halo = ROOM.halo_frame_count * problem.frame_transform.hop
    return np.asarray(halo + problem.compute_max_shift())
