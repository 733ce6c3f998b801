"""A Gaussian relaxation of the separation program, which proposes its noise model and its rank.

With Gaussian priors on both factors, a variational update is one batched solve in NumPy, and
there are no local optima in the rotation. The program's own ELBO then takes over.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.guide import Posterior
from ppfusion.inference.factorization import compute_svd, estimate_signal_rank
from ppfusion.noise import InstrumentNoise, NoiseModel
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.preprocessing.statistics import NORMAL_MAD

type Matrix = Float[np.ndarray, "channel pixel"]


@dataclass(frozen=True)
class LowRankConfig:
    """Tuned values of the relaxation."""

    round_count: int = 8
    """Alternations of the noise and the factors. The rank rarely changes after three."""
    residual_clip: float = 3.0
    """The robust start clips residuals at this many standard deviations, so spikes add no rank."""
    max_cell_leverage: float = 0.15
    """A cell with this much influence on its own prediction may be a spike fitted as a source."""
    max_leveraged_channel_count: int = 16
    """With more channels, a spike moves the prediction of its pixel little."""
    max_spike_count: int = 2
    """More spikes in one pixel of so few channels cannot be identified."""
    spike_threshold: float = 4.0
    """A studentized residual beyond this many standard deviations is not noise."""
    weak_component_ratio: float = 3.0
    """Uneven noise rarely raises a singular value to this multiple of a typical one."""
    weak_component_count: int = 3
    """Fewer weak components cannot hide the form of the noise."""


CONFIG = LowRankConfig()


class LowRankFit(NamedTuple):
    """The posterior moments of a low-rank prediction, and the noise about it."""

    mean: Matrix
    variance: Matrix
    rank: int
    noise_model: NoiseModel
    precision: float
    kl: float
    """The divergence of both factors from their priors."""


class Components(NamedTuple):
    """The prediction's components and then the residual's, in units of the noise."""

    strengths: Float[np.ndarray, " component"]
    """Singular values, each as it would be without shrinkage."""
    patterns: Float[np.ndarray, "component pixel"]


def _fill_gaps(values: Matrix) -> Matrix:
    """Return `values` with 0 for NaN, several times faster than `np.nan_to_num`."""
    is_missing = np.isnan(values)
    return np.where(is_missing, 0, values) if is_missing.any() else values


def compute_whitening(
    weights: np.ndarray | None,
) -> tuple[Float[np.ndarray, "#channel 1"], Float[np.ndarray, "1 #pixel"]]:
    """Return scales of the channels and of the pixels, whose product is about sqrt(`weights`)."""
    log_scales = np.zeros((1, 1)) if weights is None else np.log(weights + 1e-12) / 2
    channel_scales = np.exp(log_scales.mean(1, keepdims=True) - log_scales.mean())
    return channel_scales, np.exp(log_scales.mean(0, keepdims=True))


def compute_noise_edge(shape: tuple[int, ...]) -> float:
    """Return the singular value above which a component raises the ELBO, for unit noise.

    The threshold is that of Nakajima et al. (2013) for empirical variational Bayes.
    """
    ratio = min(shape) / max(shape)
    tau = 2.5129 * np.sqrt(ratio)
    return float(np.sqrt(max(shape) * (1 + tau) * (1 + ratio / tau)))


def find_components(y: Matrix, fit: LowRankFit, count: int) -> Components:
    """Return the `fit.rank` components of the prediction, and `count` of the residual."""
    weights = fit.noise_model.weights
    cell_precision = compute_cell_precision(y, fit)
    channel_scales, pixel_scales = compute_whitening(weights)
    values, left, right = compute_svd(fit.mean * channel_scales * pixel_scales, fit.rank)
    left, right = left / channel_scales.T, right / pixel_scales
    shrunk = values[: fit.rank] * np.sqrt(((left**2 @ cell_precision) * right**2).sum(1))
    strengths = (shrunk + np.sqrt(shrunk**2 + 4 * sum(y.shape))) / 2
    residual = compute_svd(standardize_residual(y, fit), count)
    return Components(
        np.concatenate([strengths, residual.values]),
        np.vstack([right, residual.right / pixel_scales]),
    )


def compute_cell_precision(y: Matrix, fit: LowRankFit) -> Matrix:
    """Return the precision of each cell's noise, which is 0 where `y` is missing."""
    weights = fit.noise_model.weights
    return np.asarray(fit.precision * ~np.isnan(y) * (1.0 if weights is None else weights))


