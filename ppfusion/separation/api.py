"""`separate`: sources, mixing weights and their number, from mixtures."""

import gc
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from ppfusion.chunked.entry import accept_chunked
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.pipeline import (
    MAX_SWEEPS,
    build_fit,
    create_solver_config,
    crop_for_nuts,
    describe_failed_checks,
    emit_warnings,
    tabulate_evidence,
)
from ppfusion.priors import PriorOption
from ppfusion.progress import show_progress
from ppfusion.results.fit import Fit
from ppfusion.separation.config import LIMITS
from ppfusion.separation.constraints import Constraints, validate_constraints
from ppfusion.separation.counting import CountEvidence
from ppfusion.separation.fitting import SeparationFitter
from ppfusion.separation.order_search import SourceCountSearch
from ppfusion.separation.preprocessing import build_table, resolve_sign, validate_mixtures
from ppfusion.separation.refinement import apply_joint_prior
from ppfusion.separation.survey import SurveyRequest, survey_table
from ppfusion.separation.table import Table
from ppfusion.validation import validate_integer


@accept_chunked
def separate(
    y: Any,
    *,
    num_sources: int | None = None,
    max_sources: int | None = None,
    channel_axis: int | str = 0,
    prior: PriorOption = "auto",
    mixing_prior: PriorOption = "half_laplace",
    noise: Any = "auto",
    model_error: float | str = "auto",
    baseline: str | int | None = "auto",
    drift: bool | str = "auto",
    known_sources: Any = None,
    known_mixing: Any = None,
    sum_to_one: bool = False,
    method: str = "ensemble",
    seed: int = 0,
    max_sweeps: int = MAX_SWEEPS,
    progress: bool | None = None,
) -> Fit:
    """Fit y[channel] = sum over sources of mixing[channel, source] * sources[source], plus noise.

    Args:
        y: Mixtures along `channel_axis`, on a grid of 1 to 3 axes. NaN means missing.
        num_sources: The number of sources. It is inferred if None.
        max_sources: Caps that search; by default at 20 or the number of channels, if fewer.
        channel_axis: An axis number, or the name of a DataArray's dimension.
        prior: On the sources' pixels: a name in `priors.NAMED`, a `Prior`, or a scalar NumPyro
            distribution in the data's units. "auto" is "sparse" or "smooth", whichever has the
            higher ELBO, or "signed_sparse" for significantly negative data. "smooth" samples the
            rotations that fit equally well. "abundance" is for scenes: the sources are then
            fractions that sum to 1, and `mixing` holds the materials' spectra.
        mixing_prior: The same for the mixing weights. "per_source" gives each source a scale.
        noise: "auto" chooses among shot noise, levels by channel or bin, and outliers, and allows
            for quantization and clipping. Terms joined by "+", such as "shot+outliers", fix that
            choice. Otherwise "gaussian" for one level, "channel" or "bin" for one in each,
            "student_t", "poisson", or known standard deviations that broadcast against `y`.
        model_error: The misfit to tolerate, as a fraction of the data's root mean square. A
            pattern below this floor on the noise is not a source. "auto" is 0 if the residuals are
            noise, and otherwise gives the count that wins over the widest range of tolerances.
        baseline: "flat", "linear", "smooth" or a degree, for a polynomial in each channel. "auto"
            fits a flat or smooth background if it raises the ELBO, "offset" only a flat one, and
            "none" neither.
        drift: "auto" gives each spectrum a shift along its axis if that raises the ELBO.
        known_sources: The first sources, shape (source, *grid), with NaN where an entry is free.
        known_mixing: Their weights, shape (channel, source), with NaN where an entry is free.
        sum_to_one: Whether each channel's weights are fractions that sum to 1.
        method: "ensemble"; or "svi" or "nuts", to continue that fit with NumPyro's own methods.
        seed: Seeds the initialization.
        max_sweeps: The limit on each run of coordinate updates.
        progress: Whether a long fit shows its progress. None does in a terminal or a notebook.

    A Dask array also takes `checkpoint`, a directory to resume from. `method="nuts"` also takes
    `num_warmup`, `num_samples`, `num_chains` and `target_accept_prob`.

    Returns:
        A fit whose `mean` holds `sources` (source, *grid), `mixing` (channel, source), `noise_sd`
        and, where they are fitted, `baseline`, `drift`, `outliers`, `brightness` and `departures`.
        Its `choices` lists what was chosen automatically.

    Raises:
        ValueError: The data or an option is invalid, or the constraints contradict the data.
    """
    observations, crop_messages = crop_for_nuts(validate_mixtures(y, channel_axis), method)
    table, request, table_messages = build_table(
        observations, prior, mixing_prior, noise, model_error, baseline, drift
    )
    grid = observations.values.shape[1:]
    constraints = validate_constraints(table, grid, known_sources, known_mixing, sum_to_one)
    max_rank = min(table.y.shape)
    max_count = _resolve_max_count(num_sources, max_sources, max_rank, constraints)
    if constraints.min_sources and prior == "abundance":
        raise ValueError(
            'prior="abundance" sums to 1 in each pixel, and cannot be combined with '
            f"{constraints.argument_names}."
        )

    with create_solver_config(method, seed, max_sweeps, progress) as solver_config:
        request = request._replace(min_count=num_sources or constraints.min_sources)
        fitter, evidence = _fit_count(table, request, prior, num_sources, max_count, solver_config)
        if constraints.min_sources:
            fitter.apply_constraints(constraints)
        problem, solution = fitter.build_solution(observations)
        count = problem.options.num_sources
        choices = evidence.choices
        messages = crop_messages + table_messages + fitter.messages
        # JAX must free its copy of the data before the Fit makes another.
        del fitter
        gc.collect(0)
        problem, solution, prior_choices = apply_joint_prior(problem, solution, prior, seed)
        choices += prior_choices

        if num_sources is None and count == max_count < max_rank:
            messages += (
                f"The count reached the cap, max_sources={max_count}. There may be more sources.",
            )
        problem = replace(problem, observations=observations.copy())
        elbos = tabulate_evidence("num_sources", evidence.elbos, count)
        fit = build_fit(problem, solution, method, solver_config, messages, elbos, choices=choices)
        fit = replace(fit, history=fit.history.merge(evidence.to_dataset()))
        return emit_warnings(fit, *describe_failed_checks(fit))


