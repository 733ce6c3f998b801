"""The factors under the smooth prior, up to a rotation: Gaussian inference in the cosine basis."""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.joint_priors import Smooth, assign_frequency_bands
from ppfusion.separation.rotation.config import SmoothConfig

CONFIG = SmoothConfig()


@dataclass(frozen=True)
class Subspace:
    """A Gaussian posterior of the sources, and the least-squares weights for its mean.

    The sources are `factor` @ (curves with independent cosine coefficients).
    """

    mixing: Float[np.ndarray, "channel source"]
    mixing_covariance: Float[np.ndarray, "channel source source"]
    sources: Float[np.ndarray, "source pixel"]
    factor: Float[np.ndarray, "source source"]
    """The prior covariance between the sources is `factor @ factor.T`."""
    coefficient_variance: Float[np.ndarray, "source pixel"]
    local_variance: Float[np.ndarray, "source pixel"]
    """The variance of each curve at each pixel, given the noise near that pixel."""
    band_variances: Float[np.ndarray, " band"]
    grid: tuple[int, ...]

    def rotate_factors(self, unmixing: Float[np.ndarray, "source source"]) -> Subspace:
        """Return the same posterior for the sources `unmixing @ sources`."""
        rotation = np.linalg.inv(unmixing)
        return replace(
            self,
            mixing=self.mixing @ rotation,
            mixing_covariance=rotation.T @ self.mixing_covariance @ rotation,
            sources=unmixing @ self.sources,
            factor=unmixing @ self.factor,
        )

    @property
    def prior_variances(self) -> Float[np.ndarray, " pixel"]:
        """The prior variance of each cosine coefficient of a curve."""
        return np.asarray(self.band_variances[assign_frequency_bands(self.grid).ravel()])

    @property
    def coefficients(self) -> Float[np.ndarray, "source pixel"]:
        """The mean cosine coefficients of the curves."""
        return transform_to_cosines(np.linalg.solve(self.factor, self.sources), self.grid)

    def compute_kl_divergence(self) -> float:
        """Return the divergence of the sources from the Gaussian process, before its condition."""
        ratio = self.coefficient_variance / self.prior_variances
        squares = self.coefficients**2 / self.prior_variances
        return float((squares + ratio - 1 - np.log(ratio)).sum() / 2)

    @property
    def pixel_weight(self) -> float:
        """The number of independent values for each pixel."""
        return float(np.mean(1 - self.coefficient_variance / self.prior_variances))

    @property
    def variance(self) -> Float[np.ndarray, "source 1"]:
        """The median of `local_variance` over the pixels."""
        return np.asarray(np.median(self.local_variance, 1, keepdims=True))

    @property
    def covariance(self) -> Float[np.ndarray, "source source"]:
        """The posterior covariance of the sources at a typical pixel."""
        return np.asarray(self.factor @ (self.variance * self.factor.T))

    @property
    def second_moment(self) -> Float[np.ndarray, "source source"]:
        """The mean over the pixels of the outer product of `sources`."""
        return np.asarray(self.sources @ self.sources.T / self.sources.shape[1])

    @property
    def is_determined(self) -> bool:
        """Whether every combination of the sources has a mean square above its variance.

        Otherwise that combination satisfies any constraint, and the rotation turns singular.
        """
        return bool(np.linalg.eigvalsh(self.second_moment - self.covariance)[0] > 0)

    def count_boundary_values(self) -> float:
        """Return the number of independent source values within 2 standard deviations of zero."""
        is_near_zero = self.sources < 2 * np.sqrt(self.factor**2 @ self.local_variance)
        return self.pixel_weight * int(is_near_zero.sum())

    def find_replicates(self) -> tuple[int, ...]:
        """Return `Proportions.originals`, if the channels form tight, well-separated groups."""
        channel_count, count = self.mixing.shape
        if channel_count > CONFIG.max_replicate_search_count:
            return ()
        whitened = np.linalg.qr(self.mixing).Q * channel_count**0.5
        tree = scipy.cluster.hierarchy.linkage(whitened, "complete")
        diameters, group_counts = tree[:-1, 2], np.arange(channel_count - 1, 1, -1)
        is_gap = tree[1:, 2] > CONFIG.replicate_gap_ratio * diameters
        is_gap &= (diameters < CONFIG.max_replicate_distance) & (count < group_counts)
        if not (is_gap := is_gap & (group_counts <= channel_count / 2)).any():
            return ()
        labels = scipy.cluster.hierarchy.fcluster(tree, diameters[is_gap].max(), "distance")
        _, originals, groups = np.unique(labels, return_index=True, return_inverse=True)
        return tuple(originals[groups].tolist())

    def build_prior(self) -> Smooth:
        """Return the smooth prior with the resolution and tolerances of this fit."""
        pixel_count = self.sources.shape[1]
        rms = np.sqrt(np.mean(self.sources**2, 1, keepdims=True))
        relative_noise = np.sqrt(np.median(self.factor**2 @ self.local_variance / rms**2, 0))
        power = (transform_to_cosines(self.sources / rms, self.grid) ** 2).sum(0)[1:]
        frequency = np.sqrt(np.average((np.indices(self.grid) ** 2).sum(0).ravel()[1:], 0, power))
        rounded_count = 2 ** np.round(np.log2(CONFIG.windows_per_frequency * frequency))
        window_count = int(min(np.clip(rounded_count, *CONFIG.window_count_limits), pixel_count))
        window_noise = [part.max() for part in np.array_split(relative_noise, window_count)]
        negative_tolerances = CONFIG.negative_noise_multiple * np.array(window_noise)
        zero_tolerance = CONFIG.zero_noise_multiple * float(np.median(relative_noise))
        return Smooth(
            band_variances=tuple(self.band_variances.tolist()),
            negative_tolerances=tuple(
                np.maximum(negative_tolerances, CONFIG.min_negative_tolerance).tolist()
            ),
            zero_tolerance=max(zero_tolerance, CONFIG.min_zero_tolerance),
            pixel_weight=self.pixel_weight,
        )


