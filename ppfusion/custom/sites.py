"""Tracing and validation of the sites of a user's program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from ppfusion.custom.config import CONFIG
from ppfusion.custom.program import BoundProgram, find_mask
from ppfusion.distributions.gamma import Gamma
from ppfusion.guide import Sites
from ppfusion.inference.tracing import Trace, find_observed_site, is_factor, unwrap_distribution

PREDICTION_SITE = "prediction"
STOCK_PARAM_SUFFIXES = ".weights", ".rates", ".precisions", ".cepstrum"


def is_latent(site: dict[str, Any]) -> bool:
    """Return whether `site` is sampled, and neither observed nor fixed by a handler."""
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return not site.get("infer", {}).get("fixed")


def get_latent_values(trace: Trace) -> Sites:
    """Return the value of each latent site."""
    return {name: np.asarray(site["value"]) for name, site in trace.items() if is_latent(site)}


def sample_unconstrained(site: dict[str, Any], key: Any) -> Any:
    """Return draws of the prior of `site` in unconstrained space, or N(0, 1) if it has none."""
    transform = biject_to(site["fn"].support)
    sample_shape = (CONFIG.prior_draw_count, *site["kwargs"].get("sample_shape", ()))
    prior = site["fn"]
    if type(base := unwrap_distribution(prior)) is dist.Gamma:  # Ours compiles faster.
        prior = Gamma(base.concentration, base.rate, validate_args=False).expand(prior.shape())
    try:
        return transform.inv(prior.sample(key, sample_shape))
    except NotImplementedError:
        return jax.random.normal(key, transform.inverse_shape(sample_shape + site["fn"].shape()))


def _initialize_site(site: dict[str, Any]) -> Any:
    """Return a value near the prior's median, or mark a site that has a value as fixed."""
    if site["type"] != "sample":
        return None
    if site["value"] is not None:
        site["infer"]["fixed"] = True
        return None
    support = site["fn"].support
    if support.is_discrete:
        raise ValueError(f"Site {site['name']!r} is discrete. Sum it out, or make it continuous.")
    try:
        transform = biject_to(support)
    except NotImplementedError as error:
        raise ValueError(f"Site {site['name']!r} has an unsupported kind of support.") from error
    draws = sample_unconstrained(site, site["kwargs"]["rng_key"])
    median = (jnp if isinstance(draws, jax.core.Tracer) else np).median(draws, 0)
    # The median of a vague prior such as Gamma(0.001, 0.001) underflows.
    limit = np.inf if is_unconstrained(support) else CONFIG.max_initial_log_value
    return transform(jnp.where(abs(median) < limit, median, 0))


def is_unconstrained(support: Any) -> bool:
    """Return whether `support` is all real numbers."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return bool(support is constraints.real)


def trace_program(program: Callable[[], None]) -> Trace:
    """Return the trace of `program` with each latent site near its prior's median.

    Raises:
        ValueError: The program raised an exception, or a latent site is discrete.
    """
    seeded = handlers.seed(program, 0)
    return _get_trace(handlers.substitute(seeded, substitute_fn=_initialize_site))


def _get_trace(program: Callable[[], None]) -> Trace:
    tracer = handlers.trace(program)
    try:
        return dict(tracer.get_trace())
    except Exception as error:  # The user's code can raise any exception.
        names = list(getattr(tracer, "trace", ()))
        location = f"after site {names[-1]!r}" if names else "before its first site"
        raise ValueError(
            f"The program failed {location}. {type(error).__name__}: {error}"
        ) from error


def retrace_program(
    program: Callable[[], None], trace: Trace, values: Sites, seed: int | None = None
) -> Trace:
    """Return the trace of `program` at `values`, and at the values of `trace` elsewhere.

    With a `seed`, a site that is in neither is drawn from its prior.
    """
    if seed is not None:
        program = handlers.seed(program, seed)
    values = get_latent_values(trace) | values
    return _get_trace(handlers.substitute(program, jax.device_put(values)))


def perturb_site(site: dict[str, Any]) -> np.ndarray:
    """Return another valid value of a latent or `numpyro.param` site."""
    is_param = site["type"] == "param"
    support = site["kwargs"].get("constraint", constraints.real) if is_param else site["fn"].support
    transform = biject_to(support)
    unconstrained = np.asarray(transform.inv(jnp.asarray(site["value"], float)))
    rng = np.random.default_rng(unconstrained.size)
    change = np.asarray(rng.uniform(0.1, 0.3, unconstrained.shape))
    if is_unconstrained(support):
        change *= np.abs(unconstrained).mean() or 1
    return np.asarray(transform(unconstrained + change.astype(unconstrained.dtype)))


def compute_log_prob(site: dict[str, Any], value: Any = None) -> np.ndarray:
    """Return the scaled log density of `site` at `value`, or else at the site's own value."""
    log_prob = np.asarray(site["fn"].log_prob(site["value"] if value is None else value))
    return log_prob if site["scale"] is None else np.asarray(log_prob * site["scale"])


