"""`FusionProblem`: the fusion program bound to its data."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ppfusion import models
from ppfusion.fusion import checks, outputs, sampling
from ppfusion.fusion.sensors import SensorProblem
from ppfusion.guide import Posterior, Sites
from ppfusion.results.checks import Check
from ppfusion.results.problem import Variables


@dataclass(frozen=True)
class FusionProblem(SensorProblem):
    """Adds the results and their conventions to the sensors' model."""

    family_name = "fusion"
    title = "Fusion"

    @property
    def program(self) -> Callable[..., None]:
        return models.fusion

    @property
    def prior_name(self) -> str:
        return self.options.prior if self.options.kernel_shape else "normal"

    @property
    def allows_outliers(self) -> bool:
        return self.options.heavy_tails

    @property
    def data_selection(self) -> tuple[Hashable, ...]:
        if self.y.size == self.observations.values.size:
            return ()
        cell_indices = self.preprocessing.cell_indices
        subset = self.preprocessing.window if cell_indices is None else cell_indices
        return tuple(np.ravel(subset).tolist()), tuple(self.active_channels)

    @property
    def has_closed_form_elbo(self) -> bool:
        return False

    @property
    def outputs_in_data_units(self) -> set[str]:
        names = {"noise_sd", "noise_profile", "response"}
        return names if self.preprocessing.reference is None else names | {"signal"}

    def complete_means(self, means: Sites) -> Sites:
        if not self.covers_grid:
            means = means | self.merge_frames(means)
        if "gauge" in means:
            return means
        gauge = outputs.compute_gauge(self, means, outputs.choose_sign(self, means))
        return self._compute_conventions(means, gauge) | means

    def _compute_conventions(self, means: Sites, gauge: outputs.Gauge) -> Sites:
        if self.preprocessing.reference is None:
            return {"gauge": gauge}
        return {"gauge": gauge, "reference_gain": outputs.compute_reference_gain(self, means)}

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        return outputs.compute_outputs(self, sites, reference)

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        levels = outputs.get_drive_levels(self)
        result = super().label_outputs(variables).assign_coords(drive=levels)
        if self.preprocessing.log_radiance_unit is not None:
            result = result.assign_coords(exposure=("drive", np.exp(levels)))
        return result

    def run_model_checks(self, means: Sites, history: xr.Dataset) -> Iterator[Check]:
        return checks.run_sensor_checks(self, means)

    def sample_posterior(
        self, posterior: Posterior, means: Sites, count: int, seed: int
    ) -> Iterator[Sites]:
        return sampling.sample_posterior(self, posterior, means, count, seed)

    def align_draw(self, draw: Sites, reference: Sites) -> Sites:
        """Return `draw` with the signal at the scale of `reference`, if kernels can compensate."""
        if "scene" in draw or "kernels" not in draw or self.conditioned_sites:
            return draw
        gain = draw["signal"].std() / reference["signal"].std()
        return draw | {"signal": draw["signal"] / gain, "kernels": draw["kernels"] * gain}

    def average_chains(self, chains: Sites, means: Sites) -> Sites:
        averaged = super().average_chains(chains, means)
        gauge = outputs.compute_gauge(self, averaged, np.sign(means["gauge"][1]))
        return averaged | self._compute_conventions(averaged, gauge)
