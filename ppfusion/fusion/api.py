"""`fuse`: one signal, and each sensor's filter, curve and noise, from several readings of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float, Int

from ppfusion.choices import Choice
from ppfusion.chunked.entry import accept_chunked
from ppfusion.fusion.config import LIMITS, NOISE_OPTIONS, SURVEY, FusionOptions
from ppfusion.fusion.diagnostics import (
    describe_excluded_channels,
    describe_exposures,
    describe_fit,
    format_channel_names,
)
from ppfusion.fusion.fitting import FusionFitter, FusionResult
from ppfusion.fusion.room.fitting import RoomResult
from ppfusion.fusion.survey import ChannelSurvey
from ppfusion.fusion.tracks import drop_colour_axis, stack_tracks
from ppfusion.noise.poisson import PoissonNoise
from ppfusion.pipeline import (
    MAX_SWEEPS,
    build_fit,
    create_solver_config,
    crop_for_nuts,
    describe_failed_checks,
    emit_warnings,
)
from ppfusion.preprocessing.observations import Observations, to_numeric_array
from ppfusion.results.fit import Fit
from ppfusion.validation import validate_choice, validate_integer, validate_kernel_shape


def _validate_positive(name: str, values: Any, channel_count: int) -> Float[np.ndarray, " channel"]:
    array = to_numeric_array(values, name).astype(float)
    if array.shape != (channel_count,):
        raise ValueError(f"{name} has shape {array.shape}, but there are {channel_count} channels.")
    if not (np.isfinite(array) & (array > 0)).all():
        raise ValueError(f"{name} must be positive and finite, not {array.tolist()}.")
    return array


def _resolve_orders(
    kernel_size: Any, channel_count: int, spatial_shape: tuple[int, ...]
) -> Int[np.ndarray, "channel axis"]:
    """Return each channel's kernel shape. A tuple with an entry for each axis is one shape."""
    is_per_channel = isinstance(kernel_size, list | np.ndarray) or (
        np.shape(kernel_size) == (channel_count,) and channel_count != len(spatial_shape)
    )
    sizes = kernel_size if is_per_channel else [kernel_size] * channel_count
    if len(sizes) != channel_count:
        raise ValueError(f"kernel_size lists {len(sizes)} orders for {channel_count} channels.")
    limit = LIMITS.max_kernel_size
    return np.array([validate_kernel_shape(size, spatial_shape, limit) for size in sizes])


def _resolve_log_exposures(
    exposure_times: Any, observations: Observations, has_filters: bool, response: str
) -> Float[np.ndarray, " channel"] | None:
    """Return the log of the given exposure times, or else of those that label the frames."""
    if exposure_times is None:
        labels = observations.array.coords.get("exposure_time")
        if labels is None or has_filters or not np.ptp(labels.values):
            return None
        exposure_times = labels.values
    if has_filters or response in ("tanh", "linear"):
        raise ValueError("exposure_times needs kernel_size=1 and the flexible response.")
    times = _validate_positive("exposure_times", exposure_times, len(observations.values))
    if not np.ptp(times):
        raise ValueError("The exposure times are all equal, so they cannot identify the response.")
    return np.asarray(np.log(times))


def _resolve_noise(
    noise: Any, observations: Observations
) -> tuple[str, Float[np.ndarray, " channel"] | None]:
    """Return the name of the noise model, and each channel's level if it is known."""
    if isinstance(noise, str):
        validate_choice(
            "noise", noise, ["auto", *(name for name in NOISE_OPTIONS if name != "known")]
        )
        if noise == "poisson":
            PoissonNoise.from_data(observations.values, 1.0)
        return noise, None
    channel_count, levels = len(observations.values), to_numeric_array(noise, "noise")
    levels = np.full(channel_count, levels.item()) if levels.size == 1 else levels.squeeze()
    return "known", _validate_positive("noise", levels, channel_count)


def _resolve_priors(prior: str, kernel_prior: Any, curvature_sd: float | None) -> FusionOptions:
    """Return the program's default options, with the priors that the arguments name."""
    options = FusionOptions(
        prior=validate_choice("prior", prior, ("modulated", "stationary", "normal"))
    )
    if kernel_prior is not None:
        is_normal = isinstance(kernel_prior, dist.Normal) and not kernel_prior.batch_shape
        if not is_normal or kernel_prior.loc != 0:
            raise ValueError(
                "kernel_prior must be a scalar Normal with mean 0. For another distribution, edit "
                "a copy of ppfusion.models.fusion."
            )
        options = replace(options, kernel_sd=float(kernel_prior.scale))
    if curvature_sd is not None:
        if not 0 < curvature_sd < np.inf:
            raise ValueError(f"curvature_sd must be positive and finite, not {curvature_sd!r}.")
        options = replace(options, curvature_sd=float(curvature_sd))
    return options


