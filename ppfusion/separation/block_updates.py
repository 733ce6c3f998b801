"""What a worker computes from one block of chunked data, given the instrument."""

from dataclasses import replace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import special

from ppfusion.chunked.blocks import Block, Sums
from ppfusion.distributions.reading import compute_reading_log_density
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import (
    ASCENT_CONFIG,
    SolverConfig,
    SweepResult,
    maximize_elbo,
)
from ppfusion.joint_priors import JointPrior
from ppfusion.noise import GaussianNoise, InstrumentNoise, KnownNoise
from ppfusion.operators import flatten_grid
from ppfusion.pipeline import suppress_fit_warnings
from ppfusion.priors import SufficientStatistics
from ppfusion.results.fit import Fit
from ppfusion.separation.config import ChunkedPassConfig, get_entry_prior
from ppfusion.separation.outputs import compute_source_gains, constrain_factors
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.projection import Projection, project_data
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table, standardize_values
from ppfusion.separation.updates import (
    PixelSums,
    PixelUpdate,
    SweepData,
    VariationalState,
    update_pixels,
)

CONFIG = ChunkedPassConfig()


class BlockFit(NamedTuple):
    """The optimal factors of one block's sources."""

    solver: SeparationSolver
    state: VariationalState
    pixels: PixelUpdate
    projection: Projection

    def join_rows(self, blocks: Array) -> Float[np.ndarray, "source pixel"]:
        """Return an array of `pixels` without its padding."""
        return self.solver.layout.join_blocks(np.asarray(blocks), self.state.num_sources)


def drop_pixels(fit: Fit) -> Fit:
    """Return the fit of a sample with only its first pixel, if blocks need no more."""
    problem = fit.problem
    if isinstance(problem.options.prior, JointPrior):
        return fit
    array, pixel_dim = problem.observations.array, problem.observations.grid_dims[0]

    def crop_sites(sites: Sites) -> Sites:
        return {
            name: value[:, :1] if np.ndim(value) == 2 and name.startswith("sources") else value
            for name, value in sites.items()
        }

    observations = replace(problem.observations, array=array[:, :1])
    return replace(
        fit,
        problem=replace(problem, observations=observations),
        posterior=replace(fit.posterior, params=crop_sites(fit.posterior.params)),
        site_means=crop_sites(fit.site_means),
        saved_mean=fit.mean.isel({pixel_dim: slice(1)}),
        chains=None,
    )


def extract_instrument(fit: Fit) -> VariationalState:
    """Return the state of `fit` without its sources, and without padding."""
    options, means = fit.problem.options, fit.site_means
    values = means | fit.posterior.params
    mixing = constrain_factors(options, means)[0].T.astype(np.float32)

    def extract_hyper(site: str) -> Sites:
        prior = options.prior if site == "sources" else options.mixing_prior
        hyper = prior.extract_hyper(site, values)
        return {name: np.asarray(value, np.float32) for name, value in hyper.items()}

    return VariationalState(
        num_sources=np.int32(len(mixing)),
        sources=None,
        mixing=mixing,
        mixing_variance=np.zeros_like(mixing),
        baseline=means.get("baseline", np.zeros((1, 0))).T.astype(np.float32),
        log_noise_precision=np.log(means.get("noise_precision", 1), dtype=np.float32),
        source_hyper=extract_hyper("sources"),
        mixing_hyper=extract_hyper("mixing"),
    )


def _sweep_pixels(data: SweepData, state: VariationalState, _: Array) -> SweepResult:
    """Update the sources alone, and return the terms of the ELBO that depend on them."""
    pixels = update_pixels(data, state)
    sums, count = pixels.sums, len(state.mixing)
    second_moments = sums.gram.diagonal().T[:count] + sums.variance[:count]
    squared_error = sums.squared_residual.sum() + (state.mixing**2 * sums.variance[:count]).sum()
    squared_error += (state.mixing_variance * second_moments).sum()
    terms = {
        "likelihood": -jnp.exp(state.log_noise_precision) * squared_error / 2,
        "sources": -sums.source_kl.sum(),
    }
    return SweepResult(state._replace(sources=pixels.mean), terms, pixels)


def _varies_by_pixel(problem: SeparationProblem) -> bool:
    """Return whether the weight of a new cell depends on its pixel's values."""
    model = problem.noise_model
    is_clipped = isinstance(model, InstrumentNoise) and model.limits is not None
    has_weights = model.is_robust or model.varies_by_cell or is_clipped
    return has_weights or problem.preprocessing.reports_abundances


