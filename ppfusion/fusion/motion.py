"""Estimation of the sub-pixel shift and small rotation between the frames of a bracket."""

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from ppfusion.fusion.config import REGISTRATION
from ppfusion.fusion.tracks import Placement

type Image = Float[np.ndarray, "row column"]

# (axis, neighbour, 1): the four neighbours of a pixel, then the pixel itself.
STENCIL = np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [0, 0]]).T[..., None]


def smooth_unclipped(image: Image) -> Image:
    """Return `image` smoothed, with NaN near its extreme values, where it may be clipped."""
    sample = image.ravel()[:: image.size // REGISTRATION.sample_count | 1]
    low, high = np.nanmin(sample), np.nanmax(sample)
    upper_limit = high - 0.03 * (high - low)
    image = np.where((image > low) & (image < upper_limit), image, np.nan)
    for _ in range(2):  # A binomial filter is many times faster than SciPy's Gaussian.
        image[1:-1] = (image[:-2] + image[2:]) / 4 + image[1:-1] / 2
        image[:, 1:-1] = (image[:, :-2] + image[:, 2:]) / 4 + image[:, 1:-1] / 2
    return image


def _interpolate_with_gradient(image: Image, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values at (2, point) coordinates, and the (2, point) gradients."""
    values = ndimage.map_coordinates(image, points[:, None] + STENCIL, float, 1, cval=np.nan)
    return values[4], (values[:2] - values[2:4]) / 2


def _select_edge_points(first: Image, second: Image, lag: np.ndarray) -> Int[np.ndarray, "2 point"]:
    """Return the points of a random sample at which `first` has the strongest edges."""
    shape = 2 * REGISTRATION.sample_count, 2
    points = np.random.default_rng(0).integers(2, np.array(first.shape) - 2, shape).T
    rows, columns = points
    row_gradient = first[rows + 1, columns] - first[rows, columns]
    column_gradient = first[rows, columns + 1] - first[rows, columns]
    strength = np.hypot(row_gradient, column_gradient)
    shifted = np.clip(points.T + lag.astype(int), 0, np.array(second.shape) - 1)
    strength *= np.isfinite(second[shifted[:, 0], shifted[:, 1]])
    ranking = np.argsort(-np.nan_to_num(strength))
    return points[:, ranking[: REGISTRATION.edge_point_count]]


def _compute_motion_step(
    reference: np.ndarray, values: np.ndarray, gradient: np.ndarray, rotation_field: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return a robust step in (row shift, column shift, angle), and the mean absolute residual.

    A polynomial tone curve from `reference` to `values` is fitted along with the motion.
    """
    normalized = np.interp(reference, (reference.min(), reference.max()), (-1, 1))
    tone_basis = np.polynomial.chebyshev.chebvander(normalized, 6)
    design = np.column_stack([*gradient, (gradient * rotation_field).sum(0), -tone_basis])
    residual = values - tone_basis @ np.linalg.lstsq(tone_basis, values)[0]
    mean_residual = np.abs(residual).mean() + 1e-9
    weight = (1 + (residual / mean_residual / 2) ** 2) ** -0.5
    # The two shifts share one norm, so that the cutoff drops a direction without texture.
    norms = np.linalg.norm(design, axis=0)
    norms[:2] = np.linalg.norm(design[:, :2])
    norms += 1e-12
    step = np.linalg.lstsq(design / norms * weight[:, None], -residual * weight, 0.03)[0] / norms
    return step[:3], mean_residual


def estimate_motion(first: Image, second: Image, lag: np.ndarray) -> Placement:
    """Return the shift and small rotation from `first` to `second`, whatever their exposures.

    This is Lucas and Kanade's method on the strongest edges, starting from an integer `lag`.
    """
    config = REGISTRATION
    integer_shift = Placement(np.eye(2), lag.astype(float))
    if min(first.shape) < 24:
        return integer_shift
    centre = (np.array(first.shape)[:, None] - 1) / 2
    radius = np.hypot(*centre[:, 0])
    points = _select_edge_points(first, second, lag)
    reference, _ = _interpolate_with_gradient(first, points)
    rotation_field = np.stack([centre[1] - points[1], points[0] - centre[0]])
    motion = np.r_[lag, 0.0]
    residuals = []
    for iteration in range(8):
        moved_points = points + motion[:2, None] + motion[2] * rotation_field
        values, gradient = _interpolate_with_gradient(second, moved_points)
        is_valid = np.isfinite(gradient.sum(0) + reference + values)
        if is_valid.sum() < config.edge_point_count // 10 or not np.ptp(reference[is_valid]):
            return integer_shift
        step, residual = _compute_motion_step(
            reference[is_valid],
            values[is_valid],
            gradient[:, is_valid],
            rotation_field[:, is_valid],
        )
        residuals.append(residual)
        motion += step
        tolerance = 0.02 if iteration else config.min_displacement / 3
        distance = float(np.hypot(step[0], step[1]))
        if distance + abs(float(step[2])) * radius < tolerance:
            break
    rotation_displacement = abs(motion[2]) * radius
    displacement = np.hypot(*(motion[:2] - lag)) + rotation_displacement
    is_plausible = config.min_displacement < displacement < 0.1 * min(first.shape) + 2
    if not is_plausible or residuals[-1] > config.max_residual_ratio * residuals[0]:
        return integer_shift
    angle = motion[2] if rotation_displacement > config.min_displacement else 0.0
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return Placement(matrix, motion[:2] + (centre - matrix @ centre)[:, 0])
