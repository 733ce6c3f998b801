"""Draws of the image and the kernels, for independent pixels and for photographs.

Near the image, its prior is a Gaussian: EP's for pixels, and for a photograph one whose variance
follows the gradients' local energy. A draw from
that model's posterior solves the same least-squares problem, with noise in place of the data and
with the prior's mean drawn from the prior (Papandreou and Yuille 2010).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import fft

from ppfusion.compilation.programs import compile_program
from ppfusion.deconvolution import admm
from ppfusion.deconvolution.admm import ADMMData, ADMMState
from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG
from ppfusion.deconvolution.config import SAMPLING_CONFIG as CONFIG
from ppfusion.deconvolution.final_image import Scene, solve_tiles
from ppfusion.deconvolution.kernels import Kernel, Kernels
from ppfusion.deconvolution.scene_statistics import Image
from ppfusion.distributions import Pieces
from ppfusion.guide import Posterior, Sites
from ppfusion.results.problem import sample_ensemble

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


@compile_program()
def _sample_tile_error(
    data: ADMMData, kernels: Array, pieces: Pieces | None, scene: Array, rng_key: Array
) -> Array:
    """Return a draw of the error of `scene`, which is the result of `admm.restore_scene`."""
    grid, noise_sd = data.grid, data.noise_sd
    scene_index = grid.get_corner_index(grid.scene)
    scene = jnp.zeros_like(data.initial_scene).at[scene_index].set(scene)
    features = admm.compute_features(data, scene)
    spectra = grid.fft(kernels[:, None])
    if pieces is None:
        energy = admm.compute_energy(data, features, FINAL_IMAGE_CONFIG.neighbour_weight)
        admm_penalty, _ = admm.create_total_variation_prior(data)
        variance = CONFIG.gradient_variance_ratio * (energy + CONFIG.texture_sd**2)
    else:

        def match_variances(_: Array, precision: Array) -> Array:
            ratio = admm.compute_tilted_moments(data, pieces, scene, precision)[1]
            site_variance = admm.match_site_variance(data, ratio, precision)
            return admm.compute_cavity_precision(data, spectra, site_variance)

        precision = admm.compute_cavity_precision(data, spectra, jnp.ones(()))
        precision = jax.lax.fori_loop(
            0, FINAL_IMAGE_CONFIG.propagation_round_count, match_variances, precision
        )
        ratio = admm.compute_tilted_moments(data, pieces, scene, precision)[1]
        ratio = jnp.minimum(ratio, FINAL_IMAGE_CONFIG.max_variance_ratio)
        admm_penalty, variance = precision * noise_sd**2, ratio / (1 - ratio) / precision
    data_key, prior_key = jax.random.split(rng_key)
    prior_mean = variance**0.5 * jax.random.normal(prior_key, features.shape)
    noise = noise_sd * jax.random.normal(data_key, data.y.shape)
    data = replace(
        data,
        y=noise * jnp.where(data.weight > 0, data.weight, 1) ** -0.5,
        weight=jnp.where(data.clipped, 0, data.weight),
        clipped=jnp.zeros_like(data.clipped),
        initial_scene=jnp.zeros_like(scene),
    )

    def shrink_to_prior_mean(values: Array, _: ADMMState) -> Array:
        deviation = (values - prior_mean) * admm_penalty * variance
        return jnp.asarray(prior_mean + deviation / (admm_penalty * variance + noise_sd**2))

    state = admm.initialize_state(data, spectra)
    state = admm.run_iterations(
        data, spectra, state, admm_penalty, shrink_to_prior_mean, CONFIG.step_count
    )
    return state.scene[scene_index]


def _sample_scene_error(problem: DeconvolutionProblem, means: Sites, seed: int) -> Scene:
    max_weights = np.abs(problem.extract_instrument(means).mixing).max(0)
    source_scales = problem.expand_to_space(max_weights[:, None])

    def sample_tile(
        data: ADMMData, kernels: Kernels, tile_number: int, frame_index: tuple[Any, ...]
    ) -> Array:
        scene = means["scene"][problem.get_scene_index(frame_index)] * source_scales
        rng_key = jax.random.fold_in(jax.random.key(seed), tile_number)
        error: Array = _sample_tile_error(
            data, jax.device_put(kernels), problem.get_source_pieces(means), scene, rng_key
        )
        return error

    return solve_tiles(problem, means, sample_tile)


def _compute_kernel_covariance_root(
    kernel: Kernel, image: Image, noise_sd: float, is_photo: bool
) -> Float[np.ndarray, "tap rank"]:
    """Return a square root of the covariance of the taps, given the restored greyscale `image`.

    The image can compensate an error at any frequency that the kernel passes, so those frequencies
    constrain the kernel little.
    """
    axes = tuple(range(image.ndim))
    noise_variance = noise_sd**2
    if is_photo:
        image = np.diff(image, axis=-1)
        noise_variance *= 2
    shape = [
        max(fft.next_fast_len(size), 2 * width) for size, width in zip(image.shape, kernel.shape)
    ]
    image_power = np.abs(fft.rfftn(image - image.mean(), shape, axes)) ** 2
    kernel_power = np.abs(fft.rfftn(kernel, shape, axes)) ** 2
    image_variance = CONFIG.image_variance_ratio * np.mean(image**2)
    lags = fft.irfftn(image_power / (noise_variance + image_variance * kernel_power), shape, axes)
    selected = np.argsort(-kernel, None)[: CONFIG.max_tap_count]
    coordinates = np.unravel_index(selected, kernel.shape)
    gram = lags[*((index[:, None] - index) % size for index, size in zip(coordinates, shape))]
    # A tap's error hardly exceeds its own value plus a small fraction of the peak.
    prior_sd = kernel.ravel()[selected] + 0.02 * kernel.max()
    eigenvalues, eigenvectors = np.linalg.eigh(gram + np.diag(prior_sd**-2.0))
    root = np.zeros((kernel.size, len(selected)))
    root[selected] = eigenvectors / np.sqrt(eigenvalues)
    return root


def sample_posterior(
    problem: DeconvolutionProblem, posterior: Posterior, means: Sites, count: int, seed: int
) -> Iterator[Sites]:
    """Yield `count` draws of the guide, with draws of `scene` and of any fitted `final_kernels`."""
    rng = np.random.default_rng(seed)
    is_photo = problem.preprocessing.differenced
    kernels, mixing, _ = problem.extract_instrument(means)
    roots = []
    if "kernels" in means:
        greyscale = means["scene"][problem.grid.interior_index][problem.window_index].mean(1)
        noise_sd = problem.compute_effective_noise_sd(means)
        for kernel, weights in zip(kernels, mixing):
            image = np.tensordot(weights, greyscale, 1)
            roots.append(_compute_kernel_covariance_root(kernel, image, noise_sd, is_photo))
    means = problem.add_source_hyperparameters(means, posterior)
    for index, ensemble_draw in enumerate(sample_ensemble(posterior, count, seed)):
        draw = means | ensemble_draw
        scene_error = _sample_scene_error(problem, means, seed + index)
        draw["scene"] = means["scene"] + scene_error
        if roots:
            errors = [root @ rng.normal(size=root.shape[1:]) for root in roots]
            draw["final_kernels"] = np.maximum(kernels + np.reshape(errors, kernels.shape), 0)
        yield draw
