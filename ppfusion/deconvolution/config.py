"""The program's options, the data transform, and the tuned values of deconvolution."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ppfusion.models.deconvolution import INK
from ppfusion.noise import GaussianNoise, NoiseModel
from ppfusion.priors import HalfLaplace, LaplaceMixture, Prior
from ppfusion.results.problem import ProgramOptions, stored_as


@dataclass(frozen=True)
class DeconvolutionOptions(ProgramOptions):
    """The keyword arguments of `models.deconvolution`."""

    kernel_size: int | tuple[int, ...] = 9
    num_sources: int = 1
    shape: tuple[int, ...] | None = None
    kernels: Float[np.ndarray, "channel *taps"] | None = None
    clipped: Bool[np.ndarray, "channel *grid"] | None = None
    zero_border: bool = False
    background: bool = True
    background_degree: int = 0
    prior: Prior | None = INK
    num_points: int = 0
    smooth: bool = False
    smooth_period: tuple[int, ...] | None = None
    kernel_form: str = "free"
    mixing_prior: Prior = HalfLaplace()
    kernel_prior: Prior = HalfLaplace()
    noise: str | NoiseModel = GaussianNoise.name
    noise_scale: Any = 1.0


@dataclass(frozen=True)
class DeconvolutionPreprocessing:
    """How the observations become the program's data, and what the final image needs besides."""

    colour_axis: int | None = stored_as("colour_axis")
    """The axis of (channel, *grid) whose planes share a kernel."""
    dead_lines: Int[np.ndarray, "line 2"] = stored_as("dead_lines")
    """The (axis, index) of each row or column that is treated as missing."""
    saturation: float | None = stored_as("saturation")
    """Readings at or above it are lower bounds."""
    scale: float = stored_as("scale")
    """Divides the data after `offsets` are subtracted."""
    noise_model: str = stored_as("noise_model")
    """The name of the noise model. If `differenced`, only the second stage has it."""
    known_noise_sd: Float[np.ndarray, "#channel *#grid"] | float = stored_as("known_noise_sd")
    """In the data's units. It is used only if the noise is known."""
    offsets: Float[np.ndarray, "channel plane"] = stored_as("offsets")
    """In the data's units: the mean of a photograph, or the background of a sparse scene."""
    window: Int[np.ndarray, "axis 2"] = stored_as("window")
    """The (start, stop) along each spatial axis of the part that the program is fitted to."""
    differenced: bool = stored_as("differenced")
    """Whether the program is fitted to the greyscale differences of a photograph."""
    known_kernels: Float[np.ndarray, "channel *taps"] | None = stored_as("known_kernels", None)
    """All taps of known kernels. The program may get only the central ones."""
    scene_prior: str = stored_as("scene_prior", "sparse")
    """The terms that a non-negative scene may have, as the argument `prior` names them."""
    is_srgb: bool = stored_as("is_srgb", False)
    """Whether the observations are decoded to linear light first. `offsets` are in that light."""
    white_level: float = stored_as("white_level", 255.0)
    """The top of the sRGB scale, if `is_srgb`."""
    is_blur_identified: bool = stored_as("is_blur_identified", True)
    """If False, the result is the input."""


@dataclass(frozen=True)
class SizeConfig:
    """Limits on the size of what the ensemble fits."""

    window_cell_count: int = 2**16
    """Kernels are fitted on a window of about this many pixels, which determines them well."""
    max_known_tap_count: int = 15**3
    """The ensemble gets this many central taps of a known kernel; the final image uses all."""
    max_tap_count: int = 81**2
    """The update of a kernel holds a matrix of taps by taps."""
    max_channel_count: int = 64
    """Each channel has its own kernel, and so its own such matrix."""
    sparse_kernel_widths: tuple[int, ...] = (5, 9, 15, 25, 41, 65)
    """Tried in turn, until one contains the kernel."""
    photo_kernel_widths: tuple[int, ...] = (31, 51, 81)
    """The same for photographs, whose coarse-to-fine fit tolerates a loose width."""
    fallback_kernel_width: int = 15
    """Used for a stack if every proposed width exceeds `max_tap_count`."""


