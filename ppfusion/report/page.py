"""The report as one self-contained web page. The template escapes all text that it is given."""

import base64
import io
import warnings
from collections.abc import Iterator

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ppfusion.report import custom, deconvolution, fusion, separation
from ppfusion.report.config import CONFIG
from ppfusion.report.diagnostics import create_diagnostic_panels
from ppfusion.report.plotting import STYLE
from ppfusion.report.sections import FamilyReport, Panel
from ppfusion.results.fit import Fit

FAMILY_REPORTS: dict[str, FamilyReport] = {
    "separation": separation.REPORT,
    "deconvolution": deconvolution.REPORT,
    "fusion": fusion.REPORT,
    "room": fusion.REPORT,
    "custom": custom.REPORT,
}
"""By `Problem.family_name`."""


def create_figures(fit: Fit) -> dict[str, Figure]:
    """Return the report's figures by title, in the order of the page."""
    with mpl.rc_context(STYLE):
        return {panel.title: panel.figure for panel in _create_panels(fit)}


def render_report(fit: Fit, thorough: bool = False) -> str:
    """Return the report as HTML, with its images and audio embedded.

    Args:
        fit: A fit whose data are in memory.
        thorough: Adds the slow checks of `Fit.diagnose`.
    """
    panels = encode_panels([], fit)
    create_audio_clips = FAMILY_REPORTS[fit.problem.family_name].create_audio_clips
    checks = fit.diagnose(thorough)
    check_messages = {check.message for check in checks}
    return render_template(
        "page.html",
        title=_format_title(fit),
        fit=fit,
        summary=_summarize_fit(fit),
        panels=panels,
        checks=checks,
        notes=[warning for warning in fit.warnings if warning not in check_messages],
        crosscheck=None if fit.chains is None else fit.crosscheck(),
        audio_clips=[] if create_audio_clips is None else list(create_audio_clips(fit)),
        terms=fit.history["terms"].to_series().items(),
    )


def render_template(name: str, **variables: object) -> str:
    """Return the template `name` of this package as HTML, with all `variables` escaped."""
    loader = jinja2.PackageLoader("ppfusion.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["base64"] = _encode_base64
    return environment.get_template(name).render(**variables)


def encode_panels(panels: list[Panel], fit: Fit | None) -> list[tuple[Panel, bytes]]:
    """Return `panels` and then those of any `fit`, each with its PNG image."""
    with mpl.rc_context(STYLE):
        panels = [*panels, *([] if fit is None else _create_panels(fit))]
        return [(panel, _encode_png(panel.figure)) for panel in panels]


def _create_panels(fit: Fit) -> Iterator[Panel]:
    yield from FAMILY_REPORTS[fit.problem.family_name].create_panels(fit)
    yield from create_diagnostic_panels(fit)


def _encode_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        # A user's label may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # `savefig` would draw a figure with a layout engine twice.
        figure.set_dpi(CONFIG.dpi)
        FigureCanvasAgg(figure).print_png(stream, pil_kwargs={"compress_level": 3})
    return stream.getvalue()


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_title(fit: Fit) -> str:
    if "source" not in fit.mean.dims:
        return fit.problem.title
    noun = "source" if fit.num_sources == 1 else "sources"
    return f"{fit.problem.title}: {fit.num_sources} {noun}"


def _summarize_fit(fit: Fit) -> dict[str, str]:
    """Return the rows of the table at the top of the page."""
    observed = fit.observed
    names = [str(name) for name in (observed.attrs.get("file"), observed.name) if name]
    shape = " x ".join(f"{size} {dim}" for dim, size in observed.sizes.items())
    noise_sd = float(np.median(fit.mean["noise_sd"]))
    scalars = {
        str(name): f"{float(mean):.4g}"
        for name, mean in fit.mean.items()
        if mean.ndim == 0 and name != "noise_sd"
    }
    elbo_error = f" ± {fit.elbo_error:.1f}" if fit.elbo_error else ""
    return {
        "Data": ", ".join([*names, shape]),
        "Method": fit.method,
        "Prior": fit.prior,
        "Noise": f"{noise_sd:.3g} {observed.attrs.get('units', '')}",
        "Noise model": fit.problem.noise_model.description,
        **scalars,
        "Bound on the log evidence": f"{fit.elbo:,.1f}{elbo_error} nats",
    }
