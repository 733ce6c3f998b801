"""`SeparationSolver`: the sweep bound to one table, and the states that it starts from."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ppfusion.guide import make_factor, make_gamma_factor
from ppfusion.inference import coordinate_ascent, factorization
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.factorization import Factors
from ppfusion.inference.solution import Solution
from ppfusion.noise import NoiseModel
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.separation import proposals
from ppfusion.separation.compression import (
    Compression,
    PrincipalAxes,
    compress_channels,
    compute_principal_axes,
    select_rank,
)
from ppfusion.separation.config import SweepConfig
from ppfusion.separation.extension import estimate_sources
from ppfusion.separation.layout import BlockLayout, build_sweep_data, split_table
from ppfusion.separation.low_rank import compute_whitening
from ppfusion.separation.table import Table
from ppfusion.separation.updates import SweepData, VariationalState, run_sweep

CONFIG = SweepConfig()


class SeparationSolver:
    """Implements `inference.model_selection.Solver` for a table with fixed noise weights."""

    def __init__(
        self, table: Table, max_sources: int, solver_config: SolverConfig, dtype: type = np.float32
    ):
        self.table = table
        self.max_sources = max_sources
        self.solver_config = solver_config
        self.rng = np.random.default_rng(solver_config.seed)
        self.num_channels, self.num_pixels = table.y.shape
        self.layout = BlockLayout.from_table(table, dtype)
        self.blocks, self._is_observed = split_table(table, self.layout)
        num_observed = table.y.size
        if self._is_observed is not None:
            num_observed -= self._is_observed.size - int(self._is_observed.sum())
        self.data = build_sweep_data(table, self.layout, self.blocks, num_observed)
        self.tolerance = max(CONFIG.tolerance_per_cell * num_observed, CONFIG.min_tolerance)
        self.reference_elbo = -np.inf
        self.window_size = coordinate_ascent.ASCENT_CONFIG.window_size

    def maximize_elbo(
        self, state: VariationalState, best_elbo: float = -np.inf
    ) -> OptimizationResult:
        """Sweep from `state` until convergence, or until `best_elbo` is out of reach.

        A table with a `compression` is swept in its subspace, and then exactly.
        """

        def run_sweeps(data: SweepData, start: Any, sweep_limit: int) -> OptimizationResult:
            solver_config = self.solver_config._replace(max_sweeps=sweep_limit)
            return coordinate_ascent.maximize_elbo(
                run_sweep,
                data,
                start,
                solver_config,
                self.tolerance,
                best_elbo,
                self.reference_elbo,
                self.window_size,
            )

        max_sweeps = self.solver_config.max_sweeps
        if self.compression is None:
            return run_sweeps(self.data, state, max_sweeps)
        exact_data = replace(self.data, compression=self.compression)
        data = replace(self.data, compression=self.compression._replace(is_exact=np.False_))
        result = run_sweeps(data, state, max_sweeps)
        exact = run_sweeps(exact_data, result.last_sweep.state, 1)
        trace = np.append(np.minimum(result.trace, exact.elbo), exact.elbo)
        gain, window = exact.elbo - result.elbo, CONFIG.exact_window_size
        can_win = exact.elbo + window * gain > max(best_elbo, self.reference_elbo)
        if result.converged and can_win and gain > window * self.tolerance:
            result = exact = run_sweeps(exact_data, exact.last_sweep.state, max_sweeps)
            trace = np.append(trace, exact.trace)
        return OptimizationResult(exact.last_sweep, trace, result.converged)

    @cached_property
    def channel_weights(self) -> Float[np.ndarray, " padded_channel"]:
        """The noise weights if they vary by channel alone, and otherwise 1. The padding has 0."""
        weight, mask = self.blocks.weight, np.asarray(self.data.channel_mask)
        return mask if weight is None or weight.shape[2] > 1 else mask * weight[0, :, 0]

    @cached_property
    def principal_axes(self) -> PrincipalAxes:
        """The principal axes of the data, under `channel_weights`."""
        return compute_principal_axes(self.blocks.y, self.channel_weights, self.table.y.shape)

    @cached_property
    def compression(self) -> Compression | None:
        """The table in its principal subspace, on the device, if that makes sweeps faster."""
        weight, layout = self.blocks.weight, self.layout
        varies_by_cell = weight is not None and min(weight.shape[1:]) > 1
        is_wide = self.num_pixels > self.num_channels and select_rank(0, self.num_channels)
        if layout.is_small or varies_by_cell or self.table.is_constrained or not is_wide:
            return None
        count = min(self.principal_axes.signal_rank, self.max_sources)
        if (rank := select_rank(count, self.num_channels)) is None:
            return None
        varies_by_pixel = weight is not None and weight.shape[2] > 1
        pixel_weights = (weight if varies_by_pixel else self.blocks.pixel_mask)[:, 0]
        compression = compress_channels(
            self.blocks.y, self.channel_weights, pixel_weights, self.principal_axes, rank
        )
        with coordinate_ascent.enable_high_precision():
            device_compression: Compression = jax.device_put(compression)
        return device_compression

    # Initial states.

    @cached_property
    def imputed_data(self) -> Float[np.ndarray, "channel pixel"]:
        """The data of unit scale minus the initial baseline, with gaps and outliers imputed."""
        baseline: np.ndarray = np.asarray(self.table.evaluate_baseline(), self.layout.dtype)
        y: np.ndarray = self._join_channels(self.blocks.y) - baseline
        is_valid = None if self._is_observed is None else self._join_channels(self._is_observed)
        if (is_outlier := self.table.noise_model.outlier_mask) is not None:
            is_valid = ~is_outlier if is_valid is None else is_valid & ~is_outlier
        if is_valid is None:
            return y
        return factorization.impute_low_rank(y * is_valid, is_valid, self.max_sources)

    @cached_property
    def _whitening(self) -> tuple[Float[np.ndarray, " #channel"], Float[np.ndarray, " #pixel"]]:
        """Scales of the channels and of the pixels that make the noise nearly uniform."""
        channel_scales, pixel_scales = compute_whitening(self.table.noise_model.weights)
        return channel_scales[:, 0], pixel_scales[0] / np.exp(np.log(pixel_scales).mean())

    @cached_property
    def _whitened_svd(self) -> factorization.TruncatedSVD:
        whitened = self.imputed_data * np.outer(*self._whitening).astype(self.layout.dtype)
        return factorization.compute_svd(whitened, self.max_sources + 1)

    def initialize_states(self, count: int) -> Iterator[VariationalState]:
        """Yield random states with `count` sources, alternately from ICA and from pure pixels."""
        if not count:
            empty = Factors(np.zeros((0, self.num_channels)), np.zeros((0, self.num_pixels)))
            yield self.create_state(empty)
            return
        is_signed = self.table.mixing_prior.signed, self.table.source_prior.signed
        for find_directions in cycle((factorization.run_ica, factorization.find_pure_pixels)):
            directions = find_directions(self._whitened_svd, count, self.rng)
            mixing, sources = factorization.complete_factors(
                self._whitened_svd, directions, is_signed
            )
            channel_scales, pixel_scales = self._whitening
            yield self.create_state(Factors(mixing / channel_scales, sources / pixel_scales))

    def propose_smaller(self, result: OptimizationResult) -> Iterator[VariationalState]:
        """Yield states with one source fewer than `result`."""
        state = result.last_sweep.state
        for factors in proposals.propose_deletions(self.extract_factors(state)):
            yield self.create_state(factors, state)

    def propose_larger(self, result: OptimizationResult) -> Iterator[VariationalState]:
        """Yield states with one source more than `result`."""
        state = result.last_sweep.state
        factors = self.extract_factors(state)
        residual = self.compute_residual(state)
        weights = self.table.noise_model.weights
        if weights is not None:
            residual *= np.sqrt(np.minimum(weights / np.median(weights), 1))
        for proposal in proposals.propose_additions(factors, residual):
            yield self.create_state(proposal, state)
        if len(factors.mixing) > 1:
            yield self.create_state(proposals.propose_background(factors))

    def create_state(
        self, factors: Factors, template: VariationalState | None = None, rescale: bool = True
    ) -> VariationalState:
        """Return a state at `factors`, with the noise precision of its residual.

        Args:
            factors: The means of the mixing weights and the sources.
            template: Supplies the hyperparameters, the baseline and the sources' scale.
            rescale: Whether to give all sources one root mean square, as their prior assumes.
        """
        table, dtype = self.table, self.layout.dtype
        count = len(factors.mixing)
        source_scales = table.source_prior.select_row_scales(factors.sources)
        if template is not None and template.num_sources:
            mixing_hyper = template.mixing_hyper
            source_hyper = template.source_hyper
            baseline = template.baseline
            if not table.source_prior.has_units:
                source_scales /= np.sqrt(np.mean(template.sources[:, : template.num_sources] ** 2))
        else:
            mixing_hyper = table.mixing_prior.initialize_hyper()
            source_hyper = table.source_prior.initialize_hyper()
            baseline = np.zeros((0, 1)) if table.baseline is None else table.baseline
        if table.mixing_prior.has_units and not table.source_prior.has_units:
            source_scales = 1 / table.mixing_prior.select_row_scales(factors.mixing)
            size = float(np.sqrt(np.mean((factors.sources / source_scales) ** 2))) if count else 1.0
            source_hyper = table.source_prior.initialize_hyper(size) if rescale else source_hyper
        elif table.source_prior.has_units and count:
            size = float(np.sqrt(np.mean((factors.mixing * source_scales) ** 2)))
            mixing_hyper = table.mixing_prior.initialize_hyper(size) if rescale else mixing_hyper
        if not rescale:
            source_scales = np.ones_like(source_scales)

        capacity = self._compute_capacity(count)
        mixing: np.ndarray = np.zeros((capacity, self.layout.padded_channel_count), dtype)
        mixing[:count, : self.num_channels] = factors.mixing * source_scales
        mixing_hyper = table.mixing_prior.broadcast_hyper(mixing_hyper, capacity)
        source_hyper, mixing_hyper = jax.tree.map(
            lambda value: np.asarray(value, dtype), (source_hyper, mixing_hyper)
        )
        state = VariationalState(
            num_sources=np.int32(count),
            sources=self.layout.split_rows(factors.sources / source_scales, capacity),
            mixing=mixing,
            mixing_variance=np.zeros_like(mixing),
            baseline=np.asarray(baseline, dtype),
            log_noise_precision=None,
            source_hyper=source_hyper,
            mixing_hyper=mixing_hyper,
        )
        residual = self.compute_residual(state)
        weights = table.noise_model.weights
        squared_error = np.vdot(residual, residual if weights is None else residual * weights)
        squared_error += table.noise_model.extra_squared_error
        noise_variance = squared_error / np.asarray(self.data.num_observed)
        noise_variance += NOISE_FLOOR**2 + table.noise_model.model_error**2
        return state._replace(log_noise_precision=np.asarray(-np.log(noise_variance), dtype))

    def _compute_capacity(self, count: int) -> int:
        """Return the number of rows to allocate for `count` sources."""
        if self.table.is_constrained:
            return count
        capacity = CONFIG.capacity_step * max(math.ceil(count / CONFIG.capacity_step), 1)
        if not self.layout.is_small:
            capacity = min(self.max_sources + 1, capacity)
        return max(capacity, count)

    def extend_state(self, state: VariationalState) -> VariationalState:
        """Return a state for all pixels, by least squares from a state for a subsample."""
        mixing, mixing_variance = (
            np.pad(
                rows[:, : self.num_channels],
                [(0, 0), (0, self.blocks.y.shape[1] - self.num_channels)],
            )
            for rows in (state.mixing, state.mixing_variance)
        )
        layout = self.layout
        shape = layout.num_blocks, len(mixing), layout.block_size
        sources: np.ndarray = np.zeros(shape, layout.dtype)
        count = int(state.num_sources)
        if count:
            sources[:, :count] = self._estimate_sources(state._replace(mixing=mixing[:count]))
        return state._replace(sources=sources, mixing=mixing, mixing_variance=mixing_variance)

    def _estimate_sources(self, state: VariationalState) -> list[np.ndarray]:
        """Return the sources of each block, by least squares on all rows of `state.mixing`."""
        dtype = self.layout.dtype
        scales = np.sqrt(self.channel_weights * np.exp(state.log_noise_precision), dtype=float)
        directions, triangle = np.linalg.qr((state.mixing * scales).T)
        projector = (directions.T * scales).astype(dtype)
        if self.compression is None:
            targets = projector @ self.blocks.y
        else:
            projector_in_subspace = projector @ np.asarray(self.compression.decoder).T
            targets = projector_in_subspace @ np.asarray(self.compression.coordinates)
        if self.blocks.basis is not None:
            baseline = np.broadcast_to(state.baseline.T, (self.num_channels, len(state.baseline)))
            targets -= projector @ baseline @ self.blocks.basis
        return estimate_sources(triangle, targets, self.table.source_prior.signed)

    # Results.

    def _join_channels(self, blocks: np.ndarray) -> np.ndarray:
        return self.layout.join_blocks(blocks, self.num_channels)

    def extract_factors(self, state: VariationalState) -> Factors:
        """Return the means of `state` in float64, without padding."""
        mixing = state.mixing[: state.num_sources, : self.num_channels]
        sources = self.layout.join_blocks(state.sources, state.num_sources)
        return Factors(mixing.astype(float), sources.astype(float))

    def compute_residual(self, state: VariationalState) -> Float[np.ndarray, "channel pixel"]:
        """Return the data of unit scale minus the prediction of `state`; 0 where missing."""
        residual = self.blocks.y - state.mixing.T @ state.sources
        if self.blocks.basis is not None:
            residual -= state.baseline.T @ self.blocks.basis
        if self._is_observed is not None:
            residual *= self._is_observed
        return self._join_channels(residual)

    def update_noise_model(self, result: OptimizationResult) -> NoiseModel:
        """Return the table's noise model with the optimal weights for `result`."""
        state, ensemble = result.last_sweep.state, result.last_sweep.factors
        mixing, sources = self.extract_factors(state)
        source_variance = self.layout.join_blocks(1 / ensemble.sources.precision, state.num_sources)
        if not self.table.source_prior.signed:
            # Near the boundary at zero, the standard deviation is about equal to the mean.
            source_variance = np.minimum(source_variance, sources**2)
        mixing_variance = state.mixing_variance[: state.num_sources, : self.num_channels]
        variance = (mixing**2).T @ source_variance + mixing_variance.T @ sources**2
        mean = mixing.T @ sources + self.table.evaluate_baseline(state.baseline)
        return self.table.noise_model.update(
            self.table.standardize_data(), mean, variance, np.exp(state.log_noise_precision)
        )

    def compute_program_elbo(self, result: OptimizationResult) -> float:
        """Return the ELBO of `result` with the terms of the noise weights and of any drift."""
        grid, order = (self.num_pixels,), np.arange(result.last_sweep.state.num_sources)
        solution = self.table.complete_solution(self.build_solution(result, grid, order), grid)
        return sum(solution.terms.values())

    def build_solution(
        self, result: OptimizationResult, grid: tuple[int, ...], order: Int[np.ndarray, " source"]
    ) -> Solution:
        """Return the ensemble of `result` as sites of the program, with the sources in `order`."""
        state, ensemble = result.last_sweep.state, result.last_sweep.factors

        def arrange_sources(blocks: np.ndarray) -> Float[np.ndarray, "source *grid"]:
            rows = self.layout.join_blocks(blocks, state.num_sources)
            return np.asarray(rows[order].reshape(-1, *grid))

        def arrange_mixing(rows: np.ndarray) -> Float[np.ndarray, "channel source"]:
            return np.asarray(rows[order, : self.num_channels].T)

        table = self.table
        posterior = ensemble.sources.build_posterior("sources", table.source_prior, arrange_sources)
        posterior |= ensemble.mixing.build_posterior("mixing", table.mixing_prior, arrange_mixing)
        posterior |= make_gamma_factor("noise_precision", *ensemble.noise_precision)
        means = {
            "sources": arrange_sources(state.sources * ensemble.scale_transfer),
            "mixing": arrange_mixing(state.mixing / ensemble.scale_transfer),
        }
        if table.basis is not None:
            means["baseline"] = state.baseline.T
            posterior |= make_factor(
                "baseline", "normal", loc=state.baseline.T, scale=ensemble.baseline_variance.T**0.5
            )
        means |= posterior.compute_gamma_means()
        return Solution.from_result(result, posterior, means, ensemble.source_kl[order])
