"""A stationary Gaussian process, whose density costs one FFT."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import Distribution, constraints

from ppfusion.operators import PeriodicGrid


class Stationary(Distribution):  # type: ignore[misc]
    """loc + filter * (scale . white noise), with a circular filter over the last axes.

    Args:
        loc: The mean, shape (*plane, *grid). Planes are independent.
        scale: The standard deviation of the white noise, which broadcasts against `loc`.
        cepstrum: The Fourier series of the filter's log gain, with one axis for each grid axis
            and its origin at size // 2. All zeros give white noise.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("loc", "scale", "cepstrum")
    reparametrized_params: ClassVar[list[str]] = ["loc", "scale", "cepstrum"]

    def __init__(self, loc: Any, scale: Any, cepstrum: Any, *, validate_args: bool | None = None):
        self.loc, self.scale, self.cepstrum = map(jnp.asarray, (loc, scale, cepstrum))
        super().__init__((), self.loc.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.loc.ndim)

    @property
    def mean(self) -> Array:
        return self.loc

    def _apply_filter(self, values: Array, power: int) -> Array:
        """Return `values` filtered if `power` is 1, or whitened if it is -1."""
        grid = PeriodicGrid(self.loc.shape[self.loc.ndim - self.cepstrum.ndim :])
        gain = jnp.exp(power * grid.transform_kernels(self.cepstrum).real)
        return grid.ifft(gain * grid.fft(values))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        white_noise = jax.random.normal(key, sample_shape + self.event_shape, self.loc.dtype)
        return self.loc + self._apply_filter(self.scale * white_noise, 1)

    def log_prob(self, value: Any) -> Array:
        mean_log_gain = self.cepstrum[tuple(size // 2 for size in self.cepstrum.shape)]
        log_densities = (
            norm.logpdf(self._apply_filter(value - self.loc, -1), 0, self.scale) - mean_log_gain
        )
        return log_densities.sum(range(-self.loc.ndim, 0))
