"""The fast method for one data set: initial states, sweeps, and the conversion to a guide."""

from dataclasses import replace
from functools import cached_property

import jax
import numpy as np

from ppfusion.compilation.programs import prefetch_program
from ppfusion.fusion.config import INITIALIZATION, MERGE, SWEEP, FusionOptions
from ppfusion.fusion.initialization import InitialResponses, initialize_responses
from ppfusion.fusion.merge import MergedSignal, merge_readings
from ppfusion.fusion.pixels import PixelMerger
from ppfusion.fusion.state import FusionData, FusionState, SignalCovariance, select_dtype
from ppfusion.fusion.subspace import Kernels, TapMask
from ppfusion.fusion.updates import Ensemble, compute_partial_elbo, run_sweep, update_cepstrum
from ppfusion.guide import Posterior, make_factor
from ppfusion.inference.coordinate_ascent import (
    OptimizationResult,
    SolverConfig,
    SweepResult,
    enable_high_precision,
)
from ppfusion.inference.solution import Solution
from ppfusion.models.fusion import compute_cepstrum_shape
from ppfusion.operators import get_central_slices

# Stands for an ELBO that is NaN, so that sweeps can be ranked.
INVALID_ELBO = -1e300


class FusionSolver:
    """Maximizes the ELBO of `models.fusion(y, **options)`."""

    def __init__(self, y: np.ndarray, options: FusionOptions, solver_config: SolverConfig):
        self.y = y
        self.options = options
        self.solver_config = solver_config
        self.dtype = select_dtype(options)
        self.data = FusionData.from_options(y, options, self.dtype)
        self.cepstrum_shape = compute_cepstrum_shape(self.data.grid, options.prior)
        cell_tolerance = SWEEP.tolerance if self.data.has_filters else SWEEP.pointwise_tolerance
        self.tolerance = max(cell_tolerance * float(self.data.observed.sum()), 1e-2)

    def set_free_taps(self, free_taps: TapMask) -> None:
        """Fix all other taps at zero. Shapes do not change, so nothing is recompiled."""
        self.data = replace(self.data, free_taps=free_taps.astype(self.dtype))

    @cached_property
    def initial_responses(self) -> InitialResponses:
        """Response curves from the histograms of the readings."""
        return initialize_responses(self.data)

    def _merge_readings(self, state: FusionState, max_iterations: int) -> MergedSignal:
        if self.data.has_filters or self.options.noise_varies == "position":
            return merge_readings(self.data, state, max_iterations)
        signal, sd, _ = PixelMerger(self.y, self.options, state).merge_pixels()
        state = state._replace(signal=signal, log_scale=np.log(sd)).to_initial_state(self.dtype)
        return MergedSignal(state, SignalCovariance(sd.astype(self.dtype), np.ones((), self.dtype)))

    def _prefetch_sweep(self, state: FusionState) -> None:
        """Compile the sweep while the first merge, which completes `state`, compiles too."""
        data = self.data
        signal = np.zeros(data.y.shape[1 : -len(data.grid.shape)] + data.grid.shape, self.dtype)
        log_envelope = np.zeros(data.envelope_shape)
        state = state._replace(signal=signal, log_scale=signal, log_envelope=log_envelope)
        with enable_high_precision():
            prefetch_program(run_sweep, data, state.to_initial_state(self.dtype))

    def initialize_state(
        self, kernels: Kernels, template: FusionState | None = None
    ) -> FusionState:
        """Return a state with `kernels`, and with the responses and noise of any `template`."""
        data, initial = self.data, self.initial_responses
        if template is None:
            row_count = 1 if self.options.shares_noise else len(initial.response)
            noise_shape = row_count, *data.noise.build_prior(self.y.shape).event_shape
            log_noise = np.full(noise_shape, np.log(INITIALIZATION.noise_sd))
            template = FusionState(0, 0, initial.response, log_noise, 0, 0, 0, np.int32(0))
        if data.has_filters:
            drive_rms = np.sqrt(np.mean(initial.drives**2))
            kernels = kernels * drive_rms / np.sqrt(np.mean(kernels**2)) / np.sqrt(kernels[0].size)
        cepstrum = np.zeros(self.cepstrum_shape) + np.log(initial.signal_sd)
        state = template._replace(kernels=kernels, cepstrum=cepstrum)
        if data.has_filters:
            self._prefetch_sweep(state)
        for _ in range(INITIALIZATION.spectrum_iteration_count):
            state, covariance = self._merge_readings(state, 0)
            with enable_high_precision():
                cepstrum = np.asarray(update_cepstrum(data.grid, state, covariance), self.dtype)
            state = state._replace(cepstrum=cepstrum)
        if not data.has_filters:
            return state
        signal_sd = state.signal[data.frame].std() + 1e-6
        log_gain = np.zeros_like(state.cepstrum)
        log_gain[tuple(size // 2 for size in log_gain.shape)] = np.log(signal_sd)
        return state._replace(
            signal=state.signal / signal_sd,
            kernels=state.kernels * signal_sd,
            cepstrum=state.cepstrum - log_gain,
            log_scale=state.log_scale - np.log(signal_sd),
        )

    def maximize_elbo(self, state: FusionState, best_elbo: float = -np.inf) -> OptimizationResult:
        """Sweep from `state` until convergence, or until `best_elbo` cannot be reached.

        The signal's covariance and prior have approximate updates, which can lower the ELBO for a
        sweep. So unlike coordinate ascent this rejects no sweep, and returns the best.
        """
        elbos: list[float] = []
        is_done = False
        while not is_done and len(elbos) < self.solver_config.max_sweeps:
            with enable_high_precision():
                sweep = jax.device_get(run_sweep(self.data, state))
            state = sweep.state
            elbos.append(float(np.nan_to_num(sum(sweep.terms.values()), nan=INVALID_ELBO)))
            if (best_index := int(np.argmax(elbos))) == len(elbos) - 1:
                best = sweep
            if self.solver_config.progress:
                self.solver_config.progress(1)
            if len(elbos) > SWEEP.window_size:
                change = float(np.abs(np.diff(elbos[-1 - SWEEP.window_size :])).mean())
                is_done = change < self.tolerance or len(elbos) - best_index > SWEEP.max_stall_count
                is_done |= elbos[best_index] + SWEEP.horizon * change < best_elbo
        converged = bool(is_done and max(elbos) > INVALID_ELBO)
        return OptimizationResult(best, np.maximum.accumulate(elbos), converged)

    def compute_log_likelihood(self, result: OptimizationResult, mask: np.ndarray) -> float:
        """Return the expected log likelihood of the cells in `mask`, which may be held out."""
        data = replace(
            self.data,
            observed=self.data.observed * mask,
            free_taps=np.ones_like(self.data.free_taps),
        )
        state, covariance, _ = result.last_sweep.factors
        with enable_high_precision():
            return float(jax.jit(compute_partial_elbo)(data, state, covariance)["likelihood"])

    def solve_signal(self, state: FusionState) -> Solution:
        """Return the signal's factor alone, with the sensors fixed at their values in `state`."""
        state = state.to_initial_state(self.dtype)
        shape = self.cepstrum_shape
        cepstrum = np.pad(state.cepstrum, max(shape)) if shape else state.cepstrum
        state = state._replace(cepstrum=cepstrum[get_central_slices(cepstrum.shape, shape)])
        state, covariance = self._merge_readings(state, MERGE.max_iterations)
        with enable_high_precision():
            terms = jax.device_get(jax.jit(compute_partial_elbo)(self.data, state, covariance))
        terms = {name: terms[name] for name in ("likelihood", "signal")}
        last_sweep = SweepResult(state, terms, Ensemble(state, covariance, {}))
        result = OptimizationResult(last_sweep, np.array([sum(terms.values())]), True)
        return self.build_solution(result, ())

    def build_solution(self, result: OptimizationResult, kernel_shape: tuple[int, ...]) -> Solution:
        """Return `result` as a guide for the program, with kernels cropped to `kernel_shape`."""
        state, covariance, variances = result.last_sweep.factors
        shape = self.data.grid.shape
        cepstrum: np.ndarray = np.zeros(())
        if shape:
            log_gain = np.log(covariance.gain)
            cepstrum = np.fft.fftshift(np.fft.irfftn(log_gain, shape, range(len(shape))))
        posterior = make_factor(
            "signal", "stationary", loc=state.signal, scale=covariance.scale, cepstrum=cepstrum
        )
        posterior |= Posterior((), {"spectrum.cepstrum": state.cepstrum.astype(np.float32)})
        if self.data.envelope_shape:
            log_envelope = state.log_envelope.astype(np.float32)
            posterior |= Posterior((), {"spectrum.log_envelope": log_envelope})
        for name, variance in variances.items():
            crop = get_central_slices(variance.shape[1:], kernel_shape) if name == "kernels" else ()
            loc = getattr(state, name)[..., *crop]
            posterior |= make_factor(name, "normal", loc=loc, scale=variance[..., *crop] ** 0.5)
        means = {site: posterior.get_arguments(site)["loc"] for site, _ in posterior.sites}
        means["cepstrum"] = posterior.params["spectrum.cepstrum"]
        if self.data.envelope_shape:
            means["log_envelope"] = posterior.params["spectrum.log_envelope"]
        return Solution.from_result(result, posterior, means, np.zeros(0))
