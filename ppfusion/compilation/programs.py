"""`compile_program`: `jax.jit` for the package's large functions, with a cache that it controls."""

import inspect
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import export

from ppfusion.compilation.disk import TRACE_STORE, load_or_create

# The options of `jax.config` that change a trace or its executable.
TRACE_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_device",
)


class _Signature(NamedTuple):
    """Everything that a trace depends on."""

    function: Callable[..., Any]
    """The decorated function, which pickles by its name."""
    static_arguments: tuple[tuple[str, Hashable], ...]
    tree: Any
    leaf_types: tuple[tuple[tuple[int, ...], Any, bool], ...]
    """The shape, dtype and weak type of each leaf."""
    settings: tuple[Any, ...]


class _Program:
    """A traced function. Threads that need its executable wait for a single compilation."""

    def __init__(self, lowered: Any, result_tree: Any):
        self.result_tree = result_tree
        self._lowered = lowered
        self._executable: Any = None
        self._lock = threading.Lock()

    @property
    def needs_compilation(self) -> bool:
        """Whether no thread has compiled the function, or is compiling it."""
        return self._executable is None and not self._lock.locked()

    def compile_once(self) -> Any:
        """Return the executable, which maps the arguments' leaves to those of the result."""
        with self._lock:
            if self._executable is None:
                self._executable, self._lowered = self._lowered.compile(), None
        return self._executable


# Ordered from the least to the most recently used.
_PROGRAMS: dict[_Signature, _Program] = {}
_USED_SIGNATURES: set[_Signature] = set()
# Threads that need one program wait for a single trace of it.
_LOCK = threading.RLock()
_STATIC_NAMES: dict[Callable[..., Any], tuple[str, ...]] = {}


def evict_programs(max_count: int) -> None:
    """Free all but `max_count` executables, except those used since the last call."""
    for signature in list(_PROGRAMS)[:-max_count]:
        if signature not in _USED_SIGNATURES:
            _PROGRAMS.pop(signature, None)
    _USED_SIGNATURES.clear()


def _trace_signature(signature: _Signature) -> _Program:
    function = inspect.unwrap(signature.function)
    leaf_types = [
        jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
        for shape, dtype, is_weak in signature.leaf_types
    ]
    result_trees = []

    # JAX keys its own caches on this closure by a weak reference, so eviction frees them too.
    @jax.jit
    def run_program(*leaves: Any) -> list[Any]:
        result = function(**dict(signature.static_arguments), **signature.tree.unflatten(leaves))
        result_leaves, result_tree = jax.tree.flatten(result)
        result_trees.append(result_tree)
        return result_leaves

    def export_program() -> tuple[bytearray, Any]:
        return export.export(run_program)(*leaf_types).serialize(), result_trees[0]

    if path := TRACE_STORE.find_path(signature):
        serialized, result_tree = load_or_create(path, export_program)
        loaded_program = jax.jit(export.deserialize(serialized).call)
        return _Program(loaded_program.lower(*leaf_types), result_tree)
    return _Program(run_program.lower(*leaf_types), result_trees[0])


def _get_leaf_type(leaf: Any) -> tuple[tuple[int, ...], Any, bool]:
    if isinstance(leaf, np.ndarray | np.generic):  # `jax.typeof` is slow for these.
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    leaf_type = jax.typeof(leaf)
    return leaf_type.shape, leaf_type.dtype, leaf_type.weak_type


def _prepare_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_Program | None, list[Any]]:
    """Return the program for a call, or None within a trace, and the leaves of the arguments."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    static_arguments = tuple((name, arguments.pop(name)) for name in _STATIC_NAMES[function])
    leaves, tree = jax.tree.flatten(arguments)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return None, leaves
    types = tuple(map(_get_leaf_type, leaves))
    settings = tuple(getattr(jax.config, name) for name in TRACE_SETTINGS)
    signature = _Signature(function, static_arguments, tree, types, settings)
    with _LOCK:
        program = _PROGRAMS.pop(signature, None) or _trace_signature(signature)
        _PROGRAMS[signature] = program
        _USED_SIGNATURES.add(signature)
    return program, leaves


def prefetch_program[**P](function: Callable[P, Any], *args: P.args, **kwargs: P.kwargs) -> None:
    """Start to compile a function of `compile_program` for arguments of these shapes and types.

    This returns after the trace. XLA compiles on about one core and without the GIL, so the
    compilation overlaps the caller's next steps.
    """
    program, _ = _prepare_call(function, args, kwargs)
    if program is not None and program.needs_compilation:
        threading.Thread(target=program.compile_once).start()


def compile_program[**P, R](*static_names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator like `jax.jit(static_argnames=static_names)`, for a module's function.

    Its executables can be freed one at a time, and `enable_compilation_cache` keeps their traces
    between runs. A stored trace is reused until the package's source changes, so the function must
    read no global state that changes at run time.
    """

    def decorate_function(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call_program(*args: P.args, **kwargs: P.kwargs) -> R:
            program, leaves = _prepare_call(call_program, args, kwargs)
            if program is None:
                return function(*args, **kwargs)
            result: R = program.result_tree.unflatten(program.compile_once()(*leaves))
            return result

        vars(call_program)["__signature__"] = inspect.signature(function)  # Parsed only once.
        _STATIC_NAMES[call_program] = static_names
        return call_program

    return decorate_function
