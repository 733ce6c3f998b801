"""The stages of a fit of a user's program: recognition, candidate starts, SVI, and the means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ppfusion import pipeline
from ppfusion.custom.estimates import Estimate
from ppfusion.custom.guide import build_guide, reset_estimates
from ppfusion.custom.initialization import estimate_sites, fit_similar_model
from ppfusion.custom.means import estimate_means
from ppfusion.custom.probe import Probe
from ppfusion.custom.problem import CustomProblem
from ppfusion.custom.recognition import find_equivalent, fit_equivalent, translate_fit
from ppfusion.custom.scalar_sites import find_noise_site
from ppfusion.custom.sites import get_latent_values, perturb_site
from ppfusion.custom.structure import Structure, find_structure
from ppfusion.custom.user_guide import bind_guide, is_autoguide_class
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.elbo import Values, compute_log_densities, trace_at
from ppfusion.inference.solution import Solution
from ppfusion.inference.svi import GRADIENT_MESSAGE, Iterate, SVIRunner, get_program_cache
from ppfusion.results.fit import Fit


class InitialGuide(NamedTuple):
    """A candidate start of SVI."""

    guide: Posterior
    held_sites: tuple[str, ...] = ()
    """These keep their factors until the other sites have adapted to them."""


@dataclass
class ProgramFitter:
    """The state of one fit."""

    problem: CustomProblem
    probe: Probe
    solver_config: SolverConfig
    stock_fit: Fit | None = None

    @cached_property
    def structure(self) -> Structure | None:
        """The stock structure that the program resembles."""
        return find_structure(self.probe)

    @property
    def input_values(self) -> Sites:
        """The initial value of each latent and `numpyro.param` site."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        names = self.problem.preprocessing.input_sites
        return {name: np.asarray(self.probe.trace[name]["value"], dtype) for name in names}

    @cached_property
    def program_cache(self) -> dict[Any, Any]:
        """The program's compiled functions, which later fits to the same data share."""
        return get_program_cache(self.probe.program, self.input_values)

    def validate_gradients(self) -> None:
        """Raise ValueError if a site's gradient is NaN both at and near the prior's median."""
        program, trace = self.probe.program, self.probe.trace

        def compute_log_joint(values: Values) -> Any:
            return sum(compute_log_densities(trace_at(program, values)).values())

        compute_gradients = self.program_cache.setdefault(
            "gradients", jax.jit(jax.grad(compute_log_joint))
        )
        values = self.input_values
        gradients = compute_gradients(values)
        if names := [name for name in values if np.isnan(gradients[name]).any()]:
            gradients = compute_gradients({name: perturb_site(trace[name]) for name in values})
            if names := [name for name in names if np.isnan(gradients[name]).any()]:
                raise ValueError(GRADIENT_MESSAGE.format(names[0]))

    def fit_recognized_model(self) -> Solution | None:
        """Return the solution of the fast method, or None if the program is no stock model."""
        if self.structure is None:
            return None
        equivalent = find_equivalent(self.probe, self.structure)
        if equivalent is None:
            return None
        self.stock_fit = fit_equivalent(self.probe, equivalent, self.solver_config)
        if self.stock_fit is None:
            return None
        solution = translate_fit(self.probe, equivalent, self.stock_fit)
        if solution is None:
            return None
        # The prediction is linear in each site, so it has its mean at the sites' means.
        means: dict[str, Any] = self.problem.evaluate_trace(self.probe.trace_at(solution.means))
        derived_names = [
            name for name in self.problem.preprocessing.reported_sites if name not in solution.means
        ]
        if derived_names:
            runner = self._create_runner(solution.posterior)
            sampled_means = self._estimate_means(solution.posterior, runner)
            means |= {name: sampled_means[name] for name in derived_names}
        return solution._replace(
            means={k: np.asarray(v) for k, v in means.items()} | solution.means
        )

    def _list_linear_sites(self) -> list[str]:
        """Return the array sites whose likelihood is nearly Gaussian."""
        if not self.probe.is_searchable:
            return []
        names = [
            name for name, value in get_latent_values(self.probe.trace).items() if value.size > 1
        ]
        role_sites = []
        if self.structure and self.structure.is_direct:
            role_sites = [mapping.site for mapping in self.structure.mappings.values()]
        return [name for name in names if name in role_sites or self.probe.is_linear_in(name)]

    def list_starts(self, initial: Mapping[str, Estimate] | None) -> list[InitialGuide]:
        """Return the start at the `initial` estimates, or else the candidate starts."""
        trace, structure = self.probe.trace, self.structure
        linear_sites = self._list_linear_sites()
        if initial is not None:
            guide = build_guide(trace, initial, linear_sites)
            is_complete = all(name in initial for name, _ in guide.sites)
            return [InitialGuide(guide, () if is_complete else tuple(initial))]
        estimates = {}
        if structure is not None:
            stock_fit = self.stock_fit or fit_similar_model(
                self.probe, structure, self.solver_config
            )
            estimates = (
                {} if stock_fit is None else estimate_sites(self.probe, structure, stock_fit)
            )
        median_start = InitialGuide(
            build_guide(trace, reset_estimates(trace, estimates), linear_sites)
        )
        if structure is None or not estimates:
            return [median_start]
        held_sites = tuple(
            mapping.site
            for role, mapping in structure.mappings.items()
            if mapping.site in estimates and role != "background"
            if structure.is_direct or role != "sources"
        )
        if not structure.is_direct and (noise_site := find_noise_site(self.probe)) in estimates:
            # Otherwise the noise would explain the data before the unknown sources do.
            held_sites += (str(noise_site),)
        return [InitialGuide(build_guide(trace, estimates, linear_sites), held_sites), median_start]

    def _create_runner(self, guide: Posterior) -> SVIRunner:
        gain = pipeline.CONFIG.svi_tolerance * self.problem.observations.num_observed
        return SVIRunner(self.probe.program, guide, self.solver_config, gain, self.program_cache)

    def _select_start(
        self, runner: SVIRunner, starts: list[InitialGuide], needs_warmup: bool
    ) -> Iterate:
        """Return the best of `starts`. Only a single one may go without a warm-up."""
        scores = [runner.score_params(start.guide.params) for start in starts]
        valid = [pair for pair in zip(starts, scores) if np.isfinite(pair[1].elbo)]
        if not valid:
            runner.validate_start(starts[-1].guide.params)
        if valid[0][0] is starts[0] and self.structure and self.structure.is_exact:
            valid = valid[:1]
        results: list[tuple[Iterate, list[float]]] = []
        for start, iterate in valid:
            runner.trace = [iterate.elbo]
            iterate = runner.adapt_sites(iterate, start.held_sites)
            if needs_warmup or len(valid) > 1:
                iterate = runner.run_warmup(iterate, results[0][0].elbo if results else -np.inf)
            results.append((iterate, runner.trace))
        iterate, runner.trace = max(results, key=lambda result: result[0].elbo)
        return iterate

    def _estimate_means(self, posterior: Posterior, runner: SVIRunner) -> Sites:
        value_count = sum(np.size(site["value"]) for site in self.probe.trace.values())
        data_sites = self.problem.preprocessing.data_sites
        return estimate_means(
            self.problem.evaluate_sites, posterior, value_count, runner, data_sites
        )

    def _finish_svi(self, runner: SVIRunner, iterate: Iterate, optimizer: Any) -> Solution:
        if optimizer is None:
            best, converged = runner.maximize_elbo(iterate)
        else:
            best, converged = runner.run_optimizer(optimizer, iterate)
        solution = runner.build_solution(best.params, converged)
        params = {k: v for k, v in solution.posterior.params.items() if k in self.probe.trace}
        means = self._estimate_means(solution.posterior, runner)
        observed = {
            k: np.asarray(site["value"])
            for k, site in self.probe.trace.items()
            if k in means and site.get("is_observed")
        }
        return solution._replace(means=means | params | observed)

    def run_svi(
        self, initial: Mapping[str, Estimate] | None, guide: Any, optimizer: Any
    ) -> Solution:
        """Return the solution of SVI. `guide` and `optimizer` are the user's, or None."""
        self.validate_gradients()
        means: Sites = {}
        if guide is None or is_autoguide_class(guide):
            starts = self.list_starts(initial)
            runner = self._create_runner(starts[0].guide)
            iterate = self._select_start(runner, starts, optimizer is None or guide is not None)
            if guide is None:
                return self._finish_svi(runner, iterate, optimizer)
            # An autoguide's own initialization often finds a poor optimum, so it starts from ours.
            means = self._finish_svi(runner, iterate, None).means
        elif initial is not None:
            means = {name: estimate.mean for name, estimate in initial.items()}
        runner = self._create_runner(bind_guide(guide, self.probe.program, self.probe.trace, means))
        runner.validate_start(runner.template.params)
        iterate = runner.score_params(runner.template.params)
        if optimizer is None:
            iterate = runner.run_warmup(iterate)
        return self._finish_svi(runner, iterate, optimizer)
