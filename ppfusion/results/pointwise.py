"""Each cell's log likelihood and simulated value at each draw, in the data's layout and units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import xarray as xr
from jax import Array
from numpyro import handlers

from ppfusion.guide import Sites
from ppfusion.inference.forward import PROGRAM_LOCK
from ppfusion.inference.tracing import Trace, find_observed_site, is_factor, unwrap_distribution
from ppfusion.results.problem import Problem

# Draws are evaluated in batches of about this many cells, which bounds the device's memory.
BATCH_CELL_COUNT = 2**20


class ObservedSite(NamedTuple):
    """One observed site. The last two fields have the leading dimension `draw`."""

    observed: xr.DataArray
    log_likelihood: xr.DataArray
    """Zero where the data are missing. A multivariate site has no event axes here."""
    simulated: xr.DataArray | None
    """None for a factor, and for a distribution that cannot be sampled."""


class Evaluation(NamedTuple):
    """A program's densities at a sequence of draws."""

    observed_sites: dict[str, ObservedSite]
    """A program with a single observed site has it under the name `y`."""
    log_priors: dict[str, np.ndarray]
    """The total of each latent site and each factor that is not the likelihood, shape (draw,)."""


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def trace_at_sites(
    problem: Problem[Any, Any], params: Sites, sites: Any, key: Array | int = 0
) -> Trace:
    """Return the program's trace at `sites`. Latent sites that it lacks come from their prior."""

    def find_value(site: dict[str, Any]) -> Any:
        values = params if site["type"] == "param" else sites if _is_latent(site) else {}
        return jnp.asarray(values[site["name"]]) if site["name"] in values else None

    model = handlers.substitute(
        handlers.seed(problem.run_standardized_model, key), substitute_fn=find_value
    )
    with PROGRAM_LOCK:
        return dict(handlers.trace(model).get_trace())


def _list_likelihood_sites(trace: Trace) -> list[str]:
    """Return the observed sites or, if there are only factors, those."""
    observed = [site for site in trace.values() if site["type"] == "sample" and site["is_observed"]]
    return [site["name"] for site in [site for site in observed if not is_factor(site)] or observed]


def _compute_log_densities(site: dict[str, Any]) -> Array:
    """Return the log density of each independent entry of `site`."""
    distribution = site["fn"]
    while isinstance(distribution, dist.Independent):
        distribution = distribution.base_dist
    log_densities = jnp.asarray(distribution.log_prob(site["value"]))
    return log_densities if site["scale"] is None else log_densities * site["scale"]


def _simulate_site(site: dict[str, Any], key: Array) -> Array | None:
    if is_factor(site):
        return None
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    distribution = site["fn"].expand(shape[: len(shape) - site["fn"].event_dim])
    try:
        return jnp.asarray(distribution.sample(key))
    except NotImplementedError:
        return None


