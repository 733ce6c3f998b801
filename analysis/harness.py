"""What the scripts share: options, timing, and the printing of results."""

import argparse
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

# The arguments of `separate` that give the model of Miskin & MacKay, with nothing added.
PAPER_MODEL = {
    "prior": "sparse",
    "noise": "gaussian",
    "model_error": 0,
    "baseline": "none",
    "drift": False,
}


def time_call(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return result, time.perf_counter() - start


def time_cpu(function, *args, **options):
    """As `time_call`, in CPU seconds, which other processes on the machine barely change."""
    start = time.process_time()
    result = function(*args, **options)
    return result, time.process_time() - start


def print_figures(case, **figures):
    def format_value(value):
        return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)

    pairs = ", ".join(
        f"{name.replace('_', ' ')} {format_value(value)}" for name, value in figures.items()
    )
    print(f"{case}: {pairs}", flush=True)


def read_memory_bytes(field="VmHWM"):
    """This process's peak (or with VmRSS, present) resident bytes. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def call_in_subprocess(module, function, *args):
    """Call a function in a new process, so that its peak memory is its own."""
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{args!r})))"
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def run_benchmark(description, cases, need_data=()):
    """Run the cases named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", choices=[case.__name__ for case in cases])
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    parser.add_argument("--seed", type=int, default=int(time.time()) % 10**6 * 100)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    print(f"first seed {options.seed}")
    warnings.simplefilter("ignore")
    for case in cases:
        if options.cases and case.__name__ not in options.cases:
            continue
        if case in need_data and options.data is None:
            print(f"{case.__name__}: skipped, as it needs --data")
        else:
            case(options)


def get_seeds(options, fewer=1):
    return range(options.seed, options.seed + max(options.repeats // fewer, 1))


def parse_figure_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/figures"))
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    return options


def save_figure(figure, options, name):
    figure.savefig(options.output / f"{name}.png", dpi=110)
    print(options.output / f"{name}.png")


def plot_image_grid(rows, cmap="gray_r", size=1.8):
    """A figure with one row of pictures for each title in `rows`."""
    from matplotlib.figure import Figure

    columns = max(map(len, rows.values()))
    figure = Figure((size * columns + 0.4, size * len(rows)), layout="constrained")
    axes = figure.subplots(len(rows), columns, squeeze=False)
    for row, (title, pictures) in zip(axes, rows.items()):
        row[0].set_ylabel(title)
        for ax, picture in zip(row, pictures):
            ax.imshow(picture, cmap)
            ax.set(xticks=[], yticks=[])
        for ax in row[len(pictures) :]:
            ax.set_visible(False)
    return figure


def plot_histograms(groups):
    from matplotlib.figure import Figure

    figure = Figure((10, 3), layout="constrained")
    for ax, (title, pixels) in zip(figure.subplots(1, len(groups), sharey=True), groups.items()):
        ax.hist(np.ravel(pixels), 80, log=True, density=True)
        ax.set(title=title, xlabel="intensity")
    return figure
