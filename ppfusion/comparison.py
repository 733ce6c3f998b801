"""`compare`: one fit for each value of an option, or for each program, ranked by evidence."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import xarray as xr
from scipy.special import softmax

from ppfusion import models
from ppfusion.custom import fit as fit_program
from ppfusion.held_out import compute_held_out_densities
from ppfusion.nuts_options import accept_nuts_options
from ppfusion.pipeline import suppress_fit_warnings
from ppfusion.progress import show_progress
from ppfusion.results.fit import Fit, FitWarning
from ppfusion.separation.api import fit_each_count
from ppfusion.validation import validate_integer

# These options hold one value for each channel or cell, so a list is not a set of alternatives.
PER_CHANNEL_OPTIONS = {"exposure_times", "sample_rates", "kernel", "known_sources", "known_mixing"}

type FitFunction = partial[Fit]
"""`fit` with a program and its options bound. It takes the data and `seed`."""


@dataclass(frozen=True)
class ComparisonConfig:
    """Tuned values of `compare`."""

    separation_restart_count: int = 2
    """One for each kind of initialization, besides the starts from the neighbouring counts. The
    other models search over several initializations, so a new seed changes little."""
    max_evidence_error: float = 1.0
    """In nats. A larger standard error makes a probability uncertain by more than a factor of 2."""


CONFIG = ComparisonConfig()


class Candidates(NamedTuple):
    """The alternatives under comparison."""

    option: str
    """The name of the option that varies, or "model"."""
    values: list[Any]
    results: Sequence[tuple[Fit, Sequence[float]]]
    """For each value: the best fit, and how far below its ELBO each restart ended."""
    fit_functions: list[FitFunction]
    """For each value. It is empty if the user passed finished fits."""


@overload
def compare(
    model: Any, y: Any = None, *, return_fits: Literal[False] = False, **options: Any
) -> xr.Dataset: ...


@overload
def compare(
    model: Any, y: Any = None, *, return_fits: Literal[True], **options: Any
) -> tuple[xr.Dataset, dict[Any, Fit]]: ...


def compare(
    model: Any,
    y: Any = None,
    *,
    num_restarts: int | None = None,
    check: bool = False,
    return_fits: bool = False,
    **options: Any,
) -> xr.Dataset | tuple[xr.Dataset, dict[Any, Fit]]:
    """Fit `model` to `y` once for each value of the one option that is a list or a range.

    Args:
        model: A program; or a list or dict of programs, or of fits of one data set.
        y: The data, unless `model` holds fits.
        num_restarts: The number of seeds for each value. It defaults to 2 for the stock
            separation program, and otherwise to 1.
        check: Whether to add the tighter `log_evidence`, from which `probability` then follows,
            and the `held_out` score, each with its standard error.
        return_fits: Whether to return the fits too, in a dict with the table's labels as keys.
        **options: As for `fit`.

    Returns:
        Along that option: `elbo`, its `terms`, the `probability` under a uniform prior,
        `converged`, the ELBO of each restart (`restart_elbo`) and their standard deviation
        (`spread`). The ELBO counts one permutation of the sources; `symmetry` is the log of their
        number, and is not added. `log_evidence` counts them all.

    Raises:
        ValueError: Not exactly one option varies, or the fits describe different data.
    """
    with show_progress(options.get("progress")):
        table, fits = _rank_fits(model, y, num_restarts=num_restarts, check=check, **options)
    for message in table.attrs["warnings"].splitlines():
        warnings.warn(message, FitWarning, stacklevel=2)
    return (table, fits) if return_fits else table


@accept_nuts_options
def _rank_fits(
    model: Any, y: Any = None, num_restarts: int | None = None, check: bool = False, **options: Any
) -> tuple[xr.Dataset, dict[Any, Fit]]:
    """Return the table and the fits of `compare`. The best has that evidence and any warnings."""
    candidates = _fit_candidates(model, y, num_restarts, options)
    fits = [fit for fit, _ in candidates.results]
    if not all(fit.problem.describes_same_data(fits[0].problem) for fit in fits):
        raise ValueError(
            "These fits describe different data, so their bounds cannot be compared. That includes "
            'other windows on them, and the differences that prior="photo" takes.'
        )
    table = _tabulate_candidates(candidates)
    if check:
        table = _add_log_evidence(table, candidates)
    best_index = int(table["probability"].values.argmax())
    best_fit = fits[best_index]

    messages = best_fit.warnings
    if check:
        table = table.assign(_compute_held_out_scores(candidates, y, best_index))
        messages += _describe_check_failures(table, candidates.option, best_index)
    if _is_at_range_edge(candidates, best_index):
        messages += (
            f"The best {candidates.option}, {candidates.values[best_index]}, lies at the edge of "
            "the range; widen it.",
        )
    if best_fit.converged and not table["converged"].all():
        messages += ("Some fits did not converge, so their bounds are too low; raise max_sweeps.",)

    history = best_fit.history
    if "evidence" in history:
        history = history.drop_dims(history["evidence"].dims)
    history = history.assign(evidence=table["elbo"] - best_fit.elbo)
    fits[best_index] = replace(best_fit, history=history, warnings=messages)
    table.attrs["warnings"] = "\n".join(messages)
    return table, dict(zip(table[candidates.option].values.tolist(), fits))


def _fit_candidates(
    model: Any, y: Any, num_restarts: int | None, options: dict[str, Any]
) -> Candidates:
    options = dict(options)
    seed = options.pop("seed", 0)
    is_separation = model is models.separation
    if num_restarts is None:
        num_restarts = CONFIG.separation_restart_count if is_separation else 1
    num_restarts = validate_integer("num_restarts", num_restarts, 1)

    fit_functions: list[FitFunction]
    if isinstance(model, list | tuple | Mapping):
        named_models = _name_models(model)
        option, values = "model", list(named_models)
        if named_models and all(isinstance(item, Fit) for item in named_models.values()):
            return Candidates(option, values, [(fit, [0.0]) for fit in named_models.values()], [])
        fit_functions = [partial(fit_program, item, **options) for item in named_models.values()]
    else:
        option = _find_varied_option(options)
        values = list(options.pop(option))
        fit_functions = [
            partial(fit_program, model, **options, **{option: value}) for value in values
        ]
    if y is None or not fit_functions:
        raise ValueError("compare needs programs and data, or a list of fits.")

    results: Sequence[tuple[Fit, Sequence[float]]]
    if is_separation and option == "num_sources":
        results = fit_each_count(y, values, num_restarts, seed=seed, **options)
    else:
        results = [_run_restarts(function, y, num_restarts, seed) for function in fit_functions]
    return Candidates(option, values, results, fit_functions)


def _name_models(items: Sequence[Any] | Mapping[Any, Any]) -> dict[Any, Any]:
    """Return programs or fits by name. Those in a sequence are named by index and function."""
    if isinstance(items, Mapping):
        return dict(items)
    return {
        f"{index}: {getattr(item, '__name__', getattr(item, 'prior', 'program'))}": item
        for index, item in enumerate(items)
    }


def _find_varied_option(options: dict[str, Any]) -> str:
    """Return the name of the one option that lists alternatives, or raise ValueError."""
    names = [
        name
        for name, value in options.items()
        if (isinstance(value, range | list) and name not in PER_CHANNEL_OPTIONS)
        or (name == "num_sources" and np.ndim(value) == 1)
    ]
    if len(names) != 1:
        raise ValueError(
            "Give several programs, or exactly one option as a list or range to compare over, such "
            f"as num_sources=range(1, 7); got {names or 'none'}."
        )
    values = list(options[names[0]])
    if not values or len(set(map(repr, values))) < len(values):
        raise ValueError(f"{names[0]} must list one or more different values, not {values}.")
    return names[0]


def _run_restarts(
    fit_function: FitFunction, y: Any, num_restarts: int, seed: int
) -> tuple[Fit, list[float]]:
    """Return the best fit over consecutive seeds, and how far below its ELBO each one ended."""
    with suppress_fit_warnings():
        fits = [fit_function(y, seed=seed + restart) for restart in range(num_restarts)]
    best_fit = max(fits, key=lambda fit: fit.elbo)
    return best_fit, [best_fit.elbo - fit.elbo for fit in fits]


def _are_integers(values: list[Any]) -> bool:
    return all(isinstance(value, int | np.integer) for value in values)


def _is_at_range_edge(candidates: Candidates, index: int) -> bool:
    """Return whether the value at `index` ends an integer range that could be extended."""
    values = candidates.values
    if len(values) < 2 or not _are_integers(values):
        return False
    minimum = 0 if candidates.option == "num_sources" else 1
    return bool(values[index] in (min(values), max(values)) and values[index] > minimum)


def _tabulate_candidates(candidates: Candidates) -> xr.Dataset:
    option, values = candidates.option, candidates.values
    fits = [fit for fit, _ in candidates.results]
    elbos = np.array([fit.elbo for fit in fits])
    num_restarts = max(len(gaps) for _, gaps in candidates.results)
    elbo_gaps = np.array([np.resize(gaps, num_restarts) for _, gaps in candidates.results])
    odds, basis = np.exp(elbos - elbos.max()), "the ELBO"
    if option == "num_sources" and "count_probability" in fits[0].history:
        # These allow for the unknown tolerance. The ELBO only ranks counts that have none.
        probability = fits[0].history["count_probability"].reindex(count=values, fill_value=0)
        odds = probability.values + np.finfo(float).tiny * odds
        basis = "the ELBO, averaged over the unknown model_error"
    terms = xr.concat([fit.history["terms"] for fit in fits], option, join="outer", fill_value=0)
    return xr.Dataset(
        {
            "elbo": (option, elbos),
            "elbo_error": (option, [fit.elbo_error for fit in fits]),
            "probability": (option, odds / odds.sum(), {"basis": basis}),
            "spread": (option, elbo_gaps.std(1)),
            "symmetry": (option, [math.lgamma(fit.num_sources + 1) for fit in fits]),
            "converged": (option, [fit.converged for fit in fits]),
            "terms": terms,
            "restart_elbo": ((option, "restart"), elbos[:, None] - elbo_gaps),
        },
        {option: values if _are_integers(values) else list(map(str, values))},
    )


def _has_tolerance(candidates: Candidates) -> bool:
    """Return whether the counts share a `model_error`, over which their probabilities average."""
    fit = candidates.results[0][0]
    is_averaged = candidates.option == "num_sources" and "count_probability" in fit.history
    return is_averaged and fit.problem.noise_model.model_error > 0


def _add_log_evidence(table: xr.Dataset, candidates: Candidates) -> xr.Dataset:
    """Return `table` with the annealed estimates, and the probabilities that follow from them."""
    option = candidates.option
    estimates, errors = np.array([fit.log_evidence() for fit, _ in candidates.results]).T
    table = table.assign(log_evidence=(option, estimates), log_evidence_error=(option, errors))
    if _has_tolerance(candidates):
        return table
    return table.assign(probability=(option, softmax(estimates), {"basis": "the log evidence"}))


def _compute_held_out_scores(
    candidates: Candidates, y: Any, best_index: int
) -> dict[str, tuple[str, np.ndarray]]:
    """Return `held_out` and its error, if all candidates can be refitted without the same cells."""
    rows = [
        compute_held_out_densities(fit_function, y, fit.part)
        for fit_function, (fit, _) in zip(candidates.fit_functions, candidates.results)
    ]
    if len({len(row) for row in rows}) != 1 or not rows[0].size:
        return {}
    densities = np.array(rows)
    with np.errstate(invalid="ignore"):  # A cell may be impossible under one candidate.
        errors = (densities - densities[best_index]).std(1) * np.sqrt(densities.shape[1])
    return {
        "held_out": (candidates.option, densities.sum(1)),
        "held_out_error": (candidates.option, errors),
    }


def _describe_check_failures(table: xr.Dataset, option: str, best_index: int) -> tuple[str, ...]:
    """Return warnings of an imprecise ranking, and of a held-out score that contradicts it."""
    messages = []
    labels = table[option].values
    estimates, errors = table["log_evidence"].values, table["log_evidence_error"].values
    margins = 3 * np.hypot(errors, errors[best_index])
    is_close = np.abs(estimates - estimates[best_index]) < margins
    if is_close.sum() > 1 and errors[is_close].max() > CONFIG.max_evidence_error:
        messages.append(
            f"log_evidence has a standard error of {errors[is_close].max():.1f} nats, too large to "
            f"rank {labels[is_close].tolist()}. Call log_evidence(num_steps=...) on those fits."
        )
    if "held_out" in table:
        scores = table["held_out"].values
        index = scores.argmax()
        if scores[index] - scores[best_index] > 2 * table["held_out_error"].values[index] + 1:
            messages.append(f"The evidence disagrees with held_out, which prefers {labels[index]}.")
    return tuple(messages)
