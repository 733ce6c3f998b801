"""Fits a non-negative scene to a problem's window, and states the result in the program."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppfusion.choices import Choice
from ppfusion.deconvolution import kernels as kernel_operations
from ppfusion.deconvolution import scene_statistics
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.order_search import run_ensemble
from ppfusion.deconvolution.scene import ensemble, noise, proposals, sampling, search
from ppfusion.deconvolution.scene.config import SEARCH_CONFIG as CONFIG
from ppfusion.deconvolution.scene.field_fit import start_field
from ppfusion.deconvolution.scene.refinement import refine_scene
from ppfusion.deconvolution.scene.state import (
    KNOWN,
    SceneData,
    SceneState,
    select_background_degree,
)
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.models.deconvolution import INK
from ppfusion.noise import InstrumentNoise
from ppfusion.preprocessing.statistics import select_binning_factor

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


class WindowResult(NamedTuple):
    """The program that was selected for the window, and its solution."""

    problem: DeconvolutionProblem
    solution: Solution
    elbos: dict[int, float]
    """The ensemble's ELBO at each number of sources that was tried."""
    choices: tuple[Choice, ...]
    messages: tuple[str, ...]


class _EnsembleProposer:
    """Proposes kernels and mixing weights by the paper's model and ensemble, and runs it once."""

    def __init__(
        self,
        problem: DeconvolutionProblem,
        taps: tuple[int, ...] | None,
        counts: range,
        solver_config: SolverConfig,
    ):
        self.problem, self.taps, self.counts, self.solver_config = (
            problem,
            taps,
            counts,
            solver_config,
        )
        self.elbos: dict[int, float] = {}

    def __call__(self, data: SceneData) -> tuple[Kernels, search.Mixing] | None:
        known = self.problem.preprocessing.known_kernels
        if self.counts == range(1, 2):
            # A stack has too many taps, and a faint scene too little signal, for a free kernel.
            is_faint = select_binning_factor(data.y[0].mean(0)) > 1
            if known is not None or (len(data.y) == 1 and (is_faint or len(data.space) > 2)):
                return None
        return self.fit_instrument(data)

    def fit_instrument(self, data: SceneData) -> tuple[Kernels, search.Mixing]:
        options = replace(self.problem.options, prior=INK)
        identity = search.create_identity(len(data.y), (1,) * len(data.space))
        y = np.where(data.weight > 0, data.y, np.nan) - search.create_state(
            data, identity
        ).predict_background(data)
        y = (y / (np.sqrt(np.nanmean(y**2)) or 1)).astype(np.float32)
        shapes = (
            [self.taps]
            if self.taps
            else scene_statistics.propose_kernel_shapes(y[0].mean(0), False)
        )
        if options.kernels is not None:
            central = kernel_operations.crop_known_kernels(options.kernels, data.space)
            options, shapes = replace(options, kernels=central), [central.shape[1:]]
        for taps in shapes:
            _, result, self.elbos = run_ensemble(
                y, data.clipped, options, taps, self.counts, self.solver_config
            )
            state = result.last_sweep.state
            if not any(map(kernel_operations.is_truncated, state.kernels)):
                break
        gains = state.kernels.reshape(len(y), -1).sum(1)
        kernels = (state.kernels.T / gains).T.astype(float)
        if len(y) == 1 and not options.kernel_prior.signed:
            kernels = kernel_operations.centre_kernel(kernels[0])[None]
        mixing = state.mixing * gains[:, None]
        energy = (state.sources**2).reshape(len(state.sources), -1).sum(1) * (mixing**2).sum(0)
        mixing = mixing[:, np.argsort(-energy, kind="stable")].astype(float)
        return kernels, mixing / np.abs(mixing).max(0)


