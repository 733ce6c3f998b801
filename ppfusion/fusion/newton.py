"""Gauss-Newton steps on the signal and the sensors together.

Alternating between the two converges slowly, since the signal can undo most of any change to a
filter. The unknowns are whitened, the signal by its guide and each sensor by its own Gram matrix,
so that conjugate gradients need to resolve only their coupling.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.linalg import block_diag, solve_triangular
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from ppfusion.fusion.config import SWEEP
from ppfusion.fusion.state import (
    FusionData,
    FusionState,
    Linearization,
    SignalCovariance,
    compute_kernel_spectra,
    compute_prior_gain,
)
from ppfusion.models.fusion import expand_envelope
from ppfusion.models.responses import Parameters

type Unknowns = tuple[Array, Array]
"""A vector of the linear system: a part for the signal, and a (sensor, parameter) part."""


def compute_jacobian(
    function: Callable[[Array], Array], parameters: Parameters, shape: tuple[int, ...]
) -> Float[Array, "sensor parameter cell"]:
    """Return the derivatives of each sensor's cells with respect to its own `parameters`."""
    _, apply_jacobian = jax.linearize(
        lambda values: jnp.broadcast_to(function(values), shape), parameters
    )
    basis = jnp.eye(parameters.shape[1], dtype=parameters.dtype)[:, None] + 0 * parameters
    columns: Array = jax.vmap(apply_jacobian, out_axes=1)(basis)
    return columns.reshape(shape[0], parameters.shape[1], -1)


def compute_precision_root(prior: dist.MultivariateNormal) -> np.ndarray:
    """Return R such that the precision of `prior` is R^T R."""
    return np.asarray(np.linalg.inv(prior.scale_tril))


def sum_if_shared(values: Array, row_count: int) -> Array:
    """Return per-sensor `values`, summed if the sensors share one row of parameters."""
    return values if len(values) == row_count else values.sum(0, keepdims=True)


