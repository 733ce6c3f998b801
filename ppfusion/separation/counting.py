"""The one path from a table to its count, which `separate` and `compare` share."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import special

from ppfusion.choices import Choice
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.separation.order_search import SourceCountSearch
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.survey import SurveyRequest
from ppfusion.separation.table import Table
from ppfusion.separation.tolerance import ToleranceScan


@dataclass(frozen=True)
class CountingConfig:
    """Settings of the match between the relaxation's tolerances and the program's."""

    level_step: float = 1.5
    """The program's priors move each component's threshold, usually by less than this factor."""


CONFIG = CountingConfig()


@dataclass(frozen=True)
class CountEvidence:
    """Why a count was chosen."""

    count: int
    elbos: dict[int, float]
    """The best ELBO at each count that was fitted, at `model_error`."""
    probabilities: Float[np.ndarray, " count"]
    """From count 0 up, averaged over the tolerance."""
    shares: Float[np.ndarray, " count"]
    """The fraction of the range of tolerances in which each count wins."""
    scan: ToleranceScan
    model_error: float
    choices: tuple[Choice, ...]

    def to_dataset(self) -> xr.Dataset:
        """Return the variables of `Fit.history`. Tolerances are fractions of the data's scale."""
        scan = self.scan
        attrs = {
            "noise": scan.noise_sd,
            "prior_limit": scan.max_level * scan.noise_sd,
            "fitted": scan.to_level(self.model_error) * scan.noise_sd,
            "has_model_error": int(scan.has_model_error),
            "best_count": scan.best_count,
        }
        variables = {
            "count_probability": ("count", self.probabilities),
            "tolerance_share": ("count", self.shares),
            "component_tolerance": ("component", scan.levels * scan.noise_sd, attrs),
        }
        return xr.Dataset(variables, {"count": np.arange(len(self.probabilities))})


def select_count(
    table: Table,
    scan: ToleranceScan,
    request: SurveyRequest,
    num_sources: int | None,
    max_sources: int,
    solver_config: SolverConfig,
) -> tuple[SeparationSolver, OptimizationResult, CountEvidence]:
    """Fit `num_sources` sources or, if that is None, the count with the best ELBO."""
    model_error = request.select_model_error(scan)
    is_automatic = request.model_error is None
    level = scan.to_level(model_error)
    proposed_count = min(scan.count_at(level), max_sources)

    def create_search(floor: float) -> SourceCountSearch:
        return SourceCountSearch(table.with_model_error(floor), max_sources, solver_config)

    search = create_search(model_error)
    if num_sources is not None:
        result = search.fit_fixed_count(num_sources)
        if proposed_count < num_sources - 1 and not model_error:
            search.run_restarts(proposed_count)
    elif not (is_automatic and model_error):
        result = search.infer_count(proposed_count, request.min_count)
    else:
        count = search.search_near(proposed_count)
        if count != proposed_count:
            step = CONFIG.level_step ** np.sign(count - proposed_count)
            other_error = scan.to_model_error(level * step)
            other_search = create_search(other_error)
            if other_search.search_near(proposed_count) == proposed_count:
                search, model_error, count = other_search, other_error, proposed_count
        # A further source that wins at both tolerances does not owe its gain to the residual. It
        # describes a dependence between the sources, which their prior lacks.
        count = max(min(count, proposed_count), min(request.min_count, proposed_count))
        result = search.extend_to_full_table(count)

    count, elbos = int(result.last_sweep.state.num_sources), search.elbo_by_count
    exact_probability = scan.exact_probability if is_automatic else 1.0
    shares = np.pad(scan.compute_shares(), (0, max(max(elbos) - len(scan.levels), 0)))
    if num_sources is None and is_automatic and scan.has_model_error and count < max_sources:
        # The program's ELBO decides the range in which it was evaluated.
        share, shares[scan.best_count] = shares[scan.best_count], 0
        shares[count] += share
    probabilities = (1 - exact_probability) * shares
    counts = np.array(list(elbos))
    scores = np.array(list(elbos.values())) - search.margin * counts
    probabilities[counts] += exact_probability * special.softmax(scores)

    choices = []
    if num_sources is None and len(elbos) > 1:
        others = [other for other in range(len(probabilities)) if other != count]
        runner_up = max(others, key=lambda other: (probabilities[other], elbos.get(other, -np.inf)))
        margin = elbos[count] - elbos[runner_up] if runner_up in elbos else None
        choices.append(Choice("count", str(count), str(runner_up), margin, "num_sources"))
    if is_automatic and model_error:
        choices.append(Choice("model error", f"{model_error:.2%}", "none", None, "model_error"))
    evidence = CountEvidence(count, elbos, probabilities, shares, scan, model_error, tuple(choices))
    return search.full_solver, result, evidence
