"""Priors of `models.separation` under which the entries of a site are not independent."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int

from ppfusion.distributions.abundance import FaceMixture, list_faces
from ppfusion.distributions.proportions import ScaledProportions
from ppfusion.distributions.smooth import SmoothSpectra

BANDS_PER_OCTAVE = 3
"""Enough to follow the power spectrum of a Gaussian band, with several coefficients in each."""


@dataclass(frozen=True)
class JointPrior:
    """A prior on a whole site. Its fields are numbers or tuples, so that a fit can save them."""

    name: ClassVar[str]
    has_units: ClassVar[bool] = False
    signed: ClassVar[bool] = False

    def __call__(self, name: str, shape: tuple[int, ...]) -> dist.Distribution:
        """Declare the hyperparameters of the site `name`, and return its distribution."""
        raise NotImplementedError


def assign_frequency_bands(grid: tuple[int, ...]) -> Int[np.ndarray, "*grid"]:
    """Return the index of the band, evenly spaced in log frequency, of each cosine on `grid`."""
    frequencies = np.sqrt((np.indices(grid) ** 2).sum(0))
    bands = np.floor(BANDS_PER_OCTAVE * np.log2(1 + frequencies))
    return np.asarray(np.unique(bands, return_inverse=True)[1]).reshape(grid)


@dataclass(frozen=True)
class Smooth(JointPrior):
    """Smooth non-negative sources that may resemble each other. See `SmoothSpectra`.

    `separate` fits the fields to the data.
    """

    band_variances: tuple[float, ...] = ()
    """The power in each of `assign_frequency_bands`. If empty, it falls as frequency^-4."""
    negative_tolerances: tuple[float, ...] = (0.003,) * 8
    """One for each window."""
    zero_tolerance: float = 0.003
    pixel_weight: float = 0.25

    name = "smooth"

    def __call__(self, name: str, shape: tuple[int, ...]) -> dist.Distribution:
        num_sources, *grid = shape
        bands, window_count = assign_frequency_bands(tuple(grid)), len(self.negative_tolerances)
        if self.band_variances:
            variances = np.array(self.band_variances)[bands]
        else:
            variances = (1 + (np.indices(grid) ** 2).sum(0)) ** -2.0
        windows = np.arange(bands.size) * window_count // bands.size
        return SmoothSpectra(
            num_sources,
            np.float32(variances),
            np.float32(self.negative_tolerances)[windows],
            np.float32(self.zero_tolerance),
            np.float32(self.pixel_weight),
            window_count,
        )


@dataclass(frozen=True)
class Proportions(JointPrior):
    """Mixing weights with a learned shape and a learned rate of zeros. See `ScaledProportions`.

    The site `{name}_hyper` holds log(concentration - 1) for each source, then the log odds of a
    zero. A concentration below 1 would make a pole at zero, and the spike models zeros already.
    """

    originals: tuple[int, ...] = ()
    """For each channel, the first one of which it is a replicate."""

    name = "proportions"
    shared_shape_prior: ClassVar[tuple[float, float]] = (0.8, 1.0)
    """Normal, on the mean log(concentration - 1): from exponential to bell-shaped weights."""
    source_shape_sd: ClassVar[float] = 0.5
    """Each source's deviation from that mean."""
    zero_logit_prior: ClassVar[tuple[float, float]] = (-4.0, 2.0)
    """Normal. Zeros are rare, unless several weights agree on them."""

    def __call__(self, name: str, shape: tuple[int, ...]) -> dist.Distribution:
        num_channels, num_sources = shape
        hyper = numpyro.sample(f"{name}_hyper", self.build_hyper_distribution(num_sources))
        concentration = self.compute_concentration(hyper)
        return ScaledProportions(num_channels, concentration, hyper[-1], self.originals)

    @staticmethod
    def compute_concentration(hyper: Float[Array, " source+1"]) -> Float[Array, " source"]:
        """Return the Dirichlet's parameters."""
        return 1 + jnp.exp(hyper[:-1])

    @classmethod
    def _get_hyper_moments(cls, num_sources: int) -> tuple[np.ndarray, np.ndarray]:
        (shape_mean, shape_sd), (zero_mean, zero_sd) = cls.shared_shape_prior, cls.zero_logit_prior
        covariance = np.diag([cls.source_shape_sd**2] * num_sources + [zero_sd**2])
        covariance[:-1, :-1] += shape_sd**2
        return np.float32([shape_mean] * num_sources + [zero_mean]), np.float32(covariance)

    @classmethod
    def build_hyper_distribution(cls, num_sources: int) -> dist.Distribution:
        """Return the prior of the hyperparameters."""
        mean, covariance = cls._get_hyper_moments(num_sources)
        return dist.MultivariateNormal(mean, scale_tril=np.linalg.cholesky(covariance))

    @classmethod
    def compute_hyper_log_density(cls, hyper: Float[Array, " source+1"]) -> Array:
        """Return the log density of that prior, without a triangular solve in each call."""
        mean, covariance = cls._get_hyper_moments(len(hyper) - 1)
        log_normalizer = np.linalg.slogdet(2 * math.pi * covariance)[1]
        squares = (hyper - mean) @ np.linalg.inv(covariance) @ (hyper - mean)
        return jnp.asarray(-0.5 * (squares + log_normalizer))


@dataclass(frozen=True)
class Abundance(JointPrior):
    """Amounts of materials in pixels, most of which hold only a few. See `FaceMixture`.

    `separate` fits the fields to the data. Empty ones are uniform.
    """

    weights: tuple[float, ...] = ()
    concentration: tuple[float, ...] = ()
    log_brightness: tuple[float, float] = (0.0, 0.3)

    name = "abundance"

    def __call__(self, name: str, shape: tuple[int, ...]) -> dist.Distribution:
        num_sources, *grid = shape
        weights = np.float32(self.weights or [1] * (len(list_faces(num_sources)) + 1))
        concentration = np.float32(self.concentration or [1] * num_sources)
        return FaceMixture(
            weights / weights.sum(), concentration, np.float32(self.log_brightness), tuple(grid)
        )


JOINT_PRIORS: dict[str, type[JointPrior]] = {
    prior.name: prior for prior in (Smooth, Proportions, Abundance)
}
