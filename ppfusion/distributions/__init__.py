"""Distributions for the models and their guide."""

from ppfusion.distributions.mixture import LaplaceMixture, PieceMixture
from ppfusion.distributions.reading import Reading
from ppfusion.distributions.rectified import RectifiedGaussian, RectifiedMixture
from ppfusion.distributions.stationary import Stationary
from ppfusion.distributions.tilt import Pieces

__all__ = [
    "LaplaceMixture",
    "PieceMixture",
    "Pieces",
    "Reading",
    "RectifiedGaussian",
    "RectifiedMixture",
    "Stationary",
]
