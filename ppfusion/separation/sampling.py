"""Calibrated draws, by Gibbs sampling from the fitted means."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppfusion.compilation.programs import compile_program
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.coordinate_ascent import SolverConfig, enable_high_precision
from ppfusion.inference.factorization import Factors
from ppfusion.operators import flatten_grid
from ppfusion.priors import Prior
from ppfusion.separation.config import SamplingConfig
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table
from ppfusion.separation.updates import SweepData, VariationalState, run_sweep

CONFIG = SamplingConfig()


def sample_by_gibbs(
    table: Table, posterior: Posterior, means: Sites, count: int, seed: int
) -> Iterator[Sites]:
    """Yield `count` draws of the sites. The chain holds the noise and the hyperparameters fixed.

    Args:
        table: The data, with the fitted noise as known.
        posterior: Supplies the hyperparameters, and independent draws of the Gamma sites.
        means: The start of the chain.
        count: The number of draws.
        seed: Seeds the chain.
    """
    num_sources = len(means["sources"])
    solver = SeparationSolver(table, num_sources, SolverConfig(seed))
    factors = Factors(means["mixing"].T, flatten_grid(means["sources"]))
    state = solver.create_state(factors, rescale=False)

    def extract_hyper(prior: Prior, site: str, template: Any) -> Sites:
        return {
            name: np.resize(value, template[name].shape).astype(np.float32)
            for name, value in prior.extract_hyper(site, means | posterior.params).items()
        }

    state = state._replace(
        log_noise_precision=np.float32(0),
        source_hyper=extract_hyper(table.source_prior, "sources", state.source_hyper),
        mixing_hyper=extract_hyper(table.mixing_prior, "mixing", state.mixing_hyper),
    )
    rng = np.random.default_rng(seed)
    for sources, mixing, baseline in _run_chain(solver.data, state, count, seed):
        draw = means | posterior.sample_gamma_sites(rng)
        draw["mixing"] = mixing[:num_sources, : solver.num_channels].T
        sources = solver.layout.join_blocks(sources, num_sources)
        draw["sources"] = sources.reshape(means["sources"].shape)
        if "baseline" in means:
            draw["baseline"] = baseline.T
        yield draw


def _run_chain(
    data: SweepData, state: VariationalState, count: int, seed: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield `count` draws of the state's sources, mixing and baseline, after a batch of warmup."""
    batch_size = CONFIG.batch_value_count // state.sources.size
    batch_size = int(np.clip(batch_size, 1, CONFIG.max_batch_size))
    thinning = CONFIG.draw_cell_count // data.blocks.y.size
    thinning = int(np.clip(thinning, *CONFIG.thinning_limits))
    for start in range(-batch_size, count, batch_size):
        draw_indices = start + batch_size + np.arange(batch_size)
        with enable_high_precision():
            state, draws = _sample_batch(data, state, seed, draw_indices, thinning)
        if start >= 0:
            yield from islice(zip(*jax.device_get(draws)), count - start)


@compile_program()
def _sample_batch(
    data: SweepData, state: VariationalState, seed: int, draw_indices: np.ndarray, thinning: int
) -> tuple[VariationalState, tuple[Array, ...]]:
    """Return the last state, and for each index a draw `thinning` sweeps after the last."""
    rng_key = jax.random.key(seed)

    def sample_next(
        state: VariationalState, draw_index: Array
    ) -> tuple[VariationalState, tuple[Array, ...]]:
        def run_gibbs_sweep(index: Array, current: VariationalState) -> Any:
            sweep_key = jax.random.fold_in(rng_key, draw_index * thinning + index)
            return run_sweep(data, current, rng_key=sweep_key).state

        state = lax.fori_loop(0, thinning, run_gibbs_sweep, state)
        return state, (state.sources, state.mixing, state.baseline)

    return lax.scan(sample_next, state, jnp.asarray(draw_indices))
