"""The fusion program's options, the state of its preprocessing, and the tuned values.

A *channel* is any track or frame of the data. A *sensor* is a channel that takes part in the fit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ppfusion.models.fusion import KERNEL_SD
from ppfusion.noise.precision import NOISE_FLOOR
from ppfusion.results.problem import ProgramOptions, stored_as

NOISE_OPTIONS = {
    "channel": (None, False),
    "gaussian": (None, False),
    "known": ("known", False),
    "poisson": ("level", False),
    "bin": ("position", False),
    "level": ("level", False),
    "position": ("position", False),
    "student_t": (None, True),
    "level+student_t": ("level", True),
}
"""The program's `noise_varies` and `heavy_tails` for each value of the argument `noise`."""


@dataclass(frozen=True)
class FusionOptions(ProgramOptions):
    """The keyword arguments of `models.fusion`."""

    kernel_size: int | tuple[int, ...] = 3
    shape: tuple[int, ...] | None = None
    margin: int | None = None
    known_taps: Float[np.ndarray, "sensor *kernel"] | None = None
    log_exposures: Float[np.ndarray, " sensor"] | None = None
    response: str = "tanh"
    noise_varies: str | None = None
    heavy_tails: bool = False
    least_noise: Any = NOISE_FLOOR
    limits: Float[np.ndarray, "2 sensor ..."] | None = None
    shares_noise: bool = False
    prior: str = "stationary"
    kernel_sd: float = KERNEL_SD
    curvature_sd: float | None = None
    outlier_rate: Any = None

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """`kernel_size`, which `fuse` sets for each spatial axis. It is empty without filters."""
        assert not isinstance(self.kernel_size, int)
        return tuple(self.kernel_size)


@dataclass(frozen=True)
class FusionPreprocessing:
    """How the channels are placed on the signal's grid, standardized and subsampled."""

    colour_axis: int | None = stored_as("colour_axis")
    sample_rate: float | None = stored_as("sample_rate")
    active_channels: tuple[int, ...] = stored_as("active_channels")
    """The channel of each sensor."""
    sensor_indices: Int[np.ndarray, " channel"] = stored_as("sensor_indices")
    """The sensor that predicts each channel, or -1 for a dead or unrelated channel."""
    channel_shapes: Int[np.ndarray, "channel axis"] = stored_as("channel_shapes")
    grid_shape: tuple[int, ...] = stored_as("grid_shape")
    placement_matrices: Float[np.ndarray, "channel axis axis"] = stored_as("placement_matrices")
    placement_offsets: Float[np.ndarray, "channel axis"] = stored_as("placement_offsets")
    channel_offsets: Float[np.ndarray, " channel"] = stored_as("channel_offsets")
    channel_scales: Float[np.ndarray, " channel"] = stored_as("channel_scales")
    """A channel reads its offset plus its scale times its sensor's standardized value."""
    clip_levels: Float[np.ndarray, "2 sensor"] = stored_as("clip_levels")
    """The lowest and highest standardized readings; infinite for a sensor that does not clip."""
    censoring_limits: Float[np.ndarray, "2 sensor"] = stored_as("censoring_limits")
    """`clip_levels`, moved inwards by half a quantization step."""
    middle_reading: float = stored_as("middle_reading")
    """The standardized reading at which radiance x exposure time is 1."""
    window: tuple[tuple[int, int], ...] = stored_as("window", ())
    """The (start, stop) along each spatial axis of the part that the program sees."""
    extra_windows: tuple[tuple[int, int], ...] = stored_as("extra_windows", ())
    """Further (start, stop) ranges of tracks, for sensors that have few readings in `window`."""
    cell_indices: Int[np.ndarray, "*plane pixel"] | None = stored_as("cell_indices", None)
    """Without filters, the program sees these cells instead of a window."""
    log_radiance_unit: float | None = stored_as("log_radiance_unit", None)
    """Converts the signal to log radiance. None unless exposure times were given."""
    reference: int | None = stored_as("reference", None)
    """The sensor whose tone and level the result has, or None for the signal itself."""
    clock_drifts: Float[np.ndarray, " channel"] | None = stored_as("clock_drifts", None)
    """The fraction by which each channel's clock is fast, which its placement includes."""
    dropouts: tuple[tuple[int, int, int], ...] = stored_as("dropouts", ())
    """The (channel, index, length) of each gap to insert, in order, before the placement."""
    frame_length: int = stored_as("frame_length", 0)
    """That of the room program's spectrogram, in samples."""


