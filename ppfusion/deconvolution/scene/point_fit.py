"""Levenberg-Marquardt fit of points, with the background, the gains and the kernels."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from ppfusion.deconvolution.kernels import Kernel
from ppfusion.deconvolution.scene import state as scene_state
from ppfusion.deconvolution.scene.config import POINT_CONFIG as CONFIG
from ppfusion.deconvolution.scene.state import KNOWN, Points, SceneData, SceneState
from ppfusion.models import scene as terms
from ppfusion.models.deconvolution import BACKGROUND_SD

# The step of central differences, for parameters of order 1 in float64.
DIFFERENCE_STEP = 1e-4
# The precision that fixes a free kernel's centroid, which the points' positions could replace.
CENTROID_PRECISION = 1e8

type TapMask = Bool[np.ndarray, "channel *taps"]


class Layout(NamedTuple):
    """The index of each parameter in the normal equations."""

    flux: Int[np.ndarray, "point plane"]
    position: Int[np.ndarray, "point axis"]
    background: Int[np.ndarray, "channel plane term"]
    log_gain: Int[np.ndarray, " channel"]
    kernels: list[Int[np.ndarray, " parameter"]]
    taps: TapMask
    """The taps of free kernels that are parameters."""
    size: int


class NormalEquations(NamedTuple):
    """The Gauss-Newton curvature and the gradient of the log posterior."""

    curvature: Float[np.ndarray, "parameter parameter"]
    gradient: Float[np.ndarray, " parameter"]
    layout: Layout

    def factorize_curvature(self, damping: float = 1e-6) -> tuple[np.ndarray, np.ndarray]:
        """Return the Cholesky factor of the curvature at unit diagonal, and the scales used."""
        scales = np.diag(self.curvature) ** -0.5
        matrix = self.curvature * scales * scales[:, None]
        matrix[np.diag_indices_from(matrix)] += damping
        try:
            return scipy.linalg.cholesky(matrix, lower=True, check_finite=False), scales
        except scipy.linalg.LinAlgError:  # The float32 products can be slightly indefinite.
            if damping > 1:
                raise
            return self.factorize_curvature(10 * damping)

    def solve_step(self, damping: float = 1e-6) -> Float[np.ndarray, " parameter"]:
        """Return the damped Newton step."""
        factor, scales = self.factorize_curvature(damping)
        return np.asarray(scales * scipy.linalg.cho_solve((factor, True), scales * self.gradient))


def _create_layout(state: SceneState, taps: TapMask) -> Layout:
    size = 0

    def allocate_indices(*shape: int) -> np.ndarray:
        nonlocal size
        start, size = size, size + math.prod(shape)
        return np.arange(start, size).reshape(shape)

    counts = [0 if state.kernel_form == KNOWN else state.kernel_parameters[0].size] * len(taps)
    if state.kernel_form == "free":
        counts = [int(mask.sum()) for mask in taps]
    flux, position = (allocate_indices(*values.shape) for values in state.points)
    background, log_gain = allocate_indices(*state.background.shape), allocate_indices(len(taps))
    kernels = [allocate_indices(count) for count in counts]
    return Layout(flux, position, background, log_gain, kernels, taps, size)


def _compute_stamps(
    state: SceneState, kernel: Kernel, zero_border: bool
) -> tuple[Float[np.ndarray, "point derivative cell"], Int[np.ndarray, "point cell"]]:
    """Return each point's image at unit flux, its derivative along each axis, and their cells."""
    large_taps = np.argwhere(np.abs(kernel) >= CONFIG.stamp_threshold * np.abs(kernel).max())
    first, last = large_taps.min(0), large_taps.max(0)
    core = kernel[tuple(map(slice, first, last + 1))]
    stamps = np.broadcast_to(core, (len(state.points.flux), 1, *core.shape))
    indices = []
    for axis, position in enumerate(state.points.position.T):
        pixels = scene_state.find_neighbours(position)
        shifts = np.reshape([0, -1, 1], (3, 1, 1)) * DIFFERENCE_STEP
        distances = pixels - position[:, None] + shifts
        weights, forward, backward = terms.compute_interpolation_weights(distances)
        slopes = (forward - backward) / (2 * DIFFERENCE_STEP)
        filters = np.stack([weights, slopes])
        filters *= scene_state.find_supported(pixels, state.grid, axis, zero_border)
        width = core.shape[axis]
        padded = np.pad(filters, [(0, 0), (0, 0), (width - 1, width - 1)])
        toeplitz = np.lib.stride_tricks.sliding_window_view(padded, width, -1)[..., ::-1]
        index = pixels[:, :1] + first[axis] - kernel.shape[axis] // 2 + np.arange(toeplitz.shape[2])
        toeplitz = toeplitz * ((index >= 0) & (index < state.grid.grid[axis]))[..., None]
        indices.append(index)
        # The axis to filter is the first spatial one, and its result becomes the last.
        filtered: list[np.ndarray] = [
            np.einsum("ndt...,nct->nd...c", values, matrix, optimize=True)
            for values, matrix in ((stamps, toeplitz[0]), (stamps[:, :1], toeplitz[1]))
        ]
        stamps = np.concatenate(filtered, 1)
    cells = scene_state.flatten_indices(indices, state.grid.grid)
    return stamps.reshape(*stamps.shape[:2], cells.shape[1]), cells