def _extract_patches(data: FusionData, state: FusionState) -> Float[Array, "tap cell"]:
    """Return the sample of the signal that each tap multiplies in each cell."""
    signal = state.signal
    kernel_shape = state.kernels.shape[1:]
    if data.log_exposures is not None:
        return jnp.reshape(signal, (1, -1))[:0]
    if not kernel_shape:
        return jnp.reshape(signal, (1, -1))
    rolled = jnp.roll(signal, [(size - 1) // 2 for size in kernel_shape], data.grid.axes)
    corners = np.array(kernel_shape) - 1 - np.array(list(np.ndindex(kernel_shape)))
    corners = np.pad(corners, [(0, 0), (signal.ndim - len(kernel_shape), 0)]).astype(np.int32)
    patches: Array = lax.map(
        lambda corner: lax.dynamic_slice(rolled, corner, data.y.shape[1:]).ravel(), corners
    )
    return patches


class SensorJacobian(NamedTuple):
    """The derivative of the readings with respect to each sensor's taps, then its response."""

    patches: Float[Array, "tap cell"]
    free_taps: Float[Array, "sensor tap"]
    slope: Float[Array, "sensor cell"]
    response_jacobian: Float[Array, "sensor parameter cell"]
    prior_root: Array
    """The square root of the prior's precision on one sensor's taps and response."""

    @classmethod
    def from_state(
        cls, data: FusionData, state: FusionState, linearization: Linearization
    ) -> SensorJacobian:
        """Return the Jacobian at `state`."""
        patches = _extract_patches(data, state)
        sensor_count = len(data.y)
        response_jacobian = compute_jacobian(
            lambda response: data.curve(response, linearization.drive), state.response, data.y.shape
        )
        prior_root = block_diag(
            np.eye(len(patches)) / data.kernel_sd, compute_precision_root(data.curve.build_prior())
        )
        free_taps = data.free_taps.reshape(sensor_count, -1)[:, : len(patches)]
        slope = linearization.slope.reshape(sensor_count, -1)
        return cls(patches, free_taps, slope, response_jacobian, prior_root.astype(data.y.dtype))

    def __call__(self, step: Parameters) -> Float[Array, "sensor cell"]:
        """Return the change in the readings for a `step` in the sensors' parameters."""
        step = jnp.broadcast_to(step, (len(self.free_taps), step.shape[1]))
        tap_step, response_step = jnp.split(step, [len(self.patches)], 1)
        change = self.slope * ((self.free_taps * tap_step) @ self.patches)
        return change + (response_step[..., None] * self.response_jacobian).sum(1)

    def map_sensors(self, function: Callable[..., Array], weight: Array) -> Array:
        """Stack `function` of each sensor's (parameter, cell) Jacobian and its cells' `weight`."""

        def apply_to_sensor(arguments: tuple[Array, ...]) -> Array:
            free_taps, slope, response_jacobian, sensor_weight = arguments
            tap_jacobian = free_taps[:, None] * self.patches * slope
            return function(jnp.vstack([tap_jacobian, response_jacobian]), sensor_weight)

        weight = weight.reshape(self.slope.shape)
        stacked: Array = lax.map(
            apply_to_sensor, (self.free_taps, self.slope, self.response_jacobian, weight)
        )
        return stacked


class NewtonSystem:
    """The linearized least-squares problem. Without a `jacobian`, only the signal is unknown."""

    def __init__(
        self,
        data: FusionData,
        state: FusionState,
        linearization: Linearization,
        covariance: SignalCovariance,
        jacobian: SensorJacobian | None = None,
    ):
        self.data = data
        self.linearization = linearization
        self.covariance = covariance
        self.jacobian = jacobian
        self.kernel_spectra = compute_kernel_spectra(data, state)
        self.prior_gain = compute_prior_gain(data.grid, state)
        self.envelope = expand_envelope(data.grid, state.log_envelope)
        self.whitening = jnp.zeros((1, 0, 0), data.y.dtype)
        if jacobian is not None:
            gram = jacobian.map_sensors(
                lambda rows, weight: (rows * weight) @ rows.T, linearization.weight
            )
            gram = sum_if_shared(gram, len(state.response))
            gram += jacobian.prior_root.T @ jacobian.prior_root
            identity = jnp.eye(gram.shape[1], dtype=gram.dtype)
            jitter = SWEEP.gram_jitter * np.finfo(gram.dtype).eps * identity
            factor = jnp.linalg.cholesky(gram * (1 + jitter))
            self.whitening = solve_triangular(factor, identity + 0 * factor, lower=True)

    def get_template(self) -> Unknowns:
        """Return arrays with the shapes and types of the whitened unknowns."""
        return self.covariance.scale, self.whitening.sum(1)

    def unwhiten_step(self, whitened: Unknowns) -> Unknowns:
        """Return the spectrum of the signal's step, and the step in the sensors' parameters."""
        spectrum = self.covariance.gain * self.data.grid.fft(self.covariance.scale * whitened[0])
        return spectrum, jnp.einsum("sij,si->sj", self.whitening, whitened[1])

    def whiten_gradient(self, signal: Array, parameters: Array | None = None) -> Unknowns:
        """Convert gradients in the `signal` and the sensors' `parameters` to whitened ones."""
        grid = self.data.grid
        if parameters is None:
            parameters = self.whitening[:, 0:0].sum(1)
        signal = self.covariance.scale * grid.ifft(self.covariance.gain * grid.fft(signal))
        return signal, jnp.einsum("sij,sj->si", self.whitening, parameters)

    def apply_forward(self, whitened: Unknowns) -> list[Array]:
        """Return the change in the standardized residuals of the data, then of each prior."""
        grid = self.data.grid
        spectrum, parameters = self.unwhiten_step(whitened)
        drive_change = grid.ifft(self.kernel_spectra * spectrum)[self.data.frame]
        change = self.linearization.slope * drive_change
        prior_residuals = [grid.ifft(spectrum / self.prior_gain) / self.envelope]
        if self.jacobian is not None:
            change += self.jacobian(parameters).reshape(change.shape)
            prior_residuals.append(parameters @ self.jacobian.prior_root.T)
        return [self.linearization.weight**0.5 * change, *prior_residuals]

    def apply_adjoint(self, residuals: list[Array]) -> Unknowns:
        """Apply the transpose of `apply_forward`."""
        transpose = jax.linear_transpose(self.apply_forward, self.get_template())
        gradient: Unknowns = transpose(residuals)[0]
        return gradient

    def _solve_directly(self, gradient: Unknowns, damping: Array) -> Unknowns:
        """Without filters the samples are independent, so a Schur complement eliminates them."""
        assert self.jacobian is not None
        signal, parameters = gradient
        _, slope, weight = self.linearization
        weight = weight * slope * self.kernel_spectra * self.covariance.scale
        cross_terms = self.jacobian.map_sensors(jnp.multiply, weight)
        coupling = self.whitening @ sum_if_shared(cross_terms, len(self.whitening))
        coupling = coupling.reshape(parameters.size, -1)
        schur = (1 + damping) * jnp.eye(len(coupling), dtype=weight.dtype) - coupling @ coupling.T
        step = jnp.linalg.solve(schur, parameters.ravel() - coupling @ signal.ravel())
        return signal - (step @ coupling).reshape(signal.shape), step.reshape(parameters.shape)

    def solve_step(
        self,
        gradient: Unknowns,
        max_iterations: int,
        tolerance: float,
        damping: Array | float = 0.0,
    ) -> Unknowns:
        """Return the steps in the signal and the sensors' parameters for a whitened `gradient`."""
        damping_array = jnp.asarray(damping, self.data.y.dtype)

        def apply_curvature(whitened: Unknowns) -> Unknowns:
            signal, parameters = self.apply_adjoint(self.apply_forward(whitened))
            return signal, parameters + damping_array * whitened[1]

        if self.data.has_filters or self.jacobian is None:
            whitened = cg(apply_curvature, gradient, tol=tolerance, maxiter=max_iterations)[0]
        else:
            whitened = self._solve_directly(gradient, damping_array)
        spectrum, parameters = self.unwhiten_step(whitened)
        return self.data.grid.ifft(spectrum), parameters
