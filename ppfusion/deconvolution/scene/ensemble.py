"""The paper's mean-field guide about a scene's mode, and its ELBO.

The factors have the conditional standard deviations. The field's expectations are in closed form,
and those of the points and the instrument are to second order.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.scene import periodic, point_fit
from ppfusion.deconvolution.scene.refinement import SceneFit
from ppfusion.deconvolution.scene.sites import convert_to_sites
from ppfusion.deconvolution.scene.state import KNOWN, Points, SceneData, SceneState, render_points
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.distributions import truncated_normal
from ppfusion.distributions.tilt import tilt_prior
from ppfusion.guide import Posterior, make_factor
from ppfusion.inference.row_updates import SitePosterior
from ppfusion.inference.solution import Solution
from ppfusion.models.deconvolution import BACKGROUND_SD
from ppfusion.models.scene import create_roughness_spectra, get_shape_prior
from ppfusion.priors import Hyper, Prior, compute_statistics


class Factor(NamedTuple):
    """The guide of one site, with that of its hyperparameters."""

    name: str
    posterior: Posterior
    elbo_term: float
    """Minus the KL divergence from the prior."""
    misfit: float = 0.0
    """The nats that its spread costs the likelihood, unless the prediction's variance has them."""


def _build_normal_factor(
    name: str, loc: np.ndarray, scale: np.ndarray, prior_loc: Any, prior_scale: Any
) -> Factor:
    ratio = np.square(scale / prior_scale, dtype=float)
    distance = np.square((loc - prior_loc) / prior_scale)
    kl = ratio + distance - 1 - np.log(ratio)
    misfit = np.maximum(1 - ratio, 0)
    posterior = make_factor(name, "normal", loc=loc, scale=scale)
    return Factor(name, posterior, -float(kl.sum()) / 2, float(misfit.sum()) / 2)


@partial(jax.jit, static_argnums=0)
def _tilt_rows(
    prior: Prior, hyper: Hyper, mean: Array, precision: Array
) -> tuple[SitePosterior, Array, Array, Array]:
    """Return the factor, its mean, its term of the ELBO and its misfit."""
    pieces = prior.pieces(hyper)
    if prior.per_source:
        pieces = jax.tree.map(lambda values: values[:, None], pieces)
    tilted = tilt_prior(pieces, mean * precision, precision)
    statistics = compute_statistics(pieces, tilted, jnp.ones_like(mean))
    term = prior.update_hyper(hyper, statistics)[1] - tilted.kl.sum()
    site = SitePosterior(hyper, statistics, mean * precision, precision)
    return site, tilted.mean, term, (precision * tilted.variance).sum() / 2


def _build_tilted_factor(
    name: str, prior: Prior, mode: np.ndarray, precision: Any
) -> tuple[Factor, np.ndarray]:
    """Return the factor of a (channel, ...) site whose likelihood peaks at `mode`, and its mean."""
    rows = [
        np.broadcast_to(v, mode.shape).reshape(len(mode), -1).T.astype(np.float32)
        for v in (mode, precision)
    ]
    hyper = prior.broadcast_hyper(prior.initialize_hyper(float(np.abs(mode).mean())), len(rows[0]))
    site, mean, term, misfit = jax.device_get(_tilt_rows(prior, hyper, *rows))
    posterior = site.build_posterior(
        name, prior, lambda values: values.T.reshape(-1, *mode.shape[1:])
    )
    return Factor(name, posterior, float(term), float(misfit)), mean.T.reshape(mode.shape)


def _compute_precision(data: SceneData, change: np.ndarray) -> np.ndarray:
    """Return, for each channel, the curvature along a unit step that has this effect."""
    total = np.sum(data.weight * change**2, tuple(range(1, change.ndim)), dtype=float)
    return np.asarray(total + 1)


