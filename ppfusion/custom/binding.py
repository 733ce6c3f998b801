"""From a program and its data to a validated `CustomProblem`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppfusion.custom.config import CONFIG, CustomOptions, CustomPreprocessing
from ppfusion.custom.data import DataMatch, convert_data, list_site_dims, match_data
from ppfusion.custom.probe import Probe
from ppfusion.custom.problem import CustomProblem
from ppfusion.custom.program import BoundProgram, find_mask
from ppfusion.custom.sites import bind_program, list_input_sites, list_reported_sites
from ppfusion.inference.tracing import Trace
from ppfusion.results.data_map import find_data_map
from ppfusion.results.fit import Fit


def _bind_data(model: Any, data: Any, options: dict[str, Any]) -> tuple[BoundProgram, Trace]:
    """Bind an array of integers as floats, whose products cannot overflow, unless that fails."""
    if isinstance(data, np.ndarray) and data.dtype.kind == "i":
        floats = data.astype(jax.dtypes.canonicalize_dtype(float))
        if np.array_equal(floats, data):
            with suppress(ValueError):
                return bind_program(BoundProgram(model, floats, options))
    return bind_program(BoundProgram(model, data, options))


def _hide_masked_cells(match: DataMatch, trace: Trace) -> np.ndarray:
    """Return the data with NaN where their site is masked, so that no start has seen those."""
    values = match.observations.values
    if len(match.sites) != 1:
        return values
    site = trace[match.sites[0]]
    mask, shape = find_mask(site["fn"]), np.shape(site["value"])
    if mask is None or (site["fn"].event_dim and np.shape(mask) != shape):
        return values
    return np.where(np.broadcast_to(mask, shape).reshape(values.shape), values, np.nan)


def bind_problem(
    model: Callable[..., None], y: Any, options: dict[str, Any], reference: Fit | None
) -> tuple[CustomProblem, Probe, tuple[str, ...]]:
    """Return the problem, a probe of its program, and any warnings.

    Args:
        model: The program.
        y: The user's data.
        options: The program's keyword arguments.
        reference: A stock fit of `y`. If given, the program receives that fit's standardized data.

    Raises:
        ValueError: The data are invalid, or the program cannot be fitted to them.
    """
    data = y if reference is None else reference.problem.y
    program, trace = _bind_data(model, convert_data(data), options)
    match = match_data(data, trace)
    probe = Probe(program, trace, match.sites, _hide_masked_cells(match, trace))
    scale = match.observations.scale
    if "noise_precision" in trace and not CONFIG.min_data_scale <= scale <= CONFIG.max_data_scale:
        raise ValueError(
            f"The data are of size {scale:.0e}, and the prior on site 'noise_precision' is meant "
            "for data of about unit size. Rescale them, or pass the model_options of a stock fit."
        )

    reported_sites = list_reported_sites(trace)
    preprocessing = CustomPreprocessing(
        getattr(model, "__name__", "your program"),
        list_input_sites(trace),
        reported_sites,
        data_sites=match.sites,
        data_digest=match.digest,
    )
    messages: tuple[str, ...] = ()
    if reference is not None:
        observations = reference.problem.observations
        if data_map := find_data_map(probe.y, observations.values):
            match = match._replace(observations=observations)
            preprocessing = replace(
                preprocessing,
                channel_scales=data_map.scales,
                channel_offsets=data_map.offsets,
                source_scale=float(reference.problem.scale),
                log_jacobian=float(reference.problem.log_jacobian),
            )
        else:
            messages = (
                "The stock program sees a standardized window or transform of these data. This fit "
                "is of that input, which is `fit.observed`.",
            )
    preprocessing = replace(preprocessing, site_dims=list_site_dims(trace, reported_sites, match))
    problem = CustomProblem(
        match.observations,
        CustomOptions(options),
        preprocessing,
        bound=program,
        other_data_sites=match.other_sites,
    )
    return problem, probe, messages
