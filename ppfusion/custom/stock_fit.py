"""Calls of the stock functions with every automatic choice turned off."""

from inspect import signature
from typing import Any

import numpy as np

from ppfusion.custom.probe import Probe
from ppfusion.custom.structure import Structure
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.pipeline import suppress_fit_warnings
from ppfusion.results.families import FAMILIES, ModelFamily
from ppfusion.results.fit import Fit

# The options that turn off the terms that a stock function would add by itself.
PLAIN_OPTIONS = {"baseline": "none", "model_error": 0, "drift": False}
# The option that holds the prior of each role.
PRIOR_OPTIONS = {"sources": "prior", "mixing": "mixing_prior", "kernels": "kernel_prior"}


def get_plain_options(family: ModelFamily) -> dict[str, Any]:
    """Return those of `PLAIN_OPTIONS` that the public function of `family` takes."""
    assert family.fit_data is not None
    parameters = signature(family.fit_data).parameters
    return {name: value for name, value in PLAIN_OPTIONS.items() if name in parameters}


def fit_structure(
    probe: Probe, structure: Structure, solver_config: SolverConfig, **options: Any
) -> Fit | None:
    """Return the stock fit of the sizes in `structure`, or None if the data are refused."""
    family, shapes = FAMILIES[structure.family], structure.shapes
    assert family.fit_data is not None
    options = get_plain_options(family) | options
    if "kernels" in shapes:
        options["kernel_size"] = shapes["kernels"][1:]
    if "sources" in shapes:
        options["num_sources"] = shapes["sources"][0]
    if structure.family == "deconvolution":
        options["zero_border"] = shapes["sources"][1:] == probe.y.shape[1:]
    if structure.family == "fusion":
        options |= {"response": "tanh", "noise": "channel", "prior": "stationary"}
    settings = {"seed": solver_config.seed, "max_sweeps": solver_config.max_sweeps}
    try:
        with suppress_fit_warnings():
            return family.fit_data(np.asarray(probe.y), channel_axis=0, **settings, **options)
    except ValueError:
        return None