def build_instrument_factors(
    data: SceneData, state: SceneState, options: DeconvolutionOptions
) -> tuple[list[Factor], SceneState]:
    """Return the factors of the mixing weights and the kernels, and `state` at their means."""
    scene = state.render_field(data.zero_border)
    scene[0] += render_points(state.points, state.grid, data.zero_border)
    unit = replace(state, mixing=np.ones_like(state.mixing))
    precisions = [_compute_precision(data, unit.blur_scene(source[None])) for source in scene]
    factor, mixing = _build_tilted_factor(
        "mixing", options.mixing_prior, state.mixing, np.transpose(precisions)
    )
    factors, parameters = [factor], state.kernel_parameters
    if state.kernel_form == "free":
        mixed = np.tensordot(state.mixing, scene[state.grid.interior_index], 1)
        precision = _compute_precision(data, mixed).reshape(-1, *[1] * len(data.space))
        factor, parameters = _build_tilted_factor(
            "kernels", options.kernel_prior, state.kernels, precision
        )
        factors.append(factor)
    elif state.kernel_form != KNOWN:
        step, blurred = 1e-3, state.blur_scene(scene)
        changes = [
            replace(state, kernel_parameters=parameters + change).blur_scene(scene) - blurred
            for change in step * np.eye(parameters.shape[1])
        ]
        scale = np.transpose([_compute_precision(data, change / step) for change in changes])
        prior = get_shape_prior(state.kernel_form, state.grid.taps)
        factors.append(_build_normal_factor("kernel_shape", parameters, scale**-0.5, *prior))
    return factors, replace(state, mixing=mixing, kernel_parameters=parameters)


def build_background_factors(
    data: SceneData, state: SceneState, plane: slice | int
) -> list[Factor]:
    """Return the factors of the background's level and shape."""
    axes = tuple(range(-len(data.space), 0))
    precision = np.tensordot(data.weight, data.basis**2, (axes, axes)) + BACKGROUND_SD**-2
    loc, scale = state.background[:, plane], precision[:, plane] ** -0.5
    return [
        _build_normal_factor(name, loc[..., terms], scale[..., terms], 0, BACKGROUND_SD)
        for name, terms in (("background", 0), ("background_shape", slice(1, None)))
    ]


def compute_point_sds(data: SceneData, state: SceneState) -> Points:
    """Return the conditional standard deviations of the points' fluxes and positions."""
    equations = point_fit.build_normal_equations(
        data.subtract_frames(state.predict_field(data)), state.fix_instrument()
    )
    scales, layout = np.diag(equations.curvature) ** -0.5, equations.layout
    return Points(scales[layout.flux], scales[layout.position])


def build_point_factors(
    points: Points,
    sds: Points,
    flux_prior: tuple[float, float],
    space: tuple[int, ...],
    plane: slice | int,
) -> list[Factor]:
    """Return the factors of the fluxes and of the positions, in a frame of shape `space`."""
    flux, flux_sd, (median, log_sd) = points.flux[:, plane], sds.flux[:, plane], flux_prior
    params = {"points.median": np.float32(median), "points.log_sd": np.float32(log_sd)}
    posterior = make_factor("point_flux", "rectified", loc=flux, scale=flux_sd)
    posterior |= Posterior((), jax.tree.map(np.asarray, params))
    terms = scipy.stats.lognorm.logpdf(flux, log_sd, scale=median)
    terms += scipy.stats.norm.entropy(scale=flux_sd)
    centre = np.array(space) / 2
    return [
        Factor("point_flux", posterior, float(terms.sum()), flux.size / 2),
        _build_normal_factor("point_position", points.position, sds.position, centre, centre),
    ]


def _compute_root_variance(data: SceneData, state: SceneState) -> np.ndarray:
    """Return the guide's optimal variance V of the root, which adds light too.

    It solves 1 / V = curvature + 2 weight V, where the last term is the cost of that light.
    """
    assert state.field is not None
    field, support = state.field, state.create_support(data.zero_border)
    weights = periodic.fold_values(data.weight.astype(np.float32), state.frame_origin, field.period)
    weight, sharp_weight = (
        np.tensordot(state.mixing.T**2, periodic.convolve_values(weights, kernels, True), 1)
        for kernels in (state.kernels, state.kernels**2)
    )
    weight, sharp_weight = support * weight.clip(0), support * sharp_weight.clip(0)
    prior = field.precisions @ create_roughness_spectra(field.period).mean(state.grid.axes)
    curvature = 4 * sharp_weight * field.root**2 + prior.reshape(-1, *[1] * (field.root.ndim - 1))
    discriminant = curvature**2 + 8 * (weight + 2 * sharp_weight)
    return np.asarray(2 / (curvature + np.sqrt(discriminant)), np.float32)


def _build_root_factors(
    state: SceneState, variances: np.ndarray, plane: slice | int, counted: Any
) -> list[Factor]:
    assert state.field is not None
    field, axes = state.field, state.grid.axes
    spectra = create_roughness_spectra(field.period)
    params = Posterior((), {"smooth.precisions": np.asarray(field.precisions, np.float32)})
    factors = []
    for source, (root, variance) in enumerate(zip(field.root, variances)):
        prior = np.tensordot(field.precisions[source], spectra, 1).astype(float)
        mean_prior, mean_log_prior = (
            scipy.fft.irfftn(values, field.period).flat[0] for values in (prior, np.log(prior))
        )
        filtered = scipy.fft.irfftn(prior * scipy.fft.rfftn(root, axes=axes), field.period, axes)
        kl = root * filtered + mean_prior * variance - 1 - mean_log_prior - np.log(variance)
        name = f"smooth_root_{source}"
        posterior = make_factor(name, "normal", loc=root[plane], scale=variance[plane] ** 0.5)
        factors.append(Factor(name, posterior | params, -float(np.sum(counted * kl)) / 2))
    return factors