@dataclass(frozen=True)
class InputLimits:
    """Larger inputs are refused."""

    max_channel_count: int = 64
    """The search for duplicates is quadratic in the number of channels."""
    max_kernel_size: int = 512
    """Each sensor's Gram matrix is quadratic in its number of taps."""
    max_position_cell_count: int = 2**21
    """Noise that varies with position is fitted on the whole grid, in memory."""


@dataclass(frozen=True)
class SurveyConfig:
    """Settings of the analysis of the channels that precedes a fit."""

    default_max_lags: tuple[int, ...] = (8, 3, 1)
    """If the order is not given, lags up to this are left to the filters, on 1, 2 or 3 axes."""
    sample_count: int = 2**15
    """This many readings determine a channel's offset, scale and clip levels."""
    min_brightness_ratio: float = 1.25
    """A bracket's frames range in brightness by at least a third of a stop."""
    duplicate_tolerance: float = 1e-7
    """Two tracks are copies if a gain leaves less than this fraction of variance unexplained."""
    near_duplicate_tolerance: float = 1e-3
    """A lossy copy leaves less than this fraction..."""
    near_duplicate_ratio: float = 100
    """...and this many times less than any pair of distinct sensors."""


@dataclass(frozen=True)
class WindowConfig:
    """Settings of the selection of the cells that a program sees."""

    cell_count: int = 2**15
    """This many cells of an image determine short filters and response curves well."""
    track_lengths: tuple[int, ...] = (9_900, 14_000, 19_800, 28_000)
    """Tracks are cropped to one of these, so that similar lengths share a compilation."""
    pointwise_cell_count: int = 2**11
    """Without filters, fewer cells suffice."""
    extra_fraction: float = 0.5
    """An extra window has this fraction of the first one's length, since it serves few sensors."""
    min_coverage: float = 0.5
    """A sensor gets an extra window if it lacks this fraction of the readings that one offers."""
    block_seconds: float = 0.064
    """A track's power is measured over this time, which is shorter than a syllable."""
    min_silent_block_count: int = 16
    """A track is muted only if it stays at its noise floor for about a second..."""
    quiet_ratio: float = 2.0
    """...to within this factor in power..."""
    active_ratio: float = 1.4
    """...while most others have this many times the power of their own floors..."""
    min_activity: float = 0.3
    """...and this fraction of their usual power above them, which tells it from a pause."""


@dataclass(frozen=True)
class RegistrationConfig:
    """Settings of the estimation of lags and motion."""

    template_cell_count: int = 2**16
    """One track is located in another by a window of this size, which bounds the FFT's cost."""
    sample_count: int = 2**13
    """Correlations are estimated from this many cells, to about 1%."""
    min_peak_score: float = 7.0
    """A correlation peak this many standard deviations high does not occur by chance."""
    neighbour_count: int = 2048
    """That standard deviation is estimated from this many neighbouring lags."""
    cluster_width: int = 512
    """Early reflections spread the correlation of two microphones over about this many lags."""
    min_cluster_ratio: float = 2.1
    """Unrelated tracks do not give a cluster this many times the typical power."""
    max_near_peak_ratio: float = 0.7
    """A shift is rejected if a lag that the filters cover reaches this fraction of its peak."""
    min_related_correlation: float = 0.5
    """Tracks with this correlation at zero lag are related, even if too smooth to show a peak."""
    min_displacement: float = 0.15
    """Resampling blurs, so a frame is resampled only if some pixel moves this far..."""
    max_residual_ratio: float = 0.8
    """...and its residual falls to this fraction."""
    edge_point_count: int = 2000
    """Motion is estimated at this many points on edges."""


