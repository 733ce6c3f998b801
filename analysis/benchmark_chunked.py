"""A cube of four times the workers' memory limit, on one and on two worker processes."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from distributed import Client

import ppfusion as ppf
from analysis.benchmark_separation import simulate_large_scene
from analysis.harness import (
    call_in_subprocess,
    print_figures,
    read_memory_bytes,
    run_benchmark,
    time_call,
)
from analysis.scores import source_snr
from ppfusion import validation

PIXELS_PER_SLAB = 2**14
MEMORY_LIMIT = 1e9


def write_cube(path, seed, byte_count):
    """Write 200 channels of 8 materials to a .npy file, and return the first slab's fractions."""
    mixing = simulate_large_scene(seed, 1)[1].astype("f4")
    slab_count = int(np.ceil(byte_count / (4 * len(mixing) * PIXELS_PER_SLAB)))
    shape = slab_count, PIXELS_PER_SLAB, len(mixing)
    np.lib.format.open_memmap(path, "w+", "f4", shape)
    for index in reversed(range(slab_count)):
        rng = np.random.default_rng([seed, index])
        fractions = rng.dirichlet(np.full(8, 0.3), PIXELS_PER_SLAB).astype("f4")
        noise = 0.01 * rng.standard_normal(shape[1:], "f4")
        np.load(path, "r+")[index] = fractions @ mixing.T + noise
    return fractions.T


def fit_on_workers(directory, worker_count):
    """Each worker has one core, and is killed by its nanny if it passes `MEMORY_LIMIT`."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": MEMORY_LIMIT}
    with Client(n_workers=worker_count, threads_per_worker=1, **options) as client:
        process_ids = client.run(os.getpid)
        for core, process_id in enumerate(process_ids.values()):
            command = ["taskset", "-apc", str(core), str(process_id)]
            subprocess.run(command, check=True, capture_output=True)
        y = ppf.read(Path(directory, "cube.npy"), chunked=True)
        fit, fit_seconds = time_call(ppf.separate, y, channel_axis=-1)
        _, save_seconds = time_call(fit.save, Path(directory, "fit.nc"), overwrite=True)
        return {
            "count": fit.num_sources,
            "elbo": f"{fit.elbo:,.0f}",
            "passes": fit.history.sizes["sweep"],
            "fit_seconds": fit_seconds,
            "save_seconds": save_seconds,
            "worker_cpu_seconds": sum(client.run(lambda: time.process_time()).values()),
            "worker_peak_GB": max(client.run(read_memory_bytes).values()) / 1e9,
            "client_peak_GB": read_memory_bytes() / 1e9,
            "restarted": client.run(os.getpid) != process_ids,
        }


def measure_cube(options):
    """Each run on workers has a new process, so that none reuses another's compilation."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cube.npy")
        truth = write_cube(path, options.seed, 4 * MEMORY_LIMIT)

        def compute_snr(fit):
            return source_snr(truth, fit.mean["sources"][:, 0].values).mean()

        for worker_count in (2, 1):
            figures = call_in_subprocess(
                "analysis.benchmark_chunked", "fit_on_workers", directory, worker_count
            )
            snr = compute_snr(ppf.load(Path(directory, "fit.nc")))
            print_figures(f"{worker_count} worker(s)", **figures, snr=snr)
        y = np.load(path)
        # The reference exceeds the size limit of data in memory, and needs about 11 GB.
        with mock.patch.object(validation, "MAX_CELLS", y.size):
            fit, seconds = time_call(ppf.separate, y, channel_axis=-1)
        elbo, snr = f"{fit.elbo:,.0f}", compute_snr(fit)
        print_figures("in memory", count=fit.num_sources, elbo=elbo, snr=snr, seconds=seconds)
        print_figures("in memory", peak_GB=read_memory_bytes() / 1e9)


if __name__ == "__main__":
    run_benchmark(__doc__, (measure_cube,))
