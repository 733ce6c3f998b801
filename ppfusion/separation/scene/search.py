"""Maximization of a scene's marginal likelihood from several starts."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from ppfusion.compilation.programs import compile_program
from ppfusion.distributions.abundance import list_faces
from ppfusion.inference.coordinate_ascent import ArrayLeaf, enable_high_precision
from ppfusion.separation.scene.config import SceneConfig
from ppfusion.separation.scene.likelihood import SceneParameters, compute_mean_log_likelihood

CONFIG = SceneConfig()


class Limits(NamedTuple):
    """The bounds on the spread of a material's standardized coordinates."""

    noise_variance: ArrayLeaf
    max_sd: ArrayLeaf


class Candidate(NamedTuple):
    """The end of one run of the optimizer."""

    log_likelihood: float
    """The mean over the pixels."""
    vector: Float[np.ndarray, " parameter"]


def maximize_likelihood(
    points: Float[np.ndarray, "pixel dimension"],
    noise_variance: float,
    count: int,
    rng: np.random.Generator,
) -> tuple[SceneParameters, float]:
    """Return the best parameters for `count` materials, and their mean log likelihood."""
    centre, scales = points.mean(0), np.sqrt(points.var(0) + noise_variance)
    standardized, noise = (points - centre) / scales, noise_variance / scales**2
    search_points, search_weights = _subsample_pixels(standardized, CONFIG.search_pixel_count, rng)
    final_points, final_weights = _subsample_pixels(standardized, CONFIG.final_pixel_count, rng)
    # The first component that the materials do not span shows how much they vary.
    residual_sd = scales[count - 1] if count <= len(scales) else scales.min() / 10
    limits = Limits(noise, CONFIG.max_variability_ratio * residual_sd / scales)
    search = partial(
        _optimize_parameters, data=(limits, search_points, search_weights), count=count
    )
    initial_sd = np.minimum(residual_sd / scales, 1)
    typical_points = rng.permutation(standardized)[: CONFIG.search_pixel_count]
    candidates = [
        search(_pack_parameters(vertices, initial_sd), CONFIG.search_iterations)
        for vertices in _propose_vertices(typical_points, search_points, scales, count, rng)
    ]
    candidates.sort(key=lambda candidate: -candidate.log_likelihood)
    finalists = [
        search(candidate.vector, CONFIG.final_iterations)
        for candidate in candidates[: CONFIG.finalist_count]
    ]
    best = max(finalists, key=lambda candidate: candidate.log_likelihood)
    best = _optimize_parameters(
        best.vector, CONFIG.final_iterations // 2, (limits, final_points, final_weights), count
    )
    with enable_high_precision():
        parameters = jax.device_get(_unpack_parameters(best.vector, limits, count))
    parameters = parameters._replace(
        vertices=centre + scales * parameters.vertices,
        covariances=np.outer(scales, scales) * parameters.covariances,
        noise_variance=np.full(len(scales), noise_variance),
    )
    return parameters, best.log_likelihood - float(np.log(scales).sum())


def _subsample_pixels(
    points: Float[np.ndarray, "pixel dimension"], size: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "selected dimension"], Float[np.ndarray, " selected"]]:
    """Return at most `size` pixels, favouring unusual ones, and weights that undo that."""
    if len(points) <= size:
        # Padding lets scenes of similar size share a compilation.
        padded_size = min(size, 2 ** (len(points) - 1).bit_length())
        weights = (np.arange(padded_size) < len(points)) / len(points)
        return np.resize(points, (padded_size, points.shape[1])), weights
    leverage = (points**2).sum(1)
    importance = leverage + leverage.mean()
    order = rng.permutation(len(points))
    cumulative = np.cumsum(importance[order])
    indices = order[np.searchsorted(cumulative, (np.arange(size) + 0.5) / size * cumulative[-1])]
    return points[indices], 1 / importance[indices] / np.sum(1 / importance[indices])


def _pack_parameters(
    vertices: Float[np.ndarray, "source dimension"], sd: Float[np.ndarray, " dimension"]
) -> Float[np.ndarray, " parameter"]:
    count = len(vertices)
    log_roots = np.tile(np.diag(np.log(sd)), (count, 1, 1))[:, *np.tril_indices(len(sd))]
    logits = np.zeros(len(list_faces(count)) + 1)
    return np.concatenate([vertices.ravel(), log_roots.ravel(), np.full(count, 2.0), logits])


@partial(jax.jit, static_argnames="count")
def _unpack_parameters(vector: Array, limits: Limits, count: int) -> SceneParameters:
    dimension = len(limits.max_sd)
    rows, columns = np.tril_indices(dimension)
    sizes = np.cumsum([count * dimension, count * len(rows), count])
    vertices, entries, log_concentration, logits = jnp.split(vector, sizes)
    lower = jnp.zeros((count, dimension, dimension))
    lower = lower.at[:, rows, columns].set(entries.reshape(count, -1))
    roots = (jnp.tril(lower, -1) + jnp.eye(dimension)) * jnp.exp(
        jnp.einsum("kii->ki", lower)[:, None]
    )
    # The Frobenius norm in units of `max_sd` saturates at 1.
    squared_norms = ((roots / limits.max_sd[:, None]) ** 2).sum((1, 2), keepdims=True)
    roots /= (1 + squared_norms**2) ** 0.25
    # The bounded concentration keeps the common mixture inside the simplex, and finite.
    return SceneParameters(
        vertices.reshape(count, dimension),
        roots @ roots.mT,
        jax.nn.log_softmax(logits),
        1 + 1e4 * jax.nn.sigmoid(2 * log_concentration - 11),
        limits.noise_variance,
    )


