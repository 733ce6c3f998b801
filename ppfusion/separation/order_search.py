"""The search over the number of sources, which runs on a subsample of a large table."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.factorization import Factors
from ppfusion.inference.model_selection import OrderSearch
from ppfusion.pixel_selection import select_pixels
from ppfusion.separation.config import OrderSearchConfig
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table

CONFIG = OrderSearchConfig()


class SourceCountSearch:
    """Runs `OrderSearch` with `search_solver`, and finishes its results with `full_solver`."""

    def __init__(self, table: Table, max_sources: int, solver_config: SolverConfig):
        self.full_solver = SeparationSolver(table, max_sources, solver_config)
        self.search_solver = self.full_solver
        self._full_rank = 0
        self._pixel_indices = None
        num_channels, num_pixels = table.y.shape
        pixel_count = CONFIG.subsample_cell_count >> (num_channels - 1).bit_length()
        pixel_count = int(np.clip(pixel_count, *CONFIG.subsample_pixel_limits))
        if num_pixels > max(2 * pixel_count, num_channels):
            # Uneven noise or a baseline would inflate the rank.
            model = table.noise_model
            has_rank = model.weights is None and table.basis is None and not model.model_error
            pixel_count //= CONFIG.known_rank_divisor if has_rank else 1
            self._pixel_indices, rank = _select_subsample(self.full_solver, pixel_count)
            self._full_rank = rank if has_rank else 0
            self.full_solver.tolerance *= CONFIG.full_table_tolerance_factor
            self.full_solver.window_size = CONFIG.full_table_window_size
            subsample = table.take_pixels(self._pixel_indices)
            self.search_solver = SeparationSolver(subsample, max_sources, solver_config)
        self._search = OrderSearch(self.search_solver)

    @property
    def elbo_by_count(self) -> dict[int, float]:
        """The best ELBO of `search_solver` at each count that was fitted."""
        return {count: result.elbo for count, result in self._search.best.items()}

    @property
    def margin(self) -> float:
        """The nats that one more source must gain."""
        return self._search.margin

    def run_restarts(self, count: int) -> None:
        """Fit `count` sources from random initial states, for `elbo_by_count`."""
        self._search.run_restarts(count, CONFIG.num_restarts)

    def estimate_elbo(self, count: int) -> float:
        """Return the program's ELBO after restarts at `count`, without moves to other counts."""
        self.run_restarts(count)
        return self.full_solver.compute_program_elbo(self.extend_to_full_table(count))

    def search_near(self, count: int) -> int:
        """Return the best count up to `count + 1`, by a search from `count`."""
        self.run_restarts(count)
        return self._search.search_order(min(count + 1, self.full_solver.max_sources))

    def infer_count(self, initial_count: int, min_count: int = 0) -> OptimizationResult:
        """Return the fit at the count, of at least `min_count`, with the best ELBO."""
        max_sources = self.full_solver.max_sources
        self.run_restarts(initial_count)
        count = self._search.search_order(max_sources)
        if count < min_count:
            return self.fit_fixed_count(min_count)
        result = self.extend_to_full_table(count)
        if count >= self._full_rank:
            return result
        # The table has a source that is too faint for the subsample.
        self.search_solver = self.full_solver
        self._search = OrderSearch(self.full_solver)
        self._search.best[count] = result
        return self._search.best[self._search.search_order(max_sources)]

    def fit_fixed_count(self, count: int) -> OptimizationResult:
        """Return the best fit with `count` sources."""
        self.run_restarts(count)
        self._search.refine_fixed_order(count, count + 1)
        return self.extend_to_full_table(count)

    def fit_each_count(
        self, counts: Iterable[int], num_restarts: int, known: OptimizationResult | None = None
    ) -> list[tuple[OptimizationResult, list[float]]]:
        """Return the best fit at each count, and the nats by which each restart ended below it.

        `known` is an earlier fit of the whole table, which its count can only improve on.
        """
        known_count = None
        if known is not None:
            state = known.last_sweep.state
            known_count = int(state.num_sources)
            self._search.best[known_count] = known
            if self._pixel_indices is not None:
                mixing, sources = self.full_solver.extract_factors(state)
                factors = Factors(mixing, sources[:, self._pixel_indices])
                state = self.search_solver.create_state(factors, state, rescale=False)
                self._search.best[known_count] = self.search_solver.maximize_elbo(state)
            self.search_solver.reference_elbo = self._search.get_elbo(known_count)
            self.full_solver.reference_elbo = known.elbo
        restarts = self._search.fit_all_orders(list(counts), num_restarts)
        results = []
        for count, gaps in restarts:
            # The known fit stands, unless the search improved on its start.
            if count == known_count and known is not None and self._pixel_indices is not None:
                gain = self._search.get_elbo(count) - self.search_solver.reference_elbo
                result = self.extend_to_full_table(count) if gain > self.margin else known
                result = max(known, result, key=lambda candidate: candidate.elbo)
            else:
                result = self.extend_to_full_table(count)
            results.append((result, gaps))
        return results

    def extend_to_full_table(self, count: int) -> OptimizationResult:
        """Return the best fit at `count`, continued on all pixels if the search took a sample."""
        result = self._search.best[count]
        if self.search_solver is self.full_solver:
            return result
        state = self.full_solver.extend_state(result.last_sweep.state)
        return self.full_solver.maximize_elbo(state)


def _select_subsample(
    solver: SeparationSolver, pixel_count: int
) -> tuple[Int[np.ndarray, " selected"], int]:
    """Return random and high-leverage pixels, and the rank of the signal in the whole table."""
    values, vectors, rank = solver.principal_axes
    rank = min(rank, solver.max_sources)
    whitening = vectors[:rank] * np.sqrt(solver.channel_weights) / values[:rank, None]
    scores = whitening.astype(solver.layout.dtype) @ solver.blocks.y
    leverage = solver.layout.join_blocks(np.square(scores).sum(1, keepdims=True), 1)[0]
    return select_pixels(solver.rng.random(len(leverage)), leverage, pixel_count), rank
