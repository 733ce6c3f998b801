"""Commands and their options. An option that is left out takes the Python function's default."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from fractions import Fraction
from pathlib import Path
from typing import NoReturn


class Parser(ArgumentParser):
    """A parser that reports an error in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        """Print `message`, and exit with status 2."""
        self.exit(2, f"{self.prog}: {message}\n")


def parse_axis(text: str) -> int | str:
    """Parse the number or the name of an axis."""
    return int(text) if text.lstrip("-").isdigit() else text


def parse_counts(text: str) -> int | list[int]:
    """Parse a count such as 3, or a list such as 1-6 or 2,4,8."""
    if text.isdigit():
        return int(text)
    ends = [part.split("-") for part in text.split(",")]
    return [value for end in ends for value in range(int(end[0]), int(end[-1]) + 1)]


def parse_names(text: str) -> str | list[str]:
    """Parse a name, or a comma-separated list of names."""
    return text.split(",") if "," in text else text


def parse_model_error(text: str) -> float | str:
    """Parse a fraction of the data, or "auto"."""
    return text if text == "auto" else float(text)


def _add_output_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the directory for results")
    add("--overwrite", action="store_true", default=False, help="replace earlier results")
    add("-q", "--quiet", action="store_true", default=False, help="show no progress bar")


def _add_reading_options(command: ArgumentParser) -> None:
    command.add_argument("files", nargs="+", metavar="FILE", help="paths or globs")
    add = command.add_argument_group("reading").add_argument
    add("--variable", help="the array, sheet, extension or spectrum to read, if there are several")
    add("--spectra", choices=("rows", "columns"), help="where a table's spectra lie")
    add("--header", action=BooleanOptionalAction, help="a table's first numbers label its columns")
    add("--index", action=BooleanOptionalAction, help="its first column of numbers labels its rows")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a table's decimal mark: . or ,")


def _add_fitting_options(command: ArgumentParser) -> None:
    _add_reading_options(command)
    _add_output_options(command)
    add = command.add_argument
    add("--uncertainty", action="store_true", help="write each result's standard deviation too")
    add(
        "--channel-axis",
        type=parse_axis,
        metavar="AXIS",
        help="the axis of channels, by number or name",
    )
    add = command.add_argument_group("data larger than memory").add_argument
    add("--chunked", action="store_true", help="work through the file in chunks, with Dask")
    add("--scheduler", metavar="ADDRESS", help="do that on a Dask cluster")
    add("--checkpoint", metavar="DIR", help="keep finished chunks there, and resume from them")
    add = command.add_argument_group("fitting").add_argument
    add(
        "--noise",
        type=parse_names,
        metavar="NAME",
        help="auto, gaussian, channel, bin, student_t, poisson, or terms such as shot+outliers",
    )
    add("--noise-file", metavar="FILE", help="known standard deviations, laid out like the data")
    add("--method", choices=("ensemble", "svi", "nuts"), help="ensemble, or svi for your own model")
    add(
        "--model",
        type=parse_names,
        metavar="FILE.py:NAME",
        help="your own program, or separation, deconvolution or fusion",
    )
    add("--check", action="store_true", help="add the slower diagnostics and estimates of evidence")
    add("--seed", type=int, help="seeds the starting points")
    add("--max-sweeps", type=int, metavar="N", help="the limit on each run of updates")


def _add_source_options(command: ArgumentParser, accepts_lists: bool = False) -> None:
    add = command.add_argument_group("sources").add_argument
    count_type, name_type = (parse_counts, parse_names) if accepts_lists else (int, str)
    add("--num-sources", type=count_type, metavar="N", help="inferred if left out")
    add("--max-sources", type=int, metavar="N", help="caps the inferred count")
    add(
        "--prior",
        type=name_type,
        metavar="NAME",
        help="auto, sparse, smooth; abundance for a scene; points or photo to deconvolve",
    )
    add("--mixing-prior", type=name_type, metavar="NAME", help="the prior on the mixing weights")


