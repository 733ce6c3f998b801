"""The search over a scene's terms and its kernels' form."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.choices import Choice
from ppfusion.deconvolution import kernels as kernel_operations
from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene import point_search, proposals
from ppfusion.deconvolution.scene.config import FIELD_CONFIG
from ppfusion.deconvolution.scene.config import SEARCH_CONFIG as CONFIG
from ppfusion.deconvolution.scene.field_fit import (
    fit_new_field,
    run_round,
    start_field,
)
from ppfusion.deconvolution.scene.noise import remove_leakage
from ppfusion.deconvolution.scene.refinement import (
    SceneFit,
    compare_fits,
    complete_points,
    refine_scene,
)
from ppfusion.deconvolution.scene.state import KNOWN, Points, SceneData, SceneState
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.models.scene import build_parametric_kernels, get_shape_prior
from ppfusion.noise import NoiseModel
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.statistics import fill_missing

type Mixing = Float[np.ndarray, "channel source"]


class SceneRequest(NamedTuple):
    """What the user fixed."""

    prior: str
    known_kernels: Kernels | None
    taps: tuple[int, ...] | None
    allows_one_source: bool
    propose_instrument: Callable[[SceneData], tuple[Kernels, Mixing] | None]
    """Runs the paper's ensemble, where it applies, for the kernels and weights of a field."""
    known_mixing: Mixing | None = None

    def create_state(self, data: SceneData, mixing: Mixing | None = None) -> SceneState:
        """Return an empty scene under the known kernels."""
        assert self.known_kernels is not None
        if self.known_mixing is None:
            return create_state(data, self.known_kernels, mixing)
        state = create_state(data, self.known_kernels, self.known_mixing.astype(float))
        return replace(state, learns_mixing=False)


def create_state(data: SceneData, kernels: Kernels, mixing: Mixing | None = None) -> SceneState:
    """Return an empty scene on the data's lower envelope. By default there is one source."""
    y = np.where(data.weight > 0, data.y, np.nan)
    background = np.array(
        [[proposals.fit_lower_envelope(plane, data.basis) for plane in planes] for planes in y]
    )
    if mixing is None:
        light = fill_missing(y, len(data.space)) - np.tensordot(background, data.basis, 1)
        levels = light.reshape(len(y), -1).std(1) + 1e-6
        mixing = (levels / levels.max())[:, None]
    grid = ConvolutionGrid(data.space, kernels.shape[1:])
    points = Points.create_empty(y.shape[1], len(data.space))
    return SceneState(grid, KNOWN, kernels.astype(float), mixing, background, points)


