"""The joint fit of a scene and its noise, and the comparison of such fits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ppfusion.deconvolution.scene import field_fit, noise, point_search
from ppfusion.deconvolution.scene.config import FIELD_CONFIG
from ppfusion.deconvolution.scene.config import SEARCH_CONFIG as CONFIG
from ppfusion.deconvolution.scene.noise import NoiseFit
from ppfusion.deconvolution.scene.state import SceneData, SceneState
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.noise import NoiseModel
from ppfusion.preprocessing.statistics import NORMAL_MAD


class SceneFit(NamedTuple):
    """A converged state, with the data's weights under its noise model."""

    state: SceneState
    data: SceneData
    noise: NoiseFit
    trace: list[float]
    """The log evidence after each update of the noise, without the background's small cost."""
    converged: bool


def _compute_log_evidence(data: SceneData, state: SceneState) -> float:
    """Return the log evidence with the noise's normalizer. An outlier has a bounded cost."""
    misfit = (data.compute_residual(state.predict(data)) / data.noise_sd) ** 2 / 2
    is_outlier = data.weight * data.noise_sd**2 < 0.5
    misfit = np.where(is_outlier, np.minimum(misfit, CONFIG.max_outlier_cost), misfit)
    normalizers = np.log(np.sqrt(2 * np.pi) * data.noise_sd)
    costs = misfit + normalizers * ~(np.isnan(data.y) | data.clipped)
    return -float(costs.sum(dtype=float)) - state.point_complexity - state.field_complexity


def compare_fits(fits: dict[str, SceneFit]) -> dict[str, float]:
    """Return the log evidence of each fit of the same data, up to one constant."""
    return {name: _compute_log_evidence(fit.data, fit.state) for name, fit in fits.items()}


def measure_extended_light(
    data: SceneData, state: SceneState, region: tuple[slice, ...] = ()
) -> float:
    """Return the residual's largest excess at a few times the kernel's width, in deviations."""
    scores = (data.weight**0.5 * data.compute_residual(state.predict(data))).clip(-4, 4).sum((0, 1))
    scores = scores[region]
    centre = np.median(scores)
    noise_sd = np.median(np.abs(scores - centre)) / NORMAL_MAD
    if not data.has_background:  # The level of the sky is not fitted yet.
        scores -= scores.mean()
    peaks = [
        ndimage.gaussian_filter(scores, width, mode="constant").max()
        * (4 * np.pi * width**2) ** (scores.ndim / 4)
        for width in point_search.compute_resolution(state) * np.array([1, 2])
    ]
    return float(max(peaks) / max(noise_sd, 0.5))


def update_field(
    data: SceneData, state: SceneState, round_count: int, warmup_count: int = 0
) -> SceneState:
    """Return `state` with its field refitted. The points alone determine the instrument."""
    remainder = data.subtract_frames(state.predict_points(data))
    fitted = field_fit.fit_field(remainder, state.fix_instrument(), warmup_count, round_count)
    return replace(
        state,
        field=fitted.field,
        background=fitted.background,
        field_complexity=fitted.field_complexity,
    )


def _update_points(data: SceneData, state: SceneState) -> SceneState:
    return point_search.fit_and_prune(data.subtract_frames(state.predict_field(data)), state)


def reveal_points(data: SceneData, state: SceneState) -> SceneState:
    """Return `state` with its points refitted, and any new one that stands out from its field."""
    data = data.subtract_frames(state.predict_field(data))
    revealed = point_search.detect_points(data, state, point_search.compute_resolution(state))
    return point_search.fit_and_prune(
        data, replace(state, points=state.points.join_points(revealed))
    )


def _has_model_error(data: SceneData, state: SceneState) -> bool:
    """Return whether the residual is a large smooth pattern, as under a kernel that is wrong."""
    is_used = data.weight > 0
    residual = data.compute_residual(state.predict(data)) * is_used
    pair_count = np.count_nonzero(is_used[..., 1:] & is_used[..., :-1])
    if not pair_count:
        return False
    variance = np.mean(residual[is_used] ** 2)
    covariance = np.vdot(residual[..., 1:], residual[..., :-1]) / pair_count
    is_large = variance > CONFIG.min_model_error**2 * np.var(data.y[is_used])
    return bool(is_large and covariance > CONFIG.min_error_correlation * variance)


def _refine_misfit(data: SceneData, state: SceneState, noise_model: NoiseModel) -> SceneFit:
    """Return a field under noise at the level of its misfit, after two updates of each.

    The outlier term would discard the brightest cells, where the misfit is largest. Further rounds
    would lower the background without end, to let negative light cancel the kernel's error.
    """
    noise_model, is_used, trace = noise.exclude_outliers(noise_model), data.weight > 0, []
    for _ in range(2):
        data, noise_fit = noise.update_noise(data, noise_model, state.predict(data), 0.0)
        data = replace(data, weight=data.weight * is_used)
        state = field_fit.run_round(data, state).state
        trace.append(_compute_log_evidence(data, state))
    return SceneFit(state, data, noise_fit, trace, converged=True)


