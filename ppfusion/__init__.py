"""Blind inverse problems as NumPyro programs.

This is the whole public surface. Names load when first used, so that `--help` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppfusion import distributions, models, priors, simulate
    from ppfusion.api import compare, fit, load
    from ppfusion.compilation.disk import enable_compilation_cache
    from ppfusion.deconvolution.api import deconvolve
    from ppfusion.fusion.api import fuse
    from ppfusion.io.reading import read
    from ppfusion.report.comparison import plot_comparison, report_comparison
    from ppfusion.results.fit import Fit, FitWarning
    from ppfusion.separation.api import separate, separate_many

_DEFINING_MODULES = {
    "Fit": "results.fit",
    "FitWarning": "results.fit",
    "compare": "api",
    "deconvolve": "deconvolution.api",
    "enable_compilation_cache": "compilation.disk",
    "fit": "api",
    "fuse": "fusion.api",
    "load": "api",
    "plot_comparison": "report.comparison",
    "read": "io.reading",
    "report_comparison": "report.comparison",
    "separate": "separation.api",
    "separate_many": "separation.api",
}

__all__ = [
    "Fit",
    "FitWarning",
    "compare",
    "deconvolve",
    "distributions",
    "enable_compilation_cache",
    "fit",
    "fuse",
    "load",
    "models",
    "plot_comparison",
    "priors",
    "read",
    "report_comparison",
    "separate",
    "separate_many",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"ppfusion.{_DEFINING_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"ppfusion.{name}")
    raise AttributeError(f"module 'ppfusion' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
