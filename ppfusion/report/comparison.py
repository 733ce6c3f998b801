"""The figure and the web page of a table from `compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppfusion.atomic_files import stage_file
from ppfusion.report import plotting
from ppfusion.report.page import encode_panels, render_template
from ppfusion.report.sections import Panel
from ppfusion.results.fit import Fit

SCORE_LABELS = {"elbo": "ELBO", "log_evidence": "log evidence", "held_out": "held-out score"}
CAPTION = (
    "Each score relative to that of the most probable alternative, with 2 standard errors. "
    "Five nats are odds of 150 to 1."
)


def _get_option(table: xr.Dataset) -> str:
    if not isinstance(table, xr.Dataset) or not {"elbo", "probability"} <= table.keys():
        raise ValueError("table must be the Dataset that compare returns.")
    return str(table["elbo"].dims[0])


def _plot_scores(ax: Axes, table: xr.Dataset) -> None:
    best_index = table["probability"].values.argmax()
    names = [name for name in SCORE_LABELS if name in table]
    for index, name in enumerate(names):
        scores = table[name].values
        positions = np.arange(len(scores)) + 0.12 * (index - (len(names) - 1) / 2)
        errors = 2 * table[f"{name}_error"].values
        ax.errorbar(
            positions, scores - scores[best_index], errors, fmt="o", label=SCORE_LABELS[name]
        )
    ax.axhline(0, color="0.8", zorder=0)
    ax.set_yscale("symlog", linthresh=1)
    ax.yaxis.set_major_formatter("{x:,.0f}")
    low, high = ax.dataLim.intervaly
    ax.set(ylabel="nats from the best", ylim=(min(2 * low, -1), max(2 * high, 1)))
    ax.legend(loc="lower right", frameon=True)


def plot_comparison(table: xr.Dataset) -> Figure:
    """Return a figure of the scores and the probabilities in a table from `compare`.

    Raises:
        ValueError: `table` is not such a table.
    """
    option = _get_option(table)
    labels = [plotting.format_label(value) for value in table[option].values.tolist()]
    with mpl.rc_context(plotting.STYLE):
        figure, (score_ax, probability_ax) = plotting.create_axes_grid(2, 2, 0.7)
        _plot_scores(score_ax, table)
        bars = probability_ax.bar(range(len(labels)), table["probability"].values)
        probability_ax.bar_label(bars, fmt="{:.2f}")
        probability_ax.set(ylabel="probability", ylim=(0, 1.1))
        style: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 30 else {}
        for ax in (score_ax, probability_ax):
            ax.set_xticks(range(len(labels)), labels, **style)
            ax.set(xlabel=option, xlim=(-0.6, len(labels) - 0.4))
    return figure


def _format_rows(table: xr.Dataset, option: str) -> list[dict[str, str]]:
    rows = []
    for index, value in enumerate(table[option].values):
        entry = table.isel({option: index})
        row = {option: str(value), "probability": f"{float(entry['probability']):.3f}"}
        for name, label in SCORE_LABELS.items():
            if name in entry:
                error = float(entry[f"{name}_error"])
                row[label] = f"{float(entry[name]):,.1f}" + (f" ± {error:.1f}" if error else "")
        rows.append(row | {"converged": "yes" if entry["converged"] else "no"})
    return rows


def report_comparison(
    table: xr.Dataset,
    path: str | Path,
    fits: Mapping[Any, Fit] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write one self-contained web page about a comparison.

    Args:
        table: From `compare`.
        path: The HTML file.
        fits: From `compare(..., return_fits=True)`. It adds the most probable fit's figures.
        overwrite: Whether to replace an existing file.

    Raises:
        ValueError: `table` is not a table from `compare`.
        FileExistsError: `path` exists and `overwrite` is False.
    """
    option = _get_option(table)
    best_value = table["probability"].to_series().idxmax()
    with stage_file(Path(path), overwrite) as temporary_path:
        panels = [Panel("Scores and probabilities", CAPTION, plot_comparison(table))]
        page = render_template(
            "comparison.html",
            title=f"Comparison of {option}",
            option=option,
            best_value=best_value,
            probability=float(table["probability"].max()),
            basis=table["probability"].attrs.get("basis"),
            notes=table.attrs.get("warnings", "").splitlines(),
            rows=_format_rows(table, option),
            panels=encode_panels(panels, None if fits is None else fits[best_value].part),
        )
        temporary_path.write_text(page, encoding="utf-8")
