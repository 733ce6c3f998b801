"""The image of independent pixels or of a photograph, given kernels and mixing weights.

The ensemble's mean is a poor image: its pixels are independent, so each is overconfident of being
zero or constant. ADMM keeps their correlations, since one of its steps is exact in the Fourier
domain. For a prior on pixels it is expectation propagation (EP) in the program: the prior's tilted
mean is the proximal step, and the cavity's precision is the penalty. For a photograph it minimizes
total variation, which is a second stage outside the program.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from ppfusion.compilation.programs import compile_program
from ppfusion.deconvolution.config import FINAL_IMAGE_CONFIG as CONFIG
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.distributions.tilt import Pieces, tilt_prior
from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.operators import ConvolutionGrid, mix_sources
from ppfusion.preprocessing.statistics import fill_missing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ADMMData:
    """Frames minus their background, as (channel, plane, *padded), and their model."""

    y: ArrayLeaf
    weight: ArrayLeaf
    clipped: ArrayLeaf
    support: ArrayLeaf
    has_gradient: ArrayLeaf
    """1 where a pixel and the next one along each axis lie in the scene."""
    initial_scene: ArrayLeaf
    mixing: ArrayLeaf
    source_scales: ArrayLeaf
    """The unit of each source here, in those of its prior."""
    noise_sd: ArrayLeaf
    grid: ConvolutionGrid = field(metadata={"static": True})
    is_photo: bool = field(metadata={"static": True})

    @classmethod
    def from_frames(
        cls,
        y: Frames,
        clipped: Bool[np.ndarray, "channel plane *space"],
        taps: tuple[int, ...],
        mixing: Float[np.ndarray, "channel source"],
        noise_sd: float,
        is_photo: bool,
        zero_border: bool = False,
        weights: Any = 1,
        source_scales: Any = 1,
        shares_shape: bool = False,
    ) -> ADMMData:
        """Embed `y`, which is NaN where missing, in its padded grid."""
        grid = ConvolutionGrid(y.shape[2:], taps, shares_shape)
        support = np.zeros(grid.shape, np.float32)
        support[grid.get_support(zero_border)] = 1
        has_gradient = np.zeros_like(support)
        has_gradient[grid.get_corner_index(tuple(size - 1 for size in grid.scene))] = 1
        y, mixing = y.astype(np.float32), mixing.astype(np.float32)
        unmixed = np.tensordot(np.linalg.pinv(mixing, rtol=0.01), fill_missing(y, len(taps)), 1)
        return cls(
            y=grid.embed_values(np.nan_to_num(y), grid.frame),
            weight=grid.embed_values(np.where(np.isnan(y), 0, np.float32(weights)), grid.frame),
            clipped=grid.embed_values(clipped, grid.frame),
            support=support,
            has_gradient=has_gradient,
            initial_scene=grid.pad_scene(unmixed),
            mixing=mixing,
            source_scales=np.full(mixing.shape[1], source_scales, np.float32),
            noise_sd=np.float32(noise_sd),
            grid=grid,
            is_photo=is_photo,
        )

    def compute_weights(self, prediction: Array) -> Array:
        """Return `weight`, with 0 at each clipped cell that `prediction` exceeds."""
        is_satisfied = self.clipped & (prediction > self.y)
        return jnp.asarray(jnp.where(is_satisfied, 0, self.weight), prediction.dtype)


class ADMMState(NamedTuple):
    """The scene, and the two split variables with their scaled duals."""

    scene: Array
    fitted: Array
    fitted_dual: Array
    features: Array
    """A copy of the scene's differences (photographs) or of its pixels (otherwise)."""
    features_dual: Array


type ProximalOperator = Callable[[Array, ADMMState], Array]
"""A prior's proximal step on the features."""


def compute_features(data: ADMMData, scene: Array) -> Float[Array, "direction *scene"]:
    """Return the values that the prior applies to."""
    if not data.is_photo:
        return scene[None]
    return jnp.stack([jnp.roll(scene, -1, axis) - scene for axis in data.grid.axes])


def _apply_feature_adjoint(data: ADMMData, features: Array) -> Array:
    if not data.is_photo:
        return features[0]
    terms = [jnp.roll(values, 1, axis) - values for values, axis in zip(features, data.grid.axes)]
    return reduce(jnp.add, terms)


def compute_feature_spectrum(data: ADMMData) -> Array:
    """Return the power spectrum of the operator `compute_features`."""
    impulse = jnp.zeros_like(data.support).at[(0,) * data.support.ndim].set(1)
    return jnp.abs(data.grid.fft(_apply_feature_adjoint(data, compute_features(data, impulse))))