def bind_program(program: BoundProgram) -> tuple[BoundProgram, Trace]:
    """Return `program` in a form that can be compiled, and its trace.

    Raises:
        ValueError: It cannot be fitted. The message names the site.
    """
    try:
        return _bind_program(program)
    except ValueError as error:
        if not isinstance(error.__cause__, jax.errors.TracerArrayConversionError | AttributeError):
            raise
    # The program indexes its data by a traced value, or calls a method that only JAX's arrays have.
    return _bind_program(replace(program, data=_convert_to_jax(program.data)))


def _bind_program(program: BoundProgram) -> tuple[BoundProgram, Trace]:
    trace = trace_program(program)
    used_sites = _find_used_imputations(program, trace)
    names = [f"{name}_unobserved" for name in trace if f"{name}_observed" in trace]
    program = replace(program, marginalized_sites=tuple(sorted({*names} - used_sites)))
    if used_sites:
        trace = trace_program(program)
    find_observed_site(trace)
    _validate_sites(program, trace)
    inputs = {name: trace[name]["value"] for name in list_input_sites(trace)}
    jax.eval_shape(lambda values: len(_get_trace(handlers.substitute(program, values))), inputs)
    return program, trace


def _find_used_imputations(program: BoundProgram, trace: Trace) -> set[str]:
    """Return the sites of `obs_mask` whose imputed values enter the density of a site."""
    used_sites = set()
    for name, site in trace.items():
        if site["type"] == "deterministic" and f"{name}_observed" in trace:
            value = np.asarray(site["value"])
            is_imputed = value != np.asarray(trace[f"{name}_observed"]["value"])
            changed = retrace_program(program, trace, {name: value + is_imputed})
            if any(
                not np.array_equal(compute_log_prob(other), compute_log_prob(changed[key]), True)
                for key, other in trace.items()
                if other["type"] == "sample"
            ):
                used_sites.add(f"{name}_unobserved")
    return used_sites


def _convert_to_jax(data: Any) -> Any:
    """Return `data` with each NumPy array of numbers as a JAX array."""

    def convert_leaf(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
        return jnp.asarray(leaf) if is_numeric else leaf

    return jax.tree.map(convert_leaf, data)


def _validate_sites(program: BoundProgram, trace: Trace) -> None:
    """Raise ValueError if a site is NaN or impossible, or if the guide cannot represent it."""
    input_names = list_input_sites(trace)
    if not input_names:
        raise ValueError("The program has no latent site to fit.")
    for name, site in trace.items():
        if site["type"] == "mutable":
            raise ValueError(f"Site {name!r} is mutable state, which is unsupported.")
        is_computed = site["type"] in ("sample", "deterministic") and not site.get("is_observed")
        if is_computed and f"{name}_observed" not in trace and np.isnan(site["value"]).any():
            raise ValueError(f"Site {name!r} yields NaN.")
        if site["type"] == "sample":
            _validate_density(name, site)

    other_trace = retrace_program(program, trace, {k: perturb_site(trace[k]) for k in input_names})
    if other_trace.keys() != trace.keys():
        name = min(other_trace.keys() ^ trace.keys())
        raise ValueError(f"Site {name!r} exists only for some values of the other sites.")
    for name in filter(lambda name: is_latent(trace[name]), input_names):
        leaves = (jax.tree.leaves(sites[name]["fn"].support) for sites in (trace, other_trace))
        if not all(map(np.array_equal, *leaves)):
            raise ValueError(f"Site {name!r} is unsupported, as its limits depend on another site.")


def _validate_density(name: str, site: dict[str, Any]) -> None:
    value = np.asarray(site["value"])
    if site["is_observed"] and not is_factor(site):
        mask = find_mask(site["fn"])
        is_valid = np.asarray(site["fn"].support(value))
        if mask is None and np.isnan(value).any():
            raise ValueError(
                f"Site {name!r} yields NaN. If data are missing, use ppf.models.observe."
            )
        if mask is None and not is_valid.all():
            raise ValueError(
                f"Site {name!r} observes {np.sum(~is_valid)} value(s) outside its support, "
                f"{site['fn'].support}."
            )
    try:
        log_prob = compute_log_prob(site)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Site {name!r} has no density at its value: {error}") from error
    if np.isnan(log_prob).any():
        raise ValueError(f"Site {name!r} yields NaN.")


def list_input_sites(trace: Trace) -> tuple[str, ...]:
    """Return the names of the latent sites, then those of the `numpyro.param` sites."""
    latent_names = [name for name, site in trace.items() if is_latent(site)]
    param_names = [name for name, site in trace.items() if site["type"] == "param"]
    return (*latent_names, *param_names)


def list_reported_sites(trace: Trace) -> tuple[str, ...]:
    """Return the names of the sites that belong in `Fit.mean`.

    That excludes the data, the prediction, factors, and the parameters of stock priors, which are
    named `site.argument`.
    """
    excluded = {find_observed_site(trace)["name"], PREDICTION_SITE}
    excluded |= {f"{name}_{suffix}" for name in trace for suffix in ("observed", "unobserved")}
    value_names = [
        name
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic") and np.size(site["value"])
    ]
    param_names = [
        name
        for name, site in trace.items()
        if site["type"] == "param" and not name.endswith(STOCK_PARAM_SUFFIXES)
    ]
    return tuple(name for name in (*value_names, *param_names) if name not in excluded)
