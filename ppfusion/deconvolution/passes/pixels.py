"""Passes for the ensemble of independent pixels, or of a photograph's differences.

Workers update the pixels alone, and return the sums from which the taps, the pixels' prior and the
noise are updated. The mixing weights and the background are those of the window.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from ppfusion.chunked.blocks import Block, BlockSet, Sums, add_sums
from ppfusion.chunked.passes import replace_solution, run_passes
from ppfusion.compilation.programs import compile_program
from ppfusion.deconvolution import updates
from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG, SIZE_CONFIG, SWEEP_CONFIG
from ppfusion.deconvolution.passes import noise
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.deconvolution.scene.noise import compute_log_density
from ppfusion.deconvolution.scene_statistics import Frames, compute_differences
from ppfusion.deconvolution.solver import DeconvolutionSolver, create_structure
from ppfusion.deconvolution.transform import extract_instrument_sites, replace_block
from ppfusion.deconvolution.updates import SweepData, VariationalState
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import (
    ArrayLeaf,
    SolverConfig,
    SweepResult,
    enable_high_precision,
)
from ppfusion.inference.row_updates import RowPosterior, SitePosterior
from ppfusion.inference.solution import Solution
from ppfusion.operators import mix_sources
from ppfusion.preprocessing.tiling import TILE_CELL_COUNT, generate_tiles
from ppfusion.priors import SufficientStatistics
from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class PixelPassConfig:
    """Tuned values of the passes."""

    round_count: int = 3
    """Between rounds, the weights of outliers, shot noise and clipped cells are updated."""
    step_count: int = 50
    """Pixel steps in a round. All rounds together take as many as a fit's warm-up."""
    tolerance_factor: float = 3.0
    """A pass must gain this many times a sweep's tolerance, since it costs dozens of sweeps."""


CONFIG = PixelPassConfig()


class PixelInstrument(NamedTuple):
    """What the passes update."""

    sites: dict[str, ArrayLeaf]
    """Any of "kernels" and "noise_precision"."""
    kernel_variance: ArrayLeaf
    source_hyper: dict[str, ArrayLeaf]
    kernel_hyper: dict[str, ArrayLeaf]


@compile_program()
def _update_tile(
    data: SweepData, state: VariationalState, is_counted: ArrayLeaf, is_owned: ArrayLeaf
) -> tuple[RowPosterior, Array, Array, Sums]:
    """Return the pixels' factor, the prediction's moments and the sums for the taps.

    Sums are over the cells that are `is_counted`, and over the pixels that are `is_owned`.
    """
    grid = data.structure.grid
    target = data.weight * (data.y - grid.expand_dims(state.background))
    kernels = updates.compute_kernel_moments(data, state)
    pixels = updates.update_sources(data, state, kernels, target, 1.0, is_owned)
    scene = mix_sources(state.mixing, pixels.mean)
    scene_variance = updates.compute_scene_variance(state, pixels)
    spectrum = grid.fft(scene)
    light = grid.ifft(kernels.spectrum * spectrum)
    taps, tap_variance = state.kernels[:, None], state.kernel_variance[:, None]
    variance = grid.fft(taps**2 + tap_variance) * grid.fft(scene_variance)
    variance += grid.fft(tap_variance) * grid.fft(scene**2)
    sums: Sums = {"source_kl": pixels.kl, **pixels.statistics._asdict()}
    if data.structure.kernel_prior is not None:
        power = grid.fft(is_owned * scene) * spectrum.conj()
        residual = is_counted * (target - data.weight * light)
        counted = replace(data, weight=is_counted * data.weight)
        sums |= updates.sum_kernel_terms(counted, spectrum, power, scene_variance, residual)
    mean = light + grid.expand_dims(state.background)
    return pixels, mean, jnp.maximum(grid.ifft(variance), 0), sums


