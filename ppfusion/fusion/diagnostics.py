"""Warnings about data that fusion cannot explain (Roweis, section V)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from ppfusion.fusion.channels import ChannelProblem
from ppfusion.fusion.config import OUTPUT, FusionPreprocessing
from ppfusion.fusion.problem import FusionProblem
from ppfusion.fusion.room.config import ROOM
from ppfusion.fusion.room.problem import RoomProblem
from ppfusion.fusion.survey import ChannelSurvey
from ppfusion.models.fusion import expand_envelope
from ppfusion.operators import PeriodicGrid
from ppfusion.preprocessing.observations import Observations
from ppfusion.results.fit import Fit


def format_channel_names(observations: Observations) -> list[str]:
    """Return each channel's index, followed by its label if it has one."""
    labels = observations.array[observations.dims[0]].values.tolist()
    return [
        str(index) if label == index else f"{index} ({label})" for index, label in enumerate(labels)
    ]


def describe_excluded_channels(survey: ChannelSurvey, names: list[str]) -> Iterator[str]:
    """Yield a warning for each duplicate, dead or unrelated channel."""
    dead_scale = OUTPUT.dead_scale_ratio * np.median(survey.scales[survey.active_channels])
    for channel, name in enumerate(names):
        if channel in survey.duplicates:
            duplicate = survey.duplicates[channel]
            flipped = ", with its sign flipped" if duplicate.sign < 0 else ""
            original = names[duplicate.original]
            yield f"Sensor {name} is a duplicate of {original}{flipped}, and was left out."
        elif channel not in survey.active_channels:
            cause = "dead" if survey.scales[channel] <= dead_scale else "unrelated to the others"
            yield f"Sensor {name} is {cause}, and was left out."


