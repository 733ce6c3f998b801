"""The predictive log density of a fixed random subset of cells, under a fit to the others."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float
from numpyro.primitives import Messenger
from scipy.special import logsumexp

from ppfusion.inference.tracing import find_observed_site, is_factor
from ppfusion.pipeline import suppress_fit_warnings
from ppfusion.results.fit import Fit
from ppfusion.results.pointwise import evaluate_draws, evaluate_predictions, trace_at_sites

# Small enough that the fit to the remaining cells resembles the fit to all.
HELD_OUT_FRACTION = 0.1
# A stock model's predictive density is averaged over this many calibrated draws.
DRAW_COUNT = 48


def select_held_out_cells(shape: tuple[int, ...]) -> Bool[np.ndarray, "*cell"]:
    """Return the same random cells for every model of data of that `shape`."""
    size = math.prod(shape)
    ranks = np.random.default_rng(0).permutation(size)
    return np.asarray(ranks.reshape(shape) < round(HELD_OUT_FRACTION * size))


class _MaskHeldOutCells(Messenger):  # type: ignore[misc]
    """Masks the held-out cells of one observed site, inside any `to_event`."""

    def __init__(self, site_name: str):
        super().__init__()
        self.site_name = site_name

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample" or message["name"] != self.site_name:
            return
        distribution = message["fn"]
        while isinstance(distribution, dist.Independent):
            distribution = distribution.base_dist
        shape = np.broadcast_shapes(np.shape(message["value"]), distribution.shape())
        batch_shape = shape[: len(shape) - distribution.event_dim]
        masked = distribution.expand(batch_shape).mask(~select_held_out_cells(batch_shape))
        message["fn"] = masked.to_event(message["fn"].event_dim - distribution.event_dim)


def _mask_program(program: Callable[..., None], site_name: str) -> Callable[..., None]:
    @wraps(program)
    def run_masked(*args: Any, **kwargs: Any) -> None:
        with _MaskHeldOutCells(site_name):
            program(*args, **kwargs)

    return run_masked


def compute_held_out_densities(
    fit_function: partial[Fit], y: Any, fit: Fit
) -> Float[np.ndarray, " cell"]:
    """Return the log predictive density of each held-out cell; 0 where the data are missing.

    A stock program masks the cells that are NaN. Any other receives `y` unchanged, and a NumPyro
    handler masks its observed site. The result is empty if its likelihood is a factor.

    Args:
        fit_function: `fit`, with a program and its options bound.
        y: The data.
        fit: The result of `fit_function(y)`.
    """
    problem = fit.problem
    if problem.program is fit.family.program:
        observed = fit.observed
        with suppress_fit_warnings():
            training = fit_function(observed.where(~select_held_out_cells(observed.shape))).part
        draws = [training.site_means | draw for draw in training.sample_sites(DRAW_COUNT, 0)]
        site = evaluate_predictions(training.problem, draws, problem.observations.values)
    else:
        observed_site = find_observed_site(trace_at_sites(problem, fit.params, fit.site_means))
        if is_factor(observed_site):
            return np.zeros(0)
        name = observed_site["name"]
        program = _mask_program(fit_function.args[0], name)
        with suppress_fit_warnings():
            training = fit_function.func(program, y, **fit_function.keywords)
        draws = list(training.sample_ensemble_sites())
        sites = evaluate_draws(problem, training.posterior.params, draws).observed_sites
        site = sites[name if len(sites) > 1 else "y"]
    log_densities = site.log_likelihood.values
    log_densities = log_densities[:, select_held_out_cells(log_densities.shape[1:])]
    return np.asarray(logsumexp(log_densities.astype(float), 0) - np.log(len(draws)))
