"""The room program's options, and the tuned values of its solver."""

from dataclasses import dataclass
from typing import Any

from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.results.problem import ProgramOptions

# The mean of exponentially distributed power is about this many times its 20% quantile.
QUIET_POWER_RATIO = 4


@dataclass(frozen=True)
class RoomOptions(ProgramOptions):
    """The keyword arguments of `models.room`."""

    reference: int = 0
    num_lags: int = 8
    num_spectra: int = 12
    echo_sd: float = 0.13
    noise_floor: Any = NOISE_FLOOR**2
    couples_noise: bool = False


@dataclass(frozen=True)
class RoomConfig:
    """Tuned values of the frames, the solver and the checks."""

    frame_seconds: float = 0.032
    """Speech is about stationary for this long, and earlier reflections are heard as tone."""
    frame_length_range: tuple[int, int] = (128, 2048)
    """The cost of a kernel's update is cubic in the frame length."""
    overlap: int = 4
    """Each sample lies in this many frames, which dereverberates 1.5 dB better than 2."""
    redundancy: float = 2.0
    """That overlap multiplies the variance of a sum over Hann frames by this."""
    min_frame_count: int = 48
    """Fewer frames cannot determine a noise level at each frequency."""
    window_frame_count: int = 1024
    """The sensors are fitted on about this many frames, and the signal in blocks of as many."""
    halo_frame_count: int = 48
    """Blocks overlap by this many frames, which covers the echoes' lags and the decays."""
    max_missing_fraction: float = 0.02
    """A frame that misses more of its samples is missing. Shorter gaps are filled."""
    max_regressor_count: int = 64
    """Limits lags x sensors, in which the cost of the echoes is quadratic."""
    frames_per_regressor: int = 8
    """With fewer frames for each, the echoes would fit the signal itself."""
    max_lag_count: int = 16
    """These span 0.13 s. Later reverberation is predicted through the recursion."""
    noise_floor_ratio: float = 0.01
    """No sensor's noise is below this fraction of the least that any of them shows initially."""
    initial_gain: float = 0.02
    """Diffuse reverberation starts at this fraction of the past power."""
    quiet_fraction: float = 0.3
    """Coupled noise starts from this fraction of the frames. Speech pauses about that often."""
    activity_window_shape: tuple[int, int] = (9, 5)
    """Loudness is averaged over these frequencies and frames, so that noise does not decide it."""
    background_iteration_count: int = 3
    """Whitening by the quiet frames reveals fainter sound, which changes which frames are quiet."""
    covariance_jitter: float = 1e-4
    """Keeps the noise's covariance positive definite in single precision."""
    min_coherence: float = 0.15
    """Coupled noise is tried if it gains this many nats for each sensor in the quiet frames..."""
    burst_ratio: float = 4.0
    """...and the sound rises to this many times its median power, which steady noise does not..."""
    min_burst_fraction: float = 0.005
    """...in this fraction of the coefficients. Otherwise the steady sound is the signal."""
    coupling_cost: float = 6.0
    """Nats for each parameter of the coupling: its Occam factor, under overlapping frames."""
    coupling_margin: float = 0.02
    """Nats for each reading. A smaller gain comes from the signal's own reflections."""
    round_count: int = 3
    """The echoes are refitted this many times; a fourth gains under 0.1 dB."""
    sweeps_per_round: int = 2
    power_iteration_count: int = 4
    """Multiplicative updates of the signal's power in a sweep. They cost little."""
    block_sweep_count: int = 8
    """Sweeps of the signal's power alone, when the sensors are known."""
    shrinkage_iteration_count: int = 4
    """Alternations between the taps and their scales."""
    lag_group_ratio: float = 1.6
    """Taps whose distances from the origin are within this ratio share a scale."""
    tolerance: float = 1e-3
    """A fit has converged when a sweep gains fewer nats than this for each coefficient."""
    max_echo_ratio: float = 3.0
    """At one frequency, echoes from the source's direction have at most this many times the
    power of those from another. More than that is a sustained tone."""
    diffuse_ratio_range: tuple[float, float] = (1.3, 2.3)
    """The same ratio over all frequencies is near 1 for reverberation. Over this range, the
    predictable sound from the source's direction passes from the echoes to the signal."""
    short_filter_margin: float = 0.05
    """The nats for each reading by which this program must beat short filters. Overlapping frames
    predict one another slightly, which overstates its ELBO."""
    max_distortion: float = 0.02
    """Sensors are linear if a curve removes less than this fraction of the squared error. Short
    filters are then not compiled unless a bound on their likelihood exceeds this program's ELBO."""
    factor_iteration_count: int = 12
    """That bound's noise levels settle in this many iterations."""
    onset_ratio: float = 4.0
    """An onset has this many times the power of the noise and the frames before it."""
    min_off_axis_power: float = 0.2
    """A frame is off axis if its onsets have this much of the misfit of a random direction."""
    min_frame_onset_count: int = 2
    """Added to the number of a frame's onsets, so that a few cannot make it off axis."""
    min_onset_count: int = 50
    """Added to the number of onsets, so that a few cannot fail the check."""
    max_off_axis_fraction: float = 0.05
    """With more off-axis onsets there is a second source."""
    max_noise_fraction: float = 0.9
    """A microphone is reported as unused if noise exceeds this fraction of its variance."""
    loud_noise_fraction: float = 0.25
    """Coupled noise is reported above this fraction. Any real room has a fainter one."""
    min_band_power_ratio: float = 1.2
    """A band is covered if its power is this many times that of noise alone. Speech comes in
    bursts, which are audible at a mean power well below the noise."""


ROOM = RoomConfig()
