"""Posterior means under a guide, by Monte Carlo for the sites that have no closed form."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppfusion.custom.config import CONFIG
from ppfusion.guide import Posterior, ProgramGuide, Sites
from ppfusion.inference.elbo import Draws, Values, average_over_pair, constrain_sites, sample_pair
from ppfusion.inference.svi import SVIRunner

# Their means have no closed form, or are exact in any antithetic pair.
SAMPLED_FAMILIES = "mapped", "softplus", "normal"

type RunningMeans = tuple[Array, Values]
"""The number of pairs so far, and the means over them."""


def estimate_means(
    evaluate_sites: Callable[[Values, Array], Values],
    posterior: Posterior,
    value_count: int,
    runner: SVIRunner,
    data_sites: tuple[str, ...],
) -> Sites:
    """Return the mean of each result of `evaluate_sites(inputs, key)`, and of each latent site.

    Args:
        evaluate_sites: Runs the program on its latent and `numpyro.param` sites.
        posterior: The guide.
        value_count: The size of the program's trace, which sets the number of draws.
        runner: Samples the guide, and holds the compiled functions.
        data_sites: The sites that `evaluate_sites` predicts, which are the key of its compilation.
    """
    group_size = runner.group_size

    @jax.jit
    def evaluate_pair(params: Values, pair: Draws, index: Array) -> Values:
        key = jax.random.fold_in(jax.random.key(1), index)

        def evaluate_draw(draw: Draws) -> Values:
            results = evaluate_sites(params | constrain_sites(posterior, draw.values)[0], key)
            return {name: jnp.asarray(value, float) for name, value in results.items()}

        return average_over_pair(evaluate_draw, pair)

    def add_group(params: Values, draws: Draws, state: RunningMeans) -> RunningMeans:
        def add_pair(state: RunningMeans, pair: Draws) -> tuple[RunningMeans, None]:
            count, means = state
            results = evaluate_pair(params, pair, count)
            means = {k: v + (results[k] - v) / (count + 1) for k, v in means.items()}
            return (count + 1, means), None

        return lax.scan(add_pair, state, draws, group_size)[0]

    params = jax.device_put(posterior.params)
    if ("means", data_sites) not in runner.cache:
        pair = jax.eval_shape(sample_pair, posterior, jax.random.key(0))
        shapes = jax.eval_shape(evaluate_pair, params, pair, np.int32(0))
        runner.cache["means", data_sites] = jax.jit(add_group), shapes
    compiled, shapes = runner.cache["means", data_sites]
    state = np.int32(0), {name: np.zeros(item.shape, item.dtype) for name, item in shapes.items()}
    pair_count = int(np.clip(CONFIG.mean_value_count // value_count, *CONFIG.mean_pair_limits))
    for draws in runner.iterate_draws(params, jax.random.key(0), pair_count):
        state = jax.block_until_ready(compiled(params, draws, state))  # one group in memory
    means: Sites = jax.device_get(state[1])
    sampled_sites = [name for name, family in posterior.sites if family in SAMPLED_FAMILIES]
    if isinstance(posterior, ProgramGuide) or len(sampled_sites) == len(posterior.sites):
        return means
    return means | posterior.drop_sites(*sampled_sites).compute_means()
