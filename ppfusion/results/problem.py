"""`Problem`: a program bound to its data. It is the part of a `Fit` that depends on the model."""

import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import numpyro
import xarray as xr
from jaxtyping import Float
from numpyro import handlers

from ppfusion.guide import Posterior, Sites
from ppfusion.noise import GaussianNoise, NoiseModel
from ppfusion.preprocessing.observations import Observations
from ppfusion.results.checks import DEFAULT_ADVICE, Check
from ppfusion.results.data_map import DataMap, SimulateData, find_data_map

type Variables = dict[str, tuple[tuple[Hashable, ...], np.ndarray]]
"""The dimensions and values of each result, as `xarray.Dataset` takes them."""

# The ensemble is sampled in batches of this many values, which bounds the device's memory.
MAX_BATCH_VALUES = 2**22
# Estimates that `complete_means` derives from the means. A draw of the sites does not share them.
DERIVED_SITE_NAMES = (
    "scene",
    "scene_precisions",
    "sky",
    "catalog_flux",
    "catalog_position",
    "final_kernels",
    "prediction",
)


def stored_as(file_key: str, default: Any = MISSING) -> Any:
    """Declare a dataclass field that a saved fit holds under `file_key`.

    The key belongs to the file format, so the field can be renamed freely. Values are arrays,
    scalars, None, or tuples of scalars.
    """
    return field(default=default, metadata={"file_key": file_key})


@dataclass(frozen=True)
class ProgramOptions:
    """A program's keyword arguments. A saved fit holds each under the argument's name."""

    def to_kwargs(self) -> dict[str, Any]:
        """Return the options as the program takes them."""
        return {option.name: getattr(self, option.name) for option in fields(self)}

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> ProgramOptions:
        """Invert `to_kwargs`."""
        return cls(**kwargs)


