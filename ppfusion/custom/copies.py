"""The stock programs, and unedited copies of them, fitted from the programs' own arguments."""

from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter, signature
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from ppfusion.custom.config import CONFIG
from ppfusion.custom.program import BoundProgram
from ppfusion.custom.sites import (
    compute_log_prob,
    list_input_sites,
    perturb_site,
    retrace_program,
    trace_program,
)
from ppfusion.custom.stock_fit import get_plain_options
from ppfusion.inference.tracing import Trace
from ppfusion.pipeline import suppress_fit_warnings
from ppfusion.results.families import FAMILIES, ModelFamily
from ppfusion.results.fit import Fit

# The options that set the sizes of sites. The stock functions infer them if they are left out.
SIZE_OPTIONS = "num_sources", "kernel_size"


def get_defaults(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Return the default of each keyword-only argument, or `Parameter.empty` if it has none."""
    assert function is not None
    parameters = signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is Parameter.KEYWORD_ONLY}


def _has_same_densities(first: Trace, second: Trace) -> bool:
    pairs = (
        [compute_log_prob(trace[name]) for trace in (first, second)]
        for name, site in first.items()
        if site["type"] == "sample"
    )
    return all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5) for a, b in pairs)


def is_same_program(program: BoundProgram, stock_program: BoundProgram) -> bool:
    """Return whether both have the same sites, with equal densities at two sets of values."""
    try:
        trace = trace_program(program)
        stock_trace = retrace_program(stock_program, trace, {}, seed=0)
        shapes, stock_shapes = (
            {k: (site["type"], np.shape(site["value"])) for k, site in sites.items()}
            for sites in (trace, stock_trace)
        )
        missing_types = {stock_shapes[name][0] for name in stock_shapes.keys() - shapes.keys()}
        if not shapes.items() <= stock_shapes.items() or missing_types - {"deterministic"}:
            return False
        names = list_input_sites(trace)
        if {*names} != {*list_input_sites(stock_trace)}:
            return False
        values = {name: perturb_site(trace[name]) for name in names}
        perturbed = (retrace_program(p, trace, values) for p in (program, stock_program))
        return _has_same_densities(trace, stock_trace) and _has_same_densities(*perturbed)
    except ValueError:
        return False


def find_copied_family(
    model: Callable[..., None], y: np.ndarray, options: Any
) -> ModelFamily | None:
    """Return the family whose stock program `model` equals, given these `options` and data."""
    if not isinstance(y, np.ndarray) or y.ndim < 2:
        return None
    # The stock programs are meant for data of unit scale.
    scaled = np.float32(y / (np.sqrt(np.nanmean(np.square(y, dtype=float))) or 1))
    program = BoundProgram(model, scaled, options)
    try:
        names = trace_program(program).keys()
    except ValueError:
        return None
    for family in FAMILIES.values():
        if family.program is None or not options.keys() <= get_defaults(family.program).keys():
            continue
        stock_program = BoundProgram(family.program, scaled, options)
        if _has_only_sites(stock_program, names) and is_same_program(program, stock_program):
            return family
    return None


class _RequireSites(Messenger):  # type: ignore[misc]
    """Raises KeyError at the first sample site that is not in `names`."""

    def __init__(self, function: Callable[[], None], names: Collection[str]):
        super().__init__(function)
        self.names = names

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample" and message["name"] not in self.names:
            raise KeyError(message["name"])


def _has_only_sites(program: BoundProgram, names: Collection[str]) -> bool:
    """Return whether `program` runs and samples no other site. No value is computed."""
    try:
        jax.eval_shape(lambda: len(trace_program(_RequireSites(program, names))))
    except ValueError:
        return False
    return True


def select_channel_axis(family: ModelFamily, y: Any) -> int | None:
    """Return 0, as in the programs, unless the public function takes `y` as a single channel."""
    has_default_axis = get_defaults(family.fit_data).get("channel_axis") is not None
    if has_default_axis:
        return 0
    first_dim = getattr(y, "dims", ("",))[0]
    is_image = first_dim in ("row", "plane", "colour") or len(y) > CONFIG.max_blurred_channel_count
    return None if np.ndim(y) < 2 or is_image else 0


def _list_public_options(
    family: ModelFamily, options: Mapping[str, Any], is_from_fit: bool
) -> Iterator[dict[str, Any]]:
    """Yield the calls of the public function that may give the program these `options`."""
    program_defaults, public_defaults = get_defaults(family.program), get_defaults(family.fit_data)
    options = program_defaults | dict(options)
    sizes = {name: options[name] for name in SIZE_OPTIONS if name in options}
    if is_from_fit:  # The automatic choices are the likeliest origin of the options.
        yield sizes
    shared = {name: value for name, value in options.items() if name in public_defaults}
    shared = get_plain_options(family) | shared
    if options.get("kernels") is not None:
        shared = shared | {"kernel": options["kernels"], "kernel_size": None}
    if options.get("log_exposures") is not None:
        shared = shared | {"exposure_times": np.exp(options["log_exposures"]), "kernel_size": None}
        shared["response"] = "auto"
    if "noise_varies" in options:
        varying_noise = options["noise_varies"] or "channel"
        shared["noise"] = "student_t" if options["heavy_tails"] else varying_noise
    if options.get("noise") == "known":
        shared["noise"] = options["noise_scale"]
    yield shared


def _is_translated(name: str, options: Mapping[str, Any]) -> bool:
    """Return whether `_list_public_options` passes the option `name` under another name."""
    is_noise_sd = name == "noise_scale" and options.get("noise") in ("known", "poisson")
    return is_noise_sd or name in ("kernels", "log_exposures")


def fit_reference(
    family: ModelFamily, y: Any, options: Mapping[str, Any], is_from_fit: bool, **settings: Any
) -> tuple[Fit, bool]:
    """Return a stock fit of `y`, and whether its program is the one that `options` describe.

    The options that `options` leaves out take the program's defaults, except those that describe
    the standardized data, such as the limits of a sensor, which the stock function measures.

    Raises:
        ValueError: The stock function refuses the data or the options.
    """
    assert family.fit_data is not None and family.program is not None
    errors, fits = [], []
    for public_options in _list_public_options(family, options, is_from_fit):
        try:
            with suppress_fit_warnings():
                fits.append(family.fit_data(y, **settings, **public_options))
        except ValueError as error:
            errors.append(error)
            continue
        problem = fits[-1].problem
        fitted_options = problem.options.to_kwargs()
        # The options that were passed on are in the data's units, which the function converts.
        remaining = {k: v for k, v in options.items() if is_from_fit or k not in public_options}
        if not is_from_fit:
            remaining = {k: v for k, v in remaining.items() if not _is_translated(k, options)}
        programs = (
            BoundProgram(family.program, problem.y, kwargs)
            for kwargs in (fitted_options | remaining, fitted_options)
        )
        if not remaining or is_same_program(*programs):
            return fits[-1], True
    if not fits:
        raise errors[0]
    return fits[-1], False
