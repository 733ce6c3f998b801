"""Coordinate ascent on the ELBO of `models.room`.

It runs in NumPy: a fit takes less time than compiling it for each length of recording would.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import ndimage, special

from ppfusion.fusion.room.config import QUIET_POWER_RATIO, ROOM, RoomOptions
from ppfusion.fusion.room.coupling import (
    NoiseCoupling,
    compute_covariance,
    estimate_background,
    get_variances,
)
from ppfusion.fusion.room.echoes import fit_echoes
from ppfusion.fusion.room.kernels import KernelFactor, fit_kernel
from ppfusion.fusion.room.spectrogram import Spectrogram
from ppfusion.guide import Posterior, Sites, make_factor, make_gamma_factor
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.models.room import (
    DECAY_RATES,
    NOISE_CONCENTRATION,
    compute_decays,
    delay_frames,
    find_predictable_frames,
    predict_echoes,
    to_complex,
    to_pairs,
    transform_kernels,
)
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.priors import compute_gamma_kl

SENSOR_SITE_NAMES = "kernels", "echoes", "noise_precision"
# Keeps the factors of multiplicative updates positive, and their products within float32.
TINY = np.float32(1e-9)


def _square_magnitude(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.real**2 + values.imag**2)


def _sum_float64(values: Any) -> float:
    return float(np.sum(values, dtype=float))


def _compute_normal_kl(squared_mean: Any, variance: Any, prior_variance: Any) -> float:
    """Return the KL divergence of real Gaussians from zero-mean priors, summed."""
    ratio = variance / prior_variance
    return _sum_float64(squared_mean / prior_variance + ratio - 1 - np.log(ratio)) / 2


def select_lag_count(sensor_count: int, frame_count: int) -> int:
    """Return the number of earlier frames whose echoes `frame_count` frames can determine."""
    regressor_count = min(ROOM.max_regressor_count, frame_count // ROOM.frames_per_regressor)
    return min(regressor_count // sensor_count, ROOM.max_lag_count)


class RoomSolver:
    """The variational factors of one spectrogram, which its methods update in place.

    Arrays have the axes (frequency, sensor, frame), and variances are those of complex values.
    """

    def __init__(self, y: Spectrogram, options: RoomOptions):
        self.options = options
        self.is_observed = ~np.isnan(y[0, :, :, 0])
        self.readings = to_complex(np.nan_to_num(y))
        self.decays = compute_decays(self.readings, self.is_observed)
        self.cell_count = 2 * len(y) * int(self.is_observed.sum())
        self.frame_count = y.shape[2]
        """That of all the data, on which the noise's prior depends."""
        self.direct = self.readings
        """The readings without their echoes."""
        self.echo_error: Any = np.float32(0)
        """The variance of each reading's echo."""
        self.response_variance = np.zeros((y.shape[1], 1), np.float32)
        self.is_complete = self.is_observed.all(0)
        self.coupling: NoiseCoupling | None = None

    # Initialization.

    def _initialize_power(self) -> None:
        _, _, estimate_power = self._project_readings()
        rng, count = np.random.default_rng(0), self.options.num_spectra
        frequency_count, frame_count = estimate_power.shape
        spectra = rng.uniform(0.5, 1.5, (frequency_count, count)).astype(np.float32)
        self.spectra = spectra * (estimate_power.mean(1, keepdims=True) + TINY)
        self.activations = rng.uniform(0.5, 1.5, (count, frame_count)).astype(np.float32) / count

    def initialize_sensors(self) -> None:
        """Start from the leading eigenvector at each frequency, and set the noise floor."""
        readings, is_observed = self.readings, self.is_observed.astype(np.float32)
        covariance = readings @ readings.conj().mT / np.maximum(is_observed @ is_observed.T, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        self.responses = eigenvectors[..., -1:]
        powers = _square_magnitude(readings).transpose(1, 0, 2)
        quiet = [
            QUIET_POWER_RATIO * np.quantile(power[:, mask], 0.2, 1)
            for power, mask in zip(powers, self.is_observed)
            if mask.any()
        ]
        noise = np.minimum(np.transpose(quiet), np.abs(eigenvalues[:, :-1]).mean(1)[:, None])
        floor = (ROOM.noise_floor_ratio * noise.min(1) + NOISE_FLOOR**2).astype(np.float32)
        self.options = replace(self.options, noise_floor=floor)
        level = (noise.mean(1) + floor).astype(np.float32)[:, None, None]
        self.noise_precision = np.repeat(1 / level, len(is_observed), 1)
        self.gains = np.repeat(ROOM.initial_gain / level, len(DECAY_RATES), 2)
        if self.options.couples_noise:
            covariance, self.responses = estimate_background(readings[..., self.is_complete])
            self.coupling = NoiseCoupling.from_covariance(covariance)
            variances = get_variances(covariance).astype(np.float32)
            self.noise_precision = self.coupling.marginal_ratios / variances
        self._initialize_power()

    def load_sensors(self, sites: Sites) -> None:
        """Fix the sensors at their values in `sites`, and fit the signal alone."""
        self.responses = transform_kernels(sites["kernels"]).astype(np.complex64)
        self.responses[:, self.options.reference] = 1
        self.noise_precision, self.gains = sites["noise_precision"], sites["reverberation_gains"]
        if self.options.couples_noise:
            whitening = to_complex(sites["noise_whitening"])
            self.coupling = NoiseCoupling(whitening, sites["noise_marginal_ratios"])
        self.echoes = to_complex(sites["echoes"])
        self.direct = self.readings - predict_echoes(self.echoes, self.readings, self.is_observed)
        self._initialize_power()
        self.update_signal(ROOM.block_sweep_count * ROOM.power_iteration_count)

    # Updates.

    @property
    def noise_profile(self) -> Float[np.ndarray, "frequency 1 frame"]:
        """Noise and diffuse reverberation, as a multiple of the noise alone."""
        return np.asarray(1 + self.gains @ self.decays)

    @property
    def marginal_weights(self) -> Float[np.ndarray, "frequency sensor frame"]:
        """Each reading's precision, which is 0 where it is missing."""
        ratios = 1 if self.coupling is None else self.coupling.marginal_ratios
        return np.asarray(self.noise_precision / ratios * self.is_observed / self.noise_profile)

    @property
    def weights(self) -> Float[np.ndarray, "frequency sensor frame"]:
        """The precision of each whitened reading."""
        if self.coupling is None:
            return self.marginal_weights
        ratios = np.where(self.is_complete, self.coupling.marginal_ratios, 1)
        return np.asarray(self.marginal_weights * ratios)

    def _apply_to_complete_frames(self, matrices: np.ndarray, values: Any) -> np.ndarray:
        product: np.ndarray = matrices @ values
        return product if self.is_complete.all() else np.where(self.is_complete, product, values)

    def _whiten_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` minus what the noise's coupling predicts of them."""
        if self.coupling is None:
            return values
        return self._apply_to_complete_frames(self.coupling.whitening, values)

    def _whiten_variances(self, variances: np.ndarray) -> np.ndarray:
        """Return the variances of `_whiten_values` of independent values."""
        if self.coupling is None:
            return variances
        return self._apply_to_complete_frames(_square_magnitude(self.coupling.whitening), variances)

    def _compute_curvatures(self) -> Float[np.ndarray, "frequency sensor frame"]:
        """Return each reading's precision, given the noise of all other sensors."""
        if self.coupling is None:
            return self.weights
        squared = _square_magnitude(self.coupling.whitening)
        return self._apply_to_complete_frames(squared.mT, self.weights)

    def _project_readings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the signal's precision and linear term, and its squared least-squares estimate."""
        weights, responses = self.weights, self._whiten_values(self.responses)
        squares = _square_magnitude(responses) + self._whiten_variances(self.response_variance)
        precision = (squares * weights).sum(1) + TINY
        linear_term = (responses.conj() * weights * self._whiten_values(self.direct)).sum(1)
        return precision, linear_term, _square_magnitude(linear_term / precision)

    def update_signal(self, iteration_count: int = ROOM.power_iteration_count) -> None:
        """Update the signal's power with the signal integrated out, then the signal's factor."""
        precision, linear_term, estimate_power = self._project_readings()
        spectra, activations, noise = self.spectra, self.activations, 1 / precision
        for _ in range(iteration_count):
            inverse = 1 / (spectra @ activations + noise)
            numerator = spectra.T @ (estimate_power * inverse * inverse)
            activations = activations * numerator / (spectra.T @ inverse) + TINY
            inverse = 1 / (spectra @ activations + noise)
            numerator = (estimate_power * inverse * inverse) @ activations.T
            spectra = spectra * numerator / (inverse @ activations.T) + TINY**2
        self.spectra, self.activations, self.power = spectra, activations, spectra @ activations
        self.signal_variance = self.power / (1 + precision * self.power)
        self.signal = self.signal_variance * linear_term

    @property
    def signal_moment(self) -> Float[np.ndarray, "frequency frame"]:
        """The expected squared magnitude of the signal."""
        return np.asarray(_square_magnitude(self.signal) + self.signal_variance)

    def _compute_response_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision and the linear term of the responses.

        Regressions on one signal have the same solution whether or not their noise is coupled.
        """
        weights = self.marginal_weights
        linear_term = (weights * self.direct) @ self.signal.conj()[..., None]
        return weights @ self.signal_moment[..., None], linear_term

    def compute_residuals(self) -> np.ndarray:
        """Return the readings minus the mean of their prediction."""
        return np.asarray(self.direct - self.responses * self.signal[:, None])

    def _compute_errors(self) -> np.ndarray:
        """Return each whitened reading's expected squared error, or 0 where it is missing."""
        sensor_errors = self.response_variance * self.signal_moment[:, None] + self.echo_error
        errors = _square_magnitude(self._whiten_values(self.compute_residuals()))
        errors += self._whiten_variances(sensor_errors)
        squared_responses = _square_magnitude(self._whiten_values(self.responses))
        errors += squared_responses * self.signal_variance[:, None]
        return np.asarray(errors * self.is_observed)

    def _update_coupling(self) -> None:
        if self.coupling is None:
            return
        weights = self.is_complete / self.noise_profile[:, 0]
        covariance = compute_covariance(self.compute_residuals(), weights)
        signal_variance = np.average(self.signal_variance, 1, weights)[:, None, None]
        covariance += signal_variance * self.responses * self.responses.conj().mT
        self.coupling = NoiseCoupling.from_covariance(covariance)

    def compute_noise_errors(self) -> np.ndarray:
        """Return `_compute_errors` on the scale of the noise precision."""
        errors = self._compute_errors()
        if self.coupling is not None:
            errors /= np.where(self.is_complete, 1, self.coupling.marginal_ratios)
        return errors

    def sum_gain_terms(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums over frames that `update_gains` takes."""
        profile = self.noise_profile
        counts = self.is_observed.sum(0, dtype=np.float32) / profile
        return errors @ (self.decays / profile**2).mT, counts @ self.decays.mT

    def update_gains(self, error_sums: np.ndarray, count_sums: np.ndarray) -> None:
        """Take a multiplicative step in the gains of the diffuse reverberation."""
        ratio = (self.noise_precision.mT @ error_sums + TINY) / (count_sums + TINY)
        self.gains = self.gains * ratio + TINY

    def sum_precision_terms(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums over frames that `update_precision` takes."""
        frame_counts = self.is_observed.sum(1, keepdims=True, dtype=np.float32)
        return errors @ (1 / self.noise_profile).mT, frame_counts

    def update_precision(self, error_sums: np.ndarray, frame_counts: np.ndarray) -> None:
        """Update the Gamma factor of the noise precision."""
        prior_rate = self.frame_count * np.reshape(self.options.noise_floor, (-1, 1, 1))
        self.noise_shape = NOISE_CONCENTRATION + frame_counts
        self.noise_precision = self.noise_shape / (prior_rate + error_sums)

    def _update_noise(self) -> None:
        errors = self.compute_noise_errors()
        self.update_gains(*self.sum_gain_terms(errors))
        self.update_precision(*self.sum_precision_terms(errors))

    def _rescale_signal(self, factor: np.ndarray) -> None:
        """Multiply the signal by a (frequency, 1) `factor`, and divide the responses by it."""
        squared = _square_magnitude(factor)
        self.responses = self.responses / factor[..., None]
        self.signal, self.signal_variance = self.signal * factor, self.signal_variance * squared
        self.spectra, self.power = self.spectra * squared, self.power * squared

    def _run_free_sweep(self) -> None:
        """Sweep with a free response at each frequency, which converges faster than taps do."""
        self.update_signal()
        precision, linear_term = self._compute_response_terms()
        self.responses = linear_term / (precision + TINY)
        self._update_coupling()
        self._update_noise()
        self._rescale_signal(np.linalg.norm(self.responses, axis=1) + TINY)

    def update_echoes(self) -> None:
        """Update the signal, then the echoes' means."""
        self.update_signal()
        readings, is_observed = self.readings, self.is_observed
        identity = np.eye(len(is_observed), dtype=np.complex64)
        whitening = identity if self.coupling is None else self.coupling.whitening
        sites = whitening @ self.responses, self.noise_precision, self.noise_profile, self.power
        echoes = fit_echoes(readings, whitening @ readings, is_observed, *sites, self.options)
        self.echoes = np.linalg.inv(whitening) @ echoes
        self.direct = readings - predict_echoes(self.echoes, readings, is_observed)

    def sum_echo_precision(self) -> np.ndarray:
        """Return the likelihood's precision in each of the echoes."""
        lag_count, power = self.options.num_lags, _square_magnitude(self.readings)
        weights = self._compute_curvatures() * find_predictable_frames(self.is_observed, lag_count)
        precisions = [weights @ past.mT for past in delay_frames(power, lag_count)]
        return np.array(precisions, np.float32).reshape(self.echoes.shape)

    def update_echo_variance(self, precision: np.ndarray) -> None:
        """Update the echoes' variance from the result of `sum_echo_precision`."""
        power = _square_magnitude(self.readings)
        self.echo_variance = 1 / (precision + 0.5 / self.options.echo_sd**2)
        self.echo_error = predict_echoes(self.echo_variance, power, self.is_observed)

    def sum_kernel_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sums over frames that `update_kernels` takes."""
        # Under coupled noise, the mean-field factors are narrower than the marginals.
        curvatures = self._compute_curvatures() @ self.signal_moment[..., None]
        return *self._compute_response_terms(), curvatures

    def update_kernels(
        self, precision: np.ndarray, linear_term: np.ndarray, curvatures: np.ndarray
    ) -> None:
        """Fit the taps to (frequency, sensor, 1) terms of the responses."""
        factors = [fit_kernel(*terms) for terms in zip(precision.T[0], linear_term.T[0])]
        factors = [
            factor._replace(variance=1 / (2 * curvature + 1 / factor.prior_variance))
            for factor, curvature in zip(factors, curvatures.sum(0))
        ]
        # The program ignores the reference's taps, so their factor equals their prior.
        unused = np.ones_like(factors[0].mean)
        factors[self.options.reference] = KernelFactor(0 * unused, unused, unused)
        self.load_kernels(KernelFactor(*np.array(factors, np.float32).transpose(1, 0, 2)))

    def load_kernels(self, kernels: KernelFactor) -> None:
        """Set the kernels' factor, and the moments of their responses."""
        self.kernels = kernels
        self.responses = transform_kernels(self.kernels.mean).astype(np.complex64)
        self.responses[:, self.options.reference] = 1
        self.response_variance = self.kernels.variance.sum(1, keepdims=True)
        self.response_variance[self.options.reference] = 0

    # The fit.

    def fit_free_responses(self) -> None:
        """Fit all but the kernels' taps."""
        for _ in range(ROOM.round_count):
            for _ in range(ROOM.sweeps_per_round):
                self._run_free_sweep()
            self.update_echoes()
        for _ in range(ROOM.sweeps_per_round):
            self._run_free_sweep()

    def refit_sensors(self, responses: np.ndarray, anchors: np.ndarray) -> None:
        """Fit all sites afresh, with the signal scaled to match the `responses` of `anchors`."""
        couples_noise = self.options.couples_noise and self.is_complete.mean() > 0.5
        lag_count = select_lag_count(*self.is_observed.shape)
        self.options = replace(self.options, num_lags=lag_count, couples_noise=bool(couples_noise))
        self.initialize_sensors()
        self.fit_free_responses()
        known = (responses * anchors[:, None]).astype(np.complex64)
        powers = _square_magnitude(known).sum(1)
        self._rescale_signal((known.conj() * self.responses).sum(1) / (powers + TINY) + TINY**0.5)

    def compute_signal_ratios(self) -> Float[np.ndarray, " sensor"]:
        """Return each sensor's ratio of the signal's power to that of its noise."""
        signal = _square_magnitude(self.responses * self.signal[:, None]) * self.is_observed
        ratios = 1 if self.coupling is None else self.coupling.marginal_ratios
        errors = self._compute_errors() * np.where(self.is_complete, ratios, np.float32(1))
        return np.asarray(signal.sum((0, 2)) / (errors.sum((0, 2)) + TINY))

    def fit_reference(self, reference: int, solver_config: SolverConfig) -> Solution:
        """Continue `fit_free_responses` with kernels relative to the sensor `reference`."""
        # Empirical Bayes widens the echoes' prior, as a closely spaced array needs.
        echo_rms = math.sqrt(
            _sum_float64(_square_magnitude(self.echoes)) / max(2 * self.echoes.size, 1)
        )
        self.options = replace(
            self.options, reference=reference, echo_sd=max(self.options.echo_sd, echo_rms)
        )
        self._rescale_signal(self.responses[:, reference] + TINY**0.5)
        self.update_kernels(*self.sum_kernel_terms())
        self.update_echo_variance(self.sum_echo_precision())
        trace: list[float] = []
        converged = False
        while not converged and len(trace) < solver_config.max_sweeps:
            self.update_signal()
            self._update_noise()
            terms = self.compute_signal_terms() | self.compute_sensor_terms()
            terms["likelihood"] += terms.pop("noise_spread")
            trace.append(sum(terms.values()))
            converged = len(trace) > 1 and trace[-1] - trace[-2] < ROOM.tolerance * self.cell_count
            if solver_config.progress:
                solver_config.progress(1)
        return self.build_solution(terms, np.array(trace), converged)

    def build_solution(
        self, terms: dict[str, float], trace: np.ndarray, converged: bool
    ) -> Solution:
        """Return all factors as a guide for the program."""
        posterior, means = self._build_sensor_factors()
        signal_posterior, signal_means = self.build_signal_factor()
        posterior, means = signal_posterior | posterior, signal_means | means
        return Solution(posterior, means, terms, trace, converged, np.zeros(0))

    def compute_signal_terms(self, frames: slice = slice(None)) -> dict[str, float]:
        """Return the ELBO's terms for the signal in `frames`, at the noise precision's mean."""
        weights = self.weights
        log_heights = np.log(np.where(self.is_observed, weights / np.float32(np.pi), 1))
        log_densities = log_heights - weights * self._compute_errors()
        moments = _square_magnitude(self.signal), self.signal_variance, self.power
        return {
            "likelihood": _sum_float64(log_densities[..., frames]),
            "signal": -2 * _compute_normal_kl(*(moment[:, frames] for moment in moments)),
        }

    def compute_off_axis_fraction(self) -> float:
        """Return the fraction of onsets in frames that do not come from the source's direction.

        An onset is a coefficient far above the noise and the reverberation of earlier frames.
        Reflections turn single onsets, and a second source turns most of those in a frame.
        """
        # The coupling is left out, since it would hide a second talker.
        weights, counts = self.marginal_weights * self.noise_profile, self.is_observed.sum(0)
        total = (weights * _square_magnitude(self.direct)).sum(1)
        along = _square_magnitude(self.responses.conj().mT @ (weights * self.direct))
        along /= _square_magnitude(self.responses).mT @ weights + TINY
        off_axis = (1 - along[:, 0] / (total + TINY)) * counts / np.maximum(counts - 1, 1)
        background = 1 + compute_decays(np.sqrt(weights) * self.readings, self.is_observed).max(1)
        # At the start of a recording, or after a gap, all sound would pass for an onset.
        least_counts = ndimage.minimum_filter1d(counts, 4 * ROOM.overlap, mode="constant")
        has_past = least_counts >= max(counts.max(), 2)
        is_onset = (total > ROOM.onset_ratio * counts * background) & has_past
        onset_counts = is_onset.sum(0, dtype=float)
        pooled_off_axis, pooled_counts = ndimage.uniform_filter1d(
            [(is_onset * off_axis).sum(0), onset_counts], ROOM.overlap + 1
        )
        is_off_axis = pooled_off_axis > ROOM.min_off_axis_power * (
            pooled_counts + ROOM.min_frame_onset_count
        )
        return float(onset_counts @ is_off_axis / (onset_counts.sum() + ROOM.min_onset_count))

    def compute_modulation_gain(self) -> float:
        """Return the nats that the signal's prior gains by varying its power over time."""
        precision, _, estimate_power = self._project_readings()
        gain = 0.0
        for sign, power in ((1, self.power.mean(1, keepdims=True)), (-1, self.power)):
            variance = power + 1 / precision
            gain += sign * _sum_float64(np.log(variance) + estimate_power / variance)
        return gain

    def compute_sensor_terms(self) -> dict[str, float]:
        """Return the ELBO's terms for the sensors. "noise_spread" belongs to the likelihood."""
        mean, variance, prior_variance = self.kernels
        shape = self.noise_shape.astype(float)
        rate, prior_shape = shape / self.noise_precision, NOISE_CONCENTRATION
        prior_rate = self.frame_count * np.reshape(self.options.noise_floor, (-1, 1, 1))
        spread = (shape - prior_shape) * (special.digamma(shape) - np.log(shape))
        echo_moments = _square_magnitude(self.echoes), self.echo_variance
        return {
            "kernels": -_compute_normal_kl(mean**2, variance, prior_variance),
            "echoes": -2 * _compute_normal_kl(*echo_moments, 2 * self.options.echo_sd**2),
            "noise_precision": -compute_gamma_kl(shape, rate, (prior_shape, prior_rate)),
            "noise_spread": len(self.readings) * _sum_float64(spread),
        }

    def build_signal_factor(self) -> tuple[Posterior, Sites]:
        """Return the signal's factor with the parameters of its prior, and its mean."""
        mean = to_pairs(self.signal)
        scale = np.broadcast_to(np.sqrt(self.signal_variance / 2)[..., None], mean.shape)
        params = {
            "power.spectra": self.spectra,
            "power.activations": self.activations,
            "reverberation.gains": self.gains,
        }
        means = {"signal": mean, "reverberation_gains": self.gains}
        if self.coupling is not None:
            whitening, ratios = to_pairs(self.coupling.whitening), self.coupling.marginal_ratios
            params |= {"noise.coupling": -whitening, "noise.marginal_ratios": ratios}
            means |= {"noise_whitening": whitening, "noise_marginal_ratios": ratios}
        posterior = make_factor("signal", "normal", loc=mean, scale=scale) | Posterior((), params)
        return posterior, means

    def _build_sensor_factors(self) -> tuple[Posterior, Sites]:
        mean, variance, prior_variance = self.kernels
        echoes = to_pairs(self.echoes)
        echo_sd = np.broadcast_to(np.sqrt(self.echo_variance / 2)[..., None], echoes.shape)
        shape = np.broadcast_to(self.noise_shape, self.noise_precision.shape)
        posterior = make_factor("kernels", "normal", loc=mean, scale=np.sqrt(variance))
        posterior |= make_factor("echoes", "normal", loc=echoes, scale=echo_sd)
        posterior |= make_gamma_factor("noise_precision", shape, shape / self.noise_precision)
        posterior |= Posterior((), {"taps.sd": np.sqrt(prior_variance)})
        return posterior, dict(zip(SENSOR_SITE_NAMES, (mean, echoes, self.noise_precision)))
