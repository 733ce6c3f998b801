"""The loop that every model shares: sum statistics over all blocks, then update the instrument."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppfusion.chunked import config
from ppfusion.inference.coordinate_ascent import OptimizationResult, SweepResult
from ppfusion.inference.solution import Solution
from ppfusion.results.fit import Fit


def _interpolate_leaf(accepted: Any, rejected: Any) -> Any:
    return np.asarray((accepted + rejected) / 2, np.result_type(accepted))


def run_passes(
    run_pass: Callable[[Any], SweepResult], instrument: Any, tolerance: float
) -> OptimizationResult:
    """Repeat `run_pass` until the ELBO changes by less than `tolerance` nats, and return the best.

    `run_pass` maps an instrument, which is a pytree, to the next one and the ELBO's terms for all
    the data. A step that lowers the ELBO is halved.
    """
    best, accepted = run_pass(instrument), instrument
    trace, instrument = [float(sum(best.terms.values()))], best.state
    rejection_count, has_converged = 0, False
    while not has_converged and len(trace) < config.CONFIG.max_pass_count:
        sweep = run_pass(instrument)
        gain = float(sum(sweep.terms.values())) - trace[-1]
        if gain > -tolerance:
            best, accepted, instrument, rejection_count = sweep, instrument, sweep.state, 0
        else:
            instrument = jax.tree.map(_interpolate_leaf, accepted, instrument)
            rejection_count += 1
        trace.append(float(sum(best.terms.values())))
        has_converged = abs(gain) < tolerance or rejection_count > config.CONFIG.max_halving_count
    return OptimizationResult(best, np.array(trace), has_converged)


def replace_solution(start: Fit, solution: Solution, size_ratio: float) -> Fit:
    """Return `start` with the factors and the ELBO of `solution`.

    Args:
        start: The fit of a part. It keeps the factors, means and terms that `solution` lacks.
        solution: Its terms are those of all the data, in their own units.
        size_ratio: The size of all the data over that of the data that `start`'s program saw.
    """
    terms = dict(solution.terms)
    for name, term in start.history["terms"].to_series().items():
        # The likelihood of all the data has a site with a value for each cell summed out.
        shape = np.shape(start.site_means.get(name, ()))
        if name not in terms and name != "excess" and shape != start.problem.y.shape:
            terms[name] = term
    history = start.history.drop_dims(["term", "sweep"]).assign(
        terms=xr.DataArray(list(terms.values()), {"term": list(terms)}),
        trace=("sweep", solution.trace + sum(terms.values()) - solution.trace[-1]),
    )
    if len(solution.source_kl):
        history["source_kl"] = "source", np.asarray(solution.source_kl, float)
    messages = start.warnings
    if not solution.converged:
        count = len(solution.trace)
        messages += (f"The bound was still rising after {count} passes over the data.",)
    replaced = [site for site, _ in solution.posterior.sites]
    return replace(
        start,
        posterior=start.posterior.drop_sites(*replaced) | solution.posterior,
        site_means=start.site_means | solution.means,
        history=history,
        converged=solution.converged,
        known_elbo_error=start.elbo_error * size_ratio,
        warnings=messages,
    )
