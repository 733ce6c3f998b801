"""Validation of the data and model options of `separate`, and resolution of the "auto" ones."""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from ppfusion import priors
from ppfusion.models.scene import create_polynomial_basis
from ppfusion.operators import flatten_grid
from ppfusion.preprocessing.noise_option import resolve_noise
from ppfusion.preprocessing.observations import Observations
from ppfusion.preprocessing.statistics import fill_missing
from ppfusion.priors import PriorOption
from ppfusion.separation.config import PreprocessingConfig
from ppfusion.separation.initialization import estimate_baseline
from ppfusion.separation.survey import SurveyRequest
from ppfusion.separation.table import Table
from ppfusion.validation import validate_choice, validate_integer

CONFIG = PreprocessingConfig()
AUTOMATIC_BASELINES = "auto", "offset"
BASELINE_DEGREES = {"flat": 0, "linear": 1, "smooth": 4}
PRIOR_ALIASES = {"auto": "sparse", "smooth": "sparse", "abundance": "half_laplace"}


def validate_mixtures(y: Any, channel_axis: int | str) -> Observations:
    """Return `y` as observations, or raise ValueError if it cannot be separated."""
    observations = Observations.from_array(y, channel_axis)
    shape = observations.values.shape
    if shape[0] < 2 or np.prod(shape[1:]) < 2:
        raise ValueError(
            "Separation needs at least 2 channels of at least 2 values each, but the shape is "
            f"{observations.array.shape} and channel_axis={channel_axis!r}."
        )
    observations.validate_not_constant()
    return observations


def build_table(
    observations: Observations,
    prior: PriorOption = "auto",
    mixing_prior: PriorOption = "half_laplace",
    noise: Any = "auto",
    model_error: float | str = "auto",
    baseline: str | int | None = "auto",
    drift: bool | str = "auto",
) -> tuple[Table, SurveyRequest, tuple[str, ...]]:
    """Return the table to fit, what is left to choose, and warnings. See `separate`."""
    source_prior = prior
    if isinstance(prior, str):
        validate_choice("prior", prior, [*PRIOR_ALIASES, *priors.NAMED])
        source_prior = PRIOR_ALIASES.get(prior, prior)
    if isinstance(baseline, str):
        validate_choice("baseline", baseline, [*AUTOMATIC_BASELINES, "none", *BASELINE_DEGREES])
    if drift is not False and drift != "auto":
        raise ValueError(f'drift must be "auto" or False, not {drift!r}.')
    is_scene, is_counted = prior == "abundance", isinstance(noise, str) and noise == "poisson"
    is_automatic = baseline in AUTOMATIC_BASELINES
    has_baseline = not is_scene if is_automatic else baseline not in ("none", None)
    scale, offset = estimate_scale(observations, has_baseline and not is_counted)
    noise_model = resolve_noise(noise, observations, scale=scale, offset=offset)
    table = Table(
        flatten_grid(observations.values),
        scale,
        priors.resolve_prior("prior", source_prior, scale),
        priors.resolve_prior("mixing_prior", mixing_prior),
        noise_model.map_arrays(flatten_grid),
        offset=offset,
    )
    if is_scene and noise_model.learns_precision:
        noise_scale = compute_brightness_noise_scale(table.standardize_data())
        table = replace(table, noise_model=replace(table.noise_model, scale=noise_scale))
    if has_baseline and not is_automatic:
        table = _add_polynomial_baseline(table, observations, baseline)
    elif offset:
        table = replace(table, basis=np.ones((1, table.y.shape[1])), baseline=np.zeros((1, 1)))

    is_spectrum = len(observations.grid_dims) == 1 and not (is_scene or is_counted)
    seeks_background = is_automatic and not (is_scene or is_counted or table.source_prior.signed)
    smooth_basis = None
    if is_spectrum and baseline == "auto" and table.y.shape[1] <= CONFIG.max_spectrum_length:
        smooth_basis = _build_legendre_basis(observations, CONFIG.max_baseline_degree)
    request = SurveyRequest(
        _validate_model_error(model_error, table),
        seeks_background,
        smooth_basis,
        seeks_drift=is_spectrum and drift == "auto",
        is_scene=is_scene,
    )
    return table, request, _describe_dead_entries(observations)


def _validate_model_error(model_error: Any, table: Table) -> float | None:
    """Return `model_error` as a number, or None if it is to be chosen."""
    if isinstance(model_error, str) and model_error == "auto":
        return None if table.noise_model.learns_precision else 0.0
    if not isinstance(model_error, numbers.Real) or not 0 <= float(model_error) < 1:
        raise ValueError(
            'model_error must be "auto" or a fraction of the data, from 0 to below 1, not '
            f"{model_error!r}."
        )
    if model_error and not table.noise_model.learns_precision:
        raise ValueError(
            f"model_error={model_error} is a floor on a learned noise level, so it cannot be "
            'combined with known noise or noise="poisson".'
        )
    return float(model_error)


def estimate_scale(observations: Observations, allows_offset: bool) -> tuple[float, float]:
    """Return the root mean square and 0, unless a few cells or a large offset dominate it.

    Otherwise return the root mean square of the clipped data about that offset, and the offset.
    """
    values = observations.values
    sample = values.flat[:: values.size // CONFIG.scale_cell_count | 1] / np.float64(
        observations.scale
    )
    sample = sample[~np.isnan(sample)]
    if not sample.size:
        return observations.scale, 0.0
    low, high = np.quantile(sample, [0.01, 0.99])
    is_far = min(abs(low), abs(high)) > CONFIG.offset_ratio * (high - low) > 0
    offset = float(low) if allows_offset and is_far else 0.0
    limit = CONFIG.extreme_ratio * max(abs(low - offset), abs(high - offset))
    peak = max(map(abs, observations.range)) / observations.scale
    if not offset and not 0 < limit < peak:
        return observations.scale, 0.0
    scale = limit * float(np.sqrt(np.mean(np.clip((sample - offset) / limit, -1, 1) ** 2)))
    return scale * observations.scale, offset * observations.scale


