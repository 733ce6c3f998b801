"""The tuned values of the smooth prior's fit and of the sampler of rotations."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SmoothConfig:
    """Settings of the proposal and the fit of the smooth prior."""

    max_pixel_count: int = 65_536
    """Larger grids are images, whose many dark pixels determine the sparse solution."""
    max_cell_count: int = 2**22
    """The fit holds several float64 copies of the table."""
    min_source_kl: float = 5.0
    """A source that the data move fewer nats from its prior leaves the factors singular."""
    zero_level: float = 0.02
    """Below this fraction of its peak, a source counts as absent when the prior is proposed."""
    min_absent_fraction: float = 0.25
    """A source that is absent from fewer of the bins is a broad one."""
    min_selectivity: float = 0.7
    """Narrow peaks reach 0.75 to 0.95, and their zeros leave no rotation free. The sparse fit of
    overlapping bands stays below 0.5."""
    min_boundary_cost: float = 0.4
    """In nats. The condition costs 0.7 to 1.1 for each value near zero, so a smaller lead than
    this is lost, and the sampler need not run."""
    least_squares_iterations: int = 3
    """The sparse fit already spans the subspace, so these only remove its shrinkage."""
    spectrum_iterations: int = 6
    """MacKay's fixed-point update of the power spectrum changes little after this many."""
    max_solver_iterations: int = 60
    """Conjugate gradients need 1 for even noise, and about this many if it varies 100-fold."""
    solver_tolerance: float = 1e-3
    """The error in nats at which conjugate gradients stop."""
    prior_scatter_weight: float = 0.05
    """The weight of an undetermined coefficient in the update of the covariance of the sources."""
    windows_per_frequency: float = 2.5
    """Times the root-mean-square cosine index, this makes a window a band's half width."""
    window_count_limits: tuple[int, int] = (8, 64)
    """Fewer windows find no zeros, and more only slow the sampler."""
    min_zero_tolerance: float = 0.003
    """The tail of a band is zero for practical purposes at this fraction of the source."""
    zero_noise_multiple: float = 1.5
    """A zero is at least this many times as wide as the typical noise of a source."""
    negative_noise_multiple: float = 0.5
    """The constraint is softened by this much of the local noise, so that a Gaussian fits it."""
    min_negative_tolerance: float = 1e-4
    """A harder constraint is rounding error in float32."""
    max_replicate_distance: float = 0.4
    """In whitened weights. Rows that differ by more are different mixtures."""
    replicate_gap_ratio: float = 2.0
    """Groups lie this many diameters apart, which random or gradually changing mixtures do not."""
    max_replicate_search_count: int = 2048
    """The search holds all distances between channels."""
    negativity_margin: float = 20.0
    """The mean rotation's weights may be this much more negative than a draw's, in chi-square."""
    bound_draw_count: int = 64
    """Draws for the terms of the ELBO that have no closed form. Their error is about 1 nat."""


@dataclass(frozen=True)
class SamplerConfig:
    """Settings of the Metropolis sampler of rotations."""

    chain_count: int = 16
    """Enough for one chain to find zeros that the others miss, and for vector instructions."""
    sweep_counts: tuple[int, int] = (600, 300)
    """For up to `small_source_count` sources, and for more. The first half is the warmup."""
    small_source_count: int = 4
    """A sweep costs the square of the number of sources."""
    draw_count: int = 800
    """The error of a 90% interval's ends is then a few percent of its width."""
    transfer_step_limits: tuple[float, float] = (2e-3, 0.3)
    """Steps are log-uniform between the width of a zero and that of a free direction."""
    scale_step_limits: tuple[float, float] = (1e-3, 0.2)
    """The same for the scales, which closure determines precisely."""
    initial_zero_sd: float = 0.15
    """Zeros start this wide, so that chains find them from a distance."""
    annealing_fraction: float = 0.4
    """They reach their true width after this fraction of the sweeps, within the warmup."""
    difference_move_count: int = 4
    """In each sweep. Together they cost about as much as the other moves."""
    difference_limits: tuple[float, float] = (0.08, 0.8)
    """Log-uniform multiples around 2.4 / sqrt(2 * dimension), the optimum for a Gaussian."""
    archive_size: int = 128
    """The positions whose differences are proposed: several times the dimension."""
    adaptation_interval: int = 10
    """Every so many warmup sweeps, lost chains restart from the best, and all are archived."""
    restart_gap_per_source: float = 2.0
    """In nats. It is several standard deviations of the log density in equilibrium."""
    max_channel_count: int = 512
    """A random subset of this size determines the rotation nearly as well as more channels."""
    min_signal_to_noise: float = 10.0
    """A channel below this has no defined fractions, and says nothing of the rotation."""
    points_per_window: int = 4
    """A smooth source is nearly linear between this many points of a window."""
    min_point_count: int = 64
    """With fewer points, a broad band can dip below zero between two of them."""
