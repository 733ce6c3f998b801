"""The data as the two factors see them, with a fit's noise and its other terms held fixed."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ppfusion.guide import Posterior, Sites
from ppfusion.inference.solution import Solution
from ppfusion.operators import flatten_grid
from ppfusion.results.problem import Problem

FACTOR_NAMES = "sources", "mixing"


@dataclass(frozen=True)
class ConditionalData:
    """A weighted least-squares problem for mixing @ sources."""

    y: Float[np.ndarray, "channel pixel"]
    """The data minus the program's other terms. A missing cell holds its prediction."""
    weights: Float[np.ndarray, "channel pixel"]
    """The precision of each cell. It is 0 for a missing cell, and near 0 for an outlier."""

    @classmethod
    def from_means(cls, problem: Problem[Any, Any], means: Sites) -> ConditionalData:
        """Return the data of `problem`, given every site but the two factors."""
        residuals = problem.y - problem.predict_standardized(means)
        residuals = residuals.astype(np.float32, copy=False)
        noise_sd = problem.compute_cell_noise_sd(means).astype(np.float32)
        weights = ~np.isnan(residuals) / noise_sd**2
        outliers = problem.noise_model.compute_outlier_probability(residuals / noise_sd, means)
        if outliers is not None:
            weights *= 1 - outliers
            # An outlier also holds its prediction, for methods that ignore the weights.
            residuals[outliers > 0.5] = 0
        y = flatten_grid(np.nan_to_num(residuals, copy=False))
        y += means["mixing"] @ flatten_grid(means["sources"])
        return cls(y, flatten_grid(weights))

    def compute_expected_error(
        self,
        mixing: Float[np.ndarray, "channel source"],
        mixing_variance: Float[np.ndarray, "channel source"],
        sources: Float[np.ndarray, "source pixel"],
        source_variance: Float[np.ndarray, "source #pixel"],
        factor: Float[np.ndarray, "source source"] | None = None,
    ) -> float:
        """Return the expected weighted sum of squared residuals under a guide.

        The deviations of the sources are `factor` @ (independent terms with `source_variance`).
        """
        if factor is None:
            factor = np.eye(len(sources))
        source_variance = np.broadcast_to(source_variance, sources.shape)
        second_moments = sources**2 + factor**2 @ source_variance
        total = 0.0
        # One channel at a time bounds the memory.
        for y, weights, mean, variance in zip(self.y, self.weights, mixing, mixing_variance):
            errors = (y - mean @ sources) ** 2 + (mean @ factor) ** 2 @ source_variance
            total += float(weights @ (errors + variance @ second_moments))
        return total

    def compute_solution_error(self, solution: Solution, knows_mixing: bool = False) -> float:
        """Return `compute_expected_error` for a mean-field solution."""
        others = [site for site, _ in solution.posterior.sites if site not in FACTOR_NAMES]
        variances = jax.device_get(_compute_variances(solution.posterior.drop_sites(*others)))
        return self.compute_expected_error(
            solution.means["mixing"].astype(float),
            variances["mixing"] * (not knows_mixing),
            flatten_grid(solution.means["sources"]),
            flatten_grid(variances["sources"]),
        )


@jax.jit
def _compute_variances(posterior: Posterior) -> dict[str, Array]:
    return {site: factor.variance for site, factor in posterior.build_distributions().items()}


def replace_factors(
    solution: Solution,
    posterior: Posterior,
    means: Sites,
    terms: dict[str, float],
    error_change: float,
) -> Solution:
    """Return `solution` with other priors and guides for one or both factors.

    Args:
        solution: It loses each factor that `posterior` has, with its hyperparameters.
        posterior: The guide of the new sites.
        means: Their means.
        terms: Their terms of the ELBO.
        error_change: The increase of `ConditionalData.compute_expected_error`.
    """

    replaced = tuple(site for site, _ in posterior.sites if site in FACTOR_NAMES)

    def is_kept(name: str) -> bool:
        return not name.startswith(replaced)

    old_sites = [site for site, _ in solution.posterior.sites if not is_kept(site)]
    kept_terms = {name: value for name, value in solution.terms.items() if is_kept(name)}
    kept_terms["likelihood"] -= error_change / 2
    kept_means = {name: value for name, value in solution.means.items() if is_kept(name)}
    return solution.replace_terms(
        posterior | solution.posterior.drop_sites(*old_sites),
        kept_means | {name: np.float32(value) for name, value in means.items()},
        kept_terms | terms,
    )


def sum_factor_terms(solution: Solution, name: str) -> float:
    """Return the terms of the ELBO for the site `name` and its hyperparameters."""
    return sum(value for term, value in solution.terms.items() if term.startswith(name))
