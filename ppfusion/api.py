"""The public functions that need every model family to be registered."""

from ppfusion.comparison import compare
from ppfusion.custom.api import fit
from ppfusion.deconvolution.api import deconvolve
from ppfusion.fusion.api import fuse
from ppfusion.separation.api import separate, separate_many
from ppfusion.storage.reader import load

__all__ = ["compare", "deconvolve", "fit", "fuse", "load", "separate", "separate_many"]
