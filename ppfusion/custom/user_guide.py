"""A guide that the user passes to `fit`."""

from collections.abc import Callable
from functools import partial
from inspect import isclass
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import init_to_value
from numpyro.infer.autoguide import AutoGuide

from ppfusion.custom.program import BoundProgram
from ppfusion.custom.sites import get_latent_values
from ppfusion.guide import ProgramGuide, Sites, Supports
from ppfusion.inference.tracing import Trace


def is_autoguide_class(guide: Any) -> bool:
    """Return whether `guide` is a class such as `AutoNormal`, or a `partial` of one."""
    guide = guide.func if isinstance(guide, partial) else guide
    return isclass(guide) and issubclass(guide, AutoGuide)


def bind_guide(guide: Any, program: BoundProgram, trace: Trace, initial: Sites) -> ProgramGuide:
    """Return `guide` bound to the program's data, at the initial values of its parameters.

    Args:
        guide: An autoguide class, or a function or autoguide with the program's arguments.
        program: The program.
        trace: Its trace.
        initial: The values of the program's sites at which an autoguide class starts.

    Raises:
        ValueError: The guide fails, or it does not sample each latent site with the right shape.
    """
    latent_values = get_latent_values(trace)
    function: Callable[[], Any] = BoundProgram(guide, program.data, program.options)
    if is_autoguide_class(guide):
        values = jax.device_put({k: initial.get(k, value) for k, value in latent_values.items()})
        function = guide(program, init_loc_fn=init_to_value(values=values))
    try:
        guide_trace = handlers.trace(handlers.seed(function, 0)).get_trace()
    except Exception as error:  # The user's code can raise any exception.
        raise ValueError(f"The guide failed. {type(error).__name__}: {error}") from error
    for name, value in latent_values.items():
        if guide_trace.get(name, {}).get("type") != "sample":
            raise ValueError(f"The guide does not sample the latent site {name!r}.")
        if (shape := np.shape(guide_trace[name]["value"])) != value.shape:
            raise ValueError(
                f"Site {name!r} has shape {value.shape} in the program, and {shape} in the guide."
            )
    sites = {k: site for k, site in (trace | dict(guide_trace)).items() if site["type"] == "param"}
    supports = {k: s["kwargs"].get("constraint", constraints.real) for k, s in sites.items()}
    dtype = jax.dtypes.canonicalize_dtype(float)
    return ProgramGuide(
        tuple((name, "program") for name in latent_values),
        {k: np.asarray(initial.get(k, site["value"]), dtype) for k, site in sites.items()},
        Supports(supports | {name: trace[name]["fn"].support for name in latent_values}),
        function=function,
    )
