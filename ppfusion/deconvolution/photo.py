"""The second stage for a photograph's kernel: the ensemble's, refined together with the image.

The program is fitted to differences, whose two directions can be inconsistent. Alternating with an
image corrects that, under a log prior on its gradients that is not part of the program.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax.projections import projection_simplex

from ppfusion.compilation.programs import compile_program
from ppfusion.deconvolution import admm, final_image, kernels
from ppfusion.deconvolution.admm import ADMMData, ADMMState
from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG
from ppfusion.deconvolution.config import REFINEMENT_CONFIG as CONFIG
from ppfusion.guide import Sites
from ppfusion.operators import blur

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


def _update_kernel(data: ADMMData, kernel: Array, state: ADMMState, admm_penalty: Array) -> Array:
    """Take a projected Gauss-Newton step that allows for the image's response and variance."""
    grid = data.grid
    feature_power = admm.compute_feature_spectrum(data)
    spectrum = grid.fft(kernel)
    image_spectrum = grid.fft(state.scene[0, 0])
    power = jnp.abs(spectrum) ** 2
    frequency_mask = feature_power > 1e-6
    blurred = grid.ifft(spectrum * image_spectrum)
    residual = grid.fft(data.compute_weights(blurred) * (data.y - blurred))[0, 0]
    variance = frequency_mask * data.support.sum() * admm_penalty / CONFIG.admm_penalty
    variance /= power + admm_penalty * feature_power / 2
    regularization_weight = CONFIG.regularization_weight * admm_penalty * (feature_power + 1e-4)
    image_power = frequency_mask * jnp.abs(image_spectrum) ** 2 + variance
    curvature = image_power * regularization_weight / (power + regularization_weight)
    gradient = grid.ifft(frequency_mask * residual * image_spectrum.conj() - variance * spectrum)
    gradient = gradient[grid.get_corner_index(grid.taps)]
    lags = grid.extract_lags(curvature)
    max_curvature = curvature.max() + 1e-20

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        extrapolated, previous = carry
        direction = gradient - blur(lags, extrapolated - kernel, kernel.ndim)
        current = projection_simplex(extrapolated + direction / max_curvature)
        return current + index / (index + 3) * (current - previous), current

    kernel = lax.fori_loop(0, CONFIG.kernel_step_count, step, (kernel, kernel))[1]
    return kernel


@compile_program()
def _alternate_updates(data: ADMMData, initial_kernel: Array) -> Array:
    def compute_spectra(kernel: Array) -> Array:
        return data.grid.fft(kernel[None, None])

    def shrink_gradients(gradients: Array, state: ADMMState) -> Array:
        features = admm.compute_features(data, state.scene)
        norm = admm.compute_energy(data, features, CONFIG.neighbour_weight) ** 0.5
        threshold = 1 / CONFIG.admm_penalty / (norm + CONFIG.gradient_offset)
        return admm.apply_soft_threshold(data, gradients, threshold)

    def run_round(
        index: Array, carry: tuple[ADMMState, Array, Array]
    ) -> tuple[ADMMState, Array, Array]:
        state, extrapolated, previous = carry
        admm_penalty = CONFIG.admm_penalty * data.noise_sd**2
        admm_penalty *= CONFIG.initial_variance_factor ** (1 - index / (CONFIG.round_count - 1))
        step_count = jnp.where(index == 0, FINAL_IMAGE_CONFIG.step_count, CONFIG.image_step_count)
        state = admm.run_iterations(
            data, compute_spectra(extrapolated), state, admm_penalty, shrink_gradients, step_count
        )
        current = _update_kernel(data, extrapolated, state, admm_penalty)
        return state, projection_simplex(current + CONFIG.momentum * (current - previous)), current

    state = admm.initialize_state(data, compute_spectra(initial_kernel))
    initial = state, initial_kernel, initial_kernel
    kernel: Array = lax.fori_loop(0, CONFIG.round_count, run_round, initial)[2]
    return kernel


def add_final_kernels(problem: DeconvolutionProblem, means: Sites) -> Sites:
    """Return `means` with `final_kernels`, if one non-negative kernel was fitted."""
    if len(means.get("kernels", ())) != 1 or problem.options.kernel_prior.signed:
        return means
    window = problem.window_index
    weights = final_image.compute_weights(problem, means, window)
    greyscale = ADMMData.from_frames(
        problem.photographs[:, None]
        if problem.preprocessing.is_srgb
        else problem.frames[window].mean(1)[None],
        problem.find_glare(window),
        problem.grid.taps,
        np.ones((1, 1)),
        math.hypot(
            problem.compute_typical_noise_sd(means), FINAL_IMAGE_CONFIG.blind_kernel_noise_sd
        ),
        is_photo=True,
        weights=np.mean(weights, 1, keepdims=True) if np.ndim(weights) else 1,
        shares_shape=len(problem.grid.taps) == 2,
    )
    greyscale = replace(greyscale, grid=greyscale.grid.maximize_frame())
    initial = kernels.threshold_kernel(means["kernels"][0]).astype(np.float32)
    refined = _alternate_updates(greyscale, jax.device_put(initial))
    kernel = kernels.normalize_kernel(np.asarray(refined))
    if kernel.max() > CONFIG.identity_peak**kernel.ndim:
        kernel = kernels.create_gaussian_kernel(kernel.shape, 0.01)
    return means | {"final_kernels": kernels.centre_kernel(kernel)[None]}
