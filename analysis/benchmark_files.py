"""Time and memory of reading large CSV files, against pandas, and a survey of instrument files.

python -m analysis.benchmark_files [--megabytes 100] [--instruments DIRECTORY]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from ppfusion.io.reading import read

# The number of values in a row, whether the rows have text labels, and the encoding.
LAYOUTS = {
    "tall, 1 spectrum": (1, False, "ascii"),
    "tall, 20 spectra": (20, False, "ascii"),
    "labelled, 200 bins": (200, True, "ascii"),
    "wide, 2,000 bins": (2_000, True, "ascii"),
    "the same with a byte order mark": (2_000, True, "utf-8-sig"),
    "wide, 100,000 bins": (100_000, True, "ascii"),
}


def write_table(
    path: Path, column_count: int, is_labelled: bool, encoding: str, megabytes: float
) -> None:
    """Write rows of random values with six decimals, until the file has the given size."""
    rng = np.random.default_rng(0)
    rows = rng.random((max(50_000 // column_count, 4), column_count))
    lines = [",".join(f"{value:.6f}" for value in row) for row in rows]
    names = [f"{400 + 0.5 * n}" if is_labelled else f"s{n}" for n in range(column_count)]
    with path.open("w", encoding=encoding) as stream:
        size = stream.write(",".join(["sample" if is_labelled else "wavelength", *names]) + "\n")
        index = 0
        while size < megabytes * 1e6:
            label = f"s{index}" if is_labelled else f"{400 + index / 1000:.3f}"
            size += stream.write(f"{label},{lines[index % len(lines)]}\n")
            index += 1


def measure_reader(reader_name: str, path: Path) -> tuple[float, float]:
    """Return the CPU seconds of one read, and the peak bytes of the whole process."""
    start = time.process_time()
    if reader_name == "pandas":
        pd.read_csv(path, index_col=0)
    else:
        read(path)
    return time.process_time() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_in_new_process(reader_name: str, path: Path) -> tuple[float, float]:
    """Measure in a fresh interpreter, so that the peak memory belongs to this read."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(measure_reader, reader_name, path).result()


def print_csv_costs(megabytes: float, repeat_count: int) -> None:
    """Print a row of a Markdown table for each layout, with the best of several runs."""
    print("| Layout | ppfusion | pandas | Time ratio | Peak memory / file size |")
    print("|---|---|---|---|---|")
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for name, layout in LAYOUTS.items():
            write_table(path, *layout, megabytes)
            (seconds, peak), (pandas_seconds, _) = (
                min(measure_in_new_process(reader, path) for _ in range(repeat_count))
                for reader in ("ppfusion", "pandas")
            )
            print(
                f"| {name} | {seconds:.2f} s | {pandas_seconds:.2f} s | "
                f"{seconds / pandas_seconds:.2f} | {peak / path.stat().st_size:.1f} |",
                flush=True,
            )


def print_instrument_survey(directory: Path) -> None:
    """Print the shape that is read from each file, or its error."""
    for path in sorted(directory.iterdir()):
        try:
            print(path.name, dict(read(path).sizes))
        except ValueError as error:
            print(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--instruments", type=Path, help="a directory of instrument exports")
    arguments = parser.parse_args()
    if arguments.instruments:
        print_instrument_survey(arguments.instruments)
    print_csv_costs(arguments.megabytes, arguments.repeats)


if __name__ == "__main__":
    main()
