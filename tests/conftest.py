import gc
import os

# The tests spend their time compiling, in two processes. These must precede the imports.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_multi_thread_eigen=false",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import settings

import ppfusion as ppf
from ppfusion import simulate
from ppfusion.cli import COLLECTION_THRESHOLD
from ppfusion.compilation import disk, memory

# Tests far apart share shapes, so a worker keeps all that it compiles.
memory.CONFIG = memory.MemoryConfig(max_program_count=1000, max_bytes=np.inf)
# A full garbage collection scans all of those programs, which takes seconds.
gc.set_threshold(COLLECTION_THRESHOLD)

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for the workers and the commands that they run, unless one is set."""
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(
        tmp_path_factory.getbasetemp().parent / "compiled"
    )
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", directory)
        yield


@pytest.fixture(autouse=True)
def reset_trace_store():
    """Undo a command's `enable_compilation_cache`.

    A stored trace compiles under another key, so the workers would stop sharing executables.
    """
    yield
    disk.TRACE_STORE.directory = None


@pytest.fixture(scope="session")
def table():
    """60 spectra of 40 bins from 3 sources. Tests share this shape, to compile once."""
    return simulate.spectra(seed=3, num_channels=60, num_bins=40, noise=0.01)


@pytest.fixture(scope="session")
def table_fit(table):
    return ppf.separate(table.y)


@pytest.fixture(scope="session")
def labelled_table(table):
    """The same data transposed, with labels that netCDF, HTML and Matplotlib must not interpret."""
    coords = {
        "shift (1/cm)": ("shift (1/cm)", np.linspace(400, 790, 40), {"units": "1/cm"}),
        "sample": [f"<b>$x_{{{index}$</b>" for index in range(60)],
        "taken": ("sample", pd.date_range("2020-01-01", periods=60)),
    }
    attrs = {"units": "counts", "checked": True, "note": None, "scale_factor": 2.0, "b": {"a": 2}}
    return xr.DataArray(table.y.T, coords, ("shift (1/cm)", "sample"), "run/1", attrs)


@pytest.fixture(scope="session")
def labelled_fit(labelled_table):
    return ppf.separate(labelled_table, channel_axis="sample")
