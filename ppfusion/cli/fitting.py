"""`ppfusion separate`, `deconvolve`, `fuse` and `compare`."""

import re
import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from inspect import signature
from pathlib import Path
from typing import Any

import xarray as xr

import ppfusion as ppf
from ppfusion.cli.inputs import READ_OPTIONS, ModelName, list_input_paths, read_inputs
from ppfusion.cli.output import COMPARISON_NAMES, OutputDirectory
from ppfusion.cli.results import configure_fitting, print_summary, write_fit
from ppfusion.comparison import PER_CHANNEL_OPTIONS
from ppfusion.io.exporting import build_name_pattern
from ppfusion.io.formats.text import write_text
from ppfusion.optional import import_optional
from ppfusion.preprocessing.observations import Observations
from ppfusion.validation import validate_choice

type Program = Callable[..., None]

# By name, so that a command imports only its own model.
FIT_FUNCTIONS: dict[ModelName, str] = {
    "separation": "separate",
    "deconvolution": "deconvolve",
    "fusion": "fuse",
}
STOCK_PROGRAMS: dict[ModelName, Program] = {
    name: getattr(ppf.models, name) for name in FIT_FUNCTIONS
}
# The results whose files are checked before the fit. Any other is checked before it is written.
RESULT_NAMES: dict[ModelName, str] = {
    "separation": "sources mixing baseline drift brightness departures departure_weights",
    "deconvolution": "sources mixing kernels background",
    "fusion": (
        "signal kernels response shift rotation clock_drift dropped_samples fitted_exposure "
        "lower_bound moved"
    ),
}
NOISE_RESULT_NAMES = "noise_sd", "noise_profile", "noise_spectrum", "outliers"
DEFAULT_SOURCE_COUNTS = range(1, 7)


def _load_program(name: str) -> Program:
    """Return a stock program by its name, or a user's own from "file.py:name"."""
    if ":" not in name:
        stock_program: Program = getattr(
            ppf.models, validate_choice("--model", name, [*STOCK_PROGRAMS, "file.py:name"])
        )
        return stock_program
    path, _, function = name.rpartition(":")
    try:
        program: Program = runpy.run_path(path)[function]
    except Exception as error:  # it is the user's code, so it can raise anything
        raise ValueError(f"Cannot load {function!r} from {path}: {error!r}") from error
    return program


def _select_models(command: str, options: dict[str, Any]) -> tuple[ModelName, Any]:
    """Return the stock model that decides how the files are read, and the programs to fit."""
    is_blurred = command == "deconvolve" or options.keys() & {"kernel", "kernel_size"}
    default: ModelName = (
        "fusion" if command == "fuse" else "deconvolution" if is_blurred else "separation"
    )
    names = options.pop("model", default)
    if not isinstance(names, list):
        return names if names in STOCK_PROGRAMS else default, _load_program(names)
    if command != "compare":
        raise ValueError("Only compare accepts several models.")
    return default, {name: _load_program(name) for name in names}


def _validate_options(model_name: ModelName, options: dict[str, Any]) -> None:
    accepted = {"files", "num_restarts", "noise_file", "checkpoint", *READ_OPTIONS}
    accepted |= signature(getattr(ppf, FIT_FUNCTIONS[model_name])).parameters.keys()
    if unused := options.keys() - accepted:
        raise ValueError(f"--{min(unused).replace('_', '-')} does not apply to {model_name}.")


def _build_result_pattern(command: str, model_name: ModelName, data_path: Path) -> re.Pattern[str]:
    patterns = [
        build_name_pattern([*RESULT_NAMES[model_name].split(), *NOISE_RESULT_NAMES], data_path)
    ]
    patterns += map(re.escape, COMPARISON_NAMES if command == "compare" else ())
    return re.compile("|".join(patterns))


def _move_channels_first(y: Any, model_name: ModelName, options: dict[str, Any]) -> xr.DataArray:
    """Return the data as (channel, *grid), which is how a user's program takes them."""
    channel_axis = options.pop("channel_axis", None if model_name == "deconvolution" else 0)
    observations = Observations.from_array(y, channel_axis)
    array = observations.array.expand_dims([] if observations.channel_dim else "channel")
    return array.transpose(*observations.dims)


def _fit_and_write(
    command: str, output: OutputDirectory, data_path: Path, options: dict[str, Any]
) -> None:
    model_name, model = _select_models(command, options)
    check, uncertainty = options.pop("check", False), options.pop("uncertainty", False)
    _validate_options(model_name, options)
    output.validate_destination(_build_result_pattern(command, model_name, data_path))
    y: Any = read_inputs(model_name, options)
    if model is not STOCK_PROGRAMS[model_name]:
        y = _move_channels_first(y, model_name, options)
    table = None
    if command == "compare":
        is_varied = any(
            isinstance(options[key], list) for key in options.keys() - PER_CHANNEL_OPTIONS
        )
        if callable(model) and not is_varied:
            options.setdefault("num_sources", DEFAULT_SOURCE_COUNTS)
        table, fits = ppf.compare(model, y, check=check, return_fits=True, **options)
        fit = fits[table["probability"].to_series().idxmax()]
        summary = table.drop_dims(["term", "restart"]).to_dataframe()
        print(summary.to_string(float_format="{:.3f}".format))
    elif model is STOCK_PROGRAMS[model_name]:
        fit = getattr(ppf, FIT_FUNCTIONS[model_name])(y, **options)
    else:
        fit = ppf.fit(model, y, **options)
    with output.stage_results() as directory:
        write_fit(fit, directory, check, uncertainty)
        if table is not None:
            netcdf_name, csv_name = COMPARISON_NAMES
            table.to_netcdf(directory / netcdf_name, engine="h5netcdf")
            columns = xr.DataArray(summary.astype(float).rename_axis(columns="value"))
            write_text(columns, directory / csv_name)
    print_summary(fit, output.path)


def run_command(arguments: dict[str, Any]) -> None:
    """Check the output directory, read the files, fit, and write the results."""
    options = dict(arguments)
    command, inputs = options.pop("command"), list_input_paths(options)
    output = OutputDirectory(options.pop("output"), options.pop("overwrite"), inputs)
    options["progress"] = not options.pop("quiet") and sys.stderr.isatty()
    if options.keys() & {"scheduler", "checkpoint"}:
        options["chunked"] = True
    address = options.pop("scheduler", None)
    with (
        configure_fitting(),
        import_optional("distributed", "dask").Client(address) if address else nullcontext(),
    ):
        _fit_and_write(command, output, inputs[0], options)