def evaluate_draws(
    problem: Problem[Any, Any], params: Sites, draws: Sequence[Sites], seed: int = 0
) -> Evaluation:
    """Run the program of `problem` at each of `draws`, with its `numpyro.param` at `params`."""
    key = jax.random.key(seed)
    trace = trace_at_sites(problem, params, draws[0], key)
    latent_names = [name for name, site in trace.items() if _is_latent(site) and name in draws[0]]
    likelihood_names = _list_likelihood_sites(trace)

    @jax.jit
    @jax.vmap
    def evaluate_batch(sites: dict[str, Array], index: Array) -> tuple[Any, Any]:
        trace_key, *keys = jax.random.split(
            jax.random.fold_in(key, index), 1 + len(likelihood_names)
        )
        current = trace_at_sites(problem, params, sites, trace_key)
        observed = {
            name: (_compute_log_densities(current[name]), _simulate_site(current[name], site_key))
            for name, site_key in zip(likelihood_names, keys)
        }
        log_priors = {
            name: _compute_log_densities(site).sum()
            for name, site in current.items()
            if site["type"] == "sample" and name not in likelihood_names
        }
        return observed, log_priors

    batch_size = int(np.clip(BATCH_CELL_COUNT // problem.observations.values.size, 1, len(draws)))
    batches = []
    for start in range(0, len(draws), batch_size):
        indices = np.minimum(np.arange(start, start + batch_size), len(draws) - 1)
        sites = {
            name: np.stack([draws[index][name] for index in indices.tolist()])
            for name in latent_names
        }
        batches.append(jax.device_get(evaluate_batch(sites, indices)))
    observed, log_priors = jax.tree.map(lambda *parts: np.concat(parts)[: len(draws)], *batches)

    main_name = find_observed_site(trace)["name"]
    observed_sites = {}
    for name, (log_likelihood, simulated) in observed.items():
        site, data = trace[name], problem.observations.values
        if name == main_name and not problem.observes_all_cells(draws[0]):
            labelled = evaluate_predictions(problem, draws, data, seed)
        elif name == main_name and np.size(site["value"]) == data.size:
            labelled = _label_data_site(problem, site, log_likelihood, simulated)
        else:
            labelled = _label_other_site(site, log_likelihood, simulated)
        observed_sites[name if len(observed) > 1 else "y"] = labelled
    return Evaluation(observed_sites, log_priors)


def _label_cells(problem: Problem[Any, Any], values: np.ndarray) -> xr.DataArray:
    """Return (draw, channel, *grid) `values` with the labels and the axis order of the data."""
    observations = problem.observations
    labelled = observations.to_dataset({"y": (("draw", *observations.dims), values)})["y"]
    added_dims = [dim for dim in observations.dims if dim not in observations.array.dims]
    return labelled.squeeze(added_dims).transpose("draw", *observations.array.dims)


def _label_data_site(
    problem: Problem[Any, Any],
    site: dict[str, Any],
    log_likelihood: np.ndarray,
    simulated: np.ndarray | None,
) -> ObservedSite:
    """Return the site whose value is the standardized observations, in their own units."""
    observations = problem.observations
    data, array = observations.values, observations.array
    scales = np.reshape(problem.channel_scales, (-1, *[1] * (data.ndim - 1)))
    is_observed = ~np.isnan(data)
    predictions = None
    if simulated is not None:
        offsets = np.ma.masked_invalid(data - np.reshape(site["value"], data.shape) * scales)
        row_offsets = np.ma.median(offsets, -1, keepdims=True).filled(np.ma.median(offsets))
        values = simulated.reshape(-1, *data.shape)
        if values.dtype.kind == "f":
            values = (values * scales + row_offsets).astype(observations.dtype)
        predictions = _label_cells(problem, values)
    if log_likelihood[0].size != data.size:
        batch_dims = array.dims[: log_likelihood.ndim - 1]
        if log_likelihood.shape[1:] != array.shape[: len(batch_dims)]:
            return _label_other_site(site, log_likelihood, simulated)
        labelled = observations.to_dataset({"y": (("draw", *batch_dims), log_likelihood)})["y"]
        return ObservedSite(array, labelled, predictions)
    log_jacobians = -np.log(scales) * is_observed
    # A clipped cell has a probability, and so no Jacobian.
    log_jacobians += (problem.log_jacobian - log_jacobians.sum()) * is_observed / is_observed.sum()
    log_likelihood = log_likelihood.reshape(-1, *data.shape) + log_jacobians.astype(np.float32)
    log_likelihood[:, ~is_observed] = 0
    return ObservedSite(array, _label_cells(problem, log_likelihood), predictions)


def _label_other_site(
    site: dict[str, Any], log_likelihood: np.ndarray, simulated: np.ndarray | None
) -> ObservedSite:
    """Return a site that is not the labelled data. Its plates name its axes."""
    value = np.zeros(log_likelihood.shape[1:]) if is_factor(site) else np.asarray(site["value"])
    shape = value.shape if simulated is None else simulated.shape[1:]
    dims = [f"{site['name']}_{axis}" for axis in range(len(shape))]
    batch_axis_count = len(shape) if is_factor(site) else len(shape) - site["fn"].event_dim
    for frame in site["cond_indep_stack"]:
        if -frame.dim <= batch_axis_count:
            dims[batch_axis_count + frame.dim] = frame.name
    return ObservedSite(
        xr.DataArray(np.broadcast_to(value, shape), dims=dims),
        xr.DataArray(log_likelihood, dims=("draw", *dims[: log_likelihood.ndim - 1])),
        None if simulated is None else xr.DataArray(simulated, dims=("draw", *dims)),
    )


def evaluate_predictions(
    problem: Problem[Any, Any], draws: Sequence[Sites], data: np.ndarray, seed: int = 0
) -> ObservedSite:
    """Return the site of (channel, *grid) `data` from each draw's prediction and noise level.

    This serves a program that saw only a part or a function of `data`.
    """
    rng = np.random.default_rng(seed)
    log_likelihood, simulated = np.empty((2, len(draws), *data.shape), problem.observations.dtype)
    for index, draw in enumerate(draws):
        prediction = problem.predict(draw)
        outputs = problem.label_outputs(problem.compute_outputs(draw, draw))
        sd = np.broadcast_to(problem.compute_residual_sd(draw, outputs), data.shape)
        log_likelihood[index] = problem.noise_model.compute_log_density(data, prediction, sd)
        simulated[index] = prediction + sd * rng.standard_normal(data.shape)
    log_likelihood[np.isnan(log_likelihood)] = 0
    labelled = _label_cells(problem, log_likelihood), _label_cells(problem, simulated)
    return ObservedSite(problem.observations.array, *labelled)


def sample_prior(
    problem: Problem[Any, Any], params: Sites, means: Sites, count: int, seed: int
) -> list[Sites]:
    """Return `count` draws of the latent sites from their prior. An improper site keeps `means`."""
    trace = trace_at_sites(problem, params, means, jax.random.key(seed))
    improper = {
        name: site["value"]
        for name, site in trace.items()
        if _is_latent(site) and isinstance(unwrap_distribution(site["fn"]), dist.ImproperUniform)
    }

    def sample_once(key: Array) -> dict[str, Array]:
        draw = trace_at_sites(problem, params, improper, key)
        return {name: site["value"] for name, site in draw.items() if _is_latent(site)}

    keys = jax.random.split(jax.random.key(seed), count)
    draws = jax.device_get(jax.jit(lambda keys: jax.lax.map(sample_once, keys))(keys))
    return [{name: values[index] for name, values in draws.items()} for index in range(count)]