def standardize_residual(y: Matrix, fit: LowRankFit) -> Matrix:
    """Return the residual in units of the noise. Gaps are 0, and outliers are of order 1."""
    return np.asarray(_fill_gaps(y - fit.mean) * np.sqrt(compute_cell_precision(y, fit)))


def fill_data(y: Matrix, fit: LowRankFit) -> Matrix:
    """Return `y` with its gaps predicted, and its outliers reduced to the size of the noise."""
    scales = np.multiply(*compute_whitening(fit.noise_model.weights)) * fit.precision**0.5
    return np.asarray(fit.mean + standardize_residual(y, fit) / scales)


def fit_low_rank(y: Matrix, noise_model: NoiseModel, max_rank: int) -> LowRankFit:
    """Return the relaxation of `y`, which has unit scale and NaN where it is missing."""
    max_rank = max(min(max_rank, min(y.shape) - 1), 1)

    def fit_robustly(rank: int) -> LowRankFit:
        return _refine_fit(y, _start_robustly(y, noise_model, rank), rank)

    if noise_model.is_robust or noise_model.varies_by_bin:
        fit = fit_robustly(max_rank)
    else:
        scales = np.multiply(*compute_whitening(noise_model.weights))
        start = _truncate_svd(_fill_gaps(y) * scales, scales, noise_model, max_rank)
        fit = _refine_fit(y, start, max_rank)
        model = fit.noise_model
        has_choice = isinstance(model, InstrumentNoise) and model.candidates
        if has_choice and (model.weights is not None or _may_hold_spike(fit)):
            # Spikes and noisy bins hide in components of their own, so also start without them.
            fit = max(fit, fit_robustly(max_rank), key=partial(_compute_elbo, y))
        if has_choice and _has_few_channels(y) and fit.noise_model.is_robust:
            fit = _retry_with_outliers_alone(y, fit, max_rank)
    while fit.noise_model.is_robust and fit.rank > 1 and _may_hold_spike(fit):
        smaller = fit_robustly(fit.rank - 1)
        if _compute_elbo(y, smaller) < _compute_elbo(y, fit):
            break
        fit = smaller
    return fit


def _retry_with_outliers_alone(y: Matrix, fit: LowRankFit, max_rank: int) -> LowRankFit:
    """Return the better of `fit` and one that selects its other terms after fitting the spikes.

    Levels by channel, which spikes suggest at first, can sustain false components.
    """
    model = fit.noise_model
    if not (isinstance(model, InstrumentNoise) and model.varies_by_channel):
        return fit
    model = replace(model, terms=("outliers",), state=None)
    start = _start_robustly(y, replace(model, candidates=(), gains=()), max_rank)
    start = _refine_fit(y, start, max_rank)._replace(noise_model=model)
    return max(fit, _refine_fit(y, start, max_rank), key=partial(_compute_elbo, y))


def _has_few_channels(y: Matrix) -> bool:
    return len(y) <= min(CONFIG.max_leveraged_channel_count, y.shape[1])


def _may_hold_spike(fit: LowRankFit) -> bool:
    _, left, right = compute_svd(fit.mean, fit.rank)
    return bool((left**2).sum(0).max() * (right**2).sum(0).max() > CONFIG.max_cell_leverage)