def resolve_sign(table: Table, may_change_prior: bool) -> tuple[Table, tuple[str, ...]]:
    """Return the surveyed table, with signed sources if it needs and allows them, and warnings."""
    messages: tuple[str, ...] = ()
    if table.baseline is not None and table.baseline.size > 1:
        return table, messages
    level = 0.0 if table.baseline is None else float(table.baseline[0, 0])
    if level + table.offset / table.scale < CONFIG.negative_baseline_threshold:
        messages += (
            "The data are significantly negative, so they need a baseline. A flat one was fitted.",
        )
    is_signed = table.source_prior.signed or table.mixing_prior.signed
    if is_signed or not _has_negative_signal(_subsample_cells(table) - level):
        return table, messages
    consequence = "which non-negative sources cannot explain"
    if may_change_prior:
        table = replace(table, source_prior=priors.NAMED["signed_sparse"])
        consequence = "so the sources may be negative"
    return table, (
        *messages,
        f"Some bins are significantly below zero, {consequence}. If the true sources are "
        'non-negative, the data need a baseline: try baseline="flat" or "smooth".',
    )


def compute_brightness_noise_scale(
    y: Float[np.ndarray, "channel pixel"],
) -> Float[np.ndarray, "1 pixel"]:
    """Return each pixel's relative noise. Spectral variability is proportional to brightness."""
    observed_counts = np.maximum((~np.isnan(y)).sum(0), 1)
    brightness = np.sqrt(np.nansum(y**2, 0, keepdims=True) / observed_counts)
    return np.asarray((brightness + CONFIG.brightness_offset) / (1 + CONFIG.brightness_offset))


def _subsample_cells(table: Table) -> Float[np.ndarray, "channel selected"]:
    """Return regularly spaced pixels of unit scale, with each gap set to its pixel's mean."""
    stride = table.y.size // CONFIG.sample_cell_count + 1
    sample: np.ndarray = (table.y[:, ::stride] - np.float64(table.offset)) / table.scale
    if (is_outlier := table.noise_model.outlier_mask) is not None:
        sample[is_outlier[:, ::stride]] = np.nan
    if np.isnan(sample).any():
        sample = sample[:, ~np.isnan(sample).all(0)]
        sample = np.where(np.isnan(sample), np.nanmean(sample, 0), sample)
    return sample


def _has_negative_signal(y: Float[np.ndarray, "channel pixel"]) -> bool:
    """Return whether `y` has a negative baseline or band, as opposed to noise about zero."""
    # The spread of first differences, along either axis, is an upper bound on the noise.
    noise_sd = min(np.sqrt(np.mean(np.diff(y, axis=axis) ** 2) / 2) for axis in (0, 1))
    threshold = -CONFIG.negative_standard_errors * np.maximum(y.std(0), noise_sd) / np.sqrt(len(y))
    negative_energy = np.sum(y[:, y.mean(0) < threshold] ** 2)
    return bool(negative_energy > CONFIG.negative_energy_fraction * np.sum(y**2))


def _add_polynomial_baseline(table: Table, observations: Observations, baseline: Any) -> Table:
    """Return `table` with a polynomial in each channel. `baseline` is its name or degree."""
    baseline = BASELINE_DEGREES.get(baseline, baseline)
    degree = validate_integer("baseline", baseline, 0, CONFIG.max_baseline_degree)
    basis = _build_legendre_basis(observations, degree)
    coefficients = estimate_baseline(fill_missing(table.standardize_data(), 1), basis)
    return replace(table, basis=basis, baseline=coefficients)


def _build_legendre_basis(
    observations: Observations, degree: int
) -> Float[np.ndarray, "term pixel"]:
    """Return polynomials up to that total degree, in the grid's coordinates if they are numeric."""
    axes = []
    for dim in observations.grid_dims:
        coordinates = observations.array[dim].values
        is_numeric = coordinates.dtype.kind in "iuf" and np.isfinite(coordinates).all()
        axes.append(coordinates.astype(float) if is_numeric else len(coordinates))
    basis = create_polynomial_basis(axes, degree, float)
    return basis.reshape(len(basis), -1)


def _describe_dead_entries(observations: Observations) -> tuple[str, ...]:
    """Return warnings for the channels, and a spectrum's bins, that are all zero or all missing."""
    y = observations.values
    messages = []
    for axis, dim in enumerate(observations.dims[: 2 if y.ndim == 2 else 1]):
        other_axes = tuple(other for other in range(y.ndim) if other != axis)
        first_cells = y[tuple(slice(None) if index == axis else 0 for index in range(y.ndim))]
        if np.all(np.abs(first_cells) > 0):
            continue
        minimum = np.fmin.reduce(y, other_axes)
        maximum = np.fmax.reduce(y, other_axes)
        is_zero = (minimum == 0) & (maximum == 0)
        masks = {"all zero": is_zero, "empty": np.isnan(minimum)}
        if axis and is_zero.any() and np.mean(y[:, ~is_zero] == 0) >= CONFIG.max_zero_fraction:
            del masks["all zero"]
        for cause, is_dead in masks.items():
            labels = observations.array[dim].values[is_dead]
            if labels.size:
                listed = ", ".join(map(str, labels[: CONFIG.max_listed_labels].tolist()))
                if labels.size > CONFIG.max_listed_labels:
                    listed += " and more"
                messages.append(f"These entries are dead ({cause}) along {dim}: {listed}.")
    return tuple(messages)
