"""`ppfusion demo`. Every part is a simulation, and its report says so."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import xarray as xr

import ppfusion as ppf
from ppfusion import simulate
from ppfusion.cli.demo_program import separate_reaction
from ppfusion.cli.output import OutputDirectory
from ppfusion.cli.results import configure_fitting, print_summary, write_fit
from ppfusion.results.fit import Fit

REACTION_RATE = 0.4
COMPARISON_PAGE_NAME = "comparison.html"


def _write_part(fit: Fit, output: OutputDirectory) -> None:
    with output.stage_results() as directory:
        write_fit(fit, directory)
    print_summary(fit, output.path)


def _run_drawings(output: OutputDirectory) -> None:
    y = simulate.drawings(seed=0).y
    name = "simulation: 3 line drawings in 5 noisy mixtures"
    labelled = xr.DataArray(y, dims=("channel", "row", "column"), name=name)
    _write_part(ppf.separate(labelled, progress=False), output)


def _run_spectra(output: OutputDirectory) -> None:
    y = simulate.spectra(seed=0, num_sources=4).y
    axis = ("wavenumber", np.linspace(400, 1800, y.shape[1]), {"units": "1/cm"})
    name = "simulation: 4 spectra in 30 noisy mixtures"
    labelled = xr.DataArray(y, {"wavenumber": axis}, ("sample", "wavenumber"), name)
    _write_part(ppf.separate(labelled, progress=False), output)


def _run_blur(output: OutputDirectory) -> None:
    sharp = simulate.drawing(np.random.default_rng(1), 64)
    y = simulate.blurred(sharp, simulate.kernel("ring"), noise=0.01)
    name = "simulation: a line drawing through a ring-shaped blur"
    labelled = xr.DataArray(y, dims=("row", "column"), name=name)
    _write_part(ppf.deconvolve(labelled, kernel_size=11, progress=False), output)


def _run_microphones(output: OutputDirectory) -> None:
    y = simulate.microphones(simulate.hum(0, 4000), seed=0, order=5).y
    name = "simulation: a sound through 4 overdriven microphones"
    labelled = xr.DataArray(y, dims=("channel", "sample"), name=name, attrs={"sample_rate": 8000})
    _write_part(ppf.fuse(labelled, kernel_size=5, progress=False), output)


def _run_reaction(output: OutputDirectory) -> None:
    """Compare an edited program with the stock one at several counts, and write the winner."""
    rng, times = np.random.default_rng(0), 0.5 * np.arange(16)
    remaining = np.exp(-REACTION_RATE * times)
    spectra = np.array([simulate.peaks(rng, 100) for _ in range(2)])
    y = simulate.mix(spectra, np.stack([remaining, 1 - remaining], 1), 0.03, rng).y
    name = f"simulation: 16 spectra of a reaction with rate {REACTION_RATE}"
    labelled = xr.DataArray(y, {"time": times}, ("time", "bin"), name)
    plain: dict[str, Any] = {"prior": "sparse", "noise": "gaussian", "model_error": 0}
    plain |= {"baseline": None, "progress": False}
    fits = {
        f"stock, {count} source(s)": ppf.separate(labelled, num_sources=count, **plain)
        for count in (1, 2, 3)
    }
    fits["edited: rate law"] = ppf.fit(separate_reaction, labelled, times=times, progress=False)
    table = ppf.compare(fits)
    best_fit = fits[table["probability"].to_series().idxmax()]
    with output.stage_results() as directory:
        write_fit(best_fit, directory)
        ppf.report_comparison(table, directory / COMPARISON_PAGE_NAME)
    print_summary(best_fit, output.path)
    print(table[["elbo", "probability"]].to_dataframe().to_string(float_format="{:,.2f}".format))
    print(f"Open {output.path / COMPARISON_PAGE_NAME}")


# The slowest come first, so that the processes finish together.
PARTS: dict[str, Callable[[OutputDirectory], None]] = {
    "reaction": _run_reaction,
    "blur": _run_blur,
    "microphones": _run_microphones,
    "drawings": _run_drawings,
    "spectra": _run_spectra,
}


def _run_part(output: OutputDirectory) -> None:
    with configure_fitting():
        PARTS[output.path.name](output)


def run_command(arguments: dict[str, Any]) -> None:
    """Run the parts side by side, since each spends most of its time compiling on one core."""
    outputs = [
        OutputDirectory(arguments["output"] / name, arguments["overwrite"]) for name in PARTS
    ]
    for output in outputs:
        output.validate_destination()
    process_count = min(os.process_cpu_count() or 1, len(PARTS))
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        list(pool.map(_run_part, outputs))