def _predict_field_spread(
    data: SceneData, state: SceneState, variance: np.ndarray
) -> tuple[Frames, Frames]:
    """Return what the root's `variance` adds to the prediction's mean and to its variance."""
    assert state.field is not None
    variance = variance * state.create_support(data.zero_border)
    squares = replace(
        state, kernel_form=KNOWN, kernel_parameters=state.kernels**2, mixing=state.mixing**2
    )
    spread = squares.blur_periodic(4 * state.field.root**2 * variance + 2 * variance**2)
    return state.blur_periodic(variance), spread.clip(0)


def _build_excess_factor(
    data: SceneData, prediction: Frames
) -> tuple[Factor, np.ndarray, np.ndarray]:
    """Return the factor of the clipped cells' excess, with its mean and variance."""
    loc, scale = (prediction - data.y)[data.clipped], data.noise_sd[data.clipped]
    centre = jnp.asarray(loc / scale, jnp.float32)
    _, above_mode, variance = jax.device_get(truncated_normal.compute_moments(centre))
    entropy = np.asarray(truncated_normal.compute_entropy(centre)) + np.log(scale)
    posterior = make_factor("excess", "rectified", loc=loc, scale=scale)
    factor = Factor("excess", posterior, float(entropy.sum(dtype=float)))
    return factor, np.maximum(loc, 0) + scale * above_mode, scale**2 * variance


def build_cell_factors(
    data: SceneData, state: SceneState, centre: SceneState, plane: slice | int, counted: Any = 1
) -> tuple[list[Factor], Frames, Frames, Frames]:
    """Return the factors of the field and of the clipped cells' excess.

    With them come the data plus that excess, and the mean and variance of their prediction.
    `centre` is `state` with the instrument's means. The field's KL is summed where it is `counted`.
    """
    factors: list[Factor] = []
    y, mean, variance = data.y.copy(), centre.predict(data), np.zeros(data.y.shape, np.float32)
    if state.field is not None:
        root_variance = _compute_root_variance(data, state)
        factors += _build_root_factors(state, root_variance, plane, counted)
        added_light, variance = _predict_field_spread(data, centre, root_variance)
        mean = mean + added_light
    if data.clipped.any():
        factor, excess, excess_variance = _build_excess_factor(data, state.predict(data))
        factors.append(factor)
        y[data.clipped] += excess
        variance[data.clipped] += excess_variance
    return factors, y, mean, variance


def build_solution(fit: SceneFit, options: DeconvolutionOptions, has_planes: bool) -> Solution:
    """Return the mode as the means, with the guide about it."""
    state, data, plane = fit.state, fit.data, slice(None) if has_planes else 0
    modes = convert_to_sites(state, has_planes)
    factors, centre = build_instrument_factors(data, state, options)
    factors += build_background_factors(data, state, plane)
    if len(state.points.flux):
        sds = compute_point_sds(data, state)
        flux_prior = point_fit.compute_flux_prior(point_fit.sum_log_flux(state.points))
        factors += build_point_factors(state.points, sds, flux_prior, data.space, plane)
    cell_factors, y, mean, variance = build_cell_factors(data, state, centre, plane)
    factors += cell_factors
    if data.clipped.any():
        modes["excess"] = np.maximum(factors[-1].posterior.params["excess.loc"], 0)

    noise = fit.noise._replace(model=fit.noise.model.map_arrays(lambda values: values[:, plane]))
    posterior, means, _ = noise.build_posterior(y[:, plane])
    terms = noise.compute_elbo_terms(y[:, plane], mean[:, plane], variance[:, plane])
    for factor in factors:
        posterior |= factor.posterior
        terms[factor.name] = factor.elbo_term
    terms["likelihood"] -= math.fsum(factor.misfit for factor in factors)
    hyperparameters = {
        name: value
        for name, value in posterior.params.items()
        if name.startswith(("points.", "smooth."))
    }
    means = posterior.compute_gamma_means() | means | modes | hyperparameters
    return Solution(posterior, means, terms, np.array(fit.trace), fit.converged, np.zeros(0))
