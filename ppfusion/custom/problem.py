"""A user's program bound to its data."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from jaxtyping import Float

from ppfusion.custom.config import CONFIG, CustomOptions, CustomPreprocessing
from ppfusion.custom.likelihood import compute_predictive_moments
from ppfusion.custom.outputs import compute_outputs
from ppfusion.custom.program import BoundProgram
from ppfusion.custom.sites import PREDICTION_SITE
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.alignment import compute_relative_scale, transfer_source_scale
from ppfusion.inference.elbo import trace_at
from ppfusion.inference.nuts import NUTSConfig, run_nuts
from ppfusion.inference.tracing import Trace
from ppfusion.noise import NOISE_MODELS, NoiseModel
from ppfusion.results.data_map import DataMap
from ppfusion.results.problem import Problem, Variables, iterate_draws


@dataclass(frozen=True)
class CustomProblem(Problem[CustomOptions, CustomPreprocessing]):
    """Reports a program's sites under their own names."""

    bound: BoundProgram | None = field(default=None, compare=False)
    """The program and its input. It is None in a loaded fit, since a file holds no code."""
    other_data_sites: tuple[str, ...] = ()
    """The sites that observe data besides `observations`."""

    family_name = "custom"
    title = "Your program"
    max_draw_count = 300
    stores_draws = True

    def _get_bound_program(self) -> BoundProgram:
        if self.bound is None:
            raise ValueError("A saved fit holds no code. Fit the program again to run it.")
        return self.bound

    @property
    def program(self) -> Callable[..., None]:
        return self._get_bound_program().function

    @property
    def has_program(self) -> bool:
        return self.bound is not None

    @property
    def prior_name(self) -> str:
        return f"as in {self.preprocessing.program_name}"

    @property
    def noise_model(self) -> NoiseModel:
        """The model that the option `noise` names, as it does in a copy of a stock program."""
        name = self.options.kwargs.get("noise")
        if isinstance(name, str) and name in NOISE_MODELS:
            return NOISE_MODELS[name]()
        return super().noise_model

    @property
    def allows_outliers(self) -> bool:
        return super().allows_outliers or bool(self.options.kwargs.get("heavy_tails"))

    @property
    def noise_check_axes(self) -> tuple[str, ...]:  # type: ignore[override]
        """As for the stock models, the bins of a blurred signal are not compared."""
        is_blurred = "kernels" in self.preprocessing.reported_sites
        return ("channel",) if is_blurred else ("channel", "bin")

    @property
    def scale(self) -> float:
        return 1.0

    @cached_property
    def y(self) -> np.ndarray:
        """The values of `data_sites`, in the user's layout."""
        if self.data_map is None:
            return self.observations.array.values.astype(np.float32)
        scales, offsets = self.data_map
        return np.asarray((self.observations.values - offsets) / scales, np.float32)

    @property
    def data_map(self) -> DataMap | None:
        scales, offsets = self.preprocessing.channel_scales, self.preprocessing.channel_offsets
        return None if scales is None or offsets is None else DataMap(scales, offsets)

    @property
    def channel_scales(self) -> Float[np.ndarray, " #channel"]:
        return np.ones(1) if self.data_map is None else np.abs(self.data_map.scales).ravel()

    @property
    def log_jacobian(self) -> float:
        return self.preprocessing.log_jacobian

    @property
    def data_selection(self) -> tuple[Hashable, ...]:
        return (digest,) if (digest := self.preprocessing.data_digest) else ()

    @property
    def data_site_names(self) -> tuple[str, ...]:
        return self.preprocessing.data_sites + self.other_data_sites

    @property
    def source_count(self) -> int:
        return self.preprocessing.source_count

    def run_standardized_model(self) -> None:
        self._get_bound_program()()

    def evaluate_trace(self, trace: Trace, key: Array | None = None) -> dict[str, Array]:
        """Return the reported sites, the prediction and `noise_sd` of one run of the program."""
        key = jax.random.key(0) if key is None else key
        shape = self.observations.values.shape
        mean, sd = compute_predictive_moments(trace, self.preprocessing.data_sites, shape, key)
        return {
            "noise_sd": jnp.sqrt(jnp.mean(jnp.square(sd))),
            **{name: trace[name]["value"] for name in self.preprocessing.reported_sites},
            PREDICTION_SITE: mean,
        }

    def evaluate_sites(
        self, inputs: Mapping[str, Any], key: Array | None = None
    ) -> dict[str, Array]:
        """Return `evaluate_trace` of the program at `inputs`. Other names in it are ignored."""
        values = {name: inputs[name] for name in self.preprocessing.input_sites}
        return self.evaluate_trace(trace_at(self.run_standardized_model, values), key)

    @cached_property
    def _evaluate_sites_compiled(self) -> Callable[[Sites], dict[str, Array]]:
        return jax.jit(self.evaluate_sites)

    def _add_derived_sites(self, sites: Sites) -> Sites:
        inputs = {name: sites[name] for name in self.preprocessing.input_sites}
        derived: Sites = jax.device_get(self._evaluate_sites_compiled(inputs))
        return sites | derived

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        names = [*self.preprocessing.reported_sites, "noise_sd"]
        if self.data_map is not None:
            units = {"noise_sd": np.sqrt(np.mean(self.data_map.scales**2))}
            units["sources"] = self.preprocessing.source_scale
            sites = sites | {name: sites[name] * units[name] for name in units.keys() & {*names}}
        plate_dims = {str(name): dims for name, *dims in self.preprocessing.site_dims}
        return compute_outputs(self.observations, names, sites, reference, plate_dims)

    @property
    def outputs_in_data_units(self) -> set[str]:
        return {"noise_sd"}

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        values = np.array(sites[PREDICTION_SITE], self.observations.dtype)
        values = values.reshape(self.observations.values.shape)
        if self.data_map is not None:
            values *= self.data_map.scales
            values += self.data_map.offsets
        return values

    def compute_residual_sd(self, sites: Sites, mean: xr.Dataset) -> np.ndarray:
        return np.asarray(np.sqrt(np.mean(np.square(mean["noise_sd"].values))))

    def observes_all_cells(self, sites: Sites) -> bool:
        return True

    def sample_chains(
        self, posterior: Posterior, means: Sites, count: int, chain_count: int, seed: int
    ) -> Iterator[Sites]:
        """Yield the draws of short chains of NUTS that start from the guide."""
        num_warmup = max(count // 2, CONFIG.min_warmup_count)
        steps_per_draw = (
            CONFIG.nuts_cell_evaluations / self.y.size / (chain_count * num_warmup + count)
        )
        depth = int(np.clip(np.log2(steps_per_draw), CONFIG.min_tree_depth, CONFIG.max_tree_depth))
        nuts_config = NUTSConfig(chain_count, num_warmup, count // chain_count, depth)
        chains = run_nuts(self.run_standardized_model, posterior, seed, nuts_config)
        return iterate_draws(chains, means)

    def align_draw(self, draw: Sites, reference: Sites) -> Sites:
        """Add the derived sites, and rescale the sources if `mixing` is free to compensate."""
        if PREDICTION_SITE not in draw and self.has_program:
            draw = self._add_derived_sites(reference | draw)
        if not {"sources", "mixing"} <= set(self.preprocessing.input_sites):
            return draw
        if draw["mixing"].shape[1:] != draw["sources"].shape[:1]:
            return draw
        if np.allclose(reference["mixing"].sum(1), 1):  # Fractions have no free scale.
            return draw
        scale = compute_relative_scale(draw["sources"], reference["sources"])
        return transfer_source_scale(draw, scale)

    def average_chains(self, chains: Sites, means: Sites) -> Sites:
        """Return the mean of every site, derived ones included, over the aligned draws."""
        draws = [self.align_draw(draw, means) for draw in iterate_draws(chains, means)]
        return {name: np.mean([draw[name] for draw in draws], 0) for name in means}
