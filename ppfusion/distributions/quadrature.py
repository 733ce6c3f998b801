"""Any scalar prior times a Gaussian factor, by quadrature.

A piecewise-linear outline of the log prior gives each entry the window that holds its mass. The
window is split at the prior's modes, and each panel is integrated by the tanh-sinh rule, whose
nodes accumulate at the ends, where poles, kinks and spikes lie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jaxtyping import Float
from numpyro.distributions import Distribution, constraints

from ppfusion.distributions.scalar import ScalarDensity


@dataclass(frozen=True)
class QuadratureConfig:
    """The resolution of the outline and of the rule."""

    max_knot_count: int = 48
    """Follows a Gaussian's log density to 30 standard deviations."""
    outline_tolerance: float = 0.1
    """In nats. The outline only selects windows, so it need not be more accurate."""
    max_mode_count: int = 4
    """Each mode adds a panel, and its cost."""
    window_depth: float = 14.0
    """A window ends this many nats below the peak, which leaves out about 1e-6 of the mass."""
    node_count: int = 40
    """For each panel. Nodes are then 1.2 standard deviations apart on a Gaussian."""
    sampling_node_count: int = 160
    """A draw is uniform between nodes, which widens a Gaussian by 0.3% at this count."""
    half_range: float = 4.0
    """Of the rule's variable. The outer nodes are exp(-52) from the ends, for poles like x^-0.8."""
    logit_gain: float = 2.1
    """The logit of a node is this times the sinh of the rule's variable."""
    batch_size: int = 4096
    """The entries whose nodes are in memory at once."""


CONFIG = QuadratureConfig()


class Outline(NamedTuple):
    """A piecewise-linear approximation of a log prior."""

    knots: Float[np.ndarray, " knot"]
    log_densities: Float[np.ndarray, " knot"]
    modes: Float[np.ndarray, " mode"]
    """The interior local maxima, in increasing order."""
    typical_size: float
    """The root mean square, without the largest 1% of the mass."""


def _evaluate_on_grid(density: ScalarDensity) -> tuple[np.ndarray, np.ndarray]:
    """Return points that resolve the density at all scales, and its finite log values there."""
    low, high = density.bounds
    offsets = np.geomspace(1e-24, 1e12, 4000)
    anchors = [low if low > -np.inf else 0.0, high if high < np.inf else 0.0, 0.0]
    for _ in range(4):
        points = np.add.outer(anchors, np.concatenate([-offsets, offsets])).ravel()
        points = np.sort(points.astype(np.float32))
        is_inside = (points > np.float32(low)) & (points < np.float32(high))
        with jax.ensure_compile_time_eval():
            inside = np.where(is_inside, points, points[is_inside][0])
            values = np.asarray(density.compute_log_density(jnp.asarray(inside)), float)
        is_valid = is_inside & (np.abs(values) < 1e30) & (np.diff(points, append=np.inf) > 0)
        if not is_valid.any():
            raise ValueError(f"The log density of {density.description} is nowhere finite.")
        points, values = points[is_valid].astype(float), values[is_valid]
        anchors[-1] = points[values.argmax()]
    return points, values


@cache
def compute_outline(density: ScalarDensity) -> Outline:
    """Return the outline of `density`, whose knots are inserted where its error is largest."""
    points, values = _evaluate_on_grid(density)
    peaks, properties = scipy.signal.find_peaks(values, prominence=CONFIG.outline_tolerance)
    peaks = np.sort(peaks[np.argsort(-properties["prominences"])][: CONFIG.max_mode_count])
    log_masses = values + np.log(np.gradient(points))
    depths = log_masses.max() - log_masses
    indices = sorted({0, len(points) - 1, *peaks.tolist()})
    while len(indices) < CONFIG.max_knot_count:
        errors = np.abs(np.interp(points, points[indices], values[indices]) - values)
        # Accuracy matters less far into a tail, and next to a pole.
        errors /= 1 + depths / CONFIG.window_depth + (depths / (4 * CONFIG.window_depth)) ** 1.2
        if errors.max() < CONFIG.outline_tolerance:
            break
        indices = sorted([*indices, _select_knot(indices, int(errors.argmax()))])

    order = np.argsort(np.abs(points))
    masses = np.exp(-depths[order])
    masses *= np.cumsum(masses) - masses < 0.99 * masses.sum()
    size = float(np.sqrt(np.average(points[order] ** 2, weights=masses)))
    return Outline(points[indices], values[indices], points[peaks], size)


def _select_knot(indices: list[int], worst_index: int) -> int:
    """Return the middle index of the segment that holds `worst_index`."""
    position = int(np.searchsorted(indices, worst_index))
    return (indices[position - 1] + indices[position]) // 2


