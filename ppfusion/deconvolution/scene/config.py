"""Tuned values of the inference for non-negative scenes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProposalConfig:
    """Thresholds of the model-free statistics that start a fit."""

    spike_threshold: float = 5.0
    """A spike exceeds the median of its neighbours by this many standard deviations."""
    spike_sharpness: float = 2.0
    """It also exceeds them by this multiple of their own height, which a sampled star does not."""
    max_spike_size: int = 16
    """A larger connected group of sharp pixels is part of a sharp scene."""
    min_relative_noise: float = 2e-4
    """A search assumes this fraction of the peak as noise, since its candidates are inexact."""
    peak_scales: tuple[float, ...] = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6)
    """Gaussian widths, in pixels, at which the size of the brightest peaks is measured."""
    peak_count: int = 12
    """That many peaks are enough to outvote blends and defects."""
    peak_threshold: float = 5.0
    """In standard deviations of the filtered noise."""
    isolation_level: float = 0.3
    """A peak is compact if it falls below this fraction of its height in every direction."""
    min_compact_fraction: float = 0.4
    """Points are fitted if this fraction of the peaks is compact. Lines have almost none."""


@dataclass(frozen=True)
class PointConfig:
    """Settings of the detection and the Levenberg-Marquardt fit of points."""

    detection_margin: float = 1.5
    """A new point must gain this many nats beyond the log of the number of cells."""
    min_flux_ratio: float = 0.04
    """A new point has this fraction of the light around it; less could be the kernel's error."""
    min_significance: float = 3.0
    """A point is removed if its flux is within this many marginal standard deviations of 0."""
    max_point_count: int = 1000
    """In one window or tile, since the curvature is a dense matrix."""
    detection_round_count: int = 6
    """Each round finds the neighbours that the last round's points concealed."""
    max_step_count: int = 10
    tolerance: float = 0.5
    """A fit ends when a step gains fewer nats."""
    stamp_threshold: float = 2e-3
    """Derivatives omit taps below this fraction of the peak. Predictions use all taps."""
    parametric_size: float = 7.0
    """A parametric kernel's size, in full widths at half maximum, which holds Moffat wings."""
    free_sizes: tuple[float, ...] = (3.0, 4.5, 6.5)
    """The sizes of free kernels that are tried in turn, in the same unit."""
    min_phase_coherence: float = 0.9
    """Points lie on a grid if the mean of their sub-pixel phases has this modulus."""
    kernel_tolerance: float = 0.1
    """A residual within this fraction of the light around it is the kernel's error, not a spike."""
    max_design_size: int = 2**26
    """A free kernel is tried only if taps times cells is smaller, which bounds the memory."""


@dataclass(frozen=True)
class FieldConfig:
    """Settings of the fit of a smooth field."""

    step_count: int = 40
    """L-BFGS steps in a round. Between rounds the covariance and hyperparameters are updated."""
    free_kernel_step_count: int = 120
    """A free kernel trades width with the field along a valley that short rounds cannot follow."""
    prediction_tolerance: float = 0.01
    """The noise is first fitted when a round moves the prediction by this much of its variance."""
    step_tolerance: float = 5e-5
    """In nats for each cell. A round ends when its steps gain less, unless the kernel is free."""
    core_energy: float = 0.9
    """A kernel's core holds this fraction of its squared taps, and so of what it resolves."""
    min_padding: float = 0.25
    """A field's period exceeds the frame by this fraction, or by twice the core if that is more."""
    pooling_width: float = 2.0
    """The covariance is stationary within a Gaussian window of this width, in pixels."""
    blind_pooling_width: float = 0.4
    """The same for a bright image with a free kernel. Widened lines would narrow its kernel."""
    level_count: int = 24
    """The covariance is tabulated at this many levels of the data's precision."""
    level_spacing: float = 0.75
    """The log ratio of adjacent levels."""
    tolerance: float = 0.015
    """A fit has converged when a round changes the field by this fraction of its norm."""
    free_kernel_tolerance: float = 0.001
    """The same under a free kernel, which drifts slowly with the field towards its optimum."""
    min_round_count: int = 4
    """The first rounds hold the hyperparameters and the kernel, so they cannot end a fit."""
    warmup_round_count: int = 3
    """Rounds before the instrument and the noise may change."""
    search_round_count: int = 12
    """Rounds that a candidate gets before it is compared with the others."""
    prior_round_count: int = 6
    """Rounds in the brightest tile, which settle the hyperparameters for all tiles."""
    tile_round_count: int = 3
    """Rounds that each tile gets in each of two sweeps."""
    noise_interval: int = 3
    """The noise model is updated after this many rounds."""
    sampling_step_count: int = 100
    """Conjugate-gradient steps for each draw."""
    blind_sampling_step_count: int = 400
    """The same with fitted kernels, since the trade of width with the field converges last."""


@dataclass(frozen=True)
class SearchConfig:
    """Settings of the search over the scene's terms and the kernel's form."""

    min_extended_significance: float = 5.0
    """A field is added to points only if their smoothed residual reaches this many deviations."""
    max_point_width: float = 2.0
    """Peaks that are this many times as wide as a known kernel are not fitted as points."""
    max_point_sd: float = 0.35
    """In voxels. Objects of a stack that are larger than this are left to the field."""
    min_point_contrast: float = 3.0
    """A point whose peak is a smaller multiple of the light under it is also tried as field."""
    max_unresolved_flux: float = 0.05
    """If more of the points' flux is in unresolved groups, a field might replace them."""
    max_misfit: float = 1.5
    """Points that leave this multiple of the noise variance are compared with a full search."""
    min_parametric_match: float = 0.98
    """A parametric kernel is tried if it correlates this well with the free one."""
    initial_width: float = 1.0
    """A parametric kernel starts narrow: a non-negative field cannot undo one that is too wide."""
    initial_taps: tuple[int, ...] = (31, 31, 15)
    """Its size, by the number of axes. It is ample, since each new size needs a compilation."""
    restart_factor: float = 1.25
    """A faint image's second start is this much wider than the kernel of its first."""
    min_blur_margin: float = 10.0
    """A blur is identified if it gains this many nats over no blur."""
    max_kernel_error: float = 0.1
    """A kernel's relative error at which a warning starts. It costs 0.005 in correlation."""
    noise_tolerance: float = 0.1
    """The noise has converged when no cell's log standard deviation changes by more."""
    point_tolerance: float = 2e-3
    """Points have converged when their prediction changes by this fraction of the variance."""
    max_outlier_cost: float = 12.0
    """In nats: about that of a spike under the noise model, for comparing fits."""
    min_model_error: float = 0.03
    """A field misfits if its residual is this fraction of the data's standard deviation, ..."""
    min_error_correlation: float = 0.7
    """... and neighbouring residuals correlate this much, as noise does not."""
    tile_fraction: float = 0.25
    """The size of a tile with points, as a fraction of the usual one."""


PROPOSAL_CONFIG = ProposalConfig()
POINT_CONFIG = PointConfig()
FIELD_CONFIG = FieldConfig()
SEARCH_CONFIG = SearchConfig()
