"""`numpyro.infer.SVI` on a program, with no step size to tune and a test of convergence.

Steps run in *rounds*. After each, the average of the iterates is scored on fixed random numbers,
and the step size shrinks if the round did not clearly gain. A *cycle* takes the step size from its
largest value to its smallest. After a warm-up, a cycle starts with `relocate_guide`, which moves
along the directions in which steps are too slow. The fit has converged when these gain nothing.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpyro.infer import SVI

from ppfusion.guide import Posterior, ProgramGuide
from ppfusion.inference.compilation import compute_fingerprint, get_compilation_cache
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.elbo import (
    AntitheticELBO,
    Draws,
    Values,
    compute_elbo_terms,
    compute_log_densities,
    constrain_sites,
    sample_pair,
    trace_at,
)
from ppfusion.inference.optimizer import create_optimizer
from ppfusion.inference.relocation import broadcast_scales, relocate_guide
from ppfusion.inference.solution import Solution


@dataclass(frozen=True)
class SVIConfig:
    """Tuned values of SVI."""

    schedule: tuple[tuple[float, int], ...] = ((1.0, 100), (0.3, 100), (0.1, 150), (0.025, 200))
    """The step size, in posterior standard deviations, and the steps of a round at each level."""
    search_variance_rate: float = 0.1
    """Times the step size, the rate of Adam's squared gradient in the first cycle. Its memory is
    short, so that the large gradients at the start are soon forgotten."""
    variance_rate: float = 0.02
    """That rate in later cycles. A short memory would discount rare large gradients."""
    steps_per_sweep: int = 10
    """Converts `max_sweeps` to a limit on steps, which gain much less than sweeps do."""
    min_round_gain: float = 0.3
    """In nats. A round that gains less moves to the next level."""
    min_warmup_gain: float = 5.0
    """The same for the warm-up, whose remaining gain a relocation takes faster."""
    catch_up_round_count: int = 10
    """A second start is dropped if this many rounds at its current gain would leave it behind."""
    min_cycle_gain: float = 1.0
    """In nats, times the cycle's length factor. A cycle that gains less has stalled."""
    relocation_step_count: int = 300
    """Steps of L-BFGS before a cycle. Each costs about as much as a step of SVI."""
    relocation_pair_count: int = 4
    """The cycle that follows undoes the overfit to so few pairs of draws."""
    max_length_factor: int = 4
    """Relocations and rounds double in length after each gain, up to this factor."""
    significance: float = 2.0
    """A gain must also exceed this many standard errors."""
    stalled_round_count: int = 10
    """A user's optimizer has no schedule, and ends after this many rounds without a gain."""
    max_remaining_gain: float = 5.0
    """It has not converged if the default optimizer can then gain more nats than this."""
    scoring_pair_count: int = 8
    """Rounds are compared on common random numbers, so a few pairs of draws are enough."""
    max_vectorized_size: int = 2**14
    """A guide with more parameters is sampled one pair at a time, to limit memory."""
    final_batch_limits: tuple[int, int] = (8, 64)
    """The reported ELBO uses this many times `scoring_pair_count` pairs, at least and at most."""
    final_value_count: int = 2**20
    """Batches times the guide's parameters are at most this, or there is a single batch."""
    final_error: float = 0.3
    """In nats. Within those limits, draws are added until the standard error is below this."""
    final_error_per_term: float = 1e-4
    """The same, relative to the size of the terms, so that large fits do not draw for long."""


SVI_CONFIG = SVIConfig()
GRADIENT_MESSAGE = (
    "The gradient at site {!r} is NaN or infinite. Look for a root, power or logarithm of zero, "
    "or for NaN in the unused branch of jnp.where."
)


class Iterate(NamedTuple):
    """Parameters of the guide, and their ELBO under each of a fixed set of random keys."""

    params: Values
    scores: Float[np.ndarray, " pair"]

    @property
    def elbo(self) -> float:
        """The estimate of the ELBO, or -inf if it is not finite."""
        return float(self.scores.mean()) if np.isfinite(self.scores).all() else -np.inf

    def improves_on(self, other: Iterate, min_gain: float) -> bool:
        """Return whether the ELBO exceeds that of `other` significantly, and by `min_gain`."""
        if not np.isfinite([self.elbo, other.elbo]).all():
            return self.elbo > other.elbo
        gains = self.scores - other.scores
        error = gains.std(ddof=1) / np.sqrt(gains.size)
        # One draw in a far tail inflates the error, so a gain under every key also counts.
        is_significant = gains.mean() > SVI_CONFIG.significance * error or gains.min() > 0
        return bool(gains.mean() > min_gain and is_significant)