class _Factor(NamedTuple):
    """exp(slope (x - mode) - precision (x - mode)^2 / 2), where `mode` is in the support."""

    mode: Array
    slope: Array
    precision: Array

    def compute_log_value(self, x: Array) -> Array:
        return (x - self.mode) * (self.slope - self.precision * (x - self.mode) / 2)


def _create_factor(density: ScalarDensity, linear: Array, precision: Array) -> _Factor:
    loc = linear / precision
    mode = lax.stop_gradient(jnp.clip(loc, *density.bounds))
    return _Factor(mode, (loc - mode) * precision, precision)


def _find_panel_edges(density: ScalarDensity, factor: _Factor) -> Float[Array, "edge entry"]:
    """Return the start of each entry's window, the prior's modes within it, and its end."""
    factor = lax.stop_gradient(factor)
    outline = compute_outline(density)
    knots, values = outline.knots, outline.log_densities
    slopes = np.diff(values) / np.diff(knots)
    # A segment is measured from its higher end, where float32 is accurate.
    anchors = np.arange(len(slopes)) + (slopes > 0)
    columns = knots[:-1], knots[1:], slopes, knots[anchors], values[anchors]
    start, end, slope, anchor, height = (
        jnp.asarray(column[:, None], factor.mode.dtype) for column in columns
    )
    # In each segment, the log of the product is a concave parabola.
    vertex = factor.mode + (factor.slope + slope) / factor.precision
    peak = jnp.clip(vertex, start, end)
    steepness = jnp.abs(vertex - peak) * factor.precision
    width = jnp.minimum(end - start, 1 / (steepness + factor.precision**0.5))
    log_mass = height + slope * (peak - anchor) + factor.compute_log_value(peak) + jnp.log(width)
    margin = jnp.maximum(log_mass - log_mass.max(0) + CONFIG.window_depth, 0)
    reach = 2 * margin / (steepness + jnp.sqrt(steepness**2 + 2 * margin * factor.precision))
    is_included = (margin > 0) | (log_mass == log_mass.max(0))
    reach = jnp.where(margin > 0, reach, 0) + 16 * np.finfo(peak.dtype).eps * jnp.abs(peak)
    low = jnp.where(is_included, jnp.maximum(peak - reach, start), jnp.inf).min(0)
    high = jnp.where(is_included, jnp.minimum(peak + reach, end), -jnp.inf).max(0)
    modes = [jnp.clip(float(mode), low, high) for mode in outline.modes]
    return jnp.stack([low, *modes, high])


def _map_to_panel(variable: Any, start: Array, end: Array) -> Array:
    """Return the point of [start, end] at the rule's `variable`, measured from the nearer end."""
    distance = (end - start) * jax.nn.sigmoid(-CONFIG.logit_gain * jnp.sinh(jnp.abs(variable)))
    return jnp.where(variable < 0, start + distance, end - distance)


class _Nodes(NamedTuple):
    edges: Float[Array, "edge entry"]
    x: Float[Array, "node entry"]
    weights: Float[Array, "node entry"]
    """They sum to 1."""
    log_normalizer: Float[Array, " entry"]


def _create_nodes(density: ScalarDensity, factor: _Factor, node_count: int) -> _Nodes:
    edges = _find_panel_edges(density, factor)
    step = 2 * CONFIG.half_range / node_count
    variable = (np.arange(node_count)[:, None] + 0.5) * step - CONFIG.half_range
    spacing = np.cosh(variable) / np.cosh(CONFIG.logit_gain * np.sinh(variable) / 2) ** 2
    log_spacing = np.log(spacing / spacing.sum()).astype(edges.dtype)
    start, end = edges[:-1, None], edges[1:, None]
    x = _map_to_panel(variable.astype(edges.dtype), start, end).reshape(-1, edges.shape[1])
    log_weights = (jnp.log(end - start) + log_spacing).reshape(x.shape)
    log_weights += density.compute_log_density(x) + factor.compute_log_value(x)
    peak = lax.stop_gradient(log_weights.max(0))
    weights = jnp.exp(log_weights - peak)
    total = weights.sum(0)
    return _Nodes(edges, x, weights / total, peak + jnp.log(total))


def _map_entries(function: Callable[..., Any], *arrays: Array) -> Any:
    """Apply `function` to the broadcast and flattened `arrays`, in batches that bound memory."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    shape, size = arrays[0].shape, arrays[0].size
    flat = [array.ravel() for array in arrays]
    if size <= CONFIG.batch_size:
        return jax.tree.map(lambda values: values.reshape(shape), function(*flat))
    padding = -size % CONFIG.batch_size
    batches = [
        jnp.pad(array, (0, padding), "edge").reshape(-1, CONFIG.batch_size) for array in flat
    ]
    results = lax.map(lambda batch: function(*batch), batches)
    return jax.tree.map(lambda values: values.ravel()[:size].reshape(shape), results)


class TiltedMoments(NamedTuple):
    """Expectations under the normalized product of a prior and a Gaussian factor."""

    mean: Array
    variance: Array
    kl: Array
    """The KL divergence from the prior."""
    log_normalizer: Array
    """With the factor measured from its peak on the prior's support."""
    scale_slope: Array
    """The expected derivative of -log p(x) with respect to log |x|."""
    scale_curvature: Array
    """The expected second derivative."""