def _resolve_reference(
    reference: Any, observations: Observations, survey: ChannelSurvey, is_track: bool
) -> int | None:
    """Return the sensor that `reference` names by index, label or file name, or else None."""
    if reference is None or (isinstance(reference, str) and reference == "auto"):
        return None
    if not is_track:
        raise ValueError(f"reference={reference!r} applies only to tracks, which have one axis.")
    labels = [str(label) for label in observations.array[observations.dims[0]].values.tolist()]
    if isinstance(reference, str):
        names = [label if reference in labels else PurePath(label).name for label in labels]
        name = reference if reference in labels else PurePath(reference).name
        if names.count(name) != 1:
            raise ValueError(f"reference={reference!r} does not name one of the channels {labels}.")
        channel = names.index(name)
    else:
        channel = validate_integer("reference", reference, 0, len(labels) - 1)
    if channel not in survey.active_channels:
        raise ValueError(
            f"reference={reference!r} is dead, unrelated or a duplicate. "
            f"Choose one of the channels {survey.active_channels}."
        )
    return survey.active_channels.index(channel)


@accept_chunked
def fuse(
    y: Any,
    *,
    kernel_size: int | Sequence[int] | str | None = None,
    reference: int | str | None = "auto",
    exposure_times: Any = None,
    sample_rates: Any = None,
    channel_axis: int | str = 0,
    response: str = "auto",
    noise: Any = "auto",
    prior: str = "modulated",
    kernel_prior: dist.Normal | None = None,
    curvature_sd: float | None = None,
    saturation: float | None = None,
    order_by: str = "bound",
    method: str = "ensemble",
    seed: int = 0,
    max_sweeps: int = MAX_SWEEPS,
    progress: bool | None = None,
) -> Fit:
    """Fit y[channel] = a curve of (kernels[channel] convolved with the signal), plus noise.

    Args:
        y: Tracks or pictures along `channel_axis`, or a list of them, which may differ in size.
            NaN means missing. A first or last grid axis of length 3 holds colours.
        kernel_size: The filters' full width, or a list of one for each. "long" fits the room
            program: long filters, reverberation and coloured noise. Chosen if left out.
        reference: The index or label of the track whose tone and level the signal has. "auto" is
            the clearest one for sound and for the room program, and otherwise None, which gives
            the signal before any sensor's filter, at mean 0 and variance 1.
        exposure_times: One for each frame of a camera. The signal is then linear radiance. Frames
            that `read` has labelled with their times need none. The frames can overrule a time.
        sample_rates: One for each channel, if they differ and do not come from the files.
        channel_axis: An axis number, or the name of a DataArray's dimension.
        response: "tanh", "linear" or "flexible". "auto" is one flexible curve for the frames
            of a bracket, and otherwise tanh.
        noise: "channel" for a level in each; "level" or "position" to let it vary; "student_t" or
            "level+student_t" for outliers. "auto" is the last for a bracket, and else the first.
            "gaussian" is one level for all, "bin" is "position", and "poisson" is "level" for
            counts. A number, or one for each channel, is a known standard deviation.
        prior: The signal's: "stationary" has a fitted spectrum, "modulated" also has a level that
            varies along the grid, and "normal" is white.
        kernel_prior: A NumPyro `Normal` with mean 0, for each tap, when the signal and the readings
            have variance 1. The default is `Normal(0, 2)`.
        curvature_sd: How freely a flexible curve bends. The default is 0.1, or 0.03 for a camera.
        saturation: Readings at or above it are lower bounds. Found from the data if left out.
        order_by: "bound", or "held_out" to choose the order by blocks hidden from each sensor.
        method, seed, max_sweeps, progress: As for `separate`.

    Returns:
        A fit whose `mean` holds `signal` (*grid), `kernels` (channel, *kernel), `response`
        (channel, drive), `noise_sd` (channel,) and `shift` (channel, axis), and where they apply
        `noise_profile`, `noise_spectrum`, `rotation`, `clock_drift`, `dropped_samples`, `moved`,
        `fitted_exposure` and `lower_bound`.

    Raises:
        ValueError: An argument is invalid, or no two channels show the same signal.
    """
    tracks = stack_tracks(y)
    is_volume = isinstance(kernel_size, tuple) and len(kernel_size) == 3
    observations, colour_axis = Observations.from_colour_array(tracks.y, channel_axis, is_volume)
    observations, crop_warnings = crop_for_nuts(observations, method)
    observations = observations.copy()
    names = format_channel_names(observations)
    if not 2 <= len(names) <= LIMITS.max_channel_count:
        raise ValueError(
            f"Fusion needs 2 to {LIMITS.max_channel_count} sensors, but there are {len(names)} "
            f"along channel_axis={channel_axis!r}. For one, use an earlier fit's transform."
        )
    observations.validate_not_constant()
    validate_choice("order_by", order_by, ("bound", "held_out"))
    validate_choice("response", response, ("auto", "tanh", "linear", "flexible"))
    noise, known_noise_sd = _resolve_noise(noise, observations)
    priors = _resolve_priors(prior, kernel_prior, curvature_sd)
    rates = tracks.sample_rates
    if sample_rates is not None:
        rates = _validate_positive("sample_rates", sample_rates, len(names))

    planes = observations.to_planes(colour_axis)
    spatial_shape = planes.shape[2:]
    orders = None
    if isinstance(kernel_size, str):
        validate_choice("kernel_size", kernel_size, ("long",))
    elif kernel_size is not None:
        orders = _resolve_orders(kernel_size, len(names), spatial_shape)
    has_filters = isinstance(kernel_size, str) if orders is None else orders.max() > 1
    log_exposures = _resolve_log_exposures(exposure_times, observations, has_filters, response)
    if log_exposures is not None:
        orders = np.ones((len(names), len(spatial_shape)), int)

    shapes = np.array([spatial_shape] * len(names))
    padded_shape = observations.values.shape[1:-1]
    if tracks.shapes is not None and padded_shape == tuple(tracks.shapes.max(0))[:-1]:
        shapes = drop_colour_axis(tracks.shapes, colour_axis)
    max_lag = (
        SURVEY.default_max_lags[len(spatial_shape) - 1] if orders is None else orders.max() - 1
    )
    survey = ChannelSurvey(planes, shapes, rates, int(max_lag))
    exclusions = list(describe_excluded_channels(survey, names)) if survey.active_channels else []
    if len(survey.active_channels) < 2:
        raise ValueError(
            "No two sensors show one signal. They do not overlap, or are unrelated, dead or "
            f"copies of one another. {' '.join(exclusions)}"
        )

    attrs = observations.array.attrs
    sample_rate = attrs.get("sample_rate") if rates is None else float(rates.max())
    is_track = observations.values.ndim == 2 and log_exposures is None
    reference_sensor = _resolve_reference(reference, observations, survey, is_track)
    if is_track:
        survey.synchronize_clocks(sample_rate)
    with create_solver_config(method, seed, max_sweeps, progress) as solver_config:
        fitter = FusionFitter(
            observations,
            colour_axis,
            sample_rate=sample_rate,
            response=response,
            noise=noise,
            known_noise_sd=known_noise_sd,
            priors=priors,
            saturation=attrs.get("saturation") if saturation is None else float(saturation),
            log_exposures=log_exposures,
            reference=reference_sensor,
            survey=survey,
            solver_config=solver_config,
        )
        result: FusionResult | RoomResult
        choices: tuple[Choice, ...] = ()
        if orders is not None:
            result = fitter.fit_orders(orders)
        elif isinstance(kernel_size, str):
            result = fitter.fit_room()
        else:
            result, choices = fitter.search_order(order_by)
        evidence = result.evidence if isinstance(result, FusionResult) else None
        choices += result.choices
        if reference_sensor is None:
            if isinstance(result, FusionResult) and is_track and sample_rate and reference:
                result = result.select_reference()
            if (sensor := result.problem.preprocessing.reference) is not None:
                name = names[survey.active_channels[sensor]]
                choices += (Choice("reference sensor", name, "another", None, "reference"),)
        problem, solution = result.problem, result.solution
        fit = build_fit(
            problem, solution, method, solver_config, crop_warnings, evidence, choices=choices
        )
    overruled = () if log_exposures is None else describe_exposures(fit, log_exposures, names)
    messages = *exclusions, *overruled, *describe_fit(fit, names), *describe_failed_checks(fit)
    return emit_warnings(fit, *messages)
