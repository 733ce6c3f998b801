"""The stages of a separation: the count and the noise, and then constraints."""

from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Int

from ppfusion.choices import Choice
from ppfusion.inference.coordinate_ascent import OptimizationResult, SolverConfig
from ppfusion.inference.factorization import Factors
from ppfusion.inference.model_selection import MarginConfig
from ppfusion.inference.solution import Solution
from ppfusion.noise import InstrumentNoise, NoiseModel
from ppfusion.operators import unflatten_grid
from ppfusion.preprocessing.observations import Observations
from ppfusion.separation.config import (
    LIMITS,
    ConstraintConfig,
    SeparationOptions,
    SeparationPreprocessing,
)
from ppfusion.separation.constraints import Constraints, match_constraints
from ppfusion.separation.counting import CountEvidence, select_count
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.survey import CONFIG as SURVEY_CONFIG
from ppfusion.separation.survey import SurveyRequest
from ppfusion.separation.table import Table
from ppfusion.separation.tolerance import ToleranceScan
from ppfusion.separation.updates import VariationalState

CONFIG = ConstraintConfig()


@dataclass
class SeparationFitter:
    """The mutable state of one fit. Each stage leaves a `solver` and its best `result`."""

    table: Table
    max_sources: int
    solver_config: SolverConfig
    preprocessing: SeparationPreprocessing = field(default_factory=SeparationPreprocessing)
    keeps_source_order: bool = False
    """If False, the sources are sorted by decreasing energy."""
    solver: SeparationSolver = field(init=False)
    result: OptimizationResult = field(init=False)
    departure_count: int = field(default=0, init=False)
    messages: tuple[str, ...] = field(default=(), init=False)
    noise_choices: tuple[Choice, ...] = field(default=(), init=False)

    @property
    def state(self) -> VariationalState:
        """The final state of `result`."""
        state: VariationalState = self.result.last_sweep.state
        return state

    def fit_source_count(
        self, scan: ToleranceScan, request: SurveyRequest, num_sources: int | None
    ) -> CountEvidence:
        """Fit `num_sources` sources or, if that is None, the best count for the surveyed table."""

        def fit_table(table: Table) -> CountEvidence:
            solver, result, evidence = select_count(
                table, scan, request, num_sources, self.max_sources, self.solver_config
            )
            self.refine_noise_weights(solver, result)
            return evidence

        self.noise_choices = self.table.noise_model.choices
        evidence = fit_table(self.table)
        if scan.is_saturated and self._adopt_shot_noise():
            evidence = fit_table(self.table)
        self.count_departures(evidence)
        return evidence

    def _adopt_shot_noise(self) -> bool:
        """Replace automatic noise levels by shot noise, and return True, if that raises the ELBO.

        With a source for each channel, the relaxation has no residual to show the form of the
        noise. The program has one, since its priors shrink the sources.
        """
        model = self.table.noise_model
        if not (isinstance(model, InstrumentNoise) and model.candidates):
            return False
        if not {*model.terms} - {"shot"}:
            return False
        shot_model = replace(model, terms=("shot",), state=None, candidates=(), gains=())
        trial, table = copy(self), replace(self.table, noise_model=shot_model)
        trial.refine_noise_weights(
            SeparationSolver(table, self.max_sources, self.solver_config), self.result
        )
        gain = trial.solver.compute_program_elbo(trial.result)
        gain -= self.solver.compute_program_elbo(self.result)
        if gain < MarginConfig().min_margin:
            return False
        self.table = trial.table
        self.noise_choices = (Choice("noise", "shot noise", model.description, gain, "noise"),)
        return True

    def count_departures(self, evidence: CountEvidence) -> None:
        """Set the number of components above the noise that `model_error` tolerates."""
        count = len(evidence.scan.levels) - int(self.state.num_sources)
        if evidence.model_error and count > 0:
            self.departure_count = min(count, LIMITS.max_departures)

    def refine_noise_weights(self, solver: SeparationSolver, result: OptimizationResult) -> None:
        """Adopt `result`, then alternate sweeps with updates of any learned noise weights."""
        self.solver = solver
        self.result = result
        self.table = solver.table
        if not self.table.noise_model.learns_weights:
            return
        is_large = self.table.y.size > SURVEY_CONFIG.max_cell_count
        for _ in range(1 if is_large else self.table.noise_model.max_updates):
            noise_model = self.solver.update_noise_model(self.result)
            has_converged = noise_model.has_converged(self.table.noise_model)
            if has_converged and noise_model.precision is None:
                return
            self.table = replace(self.table, noise_model=noise_model)
            self.solver = SeparationSolver(self.table, self.max_sources, self.solver_config)
            state = self.state
            if noise_model.precision is not None:
                log_precision = np.log(noise_model.precision, dtype=np.float32)
                state = state._replace(log_noise_precision=log_precision)
            self.result = self.solver.maximize_elbo(state)
            # A model that refits the precision holds ELBO terms, which must be of this prediction.
            if has_converged:
                return

    def fit_from_factors(
        self,
        table: Table,
        factors: Factors,
        template: VariationalState | None = None,
        rescale: bool = True,
    ) -> None:
        """Fit `table` from the state that `SeparationSolver.create_state` makes of the rest."""
        solver = SeparationSolver(table, self.max_sources, self.solver_config)
        result = solver.maximize_elbo(solver.create_state(factors, template, rescale))
        self.refine_noise_weights(solver, result)

    def apply_constraints(self, constraints: Constraints) -> None:
        """Refit under `constraints`, or raise ValueError if they contradict the data."""
        free_residual = self._compute_rms_residual()
        factors = self.solver.extract_factors(self.state)
        table, factors, gains = match_constraints(self.table, factors, constraints)
        self.preprocessing = SeparationPreprocessing(mixing_gains=gains)
        self.keeps_source_order = True
        self.fit_from_factors(table, factors, self.state, rescale=False)
        residual = self._compute_rms_residual()
        if residual > CONFIG.warning_residual_ratio * free_residual:
            message = (
                f"Applying {constraints.argument_names} raises the residual from "
                f"{free_residual:.1%} to {residual:.1%} of the data."
            )
            if residual > CONFIG.max_residual:
                raise ValueError(f"The constraints contradict the data. {message}")
            self.messages += (message,)

    def _compute_rms_residual(self) -> float:
        return float(np.sqrt(np.mean(self.solver.compute_residual(self.state) ** 2)))

    def _compute_noise_fraction(self) -> float:
        """Return the share of the fitted noise level that is not the floor, `model_error`."""
        _, rate = self.result.last_sweep.factors.noise_precision
        floor_rate = self.table.y.size * self.table.noise_model.model_error**2 / 2
        return float(np.sqrt(1 - floor_rate / float(rate)))

    def build_solution(self, observations: Observations) -> tuple[SeparationProblem, Solution]:
        """Return the program's options and its solution, on the grid of `observations`."""
        table, state = self.table, self.state
        grid = observations.values.shape[1:]
        order = np.arange(state.num_sources)
        if not self.keeps_source_order:
            source_energy = np.einsum("bkp,bkp->k", state.sources, state.sources)
            energy = source_energy * (state.mixing**2).sum(1)
            order = np.argsort(-energy[order], kind="stable")
        solution = self.solver.build_solution(self.result, grid, order)
        noise_model = table.noise_model.map_arrays(lambda values: unflatten_grid(values, grid))
        solution = table.complete_solution(solution, grid)

        preprocessing = replace(
            self.preprocessing,
            scale=table.scale,
            offset=table.offset,
            noise_fraction=self._compute_noise_fraction(),
            departure_count=self.departure_count,
        )
        if preprocessing.mixing_gains is not None:
            preprocessing = replace(preprocessing, mixing_gains=preprocessing.mixing_gains[order])
        options = self._build_options(noise_model, grid, order)
        return SeparationProblem(observations, options, preprocessing), solution

    def _build_options(
        self, noise_model: NoiseModel, grid: tuple[int, ...], order: Int[np.ndarray, " source"]
    ) -> SeparationOptions:
        table = self.table
        known_sources = known_mixing = closure = None
        if table.known_sources is not None:
            known_sources = unflatten_grid(table.known_sources[order], grid)
        if table.known_mixing is not None:
            known_mixing = table.known_mixing[order].T.astype(np.float32)
        if table.closure is not None:
            closure = table.closure.astype(np.float32)
        return SeparationOptions(
            num_sources=len(order),
            prior=table.source_prior,
            mixing_prior=table.mixing_prior,
            noise=noise_model.to_option(),
            model_error=noise_model.model_error,
            noise_scale=noise_model.scale,
            known_sources=known_sources,
            known_mixing=known_mixing,
            closure=closure,
            basis=unflatten_grid(table.basis, grid),
            shared_baseline=table.baseline is not None and table.baseline.shape[1] == 1,
            drift=table.drift is not None,
        )
