"""`deconvolve`: sharp images and their kernels, from blurred frames."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppfusion import priors
from ppfusion.chunked.entry import accept_chunked
from ppfusion.deconvolution.config import (
    SIZE_CONFIG,
    DeconvolutionOptions,
    DeconvolutionPreprocessing,
)
from ppfusion.deconvolution.fitting import describe_misfit, fit_frames, select_preprocessing
from ppfusion.deconvolution.known_kernels import resolve_known_kernels
from ppfusion.deconvolution.noise import apply_noise_option
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.deconvolution.scene_statistics import SCENE_PRIORS, detect_dead_lines
from ppfusion.models.deconvolution import EDGES
from ppfusion.pipeline import MAX_SWEEPS, create_solver_config, crop_for_nuts, emit_warnings
from ppfusion.preprocessing.noise_option import resolve_noise
from ppfusion.preprocessing.observations import Observations
from ppfusion.preprocessing.statistics import detect_clip_level
from ppfusion.priors import PriorOption
from ppfusion.results.fit import Fit
from ppfusion.validation import validate_choice, validate_integer, validate_kernel_shape


def _resolve_source_counts(
    channel_count: int, num_sources: int | None, max_sources: int | None
) -> range:
    """Return the allowed numbers of sources."""
    limit = SIZE_CONFIG.max_channel_count
    if channel_count > limit:
        raise ValueError(f"There are {channel_count} channels, over the limit of {limit}.")
    max_count = channel_count
    if max_sources is not None:
        max_count = min(validate_integer("max_sources", max_sources, 1), channel_count)
    if num_sources is None:
        return range(1, max_count + 1)
    count = validate_integer("num_sources", num_sources, 1, max_count)
    return range(count, count + 1)


def create_problem(
    observations: Observations,
    colour_axis: int | None,
    options: DeconvolutionOptions,
    taps: tuple[int, ...] | None,
    prior: Any,
    noise: Any,
    saturation: float | None,
    linear_light: bool | None,
) -> DeconvolutionProblem:
    """Return the problem to be fitted. The last four arguments are those of `deconvolve`."""
    planes = observations.to_planes(colour_axis)
    space = planes.shape[2:]
    if min(space) < 3:
        raise ValueError(f"The grid, {space}, is too small to deconvolve. Is channel_axis right?")
    candidates = ("shot", "outliers", "channel") if len(planes) > 1 else ("shot", "outliers")
    noise_model = resolve_noise(noise, observations, candidates=candidates)
    if saturation is None:
        saturation = observations.array.attrs.get("saturation")
    if saturation is None and not noise_model.is_discrete:
        saturation = detect_clip_level(observations.values)
    preprocessing = DeconvolutionPreprocessing(
        colour_axis=colour_axis,
        dead_lines=detect_dead_lines(planes),
        saturation=None if saturation is None else float(saturation),
        scale=observations.scale,
        noise_model=noise_model.name,
        known_noise_sd=1.0,
        offsets=np.zeros(planes.shape[:2]),
        window=np.array([(0, size) for size in space]),
        differenced=False,
        known_kernels=options.kernels,
        scene_prior=prior if prior in SCENE_PRIORS else "sparse",
    )
    problem = DeconvolutionProblem(
        observations, replace(options, noise=noise_model.to_option()), preprocessing
    )
    taps = taps if options.kernels is None else options.kernels.shape[1:]
    problem = select_preprocessing(problem, prior, taps, linear_light)
    if problem.preprocessing.differenced:
        options = replace(options, prior=EDGES, background=False)
    elif prior in ("auto", *SCENE_PRIORS):
        options = replace(options, prior=None)
    else:
        options = replace(options, prior=priors.resolve_prior("prior", prior, problem.scale))
    options = replace(options, zero_border=options.zero_border and problem.window_covers_frame)
    return apply_noise_option(replace(problem, options=options), noise_model)


@accept_chunked
def deconvolve(
    y: Any,
    *,
    kernel_size: int | tuple[int, ...] | None = None,
    kernel: Any = None,
    channel_axis: int | str | None = None,
    num_sources: int | None = None,
    max_sources: int | None = None,
    prior: PriorOption = "auto",
    mixing_prior: PriorOption = "half_laplace",
    kernel_prior: PriorOption = "half_laplace",
    noise: Any = "auto",
    zero_border: bool = False,
    saturation: float | None = None,
    linear_light: bool | None = None,
    method: str = "ensemble",
    seed: int = 0,
    max_sweeps: int = MAX_SWEEPS,
    progress: bool | None = None,
) -> Fit:
    """Fit y[channel] = kernels[channel] convolved with a mixture of sources, plus noise.

    Args:
        y: A spectrum, an image or a stack, or several along `channel_axis`. NaN means missing. A
            first or last axis of length 3 holds colours, which share a kernel; a fourth is alpha.
        kernel_size: The kernel's full width, or one for each axis. Selected by default.
        kernel: A known kernel, or one for each channel. Its origin is at size // 2, unless it
            wraps around its corners. A flat offset under it is subtracted.
        channel_axis: The axis along which frames lie, by number or name. Each has its own kernel.
        num_sources: The number of sources; 1 means frames of one scene. Inferred by default.
        max_sources: The largest number that is inferred.
        prior: "points", "smooth", or "sparse" for either or both, on a dark background; "photo"
            for sparse gradients; or "auto" to select. Another name in `priors.NAMED`, or a `Prior`,
            applies to independent pixels.
        mixing_prior: The prior on the mixing weights.
        kernel_prior: The prior on the taps.
        noise: As for `separate`. For a photograph it affects only the second stage.
        zero_border: Whether the scene is zero outside the frame, as in the paper.
        saturation: Readings at or above it are lower bounds. Detected by default.
        linear_light: False decodes a photograph from sRGB, and encodes the results again. By
            default that is done for 8-bit photographs, and for RGB ones that use all of 16 bits.
        method, seed, max_sweeps, progress: As for `separate`.

    Returns:
        A fit whose `mean` has `sources` (source, *grid), `kernels` (channel, *taps), `mixing`
        (channel, source), `kernel_width` (channel, axis), `noise_sd` and, except for a photograph,
        `background`. Any points are in `point_flux` (point) and `point_position` (point, axis).

    Raises:
        ValueError: An argument is invalid, or the data are constant or too small.
    """
    if kernel is not None and kernel_size is not None:
        raise ValueError("Give a known kernel or a kernel_size, not both.")
    kernel_axis_count = np.ndim(kernel) if kernel is not None else np.size(kernel_size or 0)
    observations, colour_axis = Observations.from_colour_array(
        y, channel_axis, kernel_axis_count == 3
    )
    observations, messages = crop_for_nuts(observations, method)
    observations = observations.copy()
    space = observations.to_planes(colour_axis).shape[2:]
    counts = _resolve_source_counts(len(observations.values), num_sources, max_sources)
    if isinstance(prior, str):
        validate_choice(
            "prior", prior, dict.fromkeys(["auto", "photo", *SCENE_PRIORS, *priors.NAMED])
        )
    if prior == "points" and 1 not in counts:
        raise ValueError(f'prior="points" fits one source, not num_sources={num_sources}.')
    options = DeconvolutionOptions(
        mixing_prior=priors.resolve_prior("mixing_prior", mixing_prior),
        kernel_prior=priors.resolve_prior("kernel_prior", kernel_prior),
        zero_border=bool(zero_border),
    )
    taps = None
    if kernel is not None:
        known_kernels, kernel_messages = resolve_known_kernels(kernel, observations, space)
        options = replace(options, kernels=known_kernels)
        messages += kernel_messages
    else:
        observations.validate_not_constant()
        if kernel_size is not None:
            taps = validate_kernel_shape(kernel_size, space, SIZE_CONFIG.max_tap_count)
    problem = create_problem(
        observations, colour_axis, options, taps, prior, noise, saturation, linear_light
    )
    with create_solver_config(method, seed, max_sweeps, progress) as solver_config:
        fit = fit_frames(problem, taps, counts, method, solver_config)
    return emit_warnings(fit, *messages, *describe_misfit(fit))
