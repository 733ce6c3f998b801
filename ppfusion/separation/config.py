"""The options of the separation program, its output conventions, and the tuned values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ppfusion.joint_priors import JointPrior
from ppfusion.noise import GaussianNoise, NoiseModel
from ppfusion.priors import HalfLaplace, LaplaceMixture, Prior
from ppfusion.results.problem import ProgramOptions, stored_as


@dataclass(frozen=True)
class SeparationOptions(ProgramOptions):
    """The keyword arguments of `models.separation`, which documents them."""

    num_sources: int
    shape: tuple[int, ...] | None = None
    prior: Prior | JointPrior = LaplaceMixture()
    mixing_prior: Prior | JointPrior = HalfLaplace()
    noise: str | NoiseModel = GaussianNoise.name
    noise_scale: Any = 1.0
    model_error: float = 0.0
    known_sources: Float[np.ndarray, "source *grid"] | None = None
    known_mixing: Float[np.ndarray, "channel source"] | None = None
    log_chance_of_zeros: float = 0.0
    closure: Float[np.ndarray, " source"] | None = None
    basis: Float[np.ndarray, "term *grid"] | None = None
    shared_baseline: bool = False
    drift: bool = False
    num_departures: int = 0
    variation_basis: Float[np.ndarray, "channel term"] | None = None
    variation_covariances: Float[np.ndarray, "source term term"] | None = None


def get_entry_prior(prior: Prior | JointPrior) -> Prior:
    """Return the prior for coordinate updates, which need independent entries."""
    return HalfLaplace() if isinstance(prior, JointPrior) else prior


@dataclass(frozen=True)
class SeparationPreprocessing:
    """The transform of the data, and the conventions that resolve the scale of each source."""

    reports_abundances: bool = stored_as("abundances", False)
    """Whether the sources are normalized to sum to 1 in each pixel."""
    mixing_gains: Float[np.ndarray, " source"] | None = stored_as("mixing_gains", None)
    """Multiplies the program's mixing weights into the user's; NaN where the scale is free."""
    scale: float | None = stored_as("scale", None)
    """The program's data are (data - offset) / scale. None means their root mean square."""
    offset: float = stored_as("offset", 0.0)
    noise_fraction: float = stored_as("noise_fraction", 1.0)
    """The residuals' level over the program's noise level, which includes `model_error`."""
    departure_count: int = stored_as("departure_count", 0)
    """The number of patterns of the residual that the results show."""
    rotations: Float[np.ndarray, "draw source source"] | None = stored_as("rotations", None)
    """Under the smooth prior, posterior draws of R in (mixing @ R) @ (inverse(R) @ sources)."""
    brightness_axis: Float[np.ndarray, " channel"] | None = stored_as("brightness_axis", None)
    coordinate_noise_variance: float = stored_as("coordinate_noise_variance", 0.0)
    """Under the abundance prior, these two complete the scene's `Projection`."""


@dataclass(frozen=True)
class SourceCountLimits:
    """Limits on the number of sources."""

    default_max_sources: int = 20
    """More than an analyst interprets, and few enough for a quick search."""
    max_sources: int = 256
    """The time of a sweep grows with the square of the count."""
    max_departures: int = 8
    """Further patterns of the residual are too small to interpret."""


LIMITS = SourceCountLimits()


@dataclass(frozen=True)
class PreprocessingConfig:
    """Settings of the inspection of the data before a fit."""

    sample_cell_count: int = 10**6
    """Enough cells to detect a baseline; more only cost time."""
    negative_standard_errors: float = 5
    """A pixel's mean is negative beyond this many standard errors, which noise rarely reaches."""
    negative_energy_fraction: float = 0.01
    """Negative pixels with less of the data's energy than this barely affect the sources."""
    negative_baseline_threshold: float = -0.1
    """A baseline below this, for data of unit scale, is unusual enough for a warning."""
    scale_cell_count: int = 2**16
    """Enough cells for the quantiles that set the scale."""
    max_spectrum_length: int = 2**16
    """A longer axis is a list of pixels, along which no background is smooth."""
    extreme_ratio: float = 30.0
    """Values beyond this multiple of the 99th percentile are clipped, to compute the scale."""
    offset_ratio: float = 5.0
    """A level this many times the data's range is subtracted, so that the signal sets the scale."""
    max_baseline_degree: int = 8
    """A polynomial of higher degree absorbs broad peaks."""
    brightness_offset: float = 0.1
    """Added to a pixel's relative brightness, so that a dark pixel still has noise."""
    max_zero_fraction: float = 0.2
    """In data with more exact zeros than this, an all-zero bin is ordinary."""
    max_listed_labels: int = 12
    """Keeps a warning to one line."""


