"""Gaussian processes in the cosine basis: a prior on smooth spectra, and its guide."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.fft import dctn, idctn
from jax.scipy.stats import norm
from jaxtyping import Float
from numpyro.distributions import Distribution, constraints
from scipy.special import multigammaln

ZERO_WINDOW_LOG_ODDS = 8.0
"""The evidence in one window where a source is zero. Above 6 it outweighs the chance that a
rotation cancels a window; far above that, tails that are only small count as zeros."""
HALF_ODDS_LEVERAGE = 0.1
"""A zero counts half where all sources together have this fraction of their mean leverage."""
LOG_VARIANCE_SD = 5.0
"""The prior standard deviation of a source's log variance, which is weakly informative."""


def log_soft_step(z: Array) -> Array:
    """Return a fast approximation to the log of the standard normal distribution function."""
    return jnp.asarray(-0.5 * (jax.nn.softplus(1.2 * (0.95 - z)) / 1.2) ** 2)


def compute_window_log_odds(leverage: Any) -> Any:
    """Return the log odds of a zero in windows of that mean leverage, where 1 is average."""
    return ZERO_WINDOW_LOG_ODDS * leverage / (leverage + HALF_ODDS_LEVERAGE)


def compute_window_log_potential(
    log_nonnegative: Array, log_zero: Array, log_odds: Array
) -> Float[Array, "*source window"]:
    """Return the log probability that each window is either non-negative or zero."""
    return jnp.logaddexp(log_nonnegative, log_odds + log_zero) - jax.nn.softplus(log_odds)


