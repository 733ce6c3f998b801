"""The paper's mean-field posterior as a NumPyro guide: one factor for each latent site."""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, SoftplusTransform, biject_to

from ppfusion.distributions import RectifiedGaussian, RectifiedMixture, Stationary
from ppfusion.distributions.gamma import Gamma
from ppfusion.distributions.quadrature import TiltedDensity
from ppfusion.distributions.scalar import ScalarDensity
from ppfusion.distributions.smooth import CosineGaussian

type Sites = dict[str, np.ndarray]
"""Values by site name."""


def build_softplus_gaussian(loc: Any, scale: Any, width: Any, **options: Any) -> dist.Distribution:
    """Return the distribution of width * softplus(N(loc, scale) / width).

    It is log-normal far below `width` and Gaussian far above, like a sparse prior times a Gaussian
    likelihood. A log-normal's long upper tail would fit that badly, and give noisy gradients.
    """
    transforms = [SoftplusTransform(), AffineTransform(0.0, width, constraints.positive)]
    gaussian = dist.Normal(loc / width, scale / width, **options)
    return dist.TransformedDistribution(gaussian, transforms, **options)


FAMILIES: dict[str, Callable[..., dist.Distribution]] = {
    "gamma": Gamma,
    "normal": dist.Normal,
    "stationary": Stationary,
    "cosine": CosineGaussian,
    "softplus": build_softplus_gaussian,
    "rectified": RectifiedGaussian,
    "mixture": RectifiedMixture,
    "signed_mixture": partial(RectifiedMixture, signed=True),
}
TILTED_PREFIX = "tilted "
# The Gaussian families in which the entries of a site are correlated.
CORRELATED_FAMILIES = "stationary", "cosine"
# Gives the standard deviations of a user's guide to about 5%.
MOMENT_DRAW_COUNT = 200


def get_tilted_family(density: ScalarDensity) -> str:
    """Return the family of a `TiltedDensity`. It holds `density` as text, so it can be saved."""
    return TILTED_PREFIX + json.dumps(astuple(density))


