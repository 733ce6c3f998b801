"""Exponential tilting: the one operation that coordinate ascent needs from a prior.

Given everything else, the likelihood of one entry x is a Gaussian factor
exp(linear * x - precision * x^2 / 2). The optimal q(x) is the prior times that factor, normalised
(Miskin & MacKay, eqs. 18-19). That is the prior "tilted" by the factor.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppfusion.distributions import quadrature
from ppfusion.distributions.scalar import ScalarDensity
from ppfusion.distributions.truncated_normal import (
    ROOT_TWO_PI,
    compute_moments,
    sample_truncated,
    split_sign,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """A mixture whose pieces are proportional to exp(-rate x - precision x^2 / 2) on x >= 0.

    Attributes:
        weights: Mixture weights that sum to 1 along the last axis.
        rates: The linear coefficient of each piece.
        precisions: The quadratic coefficients, which make rectified Gaussians centred on
            -rate / precision. None makes the pieces half-Laplace.
        signed: Mirror the mixture about zero.
        gaussian: Asserts that `signed` is set and `rates` are zero. The pieces are then
            untruncated Gaussians, which are much faster to tilt.
        density: Any scalar distribution, which replaces the mixture and is tilted by quadrature.
    """

    weights: Float[Array, "*batch piece"]
    rates: Float[Array, "*batch piece"]
    precisions: Float[Array, "*batch piece"] | None = None
    signed: bool = field(default=False, metadata={"static": True})
    gaussian: bool = field(default=False, metadata={"static": True})
    density: ScalarDensity | None = field(default=None, metadata={"static": True})

    @property
    def log_heights(self) -> Array:
        """The log density of each weighted piece at zero."""
        log_weights = jnp.log(self.weights / (2 if self.signed else 1))
        if self.precisions is None:
            return log_weights + jnp.log(self.rates)
        centre = -self.rates * self.precisions**-0.5
        width = compute_moments(centre).mass * self.precisions**-0.5
        return log_weights - jnp.log(width) - 0.5 * split_sign(centre)[0] ** 2


class TiltedComponent(NamedTuple):
    """One tilted piece: `sign` times a rectified Gaussian."""

    sign: int
    weight: Array
    centre: Array
    """The Gaussian's loc / scale."""
    scale: Array
    mean: Array
    variance: Array


class Tilted(NamedTuple):
    """The normalised product of a prior and a Gaussian factor, entry by entry."""

    mean: Array
    variance: Array
    kl: Array
    """The KL divergence from the prior."""
    components: list[TiltedComponent]
    """Empty for a `Pieces.density`, which has the next two fields instead."""
    natural_parameters: tuple[Array, Array] | None = None
    scale_derivatives: tuple[Array, Array] | None = None
    """The expected first and second derivatives of -log p(x) with respect to log |x|."""


def tilt_prior(
    pieces: Pieces, linear: Float[Array, "*#entry"], precision: Float[Array, "*#entry"]
) -> Tilted:
    """Return the prior `pieces` times exp(linear x - precision x^2 / 2), normalised.

    The factor is measured from its peak on the prior's support, so no term grows with the
    signal-to-noise ratio and float32 is enough. Pieces are unrolled so that XLA fuses flat loops.
    """
    if pieces.density is not None:
        moments = quadrature.compute_tilted_moments(pieces.density, linear, precision)
        derivatives = moments.scale_slope, moments.scale_curvature
        return Tilted(
            moments.mean, moments.variance, moments.kl, [], (linear, precision), derivatives
        )
    pieces = jax.tree.map(lambda value: jnp.asarray(value, jnp.result_type(linear)), pieces)
    factor_sd = precision**-0.5
    # The factor's mode on the support, and its log slope there, in units of factor_sd.
    mode, slope = (linear * factor_sd, 0.0) if pieces.signed else split_sign(linear * factor_sd)
    peak = jnp.abs(mode) if pieces.signed else mode
    log_heights = pieces.log_heights
    signs = (1, -1) if pieces.signed and not pieces.gaussian else (1,)
    exponents = []
    components = []
    for sign in signs:
        for index in range(pieces.rates.shape[-1]):
            rate = pieces.rates[..., index]
            scale = factor_sd
            sd_reduction = jnp.zeros_like(factor_sd)  # factor_sd - scale, without cancellation
            if pieces.precisions is not None:
                prior_precision = pieces.precisions[..., index]
                scale = (precision + prior_precision) ** -0.5
                sd_reduction = prior_precision * scale**2 * factor_sd**2 / (factor_sd + scale)
            centre = (sign * linear - rate) * scale
            if pieces.gaussian:
                log_height = log_heights[..., index]
                exponents.append(log_height - linear**2 * sd_reduction * (factor_sd + scale) / 2)
                components.append(
                    TiltedComponent(1, ROOT_TWO_PI * scale, centre, scale, centre * scale, scale**2)
                )
                continue
            mass, excess, variance = compute_moments(centre)
            # The distance from the piece's mode to the peak, without subtracting the two.
            linear_term = sign * linear
            gap = jnp.where(linear_term < 0, peak - linear_term * scale, linear_term * sd_reduction)
            gap = gap + rate * scale
            distance = jnp.where(centre < 0, peak, gap)
            exponents.append(log_heights[..., index] - distance * (peak - distance / 2))
            mean = (split_sign(centre)[0] + excess) * scale
            components.append(
                TiltedComponent(sign, mass * scale, centre, scale, mean, variance * scale**2)
            )
    max_exponent = reduce(jnp.maximum, exponents)
    masses = [
        component.weight * jnp.exp(exponent - max_exponent)
        for component, exponent in zip(components, exponents)
    ]
    total_mass = reduce(jnp.add, masses)
    components = [
        component._replace(weight=mass / total_mass) for component, mass in zip(components, masses)
    ]

    mean = reduce(jnp.add, [c.weight * c.sign * c.mean for c in components])
    variance_terms = [c.weight * (c.variance + (c.sign * c.mean - mean) ** 2) for c in components]
    variance = reduce(jnp.add, variance_terms)
    expected_log_factor = slope * mean / factor_sd - 0.5 * (
        (mean / factor_sd - mode) ** 2 + variance * precision
    )
    kl = expected_log_factor - max_exponent - jnp.log(total_mass)
    return Tilted(mean, variance, kl, components)


def sample_tilted(pieces: Pieces, tilted: Tilted, key: Array) -> Float[Array, "*entry"]:
    """Return one sample of each entry of `tilted`, which `tilt_prior` made from `pieces`."""
    if tilted.natural_parameters is not None:
        level = quadrature.sample_levels(key, tilted.mean.shape, tilted.mean.dtype)
        return jnp.asarray(
            quadrature.compute_tilted_quantiles(pieces.density, *tilted.natural_parameters, level)
        )
    component_key, value_key = jax.random.split(key)
    remaining = jax.random.uniform(component_key, tilted.mean.shape, tilted.mean.dtype)
    centre = tilted.components[0].centre
    scale = tilted.components[0].scale
    for previous, component in zip(tilted.components, tilted.components[1:]):
        remaining -= previous.weight
        centre = jnp.where(remaining > 0, component.centre, centre)
        scale = jnp.where(remaining > 0, component.sign * component.scale, scale)
    if pieces.gaussian:
        return scale * (centre + jax.random.normal(value_key, centre.shape, centre.dtype))
    return jnp.asarray(scale * sample_truncated(value_key, centre))
