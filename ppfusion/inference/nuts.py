"""NumPyro's NUTS, initialised from the guide, and the unconstrained space that it samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import ParamInfo, log_density

from ppfusion.guide import Posterior

# The guide's standard deviations only precondition the sampler, so a few draws are enough.
SCALE_DRAW_COUNT = 32
# Marks the entries of a chain that are the sampler's statistics, apart from `diverging`.
STATISTIC_PREFIX = "nuts."


class NUTSConfig(NamedTuple):
    """The settings of a NUTS run. The fields are those of NumPyro's `MCMC` and `NUTS`."""

    num_chains: int = 4
    """The least number that R-hat is recommended for."""
    num_warmup: int = 500
    """Half of the usual number, since chains start from the guide and are scaled by it."""
    num_samples: int = 500
    """For each chain."""
    max_tree_depth: int = 8
    """Chains are vectorised, so the deepest tree sets the cost of every draw."""
    target_accept_prob: float = 0.8
    dense_mass: bool = False
    thinning: int = 1
    step_size: float = 0.1
    """The initial one, in standard deviations of the guide."""
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    chain_method: str = "vectorized"
    progress_bar: bool = False


class UnconstrainedSpace:
    """A program's latent sites as one unconstrained vector, standardised by the guide.

    Args:
        model: The program, bound to its data.
        posterior: The guide. Its point estimates are substituted into `model`.
        key: The random key for draws from the guide.
        position_count: The number of draws to keep as `initial_positions`.
    """

    def __init__(
        self, model: Callable[[], None], posterior: Posterior, key: Array, position_count: int
    ):
        self.model = handlers.substitute(model, jax.device_put(posterior.params))
        draws = posterior.sample_sites(key, max(position_count, SCALE_DRAW_COUNT))
        first_draw = jax.tree.map(lambda values: values[0], draws)
        supports = jax.jit(self._trace_supports)(first_draw)
        self.transforms = {name: biject_to(support) for name, support in supports.items()}

        def unconstrain_sites(sites: dict[str, Array]) -> dict[str, Array]:
            return {
                name: jnp.clip(transform.inv(sites[name]), -1e30, 1e30)
                for name, transform in self.transforms.items()
            }

        template = jax.tree.map(jnp.zeros_like, jax.eval_shape(unconstrain_sites, first_draw))
        self.unravel = ravel_pytree(template)[1]
        vectors = jax.jit(jax.vmap(lambda sites: ravel_pytree(unconstrain_sites(sites))[0]))(draws)
        self.centre = np.median(vectors, 0)
        self.scale = np.std(vectors, 0) + 1e-12
        self.initial_positions = (vectors[:position_count] - self.centre) / self.scale

    def _trace_supports(self, sites: dict[str, Array]) -> dict[str, Any]:
        trace = handlers.trace(handlers.substitute(self.model, sites)).get_trace()
        return {name: trace[name]["fn"].support for name in sites}

    def unconstrain_sites(self, sites: dict[str, Array]) -> Float[Array, " latent"]:
        """Invert `constrain_sites`."""
        values = {name: transform.inv(sites[name]) for name, transform in self.transforms.items()}
        return jnp.asarray((ravel_pytree(values)[0] - self.centre) / self.scale)

    def constrain_sites(self, position: Float[Array, " latent"]) -> dict[str, Array]:
        """Return the value of each site at `position`."""
        unconstrained = self.unravel(self.centre + self.scale * position)
        return {name: self.transforms[name](value) for name, value in unconstrained.items()}

    def log_density(self, program: Callable[[], None], position: Float[Array, " latent"]) -> Array:
        """Return the log density of `program` at `position`, up to the Jacobian of `scale`."""
        unconstrained = self.unravel(self.centre + self.scale * position)
        sites = self.constrain_sites(position)
        log_jacobian = sum(
            transform.log_abs_det_jacobian(unconstrained[name], sites[name]).sum()
            for name, transform in self.transforms.items()
        )
        return jnp.asarray(log_density(program, (), {}, sites)[0] + log_jacobian)


def run_nuts(
    model: Callable[[], None], posterior: Posterior, seed: int, config: NUTSConfig
) -> dict[str, np.ndarray]:
    """Sample the posterior of `model`, with the point estimates of `posterior` fixed.

    Args:
        model: The program, bound to its data.
        posterior: The guide, which initialises and scales the chains.
        seed: The random seed.
        config: The number and length of the chains.

    Returns:
        Each latent site, shape (chain, draw, *site), and the statistics, shape (chain, draw):
        `diverging`, and the others under ArviZ's names after `STATISTIC_PREFIX`.
    """
    initial_key, key = jax.random.split(jax.random.key(seed))
    space = UnconstrainedSpace(model, posterior, initial_key, config.num_chains)

    def compute_potential(position: Float[Array, " latent"]) -> Array:
        return -space.log_density(space.model, position)

    kernel = NUTS(
        potential_fn=compute_potential,
        step_size=config.step_size,
        adapt_step_size=config.adapt_step_size,
        adapt_mass_matrix=config.adapt_mass_matrix,
        dense_mass=config.dense_mass,
        target_accept_prob=config.target_accept_prob,
        max_tree_depth=config.max_tree_depth,
    )
    mcmc = MCMC(
        kernel,
        num_warmup=config.num_warmup,
        num_samples=config.num_samples,
        num_chains=config.num_chains,
        thinning=config.thinning,
        chain_method=config.chain_method,
        progress_bar=config.progress_bar,
    )
    positions, evaluate = space.initial_positions, jax.vmap(jax.value_and_grad(compute_potential))
    # Without these values, NumPyro would compile each operation of the gradient separately.
    start = ParamInfo(positions, *jax.jit(evaluate)(positions))
    mcmc.run(
        key,
        init_params=start if config.num_chains > 1 else jax.tree.map(lambda x: x[0], start),
        extra_fields=("energy", "num_steps", "accept_prob", "adapt_state.step_size"),
    )
    samples = mcmc.get_samples(group_by_chain=True)
    sites = jax.jit(jax.vmap(jax.vmap(space.constrain_sites)))(samples)
    fields = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    tree_depth = np.log2(np.maximum(fields["num_steps"], 1)).astype(np.int32) + 1
    statistics = {
        "energy": fields["energy"],
        "n_steps": fields["num_steps"],
        "tree_depth": tree_depth,
        "reached_max_tree_depth": tree_depth >= config.max_tree_depth,
        "acceptance_rate": fields["accept_prob"],
        "step_size": fields["adapt_state.step_size"],
    }
    prefixed = {STATISTIC_PREFIX + name: values for name, values in statistics.items()}
    return {**jax.device_get(sites), **prefixed, "diverging": fields["diverging"]}
