"""Searches over a model's order, such as its number of sources or the length of its filters.

A search proposes a change of order, refits, and accepts the change only if the ELBO rises by more
than a margin. `OrderSearch` moves one order at a time, and `BisectionSearch` several.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np

from ppfusion.inference.coordinate_ascent import OptimizationResult


@dataclass(frozen=True)
class MarginConfig:
    """The gain in the ELBO that makes one fit better than another."""

    sweep_count: int = 20
    """A gain below this many times the solver's tolerance may be only slower convergence."""
    min_margin: float = 3.0
    """Odds of 20 to 1, since the ELBO does not penalize the values fitted in a mixture prior."""

    def compute_margin(self, tolerance: float) -> float:
        """Return the margin in nats, for a solver that stops at a gain of `tolerance` per sweep."""
        return max(self.sweep_count * tolerance, self.min_margin)


class SearchResults:
    """A search's result at each order, and the margin by which results are compared."""

    def __init__(self, margin: float):
        self.margin = margin
        self.best: dict[int, OptimizationResult] = {}

    def get_elbo(self, order: int) -> float:
        """Return the ELBO at `order`, or minus infinity if it has not been fitted."""
        return self.best[order].elbo if order in self.best else -np.inf


class Solver(Protocol):
    """One model with one data set. Its methods yield states for `maximize_elbo` to start from."""

    tolerance: float

    def initialize_states(self, order: int, /) -> Iterator[Any]: ...
    def propose_smaller(self, result: OptimizationResult, /) -> Iterator[Any]: ...
    def propose_larger(self, result: OptimizationResult, /) -> Iterator[Any]: ...
    def maximize_elbo(self, state: Any, best_elbo: float = ..., /) -> OptimizationResult: ...


class OrderSearch(SearchResults):
    """A local search that adds or removes one component at a time."""

    def __init__(self, solver: Solver):
        super().__init__(MarginConfig().compute_margin(solver.tolerance))
        self.solver = solver
        # For each (order, step) that was tried, the ELBO of the result that it started from.
        self._tried_moves: dict[tuple[int, int], float] = {}

    def fit_candidate(self, order: int, state: Any, best_elbo: float) -> float:
        """Fit from `state` and return the ELBO. Stop early if `best_elbo` cannot be reached."""
        result = self.solver.maximize_elbo(state, best_elbo)
        if order not in self.best or result.elbo > self.get_elbo(order):
            self.best[order] = result
        return result.elbo

    def run_restarts(self, order: int, num_starts: int) -> None:
        """Run a few sweeps from each initial state, then finish them in order of their ELBO."""
        states = islice(self.solver.initialize_states(order), num_starts)
        trials = [self.solver.maximize_elbo(state, np.inf) for state in states]
        for trial in sorted(trials, key=lambda result: -result.elbo):
            self.fit_candidate(order, trial.last_sweep.state, self.get_elbo(order))

    def try_move(
        self, order: int, step: int, num_proposals: int, best_elbo: float = -np.inf
    ) -> None:
        """Fit `order + step` from the best result at `order`, unless that was tried already."""
        if self.get_elbo(order) <= self._tried_moves.get((order, step), -np.inf) + self.margin:
            return
        self._tried_moves[order, step] = self.get_elbo(order)
        propose = self.solver.propose_larger if step > 0 else self.solver.propose_smaller
        for state in islice(propose(self.best[order]), num_proposals):
            target_elbo = max(best_elbo, self.get_elbo(order + step))
            elbo = self.fit_candidate(order + step, state, target_elbo)
            if elbo > max(self.get_elbo(order), best_elbo) + self.margin:
                return

    def get_best_order(self) -> int:
        """Return the smallest order whose ELBO is within the margin of the highest."""
        threshold = max(map(self.get_elbo, self.best)) - self.margin
        return min(order for order in self.best if self.get_elbo(order) >= threshold)

    def search_order(self, max_order: int) -> int:
        """Return an order that neither a neighbour, nor a move up and back, improves on."""
        while True:
            order = self.get_best_order()
            earlier_moves = dict(self._tried_moves)
            for step, num_proposals in ((-1, 2), (1, 4)):
                if 0 <= order + step <= max_order and self.get_best_order() == order:
                    self.try_move(order, step, num_proposals, self.get_elbo(order))
            if self.get_best_order() == order and order + 1 in self.best:
                self.try_move(order + 1, -1, 1)
            if self._tried_moves == earlier_moves:
                return order

    def refine_fixed_order(self, order: int, max_order: int) -> None:
        """Improve the result at `order` by moving to each neighbour and back."""
        if order == 0:
            return
        while True:
            previous_elbo = self.get_elbo(order)
            for step in (1, -1):
                if 0 < order + step <= max_order:
                    self.try_move(order, step, 2, previous_elbo)
                    self.try_move(order + step, -step, 4)
            if self.get_elbo(order) <= previous_elbo + self.margin:
                return

    def fit_all_orders(self, orders: list[int], num_starts: int) -> list[tuple[int, list[float]]]:
        """Fit each order from a neighbour's result, from initial states, and by moves between them.

        Returns:
            Each order, with how many nats below its best ELBO each initial state ended. One that
            cannot reach the fit from a neighbour is stopped early.
        """
        if self.best:
            initial_order = self.get_best_order()
            for step, last_order in ((1, max(orders)), (-1, min(orders))):
                for order in range(initial_order, last_order, step):
                    self.try_move(order, step, 1)
        restart_elbos = []
        for order in orders:
            neighbour_elbo = self.get_elbo(order)
            states = islice(self.solver.initialize_states(order), num_starts)
            restart_elbos.append([self.fit_candidate(order, s, neighbour_elbo) for s in states])
        # Further starts matter only for the orders that compete with the best one.
        best_order = max(orders, key=self.get_elbo)
        for step in (1, -1):
            for order in sorted(orders)[::step]:
                if order + step in orders and abs(order + step - best_order) <= 1:
                    self.try_move(order, step, 1)
        return [
            (order, [self.get_elbo(order) - elbo for elbo in elbos])
            for order, elbos in zip(orders, restart_elbos)
        ]