def _compute_kernel_columns(
    state: SceneState, channel: int, scene: np.ndarray, blurred: np.ndarray, taps: TapMask
) -> list[np.ndarray]:
    """Return the derivative of `blurred`, the blurred `scene`, by each parameter of the kernel."""
    form, grid = state.kernel_form, state.grid
    if form == KNOWN:
        return []
    if form == "free":
        windows = np.lib.stride_tricks.sliding_window_view(scene, grid.grid)
        flipped = np.flip(windows, tuple(range(scene.ndim)))
        return [flipped[*tap] - blurred for tap in np.argwhere(taps[channel])]
    columns = []
    for step in DIFFERENCE_STEP * np.eye(state.kernel_parameters.shape[1]):
        forward, backward = (
            terms.build_parametric_kernels(form, state.kernel_parameters + change, grid.taps)
            for change in (step, -step)
        )
        derivative = (forward - backward)[channel] / (2 * DIFFERENCE_STEP)
        columns.append(scipy.signal.fftconvolve(scene, derivative.astype(scene.dtype), "valid"))
    return columns


def _get_prior_precisions(state: SceneState, layout: Layout) -> Float[np.ndarray, " parameter"]:
    """Return the diagonal of a Gaussian with the scale of each parameter's prior."""
    precisions = np.ones(layout.size)
    precisions[layout.flux] = (10 * state.points.flux.max(initial=1.0)) ** -2
    precisions[layout.position] = (np.array(state.grid.grid) / 2) ** -2.0
    precisions[layout.background] = BACKGROUND_SD**-2
    for index, kernel in zip(layout.kernels, state.kernels):
        if state.kernel_form == "free":
            energy = np.sum(kernel**2)
            precisions[index] = len(index) / energy
        elif state.kernel_form != KNOWN:
            precisions[index] = terms.get_shape_prior(state.kernel_form, state.grid.taps)[1] ** -2
    return precisions


def _compute_shape_deviations(state: SceneState) -> np.ndarray:
    """Return the parametric kernels' parameters minus their prior means, over the prior's sd."""
    if state.kernel_form in (KNOWN, "free"):
        return np.zeros((len(state.mixing), 0))
    loc, scale = terms.get_shape_prior(state.kernel_form, state.grid.taps)
    return np.asarray((state.kernel_parameters - loc) / scale)


