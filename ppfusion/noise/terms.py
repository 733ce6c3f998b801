"""Variational updates of the terms of `InstrumentNoise`, with the prediction held fixed.

A cell's precision is noise_precision x channel weight x bin weight / (scale^2 x shot profile).
Outliers are marginalized in the program; here they enter through their responsibilities.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from ppfusion.distributions.reading import OUTLIER_SCALE, compute_reading_log_density
from ppfusion.noise.precision import noise_prior
from ppfusion.priors import compute_gamma_kl


@dataclass(frozen=True)
class TermConfig:
    """Priors and iteration limits of the noise terms."""

    level_concentration: float = 0.5
    """Channel and bin weights are Gamma(a, a). At 0.5, levels may differ a hundredfold."""
    min_relative_variance: float = 0.01
    """No channel or bin has less variance than this fraction of the median one's."""
    shot_prior: tuple[float, float] = (0.0, 3.0)
    """Normal prior on the logit of shot noise's fraction of the variance at the mean signal."""
    outlier_prior: tuple[float, float] = (-7.0, 1.5)
    """Normal prior on the logit of the outlier rate: 1 cell in 1,000, within a factor of 20."""
    max_outlier_logit: float = -2.0
    """Outliers are rare. More than about one cell in eight would be structure."""
    signal_bin_count: int = 48
    """The shot term is fitted to sums over this many levels of the signal."""
    max_iterations: int = 12
    tolerance: float = 0.005
    """Iteration stops when the log precisions change by less than this, as a root mean square."""


CONFIG = TermConfig()
# Three-point Gauss-Hermite quadrature for a standard Gaussian.
QUADRATURE = ((0.0, 2 / 3), (-math.sqrt(3), 1 / 6), (math.sqrt(3), 1 / 6))


class Cells(NamedTuple):
    """The data and the moments of their prediction. Missing cells are 0 in all arrays."""

    y: Float[np.ndarray, "channel bin"]
    mean: Float[np.ndarray, "channel bin"]
    variance: Float[np.ndarray, "channel bin"]
    is_observed: Bool[np.ndarray, "channel bin"]
    scale: Any
    """The known factor on the noise, which broadcasts against `y`."""


class TermSettings(NamedTuple):
    """The constants of the noise model."""

    terms: tuple[str, ...]
    step: float
    limits: tuple[float, float] | None
    shot_levels: tuple[float, float]
    model_error: float


class TermState(NamedTuple):
    """The noise's variational factors. A term that is absent has None."""

    precision: float
    channel: tuple[np.ndarray, np.ndarray] | None = None
    """The shape and rate of a Gamma factor, as is `bin`."""
    bin: tuple[np.ndarray, np.ndarray] | None = None
    shot: tuple[float, float] | None = None
    """The mean and standard deviation of a Gaussian factor on a logit, as is `outliers`."""
    outliers: tuple[float, float] | None = None


def compute_shot_profile(
    mean: Any, fraction: Any, levels: tuple[float, float], xp: Any = np
) -> Any:
    """Return the variance relative to that at the reference. `levels` is (dark, reference)."""
    dark, reference = levels
    return 1 - fraction + fraction * xp.maximum(mean - dark, 0) / (reference - dark)


def _compute_relative_precision(
    mean: np.ndarray, scale: Any, settings: TermSettings, state: TermState
) -> Any:
    weights = 1 / scale**2
    for factor in (state.channel, state.bin):
        if factor is not None:
            weights = weights * (factor[0] / factor[1]).astype(mean.dtype)
    if state.shot is not None:
        fraction = float(special.expit(state.shot[0]))
        weights = weights / compute_shot_profile(mean, fraction, settings.shot_levels)
    return weights


def _find_clipped(cells: Cells, settings: TermSettings) -> np.ndarray:
    low, high = settings.limits or (-np.inf, np.inf)
    return np.asarray(((cells.y <= low) | (cells.y >= high)) & cells.is_observed)


def compute_outlier_probability(squared: np.ndarray, logit: float) -> np.ndarray:
    """Return each cell's probability of being an outlier, from its squared standardized error."""
    log_odds = logit + squared / 2 - np.log1p(squared / OUTLIER_SCALE**2)
    return np.asarray(special.expit(log_odds - math.log(OUTLIER_SCALE * math.sqrt(math.pi / 2))))


