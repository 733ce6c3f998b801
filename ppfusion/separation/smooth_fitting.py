"""The fit under the smooth prior, and the choice between it and the sparse fit."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from ppfusion.choices import Choice
from ppfusion.compilation.programs import compile_program
from ppfusion.distributions.proportions import ScaledProportions
from ppfusion.guide import Posterior, make_factor
from ppfusion.inference.solution import Solution
from ppfusion.joint_priors import Proportions
from ppfusion.operators import flatten_grid
from ppfusion.separation.conditional import ConditionalData, replace_factors, sum_factor_terms
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.rotation.config import SmoothConfig
from ppfusion.separation.rotation.sampler import RotationDraws, sample_rotations
from ppfusion.separation.rotation.subspace import Subspace, fit_subspace

CONFIG = SmoothConfig()
DETERMINED_SOURCES = "data that determine every source; lower num_sources"


def select_source_prior(
    problem: SeparationProblem, solution: Solution, seed: int, is_forced: bool = False
) -> tuple[SeparationProblem, Solution, tuple[Choice, ...]]:
    """Return the sparse fit or the smooth one, whichever has the higher ELBO.

    Args:
        problem: A program with the sparse prior, and without constraints.
        solution: Its fit. The noise and the baseline are kept.
        seed: Seeds the sampler.
        is_forced: Whether to return the smooth fit in any case.

    Raises:
        ValueError: `is_forced` is set, and the smooth prior does not apply.
    """

    def keep_sparse_fit(requirement: str) -> tuple[SeparationProblem, Solution, tuple[Choice, ...]]:
        if is_forced:
            raise ValueError(f'prior="smooth" needs {requirement}.')
        return problem, solution, ()

    if requirement := _find_unmet_requirement(solution):
        return keep_sparse_fit(requirement)
    grid = problem.observations.values.shape[1:]
    # Zeros do not settle an image's rotation: one dye may lie beneath all the others.
    if not is_forced and len(grid) == 1 and has_selective_regions(solution.means["sources"]):
        return problem, solution, (_describe_choice(None),)

    data = ConditionalData.from_means(problem, solution.means)
    subspace = fit_subspace(data.y, data.weights, solution.means["mixing"].astype(float), grid)
    if not subspace.is_determined:
        return keep_sparse_fit(DETERMINED_SOURCES)
    # The condition on the process only lowers this, so the sampler need not run for a loss.
    gain = -subspace.compute_kl_divergence() - sum_factor_terms(solution, "sources")
    if gain < 0 and not is_forced:
        return problem, solution, (_describe_choice(gain),)
    if gain < CONFIG.min_boundary_cost * subspace.count_boundary_values() and not is_forced:
        return problem, solution, (_describe_choice(None),)

    smooth_problem, smooth_solution = _fit_rotation(problem, solution, data, subspace, seed)
    gain = sum(smooth_solution.terms.values()) - sum(solution.terms.values())
    if is_forced:
        return smooth_problem, smooth_solution, ()
    if gain > 0:
        problem, solution = smooth_problem, smooth_solution
    return problem, solution, (_describe_choice(gain),)


def _describe_choice(gain: float | None) -> Choice:
    names = ("smooth", "sparse") if gain is not None and gain > 0 else ("sparse", "smooth")
    return Choice("prior on the sources", *names, None if gain is None else abs(gain), "prior")


def _find_unmet_requirement(solution: Solution) -> str | None:
    """Return what the smooth prior needs and this fit lacks, if anything."""
    mixing, sources = solution.means["mixing"], flatten_grid(solution.means["sources"])
    (channel_count, count), pixel_count = mixing.shape, sources.shape[1]
    if count < 2:
        return "at least 2 sources"
    if pixel_count > CONFIG.max_pixel_count or channel_count * pixel_count > CONFIG.max_cell_count:
        return (
            f"at most {CONFIG.max_pixel_count} bins in a source and {CONFIG.max_cell_count} cells"
        )
    if channel_count < count or pixel_count < 4 * count:
        return "a channel and 4 bins for each source"
    if sources.min() < 0 or mixing.min() < 0:
        return "non-negative sources and weights"
    if min(solution.source_kl) < CONFIG.min_source_kl:
        return DETERMINED_SOURCES
    return None


def has_selective_regions(sources: Float[np.ndarray, "source pixel"]) -> bool:
    """Return whether every source is sparse, and the others are mostly absent where one is not."""
    is_absent = sources < CONFIG.zero_level * sources.max(1, keepdims=True)
    selectivity = is_absent[:, ~is_absent.all(0)].mean() / (1 - 1 / len(sources))
    is_sparse = is_absent.mean(1).min() > CONFIG.min_absent_fraction
    return bool(is_sparse and selectivity > CONFIG.min_selectivity)


def _fit_rotation(
    problem: SeparationProblem,
    solution: Solution,
    data: ConditionalData,
    subspace: Subspace,
    seed: int,
) -> tuple[SeparationProblem, Solution]:
    """Return the smooth program, with a guide at the posterior mean of the sources."""
    prior = subspace.build_prior()
    originals = subspace.find_replicates()
    channels = np.unique(originals or range(len(subspace.mixing)))
    distinct = replace(
        subspace,
        mixing=subspace.mixing[channels],
        mixing_covariance=subspace.mixing_covariance[channels],
    )
    unmixing, draws = average_rotations(distinct, sample_rotations(distinct, prior, seed))
    subspace = subspace.rotate_factors(unmixing)
    shape = solution.means["sources"].shape
    mixing, mixing_guide = _fit_nonnegative_mixing(subspace)
    posterior = (
        make_factor(
            "sources",
            "cosine",
            loc=subspace.coefficients.reshape(shape),
            scale=np.sqrt(subspace.coefficient_variance).reshape(shape),
            factor=subspace.factor,
        )
        | mixing_guide
        | make_factor(
            "mixing_hyper", "normal", loc=draws.hyper.mean(0), scale=draws.hyper.std(0) / 2
        )
    )
    terms, (mixing_mean, mixing_variance) = jax.device_get(
        _sample_prior_terms(posterior, prior("sources", shape), jax.random.key(seed), originals)
    )
    error_change = data.compute_expected_error(
        mixing_mean,
        mixing_variance,
        subspace.sources,
        subspace.coefficient_variance.mean(1, keepdims=True),
        subspace.factor,
    ) - data.compute_solution_error(solution)
    means = {
        "sources": np.maximum(subspace.sources, 0).reshape(shape),
        "mixing": mixing,
        "mixing_hyper": draws.hyper.mean(0),
    }
    mean_terms = {name: float(values.mean()) for name, values in terms.items()}
    solution = replace_factors(solution, posterior, means, mean_terms, error_change)._replace(
        source_kl=_divide_kl(subspace, -mean_terms["sources"]),
        error=float(np.std(sum(terms.values())) / CONFIG.bound_draw_count**0.5),
    )
    return replace(
        problem,
        options=replace(problem.options, prior=prior, mixing_prior=Proportions(originals)),
        preprocessing=replace(problem.preprocessing, rotations=np.float32(draws.rotations)),
    ), solution


def _fit_nonnegative_mixing(
    subspace: Subspace,
) -> tuple[Float[np.ndarray, "channel source"], Posterior]:
    """Return the most probable non-negative weights, and a guide of their conditionals."""
    # The spread of the weights stands in for their prior in a channel that is missing.
    prior_precision = np.diag(1e-2 / (subspace.mixing.var(0) + 1e-12))
    precisions = np.linalg.inv(subspace.mixing_covariance) + prior_precision
    roots = np.linalg.cholesky(precisions).mT
    mixing = subspace.mixing.copy()
    for channel in np.flatnonzero(mixing.min(1) < 0):
        mixing[channel] = scipy.optimize.nnls(roots[channel], roots[channel] @ mixing[channel])[0]
    diagonal = np.einsum("ckk->ck", precisions)
    loc = mixing + np.matvec(precisions, subspace.mixing - mixing) / diagonal
    return mixing, make_factor("mixing", "rectified", loc=loc, scale=diagonal**-0.5)


def _divide_kl(subspace: Subspace, total: float) -> Float[np.ndarray, " source"]:
    """Return `total` divided in proportion to each source's log signal-to-noise ratio."""
    noise_variance = subspace.factor**2 @ subspace.coefficient_variance.mean(1)
    information = np.log1p(np.mean(subspace.sources**2, 1) / noise_variance)
    return np.asarray(total * information / information.sum())


