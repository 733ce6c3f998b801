"""Least-squares weights of new data on fitted spectra, under the fitted noise model.

Each new spectrum is a row: a channel of a table, or a pixel of a scene.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.guide import Sites
from ppfusion.noise import InstrumentNoise, create_noise_model
from ppfusion.operators import flatten_grid
from ppfusion.separation.drift import Drift, remove_drift, update_drift
from ppfusion.separation.outputs import constrain_factors
from ppfusion.separation.preprocessing import compute_brightness_noise_scale
from ppfusion.separation.problem import SeparationProblem

type Rows = Float[np.ndarray, "row entry"]


@dataclass(frozen=True)
class ProjectionConfig:
    """Iteration counts. They are fixed, so that a row's result does not depend on the others."""

    reweighting_count: int = 8
    """Enough for a spike of a million standard deviations to lose its weight."""
    channel_sweep_count: int = 100
    """Coordinate descent converges slowly on overlapping spectra with a weight at zero."""
    pixel_sweep_count: int = 10
    """Pixels are many, and the ensemble continues from this result."""


CONFIG = ProjectionConfig()


class Projection(NamedTuple):
    """The result for data of the fit's unit scale."""

    weights: Float[np.ndarray, "row source"]
    baseline: Float[np.ndarray, "row term"]
    """The coefficients of each row's own baseline, if it has one."""
    y: Rows
    """The data without their drift, and NaN where they are missing or clipped."""
    prediction: Rows
    noise_sd: Float[np.ndarray, "#row #entry"]
    """Of an ordinary cell."""
    robust_weights: Rows | float
    drift: Drift | None


def project_data(
    problem: SeparationProblem, means: Sites, y: Rows, has_new_pixels: bool
) -> Projection:
    """Fit the rows of `y`, which have the fit's unit scale, with the other factor at `means`."""
    options, model = problem.options, problem.noise_model
    mixing, sources = constrain_factors(options, means)
    spectra = (mixing.T if has_new_pixels else flatten_grid(sources)).astype(float)
    is_signed = np.full(
        len(spectra), (options.prior if has_new_pixels else options.mixing_prior).signed
    )
    design, fixed = spectra, np.zeros((1, 1))
    if options.basis is not None:
        basis = flatten_grid(options.basis)
        if has_new_pixels or len(means["baseline"]) == 1:
            fixed = means["baseline"].T if has_new_pixels else means["baseline"] @ basis
        else:
            design = np.vstack([spectra, basis])
            is_signed = np.append(is_signed, np.ones(len(basis), bool))
    if isinstance(model, InstrumentNoise) and model.limits is not None:
        y = np.where((y <= model.limits[0]) | (y >= model.limits[1]), np.nan, y)

    is_reweighted = model.is_robust or model.is_discrete or options.drift
    is_reweighted |= "noise_shot_logit" in means
    sweep_count = CONFIG.pixel_sweep_count if has_new_pixels else CONFIG.channel_sweep_count
    drift = Drift(np.zeros(len(y)), np.ones(len(y))) if options.drift else None
    has_gaps = np.isnan(y).any()
    aligned, prediction = y, np.nan_to_num(y) if has_gaps else y
    robust_weights: Rows | float = 1.0
    for _ in range(CONFIG.reweighting_count):
        noise_sd = _compute_noise_sd(problem, means, y, prediction, has_new_pixels)
        precision = robust_weights / noise_sd**2
        targets = aligned - fixed
        if has_gaps or drift is not None:
            precision = precision * ~np.isnan(aligned)
            targets = np.nan_to_num(targets)
        weights = _solve_rows(design, targets, precision, is_signed, sweep_count)
        prediction = weights @ design + fixed
        if not is_reweighted:
            break
        if drift is not None:
            slopes = np.gradient(prediction, axis=1)
            drift = update_drift(aligned - prediction, slopes, precision, drift.mean)
            aligned = remove_drift(y, prediction, drift.mean)
        residuals = np.nan_to_num(aligned - prediction) / noise_sd
        robust_weights = model.compute_robust_weights(residuals, means)
    source_weights, baseline = np.split(weights, [len(spectra)], 1)
    return Projection(
        source_weights, baseline, aligned, prediction, noise_sd, robust_weights, drift
    )


def _compute_noise_sd(
    problem: SeparationProblem, means: Sites, y: Rows, prediction: Rows, has_new_pixels: bool
) -> np.ndarray:
    """Return the fitted noise for new rows, which have the median level of the fitted ones."""

    def arrange_as_row(values: np.ndarray) -> np.ndarray:
        if np.ndim(values) < 2:
            return values
        values = flatten_grid(values)
        return np.asarray(np.median(values.T if has_new_pixels else values, 0, keepdims=True))

    options = problem.options
    scale = arrange_as_row(options.noise_scale)
    if problem.preprocessing.reports_abundances and problem.noise_model.learns_precision:
        scale = compute_brightness_noise_scale(y.T).T
    sites = {name: arrange_as_row(mean) for name, mean in means.items() if name.startswith("noise")}
    sd = create_noise_model(options.noise, scale).compute_sd(sites, lambda: prediction)
    total_sd: np.ndarray = sd * problem.compute_departure_factor(means)
    return np.atleast_2d(total_sd)


def _solve_rows(
    design: Float[np.ndarray, "term entry"],
    targets: Rows,
    precision: Float[np.ndarray, "#row #entry"],
    is_signed: np.ndarray,
    sweep_count: int,
) -> Float[np.ndarray, "row term"]:
    """Return weighted least-squares coefficients, which are non-negative unless `is_signed`."""
    count = len(design)
    precision = np.broadcast_to(precision, (len(precision), targets.shape[1]))
    products = (design[:, None] * design).reshape(count**2, -1)
    gram = (precision @ products.T).reshape(-1, count, count)
    diagonal = np.diagonal(gram, axis1=1, axis2=2) + 1e-30
    linear_term = (precision * targets) @ design.T
    inverse = np.linalg.inv(gram + 1e-10 * diagonal[..., None] * np.eye(count))
    lower_limits = np.where(is_signed, -np.inf, 0)
    result: np.ndarray = np.maximum((inverse @ linear_term[..., None])[..., 0], lower_limits)
    for _ in range(sweep_count):
        for term in range(count):
            gradient = linear_term[:, term] - (gram[:, term] * result).sum(1)
            updated = result[:, term] + gradient / diagonal[:, term]
            result[:, term] = np.maximum(updated, lower_limits[term])
    return result
