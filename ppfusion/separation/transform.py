"""Fits of new channels with the sources fixed, or of new pixels with the mixing weights fixed."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.factorization import Factors
from ppfusion.joint_priors import Abundance
from ppfusion.noise import KnownNoise
from ppfusion.operators import flatten_grid
from ppfusion.pipeline import build_fit, emit_warnings
from ppfusion.preprocessing.observations import Observations, to_numeric_array
from ppfusion.results.fit import Fit
from ppfusion.separation.config import TransformConfig, get_entry_prior
from ppfusion.separation.fitting import SeparationFitter
from ppfusion.separation.outputs import compute_mixing_gains, constrain_factors
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.projection import Projection, project_data
from ppfusion.separation.scene_fitting import transform_scene
from ppfusion.separation.table import Table, standardize_values

CONFIG = TransformConfig()


def transform_data(fit: Fit, y: Any, channels: Any) -> Fit:
    """Implement `Fit.transform`. The spectra stay fixed: a table's sources, a scene's weights."""
    problem, means = fit.problem, fit.site_means
    assert isinstance(problem, SeparationProblem)
    if not fit.num_sources:
        raise ValueError("The fit has no sources, so transform has nothing to hold fixed.")
    fitted = problem.observations
    reports_abundances = problem.preprocessing.reports_abundances
    has_same_channels = len(fitted.dims) > 2 and len(fitted.values) in np.shape(y)
    is_scene = reports_abundances or channels is not None or has_same_channels
    observations = fitted.align_channels(y, channels) if is_scene else _align_to_grid(fitted, y)
    observations = observations.copy()
    options = problem.options
    if is_scene and (options.drift or (options.basis is not None and options.basis.std() > 0)):
        raise ValueError(
            "The fit's drift or baseline is defined along its grid, so it cannot be applied to new "
            'pixels. Fit with baseline="offset" and drift=False.'
        )
    values = flatten_grid(observations.values)
    values = standardize_values(values, problem.scale, problem.preprocessing.offset)
    projection = project_data(problem, means, values.T if is_scene else values, is_scene)
    table, factors = _build_conditioned_table(problem, means, observations, projection, is_scene)
    gains = compute_mixing_gains(problem.preprocessing, means)
    preprocessing = replace(problem.preprocessing, mixing_gains=gains, rotations=None)
    solver_config = SolverConfig()
    fitter = SeparationFitter(
        table, fit.num_sources, solver_config, preprocessing, keeps_source_order=True
    )
    fitter.fit_from_factors(table, factors, rescale=False)
    new_problem, solution = fitter.build_solution(observations)
    if isinstance(options.prior, Abundance):
        new_problem, solution = transform_scene(problem, means, new_problem, solution)
        # A material's own variability is not a new component.
        prediction = flatten_grid(new_problem.predict_standardized(solution.means))
        projection = projection._replace(prediction=prediction.T)
    messages = _describe_novel_data(projection, observations, is_scene)
    return emit_warnings(build_fit(new_problem, solution, "ensemble", solver_config), *messages)


def _align_to_grid(fitted: Observations, y: Any) -> Observations:
    """Return `y` as new channels with the bins in the fitted order, or raise ValueError."""
    grid, grid_dims = fitted.values.shape[1:], fitted.grid_dims
    channel_axis = fitted.array.dims.index(fitted.dims[0])
    grid_error = ValueError(
        f"The new data, of shape {np.shape(y)}, are not on the fit's grid, "
        f"{dict(zip(grid_dims, grid))}. Resample them to it or, for new pixels of the same "
        "channels, pass `channels`."
    )
    if not isinstance(y, xr.DataArray) or not set(grid_dims) <= set(y.dims):
        values = to_numeric_array(y)
        if hasattr(y, "columns"):
            y = Observations.from_array(y, channel_axis).array
            if not set(grid_dims) <= set(y.dims):
                raise grid_error
            return _align_to_grid(fitted, y)
        if values.ndim == fitted.array.ndim:
            values = np.moveaxis(values, channel_axis, 0)
        if values.shape[-len(grid) :] != grid or values.ndim > len(fitted.dims):
            raise grid_error
        y = xr.DataArray(values, dims=fitted.dims[-values.ndim :])
    y = y.expand_dims(fitted.dims[0]) if y.ndim == len(grid) else y.transpose(..., *grid_dims)

    for dim in grid_dims:
        index, fitted_index = y.indexes.get(dim), fitted.array.indexes.get(dim)
        if index is None or fitted_index is None or index.equals(fitted_index):
            continue
        if not index.isin(fitted_index).all():
            raise ValueError(f"The new data have coordinates along {dim!r} that the fit lacks.")
        y = y.reindex({dim: fitted.array[dim]})
    if y.shape[1:] != grid:
        raise grid_error
    coords = {dim: fitted.array[dim] for dim in grid_dims if dim in fitted.array.coords}
    return Observations.from_array(y.assign_coords(coords), 0)


def _build_conditioned_table(
    problem: SeparationProblem,
    means: Sites,
    observations: Observations,
    projection: Projection,
    has_new_pixels: bool,
) -> tuple[Table, Factors]:
    """Return the new data's table with the noise and one factor known, and initial factors."""
    options, offset = problem.options, problem.preprocessing.offset
    y = flatten_grid(observations.values)
    noise_sd = projection.noise_sd * projection.robust_weights**-0.5
    is_clipped = np.isnan(projection.y) & ~np.isnan(y.T if has_new_pixels else y)
    if projection.drift is not None:
        y = projection.y * problem.scale + offset
    elif is_clipped.any():
        noise_sd = noise_sd * np.where(is_clipped, CONFIG.clipped_noise_factor, 1)
    table = Table(
        y,
        problem.scale,
        get_entry_prior(options.prior),
        get_entry_prior(options.mixing_prior),
        KnownNoise(noise_sd.T if has_new_pixels else noise_sd),
        offset=offset,
        drift=projection.drift,
    )
    if options.basis is not None:
        basis = np.ones((1, y.shape[1])) if has_new_pixels else flatten_grid(options.basis)
        baseline = projection.baseline if projection.baseline.size else means["baseline"]
        table = replace(table, basis=basis, baseline=baseline.T)
    mixing, sources = constrain_factors(options, means)
    if has_new_pixels:
        return replace(table, known_mixing=mixing.T), Factors(mixing.T, projection.weights.T)
    sources = flatten_grid(sources)
    table = replace(table, known_sources=sources, closure=options.closure)
    return table, Factors(projection.weights.T, sources)


def _describe_novel_data(
    projection: Projection, observations: Observations, has_new_pixels: bool
) -> tuple[str, ...]:
    """Return a warning if new pixels or channels have residuals far above the fitted noise."""
    squared = ((projection.y - projection.prediction) / projection.noise_sd) ** 2
    if np.ndim(projection.robust_weights):
        squared = np.minimum(squared, CONFIG.max_outlier_residual**2)
    threshold = CONFIG.novelty_threshold**2 * np.maximum((~np.isnan(squared)).sum(1), 1)
    indices = np.flatnonzero(np.nansum(squared, 1) > threshold)
    if not indices.size:
        return ()
    subject = f"{indices.size} pixel(s)"
    if not has_new_pixels:
        labels = observations.array[observations.dims[0]].values[indices]
        subject = f"Channel(s) {', '.join(map(str, labels[: CONFIG.max_listed_labels]))}"
    return (f"{subject} have a component that the fit's sources cannot explain.",)
