"""Draws under the smooth prior: a stored rotation, applied to the factors plus their noise."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from ppfusion.guide import Posterior, Sites
from ppfusion.operators import flatten_grid
from ppfusion.separation.conditional import ConditionalData
from ppfusion.separation.rotation.subspace import fit_subspace, transform_to_cosines


def sample_rotated_factors(
    data: ConditionalData,
    rotations: Float[np.ndarray, "draw source source"],
    posterior: Posterior,
    means: Sites,
    count: int,
    seed: int,
) -> Iterator[Sites]:
    """Yield `count` draws of the sites. An entry that its noise makes negative is a zero."""
    rng, shape = np.random.default_rng(seed), means["sources"].shape
    mixing = means["mixing"].astype(float)
    guide = posterior.get_arguments("sources")
    curves = transform_to_cosines(flatten_grid(guide["loc"]).astype(float), shape[1:], inverse=True)
    mean_sources = guide["factor"] @ curves
    subspace = fit_subspace(data.y, data.weights, mixing, shape[1:])
    # Refitting can drift along the rotation, so return to the frame of the stored rotations.
    subspace = subspace.rotate_factors(np.linalg.lstsq(subspace.sources.T, mean_sources.T)[0].T)
    variances = np.einsum("ckk->c", subspace.mixing_covariance)
    # A channel that is missing entirely is as uncertain as the weights are spread.
    limits = np.minimum(subspace.mixing.var(0).sum() / variances, 1)[:, None, None]
    mixing_roots = np.linalg.cholesky(limits * subspace.mixing_covariance)
    coefficient_sd = np.sqrt(subspace.coefficient_variance)
    local_scale = np.sqrt(subspace.local_variance / np.mean(coefficient_sd**2, 1, keepdims=True))
    for rotation in rotations[np.resize(rng.permutation(len(rotations)), count)].astype(float):
        coefficients = coefficient_sd * rng.normal(size=coefficient_sd.shape)
        curves = local_scale * transform_to_cosines(coefficients, shape[1:], inverse=True)
        sources = np.linalg.solve(rotation, subspace.sources + subspace.factor @ curves)
        weights = subspace.mixing + np.matvec(mixing_roots, rng.normal(size=mixing.shape))
        factors = {"sources": sources.reshape(shape), "mixing": weights @ rotation}
        factors = {
            name: np.maximum(values, 0).astype(np.float32) for name, values in factors.items()
        }
        yield means | posterior.sample_gamma_sites(rng) | factors


def compute_rotation_angles(
    rotations: Float[np.ndarray, "draw source source"], sources: Float[np.ndarray, "source pixel"]
) -> Float[np.ndarray, " source"]:
    """Return the root-mean-square angle, in radians, between each source and its rotations."""
    metric = sources.astype(float) @ sources.T
    rows = np.linalg.inv(rotations.astype(float))
    products = rows @ metric
    squared_cosines = np.einsum("dkk->dk", products) ** 2 / (products * rows).sum(2)
    normalized: np.ndarray = squared_cosines / np.diag(metric)
    cosines: np.ndarray = normalized.clip(max=1) ** 0.5
    angles = np.arccos(cosines)
    return np.asarray(np.sqrt(np.mean(angles**2, 0)))
