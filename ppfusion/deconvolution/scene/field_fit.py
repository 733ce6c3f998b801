"""Runs the compiled updates of a smooth field on a `SceneState`."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage

from ppfusion.deconvolution.scene import field_posterior, periodic
from ppfusion.deconvolution.scene.config import FIELD_CONFIG as CONFIG
from ppfusion.deconvolution.scene.field_posterior import Covariance, FieldData, Parameters
from ppfusion.deconvolution.scene.state import KNOWN, Field, SceneData, SceneState
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.models.scene import create_roughness_spectra, get_shape_prior
from ppfusion.operators import PeriodicGrid
from ppfusion.preprocessing.statistics import fill_missing


class RoundResult(NamedTuple):
    state: SceneState
    change: float
    """The norm of the field's change, over the norm of the field."""
    covariance: Covariance
    sds: Parameters
    """The conditional standard deviations."""

    def compute_leverage(self) -> Frames:
        """Return the variance of each cell's prediction, over that of its noise."""
        state, axes = self.state, self.state.grid.axes
        shares = state.mixing**2 / np.sum(state.mixing**2, 0)
        squares = state.kernels**2 / np.sum(state.kernels**2, axes, keepdims=True)
        spread = replace(state, kernel_form=KNOWN, kernel_parameters=squares, mixing=shares)
        total = spread.blur_periodic(np.asarray(self.covariance.leverage))
        # Pixels that compete for a cell take their parameters from other cells, so it saturates.
        return np.asarray(-np.expm1(-total.clip(0, 2)))


