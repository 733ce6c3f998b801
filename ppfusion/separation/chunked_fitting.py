"""Continues the fit of a sample on all of the chunked data, by passes over their blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float

from ppfusion.choices import Choice
from ppfusion.chunked.blocks import BlockSet, Sums
from ppfusion.chunked.passes import replace_solution, run_passes
from ppfusion.guide import Posterior
from ppfusion.inference.coordinate_ascent import (
    SweepResult,
    enable_high_precision,
)
from ppfusion.inference.solution import Solution
from ppfusion.joint_priors import Abundance, JointPrior
from ppfusion.noise import InstrumentNoise
from ppfusion.noise.precision import noise_prior
from ppfusion.pipeline import tabulate_evidence
from ppfusion.results.fit import Fit
from ppfusion.separation.api import separate
from ppfusion.separation.block_updates import (
    CONFIG,
    BlockFit,
    drop_pixels,
    extract_instrument,
    extract_pixel_sums,
    fit_block,
    sum_block,
    sum_scene_terms,
)
from ppfusion.separation.config import LIMITS
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.updates import VariationalState, update_instrument


class FullFit(NamedTuple):
    """A fit whose instrument and ELBO are those of all blocks."""

    fit: Fit
    sums: Sums


def fit_all_blocks(sample: xr.DataArray, blocks: BlockSet, options: dict[str, Any]) -> Fit:
    """Return the fit of `sample` under the instrument and the count that suit all `blocks`."""
    if options.get("prior") == "smooth":
        raise ValueError('prior="smooth" couples all bins, so it does not apply to chunked data.')
    start = _fit_sample(sample, options)
    if start.method != "ensemble" or not start.num_sources:
        return start
    if isinstance(start.problem.options.prior, Abundance):
        return _sum_scene_bound(start, blocks)
    if isinstance(start.problem.options.prior, JointPrior):
        return start
    max_count = min(options.get("max_sources") or LIMITS.default_max_sources, len(sample))
    if options.get("num_sources") is not None or options.get("known_mixing") is not None:
        max_count = 0
    best = _run_passes(start, blocks, max_count)
    elbos = {start.num_sources: best.fit.elbo}
    while max_count:
        for count, pixels in _propose_counts(best, blocks, max_count, elbos):
            model_error = best.fit.problem.options.model_error
            trial = _fit_sample(
                pixels, options | {"num_sources": count, "model_error": model_error}
            )
            if isinstance(trial.problem.options.prior, JointPrior):
                continue
            candidate = _run_passes(trial, blocks, max_count)
            elbos[count] = candidate.fit.elbo
            if candidate.fit.elbo > best.fit.elbo:
                best = candidate
                break
        else:
            break
    return best.fit if len(elbos) == 1 else _record_count(best.fit, start, elbos)


def _fit_sample(sample: xr.DataArray, options: dict[str, Any]) -> Fit:
    """Fit the sample without a noise level for each pixel, which other pixels would lack."""
    fit = separate(sample, **options)
    model = fit.problem.noise_model
    if isinstance(model, InstrumentNoise) and model.varies_by_bin:
        noise = "+".join(term for term in model.terms if term != "bin") or "gaussian"
        return _fit_sample(sample, options | {"noise": noise})
    return fit


def _sum_scene_bound(start: Fit, blocks: BlockSet) -> Fit:
    """Return the abundance fit of a sample, with the ELBO of all `blocks` under its spectra."""
    terms = blocks.sum_blocks(sum_scene_terms, start, start.site_means)
    if "noise_precision" in start.site_means:
        # The rate of its prior is proportional to the number of cells.
        added_count = blocks.y.size - start.problem.y.size
        _, added_rate = noise_prior(added_count, start.problem.options.model_error)
        term = float(start.history["terms"].sel(term="noise_precision"))
        terms["noise_precision"] = term - added_rate * float(start.site_means["noise_precision"])
    solution = Solution(Posterior((), {}), {}, terms, np.zeros(1), True, np.zeros(0))
    fit = replace_solution(start, solution, blocks.y.size / start.problem.y.size)
    return replace(fit, converged=start.converged)


_update_instrument = jax.jit(update_instrument)


def _run_passes(start: Fit, blocks: BlockSet, max_count: int) -> FullFit:
    """Alternate between the blocks' sources and the instrument, until the ELBO converges."""
    problem, shrunk = start.problem, drop_pixels(start)
    stub, shared = cast(SeparationProblem, shrunk.problem), shrunk.site_means
    seeks_source = start.num_sources < max_count and not problem.options.model_error
    seeks_source &= len(problem.y) <= CONFIG.max_gram_channel_count

    def fit_sample(instrument: VariationalState) -> BlockFit:
        return fit_block(problem.observations.values, stub, shared, instrument)

    def update_from_sums(sample: BlockFit, instrument: VariationalState, sums: Sums) -> SweepResult:
        data = replace(
            sample.solver.data,
            num_cells=np.float64(blocks.y.size),
            num_observed=np.float64(sums["observed_count"]),
            extra_squared_error=np.float64(sums.get("extra_squared_error", 0)),
        )
        state = instrument._replace(sources=sample.state.sources)
        pixels = sample.pixels._replace(sums=extract_pixel_sums(sums))
        with enable_high_precision():
            sweep: SweepResult = jax.device_get(_update_instrument(data, state, pixels))
        sweep.terms["likelihood"] = sweep.terms["likelihood"] + sums["likelihood_gain"]
        return sweep

    def run_pass(instrument: VariationalState) -> SweepResult:
        sums = blocks.sum_blocks(sum_block, stub, shared, instrument, seeks_source)
        state, terms, _ = update_from_sums(sample, instrument, sums)
        return SweepResult(state._replace(sources=None), terms, (instrument, sums))

    # The update reads only the shapes of the sample's factors, which are refitted once at the end.
    sample = fit_sample(extract_instrument(start))
    tolerance = CONFIG.pass_tolerance * blocks.y.size
    result = run_passes(run_pass, extract_instrument(start), tolerance)
    instrument, sums = result.last_sweep.factors
    sample = fit_sample(instrument)
    sweep = update_from_sums(sample, instrument, sums)
    order = np.arange(start.num_sources)
    if problem.options.known_mixing is None:
        energy = sums["gram"][order, order].mean(-1) * (instrument.mixing**2).sum(1)
        order = np.argsort(-energy, kind="stable")
    result = result._replace(last_sweep=sweep)
    solution = sample.solver.build_solution(result, problem.y.shape[1:], order)
    return FullFit(_replace_solution(start, solution, sweep, blocks.y.size), sums)


