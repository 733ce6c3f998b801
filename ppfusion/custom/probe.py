"""Experiments on a program: what changes when one site takes another value."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ppfusion.custom.config import CONFIG
from ppfusion.custom.likelihood import compute_predictive_moments
from ppfusion.custom.program import BoundProgram
from ppfusion.custom.sites import list_input_sites, perturb_site, retrace_program
from ppfusion.guide import Sites
from ppfusion.inference.tracing import Trace


class Effect(NamedTuple):
    """The result of perturbing one site."""

    trace: Trace
    dependents: frozenset[str]
    """The sites whose distribution, or observed value, changes."""
    changes_mean: bool
    changes_sd: bool
    """Of the data."""


def _has_same_distribution(first: dict[str, object], second: dict[str, object]) -> bool:
    keys = ["fn", "scale", *["value"] * bool(first["is_observed"])]
    leaves = (jax.tree.leaves([site[key] for key in keys]) for site in (first, second))
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*leaves))


@dataclass(frozen=True, eq=False)
class Probe:
    """A program, its trace at the prior's median, and the data that `data_sites` observe."""

    program: BoundProgram
    trace: Trace
    data_sites: tuple[str, ...]
    y: Float[np.ndarray, "channel *grid"]

    @property
    def is_searchable(self) -> bool:
        """Whether the program has data, and few enough sites to perturb each in turn."""
        return (
            bool(self.data_sites) and len(list_input_sites(self.trace)) <= CONFIG.max_probed_sites
        )

    def trace_at(self, values: Sites) -> Trace:
        """Return the trace at `values`, with the other sites at their initial values."""
        return retrace_program(self.program, self.trace, values)

    def predict(self, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of each cell of `y` in `trace`."""
        key = jax.random.key(0)
        mean, sd = compute_predictive_moments(trace, self.data_sites, self.y.shape, key)
        return np.asarray(mean, float), np.asarray(sd, float)

    @cached_property
    def initial_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The result of `predict` for `trace`."""
        return self.predict(self.trace)

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """The effect of each latent and `numpyro.param` site."""
        effects = {}
        for name in list_input_sites(self.trace):
            trace = self.trace_at({name: perturb_site(self.trace[name])})
            dependents = frozenset(
                other
                for other, site in self.trace.items()
                if site["type"] == "sample" and not _has_same_distribution(site, trace[other])
            )
            changes_mean, changes_sd = (
                not np.array_equal(before, after, equal_nan=True)
                for before, after in zip(self.initial_moments, self.predict(trace))
            )
            effects[name] = Effect(trace, dependents, changes_mean, changes_sd)
        return effects

    def list_parents(self, name: str) -> list[str]:
        """Return the sites that the distribution of the site `name` depends on."""
        return [parent for parent, effect in self.effects.items() if name in effect.dependents]

    def is_linear_in(self, name: str) -> bool:
        """Return whether the site `name` changes only the data's mean, and that affinely."""
        effect = self.effects[name]
        if not effect.changes_mean or effect.changes_sd or effect.dependents - {*self.data_sites}:
            return False
        value, step = self.trace[name]["value"], effect.trace[name]["value"]
        mean, stepped_mean = self.initial_moments[0], self.predict(effect.trace)[0]
        far_mean, _ = self.predict(self.trace_at({name: value + 4 * (step - value)}))
        error = np.abs(far_mean - mean - 4 * (stepped_mean - mean)).max()
        return bool(error < 1e-2 * np.abs(far_mean - mean).max())
