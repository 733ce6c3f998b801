"""The update of the echoes: weighted linear prediction from earlier frames.

With the signal integrated out, a frame has one variance in the source's direction and another in
all other directions, so the update is two regressions. It generalizes the weighted prediction
error method of dereverberation.
"""

import numpy as np
from jaxtyping import Bool, Complex, Float

from ppfusion.fusion.room.config import QUIET_POWER_RATIO, ROOM, RoomOptions
from ppfusion.models.room import delay_frames, find_predictable_frames

type Readings = Complex[np.ndarray, "frequency sensor frame"]
type Echoes = Complex[np.ndarray, "lag frequency sensor sensor"]
type Spectrum = Float[np.ndarray, " frequency"]

# Keeps a single-precision Gram matrix positive definite, relative to its mean diagonal.
GRAM_JITTER = 1e-5


def _fit_regression(
    past: np.ndarray, targets: np.ndarray, weight: np.ndarray, ridge: float
) -> np.ndarray:
    """Return the (target, regressor) coefficients of a weighted ridge regression."""
    weighted = (past * weight).conj()
    gram = weighted @ past.T
    gram += np.eye(len(gram), dtype=np.float32) * (
        ridge + GRAM_JITTER * gram.real.diagonal().mean()
    )
    return np.asarray(np.linalg.solve(gram, weighted @ targets.T).T)


def _compute_diffuse_fraction(
    along: Spectrum, across: Spectrum, signal_fraction: Spectrum
) -> Spectrum:
    """Return the fraction of the prediction in the source's direction that is reverberation.

    The likelihood cannot tell a sustained tone from its own echo. But reverberation arrives from
    all directions, so it is about as strong `across` the source's direction as `along` it. Both
    are predicted powers for each direction, as fractions of the power along the source's.
    """
    weight = signal_fraction**2 + 1e-12
    mean_across = np.average(np.minimum(across, 1), weights=weight) + 1e-12
    ratio = np.average(along, weights=weight) / mean_across
    limit: np.ndarray = ROOM.max_echo_ratio * np.maximum(across, mean_across) / (along + 1e-12)
    diffuse_fraction = float(np.interp(float(ratio), ROOM.diffuse_ratio_range, (1, 0)))
    return limit.clip(max=diffuse_fraction)


def fit_echoes(
    readings: Readings,
    targets: Readings,
    is_observed: Bool[np.ndarray, "sensor frame"],
    responses: Complex[np.ndarray, "frequency sensor 1"],
    noise_precision: Float[np.ndarray, "frequency sensor 1"],
    noise_profile: Float[np.ndarray, "frequency 1 frame"],
    power: Float[np.ndarray, "frequency frame"],
    options: RoomOptions,
) -> Echoes:
    """Return the echoes of `readings` in `targets`, given the other sites and the signal's `power`.

    The `targets` and `responses` are whitened if the noise is coupled.
    """
    frequency_count, sensor_count, _ = readings.shape
    lag_count, ridge = options.num_lags, 0.5 / options.echo_sd**2
    is_used = find_predictable_frames(is_observed, lag_count) & is_observed.all(0)
    shape = frequency_count, sensor_count, lag_count * sensor_count
    along, across = np.zeros((2, *shape), np.complex64)
    powers, steady_fraction = np.zeros((3, frequency_count)), np.zeros(frequency_count)
    for index, frames in enumerate(targets if lag_count and is_used.any() else ()):
        past = np.concatenate(delay_frames(readings[index], lag_count))
        response, precision = responses[index], noise_precision[index]
        total_precision = (precision * np.abs(response) ** 2).sum() + np.float32(1e-20)
        estimate = (precision * response.conj()).T @ frames / total_precision
        variance = noise_profile[index, 0] / total_precision
        coefficients = _fit_regression(past, estimate, is_used / (power[index] + variance), ridge)
        along[index] = response * coefficients
        across[index] = _fit_regression(
            past, frames - response * estimate, is_used / variance, ridge
        )
        past = past[:, is_used]
        predicted_power = np.abs(coefficients @ past) ** 2
        if options.couples_noise:  # Echoes of a steady noise are not sustained notes.
            steady_power = QUIET_POWER_RATIO * np.quantile(predicted_power, 0.2)
            steady_fraction[index] = min(steady_power / (predicted_power.mean() + 1e-20), 1)
        powers[:, index] = (
            total_precision * np.mean(np.abs(estimate[:, is_used]) ** 2),
            total_precision * predicted_power.mean(),
            np.sum(precision * np.abs(across[index] @ past) ** 2) / past.shape[1],
        )
    total = powers[0] + 1e-12
    fraction = _compute_diffuse_fraction(
        powers[1] / total, powers[2] / total / (sensor_count - 1), np.maximum(1 - 1 / total, 0)
    )
    fraction += (1 - fraction) * steady_fraction
    echoes = (fraction[:, None, None] * along + across).astype(np.complex64)
    echoes = echoes.reshape(frequency_count, sensor_count, lag_count, sensor_count)
    return np.ascontiguousarray(echoes.transpose(2, 0, 1, 3))