def fit_block(
    block: Float[np.ndarray, "channel *grid"],
    problem: SeparationProblem,
    means: Sites,
    instrument: VariationalState,
) -> BlockFit:
    """Fit the sources of `block`. `means` supplies the noise's terms, and `instrument` the rest."""
    options, model = problem.options, problem.noise_model
    precision = np.exp(instrument.log_noise_precision)
    means = means | {"mixing": instrument.mixing.T, "baseline": instrument.baseline.T}
    means["noise_precision"] = precision
    y = standardize_values(flatten_grid(block), problem.scale, problem.preprocessing.offset)
    is_uniform = not (_varies_by_pixel(problem) or np.isnan(y).any())
    # Noise that is the same in all pixels needs no estimate of their sources.
    projection = project_data(problem, means, y.T[: 1 if is_uniform else None], has_new_pixels=True)
    scale = (projection.noise_sd * (precision / projection.robust_weights) ** 0.5).T
    scale = 1.0 if scale.size == 1 else scale.astype(np.float32)
    noise_type = GaussianNoise if model.learns_precision else KnownNoise
    is_free = np.full(instrument.mixing.shape, np.nan)
    table = Table(
        y if is_uniform else projection.y.T,
        1.0,
        get_entry_prior(options.prior),
        get_entry_prior(options.mixing_prior),
        noise_type(scale, model_error=options.model_error),
        basis=None if options.basis is None else np.ones((1, y.shape[1])),
        baseline=None if options.basis is None else instrument.baseline,
        # A table with known weights is not padded, so the sums of all blocks have one shape.
        known_mixing=is_free if options.known_mixing is None else options.known_mixing.T,
    )
    solver = SeparationSolver(table, len(is_free), SolverConfig())
    if is_uniform:
        state = solver.extend_state(instrument)
    else:
        state = instrument._replace(sources=solver.layout.split_rows(projection.weights.T))
    tolerance = max(CONFIG.sweep_tolerance * y.size, solver.tolerance)
    result = maximize_elbo(
        _sweep_pixels,
        solver.data,
        state,
        SolverConfig(),
        tolerance,
        window_size=CONFIG.window_size if is_uniform else ASCENT_CONFIG.window_size,
    )
    return BlockFit(solver, result.last_sweep.state, result.last_sweep.factors, projection)


def extract_pixel_sums(sums: Sums) -> PixelSums:
    """Return the part of the result of `sum_block` that `update_instrument` takes."""
    statistics = SufficientStatistics._make(sums[name] for name in SufficientStatistics._fields)
    return PixelSums._make(sums.get(name, statistics) for name in PixelSums._fields)


def sum_block(
    block: Block,
    problem: SeparationProblem,
    means: Sites,
    instrument: VariationalState,
    includes_residual_gram: bool,
) -> Sums:
    """Return the sufficient statistics of `block`, at the optimal factors of its sources.

    "likelihood_gain" is what the program's log likelihood, in the data's units, exceeds that of the
    sweep by. "residual_gram" is that of the residuals in units of the noise.
    """
    fit = fit_block(block.values, problem, means, instrument)
    model, weights = problem.noise_model, fit.solver.table.noise_model.weights
    observed_count = float(fit.solver.data.num_observed)
    precision = float(np.exp(instrument.log_noise_precision))
    sums: Sums = fit.pixels.sums._asdict()
    sums |= sums.pop("statistics")._asdict()
    sums["observed_count"] = observed_count
    sums["likelihood_gain"] = -observed_count * np.log(problem.scale)
    is_plain = weights is None and not model.learns_weights
    if is_plain and not includes_residual_gram:
        return sums

    whitened = fit.solver.compute_residual(fit.state)
    whitened *= np.sqrt(precision if weights is None else precision * weights)
    if includes_residual_gram:
        sums["residual_gram"] = whitened @ whitened.T
    if not is_plain:
        total_weight = np.sum((1 if weights is None else weights) * ~np.isnan(fit.solver.table.y))
        sums["extra_squared_error"] = float(total_weight) * getattr(model, "step", 0) ** 2 / 12
        surrogate = observed_count * np.log(precision / (2 * np.pi))
        surrogate -= np.sum(whitened**2, dtype=float)
        log_likelihood = _compute_log_likelihood(flatten_grid(block.values), problem, means, fit)
        sums["likelihood_gain"] = log_likelihood - surrogate / 2
    return sums


