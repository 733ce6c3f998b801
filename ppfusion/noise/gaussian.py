"""Gaussian noise with one learned level, or with known levels."""

from ppfusion.noise.base import NoiseModel


class GaussianNoise(NoiseModel):
    """One learned level, which `scale` multiplies."""

    name = "gaussian"


class KnownNoise(NoiseModel):
    """`scale` is the standard deviation."""

    name = "known"
    learns_precision = False
