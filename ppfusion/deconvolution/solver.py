"""Runs the deconvolution sweep on blurred frames, and converts its result to a `Solution`."""

from dataclasses import replace
from typing import cast

import jax
import numpy as np
import scipy
from jaxtyping import Bool, Float

from ppfusion.deconvolution.config import SWEEP_CONFIG as CONFIG
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.deconvolution.updates import ModelStructure, SweepData, VariationalState, run_sweep
from ppfusion.guide import make_factor, make_gamma_factor
from ppfusion.inference import coordinate_ascent
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.noise import GaussianNoise, NoiseModel
from ppfusion.operators import ConvolutionGrid


def create_structure(
    options: DeconvolutionOptions, space: tuple[int, ...], taps: tuple[int, ...], is_photo: bool
) -> ModelStructure:
    """Return the structure of the sweep for frames of shape `space`."""
    assert options.prior is not None
    return ModelStructure(
        ConvolutionGrid(space, taps, shares_shape=is_photo and len(taps) == 2),
        options.prior,
        options.mixing_prior,
        options.kernel_prior if options.kernels is None else None,
        options.background,
        options.zero_border,
    )


class DeconvolutionSolver:
    """Coordinate ascent on frames `y` of unit scale, which are NaN where missing."""

    def __init__(
        self,
        y: Frames,
        structure: ModelStructure,
        solver_config: SolverConfig,
        clipped: Bool[np.ndarray, "channel plane *space"] | None = None,
        noise_model: NoiseModel | None = None,
    ):
        self.y = y
        self.structure = structure
        self.solver_config = solver_config
        self.clipped = clipped
        self.noise_model = noise_model or GaussianNoise()
        self.grid = grid = structure.grid
        self.support_index = grid.get_support(structure.zero_border)

        is_observed = ~np.isnan(y)
        tolerance = CONFIG.signed_tolerance if structure.source_prior.signed else CONFIG.tolerance
        self.tolerance: float = max(tolerance * float(is_observed.sum()), 1e-3)
        noise_weights = self.noise_model.weights
        weights = np.where(is_observed, 1 if noise_weights is None else noise_weights, 0)
        if (weights == weights[:, :1]).all():
            weights = weights[:, :1]
        support = np.zeros(grid.shape, y.dtype)
        support[self.support_index] = 1
        self.data = SweepData(
            y=grid.embed_values(np.nan_to_num(y), grid.frame),
            weight=grid.embed_values(weights.astype(y.dtype), grid.frame),
            clipped=None
            if clipped is None
            else grid.embed_values(clipped.astype(y.dtype), grid.frame),
            support=support,
            num_cells=np.float64(y.size),
            num_observed=np.float64(is_observed.sum()),
            known_precision=np.float64(self.noise_model.known_precision),
            added_noise_variance=np.float64(0),
            learns_hyperparameters=np.True_,
            pixel_step_count=np.int32(CONFIG.pixel_step_count),
            structure=replace(structure, grid=grid.maximize_frame()),
        )

    def create_state(
        self,
        sources: Float[np.ndarray, "source plane *space"],
        mixing: Float[np.ndarray, "channel source"],
        kernels: Kernels,
        noise_sd: float,
    ) -> VariationalState:
        """Return an initial state. `sources` lie on the frame's grid or on the padded one."""
        source_prior, mixing_prior = self.structure.source_prior, self.structure.mixing_prior
        if sources.shape[2:] != self.grid.shape:
            sources = self.grid.pad_scene(sources, "constant" if source_prior.signed else "edge")
        kernel_prior = self.structure.kernel_prior
        tap_scale = float(np.mean(np.abs(kernels)))
        state = VariationalState(
            sources=sources * self.data.support,
            source_loc=sources,
            mixing=mixing,
            mixing_variance=np.zeros_like(mixing),
            kernels=kernels,
            kernel_variance=np.zeros_like(kernels),
            background=np.zeros(self.y.shape[:2]),
            excess=np.zeros(() if self.clipped is None else self.data.y.shape),
            log_noise_precision=-2 * np.log(noise_sd),
            source_hyper=source_prior.initialize_hyper(),
            mixing_hyper=mixing_prior.broadcast_hyper(
                mixing_prior.initialize_hyper(), len(sources)
            ),
            kernel_hyper={} if kernel_prior is None else kernel_prior.initialize_hyper(tap_scale),
        )
        converted = jax.tree.map(lambda value: np.asarray(value, self.y.dtype), state)
        return cast(VariationalState, converted)

    def run_annealed_sweeps(
        self,
        state: VariationalState,
        added_noise_sd: float,
        sweep_count: int,
        pixel_step_count: int = CONFIG.pixel_step_count,
    ) -> VariationalState:
        """Return the state after sweeps with a fixed source prior and increased noise."""
        data = replace(
            self.data,
            added_noise_variance=np.float64(added_noise_sd**2),
            learns_hyperparameters=np.False_,
            pixel_step_count=np.int32(pixel_step_count),
        )
        solver_config = self.solver_config._replace(max_sweeps=sweep_count)
        result = coordinate_ascent.maximize_elbo(run_sweep, data, state, solver_config, 0.0)
        return cast(VariationalState, result.last_sweep.state)

    def warm_up_pixels(
        self, state: VariationalState, step_count: int = CONFIG.warmup_step_count
    ) -> VariationalState:
        """Return `state` with only its pixels updated."""
        updated = self.run_annealed_sweeps(state, 0, 1, step_count)
        return state._replace(sources=updated.sources, source_loc=updated.source_loc)

    def maximize_elbo(
        self, state: VariationalState, best_elbo: float = -np.inf
    ) -> OptimizationResult:
        """Sweep from `state` until convergence, or until `best_elbo` is out of reach."""
        return coordinate_ascent.maximize_elbo(
            run_sweep, self.data, state, self.solver_config, self.tolerance, best_elbo
        )

    def _compute_prediction_moments(self, result: OptimizationResult) -> tuple[Frames, Frames]:
        """Return the posterior mean and variance of each cell's prediction."""
        state, grid = result.last_sweep.state, self.grid
        # The prior confines a pixel near zero, so its variance is about its squared mean.
        precision = result.last_sweep.factors.sources.precision
        pixel_variance = np.minimum(1 / precision, state.sources**2)

        def propagate_moment(pixels: np.ndarray, power: int) -> Frames:
            scene = np.tensordot(state.mixing**power, pixels[grid.get_corner_index(grid.scene)], 1)
            kernels = state.kernels[:, None] ** power
            return np.asarray(scipy.signal.oaconvolve(scene, kernels, "valid", grid.axes))

        mean = propagate_moment(state.sources, 1) + np.expand_dims(state.background, grid.axes)
        return mean, np.maximum(propagate_moment(pixel_variance, 2), 0)

    def _replace_noise_model(self, noise_model: NoiseModel) -> DeconvolutionSolver:
        return DeconvolutionSolver(
            self.y, self.structure, self.solver_config, self.clipped, noise_model
        )

    def fit_noise_model(
        self, result: OptimizationResult, noise_model: NoiseModel
    ) -> tuple[DeconvolutionSolver, OptimizationResult]:
        """Continue a `result` for uniform noise under `noise_model`. Return the last solver too."""
        solver = self
        if noise_model.learns_weights:
            for _ in range(noise_model.max_updates):
                state = result.last_sweep.state
                mean, variance = solver._compute_prediction_moments(result)
                precision = np.exp(state.log_noise_precision)
                noise_model = noise_model.update(self.y, mean, variance, precision)
                if noise_model.has_converged(solver.noise_model):
                    break
                if noise_model.precision is not None or not noise_model.learns_precision:
                    log_precision = np.log(noise_model.precision or 1.0, dtype=np.float32)
                    state = state._replace(log_noise_precision=log_precision)
                solver = self._replace_noise_model(noise_model)
                result = solver.maximize_elbo(state)
        elif not noise_model.learns_precision:
            state = result.last_sweep.state
            state = state._replace(log_noise_precision=np.zeros_like(state.log_noise_precision))
            solver = self._replace_noise_model(noise_model)
            result = solver.maximize_elbo(state)
        return solver, result

    def build_solution(self, result: OptimizationResult, has_planes: bool) -> Solution:
        """Return `result` as sites of the program, with the sources in order of energy.

        The sites keep their plane axis only if the program's data `has_planes`.
        """
        state, ensemble = result.last_sweep.state, result.last_sweep.factors
        structure = self.structure
        energy = (state.sources**2).reshape(len(state.sources), -1).sum(1)
        squared_gains = state.kernels.reshape(len(state.kernels), -1).sum(1) ** 2
        order = np.argsort(-energy * (squared_gains @ state.mixing**2), kind="stable")

        def select_planes(values: np.ndarray) -> np.ndarray:
            return values if has_planes else values[:, 0]

        def arrange_pixels(values: np.ndarray) -> np.ndarray:
            pixels = np.broadcast_to(values, state.sources.shape)[self.support_index]
            return select_planes(pixels[order])

        def arrange_taps(values: np.ndarray) -> np.ndarray:
            return values.T.reshape(*state.kernels.shape)

        posterior = make_gamma_factor("noise_precision", *ensemble.noise)
        posterior |= ensemble.sources.build_posterior(
            "sources", structure.source_prior, arrange_pixels
        )
        posterior |= ensemble.mixing.build_posterior(
            "mixing", structure.mixing_prior, lambda values: values[order].T
        )
        if structure.kernel_prior is not None:
            posterior |= ensemble.kernels.build_posterior(
                "kernels", structure.kernel_prior, arrange_taps
            )
        if structure.background:
            loc = select_planes(state.background)
            scale = select_planes(ensemble.background_variance) ** 0.5
            posterior |= make_factor("background", "normal", loc=loc, scale=scale)
        if self.clipped is not None:
            loc, scale = ensemble.excess
            loc = loc[self.grid.frame][self.clipped]
            posterior |= make_factor(
                "excess", "rectified", loc=loc, scale=np.full(loc.shape, scale)
            )
        solution = Solution.from_result(
            result, posterior, posterior.compute_means(), ensemble.source_kl[order]
        )
        if self.noise_model.weights is None:
            return solution
        completed = self.noise_model.map_arrays(select_planes).complete_solution(
            posterior, solution.means, solution.terms, select_planes(self.y)
        )
        return solution.replace_terms(*completed)
