"""The automatic choices that precede the search for sources: noise, drift and background.

The Gaussian relaxation fits the noise and proposes the rest. A proposal is kept if it raises the
ELBO of the program itself.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppfusion.choices import Choice
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.model_selection import MarginConfig
from ppfusion.noise import InstrumentNoise
from ppfusion.pixel_selection import select_pixels
from ppfusion.separation import low_rank
from ppfusion.separation.background import Basis, project_onto_basis, propose_background
from ppfusion.separation.config import LIMITS
from ppfusion.separation.drift import estimate_drift, remove_drift
from ppfusion.separation.initialization import estimate_offset
from ppfusion.separation.low_rank import LowRankFit, Matrix
from ppfusion.separation.order_search import SourceCountSearch
from ppfusion.separation.table import Table
from ppfusion.separation.tolerance import ToleranceScan


@dataclass(frozen=True)
class SurveyConfig:
    """Limits on the data that the relaxation sees."""

    sample_cell_count: int = 2**17
    """The noise terms are chosen on this many cells, in a few seconds at most."""
    min_sample_length: int = 512
    """The sampled axis keeps this many entries, so that weak components remain visible."""
    extreme_count: int = 32
    """The sample includes this many channels or pixels with the largest values, such as spikes."""
    max_cell_count: int = 2**22
    """A larger table with uniform noise is surveyed on the sample alone, to bound the memory.
    One with uneven noise has its weights refitted only once."""
    negligible_step: float = 0.35
    """A step below this fraction of the noise adds under 1% to its variance."""


CONFIG = SurveyConfig()


class SurveyRequest(NamedTuple):
    """What the user left to be chosen."""

    model_error: float | None = None
    """None if it is automatic."""
    seeks_background: bool = False
    smooth_basis: Basis | None = None
    """The span of a smooth background, or None if only a flat one is a candidate."""
    seeks_drift: bool = False
    min_count: int = 0
    """The number of sources that the user's arguments imply."""
    is_scene: bool = False

    def select_model_error(self, scan: ToleranceScan) -> float:
        """Return the user's `model_error`, or the one for the best count or `min_count`."""
        if self.model_error is not None:
            return self.model_error
        return scan.to_model_error(scan.select_level(max(scan.best_count, self.min_count)))


@dataclass(frozen=True)
class Survey:
    """A table with its noise fitted, and the relaxation of its data."""

    table: Table
    y: Matrix
    """The data of unit scale that `fit` describes: all of `table`, or a sample."""
    fit: LowRankFit
    scan: ToleranceScan
    choices: tuple[Choice, ...] = ()


def survey_table(
    table: Table, request: SurveyRequest, max_sources: int, solver_config: SolverConfig
) -> Survey:
    """Return `table` with the noise, drift and background that the ELBO prefers."""
    max_rank = max(max_sources, LIMITS.default_max_sources) + 1
    survey = _fit_noise(table, max_rank)
    if request.is_scene:
        survey = replace(survey, scan=survey.scan.allow_variation())
    if survey.y.shape != table.y.shape:
        offset = estimate_offset(np.nan_to_num(survey.y)) if request.seeks_background else 0.0
        if not offset:
            return survey
        ones = np.ones((1, table.y.shape[1]))
        table = replace(survey.table, basis=ones, baseline=np.array([[offset]]))
        choice = Choice("background", "one offset", "none", None, "baseline")
        return replace(survey, table=table, choices=(choice,))

    def select_better(current: Survey, proposal: Survey, subject: str, value: str) -> Survey:
        gain = _compute_gain(current, proposal, request, max_sources, solver_config)
        argument = "drift" if subject == "drift" else "baseline"
        if gain > MarginConfig().min_margin:
            winner, choice = proposal, Choice(subject, value, "none", gain, argument)
        else:
            winner, choice = current, Choice(subject, "none", value, -gain, argument)
        return replace(winner, choices=(*current.choices, choice))

    if request.seeks_drift and (proposal := _propose_drift(survey, table, request, max_rank)):
        survey = select_better(survey, proposal, "drift", "a shift for each channel")
    if request.seeks_background:
        level = survey.scan.to_level(request.select_model_error(survey.scan))
        background = propose_background(
            survey.y,
            survey.fit,
            level,
            request.smooth_basis,
            request.min_count,
        )
        if background is not None:
            description, basis, coefficients = background
            table = replace(survey.table, basis=basis, baseline=coefficients)
            proposal = _remove_baseline(replace(survey, table=table), max_rank)
            if survey.table.basis is not None:
                return proposal
            return select_better(survey, proposal, "background", description)
    return survey if survey.table.basis is None else _remove_baseline(survey, max_rank)


