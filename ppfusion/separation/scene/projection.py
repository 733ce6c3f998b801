"""The coordinates in which a scene's pixels lie in a simplex."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ppfusion.separation.scene.config import SceneConfig

CONFIG = SceneConfig()


class Projection(NamedTuple):
    """Principal components of the pixels, divided by the brightness unless that is constant."""

    basis: Float[np.ndarray, "channel dimension"]
    """Orthonormal, and orthogonal to `brightness_axis`."""
    brightness_axis: Float[np.ndarray, " channel"] | None
    """A pixel's brightness is its product with this. None makes every brightness 1."""
    noise_variance: float
    """Of a coordinate, in the brighter pixels. Variability accounts for the excess in others."""

    def project_pixels(
        self, y: Float[np.ndarray, "channel pixel"]
    ) -> tuple[Float[np.ndarray, "pixel dimension"], Float[np.ndarray, " pixel"]]:
        """Return the coordinates and the brightness of each pixel."""
        brightness = np.ones(y.shape[1])
        if self.brightness_axis is not None:
            brightness = np.maximum(self.brightness_axis @ y, 1e-6).astype(float)
        return (self.basis.T @ y / brightness).T, brightness

    def restore_spectra(
        self, points: Float[np.ndarray, "source dimension"]
    ) -> Float[np.ndarray, "channel source"]:
        """Return the spectra of unit brightness at `points`."""
        spectra: np.ndarray = self.basis @ points.T
        if (axis := self.brightness_axis) is not None:
            spectra = spectra + axis[:, None] / (axis @ axis)
        return spectra


def find_lit_pixels(y: Float[np.ndarray, "channel pixel"]) -> Bool[np.ndarray, " pixel"]:
    """Return whether each pixel is bright enough to have fractions."""
    norms = np.sqrt(np.einsum("cp,cp->p", y, y))
    bright_norm = np.quantile(norms, 0.9)
    return np.asarray(norms > CONFIG.dark_fraction * bright_norm)


def propose_projections(y: Float[np.ndarray, "channel pixel"], count: int) -> Iterator[Projection]:
    """Yield the projection for varying brightness and, if the data allow it, for constant."""
    dimension = min(count + CONFIG.extra_dimension_count, len(y))
    powers, axes = _compute_principal_axes(y)
    tail = powers[dimension : min(y.shape)]
    noise_variance = float(np.median(tail)) if len(tail) else 0.0

    norms = np.linalg.norm(y, axis=0)
    unit_axes = _compute_principal_axes(y / norms)[1]
    mean_brightness = np.mean(unit_axes[:, 0] @ y)
    axis = unit_axes[:, 0] / mean_brightness
    varying = Projection(unit_axes[:, 1:dimension], axis, 0.0)
    points, brightness = varying.project_pixels(y)
    min_variance = CONFIG.min_noise_fraction**2 * points.var(0).sum() + 1e-12
    high_brightness = np.quantile(brightness, 0.9)
    bright_variance = noise_variance / high_brightness**2
    yield varying._replace(noise_variance=float(max(bright_variance, min_variance)))

    # At constant brightness, the centred pixels span one dimension fewer than the materials do.
    noise_variance = max(noise_variance, CONFIG.min_noise_fraction**2 * float(y.var(1).sum()))
    centred_powers, centred_axes = _compute_principal_axes(y - y.mean(1, keepdims=True))
    if centred_powers[count - 1] < CONFIG.closure_noise_ratio**2 * noise_variance:
        # The same subspace as above, rotated so that the simplex lies in its first coordinates.
        basis = axes[:, :dimension]
        simplex_axes = basis.T @ centred_axes[:, : count - 1]
        basis = basis @ np.linalg.qr(simplex_axes, "complete")[0]
        yield Projection(basis, None, noise_variance + 1e-12)


def _compute_principal_axes(y: Float[np.ndarray, "channel pixel"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean square along each principal axis, largest first, and the axes as columns."""
    second_moments = y @ y.T / y.shape[1]
    powers, axes = np.linalg.eigh(second_moments)
    return powers[::-1], axes[:, ::-1]