def compute_robust_weight(squared: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Return the expected precision of the scale mixture, relative to an ordinary cell's."""
    return np.asarray(1 - probability + probability * 2 / (OUTLIER_SCALE**2 + squared))


def _fit_logit(
    logits: np.ndarray, log_likelihood: np.ndarray, prior: tuple[float, float]
) -> tuple[float, float]:
    """Return the mode and the Laplace standard deviation of a posterior on an even grid."""
    log_posterior = log_likelihood - ((logits - prior[0]) / prior[1]) ** 2 / 2
    index = int(np.clip(log_posterior.argmax(), 1, len(logits) - 2))
    below, at, above = log_posterior[index - 1 : index + 2]
    spacing = logits[1] - logits[0]
    curvature = max((2 * at - below - above) / spacing**2, prior[1] ** -2)
    shift = np.clip((above - below) / (2 * spacing * curvature), -spacing, spacing)
    return float(logits[index] + shift), float(curvature**-0.5)


def _fit_outlier_rate(outlier_count: float, cell_count: float) -> tuple[float, float]:
    logits = np.linspace(-20, CONFIG.max_outlier_logit, 181)
    log_likelihood = outlier_count * logits - cell_count * np.logaddexp(0, logits)
    return _fit_logit(logits, log_likelihood, CONFIG.outlier_prior)


def _fit_shot_fraction(
    signal: np.ndarray, errors: np.ndarray, is_used: np.ndarray
) -> tuple[float, float]:
    """Maximize over the overall level too. `signal` is 0 at the dark level, 1 at the reference."""
    position = np.log1p(1e3 * signal)
    bins = (position * ((CONFIG.signal_bin_count - 1) / (position.max() + 1e-12))).astype(np.intp)
    counts, signals, sums = (
        np.bincount(bins.ravel(), (values * is_used).ravel()) for values in (1.0, signal, errors)
    )
    logits = np.linspace(-10, 12, 221)
    fractions = special.expit(logits)[:, None]
    profiles = 1 - fractions + fractions * signals / np.maximum(counts, 1)
    total_errors = (sums / profiles).sum(1) + 1e-300
    log_likelihood = -(np.log(profiles) @ counts + counts.sum() * np.log(total_errors)) / 2
    return _fit_logit(logits, log_likelihood, CONFIG.shot_prior)


def _fit_levels(
    errors: np.ndarray, is_used: np.ndarray, y: np.ndarray, axis: int
) -> tuple[Any, Any]:
    """Return the Gamma factors of weights shared along `axis`, and rescale them to mean 1.

    The likelihood cannot tell their scale from noise_precision, and the prior prefers that one.
    """
    shape = CONFIG.level_concentration + is_used.sum(axis, keepdims=True) / 2
    rate = CONFIG.level_concentration + errors.sum(axis, keepdims=True) / 2
    # A dead channel or bin has no noise, and its weight would grow without limit.
    is_varying = np.ptp(y, axis, keepdims=True) > 0
    typical_level = np.median((rate / shape)[is_varying]) if is_varying.any() else 0.0
    rate = np.maximum(rate, shape * typical_level * CONFIG.min_relative_variance)
    return shape, rate * np.mean(shape / rate)


def fit_terms(cells: Cells, settings: TermSettings, held: TermState | None = None) -> TermState:
    """Return the factors of `settings.terms` that maximize the ELBO, by coordinate ascent.

    If `held` is given, its levels and shot noise are kept, and only the rest is fitted.
    """
    terms = settings.terms if held is None else tuple({"outliers"} & set(settings.terms))
    is_used = cells.is_observed & ~_find_clipped(cells, settings)
    count = max(int(is_used.sum()), 1)
    errors = ((cells.y - cells.mean) ** 2 + cells.variance + settings.step**2 / 12) * is_used
    prior_shape, prior_rate = noise_prior(cells.y.size, settings.model_error)

    def fit_precision(weighted_errors: np.ndarray) -> float:
        return float(
            (prior_shape + count / 2) / (prior_rate + weighted_errors.sum(dtype=float) / 2)
        )

    def compute_weights(state: TermState) -> Any:
        return _compute_relative_precision(cells.mean, cells.scale, settings, state)

    state = held or TermState(1.0)
    signal: Any = (
        compute_shot_profile(cells.mean, 1.0, settings.shot_levels) if "shot" in terms else 0
    )
    weights = compute_weights(state)
    scaled = errors * weights
    state = state._replace(precision=fit_precision(scaled))
    if "outliers" in terms:
        # One spike can dominate the mean square, so start from errors cut at an upper quantile.
        start = fit_precision(np.minimum(scaled, np.quantile(scaled, 0.95) + 1e-30))
        state = state._replace(precision=start, outliers=CONFIG.outlier_prior)
    for _ in range(CONFIG.max_iterations if terms else 0):
        previous, robust_errors = state.precision * weights, errors
        if state.outliers is not None:
            squared = errors * previous
            probability = compute_outlier_probability(squared, state.outliers[0]) * is_used
            robust_errors = errors * compute_robust_weight(squared, probability)
            state = state._replace(outliers=_fit_outlier_rate(float(probability.sum()), count))
        if "shot" in terms:
            others = robust_errors * compute_weights(state._replace(shot=None))
            state = state._replace(shot=_fit_shot_fraction(signal, others, is_used))
        for name, axis in (("channel", 1), ("bin", 0)):
            if name in terms:
                absent: dict[str, Any] = {name: None}
                others = robust_errors * compute_weights(state._replace(**absent))
                shape, rate = getattr(state, name) or (1.0, 1.0)
                others *= fit_precision(others.sum(axis, keepdims=True) * shape / rate)
                fitted: dict[str, Any] = {name: _fit_levels(others, is_used, cells.y, axis)}
                state = state._replace(**fitted)
        weights = compute_weights(state)
        state = state._replace(precision=fit_precision(robust_errors * weights))
        if np.mean(np.log(state.precision * weights / previous) ** 2) < CONFIG.tolerance**2:
            break
    return state


def compute_cell_weights(cells: Cells, settings: TermSettings, state: TermState) -> tuple[Any, Any]:
    """Return the weights of a sweep's Gaussian surrogate, and the mask of outliers or None."""
    is_outlier = None
    weights = _compute_relative_precision(cells.mean, cells.scale, settings, state)
    precision = state.precision * weights
    residual = cells.y - cells.mean
    if state.outliers is not None:
        squared = (residual**2 + cells.variance + settings.step**2 / 12) * precision
        probability = compute_outlier_probability(squared, state.outliers[0])
        weights = weights * compute_robust_weight(squared, probability)
        is_outlier = probability > 0.5
    if settings.limits is not None:
        # A clipped cell constrains only a prediction that falls short of its limit.
        overshoot = np.where(cells.y >= settings.limits[1], -residual, residual)
        relaxed = 1 / (1 + np.maximum(overshoot, 0) ** 2 * precision) ** 2
        weights = weights * np.where(_find_clipped(cells, settings), relaxed, 1)
    return weights, is_outlier


def compute_weight_terms(shape: Any, rate: Any, concentration: float) -> tuple[float, float]:
    """Return two ELBO terms of Gamma factors on weights with a Gamma(a, a) prior.

    They are the likelihood's excess over that at the mean weights, and minus the KL divergence.
    """
    excess = (shape - concentration) * (special.digamma(shape) - np.log(shape))
    return float(np.sum(excess)), -compute_gamma_kl(shape, rate, (concentration, concentration))


def compute_elbo_terms(cells: Cells, settings: TermSettings, state: TermState) -> dict[str, float]:
    """Return the likelihood term at `state.precision`, and minus the KL of each term's site.

    The expectation over the prediction is by quadrature, and over the logits to second order.
    """
    rate = None if state.outliers is None else special.expit(state.outliers[0])
    likelihood = 0.0
    sd = np.sqrt(cells.variance)
    for node, node_weight in QUADRATURE:
        mean = cells.mean + node * sd
        precision = state.precision * _compute_relative_precision(
            mean, cells.scale, settings, state
        )
        log_density = compute_reading_log_density(
            cells.y, mean, precision**-0.5, rate, settings.step, settings.limits
        )
        likelihood += node_weight * float(np.sum(log_density * cells.is_observed, dtype=float))
    terms, concentration = {}, CONFIG.level_concentration
    for name, factor in (("channel", state.channel), ("bin", state.bin)):
        if factor is not None:
            excess, terms[f"noise_{name}_weight"] = compute_weight_terms(*factor, concentration)
            likelihood += excess
    for name, logit, prior in (
        ("noise_shot_logit", state.shot, CONFIG.shot_prior),
        ("noise_outlier_logit", state.outliers, CONFIG.outlier_prior),
    ):
        if logit is not None:
            ratio, distance = logit[1] / prior[1], (logit[0] - prior[0]) / prior[1]
            likelihood -= (1 - ratio**2) / 2
            terms[name] = math.log(ratio) + (1 - ratio**2 - distance**2) / 2
    return terms | {"likelihood": float(likelihood)}


def compute_noise_elbo(cells: Cells, settings: TermSettings, state: TermState) -> float:
    """Return all of the ELBO that depends on the noise model, up to a shared constant."""
    prior_shape, prior_rate = noise_prior(cells.y.size, settings.model_error)
    log_prior = prior_shape * math.log(state.precision) - prior_rate * state.precision
    return float(sum(compute_elbo_terms(cells, settings, state).values()) + log_prior)
