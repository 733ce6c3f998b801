"""The strategies that fit surveyed channels: without filters, at given orders, or at any order."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from ppfusion.choices import Choice
from ppfusion.fusion.config import (
    EXPOSURES,
    GHOSTS,
    LIMITS,
    NOISE_OPTIONS,
    ORDER,
    WINDOWS,
    FusionOptions,
    FusionPreprocessing,
)
from ppfusion.fusion.exposures import propose_exposures, validate_direction
from ppfusion.fusion.initialization import estimate_log_exposures
from ppfusion.fusion.order import (
    FilterSolver,
    build_tap_mask,
    estimate_order,
    estimate_subspace,
    refine_shifts,
    select_held_out_blocks,
)
from ppfusion.fusion.problem import FusionProblem
from ppfusion.fusion.room.fitting import RoomResult, compute_min_length, fit_room
from ppfusion.fusion.solver import FusionSolver
from ppfusion.fusion.state import FusionData
from ppfusion.fusion.subspace import SignalSubspace
from ppfusion.fusion.survey import ChannelRanges, ChannelSurvey
from ppfusion.fusion.windows import (
    select_informative_window,
    select_stratified_cells,
    select_track_window,
)
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.model_selection import BisectionSearch
from ppfusion.inference.solution import Solution
from ppfusion.models.fusion import EXTRA_MARGIN
from ppfusion.pipeline import tabulate_evidence
from ppfusion.preprocessing.observations import Observations


class FusionResult(NamedTuple):
    """A problem, the solver that fitted it, and the result of the solver's sweeps."""

    problem: FusionProblem
    solver: FusionSolver
    optimization: OptimizationResult
    evidence: xr.DataArray | None = None
    choices: tuple[Choice, ...] = ()

    @property
    def solution(self) -> Solution:
        """The guide, with kernels of the problem's size."""
        return self.solver.build_solution(self.optimization, self.problem.options.kernel_shape)

    def select_reference(self) -> FusionResult:
        """Return the result with the least noisy sensor as its reference."""
        noise_sd = np.exp(self.optimization.last_sweep.state.log_noise.mean(1))
        reference = self.problem.select_reference(-noise_sd)
        return self._replace(problem=self.problem.replace_preprocessing(reference=reference))

    def compute_mean_residual(self) -> float:
        """Return the mean absolute residual, in the data's units."""
        problem, sites = self.problem, self.optimization.last_sweep.state._asdict()
        residuals = problem.y - problem.evaluate_curves(sites, problem.compute_drives(sites))
        scales = problem.preprocessing.channel_scales[problem.active_channels]
        return float(np.nanmean(np.abs(residuals).T * scales))


def select_subset(problem: FusionProblem, seed: int) -> FusionProblem:
    """Return `problem` restricted to the part of the data that the program sees.

    Raises:
        ValueError: The noise varies with position, and the grid is too large.
    """
    kernel_shape, frames = problem.options.kernel_shape, problem.frames
    if problem.options.noise_varies == "position":
        limit = LIMITS.max_position_cell_count
        if frames[0].size > limit:
            raise ValueError(f'noise="position" is limited to {limit:,} cells per channel.')
        return problem.replace_subset(window=tuple((0, size) for size in frames.shape[2:]))
    if len(kernel_shape) == 1:
        return problem.replace_subset(window=select_track_window(frames))
    if kernel_shape:
        window = select_informative_window(frames, 4 * max(kernel_shape), WINDOWS.cell_count)
        return problem.replace_subset(window=window)
    return problem.replace_subset(cell_indices=select_stratified_cells(frames, seed))