@dataclass(frozen=True)
class ClockConfig:
    """Settings of the estimation of clock drift and dropped buffers."""

    default_sample_rate: float = 16_000
    """Sets the block and frame lengths of data that have no rate."""
    block_seconds: float = 0.256
    """The longest dropout that can be found. A drift of 100 ppm smears a block by 26 µs."""
    max_block_count: int = 600
    """Longer tracks are sampled, which bounds the time."""
    trial_count: int = 16
    """Tracking starts from the clearest of this many blocks."""
    whitening_width: int = 24
    """A cross-spectrum is divided by its magnitude, smoothed over this many frequencies..."""
    whitening_exponent: float = 0.8
    """...to this power, so that loud bands and blocks still weigh a little more."""
    min_peak_score: float = 6.0
    """A correlation peak this many standard deviations high does not occur by chance."""
    min_block_count: int = 4
    """A lag must hold for this many blocks, since periodic sound gives brief false ones."""
    min_dropout_length: int = 30
    """In samples. Audio buffers hold 32 or more."""
    max_acoustic_seconds: float = 0.015
    """Two talkers in a room differ in their lags by less than this, which is 5 m."""
    max_drift: float = 1e-3
    """Clocks differ by less. A larger slope is a moving source."""
    max_scatter: float = 1.0
    """In samples. Lags that scatter more widely about their line do not measure a clock."""
    min_drift_score: float = 6.0
    """Drift is corrected if it is this many standard errors, which overlap understates..."""
    min_displacement: float = 0.25
    """...and moves the end of the track by this many samples."""
    template_reach: int = 64
    """A dropout is located with this many taps on each side of the cross-correlation's peak."""
    max_pass_count: int = 3
    """Inserting a gap in the first track changes all comparisons, which are then repeated."""


@dataclass(frozen=True)
class InitializationConfig:
    """Settings of the initial state."""

    tanh_range_ratio: float = 1.05
    """An initial tanh saturates just beyond the range of the readings, so it can be inverted."""
    default_gamma: float = 2.2
    """That of sRGB, which most cameras approximate."""
    exposure_iteration_count: int = 30
    """Enough alternations between unknown exposures and the curve for both to settle."""
    spline_penalty: float = 1.0
    """The weight of a spline's curvature, relative to an increment that many readings show."""
    noise_sd: float = 0.1
    """For standardized readings. It is high, so that a poor initial curve does little harm."""
    spectrum_iteration_count: int = 2
    """Alternations between the signal and its spectrum; sweeps do the rest."""
    max_frequency_weight: float = 10
    """Relative to the median weight, so that no narrow band determines the filters."""