class SmoothSpectra(Distribution):  # type: ignore[misc]
    """Correlated Gaussian processes, conditioned to be non-negative or zero in each window.

    The cosine coefficients of the sources have one power spectrum, `variances`. Their scatter
    matrix has log-normal variances and a uniform correlation matrix, so that a linear combination
    of sources is about as probable as the sources are. The condition is a factor of at most 1 that
    is not renormalized: an ELBO with this prior remains a lower bound. `sample` approximates the
    condition by an absolute value.

    Args:
        num_sources: The number of sources.
        variances: The relative variance of each cosine coefficient, shape `grid`.
        negative_tolerance: The softness of the constraint at each pixel, relative to a source's
            root mean square.
        zero_tolerance: The standard deviation of a zero, relative to the same.
        pixel_weight: The number of independent values for each pixel.
        window_count: The flattened grid is divided into this many windows.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("variances", "negative_tolerance", "zero_tolerance", "pixel_weight")
    pytree_aux_fields = ("window_count",)

    def __init__(
        self,
        num_sources: int,
        variances: Any,
        negative_tolerance: Any,
        zero_tolerance: Any,
        pixel_weight: Any,
        window_count: int,
        *,
        validate_args: bool | None = None,
    ):
        self.variances = variances
        self.negative_tolerance = negative_tolerance
        self.zero_tolerance = zero_tolerance
        self.pixel_weight = pixel_weight
        self.window_count = window_count
        super().__init__((), (num_sources, *variances.shape), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        white_noise = jax.random.normal(key, sample_shape + self.event_shape)
        axes = range(-self.variances.ndim, 0)
        return jnp.abs(idctn(self.variances**0.5 * white_noise, axes=axes, norm="ortho"))

    def log_prob(self, value: Any) -> Array:
        sample_shape = value.shape[: value.ndim - len(self.event_shape)]
        values = value.reshape(-1, *self.event_shape)
        log_densities = jax.vmap(self.compute_process_log_density)(values)
        return (log_densities + jax.vmap(self.compute_log_potential)(values)).reshape(sample_shape)

    def compute_process_log_density(self, value: Float[Array, "source *grid"]) -> Array:
        """Return the normalized log density of the process, before the condition."""
        count, size = len(value), self.variances.size
        coefficients = dctn(value, axes=range(1, value.ndim), norm="ortho")
        whitened = (coefficients * self.variances**-0.5).reshape(count, size)
        # QR keeps the precision that forming the scatter matrix would lose.
        log_determinant = 2 * jnp.log(jnp.abs(jnp.diag(jnp.linalg.qr(whitened.T, "r")))).sum()
        log_energies = jnp.log((whitened**2).sum(1))
        log_scatter_density = norm.logpdf(log_energies, math.log(size), LOG_VARIANCE_SD).sum()
        log_scatter_density -= (count + 1) / 2 * log_energies.sum()
        if count > 1:
            log_scatter_density += dist.LKJCholesky(count).log_prob(jnp.eye(count))
        # Given the scatter matrix, the whitened coefficients are uniform on a Stiefel manifold.
        log_volume = count * size / 2 * math.log(math.pi) - multigammaln(size / 2, count)
        log_volume += (size - count - 1) / 2 * log_determinant
        return jnp.asarray(
            log_scatter_density - log_volume - count / 2 * jnp.log(self.variances).sum()
        )

    def compute_log_potential(self, value: Float[Array, "source *grid"]) -> Array:
        """Return the log of the factor that makes the sources non-negative or zero."""
        sources = value.reshape(len(value), -1)
        count, size = sources.shape
        window_indices = np.arange(size) * self.window_count // size

        def sum_windows(values: Array) -> Array:
            return jax.ops.segment_sum(values.T, window_indices, self.window_count).T

        sources /= jnp.sqrt(jnp.mean(sources**2, 1, keepdims=True))
        leverage = (jnp.linalg.qr(sources.T)[0] ** 2).sum(1) * self.window_count / count
        log_potential = compute_window_log_potential(
            self.pixel_weight * sum_windows(log_soft_step(sources / self.negative_tolerance)),
            -0.5 * self.pixel_weight * sum_windows((sources / self.zero_tolerance) ** 2),
            compute_window_log_odds(sum_windows(leverage)),
        )
        return log_potential.sum()


class CosineGaussian(Distribution):  # type: ignore[misc]
    """`factor` @ (curves whose cosine coefficients are independent Gaussians).

    Args:
        loc: The means of the coefficients, shape (source, *grid).
        scale: Their standard deviations.
        factor: A constant invertible matrix, shape (source, source).
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("loc", "scale", "factor")
    reparametrized_params: ClassVar[list[str]] = ["loc", "scale"]

    def __init__(self, loc: Any, scale: Any, factor: Any, *, validate_args: bool | None = None):
        self.loc, self.scale = jnp.asarray(loc), jnp.asarray(scale)
        self.factor = lax.stop_gradient(jnp.asarray(factor))
        super().__init__((), self.loc.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.loc.ndim)

    def _mix_sources(self, matrix: Array, values: Array) -> Array:
        flat = values.reshape(*values.shape[: 1 - self.loc.ndim], -1)
        return (matrix @ flat).reshape(values.shape)

    def _synthesize_sources(self, coefficients: Array) -> Array:
        curves = idctn(coefficients, axes=range(1 - self.loc.ndim, 0), norm="ortho")
        return self._mix_sources(self.factor, curves)

    @property
    def mean(self) -> Array:
        return self._synthesize_sources(self.loc)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        white_noise = jax.random.normal(key, sample_shape + self.event_shape, self.loc.dtype)
        return self._synthesize_sources(self.loc + self.scale * white_noise)

    def log_prob(self, value: Any) -> Array:
        # Subtracting the mean first avoids cancellation in float32.
        deviations = self._mix_sources(jnp.linalg.inv(self.factor), value - self.mean)
        coefficients = dctn(deviations, axes=range(1 - self.loc.ndim, 0), norm="ortho")
        log_density = norm.logpdf(coefficients, 0, self.scale).sum(range(-self.loc.ndim, 0))
        return jnp.asarray(log_density - self.loc[0].size * jnp.linalg.slogdet(self.factor)[1])
