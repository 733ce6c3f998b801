"""Connects a scene's fit to the shared noise models, which act through the cells' weights."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool
from scipy import ndimage

from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene import proposals
from ppfusion.deconvolution.scene.config import PROPOSAL_CONFIG as CONFIG
from ppfusion.deconvolution.scene.state import SceneData
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.distributions.reading import compute_reading_log_density
from ppfusion.guide import Posterior, Sites, make_gamma_factor
from ppfusion.noise import GaussianNoise, InstrumentNoise, NoiseModel
from ppfusion.noise.precision import NOISE_FLOOR, noise_prior
from ppfusion.noise.terms import QUADRATURE
from ppfusion.preprocessing.statistics import DIFFERENCE_VARIANCES, NORMAL_MAD, fill_missing


class NoiseFit(NamedTuple):
    """A fitted noise model, and the Gamma factor of the precision that its weights multiply."""

    model: NoiseModel
    shape: float
    rate: float

    @property
    def precision(self) -> float:
        return self.shape / self.rate if self.model.learns_precision else self.model.known_precision

    def build_posterior(self, y: np.ndarray) -> tuple[Posterior, Sites, dict[str, float]]:
        """Return the factors and means of the noise's sites, and the model's part of the ELBO."""
        posterior = make_gamma_factor("noise_precision", self.shape, self.rate)
        means = {"noise_precision": np.asarray(self.precision, np.float32)}
        prior_shape, prior_rate = noise_prior(y.size)
        log_prior = scipy.stats.gamma.logpdf(self.precision, prior_shape, scale=1 / prior_rate)
        entropy = scipy.stats.gamma.entropy(self.shape, scale=1 / self.rate)
        terms = {"likelihood": 0.0, "noise_precision": float(log_prior + entropy)}
        return self.model.complete_solution(posterior, means, terms, y)

    def compute_elbo_terms(
        self, y: np.ndarray, mean: np.ndarray, variance: np.ndarray
    ) -> dict[str, float]:
        """Return the likelihood and the noise's terms, given the moments of the prediction."""
        model, (_, means, terms) = self.model, self.build_posterior(y)
        if model.has_closed_form_elbo and not model.is_discrete:
            weights = 1.0 if model.weights is None else model.weights
            errors = weights * ((y - mean) ** 2 + variance)
            densities = (math.log(self.precision / (2 * math.pi)) - self.precision * errors) / 2
            return terms | {"likelihood": terms["likelihood"] + np.nansum(densities, dtype=float)}
        likelihood, is_observed = 0.0, ~np.isnan(y)
        y = np.nan_to_num(y)
        for node, weight in QUADRATURE:
            value = mean + node * np.sqrt(variance)
            sd = model.compute_cell_sd(means, partial(np.asarray, value))
            densities = compute_log_density(model, means, y, value, sd)
            likelihood += weight * float(np.sum(densities * is_observed, dtype=float))
        return terms | {"likelihood": likelihood}


