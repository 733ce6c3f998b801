"""Fusion in a room: long filters, reverberation and coloured noise, on short-time spectra.

The functions that take `xp` work on NumPy and on JAX arrays, so the solver calls them too.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from ppfusion.models.noise import observe
from ppfusion.noise.precision import NOISE_FLOOR

ECHO_DELAY = 2
"""Sound that arrives this many frames late, which is half a frame's length, is reverberation."""
DECAY_RATES = 0.0, 0.85
"""Diffuse reverberation is a sum of exponential decays, with these factors for each frame."""
DECAY_FRAME_COUNT = 32
"""The decays end after this many frames, when the slower one has fallen by 22 dB."""
NOISE_CONCENTRATION = 0.5
"""The shape of the Gamma prior on each noise precision."""


def delay_frames(values: Any, lag_count: int, xp: Any = np) -> list[Any]:
    """Return `values` delayed along the last axis by `ECHO_DELAY` and each further frame."""
    frame_count = values.shape[-1]
    padded = xp.pad(values, [(0, 0)] * (values.ndim - 1) + [(ECHO_DELAY + lag_count, 0)])
    return [
        padded[..., lag_count - lag : lag_count - lag + frame_count] for lag in range(lag_count)
    ]


def find_predictable_frames(is_observed: Any, lag_count: int, xp: Any = np) -> Any:
    """Return the frames whose last `lag_count` lags no sensor misses, from (sensor, frame)."""
    is_incomplete = ~is_observed.all(0)
    return sum(delay_frames(is_incomplete, lag_count, xp), 0 * is_incomplete) == 0


def predict_echoes(echoes: Any, readings: Any, is_observed: Any, xp: Any = np) -> Any:
    """Return the part of (frequency, sensor, frame) `readings` that earlier frames predict.

    `echoes` has shape (lag, frequency, sensor, sensor).
    """
    total = xp.zeros_like(readings)
    for matrix, delayed in zip(echoes, delay_frames(readings, len(echoes), xp)):
        total += matrix @ delayed
    return total * find_predictable_frames(is_observed, len(echoes), xp)


def compute_decays(readings: Any, is_observed: Any, xp: Any = np) -> Any:
    """Return the decaying averages of past power, shape (frequency, decay, frame)."""
    sensor_counts = xp.maximum(is_observed.sum(0), 1).astype(np.float32)
    power = (xp.abs(readings) ** 2).sum(1) / sensor_counts
    delayed = delay_frames(power, DECAY_FRAME_COUNT, xp)
    decays = [
        sum((1 - rate) * rate**lag * past for lag, past in enumerate(delayed) if rate**lag)
        for rate in DECAY_RATES
    ]
    return xp.stack(decays, 1)


def transform_kernels(kernels: Any, xp: Any = np) -> Any:
    """Return the (frequency, sensor, 1) responses of `kernels`, whose origin is at size // 2."""
    return xp.fft.rfft(xp.fft.ifftshift(kernels, -1)).T[..., None]


def to_complex(pairs: Any) -> Any:
    """Return the complex array whose real and imaginary parts lie along the last axis."""
    return pairs[..., 0] + 1j * pairs[..., 1]


def to_pairs(values: Any, xp: Any = np) -> Any:
    """Invert `to_complex`."""
    return xp.stack([values.real, values.imag], -1)


def room(
    y: ArrayLike,
    *,
    reference: int = 0,
    num_lags: int = 8,
    num_spectra: int = 12,
    echo_sd: float = 0.13,
    noise_floor: Any = NOISE_FLOOR**2,
    couples_noise: bool = False,
) -> None:
    """y = kernels x signal + echoes of earlier frames + diffuse reverberation + coloured noise.

    Args:
        y: Short-time spectra, shape (frequency, sensor, frame, 2), with the real and imaginary
            parts last. A frame that a sensor missed is NaN.
        reference: The sensor whose kernel is a unit impulse, and so whose tone the signal has.
        num_lags: The number of earlier frames that predict echoes.
        num_spectra: The signal's power in each frame is a sum of this many spectra.
        echo_sd: The prior's standard deviation of each part of an echo coefficient.
        noise_floor: A variance, or one for each frequency, that the prior adds to all noise.
        couples_noise: Whether each sensor's noise is predicted from that of the sensors before
            it, which gives the noise any covariance. A frame that a sensor missed is not coupled.
    """
    num_frequencies, num_sensors, num_frames, _ = jnp.shape(y)
    num_taps = 2 * (num_frequencies - 1)
    readings, is_observed = to_complex(jnp.nan_to_num(y)), ~jnp.isnan(y)[0, :, :, 0]

    def declare_positive(name: str, *shape: int) -> Any:
        return numpyro.param(name, jnp.ones(shape), constraint=constraints.positive)

    spectra = declare_positive("power.spectra", num_frequencies, num_spectra)
    power = spectra @ declare_positive("power.activations", num_spectra, num_frames)
    signal_prior = dist.Normal(0.0, jnp.sqrt(power / 2)[..., None]).expand((*power.shape, 2))
    signal = to_complex(numpyro.sample("signal", signal_prior.to_event()))

    # Empirical Bayes on the taps' scales shrinks those that the data do not need.
    kernel_prior = dist.Normal(0.0, declare_positive("taps.sd", num_sensors, num_taps))
    kernels = jnp.asarray(numpyro.sample("kernels", kernel_prior.to_event()))
    kernels = kernels.at[reference].set(jnp.arange(num_taps) == num_taps // 2)

    echo_shape = num_lags, num_frequencies, num_sensors, num_sensors, 2
    echoes = numpyro.sample("echoes", dist.Normal(0.0, echo_sd).expand(echo_shape).to_event())
    mean = transform_kernels(kernels, jnp) * signal[:, None]
    mean += predict_echoes(to_complex(echoes), readings, is_observed, jnp)
    prediction = numpyro.deterministic("prediction", to_pairs(mean, jnp))

    rate = num_frames * jnp.reshape(noise_floor, (-1, 1, 1))
    noise_prior = dist.Gamma(NOISE_CONCENTRATION, rate).expand((num_frequencies, num_sensors, 1))
    precision = numpyro.sample("noise_precision", noise_prior.to_event())
    gains = declare_positive("reverberation.gains", num_frequencies, 1, len(DECAY_RATES))
    variance = (1 + gains @ compute_decays(readings, is_observed, jnp)) / precision
    if couples_noise:
        is_complete = is_observed.all(0)
        coupling = to_complex(numpyro.param("noise.coupling", jnp.zeros(echo_shape[1:])))
        prediction += to_pairs(is_complete * (jnp.tril(coupling, -1) @ (readings - mean)), jnp)
        ratios = declare_positive("noise.marginal_ratios", num_frequencies, num_sensors, 1)
        variance *= jnp.where(is_complete, 1, ratios)
    observe(dist.Normal(prediction, jnp.sqrt(variance / 2)[..., None]), y)
