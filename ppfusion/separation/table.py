"""The data and options of `models.separation` with a flattened grid, as the solver takes them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ppfusion.inference.solution import Solution
from ppfusion.noise import GaussianNoise, KnownNoise, NoiseModel
from ppfusion.operators import unflatten_grid
from ppfusion.priors import Prior
from ppfusion.separation.drift import Drift


def standardize_values(values: np.ndarray, scale: float, offset: float) -> np.ndarray:
    """Return `(values - offset) / scale` in float32."""
    result = np.empty(values.shape, np.float32)
    np.divide(values - np.float64(offset) if offset else values, np.float64(scale), out=result)
    return result


@dataclass(frozen=True)
class Table:
    """A matrix of mixtures, with everything that the model assumes about it."""

    y: Float[np.ndarray, "channel pixel"]
    """NaN where missing."""
    scale: float
    """`(y - offset) / scale` has unit scale."""
    source_prior: Prior
    mixing_prior: Prior
    noise_model: NoiseModel = field(default_factory=GaussianNoise)
    basis: Float[np.ndarray, "term pixel"] | None = None
    baseline: Float[np.ndarray, "term #channel"] | None = None
    """The initial coefficients of `basis`."""
    known_sources: Float[np.ndarray, "source pixel"] | None = None
    known_mixing: Float[np.ndarray, "source channel"] | None = None
    closure: Float[np.ndarray, " source"] | None = None
    offset: float = 0.0
    drift: Drift | None = None
    """The shifts that have been removed from `y`."""

    @property
    def is_constrained(self) -> bool:
        """Whether known values or closure fix the identity of the sources."""
        constraints = self.known_sources, self.known_mixing, self.closure
        return any(constraint is not None for constraint in constraints)

    def standardize_data(self) -> Float[np.ndarray, "channel pixel"]:
        """Return `(y - offset) / scale` in float32."""
        return standardize_values(self.y, self.scale, self.offset)

    def with_model_error(self, model_error: float) -> Table:
        """Return the table with that floor on its noise."""
        return replace(self, noise_model=replace(self.noise_model, model_error=model_error))

    def complete_solution(self, solution: Solution, grid: tuple[int, ...]) -> Solution:
        """Return the solution of the program, from one that took the noise and drift as known."""
        noise_model = self.noise_model.map_arrays(lambda values: unflatten_grid(values, grid))
        y = self.y.reshape(len(self.y), *grid)
        solution = solution.replace_terms(
            *noise_model.complete_solution(solution.posterior, solution.means, solution.terms, y)
        )
        return solution if self.drift is None else self.drift.add_to_solution(solution)

    def evaluate_baseline(self, coefficients: np.ndarray | None = None) -> Any:
        """Return the baseline at `coefficients` or `baseline`, shape (#channel, pixel), or 0."""
        if coefficients is None:
            coefficients = self.baseline
        if self.basis is None or coefficients is None:
            return 0
        return coefficients.T @ self.basis

    def take_pixels(self, indices: Int[np.ndarray, " selected"]) -> Table:
        """Return the table of those pixels, with the noise weights fixed at their values."""
        model, y = self.noise_model, self.y[:, indices]
        weights = model.weights
        if weights is not None and weights.shape[1] > 1:
            weights = weights[:, indices]
        if model.outlier_mask is not None:
            y = np.where(model.outlier_mask[:, indices], np.nan, y)
        # The floor enters a sweep in the same way as the extra error.
        floor = math.sqrt(model.model_error**2 + model.extra_squared_error / self.y.size)
        noise_type = GaussianNoise if model.learns_precision else KnownNoise
        noise_model = noise_type(1.0 if weights is None else weights**-0.5, model_error=floor)
        basis = None if self.basis is None else self.basis[:, indices]
        return replace(self, y=y, noise_model=noise_model, basis=basis)
