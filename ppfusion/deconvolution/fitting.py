"""The steps of `deconvolve` after validation: preprocessing, the choice of solver, and the fit."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ppfusion.choices import Choice
from ppfusion.deconvolution import encoding, kernels, photo, scene_statistics
from ppfusion.deconvolution.config import KERNEL_CONFIG, SCENE_CONFIG, SIZE_CONFIG
from ppfusion.deconvolution.order_search import run_ensemble
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.deconvolution.scene import proposals
from ppfusion.deconvolution.scene.fitting import WindowResult, fit_scene
from ppfusion.deconvolution.scene_statistics import Image
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.models.deconvolution import INK
from ppfusion.models.scene import create_polynomial_basis
from ppfusion.noise import InstrumentNoise
from ppfusion.pipeline import build_fit, describe_failed_checks, tabulate_evidence
from ppfusion.preprocessing.statistics import estimate_noise_sd, fill_missing
from ppfusion.preprocessing.subsampling import get_window_index, locate_window, select_window
from ppfusion.results.fit import Fit

NO_BLUR_MESSAGE = (
    "No blur could be identified, so the kernel is a single tap and the image is the input."
)


def _is_photograph(image: Image) -> bool:
    """Return whether `image` is anything but bright features on a flat or gently sloping floor."""
    if image.ndim > 2:
        return bool(np.nanmean(image) < np.nanmedian(image) - 0.1 * np.nanstd(image))
    if scene_statistics.is_sparse(image):
        return False
    basis = create_polynomial_basis(image.shape, 2)
    floor = np.tensordot(proposals.fit_lower_envelope(image, basis), basis, 1)
    return not scene_statistics.is_sparse(image - floor)


def select_preprocessing(
    problem: DeconvolutionProblem,
    prior: Any,
    taps: tuple[int, ...] | None,
    linear_light: bool | None,
) -> DeconvolutionProblem:
    """Return `problem` with its window, offsets, scale and differencing chosen from the data.

    Args:
        problem: It has zero offsets and the scale of its observations.
        prior: As for `deconvolve`.
        taps: The shape of the kernels, if it is given.
        linear_light: As for `deconvolve`.
    """
    frames = problem.frames
    filled = frames if len(frames) == 1 else fill_missing(frames, frames.ndim - 2)
    greyscale = filled.mean((0, 1))
    clipped = np.asarray(problem.find_clipped((...,)).any((0, 1)))
    edge_strength = scene_statistics.compute_edge_strength(greyscale, clipped)
    min_shape = [2 * width for width in taps or [0] * greyscale.ndim]
    cell_count = SIZE_CONFIG.window_cell_count
    window = select_window(edge_strength, cell_count, min_shape)

    is_photo = prior == "photo"
    if prior == "auto":
        is_large = greyscale.size > 32 * cell_count
        is_photo = _is_photograph(greyscale[get_window_index(window)] if is_large else greyscale)
    if problem.options.kernels is not None and len(frames) == 1:
        # The ensemble needs few cells if the kernel is known. A scene's window saves its tiles.
        has_scene = not is_photo and prior in ("auto", *scene_statistics.SCENE_PRIORS)
        factor = (4 if greyscale.ndim > 2 else 1) if has_scene else 1 / 4
        window = select_window(edge_strength, int(factor * cell_count), min_shape)
    elif is_photo and greyscale.ndim == 2 and min(greyscale.shape) ** 2 > cell_count / 2:
        # One square bounds the windows of all but small photographs, so they share compilations.
        shape = np.maximum(min_shape, math.isqrt(cell_count))
        if not problem.options.zero_border:
            window = locate_window(edge_strength, np.minimum(shape, greyscale.shape))
    if linear_light is None:
        is_srgb = encoding.has_srgb_levels(problem.observations, frames.shape[1])
        linear_light = not (is_photo and greyscale.ndim == 2 and is_srgb)
    if not linear_light:
        if not is_photo:
            raise ValueError('linear_light=False applies only to photographs; pass prior="photo".')
        saturation = problem.preprocessing.saturation
        white_level = encoding.select_white_level(problem.observations)
        if saturation is None or saturation == white_level:
            is_clipped = problem.observations.range[1] >= white_level
            saturation = SCENE_CONFIG.jpeg_saturation * white_level if is_clipped else None
        preprocessing = replace(
            problem.preprocessing, is_srgb=True, white_level=white_level, saturation=saturation
        )
        problem = replace(problem, preprocessing=preprocessing)
        frames = problem.frames

    offsets = np.zeros(frames.shape[:2])
    for index in np.ndindex(offsets.shape):
        values = frames[index][np.isfinite(frames[index])]
        if is_photo and values.size:
            offsets[index] = values.mean()
        elif not problem.noise_model.is_discrete:
            offsets[index] = scene_statistics.estimate_background(frames[index])
    centred = frames[get_window_index(window)] - problem.expand_to_space(offsets).astype(np.float32)
    rms = float(np.sqrt(np.nanmean(centred**2)))
    if is_photo:
        is_glare = problem.find_glare(get_window_index(window))
        if is_glare.any() and is_glare.mean() < 0.5:
            rms = float(np.sqrt(np.nanmean(np.where(is_glare, np.nan, centred) ** 2)))
    else:
        is_spike = proposals.detect_spikes(centred, estimate_noise_sd(centred, greyscale.ndim))
        rms = max(float(np.sqrt(np.nanmean(centred[~is_spike] ** 2))), 0.01 * rms)
    factor = rms if rms > 1e-6 else 1.0
    preprocessing = replace(
        problem.preprocessing,
        window=np.array(window),
        differenced=is_photo,
        offsets=problem.scale * offsets,
        scale=problem.scale * factor,
    )
    return replace(problem, preprocessing=preprocessing)


def _fit_pixels(
    problem: DeconvolutionProblem, taps: tuple[int, ...], counts: range, solver_config: SolverConfig
) -> WindowResult:
    """Return the ensemble's solution for independent pixels, or a photograph's differences."""
    options, is_photo = (
        replace(problem.options, kernel_size=taps),
        problem.preprocessing.differenced,
    )
    has_planes = is_photo or problem.preprocessing.colour_axis is not None
    y = problem.y if has_planes else problem.y[:, None]
    clipped = np.zeros(y.shape, bool) if is_photo else problem.find_clipped(problem.window_index)
    if clipped.any():
        options = replace(options, clipped=clipped.reshape(problem.y.shape))
    photographs = problem.photographs if is_photo else None
    solver, result, elbos = run_ensemble(
        y, clipped, options, taps, counts, solver_config, photographs
    )
    choices: tuple[Choice, ...] = ()
    if not is_photo:
        solver, result = solver.fit_noise_model(
            result, problem.create_noise_model(problem.window_index)
        )
        noise_model = solver.noise_model.map_arrays(
            lambda values: np.asarray(values if has_planes else values[:, 0], np.float32)
        )
        options = replace(options, noise=noise_model.to_option(), noise_scale=noise_model.scale)
        choices = noise_model.choices
    options = replace(options, num_sources=len(result.last_sweep.state.sources))
    solution = solver.build_solution(result, has_planes)
    problem = replace(problem, options=options)
    means = problem.add_source_hyperparameters(solution.means, solution.posterior)
    if "mixing" in problem.conditioned_sites:
        # The ensemble's weights give only the scale of the sources, which their prior depends on.
        known = problem.conditioned_sites["mixing"]
        means["mixing"] = known * np.linalg.norm(means["mixing"]) / np.linalg.norm(known)
        problem = replace(problem, conditioned_sites={})
    if is_photo:
        means = photo.add_final_kernels(problem, means)
    return WindowResult(problem, solution._replace(means=means), elbos, choices, ())


def _is_truncated(result: WindowResult) -> bool:
    problem = result.problem
    if problem.options.kernels is not None:
        return False
    return any(map(kernels.is_truncated, problem.extract_instrument(result.solution.means).kernels))


def _select_pixel_kernel_size(
    problem: DeconvolutionProblem,
    taps: tuple[int, ...] | None,
    counts: range,
    solver_config: SolverConfig,
) -> WindowResult:
    """Return the ensemble's solution at the first kernel shape that contains the kernel."""
    greyscale = problem.frames[problem.window_index][0].mean(0)
    shapes = (
        [taps]
        if taps
        else scene_statistics.propose_kernel_shapes(greyscale, problem.preprocessing.differenced)
    )
    if problem.options.kernels is not None:
        central = kernels.crop_known_kernels(problem.options.kernels, greyscale.shape)
        problem, shapes = (
            replace(problem, options=replace(problem.options, kernels=central)),
            [central.shape[1:]],
        )
    for shape in shapes:
        result = _fit_pixels(problem, shape, counts, solver_config)
        if not _is_truncated(result):
            break
    fitted = result.problem.extract_instrument(result.solution.means).kernels
    if problem.options.kernels is None and len(fitted) == 1 and fitted.max() > 0.99:
        preprocessing = replace(problem.preprocessing, is_blur_identified=False)
        result = result._replace(problem=replace(result.problem, preprocessing=preprocessing))
    return result


