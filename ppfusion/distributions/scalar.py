"""Any scalar NumPyro distribution as plain data, which can be hashed, saved and rebuilt."""

import inspect
import json
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

# Constructor arguments that NumPyro stores under another name.
ATTRIBUTE_NAMES = {"base_distribution": "base_dist"}
# The numbers of samples and of quantiles that tabulate a class from outside NumPyro.
TABLE_SAMPLE_COUNT = 2**16
TABLE_QUANTILE_COUNT = 600


class Tabulated(dist.Distribution):  # type: ignore[misc]
    """A real-valued distribution whose log density is linear between `knots`, and 0 outside.

    Args:
        knots: Increasing values.
        log_densities: The normalized log density at each of `knots`.
        validate_args: As in NumPyro.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("knots", "log_densities")
    support = constraints.real

    def __init__(self, knots: Any, log_densities: Any, *, validate_args: bool | None = None):
        self.knots, self.log_densities = knots, log_densities
        super().__init__((), validate_args=validate_args)

    def log_prob(self, value: Array) -> Array:
        return jnp.interp(value, self.knots, self.log_densities, -jnp.inf, -jnp.inf)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        densities = jnp.exp(self.log_densities)
        masses = jnp.diff(self.knots) * (densities[1:] + densities[:-1])
        cdf = jnp.cumulative_sum(masses / masses.sum(), include_initial=True)
        return jnp.interp(jax.random.uniform(key, sample_shape), cdf, self.knots)


def _find_class(name: str) -> Any:
    """Return NumPyro's distribution or transform class `name`, `Tabulated`, or None."""
    if name == Tabulated.__name__:
        return Tabulated
    found = getattr(dist, name, None) or getattr(transforms, name, None)
    is_allowed = inspect.isclass(found) and issubclass(
        found, (dist.Distribution, transforms.Transform)
    )
    return found if is_allowed else None


def _encode_value(value: Any) -> Any:
    """Return `value` as JSON data. Raise TypeError or AttributeError if it has no such form."""
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return {"items": [_encode_value(item) for item in value]}
    if isinstance(value, constraints.Constraint):
        return {"bounds": _get_bounds(value)}
    if not isinstance(value, dist.Distribution | transforms.Transform):
        return np.asarray(value, float).tolist()
    if _find_class(type(value).__name__) is not type(value):
        raise TypeError(f"{type(value).__name__} is not a class of NumPyro.")
    parameters = list(inspect.signature(type(value).__init__).parameters.values())[1:]
    arguments = {
        parameter.name: _encode_value(
            getattr(value, ATTRIBUTE_NAMES.get(parameter.name, parameter.name))
        )
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    return {"class": type(value).__name__, "arguments": arguments}


def _decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return np.array(data) if isinstance(data, list) else data
    if "items" in data:
        return [_decode_value(item) for item in data["items"]]
    if "bounds" in data:
        return _create_constraint(*data["bounds"])
    found = _find_class(data["class"])
    if found is None:
        raise ValueError(f"{data['class']!r} is not a distribution or transform of NumPyro.")
    return found(**{name: _decode_value(value) for name, value in data["arguments"].items()})


def _get_bounds(support: constraints.Constraint) -> tuple[float, float]:
    low = getattr(support, "lower_bound", -np.inf)
    return float(low), float(getattr(support, "upper_bound", np.inf))


def _create_constraint(low: float, high: float) -> constraints.Constraint:
    if high < np.inf:
        return constraints.less_than(high) if low == -np.inf else constraints.interval(low, high)
    if low == -np.inf:
        return constraints.real
    return constraints.positive if low == 0 else constraints.greater_than(low)


def _tabulate_density(distribution: dist.Distribution, low: float, high: float) -> Tabulated:
    """Return a table of `distribution` at its quantiles, and geometrically spaced beyond them."""
    samples = np.asarray(distribution.sample(jax.random.key(0), (TABLE_SAMPLE_COUNT,)), float)
    levels = 1 / (1 + np.exp(np.linspace(10, -10, TABLE_QUANTILE_COUNT)))
    body = np.quantile(samples, levels)
    offsets = np.ptp(body) * np.geomspace(1e-2, 1e6, TABLE_QUANTILE_COUNT // 4)
    knots = np.concatenate([body, body[0] - offsets, body[-1] + offsets])
    knots = np.unique(np.clip(knots, low, high).astype(np.float32))
    log_densities = np.asarray(distribution.log_prob(knots))
    is_finite = np.isfinite(log_densities)
    return Tabulated(knots[is_finite], log_densities[is_finite])


@dataclass(frozen=True)
class ScalarDensity:
    """The distribution of x / `unit`, where x has the distribution that `definition` describes.

    Attributes:
        definition: JSON text with a NumPyro class name and its constructor's arguments.
        low: The lower bound of x.
        high: The upper bound of x.
        unit: The value of x that corresponds to 1 in a program's standardized units.
    """

    definition: str
    low: float
    high: float
    unit: float = 1.0

    @classmethod
    def from_distribution(cls, name: str, distribution: dist.Distribution) -> ScalarDensity:
        """Return `distribution` as data. A class from outside NumPyro becomes a `Tabulated`.

        Raises:
            ValueError: It is not scalar, continuous and proper. The message names option `name`.
        """
        while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
            distribution = distribution.base_dist
        class_name = type(distribution).__name__
        if distribution.shape():
            raise ValueError(
                f"{name} must be the distribution of one entry, but this {class_name} has shape "
                f"{distribution.shape()}. To give entries different priors, edit the program."
            )
        if distribution.is_discrete or isinstance(distribution, dist.ImproperUniform | dist.Delta):
            raise ValueError(f"{name} must have a normalized density, which {class_name} lacks.")
        low, high = _get_bounds(distribution.support)
        try:
            data = _encode_value(distribution)
        except TypeError, AttributeError:
            table = _tabulate_density(distribution, low, high)
            data = _encode_value(table)
            low = float(table.knots[0]) if low > -np.inf else low
        return cls(json.dumps(data), low, high)

    @property
    def bounds(self) -> tuple[float, float]:
        """The bounds of x / `unit`."""
        return self.low / self.unit, self.high / self.unit

    @property
    def support(self) -> constraints.Constraint:
        """The constraint on x / `unit`."""
        return _create_constraint(*self.bounds)

    @property
    def description(self) -> str:
        """The class name with its numeric arguments, such as `Gamma(0.3, 3)`."""
        data = json.loads(self.definition)
        numbers = [f"{value:g}" for value in data["arguments"].values() if isinstance(value, float)]
        return f"{data['class']}({', '.join(numbers)})" if numbers else str(data["class"])

    def build_distribution(self) -> dist.Distribution:
        """Return the NumPyro distribution of x / `unit`."""
        with jax.ensure_compile_time_eval():
            distribution = _decode_value(json.loads(self.definition))
        if self.unit == 1 and not isinstance(distribution, Tabulated):
            return distribution
        domain = _create_constraint(self.low, self.high)
        scaling = transforms.AffineTransform(0.0, 1 / self.unit, domain)
        return dist.TransformedDistribution(distribution, scaling, validate_args=False)

    def compute_log_density(self, x: Array) -> Array:
        """Return the log density at `x`, which is in standardized units and within `bounds`."""
        return jnp.asarray(self.build_distribution().log_prob(x), x.dtype)
