"""`SeparationProblem`: the separation program bound to its data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from jaxtyping import Float

from ppfusion import models, priors
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.alignment import align_source_scales
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.forward import compute_prediction
from ppfusion.joint_priors import Abundance, JointPrior
from ppfusion.noise import InstrumentNoise, KnownNoise, NoiseModel, create_noise_model
from ppfusion.operators import flatten_grid
from ppfusion.preprocessing.observations import Observations
from ppfusion.preprocessing.subsampling import select_central_window
from ppfusion.results.checks import Check
from ppfusion.results.problem import Problem, Variables
from ppfusion.separation import diagnostics, outputs
from ppfusion.separation.conditional import ConditionalData
from ppfusion.separation.config import SeparationOptions, SeparationPreprocessing, get_entry_prior
from ppfusion.separation.drift import remove_drift
from ppfusion.separation.order_search import SourceCountSearch
from ppfusion.separation.rotation.draws import sample_rotated_factors
from ppfusion.separation.sampling import sample_by_gibbs
from ppfusion.separation.scene.posterior import SceneModel, sample_scene
from ppfusion.separation.table import Table, standardize_values

ESTIMATORS = {
    "smooth": "posterior mean over rotations (Metropolis)",
    "abundance": "maximum marginal likelihood spectra, with posterior mean fractions",
}


@dataclass(frozen=True)
class SeparationProblem(Problem[SeparationOptions, SeparationPreprocessing]):
    """Linear mixtures of sources, as `models.separation` defines them."""

    family_name = "separation"
    title = "Separation"
    noise_check_axes = ("channel", "bin", "signal")
    max_chain_extension = 8
    max_concurrent_cell_count = 2**20  # XLA uses several cores for a larger table.

    @property
    def program(self) -> Callable[..., None]:
        return models.separation

    @property
    def prior_name(self) -> str:
        if self.preprocessing.reports_abundances:
            return "abundance"
        if isinstance(self.options.prior, JointPrior):
            return self.options.prior.name
        return priors.get_prior_name(self.options.prior)

    @property
    def noise_model(self) -> NoiseModel:
        options = self.options
        return create_noise_model(options.noise, options.noise_scale, options.model_error)

    @property
    def has_independent_channel_residuals(self) -> bool:  # type: ignore[override]
        # A material's spectrum varies smoothly from pixel to pixel.
        return not self.preprocessing.reports_abundances

    @property
    def scale(self) -> float:
        return self.preprocessing.scale or self.observations.scale

    @cached_property
    def y(self) -> np.ndarray:
        return standardize_values(self.observations.values, self.scale, self.preprocessing.offset)

    @property
    def has_fast_elbo(self) -> bool:
        return not (self.noise_model.is_discrete or self.options.drift)

    @property
    def outputs_in_data_units(self) -> set[str]:
        spectra = "mixing" if self.preprocessing.reports_abundances else "sources"
        return {spectra, "baseline", "departures", "noise_sd"}

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        return outputs.compute_outputs(self, sites, reference)

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        labelled = super().label_outputs(variables)
        if isinstance(self.options.prior, JointPrior):
            for name in ("sources", "mixing"):
                labelled[name].attrs["estimator"] = ESTIMATORS[self.options.prior.name]
        return labelled

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        prediction = self.to_data_units(self.predict_standardized(sites))
        prediction += self.preprocessing.offset
        return prediction

    def predict_standardized(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        mixing, sources = outputs.constrain_factors(self.options, sites)
        options = self.options.to_kwargs() | {"shape": self.observations.values.shape}
        constrained = sites | {"mixing": mixing, "sources": sources}
        return compute_prediction(self.program, constrained, **options)

    def compute_noise_outputs(self, sites: Sites) -> Variables:
        """Return `noise_sd` without the floor, so that it describes the data."""
        dims, sd = super().compute_noise_outputs(sites)["noise_sd"]
        return {"noise_sd": (dims, sd * self.preprocessing.noise_fraction)}

    def compute_residual_sd(self, sites: Sites, mean: xr.Dataset) -> np.ndarray:
        if self.options.model_error and not self.noise_model.varies_by_cell:
            noise_sd = super().compute_residual_sd(sites, mean)
            return np.asarray(noise_sd / self.preprocessing.noise_fraction)
        return super().compute_residual_sd(sites, mean)

    def get_advice(self, cause: str) -> str:
        options = self.options
        constraints = options.known_sources, options.known_mixing, options.closure
        is_constrained = any(constraint is not None for constraint in constraints)
        is_constrained &= not self.preprocessing.reports_abundances
        return diagnostics.get_advice(cause, options, is_constrained) or super().get_advice(cause)

    def run_model_checks(self, means: Sites, history: xr.Dataset) -> Iterator[Check]:
        is_scene = self.preprocessing.reports_abundances
        yield from diagnostics.check_count(self.options.num_sources, history, is_scene)
        mixing, sources = outputs.constrain_factors(self.options, means)
        may_hold_offset = self.options.basis is None and not is_scene
        yield from diagnostics.check_sources(mixing, flatten_grid(sources), may_hold_offset)

    def select_checked_cells(self, means: Sites, cell_count: int) -> tuple[Self, Sites]:
        """Return the central window of large data, without the readings that are clipped."""
        problem, observations, model = self, self.observations, self.noise_model
        channel_count, *grid = observations.values.shape
        if observations.values.size > 2 * cell_count and not self.options.drift:
            window = select_central_window(grid, max(cell_count // channel_count, 256))

            def crop_grid(values: Any) -> Any:
                return values[:, *window] if np.shape(values)[1:] == tuple(grid) else values

            array = observations.array.isel(dict(zip(observations.grid_dims, window)))
            options = {key: crop_grid(value) for key, value in self.options.to_kwargs().items()}
            problem = replace(
                self,
                observations=Observations(array, observations.channel_dim),
                options=SeparationOptions(**options),
                preprocessing=replace(self.preprocessing, scale=self.scale, departure_count=0),
            )
            means = {
                name: value[tuple(window)] if name == "variation" else crop_grid(value)
                for name, value in means.items()
            }
        if isinstance(model, InstrumentNoise) and model.limits is not None:
            is_kept = (problem.y > model.limits[0]) & (problem.y < model.limits[1])
            observations = problem.observations
            array = observations.array.where(observations.to_data_array(is_kept))
            problem = replace(problem, observations=Observations(array, observations.channel_dim))
        return problem, means

    def align_draw(self, draw: Sites, reference: Sites) -> Sites:
        """Return `draw` at the scales of `reference`. A chain from the fit keeps the order."""
        options = self.options
        if isinstance(options.prior, Abundance):
            return draw
        is_free = np.full(options.num_sources, options.closure is None)
        if options.known_sources is not None:
            is_free &= ~(np.abs(flatten_grid(options.known_sources)) > 0).any(1)
        if options.known_mixing is not None:
            is_free &= ~(np.abs(options.known_mixing) > 0).any(0)
        return align_source_scales(draw, reference, is_free)

    @property
    def has_independent_draws(self) -> bool:  # type: ignore[override]
        return isinstance(self.options.prior, JointPrior)

    def sample_posterior(
        self, posterior: Posterior, means: Sites, count: int, seed: int
    ) -> Iterator[Sites]:
        if (rotations := self.preprocessing.rotations) is not None:
            data = ConditionalData.from_means(self, means)
            return sample_rotated_factors(data, rotations, posterior, means, count, seed)
        if isinstance(self.options.prior, Abundance):
            model = SceneModel.from_fit(self.options, self.preprocessing, means)
            data = ConditionalData.from_means(self, means)
            return sample_scene(model, data, posterior, means, count, seed)
        return sample_by_gibbs(self.build_table(means), posterior, means, count, seed)

    def measure_restart_gaps(
        self, means: Sites, num_restarts: int
    ) -> tuple[Sequence[float], int] | None:
        table = self.build_table(means)
        if table.is_constrained or isinstance(self.options.prior, JointPrior):
            return None
        count = self.options.num_sources
        search = SourceCountSearch(table, count, SolverConfig(seed=1))
        [(_, gaps)] = search.fit_each_count([count], num_restarts)
        return gaps, search.search_solver.table.y.size

    def compute_departure_factor(self, means: Sites) -> float:
        """Return the factor by which the site `departures`, if there is one, raises the noise."""
        if "departures" not in means:
            return 1.0
        weight_power = (means["departure_weights"] ** 2).mean(0)
        variance = weight_power @ flatten_grid(means["departures"] ** 2).mean(1)
        return float(np.sqrt(1 + variance * np.mean(self.compute_cell_noise_sd(means) ** -2.0)))

    def build_table(self, means: Sites) -> Table:
        """Return the fitted table, without its drift, and with the noise of each cell as known.

        An outlier has the large noise that its residual implies.
        """
        options = self.options
        noise_sd = self.compute_cell_noise_sd(means)
        y, model = flatten_grid(self.observations.values), self.noise_model
        if "noise_outlier_logit" in means:
            residuals = np.nan_to_num(self.y - self.predict_standardized(means)) / noise_sd
            noise_sd = noise_sd * model.compute_robust_weights(residuals, means) ** -0.5
        if isinstance(model, InstrumentNoise) and model.limits is not None:
            # A clipped reading says little about a prediction that reaches its limit.
            mean, (low, high) = self.predict_standardized(means), model.limits
            is_censored = ((self.y <= low) & (mean <= low)) | ((self.y >= high) & (mean >= high))
            y = np.where(flatten_grid(is_censored), np.nan, y)
        if options.drift:
            mean = self.predict(means | {"drift": 0 * means["drift"]})
            y = remove_drift(y, mean, means["drift"])
        noise_sd = noise_sd * self.compute_departure_factor(means)
        return Table(
            y=y,
            offset=self.preprocessing.offset,
            scale=self.scale,
            source_prior=get_entry_prior(options.prior),
            mixing_prior=get_entry_prior(options.mixing_prior),
            noise_model=KnownNoise(np.atleast_2d(flatten_grid(noise_sd))),
            basis=flatten_grid(options.basis),
            baseline=means["baseline"].T if "baseline" in means else None,
            known_sources=flatten_grid(options.known_sources),
            known_mixing=None if options.known_mixing is None else options.known_mixing.T,
            closure=options.closure,
        )