@compile_program("count")
def _compute_loss_and_gradient(vector: Any, data: tuple[Limits, Any, Any], count: int) -> Any:
    limits, points, weights = data

    def compute_loss(position: Array) -> Array:
        parameters = _unpack_parameters(position, limits, count)
        return -compute_mean_log_likelihood(parameters, points, weights)

    return jax.value_and_grad(compute_loss)(vector)


def _optimize_parameters(
    vector: np.ndarray, iterations: int, data: tuple[Limits, np.ndarray, np.ndarray], count: int
) -> Candidate:
    def evaluate_loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = jax.device_get(_compute_loss_and_gradient(position, data, count))
        is_finite = np.isfinite(loss) and np.isfinite(gradient).all()
        # A large loss makes the line search back off from a degenerate simplex.
        return (float(loss), gradient) if is_finite else (1e3, np.zeros_like(position))

    with enable_high_precision():
        result = scipy.optimize.minimize(
            evaluate_loss,
            vector,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": iterations, "maxcor": 30},
        )
    return Candidate(-float(result.fun), result.x)


def _propose_vertices(
    points: Float[np.ndarray, "pixel dimension"],
    unusual_points: Float[np.ndarray, "pixel dimension"],
    scales: Float[np.ndarray, " dimension"],
    count: int,
    rng: np.random.Generator,
) -> Iterator[Float[np.ndarray, "source dimension"]]:
    """Yield corners among cluster centres, for pure pixels, and then an enclosing simplex."""
    is_spanned = np.arange(len(scales)) < count - 1
    for metric, multiples in ((scales, CONFIG.cluster_multiples), (is_spanned, ())):
        for cluster_count in (count + 1, *(count * multiple for multiple in multiples)):
            centres = _find_cluster_centres(points, metric, cluster_count, rng)
            yield centres[_select_corners(centres * metric, count)]
    cluster_count = CONFIG.hull_cluster_multiple * count
    for metric in (scales, is_spanned):
        yield _enclose_centres(
            _find_cluster_centres(unusual_points, metric, cluster_count, rng), count
        )


def _find_cluster_centres(
    points: np.ndarray, metric: np.ndarray, cluster_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "cluster dimension"]:
    """Return the means of the k-means clusters of `points * metric`."""
    scaled = points * metric
    cluster_count = min(cluster_count, len(points))
    # Random pixels as seeds favour clouds over outliers, as k-means++ does not.
    centres = scipy.cluster.vq.kmeans(scaled, cluster_count, CONFIG.cluster_restarts, rng=rng)[0]
    labels = scipy.cluster.vq.vq(scaled, centres)[0]
    return np.array([points[labels == label].mean(0) for label in np.unique(labels)])


def _select_corners(centres: Float[np.ndarray, "cluster dimension"], count: int) -> list[int]:
    """Return the rows that span the largest simplex, by successive projection and exchange."""
    axes = np.linalg.svd(centres - centres.mean(0), full_matrices=False)[0][:, : count - 1]
    lifted = np.column_stack([axes, np.full(len(axes), len(axes) ** -0.5)])
    indices = np.resize(scipy.linalg.qr(lifted.T, pivoting=True)[2], count).tolist()
    for position in [*range(count)] * 3:
        indices[position] = int(
            np.abs(lifted @ np.linalg.pinv(lifted[indices])[:, position]).argmax()
        )
    return list(indices)


def _enclose_centres(
    centres: Float[np.ndarray, "cluster dimension"], count: int
) -> Float[np.ndarray, "source dimension"]:
    """Return the vertices of the smallest simplex that nearly contains `centres`."""
    mean = centres.mean(0)
    axes, singular_values, directions = np.linalg.svd(centres - mean, full_matrices=False)
    corners = _select_corners(centres, count)
    if len(set(corners)) < count:
        return np.asarray(centres[corners])
    lifted = np.column_stack([axes[:, : count - 1] * len(axes) ** 0.5, np.ones(len(axes))])

    def complete_unmixing(vector: np.ndarray) -> np.ndarray:
        """Append the column that makes the fractions sum to 1."""
        columns = vector.reshape(count, count - 1)
        return np.column_stack([columns, np.eye(count)[-1] - columns.sum(1)])

    def evaluate_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        unmixing = complete_unmixing(vector)
        negative = np.minimum(lifted @ unmixing, 0)
        loss = CONFIG.hull_penalty * np.sum(negative**2) - np.linalg.slogdet(unmixing)[1]
        gradient = 2 * CONFIG.hull_penalty * lifted.T @ negative - np.linalg.pinv(unmixing).T
        return float(loss), np.ravel(gradient[:, :-1] - gradient[:, -1:])

    initial = np.linalg.pinv(lifted[corners])[:, :-1].ravel()
    result = scipy.optimize.minimize(evaluate_loss, initial, jac=True, method="L-BFGS-B")
    vertices = np.linalg.pinv(complete_unmixing(result.x))[:, :-1] / len(axes) ** 0.5
    return np.asarray(mean + vertices * singular_values[: count - 1] @ directions[: count - 1])
