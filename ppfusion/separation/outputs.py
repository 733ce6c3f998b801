"""Conversion of the separation program's sites to the user's results."""

import numpy as np
from jaxtyping import Float

from ppfusion.guide import Sites
from ppfusion.operators import flatten_grid
from ppfusion.results.problem import Problem, Variables
from ppfusion.separation.config import SeparationOptions, SeparationPreprocessing
from ppfusion.separation.departures import compute_departures
from ppfusion.separation.rotation.draws import compute_rotation_angles


def constrain_factors(
    options: SeparationOptions, sites: Sites
) -> tuple[Float[np.ndarray, "channel source"], Float[np.ndarray, "source *grid"]]:
    """Return the mixing weights and the sources, with known values and exact closure applied."""
    mixing = _substitute_known(sites["mixing"], options.known_mixing)
    sources = _substitute_known(sites["sources"], options.known_sources)
    if options.closure is not None:
        is_free = np.isnan(np.nan if options.known_mixing is None else options.known_mixing)
        free_total = (mixing * is_free) @ options.closure
        correction = (1 - mixing @ options.closure) / np.where(free_total > 0, free_total, 1)
        mixing = mixing * (1 + is_free * correction[:, None])
    return mixing, sources


def compute_mixing_gains(
    preprocessing: SeparationPreprocessing, means: Sites
) -> Float[np.ndarray, " source"]:
    """Return each source's fixed gain or, if it has none, the one that makes its peak weight 1."""
    peak_weights = np.abs(means["mixing"]).max(0)
    gains = 1 / np.where(peak_weights > 0, peak_weights, 1)
    return _substitute_known(gains, preprocessing.mixing_gains).astype(np.float32)


def compute_source_gains(
    problem: Problem[SeparationOptions, SeparationPreprocessing], means: Sites
) -> Float[np.ndarray, " source"]:
    """Return the divisors from the program's sources to the user's. A prior in units has none."""
    gains = compute_mixing_gains(problem.preprocessing, means)
    if problem.options.prior.has_units or problem.options.mixing_prior.has_units:
        return _substitute_known(np.ones_like(gains), problem.preprocessing.mixing_gains)
    return gains


def compute_outputs(
    problem: Problem[SeparationOptions, SeparationPreprocessing], sites: Sites, reference: Sites
) -> Variables:
    """Return the results for `sites`, with the gains that `reference` sets."""
    channel_dim, *grid_dims = problem.observations.dims
    to_data_units = problem.to_data_units
    mixing, sources = constrain_factors(problem.options, sites)
    gains = compute_source_gains(problem, reference)
    mixing = mixing * gains
    sources = (sources.T / gains).T

    optional: Variables = {}
    if problem.preprocessing.reports_abundances:
        brightness = sources.sum(0)
        optional["brightness"] = tuple(grid_dims), brightness
        mixing = to_data_units(mixing)
        sources = sources / brightness
    else:
        sources = to_data_units(sources)
    if problem.options.basis is not None:
        offset = problem.preprocessing.offset
        if sites["baseline"].size == 1:
            optional["baseline"] = (), to_data_units(sites["baseline"][0, 0]) + offset
        else:
            baseline = np.tensordot(sites["baseline"], problem.options.basis, 1)
            optional["baseline"] = (channel_dim, *grid_dims), to_data_units(baseline) + offset
    # These describe the residual of the means, so a draw has none.
    if sites is reference:
        optional |= _compute_residual_outputs(problem, sites)
        if (rotations := problem.preprocessing.rotations) is not None:
            angles = compute_rotation_angles(rotations, flatten_grid(sites["sources"]))
            optional["rotation_sd"] = ("source",), angles
    return {
        "sources": (("source", *grid_dims), sources),
        "mixing": ((channel_dim, "source"), mixing),
        **optional,
        **problem.compute_noise_outputs(sites),
    }


def _compute_residual_outputs(
    problem: Problem[SeparationOptions, SeparationPreprocessing], sites: Sites
) -> Variables:
    """Return those of `drift`, `outliers`, `departures` and `departure_weights` that apply."""
    channel_dim, *grid_dims = problem.observations.dims
    variables = problem.compute_outlier_outputs(sites)
    if problem.options.drift:
        variables["drift"] = (channel_dim,), sites["drift"]
    if "departures" in sites:
        weights, patterns = sites["departure_weights"], sites["departures"]
    elif count := problem.preprocessing.departure_count:
        residual = np.nan_to_num(problem.y - problem.predict_standardized(sites))
        if "outliers" in variables:
            residual *= 1 - variables["outliers"][1]
        weights, patterns = compute_departures(residual.reshape(len(residual), -1), count)
        patterns = patterns.reshape(count, *residual.shape[1:])
    else:
        return variables
    variables["departures"] = ("departure", *grid_dims), problem.to_data_units(patterns)
    variables["departure_weights"] = (channel_dim, "departure"), weights
    return variables


def _substitute_known(values: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """Return `known` where it is not NaN, and `values` elsewhere, without leaving the host."""
    return values if known is None else np.where(np.isnan(known), values, known)