def _select_initial_rank(values: np.ndarray, shape: tuple[int, ...], is_robust: bool) -> int:
    """Return the rank of the signal, without the many components just above the noise.

    Uneven noise makes them, and they would absorb it. True components return later. If `rank`
    exceeds half of the values, their median is a spike's or a source's. The robust start assumes
    the first, and the plain one the second.
    """
    rank = estimate_signal_rank(values, shape)
    noise_value = float(np.median(values))
    if not is_robust:
        noise_value = min(noise_value, float(values[min(rank, len(values) - 1)]))
    strong_rank = int(np.sum(values > CONFIG.weak_component_ratio * noise_value))
    return strong_rank if 0 < strong_rank <= rank - CONFIG.weak_component_count else rank


def _start_robustly(y: Matrix, model: NoiseModel, max_rank: int) -> LowRankFit:
    """Return the SVD of `y` with clipped residuals, at a rank that grows to cover the signal."""
    mean = np.zeros_like(y)
    is_observed, leverage = ~np.isnan(y), np.zeros(y.shape[1])
    for rank in range(1, max_rank + 1):
        for _ in range(3):
            residual = _fill_gaps(y - mean)
            magnitudes = np.abs(residual)
            deviations = magnitudes.clip(max=np.quantile(magnitudes, 0.9, 0)).sum(0, keepdims=True)
            # This is the error of predicting each bin from the others, so none can fit itself.
            deviations /= np.maximum(is_observed.sum(0), 1) * np.maximum(1 - leverage, 1e-3)
            deviations = np.hypot(deviations, np.median(deviations) + NOISE_FLOOR) / NORMAL_MAD
            values = mean / deviations
            values += np.clip(residual / deviations, -CONFIG.residual_clip, CONFIG.residual_clip)
            singular_values, left, right = compute_svd(values, rank)
            mean = (left.T * singular_values[:rank]) @ right * deviations
            leverage = (right**2).sum(0)
        if rank > _select_initial_rank(singular_values, y.shape, is_robust=True):
            break
    return _truncate_svd(values, 1 / deviations, model, max_rank, is_robust=True)


def _refine_fit(y: Matrix, fit: LowRankFit, max_rank: int) -> LowRankFit:
    """Alternate between the noise, the rank and the factors."""
    selected_rank, is_final = None, False
    for index in range(CONFIG.round_count):
        previous = fit
        # Selection costs ten updates, so it runs only for a new rank, and to confirm the result.
        selects_terms = is_final or fit.rank != selected_rank or index == CONFIG.round_count - 1
        fit, selected_rank = _update_noise(y, fit, selects_terms), fit.rank
        patterns, has_same_rank = _select_patterns(y, fit, max_rank)
        model = fit.noise_model
        is_final = not model.hold_terms().learns_weights or model.has_converged(
            previous.noise_model
        )
        is_final &= has_same_rank and abs(math.log(fit.precision / previous.precision)) < 0.1
        if (is_final and selects_terms) or index == CONFIG.round_count - 1:
            break
        fit = _update_factors(y, patterns, fit)
    return fit


def extend_fit(
    y: Matrix, fit: LowRankFit, model: NoiseModel, axis: int, max_rank: int
) -> LowRankFit:
    """Return the fit of all `y` under `model`, from the `fit` of a sample along `axis`."""
    _, left, patterns = compute_svd(fit.mean, fit.rank)
    if axis == 1:
        patterns = left @ _fill_gaps(y)
    fit = _update_factors(y, patterns, fit._replace(noise_model=model))
    if model.learns_weights:
        fit = _update_noise(y, fit, False)
    if fit.noise_model.weights is not None:
        fit = _update_factors(y, find_components(y, fit, 0).patterns, fit)
        fit = _update_noise(y, fit, False)
    # The whole table may reveal a component that is too weak for the sample.
    patterns, has_same_rank = _select_patterns(y, fit, max_rank)
    return fit if has_same_rank else _update_factors(y, patterns, fit)


