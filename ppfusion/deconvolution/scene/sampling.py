"""Draws of the correlated Gaussian about a scene's mode."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
import scipy

from ppfusion.deconvolution.scene import field_fit, field_posterior, point_fit
from ppfusion.deconvolution.scene.config import FIELD_CONFIG as CONFIG
from ppfusion.deconvolution.scene.state import KNOWN, SceneData, SceneState
from ppfusion.inference.coordinate_ascent import enable_high_precision


def sample_points(
    data: SceneData, state: SceneState, rng: np.random.Generator
) -> Iterator[SceneState]:
    """Yield joint draws of the points, the background and the instrument, without end."""
    equations = point_fit.build_normal_equations(
        data.subtract_frames(state.predict_field(data)), state
    )
    factor, scales = equations.factorize_curvature()
    while True:
        step = scipy.linalg.solve_triangular(
            factor, rng.normal(size=len(scales)), trans="T", lower=True
        )
        yield point_fit.apply_step(state, equations.layout, scales * step)


def _sample_field(
    data: SceneData, state: SceneState, rng: np.random.Generator
) -> Iterator[SceneState]:
    is_known = state.kernel_form == KNOWN
    covariance = field_fit.run_round(data, state, step_count=0).covariance
    arguments = (
        *field_fit.convert_arguments(data, state),
        covariance,
        (np.bool(state.learns_mixing), np.True_),
        np.int32(CONFIG.sampling_step_count if is_known else CONFIG.blind_sampling_step_count),
    )
    while True:
        with enable_high_precision():
            draw = field_posterior.sample_parameters(
                *arguments, jax.random.key(rng.integers(2**31))
            )
        yield field_fit.apply_parameters(state, *jax.device_get(draw))


def sample_states(
    data: SceneData, state: SceneState, rng: np.random.Generator
) -> Iterator[SceneState]:
    """Yield draws without end. A field under points is drawn with the points held."""
    is_satisfied = data.clipped & (state.predict(data) > data.y)
    data = replace(data, weight=data.weight * ~is_satisfied)
    if state.field is None:
        return sample_points(data, state, rng)
    if not len(state.points.flux):
        return _sample_field(data, state, rng)
    fields = _sample_field(data, state.fix_instrument(), rng)
    return (replace(draw, field=next(fields).field) for draw in sample_points(data, state, rng))
