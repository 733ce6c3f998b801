"""The panels of a deconvolution."""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ppfusion.report import panels, plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.sections import FamilyReport, Panel
from ppfusion.results.fit import Fit

COMPARISON_TITLE = "Before and after"
IMAGE_TITLES = "observed", "sharpened"


def create_panels(fit: Fit) -> Iterator[Panel]:
    """Yield the sources, beside the data if there is one source, then the kernels and mixing."""
    if fit.num_sources == 1:
        observed = plotting.move_colour_last(_select_brightest_channel(fit))
        restored = plotting.move_colour_last(fit.mean["sources"][0])
        if observed.ndim == 1:
            yield _compare_curves(fit, observed, restored)
        else:
            yield from _compare_images(fit, observed, restored)
    elif fit.num_sources:
        yield panels.create_sources_panel(fit)
    yield panels.create_kernels_panel(fit)
    yield from panels.create_mixing_panels(fit)


def _select_brightest_channel(fit: Fit) -> xr.DataArray:
    """Return the observed channel in which the only source has its largest weight."""
    channel_dim = fit.problem.observations.channel_dim
    if channel_dim is None:
        return fit.observed
    return fit.observed.isel({channel_dim: int(fit.mean["mixing"].values[:, 0].argmax())})


def _compare_curves(fit: Fit, observed: xr.DataArray, restored: xr.DataArray) -> Panel:
    observed_title, restored_title = IMAGE_TITLES
    interval = panels.compute_display_interval(fit, "sources")
    if interval is not None:
        interval = interval[:, 0]
        restored_title += ", with its 90% interval"
    figure = plotting.plot_gallery(
        [observed, restored], [observed_title, restored_title], [None, interval]
    )
    return Panel(COMPARISON_TITLE, "The data, and the deconvolved spectrum.", figure)


def _bin_for_display(image: xr.DataArray) -> xr.DataArray:
    """Return block means of a large image, since a subsample would miss most of its points."""
    dims = [dim for dim in image.dims if dim != "colour"][-2:]
    factor = math.ceil(max(image.sizes[dim] for dim in dims) / CONFIG.max_image_side)
    if factor == 1 or min(image.sizes[dim] for dim in dims) < 25 * factor:
        return image
    return image.coarsen(dict.fromkeys(dims, factor), "trim").reduce(np.mean)


def _plot_comparison(fit: Fit, images: list[xr.DataArray]) -> tuple[str, Figure]:
    """Return the description of the grey scale, and the figure."""
    images = [_bin_for_display(image) for image in images]
    limits = None
    if len(set(images[0].dims) - {"colour"}) == 2:
        observed, restored = (plotting.compute_display_limits(image.values) for image in images)
        # On a scale of its own, a sparse image would show little but the slope of its sky.
        if fit.prior == "photo" or restored[1] < observed[1]:
            limits = observed
    scale = "Each on a grey scale of its own." if limits is None else "On one grey scale."
    return scale, plotting.plot_gallery(images, IMAGE_TITLES, limits=limits)


def _compare_images(fit: Fit, observed: xr.DataArray, restored: xr.DataArray) -> Iterator[Panel]:
    """Yield both images, and the fitted window of each if they are too large to show in full."""
    yield Panel(COMPARISON_TITLE, *_plot_comparison(fit, [observed, restored]))
    if max(observed.shape) > CONFIG.max_image_side:
        spatial_dims = [dim for dim in observed.dims if dim != "colour"]
        window = {
            dim: slice(start, stop)
            for dim, (start, stop) in zip(spatial_dims, fit.problem.preprocessing.window)
        }
        scale, figure = _plot_comparison(fit, [observed.isel(window), restored.isel(window)])
        yield Panel("Detail", f"The window on which the kernel was fitted. {scale}", figure)


REPORT = FamilyReport(create_panels)
