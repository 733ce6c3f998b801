"""A user's program bound to its data, in the form that every method of inference can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from ppfusion.inference.tracing import unwrap_distribution


def find_mask(distribution: Any) -> Any:
    """Return the product of the masks on `distribution`, or None if it has none."""
    masks = []
    while distribution is not unwrap_distribution(distribution):
        if isinstance(distribution, dist.MaskedDistribution):
            masks.append(distribution._mask)
        distribution = distribution.base_dist
    return jnp.all(jnp.stack(jnp.broadcast_arrays(*masks)), 0) if masks else None


class _PaddedPrior(dist.Distribution):  # type: ignore[misc]
    """The prior of `obs_mask`'s imputed values, with a standard Gaussian on the unused entries.

    NumPyro gives those entries a flat density, under which no guide has a finite optimum.
    """

    pytree_data_fields = ("masked",)

    def __init__(self, masked: dist.Distribution):
        self.masked = masked
        super().__init__(masked.batch_shape, masked.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.masked.support

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.masked.sample(key, sample_shape)

    def log_prob(self, value: Any) -> Array:
        transform = biject_to(self.support)
        gaussian = dist.Normal().expand(transform.inverse_shape(self.event_shape)).to_event()
        padding = dist.TransformedDistribution(gaussian, transform, validate_args=False)
        is_used = find_mask(self.masked)
        return jnp.where(is_used, self.masked.log_prob(value), padding.log_prob(value))


def is_imputed(site: dict[str, Any]) -> bool:
    """Return whether `site` is the latent site that `obs_mask` creates for the missing cells."""
    if site["type"] != "sample" or site["is_observed"] or site.get("_control_flow_done"):
        return False
    return site["name"].endswith("_unobserved") and find_mask(site["fn"]) is not None


class _StandardForm(Messenger):  # type: ignore[misc]
    """Removes subsampling, splits pytree parameters into arrays, and makes `obs_mask` proper."""

    def __init__(self, function: Callable[..., None], marginalized_sites: tuple[str, ...] | None):
        super().__init__(function)
        self.marginalized_sites = marginalized_sites

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "plate" and message["value"] is None:
            size = message["args"][0]
            with jax.ensure_compile_time_eval():
                message["value"] = jnp.arange(size)
            message["args"] = size, None
        elif message["type"] == "prng_key" and message["value"] is None:
            message["value"] = jax.random.key(0)
        elif message["type"] == "param" and message["value"] is None:
            self._declare_leaves(message)
        elif is_imputed(message):
            self._handle_imputed_site(message)

    def _declare_leaves(self, message: dict[str, Any]) -> None:
        if not message["args"] or not isinstance(message["args"][0], Mapping | list | tuple | None):
            return
        message["stop"] = True
        message["value"] = jax.tree.map_with_path(
            lambda path, leaf: numpyro.param(
                f"{message['name']}{jax.tree_util.keystr(path)}", leaf, **message["kwargs"]
            ),
            message["args"][0],
        )

    def _handle_imputed_site(self, message: dict[str, Any]) -> None:
        distribution = message["fn"]
        if self.marginalized_sites is not None and message["name"] not in self.marginalized_sites:
            message["fn"] = _PaddedPrior(distribution)
            return
        message["stop"] = True
        try:
            message["value"] = jnp.broadcast_to(distribution.mean, distribution.shape())
        except NotImplementedError:
            message["value"] = jnp.full(distribution.shape(), jnp.nan)


@dataclass(frozen=True, eq=False)
class BoundProgram:
    """`function(data, **options)`, as a NumPyro model without arguments."""

    function: Callable[..., Any]
    data: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    marginalized_sites: tuple[str, ...] | None = None
    """The sites of `obs_mask` that are hidden, as they integrate to 1. None hides them all."""

    def __call__(self) -> None:
        _StandardForm(self.function, self.marginalized_sites)(self.data, **self.options)
