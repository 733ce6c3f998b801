"""Annealed importance sampling (Neal 2001), from the guide to the posterior.

The path is cut into segments. A short pilot run measures how much variance each segment adds to the
log weights, and the main run divides its steps among the segments so as to minimize the total.

A path from the guide misses distant modes, such as a kernel's shifts. A small problem is therefore
also annealed from its prior, which covers every mode but is a far longer path.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int
from numpyro import handlers
from numpyro.infer.util import compute_log_probs
from numpyro.primitives import Messenger
from scipy.special import logsumexp, softmax

from ppfusion.guide import Posterior, Sites
from ppfusion.inference.nuts import UnconstrainedSpace
from ppfusion.inference.symmetry import Symmetries, estimate_log_multiplicity, find_symmetries


@dataclass(frozen=True)
class AnnealingConfig:
    """Tuned values of annealed importance sampling."""

    num_particles: int = 16
    """Enough for a bootstrap error; more temperatures reduce the bias more than more particles."""
    num_leapfrog_steps: int = 4
    """Trajectories are short, since the target changes after each one."""
    small_parameter_count: int = 400
    """A guide with fewer parameters is cheap, and its posterior is the least Gaussian."""
    small_problem_factor: int = 2
    """Multiplies the particles and the leapfrog steps of such a problem."""
    target_error: float = 0.2
    """In nats. Above it, such a problem is run again with more temperatures."""
    rerun_factor: int = 4
    """Multiplies the temperatures of that run, which about halves its error."""
    initial_step_size: float = 0.1
    """In standard deviations of the guide, small enough for the first proposals to be accepted."""
    target_acceptance: float = 0.7
    """Near the optimal acceptance rate of Hamiltonian Monte Carlo."""
    adaptation_rate: float = 0.1
    """Low, since each update of the step size sees only `num_particles` proposals."""
    num_bootstrap_samples: int = 200
    """Gives the standard error to about 5%."""
    segment_count: int = 100
    """Each is one compiled call, short enough for float32 sums of log weights."""
    schedule_power: float = 3.0
    """The guide is too narrow, so segments shorten by this power towards the posterior."""
    prior_schedule_power: float = 7.0
    """The likelihood's power grows as this power of the segment, from 1e-14 for vague priors."""
    max_prior_path_size: int = 50
    """With more latent values than this, the path from the prior costs more than it helps."""
    pilot_fraction: float = 0.15
    """The length of the pilot run, relative to the main run."""
    metric_segment_count: int = 6
    """The diagonal mass matrix comes from the particles at the ends of this many segments."""
    snapshot_count: int = 8
    """The last segments' particles show which symmetric modes were reached."""
    symmetry_tolerance: float = 2e-5
    """A symmetry changes the log joint by rounding: less than this times its terms' magnitude."""


ANNEALING_CONFIG = AnnealingConfig()


class _Particles(NamedTuple):
    positions: Float[Array, "particle latent"]
    step_size: Array
    log_weights: Float[Array, " particle"]


class _Path(NamedTuple):
    """The densities start^a x joint^b, with a + b = 1."""

    start: Callable[[], None]
    """A normalized program over the latent sites."""
    positions: Float[Array, "particle latent"]
    """Draws of `start`."""
    exponents: Float[np.ndarray, "boundary 2"]
    """(a, b) at each end of each segment. Both are kept, since either can be tiny."""


class _Estimate(NamedTuple):
    log_evidence: float
    error: float
    weights: Float[np.ndarray, " particle"]
    snapshots: list[Sites]
    """The particles' sites at the ends of the last segments."""


