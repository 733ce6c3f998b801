"""The paper's own estimator: least squares on everything at once, by conjugate gradients."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize


def estimate_signal(y, kernel_size, max_steps=3000, should_stop=None, seed=0):
    """Return the signal on the sensors' grid, and the seconds taken after compilation.

    It starts from the sensors' mean, and stops early once `should_stop(signal)` is true.
    """
    rng, grid = np.random.default_rng(seed), y.shape[1:]
    taps, margin = (kernel_size,) * len(grid), ((kernel_size - 1) // 2, kernel_size // 2)
    kernels = 0.1 * rng.normal(size=(len(y), np.prod(taps)))
    start = np.pad(y.mean(0) / y.mean(0).std(), margin, "edge")
    parameters, unpack = ravel_pytree(
        (start, kernels, np.ones((len(y), 1)), np.zeros((2, len(y), 1)))
    )
    target = y.reshape(len(y), -1).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(parameters):
        signal, kernels, gain, (bias, offset) = unpack(parameters)
        patches = [
            signal[*map(slice, corner, np.add(corner, grid))].ravel() for corner in np.ndindex(taps)
        ]
        return ((gain * jnp.tanh(kernels @ jnp.stack(patches) + bias) + offset - target) ** 2).sum()

    def extract_signal(parameters):
        return parameters[: start.size].reshape(start.shape)[
            *(slice(margin[0], margin[0] + n) for n in grid)
        ]

    step_count, scoring_seconds = 0, 0.0

    def check_progress(intermediate_result):
        nonlocal step_count, scoring_seconds
        step_count, start_time = step_count + 1, time.perf_counter()
        done = (
            should_stop is not None
            and step_count % 100 == 0
            and should_stop(extract_signal(intermediate_result.x))
        )
        scoring_seconds += time.perf_counter() - start_time
        if done:
            raise StopIteration

    def evaluate_objective(parameters):
        return jax.tree.map(np.float64, compute_loss(np.float32(parameters)))

    evaluate_objective(parameters)
    start_time = time.perf_counter()
    limits = {"maxiter": max_steps, "gtol": 0}
    result = optimize.minimize(
        evaluate_objective,
        parameters,
        method="CG",
        jac=True,
        callback=check_progress,
        options=limits,
    )
    return extract_signal(result.x), time.perf_counter() - start_time - scoring_seconds