def refit_factors(y: Matrix, fit: LowRankFit, mean: Matrix) -> LowRankFit:
    """Return the fit of corrected data `y` from the prediction `mean`, with the noise of `fit`."""
    max_rank, fit = fit.rank, fit._replace(mean=mean)
    for _ in range(CONFIG.round_count):
        patterns, has_same_rank = _select_patterns(y, fit, max_rank)
        previous, fit = fit, _update_factors(y, patterns, fit)
        if has_same_rank and abs(fit.kl - previous.kl) < 1:
            break
    return fit


def _select_patterns(y: Matrix, fit: LowRankFit, max_rank: int) -> tuple[np.ndarray, bool]:
    """Return the components above the noise edge, and whether they are those of `fit`."""
    strengths, patterns = find_components(y, fit, max_rank)
    is_kept = strengths[: len(patterns)] > compute_noise_edge(y.shape)
    is_kept &= np.cumsum(is_kept) <= max_rank
    return patterns[is_kept], bool(is_kept[: fit.rank].all() and not is_kept[fit.rank :].any())


def _truncate_svd(
    data: Matrix, scales: np.ndarray, model: NoiseModel, max_rank: int, is_robust: bool = False
) -> LowRankFit:
    """Return the moments that least squares gives, if `data` are whitened by `scales`."""
    svd = compute_svd(data, max_rank)
    rank = min(_select_initial_rank(svd.values, data.shape, is_robust), max_rank)
    values, left, right = svd.values[:rank], svd.left[:rank], svd.right[:rank]
    row_count, column_count = data.shape
    noise_variance = np.sum(svd.values[rank:] ** 2) / ((row_count - rank) * (column_count - rank))
    noise_variance += NOISE_FLOOR**2 * np.mean(scales**2)
    leverage = 1 - np.outer(1 - (left**2).sum(0), 1 - (right**2).sum(0))
    kl = sum(size * np.log1p(values**2 / (size * noise_variance)).sum() / 2 for size in data.shape)
    mean = (left.T * values) @ right / scales
    variance = noise_variance * leverage / scales**2
    precision = np.median(scales) ** 2 / noise_variance
    return LowRankFit(mean, variance, rank, model, float(precision), float(kl))


def _update_noise(y: Matrix, fit: LowRankFit, selects_terms: bool) -> LowRankFit:
    model = fit.noise_model
    # In noise-free data, terms would only describe rounding error.
    is_noisy = fit.precision * NOISE_FLOOR**2 < 0.1
    model = model.hold_terms(not (selects_terms and is_noisy))
    model = model.update(y, fit.mean, fit.variance, fit.precision)
    if _has_few_channels(y) and 0 < fit.rank < len(y) - 2 and model.is_robust:
        fit = _refit_spiked_pixels(y, fit._replace(noise_model=model))
        model = model.hold_terms().update(y, fit.mean, fit.variance, fit.precision)
    precision = model.precision or model.known_precision
    if np.isnan(precision):
        weights: Any = 1.0 if model.weights is None else model.weights
        errors = weights * ((y - fit.mean) ** 2 + fit.variance)
        precision = 1 / (np.nanmean(errors) + NOISE_FLOOR**2)
    return fit._replace(noise_model=model, precision=float(precision))


