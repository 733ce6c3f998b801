"""The panels of a user's program. Its sites are not known in advance, so shapes decide."""

from collections.abc import Iterator

import xarray as xr

from ppfusion.report import panels, plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.sections import FamilyReport, Panel
from ppfusion.results.fit import Fit


def create_panels(fit: Fit) -> Iterator[Panel]:
    """Yield a panel for each site of 1 to 4 dimensions. Scalars are in the summary table."""
    for name, mean in fit.mean.items():
        is_mixing = name == "mixing" and mean.dims[1:] == ("source",)
        if name == "sources" and mean.dims[:1] == ("source",):
            yield panels.create_sources_panel(fit)
        elif mean.size > 1 and mean.ndim <= 4 and not is_mixing:
            yield _create_site_panel(fit, str(name), mean)
    yield from panels.create_mixing_panels(fit)


def _create_site_panel(fit: Fit, name: str, mean: xr.DataArray) -> Panel:
    if mean.ndim == 1 or mean.dims == fit.problem.observations.grid_dims:
        rows = [mean]
    else:
        rows = list(mean[: CONFIG.max_example_count])
    caption = "Posterior means, for the first rows." if len(rows) > 1 else "Posterior means."
    figure = plotting.plot_gallery(rows, [""] * len(rows), is_compact=len(rows) > 1)
    return Panel(name, caption, figure)


REPORT = FamilyReport(create_panels)