def transform_to_cosines(
    curves: Float[np.ndarray, "row pixel"], grid: tuple[int, ...], inverse: bool = False
) -> Float[np.ndarray, "row pixel"]:
    """Return the orthonormal DCT of each row on `grid`, or its inverse."""
    transform = scipy.fft.idctn if inverse else scipy.fft.dctn
    result = transform(curves.reshape(-1, *grid), axes=range(1, len(grid) + 1), norm="ortho")
    return np.asarray(result.reshape(curves.shape))


def compute_gram(
    known: Float[np.ndarray, "source inner"], weights: Float[np.ndarray, "outer inner"]
) -> Float[np.ndarray, "outer source source"]:
    """Return the precision of each regression on `known`, with a ridge that keeps it invertible."""
    count = len(known)
    gram = (weights @ (known[:, None] * known).reshape(count**2, -1).T).reshape(-1, count, count)
    return np.asarray(gram + 1e-10 * np.diag(np.einsum("okk->k", gram) / len(gram)))


def solve_weighted(
    known: Float[np.ndarray, "source inner"],
    y: Float[np.ndarray, "outer inner"],
    weights: Float[np.ndarray, "outer inner"],
) -> Float[np.ndarray, "outer source"]:
    """Return the weighted least-squares coefficients of each row of `y` on `known`."""
    linear_term = (weights * y) @ known.T
    return np.linalg.solve(compute_gram(known, weights), linear_term[..., None])[..., 0]