@dataclass(frozen=True)
class FusionFitter:
    """The validated arguments of `fuse`, and the survey of its channels."""

    observations: Observations
    colour_axis: int | None
    sample_rate: float | None
    response: str
    noise: str
    known_noise_sd: Float[np.ndarray, " channel"] | None
    priors: FusionOptions
    """Only its fields `prior`, `kernel_sd` and `curvature_sd` are set."""
    saturation: float | None
    log_exposures: Float[np.ndarray, " channel"] | None
    reference: int | None
    """A sensor, or None if the user has named none."""
    survey: ChannelSurvey
    solver_config: SolverConfig

    def _build_preprocessing(
        self, allow_subpixel: bool, is_camera: bool
    ) -> tuple[FusionPreprocessing, ChannelRanges]:
        survey = self.survey
        geometry = survey.compute_geometry(allow_subpixel)
        ranges = survey.compute_ranges(is_camera, self.saturation, self.noise == "gaussian")
        preprocessing = FusionPreprocessing(
            colour_axis=self.colour_axis,
            sample_rate=self.sample_rate,
            active_channels=tuple(survey.active_channels),
            sensor_indices=geometry.sensor_indices,
            channel_shapes=survey.shapes,
            grid_shape=geometry.grid_shape,
            placement_matrices=np.array([placement.matrix for placement in geometry.placements]),
            placement_offsets=np.array([placement.offset for placement in geometry.placements]),
            channel_offsets=ranges.offsets,
            channel_scales=ranges.scales,
            clip_levels=ranges.clip_levels,
            censoring_limits=ranges.censoring_limits,
            middle_reading=ranges.middle_reading,
            reference=self.reference,
            clock_drifts=survey.clock_drifts if survey.clock_drifts.any() else None,
            dropouts=tuple(survey.dropouts),
        )
        return preprocessing, ranges

    def _build_problem(self, kernel_shape: tuple[int, ...], is_camera: bool) -> FusionProblem:
        survey = self.survey
        response = "tanh" if self.response == "auto" else self.response
        if is_camera:
            response = "camera"
        noise = self.noise
        if noise == "auto":
            has_pointwise_spline = is_camera or (response == "flexible" and not kernel_shape)
            noise = "level+student_t" if has_pointwise_spline else "channel"
        noise_varies, heavy_tails = NOISE_OPTIONS[noise]
        preprocessing, ranges = self._build_preprocessing(not kernel_shape, is_camera)
        log_exposures = None
        if self.log_exposures is not None:
            active_exposures = self.log_exposures[survey.active_channels]
            log_exposures = active_exposures - active_exposures.mean()
            unit = -float(active_exposures.mean())
            preprocessing = replace(preprocessing, log_radiance_unit=unit)
        least_noise = ranges.quantization_sd
        if self.known_noise_sd is not None:
            least_noise = (self.known_noise_sd / ranges.scales.clip(1e-300))[survey.active_channels]
        options = replace(
            self.priors,
            shares_noise=noise == "gaussian",
            kernel_size=kernel_shape,
            margin=max(kernel_shape, default=0) + EXTRA_MARGIN,
            log_exposures=log_exposures,
            response=response,
            noise_varies=noise_varies,
            heavy_tails=heavy_tails,
            outlier_rate=GHOSTS.outlier_rate if is_camera and heavy_tails else None,
            least_noise=least_noise,
            limits=ranges.censoring_limits if np.isfinite(ranges.censoring_limits).any() else None,
        )
        problem = FusionProblem(self.observations, options, preprocessing)
        problem = select_subset(problem, self.solver_config.seed)
        if is_camera and log_exposures is None:
            data = FusionData.from_options(problem.y, problem.options)
            return problem.replace_options(log_exposures=estimate_log_exposures(data))
        return problem

    def _build_solver(
        self, kernel_shape: tuple[int, ...], is_camera: bool = False
    ) -> tuple[FusionProblem, FusionSolver]:
        problem = self._build_problem(kernel_shape, is_camera)
        return problem, FusionSolver(problem.y, problem.options, self.solver_config)

    def _fit_pointwise(self, is_camera: bool) -> FusionResult:
        return self._solve_pointwise(self._build_problem((), is_camera))

    def _solve_pointwise(self, problem: FusionProblem) -> FusionResult:
        solver = FusionSolver(problem.y, problem.options, self.solver_config)
        drives = solver.initial_responses.drives.reshape(len(problem.y), -1)
        eigenvalues, eigenvectors = np.linalg.eigh(drives @ drives.T / drives.shape[1])
        gains = eigenvectors[:, -1] * np.sqrt(eigenvalues[-1]) / solver.initial_responses.signal_sd
        return FusionResult(problem, solver, solver.maximize_elbo(solver.initialize_state(gains)))

    def _fit_timed_bracket(self) -> FusionResult:
        """Fit at the listed exposures, or at those that the frames show if the ELBO prefers them.

        Raises:
            ValueError: The listed exposures run backwards.
        """
        assert self.log_exposures is not None
        active = self.survey.active_channels
        validate_direction(self.log_exposures[active], self.survey.offsets[active])
        listed = self._fit_pointwise(is_camera=True)
        units = listed.problem.preprocessing
        black_level = -units.channel_offsets[active[0]] / units.channel_scales[active[0]]
        proposal = propose_exposures(listed.solver.data, black_level)
        if proposal is None:
            return listed
        corrected = self._solve_pointwise(listed.problem.replace_options(log_exposures=proposal))
        lead = corrected.optimization.elbo - listed.optimization.elbo
        lead -= EXPOSURES.min_gain * np.count_nonzero(listed.problem.is_uncensored)
        options = ("corrected", "as listed") if lead > 0 else ("as listed", "corrected")
        choice = Choice("exposures", *options, float(abs(lead)), "exposure_times")
        return (corrected if lead > 0 else listed)._replace(choices=(choice,))

    def fit_unfiltered(self) -> FusionResult:
        """Fit a bracket as one camera, and other data as separate sensors.

        Three or more frames that never clip could be either, so both models are tried.
        """
        if self.log_exposures is not None:
            return self._fit_timed_bracket()
        if not (self.response == "auto" and self.survey.is_bracket):
            return self._fit_pointwise(is_camera=False)
        camera = self._fit_pointwise(is_camera=True)
        is_clipped = camera.problem.options.limits is not None
        if is_clipped or len(self.survey.active_channels) == 2:
            return camera
        sensors = self._fit_pointwise(is_camera=False)
        return min(camera, sensors, key=FusionResult.compute_mean_residual)

    def fit_orders(self, orders: Int[np.ndarray, "channel axis"]) -> FusionResult:
        """Fit filters with the given number of taps."""
        survey, capacity = self.survey, tuple(orders.max(0).tolist())
        if max(capacity) == 1 and (len(capacity) > 1 or self.log_exposures is not None):
            return self.fit_unfiltered()
        free_taps = build_tap_mask(capacity, orders[survey.active_channels])
        problem, solver = self._build_solver(capacity)
        subspace = estimate_subspace(solver, max(capacity))
        if np.ptp([survey.lags[channel] for channel in survey.active_channels], axis=0).any():
            shifts = refine_shifts(subspace, free_taps)
            if shifts.any():
                survey.shift_sensors(shifts)
                problem, solver = self._build_solver(capacity)
                subspace = estimate_subspace(solver, max(capacity))
        if not free_taps.all():
            problem = problem.replace_options(known_taps=np.where(free_taps, np.nan, 0))
        result = FilterSolver(solver, subspace).fit_taps(free_taps, survey.is_bracket)
        return FusionResult(problem, solver, result)

    def fit_room(self) -> RoomResult:
        """Fit long filters, reverberation and coloured noise.

        Raises:
            ValueError: The data are not tracks, or are too short.
        """
        if not self.suits_room:
            raise ValueError(
                f'kernel_size="long" needs tracks of {compute_min_length(self.sample_rate):,} '
                'samples or more, response="auto" or "linear", noise="auto" or "channel", '
                "and the default priors."
            )
        preprocessing, _ = self._build_preprocessing(allow_subpixel=False, is_camera=False)
        return fit_room(self.observations, preprocessing, self.solver_config, self.noise == "auto")

    @property
    def suits_room(self) -> bool:
        """Whether the data and the arguments allow the room program."""
        lengths = self.survey.shapes * self.survey.zooms
        is_long = lengths[self.survey.active_channels].max() >= compute_min_length(self.sample_rate)
        is_track = self.observations.values.ndim == 2
        is_allowed = self.response in ("auto", "linear") and self.noise in ("auto", "channel")
        is_allowed &= self.priors == FusionOptions(prior="modulated")
        return bool(is_track and is_long and is_allowed)

    def search_order(self, order_by: str) -> tuple[FusionResult | RoomResult, tuple[Choice, ...]]:
        """Choose the room program or short filters, and their order by the ELBO or "held_out"."""
        if self.survey.is_bracket:
            return self.fit_unfiltered(), ()
        shape = self.observations.to_planes(self.colour_axis).shape[2:]
        max_order = max(min(ORDER.max_orders[len(shape) - 1], min(shape) // 8), 1)
        subspace = estimate_subspace(self._build_solver((max_order,) * len(shape))[1], max_order)
        initial_order = estimate_order(subspace, max_order)
        room = self.fit_room() if self.suits_room else None
        if room is not None and initial_order == max_order:
            return room, (Choice("filters", "long", "short", None, "kernel_size"),)
        if len(shape) > 1:
            max_order = min((initial_order + 2) | 1, max_order)
        elif initial_order < ORDER.default_capacity - 3:
            max_order = min(ORDER.default_capacity, max_order)
        problem, solver = self._build_solver((max_order,) * len(shape))
        if room is None:
            return self._search_short_filters(
                problem, solver, subspace, initial_order, order_by
            ), ()

        cell_count = np.isfinite(problem.y).sum()
        comparison = room.compare_short_filters(problem.preprocessing)
        if comparison.is_excluded:
            return room, (Choice("filters", "long", "short", None, "kernel_size"),)
        room_elbo = cell_count * comparison.cell_elbo
        trial_config = self.solver_config._replace(max_sweeps=ORDER.trial_sweep_count)
        filters = FilterSolver(FusionSolver(problem.y, problem.options, trial_config), subspace)
        trial = filters.fit_taps(filters.select_taps(initial_order), best_elbo=room_elbo)
        lead = room_elbo - trial.elbo
        if lead < ORDER.max_trial_deficit * cell_count:
            short = self._search_short_filters(problem, solver, subspace, initial_order, order_by)
            lead = room_elbo - short.optimization.elbo
            if lead < 0:
                return short, (Choice("filters", "short", "long", float(-lead), "kernel_size"),)
        return room, (Choice("filters", "long", "short", float(lead), "kernel_size"),)

    def _search_short_filters(
        self,
        problem: FusionProblem,
        solver: FusionSolver,
        subspace: SignalSubspace,
        initial_order: int,
        order_by: str,
    ) -> FusionResult:
        """Search the orders up to the size of the kernels in `problem`."""
        max_order, axis_count = max(problem.options.kernel_shape), len(problem.options.kernel_shape)
        if order_by == "held_out":
            is_held_out = select_held_out_blocks(problem.y.shape)
            training_y = np.where(is_held_out, np.nan, problem.y)
            training_solver = FusionSolver(training_y, problem.options, self.solver_config)
            filters = FilterSolver(training_solver, subspace)
            search = BisectionSearch(
                filters, lambda result: solver.compute_log_likelihood(result, is_held_out)
            )
            order = search.search_order(initial_order, max_order)
            solver.set_free_taps(filters.select_taps(order))
            result = solver.maximize_elbo(search.best[order].last_sweep.state)
        else:
            search = BisectionSearch(FilterSolver(solver, subspace))
            order = search.search_order(initial_order, max_order)
            result = search.best[order]
        problem = problem.replace_options(kernel_size=(order,) * axis_count)
        evidence = tabulate_evidence("kernel_size", search.scores, order)
        return FusionResult(problem, solver, result, evidence)