def average_rotations(
    subspace: Subspace, draws: RotationDraws
) -> tuple[Float[np.ndarray, "source source"], RotationDraws]:
    """Return the unmixing matrix of the mean sources, strongest first, and draws relative to it.

    The weights that go with the mean sources are their least-squares ones, since the product of
    two posterior means would not reproduce the data.
    """
    metric = subspace.sources @ subspace.sources.T
    rows = np.linalg.inv(draws.rotations)
    rows /= np.sqrt(np.einsum("dkl,lm,dkm->dk", rows, metric, rows))[..., None]
    # The labels are arbitrary, so each draw is matched to one draw, and then to the mean.
    unmixing, draw_indices = rows[-1], np.arange(len(rows))[:, None]
    for _ in range(2):
        similarities = unmixing @ metric @ rows.mT
        orders = np.array([scipy.optimize.linear_sum_assignment(-s)[1] for s in similarities])
        unmixing = rows[draw_indices, orders].mean(0)
    unmixing = _average_feasible(subspace, rows[draw_indices, orders], metric)
    rotations = draws.rotations.mT[draw_indices, orders].mT
    hyper = np.column_stack([draws.hyper[draw_indices, orders], draws.hyper[:, -1]])

    # These scales keep each channel's total weight at its posterior mean.
    scales = unmixing @ rotations.sum(2).mean(0)
    unmixing = unmixing / np.maximum(scales, 1e-3 * scales.max())[:, None]
    energy = np.einsum("kl,lm,km->k", unmixing, metric, unmixing)
    energy *= ((subspace.mixing @ np.linalg.inv(unmixing)) ** 2).sum(0)
    order = np.argsort(-energy)
    unmixing = unmixing[order]
    return unmixing, RotationDraws(unmixing @ rotations[..., order], hyper[:, [*order, -1]])


