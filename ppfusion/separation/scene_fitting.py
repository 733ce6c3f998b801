"""The fit of a scene under the abundance prior, from a fit that has its count and its noise."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from ppfusion.choices import Choice
from ppfusion.distributions.abundance import ABSENT_RATE
from ppfusion.guide import Posterior, Sites, make_factor
from ppfusion.inference.solution import Solution
from ppfusion.joint_priors import Abundance
from ppfusion.models.components import build_variation_prior
from ppfusion.operators import flatten_grid
from ppfusion.priors import Fixed
from ppfusion.separation.conditional import ConditionalData, replace_factors
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.scene.config import SceneConfig
from ppfusion.separation.scene.posterior import SceneModel
from ppfusion.separation.scene.projection import find_lit_pixels, propose_projections
from ppfusion.separation.scene.search import maximize_likelihood

CONFIG = SceneConfig()


def fit_scene(
    problem: SeparationProblem, solution: Solution, seed: int
) -> tuple[SeparationProblem, Solution, tuple[Choice, ...]]:
    """Return the program with the abundance prior and variable spectra, and its solution.

    Raises:
        ValueError: There are more materials than channels or pixels.
    """
    count, rng = problem.options.num_sources, np.random.default_rng(seed)
    preprocessing = replace(problem.preprocessing, reports_abundances=True)
    if count < 2:
        gains = flatten_grid(solution.means["sources"]).mean(1)
        preprocessing = replace(preprocessing, mixing_gains=gains)
        return replace(problem, preprocessing=preprocessing), solution, ()
    data = ConditionalData.from_means(problem, solution.means)
    lit_pixels = np.flatnonzero(find_lit_pixels(data.y))
    if count > min(len(data.y), len(lit_pixels)):
        raise ValueError(
            f'prior="abundance" needs a channel and a pixel for each material, but there are '
            f"{count} materials, {len(data.y)} channels and {len(lit_pixels)} lit pixels."
        )
    y = data.y[:, rng.permutation(lit_pixels)[: CONFIG.max_pixel_count]].astype(float)
    model, prior, choices = _select_model(y, count, len(lit_pixels), rng)
    mixing = model.projection.restore_spectra(model.parameters.vertices)
    is_signed = bool(solution.means["mixing"].min() < 0)
    mixing = mixing if is_signed else np.maximum(mixing, 0)
    sources = model.infer_amounts(data.y)

    # One precision for each channel suffices for the width of the guide.
    variance = 1 / np.outer(data.weights.mean(1) + 1e-6, (sources**2).sum(1))
    family, rate = "normal" if is_signed else "rectified", float(1 / np.abs(mixing).mean())
    log_prior = mixing.size * (np.log(rate / (1 + is_signed)) - 1)
    error_change = float(np.vdot(data.weights @ sources.T**2, variance))
    solution = replace_factors(
        solution,
        make_factor("mixing", family, loc=mixing, scale=variance**0.5),
        {"mixing": mixing},
        {"mixing": float(log_prior + (np.log(2 * np.pi * variance) + 1).sum() / 2)},
        error_change - data.compute_solution_error(solution),
    )
    problem = replace(
        problem,
        options=replace(problem.options, mixing_prior=Fixed((1.0,), (rate,), mirrored=is_signed)),
        preprocessing=replace(preprocessing, mixing_gains=_fit_gains(sources)),
    )
    return *_replace_pixels(problem, solution, data, model, prior, sources), choices


def transform_scene(
    fitted: SeparationProblem, fitted_means: Sites, problem: SeparationProblem, solution: Solution
) -> tuple[SeparationProblem, Solution]:
    """Return a fit of new pixels with known spectra, continued under the prior of `fitted`."""
    assert isinstance(fitted.options.prior, Abundance)
    model = SceneModel.from_fit(fitted.options, fitted.preprocessing, fitted_means)
    solution = solution._replace(means=solution.means | {"mixing": fitted_means["mixing"]})
    data = ConditionalData.from_means(problem, solution.means)
    error = data.compute_solution_error(solution, knows_mixing=True)
    solution = replace_factors(solution, Posterior((), {}), {}, {}, -error)
    sources = model.infer_amounts(data.y)
    return _replace_pixels(problem, solution, data, model, fitted.options.prior, sources)


def _select_model(
    y: Float[np.ndarray, "channel pixel"], count: int, pixel_count: int, rng: np.random.Generator
) -> tuple[SceneModel, Abundance, tuple[Choice, ...]]:
    """Return the better of the fits with varying and with constant brightness."""
    fits = []
    for projection in propose_projections(y, count):
        points, brightness = projection.project_pixels(y)
        parameters, score = maximize_likelihood(points, projection.noise_variance, count, rng)
        log_brightness = np.log(brightness)
        sd = max(float(log_brightness.std()), CONFIG.constant_brightness_sd)
        if (axis := projection.brightness_axis) is not None:
            # The density of the brightness, and the Jacobian of the division by it.
            score += np.log(np.linalg.norm(axis) / sd) - (np.log(2 * np.pi) + 1) / 2
            score -= (points.shape[1] + 1) * log_brightness.mean()
        prior = Abundance(
            tuple(np.maximum(np.exp(parameters.log_weights), 1e-30).tolist()),
            tuple(parameters.concentration.tolist()),
            (float(log_brightness.mean()), sd),
        )
        name = "constant" if axis is None else "varying"
        fits.append((score * pixel_count, name, SceneModel(projection, parameters), prior))
    (score, name, model, prior), *others = sorted(fits, key=lambda fit: -fit[0])
    choices = [Choice("brightness", name, other[1], score - other[0], "prior") for other in others]
    return model, prior, tuple(choices)


def _replace_pixels(
    problem: SeparationProblem,
    solution: Solution,
    data: ConditionalData,
    model: SceneModel,
    prior: Abundance,
    sources: Float[np.ndarray, "source pixel"],
) -> tuple[SeparationProblem, Solution]:
    """Add the sites of each pixel to `solution`, whose likelihood still lacks their error."""
    basis, grid = model.projection.basis, problem.observations.values.shape[1:]
    mixing, covariances = solution.means["mixing"].astype(float), _condition_covariances(model)
    # One precision for each pixel suffices for the width of the guide.
    weights = data.weights.mean(0) + 1e-6
    variance = 1 / np.outer((mixing**2).sum(0), weights)
    is_present = sources > CONFIG.min_present_fraction * sources.sum(0)
    guide_sources = np.where(is_present, sources, 1 / ABSENT_RATE)
    # A present amount must not reach zero under the guide, and an absent one must stay there.
    variance = np.where(is_present, np.minimum(variance, sources**2 / 9), 1 / ABSENT_RATE**2)
    residuals = np.float32(basis.T) @ data.y - basis.T @ mixing @ guide_sources
    variation, variation_variance = _infer_variation(covariances, guide_sources, residuals, weights)
    design = np.hstack([mixing, basis])
    error = data.compute_expected_error(
        design,
        np.zeros_like(design),
        np.vstack([guide_sources, variation]),
        np.vstack([variance, variation_variance]),
    )
    # Far in its tail, a rectified Gaussian is an exponential with the rate -loc / scale^2.
    loc = np.where(is_present, sources, -100 / ABSENT_RATE)
    scale = np.where(is_present, variance**0.5, 10 / ABSENT_RATE)
    factors = loc, scale, variation, variation_variance**0.5
    terms, standard_error = _estimate_pixel_terms(factors, prior, covariances)
    means = {"sources": sources.reshape(-1, *grid), "variation": variation.T.reshape(*grid, -1)}
    solution = replace_factors(solution, _build_pixel_guide(factors, grid), means, terms, error)
    source_kl = -terms["sources"] * is_present.sum(1) / is_present.sum()
    options = replace(
        problem.options,
        prior=prior,
        variation_basis=np.float32(basis),
        variation_covariances=covariances,
    )
    preprocessing = replace(
        problem.preprocessing,
        brightness_axis=model.projection.brightness_axis,
        coordinate_noise_variance=model.projection.noise_variance,
    )
    problem = replace(problem, options=options, preprocessing=preprocessing)
    return problem, solution._replace(source_kl=source_kl, error=standard_error)


def _condition_covariances(model: SceneModel) -> Float[np.ndarray, "source dimension dimension"]:
    """Return the materials' covariances, with a ridge that makes them definite in float32."""
    covariances = model.parameters.covariances
    ridge = 1e-5 * np.einsum("kii->k", covariances) + 1e-3 * model.projection.noise_variance
    return np.asarray(covariances + ridge[:, None, None] * np.eye(covariances.shape[1]), np.float32)


