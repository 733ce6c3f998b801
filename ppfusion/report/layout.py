"""The positions of a figure's axes, from one measurement of their labels.

Matplotlib's constrained layout measures every artist twice, which takes as long as drawing them.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import LayoutEngine
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from ppfusion.report.config import CONFIG


def _measure_text(text: Text) -> Float[np.ndarray, " 2"]:
    """Return the width and height of `text` in pixels, with padding, or zeros if it is empty."""
    if not text.get_text():
        return np.zeros(2)
    width, height = text.get_window_extent().size
    padding = CONFIG.label_padding * text.figure.dpi
    return np.array([width + padding, height + padding])


def _measure_tick_labels(axis: Axis) -> Float[np.ndarray, " 2"]:
    """Return the largest width and height among the tick labels in view, in pixels."""
    low, high = sorted(axis.get_view_interval())
    pairs = zip(axis.get_majorticklabels(), axis.get_majorticklocs())
    sizes = [_measure_text(label) for label, position in pairs if low <= position <= high]
    return np.asarray(np.max([np.zeros(2), *sizes], 0))


def _measure_margins(ax: Axes) -> Float[np.ndarray, " 4"]:
    """Return the pixels that the labels of `ax` need on its left, bottom, right and top."""
    x_ticks, y_ticks = _measure_tick_labels(ax.xaxis), _measure_tick_labels(ax.yaxis)
    side = y_ticks[0] + _measure_text(ax.yaxis.label)[0]
    line_height = CONFIG.line_height * ax.figure.dpi
    has_footer = bool(ax.get_xlabel() or ax.xaxis.get_major_formatter().get_offset())
    bottom = x_ticks[1] + has_footer * line_height
    # Matplotlib raises the title above an exponent such as "1e-9".
    header_count = bool(ax.get_title("left")) + bool(ax.yaxis.get_major_formatter().get_offset())
    top = max(header_count * line_height, y_ticks[1] / 4)
    overhang = x_ticks[0] / 3
    return np.array([max(side, overhang), bottom, overhang, top])


class GridLayout(LayoutEngine):
    """Gives one grid's axes equal cells, less the margins that their row and column need."""

    _adjust_compatible = False
    _colorbar_gridspec = False

    def execute(self, fig: Figure) -> None:
        """Position the axes of `fig` below its legend, if it has one."""
        specs: list[Any] = [ax.get_subplotspec() for ax in fig.axes]
        row_count, column_count = specs[0].get_geometry()[:2]
        cells = [divmod(spec.num1, column_count) for spec in specs]
        margins = np.zeros((row_count, column_count, 4))
        for ax, cell in zip(fig.axes, cells):
            margins[cell] = _measure_margins(ax)
        margins += CONFIG.cell_padding * fig.dpi
        lefts, _, rights, _ = margins.max(0).T
        _, bottoms, _, tops = margins.max(1).T
        grid_top = min(
            [fig.bbox.height, *(legend.get_window_extent().y0 for legend in fig.legends)]
        )
        width = max((fig.bbox.width - lefts.sum() - rights.sum()) / column_count, 1)
        height = max((grid_top - bottoms.sum() - tops.sum()) / row_count, 1)
        for ax, (row, column) in zip(fig.axes, cells):
            left = lefts[: column + 1].sum() + rights[:column].sum() + column * width
            top = grid_top - tops[: row + 1].sum() - bottoms[:row].sum() - row * height
            box = Bbox.from_bounds(left, top - height, width, height)
            ax.set_position(box.transformed(fig.transFigure.inverted()))