def _refit_spiked_pixels(y: Matrix, fit: LowRankFit) -> LowRankFit:
    """Return `fit` with each pixel that has an outlier refitted without its worst cells.

    A spike among few channels distorts its whole pixel, and reweighting recovers only slowly.
    The largest studentized residual identifies it at once.
    """
    model = fit.noise_model
    assert model.outlier_mask is not None
    pixels = np.flatnonzero(model.outlier_mask.any(0))
    scales = compute_whitening(model.weights)[0] * (model.precision or fit.precision) ** 0.5
    basis = compute_svd(fit.mean * scales, fit.rank).left
    values = (y[:, pixels] * scales).T
    is_used = ~np.isnan(values)
    values, rows = _fill_gaps(values), np.arange(len(pixels))
    for _ in range(min(CONFIG.max_spike_count, len(y) - fit.rank - 2) + 1):
        gram = (basis * is_used[:, None]) @ basis.T + 1e-9 * np.eye(fit.rank)
        hat = basis.T @ np.linalg.inv(gram) @ basis
        mean, variance = np.matvec(hat, values * is_used), np.einsum("pcc->pc", hat)
        scores = is_used * (values - mean) ** 2 / np.maximum(1 - variance, 1e-6)
        worst = scores.argmax(1)
        is_used[rows, worst] &= scores[rows, worst] < CONFIG.spike_threshold**2
    fit = fit._replace(mean=fit.mean.copy(), variance=fit.variance.copy())
    fit.mean[:, pixels] = mean.T / scales
    fit.variance[:, pixels] = np.minimum(variance.T, CONFIG.spike_threshold**2) / scales**2
    return fit


def _update_factors(y: Matrix, sources: np.ndarray, fit: LowRankFit) -> LowRankFit:
    """Return `fit` after variational updates of both factors, from those `sources`."""
    rank = len(sources)
    if not rank:
        return fit._replace(mean=np.zeros(y.shape), variance=np.zeros(y.shape), rank=0, kl=0.0)
    cell_precision = compute_cell_precision(y, fit)
    linear_term = cell_precision * _fill_gaps(y)
    mean = sources.T / np.sqrt(np.mean(sources**2, 1))
    factors = [(mean, _compute_outer_products(mean), 0.0)]
    # The first update has a flat prior; each later one has the prior that its last moments imply.
    prior_precisions = [1e-6 * np.eye(rank), np.linalg.pinv(mean.T @ mean / len(mean))]
    for index in range(3):
        mean, moments, _ = factors[-1]
        side = index % 2
        precision = cell_precision.T if side else cell_precision
        # Rows with the same precisions share one covariance.
        gram = (precision[:1] if np.all(precision == precision[:1]) else precision) @ moments
        covariance = np.linalg.inv(gram.reshape(-1, rank, rank) + prior_precisions[side])
        projection = (linear_term.T if side else linear_term) @ mean
        mean = np.einsum("...ij,...j->...i", covariance, projection)
        moments = _compute_outer_products(mean) + covariance.reshape(len(covariance), -1)
        prior = moments.mean(0).reshape(rank, rank)
        prior_precisions[side] = np.linalg.inv(prior)
        log_ratios = np.linalg.slogdet(prior)[1] - np.linalg.slogdet(covariance)[1]
        kl = len(mean) * log_ratios.mean() / 2
        factors.append((mean, moments, kl))
    (sources, source_moments, source_kl), (mixing, mixing_moments, mixing_kl) = factors[-2:]
    mean = mixing @ sources.T
    variance = np.maximum(mixing_moments @ source_moments.T - mean**2, 0)
    return fit._replace(mean=mean, variance=variance, rank=rank, kl=float(source_kl + mixing_kl))


def _compute_outer_products(rows: np.ndarray) -> np.ndarray:
    return np.asarray((rows[:, :, None] * rows[:, None]).reshape(len(rows), -1))


def _compute_elbo(y: Matrix, fit: LowRankFit) -> float:
    """Return the relaxation's ELBO up to a constant, for noise whose level is learned."""
    model, is_observed = fit.noise_model, ~np.isnan(y)
    errors = compute_cell_precision(y, fit) * (_fill_gaps(y - fit.mean) ** 2 + fit.variance)
    floor = fit.precision * (model.extra_squared_error + y.size * NOISE_FLOOR**2)
    likelihood = (is_observed.sum() * np.log(fit.precision) - errors.sum() - floor) / 2
    *_, terms = model.complete_solution(Posterior((), {}), {}, {"likelihood": likelihood}, y)
    return float(sum(terms.values()) - fit.kl)