def compute_energy(data: ADMMData, features: Array, neighbour_weight: float = 0.0) -> Array:
    """Return the squared features at each pixel, pooled over directions, planes and neighbours."""
    total: Array = reduce(jnp.add, features**2).mean(1, keepdims=True)
    if neighbour_weight:
        for axis in data.grid.axes:
            laplacian = jnp.roll(total, 1, axis) + jnp.roll(total, -1, axis) - 2 * total
            total += neighbour_weight * laplacian
    return total


def apply_soft_threshold(data: ADMMData, gradients: Array, threshold: Array) -> Array:
    """Return the shrunken gradients. Those that wrap around the padded grid are unchanged."""
    threshold *= data.has_gradient
    inverse_norm = (compute_energy(data, gradients) + 1e-20) ** -0.5
    return gradients * jnp.maximum(1 - threshold * inverse_norm, 0)


def _blur_scene(data: ADMMData, spectra: Array, scene: Array) -> Array:
    return data.grid.ifft(spectra * mix_sources(data.mixing, data.grid.fft(scene)))


def initialize_state(data: ADMMData, spectra: Array) -> ADMMState:
    """Return the state at `data.initial_scene`, given the kernels' `spectra`."""
    scene = data.initial_scene
    fitted = jnp.where(data.weight > 0, data.y, _blur_scene(data, spectra, scene))
    features = compute_features(data, scene)
    return ADMMState(scene, fitted, jnp.zeros_like(fitted), features, jnp.zeros_like(features))


def run_iterations(
    data: ADMMData,
    spectra: Array,
    state: ADMMState,
    admm_penalty: Array,
    proximal_operator: ProximalOperator,
    step_count: Array | int,
) -> ADMMState:
    """Run ADMM, with `admm_penalty` on the split at the features."""
    grid, mixing, data_penalty = data.grid, data.mixing, CONFIG.data_penalty
    source_count = mixing.shape[1]
    power = data_penalty * jnp.abs(spectra[:, 0]) ** 2
    system = jnp.einsum("cm,cn,c...->...mn", mixing, mixing, power)
    diagonal = admm_penalty * compute_feature_spectrum(data) + 1e-9
    system += diagonal[..., None, None] * jnp.eye(source_count)
    inverse = 1 / system if source_count == 1 else jnp.linalg.inv(system)
    inverse = jnp.moveaxis(inverse, (-1, -2), (0, 1))[:, :, None]

    def step(_: Array, state: ADMMState) -> ADMMState:
        data_term = spectra.conj() * grid.fft(state.fitted - state.fitted_dual)
        right_side = mix_sources(data_penalty * mixing.T, data_term)
        prior_term = _apply_feature_adjoint(data, state.features - state.features_dual)
        right_side += admm_penalty * grid.fft(prior_term)
        spectrum = reduce(jnp.add, [column * row for column, row in zip(inverse, right_side)])
        scene = grid.ifft(spectrum)
        blurred = grid.ifft(spectra * mix_sources(mixing, spectrum)) + state.fitted_dual
        weight = data.compute_weights(blurred)
        fitted = (weight * data.y + data_penalty * blurred) / (weight + data_penalty)
        features = compute_features(data, scene) + state.features_dual
        shrunken = proximal_operator(features, state._replace(scene=scene))
        return ADMMState(scene, fitted, blurred - fitted, shrunken, features - shrunken)

    state = lax.fori_loop(0, step_count, step, state)
    return state


def create_total_variation_prior(data: ADMMData) -> tuple[Array, ProximalOperator]:
    """Return the ADMM penalty and proximal operator for a photograph."""

    def shrink_gradients(gradients: Array, _: ADMMState) -> Array:
        return apply_soft_threshold(data, gradients, jnp.array(1 / CONFIG.gradient_penalty))

    return CONFIG.gradient_penalty * data.noise_sd**2 / CONFIG.gradient_scale, shrink_gradients


def compute_cavity_precision(data: ADMMData, spectra: Array, site_variance: Array) -> Array:
    """Return what the data tell of one pixel when all others have the prior `site_variance`."""
    axes = tuple(range(1, data.weight.ndim))
    weights = data.weight.sum(axes) / jnp.maximum((data.weight > 0).sum(axes), 1)
    gains = weights * (data.mixing**2).mean(1) / data.noise_sd**2
    power = jnp.tensordot(gains, jnp.abs(spectra[:, 0]) ** 2, 1)
    return jnp.mean(power / (1 + power * site_variance)) / jnp.mean(1 / (1 + power * site_variance))


