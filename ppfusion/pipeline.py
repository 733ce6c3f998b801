"""The steps that every fitting function shares: run settings, SVI or NUTS, and the `Fit`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppfusion.choices import Choice
from ppfusion.compilation.memory import limit_compiled_memory
from ppfusion.guide import Sites
from ppfusion.inference import nuts, svi
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.forward import PROGRAM_LOCK
from ppfusion.inference.solution import Solution
from ppfusion.nuts_options import get_nuts_config
from ppfusion.preprocessing.observations import Observations
from ppfusion.preprocessing.subsampling import select_central_window
from ppfusion.progress import show_progress
from ppfusion.results.convergence import describe_sampling_problems
from ppfusion.results.draws import Draws
from ppfusion.results.fit import Fit, FitWarning
from ppfusion.results.problem import Problem, iterate_draws
from ppfusion.validation import validate_choice, validate_integer

METHODS = ("ensemble", "svi", "nuts")
MAX_SWEEPS = SolverConfig().max_sweeps


@dataclass(frozen=True)
class PipelineConfig:
    """Settings of the methods that continue from the ensemble."""

    svi_tolerance: float = 1e-6
    """SVI has converged when a step gains fewer nats than this for each observed cell."""
    nuts_cell_count: int = 20_000
    """NUTS fits a crop of about this many cells, which takes minutes rather than hours."""


CONFIG = PipelineConfig()
_RAISES_WARNINGS = ContextVar("raises_warnings", default=True)


@contextmanager
def create_solver_config(
    method: str, seed: int, max_sweeps: int, progress: bool | None, allows_x64: bool = False
) -> Iterator[SolverConfig]:
    """Validate the arguments that all fitting functions take, and manage the progress bar.

    The stock solvers choose their own precision, so `enable_x64` is off unless `allows_x64`.
    """
    validate_choice("method", method, METHODS)
    seed = validate_integer("seed", seed, 0, 2**31 - 1)
    max_sweeps = validate_integer("max_sweeps", max_sweeps, 1)
    with (
        jax.enable_x64(allows_x64 and jax.dtypes.canonicalize_dtype(float) == np.float64),
        limit_compiled_memory(),
        show_progress(progress) as report_sweeps,
    ):
        yield SolverConfig(seed, max_sweeps, report_sweeps)


def crop_for_nuts(observations: Observations, method: str) -> tuple[Observations, tuple[str, ...]]:
    """Return the centre of data that are too large for NUTS, and a warning that names the crop."""
    num_channels, *grid = observations.values.shape
    if method != "nuts" or observations.values.size <= 1.5 * CONFIG.nuts_cell_count:
        return observations, ()
    window = select_central_window(grid, max(CONFIG.nuts_cell_count // num_channels, 16))
    slices = dict(zip(observations.grid_dims, window))
    ranges = ", ".join(f"{dim} {part.start} to {part.stop}" for dim, part in slices.items())
    message = f"The data are too large for NUTS, so this fit is of a crop: {ranges}."
    return Observations(observations.array.isel(slices), observations.channel_dim), (message,)


def run_svi(problem: Problem[Any, Any], start: Any, solver_config: SolverConfig) -> Solution:
    """Run SVI on the problem's program from the guide `start`."""
    tolerance = CONFIG.svi_tolerance * problem.observations.num_observed
    return svi.run_svi(problem.run_standardized_model, start, solver_config, tolerance)


def continue_solution(
    problem: Problem[Any, Any], solution: Solution, method: str, solver_config: SolverConfig
) -> Solution:
    """Refine a fast solution by SVI if `method` says so, or estimate an ELBO that is not exact."""
    if method == "svi":
        refined = run_svi(problem, solution.posterior, solver_config)
        return refined._replace(source_kl=solution.source_kl, means=solution.means | refined.means)
    if not problem.has_fast_elbo:
        return svi.estimate_elbo(problem.run_standardized_model, solution, solver_config.seed)
    return solution


