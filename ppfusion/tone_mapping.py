"""Tone mapping of radiance for display."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import ndimage


@dataclass(frozen=True)
class ToneMappingConfig:
    """The look of a preview. Ranges are in natural logarithms of luminance."""

    base_range: float = 3.2
    """Large areas are compressed to this range, under five stops. Detail keeps its contrast."""
    base_quantiles: tuple[float, float] = (0.05, 0.995)
    """They define that range. Darker areas are mostly noise, and are lifted no further."""
    max_gain: float = 5.0
    """Shadows are lifted against highlights by no more than this, which hides their noise."""
    window_fraction: float = 0.08
    """Detail is what varies within this fraction of the image's size."""
    edge_variance: float = 0.5
    """A window with a larger variance holds an edge, which stays in the base and so has no halo."""
    median_level: float = 0.25
    """The median luminance before the shoulder, near middle grey."""
    black_level: float = 0.1
    """This display value is moved to black, since a plain gamma looks washed out."""


CONFIG = ToneMappingConfig()


def _smooth_within_edges(values: np.ndarray) -> np.ndarray:
    """Return the guided filter of `values`, with themselves as the guide."""
    size = int(CONFIG.window_fraction * max(values.shape)) | 1
    mean = ndimage.uniform_filter(values, size)
    variance = np.abs(ndimage.uniform_filter(values**2, size) - mean**2)
    slope = variance / (variance + CONFIG.edge_variance)
    offset = ndimage.uniform_filter((1 - slope) * mean, size)
    return np.asarray(ndimage.uniform_filter(slope, size) * values + offset)


def tone_map(radiance: Float[np.ndarray, "*image"]) -> Float[np.ndarray, "*image"]:
    """Return gamma-encoded display values in [0, 1], with 0 where `radiance` is NaN.

    One gain acts on all colours of a pixel, so grey stays grey.
    """
    is_rgb = radiance.ndim == 3 and radiance.shape[-1] == 3
    luminance = radiance.mean(-1) if is_rgb else radiance
    median = np.nanmedian(luminance) + 1e-30
    log_luminance = np.log(np.nan_to_num(luminance / median, nan=1).astype(np.float32) + 1e-9)
    base = _smooth_within_edges(log_luminance)
    low, high = np.quantile(base, CONFIG.base_quantiles)
    excess = np.clip(high - low - CONFIG.base_range, 0, CONFIG.max_gain)
    log_gain = -excess / (high - low + 1e-9) * np.maximum(base, low)
    gain = np.exp(log_gain - np.median(log_luminance + log_gain)) * CONFIG.median_level
    linear = np.nan_to_num(radiance / median) * (gain[..., None] if is_rgb else gain)
    levels = (-np.expm1(-linear)) ** (1 / 2.2)
    return np.asarray(np.maximum(levels - CONFIG.black_level, 0) / (1 - CONFIG.black_level))
