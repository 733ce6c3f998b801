"""Uses of sensors that have been identified (Roweis, section VI)."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import fft

from ppfusion.fusion.config import OUTPUT
from ppfusion.fusion.fitting import select_subset
from ppfusion.fusion.outputs import convert_scene
from ppfusion.fusion.problem import FusionProblem
from ppfusion.fusion.solver import FusionSolver
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.pipeline import build_fit
from ppfusion.preprocessing.observations import to_numeric_array
from ppfusion.results.fit import Fit

SENSOR_SITE_NAMES = "kernels", "response", "log_noise"
CONVENTION_NAMES = "gauge", "reference_gain"


def _get_problem(fit: Fit) -> FusionProblem:
    assert isinstance(fit.problem, FusionProblem)
    return fit.problem


def transform(fit: Fit, y: Any, channels: Any) -> Fit:
    """Implement `Fit.transform`: infer the signal in `y`, with the sensors of `fit` fixed."""
    fitted = _get_problem(fit)
    means = fit.site_means
    sensors = {name: means[name] for name in SENSOR_SITE_NAMES if name in means}
    conventions = {name: means[name] for name in CONVENTION_NAMES if name in means}
    problem = select_subset(replace(fitted.replace_data(y, channels), conditioned_sites=sensors), 0)
    solver = FusionSolver(problem.y, problem.options, SolverConfig())
    solution = solver.solve_signal(fitted.build_state(fit.site_means))
    means = sensors | solution.means | conventions
    return build_fit(problem, solution._replace(means=means), "ensemble", SolverConfig())


def _invert_reference(problem: FusionProblem, sites: Sites, sound: np.ndarray) -> np.ndarray:
    """Return the centred signal that the reference sensor's filter turns into `sound`."""
    kernel = problem.get_kernels(sites)[problem.preprocessing.reference] * sites["reference_gain"]
    size = fft.next_fast_len(2 * len(sound) + len(kernel), real=True)
    response = fft.rfft(np.roll(np.pad(kernel, (0, size - len(kernel))), -(len(kernel) // 2)))
    power = np.abs(response) ** 2
    inverse = response.conj() / (power + OUTPUT.reference_ridge * power.mean())
    return np.asarray(fft.irfft(inverse * fft.rfft(sound, size), size)[: len(sound)])


def simulate(fit: Fit, signal: Any, seed: int | None) -> xr.DataArray:
    """Implement `Fit.simulate`: return each channel's reading of `signal`, with noise if seeded."""
    problem, sites, dims = _get_problem(fit), fit.site_means, fit.mean["signal"].dims
    preprocessing = problem.preprocessing
    log_unit, colour_axis = preprocessing.log_radiance_unit, preprocessing.colour_axis
    values = to_numeric_array(signal, "The signal").astype(float)
    is_negative_radiance = log_unit is not None and values.min() < 0
    if values.ndim != len(dims) or not np.isfinite(values).all() or is_negative_radiance:
        raise ValueError(
            f"The signal must be finite, with axes {dims}; radiance cannot be negative."
        )
    if log_unit is not None:
        values = np.log(np.maximum(values, 1e-300)) - log_unit
    planes = values[None] if colour_axis is None else np.moveaxis(values, colour_axis - 1, 0)
    offset, scale = sites["gauge"]
    scene = offset + scale * planes
    if preprocessing.reference is not None:
        scene = offset + _invert_reference(problem, sites, values)[None]
    rows = [problem.predict_sensor(sites, index, scene) for index in range(len(problem.y))]
    if seed is not None:
        rng = np.random.default_rng(seed)
        for sensor in range(len(rows)):
            drive = problem.predict_sensor(sites, sensor, scene, is_linear=True)
            noise_sites = {"log_noise": sites["log_noise"][[sensor % len(sites["log_noise"])]]}
            noise_sd = problem.evaluate_noise(noise_sites, drive[None], [sensor])[0]
            rows[sensor] += noise_sd * rng.standard_normal(drive.shape, np.float32)
    return problem.label_readings(rows)


def process_block(fit: Fit, block: np.ndarray, predict: bool) -> np.ndarray:
    """Return the (1, *grid) signal of a (channel, *grid) `block`, or else its prediction."""
    problem = _get_problem(fit).replace_block(block)
    scene = problem.merge_frames(fit.site_means)["scene"]
    if predict:
        return problem.predict(fit.site_means | {"scene": scene})
    return convert_scene(problem, fit.site_means, scene, fit.site_means["gauge"])[None]


def compute_reach(fit: Fit) -> np.ndarray:
    """Return the kernel size plus the largest shift, along each spatial axis."""
    return np.asarray(fit.mean["kernels"].shape[1:] + _get_problem(fit).compute_max_shift())