def _describe_failed_chains(
    problem: Problem[Any, Any], chains: Sites, means: Sites
) -> tuple[str, ...]:
    draws = list(iterate_draws(chains, means))
    samples = Draws.from_sites(problem, draws, means, len(chains["diverging"])).samples
    problems = describe_sampling_problems(samples, draws)
    advice = "Raise num_warmup, num_samples or target_accept_prob, or reparameterize the program."
    return (" ".join([*problems, advice]),) if problems else ()


def build_fit(
    problem: Problem[Any, Any],
    solution: Solution,
    method: str,
    solver_config: SolverConfig,
    messages: tuple[str, ...] = (),
    evidence: xr.DataArray | None = None,
    is_svi_solution: bool = False,
    choices: tuple[Choice, ...] = (),
) -> Fit:
    """Continue `solution` by `method`, and wrap it as a `Fit`.

    Args:
        problem: The program and its data.
        solution: The result of the fast method or, if `is_svi_solution`, of SVI.
        method: One of `METHODS`.
        solver_config: The seed and the limit on sweeps.
        messages: Warnings to keep in the fit. `emit_warnings` raises them.
        evidence: The result of `tabulate_evidence`, if an order was searched for.
        is_svi_solution: Whether SVI has run already.
        choices: The automatic choices that led to `problem`.
    """
    if not is_svi_solution:
        with PROGRAM_LOCK:
            solution = continue_solution(problem, solution, method, solver_config)
    if not solution.converged:
        limit = solver_config.max_sweeps
        messages += (f"The fit did not converge within max_sweeps={limit}; raise that limit.",)
    terms = dict(solution.terms)
    terms["likelihood"] = terms.get("likelihood", 0) + problem.log_jacobian
    history = xr.Dataset(
        {
            "terms": ("term", list(terms.values())),
            "trace": ("sweep", solution.trace + problem.log_jacobian),
            "source_kl": ("source", np.asarray(solution.source_kl, float)),
        },
        {"term": list(terms)},
    )
    if evidence is not None:
        history["evidence"] = evidence
    means, chains = problem.complete_means(solution.means), None
    if method == "nuts":
        model = problem.run_standardized_model
        with PROGRAM_LOCK:
            chains = nuts.run_nuts(model, solution.posterior, solver_config.seed, get_nuts_config())
        means = problem.average_chains(chains, means)
        messages += _describe_failed_chains(problem, chains, means)
    return Fit(
        problem,
        solution.posterior,
        means,
        history,
        method=method,
        converged=solution.converged,
        known_elbo_error=float(solution.error) or (0.0 if problem.has_closed_form_elbo else None),
        warnings=messages,
        chains=chains,
        choices=choices,
    )


@contextmanager
def suppress_fit_warnings() -> Iterator[None]:
    """Keep this thread's fits from raising their warnings. Unlike a filter, it is thread-safe."""
    with _RAISES_WARNINGS.set(False):
        yield


def describe_failed_checks(fit: Fit) -> tuple[str, ...]:
    """Return a message for each failed check of `fit` that its warnings do not already cover."""
    checks = [check for check in fit.diagnose() if not check.passed and check.name != "Convergence"]
    return tuple(check.message for check in checks if check.message not in fit.warnings)


def emit_warnings(fit: Fit, *messages: str) -> Fit:
    """Append `messages` to the fit's warnings, and raise them all at the user's calling line."""
    fit = replace(fit, warnings=fit.warnings + messages)
    for message in fit.warnings if _RAISES_WARNINGS.get() else ():
        warnings.warn(message, FitWarning, skip_file_prefixes=(str(Path(__file__).parent),))
    return fit


def tabulate_evidence(option: str, elbos: dict[int, float], chosen: int) -> xr.DataArray:
    """Return the best ELBO at each value of `option`, relative to that of the `chosen` value."""
    values = sorted(elbos)
    return xr.DataArray([elbos[value] - elbos[chosen] for value in values], {option: values})