def _predict_block(fit: BlockFit) -> Float[np.ndarray, "channel pixel"]:
    """Return the prediction in the program's units."""
    prediction = fit.state.mixing.T @ fit.join_rows(fit.pixels.mean)
    return np.asarray(prediction + fit.solver.table.evaluate_baseline())


def _compute_log_likelihood(
    values: Float[np.ndarray, "channel pixel"],
    problem: SeparationProblem,
    means: Sites,
    fit: BlockFit,
) -> float:
    """Return it at the mean prediction, in the data's units and without the quantization term."""
    model, scale, offset = problem.noise_model, problem.scale, problem.preprocessing.offset
    mean, sd = _predict_block(fit), fit.projection.noise_sd.T
    if not isinstance(model, InstrumentNoise):
        return float(
            np.nansum(model.compute_log_density(values, mean * scale + offset, sd * scale))
        )
    rate = special.expit(means["noise_outlier_logit"]) if model.is_robust else None
    y = standardize_values(values, scale, offset)
    log_density = compute_reading_log_density(y, mean, sd, rate, limits=model.limits)
    return float(np.nansum(log_density) - float(fit.solver.data.num_observed) * np.log(scale))


def _transform_block(fit: Fit, block: Float[np.ndarray, "channel *grid"]) -> Fit:
    with suppress_fit_warnings():
        return fit.transform(flatten_grid(block), channels=range(len(block)))


def sum_scene_terms(block: Block, fit: Fit, _: Sites) -> Sums:
    """Return the ELBO's sums over the pixels of `block`, under the abundance prior.

    The last argument is the fit's means, which identify the pass in a checkpoint.
    """
    if np.isnan(block.values).all():
        return {}
    terms = _transform_block(fit, block.values).history["terms"].to_series()
    return dict(terms[["likelihood", "sources", "variation"]])


def process_block(
    fit: Fit, block: Float[np.ndarray, "channel *grid"], returns_prediction: bool
) -> Float[np.ndarray, "row *grid"]:
    """Return one block's prediction, or its sources above their standard deviations."""
    problem = cast(SeparationProblem, fit.problem)
    shape = len(block) if returns_prediction else 2 * fit.num_sources, *block.shape[1:]
    if not fit.num_sources or np.isnan(block).all():
        return np.full(shape, np.nan)
    if isinstance(problem.options.prior, JointPrior):
        block_fit = _transform_block(fit, block)
        if returns_prediction:
            return block_fit.predict().values.reshape(shape)
        return np.vstack([block_fit.mean["sources"], block_fit.sd["sources"]]).reshape(shape)
    fitted = fit_block(block, problem, fit.site_means, extract_instrument(fit))
    if returns_prediction:
        prediction = problem.to_data_units(_predict_block(fitted)).reshape(shape)
        return np.asarray(prediction + problem.preprocessing.offset)
    moments = np.stack(
        [fitted.join_rows(fitted.pixels.mean), _compute_linear_response(fitted) ** 0.5]
    )
    gains = compute_source_gains(problem, fit.site_means)
    return problem.to_data_units(moments / gains[:, None]).reshape(shape)


def _compute_linear_response(fit: BlockFit) -> Float[np.ndarray, "source pixel"]:
    """Return the sources' variances with the correlations that the ensemble omits.

    Each prior is replaced by the Gaussian that gives its factor the same variance, or by a flat one
    where the factor is wider than its likelihood.
    """
    mixing, table = fit.state.mixing.astype(float), fit.solver.table
    weights = table.noise_model.weights
    weights = np.ones((1, 1)) if weights is None else weights
    if np.isnan(table.y).any():
        weights = weights * ~np.isnan(table.y)
    weights = np.broadcast_to(weights, (len(table.y), weights.shape[1]))
    products = (mixing[:, None] * mixing).reshape(len(mixing) ** 2, -1)
    gram = np.exp(fit.state.log_noise_precision) * (products @ weights)
    variance = fit.join_rows(fit.pixels.variance).T.astype(float)
    precision = np.maximum(1 / (variance + 1e-30), fit.join_rows(fit.pixels.precision).T)
    # Scaling to a unit diagonal keeps the inverse accurate beside sources that are almost zero.
    scales = precision**-0.5
    correlation = gram.T.reshape(-1, len(mixing), len(mixing)) * scales[:, None]
    correlation *= scales[..., None]
    diagonal = np.arange(len(mixing))
    correlation[:, diagonal, diagonal] = 1 + CONFIG.linear_response_ridge
    inflation = np.linalg.inv(correlation)[:, diagonal, diagonal]
    return np.asarray((variance + np.maximum(inflation - 1, 0) / precision).T)
