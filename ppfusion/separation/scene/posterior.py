"""The posterior of each pixel's amounts, given the spectra and the fitted prior."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ppfusion.guide import Posterior, Sites
from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.joint_priors import Abundance
from ppfusion.operators import flatten_grid
from ppfusion.separation.conditional import ConditionalData
from ppfusion.separation.config import SeparationOptions, SeparationPreprocessing
from ppfusion.separation.scene.config import SceneConfig
from ppfusion.separation.scene.likelihood import FractionPosterior, SceneParameters, infer_fractions
from ppfusion.separation.scene.projection import Projection

CONFIG = SceneConfig()


class SceneModel(NamedTuple):
    """A fitted scene without its pixels."""

    projection: Projection
    parameters: SceneParameters

    @classmethod
    def from_fit(
        cls, options: SeparationOptions, preprocessing: SeparationPreprocessing, means: Sites
    ) -> SceneModel:
        """Return the model that a fit's options and means describe."""
        assert isinstance(options.prior, Abundance)
        basis = np.asarray(options.variation_basis, float)
        noise_variance = float(preprocessing.coordinate_noise_variance)
        parameters = SceneParameters(
            vertices=means["mixing"].T @ basis,
            covariances=np.asarray(options.variation_covariances, float),
            log_weights=np.log(options.prior.weights),
            concentration=np.array(options.prior.concentration),
            noise_variance=np.full(basis.shape[1], noise_variance),
        )
        return cls(Projection(basis, preprocessing.brightness_axis, noise_variance), parameters)

    def _infer_blocks(self, points: np.ndarray) -> Iterator[tuple[np.ndarray, FractionPosterior]]:
        """Yield blocks of `points` with their posterior. Padding makes them share a compilation."""
        for start in range(0, len(points), CONFIG.block_size):
            block = points[start : start + CONFIG.block_size]
            padded = np.resize(block, (CONFIG.block_size, block.shape[1]))
            with enable_high_precision():
                posterior = jax.device_get(infer_fractions(self.parameters, padded))
            yield block, posterior._replace(probabilities=posterior.probabilities[: len(block)])

    def infer_amounts(
        self, y: Float[np.ndarray, "channel pixel"]
    ) -> Float[np.ndarray, "source pixel"]:
        """Return the posterior mean of the fractions, times the brightness."""
        points, brightness = self.projection.project_pixels(y)
        fractions = []
        for block, posterior in self._infer_blocks(points):
            gains = np.tensordot(posterior.probabilities, posterior.gains, 1)
            fractions.append(posterior.probabilities @ posterior.offsets + np.matvec(gains, block))
        return np.asarray(brightness * _normalize_fractions(np.concatenate(fractions)).T)

    def sample_amounts(
        self, y: Float[np.ndarray, "channel pixel"], count: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "draw source pixel"]:
        """Return draws of each pixel's component, and then of its fractions."""
        points, brightness = self.projection.project_pixels(y)
        draws = []
        for block, posterior in self._infer_blocks(points):
            variances, axes = np.linalg.eigh(posterior.covariances)
            roots = axes * np.sqrt(np.maximum(variances, 0))[:, None]
            component_count, pixels = len(roots), np.arange(len(block))
            # Adding the pixel's index makes all the distribution functions one sorted array.
            cumulative = np.ravel(pixels[:, None] + posterior.probabilities.cumsum(1))
            block_draws = np.empty((count, roots.shape[1], len(block)), np.float32)
            for draw in block_draws:
                indices = np.searchsorted(cumulative, pixels + rng.random(len(block)))
                indices = np.clip(indices - component_count * pixels, 0, component_count - 1)
                gains: np.ndarray = posterior.gains[indices]
                pixel_roots: np.ndarray = roots[indices]
                fractions: np.ndarray = np.matvec(gains, block)
                fractions = posterior.offsets[indices] + fractions
                white_noise: np.ndarray = rng.normal(size=fractions.shape)
                deviations: np.ndarray = np.matvec(pixel_roots, white_noise)
                fractions += deviations
                draw[:] = _normalize_fractions(fractions).T
            draws.append(block_draws)
        return np.asarray(np.concatenate(draws, 2) * np.float32(brightness))


def _normalize_fractions(
    fractions: Float[np.ndarray, "pixel source"],
) -> Float[np.ndarray, "pixel source"]:
    """Return non-negative fractions that sum to 1."""
    fractions = np.maximum(fractions, 1e-9)
    return np.asarray(fractions / fractions.sum(1, keepdims=True))


def sample_scene(
    model: SceneModel,
    data: ConditionalData,
    posterior: Posterior,
    means: Sites,
    count: int,
    seed: int,
) -> Iterator[Sites]:
    """Yield draws of the sites. The spectra vary as a regression on the mean amounts does."""
    rng, sources = np.random.default_rng(seed), flatten_grid(means["sources"]).astype(float)
    basis, mixing = model.projection.basis, means["mixing"]
    variation = flatten_grid(np.moveaxis(means["variation"], -1, 0))
    y = data.y + np.float32(basis) @ variation
    residual_sd = np.sqrt(np.mean((y - mixing @ np.float32(sources)) ** 2, 1, keepdims=True))
    gram = sources @ sources.T
    root = np.linalg.cholesky(np.linalg.inv(gram + 1e-6 * np.trace(gram) * np.eye(len(gram))))
    # The variation takes up what a draw of the amounts changes, so each draw fits the data.
    vertices = basis.T @ mixing
    for amounts in model.sample_amounts(y, count, rng):
        spectra = mixing + residual_sd * (rng.normal(size=mixing.shape) @ root.T)
        compensation = (vertices @ (sources - amounts)).T.reshape(means["variation"].shape)
        spectra = np.maximum(spectra, 0, where=mixing >= 0, out=spectra)
        drawn_variation: np.ndarray = means["variation"] + compensation
        yield (
            means
            | posterior.sample_gamma_sites(rng)
            | {
                "sources": amounts.reshape(means["sources"].shape),
                "mixing": spectra.astype(np.float32),
                "variation": drawn_variation.astype(np.float32),
            }
        )
