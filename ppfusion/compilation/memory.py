"""The bound on compiled programs in memory, which is enforced between fits.

The executables of `compile_program` are freed one at a time. Smaller functions stay in JAX's own
caches, which can only be cleared all at once. That happens when the package's share of them has
grown large, and never because of the user's functions.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from ppfusion.compilation import programs

TRACE_EVENT, LOWERING_EVENT = "jaxpr_trace_duration", "jaxpr_to_mlir_module_duration"


@dataclass(frozen=True)
class MemoryConfig:
    """Limits that keep a process under 1.5 GB, of which the libraries take 0.4 GB."""

    max_program_count: int = 20
    """Each executable of `compile_program` holds about 20 MB."""
    max_bytes: float = 200e6
    """Of JAX's caches. JAX does not report their size, so the next two estimate it."""
    bytes_per_executable: float = 0.6e6
    """Even that of a single operation holds this much."""
    bytes_per_trace_second: float = 40e6
    """A larger function takes longer to trace, and holds more code in proportion."""


CONFIG = MemoryConfig()


@dataclass
class _CacheUsage:
    """The package's share of JAX's caches since it last cleared them, as estimated."""

    total_bytes: float = 0.0
    largest_fit_bytes: float = 0.0
    """One fit's share is exempt, so that repeating a large fit never compiles it again."""
    active_fit_count: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


_USAGE = _CacheUsage()


def _record_event(event: str, duration_secs: float, **metadata: Any) -> None:
    """Count a trace that the package caused, unless `compile_program` owns its executable."""
    if event.endswith((TRACE_EVENT, LOWERING_EVENT)):
        frames = traceback.walk_stack(sys._getframe(1))
        modules = {frame.f_globals.get("__name__", "") for frame, _ in frames}
        if programs.__name__ not in modules and any(m.startswith("ppfusion.") for m in modules):
            _USAGE.total_bytes += CONFIG.bytes_per_trace_second * duration_secs
            _USAGE.total_bytes += CONFIG.bytes_per_executable * event.endswith(LOWERING_EVENT)


jax.monitoring.register_event_duration_secs_listener(_record_event)


@contextmanager
def limit_compiled_memory() -> Iterator[None]:
    """Enclose a fit. If no other is running, first free what earlier fits left over the limits."""
    with _USAGE.lock:
        if not _USAGE.active_fit_count:
            programs.evict_programs(CONFIG.max_program_count)
            if _USAGE.total_bytes - _USAGE.largest_fit_bytes > CONFIG.max_bytes:
                jax.clear_caches()
                _USAGE.total_bytes = _USAGE.largest_fit_bytes = 0.0
        _USAGE.active_fit_count += 1
        initial_bytes = _USAGE.total_bytes
    try:
        yield
    finally:
        with _USAGE.lock:
            _USAGE.active_fit_count -= 1
            fit_bytes = _USAGE.total_bytes - initial_bytes
            _USAGE.largest_fit_bytes = max(_USAGE.largest_fit_bytes, fit_bytes)
