"""Conversion of a fit for ArviZ, and the comparison of its ensemble with NUTS."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from ppfusion.inference.nuts import STATISTIC_PREFIX
from ppfusion.results import convergence
from ppfusion.results.draws import SAMPLE_DIMS, Draws
from ppfusion.results.pointwise import evaluate_draws, sample_prior
from ppfusion.results.problem import drop_derived_sites

if TYPE_CHECKING:
    from ppfusion.results.fit import Fit

# The groups that need the program are omitted if cells times draws would exceed this.
MAX_POINTWISE_VALUES = 10**8


def build_datatree(fit: Fit, count: int, seed: int) -> xr.DataTree:
    """Return `count` calibrated draws, or all stored ones, in ArviZ's groups."""
    problem = fit.problem
    posterior = fit.sample_results(count, seed).samples
    draws = fit.sample_sites(count, seed)
    chain_count = posterior.sizes["chain"]
    statistics = {
        name.removeprefix(STATISTIC_PREFIX): np.array([draw[name] for draw in draws])
        for name in draws[0]
        if name == "diverging" or name.startswith(STATISTIC_PREFIX)
    }
    groups = {"posterior": posterior, "observed_data": fit.observed.to_dataset(name="y")}
    if problem.has_program and len(draws) * fit.observed.size <= MAX_POINTWISE_VALUES:
        complete_draws = [drop_derived_sites(fit.site_means) | draw for draw in draws]
        sites, log_priors = evaluate_draws(problem, fit.posterior.params, complete_draws, seed)
        log_likelihoods = {name: site.log_likelihood for name, site in sites.items()}
        simulated = {name: site.simulated for name, site in sites.items()}
        groups["observed_data"] = xr.Dataset({name: site.observed for name, site in sites.items()})
        groups["log_likelihood"] = _split_chains(log_likelihoods, chain_count)
        groups["posterior_predictive"] = _split_chains(simulated, chain_count)
        groups["log_prior"] = _split_chains(log_priors, chain_count)
        groups["prior"] = _sample_prior_outputs(fit, len(draws), seed)
        terms = *log_priors.values(), *log_likelihoods.values()
        totals = [np.reshape(np.asarray(term), (len(draws), -1)).sum(1, float) for term in terms]
        statistics["lp"] = np.sum(totals, 0)
        # A sampler without momentum has only the potential energy.
        statistics.setdefault("energy", -statistics["lp"])
    groups["sample_stats"] = _split_chains(statistics, chain_count)
    for name in groups.keys() & {"prior", "posterior"}:
        # ArviZ stacks the chains and draws of these groups into a new dimension "sample".
        if "sample" in groups[name].dims:
            groups[name] = groups[name].rename(sample="sample_")
    return xr.DataTree.from_dict(
        {name: _replace_slashes(group) for name, group in groups.items() if group}
    )


def _sample_prior_outputs(fit: Fit, count: int, seed: int) -> xr.Dataset:
    """Return one chain of the results at draws from the prior, in the posterior's conventions."""
    defaults = drop_derived_sites(fit.site_means)
    draws = sample_prior(fit.problem, fit.posterior.params, defaults, count, seed)
    with np.errstate(all="ignore"):  # A heavy-tailed prior can overflow.
        completed = (defaults | draw for draw in draws)
        return Draws.from_sites(fit.problem, completed, fit.site_means).samples


def _split_chains(variables: Mapping[str, Any], chain_count: int) -> xr.Dataset:
    """Return the variables that are not None, with their first axis split into `SAMPLE_DIMS`."""
    group = xr.Dataset()
    for name, values in variables.items():
        if values is None:
            continue
        array = values if isinstance(values, xr.DataArray) else xr.DataArray(values, dims="draw")
        shape = chain_count, len(array) // chain_count, *array.shape[1:]
        coords = dict(array.coords) | {dim: range(size) for dim, size in zip(SAMPLE_DIMS, shape)}
        group[name] = xr.DataArray(array.values.reshape(shape), coords, ("chain", *array.dims))
    return group


def _replace_slashes(group: xr.Dataset) -> xr.Dataset:
    """Return `group` without "/" in its names, which a DataTree would read as a path.

    In a variable, the slash separates a NumPyro scope. In a coordinate, it is part of a unit.
    """
    names = {name: str(name).replace("/", " per ") for name in {*group.dims, *group.coords}}
    names |= {name: str(name).replace("/", ".") for name in group.data_vars}
    return group.rename({name: new for name, new in names.items() if "/" in str(name)})


def compare_with_chains(fit: Fit) -> pd.DataFrame:
    """Return the table of `Fit.crosscheck`, with the count of divergences in its `attrs`.

    Raises:
        ValueError: The fit has no chains.
    """
    import arviz as az

    if fit.chains is None:
        raise ValueError('There are no chains to check. Fit with method="nuts".')
    nuts, ensemble = fit.draws, fit.ensemble
    rows = {}
    for name in nuts.samples.keys() & ensemble.samples.keys():
        sd = nuts.sd[name].values
        varies = sd > convergence.CONFIG.min_relative_sd * np.abs(nuts.mean[name].values)
        if not varies.any():
            continue
        values = convergence.select_varying_entries(nuts.samples[name])
        samples = xr.DataArray(values, dims=(*SAMPLE_DIMS, "entry"), name="x")
        mean_gap = np.abs((ensemble.mean[name] - nuts.mean[name]).values)[varies]
        rows[str(name)] = {
            "r_hat": float(convergence.compute_r_hat(values).max(initial=1)),
            "ess": float(az.ess(samples).min()),
            "mean_gap": np.median(mean_gap / sd[varies]),
            "sd_ratio": np.median(ensemble.sd[name].values[varies] / sd[varies]),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").sort_index()
    table.attrs["divergences"] = int(fit.chains["diverging"].sum())
    return table