def refine_scene(
    data: SceneData, state: SceneState, noise_model: NoiseModel, solver_config: SolverConfig
) -> SceneFit:
    """Alternate between the noise model and the scene until neither changes."""
    has_points = len(state.points.flux) > 0 or state.field is None
    if not has_points and state.kernel_form != "free" and _has_model_error(data, state):
        return _refine_misfit(data, state, noise_model)
    if not has_points:
        # An unconverged misfit would pass for shot noise, whose weights would then preserve it.
        state = field_fit.converge_prediction(data, state)
    step_count = FIELD_CONFIG.noise_interval * FIELD_CONFIG.step_count
    trace: list[float] = []
    noise_model = noise_model.hold_terms(False)
    last_round: field_fit.RoundResult | None = None
    tolerance = FIELD_CONFIG.tolerance
    if state.kernel_form == "free":
        tolerance = FIELD_CONFIG.free_kernel_tolerance
    for _ in range(max(solver_config.max_sweeps // step_count, 1)):
        leverage: np.ndarray | float = min(
            sum(values.size for values in state.points) / data.y.size, 0.9
        )
        if not has_points:
            last_round = last_round or field_fit.run_round(data, state, step_count=0)
            leverage = last_round.compute_leverage()
        previous, previous_sd = state.predict(data), data.noise_sd
        data, noise_fit = noise.update_noise(data, noise_model, previous, leverage)
        converged = np.abs(np.log(data.noise_sd / previous_sd)).max() < CONFIG.noise_tolerance
        # Terms that two fits in a row have chosen are kept, which saves most of the noise's time.
        # While a field's noise still changes, a term may stand for a misfit that is vanishing.
        is_repeated = bool(trace) and noise_fit.model.description == noise_model.description
        noise_model = noise_fit.model.hold_terms(is_repeated and (has_points or bool(converged)))
        if has_points:
            if state.field is not None:
                state = update_field(data, state, 1)
            state = _update_points(data, state)
            converged &= (
                np.mean(data.weight * (state.predict(data) - previous) ** 2)
                < CONFIG.point_tolerance
            )
        else:
            for _ in range(FIELD_CONFIG.noise_interval):
                last_round = field_fit.run_round(data, state)
                state, change = last_round.state, last_round.change
                if change < tolerance:
                    break
            converged &= change < tolerance
        trace.append(_compute_log_evidence(data, state))
        if solver_config.progress:
            solver_config.progress(step_count)
        # An evidence that has stopped rising also ends a cycle between two choices of noise terms.
        converged |= len(trace) > 4 and trace[-1] <= max(trace[:-3])
        if converged and len(trace) > 1:
            break
    if not has_points:
        state = field_fit.run_round(data, state, step_count=0).state
    return SceneFit(state, data, noise_fit, trace, bool(converged))


def _add_field(data: SceneData, state: SceneState, light: Frames) -> SceneState:
    """Return `state` with a field that starts from `light`, and any point that it reveals."""
    resolution = point_search.compute_resolution(state)
    light = ndimage.gaussian_filter(light, resolution / 2, axes=range(2, light.ndim))
    state = field_fit.initialize_field(data, state, light)
    for index in range(3):
        state = update_field(data, state, 2, int(index == 0))
        state = reveal_points(data, state)
    return state


def complete_points(
    data: SceneData,
    state: SceneState,
    allows_field: bool,
    noise_model: NoiseModel,
    solver_config: SolverConfig,
) -> SceneFit:
    """Return the fit of the points of `state`, with a field if that raises the evidence."""
    data = replace(data, weight=point_search.isolate_points(data, state).weight)
    best = _update_points(data, state)
    if allows_field and measure_extended_light(data, best) > CONFIG.min_extended_significance:
        remainder = point_search.estimate_remainder(data, state)
        candidates = [best, _add_field(data, state, remainder)]
        # Faint points on extended light may have stood in for it.
        pixels = state.points.position.round().astype(int).clip(0, np.array(data.space) - 1)
        peaks = state.points.flux.sum(1) * state.mixing[0, 0] * state.kernels[0].max()
        is_embedded = peaks < CONFIG.min_point_contrast * remainder[0].sum(0)[tuple(pixels.T)]
        if is_embedded.any():
            remainder += replace(
                state, points=state.points.select_points(is_embedded)
            ).predict_points(data)
            candidates.append(
                _add_field(
                    data, replace(state, points=state.points.select_points(~is_embedded)), remainder
                )
            )
        best = max(candidates, key=lambda candidate: candidate.compute_log_evidence(data))
    return refine_scene(data, best, noise_model, solver_config)
