"""Draws from the Gaussian that the whole model's curvature defines, with all its correlations."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppfusion.compilation.programs import compile_program, prefetch_program
from ppfusion.fusion.config import SWEEP
from ppfusion.fusion.newton import NewtonSystem, SensorJacobian, Unknowns
from ppfusion.fusion.sensors import SensorProblem
from ppfusion.fusion.state import (
    FusionData,
    FusionState,
    Linearization,
    SignalCovariance,
    compute_drive,
    compute_prior_gain,
    fit_signal_covariance,
    select_dtype,
)
from ppfusion.fusion.updates import apply_steps, compute_partial_elbo
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.results.problem import drop_derived_sites, sample_ensemble

JOINT_SITE_NAMES = ("signal", "kernels", "response")


@compile_program()
def _solve_perturbed(
    data: FusionData, state: FusionState, noise: list[Array], gradient: Unknowns, sensor_weight: int
) -> Unknowns:
    """Return the Newton step for `gradient`, plus white `noise` in place of the residuals.

    A `sensor_weight` of 0 fixes the sensors, so that one compilation also draws the signal alone.
    """
    linearization = Linearization.from_state(data, state)
    covariance = fit_signal_covariance(data, state, linearization.drive_precision)
    jacobian = SensorJacobian.from_state(data, state, linearization)
    system = NewtonSystem(data, state, linearization, covariance, jacobian)
    system.whitening *= sensor_weight
    total = jax.tree.map(jnp.add, system.apply_adjoint(noise), system.whiten_gradient(*gradient))
    return system.solve_step(total, SWEEP.draw_cg_max_iterations, SWEEP.draw_cg_tolerance)


@compile_program()
def _compute_pair_gradient(data: FusionData, state: FusionState, deviation: Array) -> Unknowns:
    """Return the log joint density's gradient, averaged at the signal ± `deviation`."""
    point_mass = SignalCovariance(1e-6 + 0 * state.signal, compute_prior_gain(data.grid, state))

    def compute_log_joint(means: tuple[Array, ...], sign: Array) -> Any:
        signal, kernels, response = means
        point = state._replace(signal=signal + sign * deviation, kernels=kernels, response=response)
        return sum(compute_partial_elbo(data, point, point_mass).values())

    signs = jnp.array([-1, 1], deviation.dtype)
    gradients = jax.vmap(jax.grad(compute_log_joint), (None, 0))(state[:3], signs)
    signal, kernels, response = (gradient.mean(0) for gradient in gradients)
    return signal, jnp.hstack([kernels.reshape(len(kernels), -1), response])


@compile_program()
def _apply_step(
    data: FusionData, state: FusionState, step: Unknowns
) -> tuple[FusionState, Array, Array, Array]:
    """Return the state after `step`, its readings, their linearization, and their precisions."""

    def apply_unknowns(unknowns: Unknowns) -> FusionState:
        return apply_steps(data, state, [*unknowns, 0 * state.log_noise])

    def predict_readings(unknowns: Unknowns) -> Array:
        moved = apply_unknowns(unknowns)
        return data.curve(moved.response, compute_drive(data, moved))

    centre, change = jax.jvp(predict_readings, (jax.tree.map(jnp.zeros_like, step),), (step,))
    weight = Linearization.from_state(data, state).weight
    return apply_unknowns(step), predict_readings(step), centre + change, weight


class _JointSampler:
    """Draws the signal, the kernels and the responses together."""

    def __init__(self, problem: SensorProblem, means: Sites, seed: int):
        self.dtype = select_dtype(problem.options)
        self.data = FusionData.from_options(problem.y, problem.options, self.dtype)
        self.state = problem.build_state(means, self.dtype)
        self.rng = np.random.default_rng(seed)
        row_count, parameter_count = self.state.response.shape
        parameter_count += means["kernels"][0].size if "kernels" in means else 0
        self.site_names = [name for name in JOINT_SITE_NAMES if name in means]
        self.gradient: Any = (
            0 * self.state.signal,
            np.zeros((row_count, parameter_count), self.dtype),
        )

    def _solve_step(self, sensor_weight: int) -> Unknowns:
        # JAX's generator would add a second of compilation.
        noise: list[Any] = [
            self.rng.standard_normal(residuals.shape, residuals.dtype)
            for residuals in (self.data.y, *self.gradient)
        ]
        return _solve_perturbed(self.data, self.state, noise, self.gradient, sensor_weight)

    def correct_centre(self) -> None:
        """Centre the draws on the mean of the correlated Gaussian that maximizes the ELBO.

        The ensemble's signal factor has one filter for all samples. It fits worse the more the
        curves saturate, which lowers the gains. One Newton step on the correlated ELBO undoes that.
        """
        with enable_high_precision():
            prefetch_program(_compute_pair_gradient, self.data, self.state, self.state.signal)
            gradients = [
                _compute_pair_gradient(self.data, self.state, self._solve_step(0)[0])
                for _ in range(SWEEP.correction_pair_count)
            ]
        self.gradient = tuple(np.mean(part, 0, self.dtype) for part in zip(*gradients))

    def _sample_state(self) -> FusionState:
        """Return one draw, moved by Gauss-Newton steps to predict what its linearization does.

        The curves can undo a warp of the signal, so the posterior is a curved ridge, which a
        straight step leaves.
        """
        zeros = jax.tree.map(np.zeros_like, self.gradient)
        state, readings, target, weight = jax.device_get(
            _apply_step(self.data, self.state, self._solve_step(1))
        )
        best_state: FusionState = state
        best_error = np.inf
        for _ in range(SWEEP.max_draw_correction_count):
            residuals = weight**0.5 * (target - readings)
            error = np.mean(residuals**2)
            if error < best_error:
                best_state, best_error = state, error
            if not error > SWEEP.draw_residual_tolerance**2:
                break
            step = _solve_perturbed(self.data, state, [residuals, *zeros], zeros, 1)
            state, readings, _, _ = jax.device_get(_apply_step(self.data, state, step))
        return best_state

    def sample_sites(self) -> Sites:
        """Return one draw of the signal, the responses and any kernels."""
        with enable_high_precision():
            state = self._sample_state()
        return {name: np.asarray(getattr(state, name), np.float32) for name in self.site_names}


def sample_posterior(
    problem: SensorProblem, posterior: Posterior, means: Sites, count: int, seed: int
) -> Iterator[Sites]:
    """Yield `count` draws, in which the signal, kernels and responses are correlated."""
    sampler = None if problem.conditioned_sites else _JointSampler(problem, means, seed)
    if sampler is not None and sampler.data.has_filters:
        sampler.correct_centre()
    if sampler is not None:
        posterior = posterior.drop_sites(*JOINT_SITE_NAMES)
    for index, independent in enumerate(sample_ensemble(posterior, count, seed)):
        draw = drop_derived_sites(means) | independent
        if sampler is not None:
            draw |= sampler.sample_sites()
        if not problem.covers_grid:
            draw["scene"] = problem.merge_frames(draw, seed + index)["scene"]
        yield draw
