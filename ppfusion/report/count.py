"""The panel that explains a separation's count."""

import numpy as np

from ppfusion.report import plotting
from ppfusion.report.sections import Panel
from ppfusion.results.fit import Fit


def create_count_panel(fit: Fit) -> Panel:
    """Return the count against the tolerance, beside each count's probability."""
    tolerances, probabilities = fit.history["component_tolerance"], fit.history["count_probability"]
    noise, limit = tolerances.attrs["noise"], tolerances.attrs["prior_limit"]
    figure, (scan_ax, probability_ax) = plotting.create_axes_grid(2, 2, 0.6)
    ascending: list[float] = tolerances.values[::-1].tolist()
    edges = [100 * value for value in (noise, *ascending, 1.5 * ascending[-1])]
    scan_ax.stairs(np.arange(tolerances.size, -1, -1), edges, baseline=None, linewidth=1.5)
    scan_ax.axvspan(100 * noise, 100 * limit, color="0.92", zorder=0)
    scan_ax.plot(100 * tolerances.attrs["fitted"], fit.num_sources, "o", color="C3")
    scan_ax.set(xscale="log", xlabel="misfit tolerated, % of the data", ylabel="number of sources")
    scan_ax.xaxis.set_major_formatter("{x:g}")
    scan_ax.xaxis.set_minor_formatter("")
    plotting.set_integer_ticks(scan_ax.yaxis, 7)

    colours = np.where(probabilities["count"] == fit.num_sources, "C3", "C0")
    probability_ax.bar(probabilities["count"], probabilities, color=colours)
    probability_ax.set(xlabel="number of sources", ylabel="probability", ylim=(0, 1))
    plotting.set_integer_ticks(probability_ax.xaxis)
    return Panel("The count", _explain_count(fit), figure)


def _explain_count(fit: Fit) -> str:
    probabilities = fit.history["count_probability"].values
    best_count, next_count = np.argsort(-probabilities, kind="stable")[:2]
    if fit.history["component_tolerance"].attrs["has_model_error"]:
        best_count, next_count = np.argsort(-fit.history["tolerance_share"].values)[:2]
        reason = (
            "Small patterns trail into the noise, so the count depends on the misfit that is "
            f"tolerated. A count of {best_count} wins over the widest part of the grey range."
        )
    else:
        reason = (
            "The data show no sign of model error, so the bound decides, and a count of "
            f"{best_count} is best among those fitted."
        )
    next_probability = probabilities[next_count]
    runner_up = f"Next is {next_count}, with probability {next_probability:.2f}."
    if next_probability < 0.005:
        runner_up = "No other count comes close."
    return f"{reason} {runner_up} The red dot is this fit."