class Supports(dict[str, constraints.Constraint]):
    """Constraints of a user's parameters, and supports of the sites with a "mapped" Gaussian.

    It is static under `jax.jit`. Constraints may hold arrays, so two non-empty instances are
    equal only if they are the same object.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)

    def __eq__(self, other: object) -> bool:
        return self is other or not (self or other)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """A mean-field posterior. `first | second` joins the factors of two posteriors.

    Attributes:
        sites: The name of each latent site, and its family: a key of `FAMILIES`, a result of
            `get_tilted_family`, or "mapped".
        params: The values of the `numpyro.param` sites, named `site.argument`. A prior's point
            estimates have the same names in the program, so program and guide share them.
        supports: Constraints that the family does not imply.
        event_dims: The number of event axes that the program gives a site. By default it is all.
    """

    sites: tuple[tuple[str, str], ...] = field(metadata={"static": True})
    params: dict[str, Any]
    supports: Supports = field(default_factory=Supports, metadata={"static": True})
    event_dims: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})

    def __or__(self, other: Posterior) -> Posterior:
        return Posterior(self.sites + other.sites, self.params | other.params)

    def drop_sites(self, *names: str) -> Posterior:
        """Return the posterior without the sites `names` and their parameters."""
        params = {
            name: value
            for name, value in self.params.items()
            if name.rpartition(".")[0] not in names
        }
        sites = tuple((site, family) for site, family in self.sites if site not in names)
        return Posterior(sites, params)

    def get_arguments(self, site: str) -> dict[str, Any]:
        """Return the parameters of the factor of `site`, by argument name."""
        arguments = {}
        for name, value in self.params.items():
            param_site, _, argument = name.rpartition(".")
            if param_site == site:
                arguments[argument] = value
        return arguments

    def get_constraint(self, name: str) -> constraints.Constraint:
        """Return the constraint on the parameter `name`."""
        if name in self.supports:
            return self.supports[name]
        site, _, argument = name.rpartition(".")
        has_precisions = "precisions" in self.get_arguments(site)
        if argument in ("loc", "cepstrum", "factor") or (argument == "rates" and has_precisions):
            return constraints.real
        return constraints.simplex if argument == "weights" else constraints.positive

    def build_distribution(self, site: str) -> Any:
        """Return the distribution of `site`."""
        family = dict(self.sites)[site]
        if family.startswith(TILTED_PREFIX):
            density = ScalarDensity(*json.loads(family.removeprefix(TILTED_PREFIX)))
            return TiltedDensity(density, **self.get_arguments(site), validate_args=False)
        if family != "mapped":
            return FAMILIES[family](**self.get_arguments(site), validate_args=False)
        unconstrained = dist.Normal(**self.get_arguments(site), validate_args=False)
        return dist.TransformedDistribution(
            unconstrained, biject_to(self.supports[site]), validate_args=False
        )

    def build_distributions(self) -> dict[str, Any]:
        """Return the distribution of each site."""
        return {site: self.build_distribution(site) for site, _ in self.sites}

    def declare_params(self) -> dict[str, Any]:
        """Declare every parameter with `numpyro.param`, and return the values."""
        return {
            name: numpyro.param(name, jnp.asarray(value), constraint=self.get_constraint(name))
            for name, value in self.params.items()
        }

    def guide(self, *_: Any, **__: Any) -> None:
        """Sample every latent site. This NumPyro guide ignores the program's arguments."""
        posterior = replace(self, params=self.declare_params())
        for site, distribution in posterior.build_distributions().items():
            event_dim = dict(self.event_dims).get(site, len(distribution.shape()))
            numpyro.sample(site, distribution.to_event(event_dim - distribution.event_dim))

    def to_mean_field(self) -> Posterior:
        """Return a posterior whose `guide` has a density at any value of the latent sites."""
        return self

    @jax.jit
    def _compute_device_means(self) -> dict[str, Array]:
        means = {}
        for site, distribution in self.build_distributions().items():
            if site in self.supports:
                means[site] = biject_to(self.supports[site])(self.params[f"{site}.loc"])
            else:
                means[site] = distribution.mean
        return means

    def compute_means(self) -> Sites:
        """Return the mean of each site, or its median if the factor is a mapped Gaussian."""
        means: Sites = jax.device_get(self._compute_device_means())
        return means

    def _get_gamma_arguments(self) -> dict[str, dict[str, Any]]:
        return {site: self.get_arguments(site) for site, family in self.sites if family == "gamma"}

    def compute_gamma_means(self) -> Sites:
        """Return the means of the Gamma sites, which need no compilation."""
        return {
            site: np.asarray(arguments["concentration"] / arguments["rate"])
            for site, arguments in self._get_gamma_arguments().items()
        }

    def sample_gamma_sites(self, rng: np.random.Generator) -> Sites:
        """Return one sample of each Gamma site."""
        return {
            site: np.asarray(
                rng.gamma(arguments["concentration"], 1 / arguments["rate"]), np.float32
            )
            for site, arguments in self._get_gamma_arguments().items()
        }

    @partial(jax.jit, static_argnums=2)
    def sample_sites(self, key: Array, num_draws: int) -> dict[str, Array]:
        """Return independent samples of every site, shape (draw, *site)."""

        def sample_once(draw_key: Array) -> dict[str, Array]:
            site_keys = jax.random.split(draw_key, len(self.sites))
            distributions = self.build_distributions()
            return {
                site: distribution.sample(site_key)
                for site_key, (site, distribution) in zip(site_keys, distributions.items())
            }

        samples: dict[str, Array] = jax.lax.map(sample_once, jax.random.split(key, num_draws))
        return samples


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProgramGuide(Posterior):
    """A guide that the user wrote, or one of NumPyro's autoguides. Its family is "program".

    Attributes:
        function: The guide, bound to the data.
    """

    function: Any = field(default=None, metadata={"static": True})

    def guide(self, *_: Any, **__: Any) -> None:
        """Run `function`, at `params`, unless an outer handler substitutes others."""
        handlers.substitute(self.function, jax.device_put(self.params))()

    def to_mean_field(self) -> Posterior:
        """Return the mapped Gaussians with the moments of this guide's draws."""
        params = {
            k: v for k, v in self.params.items() if k.rpartition(".")[0] not in dict(self.sites)
        }
        for site, draws in self.sample_sites(jax.random.key(0), MOMENT_DRAW_COUNT).items():
            unconstrained = biject_to(self.supports[site]).inv(draws)
            params[f"{site}.loc"] = unconstrained.mean(0)
            params[f"{site}.scale"] = unconstrained.std(0) + 1e-6
        return Posterior(tuple((site, "mapped") for site, _ in self.sites), params, self.supports)

    def trace_guide(self, key: Array) -> dict[str, Any]:
        """Return the trace of one draw."""
        seeded = handlers.seed(handlers.substitute(self.function, self.params), key)
        return dict(handlers.trace(seeded).get_trace())

    @partial(jax.jit, static_argnums=2)
    def sample_sites(self, key: Array, num_draws: int) -> dict[str, Array]:
        def sample_once(draw_key: Array) -> dict[str, Array]:
            trace = self.trace_guide(draw_key)
            return {site: trace[site]["value"] for site, _ in self.sites}

        samples: dict[str, Array] = jax.lax.map(sample_once, jax.random.split(key, num_draws))
        return samples


def make_factor(site: str, family: str, **arguments: Any) -> Posterior:
    """Return a posterior over `site` alone, with the float32 `arguments` of `family`."""
    params = {f"{site}.{name}": np.asarray(value, np.float32) for name, value in arguments.items()}
    return Posterior(((site, family),), params)


def make_gamma_factor(site: str, concentration: Any, rate: Any) -> Posterior:
    """Return a Gamma posterior over `site` alone."""
    return make_factor(site, "gamma", concentration=concentration, rate=rate)