def _could_be_independent_pixels(scene: WindowResult) -> bool:
    """Return whether features could be too close for points, and too sharp for a field."""
    problem, preprocessing = scene.problem, scene.problem.preprocessing
    if preprocessing.scene_prior != "sparse" or problem.conditioned_sites:
        return False
    kernel = problem.extract_instrument(scene.solution.means).kernels[0]
    # The ensemble would crop such a kernel, or take minutes on the larger window of a stack.
    is_large = math.prod(problem.y.shape[-kernel.ndim :]) > 1.5 * SIZE_CONFIG.window_cell_count
    if is_large or kernel.size > SIZE_CONFIG.max_known_tap_count:
        return False
    width = kernels.compute_width(kernel)
    is_undersampled = (
        width.max() < KERNEL_CONFIG.min_sampled_width and not problem.options.num_points
    )
    return preprocessing.is_blur_identified and (len(width) == 1 or bool(is_undersampled))


def _fit_window(
    problem: DeconvolutionProblem,
    taps: tuple[int, ...] | None,
    counts: range,
    solver_config: SolverConfig,
) -> WindowResult:
    if not problem.has_scene_prior:
        return _select_pixel_kernel_size(problem, taps, counts, solver_config)
    scene = fit_scene(problem, taps, counts, solver_config)
    if not _could_be_independent_pixels(scene):
        return scene
    noise = problem.options.noise
    noise = replace(noise, step=0.0) if isinstance(noise, InstrumentNoise) else noise
    problem = replace(problem, options=replace(problem.options, prior=INK, noise=noise))
    pixels = _select_pixel_kernel_size(problem, taps, counts, solver_config)
    margin = float(pixels.solution.trace[-1] - scene.solution.trace[-1])
    names = ("independent pixels", "points or smooth")
    if margin > 0:
        return pixels._replace(
            choices=(Choice("sources", *names, margin, "prior"), *pixels.choices)
        )
    return scene._replace(
        choices=(*scene.choices, Choice("sources", names[1], names[0], -margin, "prior"))
    )


