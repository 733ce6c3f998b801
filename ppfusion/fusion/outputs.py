"""The conversion of the fusion program's sites to the user's axes, units and conventions.

The signal has mean 0 and variance 1. If exposure times are known it is radiance instead, and
radiance x time is 1 at the middle reading. With a reference, it is that sensor's drive.

A *gauge* is the (offset, scale) that converts the
user's signal, or log radiance, to the program's.
"""

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.fusion.channels import Scene
from ppfusion.fusion.config import OUTPUT
from ppfusion.fusion.sensors import SensorProblem
from ppfusion.guide import Sites
from ppfusion.results.problem import Variables

type Gauge = Float[np.ndarray, " 2"]


def get_drive_levels(problem: SensorProblem) -> Float[np.ndarray, " drive"]:
    """Return the drives at which response curves are reported."""
    limit = OUTPUT.max_drive if problem.options.log_exposures is None else 2 * OUTPUT.max_drive
    return np.linspace(-limit, limit, OUTPUT.drive_count)


def choose_sign(problem: SensorProblem, sites: Sites) -> float:
    """Return 1 if the sensors on the whole rise with the signal, else -1. Edge filters cancel."""
    if problem.options.log_exposures is not None:
        return 1.0
    signal = sites["signal"] - sites["signal"].mean()
    interior = [slice(size // 2, -(size // 2) or None) for size in problem.options.kernel_shape]
    drives = problem.compute_drives(sites | {"signal": signal})
    signal = signal[tuple(map(slice, drives.shape[1:]))]
    total = 0.0
    for drive in drives:
        correlation = scipy.signal.correlate(drive, signal[(..., *interior)], "valid")
        correlation = correlation / (np.linalg.norm(drive) + 1e-30)
        total += correlation.max() + correlation.min()
    return 1.0 if total >= 0 else -1.0


def compute_gauge(problem: SensorProblem, sites: Sites, sign: float) -> Gauge:
    """Return the gauge of `sites`, with a scale of the given `sign`."""
    if problem.preprocessing.log_radiance_unit is not None:
        drives = problem.curve.max_drive * np.linspace(-1, 1, 1001)
        curve = problem.evaluate_curves(sites, drives[None])[0]
        return np.array([np.interp(problem.preprocessing.middle_reading, curve, drives), 1.0])
    scene = problem.get_scene(sites)
    if scene is None:
        scene = sites["signal"]
    return np.array([scene.mean(dtype=float), sign * (scene.std(dtype=float) or 1)])


def compute_reference_gain(problem: SensorProblem, sites: Sites) -> Float[np.ndarray, ""]:
    """Return the slope that gives the reference's drive the level of its noise-free readings."""
    sensor, drives = problem.preprocessing.reference, problem.compute_drives(sites)
    assert sensor is not None
    drive, readings = drives[sensor], problem.evaluate_curves(sites, drives)[sensor]
    scale = problem.preprocessing.channel_scales[problem.active_channels[sensor]]
    sign = np.sign(np.vdot(drive - drive.mean(), readings))
    return np.asarray(sign * scale * readings.std() / (drive.std() + 1e-30))


def convert_scene(
    problem: SensorProblem, sites: Sites, scene: Scene, gauge: Gauge
) -> Float[np.ndarray, "*grid"]:
    """Return the program's signal on the user's grid, in the user's units."""
    if (sensor := problem.preprocessing.reference) is not None:
        drive = problem.predict_sensor(sites, sensor, scene - np.float32(gauge[0]), is_linear=True)
        track: np.ndarray = drive[0].astype(problem.observations.dtype)
        track *= sites["reference_gain"]
        return track
    signal = (scene - np.float32(gauge[0])) / np.float32(gauge[1])
    log_unit = problem.preprocessing.log_radiance_unit
    if log_unit is not None:
        signal = np.exp(signal + np.float32(log_unit), out=signal)
    return np.asarray(problem.from_planes(signal[None])[0])


def compute_outputs(problem: SensorProblem, sites: Sites, reference: Sites) -> Variables:
    """Return the results for `sites`. The geometry is included only if they are `reference`."""
    preprocessing, options = problem.preprocessing, problem.options
    channel_dim, *grid_dims = problem.observations.dims
    kernel_dims = problem.kernel_dims
    gauge = reference["gauge"]
    if sites is not reference and not problem.conditioned_sites:
        gauge = compute_gauge(problem, sites, np.sign(gauge[1]))
        if preprocessing.reference is not None:
            sites = sites | {"reference_gain": compute_reference_gain(problem, sites)}
    offset, scale = gauge
    kernel_shape = options.kernel_shape or (1,) * len(kernel_dims)
    kernels = problem.get_kernels(sites).reshape(-1, *kernel_shape)
    kernel_sums = kernels.reshape(len(kernels), -1).sum(1, keepdims=True)
    drives = get_drive_levels(problem) + offset * kernel_sums
    if preprocessing.log_radiance_unit is None and options.log_exposures is not None:
        drives += options.log_exposures[:, None]
    curves = problem.expand_to_channels(problem.evaluate_curves(sites, drives), in_data_units=True)
    outputs: Variables = {}
    scene = problem.get_scene(sites)
    if scene is not None:
        outputs["signal"] = tuple(grid_dims), convert_scene(problem, sites, scene, gauge)
    outputs["kernels"] = (channel_dim, *kernel_dims), problem.expand_to_channels(scale * kernels)
    outputs["response"] = (channel_dim, "drive"), curves + preprocessing.channel_offsets[:, None]
    outputs |= _compute_noise(problem, sites, reference, drives)
    if sites is reference:
        outputs |= problem.compute_geometry(kernels) | _find_saturated_cells(problem)
        outputs |= _compute_bracket_outputs(problem, sites)
    return outputs


def _compute_noise(
    problem: SensorProblem, sites: Sites, reference: Sites, drives: np.ndarray
) -> Variables:
    """Return `noise_sd`, and any `noise_profile`."""
    varies = problem.options.noise_varies
    dims = problem.observations.dims
    noise = problem.evaluate_noise(sites, problem.compute_drives(reference) if varies else drives)
    weight = problem.is_uncensored + 1e-12 if varies else None
    noise_sd = np.average(noise**2, tuple(range(1, noise.ndim)), weight) ** 0.5
    outputs = problem.expand_noise_sd(noise_sd)
    if varies == "level":
        profile = problem.evaluate_noise(sites, drives)
        profile = problem.expand_to_channels(profile, in_data_units=True)
        outputs["noise_profile"] = (dims[0], "drive"), np.abs(profile)
    elif varies == "position":
        profile = problem.expand_to_channels(
            noise.reshape(problem.frames.shape), in_data_units=True
        )
        outputs["noise_profile"] = dims, np.abs(problem.from_planes(profile))
    return outputs


def _compute_bracket_outputs(problem: SensorProblem, sites: Sites) -> Variables:
    """Return `moved` and, if times were given, each frame's `fitted_exposure`."""
    preprocessing, dims = problem.preprocessing, problem.observations.dims
    outputs: Variables = {}
    if "moved" in sites:
        grid_dims = [
            dim for axis, dim in enumerate(dims) if axis not in (0, preprocessing.colour_axis)
        ]
        outputs["moved"] = tuple(grid_dims), sites["moved"]
    if preprocessing.log_radiance_unit is not None and problem.options.log_exposures is not None:
        times = np.exp(problem.options.log_exposures - preprocessing.log_radiance_unit)
        outputs["fitted_exposure"] = dims[:1], problem.expand_to_channels(times)
    return outputs


def _find_saturated_cells(problem: SensorProblem) -> Variables:
    """Return `lower_bound`, the cells that every frame clips, if there are no filters."""
    upper_limits = problem.preprocessing.censoring_limits[1].astype(np.float32)
    if problem.options.kernel_shape or np.isinf(upper_limits).all():
        return {}
    is_clipped = np.zeros(problem.frames.shape[1:], bool)
    is_measured = np.zeros_like(is_clipped)
    for frame, limit in zip(problem.frames, upper_limits):
        is_clipped |= frame >= limit
        is_measured |= frame < limit
    is_bound = problem.from_planes((is_clipped & ~is_measured)[None])[0]
    return {"lower_bound": (problem.observations.grid_dims, is_bound)}