def _add_constraint_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("what is known").add_argument
    add(
        "--baseline",
        type=parse_names,
        metavar="NAME",
        help="auto, offset, none, flat, linear or smooth",
    )
    add(
        "--model-error",
        type=parse_model_error,
        metavar="FRACTION",
        help="the misfit to tolerate, as 0.02; chosen if left out",
    )
    add("--no-drift", dest="drift", action="store_false", help="the spectral axis does not move")
    add("--known-sources", metavar="FILE", help="the first sources; empty cells are free")
    add("--known-mixing", metavar="FILE", help="a row of weights for each of the first sources")
    add("--sum-to-one", action="store_true", help="each channel's weights are fractions")


def _add_blur_options(command: ArgumentParser, accepts_lists: bool = False) -> None:
    add = command.add_argument_group("point spread function (PSF)").add_argument
    count_type, name_type = (parse_counts, parse_names) if accepts_lists else (int, str)
    add("--kernel-size", type=count_type, metavar="N", help="its full width; chosen if left out")
    add("--kernel", metavar="FILE", help="a known PSF, or instrument line shape")
    add("--kernel-prior", type=name_type, metavar="NAME", help="the prior on its taps")
    add("--zero-border", action="store_true", help="the scene is dark beyond the frame")
    add("--saturation", type=float, metavar="LEVEL", help="where readings clip; found if left out")
    add(
        "--linear-light",
        action=BooleanOptionalAction,
        help="whether a photograph is linear, not sRGB; by default its bit depth decides",
    )


def parse_numbers(text: str) -> list[float]:
    """Parse a list such as 2,0.5,1/250."""
    return [float(Fraction(part)) for part in text.split(",")]


def _add_sensor_options(command: ArgumentParser, accepts_lists: bool = False) -> None:
    add = command.add_argument_group("sensors").add_argument
    if not accepts_lists:
        add(
            "--kernel-size",
            type=lambda text: text if text == "long" else parse_counts(text),
            metavar="N",
            help="one for all, one each as 3,5,5, or long for a room",
        )
        add(
            "--reference",
            type=lambda text: int(text) if text.isdecimal() else None if text == "none" else text,
            metavar="TRACK",
            help="the file, or index from 0, whose tone and level the result has; or none",
        )
        add("--saturation", type=float, metavar="LEVEL", help="where readings clip")
    add(
        "--exposure-times",
        type=parse_numbers,
        metavar="LIST",
        help="as 1/60,1/15; else from the files",
    )
    add("--sample-rates", type=parse_numbers, metavar="LIST", help="if the files do not give them")
    add(
        "--response",
        type=parse_names if accepts_lists else str,
        metavar="NAME",
        help="tanh, linear or flexible",
    )
    add("--order-by", choices=("bound", "held_out"), help="how the number of taps is chosen")


def build_parser() -> ArgumentParser:
    """Return the parser. Its result names the `module` that runs the command."""
    parser = Parser(
        prog="ppfusion", description="Recover sources and instruments from measurements."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, module: str = "fitting") -> ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS
        )
        command.set_defaults(module=module)
        return command

    separate = add_command("separate", "unmix images or spectra, and count their sources")
    _add_fitting_options(separate)
    _add_source_options(separate)
    _add_constraint_options(separate)

    deconvolve = add_command("deconvolve", "sharpen images, stacks or spectra, and find their blur")
    _add_fitting_options(deconvolve)
    _add_blur_options(deconvolve)
    _add_source_options(deconvolve)

    fuse = add_command("fuse", "merge tracks, pictures or exposures, and identify each sensor")
    _add_fitting_options(fuse)
    _add_sensor_options(fuse)

    compare = add_command(
        "compare", "rank the values of one option by evidence; by default --num-sources 1-6"
    )
    _add_fitting_options(compare)
    compare.add_argument("--num-restarts", type=int, metavar="N", help="fresh starts for each")
    _add_source_options(compare, accepts_lists=True)
    _add_blur_options(compare, accepts_lists=True)
    _add_sensor_options(compare, accepts_lists=True)
    _add_constraint_options(compare)

    info = add_command("info", "show the axes, labels, units and missing cells of files", "info")
    _add_reading_options(info)
    info.add_argument("--chunked", action="store_true", help="read the file in chunks, with Dask")

    _add_output_options(add_command("demo", "fit simulated data and write the reports", "demo"))
    return parser
