"""`RoomProblem`: the room program bound to its data."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import linalg

from ppfusion import models
from ppfusion.fusion.channels import ChannelProblem, Readings
from ppfusion.fusion.config import OUTPUT
from ppfusion.fusion.room.config import ROOM, RoomOptions
from ppfusion.fusion.room.kernels import factorize_precision
from ppfusion.fusion.room.solver import RoomSolver
from ppfusion.fusion.room.spectrogram import FrameTransform, Spectrogram
from ppfusion.fusion.windows import (
    find_sensor_changes,
    select_extra_windows,
    select_informative_window,
)
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.forward import compute_prediction
from ppfusion.models.room import compute_decays, to_complex, to_pairs, transform_kernels
from ppfusion.results.checks import Check
from ppfusion.results.problem import Variables, drop_derived_sites, sample_ensemble

type Track = Float[np.ndarray, " sample"]


@dataclass(frozen=True)
class RoomProblem(ChannelProblem[RoomOptions]):
    """The program sees the spectrogram of a window. The rest is inferred block by block."""

    family_name = "room"
    title = "Fusion in a room"
    masks_interpolated_cells = False

    @property
    def program(self) -> Callable[..., None]:
        return models.room

    @property
    def prior_name(self) -> str:
        return "low-rank spectrogram"

    @cached_property
    def frame_transform(self) -> FrameTransform:
        """The transform between samples and the program's coefficients."""
        return FrameTransform(self.preprocessing.frame_length)

    @property
    def tracks(self) -> Readings:
        """The sensors' standardized readings, shape (sensor, sample)."""
        return self.frames[:, 0]

    def select_window(self) -> Self:
        """Return the problem whose program sees the most informative part of the tracks."""
        sample_count = ROOM.window_frame_count * self.frame_transform.hop
        window = select_informative_window(self.frames, 1, sample_count)
        extra_windows = select_extra_windows(self.frames, window)
        return self.replace_preprocessing(window=window, extra_windows=extra_windows)

    @cached_property
    def _segment_edges(self) -> list[int]:
        return find_sensor_changes(self.tracks, ROOM.min_frame_count * self.frame_transform.hop)

    @property
    def covers_grid(self) -> bool:
        """Whether the program's signal covers the whole grid, with one set of sensors."""
        return list(self.preprocessing.window[0]) == self._segment_edges

    @cached_property
    def y(self) -> Spectrogram:
        tracks = self.extract_windows(2 * self.frame_transform.length)[:, 0]
        return self.frame_transform.compute_spectrogram(tracks)

    def compute_log_jacobian(self, y: Spectrogram) -> float:
        """Return `log_jacobian` for `y`. Each part of a coefficient has half its variance."""
        scales = self.preprocessing.channel_scales[self.active_channels]
        return -float(np.isfinite(y).sum((0, 2, 3)) @ np.log(np.sqrt(2) * scales))

    @property
    def log_jacobian(self) -> float:
        return self.compute_log_jacobian(self.y)

    @property
    def data_selection(self) -> tuple[Hashable, ...]:
        return self.frame_transform, *self.preprocessing.window[0], *self.active_channels

    # From readings to the signal, and back.

    def solve_signal(self, sites: Sites, y: Spectrogram) -> RoomSolver:
        """Return a solver that has fitted the signal in `y`, given the sensors in `sites`."""
        solver = RoomSolver(y, self.options)
        solver.load_sensors(sites)
        return solver

    def _map_blocks(
        self, sites: Sites, compute: Callable[[Spectrogram, RoomSolver, int], np.ndarray]
    ) -> Float[np.ndarray, "*track sample"]:
        """Join the samples that `compute` returns for each block's data, solver and length.

        Echoes are predicted from all sensors, so a block that lacks one needs echoes of its own.
        """
        hop, parts = self.frame_transform.hop, []
        for first, last in pairwise(self._segment_edges):
            block_count = max(round((last - first) / hop / ROOM.window_frame_count), 1)
            for start, stop in pairwise(np.linspace(first, last, block_count + 1, dtype=int)):
                halo = hop * ROOM.halo_frame_count
                lead = min(start, halo)
                tracks = self.tracks[:, start - lead : stop + halo]
                y = self.frame_transform.compute_spectrogram(tracks)
                is_active = np.isnan(self.tracks[:, start:stop]).mean(1) < 0.5
                if 1 < is_active.sum() < len(is_active) and y.shape[2] >= ROOM.min_frame_count:
                    solver = RoomSolver(y[:, is_active], self.options)
                    is_reference = np.flatnonzero(is_active) == self.options.reference
                    responses = transform_kernels(self.get_kernels(sites)[is_active])
                    solver.refit_sensors(responses, is_reference | ~is_reference.any())
                else:
                    solver = self.solve_signal(sites, y)
                parts.append(compute(y, solver, tracks.shape[1])[..., lead : lead + stop - start])
        return np.concatenate(parts, -1)

    def _sample_deviation(self, sd: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return coefficients of standard deviation `sd`, correlated as overlapping frames are."""
        white_noise = rng.standard_normal(sd.shape[1] * self.frame_transform.hop, np.float32)
        spectra: np.ndarray = self.frame_transform.compute_spectra(white_noise)[:, : sd.shape[1]]
        coefficients: np.ndarray = sd * spectra
        return coefficients

    def merge_tracks(self, sites: Sites, rng: np.random.Generator | None = None) -> Track:
        """Return the signal given the sensors in `sites`: its mean or, with `rng`, a draw."""

        def compute_signal(_: Spectrogram, solver: RoomSolver, sample_count: int) -> Track:
            signal = solver.signal
            if rng is not None:
                signal = signal + self._sample_deviation(np.sqrt(solver.signal_variance), rng)
            return self.frame_transform.compute_samples(signal, sample_count)

        return self._map_blocks(sites, compute_signal)

    def predict_tracks(self, sites: Sites, y: Spectrogram, sample_count: int) -> Readings:
        """Return the program's prediction of `y` at `sites`, as standardized samples."""
        prediction = compute_prediction(models.room, sites, y=y, **self.options.to_kwargs())
        spectra = to_complex(prediction).transpose(1, 0, 2)
        return self.frame_transform.compute_samples(spectra, sample_count)

    def predict_blocks(self, sites: Sites) -> Float[np.ndarray, "channel sample"]:
        """Return `predict` for the signal that the sensors in `sites` imply."""

        def predict_block(y: Spectrogram, solver: RoomSolver, sample_count: int) -> Readings:
            return self.predict_tracks(sites | {"signal": to_pairs(solver.signal)}, y, sample_count)

        return self.convert_readings(self._map_blocks(sites, predict_block)[:, None])

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel sample"]:
        if not self.covers_grid:
            return self.predict_blocks(sites)
        tracks = self.predict_tracks(sites, self.y, self.tracks.shape[1])
        return self.convert_readings(tracks[:, None])

    # Results.

    @property
    def reference_scale(self) -> float:
        """One unit of the program's signal, in the units of the reference sensor."""
        channel = self.active_channels[self.options.reference]
        return float(self.preprocessing.channel_scales[channel])

    @property
    def outputs_in_data_units(self) -> set[str]:
        return {"signal", "response", "noise_sd", "noise_spectrum"}

    def complete_means(self, means: Sites) -> Sites:
        return means if self.covers_grid else means | {"scene": self.merge_tracks(means)}

    def get_kernels(self, sites: Sites) -> Float[np.ndarray, "sensor tap"]:
        """Return the kernels, with the reference's unit impulse substituted."""
        kernels = np.array(sites["kernels"])
        kernels[self.options.reference] = np.arange(kernels.shape[1]) == kernels.shape[1] // 2
        return kernels

    @cached_property
    def _mean_decays(self) -> Float[np.ndarray, "frequency decay 1"]:
        decays = compute_decays(to_complex(np.nan_to_num(self.y)), ~np.isnan(self.y[0, :, :, 0]))
        return np.asarray(decays.mean(2, keepdims=True))

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        channel_dim, sample_dim = self.observations.dims
        preprocessing, scale = self.preprocessing, self.reference_scale
        outputs: Variables = {}
        signal = sites.get("scene")
        if self.covers_grid:
            spectra = to_complex(sites["signal"])
            signal = self.frame_transform.compute_samples(spectra, preprocessing.grid_shape[0])
        if signal is not None:
            outputs["signal"] = (
                (sample_dim,),
                np.multiply(signal, scale, dtype=self.observations.dtype),
            )
        kernels = self.get_kernels(sites)
        relative_kernels = self.expand_to_channels(kernels, in_data_units=True) / scale
        outputs["kernels"] = (channel_dim, *self.kernel_dims), relative_kernels
        response = np.outer(preprocessing.sensor_indices >= 0, self._get_drive_levels())
        outputs["response"] = (channel_dim, "drive"), (response.T + preprocessing.channel_offsets).T
        variance = (1 + sites["reverberation_gains"] @ self._mean_decays) / sites["noise_precision"]
        variance = (variance * sites.get("noise_marginal_ratios", 1))[..., 0].T
        outputs |= self.expand_noise_sd(np.sqrt(variance.mean(1)))
        spectrum = self.expand_to_channels(np.sqrt(variance), in_data_units=True)
        outputs["noise_spectrum"] = (channel_dim, "frequency"), np.abs(spectrum)
        return outputs | self.compute_geometry(kernels) if sites is reference else outputs

    def _get_drive_levels(self) -> Float[np.ndarray, " drive"]:
        return self.reference_scale * OUTPUT.max_drive * np.linspace(-1, 1, OUTPUT.drive_count)

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        rate = self.preprocessing.sample_rate or 1
        frequencies = rate * np.fft.rfftfreq(self.frame_transform.length)
        outputs = super().label_outputs(variables)
        return outputs.assign_coords(drive=self._get_drive_levels(), frequency=frequencies)

    def run_model_checks(self, means: Sites, history: xr.Dataset) -> Iterator[Check]:
        fraction = self.solve_signal(means, self.y).compute_off_axis_fraction()
        passed = fraction < ROOM.max_off_axis_fraction
        finding = "" if passed else "One signal does not explain these data. "
        finding += f"{fraction:.0%} of the sound's onsets come from another direction."
        advice = (
            "There may be a second source, or the source moves. The result favours the loudest. "
            "Fuse each talker's part on its own."
        )
        yield Check("One signal", passed, finding, advice)

    def _factorize_kernel_precisions(self, posterior: Posterior, means: Sites) -> list[np.ndarray]:
        """Return each kernel's Cholesky factor, with the signal integrated out."""
        solver = self.solve_signal(means, self.y)
        signal_power = np.abs(to_complex(means["signal"])[..., None]) ** 2
        variances = ROOM.redundancy / ((solver.marginal_weights @ signal_power)[..., 0].T + 1e-12)
        # A response is a ratio to the reference's, whose own noise therefore counts too.
        squared_responses = np.abs(transform_kernels(self.get_kernels(means))[..., 0].T) ** 2
        variances = variances + squared_responses * variances[self.options.reference]
        prior_variances = posterior.params["taps.sd"].astype(float) ** 2
        return [factorize_precision(*terms) for terms in zip(1 / variances, prior_variances)]

    def sample_posterior(
        self, posterior: Posterior, means: Sites, count: int, seed: int
    ) -> Iterator[Sites]:
        rng = np.random.default_rng(seed)
        factors = (
            [] if self.conditioned_sites else self._factorize_kernel_precisions(posterior, means)
        )
        signal_sd = np.sqrt(2) * posterior.get_arguments("signal")["scale"][..., 0]
        for independent in sample_ensemble(posterior, count, seed):
            draw = drop_derived_sites(means) | independent
            draw["signal"] = means["signal"] + to_pairs(self._sample_deviation(signal_sd, rng))
            if factors:
                steps = [linalg.solve_triangular(f, rng.standard_normal(len(f))) for f in factors]
                draw["kernels"] = means["kernels"] + np.array(steps, np.float32)
            if not self.covers_grid:
                draw["scene"] = self.merge_tracks(means, rng)
            yield draw
