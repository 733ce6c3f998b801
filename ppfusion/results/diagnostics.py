"""Checks of a fit's convergence, residuals and prior, each with advice for a failure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from jaxtyping import Float
from numpyro import handlers

from ppfusion.inference.tracing import find_observed_site
from ppfusion.results import convergence
from ppfusion.results.checks import Check
from ppfusion.results.residual_checks import CONFIG as RESIDUAL_CONFIG
from ppfusion.results.residual_checks import ResidualChecker

if TYPE_CHECKING:
    from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class DiagnosticsConfig:
    """Thresholds of the checks that do not concern the residuals."""

    max_cell_count: int = 2**20
    """Residual checks use about this many central cells, which bounds their time."""
    prior_draw_count: int = 40
    """Enough prior predictive draws to show the range of their scale."""
    max_prior_scale_ratio: float = 3.0
    """That range must come within this factor of the data's scale."""
    restart_count: int = 4
    """Each restart costs as much as a fit."""
    restart_tolerance: float = 5.0
    """A restart agrees with the best one if its ELBO is within this many nats."""
    restart_tolerance_per_cell: float = 1e-3
    """The same for each cell, since the convergence tolerance grows with the data."""


CONFIG = DiagnosticsConfig()


def run_checks(fit: Fit, thorough: bool) -> list[Check]:
    """Return the checks that apply to `fit`. `thorough` adds the prior and restart checks."""
    checks = [_check_convergence(fit)]
    checks.extend(fit.problem.run_model_checks(fit.site_means, fit.history))
    if fit.problem.runs_residual_checks:
        checks.extend(_check_residuals(fit))
    if fit.chains is not None:
        checks.append(_check_chains(fit))
    if thorough:
        checks.append(_check_prior_scale(fit))
        checks.extend(_check_restarts(fit))
    return checks


def _check_residuals(fit: Fit) -> Iterator[Check]:
    problem, means = fit.problem.select_checked_cells(fit.site_means, CONFIG.max_cell_count)
    if problem is not fit.problem:
        fit = replace(fit, problem=problem, site_means=means, saved_mean=None)
    residuals, y = map(_select_central_cells, (fit.residuals, problem.observations.values))
    if not np.isfinite(residuals).any():
        return
    # Dividing by the scale first keeps the squares from overflowing.
    y = y / np.float64(problem.observations.scale)
    prediction = _select_central_cells(problem.predict(means)) / np.float64(
        problem.observations.scale
    )
    checker = ResidualChecker(residuals, 1.0, problem.get_advice)
    yield checker.check_outliers(problem.allows_outliers)
    if problem.allows_outliers:
        residuals = np.where(
            np.abs(residuals) > RESIDUAL_CONFIG.outlier_threshold, np.nan, residuals
        )
    is_used = np.isfinite(residuals)
    if not is_used.any():
        return
    error = np.sqrt(np.mean((y - prediction)[is_used] ** 2)) / (y[is_used].std() + 1e-30)
    checker = ResidualChecker(residuals, float(error), problem.get_advice)
    if not problem.noise_model.learns_precision:
        yield checker.check_noise_level()
    for axis_name in problem.noise_check_axes:
        yield from checker.check_even_noise(axis_name, prediction)
    if problem.has_independent_channel_residuals and len(residuals) > 3:
        yield checker.check_channel_pattern()
    yield checker.check_grid_pattern()


def _select_central_cells(values: np.ndarray) -> Float[np.ndarray, "channel bin"]:
    values = values.reshape(len(values), -1)
    num_channels, num_bins = values.shape
    margin = max(num_bins - CONFIG.max_cell_count // num_channels, 0) // 2
    return values[:, margin : num_bins - margin]


def _check_convergence(fit: Fit) -> Check:
    finding = "The bound stopped rising." if fit.converged else "The bound was still rising."
    return Check("Convergence", fit.converged, finding, "Raise max_sweeps.")


def _check_chains(fit: Fit) -> Check:
    table = fit.crosscheck()
    r_hat = table["r_hat"].max()
    divergence_count = table.attrs["divergences"]
    finding = (
        f"The worst R-hat is {r_hat:.2f} and ESS {table['ess'].min():.0f}, "
        f"and {divergence_count} draws diverged."
    )
    advice = "Trust only the sites whose R-hat is near 1, or try a smoother prior."
    return Check(
        "NUTS", bool(r_hat < convergence.CONFIG.max_r_hat and not divergence_count), finding, advice
    )


def _check_prior_scale(fit: Fit) -> Check:
    """Compare the standard deviation of prior predictive data with that of the observed data."""
    fixed_values = fit.params
    if "excess" in fit.site_means:
        fixed_values["excess"] = fit.site_means["excess"]
    model = handlers.substitute(fit.problem.run_standardized_model, fixed_values)

    def simulate_scale_ratio(rng_key: Array) -> Array:
        site = find_observed_site(handlers.trace(handlers.seed(model, rng_key)).get_trace())
        simulated: Array = site["fn"].sample(jax.random.fold_in(rng_key, 1))
        observed_sd: Array = site["value"].std()
        return simulated.std() / observed_sd

    rng_keys = jax.random.split(jax.random.key(0), CONFIG.prior_draw_count)
    ratios = np.asarray(jax.lax.map(simulate_scale_ratio, rng_keys))
    low, high = np.nanmin(ratios), np.nanmax(ratios)
    passed = bool(low < CONFIG.max_prior_scale_ratio and high > 1 / CONFIG.max_prior_scale_ratio)
    finding = (
        f"Data simulated from the prior have {low:.2g} to {high:.2g} times the observed "
        "standard deviation."
    )
    return Check("Prior", passed, finding, "Widen the priors, or rescale the data.")


def _check_restarts(fit: Fit) -> Iterator[Check]:
    """Count the random restarts that reach the best ELBO, if the model has any."""
    result = fit.problem.measure_restart_gaps(fit.site_means, CONFIG.restart_count)
    if result is None:
        return
    elbo_gaps, cell_count = result
    tolerance = max(CONFIG.restart_tolerance, CONFIG.restart_tolerance_per_cell * cell_count)
    agreeing_count = sum(bool(gap < tolerance) for gap in elbo_gaps)
    yield Check(
        "Restarts",
        agreeing_count > 1,
        f"{agreeing_count} of {CONFIG.restart_count} restarts reach the best bound among them.",
        "Fit with several seeds, and keep the highest bound.",
    )
