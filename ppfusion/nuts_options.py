"""The settings of NUTS as keyword arguments of every fitting function."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from ppfusion.inference.nuts import NUTSConfig
from ppfusion.validation import validate_choice, validate_integer

INTEGER_MINIMA = {
    "num_chains": 1,
    "num_warmup": 0,
    "num_samples": 1,
    "max_tree_depth": 1,
    "thinning": 1,
}

_NUTS_CONFIG = ContextVar("nuts_config", default=NUTSConfig())  # noqa: B039 - it is immutable


def get_nuts_config() -> NUTSConfig:
    """Return the settings that the running fitting function was called with."""
    return _NUTS_CONFIG.get()


def _validate_settings(settings: dict[str, Any]) -> NUTSConfig:
    config = NUTSConfig(**settings)
    for name, minimum in INTEGER_MINIMA.items():
        validate_integer(name, getattr(config, name), minimum)
    validate_integer("thinning", config.thinning, 1, config.num_samples)
    validate_choice("chain_method", config.chain_method, ("vectorized", "sequential", "parallel"))
    if not 0 < config.target_accept_prob < 1:
        raise ValueError(
            f"target_accept_prob must lie between 0 and 1, not {config.target_accept_prob!r}."
        )
    if not config.step_size > 0:
        raise ValueError(f"step_size must be positive, not {config.step_size!r}.")
    return config


def accept_nuts_options[F: Callable[..., Any]](fit_function: F) -> F:
    """Let a fitting function take the fields of `NUTSConfig` together with `method="nuts"`.

    If its first argument is a program, a name that the program declares goes to the program.
    """

    @wraps(fit_function)
    def run_with_settings(*args: Any, **options: Any) -> Any:
        names = options.keys() & set(NUTSConfig._fields)
        program = options.get("model", args[0] if args else None)
        if names and callable(program):
            names -= inspect.signature(program).parameters.keys()
        if not names:
            return fit_function(*args, **options)
        if options.get("method") != "nuts":
            raise ValueError(f'{", ".join(sorted(names))} can be set only with method="nuts".')
        with _NUTS_CONFIG.set(_validate_settings({name: options.pop(name) for name in names})):
            return fit_function(*args, **options)

    return cast(F, run_with_settings)
