"""One sweep for `models.fusion`: a natural-gradient step on the ELBO.

The signal's factor is Gaussian, so every drive is Gaussian too, and its cell's expected log
likelihood is a short quadrature. The sensors' factors are narrow, and enter to second order.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppfusion.compilation.programs import compile_program
from ppfusion.distributions import Reading
from ppfusion.fusion.config import SWEEP
from ppfusion.fusion.newton import (
    NewtonSystem,
    SensorJacobian,
    compute_jacobian,
    compute_precision_root,
    sum_if_shared,
)
from ppfusion.fusion.state import (
    FusionData,
    FusionState,
    Linearization,
    SignalCovariance,
    build_likelihood,
    combine_taps,
    compute_drive,
    compute_inlier_probability,
    compute_innovation_variance,
    compute_innovations,
    compute_kernel_spectra,
    compute_prior_gain,
    fit_signal_covariance,
    update_envelope,
)
from ppfusion.inference.coordinate_ascent import SweepResult
from ppfusion.models.fusion import compute_pixel_log_joints, expand_envelope
from ppfusion.models.responses import broadcast_per_sensor
from ppfusion.operators import PeriodicGrid

type Terms = dict[str, Array]


class Ensemble(NamedTuple):
    """The guide's means, the signal's covariance, and the variances of the other sites."""

    state: FusionState
    covariance: SignalCovariance
    variances: dict[str, Array]


def _sum_float64(values: Array) -> Array:
    return values.sum(dtype=jnp.float64)


def compute_prior_roots(data: FusionData) -> dict[str, np.ndarray]:
    """Return the square root of each site's prior precision along its last axis."""
    return {
        "response": compute_precision_root(data.curve.build_prior()),
        "log_noise": compute_precision_root(data.noise.build_prior(data.y.shape)),
    }


def replace_means(state: FusionState, means: Any) -> FusionState:
    """Return `state` with new (signal, kernels, response, log_noise)."""
    return FusionState._make((*means, *state[4:]))


def _build_quadrature_rule(data: FusionData) -> Array:
    """Return the nodes and the weights of an expectation over a standard Gaussian."""
    node_count = SWEEP.heavy_tail_node_count if data.heavy_tails else SWEEP.node_count
    if data.y.size <= SWEEP.small_cell_count:
        node_count = SWEEP.small_node_count
    rule = np.polynomial.hermite_e.hermegauss(node_count)
    return jnp.asarray([rule[0], rule[1] / rule[1].sum()], data.y.dtype)