def fit_frames(
    problem: DeconvolutionProblem,
    taps: tuple[int, ...] | None,
    counts: range,
    method: str,
    solver_config: SolverConfig,
) -> Fit:
    """Return the fit, whose warnings have not been raised yet.

    Args:
        problem: The result of `select_preprocessing`, with its priors.
        taps: The shape of the program's kernels, or None to select it.
        counts: The allowed numbers of sources.
        method: As for `deconvolve`.
        solver_config: The seed and the limit on sweeps.
    """
    result = _fit_window(problem, taps, counts, solver_config)
    problem, solution, elbos, choices, messages = result
    messages += tuple(
        f"{'Row' if axis == -2 else 'Column'} {line} is dead, and was treated as missing."
        for axis, line in problem.preprocessing.dead_lines
    )
    count = problem.options.num_sources
    if len(counts) > 1 and count == counts[-1] < len(problem.frames):
        messages += (f"The count reached the cap, max_sources={count}. There may be more sources.",)
    if _is_truncated(result):
        shape_text = " x ".join(map(str, problem.program_taps))
        messages += (f"The kernel reaches the edge of its {shape_text} taps; raise kernel_size.",)
    if not problem.preprocessing.is_blur_identified:
        messages += (NO_BLUR_MESSAGE,)
    evidence = (
        tabulate_evidence("num_sources", elbos, count)
        if len(elbos) > 1 and count in elbos
        else None
    )
    if problem.has_scene_prior:  # The trace is the Laplace estimate, which must end on the ELBO.
        shift = sum(solution.terms.values()) - solution.trace[-1]
        solution = solution._replace(trace=solution.trace + shift)
    return build_fit(problem, solution, method, solver_config, messages, evidence, choices=choices)


def describe_misfit(fit: Fit) -> tuple[str, ...]:
    """Return a message for each failed check, unless the result is the unchanged input."""
    return describe_failed_checks(fit) if fit.problem.preprocessing.is_blur_identified else ()
