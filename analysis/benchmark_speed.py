"""Time and memory of each job: cold and warm, small and ten times larger."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn.decomposition import NMF

import ppfusion as ppf
from analysis.benchmark_separation import simulate_large_scene
from analysis.harness import (
    call_in_subprocess,
    print_figures,
    read_memory_bytes,
    run_benchmark,
    time_call,
)
from analysis.scores import source_snr, spectral_angle
from ppfusion import priors, simulate
from ppfusion.inference.coordinate_ascent import SolverConfig, maximize_elbo
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table
from ppfusion.separation.updates import run_sweep


def simulate_job(name, factor, seed):
    """The data, the truth and the options."""
    if name == "separate":
        y, truth, _ = simulate.drawings(seed, size=round(128 * factor**0.5))
        return y, truth, {}
    if name == "deconvolve":
        truth = simulate.drawing(np.random.default_rng(seed), round(128 * factor**0.5))
        return (
            simulate.blurred(truth, simulate.kernel("disc"), 0.01),
            truth[None],
            {"kernel_size": 9},
        )
    y, truth, _ = simulate.microphones(simulate.hum(seed, 32_000 * factor), seed)
    return y, truth[None], {"kernel_size": 11}


def measure_api_call(name, factor, seed):
    function, (y, truth, options) = getattr(ppf, name), simulate_job(name, factor, seed)
    jax.numpy.zeros(1).block_until_ready()
    before = read_memory_bytes("VmRSS")
    (_, cold), (fit, warm) = (time_call(function, y, **options) for _ in range(2))
    estimate = fit.mean["sources"] if name != "fuse" else [fit.mean["signal"]]
    figures = {
        "cold": cold,
        "warm": warm,
        "MB": (read_memory_bytes() - before) / 1e6,
        "snr": source_snr(truth, estimate).mean(),
    }
    return figures


def time_command(*arguments, cache):
    """Return the seconds that Python takes with those arguments."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    command = [sys.executable, *map(str, arguments)]
    return time_call(subprocess.run, command, env=environment, check=True, capture_output=True)[1]


def measure_jobs(options):
    for name in ("separate", "deconvolve", "fuse"):
        for factor in (1, 10):
            print_figures(
                f"{name} x {factor}",
                **call_in_subprocess(
                    "analysis.benchmark_speed", "measure_api_call", name, factor, options.seed
                ),
            )


def measure_many_tables(options):
    rng = np.random.default_rng(options.seed)
    for index in range(300):
        shape = rng.integers(10, 65), rng.integers(100, 1001)
        ppf.separate(simulate.spectra(options.seed + index, 3, *shape).y)
        if index % 50 == 49:
            print_figures(f"{index + 1} tables", peak_GB=read_memory_bytes() / 1e9)


def measure_small_table(options):
    with tempfile.TemporaryDirectory() as directory:
        path, seconds = Path(directory) / "spectra.csv", []
        for run, shape in enumerate([(30, 300), (30, 300), (27, 320)]):
            y = simulate.spectra(options.seed + run, 3 + run, *shape).y
            pd.DataFrame(y, [f"s{n}" for n in range(len(y))], 400.0 + np.arange(shape[1])).to_csv(
                path
            )
            seconds.append(
                time_command(
                    "-m", "ppfusion", "separate", path, "-o", f"{directory}/{run}", cache=directory
                )
            )
        imports = min(
            time_command("-c", "import jax, numpyro, xarray, matplotlib.pyplot", cache=directory)
            for _ in range(2)
        )
        print_figures(
            "30 x 300 to a report",
            first=seconds[0],
            second=seconds[1],
            similar_shape=seconds[2],
            imports=imports,
        )
    ppf.separate(y)._repr_html_()
    fit, fit_seconds = time_call(ppf.separate, y)
    draw_seconds, page_seconds = time_call(lambda: fit.draws)[1], time_call(fit._repr_html_)[1]
    print_figures("after compilation", fit=fit_seconds, draws=draw_seconds, page=page_seconds)


def measure_sweep(options):
    y, _ = simulate_large_scene(options.seed)
    table = Table(y, float(y.std()), priors.LaplaceMixture(), priors.HalfLaplace())
    solver = SeparationSolver(table, 20, SolverConfig(max_sweeps=20))
    start, seconds = next(solver.initialize_states(8)), {}
    for name, is_exact in (("subspace_sweep", np.False_), ("exact_sweep", np.True_)):
        data = replace(solver.data, compression=solver.compression._replace(is_exact=is_exact))
        arguments = run_sweep, data, start, solver.solver_config, -np.inf
        seconds[name] = min(time_call(maximize_elbo, *arguments)[1] for _ in range(2)) / 20
    mixing = np.ones((8, 200), np.float32)
    products = min(time_call(lambda: (mixing @ y) @ y.T)[1] for _ in range(5))
    print_figures("200 x 262,144", **seconds, two_products=products)


def measure_count_selection(options):
    tables = {"30 x 300": simulate.spectra(options.seed, 4).y}
    for kind in ("dirichlet", "particles", "pairs"):
        tables[f"200 x 16,384, {kind}"] = simulate_large_scene(options.seed, 16_384, kind)[0]
    compare_counts = partial(ppf.compare, ppf.models.separation, num_sources=range(1, 11))
    for name, y in tables.items():
        compare_counts(y)
        ppf.separate(y)
        fit, separate_seconds = time_call(ppf.separate, y)
        table, compare_seconds = time_call(compare_counts, y)
        peers = [NMF(count, random_state=0) for count in range(1, 11)]
        print_figures(
            f"1 to 10 sources, {name}",
            counts=(
                fit.num_sources,
                *(int(table[key].idxmax()) for key in ("probability", "elbo")),
            ),
            separate=separate_seconds,
            compare=compare_seconds,
            ten_nmf=sum(time_call(peer.fit, y.clip(0))[1] for peer in peers),
        )


def compare_with_mofa(options):
    """Its factors may rotate, so both are judged by how well they remove the noise."""
    from mofapy2.run.entry_point import entry_point

    y, sources, mixing = simulate.spectra(options.seed, 5, 100, 2000)
    ppf.separate(y, num_sources=5)
    fit, own_seconds = time_call(ppf.separate, y, num_sources=5)
    with contextlib.redirect_stdout(io.StringIO()):
        peer = entry_point()
        peer.set_data_options(center_groups=False)
        peer.set_data_matrix([[y.copy()]], likelihoods=["gaussian"])
        peer.set_model_options(factors=5)
        peer.set_train_options(seed=0)
        peer_seconds = time_call(peer.build)[1] + time_call(peer.run)[1]
    factors, weights = (
        peer.model.getExpectations()["Z"]["E"],
        peer.model.getExpectations()["W"][0]["E"],
    )
    errors = [
        np.std(one - mixing @ sources) / y.std()
        for one in (fit.predict().values, factors @ weights.T)
    ]
    print_figures(
        "100 x 2000",
        seconds=own_seconds,
        error=errors[0],
        angle=spectral_angle(sources, fit.mean["sources"]),
    )
    print_figures(
        "mofapy2",
        seconds=peer_seconds,
        error=errors[1],
        angle=spectral_angle(sources, weights.T * np.sign(weights.sum(0))[:, None]),
    )


if __name__ == "__main__":
    run_benchmark(
        __doc__,
        (
            measure_jobs,
            measure_small_table,
            measure_many_tables,
            measure_sweep,
            measure_count_selection,
            compare_with_mofa,
        ),
    )