def build_normal_equations(
    data: SceneData, state: SceneState, taps: TapMask | None = None
) -> NormalEquations:
    """Linearize the model at `state`. Free kernels vary at `taps`, by default their positive ones.

    `data` must not contain the field.
    """
    layout = _create_layout(state, state.kernels > 0 if taps is None else taps)
    precisions = _get_prior_precisions(state, layout)
    curvature, gradient = np.diag(precisions), np.zeros(layout.size)
    scene = scene_state.render_points(state.points, state.grid, data.zero_border)
    blurred = state.blur_scene(scene[None])
    residual = data.compute_residual(blurred + state.predict_background(data))
    is_censored = data.clipped & (residual == 0)
    root_weights = np.sqrt(data.weight * ~is_censored)
    for channel, kernel in enumerate(state.kernels):
        gain = state.mixing[channel, 0]
        stamps, cells = _compute_stamps(state, gain * kernel, data.zero_border)
        for plane, flux in enumerate(state.points.flux.T):
            root_weight, image = root_weights[channel, plane].ravel(), blurred[channel, plane]
            values = stamps * root_weight[cells][:, None]
            values[:, 1:] *= flux[:, None, None]
            row_count = math.prod(values.shape[:2])
            row_starts = np.arange(row_count + 1) * cells.shape[1]
            indices = np.broadcast_to(cells[:, None], values.shape).ravel()
            sparse = scipy.sparse.csr_array(
                (values.ravel().astype(np.float32), indices, row_starts), (row_count, image.size)
            )
            columns = _compute_kernel_columns(
                state, channel, np.float32(gain * scene[plane]), np.float32(image), layout.taps
            )
            gain_column = image * (state.learns_mixing and channel > 0)
            dense = np.array([*data.basis, gain_column, *columns], np.float32).reshape(
                -1, image.size
            )
            dense *= root_weight.astype(np.float32)

            rows = np.column_stack([layout.flux[:, plane], layout.position]).ravel()
            others = np.hstack(
                [
                    layout.background[channel, plane],
                    layout.log_gain[channel],
                    layout.kernels[channel],
                ]
            )
            cross = sparse @ dense.T
            curvature[np.ix_(rows, rows)] += (sparse @ sparse.T).toarray()
            curvature[np.ix_(rows, others)] += cross
            curvature[np.ix_(others, rows)] += cross.T
            curvature[np.ix_(others, others)] += dense @ dense.T
            target = (root_weight * residual[channel, plane].ravel()).astype(np.float32)
            gradient[rows] += sparse @ target
            gradient[others] += dense @ target

    for index, deviations in zip(layout.kernels, _compute_shape_deviations(state)):
        if deviations.size:
            gradient[index] -= deviations * precisions[index] ** 0.5
    if state.kernel_form == "free":
        offsets = np.argwhere(layout.taps[0]).astype(float)
        offsets -= state.kernels[0][layout.taps[0]] @ offsets
        index = layout.kernels[0]
        centroid_curvature = CENTROID_PRECISION * offsets @ offsets.T
        curvature[np.ix_(index, index)] += centroid_curvature
    return NormalEquations(curvature, gradient, layout)


def apply_step(state: SceneState, layout: Layout, step: np.ndarray) -> SceneState:
    """Return `state` moved by `step`, within the range in which the linearization holds."""
    flux = np.maximum(state.points.flux + step[layout.flux], state.points.flux / 10)
    position = state.points.position + step[layout.position].clip(-1, 1)
    before, after = np.transpose(state.grid.margins)
    position = position.clip(-before - 0.5, state.grid.grid + after - 0.5)
    parameters = np.array(state.kernel_parameters, float)
    for channel, index in enumerate(layout.kernels):
        if state.kernel_form == "free":
            kernel = parameters[channel]
            moved_taps = kernel[layout.taps[channel]] + step[index]
            kernel[layout.taps[channel]] = np.maximum(moved_taps, 0)
            kernel /= kernel.sum()
        elif state.kernel_form != KNOWN:
            parameters[channel] += step[index].clip(-0.5, 0.5)
    log_gains = step[layout.log_gain].clip(-1, 1) * state.learns_mixing
    log_gains[0] = 0
    return replace(
        state,
        points=Points(flux, position),
        background=state.background + step[layout.background],
        mixing=state.mixing * np.exp(log_gains)[:, None],
        kernel_parameters=parameters,
    )


def _compute_shape_energy(state: SceneState) -> float:
    squares = _compute_shape_deviations(state) ** 2
    return float(np.sum(squares)) / 2


def _compute_energy(data: SceneData, state: SceneState) -> float:
    misfit = data.compute_misfit(state.predict_points(data) + state.predict_background(data))
    return misfit + _compute_shape_energy(state)


def _solve_nonnegative(equations: NormalEquations, state: SceneState, damping: float) -> np.ndarray:
    """Return the Newton step, with any tap that it would make negative moved to 0 instead."""
    step = equations.solve_step(damping)
    if state.kernel_form != "free":
        return step
    layout = equations.layout
    lower = np.full(layout.size, -np.inf)
    lower[np.concatenate(layout.kernels)] = -state.kernels[layout.taps]
    is_fixed = np.zeros(layout.size, bool)
    for _ in range(3):
        is_fixed |= step < lower
        step[is_fixed] = lower[is_fixed]
        free = np.flatnonzero(~is_fixed)
        gradient = equations.gradient - equations.curvature[:, is_fixed] @ step[is_fixed]
        reduced = NormalEquations(equations.curvature[np.ix_(free, free)], gradient[free], layout)
        step[free] = reduced.solve_step(damping)
    return step


