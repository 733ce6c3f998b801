"""The marginal likelihood of a pixel's coordinates, and the posterior of its fractions.

The integral over each face of the simplex is a sum over cells, each with the mean and covariance
of its fractions. The whole simplex has too many cells, so its density is that of the projection
onto it, times the probability that each fraction is positive.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logsumexp
from jaxtyping import Float, Int

from ppfusion.distributions.abundance import list_faces
from ppfusion.distributions.smooth import log_soft_step
from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.models.components import VARIATION_DF
from ppfusion.separation.scene.config import SceneConfig

CONFIG = SceneConfig()


class SceneParameters(NamedTuple):
    """The point estimates of the program, in the coordinates of the pixels."""

    vertices: ArrayLeaf
    """The materials, shape (source, dimension)."""
    covariances: ArrayLeaf
    """Their variability, shape (source, dimension, dimension)."""
    log_weights: ArrayLeaf
    concentration: ArrayLeaf
    """These two are the arguments of `FaceMixture`."""
    noise_variance: ArrayLeaf
    """Of each coordinate."""


class Components(NamedTuple):
    """The cells, the common mixture, and last the whole simplex, as linear Gaussian models."""

    fractions: Float[Array, "component source"]
    fraction_covariances: Float[Array, "component source source"]
    log_weights: Float[Array, " component"]
    variation: Float[Array, "component dimension dimension"]
    """The covariance of the coordinates given the fractions."""


@cache
def _list_cells(count: int) -> tuple[np.ndarray, np.ndarray, Int[np.ndarray, " cell"]]:
    """Return the mean and covariance of the fractions in each cell, and the index of its face."""
    cells = []
    for index, is_member in enumerate(list_faces(count)[:-1]):
        corners, size = np.eye(count)[is_member], int(is_member.sum())
        covariance = corners.T @ (np.eye(size) - 1 / size) @ corners / size / (size + 1)
        if size == 2:
            positions = (np.arange(CONFIG.segment_count) + 0.5) / CONFIG.segment_count
            means = np.column_stack([positions, 1 - positions]) @ corners
            # Twice a segment's variance makes the sum of the Gaussians flat along the edge.
            covariance *= 2 / CONFIG.segment_count**2
        else:
            centre = corners.mean(0, keepdims=True)
            means = np.vstack([(corners + centre) / 2, centre]) if size == 3 else centre
            covariance /= 4
        cells += [(mean, covariance, index) for mean in means]
    means, covariances, faces = map(np.array, zip(*cells))
    return means, covariances, faces


def build_components(parameters: SceneParameters) -> Components:
    """Return the moments of each component."""
    count = len(parameters.vertices)
    fractions, covariances, faces = _list_cells(count)
    concentrations = jnp.stack([parameters.concentration, jnp.ones(count)])
    totals = concentrations.sum(1, keepdims=True)
    means = concentrations / totals
    spreads = (means[:, None] * jnp.eye(count) - means[:, None] * means[..., None]) / (
        totals[..., None] + 1
    )
    means, spreads = jnp.vstack([fractions, means]), jnp.vstack([covariances, spreads])
    log_weights = parameters.log_weights[faces] - np.log(np.bincount(faces)[faces])
    log_weights = jnp.append(log_weights, parameters.log_weights[-2:][::-1])
    squares = means**2 + jnp.einsum("gkk->gk", spreads)
    variation = jnp.tensordot(squares, parameters.covariances, 1)
    return Components(means, spreads, log_weights, variation + jnp.diag(parameters.noise_variance))


def _compute_log_kernel(squared_distance: Array, dimension: int) -> Array:
    """Return the log density of a standard multivariate Student's t."""
    power = (VARIATION_DF + dimension) / 2
    log_normalizer = gammaln(power) - gammaln(VARIATION_DF / 2)
    log_normalizer -= dimension / 2 * np.log(VARIATION_DF * np.pi)
    return jnp.asarray(log_normalizer - power * jnp.log1p(squared_distance / VARIATION_DF))


def _invert_root(covariance: Array) -> tuple[Array, Array]:
    """Return the inverse of the Cholesky factor, and its log determinant."""
    root = jnp.linalg.cholesky(covariance)
    identity = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
    inverse = jax.scipy.linalg.solve_triangular(root, identity, lower=True)
    return inverse, -jnp.log(jnp.einsum("...ii->...i", root)).sum(-1)