def _average_feasible(
    subspace: Subspace, rows: Float[np.ndarray, "draw source source"], metric: np.ndarray
) -> Float[np.ndarray, "source source"]:
    """Return the mean of the unmixing matrices `rows`, or of the central ones if they differ much.

    The rotations with non-negative weights are not a convex set, so their mean can lie outside it.
    """
    covariance = np.median(subspace.mixing_covariance, 0)

    def compute_negativity(unmixing: np.ndarray) -> float:
        rotation = np.linalg.inv(unmixing)
        variances = np.diag(rotation.T @ covariance @ rotation)
        return float(np.sum(np.minimum(subspace.mixing @ rotation, 0) ** 2 / variances))

    limit = 2 * max(map(compute_negativity, rows[:: len(rows) // 16])) + CONFIG.negativity_margin
    while len(rows) > 1 and compute_negativity(rows.mean(0)) > limit:
        deviations = rows - rows.mean(0)
        distances = np.einsum("dkl,lm,dkm->d", deviations, metric, deviations)
        rows = rows[np.argsort(distances)[: 3 * len(rows) // 4]]
    return np.asarray(rows.mean(0))


@compile_program("originals")
def _sample_prior_terms(
    posterior: Posterior, source_prior: Any, rng_key: Array, originals: tuple[int, ...]
) -> tuple[dict[str, Array], tuple[Array, Array]]:
    """Return draws of log p - log q for each site, and the mean and variance of `mixing`."""
    guides = posterior.build_distributions()
    channel_count, count = guides["mixing"].shape()

    def sample_terms(draw_key: Array) -> dict[str, Array]:
        source_key, mixing_key, hyper_key = jax.random.split(draw_key, 3)
        hyper = guides["mixing_hyper"].sample(hyper_key)
        sites = {
            "sources": guides["sources"].sample(source_key),
            "mixing": guides["mixing"].sample_without_gradient(mixing_key, (channel_count, count)),
            "mixing_hyper": hyper,
        }
        priors = {
            "sources": source_prior,
            "mixing": ScaledProportions(
                channel_count, Proportions.compute_concentration(hyper), hyper[-1], originals
            ),
            "mixing_hyper": Proportions.build_hyper_distribution(count),
        }
        return {
            name: priors[name].log_prob(value) - guides[name].log_prob(value).sum()
            for name, value in sites.items()
        }

    terms = jax.lax.map(sample_terms, jax.random.split(rng_key, CONFIG.bound_draw_count))
    return terms, (guides["mixing"].mean, guides["mixing"].variance)
