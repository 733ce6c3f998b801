"""The sRGB curve between the grey levels of a photograph and linear light."""

import numpy as np

from ppfusion.preprocessing.observations import Observations

WHITE_LEVELS = {"uint8": 255.0, "uint16": 65535.0}


def _get_stored_dtype(observations: Observations) -> str:
    return str(observations.array.attrs.get("stored_dtype", observations.array.dtype.name))


def has_srgb_levels(observations: Observations, plane_count: int) -> bool:
    """Return whether a photograph has 8 bits, or is RGB and uses all of 16 bits.

    Other data come from scientific cameras or raw converters, which are linear.
    """
    dtype = _get_stored_dtype(observations)
    uses_16_bits = dtype == "uint16" and observations.range[1] > WHITE_LEVELS[dtype] / 2
    return dtype == "uint8" or (uses_16_bits and plane_count == 3)


def select_white_level(observations: Observations) -> float:
    """Return the maximum of the stored type or, for others, the nearest of 1, 255 and 65535."""
    if white_level := WHITE_LEVELS.get(_get_stored_dtype(observations)):
        return white_level
    levels = np.array([1.0, *WHITE_LEVELS.values()])
    return float(levels[np.abs(np.log(max(observations.range[1], 1) / levels)).argmin()])


def decode_srgb(levels: np.ndarray, white_level: float) -> np.ndarray:
    """Return linear light, on the same scale of 0 to `white_level` (IEC 61966-2-1)."""
    values = np.asarray(levels, np.float32) / white_level
    curved = ((np.maximum(values, 0) + 0.055) / 1.055) ** 2.4
    light: np.ndarray = np.where(values > 0.04045, curved, values / 12.92)
    light *= white_level
    return light


def encode_srgb(light: np.ndarray, white_level: float) -> np.ndarray:
    """Invert `decode_srgb`. Negative light is black, and light beyond white is kept."""
    values = np.maximum(light, 0) / white_level
    curved = 1.055 * values ** (1 / 2.4) - 0.055
    return white_level * np.where(values > 0.0031308, curved, 12.92 * values)