def _fit_tile(
    problem: DeconvolutionProblem,
    sites: Sites,
    instrument: PixelInstrument,
    y: Frames,
    index: tuple[Any, ...],
    is_counted: np.ndarray,
) -> tuple[Sums, SitePosterior]:
    """Return the sums over the `is_counted` cells of `y[index]`, and the pixels' factor."""
    y, model, is_photo = y[index], problem.noise_model, problem.preprocessing.differenced
    structure = create_structure(problem.options, y.shape[2:], problem.program_taps, is_photo)
    grid, mixing = structure.grid, sites["mixing"]
    clipped, sources = np.zeros(y.shape, bool), np.zeros((mixing.shape[1], *y.shape[1:]))
    if not is_photo:
        clipped = problem.find_clipped(index)
        sources = sites["scene"][problem.grid.interior_index][index]
    kernels = np.asarray(sites.get("kernels", problem.options.kernels))
    solver = DeconvolutionSolver(y, structure, SolverConfig())
    state = solver.create_state(sources, mixing, kernels, 1.0)
    state = state._replace(
        kernel_variance=instrument.kernel_variance,
        background=np.asarray(sites.get("background", state.background)).reshape(y.shape[:2]),
        source_hyper=instrument.source_hyper,
    )
    is_owned = grid.pad_scene(is_counted.astype(np.float32))
    masks = grid.embed_values(is_counted.astype(np.float32), grid.frame), is_owned
    mean = np.nan_to_num(y) if is_photo else problem.predict_frames(sites, index)
    for _ in range(CONFIG.round_count):
        if is_photo:
            sd = sites["noise_precision"] ** -0.5
        else:
            sd = problem.compute_frame_noise_sd(sites, index, mean)
        weights = model.compute_robust_weights(np.nan_to_num(y - mean) / sd, sites) / sd**2
        weights = weights * (~np.isnan(y) & ~(clipped & (mean > y)))
        data = replace(
            solver.data,
            weight=grid.embed_values(weights.astype(np.float32), grid.frame),
            pixel_step_count=np.int32(CONFIG.step_count),
        )
        with enable_high_precision():
            pixels, mean, variance, sums = jax.device_get(_update_tile(data, state, *masks))
        state = state._replace(sources=pixels.mean, source_loc=pixels.linear / pixels.precision)
        mean, variance = mean[grid.frame], variance[grid.frame]

    sd = np.broadcast_to(sd, y.shape)
    is_measured, is_bound = is_counted & ~np.isnan(y) & ~clipped, is_counted & clipped

    def sum_log_density(prediction: np.ndarray, sd_factor: float) -> float:
        cells = y[is_measured], prediction, sd_factor * sd[is_measured]
        return float(compute_log_density(model, sites, *cells).sum(dtype=float))

    moments = mean[is_measured], variance[is_measured]
    sums |= noise.sum_noise_terms(sum_log_density, *moments, int(is_measured.sum()))
    sums["likelihood"] = noise.integrate_likelihood(sum_log_density, *moments)
    sums["likelihood"] += special.log_ndtr(((mean - y) / sd)[is_bound]).sum()
    sums["observed_count"] = is_measured.sum() + is_bound.sum()
    parts = (values[solver.support_index] for values in (pixels.linear, pixels.precision))
    return sums, SitePosterior(instrument.source_hyper, pixels.statistics, *parts)


def _sum_block(
    block: Block, fitted: DeconvolutionProblem, sites: Sites, instrument: PixelInstrument
) -> Sums:
    """Return the sufficient statistics of `block`."""
    if np.isnan(block.values).all():
        return {}
    problem, sites = replace_block(fitted, block.values), sites | instrument.sites
    if problem.preprocessing.differenced:
        y = compute_differences(problem.photographs) / np.float32(fitted.difference_scale)
    else:
        y, sites = problem.frames, problem.add_scene(sites)
    space, taps = y.shape[2:], problem.program_taps
    is_core, parts = block.create_core_mask(space), []
    halos = [width + FINAL_IMAGE_CONFIG.tile_overlap for width in taps]
    fraction = SIZE_CONFIG.window_cell_count / TILE_CELL_COUNT
    for read, keep, write in generate_tiles(space, halos, [(0, 0)] * len(taps), fraction, True):
        is_counted = np.zeros(y[read].shape[2:], bool)
        is_counted[keep] = is_core[write]
        if (is_counted & ~np.isnan(y[read])).any():
            parts.append(_fit_tile(problem, sites, instrument, y, read, is_counted)[0])
    return add_sums(parts)