def fit_subspace(
    y: Float[np.ndarray, "channel pixel"],
    weights: Float[np.ndarray, "channel pixel"],
    mixing: Float[np.ndarray, "channel source"],
    grid: tuple[int, ...],
) -> Subspace:
    """Fit the sources, their power spectrum and their covariance, starting from `mixing`.

    Args:
        y: The data minus any baseline, finite where a cell is missing.
        weights: The precision of each cell, which is 0 where it is missing.
        mixing: Weights that span about the right subspace.
        grid: The shape of a source.
    """
    y, weights = y.astype(float), weights.astype(float)
    for _ in range(CONFIG.least_squares_iterations):
        sources = solve_weighted(mixing.T, y.T, weights.T).T
        mixing = solve_weighted(sources, y, weights)
    gram, linear_term = compute_gram(mixing.T, weights.T), mixing.T @ (weights * y)
    bands = assign_frequency_bands(grid).ravel()
    band_sizes, pixel_count = np.bincount(bands), len(bands)

    coefficients = transform_to_cosines(sources, grid)
    band_variances = np.bincount(bands, np.mean(coefficients**2, 0) + 1e-30) / band_sizes
    covariance = (coefficients / band_variances[bands]) @ coefficients.T / pixel_count
    for iteration in range(CONFIG.spectrum_iterations):
        # This factor whitens the prior, and diagonalizes the mean precision of the likelihood.
        root = np.linalg.cholesky(covariance + 1e-12 * np.diag(np.diag(covariance)))
        precisions, vectors = np.linalg.eigh(root.T @ gram.mean(0) @ root)
        factor, prior_variances = root @ vectors, band_variances[bands]
        curve_gram = factor.T @ gram @ factor
        variance = 1 / (precisions[:, None] + 1 / prior_variances)
        initial = transform_to_cosines(np.linalg.solve(factor, sources), grid)
        coefficients = _solve_coefficients(
            curve_gram, factor.T @ linear_term, prior_variances, variance, initial, grid
        )
        sources = factor @ transform_to_cosines(coefficients, grid, inverse=True)
        if iteration == CONFIG.spectrum_iterations - 1:
            break
        determination = 1 - variance / prior_variances
        undetermined = CONFIG.prior_scatter_weight * (pixel_count - determination.sum(1))
        counts = np.sqrt(determination.sum(1) + undetermined)
        scatter = (coefficients / prior_variances) @ coefficients.T + np.diag(undetermined)
        scatter /= np.outer(counts, counts)
        covariance = factor @ scatter @ factor.T
        energy = (coefficients * np.linalg.solve(scatter, coefficients)).sum(0)
        band_variances = np.bincount(bands, energy) / np.bincount(bands, determination.sum(0))
        band_variances = np.maximum(band_variances, 1e-3 / precisions.max())

    local_precisions = np.einsum("pkk->kp", curve_gram)[..., None] + 1 / band_variances
    return Subspace(
        mixing=solve_weighted(sources, y, weights),
        mixing_covariance=np.linalg.inv(compute_gram(sources, weights)),
        sources=sources,
        factor=factor,
        coefficient_variance=variance,
        local_variance=(band_sizes / local_precisions).sum(-1) / pixel_count,
        band_variances=band_variances,
        grid=grid,
    )


def _solve_coefficients(
    gram: Float[np.ndarray, "pixel source source"],
    linear_term: Float[np.ndarray, "source pixel"],
    prior_variances: Float[np.ndarray, " pixel"],
    posterior_variances: Float[np.ndarray, "source pixel"],
    initial: Float[np.ndarray, "source pixel"],
    grid: tuple[int, ...],
) -> Float[np.ndarray, "source pixel"]:
    """Return the posterior mean of the cosine coefficients, by conjugate gradients."""
    scale = np.sqrt(posterior_variances)

    def apply_precision(standardized: np.ndarray) -> np.ndarray:
        coefficients = scale * standardized.reshape(scale.shape)
        curves = transform_to_cosines(coefficients, grid, inverse=True)
        product = transform_to_cosines(np.einsum("pkl,lp->kp", gram, curves), grid)
        return np.ravel(scale * (product + coefficients / prior_variances))

    solution, _ = scipy.sparse.linalg.cg(
        scipy.sparse.linalg.LinearOperator((scale.size,) * 2, apply_precision, dtype=float),
        np.ravel(scale * transform_to_cosines(linear_term, grid)),
        np.ravel(initial / scale),
        rtol=0,
        atol=CONFIG.solver_tolerance**0.5,
        maxiter=CONFIG.max_solver_iterations,
    )
    return np.asarray(scale * solution.reshape(scale.shape))
