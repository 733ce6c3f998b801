"""The options and stored state of a fit of a user's program, and the tuned values."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppfusion.results.problem import ProgramOptions, stored_as


@dataclass(frozen=True)
class CustomOptions(ProgramOptions):
    """The keyword arguments that the user passed, which only the program interprets."""

    kwargs: dict[str, Any] = field(default_factory=dict)

    def to_kwargs(self) -> dict[str, Any]:
        return dict(self.kwargs)

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> CustomOptions:
        return cls(dict(kwargs))


@dataclass(frozen=True)
class CustomPreprocessing:
    """What tracing found out about the program."""

    program_name: str = stored_as("program_name")
    input_sites: tuple[str, ...] = stored_as("input_sites", ())
    """The latent and `numpyro.param` sites, which determine all others."""
    reported_sites: tuple[str, ...] = stored_as("reported_sites", ())
    """The sites that `Fit.mean` holds."""
    site_dims: tuple[tuple[Hashable, ...], ...] = stored_as("site_dims", ())
    """(site, *dims) for each reported site that is in a plate, with "" for an axis in none."""
    data_sites: tuple[str, ...] = stored_as("data_sites", ())
    """The observed sites whose values, flattened and joined, are the observations."""
    source_count: int = stored_as("source_count", 1)
    """That of the stock structure that the program resembles."""
    data_digest: str = stored_as("data_digest", "")
    """Identifies the data that other sites observe."""
    channel_scales: np.ndarray | None = stored_as("channel_scales", None)
    """With `channel_offsets`, the `DataMap` of a program that receives standardized data."""
    channel_offsets: np.ndarray | None = stored_as("channel_offsets", None)
    source_scale: float = stored_as("source_scale", 1.0)
    """The unit of that program's `sources`."""
    log_jacobian: float = stored_as("log_jacobian", 0.0)
    """Converts the log density of the standardized data into that of the observations."""


@dataclass(frozen=True)
class CustomConfig:
    """Tuned values for users' programs."""

    min_data_scale: float = 1e-2
    """The stock noise prior has a floor, which would dominate the noise of smaller data."""
    max_data_scale: float = 1e9
    """The noise precision of larger data leaves the range of float32."""
    max_blurred_channel_count: int = 16
    """For `models.deconvolution`, a longer first axis is an image's rows, not a set of channels."""
    prior_draw_count: int = 15
    """Enough draws of a prior for a rough median and spread."""
    max_initial_log_value: float = 40.0
    """An unconstrained value beyond this overflows float32 when its image is squared."""
    initial_relative_scale: float = 0.1
    """A factor without an estimate starts at this fraction of its prior's spread."""
    min_initial_width_ratio: float = 1e-3
    """An entry starts above this fraction of its likelihood's width, so that it can still grow."""
    likelihood_draw_count: int = 32
    """Estimates a likelihood's mean that has no closed form, afresh for each draw of the guide."""
    max_probed_sites: int = 24
    """A program with more sites is no stock structure, and probing runs it once for each."""
    max_source_count: int = 64
    """A longer axis is a grid, and is not tried as the axis of the sources."""
    max_proposal_count: int = 48
    """Each assignment of sites to roles costs one run of the program."""
    min_direct_similarity: float = 0.9
    """Predictions that correlate this well differ by a response curve or a small added term."""
    min_similarity: float = 0.5
    """Predictions that correlate less come from unrelated structures."""
    signed_data_fraction: float = 0.3
    """Data whose minimum is below -this times their maximum need signed factors."""
    max_log_gain_error: float = 0.3
    """A start whose prediction is nearer than this to the data's size keeps its scale."""
    max_prior_mismatch: float = 0.25
    """The nats that the fast method may lose by ignoring the prior on a scalar site."""
    mean_value_count: int = 10**6
    """Monte Carlo means use as many pairs of draws as have this many values."""
    mean_pair_limits: tuple[int, int] = (64, 4096)
    """The error of a mean is then at most 9% of its standard deviation, and 1% in a small model."""
    nuts_cell_evaluations: int = 10**9
    """Calibrated draws evaluate the likelihood of about this many cells, which bounds the time."""
    min_tree_depth: int = 4
    """Shorter trajectories make NUTS a random walk."""
    max_tree_depth: int = 7
    """Longer trajectories cost more than they gain, since the guide preconditions NUTS."""
    min_warmup_count: int = 50
    """The step size needs this many iterations to adapt."""


CONFIG = CustomConfig()