def _infer_variation(
    covariances: Float[np.ndarray, "source dimension dimension"],
    sources: Float[np.ndarray, "source pixel"],
    residuals: Float[np.ndarray, "dimension pixel"],
    weights: Float[np.ndarray, " pixel"],
) -> tuple[Float[np.ndarray, "dimension pixel"], Float[np.ndarray, "dimension pixel"]]:
    """Return the mean-field moments of the variation, taking its prior as Gaussian."""
    mean, variance = np.empty((2, *residuals.shape))
    for start in range(0, len(weights), CONFIG.block_size):
        block = slice(start, start + CONFIG.block_size)
        precisions = np.linalg.inv(np.tensordot(sources[:, block].T ** 2, covariances, 1))
        precisions += weights[block, None, None] * np.eye(len(residuals))
        linear_term = (weights[block] * residuals[:, block]).T[..., None]
        mean[:, block] = np.linalg.solve(precisions, linear_term)[..., 0].T
        variance[:, block] = 1 / np.einsum("pii->ip", precisions)
    return mean, variance


def _fit_gains(sources: Float[np.ndarray, "source pixel"]) -> Float[np.ndarray, " source"]:
    """Return the brightness of each material that makes the pixels' own nearest to 1."""
    inverse_gains = scipy.optimize.nnls(sources.T, np.ones(sources.shape[1]))[0]
    return np.asarray(1 / np.maximum(inverse_gains, 1 / sources.sum(0).max()))


