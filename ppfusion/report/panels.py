"""Panels of the results that several model families share: sources, kernels and mixing."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ppfusion.report import plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.sections import Panel
from ppfusion.results.fit import Fit


def compute_display_interval(fit: Fit, name: str) -> xr.DataArray | None:
    """Return the 90% interval of the result `name`, or None if the data are too large."""
    return fit.interval(name) if fit.observed.size <= CONFIG.max_interval_cells else None


def get_display_sources(fit: Fit) -> xr.DataArray:
    """Return the first sources, each laid out as a curve or an image."""
    sources = plotting.move_colour_last(fit.mean["sources"][: CONFIG.max_gallery_count])
    return plotting.unflatten_pixels(sources, fit.observed.attrs)


def create_sources_panel(fit: Fit) -> Panel:
    """Return each source's mean, with its interval if it is a curve."""
    sources = get_display_sources(fit)
    interval = compute_display_interval(fit, "sources") if sources.ndim == 2 else None
    caption = "Posterior means."
    intervals = None
    if interval is not None:
        intervals = list(interval.transpose("source", "bound", ...))
        caption += " Bands are 90% intervals."
    titles = plotting.format_labels(sources, "source")
    return Panel("Sources", caption, plotting.plot_gallery(list(sources), titles, intervals))


def create_kernels_panel(fit: Fit) -> Panel:
    """Return each channel's kernel."""
    kernels = fit.mean["kernels"][: CONFIG.max_gallery_count]
    titles = plotting.format_labels(kernels, kernels.dims[0]) if len(kernels) > 1 else [""]
    figure = plotting.plot_gallery(list(kernels), titles, is_compact=True)
    shape = " x ".join(map(str, kernels.shape[1:]))
    return Panel("Kernels", f"The impulse response of each channel, on {shape} taps.", figure)


def create_mixing_panels(fit: Fit) -> Iterator[Panel]:
    """Yield the (channel, source) weights, if there are several channels and any sources."""
    mixing = fit.mean.get("mixing")
    if mixing is None or mixing.dims[1:] != ("source",) or len(mixing) < 2 or not fit.num_sources:
        return
    mixing = mixing[:, : CONFIG.max_gallery_count]
    labels = plotting.format_labels(mixing, "source")
    figure, (ax,) = plotting.create_axes_grid(1, 1, 0.3)
    if len(labels) > CONFIG.max_legend_count:
        image = ax.imshow(mixing.T, aspect="auto", interpolation="nearest")
        figure.set_layout_engine("constrained")  # It also positions a colour bar.
        figure.colorbar(image, ax=ax, label="weight")
        ax.set(xlabel=str(mixing.dims[0]), ylabel="source")
        plotting.set_integer_ticks(ax.yaxis)
    else:
        if len(mixing) > CONFIG.max_bar_channel_count:
            _plot_mixing_curves(ax, mixing, labels, compute_display_interval(fit, "mixing"))
        else:
            _plot_mixing_bars(ax, mixing, labels)
        figure.legend(loc="upper center", ncols=4)
    yield Panel("Mixing", "The weight of each source in each channel.", figure)


def _plot_mixing_curves(
    ax: Axes, mixing: xr.DataArray, labels: list[str], interval: xr.DataArray | None
) -> None:
    for index, label in enumerate(labels):
        source_interval = None if interval is None else interval[..., index]
        plotting.plot_curve(ax, mixing[:, index], source_interval, label=label)


def _plot_mixing_bars(ax: Axes, mixing: xr.DataArray, labels: list[str]) -> None:
    channel_dim = mixing.dims[0]
    width = 0.8 / len(labels)
    for index, label in enumerate(labels):
        # One outline of steps draws much faster than a patch for each bar.
        edges = np.add.outer(np.arange(len(mixing)) + width * index - 0.4, [0, width]).ravel()
        heights = np.outer(mixing[:, index], [1, 0]).ravel()[:-1]
        ax.stairs(heights, edges, fill=True, label=label)
    tick_labels = [plotting.format_label(value) for value in mixing[channel_dim].values.tolist()]
    would_overlap = sum(map(len, tick_labels)) > 60
    ax.set_xticks(range(len(tick_labels)), tick_labels, rotation=90 if would_overlap else 0)
    ax.set_xlabel(str(channel_dim))
