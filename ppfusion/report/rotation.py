"""The panel that says which sources the data determine."""

from dataclasses import dataclass

import numpy as np

from ppfusion.report import plotting
from ppfusion.report.sections import Panel
from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class RotationPanelConfig:
    """Settings of the panel on rotational ambiguity."""

    determined_angle: float = 0.03
    """In radians. Spectra that differ by less look the same in a plot."""
    curve_count: int = 30
    """Enough draws to show the range of shapes, and few enough to follow one."""


CONFIG = RotationPanelConfig()


def create_rotation_panel(fit: Fit) -> Panel:
    """Return draws of each source, with the knowledge that would determine the ambiguous ones."""
    sources, angles = fit.mean["sources"], fit.mean["rotation_sd"].values
    labels = plotting.format_labels(sources, "source")
    draws = fit.draws.samples["sources"].isel(chain=0, draw=slice(CONFIG.curve_count))
    figure, axes = plotting.create_axes_grid(len(sources), 2, 0.5)
    for index, (ax, label) in enumerate(zip(axes, labels)):
        curves = draws.values[:, index].reshape(len(draws), -1)
        positions = np.arange(curves.shape[1])
        if sources.ndim == 2:
            plotting.plot_curve(ax, sources[index])
            positions = np.asarray(ax.lines[0].get_xdata())
        ax.plot(positions, curves.T, color="C0", alpha=0.25, linewidth=0.6)
        ax.set_title(f"{label}: ±{angles[index]:.3f} rad", loc="left")

    is_determined = angles < CONFIG.determined_angle
    caption = "Thin lines are factorizations that fit the data equally well."
    if is_determined.any():
        caption += f" The data determine {', '.join(np.array(labels)[is_determined])}."
    if not is_determined.all():
        caption += (
            f" The data do not determine {', '.join(np.array(labels)[~is_determined])}, so the "
            "means also depend on the priors. A measurement of a pure component determines its "
            "spectrum: add it to the table, or pass it as known_sources. Several mixtures that "
            "lack a component determine its weights, and so do known concentrations in "
            "known_mixing."
        )
    return Panel("Rotational ambiguity", caption, figure)