def create_identity(channel_count: int, taps: tuple[int, ...]) -> Kernels:
    kernels = np.zeros((channel_count, *taps))
    for kernel in kernels:
        kernel[tuple(width // 2 for width in taps)] = 1
    return kernels


def _fit_points(
    data: SceneData, request: SceneRequest
) -> tuple[SceneState | None, dict[str, float]]:
    """Return the points, if the data suggest any, and the evidence of each form of kernel."""
    known = request.known_kernels
    image = fill_missing(np.where(data.weight > 0, data.y, np.nan)[0], len(data.space)).mean(0)
    noise_sd = float(np.quantile(data.noise_sd[0], 0.25)) / data.y.shape[1] ** 0.5
    peaks = proposals.find_compact_peaks(image, noise_sd, None if known is None else known[0])
    if peaks is not None and known is not None:
        widths = kernel_operations.compute_width(known[0]) / kernel_operations.WIDTH_PER_SD
        # The peaks' width is measured from 0.7 pixels upward, in coarse steps.
        if peaks.width > CONFIG.max_point_width * max(float(scipy.stats.gmean(widths)), 1):
            peaks = None
    if peaks is None and request.prior != "points":
        return None, {}
    if known is not None:
        state = request.create_state(data)
        # A stack's puncta have a size, which a point lacks. Wide stars suggest a wrong kernel.
        may_be_resolved = len(data.space) > 2 and request.prior != "points"
        if may_be_resolved and point_search.estimate_object_size(data, state) > CONFIG.max_point_sd:
            return None, {}
        state = point_search.add_points(data, state)
        forms: dict[str, float] = {}
    else:
        state = create_state(data, create_identity(len(data.y), (1,) * len(data.space)))
        width = CONFIG.initial_width if peaks is None else peaks.width
        state, forms = point_search.search_kernels(data, state, width, request.taps)
    if not len(state.points.flux) and request.prior != "points":
        return None, {}
    return state, forms


def _match_parametric_kernels(state: SceneState) -> SceneState | None:
    """Return `state` with the Gaussian or Moffat kernels that resemble its own, if any do."""
    taps, kernels = state.grid.taps, state.kernels
    if len(kernels) > 1:
        return None
    matches = []
    for form in ("gaussian", "moffat"):
        # A second channel is free to move, which the first is not.
        def build_kernel(shape: np.ndarray, form: str = form) -> np.ndarray:
            return np.asarray(build_parametric_kernels(form, np.stack([shape, shape]), taps)[1])

        result = scipy.optimize.least_squares(
            lambda shape, build_kernel=build_kernel: (build_kernel(shape) - kernels[0]).ravel(),
            get_shape_prior(form, taps)[0],
            bounds=(-5, 5),
        )
        matches.append((result.cost * (2 if form == "moffat" else 1), form, result.x))
    cost, form, shape = min(matches, key=lambda match: match[0])
    if cost > (1 - CONFIG.min_parametric_match) * np.sum(kernels**2):
        return None
    return replace(state, kernel_form=form, kernel_parameters=shape[None])


def _restart_wider(data: SceneData, state: SceneState) -> SceneState:
    """Return the better of `state` and a new field under wider, round Gaussian kernels.

    A faint field goes dark between its features under the narrow start, which then stays narrow.
    """
    axis_count, shape = len(data.space), state.kernel_parameters.copy()
    log_widths = shape[:, axis_count : 2 * axis_count]
    log_widths[:] = log_widths.max(1, keepdims=True) + math.log(CONFIG.restart_factor)
    shape[:, 2 * axis_count :] = 0
    start = create_state(data, create_identity(len(data.y), state.grid.taps))
    alternative = fit_new_field(
        data, replace(start, kernel_form="gaussian", kernel_parameters=shape)
    )
    return max(state, alternative, key=lambda candidate: candidate.compute_log_evidence(data))


def _fit_gaussian_kernels(data: SceneData, taps: tuple[int, ...] | None) -> SceneState:
    """Grow Gaussian kernels from a narrow start, and their size with them unless it is given."""
    shape, lengths = None, np.full(len(data.space), CONFIG.initial_taps[: len(data.space)][-1])
    while True:
        sizes = taps or tuple(
            int(min(length, size // 2)) | 1 for length, size in zip(lengths, data.space)
        )
        if shape is None:
            shape = np.tile(get_shape_prior("gaussian", sizes)[0], (len(data.y), 1)).astype(float)
            shape[:, len(sizes) : 2 * len(sizes)] = np.log(CONFIG.initial_width)
        state = create_state(data, create_identity(len(data.y), sizes))
        state = fit_new_field(data, replace(state, kernel_form="gaussian", kernel_parameters=shape))
        shape = state.kernel_parameters
        needed = np.exp(shape[:, len(sizes) : 2 * len(sizes)]).max(0)
        can_grow = (5 * needed > sizes) & (np.array(sizes) < np.array(data.space) // 2)
        if taps or not can_grow.any():
            return state if len(data.space) > 2 else _restart_wider(data, state)
        lengths = np.maximum(lengths, 9 * needed + 3)


def _describe_choice(subject: str, evidence: dict[str, float], argument: str) -> tuple[Choice, ...]:
    if len(evidence) < 2:
        return ()
    best, second = sorted(evidence, key=evidence.__getitem__, reverse=True)[:2]
    return (Choice(subject, best, second, evidence[best] - evidence[second], argument),)


def _search_smooth_scenes(
    data: SceneData, request: SceneRequest, noise_model: NoiseModel, solver_config: SolverConfig
) -> tuple[SceneFit, dict[str, float]]:
    """Return the best smooth field, and the evidence of each form of kernel that was tried."""
    proposal = request.propose_instrument(data) if request.known_mixing is None else None
    if request.known_kernels is not None:
        state = request.create_state(data, None if proposal is None else proposal[1])
    elif proposal is not None:
        state = replace(create_state(data, *proposal), kernel_form="free")
        if len(data.space) == 2:
            data = replace(data, pooling_width=FIELD_CONFIG.blind_pooling_width)
    else:
        state = _fit_gaussian_kernels(data, request.taps)
    if state.field is None:
        data = remove_leakage(data, state.kernels, noise_model)
        state = start_field(data, state)
    fit = refine_scene(data, state, noise_model, solver_config)
    parametric = _match_parametric_kernels(fit.state) if state.kernel_form == "free" else None
    if parametric is None:
        return fit, {}
    alternative = refine_scene(
        fit.data, start_field(fit.data, parametric), fit.noise.model, solver_config
    )
    fits = {candidate.state.kernel_form: candidate for candidate in (fit, alternative)}
    evidence = compare_fits(fits)
    return fits[max(evidence, key=evidence.__getitem__)], evidence


def _has_only_resolved_points(fit: SceneFit) -> bool:
    """Return whether separate points fit within the noise. A field would only cost more."""
    state = fit.state
    if state.field is not None or not len(state.points.flux):
        return False
    unresolved_flux = point_search.measure_unresolved_flux(state.points, state.kernels[0])
    is_resolved = unresolved_flux < CONFIG.max_unresolved_flux
    return is_resolved and point_search.fits_within_noise(fit.data, state)


def search_scene(
    data: SceneData, request: SceneRequest, noise_model: NoiseModel, solver_config: SolverConfig
) -> tuple[SceneFit, tuple[Choice, ...]]:
    """Return the candidate with the highest evidence, and the choices that it stands for."""
    fits: dict[str, SceneFit] = {}
    forms: dict[str, float] = {}
    state = None
    if request.prior != "smooth" and request.allows_one_source:
        state, forms = _fit_points(data, request)
    form_choices = _describe_choice("kernel form", forms, "kernel")
    if state is not None:
        fit = complete_points(data, state, request.prior != "points", noise_model, solver_config)
        if request.prior == "points" or _has_only_resolved_points(fit):
            return fit, form_choices
        name = "points" if fit.state.field is None else "points and smooth"
        fits[name] = fit
        # A field under the points' kernel shows cheaply whether the full search could win.
        alternative = replace(
            create_state(fit.data, fit.state.kernels, fit.state.mixing), learns_mixing=False
        )
        evidence = compare_fits(
            {name: fit, "smooth": fit._replace(state=fit_new_field(fit.data, alternative))}
        )
        squared_scores = np.minimum(
            data.weight * data.compute_residual(fit.state.predict(data)) ** 2, 25
        )
        if evidence[name] > evidence["smooth"] and squared_scores.mean() < CONFIG.max_misfit:
            return fit, _describe_choice("scene", evidence, "prior") + form_choices
    fits["smooth"], forms = _search_smooth_scenes(data, request, noise_model, solver_config)
    evidence = compare_fits(fits)
    best = max(evidence, key=evidence.__getitem__)
    if best == "smooth":
        form_choices = _describe_choice("kernel form", forms, "kernel")
    return fits[best], _describe_choice("scene", evidence, "prior") + form_choices


def measure_blur_margin(fit: SceneFit) -> float:
    """Return the nats by which a blind fit beats a field without blur; 0 for a mere shift."""
    state, data = fit.state, fit.data
    if all(map(kernel_operations.is_near_identity, state.kernels)):
        return 0.0
    if len(state.points.flux) or len(state.kernels) > 1:
        return np.inf
    if state.field is None:
        return 0.0
    # A single tap has no gradient, so it stays put in the form that is compiled already.
    sharp = create_state(data, create_identity(1, state.grid.taps))
    parameters = sharp.kernel_parameters
    if state.kernel_form not in (KNOWN, "free"):
        parameters = get_shape_prior(state.kernel_form, state.grid.taps)[0][None]
        parameters[:, len(data.space) : 2 * len(data.space)] = math.log(1e-3)
    sharp = replace(sharp, kernel_form=state.kernel_form, kernel_parameters=parameters)
    sharp = fit_new_field(data, sharp)
    complexity = float(run_round(data, sharp, step_count=0).covariance.complexity.sum())
    return state.compute_log_evidence(data) + data.compute_misfit(sharp.predict(data)) + complexity
