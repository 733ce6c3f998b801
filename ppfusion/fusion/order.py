"""Fits of filters of a given order, for direct use or for `BisectionSearch`."""

from itertools import product

import numpy as np
from jaxtyping import Bool, Int

from ppfusion.fusion.config import ORDER
from ppfusion.fusion.solver import FusionSolver
from ppfusion.fusion.subspace import SignalSubspace, TapMask
from ppfusion.inference.coordinate_ascent import OptimizationResult
from ppfusion.inference.model_selection import MarginConfig
from ppfusion.operators import get_central_slices
from ppfusion.preprocessing.statistics import fill_missing


def build_tap_mask(capacity: tuple[int, ...], orders: Int[np.ndarray, "sensor axis"]) -> TapMask:
    """Return a (sensor, *capacity) mask of each sensor's `orders` taps around the origin."""
    free_taps = np.zeros((len(orders), *capacity), bool)
    for mask, order in zip(free_taps, orders):
        mask[get_central_slices(capacity, order)] = True
    return free_taps


def estimate_subspace(solver: FusionSolver, max_order: int) -> SignalSubspace:
    """Return the signal subspace at a frequency resolution that suits `max_order` taps."""
    shape = solver.data.spatial_shape
    drives = np.where(solver.data.observed, solver.initial_responses.drives, np.nan)
    max_lags = tuple(max(min(2 * max_order + 2, (size - 1) // 2), 1) for size in shape)
    return SignalSubspace.from_drives(fill_missing(drives, len(shape)), max_lags)


def estimate_order(subspace: SignalSubspace, max_order: int) -> int:
    """Return the order at which the subspace error is small and stops falling."""
    sensor_count, axis_count = subspace.vectors.shape[-1], subspace.weight.ndim
    errors: list[float] = []
    for order in range(1, max_order + 1):
        free_taps = np.ones((sensor_count, *[order] * axis_count), bool)
        errors.append(subspace.fit_kernels(free_taps).error)
        threshold = min(ORDER.plateau_ratio * errors[-1], ORDER.max_subspace_error)
        if order > 2 and errors[-3] < threshold:
            return order - 2
    return max_order


def refine_shifts(subspace: SignalSubspace, free_taps: TapMask) -> Int[np.ndarray, "sensor axis"]:
    """Return each sensor's delay beyond what its taps can represent.

    A correlation's peak can lie anywhere within the filters' width of the true delay.
    """
    shifts = np.zeros((len(free_taps), free_taps.ndim - 1), int)
    if free_taps.sum() > ORDER.max_shift_tap_count:
        return shifts
    initial_error = best_error = subspace.fit_kernels(free_taps).error
    candidates = np.array(list(product(*(range(1 - size, size) for size in free_taps.shape[1:]))))
    for sensor in [*range(len(free_taps))] * 2:
        for candidate in candidates:
            trial = shifts.copy()
            trial[sensor] = candidate
            error = subspace.fit_kernels(free_taps, trial).error
            if error < best_error:
                best_error, shifts = error, trial
    return shifts if ORDER.min_shift_gain * best_error < initial_error else np.zeros_like(shifts)


class FilterSolver:
    """Fits any subset of a solver's taps. It implements `model_selection.NestedSolver`."""

    def __init__(self, solver: FusionSolver, subspace: SignalSubspace):
        self.solver = solver
        self.subspace = subspace
        self.capacity = solver.data.free_taps.shape[1:]
        self.margin = MarginConfig(ORDER.margin_sweep_count).compute_margin(solver.tolerance)

    def select_taps(self, order: int) -> TapMask:
        """Return the mask that gives every sensor `order` taps along each axis."""
        orders = np.minimum(order, [self.capacity] * len(self.solver.y))
        return build_tap_mask(self.capacity, orders)

    def fit_taps(
        self, free_taps: TapMask, is_bracket: bool = False, best_elbo: float = -np.inf
    ) -> OptimizationResult:
        """Return the best fit of `free_taps` from several initial filters.

        Surplus taps could hold any common filter, so the shortest initial filters come first and
        win ties. For a bracket, all taps but one may be surplus. A fit stops early if it
        cannot reach `best_elbo`.
        """
        solver, subspace = self.solver, self.subspace
        solver.set_free_taps(free_taps)
        full_fit = subspace.fit_kernels(free_taps)
        candidates = [full_fit.kernels]
        width = int(max(np.ptp(np.argwhere(free_taps)[:, 1:], axis=0))) + 1
        max_order = min(width + 2, ORDER.max_orders[free_taps.ndim - 2])
        short_taps = free_taps & self.select_taps(estimate_order(subspace, max_order))
        if (
            short_taps.sum() < free_taps.sum()
            and short_taps.any(tuple(range(1, free_taps.ndim))).all()
            and subspace.fit_kernels(short_taps).error < ORDER.max_subspace_error
        ):
            candidates.insert(0, subspace.fit_kernels(short_taps).kernels)
        elif full_fit.error > ORDER.max_subspace_error:
            candidates.insert(0, subspace.compute_relative_kernels(free_taps))
        if is_bracket:
            candidates.insert(0, subspace.fit_kernels(self.select_taps(1)).kernels)
        best = solver.maximize_elbo(solver.initialize_state(candidates[0]), best_elbo)
        for kernels in candidates[1:]:
            result = solver.maximize_elbo(
                solver.initialize_state(kernels), max(best.elbo, best_elbo)
            )
            if result.elbo > best.elbo + self.margin:
                best = result
        return best

    def fit_order(self, order: int) -> OptimizationResult:
        """Return a fit of `order` taps from the subspace alone."""
        return self.fit_taps(self.select_taps(order))

    def refit_larger(self, order: int, result: OptimizationResult) -> OptimizationResult:
        """Continue `result` with more taps, which start at zero."""
        self.solver.set_free_taps(self.select_taps(order))
        state = result.last_sweep.state.to_initial_state(self.solver.dtype)
        return self.solver.maximize_elbo(state)

    def refit_smaller(
        self, order: int, result: OptimizationResult, best_elbo: float
    ) -> OptimizationResult:
        """Refit from the filters of `order` taps that best match those of `result`."""
        free_taps, state = self.select_taps(order), result.last_sweep.state
        self.solver.set_free_taps(free_taps)
        kernels = self.subspace.replace_kernels(state.kernels).fit_kernels(free_taps).kernels
        return self.solver.maximize_elbo(self.solver.initialize_state(kernels, state), best_elbo)


def select_held_out_blocks(shape: tuple[int, ...]) -> Bool[np.ndarray, "sensor *grid"]:
    """Return a mask of about a tenth of each sensor, in disjoint blocks (Roweis, section III)."""
    is_held_out = np.zeros(shape, bool)
    stride = shape[-1] // shape[0]
    length = min(shape[-1] // 10, stride)
    for sensor, mask in enumerate(is_held_out):
        start = sensor * stride + (stride - length) // 2
        mask[..., start : start + length] = True
    return is_held_out