def _fit_count(
    table: Table,
    request: SurveyRequest,
    prior: PriorOption,
    num_sources: int | None,
    max_count: int,
    solver_config: SolverConfig,
) -> tuple[SeparationFitter, CountEvidence]:
    """Make the automatic choices, and fit `num_sources` sources or the best count."""
    survey = survey_table(table, request, max_count, solver_config)
    table, messages = resolve_sign(survey.table, may_change_prior=prior == "auto")
    fitter = SeparationFitter(table, max_count, solver_config)
    fitter.messages += messages
    scan, survey_choices = survey.scan, survey.choices
    # The relaxation holds several copies of the data.
    del survey
    evidence = fitter.fit_source_count(scan, request, num_sources)
    choices = evidence.choices + fitter.noise_choices + survey_choices
    return fitter, replace(evidence, choices=choices)


def _resolve_max_count(
    num_sources: int | None, max_sources: int | None, max_rank: int, constraints: Constraints
) -> int:
    """Validate `num_sources` and `max_sources`, and return the largest count to fit."""
    min_count = constraints.min_sources
    if max_sources is not None:
        max_sources = validate_integer(
            "max_sources", max_sources, max(min_count, 1), LIMITS.max_sources
        )
    if num_sources is None:
        return max(min(max_sources or LIMITS.default_max_sources, max_rank), min_count)
    count = validate_integer(
        "num_sources", num_sources, min_count, max_sources or LIMITS.max_sources
    )
    constraints.validate_closure(count)
    return count


