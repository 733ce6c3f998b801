"""`Fit`: the result of every model and method."""

# Some annotations name what only the type checker imports, and `inspect` would evaluate them.
from __future__ import annotations

import html
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from ppfusion.atomic_files import stage_file
from ppfusion.choices import Choice
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.annealing import estimate_log_evidence
from ppfusion.inference.forward import PROGRAM_LOCK
from ppfusion.inference.solution import Solution
from ppfusion.inference.svi import estimate_elbo
from ppfusion.results.arviz import build_datatree, compare_with_chains
from ppfusion.results.checks import Check
from ppfusion.results.convergence import describe_sampling_problems
from ppfusion.results.diagnostics import run_checks
from ppfusion.results.draws import Draws
from ppfusion.results.families import FAMILIES, ModelFamily
from ppfusion.results.model_options import FittedShape
from ppfusion.results.problem import Problem, drop_derived_sites, iterate_draws, sample_ensemble
from ppfusion.validation import validate_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FitWarning(UserWarning):
    """A fit was returned, but it needs the user's attention."""


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted model: labelled means, uncertainty, evidence and diagnostics."""

    problem: Problem[Any, Any]
    posterior: Posterior
    site_means: Sites
    """The means of the program's sites, on the program's scale."""
    history: xr.Dataset
    """The ELBO's `terms` and `trace`, `source_kl`, and the `evidence` that a search found."""
    method: str
    converged: bool
    known_elbo_error: float | None
    """`elbo_error`, or None if it must still be measured."""
    warnings: tuple[str, ...]
    chains: Sites | None = None
    """From NUTS: each site as (chain, draw, ...), and the sampler's statistics."""
    saved_draws: tuple[Sites, Sites] | None = None
    """The calibrated and the ensemble draws of a user's program, from a file."""
    choices: tuple[Choice, ...] = ()
    """Each automatic choice, with its margin in nats and the argument that overrides it."""
    saved_mean: xr.Dataset | None = None
    """`mean` as a file holds it, so that a loaded fit is independent of the reading version."""
    _draw_cache: dict[tuple[int, int], list[Sites]] = field(default_factory=dict, init=False)

    max_draw_values: ClassVar[int] = 20_000_000
    """By default there are as many draws as fit in this many values."""
    min_draw_count: ClassVar[int] = 12
    default_chain_count: ClassVar[int] = 4

    @property
    def family(self) -> ModelFamily:
        """The model's entry in the registry."""
        return FAMILIES[self.problem.family_name]

    @property
    def part(self) -> Fit:
        """The fit of the data that the program saw. It differs only for chunked data."""
        return self

    @property
    def observed(self) -> xr.DataArray:
        """The data, with their labels."""
        return self.problem.observations.array

    @cached_property
    def mean(self) -> xr.Dataset:
        """Posterior means, labelled and in the data's units."""
        if self.saved_mean is not None:
            return self.saved_mean
        outputs = self.problem.compute_outputs(self.site_means, self.site_means)
        return self.problem.label_outputs(outputs)

    @property
    def num_draws(self) -> int:
        """The number of draws behind `sd` and `interval`."""
        value_count = sum(variable.size for variable in self.part.mean.values())
        count = min(self.max_draw_values // value_count, self.problem.max_draw_count)
        return max(count - count % self.default_chain_count, self.min_draw_count)

    @property
    def num_chains(self) -> int:
        """The number of chains in `draws`."""
        return self._count_chains(self.num_draws)

    @property
    def _stored_draws(self) -> Sites | None:
        return self.saved_draws[0] if self.saved_draws else self.chains

    def _count_chains(self, draw_count: int) -> int:
        """Return the number of chains of equal length that `sample_sites` runs or holds."""
        if self._stored_draws:
            return len(self._stored_draws["diverging"])
        return math.gcd(draw_count, self.default_chain_count)

    def sample_sites(self, count: int, seed: int) -> list[Sites]:
        """Return `count` calibrated draws of the program's sites, or all stored draws."""
        if self._stored_draws:
            return list(iterate_draws(self._stored_draws, self.site_means))
        if (count, seed) not in self._draw_cache:
            self._run_chains(count, seed, thinning=1)
        return self._draw_cache[count, seed]

    def _run_chains(self, count: int, seed: int, thinning: int) -> None:
        """Cache `count` draws from chains that are `thinning` times as long."""
        self._draw_cache.clear()
        # The stock samplers choose their own precision.
        with nullcontext() if self.family.program is None else jax.enable_x64(False):
            draws = self.problem.sample_chains(
                self.posterior, self.site_means, count * thinning, self._count_chains(count), seed
            )
            self._draw_cache[count, seed] = list(draws)[thinning - 1 :: thinning]

    def sample_ensemble_sites(self) -> Iterator[Sites]:
        """Yield `num_draws` draws of the program's sites from the mean-field guide."""
        if self.saved_draws:
            return iterate_draws(self.saved_draws[1], self.site_means)
        defaults = drop_derived_sites(self.site_means)
        return (defaults | draw for draw in sample_ensemble(self.posterior, self.num_draws, 0))

    def _label_draws(self, sites: Sequence[Sites]) -> tuple[Draws, list[str]]:
        """Return the results at `sites`, and a sentence on each way in which the chains failed."""
        chain_count = self._count_chains(len(sites))
        draws = Draws.from_sites(self.problem, sites, self.site_means, chain_count)
        # A fit by NUTS has raised its warning already.
        is_checked = self.chains is None and not self.problem.has_independent_draws
        return draws, describe_sampling_problems(draws.samples, sites) if is_checked else []

    def sample_results(self, count: int, seed: int) -> Draws:
        """Return the results at the draws of `sample_sites`.

        Chains that have not mixed are extended if that is cheap, and otherwise raise a warning.
        """
        sites = self.sample_sites(count, seed)
        draws, problems = self._label_draws(sites)
        value_count = len(sites) * sum(np.size(value) for value in sites[0].values())
        thinning = min(self.problem.max_chain_extension, self.max_draw_values // value_count)
        if problems and thinning > 1:
            self._run_chains(count, seed, thinning)
            draws, problems = self._label_draws(self.sample_sites(count, seed))
        if problems:
            warnings.warn(
                f"The draws behind sd and interval are unreliable. {' '.join(problems)} "
                'Cross-check them with method="nuts".',
                FitWarning,
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )
        return draws

    @cached_property
    def draws(self) -> Draws:
        """Calibrated draws, computed on first use."""
        return self.sample_results(self.num_draws, 0)

    @cached_property
    def ensemble(self) -> Draws:
        """Draws of the mean-field guide, whose spreads are too small."""
        return Draws.from_sites(self.problem, self.sample_ensemble_sites(), self.site_means)

    @property
    def sd(self) -> xr.Dataset:
        """Calibrated standard deviations, laid out like `mean`."""
        return self.draws.sd

    def interval(self, name: str, probability: float = 0.9) -> xr.DataArray:
        """Return a calibrated central interval.

        Args:
            name: A variable of `mean`.
            probability: The posterior mass inside the interval.

        Returns:
            Shape (bound, *mean[name].shape), where `bound` is (lower, upper).

        Raises:
            ValueError: `name` is unknown, or `probability` is not between 0 and 1.
        """
        return self.draws.interval(name, probability)

    @property
    def prior(self) -> str:
        """The name of the prior on the sources; for "auto", the one that was chosen."""
        return self.problem.prior_name

    @property
    def elbo(self) -> float:
        """The lower bound on the log evidence, in nats, for the data in their own units."""
        return float(self.history["terms"].sum())

    @cached_property
    def elbo_error(self) -> float:
        """The error of `elbo` in nats; 0 where it is exact.

        That of a Monte Carlo estimate is its standard error. That of an approximation is its
        distance from such an estimate, with the standard error added in quadrature.
        """
        if self.known_elbo_error is not None:
            return self.known_elbo_error
        solution = Solution(self.posterior, self.site_means, {}, np.zeros(1), True, np.zeros(0))
        with PROGRAM_LOCK:
            estimate = estimate_elbo(self.problem.run_standardized_model, solution, 0)
        gap = sum(estimate.terms.values()) + self.problem.log_jacobian - self.elbo
        return math.hypot(gap, estimate.error)

    @property
    def num_sources(self) -> int:
        """The number of sources; 1 for a fused signal."""
        return self.mean.sizes.get("source", self.problem.source_count)

    @property
    def model(self) -> Callable[..., None]:
        """The NumPyro program, bound to the data and options. With `y=None` it samples the data."""
        return self.problem.model

    @property
    def model_options(self) -> dict[str, Any]:
        """The program's keyword arguments. `ppf.fit(program, y, **model_options)` repeats the fit.

        For a stock model they include every automatic choice, and a copy of its program that
        `ppf.fit` gets with them sees the same standardized data, whether or not it was edited.
        """
        options = self.problem.options.to_kwargs()
        if self.family.program is not None:
            options["shape"] = FittedShape(self.problem.y.shape)
            options["shape"].fit = self.part
        return dict(options)

    @property
    def guide(self) -> Callable[..., None]:
        """The fitted NumPyro guide. It needs no arguments."""
        return self.posterior.guide

    @property
    def params(self) -> dict[str, Any]:
        """The values of every `numpyro.param` in `model` and `guide`."""
        return dict(jax.device_put(self.posterior.params))

    def predict(self) -> xr.DataArray:
        """Return the noise-free observations, shaped and labelled like the data."""
        return self.problem.observations.to_data_array(self.problem.predict(self.site_means))

    def transform(self, y: Any, *, channels: Any = None) -> Fit:
        """Fit new data with the instrument held fixed.

        Args:
            y: New data. Channels are matched by label, or else by position. For `separate`, new
                spectra on the same bins keep the sources and get new weights.
            channels: The indices of the channels in `y`, if it has only some.

        Returns:
            A fit of `y`.

        Raises:
            ValueError: `y` does not match the fit, or the fit is of a user's program.
        """
        if self.family.transform is None:
            raise ValueError("For your own program, hold sites with numpyro.handlers.condition.")
        return self.family.transform(self.part, y, channels)

    def simulate(self, signal: Any, *, seed: int | None = None) -> xr.DataArray:
        """Return each fused sensor's reading of a new signal.

        Args:
            signal: An array with the axes of `mean["signal"]`.
            seed: Adds noise if given.

        Returns:
            Shape (channel, *signal.shape), in the data's units.

        Raises:
            ValueError: `signal` is invalid, or the fit is not a fusion.
        """
        if self.family.simulate is None:
            raise ValueError("Only a fit of `fuse` has sensors to simulate.")
        return self.family.simulate(self.part, signal, seed)

    @cached_property
    def residuals(self) -> Float[np.ndarray, "channel *grid"]:
        """The data minus their prediction, in units of the noise."""
        residuals = self.problem.predict(self.site_means)
        noise_sd = self.problem.compute_residual_sd(self.site_means, self.mean)
        np.subtract(self.problem.observations.values, residuals, out=residuals)
        divisor: np.ndarray = np.where(noise_sd > 0, noise_sd, np.nan)
        residuals /= divisor
        return residuals

    def diagnose(self, thorough: bool = False) -> list[Check]:
        """Return checks of convergence and residuals.

        Args:
            thorough: Adds prior predictive checks and random restarts.
        """
        return run_checks(self.part, thorough)

    def crosscheck(self) -> pd.DataFrame:
        """Compare the ensemble with NUTS.

        Returns:
            For each site: the worst `r_hat` and `ess`, the median distance of the ensemble's mean
            from that of NUTS in standard deviations (`mean_gap`), and the median `sd_ratio`.

        Raises:
            ValueError: The fit's method is not "nuts".
        """
        return compare_with_chains(self)

    def log_evidence(self, num_steps: int = 2000, seed: int = 0) -> tuple[float, float]:
        """Estimate the log evidence by annealed importance sampling, which is tighter than `elbo`.

        It counts every order and sign of the sources that the program cannot tell apart.

        Args:
            num_steps: The number of temperatures.
            seed: Seeds the sampler.

        Returns:
            The estimate and its standard error, in nats.
        """
        model, num_steps = (
            self.problem.run_standardized_model,
            validate_integer("num_steps", num_steps, 1),
        )
        estimate, error = estimate_log_evidence(
            model, self.posterior.to_mean_field(), seed, num_steps
        )
        return estimate + self.problem.log_jacobian, error

    def to_datatree(self, num_draws: int | None = None, seed: int = 0) -> xr.DataTree:
        """Return calibrated draws for ArviZ, with their log densities, predictions and prior.

        Args:
            num_draws: In all; `Fit.num_draws` by default. Stored chains are returned whole.
            seed: Seeds the draws.
        """
        count = self.num_draws if num_draws is None else validate_integer("num_draws", num_draws, 1)
        return build_datatree(self.part, count, seed)

    def plot(self) -> dict[str, Figure]:
        """Return the report's figures, by title."""
        from ppfusion.report.page import create_figures

        return create_figures(self.part)

    def _repr_html_(self) -> str:
        from ppfusion.report.page import render_report

        page = html.escape(render_report(self.part))
        return f'<iframe srcdoc="{page}" width="100%" height="700"></iframe>'

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a netCDF file for `ppf.load`, atomically.

        Raises:
            FileExistsError: `path` exists and `overwrite` is False.
        """
        from ppfusion.storage.writer import write_fit

        with stage_file(Path(path), overwrite) as temporary_path:
            write_fit(self, temporary_path)

    def report(self, path: str | Path, *, overwrite: bool = False, thorough: bool = False) -> None:
        """Write one self-contained web page. `thorough` is as for `diagnose`.

        Raises:
            FileExistsError: `path` exists and `overwrite` is False.
        """
        from ppfusion.report.page import render_report

        with stage_file(Path(path), overwrite) as temporary_path:
            temporary_path.write_text(render_report(self.part, thorough), encoding="utf-8")

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT converged"
        return (
            f"<Fit: {self.problem.title.lower()} by {self.method}, {self.num_sources} source(s), "
            f"elbo {self.elbo:.1f}, {state}>"
        )