@lru_cache(maxsize=1)
def _create_spectra(grid: PeriodicGrid, pooling_width: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior's terms, and the spectrum of a discrete Gaussian pooling window."""
    frequencies = [*map(np.fft.fftfreq, grid.shape[:-1]), np.fft.rfftfreq(grid.shape[-1])]
    cosines = sum(
        np.cos(2 * np.pi * f) - 1 for f in np.meshgrid(*frequencies, indexing="ij", sparse=True)
    )
    exponent: np.ndarray = np.asarray(pooling_width**2 * cosines)
    pooling = np.exp(exponent).astype(np.float32)
    return create_roughness_spectra(grid.shape), pooling


def convert_arguments(data: SceneData, state: SceneState) -> tuple[FieldData, Parameters]:
    """Return the arguments of the compiled functions. `data` must not contain the points."""
    assert state.field is not None
    grid, form = PeriodicGrid(state.field.period), state.kernel_form

    def embed_frames(values: np.ndarray) -> np.ndarray:
        return periodic.fold_values(values, state.frame_origin, grid.shape)

    known_kernels = None
    if form == KNOWN:
        origin = [0] * len(grid.shape)
        known_kernels = periodic.fold_values(state.kernels.astype(np.float32), origin, grid.shape)
    field_data = FieldData(
        embed_frames(np.nan_to_num(data.y).astype(np.float32)),
        embed_frames(data.weight.astype(np.float32)),
        embed_frames(data.clipped),
        state.create_support(data.zero_border),
        embed_frames(data.basis),
        *_create_spectra(grid, data.pooling_width),
        state.mixing.astype(np.float32),
        known_kernels,
        grid,
        () if form == KNOWN else state.grid.taps,
        form,
    )
    kernels = {KNOWN: None, "free": np.abs(state.kernel_parameters) ** 0.5}.get(
        form, state.kernel_parameters
    )
    parameters = Parameters(
        state.field.root, state.background, np.zeros_like(state.mixing), kernels
    )
    return field_data, jax.tree.map(lambda values: np.asarray(values, np.float32), parameters)


def apply_parameters(
    state: SceneState, parameters: Parameters, kernels: np.ndarray, mixing: np.ndarray
) -> SceneState:
    """Return `state` with the results of a compiled function."""
    assert state.field is not None
    kernel_parameters = {KNOWN: state.kernels, "free": kernels}.get(
        state.kernel_form, parameters.kernels
    )
    return replace(
        state,
        field=state.field._replace(root=parameters.root),
        background=parameters.background.astype(float),
        kernel_parameters=np.asarray(kernel_parameters, float),
        mixing=mixing.astype(float) if state.learns_mixing else state.mixing,
    )


def _select_period(state: SceneState, zero_border: bool) -> tuple[int, ...]:
    if zero_border or state.kernel_form != KNOWN:
        return state.grid.shape
    return periodic.select_period(state.grid, state.kernels)


def initialize_field(data: SceneData, state: SceneState, light: Frames | None = None) -> SceneState:
    """Return `state` with a field that starts from `light`, by default all above the background."""
    axes = range(2, data.y.ndim)
    if light is None:
        light = np.where(data.weight > 0, data.y, np.nan) - state.predict_background(data)
        light = ndimage.gaussian_filter(fill_missing(light, len(axes)), 1, axes=axes)
    unmixing: np.ndarray = np.linalg.pinv(state.mixing, rtol=0.01)
    scene: np.ndarray = np.tensordot(unmixing, light, 1)
    scene = scene.clip(0)
    scales = np.sqrt(np.mean(scene**2, tuple(range(1, scene.ndim)), keepdims=True)) + 1e-6
    # A root of exactly 0 has no gradient.
    root = np.sqrt(scene + 0.01 * scales, dtype=np.float32)
    root = periodic.extend_values(
        root, state.interior_origin, _select_period(state, data.zero_border)
    )
    precisions = np.array([0.1] + [0.2] * len(axes)) / scales.reshape(-1, 1)
    return replace(state, field=Field(root, precisions))


def restore_field(
    state: SceneState, scene: np.ndarray, precisions: np.ndarray, zero_border: bool
) -> SceneState:
    """Return `state` with the field whose square is `scene`."""
    origin = [0] * len(state.grid.taps)
    root = periodic.extend_values(np.sqrt(scene), origin, _select_period(state, zero_border))
    return replace(state, field=Field(root, precisions))


def _compute_kernel_complexity(state: SceneState, sds: Parameters) -> float:
    """Return the nats that fitted kernels cost, from their conditional standard deviations."""
    if state.kernel_form == KNOWN:
        return 0.0
    prior_sd = np.prod(state.grid.taps) ** -0.5
    if state.kernel_form != "free":
        prior_sd = get_shape_prior(state.kernel_form, state.grid.taps)[1]
    return float(np.log1p((prior_sd / sds.kernels) ** 2).sum() / 2)


def run_round(
    data: SceneData,
    state: SceneState,
    is_warm: bool = True,
    step_count: int | None = None,
) -> RoundResult:
    """Update the field. Until it `is_warm`, the hyperparameters and the instrument are held.

    The complexity in the result refers to the field before its `step_count` steps.
    """
    assert state.field is not None
    if step_count is None:
        is_free = is_warm and state.kernel_form == "free"
        step_count = CONFIG.free_kernel_step_count if is_free else CONFIG.step_count
    arguments = (
        *convert_arguments(data, state),
        state.field.precisions.astype(np.float32),
        np.int32(2 if is_warm and step_count else 0),
        (np.bool(is_warm and state.learns_mixing), np.bool(is_warm)),
        np.int32(step_count),
        np.float32(0 if state.kernel_form == "free" else CONFIG.step_tolerance * data.y.size),
    )
    with enable_high_precision():
        *moved, covariance, sds = jax.device_get(field_posterior.run_round(*arguments))
    new = apply_parameters(state, *moved)
    complexity = float(covariance.complexity.sum()) + _compute_kernel_complexity(state, sds)
    field = Field(moved[0].root, covariance.precisions)
    before, after = (
        periodic.unfold_values(root, state.interior_origin, data.space) ** 2
        for root in (state.field.root, field.root)
    )
    change = float(
        np.linalg.norm(after - before)
        / (np.linalg.norm(after) + 1e-3 * data.noise_sd.min() * after.size**0.5)
    )
    return RoundResult(
        replace(new, field=field, field_complexity=complexity), change, covariance, sds
    )


def fit_field(
    data: SceneData,
    state: SceneState,
    warmup_count: int = 1,
    round_count: int = CONFIG.search_round_count,
) -> SceneState:
    """Return the state after at most `round_count` rounds, with its complexity."""
    for index in range(round_count):
        result = run_round(data, state, index >= warmup_count)
        state = result.state
        is_settled = index + 1 >= CONFIG.min_round_count or (
            warmup_count == round_count and state.kernel_form == KNOWN
        )
        if is_settled and result.change < CONFIG.tolerance:
            break
    return run_round(data, state, step_count=0).state


def converge_prediction(data: SceneData, state: SceneState) -> SceneState:
    """Return the state after the first round that moves its prediction much less than the noise."""
    prediction = state.predict(data)
    for _ in range(CONFIG.search_round_count):
        state = run_round(data, state).state
        previous, prediction = prediction, state.predict(data)
        if np.mean(data.weight * (prediction - previous) ** 2) < CONFIG.prediction_tolerance:
            break
    return state


def fit_new_field(data: SceneData, state: SceneState) -> SceneState:
    """Return `state` with a field that is fitted from the start, under fixed weights."""
    return fit_field(data, initialize_field(data, state))


def start_field(data: SceneData, state: SceneState) -> SceneState:
    """Return `state` with a field that suits its instrument, which a blurred field would narrow."""
    return fit_field(
        data, initialize_field(data, state), CONFIG.warmup_round_count, CONFIG.warmup_round_count
    )