def _describe_missing_bands(is_missing: np.ndarray, sample_rate: float | None) -> Iterator[str]:
    """`is_missing` has an entry for each frequency of an rfft."""
    if is_missing.mean() < OUTPUT.min_band_fraction:
        return
    location = f"at {is_missing.mean():.0%} of its spatial frequencies"
    if is_missing.ndim == 1:
        nyquist, unit = (sample_rate / 2, "Hz") if sample_rate else (0.5, "cycles per sample")
        count = len(is_missing)
        labels, _ = ndimage.label(ndimage.median_filter(is_missing, count // 50 | 1))
        bands = [(band.start, band.stop) for (band,) in ndimage.find_objects(labels)]
        widest = sorted(bands, key=lambda band: band[0] - band[1])[:3]
        ranges = [
            f"{nyquist * start / count:.4g} to {nyquist * stop / count:.4g}"
            for start, stop in sorted(widest)
        ]
        location = f"from {', and '.join(ranges)} {unit}"
    yield (
        f"No sensor shows the signal above its noise {location}. Either no sensor covers that band "
        "or the signal has nothing there; the result leaves it out."
    )


def _describe_clocks(preprocessing: FusionPreprocessing, names: list[str]) -> Iterator[str]:
    if preprocessing.clock_drifts is not None:
        drifts = [
            f"{name} by {1e6 * drift:+.1f} ppm"
            for name, drift in zip(names, preprocessing.clock_drifts)
            if drift
        ]
        yield f"The sensors' clocks differ, and were corrected: {', '.join(drifts)}."
    for channel in sorted({dropout[0] for dropout in preprocessing.dropouts}):
        gaps = sorted(dropout[1:] for dropout in preprocessing.dropouts if dropout[0] == channel)
        parts = ", ".join(f"{length} samples at sample {start:,}" for start, length in gaps)
        yield f"Sensor {names[channel]} dropped {parts}. The other sensors fill the gap."


def _describe_alignment(problem: ChannelProblem[Any], fit: Fit, names: list[str]) -> Iterator[str]:
    preprocessing, active = problem.preprocessing, problem.active_channels
    shifted = [names[index] for index in active if preprocessing.placement_offsets[index].any()]
    # Sound takes time to reach each microphone, so in a room a short shift is no news.
    if np.abs(preprocessing.placement_offsets).max() < preprocessing.frame_length:
        return
    if not shifted or (preprocessing.channel_shapes[active] != preprocessing.grid_shape).any():
        return
    rotations = "".join(
        f" Sensor {names[channel]} was also turned by {fit.mean['rotation'][channel]:.2f}°."
        for channel in active
        if np.tril(preprocessing.placement_matrices[channel], -1).any()
    )
    yield (
        f"Sensor(s) {', '.join(shifted)} lay shifted against the rest, and were aligned; "
        f"what then fell outside the grid was left out.{rotations}"
    )


def _describe_noisy_sensors(
    problem: ChannelProblem[Any], fit: Fit, names: list[str], variances: np.ndarray, limit: float
) -> Iterator[str]:
    """`variances` are those of the sensors' standardized readings."""
    active = problem.active_channels
    variances = variances * problem.preprocessing.channel_scales[active] ** 2
    for channel, variance in zip(active, variances):
        noise_fraction = fit.mean["noise_sd"].values[channel] ** 2 / variance
        if noise_fraction > limit:
            explained = max(1 - noise_fraction, 0)
            yield f"The signal explains only {explained:.0%} of sensor {names[channel]}."


def _describe_room(problem: RoomProblem, fit: Fit, names: list[str]) -> Iterator[str]:
    active, variances = problem.active_channels, 2 * np.nanmean(problem.y**2, (0, 2, 3))
    noise_sd = fit.mean["noise_sd"].values[active] / problem.channel_scales[active]
    if (
        problem.options.couples_noise
        and np.mean(noise_sd**2 / variances) > ROOM.loud_noise_fraction
    ):
        yield (
            "There is a steady second source, which was "
            'treated as noise. If it is part of the signal, pass noise="channel".'
        )
    else:
        yield from _describe_noisy_sensors(problem, fit, names, variances, ROOM.max_noise_fraction)
    params = fit.posterior.params
    power = params["power.spectra"] @ params["power.activations"]
    power_ratio = (power / (2 * params["signal.scale"][..., 0] ** 2)).mean(1)
    # The strongest direction of noise alone exceeds the others by about this factor.
    chance_ratio = 1 + np.sqrt(ROOM.redundancy * len(problem.active_channels) / power.shape[1])
    is_missing = power_ratio < ROOM.min_band_power_ratio * chance_ratio
    yield from _describe_missing_bands(is_missing, problem.preprocessing.sample_rate)


def describe_exposures(
    fit: Fit, listed: Float[np.ndarray, " channel"], names: list[str]
) -> Iterator[str]:
    """Yield a warning for each of the `listed` log exposures that the frames overruled."""
    for channel in fit.problem.preprocessing.active_channels:
        fitted = float(fit.mean["fitted_exposure"][channel])
        if abs(stops := (np.log(fitted) - listed[channel]) / np.log(2)) > 1e-3:
            yield (
                f"The frames overrule the exposure time of frame {names[channel]}: it is listed as "
                f"{np.exp(listed[channel]):.4g}, but acts like {fitted:.4g} ({stops:+.1f} stops)."
            )


def describe_fit(fit: Fit, names: list[str]) -> Iterator[str]:
    """Yield warnings about alignment, motion, noisy sensors and undetermined bands."""
    problem = fit.problem
    assert isinstance(problem, FusionProblem | RoomProblem)
    yield from _describe_clocks(problem.preprocessing, names)
    yield from _describe_alignment(problem, fit, names)
    if isinstance(problem, RoomProblem):
        yield from _describe_room(problem, fit, names)
        return
    if (
        "moved" in fit.mean
        and (fraction := float(fit.mean["moved"].mean())) > OUTPUT.min_moved_fraction
    ):
        yield (
            f"The frames disagree in {fraction:.1%} of the pixels, which the result `moved` marks. "
            "There it shows the middle exposure, and only the frames that agree with it."
        )
    axis_count, active = len(problem.options.kernel_shape), problem.active_channels
    if not axis_count:
        return
    variances = np.nanvar(problem.y.reshape(len(active), -1), 1)
    yield from _describe_noisy_sensors(problem, fit, names, variances, OUTPUT.max_noise_fraction)
    factor = fit.posterior.get_arguments("signal")
    grid = PeriodicGrid(factor["loc"].shape[-axis_count:])
    log_gain, prior_log_gain = (
        np.asarray(grid.transform_kernels(cepstrum)).real
        for cepstrum in (factor["cepstrum"], fit.posterior.params["spectrum.cepstrum"])
    )
    envelope = expand_envelope(grid, fit.posterior.params.get("spectrum.log_envelope", 0.0))
    scale_ratio = np.median(factor["scale"] / envelope)
    undetermined = (np.exp(log_gain - prior_log_gain) * scale_ratio) ** 2
    yield from _describe_missing_bands(undetermined > 0.5, problem.preprocessing.sample_rate)