@dataclass(frozen=True)
class InitializationConfig:
    """Settings of the initial baseline."""

    min_offset_fraction: float = 0.04
    """A constant offset must be visible in this fraction of the bins, which peak tails are not."""
    min_offset_bins: int = 5
    """Fewer bins agree by chance."""
    offset_standard_errors: float = 1.0
    """The sparse prior absorbs an offset below this many standard errors of a bin's mean."""
    baseline_iterations: int = 50
    """Enough for a polynomial to descend beneath the peaks."""


@dataclass(frozen=True)
class SweepConfig:
    """Settings of the array layout and the convergence of the sweeps."""

    block_size: int = 4096
    """Pixels in a block: enough to amortize a loop step, few enough to stay in the cache."""
    capacity_step: int = 8
    """Arrays hold a multiple of this many sources, so most changes of count compile nothing."""
    max_small_cells: int = 2**16
    """Tables up to this size are padded by up to a half, so that few shapes need compiling."""
    max_padded_cells: int = 2**22
    """Larger ones up to this size are padded by up to a quarter. Beyond it, sweeps cost more."""
    exact_window_size: int = 10
    """Exact sweeps continue if the first gains as much as this many sweeps at the tolerance."""
    tolerance_per_cell: float = 1e-6
    """A gain in nats for each sweep and observed cell, below which the means no longer move."""
    min_tolerance: float = 1e-3
    """In nats for each sweep. A smaller gain is rounding error in float32."""


@dataclass(frozen=True)
class OrderSearchConfig:
    """Settings of the search over the number of sources."""

    num_restarts: int = 2
    """One for each kind of initialization; the moves between counts explore the rest."""
    subsample_cell_count: int = 2**20
    """A subsample of this size keeps each candidate fit quick."""
    subsample_pixel_limits: tuple[int, int] = (4096, 32768)
    """Fewer pixels miss faint sources, and more do not change the count."""
    known_rank_divisor: int = 2
    """The subsample is this much smaller if the table's rank would reveal a missed source."""
    full_table_tolerance_factor: float = 25
    """A fit that has converged on the subsample needs only a looser tolerance on the table."""
    full_table_window_size: int = 3
    """From that start the gains fall steadily, so these few sweeps show convergence."""


@dataclass(frozen=True)
class ConstraintConfig:
    """Settings of the known values and of `sum_to_one`."""

    max_negative_fraction: float = 0.1
    """A measured spectrum dips below zero by its noise, up to this fraction of its peak."""
    warning_residual_ratio: float = 2.0
    """Correct constraints barely raise the residual, so this factor earns a warning."""
    max_residual: float = 0.2
    """Constraints that also leave this fraction of the data unexplained are an error."""


@dataclass(frozen=True)
class SamplingConfig:
    """Settings of the Gibbs sampler."""

    draw_cell_count: int = 80_000
    """The sweeps between two draws visit about this many cells."""
    thinning_limits: tuple[int, int] = (2, 10)
    """Sweeps between draws: fewer leave them correlated, and more gain little."""
    batch_value_count: int = 2**22
    """Draws are copied to the host in batches of this size, which bounds the device's memory."""
    max_batch_size: int = 50
    """The first batch is the warmup, and this many draws suffice for it."""


@dataclass(frozen=True)
class TransformConfig:
    """Settings of `Fit.transform`."""

    novelty_threshold: float = 2.5
    """A residual of this many times the fitted noise, at root mean square, is not chance."""
    max_outlier_residual: float = 10.0
    """If the fit has outliers, a cell counts for at most this, so that a spike is not novel."""
    clipped_noise_factor: float = 1e4
    """A clipped reading has this much more noise, so that it has no influence."""
    max_listed_labels: int = 12
    """Keeps a warning to one line."""


@dataclass(frozen=True)
class ChunkedPassConfig:
    """Settings of the passes over all blocks of chunked data."""

    sweep_tolerance: float = 1e-4
    """In nats for each cell and sweep. Later sweeps would add under 0.1% of the bound."""
    window_size: int = 3
    """A block's gain is averaged over this many sweeps, from a start near the optimum."""
    pass_tolerance: float = 1e-4
    """In nats for each cell. A pass gains several times as much as all later ones together."""
    max_gram_channel_count: int = 1024
    """With more channels, the residuals' Gram matrix would be as large as a block."""
    deletion_gain_ratio: float = 1.0
    """A source is tried for deletion if it explains less than this multiple of its cost."""
    linear_response_ridge: float = 1e-6
    """Keeps a pixel's matrix invertible when it has fewer observed channels than sources."""
