"""The interface of a noise model: its NumPyro sites, its update and its standard deviation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy
from jax import Array
from jaxtyping import Float

from ppfusion.choices import Choice
from ppfusion.guide import Posterior, Sites
from ppfusion.noise.precision import noise_prior


@dataclass(frozen=True)
class NoiseModel:
    """Gaussian noise with a weight on each cell, which a sweep treats as known.

    A subclass that learns its weights keeps its variational parameters in `state`, and a solver
    alternates between `update` and its own sweeps. Arrays broadcast against the data.
    """

    scale: Any = 1.0
    """The program's `noise_scale`: a number, or an array that multiplies the noise level."""
    state: Any = None
    """A pytree of arrays, or None before the first `update`."""
    model_error: float = 0.0
    """The program's `model_error`: a floor on the learned noise level."""

    name: ClassVar[str]
    learns_weights: ClassVar[bool] = False
    learns_precision: ClassVar[bool] = True
    """Whether the program has the site `noise_precision`."""
    is_discrete: ClassVar[bool] = False
    """Whether the likelihood is a probability of counts. Its ELBO is then a Monte Carlo one."""
    is_robust: ClassVar[bool] = False
    """Whether it allows for outliers."""
    varies_by_channel: ClassVar[bool] = False
    varies_by_bin: ClassVar[bool] = False
    max_updates: ClassVar[int] = 12
    weight_tolerance: ClassVar[float] = 0.02
    """Updates stop when the log weights change by less than this, as a standard deviation."""

    @classmethod
    def from_data(cls, y: Float[np.ndarray, "channel *grid"], data_scale: float) -> Self:
        """Return the model for `y / data_scale`, or raise ValueError if `y` does not suit it."""
        return cls()

    @property
    def varies_by_cell(self) -> bool:
        """Whether the noise varies in a way that the result `noise_sd` averages over."""
        return self.is_discrete or np.ndim(self.scale) > 0

    @property
    def has_closed_form_elbo(self) -> bool:
        """Whether `complete_solution` takes every expectation in closed form."""
        return True

    @property
    def description(self) -> str:
        """The model in words, for a report."""
        return self.name

    @property
    def choices(self) -> tuple[Choice, ...]:
        """The automatic choices of the last `update`."""
        return ()

    def to_option(self) -> Any:
        """Return the program's argument `noise` for this model."""
        return self.name

    def sample_precision(self, shape: tuple[int, ...]) -> Any:
        """Declare the noise's sites for data of that `shape`, and return each cell's precision."""
        if not self.learns_precision:
            return 1.0
        return numpyro.sample(
            "noise_precision", dist.Gamma(*noise_prior(int(np.prod(shape)), self.model_error))
        )

    def build_likelihood(self, mean: Float[Array, "channel *grid"]) -> dist.Distribution:
        """Declare the noise's sites, and return the distribution of the observed site."""
        return dist.Normal(mean, self.scale * self.sample_precision(mean.shape) ** -0.5)

    def encode_data(self, y: Any) -> Any:
        """Return the value of the observed site for data of unit scale."""
        return y

    @property
    def known_precision(self) -> float:
        """The precision that `weights` multiply, or NaN if it is learned."""
        return np.nan if self.learns_precision else 1.0

    @property
    def weights(self) -> np.ndarray | None:
        """Each cell's multiple of the noise precision, or None if all are 1."""
        return self.scale**-2.0 if np.ndim(self.scale) else None

    @property
    def outlier_mask(self) -> np.ndarray | None:
        """The cells that the last `update` took for outliers, if the model has that term."""
        return None

    @property
    def extra_squared_error(self) -> float:
        """What a sweep must add to its weighted sum of squared residuals, for unseen terms."""
        return 0.0

    @property
    def precision(self) -> float | None:
        """The noise precision to start the next sweep from, if `update` refitted it."""
        return None

    def update(self, y: np.ndarray, mean: np.ndarray, variance: Any, precision: Any) -> Self:
        """Return the model with optimal weights, given the moments of each cell's prediction."""
        return self

    def hold_terms(self, holds: bool = True) -> Self:
        """Return the model whose `update` keeps its terms or, unless `holds`, selects them."""
        return self

    def has_converged(self, previous: NoiseModel) -> bool:
        """Return whether the weights are within `weight_tolerance` of those of `previous`."""
        if self.weights is None or previous.weights is None:
            return False
        return bool(np.std(np.log(self.weights / previous.weights)) < self.weight_tolerance)

    def map_arrays(self, function: Callable[[Any], np.ndarray]) -> Self:
        """Return the model with `function`, such as a reshape, applied to each of its arrays."""
        scale, state = jax.tree.map(
            lambda value: function(value) if np.ndim(value) else value, (self.scale, self.state)
        )
        return replace(self, scale=scale, state=state)

    def complete_solution(
        self, posterior: Posterior, means: Sites, terms: dict[str, Any], y: np.ndarray
    ) -> tuple[Posterior, Sites, dict[str, Any]]:
        """Convert a solution that treated `weights` as known into a solution of the program."""
        if (weights := self.weights) is None:
            return posterior, means, terms
        means, terms = dict(means), dict(terms)
        terms["likelihood"] += float(np.sum(np.log(weights) * ~np.isnan(y), dtype=float)) / 2
        if not self.learns_precision:
            del terms["noise_precision"], means["noise_precision"]
            posterior = posterior.drop_sites("noise_precision")
        return posterior, means, terms

    def count_clipped(self, get_data: Callable[[], np.ndarray]) -> int:
        """Return the number of cells whose likelihood is a probability, and so has no Jacobian."""
        return 0

    def compute_outlier_probability(self, residuals: np.ndarray, sites: Sites) -> np.ndarray | None:
        """Return it for each standardized residual, or None if the model has no outlier term."""
        return None

    def compute_robust_weights(self, residuals: np.ndarray, sites: Sites) -> Any:
        """Return the factor on the weight of new readings with those standardized residuals."""
        return 1.0

    def compute_cell_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        """Return each cell's standard deviation given all `sites`, for data of unit scale.

        `predict` returns the noise-free data of unit scale, for a model that depends on them.
        """
        return np.asarray(np.asarray(self.scale) * sites.get("noise_precision", 1.0) ** -0.5)

    def compute_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the same for a new reading of each cell, which is not known to be an outlier."""
        return self.compute_cell_sd(sites, predict)

    def compute_log_density(self, y: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the log density of new readings. All arguments are in the data's units."""
        return np.asarray(scipy.stats.norm(mean, sd).logpdf(y))
