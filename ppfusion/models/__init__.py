"""The stock NumPyro programs, each the one definition of its model, and their components."""

from ppfusion.models.deconvolution import deconvolution
from ppfusion.models.fusion import fusion
from ppfusion.models.noise import observe, observe_noisy
from ppfusion.models.room import room
from ppfusion.models.separation import separation
from ppfusion.noise.precision import noise_prior

__all__ = [
    "deconvolution",
    "fusion",
    "noise_prior",
    "observe",
    "observe_noisy",
    "room",
    "separation",
]