@dataclass(frozen=True)
class SceneConfig:
    """Thresholds that classify a scene and its defects."""

    min_background_fraction: float = 0.15
    """A sparse scene has at least this fraction of its pixels at a constant background."""
    max_extended_flux_fraction: float = 0.45
    """A sparse scene has at most this fraction of its flux in extended regions."""
    extended_width: int = 21
    """A region counts as extended if it is wider than this many pixels."""
    jpeg_saturation: float = 245 / 255
    """Compression spreads the clipped level of a photograph down to this fraction of white."""
    glare_radius: int = 3
    """Cells this near to a clipped one hold the edge of a lamp, which looks sharp."""
    min_dead_line_contrast: float = 0.02
    """A dead line differs from both neighbours by this fraction of the data's range."""


@dataclass(frozen=True)
class KernelConfig:
    """Thresholds on taps, as fractions of a kernel's peak."""

    noise_threshold: float = 0.02
    """Smaller taps are noise."""
    truncation_threshold: float = 0.1
    """A kernel is truncated if a tap on its edge is larger."""
    identity_fraction: float = 0.85
    """A kernel with this fraction of its sum in a block two taps wide is a shift, not a blur."""
    max_residual_correlation: float = 0.03
    """Between neighbouring lit cells, beyond chance. The noise terms could hide a larger one."""
    min_misfit_size: float = 0.015
    """A pattern in the residuals that is a smaller fraction of the light barely moves a flux."""
    max_split_fraction: float = 0.6
    """If more of the points' flux is in unresolved groups, the kernel is too narrow."""
    min_sampled_width: float = 2.5
    """In pixels. Under a narrower kernel, independent pixels compete with a smooth field."""
    min_offset_width: int = 7
    """A narrower known kernel has no border from which to tell an offset."""
    max_border_slope: float = 0.1
    """An offset changes by less than this fraction of itself over an eighth of the kernel."""
    negligible_mass: float = 1e-4
    """A known kernel that is larger than the data loses margins that hold this fraction."""


@dataclass(frozen=True)
class SweepConfig:
    """Step counts and tolerances of coordinate ascent."""

    tolerance: float = 3e-4
    """In nats for each observed cell and sweep. It is loose: ADMM computes the final image."""
    signed_tolerance: float = 3e-3
    """The same for signed sources, such as differences, whose ELBO rises slowly for longer."""
    pixel_step_count: int = 4
    """Pixels converge most slowly, so they take this many steps in each sweep."""
    warmup_step_count: int = 150
    """Pixel steps before the first kernel update, which blurred pixels would shrink to a point."""
    kernel_pass_count: int = 2
    """Passes over the taps in each sweep. They reuse one Gram matrix, so they cost little."""


@dataclass(frozen=True)
class AnnealingStage:
    """Sweeps under a fixed source prior, at decreasing levels of added noise."""

    prior: Prior
    noise_sds: tuple[float, ...]
    sweep_count: int
    """At each level."""
    pixel_step_count: int
    """In each sweep."""


@dataclass(frozen=True)
class InitializationConfig:
    """Annealing schedules for the initial kernels. Noise levels are for data of unit scale."""

    outline_stage: AnnealingStage = AnnealingStage(INK, (1.0, 0.5, 0.25), 30, 4)
    """Under high noise, a uniform kernel converges to the outline of any blur."""
    weak_prior_stage: AnnealingStage = AnnealingStage(
        LaplaceMixture(INK.weights, (0.5, 0.6)), (0.03, 0.0), 30, 15
    )
    """A weakly sparse prior is best at kernels with sharp edges."""
    final_stage: AnnealingStage = AnnealingStage(INK, (0.1, 0.03, 0.0), 20, 4)
    """Leads from a proposed kernel to the program's own prior and noise."""
    max_noise_ratio: float = 1.15
    """A fit whose noise exceeds the direct estimate by this factor is likely a local optimum."""
    max_unbinned_width: int = 17
    """Wider kernels are first fitted on binned pixels."""
    joint_noise_sds: tuple[float, ...] = (0.1, 0.03)
    """The added noise when starting from kernels that are known or nearly so."""
    sweep_count: int = 10
    """Sweeps at each of `joint_noise_sds`."""
    warmup_step_count: int = 30
    """Pixel steps before those sweeps. Few are needed, since the kernel is nearly right."""
    rank_threshold: float = 0.04
    """Separately restored frames of one scene have relative singular values up to about this."""