@dataclass(frozen=True)
class SweepConfig:
    """Settings of the Gauss-Newton sweep, and of draws from its curvature."""

    tolerance: float = 2e-4
    """A fit has converged when a sweep gains fewer nats than this for each observed cell."""
    pointwise_tolerance: float = 4e-3
    """Without filters, the last gains only move the signal's histogram towards its prior."""
    window_size: int = 2
    """The change in the ELBO is averaged over this many sweeps."""
    max_stall_count: int = 6
    """A fit has also converged after this many sweeps without a new best."""
    horizon: int = 20
    """A trial stops if this many more sweeps at its current pace would not reach the best fit."""
    node_count: int = 3
    """Gauss-Hermite nodes for a cell's expected log likelihood, which is nearly quadratic..."""
    heavy_tail_node_count: int = 7
    """...unless the noise is Student's t, for which 3 nodes overstate it by 0.01 nats."""
    small_cell_count: int = 2**11
    small_node_count: int = 15
    """Few cells leave the curves free to exploit the error of a short rule, and afford this one."""
    cg_max_iterations: int = 30
    cg_tolerance: float = 0.02
    """An inexact Newton step suffices, since a line search follows it."""
    draw_cg_max_iterations: int = 100
    draw_cg_tolerance: float = 2e-3
    """A draw needs a tighter solve, since truncation would understate its variance."""
    max_draw_correction_count: int = 6
    draw_residual_tolerance: float = 0.2
    """The RMS by which a draw's prediction may differ from its linearization, in noise units."""
    min_damping: float = 1e-9
    """The sensors' curvature is raised by this fraction times 10 ** `damping_exponent`."""
    max_damping_exponent: int = 8
    """Damping stays below a tenth of the curvature; the line search shortens steps further."""
    max_backtrack_count: int = 5
    """After this many reductions a step is negligible, and is dropped."""
    envelope_damping: float = 8.0
    """Added to a block's count of determined samples, so that one without data keeps its level."""
    log_envelope_range: tuple[float, float] = (-2.0, 3.0)
    """A quieter block would make the Newton system ill-conditioned."""
    correction_pair_count: int = 12
    """The draws' centre is corrected by this many pairs, to a quarter of a standard deviation."""
    gram_jitter: float = 100
    """Keeps a Gram matrix positive definite despite rounding, in units of machine epsilon."""


@dataclass(frozen=True)
class MergeConfig:
    """Settings of the estimation of the signal from known sensors."""

    table_size: int = 2**12
    """A response curve is inverted by a lookup table of this many readings."""
    cg_max_iterations: int = 20
    cg_tolerance: float = 0.01
    """The preconditioner is nearly exact when only the signal is unknown."""
    max_step_size: float = 1.5
    """Limits each sample's step, which keeps it off the saturated ends of a curve."""
    step_tolerance: float = 0.1
    """Iteration stops at a root-mean-square step of this many posterior standard deviations."""
    max_iterations: int = 20
    max_drive_sd: float = 0.7
    """A saturated reading is mapped to the drive at which its uncertainty reaches this."""
    toe_length: float = 2.0
    """A camera's darker readings are extrapolated by up to this, so that they keep their order."""
    likelihood_table_shape: tuple[int, int] = (96, 96)
    """Levels by drives. The tables hold the Newton step's end, which varies slowly in both."""
    companding_width: float = 6.0
    """Half of a table's drives lie within this many standard deviations of the reading."""
    pointwise_iteration_count: int = 2
    """Without filters, the inverted readings start within the noise of the posterior's mode."""
    pointwise_tile_size: int = 2**14
    """A tile of this many cells in each frame stays in the processor's cache."""
    tile_fraction: float = 1 / 8
    """A tile holds this fraction of the usual cells, since each cell has several sensors."""
    sound_halo: int = 256
    """Tiles overlap by the kernel size plus this, which covers the signal's correlation length."""
    image_halo: int = 12
    """The same for two or three axes."""


@dataclass(frozen=True)
class GhostConfig:
    """Settings of the detection of what moved in a bracket."""

    outlier_rate: float = 1e-3
    """The prior probability that a frame's pixel shows something else."""
    moving_outlier_rate: float = 0.999
    """The same where an object moved. A pixel that agrees in three colours can overcome it."""
    stride_pixel_counts: tuple[int, ...] = (2**17, 2**21)
    """Above these sizes every second and every third pixel is compared, which saves time."""
    noise_threshold: float = 3.0
    """A frame allows the log radiances within this many noise levels of its reading..."""
    tolerance: float = 0.08
    """...plus this much, for flare and for colours whose curves differ."""
    window_size: int = 5
    min_density: float = 0.4
    """An object conflicts in this fraction of a window. A misaligned edge or a spike does not."""
    dilation_size: int = 7
    """The mask is widened to this, which covers an object's outline and its faint parts."""


