"""Inference for a user's own NumPyro program."""

from ppfusion.custom.api import fit
from ppfusion.custom.config import CustomOptions, CustomPreprocessing
from ppfusion.custom.problem import CustomProblem
from ppfusion.results.families import ModelFamily, register_family

register_family(ModelFamily(CustomProblem, CustomOptions, CustomPreprocessing))

__all__ = ["fit"]