def _fit_noise(table: Table, max_rank: int) -> Survey:
    """Fit the relaxation to a sample along the longer axis, and then extend it to the table."""
    axis = int(np.argmax(table.y.shape))
    length = table.y.shape[axis]
    count = max(CONFIG.sample_cell_count * length // table.y.size, CONFIG.min_sample_length)
    model = table.noise_model
    if length <= 1.5 * count:
        y = table.standardize_data().astype(float)
        fit = low_rank.fit_low_rank(y, model, max_rank)
    else:
        priority = np.random.default_rng(0).random(int(length))
        magnitudes = np.fmax(np.fmax.reduce(table.y, 1 - axis), 0).astype(float)
        magnitudes = np.fmax(magnitudes, -np.fmin.reduce(table.y, 1 - axis).astype(float))
        indices = select_pixels(priority, magnitudes, count, CONFIG.extreme_count / count)

        def take_sample(values: np.ndarray) -> np.ndarray:
            return values.take(indices, axis) if values.shape[axis] > 1 else values

        y = replace(table, y=take_sample(table.y)).standardize_data().astype(float)
        fit = low_rank.fit_low_rank(y, model.map_arrays(take_sample), max_rank)
        fitted = fit.noise_model
        if isinstance(fitted, InstrumentNoise):
            is_negligible = fitted.step * fit.precision**0.5 < CONFIG.negligible_step
            step = 0.0 if is_negligible else fitted.step
            model = replace(fitted, step=step, state=None, scale=model.scale).hold_terms()
        is_uniform = fitted.weights is None and not getattr(model, "step", 0)
        if table.y.size > CONFIG.max_cell_count and (is_uniform or not model.learns_weights):
            scan = ToleranceScan.from_fit(y, fit, max_rank)
            # The whole table resolves each component better than the sample does.
            edges = [low_rank.compute_noise_edge(shape) for shape in (y.shape, table.y.shape)]
            gain = (length / count) ** 0.5 * edges[0] / edges[1]
            scan = replace(scan, levels=gain * scan.levels)
            return Survey(replace(table, noise_model=model), y, fit, scan)
        y = table.standardize_data()
        fit = low_rank.extend_fit(y, fit, model, axis, max_rank)
    table = replace(table, noise_model=fit.noise_model.hold_terms())
    return Survey(table, y, fit, ToleranceScan.from_fit(y, fit, max_rank))


def _propose_drift(
    survey: Survey, table: Table, request: SurveyRequest, max_rank: int
) -> Survey | None:
    """Return the survey of `table` with its drift removed, if that lowers the rank."""
    fit = survey.fit
    precision = low_rank.compute_cell_precision(survey.y, fit)
    estimate = estimate_drift(low_rank.fill_data(survey.y, fit), fit.mean, fit.rank, precision)
    if estimate is None:
        return None
    drift, prediction = estimate
    aligned = remove_drift(survey.y, prediction, drift.mean) * table.scale + table.offset
    proposal = _fit_noise(replace(table, y=aligned, drift=drift), max_rank)
    return proposal if request.min_count <= proposal.fit.rank < fit.rank else None


def _remove_baseline(survey: Survey, max_rank: int) -> Survey:
    """Return `survey` with the scan of what its table's baseline leaves for the sources."""
    table, fit = survey.table, survey.fit
    assert table.basis is not None and table.baseline is not None
    baseline: Any = table.evaluate_baseline()
    if table.baseline.shape[1] > 1:
        _, scales = low_rank.compute_whitening(fit.noise_model.weights)
        baseline = project_onto_basis(low_rank.fill_data(survey.y, fit), table.basis, scales)
    y = survey.y - baseline
    fit = low_rank.refit_factors(y, fit, fit.mean - baseline)
    return replace(survey, y=y, fit=fit, scan=ToleranceScan.from_fit(y, fit, max_rank))


def _compute_gain(
    current: Survey,
    proposal: Survey,
    request: SurveyRequest,
    max_sources: int,
    solver_config: SolverConfig,
) -> float:
    """Return the nats by which `proposal` raises the program's ELBO, at the lower tolerance."""
    model_error = min(request.select_model_error(survey.scan) for survey in (current, proposal))
    elbos = []
    for survey in (current, proposal):
        count = survey.scan.count_at(survey.scan.to_level(model_error))
        table = survey.table.with_model_error(model_error)
        search = SourceCountSearch(table, max(max_sources, count), solver_config)
        elbos.append(search.estimate_elbo(count))
    return elbos[1] - elbos[0]
