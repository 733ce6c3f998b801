"""Reuse of compiled functions between fits of one program to the same data.

A program is a closure, whose identity says nothing about the globals and arrays that it reads. The
cache is therefore keyed on the computation that the program traces to, constants included.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

# Each entry holds tens of megabytes of machine code, and a copy of the data.
CACHED_PROGRAM_COUNT = 4


def _iterate_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield the value of every constant and literal in `jaxpr`, and in those nested in it."""
    yield from getattr(jaxpr, "consts", ())
    variables = [*jaxpr.outvars, *(item for equation in jaxpr.eqns for item in equation.invars)]
    yield from (variable.val for variable in variables if isinstance(variable, Literal))
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for item in value if isinstance(value, tuple | list) else [value]:
                if hasattr(item, "eqns"):
                    yield from _iterate_constants(item)


def compute_fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Return a digest of the computation `function(*arguments)`, whatever the arguments' values."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    digest = hashlib.sha256(f"{jax.tree.structure((arguments, shapes))} {jaxpr}".encode())
    for value in _iterate_constants(jaxpr):  # The text of a jaxpr omits the values of arrays.
        is_key = isinstance(value, jax.Array) and jax.numpy.issubdtype(
            value.dtype, jax.dtypes.prng_key
        )
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return digest.hexdigest()


@lru_cache(CACHED_PROGRAM_COUNT)
def get_compilation_cache(fingerprint: str) -> dict[Any, Any]:
    """Return the dictionary that holds the compiled functions of the program `fingerprint`."""
    return {}