def _project_onto_simplex(vertices: Array, variation: Array) -> tuple[Array, Array, Array, Array]:
    """Return the map to the fractions, their covariance, the map to the residual, a log height."""
    whitening, log_determinant = _invert_root(variation)
    edges = (vertices[1:] - vertices[0]) @ whitening.T
    inverse_root, log_inverse_volume = _invert_root(edges @ edges.T)
    basis = inverse_root @ edges
    root = jnp.vstack([-inverse_root.T.sum(0), inverse_root.T])
    normal = whitening - basis.T @ basis @ whitening
    return root @ basis @ whitening, root @ root.T, normal, log_determinant + log_inverse_volume


def compute_log_joint(
    parameters: SceneParameters, points: Float[Array, "pixel dimension"]
) -> Float[Array, "pixel component"]:
    """Return the log density of each pixel and each of `build_components`."""
    vertices, components = parameters.vertices, build_components(parameters)
    count, dimension = vertices.shape
    spreads = vertices.T @ components.fraction_covariances[:-1] @ vertices
    whitening, log_determinants = _invert_root(components.variation[:-1] + spreads)
    precisions, means = whitening.mT @ whitening, components.fractions[:-1] @ vertices
    # All squared distances are one product with the pixels' monomials.
    linear = jnp.einsum("gij,gj->gi", precisions, means)
    rows, columns = np.triu_indices(dimension)
    coefficients = jnp.hstack([precisions[:, rows, columns] * (2 - (rows == columns)), -2 * linear])
    monomials = jnp.hstack([points[:, rows] * points[:, columns], points])
    distances = monomials @ coefficients.T + (linear * means).sum(1)
    log_cells = _compute_log_kernel(distances, dimension) + log_determinants

    gain, covariance, normal, log_height = _project_onto_simplex(vertices, components.variation[-1])
    offsets = points - vertices[0]
    fractions = offsets @ gain.T + np.eye(count)[0]
    log_simplex = _compute_log_kernel(((offsets @ normal.T) ** 2).sum(1), dimension - count + 1)
    log_simplex += log_soft_step(fractions / jnp.sqrt(jnp.diag(covariance))).sum(1)
    # The product of the steps overstates the density of a simplex that is as small as the noise.
    log_height -= (count - 1) / 2 * jnp.log1p(max(count - 2, 1) * jnp.trace(covariance))
    log_simplex += log_height + gammaln(count)
    return jnp.column_stack([log_cells, log_simplex]) + components.log_weights


def compute_mean_log_likelihood(
    parameters: SceneParameters, points: Float[Array, "pixel dimension"], weights: Array
) -> Array:
    """Return the weighted mean of the pixels' log densities."""
    return jnp.asarray(logsumexp(compute_log_joint(parameters, points), 1) @ weights)


class FractionPosterior(NamedTuple):
    """Given its component, a pixel's fractions are Gaussian about offset + gain @ point."""

    probabilities: Float[np.ndarray, "pixel component"]
    offsets: Float[np.ndarray, "component source"]
    gains: Float[np.ndarray, "component source dimension"]
    covariances: Float[np.ndarray, "component source source"]


@jax.jit
def infer_fractions(
    parameters: SceneParameters, points: Float[Array, "pixel dimension"]
) -> FractionPosterior:
    """Return the posterior of each pixel's fractions, before they are made non-negative."""
    vertices, components = parameters.vertices, build_components(parameters)
    cross = components.fraction_covariances @ vertices
    gains = jnp.linalg.solve(components.variation + vertices.T @ cross, cross.mT).mT
    covariances = components.fraction_covariances - gains @ cross.mT
    gain, covariance, *_ = _project_onto_simplex(vertices, components.variation[-1])
    gains, covariances = gains.at[-1].set(gain), covariances.at[-1].set(covariance)
    means = components.fractions
    offsets = means - jnp.einsum("gkd,gd->gk", gains, means @ vertices)
    probabilities = jax.nn.softmax(compute_log_joint(parameters, points), 1)
    return FractionPosterior(probabilities, offsets, gains, covariances)  # type: ignore[arg-type]