def _describe_kernel_error(data: SceneData, state: SceneState) -> tuple[str, ...]:
    """Return a warning if draws of a kernel that was fitted to points differ much from it."""
    if state.kernel_form == KNOWN or not len(state.points.flux):
        return ()
    draws = sampling.sample_points(data, state, np.random.default_rng(0))
    errors = [np.sum((next(draws).kernels - state.kernels) ** 2) for _ in range(20)]
    error = np.sqrt(np.mean(errors) / np.sum(state.kernels**2))
    if error < CONFIG.max_kernel_error:
        return ()
    return (f"The points are few or faint, so the kernel is uncertain by {error:.0%}.",)


def fit_scene(
    problem: DeconvolutionProblem,
    taps: tuple[int, ...] | None,
    counts: range,
    solver_config: SolverConfig,
) -> WindowResult:
    """Return the problem with the options that the evidence selects, and its solution."""
    options, known = problem.options, problem.preprocessing.known_kernels
    noise_model = problem.create_noise_model(problem.window_index)
    if not problem.window_covers_frame and isinstance(noise_model, InstrumentNoise):
        noise_model = noise.require_outliers(noise_model)  # The window may have missed them.
    data = noise.create_data(
        problem.frames[problem.window_index],
        problem.find_clipped(problem.window_index),
        noise_model,
        options.zero_border,
        known is None or not proposals.resembles_spike(known),
    )
    proposer = _EnsembleProposer(problem, taps, counts, solver_config)
    request = search.SceneRequest(
        problem.preprocessing.scene_prior,
        known,
        taps,
        1 in counts,
        proposer,
        problem.conditioned_sites.get("mixing"),
    )
    # Only the ensemble can apply a user's prior on the taps or the weights, so it alone fits them.
    defaults = DeconvolutionOptions()
    has_tap_prior = known is None and options.kernel_prior != defaults.kernel_prior
    if has_tap_prior or (len(data.y) > 1 and options.mixing_prior != defaults.mixing_prior):
        kernels, mixing = proposer.fit_instrument(data)
        request = request._replace(
            known_kernels=kernels if known is None else known,
            known_mixing=mixing,
            allows_one_source=mixing.shape[1] == 1,
        )
    fit, choices = search.search_scene(data, request, noise_model, solver_config)

    preprocessing = problem.preprocessing
    margin = search.measure_blur_margin(fit) if known is None else np.inf
    if margin < CONFIG.min_blur_margin:
        known = search.create_identity(len(data.y), fit.state.grid.taps).astype(np.float32)
        state = start_field(data, search.create_state(data, known, fit.state.mixing))
        fit = refine_scene(data, state, noise_model, solver_config)._replace(converged=True)
        preprocessing = replace(preprocessing, known_kernels=known, is_blur_identified=False)
        choices = (Choice("blur", "none", "a fitted kernel", -margin, "kernel"),)
    messages = _describe_kernel_error(fit.data, fit.state)
    state, noise_model = fit.state, fit.noise.model
    if known is None and state.kernel_form == KNOWN:
        state = replace(state, kernel_form="free")

    has_planes = preprocessing.colour_axis is not None
    noise_scale = noise_model.map_arrays(
        lambda values: np.float32(values if has_planes else values[:, 0])
    ).scale
    options = replace(
        options,
        kernel_size=state.grid.taps,
        kernels=known,
        kernel_form="free" if known is not None else state.kernel_form,
        num_sources=state.mixing.shape[1],
        num_points=len(state.points.flux),
        smooth=state.field is not None,
        smooth_period=None if state.field is None else state.field.period,
        background_degree=select_background_degree(data.space),
        clipped=data.clipped.reshape(problem.y.shape) if data.clipped.any() else None,
        noise=noise_model.to_option(),
        noise_scale=noise_scale,
    )
    solution = ensemble.build_solution(fit._replace(state=state), options, has_planes)
    if problem.conditioned_sites:
        solution = solution._replace(
            posterior=solution.posterior.drop_sites(*problem.conditioned_sites)
        )
    problem = replace(problem, options=options, preprocessing=preprocessing)
    return WindowResult(problem, solution, proposer.elbos, choices + noise_model.choices, messages)
