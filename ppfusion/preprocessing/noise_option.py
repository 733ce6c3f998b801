"""Validation of the `noise` argument that the fitting functions share."""

from typing import Any

import numpy as np
import xarray as xr

from ppfusion.noise import NOISE_MODELS, InstrumentNoise, KnownNoise, NoiseModel
from ppfusion.noise.instrument import TERM_DESCRIPTIONS
from ppfusion.preprocessing.digitization import detect_digitization
from ppfusion.preprocessing.observations import Observations, to_numeric_array
from ppfusion.validation import validate_choice


def resolve_noise(
    noise: Any,
    observations: Observations,
    candidates: tuple[str, ...] = tuple(TERM_DESCRIPTIONS),
    scale: float | None = None,
    offset: float = 0.0,
) -> NoiseModel:
    """Return the noise model for (data - offset) / scale.

    Args:
        noise: A name in `NOISE_MODELS`, terms of `InstrumentNoise` joined by "+", or standard
            deviations that broadcast against the data.
        observations: The data.
        candidates: The terms that "auto" chooses among.
        scale: Defaults to `observations.scale`.
        offset: In the units of the data.

    Raises:
        ValueError: The name is unknown, or the data or the standard deviations are invalid.
    """
    scale = scale or observations.scale
    if not isinstance(noise, str):
        return KnownNoise(_broadcast_known_sd(noise, observations) / scale)
    names = [name for name in NOISE_MODELS if name != KnownNoise.name]
    terms = tuple(sorted(set(noise.split("+"))))
    if noise == "auto" or (noise not in names and set(terms) <= TERM_DESCRIPTIONS.keys()):
        step, limits = detect_digitization(observations.values).standardize_levels(scale, offset)
        if noise == "auto":
            return InstrumentNoise(step=step, limits=limits, candidates=candidates)
        return InstrumentNoise(step=step, limits=limits, terms=terms)
    choices = dict.fromkeys([*names, *candidates])
    model = NOISE_MODELS[validate_choice("noise", noise, choices)]
    return model.from_data(observations.values, scale)


def _broadcast_known_sd(noise: Any, observations: Observations) -> np.ndarray:
    """Return standard deviations as (channel, *grid). The channel axis or the grid may be 1."""
    y = observations.array
    if isinstance(noise, xr.DataArray) and set(noise.dims) <= set(y.dims):
        noise = noise.variable.set_dims(y.dims).values
    sd: np.ndarray = to_numeric_array(noise, "noise").astype(float)
    sd = sd.reshape((1,) * (y.ndim - sd.ndim) + sd.shape)
    if sd.ndim != y.ndim or any(size not in (1, full) for size, full in zip(sd.shape, y.shape)):
        raise ValueError(
            f"noise has shape {np.shape(noise)}, which does not fit the data's {y.shape}."
        )
    is_valid = np.isfinite(sd) & (sd > 0)
    if not (is_valid | np.isnan(y.values)).all():
        raise ValueError("Known noise must be positive and finite wherever there are data.")
    filled = xr.Variable(y.dims, np.where(is_valid, sd, sd[is_valid].max()))
    sd = np.asarray(filled.set_dims(observations.dims))
    if np.prod(sd.shape[1:]) > 1:
        return np.broadcast_to(sd, (len(sd), *observations.values.shape[1:]))
    return sd
