"""The short-time Fourier transform on which the room program is defined."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from jaxtyping import Complex, Float, Int

from ppfusion.fusion.config import CLOCKS
from ppfusion.fusion.room.config import ROOM
from ppfusion.models.room import to_pairs
from ppfusion.preprocessing.statistics import fill_missing

type Spectrogram = Float[np.ndarray, "frequency sensor frame 2"]
"""The program's data: real and imaginary parts, and NaN in frames that a sensor missed."""


@dataclass(frozen=True)
class FrameTransform:
    """Hann frames of `length` samples. White noise of variance 1 has coefficients of power 1."""

    length: int

    @classmethod
    def from_sample_rate(cls, sample_rate: float | None) -> FrameTransform:
        """Return the transform whose frames last about `frame_seconds`."""
        length = ROOM.frame_seconds * (sample_rate or CLOCKS.default_sample_rate)
        hop = int(np.clip(length, *ROOM.frame_length_range)) // ROOM.overlap
        return cls(ROOM.overlap * scipy.fft.next_fast_len(hop, real=True))

    @property
    def hop(self) -> int:
        """The number of samples from one frame to the next."""
        return self.length // ROOM.overlap

    @cached_property
    def _transform(self) -> scipy.signal.ShortTimeFFT:
        window = scipy.signal.get_window("hann", self.length)
        return scipy.signal.ShortTimeFFT(window / np.linalg.norm(window), self.hop, 1)

    def compute_centres(self, frame_count: int) -> Int[np.ndarray, " frame"]:
        """Return the index of the sample at the centre of each frame."""
        return np.asarray(self.hop * (np.arange(frame_count) + self._transform.p_min))

    def compute_spectra(
        self, samples: Float[np.ndarray, "*track sample"]
    ) -> Complex[np.ndarray, "*track frequency frame"]:
        """Return the coefficients of finite `samples`."""
        shortfall = max(self.length - samples.shape[-1], 0)
        padded = np.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(0, shortfall)])
        return np.asarray(self._transform.stft(padded), np.complex64)

    def compute_samples(
        self, spectra: Complex[np.ndarray, "*track frequency frame"], sample_count: int
    ) -> Float[np.ndarray, "*track sample"]:
        """Invert `compute_spectra`."""
        samples = self._transform.istft(spectra, k1=max(sample_count, self.length))
        return np.asarray(samples[..., :sample_count], np.float32)

    def compute_spectrogram(self, tracks: Float[np.ndarray, "sensor sample"]) -> Spectrogram:
        """Return the program's data. Gaps and digital silence become missing frames.

        A gap that all sensors share is filled, so that the samples beside it are kept.
        """
        is_gap = np.isnan(tracks)
        spectra = self.compute_spectra(fill_missing(tracks, 1))
        centres = self.compute_centres(spectra.shape[-1])
        edges = np.add.outer([-self.length // 2, self.length // 2], centres)
        start, stop = edges.clip(0, tracks.shape[1])

        def count_in_frames(mask: np.ndarray) -> np.ndarray:
            totals: np.ndarray = np.pad(np.cumsum(mask, 1), [(0, 0), (1, 0)])
            at_start: np.ndarray = totals[:, start]
            counts: np.ndarray = totals[:, stop]
            counts -= at_start
            return counts

        gap_counts = count_in_frames(is_gap)
        is_missing = gap_counts > gap_counts.min(0) + ROOM.max_missing_fraction * self.length
        is_missing |= count_in_frames(np.abs(np.diff(tracks, prepend=np.nan)) > 0) == 0
        y = to_pairs(spectra.transpose(1, 0, 2))
        y[:, is_missing] = np.nan
        return np.ascontiguousarray(y)