def eliminate_scene(equations: NormalEquations) -> tuple[np.ndarray, np.ndarray]:
    """Return the curvature and the gradient in the gains and the kernels, with all else free."""
    curvature, gradient, layout = equations
    count = layout.log_gain[0]
    scene = NormalEquations(curvature[:count, :count], gradient[:count], layout)
    factor, scales = scene.factorize_curvature()
    parts: list[np.ndarray] = [curvature[:count, count:], gradient[:count]]
    columns: np.ndarray = scales[:, None] * np.column_stack(parts)
    whitened = scipy.linalg.solve_triangular(factor, columns, lower=True, check_finite=False)
    products = whitened[:, :-1].T @ whitened
    return curvature[count:, count:] - products[:, :-1], gradient[count:] - products[:, -1]


def step_instrument(state: SceneState, curvature: np.ndarray, gradient: np.ndarray) -> SceneState:
    """Return `state` after a Newton step, from the result of `eliminate_scene` for all taps."""
    points, background = state.points.select_points([]), state.background[..., :0]
    instrument = replace(state, points=points, background=background)
    layout = _create_layout(instrument, np.ones(state.kernels.shape, bool))
    step = _solve_nonnegative(NormalEquations(curvature, gradient, layout), instrument, 1e-4)
    moved = apply_step(instrument, layout, step)
    return replace(moved, points=state.points, background=state.background)


def sum_log_flux(points: Points) -> Float[np.ndarray, " 3"]:
    """Return the number of fluxes, the sum of their logs, and that of the logs' squares."""
    log_flux = np.log(points.flux)
    return np.array([log_flux.size, log_flux.sum(), np.vdot(log_flux, log_flux)])


def compute_flux_prior(log_flux_sums: Float[np.ndarray, " 3"]) -> tuple[float, float]:
    """Return the learned median and log standard deviation of the fluxes' log-normal prior."""
    count, total, square_total = log_flux_sums
    # One pseudo-observation keeps the width positive for a single point.
    return math.exp(total / count), math.sqrt((square_total - total**2 / count + 1) / (count + 1))


def _compute_complexity(equations: NormalEquations, state: SceneState) -> float:
    """Return minus the log of the Occam factor of all parameters but the field."""
    layout, flux = equations.layout, state.points.flux
    factor, scales = equations.factorize_curvature()
    log_precisions = np.log(_get_prior_precisions(state, layout))
    complexity = _compute_shape_energy(state)
    if flux.size:
        log_sd = compute_flux_prior(sum_log_flux(state.points))[1]
        log_precisions[layout.flux] = -2 * np.log(flux * log_sd)
        # The fluxes lie one sd from their median on average, and all orders of points are equal.
        complexity += flux.size / 2 - math.lgamma(len(flux) + 1)
    pivots = np.diag(factor) / scales
    log_ratios = np.log(pivots) - log_precisions / 2
    log_ratios[layout.background] = 0  # Every candidate has the same background.
    return complexity + float(np.maximum(log_ratios, 0).sum())


def fit_points(
    data: SceneData, state: SceneState, taps: TapMask | None = None
) -> tuple[SceneState, NormalEquations]:
    """Return the mode for a fixed number of points, and the last normal equations.

    `data` and `taps` are as for `build_normal_equations`.
    """
    energy, damping = _compute_energy(data, state), 1e-4
    for _ in range(CONFIG.max_step_count):
        equations = build_normal_equations(data, state, taps)
        gain = 0.0
        while damping < 1e3:
            trial = apply_step(
                state, equations.layout, _solve_nonnegative(equations, state, damping)
            )
            gain = energy - _compute_energy(data, trial)
            if gain > 0:
                state, energy, damping = trial, energy - gain, max(damping / 10, 1e-6)
                break
            if gain > -CONFIG.tolerance:
                break
            damping *= 30
        if gain < CONFIG.tolerance + 1e-4 * energy:
            break
    return replace(state, point_complexity=_compute_complexity(equations, state)), equations


def compute_flux_significance(
    equations: NormalEquations, points: Points
) -> Float[np.ndarray, " point"]:
    """Return each point's total flux over its marginal standard deviation."""
    factor, scales = equations.factorize_curvature()
    index = equations.layout.flux
    selectors = np.zeros((len(scales), len(index)))
    selectors[index, np.arange(len(index))[:, None]] = scales[index]
    whitened = scipy.linalg.solve_triangular(factor, selectors, lower=True, check_finite=False)
    flux_sd = np.linalg.norm(whitened, axis=0)
    return np.asarray(points.flux.sum(1) / flux_sd)
