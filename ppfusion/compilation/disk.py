"""The cache of traced and compiled programs on disk: private, bounded, and self-repairing.

JAX's persistent cache skips compilation but not tracing, which takes about as long. The package's
own programs are therefore also stored as `jax.export` serializes them.
"""

import hashlib
import io
import os
import pickle
import re
import warnings
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from ppfusion.atomic_files import stage_file

READ_FAILURE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")
ENTRY_SUFFIX = "-cache"
# A program that refers to any other code is not stored, since that code can change between runs.
VERSIONED_PACKAGES = {"builtins", "jax", "jaxlib", "numpy", "numpyro", "ppfusion"}


@dataclass(frozen=True)
class CacheConfig:
    """The limit on the cache."""

    max_bytes: int = 500_000_000
    """Enough for the compilations of hundreds of shapes."""


class _KeyPickler(pickle.Pickler):
    """Pickles equal keys to equal bytes, and rejects code outside `VERSIONED_PACKAGES`."""

    def __init__(self, stream: io.BytesIO):
        super().__init__(stream)
        self.fast = True  # The memo would record which of the key's objects are identical.

    def reducer_override(self, value: Any) -> Any:
        module = getattr(value, "__module__", None) or type(value).__module__
        if module.partition(".")[0] not in VERSIONED_PACKAGES:
            raise pickle.PicklingError(f"{module} has no version in the cache's keys.")
        return NotImplemented


@dataclass
class TraceStore:
    """The serialized traces in the cache directory."""

    directory: Path | None = None
    """None until `enable_compilation_cache` is called."""
    code_digest: str = ""
    """Identifies the package's source and its libraries' versions."""

    def find_path(self, key: Any) -> Path | None:
        """Return the file for the program that `key` identifies, or None if it is not stored."""
        if self.directory is None:
            return None
        stream = io.BytesIO()
        try:
            _KeyPickler(stream).dump((self.code_digest, jax.default_backend(), key))
        except pickle.PicklingError, AttributeError, TypeError, ValueError:
            return None
        digest = hashlib.sha256(stream.getvalue()).hexdigest()
        return self.directory / f"trace-{digest}{ENTRY_SUFFIX}"


TRACE_STORE = TraceStore()


def load_or_create[T](path: Path, create_value: Callable[[], T]) -> T:
    """Return the value stored at `path`. If that is missing or damaged, create and store it."""
    with suppress(OSError, EOFError, zstd.ZstdError):
        value: T = pickle.loads(zstd.decompress(path.read_bytes()))
        return value
    value = create_value()
    options = {int(zstd.CompressionParameter.checksum_flag): 1}
    with suppress(OSError), stage_file(path, overwrite=True) as temporary_path:
        temporary_path.write_bytes(zstd.compress(pickle.dumps(value), options=options))
    return value


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Remove the least recently used entries, until the rest fit in `max_bytes`."""
    statuses = {}
    for path in directory.glob(f"*{ENTRY_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process may be pruning too
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda p: -max(statuses[p].st_atime, statuses[p].st_mtime)):
        total_bytes += statuses[path].st_size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


def _compute_code_digest() -> str:
    digest = hashlib.sha256(f"{jax.__version__} {np.__version__} {numpyro.__version__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _remove_damaged_entries_on_read(directory: Path) -> None:
    """JAX warns of a damaged entry and never replaces it, so remove it when that warning comes."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if match := READ_FAILURE.match(str(message)):
            for path in directory.glob(f"*{ENTRY_SUFFIX}"):
                if path.name.startswith(f"{match[1]}-"):
                    path.unlink(missing_ok=True)
        else:
            show_warning(message, *arguments, **options)

    warnings.filterwarnings("always", READ_FAILURE.pattern)
    warnings.showwarning = handle_warning


def enable_compilation_cache(directory: str | Path | None = None) -> Path:
    """Keep traced and compiled programs on disk, so that later processes skip both steps.

    This sets JAX's persistent cache for the whole process. The cache holds executable code and can
    hold data as constants, so no other user should have access to it.

    Args:
        directory: Defaults to `JAX_COMPILATION_CACHE_DIR`, or else to the command's cache in the
            user's cache directory. Only that last one is made private and pruned to 500 MB.

    Returns:
        The cache's directory.

    Raises:
        OSError: The directory cannot be created or made private.
    """
    directory = directory or os.environ.get("JAX_COMPILATION_CACHE_DIR")
    path = Path(directory or platformdirs.user_cache_path("ppfusion")).absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not directory:
        path.chmod(0o700)
        prune_cache(path, CacheConfig().max_bytes)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reset_cache()
    _remove_damaged_entries_on_read(path)
    TRACE_STORE.directory, TRACE_STORE.code_digest = path, _compute_code_digest()
    return path
