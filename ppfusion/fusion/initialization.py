"""Initial response curves and exposures, from the histograms of the readings."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.fusion.config import INITIALIZATION
from ppfusion.fusion.state import FusionData
from ppfusion.models.responses import Flexible, Tanh


class InitialResponses(NamedTuple):
    """Response parameters, with the drives and the signal's scale that they imply."""

    response: Float[np.ndarray, "sensor parameter"]
    drives: Float[np.ndarray, "sensor *grid"]
    signal_sd: float


def _fit_spline(curve: Flexible, drives: np.ndarray, readings: np.ndarray) -> np.ndarray:
    """Return the parameters of a curve that maps quantiles of `drives` to those of `readings`."""
    drives, readings, count = np.sort(drives), np.sort(readings), curve.num_increments
    knots = curve.max_drive * (np.arange(count + 1) - count / 2) / ((count - 1) / 2)
    increments = np.diff(np.interp(knots, drives, readings))
    weight = np.minimum(np.histogram(drives, knots)[0] / 20, 1) * (increments > 0)
    weight *= np.where((knots[:-1] > drives[0]) & (knots[1:] < drives[-1]), 1, 0.01)
    first, second = (np.diff(np.eye(count), order, axis=0) for order in (1, 2))
    penalty = INITIALIZATION.spline_penalty * (0.01 * first.T @ first + second.T @ second)
    log_increments = np.linalg.solve(
        np.diag(weight + 1e-6) + penalty, weight * np.log(increments + 1e-9)
    )
    heights = np.r_[0, np.cumsum(np.exp(log_increments))]
    offset = np.median(readings - np.interp(drives, knots, heights - heights[count // 2]))
    return np.asarray(np.r_[offset, log_increments])


def _initialize_camera(
    data: FusionData, curve: Flexible, is_usable: np.ndarray
) -> InitialResponses:
    """Return one curve for all frames, starting from the best-fitting power law."""
    y = data.y
    log_exposures = np.asarray(data.log_exposures).reshape(-1, *[1] * (y.ndim - 1))
    low, high = np.quantile(y[data.observed > 0], [0.001, 1])
    level = np.clip((y - low) / (high - low), 0.01, 1)
    weight = data.observed * (is_usable * (level * (1 - level)) ** 4 + 1e-12) + 1e-30
    log_level = np.log(2 * level)
    # Within a cell, the slope of the log reading against the log exposure is 1 / gamma.
    exposure_deviation = log_exposures - np.average(log_exposures + 0 * y, 0, weight)
    level_deviation = log_level - np.average(log_level + 0 * y, 0, weight)
    covariance = max(np.sum(weight * exposure_deviation * level_deviation), 1e-30)
    gamma = np.sum(weight * exposure_deviation**2) / covariance
    if not 0.5 < gamma < 5:
        gamma = INITIALIZATION.default_gamma
    signal = np.average(gamma * log_level - log_exposures, 0, weight)
    drives = signal + log_exposures
    response = _fit_spline(curve, drives[is_usable], y[is_usable])
    return InitialResponses(response[None], drives, float(np.sqrt(np.mean(signal**2))) + 0.1)


def _initialize_pointwise(
    data: FusionData, curve: Flexible, is_usable: np.ndarray
) -> InitialResponses:
    """Return a spline for each unfiltered sensor, against the mean of all sensors."""
    y = data.y
    flat = y.reshape(len(y), -1)
    signs = np.sign(np.linalg.eigh(flat @ flat.T)[1][:, -1])
    # The mean of a bracket's frames, each scaled to its own range, approximates log radiance.
    levels = np.where(data.observed, (y.T * signs).T, np.nan).reshape(flat.shape)
    levels -= np.nanmin(levels, 1, keepdims=True)
    levels = np.nan_to_num(levels / (np.nanmax(levels, 1, keepdims=True) + 1e-9))
    common = levels.sum(0).reshape(y.shape[1:]) / np.maximum(data.observed.sum(0), 1)
    common -= common.mean()
    drives = np.multiply.outer(signs, 0.85 * curve.max_drive * common / np.abs(common).max())
    rows = []
    for drive, readings, mask, observed in zip(drives, y, is_usable, data.observed):
        if mask.sum() < 2:
            mask = observed > 0
        rows.append(_fit_spline(curve, drive[mask], readings[mask]))
    return InitialResponses(np.array(rows), drives, float(drives.std()))


def initialize_responses(data: FusionData) -> InitialResponses:
    """Return an initial response curve for each sensor."""
    curve = data.curve
    is_usable = np.asarray((data.observed > 0) & (data.censoring == 0))
    if isinstance(curve, Flexible) and data.log_exposures is not None:
        return _initialize_camera(data, curve, is_usable)
    if isinstance(curve, Flexible) and not data.has_filters:
        return _initialize_pointwise(data, curve, is_usable)
    rows = []
    drives = np.zeros_like(data.y)
    for drive, readings, is_observed in zip(drives, data.y, data.observed > 0):
        values = readings[is_observed]
        low, high = np.quantile(values, [0.001, 0.999])
        offset = (high + low) / 2
        gain = INITIALIZATION.tanh_range_ratio * (high - low) / 2 + 1e-6
        inverted = np.arctanh(np.clip((values - offset) / gain, -0.98, 0.98))
        bias = inverted.mean()
        if isinstance(curve, Tanh):
            drive[is_observed] = inverted - bias
            rows.append(np.array([offset, gain, bias]))
        elif isinstance(curve, Flexible):
            drive[is_observed] = inverted - bias
            rows.append(_fit_spline(curve, inverted - bias, values))
        else:
            drive[is_observed] = values - values.mean()
            rows.append(values.mean(keepdims=True))
    return InitialResponses(np.array(rows), drives, 1.0)


def estimate_log_exposures(
    data: FusionData, black_level: float = np.inf
) -> Float[np.ndarray, " sensor"]:
    """Return the log exposures of a bracket's frames, up to a common factor.

    A quantile is the same part of the scene in every frame (Grossberg and Nayar 2003), so this
    alternates between the exposures and the curve that make the frames' quantiles agree.
    The factor suits the default gamma above `black_level`, or above the darkest reading if lower.
    """
    y = np.where(data.observed, data.y, np.nan).reshape(len(data.y), -1)
    levels = np.nanquantile(y, np.linspace(0.01, 0.99, 99), 1).T
    levels -= min(levels.min(), black_level)
    levels /= levels.max()
    weight = (levels * (1 - levels)) ** 3 + 1e-12
    frame_weight = weight / weight.sum(0)
    is_informative = weight > 1e-6
    normal_matrix = np.diag(weight.sum(1)) - weight @ frame_weight.T
    drives = INITIALIZATION.default_gamma * np.log(levels + 0.01)
    drive_sd = drives[is_informative].std()
    for _ in range(INITIALIZATION.exposure_iteration_count):
        linear_term = (weight * (drives - (frame_weight * drives).sum(0))).sum(1)
        log_exposures = np.linalg.lstsq(normal_matrix, linear_term)[0][:, None]
        fitted = log_exposures + (frame_weight * (drives - log_exposures)).sum(0)
        drives = np.interp(levels, np.sort(levels[is_informative]), np.sort(fitted[is_informative]))
        drives *= drive_sd / drives[is_informative].std()
    return np.asarray(log_exposures[:, 0] - log_exposures.mean())
