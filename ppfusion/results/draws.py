"""Posterior draws with the labels of a fit's results, and their summaries."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from scipy import special

from ppfusion.guide import Sites
from ppfusion.results.problem import Problem, Variables
from ppfusion.validation import validate_choice

SAMPLE_DIMS = "chain", "draw"


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of a fit's results."""

    samples: xr.Dataset
    """The variables of `Fit.mean`, each with the leading dimensions `SAMPLE_DIMS`."""

    min_quantile_draw_count: ClassVar[int] = 200
    """Empirical quantiles of fewer draws are too noisy, so intervals then use Student's t."""

    @classmethod
    def from_sites(
        cls, problem: Problem[Any, Any], draws: Iterable[Sites], means: Sites, num_chains: int = 1
    ) -> Draws:
        """Convert draws of the program's sites to labelled results.

        Args:
            problem: Aligns each draw and computes its results.
            draws: The draws of the first chain, then those of the second, and so on.
            means: The site means, to which the draws are aligned.
            num_chains: The number of chains, all of one length.
        """
        outputs = [
            problem.compute_outputs(problem.align_draw(draw, means), means) for draw in draws
        ]
        sample_shape = num_chains, len(outputs) // num_chains
        variables: Variables = {}
        for name, (dims, first_values) in list(outputs[0].items()):
            # Removing each variable as it is stacked bounds the peak memory.
            values = np.stack([output.pop(name)[1] for output in outputs])
            shape = *sample_shape, *np.shape(first_values)
            variables[name] = (*SAMPLE_DIMS, *dims), values.reshape(shape)
        samples = problem.label_outputs(variables)
        return cls(samples.assign_coords({dim: range(samples.sizes[dim]) for dim in SAMPLE_DIMS}))

    @cached_property
    def mean(self) -> xr.Dataset:
        """The mean over all draws."""
        return self.samples.mean(SAMPLE_DIMS, keep_attrs=True, skipna=False)

    @cached_property
    def sd(self) -> xr.Dataset:
        """The standard deviation over all draws."""
        return self.samples.map(_compute_sd, keep_attrs=True)

    def interval(self, name: str, probability: float = 0.9) -> xr.DataArray:
        """Return a central interval.

        Args:
            name: A variable of `samples`.
            probability: The posterior mass inside the interval.

        Returns:
            Shape (bound, *mean[name].shape), where `bound` is (lower, upper).

        Raises:
            ValueError: `name` is unknown, or `probability` is not between 0 and 1.
        """
        samples = self.samples[validate_choice("name", name, self.samples)]
        if not 0 < probability < 1:
            raise ValueError(f"probability must lie between 0 and 1, not {probability!r}.")
        num_chains, num_draws, *shape = samples.shape
        values = samples.values.reshape(num_chains * num_draws, *shape)
        levels = (1 + probability * np.array([-1, 1])) / 2
        if len(values) >= self.min_quantile_draw_count:
            bounds = np.quantile(values, levels.astype(values.dtype), 0)
        else:
            t_quantiles = special.stdtrit(len(values) - 1, levels).astype(values.dtype)
            bounds = self.mean[name].values + np.multiply.outer(t_quantiles, self.sd[name].values)
            if values.min() >= 0:
                bounds = np.maximum(bounds, 0)
        return self.mean[name].expand_dims(bound=["lower", "upper"]).copy(data=bounds)


def _compute_sd(samples: xr.DataArray) -> xr.DataArray:
    """Return the standard deviation, rescaled first so that squares cannot overflow."""
    scale = float(np.abs(samples.values).max(initial=0)) or 1.0
    return (samples / scale).std(SAMPLE_DIMS, ddof=1, skipna=False) * scale