def get_program_cache(model: Callable[[], None], values: Mapping[str, Any]) -> dict[Any, Any]:
    """Return the store of compiled functions of `model`. Only the shapes of `values` matter."""

    def evaluate_program(values: Values) -> Any:
        trace = trace_at(model, values)
        sites = {k: site["value"] for k, site in trace.items() if site["type"] != "plate"}
        supports = [
            site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint")
            for name, site in trace.items()
            if name in values and site["type"] != "deterministic"
        ]
        return compute_log_densities(trace), sites, supports

    return get_compilation_cache(compute_fingerprint(evaluate_program, dict(values)))


@jax.jit
def _create_batch_key(seed: Array, batch: int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), batch)


def _sample_values(posterior: Posterior) -> Values:
    pair = sample_pair(posterior, jax.random.key(0))
    return constrain_sites(posterior, {name: value[0] for name, value in pair.values.items()})[0]


class SVIRunner:
    """Optimizes guides of one structure for one program, and records every round's ELBO.

    Args:
        model: The program, bound to its data.
        template: Fixes the family of each site and the shape of each parameter.
        solver_config: The seed, the limit on sweeps, and the progress callback.
        gain: In nats per step. A smaller gain does not count.
        program_cache: The result of `get_program_cache`, if the caller has it.
    """

    def __init__(
        self,
        model: Callable[[], None],
        template: Posterior,
        solver_config: SolverConfig,
        gain: float = 0.0,
        program_cache: dict[Any, Any] | None = None,
    ):
        self.model = model
        self.template = template
        self.solver_config = solver_config
        self.gain = gain
        self.trace: list[float] = []
        self.remaining_step_count = SVI_CONFIG.steps_per_sweep * solver_config.max_sweeps
        seeds = np.random.SeedSequence(solver_config.seed).generate_state(3)
        self._step_seed, self._score_seed, self._final_seed = seeds
        is_small = sum(map(np.size, template.params.values())) <= SVI_CONFIG.max_vectorized_size
        self.group_size = SVI_CONFIG.scoring_pair_count if is_small else 1
        """The number of pairs in each result of `iterate_draws`."""
        self.cache: dict[Any, Any] = {}
        """Compiled functions, which later runners of the same program and families share."""
        if not isinstance(template, ProgramGuide):
            if program_cache is None:
                draws = jax.eval_shape(_sample_values, template)
                program_cache = get_program_cache(model, template.params | draws)
            self.cache = program_cache.setdefault((template.sites, *template.params, is_small), {})

    def iterate_draws(self, params: Values, key: Array, pair_count: int) -> Iterator[Draws]:
        """Yield at least `pair_count` pairs of draws in groups, shape (pair, 2, *site).

        Scores, relocations and means all draw here, so that the sampler is compiled once for them.
        """
        template, group_size = self.template, self.group_size

        def sample_group(params: Values, key: Array, first_index: Array) -> Draws:
            posterior = replace(template, params=params)
            indices = first_index + jnp.arange(group_size)
            return jax.vmap(lambda i: sample_pair(posterior, jax.random.fold_in(key, i)))(indices)

        compiled = self.cache.setdefault("draws", jax.jit(sample_group))
        return (compiled(params, key, index) for index in range(0, pair_count, group_size))

    def _sample_terms(self, params: Values, seed: Any, batch: int) -> dict[str, np.ndarray]:
        """Return `scoring_pair_count` estimates of each term of the ELBO."""
        model, template, group_size = self.model, self.template, self.group_size

        def evaluate_group(params: Values, draws: Draws) -> Values:
            posterior = replace(template, params=params)

            def evaluate_pair(_: None, pair: Draws) -> tuple[None, Values]:
                return None, compute_elbo_terms(model, posterior, pair)

            # A program without latent sites has no draws from which to infer the length.
            return lax.scan(evaluate_pair, None, draws, group_size)[1]

        compiled = self.cache.setdefault("terms", jax.jit(evaluate_group))
        key = _create_batch_key(seed, batch)
        groups = [
            {name: np.asarray(values, float) for name, values in compiled(params, draws).items()}
            for draws in self.iterate_draws(params, key, SVI_CONFIG.scoring_pair_count)
        ]
        return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}

    def score_params(self, params: Values) -> Iterate:
        """Return `params` with their scores."""
        terms = self._sample_terms(params, self._score_seed, 0)
        return Iterate(params, np.sum(list(terms.values()), 0))

    def validate_start(self, params: Values) -> None:
        """Raise ValueError if the term of a site is not finite at `params`."""
        for name, values in self._sample_terms(params, self._score_seed, 0).items():
            if not np.isfinite(values).all():
                site = "The observed site" if name == "likelihood" else f"Site {name!r}"
                raise ValueError(f"{site} yields NaN, or has no probability, where the fit starts.")

    def _compile_svi(self, optimizer: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return functions that create SVI's state, and that run a round from a state."""
        svi = SVI(self.model, self.template.guide, optimizer, AntitheticELBO(self.template))

        def initialize_state(params: Values, seed: Array) -> Any:
            return svi.init(jax.random.key(seed), init_params=params)

        def run_round(state: Any, step_count: Array) -> tuple[Any, Values]:
            """Return the last state, and the average of the second half of the iterates."""

            def update(index: Array, carry: tuple[Any, Values]) -> tuple[Any, Values]:
                state, average = carry
                state, _ = svi.update(state)
                iterate = svi.optim.get_params(state.optim_state)
                count = jnp.maximum(index + 1 - step_count // 2, 1)
                return state, jax.tree.map(
                    lambda old, new: old + (new - old) / count, average, iterate
                )

            carry = state, svi.optim.get_params(state.optim_state)
            state, average = lax.fori_loop(0, step_count, update, carry)
            return state, svi.constrain_fn(average)

        if isinstance(self.template, ProgramGuide):  # its constraints must not be tracers
            return initialize_state, jax.jit(run_round)
        return jax.jit(initialize_state), jax.jit(run_round)

    @property
    def _default_svi(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if "svi" not in self.cache:
            self.cache["svi"] = self._compile_svi(create_optimizer(self.template))
        functions: tuple[Callable[..., Any], Callable[..., Any]] = self.cache["svi"]
        return functions

    def _finish_round(self, params: Values, step_count: int) -> Iterate:
        iterate = self.score_params(params)
        self.trace.append(iterate.elbo)
        self.remaining_step_count -= step_count
        if self.solver_config.progress:
            self.solver_config.progress(step_count // SVI_CONFIG.steps_per_sweep)
        return iterate

    def run_cycle(
        self,
        start: Iterate,
        levels: range,
        held_sites: Collection[str] = (),
        min_gain: float = 0,
        length_factor: int = 1,
        target_elbo: float = -np.inf,
    ) -> Iterate:
        """Return the last iterate of one pass through `levels` of the schedule.

        Args:
            start: The initial parameters.
            levels: Indices into the schedule.
            held_sites: Their factors are not optimized.
            min_gain: Raises the gain, in nats, at which a level is repeated.
            length_factor: Multiplies the steps of each round.
            target_elbo: A level is not repeated if it gains too slowly to reach this.

        Raises:
            ValueError: The gradient of a parameter is NaN or infinite at most steps.
        """
        initialize_state, run_round = self._default_svi
        is_free = {k: np.float32(k.rpartition(".")[0] not in held_sites) for k in start.params}
        state = initialize_state(start.params, self._step_seed + np.uint32(len(self.trace)))
        current = start
        for level in levels:
            step_size, max_step_count = SVI_CONFIG.schedule[level]
            max_step_count *= length_factor
            rate = SVI_CONFIG.variance_rate
            if levels.start == 0:
                rate = SVI_CONFIG.search_variance_rate
            min_round_gain = max(min_gain, SVI_CONFIG.min_round_gain, self.gain * max_step_count)
            while step_count := min(max_step_count, self.remaining_step_count):
                index, moments = state.optim_state
                moments = moments._replace(
                    step_size=np.float32(step_size),
                    variance_rate=np.float32(rate * step_size),
                    is_free=is_free,
                )
                next_state, params = run_round(
                    state._replace(optim_state=(index, moments)), step_count
                )
                if len(self.trace) <= 1:
                    _validate_moments(next_state.optim_state[1].moments, step_count)
                previous, iterate = current, self._finish_round(params, step_count)
                if np.isfinite(iterate.elbo):
                    state, current = next_state, iterate
                required_gain = (target_elbo - current.elbo) / SVI_CONFIG.catch_up_round_count
                if not iterate.improves_on(previous, max(min_round_gain, required_gain)):
                    break
        return current

    def relocate_iterate(self, start: Iterate, length_factor: int = 1) -> Iterate:
        """Return the result of `relocate_guide`, or `start` if that does not apply or fails."""
        model, template = self.model, self.template
        step_count = length_factor * SVI_CONFIG.relocation_step_count
        if isinstance(template, ProgramGuide) or step_count >= self.remaining_step_count:
            return start

        pair_count = SVI_CONFIG.relocation_pair_count

        def relocate_params(params: Values, groups: list[Values], step_count: Array) -> Values:
            pairs = {k: jnp.concatenate([group[k] for group in groups]) for k in groups[0]}
            draws = {k: lax.collapse(values[:pair_count], 0, 2) for k, values in pairs.items()}
            return relocate_guide(model, replace(template, params=params), draws, step_count)

        compiled = self.cache.setdefault("relocation", jax.jit(relocate_params))
        key = jax.random.key(self._step_seed - np.uint32(len(self.trace)))
        groups = [draws.values for draws in self.iterate_draws(start.params, key, pair_count)]
        moved = self._finish_round(compiled(start.params, groups, step_count), step_count)
        return moved if np.isfinite(moved.elbo) else start

    def adapt_sites(self, start: Iterate, held_sites: Collection[str]) -> Iterate:
        """Return `start` with the other sites adapted to `held_sites`, if there are any."""
        if not held_sites:
            return start
        adapted = self.run_cycle(start, range(1), held_sites, SVI_CONFIG.min_warmup_gain)
        return max(start, adapted, key=lambda iterate: iterate.elbo)

    def run_warmup(self, start: Iterate, target_elbo: float = -np.inf) -> Iterate:
        """Return the result of the longest steps, or `start` if that is better."""
        min_gain = SVI_CONFIG.min_warmup_gain
        warmed = self.run_cycle(start, range(2), min_gain=min_gain, target_elbo=target_elbo)
        return start if start.improves_on(warmed, SVI_CONFIG.min_cycle_gain) else warmed

    def _improve_iterate(
        self, best: Iterate, min_gain: float, length_factor: int
    ) -> Iterate | None:
        """Return the end of a cycle that is not clearly below `best`, or else `best`.

        A cycle that fails is repeated without the relocation, and then with shorter steps.

        Returns:
            None if no steps remain, or if even the shortest give no finite ELBO.
        """
        level_count = len(SVI_CONFIG.schedule)
        attempts = [(self.relocate_iterate(best, length_factor), 1)]
        attempts += [(best, level) for level in range(2, level_count)]
        for start, level in attempts:
            current = self.run_cycle(start, range(level, level_count), length_factor=length_factor)
            if current is not start and not best.improves_on(current, min_gain):
                return current
        return None if current is best else best

    def maximize_elbo(self, best: Iterate) -> tuple[Iterate, bool]:
        """Run cycles from a warmed-up iterate. Return the best, and whether it has converged."""
        cycle_step_count = sum(step_count for _, step_count in SVI_CONFIG.schedule)
        min_gain = max(SVI_CONFIG.min_cycle_gain, self.gain * cycle_step_count)
        # The first cycle gains by its shorter steps. If a later one gains, two more must stall.
        is_first_cycle, remaining_stall_count, length_factor = True, 1, 1
        while remaining_stall_count:
            if (current := self._improve_iterate(best, min_gain, length_factor)) is None:
                return best, False
            gain, best = current.elbo - best.elbo, current
            if is_first_cycle:
                is_first_cycle = False
            elif gain < length_factor * min_gain:
                remaining_stall_count -= 1
            else:
                length_factor = min(2 * length_factor, SVI_CONFIG.max_length_factor)
                remaining_stall_count = 2
        return best, self.remaining_step_count > 0

    def run_optimizer(self, optimizer: Any, start: Iterate) -> tuple[Iterate, bool]:
        """Like `maximize_elbo`, with a NumPyro or Optax `optimizer` at its own step size."""
        initialize_state, run_round = self._compile_svi(optimizer)
        state = initialize_state(start.params, self._step_seed)
        best, stalled_count = start, 0
        while stalled_count < SVI_CONFIG.stalled_round_count:
            step_count = min(SVI_CONFIG.schedule[-1][1], self.remaining_step_count)
            if not step_count:
                return best, False
            state, params = run_round(state, step_count)
            current = self._finish_round(params, step_count)
            has_gained = current.improves_on(best, SVI_CONFIG.min_round_gain)
            stalled_count = 0 if has_gained else stalled_count + 1
            best = max(best, current, key=lambda iterate: iterate.elbo)
        # A step size that is too large or too small also stalls, so another optimizer tests it.
        trace = list(self.trace)
        reference = self.run_cycle(self.relocate_iterate(best), range(len(SVI_CONFIG.schedule)))
        self.trace = trace
        is_optimal = not reference.improves_on(best, SVI_CONFIG.max_remaining_gain)
        return best, is_optimal and self.remaining_step_count > 0

    def estimate_terms(self, params: Values) -> tuple[dict[str, float], float]:
        """Return each term of the ELBO, and the standard error of their sum, from fresh draws."""
        limit = max(SVI_CONFIG.final_value_count // (sum(map(np.size, params.values())) + 1), 1)
        min_batch_count, max_batch_count = (min(n, limit) for n in SVI_CONFIG.final_batch_limits)
        batches: list[dict[str, np.ndarray]] = []
        while len(batches) < max_batch_count:
            batches += [
                self._sample_terms(params, self._final_seed, len(batches) + index)
                for index in range(min_batch_count)
            ]
            draws = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
            terms = {name: float(values.mean()) for name, values in draws.items()}
            total = np.nan_to_num(np.sum(list(draws.values()), 0), neginf=0, posinf=0)
            error = float(total.std() / np.sqrt(total.size))
            size = sum(map(abs, terms.values()))
            if error < max(SVI_CONFIG.final_error, SVI_CONFIG.final_error_per_term * size):
                break
        return terms, error

    def build_solution(self, params: Values, converged: bool) -> Solution:
        """Return the solution at `params`. The trace is shifted to the fresh draws' estimate."""
        posterior = replace(self.template, params=jax.device_get(params))
        terms, error = self.estimate_terms(params)
        elbo = sum(terms.values())
        trace = np.array([*self.trace, self.score_params(params).elbo])
        trace = trace[np.isfinite(trace)] + elbo - trace[-1]
        converged = converged and bool(np.isfinite(elbo))
        return Solution(posterior, {}, terms, trace, converged, np.zeros(0), error)


def _validate_moments(moments: dict[str, Any], step_count: int) -> None:
    names = [name for name, value in moments.items() if value.invalid_count > 0.9 * step_count]
    if names:
        site = names[0].removesuffix(".loc").removesuffix(".scale").removesuffix(".width")
        raise ValueError(GRADIENT_MESSAGE.format(site))


def run_svi(
    model: Callable[[], None], initial: Posterior, solver_config: SolverConfig, gain: float
) -> Solution:
    """Maximise the ELBO from `initial`. The other arguments are those of `SVIRunner`.

    Raises:
        ValueError: A site's term or gradient is not finite under `initial`.
    """
    initial = broadcast_scales(initial)
    runner = SVIRunner(model, initial, solver_config, gain)
    runner.validate_start(initial.params)
    start = runner.score_params(initial.params)
    runner.trace.append(start.elbo)
    best, converged = runner.maximize_elbo(runner.run_warmup(start))
    solution = runner.build_solution(best.params, converged)
    return solution._replace(means=solution.posterior.compute_means())


def estimate_elbo(model: Callable[[], None], solution: Solution, seed: int) -> Solution:
    """Return `solution` with a Monte Carlo ELBO, for programs that have no closed form."""
    posterior = solution.posterior
    terms, error = SVIRunner(model, posterior, SolverConfig(seed)).estimate_terms(posterior.params)
    return solution.replace_terms(posterior, solution.means, terms)._replace(error=error)
