"""Checks of a scene's kernel, whose error the noise model or extra points could conceal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ppfusion.deconvolution.config import KERNEL_CONFIG as CONFIG
from ppfusion.deconvolution.scene.point_search import measure_unresolved_flux
from ppfusion.guide import Sites
from ppfusion.results.checks import Check

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


def _correlate_neighbours(scores: np.ndarray, is_used: np.ndarray, axis: int) -> tuple[float, int]:
    """Return the correlation of adjacent cells along `axis`, and the number of such pairs."""
    scores, is_used = np.moveaxis(scores, axis, 0), np.moveaxis(is_used, axis, 0)
    is_pair = is_used[1:] & is_used[:-1]
    first, second = scores[1:][is_pair], scores[:-1][is_pair]
    energy = float(first @ first + second @ second) / 2 + 0.01 * len(first) + 1e-12
    return float(first @ second) / energy, len(first)


def _check_lit_residuals(problem: DeconvolutionProblem, means: Sites) -> Iterator[Check]:
    window = problem.window_index
    prediction = problem.predict_frames(means, window)
    noise_sd = problem.compute_frame_noise_sd(means, window, prediction)
    sky = np.broadcast_to(problem.compute_sky(means), problem.frames.shape)[window]
    residuals: np.ndarray = problem.frames[window] - prediction
    scores: np.ndarray = np.clip(residuals / noise_sd, -3, 3)
    light: np.ndarray = prediction - sky
    is_used = np.isfinite(scores) & ~problem.find_clipped(window)
    is_lit = is_used & (light > 3 * problem.compute_typical_noise_sd(means))
    is_dark = is_used & ~is_lit
    if not is_lit.any():
        return
    # A kernel's error stands out from the noise only in the brightest cells.
    is_lit &= light >= np.quantile(light[is_lit], 0.8)
    findings = []
    for axis in range(2, scores.ndim):
        correlation, count = _correlate_neighbours(scores, is_lit, axis)
        # Interpolation correlates the noise itself, but a misfit of dark cells is no excuse.
        allowance = np.clip(_correlate_neighbours(scores, is_dark, axis)[0], 0, 0.3)
        allowance += CONFIG.max_residual_correlation + 2 / max(count, 1) ** 0.5
        findings.append((correlation - allowance, correlation))
    excess, correlation = max(findings)
    ratio = float(np.linalg.norm(residuals[is_lit]) / np.linalg.norm(light[is_lit]))
    size = ratio * max(correlation, 0) ** 0.5
    remedy = "Check its sampling and the order of its axes, or leave it out."
    if problem.options.kernels is None:
        remedy = "Try a larger kernel_size, a part of the frame, or a measured kernel."
    yield Check(
        "Fit of the light",
        bool(excess < 0 or size < CONFIG.min_misfit_size),
        f"Where the scene is bright, neighbouring residuals correlate at {correlation:.2f}, in "
        f"patterns that are {size:.1%} of the light.",
        f"The kernel is wrong, or varies across the frame. {remedy}",
    )


def _check_split_points(problem: DeconvolutionProblem, means: Sites) -> Iterator[Check]:
    points = problem.get_points(means)
    if len(points.flux) < 6:
        return
    fraction = measure_unresolved_flux(points, problem.extract_instrument(means).kernels[0])
    yield Check(
        "Separate points",
        fraction < CONFIG.max_split_fraction,
        f"{fraction:.0%} of the points' flux lies within one kernel width of another point.",
        'The kernel is too narrow, or the objects are extended. Try prior="smooth".',
    )


def check_kernel(problem: DeconvolutionProblem, means: Sites) -> Iterator[Check]:
    """Yield the checks of a fit that `has_scene_prior`."""
    yield from _check_lit_residuals(problem, means)
    yield from _check_split_points(problem, means)