@dataclass(frozen=True)
class ExposureConfig:
    """The prior on listed exposures: each is either right, or arbitrarily wrong."""

    min_rank_correlation: float = -0.5
    """Times that agree less with the frames' brightness are reversed, and not just mistaken."""
    min_midtone_fraction: float = 0.04
    """A frame with fewer mid-tones shows its exposure too poorly to overrule it."""
    tolerance: float = 0.25
    """A third of a stop. Nominal shutter speeds, and the frames' estimates, are that inexact."""
    usual_slope: float = 0.88
    """A camera's gamma over the default. It is 1 for sRGB, and 0.75 under a strong tone curve."""
    log_gamma_sd: float = 0.25
    """Cameras have a gamma within about this fraction of that."""
    error_cost: float = 5.0
    """The prior's log odds against a wrong time."""
    min_gain: float = 0.02
    """A correction must gain this many nats for each cell, since no curve is exact."""


@dataclass(frozen=True)
class OrderConfig:
    """Settings of the search over kernel sizes."""

    max_orders: tuple[int, ...] = (48, 11, 5)
    """The largest size tried on 1, 2 or 3 axes; each is about a hundred taps or fewer."""
    default_capacity: int = 16
    """Sound is searched in kernel arrays of this size if it suffices, which saves compilation."""
    plateau_ratio: float = 2.5
    """An order is likely if two more taps reduce the subspace error by less than this factor."""
    max_subspace_error: float = 0.02
    """Filters with a larger subspace error are too short to be the true ones."""
    margin_sweep_count: int = 10
    """A longer filter must gain this many times the tolerance. Newton sweeps stop nearer the
    optimum than coordinate ascent, so this is below the default."""
    trial_sweep_count: int = 6
    """Newton sweeps from subspace filters come near their optimum in this many."""
    max_trial_deficit: float = 0.1
    """Short filters are searched only if those of the likely order come within this many nats for
    each reading of the room program."""
    max_shift_tap_count: int = 200
    """Shifts are refined only up to this many taps in all, since each trial is an eigenproblem."""
    min_shift_gain: float = 3.0
    """Refined shifts are used only if they reduce the subspace error by this factor."""


@dataclass(frozen=True)
class OutputConfig:
    """Settings of the results and warnings."""

    drive_count: int = 129
    max_drive: int = 4
    """Curves are reported to this many standard deviations of the signal; a camera's to twice."""
    dead_scale_ratio: float = 0.1
    """An excluded channel is dead, not unrelated, below this fraction of the usual scale."""
    max_noise_fraction: float = 0.3
    """A sensor is reported as poorly explained if noise exceeds this fraction of its variance."""
    shared_power_ratio: float = 1.6
    """Residuals hold a second signal if they share this many times the power that chance gives."""
    max_curve_misfit: float = 0.02
    """Curves are wrong if their error has this fraction of the noise's variance."""
    false_alarm_rate: float = 1e-3
    """The error that chance exceeds this rarely is not counted, which matters for short data."""
    max_camera_misfit: float = 0.35
    """The same for a camera, whose colours and frames share one curve only roughly."""
    min_moved_fraction: float = 1e-3
    """Motion is reported if it covers this fraction of a bracket."""
    reference_ridge: float = 1e-6
    """Regularizes the inverse of the reference's filter, relative to its mean power."""
    min_band_fraction: float = 0.1
    """Undetermined bands are reported if they cover this fraction of all frequencies."""


LIMITS = InputLimits()
SURVEY = SurveyConfig()
WINDOWS = WindowConfig()
REGISTRATION = RegistrationConfig()
CLOCKS = ClockConfig()
INITIALIZATION = InitializationConfig()
SWEEP = SweepConfig()
MERGE = MergeConfig()
GHOSTS = GhostConfig()
EXPOSURES = ExposureConfig()
ORDER = OrderConfig()
OUTPUT = OutputConfig()