@partial(jax.jit, static_argnums=0)
def compute_tilted_moments(
    density: ScalarDensity, linear: Array, precision: Array
) -> TiltedMoments:
    """Return the moments of `density` times exp(linear x - precision x^2 / 2), entry by entry."""

    def compute_slope(x: Array) -> Array:
        return -jnp.asarray(jax.jvp(density.compute_log_density, (x,), (x,))[1])

    def compute_batch(linear: Array, precision: Array) -> TiltedMoments:
        factor = _create_factor(density, linear, precision)
        _, x, weights, log_normalizer = _create_nodes(density, factor, CONFIG.node_count)
        mean = (weights * x).sum(0)
        variance = (weights * (x - mean) ** 2).sum(0)
        kl = (weights * factor.compute_log_value(x)).sum(0) - log_normalizer
        # Derivatives overflow at the nodes next to zero, where they have reached their limits.
        x = jnp.where(jnp.abs(x) < 1e-8, jnp.copysign(1e-8, x), x)
        slope, curvature = ((weights * term).sum(0) for term in jax.jvp(compute_slope, (x,), (x,)))
        return TiltedMoments(mean, variance, kl, log_normalizer, slope, curvature)

    moments: TiltedMoments = _map_entries(compute_batch, linear, precision)
    return moments


@partial(jax.jit, static_argnums=0)
def compute_tilted_quantiles(
    density: ScalarDensity, linear: Array, precision: Array, level: Array
) -> Array:
    """Return the quantiles at `level` of the same product. They are differentiable."""
    node_count = CONFIG.sampling_node_count

    def compute_batch(linear: Array, precision: Array, level: Array) -> Array:
        nodes = _create_nodes(density, _create_factor(density, linear, precision), node_count)
        _, cdf = lax.scan(lambda total, row: (total + row,) * 2, 0 * level, nodes.weights)
        level = level * cdf[-1]
        index = jnp.minimum((cdf < level).sum(0, keepdims=True), len(cdf) - 1)
        upper, mass = (jnp.take_along_axis(rows, index, 0) for rows in (cdf, nodes.weights))
        position = index % node_count + jnp.clip(1 - (upper - level) / mass, 0, 1)
        start, end = (
            jnp.take_along_axis(nodes.edges, index // node_count + side, 0) for side in (0, 1)
        )
        variable = CONFIG.half_range * (2 * position / node_count - 1)
        return _map_to_panel(variable.astype(start.dtype), start, end)[0]

    quantiles: Array = _map_entries(compute_batch, linear, precision, level)
    return quantiles


def sample_levels(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return uniform levels for `compute_tilted_quantiles`, strictly between 0 and 1."""
    epsilon = np.finfo(dtype).eps
    return jax.random.uniform(key, shape, dtype, epsilon, 1 - epsilon)


class TiltedDensity(Distribution):  # type: ignore[misc]
    """The prior `density` times the Gaussian factor N(loc, scale), normalized.

    Args:
        density: The prior.
        loc: The mean of the Gaussian factor.
        scale: Its standard deviation.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    reparametrized_params: ClassVar = ["loc", "scale"]
    pytree_aux_fields = ("density",)

    def __init__(
        self, density: ScalarDensity, loc: Any, scale: Any, *, validate_args: bool | None = None
    ):
        self.density = density
        self.loc, self.scale = jnp.broadcast_arrays(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)  # type: ignore[untyped-decorator]
    def support(self) -> constraints.Constraint:
        return self.density.support

    @property
    def _natural_parameters(self) -> tuple[Array, Array]:
        return self.loc / self.scale**2, self.scale**-2

    @property
    def _moments(self) -> TiltedMoments:
        moments: TiltedMoments = compute_tilted_moments(self.density, *self._natural_parameters)
        return moments

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        level = sample_levels(key, sample_shape + self.batch_shape, self.loc.dtype)
        return jnp.asarray(self.icdf(level))

    def icdf(self, q: Any) -> Any:
        return compute_tilted_quantiles(self.density, *self._natural_parameters, q)

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value)
        factor = _create_factor(self.density, *self._natural_parameters)
        log_product = self.density.compute_log_density(value) + factor.compute_log_value(value)
        return log_product - self._moments.log_normalizer

    @property
    def mean(self) -> Array:
        return self._moments.mean

    @property
    def variance(self) -> Array:
        return self._moments.variance