class _Annealer:
    """Moves particles along `path` by Hamiltonian Monte Carlo."""

    def __init__(
        self, space: UnconstrainedSpace, path: _Path, leapfrog_count: int, config: AnnealingConfig
    ):
        self.space, self.path = space, path
        self.leapfrog_count, self.config = leapfrog_count, config
        self._run_segment_compiled = jax.jit(self._run_segment)

    def _compute_log_target(self, position: Array, exponents: Array) -> tuple[Array, Array]:
        """Return the tempered log density, and the log ratio of the joint to the start."""
        log_joint = self.space.log_density(self.space.model, position)
        log_start = self.space.log_density(self.path.start, position)
        return exponents[0] * log_start + exponents[1] * log_joint, log_joint - log_start

    def _move_particle(
        self, position: Array, key: Array, exponents: Array, step_sizes: Array
    ) -> tuple[Array, Array, Array]:
        """Return the position after one transition, its acceptance, and the log ratio before."""
        momentum_key, size_key, accept_key = jax.random.split(key, 3)
        value_and_gradient = jax.value_and_grad(self._compute_log_target, has_aux=True)

        def take_leapfrog_step(carry: tuple[Array, ...], factor: Array) -> tuple[Any, Any]:
            proposal, momentum, gradient = carry
            sizes = factor * step_sizes
            momentum += sizes * gradient / 2
            proposal = proposal + sizes * momentum
            (log_target, log_ratio), gradient = value_and_gradient(proposal, exponents)
            momentum += sizes * gradient / 2
            return (proposal, momentum, gradient), (log_target - momentum @ momentum / 2, log_ratio)

        # Random step sizes suit the regions of a funnel in turn. The first step has size 0: it
        # only evaluates the initial energy and gradient.
        factors = 2 * jax.random.uniform(size_key) * (jnp.arange(self.leapfrog_count + 1) > 0)
        carry = position, jax.random.normal(momentum_key, position.shape), 0 * position
        (proposal, _, _), (negative_energies, log_ratios) = lax.scan(
            take_leapfrog_step, carry, factors
        )
        log_acceptance = negative_energies[-1] - negative_energies[0]
        accepted = jnp.log(jax.random.uniform(accept_key)) < log_acceptance
        return jnp.where(accepted, proposal, position), accepted, log_ratios[0]

    def _run_segment(
        self, state: _Particles, key: Array, limits: Array, step_count: Array, scales: Array
    ) -> tuple[_Particles, dict[str, Array]]:
        """Move the exponents from `limits[0]` to `limits[1]`, and sum the log weights."""
        change = (limits[1] - limits[0]) / step_count
        increment = jnp.where(limits[0, 1] < 0.5, change[1], -change[0])

        def move_particles(index: Array, state: _Particles) -> _Particles:
            keys = jax.random.split(jax.random.fold_in(key, index), len(state.positions))
            positions, accepted, log_ratios = jax.vmap(self._move_particle, (0, 0, None, None))(
                state.positions, keys, limits[0] + (index + 1) * change, state.step_size * scales
            )
            excess = accepted.mean(dtype=positions.dtype) - self.config.target_acceptance
            step_size = state.step_size * jnp.exp(self.config.adaptation_rate * excess)
            return _Particles(positions, step_size, state.log_weights + increment * log_ratios)

        state = state._replace(log_weights=jnp.zeros_like(state.log_weights))
        state = lax.fori_loop(0, step_count, move_particles, state)
        return state, jax.vmap(self.space.constrain_sites)(state.positions)

    def _run_schedule(
        self, key: Array, step_counts: Int[np.ndarray, " segment"]
    ) -> tuple[Float[np.ndarray, "segment particle"], list[Sites]]:
        """Return each segment's log weights, and the particles' sites after the last segments."""
        config = self.config
        positions = jnp.asarray(self.path.positions, float)
        step_size = jnp.asarray(config.initial_step_size, positions.dtype)
        state = _Particles(positions, step_size, positions[:, 0])
        history = deque([np.asarray(positions)], maxlen=config.metric_segment_count)
        snapshots: deque[dict[str, Array]] = deque(maxlen=config.snapshot_count)
        log_weights = []
        for index, count in enumerate(step_counts):
            segment_key = jax.random.fold_in(key, index)
            scales = np.concat(history).std(0)
            state, sites = self._run_segment_compiled(
                state, segment_key, self.path.exponents[index : index + 2], count, scales
            )
            history.append(np.asarray(state.positions))
            snapshots.append(sites)
            log_weights.append(np.asarray(state.log_weights, float))
        return np.array(log_weights), jax.device_get(list(snapshots))

    def estimate_evidence(self, key: Array, step_count: int, max_run_count: int) -> _Estimate:
        """Run a pilot, and then longer runs until the error is below `target_error`."""
        config, segment_count = self.config, len(self.path.exponents) - 1
        pilot_count = max(round(config.pilot_fraction * step_count / segment_count), 1)
        step_counts = np.full(segment_count, pilot_count)
        increments, _ = self._run_schedule(key, step_counts)
        for run in range(max_run_count):
            total_count = step_count * config.rerun_factor**run
            step_counts = _allocate_steps(increments * np.sqrt(step_counts[:, None]), total_count)
            increments, snapshots = self._run_schedule(
                jax.random.fold_in(key, segment_count + run), step_counts
            )
            estimate = _Estimate(*_average_weights(increments, config), snapshots)
            if estimate.error < config.target_error:
                break
        return estimate


def _allocate_steps(
    pilot_log_weights: Float[np.ndarray, "segment particle"], step_count: int
) -> Int[np.ndarray, " segment"]:
    """Return steps in proportion to each segment's spread, which minimizes the summed variance."""
    spreads = np.nan_to_num(pilot_log_weights, nan=0, posinf=0, neginf=0).std(1)
    spreads += spreads.mean() / 4 + np.finfo(float).tiny
    shares = step_count * spreads / spreads.sum()
    return np.asarray(np.maximum(np.round(shares), 1), int)


def _average_weights(
    increments: Float[np.ndarray, "segment particle"], config: AnnealingConfig
) -> tuple[float, float, Float[np.ndarray, " particle"]]:
    """Return the log of the mean weight, its bootstrap error, and the normalized weights."""
    log_weights = increments.sum(0)
    log_weights[np.isnan(log_weights)] = -np.inf
    shape = config.num_bootstrap_samples, len(log_weights)
    error = np.std(logsumexp(np.random.default_rng(0).choice(log_weights, shape), 1))
    log_mean = logsumexp(log_weights) - np.log(len(log_weights))
    return float(log_mean), float(error), softmax(log_weights)