def compute_cell_terms(
    data: FusionData, state: FusionState, covariance: SignalCovariance, counted: Any = 1
) -> Terms:
    """Return the ELBO's sums over the observed cells, and over the signal where it is `counted`."""
    grid = data.grid
    drive = compute_drive(data, state)
    energy = grid.fft(grid.ifft(compute_kernel_spectra(data, state) * covariance.gain) ** 2)
    drive_variance = grid.ifft(energy * grid.fft(covariance.scale**2))[data.frame]
    drive_sd = jnp.sqrt(jnp.maximum(drive_variance, 1e-12))
    nodes, weights = _build_quadrature_rule(data)
    log_probs = jax.vmap(
        lambda node: build_likelihood(data, state, drive + node * drive_sd).log_prob(data.y)
    )(nodes)
    second_moment = compute_innovations(grid, state) ** 2
    second_moment += compute_innovation_variance(grid, state, covariance)
    origin = tuple(size // 2 for size in state.cepstrum.shape)
    scale_ratio = covariance.scale / expand_envelope(grid, state.log_envelope)
    log_scale_ratio = jnp.log(scale_ratio) - state.cepstrum[origin]
    expected_log_prob = reduce(jnp.add, map(jnp.multiply, weights, log_probs))
    log_likelihood = data.observed * expected_log_prob
    if data.outlier_rate is not None:
        branches = compute_pixel_log_joints(expected_log_prob, data.observed, data.outlier_rate)
        log_likelihood = jnp.logaddexp(*branches)
    return {
        "likelihood": _sum_float64(log_likelihood),
        "signal": _sum_float64(counted * (log_scale_ratio + (1 - second_moment) / 2)),
    }


def compute_prior_terms(data: FusionData, state: FusionState) -> Terms:
    """Return the log priors of the sensors' means, without normalizing constants."""
    terms = {}
    if data.log_exposures is None:
        terms["kernels"] = -_sum_float64((state.kernels / data.kernel_sd) ** 2) / 2
    for name, root in compute_prior_roots(data).items():
        terms[name] = -_sum_float64((getattr(state, name) @ root.T) ** 2) / 2
    return terms


def compute_partial_elbo(
    data: FusionData, state: FusionState, covariance: SignalCovariance
) -> Terms:
    """Return the ELBO's terms, without the sensors' variances and normalizing constants."""
    return compute_cell_terms(data, state, covariance) | compute_prior_terms(data, state)


def _compute_cell_curvatures(
    data: FusionData, state: FusionState, drive: Array
) -> tuple[Array, Array]:
    """Return the curvature of each cell's negative log likelihood in its mean and its log noise."""
    likelihood = build_likelihood(data, state, drive)

    def differentiate_twice(mean_rate: int, log_noise_rate: int) -> Array:
        def compute_log_prob(step: Array) -> Array:
            loc = likelihood.loc + mean_rate * step
            scale = likelihood.scale * jnp.exp(log_noise_rate * step)
            return jnp.asarray(
                Reading(loc, scale, limits=data.limits, heavy_tails=data.heavy_tails).log_prob(
                    data.y
                )
            )

        zero = jnp.zeros((), data.y.dtype)
        one = jnp.ones((), data.y.dtype)
        second_derivative: Array = jax.jvp(
            lambda step: jax.jvp(compute_log_prob, (step,), (one,))[1], (zero,), (one,)
        )[1]
        return second_derivative

    weight = compute_inlier_probability(data, likelihood)
    return -weight * differentiate_twice(1, 0), -weight * differentiate_twice(0, 1)


def sum_curvatures(
    data: FusionData, state: FusionState, drive: Array, jacobian: SensorJacobian
) -> Terms:
    """Return the likelihood's curvature in each entry of the sensors' sites, and "noise_gram"."""
    mean_curvature, curvature = _compute_cell_curvatures(data, state, drive)
    diagonal = jacobian.map_sensors(lambda rows, weight: rows**2 @ weight, mean_curvature)
    taps, response = jnp.split(
        sum_if_shared(diagonal, len(state.response)), [len(jacobian.patches)], 1
    )
    row_count = len(state.log_noise)
    rows = compute_jacobian(
        lambda log_noise: jnp.log(data.noise(log_noise, drive, data.least_noise)),
        state.log_noise,
        data.y.shape,
    )
    curvature = curvature.reshape(len(rows), 1, -1)
    # Averaging the curvature with its expectation, 2, prevents overshoot at any size of residual.
    is_uncensored = (data.observed * (data.censoring == 0)).reshape(curvature.shape)
    weight = jnp.abs(curvature) / 2 + is_uncensored
    return {
        "kernels": taps,
        "response": response,
        "log_noise": sum_if_shared((rows**2 * curvature).sum(-1), row_count),
        "noise_gram": sum_if_shared((rows * weight) @ rows.mT, row_count),
    }


def solve_noise_step(data: FusionData, gram: Array, gradient: Array) -> Array:
    """Return a Newton step on `log_noise`, given the likelihood's `gram`."""
    root = compute_prior_roots(data)["log_noise"]
    return jnp.clip(jnp.linalg.solve(gram + root.T @ root, gradient[..., None])[..., 0], -1, 1)


def sum_spectra(
    grid: PeriodicGrid, state: FusionState, covariance: SignalCovariance, counted: Any = 1
) -> Array:
    """Return the lags of the innovations' power, and of the fraction that the data determine.

    Both are means over the grid, in which samples that are not `counted` are zero.
    """
    prior_gain = compute_prior_gain(grid, state)
    power = jnp.abs(grid.fft(counted * compute_innovations(grid, state))) ** 2 / grid.size
    power = power.reshape(-1, *prior_gain.shape).mean(0)
    scale_ratio = covariance.scale / expand_envelope(grid, state.log_envelope)
    fraction = jnp.mean(counted, dtype=power.dtype)
    undetermined = (covariance.gain / prior_gain) ** 2 * jnp.mean(counted * scale_ratio**2)
    determined = jnp.clip(fraction - undetermined, 0.01 * fraction, fraction)
    return grid.extract_kernels(jnp.stack([power, determined]), state.cepstrum.shape)


def compute_cepstrum_step(grid: PeriodicGrid, lags: Array) -> Array:
    """Return MacKay's step: the signal's power over the fraction that the data determine."""
    shape = lags.shape[1:]
    window = math.prod(np.ix_(*(np.bartlett(size + 2)[1:-1] for size in shape)))
    power, determined = (grid.transform_kernels(window * row).real + 1e-3 for row in lags)
    return grid.extract_kernels(jnp.log(power / determined) / 2, shape)


@compile_program("grid")
def update_cepstrum(grid: PeriodicGrid, state: FusionState, covariance: SignalCovariance) -> Array:
    """Return the cepstrum that suits the signal's factor."""
    step = compute_cepstrum_step(grid, sum_spectra(grid, state, covariance))
    return jnp.asarray(state.cepstrum + step)


def join_gradients(gradients: Any, tap_count: int) -> Array:
    """Return the gradients in (signal, kernels, response, ...) as one row for each sensor."""
    _, kernels, response, *_ = gradients
    return jnp.hstack([kernels.reshape(len(response), -1)[:, :tap_count], response])


def apply_steps(data: FusionData, state: FusionState, steps: Iterable[Array]) -> FusionState:
    """Return `state` after steps in the signal, in each sensor's row and in `log_noise`."""
    signal_step, sensor_step, noise_step = steps
    tap_step, response_step = jnp.split(sensor_step, [-state.response.shape[1]], 1)
    kernels = state.kernels + (tap_step.reshape(state.kernels.shape) if tap_step.size else 0)
    response, new_factor, old_factor = data.curve.apply_step(state.response, response_step)
    kernels = new_factor * kernels.T + old_factor * state.kernels.T
    return replace_means(
        state, [state.signal + signal_step, kernels.T, response, state.log_noise + noise_step]
    )


def _search_line(
    data: FusionData,
    state: FusionState,
    covariance: SignalCovariance,
    steps: tuple[Array, ...],
    initial_elbo: Array,
) -> tuple[Array, FusionState, Terms]:
    """Shorten `steps` until the ELBO does not fall. Return the backtrack count, state and terms."""

    def try_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        backtrack_count = carry[0] + 1
        fraction = jnp.where(backtrack_count > SWEEP.max_backtrack_count, 0, 0.3**backtrack_count)
        shortened = (jnp.nan_to_num(fraction * step).astype(step.dtype) for step in steps)
        trial = apply_steps(data, state, shortened)
        return backtrack_count, [*trial[:4]], compute_partial_elbo(data, trial, covariance)

    def needs_backtracking(carry: tuple[Any, ...]) -> Any:
        backtrack_count, _, terms = carry
        is_accepted = sum(terms.values()) >= initial_elbo
        return ~is_accepted & (backtrack_count <= SWEEP.max_backtrack_count)

    term_shapes = jax.eval_shape(compute_partial_elbo, data, state, covariance)
    initial_terms = jax.tree.map(lambda _: jnp.float64(-np.inf), term_shapes)
    backtrack_count, means, terms = lax.while_loop(
        needs_backtracking, try_step, (jnp.int32(-1), [*state[:4]], initial_terms)
    )
    return backtrack_count, replace_means(state, means), terms


def fit_sensor_variances(
    data: FusionData, state: FusionState, curvatures: dict[str, Array], terms: Terms
) -> tuple[dict[str, Array], Terms]:
    """Return the optimal variance of each of the sensors' sites, and the completed ELBO terms."""
    terms = dict(terms)
    roots = compute_prior_roots(data)
    if curvatures["kernels"].size:
        roots["kernels"] = np.eye(curvatures["kernels"].shape[1]) / data.kernel_sd
    variances = {}
    for name, root in roots.items():
        curvature = jnp.maximum(curvatures[name], 0)
        prior_precision = (root**2).sum(0)
        variance = 1 / (curvature + prior_precision)
        terms["likelihood"] -= (curvature * variance).sum() / 2
        log_ratio = jnp.log(variance * np.diag(root) ** 2)
        terms[name] += (log_ratio + 1 - prior_precision * variance).sum() / 2
        variances[name] = variance.reshape(getattr(state, name).shape)
    return variances, terms


def _average_slopes(
    data: FusionData, state: FusionState, linearization: Linearization
) -> Linearization:
    """Return `linearization` with the root mean square of each slope under q(signal).

    A saturated cell has no slope at its mean, so its variance and its step would be too large.
    """
    norms = jnp.linalg.norm(combine_taps(data, state).reshape(len(data.y), -1), axis=1)
    drive_sd = broadcast_per_sensor(norms, data.y) * jnp.exp(state.log_scale)[data.frame]
    nodes, weights = _build_quadrature_rule(data)
    drives = linearization.drive + jnp.expand_dims(nodes, range(1, 1 + data.y.ndim)) * drive_sd
    curves = jax.vmap(lambda drive: data.curve(state.response, drive))
    _, slopes = jax.jvp(curves, (drives,), (jnp.ones_like(drives),))
    root_mean_square = jnp.sqrt(jnp.tensordot(weights, slopes**2, 1))
    return linearization._replace(slope=jnp.copysign(root_mean_square, linearization.slope))


def linearize_model(data: FusionData, state: FusionState) -> tuple[Linearization, SignalCovariance]:
    """Return the linearization at `state`, and the signal's covariance that it implies."""
    linearization = Linearization.from_state(data, state)
    if not data.heavy_tails:  # Student's t has weights that overstate the curvature already.
        linearization = _average_slopes(data, state, linearization)
    return linearization, fit_signal_covariance(data, state, linearization.drive_precision)


@compile_program()
def run_sweep(data: FusionData, state: FusionState) -> SweepResult:
    """Take one Newton step with a line search, then update the signal's prior."""
    linearization, covariance = linearize_model(data, state)
    jacobian = SensorJacobian.from_state(data, state, linearization)
    system = NewtonSystem(data, state, linearization, covariance, jacobian)

    def compute_elbo(means: Any) -> Any:
        return sum(compute_partial_elbo(data, replace_means(state, means), covariance).values())

    initial_elbo, gradients = jax.value_and_grad(compute_elbo)(state[:4])
    sensor_gradient = join_gradients(gradients, len(jacobian.patches))
    damping = SWEEP.min_damping * 10.0**state.damping_exponent
    signal_step, sensor_step = system.solve_step(
        system.whiten_gradient(gradients[0], sensor_gradient),
        SWEEP.cg_max_iterations,
        SWEEP.cg_tolerance,
        damping,
    )
    curvatures = sum_curvatures(data, state, linearization.drive, jacobian)
    noise_step = solve_noise_step(data, curvatures["noise_gram"], gradients[3])
    steps = signal_step, sensor_step, noise_step.astype(signal_step.dtype)
    backtrack_count, updated, terms = _search_line(data, state, covariance, steps, initial_elbo)
    variances, terms = fit_sensor_variances(data, updated, curvatures, terms)

    exponent = updated.damping_exponent + jnp.where(backtrack_count > 0, backtrack_count, -1)
    log_envelope = update_envelope(data.grid, updated, covariance)
    next_state = updated._replace(
        cepstrum=update_cepstrum(data.grid, updated, covariance),
        log_envelope=log_envelope - log_envelope.mean(),  # The cepstrum holds the level.
        log_scale=(jnp.log(covariance.scale) + state.log_scale) / 2,  # A full step oscillates.
        damping_exponent=jnp.clip(exponent, 0, SWEEP.max_damping_exponent),
    )
    next_state = jax.tree.map(lambda new, old: new.astype(old.dtype), next_state, state)
    return SweepResult(next_state, terms, Ensemble(updated, covariance, variances))
