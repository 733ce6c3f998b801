"""Writes and announces a fit, for every command that makes one."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ppfusion as ppf
from ppfusion.cli.output import FIT_NAME, REPORT_NAME
from ppfusion.compilation.disk import enable_compilation_cache
from ppfusion.io.exporting import export_results
from ppfusion.pipeline import describe_failed_checks
from ppfusion.results.chunked_fit import ChunkedFit
from ppfusion.results.fit import Fit

# These halve the compilation of programs that draw random numbers.
XLA_FLAGS = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"


@contextmanager
def configure_fitting() -> Iterator[None]:
    """Cache compilations, and suppress the warnings that `print_summary` prints."""
    os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
    with warnings.catch_warnings(action="ignore", category=ppf.FitWarning):
        with suppress(OSError):  # The results are the same without a cache.
            enable_compilation_cache()
        yield


def write_fit(fit: Fit, directory: Path, thorough: bool = False, uncertainty: bool = False) -> None:
    """Write the saved fit, the report and the results.

    Args:
        fit: The fit.
        directory: An empty directory.
        thorough: Whether the report includes the slower diagnostics.
        uncertainty: Whether each result's standard deviation is written beside it.
    """
    fit.report(directory / REPORT_NAME, thorough=thorough)
    if isinstance(fit, ChunkedFit):  # chunked results are only in the saved fit
        fit.save(directory / FIT_NAME, uncertainty=uncertainty)
    else:
        fit.save(directory / FIT_NAME)
        export_results(fit.mean, fit.observed, directory, fit.sd if uncertainty else None)


def print_summary(fit: Fit, directory: Path) -> None:
    """Print the fit's warnings, failed checks, count, bound and choices, and its report's path."""
    for warning in fit.warnings + describe_failed_checks(fit):
        print(f"warning: {warning}", file=sys.stderr)
    count = f" {fit.num_sources} source(s)," if "source" in fit.mean.dims else ""
    print(f"{fit.problem.title}:{count} bound {fit.elbo:,.1f} nats")
    for choice in fit.choices:
        print(f"  {choice.summary}")
    print(f"Open {directory / REPORT_NAME}")
