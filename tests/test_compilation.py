"""The caches of compiled programs, and the progress line."""

import io
import os
import sys
import time
import warnings
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import ppfusion as ppf
from ppfusion import priors, progress
from ppfusion.compilation import disk, memory, programs
from ppfusion.distributions.truncated_normal import compute_entropy

TRACED_SHAPES = []


@programs.compile_program("prior")
def scale_values(values, prior, factor=2.0):
    TRACED_SHAPES.append(values["x"].shape)
    return {"scaled": factor * values["x"], "sign": jnp.asarray(prior.mirrored)}


@dataclass(frozen=True)
class UserPrior:
    mirrored: bool = False


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    """An empty default cache. The session's settings are restored afterwards."""
    if sys.platform != "linux":
        pytest.skip("XDG_CACHE_HOME applies to Linux")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk.TRACE_STORE, "directory", None)
    previous_directory = jax.config.jax_compilation_cache_dir
    with warnings.catch_warnings(action="error"):
        yield tmp_path / "ppfusion"
    jax.config.update("jax_compilation_cache_dir", previous_directory)
    reset_cache()


@pytest.fixture
def executables(monkeypatch):
    """An empty cache in memory, as in a new process."""
    TRACED_SHAPES.clear()
    monkeypatch.setattr(programs, "_PROGRAMS", {})
    return programs._PROGRAMS


def test_cache_keeps_the_most_recently_used_entries(tmp_path):
    for index, name in enumerate(["old-cache", "recent-cache", "new-cache", "other"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (index, index))
    disk.prune_cache(tmp_path, 250)
    assert {path.name for path in tmp_path.iterdir()} == {"recent-cache", "new-cache", "other"}


def test_cache_is_private_and_replaces_a_truncated_executable(cache_home):
    cache_home.mkdir(mode=0o755)

    def compile_function():
        assert ppf.enable_compilation_cache() == cache_home
        assert jax.jit(lambda x: x + 1)(np.float32(1)) == 2

    compile_function()
    assert cache_home.stat().st_mode & 0o777 == 0o700
    (entry,) = cache_home.glob("jit__lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    compile_function()
    assert entry.stat().st_size > 20


def test_stored_trace_is_reused_unless_damaged_or_stale(cache_home, executables, monkeypatch):
    monkeypatch.setattr(disk, "VERSIONED_PACKAGES", disk.VERSIONED_PACKAGES | {"tests"})
    ppf.enable_compilation_cache()

    def count_traces(prior=priors.LaplaceMixture()):
        executables.clear()
        result = scale_values({"x": np.arange(3.0)}, prior)
        assert result["scaled"].tolist() == [0, 2, 4] and result["sign"] == prior.mirrored
        return len(TRACED_SHAPES)

    assert [count_traces(), count_traces()] == [1, 1]
    (entry,) = cache_home.glob("trace-*")
    for expected, content in enumerate([entry.read_bytes()[:-9], b""], 2):
        entry.write_bytes(content)
        assert [count_traces(), count_traces()] == [expected, expected]
    assert count_traces(priors.LaplaceMixture(mirrored=True)) == 4
    monkeypatch.setattr(disk.TRACE_STORE, "code_digest", "another version")
    assert count_traces() == 5


def test_trace_that_depends_on_user_code_is_not_stored(cache_home):
    ppf.enable_compilation_cache()
    assert disk.TRACE_STORE.find_path((priors.HalfLaplace(), compute_entropy)) is not None
    for key in (UserPrior(), UserPrior, jax.tree.structure({"x": 1}), lambda: None):
        is_stored = disk.TRACE_STORE.find_path(key) is not None
        assert is_stored == isinstance(key, jax.tree_util.PyTreeDef)


def test_prefetched_program_is_traced_once_with_the_callers_precision(executables):
    arguments = {"x": np.full(2, 1 + 1e-12)}, UserPrior()
    with jax.enable_x64(True):
        programs.prefetch_program(scale_values, *arguments)
        assert TRACED_SHAPES == [(2,)]
        assert scale_values(*arguments)["scaled"].tolist() == [2 + 2e-12] * 2
    assert TRACED_SHAPES == [(2,)]


def test_eviction_keeps_the_last_fit_and_the_most_recent_programs(executables):
    def run_fit(*sizes):
        programs.evict_programs(2)
        for size in sizes:
            scale_values({"x": np.ones(size)}, UserPrior())

    run_fit(1, 2, 3)
    run_fit(1, 2, 3)
    assert TRACED_SHAPES == [(1,), (2,), (3,)]
    run_fit(1)
    run_fit(1, 3, 2)
    assert TRACED_SHAPES[3:] == [(2,)]


def test_only_the_packages_traces_clear_the_caches_of_jax(monkeypatch, executables):
    clear_counts = []
    monkeypatch.setattr(jax, "clear_caches", lambda: clear_counts.append(1))
    monkeypatch.setattr(memory, "_USAGE", memory._CacheUsage())
    monkeypatch.setattr(memory, "CONFIG", replace(memory.CONFIG, max_bytes=0))

    def count_clears(function, size):
        with memory.limit_compiled_memory():
            function(np.ones(size, "f4"))
        return len(clear_counts)

    assert [count_clears(jnp.sin, size) for size in (41, 42, 43)] == [0, 0, 0]
    assert [count_clears(compute_entropy, size) for size in (44, 45, 46)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("option", "is_terminal", "is_notebook", "is_shown"),
    [(None, 0, 0, 0), (None, 1, 0, 1), (None, 0, 1, 1), (False, 1, 1, 0), (True, 0, 0, 1)],
)
def test_progress_appears_without_sweeps(monkeypatch, option, is_terminal, is_notebook, is_shown):
    stream = io.StringIO()
    stream.isatty = lambda: bool(is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL", 0.01)
    if is_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with progress.show_progress(option) as outer, progress.show_progress(option) as inner:
        assert outer == inner
        deadline = time.monotonic() + 10
        while outer and not stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert ("Fitting: 0 sweeps" in stream.getvalue()) == bool(is_shown)