def _replace_solution(start: Fit, solution: Solution, sweep: SweepResult, cell_count: int) -> Fit:
    """Return `start` with the factors of `solution`, whose terms are in the data's units."""
    problem = start.problem
    posterior, means, terms = solution.posterior, dict(solution.means), dict(solution.terms)
    if not problem.noise_model.learns_precision:
        posterior = posterior.drop_sites("noise_precision")
        del means["noise_precision"], terms["noise_precision"]
    solution = solution.replace_terms(posterior, means, terms)
    floor_rate = cell_count * problem.options.model_error**2 / 2
    noise_fraction = float(np.sqrt(1 - floor_rate / sweep.factors.noise_precision[1]))
    preprocessing = replace(problem.preprocessing, noise_fraction=noise_fraction)
    fit = replace_solution(start, solution, cell_count / problem.y.size)
    return replace(fit, problem=replace(problem, preprocessing=preprocessing))


def _propose_counts(
    best: FullFit, blocks: BlockSet, max_count: int, tried: dict[int, float]
) -> Iterator[tuple[int, xr.DataArray]]:
    """Yield each neighbouring count that might win on all data, with a sample to start it from."""
    fit, sums = best
    count, pixel_count = fit.num_sources, blocks.y[0].size
    if count < max_count and count + 1 not in tried and "residual_gram" in sums:
        direction = _find_residual_direction(sums["residual_gram"], pixel_count)
        if direction is not None:
            yield count + 1, blocks.sample_pixels(direction)
    mixing = fit.site_means["mixing"].astype(float)
    gram = sums["gram"][:count, :count].mean(-1)
    precision = float(np.mean(fit.site_means.get("noise_precision", 1)))
    weakest_gain = precision * np.linalg.eigvals(mixing.T @ mixing @ gram).real.min() / 2
    is_marginal = weakest_gain < CONFIG.deletion_gain_ratio * sums["source_kl"].mean()
    if count > 1 and count - 1 not in tried and is_marginal:
        yield count - 1, fit.observed


def _find_residual_direction(
    gram: Float[np.ndarray, "channel channel"], pixel_count: int
) -> Float[np.ndarray, " channel"] | None:
    """Return the residuals' first principal axis, if a source along it could raise the ELBO."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    excess = eigenvalues[-1] / np.median(eigenvalues[len(gram) // 2 :])
    excess = max(excess - (1 + np.sqrt(len(gram) / pixel_count)) ** 2, 0)
    gain = pixel_count * (excess - np.log1p(excess)) / 2
    return eigenvectors[:, -1] if gain > len(gram) * np.log(pixel_count) / 2 else None


def _record_count(fit: Fit, start: Fit, elbos: dict[int, float]) -> Fit:
    """Return `fit` with the evidence of all the data for its count, in place of the sample's."""
    count, history = fit.num_sources, fit.history.drop_dims("num_sources", errors="ignore")
    messages = fit.warnings
    if count != start.num_sources:
        history = history.drop_dims(["count", "component"])
        stale = {check.message for check in fit.diagnose() if check.name == "Count"}
        messages = tuple(message for message in messages if message not in stale)
    runner_up = max(elbos.keys() - {count}, key=elbos.__getitem__)
    choice = Choice(
        "count", str(count), str(runner_up), elbos[count] - elbos[runner_up], "num_sources"
    )
    return replace(
        fit,
        history=history.assign(evidence=tabulate_evidence("num_sources", elbos, count)),
        choices=(choice, *(other for other in fit.choices if other.subject != "count")),
        warnings=messages,
    )