def estimate_log_evidence(
    model: Callable[[], None],
    posterior: Posterior,
    seed: int,
    num_steps: int,
    config: AnnealingConfig = ANNEALING_CONFIG,
) -> tuple[float, float]:
    """Estimate the log evidence of the mode that `posterior` approximates, and of its images.

    The images are the permutations and sign changes under which `model` is symmetric.

    Args:
        model: The program, bound to its data.
        posterior: The initial distribution.
        seed: The random seed.
        num_steps: The number of intermediate temperatures. A small problem may get more.
        config: Tuned values.

    Returns:
        The estimate and its bootstrap standard error, in nats.
    """
    initial_key, guide_key, draw_key, prior_key = jax.random.split(jax.random.key(seed), 4)
    parameter_count = sum(np.size(value) for value in jax.tree.leaves(posterior.params))
    is_small = parameter_count < config.small_parameter_count
    size_factor = config.small_problem_factor if is_small else 1
    leapfrog_count = size_factor * config.num_leapfrog_steps
    space = UnconstrainedSpace(model, posterior, initial_key, size_factor * config.num_particles)
    progress = np.linspace(0, 1, min(config.segment_count, num_steps) + 1)

    powers = (1 - progress) ** config.schedule_power
    path = _Path(posterior.guide, space.initial_positions, np.stack([powers, 1 - powers], 1))
    annealer = _Annealer(space, path, leapfrog_count, config)
    estimate = annealer.estimate_evidence(guide_key, num_steps, max_run_count=1 + is_small)
    log_evidence = estimate.log_evidence + _estimate_missed_images(space, estimate, config)
    if len(space.centre) > config.max_prior_path_size:
        return log_evidence, estimate.error

    prior = _MaskObservedSites(space.model)
    positions = _sample_prior_positions(space, jax.random.split(draw_key, len(path.positions)))
    if positions is None:
        return log_evidence, estimate.error
    powers = progress**config.prior_schedule_power
    path = _Path(prior, positions, np.stack([1 - powers, powers], 1))
    other = _Annealer(space, path, leapfrog_count, config).estimate_evidence(
        prior_key, num_steps, 2
    )
    # Either estimate is low if it missed some mass, and neither is high by more than its error.
    if other.log_evidence - 2 * other.error > log_evidence - 2 * estimate.error:
        return other.log_evidence, other.error
    return log_evidence, estimate.error


class _MaskObservedSites(Messenger):  # type: ignore[misc]
    """Leaves a program's prior, by masking its observed sites and factors."""

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample" and message["is_observed"]:
            message["fn"] = message["fn"].mask(False)


def _sample_prior_positions(space: UnconstrainedSpace, keys: Array) -> Array | None:
    """Return a draw of the prior for each key, or None if it is improper or overflows."""

    def sample_position(key: Array) -> Array:
        trace = handlers.trace(handlers.seed(space.model, key)).get_trace()
        return space.unconstrain_sites({name: trace[name]["value"] for name in space.transforms})

    try:
        positions: Array = jax.jit(jax.vmap(sample_position))(keys)
    except NotImplementedError:
        return None
    return positions if jnp.isfinite(positions).all() else None


def _estimate_missed_images(
    space: UnconstrainedSpace, estimate: _Estimate, config: AnnealingConfig
) -> float:
    """Return the log of the factor by which `estimate` undercounts the symmetric modes."""
    draws = [
        {name: values[index] for name, values in sites.items()}
        for sites in estimate.snapshots
        for index in range(len(estimate.weights))
    ]
    # Tempered, since the few particles that dominate the weights give a noisy fraction.
    weights = np.tile(np.sqrt(estimate.weights), len(estimate.snapshots))
    reference = jax.device_get(space.constrain_sites(jnp.zeros(len(space.centre))))
    symmetries = _probe_symmetries(space, draws[:2], config.symmetry_tolerance)
    return estimate_log_multiplicity(symmetries, draws, weights / weights.sum(), reference)


def _probe_symmetries(
    space: UnconstrainedSpace, probes: list[Sites], tolerance: float
) -> Symmetries:
    """Return the symmetries that keep the joint density at each of `probes`, up to rounding."""

    @jax.jit
    def compute_log_joint(sites: Sites) -> tuple[Any, Any]:
        terms, _ = compute_log_probs(space.model, (), {}, sites, sum_log_prob=False)
        magnitude = sum(jnp.abs(term).sum() for term in terms.values())
        return sum(jnp.sum(term) for term in terms.values()), magnitude

    references = [jax.device_get(compute_log_joint(probe)) for probe in probes]

    def is_invariant(transform: Callable[[Sites], Sites]) -> bool:
        return all(
            abs(float(compute_log_joint(transform(probe))[0]) - log_joint) < tolerance * magnitude
            for probe, (log_joint, magnitude) in zip(probes, references)
        )

    lowest = jax.device_get(space.constrain_sites(-(space.centre + 30) / space.scale))
    signed_names = {name for name, value in lowest.items() if np.any(value < 0)}
    return find_symmetries(probes[0], signed_names, is_invariant)