@dataclass(frozen=True)
class PyramidConfig:
    """Settings of the proposal for a photograph's kernel. Its differences have unit scale."""

    level_factor: float = math.sqrt(2)
    """The ratio of resolutions of adjacent levels, the coarsest of which has 3 taps."""
    noise_sds: tuple[float, ...] = (0.5, 0.25, 0.1)
    """Added noise leaves only the strong edges. Only the finest level uses the last value."""
    sweep_count: int = 10
    """At each of `noise_sds`."""
    warmup_step_count: int = 30
    """Pixel steps before the first kernel update, which blurred pixels would shrink to a point."""
    pixel_step_count: int = 4
    """In each sweep."""
    kernel_step_count: int = 15
    """In each sweep. They are on a grid of twice the kernel's size, so they cost little."""
    tap_threshold: float = 0.07
    """This fraction of the peak is subtracted between levels, so that noisy taps do not grow."""
    table_size: int = 1024
    """The number of entries in the lookup table of the prior's proximal step."""
    table_spacing: float = 0.005
    """Their spacing. Beyond the last entry the step is linear."""


@dataclass(frozen=True)
class FinalImageConfig:
    """Settings of ADMM, for a photograph's second stage and for EP. Data have unit scale."""

    blind_kernel_noise_sd: float = 0.019
    """Added to a photograph's noise, for the error of a fitted kernel."""
    known_kernel_noise_sd: float = 0.003
    """The same for a known kernel."""
    srgb_error_factors: tuple[float, float] = (2.0, 4.0)
    """Multiplies those for an 8-bit photograph, whose finest detail understates its noise."""
    glare_contrasts: tuple[float, float] = (6.0, 10.0)
    """The factor rises as a clipped level goes from that of a white surface to that of a lamp."""
    min_noise_sd: float = 1e-3
    """ADMM converges too slowly on independent pixels with less noise."""
    tile_overlap: int = 8
    """Tiles overlap by the kernel's width plus this."""
    reweighting_count: int = 3
    """Rounds of reweighting under a robust noise model."""
    step_count: int = 60
    data_penalty: float = 0.1
    """ADMM's penalty on the split at the data. The penalties mainly set the speed."""
    gradient_penalty: float = 6.6
    gradient_scale: float = 0.29
    """The scale of the Laplace prior on a photograph's gradients."""
    neighbour_weight: float = 0.2
    """The weight of each neighbour in a local average of energy."""
    highlight_step_count: int = 40
    """Richardson-Lucy steps that gather the trail of a saturated lamp."""
    propagation_round_count: int = 15
    """Rounds of EP. Each matches the variances, then takes ADMM steps on the means."""
    propagation_step_count: int = 10
    max_variance_ratio: float = 0.99
    """A prior can widen a pixel's variance. Its Gaussian stand-in is kept proper by this cap."""


@dataclass(frozen=True)
class RefinementConfig:
    """Settings of the alternation between a photograph's kernel and its image."""

    kernel_step_count: int = 20
    momentum: float = 0.3
    round_count: int = 40
    image_step_count: int = 8
    """In each round."""
    regularization_weight: float = 2.5
    """The image's resistance to a kernel step, over ADMM's penalty. A quarter of it overshoots."""
    initial_variance_factor: float = 4.0
    """A photograph's noise variance is annealed from this multiple."""
    gradient_offset: float = 0.028
    """The prior is log(|gradient| + this), since total variation would favour no blur."""
    neighbour_weight: float = 0.27
    """The weight of each neighbour when gradients are pooled."""
    admm_penalty: float = 65.0
    identity_peak: float = 0.52
    """A photograph counts as sharp if its largest tap holds this fraction along each axis."""


@dataclass(frozen=True)
class SamplingConfig:
    """Settings of the calibrated draws."""

    step_count: int = 60
    """ADMM steps for each draw."""
    gradient_variance_ratio: float = 2.0
    """The prior variance of a photograph's gradient, over the local energy."""
    texture_sd: float = 0.05
    """A photograph has gradients of about this size even where the final image is constant."""
    image_variance_ratio: float = 3.0
    """The variance with which the image can compensate a kernel's error, over its energy."""
    max_tap_count: int = 2000
    """Only the largest taps are sampled, since their covariance is a dense matrix."""


SIZE_CONFIG = SizeConfig()
SCENE_CONFIG = SceneConfig()
KERNEL_CONFIG = KernelConfig()
SWEEP_CONFIG = SweepConfig()
INITIALIZATION_CONFIG = InitializationConfig()
PYRAMID_CONFIG = PyramidConfig()
FINAL_IMAGE_CONFIG = FinalImageConfig()
REFINEMENT_CONFIG = RefinementConfig()
SAMPLING_CONFIG = SamplingConfig()