@dataclass(frozen=True)
class Problem[Options: ProgramOptions, Preprocessing]:
    """Maps the data to the program's input, and the program's sites to the user's results."""

    observations: Observations
    options: Options
    preprocessing: Preprocessing
    """A frozen dataclass of `stored_as` fields: the data transform and output conventions."""
    conditioned_sites: Sites = field(default_factory=dict)
    """The sites that `Fit.transform` holds at the values of an earlier fit."""

    family_name: ClassVar[str]
    title: ClassVar[str]
    max_draw_count: ClassVar[int] = 1000
    max_chain_extension: ClassVar[int] = 1
    """Chains that have not mixed are run again, up to this many times as long."""
    has_independent_draws: ClassVar[bool] = False
    """False if `sample_posterior` runs a Markov chain, whose convergence is then checked."""
    max_concurrent_cell_count: ClassVar[int] = 0
    """For data up to this size, the iterators of `sample_posterior` run in a thread each."""
    stores_draws: ClassVar[bool] = False
    """Whether a saved fit must hold draws, because they cannot be recomputed from a file."""
    runs_residual_checks: ClassVar[bool] = True
    """False if `run_model_checks` checks the residuals, in place of the generic checks."""
    has_independent_channel_residuals: ClassVar[bool] = True
    """Whether a low-rank pattern across the channels' residuals indicates a misfit."""
    noise_check_axes: ClassVar[tuple[str, ...]] = ("channel", "bin")
    """Those of "channel", "bin" and "signal" along which the noise is checked to be even."""

    # The program and its input.

    @property
    def program(self) -> Callable[..., None]:
        """The NumPyro program."""
        raise NotImplementedError

    @property
    def has_program(self) -> bool:
        """False for a user's program that was loaded from a file, which holds no code."""
        return True

    @property
    def prior_name(self) -> str:
        """The name of the prior on the sources."""
        raise NotImplementedError

    @property
    def noise_model(self) -> NoiseModel:
        """The program's noise model."""
        return GaussianNoise()

    @property
    def scale(self) -> float:
        """One unit of the program's data, in the units of the observations."""
        return self.observations.scale

    @cached_property
    def y(self) -> np.ndarray:
        """The program's data."""
        return self.observations.standardize_values()

    @property
    def log_jacobian(self) -> float:
        """The term that converts a log density of `y` into one of the observations."""
        if self.noise_model.is_discrete:
            return 0.0
        clipped_count = self.noise_model.count_clipped(lambda: self.y)
        return (clipped_count - self.observations.num_observed) * math.log(self.scale)

    @property
    def has_closed_form_elbo(self) -> bool:
        """False if the fast method approximates an expectation, whose error `Fit` then measures."""
        return self.noise_model.has_closed_form_elbo

    @property
    def channel_scales(self) -> Float[np.ndarray, " #channel"]:
        """One unit of the observed site in each channel, in the units of the observations."""
        return np.array([1.0 if self.noise_model.is_discrete else self.scale])

    def observes_all_cells(self, sites: Sites) -> bool:
        """Return whether the program at `sites` predicts each observation, in the same layout."""
        return "scene" not in sites and np.shape(self.y) == self.observations.values.shape

    @property
    def data_selection(self) -> tuple[Hashable, ...]:
        """Identifies the part or function of the observations that `y` is; empty for all."""
        return ()

    def describes_same_data(self, other: Problem[Any, Any]) -> bool:
        """Return whether the ELBOs of the two problems can be compared."""
        values, other_values = self.observations.values, other.observations.values
        is_equal = values is other_values or np.array_equal(values, other_values, equal_nan=True)
        return is_equal and self.data_selection == other.data_selection

    def run_standardized_model(self) -> None:
        """Run the program on `y`, with `conditioned_sites` fixed."""
        program = self.program
        if fixed := self.conditioned_sites:
            program = handlers.block(handlers.condition(program, fixed), hide=[*fixed])
        program(self.y, **self.options.to_kwargs())

    @property
    def data_map(self) -> DataMap | None:
        """The map from `y` to the observations, if it is affine."""
        return find_data_map(self.y, self.observations.values)

    @property
    def data_site_names(self) -> tuple[str, ...]:
        """The sites that observe the data, starting with the one that observes `y`."""
        return ("y",)

    @property
    def source_count(self) -> int:
        """The number of sources, if the results have no dimension `source`."""
        return 1

    def model(self, *args: Any, **kwargs: Any) -> None:
        """Run the program with its log density in the units of the observations.

        With `y=None` it samples the data, in those units. Other arguments are ignored.
        """
        if kwargs.get("y", args[0] if args else self) is None:
            SimulateData(self.run_standardized_model, self.data_site_names, self.data_map)()
        else:
            self.run_standardized_model()
            numpyro.factor("units", self.log_jacobian)

    # From sites to results.

    def complete_means(self, means: Sites) -> Sites:
        """Return the sites' means, with any estimate that is derived from them."""
        return means

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        """Return the user's results for `sites`, in the conventions that `reference` sets."""
        raise NotImplementedError

    @property
    def outputs_in_data_units(self) -> set[str]:
        """The results that have the units of the observations. The others are dimensionless."""
        raise NotImplementedError

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        """Return `variables` with the coordinates and units of the observations."""
        outputs = self.observations.to_dataset(variables)
        if units := self.observations.array.attrs.get("units"):
            for name in self.outputs_in_data_units & set(outputs):
                outputs[name].attrs["units"] = units
        return outputs

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        """Return the noise-free observations in their own units, as a new array."""
        raise NotImplementedError

    def predict_standardized(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        """Return the noise-free observations in the program's units."""
        return np.asarray(self.predict(sites) / self.scale)

    @property
    def has_fast_elbo(self) -> bool:
        """Whether the fast method's ELBO is the program's. If not, sampling estimates that."""
        return not self.noise_model.is_discrete

    def to_data_units(self, values: np.ndarray) -> np.ndarray:
        """Return `values` multiplied by `scale`, in the floating-point type of results."""
        result = np.empty(np.shape(values), self.observations.dtype)
        np.multiply(values, np.float64(self.scale), out=result)
        return result

    # Noise.

    def compute_cell_noise_sd(self, sites: Sites) -> np.ndarray:
        """Return the noise of each cell of `y`. An axis along which it is constant has length 1."""
        sd = self.noise_model.compute_cell_sd(sites, lambda: self.predict_standardized(sites))
        return sd.reshape(sd.shape or (1,) * len(self.observations.dims))

    def compute_noise_outputs(self, sites: Sites) -> Variables:
        """Return the result `noise_sd`, along the axes on which it is learned."""
        model, dims = self.noise_model, self.observations.dims
        sd = model.compute_sd(sites, lambda: self.predict_standardized(sites))
        is_kept = [model.varies_by_channel, *[model.varies_by_bin] * (len(dims) - 1)]
        averaged_axes = tuple(axis for axis in range(sd.ndim) if not is_kept[axis])
        sd = self.to_data_units(np.sqrt(np.mean(sd**2, averaged_axes)))
        return {"noise_sd": (tuple(itertools.compress(dims, is_kept)), sd)}

    def compute_outlier_outputs(self, sites: Sites) -> Variables:
        """Return the result `outliers`, each cell's probability of being one, if it is modelled."""
        if "noise_outlier_logit" not in sites:
            return {}
        residuals = (self.observations.values - self.predict(sites)) / self.scale
        residuals /= self.compute_cell_noise_sd(sites)
        probability = self.noise_model.compute_outlier_probability(residuals, sites)
        return {"outliers": (self.observations.dims, np.asarray(probability, np.float32))}

    def compute_residual_sd(self, sites: Sites, mean: xr.Dataset) -> np.ndarray:
        """Return the noise in the data's units, shaped to divide (channel, *grid) residuals."""
        if self.noise_model.varies_by_cell:
            return self.to_data_units(self.compute_cell_noise_sd(sites))
        return np.asarray(mean["noise_sd"].variable.set_dims(self.observations.dims))

    @property
    def allows_outliers(self) -> bool:
        """Whether the noise model has heavier tails than a Gaussian."""
        return self.noise_model.is_robust or self.noise_model.is_discrete

    # Checks.

    def get_advice(self, cause: str) -> str:
        """Return what to try for a failed check. `cause` is a key of `DEFAULT_ADVICE`."""
        return DEFAULT_ADVICE[cause]

    def run_model_checks(self, means: Sites, history: xr.Dataset) -> Iterator[Check]:
        """Yield the checks that are particular to the model."""
        yield from ()

    def select_checked_cells(self, means: Sites, cell_count: int) -> tuple[Self, Sites]:
        """Return the problem and means to check. A model may crop them to about `cell_count`."""
        return self, means

    # Draws.

    def sample_posterior(
        self, posterior: Posterior, means: Sites, count: int, seed: int
    ) -> Iterator[Sites]:
        """Yield `count` draws with the correlations that the ensemble omits."""
        return sample_ensemble(posterior, count, seed)

    def sample_chains(
        self, posterior: Posterior, means: Sites, count: int, chain_count: int, seed: int
    ) -> Iterator[Sites]:
        """Yield `count` draws in all: those of the first chain, then the second, and so on."""
        if self.has_independent_draws:
            return self.sample_posterior(posterior, means, count, seed)
        chains = (
            self.sample_posterior(
                posterior, means, count // chain_count, seed * chain_count + index
            )
            for index in range(chain_count)
        )
        if self.observations.values.size > self.max_concurrent_cell_count:
            return itertools.chain.from_iterable(chains)
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            return itertools.chain.from_iterable(pool.map(_collect_draws, chains))

    def align_draw(self, draw: Sites, reference: Sites) -> Sites:
        """Return `draw` moved along the model's symmetries to lie nearest `reference`."""
        return draw

    def average_chains(self, chains: Sites, means: Sites) -> Sites:
        """Return the means of the aligned draws. They replace a derived image if they cover it."""
        draws = [self.align_draw(draw, means) for draw in iterate_draws(chains, means)]
        sampled = {
            name: np.mean([draw[name] for draw in draws], 0) for name in chains if name in means
        }
        averaged = drop_derived_sites(means) | sampled
        covers_image = self.compute_outputs(averaged, means).keys() & {"sources", "signal"}
        return averaged if covers_image else means | sampled

    def measure_restart_gaps(
        self, means: Sites, num_restarts: int
    ) -> tuple[Sequence[float], int] | None:
        """Return how far below the best ELBO each restart ends, and the number of cells fitted.

        A model without random restarts returns None.
        """
        return None


def _collect_draws(chain: Iterator[Sites]) -> list[Sites]:
    with jax.enable_x64(False):  # A new thread does not inherit this setting.
        return list(chain)


def drop_derived_sites(sites: Sites) -> Sites:
    """Return `sites` without `DERIVED_SITE_NAMES`."""
    return {name: value for name, value in sites.items() if name not in DERIVED_SITE_NAMES}


def iterate_draws(chains: Sites, means: Sites) -> Iterator[Sites]:
    """Yield each draw of (chain, draw, ...) arrays. Sites that were not sampled take `means`."""
    defaults = drop_derived_sites(means)
    for index in np.ndindex(chains["diverging"].shape):
        yield defaults | {name: values[index] for name, values in chains.items()}


def sample_ensemble(posterior: Posterior, count: int, seed: int) -> Iterator[Sites]:
    """Yield `count` independent draws of the guide."""
    value_count = sum(np.size(value) for value in posterior.params.values())
    batch_size = int(np.clip(MAX_BATCH_VALUES // value_count, 1, count))
    for start in range(0, count, batch_size):
        rng_key = jax.random.fold_in(jax.random.key(seed), start)
        draws = jax.device_get(posterior.sample_sites(rng_key, batch_size))
        for index in range(min(batch_size, count - start)):
            yield {site: values[index] for site, values in draws.items()}