class NestedSolver(Protocol):
    """A model in which each order contains all smaller ones."""

    margin: float

    def fit_order(self, order: int, /) -> OptimizationResult: ...
    def refit_larger(self, order: int, result: OptimizationResult, /) -> OptimizationResult: ...
    def refit_smaller(
        self, order: int, result: OptimizationResult, best_elbo: float, /
    ) -> OptimizationResult: ...


class BisectionSearch(SearchResults):
    """Grows the order geometrically while the score rises, then bisects for the smallest one.

    Args:
        solver: Fits the model at any order.
        compute_score: Rates a result in nats. The default is its ELBO.
    """

    def __init__(
        self,
        solver: NestedSolver,
        compute_score: Callable[[OptimizationResult], float] = lambda result: result.elbo,
    ):
        super().__init__(solver.margin)
        self.solver = solver
        self.compute_score = compute_score
        self.scores: dict[int, float] = {}

    def _record_result(self, order: int, result: OptimizationResult) -> float:
        self.best[order] = result
        self.scores[order] = self.compute_score(result)
        return self.scores[order]

    def search_order(self, order: int, max_order: int) -> int:
        """Starting at `order`, return the smallest order that scores within the margin."""
        self._record_result(order, self.solver.fit_order(order))
        rejected_order = 0
        while order < max_order:
            larger = min(order + max(2, order // 2), max_order)
            result = self.solver.refit_larger(larger, self.best[order])
            if self._record_result(larger, result) < self.scores[order] + self.margin:
                break
            # The smaller fit may have been a local optimum, so its order is not yet rejected.
            rejected_order = order - 1
            order = larger
        threshold = self.scores[order] - self.margin
        while order - rejected_order > 1:
            smaller = (rejected_order + order) // 2 if rejected_order else order - 1
            target_elbo = self.get_elbo(order) - self.margin
            result = self.solver.refit_smaller(smaller, self.best[order], target_elbo)
            if self._record_result(smaller, result) > threshold:
                order = smaller
            else:
                rejected_order = smaller
        return order