def compute_log_density(
    model: NoiseModel, means: Sites, y: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> np.ndarray:
    """Return the log density of each of `y`, which has unit scale."""
    if model.is_discrete:
        y, mean = np.round(y * model.scale), mean * model.scale
    if not isinstance(model, InstrumentNoise):
        return model.compute_log_density(y, mean, sd)
    rate = scipy.special.expit(means["noise_outlier_logit"]) if model.is_robust else None
    return np.asarray(compute_reading_log_density(y, mean, sd, rate, model.step))


def _fit_noise(
    y: Frames, model: NoiseModel, mean: Frames, variance: Frames, precision: float
) -> NoiseFit:
    model = model.update(y, mean, variance, precision)
    weights = 1.0 if model.weights is None else model.weights
    squared_error = np.nansum(weights * ((y - mean) ** 2 + variance), dtype=float)
    shape, rate = noise_prior(y.size)
    rate += (squared_error + model.extra_squared_error) / 2
    return NoiseFit(model, shape + np.isfinite(y).sum() / 2, rate)


def _compute_sd(fit: NoiseFit, y: Frames, mean: Frames) -> Frames:
    sd = fit.model.compute_sd(fit.build_posterior(y)[1], lambda: mean)
    return np.broadcast_to(np.maximum(sd, NOISE_FLOOR), y.shape).astype(np.float32)


def _compute_high_pass(y: Frames) -> Frames:
    """Return the finest detail of `y`, scaled so that white noise keeps its variance."""
    for axis in range(2, y.ndim):
        order = min(2 if y.ndim > 3 else 4, y.shape[axis] - 1)
        padding = (
            [(0, 0)] * axis + [(order // 2, (order + 1) // 2)] + [(0, 0)] * (y.ndim - axis - 1)
        )
        y = np.pad(np.diff(y, order, axis), padding, "edge") / DIFFERENCE_VARIANCES[order] ** 0.5
    return y


def require_outliers(model: InstrumentNoise) -> InstrumentNoise:
    """Return `model` with outliers as a term, and no longer as a candidate."""
    candidates = tuple(term for term in model.candidates if term != "outliers")
    return replace(model, terms=tuple(sorted({*model.terms, "outliers"})), candidates=candidates)


def exclude_outliers(model: NoiseModel) -> NoiseModel:
    """Return `model` without the automatic outlier term, if it has one."""
    if not isinstance(model, InstrumentNoise):
        return model
    terms, candidates = (
        tuple(term for term in names if term != "outliers")
        for names in (model.terms, model.candidates)
    )
    return replace(model, terms=terms, candidates=candidates)


def _estimate_sd(y: Frames, model: NoiseModel) -> Frames:
    """Return each cell's noise, from the finest detail of the data in place of residuals."""
    mean = ndimage.gaussian_filter(fill_missing(y, y.ndim - 2), 1, axes=range(2, y.ndim))
    detail = _compute_high_pass(y)
    if isinstance(model, InstrumentNoise):
        # Spikes and sharp edges leak into the detail, where the outlier term absorbs them.
        model = require_outliers(model)
    elif model.learns_precision:
        axes = tuple(range(int(model.varies_by_channel), y.ndim))
        level = np.ma.filled(
            np.ma.median(np.ma.masked_invalid(np.abs(detail)), axes, keepdims=True), 0
        )
        if model.varies_by_channel or not level.all():
            return np.broadcast_to(np.hypot(level / NORMAL_MAD, NOISE_FLOOR), y.shape)
        detail, model = detail.clip(-6 * level, 6 * level), GaussianNoise()
    return _compute_sd(_fit_noise(mean + detail, model, mean, np.zeros_like(mean), 1.0), y, mean)


def create_data(
    y: Frames,
    clipped: Bool[np.ndarray, "channel plane *space"],
    model: NoiseModel,
    zero_border: bool,
    masks_spikes: bool,
) -> SceneData:
    """Return the data with model-free weights, under which all candidates are compared."""
    noise_sd = _estimate_sd(np.where(clipped, np.nan, y), model)
    top = np.nanquantile(np.abs(y), 0.999) if np.isfinite(y).any() else 1.0
    noise_sd = np.hypot(noise_sd, np.float32(CONFIG.min_relative_noise * top + NOISE_FLOOR))
    is_used = ~np.isnan(y)
    if masks_spikes:
        is_used &= ~proposals.detect_spikes(y, noise_sd)
    return SceneData(y, clipped, is_used * noise_sd**-2.0, noise_sd, zero_border, masks_spikes)


def remove_leakage(data: SceneData, kernels: Kernels, model: NoiseModel) -> SceneData:
    """Return `data` with even noise, if sharp `kernels` let the scene into the noise's estimate.

    Noise that starts too high where the scene is bright can keep its detail from being fitted.
    """
    padded = np.pad(kernels[:, None], [(0, 0)] * 2 + [(4, 4)] * (kernels.ndim - 1))
    leakage = np.sqrt(np.sum(_compute_high_pass(padded) ** 2) / np.sum(kernels**2))
    y = data.y[data.weight > 0]
    if (
        not model.learns_precision
        or not y.size
        or leakage * np.quantile(y, 0.99) < np.quantile(data.noise_sd, 0.99)
    ):
        return data
    dark_sd = np.quantile(data.noise_sd, 0.1, tuple(range(1, data.y.ndim)), keepdims=True)
    noise_sd = np.broadcast_to(dark_sd, data.y.shape).astype(np.float32)
    return replace(data, noise_sd=noise_sd, weight=(data.weight > 0) * noise_sd**-2.0)


def update_noise(
    data: SceneData, model: NoiseModel, prediction: Frames, leverage: Frames | float
) -> tuple[SceneData, NoiseFit]:
    """Return the data with the weights of the refitted `model`.

    `leverage` is the variance of each cell's prediction, as a fraction of its noise variance.
    """
    y = np.where(data.clipped, np.nan, data.y)
    prediction = prediction.astype(np.float32)
    # At the fixed point this averages to leverage * noise_sd^2, and it gets there in fewer updates.
    variance = np.nan_to_num(y - prediction) ** 2
    if np.ndim(leverage):
        # A cell's own square would amplify its largest residuals into outliers.
        variance = np.minimum(variance, (CONFIG.spike_threshold * data.noise_sd) ** 2)
        variance = ndimage.uniform_filter(variance, 3, axes=range(2, y.ndim)).clip(0)
    variance *= np.float32(leverage / (1 - leverage))
    fit = _fit_noise(y, model, prediction, variance, float(np.median(data.noise_sd)) ** -2)
    noise_sd = _compute_sd(fit, y, prediction)
    weight = fit.precision * (1.0 if fit.model.weights is None else fit.model.weights)
    is_ordinary = data.clipped
    if isinstance(model, InstrumentNoise):
        # A few photons on a dark sky are far in a Gaussian's tail, but are not an outlier.
        is_ordinary = is_ordinary | (np.abs(y - prediction) < CONFIG.spike_threshold * model.step)
    weight = np.where(
        is_ordinary, noise_sd**-2.0, np.minimum(weight, noise_sd**-2.0 * 2)
    ) * ~np.isnan(data.y)
    return replace(data, weight=weight, noise_sd=noise_sd), fit
