"""The panels of a separation."""

from collections.abc import Iterator

import numpy as np

from ppfusion.report import panels, plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.count import create_count_panel
from ppfusion.report.rotation import create_rotation_panel
from ppfusion.report.sections import FamilyReport, Panel
from ppfusion.results.fit import Fit


def create_panels(fit: Fit) -> Iterator[Panel]:
    """Yield the sources and their weights, the count, and any departures, baselines and drift."""
    if fit.num_sources and fit.prior == "abundance":
        yield _create_materials_panel(fit)
    elif fit.num_sources:
        yield panels.create_sources_panel(fit)
        if "rotation_sd" in fit.mean:
            yield create_rotation_panel(fit)
        yield from panels.create_mixing_panels(fit)
    if "count_probability" in fit.history and fit.history["component_tolerance"].size:
        yield create_count_panel(fit)
    if "departures" in fit.mean:
        yield _create_departures_panel(fit)
    if "baseline" in fit.mean and fit.mean["baseline"].ndim:
        yield _create_baselines_panel(fit)
    if "drift" in fit.mean:
        yield _create_drift_panel(fit)


def _create_materials_panel(fit: Fit) -> Panel:
    abundances = panels.get_display_sources(fit)[: CONFIG.max_material_count]
    column_count, aspect = (4, 0.9) if len(abundances) > 3 else (2, 0.55)
    figure, axes = plotting.create_axes_grid(2 * len(abundances), column_count, aspect)
    for index, title in enumerate(plotting.format_labels(abundances, "source")):
        abundance_ax, spectrum_ax = axes[2 * index : 2 * index + 2]
        if abundances[index].ndim == 1:
            plotting.plot_curve(abundance_ax, abundances[index])
        else:
            plotting.plot_image(abundance_ax, abundances[index], limits=(0, 1))
        plotting.plot_curve(spectrum_ax, fit.mean["mixing"][:, index])
        abundance_ax.set_title(title, loc="left")
    return Panel("Materials", "Each one's fraction of every pixel, beside its spectrum.", figure)


def _create_departures_panel(fit: Fit) -> Panel:
    departures = fit.mean["departures"]
    weight_rms = np.sqrt(np.mean(fit.mean["departure_weights"].values ** 2, 0))
    pattern_rms = [plotting.compute_rms(pattern) for pattern in departures.values]
    fractions = weight_rms * pattern_rms / fit.problem.scale
    titles = [f"{fraction:.1%} of the data's size" for fraction in fractions]
    patterns = plotting.unflatten_pixels(departures[: CONFIG.max_example_count], fit.observed.attrs)
    caption = (
        f"The largest of {len(departures)} patterns that exceed the noise, but that the fit "
        "tolerates as model error. They come from scatter, nonlinearity, or spectra that vary."
    )
    figure = plotting.plot_gallery(list(patterns), titles, is_compact=True)
    return Panel("Departures from the model", caption, figure)


def _create_baselines_panel(fit: Fit) -> Panel:
    baselines = fit.mean["baseline"][: CONFIG.max_example_count]
    titles = plotting.format_labels(baselines, baselines.dims[0])
    figure = plotting.plot_gallery(list(baselines), titles, is_compact=True)
    return Panel("Baselines", "The baselines of the first channels.", figure)


def _create_drift_panel(fit: Fit) -> Panel:
    figure, (ax,) = plotting.create_axes_grid(1, 1, 0.25)
    plotting.plot_curve(ax, fit.mean["drift"], marker=".")
    ax.set_ylabel("shift, in bins")
    return Panel("Drift", "Each channel's shift along the axis, from their mean position.", figure)


REPORT = FamilyReport(create_panels)
