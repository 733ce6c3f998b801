"""Initial estimates of a non-negative factorisation y ~ mixing.T @ sources, in NumPy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


@dataclass(frozen=True)
class FactorizationConfig:
    """Tuned values of the initial factorisations."""

    ica_step_count: int = 30
    """The result only initialises coordinate ascent, so it need not converge."""
    imputation_step_count: int = 3
    """For each rank. Few are needed, since each rank starts from the previous imputation."""
    min_relative_singular_value: float = 1e-5
    """Singular values below this fraction of the largest are rounding error in float32."""
    noise_edge_factor: float = 1.05
    """The margin over the Marchenko-Pastur edge allows for its fluctuation in small matrices."""
    brightness_floor_range: tuple[float, float] = (0.05, 0.5)
    """Faint pixels have noisy directions. A random floor also makes restarts differ."""


FACTORIZATION_CONFIG = FactorizationConfig()


class Factors(NamedTuple):
    """The factors of y ~ mixing.T @ sources."""

    mixing: Float[np.ndarray, "source channel"]
    sources: Float[np.ndarray, "source pixel"]


class TruncatedSVD(NamedTuple):
    """All singular values of a matrix, and its leading singular vectors as rows."""

    values: Float[np.ndarray, " value"]
    left: Float[np.ndarray, "rank channel"]
    right: Float[np.ndarray, "rank pixel"]


def compute_svd(y: Float[np.ndarray, "channel pixel"], rank: int) -> TruncatedSVD:
    """Return the SVD with `rank` vectors, from the smaller Gram matrix, which is faster."""
    if y.shape[0] > y.shape[1]:
        values, right, left = compute_svd(y.T, rank)
        return TruncatedSVD(values, left, right)
    y = y.astype(np.float64, copy=False)
    eigenvalues, eigenvectors = np.linalg.eigh(y @ y.T)
    min_eigenvalue = max(eigenvalues[-1] * 1e-16, 1e-300)
    values = np.sqrt(np.maximum(eigenvalues[::-1], min_eigenvalue))
    left = eigenvectors[:, ::-1].T[:rank]
    return TruncatedSVD(values, left, left @ y / values[:rank, None])


def estimate_signal_rank(values: np.ndarray, shape: tuple[int, ...]) -> int:
    """Return how many singular `values` of a matrix of `shape` exceed those of its noise."""
    rank = np.arange(len(values))
    row_count = shape[0] - rank
    column_count = shape[1] - rank
    tail_energy = np.cumsum(values[::-1] ** 2)[::-1]
    noise_sd = np.sqrt(tail_energy / (row_count * column_count))
    unit_edge = np.sqrt(row_count) + np.sqrt(column_count)
    edge = FACTORIZATION_CONFIG.noise_edge_factor * noise_sd * unit_edge
    resolution = FACTORIZATION_CONFIG.min_relative_singular_value * values[0]
    return int(np.argmax((values < edge) | (values < resolution)))


def impute_low_rank(
    y: Float[np.ndarray, "channel pixel"],
    observed: Bool[np.ndarray, "channel pixel"],
    max_rank: int,
) -> Float[np.ndarray, "channel pixel"]:
    """Return `y` with unobserved cells from a low-rank fit, whose rank grows with the signal's."""
    filled = y
    for rank in range(1, min(max_rank, min(y.shape) // 2) + 1):
        for _ in range(FACTORIZATION_CONFIG.imputation_step_count):
            values, left, right = compute_svd(filled, rank)
            filled = np.where(observed, y, (left.T * values[:rank]) @ right)
        if rank > estimate_signal_rank(values, y.shape):
            break
    return filled


def solve_nonnegative(
    basis: Float[np.ndarray, "source channel"],
    targets: Float[np.ndarray, "channel pixel"],
    sweep_count: int = 10,
) -> Float[np.ndarray, "source pixel"]:
    """Return x >= 0 with targets ~ basis.T @ x, after `sweep_count` coordinate-descent sweeps."""
    gram = basis @ basis.T
    linear_term = basis @ targets
    result: np.ndarray = np.maximum(np.linalg.pinv(gram, hermitian=True) @ linear_term, 0)
    diagonal = np.diag(gram)[:, None]
    rows = np.flatnonzero(diagonal > 0)
    divisors = np.where(diagonal > 0, diagonal, 1)
    couplings = (gram - np.diagflat(diagonal)) / divisors
    linear_term /= divisors
    for _ in range(sweep_count):
        for row in rows:
            unconstrained: np.ndarray = linear_term[row] - couplings[row] @ result
            np.maximum(unconstrained, 0, out=result[row])
    return result


def eliminate_backward(
    estimates: Float[np.ndarray, "source pixel"],
    covariance: Float[np.ndarray, "source source"],
    min_score: float,
) -> Float[np.ndarray, "source pixel"]:
    """Return each pixel's least-squares fit on the sources that are significant in it.

    While an estimate is below `min_score` standard errors, the lowest is fixed at zero and the
    others are conditioned on that. `covariance` is that of one pixel's unconstrained `estimates`.
    """
    result = estimates.copy()
    pixels = np.arange(estimates.shape[1])
    variances = np.broadcast_to(np.diag(covariance)[:, None], estimates.shape)
    is_zero = np.zeros(estimates.shape, bool)
    # A pixel's covariance is `covariance` minus the outer products of these columns.
    downdates: list[np.ndarray] = []
    tiny = np.finfo(covariance.dtype).eps * np.diag(covariance)[:, None]
    for _ in covariance:
        errors = np.sqrt(np.maximum(variances, tiny))
        scores = np.where(is_zero, np.inf, estimates / errors)
        active = np.flatnonzero(scores.min(0) < min_score)
        if not active.size:
            break
        pixels = pixels[active]
        estimates, variances, errors, scores, is_zero, *downdates = (
            array.take(active, 1)
            for array in (estimates, variances, errors, scores, is_zero, *downdates)
        )
        lowest = scores.argmin(0), np.arange(len(pixels))
        column = covariance.take(lowest[0], 1)
        for downdate in downdates:
            column -= downdate * downdate[lowest]
        column /= errors[lowest]
        estimates -= column * scores[lowest]
        variances -= column**2
        is_zero[lowest] = True
        downdates.append(column)
        result[:, pixels] = np.where(is_zero, 0, estimates)
    return result


def complete_factors(
    svd: TruncatedSVD, directions: Float[np.ndarray, "source rank"], signed: tuple[bool, bool]
) -> Factors:
    """Return the factors that have the given mixing vectors.

    Args:
        svd: The SVD of the data.
        directions: The mixing vectors, in the coordinates of the left singular vectors.
        signed: Whether the mixing weights, and whether the sources, may be negative.
    """
    signed_mixing, signed_sources = signed
    rank = directions.shape[1]
    mixing = directions @ svd.left[:rank]
    if not signed_mixing:
        signs = np.where(mixing.sum(1, keepdims=True) < 0, -1, 1)
        mixing = np.maximum(mixing * signs, 0)
    basis = mixing @ svd.left[:rank].T
    scores = svd.values[:rank, None] * svd.right[:rank]
    if signed_sources:
        return Factors(mixing, np.linalg.pinv(basis.T, rtol=1e-3) @ scores)
    return Factors(mixing, solve_nonnegative(basis, scores, sweep_count=2))


def run_ica(
    svd: TruncatedSVD, source_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "source rank"]:
    """Return the `directions` of independent components, for `complete_factors`.

    The fixed-point iteration maximises skewness, which also determines each component's sign.
    """
    rank = min(source_count, len(svd.left))
    gain = np.sqrt(svd.right.shape[1])
    whitened = (svd.right[:rank] * gain).astype(np.float32)
    rotation: np.ndarray = rng.normal(size=(source_count, rank)).astype(np.float32)
    for _ in range(FACTORIZATION_CONFIG.ica_step_count):
        rectified = np.maximum(rotation @ whitened, 0)
        left, _, right = np.linalg.svd(rectified**2 @ whitened.T, full_matrices=False)
        rotation = left @ right
    mixing: np.ndarray = rotation * svd.values[:rank]
    return mixing


def find_pure_pixels(
    svd: TruncatedSVD, source_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "source rank"]:
    """Return the `directions` of pixels that hold a single source, for `complete_factors`.

    Each is the pixel furthest outside the cone of those already selected.
    """
    rank = min(source_count, len(svd.left))
    scores = svd.values[:rank, None] * svd.right[:rank]
    brightness = np.abs(svd.left[:rank].sum(1) @ scores)
    relative_floor = rng.uniform(*FACTORIZATION_CONFIG.brightness_floor_range)
    mean_square = np.mean(brightness**2)
    floor = relative_floor * np.sqrt(mean_square)
    points: np.ndarray = scores / (brightness + floor + 1e-30)
    indices: list[int] = []
    residual = points
    for _ in range(source_count):
        distances = (residual**2).sum(0)
        indices.append(int(np.argmax(distances)))
        vertices = points[:, indices]
        residual = points - vertices @ solve_nonnegative(vertices.T, points, sweep_count=2)
    return points[:, indices].T
