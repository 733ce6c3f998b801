"""`fit`: inference for any NumPyro program."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppfusion.custom import copies
from ppfusion.custom.binding import bind_problem
from ppfusion.custom.data import convert_data
from ppfusion.custom.estimates import Estimate, convert_to_data_units, extract_estimates
from ppfusion.custom.fitting import ProgramFitter
from ppfusion.custom.initialization import estimate_sites
from ppfusion.custom.program import BoundProgram
from ppfusion.inference.forward import PROGRAM_LOCK
from ppfusion.nuts_options import accept_nuts_options
from ppfusion.pipeline import (
    MAX_SWEEPS,
    METHODS,
    build_fit,
    create_solver_config,
    emit_warnings,
    suppress_fit_warnings,
)
from ppfusion.results.families import ModelFamily, find_family
from ppfusion.results.fit import Fit
from ppfusion.results.model_options import FittedShape
from ppfusion.validation import validate_choice


@accept_nuts_options
def fit(
    model: Callable[..., None],
    y: Any,
    *,
    method: str | None = None,
    guide: Any = None,
    optimizer: Any = None,
    init: Fit | Mapping[str, Any] | None = None,
    seed: int = 0,
    max_sweeps: int = MAX_SWEEPS,
    progress: bool | None = None,
    **options: Any,
) -> Fit:
    """Fit the NumPyro program `model(y, **options)`.

    A stock program, or an unedited copy, gives the result of its own function, such as `separate`.
    Any other program receives `y` in its own units, unless `options` are a `Fit.model_options`.

    Args:
        model: The program.
        y: The data: an array, with any channels first, or a dict.
        method: "ensemble", "svi" or "nuts". By default a program with a stock structure gets the
            ensemble, and any other gets SVI.
        guide: For SVI: an autoguide class such as `AutoMultivariateNormal`, or a guide with the
            program's arguments. By default it is the paper's mean-field ensemble.
        optimizer: For SVI: one of NumPyro's or Optax's. The default needs no step size.
        init: An earlier fit, or the values of some sites by name, to start SVI from.
        seed: Seeds the initialization and the sampler.
        max_sweeps: The limit on optimization. One sweep counts as 10 steps of SVI.
        progress: Whether a long fit shows its progress. None does in a terminal or a notebook.
        **options: The keyword arguments of the program. A stock program also takes those of its
            function. With `method="nuts"`, also the fields of `NUTSConfig`, such as `num_samples`.

    Returns:
        A fit whose `mean` holds the program's sites under their own names, and `noise_sd`.

    Raises:
        ValueError: An argument is invalid, or the program cannot be fitted. The message then names
            the site.
    """
    if not callable(model):
        raise ValueError(f"model must be a NumPyro program, not {type(model).__name__}.")
    if method is not None:
        validate_choice("method", method, METHODS)
    needs_svi = any(argument is not None for argument in (guide, optimizer, init))
    if needs_svi and method == "ensemble":
        raise ValueError('guide, optimizer and init do not apply to method="ensemble".')
    settings: dict[str, Any] = {"seed": seed, "max_sweeps": max_sweeps, "progress": progress}
    reference, is_complete = _fit_stock_program(
        model, y, options, "ensemble" if needs_svi else method or "ensemble", settings
    )
    if reference is not None and is_complete and not needs_svi:
        return emit_warnings(reference)
    if reference is not None:
        fitted_options = reference.problem.options.to_kwargs()
        if _find_origin_fit(options) is None:  # Only `model_options` are complete.
            options = fitted_options if is_complete else fitted_options | options

    with (
        create_solver_config(method or "svi", **settings, allows_x64=True) as solver_config,
        PROGRAM_LOCK,
    ):
        problem, probe, messages = bind_problem(model, y, options, reference)
        fitter = ProgramFitter(problem, probe, solver_config)
        solution = None if needs_svi or method == "svi" else fitter.fit_recognized_model()
        if solution is None and method == "ensemble":
            raise ValueError(
                'method="ensemble" fits only the stock programs, with any scalar priors and site '
                'names. Use "svi" or "nuts".'
            )
        method = method or ("svi" if solution is None else "ensemble")
        if solution is None:
            solution = fitter.run_svi(_resolve_init(init, reference, fitter), guide, optimizer)
        if optimizer is not None and not solution.converged:
            messages += ("optimizer stopped short of the optimum. Try another step size, or none.",)
        if (structure := fitter.structure) and "mixing" in structure.mappings:
            count = structure.shapes["mixing"][1]
            problem = replace(
                problem, preprocessing=replace(problem.preprocessing, source_count=count)
            )
        result = build_fit(problem, solution, method, solver_config, messages, is_svi_solution=True)
    return emit_warnings(result)


def _find_origin_fit(options: Mapping[str, Any]) -> Fit | None:
    """Return the stock fit whose `model_options` are `options`, if there is one."""
    shape = options.get("shape")
    origin: Fit | None = shape.fit if isinstance(shape, FittedShape) else None
    return origin


def _fit_stock_program(
    model: Callable[..., None], y: Any, options: dict[str, Any], method: str, settings: Any
) -> tuple[Fit | None, bool]:
    """Return any stock fit that `model` or `options` refer to, and whether it fits `model`."""
    origin = _find_origin_fit(options)
    family: ModelFamily | None = find_family(model)
    if origin is None and family is not None:
        assert family.fit_data is not None
        settings = {"channel_axis": copies.select_channel_axis(family, y)} | settings
        program_names = copies.get_defaults(family.program).keys()
        if not options.keys() & (program_names - copies.get_defaults(family.fit_data).keys()):
            with suppress_fit_warnings():
                return family.fit_data(y, method=method, **settings | options), True
    elif origin is None:
        if isinstance(y, Mapping):
            return None, False
        with PROGRAM_LOCK:
            family = copies.find_copied_family(model, convert_data(y), options)
        if family is None:
            return None, False
        settings = {"channel_axis": 0} | settings
    if origin is None:
        assert family is not None
        return copies.fit_reference(family, y, options, False, method=method, **settings)

    reference, observed = origin, origin.observed
    if method != origin.method or not _has_same_data(y, observed.values):
        channel_dim = origin.problem.observations.channel_dim
        axis = None if channel_dim is None else observed.dims.index(channel_dim)
        reference, _ = copies.fit_reference(
            origin.family, y, options, True, method=method, channel_axis=axis, **settings
        )
    problem = reference.problem
    with PROGRAM_LOCK:
        return reference, copies.is_same_program(
            BoundProgram(model, problem.y, options),
            BoundProgram(problem.program, problem.y, problem.options.to_kwargs()),
        )


def _has_same_data(y: Any, values: np.ndarray) -> bool:
    return np.shape(y) == values.shape and np.array_equal(y, values, equal_nan=True)


def _resolve_init(
    init: Any, reference: Fit | None, fitter: ProgramFitter
) -> dict[str, Estimate] | None:
    """Return the estimates of the program's sites that `init`, or else `reference`, gives."""
    trace, names = fitter.probe.trace, fitter.problem.preprocessing.input_sites
    source = reference if init is None else init
    if source is None:
        return None
    if isinstance(source, Fit):
        estimates = (
            convert_to_data_units(source) if reference is None else extract_estimates(source)
        )
        structure = fitter.structure
        if reference is None and structure and structure.family == source.problem.family_name:
            estimates |= estimate_sites(fitter.probe, structure, source)
        estimates = {
            name: estimate
            for name, estimate in estimates.items()
            if name not in names or estimate.mean.shape == np.shape(trace[name]["value"])
        }
        if init is not None and not estimates.keys() & {*names}:
            raise ValueError(f"init shares no site with the program, whose sites are {names}.")
        return estimates
    if not isinstance(source, Mapping):
        raise ValueError(f"init must be a Fit or a dict of values, not {type(init).__name__}.")
    return {name: _validate_initial_value(trace, names, name, source[name]) for name in source}


def _validate_initial_value(trace: Any, names: tuple[str, ...], name: str, value: Any) -> Estimate:
    if name not in names:
        raise ValueError(f"init names {name!r}, but the program's latent sites are {names}.")
    site = trace[name]
    shape = np.shape(site["value"])
    try:
        array = np.broadcast_to(np.asarray(value, float), shape)
    except ValueError as error:
        raise ValueError(f"init[{name!r}] does not broadcast to that site's {shape}.") from error
    support = site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint")
    if not np.isfinite(array).all() or (support is not None and not np.all(support(array))):
        raise ValueError(f"init[{name!r}] is outside that site's support.")
    return Estimate(array)
