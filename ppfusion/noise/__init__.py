"""Noise models. To add one, subclass `NoiseModel` in a new module and list it in `NOISE_MODELS`."""

from dataclasses import replace
from typing import Any

from ppfusion.noise.base import NoiseModel
from ppfusion.noise.gaussian import GaussianNoise, KnownNoise
from ppfusion.noise.instrument import InstrumentNoise
from ppfusion.noise.poisson import PoissonNoise
from ppfusion.noise.weighted import BinNoise, ChannelNoise, StudentTNoise
from ppfusion.validation import validate_choice

NOISE_MODELS: dict[str, type[NoiseModel]] = {
    model.name: model
    for model in (
        InstrumentNoise,
        GaussianNoise,
        ChannelNoise,
        BinNoise,
        StudentTNoise,
        PoissonNoise,
        KnownNoise,
    )
}

__all__ = [
    "NOISE_MODELS",
    "GaussianNoise",
    "InstrumentNoise",
    "KnownNoise",
    "NoiseModel",
    "create_noise_model",
]


def create_noise_model(
    noise: str | NoiseModel, scale: Any = 1.0, model_error: float = 0.0
) -> NoiseModel:
    """Return the noise model for a program's arguments `noise`, `noise_scale` and `model_error`.

    Raises:
        ValueError: `noise` is a name that is not in `NOISE_MODELS`.
    """
    if isinstance(noise, str):
        noise = NOISE_MODELS[validate_choice("noise", noise, NOISE_MODELS)]()
    return replace(noise, scale=scale, model_error=model_error)