@compile_program("structure")
def _update_instrument(
    structure: updates.ModelStructure, instrument: PixelInstrument, sums: Sums
) -> SweepResult:
    """Update the pixels' prior and the taps. The terms and the factor are those of the result."""
    statistics = SufficientStatistics._make(sums[name] for name in SufficientStatistics._fields)
    source_hyper, term = structure.source_prior.update_hyper(instrument.source_hyper, statistics)
    terms = {"likelihood": sums["likelihood"], "sources": term - sums["source_kl"].sum()}
    updated, site = instrument._replace(source_hyper=source_hyper), None
    if (prior := structure.kernel_prior) is not None:
        kernels, hyper = instrument.sites["kernels"], instrument.kernel_hyper
        mean, variance = (
            values.reshape(len(values), -1).T for values in (kernels, instrument.kernel_variance)
        )
        taps = updates.update_kernels(structure.grid.taps, prior.pieces(hyper), mean, sums, 1.0)
        site, hyper, terms["kernels"] = updates.update_hyper(prior, hyper, taps)
        # The likelihood is at least this quadratic in the taps.
        gram, change = updates.expand_lags(structure.grid.taps, sums), taps.mean - mean
        gain = change * (2 * sums["tap_gradient"] - (gram * change).sum(1))
        gain -= sums["tap_variance"] * (taps.mean**2 - mean**2)
        gain -= (gram.diagonal().T + sums["tap_variance"]) * (taps.variance - variance)
        terms["likelihood"] += gain.sum() / 2
        updated = updated._replace(
            sites=instrument.sites | {"kernels": taps.mean.T.reshape(kernels.shape)},
            kernel_variance=taps.variance.T.reshape(kernels.shape),
            kernel_hyper=hyper,
        )
    return SweepResult(jax.tree.map(jnp.float32, updated), terms, (statistics, site))


def continue_fit(start: Fit, blocks: BlockSet) -> Fit:
    """Implement `passes.continue_fit` for a problem without a scene prior."""
    problem = cast(DeconvolutionProblem, start.problem)
    options, is_photo = problem.options, problem.preprocessing.differenced
    has_planes = is_photo or problem.preprocessing.colour_axis is not None
    y = problem.y if has_planes else problem.y[:, None]
    structure = create_structure(options, y.shape[2:], problem.program_taps, is_photo)
    means, values = extract_instrument_sites(start), start.site_means | start.posterior.params
    kernels, kernel_prior = (
        np.asarray(means.get("kernels", options.kernels)),
        structure.kernel_prior,
    )
    initial = PixelInstrument(
        {name: means[name] for name in ("kernels", "noise_precision") if name in means},
        np.zeros_like(kernels),
        structure.source_prior.extract_hyper("sources", values),
        {} if kernel_prior is None else kernel_prior.extract_hyper("kernels", values),
    )
    log_scale = math.log(problem.scale * problem.difference_scale)
    cell_count = blocks.y.size * y.shape[1] // problem.planes.shape[1]

    def run_pass(instrument: PixelInstrument) -> SweepResult:
        sums = blocks.sum_blocks(_sum_block, problem, means, instrument)
        if not problem.noise_model.is_discrete:
            sums["likelihood"] = sums["likelihood"] - sums["observed_count"] * log_scale
        with enable_high_precision():
            updated, terms, factors = jax.device_get(
                _update_instrument(structure, instrument, sums)
            )
        precision, posterior, noise_terms = noise.update_noise(instrument.sites, sums, cell_count)
        return SweepResult(
            updated._replace(sites=updated.sites | precision),
            terms | noise_terms,
            (updated, posterior, *factors),
        )

    tolerance = SWEEP_CONFIG.tolerance
    if structure.source_prior.signed:
        tolerance = SWEEP_CONFIG.signed_tolerance
    initial = jax.tree.map(lambda values: np.asarray(values, np.float32), initial)
    result = run_passes(run_pass, initial, CONFIG.tolerance_factor * tolerance * cell_count)
    instrument, posterior, statistics, kernel_site = result.last_sweep.factors

    window = replace_block(
        problem,
        problem.observations.from_planes(
            problem.planes[problem.window_index], problem.preprocessing.colour_axis
        ),
    )
    sites = means | instrument.sites
    sites = sites if is_photo else window.add_scene(sites)
    _, site = _fit_tile(window, sites, instrument, y, (...,), np.ones(y.shape[2:], bool))
    posterior |= site._replace(statistics=statistics).build_posterior(
        "sources", structure.source_prior, lambda rows: rows if has_planes else rows[:, 0]
    )
    if kernel_prior is not None:
        posterior |= kernel_site.build_posterior(
            "kernels", kernel_prior, lambda rows: rows.T.reshape(kernels.shape)
        )
    means = problem.add_source_hyperparameters(means | posterior.compute_means(), posterior)
    solution = Solution.from_result(result, posterior, problem.complete_means(means), np.zeros(0))
    return replace_solution(start, solution, cell_count / y.size)