def _build_pixel_guide(factors: tuple[np.ndarray, ...], grid: tuple[int, ...]) -> Posterior:
    """Return the guide for the (row, pixel) loc and scale of the sources and of the variation."""
    loc, scale = (values.reshape(-1, *grid) for values in factors[:2])
    guide = make_factor("sources", "rectified", loc=loc, scale=scale)
    loc, scale = (values.T.reshape(*grid, -1) for values in factors[2:])
    return guide | make_factor("variation", "normal", loc=loc, scale=scale)


def _estimate_pixel_terms(
    factors: tuple[np.ndarray, ...], prior: Abundance, covariances: np.ndarray
) -> tuple[dict[str, float], float]:
    """Return the ELBO terms of the sources and the variation, and the standard error of their sum.

    They are sums over pixels, so each draw uses one block of a random order of the pixels.
    """
    count, pixel_count = factors[0].shape
    order = np.random.default_rng(0).permutation(pixel_count)
    size = min(pixel_count, CONFIG.block_size)
    source_prior, draws = prior("sources", (count, size)), []
    for index, pixels in enumerate(np.resize(order, (CONFIG.bound_draw_count, size))):
        guide = _build_pixel_guide(tuple(values[:, pixels] for values in factors), (size,))
        rng_key = jax.random.key(index)
        draws.append(jax.device_get(_sample_pixel_terms(guide, source_prior, covariances, rng_key)))
    totals = np.array(draws, float) * pixel_count / size
    terms = dict(zip(("sources", "variation"), totals.mean(0).tolist()))
    return terms, float(totals.sum(1).std() / len(totals) ** 0.5)


@jax.jit
def _sample_pixel_terms(
    guide: Posterior, source_prior: Any, covariances: Array, rng_key: Array
) -> tuple[Array, Array]:
    factors, (source_key, variation_key) = guide.build_distributions(), jax.random.split(rng_key)
    sources = factors["sources"].sample_without_gradient(source_key, factors["sources"].shape())
    variation = factors["variation"].sample(variation_key)
    return (
        source_prior.log_prob(sources) - factors["sources"].log_prob(sources).sum(),
        build_variation_prior(covariances, sources).log_prob(variation)
        - factors["variation"].log_prob(variation).sum(),
    )
