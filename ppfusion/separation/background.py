"""Proposals of a background: one offset, a level for each channel, or smooth curves.

A background is proposed if it replaces components of the data. Smooth curves are proposed only
beneath narrow peaks, since they would also describe broad bands.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import compute_svd
from ppfusion.models.components import BASELINE_SD
from ppfusion.separation.initialization import estimate_baseline, estimate_offset
from ppfusion.separation.low_rank import (
    LowRankFit,
    Matrix,
    compute_noise_edge,
    compute_whitening,
    fill_data,
)

type Basis = Float[np.ndarray, "term pixel"]


@dataclass(frozen=True)
class BackgroundConfig:
    """Tuned values of the proposals."""

    degree: int = 8
    """Smooth curves are polynomials of this degree, which follows a broad hump to 0.01%."""
    min_bin_count: int = 64
    """With fewer bins, that span holds too much of any spectrum."""
    min_peak_fraction: float = 0.1
    """Every remaining source has this much of its energy outside the span. Broad bands do not."""
    min_level: float = 3.0
    """In multiples of the tolerance. A weaker smooth component may be part of a faint source."""
    min_floor_fraction: float = 0.25
    """A level for each channel must be visible in this fraction of the pixels."""
    floor_tolerance: float = 0.05
    """Those pixels lie within this fraction of the data's range, which allows for noise."""


CONFIG = BackgroundConfig()


class Background(NamedTuple):
    """A baseline for the program, with its initial coefficients."""

    description: str
    basis: Basis
    coefficients: Float[np.ndarray, "term #channel"]


def has_floor(profile: Float[np.ndarray, " pixel"]) -> bool:
    """Return whether much of `profile` lies at its lowest level, as between peaks."""
    low, floor, high = np.quantile(profile, [0.01, CONFIG.min_floor_fraction, 0.99])
    return bool(floor - low < CONFIG.floor_tolerance * (high - low))


def project_onto_basis(values: Matrix, basis: Basis, scales: np.ndarray) -> Matrix:
    """Return each channel's least-squares fit by `basis`, with the pixels weighted by `scales`."""
    return np.asarray((values * scales) @ np.linalg.pinv(basis * scales) @ basis)


def propose_background(
    y: Matrix,
    fit: LowRankFit,
    level: float,
    smooth_basis: Basis | None,
    min_count: int,
) -> Background | None:
    """Return the simplest background that removes the most components, or None.

    Args:
        y: The data, of unit scale.
        fit: Their relaxation.
        level: The tolerance, in multiples of the noise.
        smooth_basis: Polynomials of `CONFIG.degree`, or None to propose only flat backgrounds.
        min_count: The number of components that must remain.
    """
    channel_scales, pixel_scales = compute_whitening(fit.noise_model.weights)
    channel_scales = np.broadcast_to(channel_scales * fit.precision**0.5, (len(y), 1))
    filled, scales = fill_data(y, fit), channel_scales * pixel_scales
    whitened = filled * scales
    threshold = level * compute_noise_edge(y.shape)
    ones = np.ones((1, y.shape[1]))

    def count_components(values: Matrix) -> int:
        return int(np.sum(compute_svd(values, 0).values > threshold))

    def remove_span(basis: Basis) -> Matrix:
        remainder: Matrix = whitened - project_onto_basis(whitened, basis * pixel_scales, ones)
        return remainder

    def has_narrow_peaks() -> bool:
        """In precise data, broad bands also exceed the span, but not that of twice the degree."""
        positions = np.linspace(-1, 1, y.shape[1])
        basis = np.polynomial.legendre.legvander(positions, 2 * CONFIG.degree).T
        return count_components(remove_span(basis)) > 0

    count, unflat = count_components(whitened), remove_span(ones)
    flat_count = count_components(unflat)
    if smooth_basis is not None and y.shape[1] >= CONFIG.min_bin_count:
        peaks = remove_span(smooth_basis)
        peak_count = count_components(peaks)
        if max(min_count, 1) <= peak_count < flat_count and has_narrow_peaks():
            shapes = _find_smooth_shapes(whitened, peaks, peak_count, threshold)
            if shapes is not None:
                return _build_smooth_background(fit.mean, shapes / pixel_scales)

    if max(min_count, 1) <= flat_count < count:
        left = compute_svd(unflat, flat_count).left
        # Only the part of an offset that the sources' weights cannot mimic determines it.
        pattern = _remove_weights(scales * ones, left)
        offset = float(np.vdot(pattern, whitened) / (np.vdot(pattern, pattern) + 1e-30))
        if count_components(whitened - offset * scales) <= flat_count:
            return Background("one offset", ones, np.array([[offset]]))
        # Fractions that sum to 1 in each pixel also span a constant, but they have no floor.
        has_levels = _find_smooth_shapes(whitened, unflat, flat_count, threshold) is not None
        if has_levels and has_floor(fit.mean.mean(0)):
            return Background("a level for each channel", ones, estimate_baseline(fit.mean, ones))
    # If the weights sum to 1, an offset adds no component, but it shows between the peaks.
    floor = estimate_offset(filled)
    profile = fit.mean.mean(0)
    if not floor and flat_count < min_count and has_floor(profile):
        # The known sources may span the constant, as they do with one channel for each.
        floor = float(np.quantile(profile, CONFIG.min_floor_fraction / 2))
    return Background("one offset", ones, np.array([[floor]])) if floor else None


def _remove_weights(values: Matrix, left: Float[np.ndarray, "source channel"]) -> Matrix:
    return np.asarray(values - left.T @ (left @ values))


def _find_smooth_shapes(
    whitened: Matrix, peaks: Matrix, peak_count: int, threshold: float
) -> Basis | None:
    """Return the patterns of `whitened - peaks` that vary independently of the peaks' weights."""
    peak_values, left, _ = compute_svd(peaks, peak_count)
    values, _, right = compute_svd(_remove_weights(whitened - peaks, left), CONFIG.degree + 1)
    if values[0] < CONFIG.min_level * threshold:
        return None
    # Only a few coefficients of each channel hold noise here, so the edge is lower.
    small_edge = compute_noise_edge((len(whitened), CONFIG.degree + 1))
    shapes = right[values[: len(right)] > threshold * small_edge / compute_noise_edge(peaks.shape)]
    sources = left @ whitened
    sources = (sources - sources @ shapes.T @ shapes) / peak_values[:peak_count, None]
    peak_fraction = compute_svd(sources, 0).values[0] ** -2
    return shapes if peak_fraction > CONFIG.min_peak_fraction else None


def _build_smooth_background(mean: Matrix, shapes: Basis) -> Background:
    basis = np.linalg.qr(shapes.T).Q.T
    coefficients = estimate_baseline(mean, basis)
    # Each curve is scaled so that its coefficients have the spread of their prior.
    spreads = np.sqrt(np.mean(coefficients**2, 1, keepdims=True)) / BASELINE_SD
    return Background("smooth curves", basis * spreads, coefficients / spreads)