def separate_many(tables: Iterable[Any], **options: Any) -> list[Fit]:
    """Run `separate` on each table, in threads. Small tables of similar shape compile once.

    Args:
        tables: The data sets, each as `separate` takes `y`.
        **options: The keyword arguments of `separate`, which apply to every table.

    Returns:
        One fit for each table, in order.

    Raises:
        ValueError: `separate` rejects a table. The message starts with that table's index.
    """
    table_list = list(tables)

    def separate_table(index: int) -> Fit:
        try:
            return separate(table_list[index], **options)
        except ValueError as error:
            raise ValueError(f"tables[{index}]: {error}") from error

    if not table_list:
        return []
    # The first fit runs alone, so that the threads share its compilation.
    with show_progress(options.get("progress")), ThreadPoolExecutor(os.cpu_count()) as pool:
        first_fit = separate_table(0)
        indices = range(1, len(table_list))
        # Each thread's copy of the context holds the progress line.
        runners = [partial(copy_context().run, separate_table, index) for index in indices]
        return [first_fit, *pool.map(lambda run_fit: run_fit(), runners)]


def fit_each_count(
    y: Any,
    counts: Sequence[int],
    num_restarts: int,
    *,
    channel_axis: int | str = 0,
    method: str = "ensemble",
    seed: int = 0,
    max_sweeps: int = MAX_SWEEPS,
    progress: bool | None = None,
    max_sources: int | None = None,
    known_sources: Any = None,
    known_mixing: Any = None,
    sum_to_one: bool = False,
    **model: Any,
) -> list[tuple[Fit, list[float]]]:
    """Fit every number of sources in `counts`, for `compare`.

    The count is first inferred as in `separate`. All fits then share its tolerance, background and
    noise weights, so that their ELBOs are comparable, and hold its `count_probability`.

    Args:
        y, channel_axis, method, seed, max_sweeps, progress: As for `separate`.
        counts: The numbers of sources.
        num_restarts: The number of random initializations at each count.
        max_sources, known_sources, known_mixing, sum_to_one: As for `separate`.
        **model: The arguments of `separate` that `build_table` takes.

    Returns:
        For each count, its fit and the nats by which each restart ended below the best ELBO.

    Raises:
        ValueError: The data or an option is invalid.
    """
    observations = validate_mixtures(y, channel_axis).copy()
    table, request, messages = build_table(observations, **model)
    grid, prior = observations.values.shape[1:], model.get("prior", "auto")
    constraints = validate_constraints(table, grid, known_sources, known_mixing, sum_to_one)
    max_rank = min(table.y.shape)
    counts = [_resolve_max_count(count, max_sources, max_rank, constraints) for count in counts]
    max_count = _resolve_max_count(None, max_sources, max_rank, constraints)
    max_count = max(max_count, min(max(counts), max_rank))
    request = request._replace(min_count=constraints.min_sources)
    with create_solver_config(method, seed, max_sweeps, progress) as solver_config:
        fitter, evidence = _fit_count(table, request, prior, None, max_count, solver_config)
        search = SourceCountSearch(fitter.table, max(max_count, *counts), solver_config)
        messages += fitter.messages
        fits = []
        for result, gaps in search.fit_each_count(counts, num_restarts, fitter.result):
            trial = SeparationFitter(fitter.table, search.full_solver.max_sources, solver_config)
            trial.solver, trial.result = search.full_solver, result
            trial.count_departures(evidence)
            if constraints.min_sources:
                trial.apply_constraints(constraints)
            problem, solution = trial.build_solution(observations)
            fit = build_fit(
                problem,
                solution,
                method,
                solver_config,
                messages + trial.messages,
                choices=evidence.choices,
            )
            fits.append((replace(fit, history=fit.history.merge(evidence.to_dataset())), gaps))
        return fits