def compute_tilted_moments(
    data: ADMMData, pieces: Pieces, cavity_mean: Array, cavity_precision: Array
) -> tuple[Array, Array]:
    """Return each pixel's posterior mean, and its posterior variance over the cavity's."""
    scales = data.grid.expand_dims(data.source_scales[:, None])
    precision = cavity_precision * scales**2 * jnp.ones_like(cavity_mean)
    tilted = tilt_prior(pieces, cavity_mean / scales * precision, precision)
    return tilted.mean * scales * data.support, tilted.variance * precision


def match_site_variance(data: ADMMData, variance_ratio: Array, cavity_precision: Array) -> Array:
    """Return the variance of the one Gaussian that stands in for the prior of all pixels."""
    ratio = jnp.minimum(variance_ratio[data.grid.interior_index].mean(), CONFIG.max_variance_ratio)
    return jnp.asarray(ratio / (1 - ratio) / cavity_precision)


def _propagate_expectations(data: ADMMData, spectra: Array, pieces: Pieces) -> Array:
    def run_round(
        _: Array, carry: tuple[ADMMState, Array, Array]
    ) -> tuple[ADMMState, Array, Array]:
        state, site_variance, previous_precision = carry
        precision = compute_cavity_precision(data, spectra, site_variance)
        state = state._replace(features_dual=state.features_dual * previous_precision / precision)

        def compute_tilted_mean(pixels: Array, _: ADMMState) -> Array:
            return compute_tilted_moments(data, pieces, pixels[0], precision)[0][None]

        penalty, step_count = precision * data.noise_sd**2, CONFIG.propagation_step_count
        state = run_iterations(data, spectra, state, penalty, compute_tilted_mean, step_count)
        ratio = compute_tilted_moments(
            data, pieces, (state.features + state.features_dual)[0], precision
        )[1]
        return (
            state,
            jnp.sqrt(site_variance * match_site_variance(data, ratio, precision)),
            precision,
        )

    initial = initialize_state(data, spectra), jnp.float32(10), jnp.float32(1)
    state: ADMMState = lax.fori_loop(0, CONFIG.propagation_round_count, run_round, initial)[0]
    return state.features[0]


@compile_program()
def restore_scene(
    data: ADMMData, kernels: ArrayLike, pieces: Pieces | None
) -> Float[Array, "source plane *scene"]:
    """Return the sources with their margins.

    Args:
        data: The frames.
        kernels: Shape (channel, *taps). Each sums to 1.
        pieces: The prior of the pixels, or None for a photograph.
    """
    grid = data.grid
    spectra = grid.fft(jnp.asarray(kernels)[:, None])
    if pieces is not None:
        return _propagate_expectations(data, spectra, pieces)[grid.get_corner_index(grid.scene)]
    prior = create_total_variation_prior(data)
    scene = run_iterations(
        data, spectra, initialize_state(data, spectra), *prior, CONFIG.step_count
    ).scene
    # The residual is added back by the adjoint, so that no flux or texture is lost.
    blurred = _blur_scene(data, spectra, scene)
    residual = jnp.minimum(data.compute_weights(blurred), 1) * (data.y - blurred)
    adjoint = spectra.conj() * grid.fft(residual)
    scene += grid.ifft(mix_sources(jnp.linalg.pinv(data.mixing, rtol=0.1), adjoint))
    scene *= data.support
    return jnp.asarray(scene[grid.get_corner_index(grid.scene)])


@compile_program()
def restore_lamps(data: ADMMData, kernels: Array, scene: Array, glare: Array) -> Array:
    """Return `scene` plus the light that explains the cells in `glare`, which its fit left out.

    A lamp is many times brighter than white, so under total variation any error of the kernel would
    ring across the picture. Richardson-Lucy's update keeps the added light positive and local.
    """
    grid, spectra = data.grid, data.grid.fft(kernels[:, None])
    excess = jnp.maximum(data.y - _blur_scene(data, spectra, scene), 0) * glare

    def apply_adjoint(values: Array) -> Array:
        return jnp.maximum(grid.ifft(spectra.conj() * grid.fft(values)), 0)

    def step(_: Array, light: Array) -> Array:
        ratio = excess / jnp.maximum(grid.ifft(spectra * grid.fft(light)), 1e-3)
        return light * apply_adjoint(jnp.where(data.clipped, jnp.maximum(ratio, 1), ratio))

    light: Array = lax.fori_loop(0, CONFIG.highlight_step_count, step, apply_adjoint(excess))
    return scene + light[grid.get_corner_index(grid.scene)]
