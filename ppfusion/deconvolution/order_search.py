"""Fits any number of frames: each kernel separately, then all jointly at each number of sources."""

from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float
from scipy import ndimage

from ppfusion.deconvolution import admm, initialization, pyramid
from ppfusion.deconvolution.config import INITIALIZATION_CONFIG as CONFIG
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.kernels import Kernels, normalize_kernel, shift_kernel
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.deconvolution.solver import DeconvolutionSolver, create_structure
from ppfusion.deconvolution.updates import VariationalState
from ppfusion.distributions import Pieces
from ppfusion.inference import factorization
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.model_selection import OrderSearch
from ppfusion.models.deconvolution import INK
from ppfusion.preprocessing.statistics import estimate_noise_sd
from ppfusion.priors import HalfLaplace


class SourceCountSolver:
    """The solver of an `OrderSearch` over the number of sources, given initial kernels."""

    def __init__(self, solver: DeconvolutionSolver, initial_kernels: Kernels):
        self.solver = solver
        self.tolerance = solver.tolerance
        self.noise_sd = max(estimate_noise_sd(solver.y, len(solver.grid.taps)), 0.01)
        self.rng = np.random.default_rng(solver.solver_config.seed)
        self.kernels = initial_kernels
        if len(initial_kernels) > 1 and solver.structure.kernel_prior is not None:
            self.kernels = self._register_kernels(initial_kernels)

    def _restore_channels(self, kernels: Kernels) -> Frames:
        """Return each channel deconvolved separately, on the frame's grid."""
        solver = self.solver
        is_signed = solver.structure.source_prior.signed
        # A log-concave prior gives a smooth image, which suits registration and ICA.
        pieces = None if is_signed else Pieces(jnp.ones(1), jnp.ones(1))
        images = []
        for y, kernel in zip(solver.y[:, None], kernels[:, None].astype(np.float32)):
            clipped = np.zeros(y.shape, bool)
            data = admm.ADMMData.from_frames(
                y, clipped, kernel.shape[1:], np.ones((1, 1)), self.noise_sd, is_signed
            )
            images.append(
                np.asarray(admm.restore_scene(data, kernel, pieces))[0][solver.grid.interior_index]
            )
        return np.stack(images)

    def _register_kernels(self, kernels: Kernels) -> Kernels:
        """Return the kernels at the shifts, free in each frame, that align the restored frames."""
        images = self._restore_channels(kernels)
        images -= ndimage.uniform_filter(images, 5, axes=range(2, images.ndim))
        max_shift = np.array(kernels.shape[1:]) // 2
        search_window = tuple(
            slice(size // 2 - limit, size // 2 + limit + 1)
            for size, limit in zip(images.shape[2:], max_shift)
        )
        order = np.argsort(-images.reshape(len(images), -1).std(1))
        shifts = np.zeros((len(images), len(max_shift)))
        reference = images[order[0]].copy()
        for channel in order[1:]:
            by_plane = [
                scipy.signal.correlate(plane, reference_plane, "same")
                for plane, reference_plane in zip(images[channel], reference)
            ]
            correlation = np.sum(by_plane, 0)[search_window]
            peak = np.unravel_index(correlation.argmax(), correlation.shape)
            shifts[channel] = np.array(peak) - max_shift
            spatial_axes = tuple(range(1, reference.ndim))
            reference += np.roll(images[channel], -shifts[channel].astype(int), spatial_axes)
        shifts -= np.median(shifts, 0).round()
        return np.stack([shift_kernel(kernel, shift) for kernel, shift in zip(kernels, shifts)])

    def estimate_source_count(self) -> int:
        """Return the rank of the restored frames, at which the search starts."""
        if len(self.kernels) == 1:
            return 1
        axes = range(2, self.solver.y.ndim)
        smoothed = ndimage.gaussian_filter(self._restore_channels(self.kernels), 1.5, axes=axes)
        singular_values = factorization.compute_svd(smoothed.reshape(len(smoothed), -1), 1).values
        return int(np.sum(singular_values > CONFIG.rank_threshold * singular_values[0]))

    def _create_state(self, kernels: Kernels, count: int) -> VariationalState:
        """Return a state with `count` sources, from ICA of the restored frames."""
        solver, structure = self.solver, self.solver.structure
        mixing: np.ndarray = np.ones((1, 1))
        noise_sds = CONFIG.joint_noise_sds
        if len(kernels) == 1 and structure.source_prior.signed:
            state = solver.create_state(np.zeros_like(solver.y), mixing, kernels, noise_sds[0])
            return solver.warm_up_pixels(state, CONFIG.warmup_step_count)
        sources = self._restore_channels(kernels)
        if len(sources) > 1:
            svd = factorization.compute_svd(sources.reshape(len(sources), -1), count)
            signed = structure.mixing_prior.signed, structure.source_prior.signed
            factors = factorization.complete_factors(
                svd, factorization.run_ica(svd, count, self.rng), signed
            )
            scale = np.sqrt(np.mean(factors.sources**2, 1, keepdims=True)) + 1e-9
            mixing = (factors.mixing * scale).T
            sources = (factors.sources / scale).reshape(count, *sources.shape[1:])
        state = solver.create_state(sources, mixing, kernels, noise_sds[0])
        state = solver.warm_up_pixels(state, CONFIG.warmup_step_count)
        for noise_sd in noise_sds:
            state = solver.run_annealed_sweeps(state, noise_sd, CONFIG.sweep_count)
        return state

    def _propose_neighbour(
        self, result: OptimizationResult, step: int
    ) -> Iterator[VariationalState]:
        state = result.last_sweep.state
        count = len(state.sources) + step
        if count > 0:
            kernels = np.stack([kernel / kernel.sum() for kernel in state.kernels])
            yield self._create_state(kernels, count)

    def initialize_states(self, count: int) -> Iterator[VariationalState]:
        yield self._create_state(self.kernels, count)

    def propose_smaller(self, result: OptimizationResult) -> Iterator[VariationalState]:
        return self._propose_neighbour(result, -1)

    def propose_larger(self, result: OptimizationResult) -> Iterator[VariationalState]:
        return self._propose_neighbour(result, 1)

    def maximize_elbo(
        self, state: VariationalState, best_elbo: float = -np.inf
    ) -> OptimizationResult:
        return self.solver.maximize_elbo(state, best_elbo)


def _create_channel_solver(solver: DeconvolutionSolver, channel: int) -> DeconvolutionSolver:
    """Return a solver of one channel in greyscale, with the priors that initialization assumes."""
    y = solver.y[channel].mean(0)[None, None]
    structure = replace(
        solver.structure, source_prior=INK, mixing_prior=HalfLaplace(), kernel_prior=HalfLaplace()
    )
    if structure == solver.structure and y.shape == solver.y.shape:
        return solver
    scale = np.sqrt(np.nansum(y**2) / y.size) or 1
    clipped = None if solver.clipped is None else solver.clipped[channel].any(0)[None, None]
    return DeconvolutionSolver(y / scale, structure, solver.solver_config, clipped)


def _search_source_count(
    solver: DeconvolutionSolver,
    known_kernels: Kernels | None,
    photographs: Float[np.ndarray, "channel *space"] | None,
    counts: range,
) -> tuple[OptimizationResult, dict[int, float]]:
    """Return the best result, and the ELBO at each number of sources that was tried.

    Args:
        solver: Holds the frames.
        known_kernels: None if the kernels are latent.
        photographs: The images, if `solver` holds their differences.
        counts: The allowed numbers of sources.
    """
    if known_kernels is not None:
        kernels = known_kernels
    elif photographs is not None:
        taps = solver.grid.taps
        kernels = np.stack([pyramid.estimate_photo_kernel(y, taps) for y in photographs])
    elif len(solver.y) > 1:
        solvers = (_create_channel_solver(solver, channel) for channel in range(len(solver.y)))
        kernels = np.stack(list(map(initialization.estimate_sparse_kernel, solvers)))
    else:
        channel_solver = _create_channel_solver(solver, 0)
        result = initialization.fit_sparse_frame(channel_solver)
        if channel_solver is solver:
            return result, {}
        kernels = normalize_kernel(result.last_sweep.state.kernels)

    count_solver = SourceCountSolver(solver, kernels)
    search = OrderSearch(count_solver)
    count = counts[0]
    if len(counts) > 1:
        count = min(max(count_solver.estimate_source_count(), 1), counts[-1])
    search.fit_candidate(count, next(count_solver.initialize_states(count)), -np.inf)
    if len(counts) > 1:
        count = search.search_order(counts[-1])
    return search.best[count], {order: result.elbo for order, result in search.best.items()}


def run_ensemble(
    y: Frames,
    clipped: Bool[np.ndarray, "channel plane *space"],
    options: DeconvolutionOptions,
    taps: tuple[int, ...],
    counts: range,
    solver_config: SolverConfig,
    photographs: Float[np.ndarray, "channel *space"] | None = None,
) -> tuple[DeconvolutionSolver, OptimizationResult, dict[int, float]]:
    """Fit the paper's model under even noise. Return its solver too; see `_search_source_count`."""
    structure = create_structure(options, y.shape[2:], taps, photographs is not None)
    solver = DeconvolutionSolver(y, structure, solver_config, clipped if clipped.any() else None)
    return solver, *_search_source_count(solver, options.kernels, photographs, counts)
