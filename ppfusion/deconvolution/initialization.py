"""Initial kernels for a single frame of a sparse scene.

No one initialization suits every blur of a sparse scene. A uniform kernel under high noise finds
the outline of any; from there a weakly sparse prior is best at kernels with sharp edges, and a
strongly sparse one at smooth kernels. A narrow Gaussian suits compact kernels, and a single tap an
image that is already sharp. The ELBO selects among them.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np

from ppfusion.deconvolution import kernels
from ppfusion.deconvolution.config import INITIALIZATION_CONFIG as CONFIG
from ppfusion.deconvolution.config import AnnealingStage
from ppfusion.deconvolution.kernels import Kernel
from ppfusion.deconvolution.scene_statistics import Image
from ppfusion.deconvolution.solver import DeconvolutionSolver
from ppfusion.deconvolution.updates import ModelStructure, VariationalState
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.models.deconvolution import INK
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.statistics import (
    bin_image,
    estimate_noise_sd,
    fill_missing,
)
from ppfusion.priors import HalfLaplace


def _run_stage(
    solver: DeconvolutionSolver, kernel: Kernel, stage: AnnealingStage
) -> VariationalState:
    pixels = np.maximum(fill_missing(solver.y, kernel.ndim), 0)
    noise_sd = max(stage.noise_sds[0], 0.03)
    state = solver.create_state(pixels, np.ones((1, 1)), kernel[None], noise_sd)
    hyper = jax.tree.map(lambda value: value.astype(solver.y.dtype), stage.prior.initialize_hyper())
    state = solver.warm_up_pixels(state._replace(source_hyper=hyper))
    for noise_sd in stage.noise_sds:
        state = solver.run_annealed_sweeps(
            state, noise_sd, stage.sweep_count, stage.pixel_step_count
        )
    return state


def _fit_outline(solver: DeconvolutionSolver, initial_sd: float) -> Kernel:
    initial = kernels.create_gaussian_kernel(solver.grid.taps, initial_sd)
    kernel = _run_stage(solver, initial, CONFIG.outline_stage).kernels[0]
    return kernels.shift_kernel(kernel, -kernels.compute_centroid(kernel))


def _fit_with_weak_prior(solver: DeconvolutionSolver, kernel: Kernel) -> Kernel:
    state = _run_stage(solver, kernels.normalize_kernel(kernel), CONFIG.weak_prior_stage)
    return kernels.normalize_kernel(state.kernels[0])


def _fit_from_kernel(
    solver: DeconvolutionSolver, kernel: Kernel, best_elbo: float = -np.inf
) -> OptimizationResult:
    return solver.maximize_elbo(_run_stage(solver, kernel, CONFIG.final_stage), best_elbo)


def _propose_kernels(solver: DeconvolutionSolver) -> Iterator[Kernel]:
    taps = solver.grid.taps
    outline = _fit_outline(solver, np.inf)
    yield _fit_with_weak_prior(solver, outline)
    yield _fit_with_weak_prior(solver, outline**2)
    yield _fit_outline(solver, max(taps) / 9)
    yield kernels.create_gaussian_kernel(taps, 0.1)


def _propose_shifted_kernels(solver: DeconvolutionSolver, kernel: Kernel) -> Iterator[Kernel]:
    """Yield narrower kernels at shifts of half a pixel, which sweeps cannot reach."""
    for shift in np.ndindex((2,) * kernel.ndim):
        yield _fit_with_weak_prior(solver, kernels.shift_kernel(kernel, np.array(shift) / 2) ** 2)


def _get_noise_sd(result: OptimizationResult) -> float:
    return float(np.exp(-result.last_sweep.state.log_noise_precision / 2))


def _search_kernels(solver: DeconvolutionSolver) -> OptimizationResult:
    """Return the best result over the proposed kernels, with shifted ones if it fits poorly."""
    proposals = _propose_kernels(solver)
    best = _fit_from_kernel(solver, next(proposals))
    for kernel in proposals:
        result = _fit_from_kernel(solver, kernel, best.elbo)
        if result.elbo > best.elbo:
            best = result

    max_noise_sd = CONFIG.max_noise_ratio * estimate_noise_sd(solver.y, len(solver.grid.taps))
    if _get_noise_sd(best) > max_noise_sd:
        for kernel in _propose_shifted_kernels(solver, best.last_sweep.state.kernels[0]):
            result = _fit_from_kernel(solver, kernel, best.elbo)
            if result.elbo > best.elbo and _get_noise_sd(result) < _get_noise_sd(best):
                best = result
            if _get_noise_sd(best) <= max_noise_sd:
                break
    return best


def _fit_binned_kernel(
    image: Image, factor: int, taps: tuple[int, ...], solver_config: SolverConfig
) -> Kernel:
    binned = bin_image(image, factor)
    grid = ConvolutionGrid(binned.shape, taps)
    structure = ModelStructure(grid, INK, HalfLaplace(), HalfLaplace(), background=True)
    y = binned[None, None] / np.sqrt(np.nanmean(binned**2))
    result = _search_kernels(DeconvolutionSolver(y, structure, solver_config))
    return np.asarray(result.last_sweep.state.kernels[0])


def fit_sparse_frame(solver: DeconvolutionSolver) -> OptimizationResult:
    """Return the best result for a `solver` with one channel, one plane and the stock priors."""
    taps = solver.grid.taps
    factor = math.ceil(min(taps) / CONFIG.max_unbinned_width)
    if factor == 1:
        return _search_kernels(solver)
    binned_taps = kernels.downsample_shape(taps, factor)
    kernel = _fit_binned_kernel(solver.y[0, 0], factor, binned_taps, solver.solver_config)
    kernel = kernels.upsample_kernel(kernel, taps, factor)
    proposals = kernel, _fit_with_weak_prior(solver, kernel)
    results = [_fit_from_kernel(solver, proposal) for proposal in proposals]
    return max(results, key=lambda result: result.elbo)


def estimate_sparse_kernel(solver: DeconvolutionSolver) -> Kernel:
    """Return a kernel that is accurate enough for a frame that is then fitted with others."""
    return _fit_with_weak_prior(solver, _fit_outline(solver, np.inf) ** 1.5)
