"""Panels of the quality of any fit: its residuals, its ELBO trace and its evidence."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ppfusion.report import plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.sections import Panel
from ppfusion.results.fit import Fit


def create_diagnostic_panels(fit: Fit) -> Iterator[Panel]:
    """Yield the panels that end every report."""
    observations, residuals = fit.problem.observations, fit.residuals
    if "outliers" in fit.mean and fit.mean["outliers"].size == fit.observed.size:
        outliers = fit.mean["outliers"].transpose(*observations.dims, missing_dims="ignore")
        is_outlier = outliers.values.reshape(observations.values.shape) > 0.5
        yield _create_outliers_panel(fit, is_outlier)
        # They would set the scale of every plot, and hide any other misfit.
        residuals = np.where(is_outlier, np.nan, residuals)
    yield _create_residuals_panel(fit, residuals)
    yield _create_elbo_panel(fit)
    if "evidence" in fit.history:
        yield _create_evidence_panel(fit.history["evidence"])


def _create_outliers_panel(fit: Fit, is_outlier: np.ndarray) -> Panel:
    observations = fit.problem.observations
    channel_dim, *grid_dims = observations.dims
    channels, *positions = np.nonzero(is_outlier)
    figure, (position_ax, channel_ax) = plotting.create_axes_grid(2, 2, 0.55)
    columns, column_label = plotting.get_axis_positions(fit.observed, grid_dims[-1])
    rows, row_dim = (
        (positions[-2], grid_dims[-2]) if len(grid_dims) > 1 else (channels, channel_dim)
    )
    position_ax.plot(columns[positions[-1]], rows, ".", color="C3")
    position_ax.set(xlabel=column_label, ylabel=plotting.format_label(row_dim))
    position_ax.set_xlim(columns[0], columns[-1])
    position_ax.set_ylim(is_outlier.shape[-2] - 0.5, -0.5)
    plotting.set_integer_ticks(position_ax.yaxis, 6)
    position_ax.set_title("Positions", loc="left")

    counts = np.bincount(channels, minlength=len(is_outlier))
    channel = int(counts.argmax())
    if len(grid_dims) == 1:
        values, is_marked = observations.values[channel], is_outlier[channel]
        plotting.plot_curve(channel_ax, fit.observed[grid_dims[0]].copy(data=values))
        channel_ax.plot(columns[is_marked], values[is_marked], "o", color="C3", fillstyle="none")
        channel_ax.set_title(f"The channel with most ({channel})", loc="left")
    else:
        channel_ax.bar(range(len(counts)), counts)
        channel_ax.set(xlabel=plotting.format_label(channel_dim))
        plotting.set_integer_ticks(channel_ax.xaxis)
        channel_ax.set_title("Count in each channel", loc="left")
    caption = (
        f"{len(channels):,} of {is_outlier.size:,} cells are more likely outliers than not, and "
        "have almost no influence on the fit. The residuals below omit them."
    )
    return Panel("Outliers", caption, figure)


def _create_residuals_panel(fit: Fit, residuals: np.ndarray) -> Panel:
    figure, (channel_ax, rms_ax, histogram_ax) = plotting.create_axes_grid(3, 3, 0.85)
    channel_rms = np.array([plotting.compute_rms(channel) for channel in residuals])
    _plot_worst_channel(channel_ax, fit, residuals, int(np.argmax(np.nan_to_num(channel_rms))))

    rms_ax.plot(channel_rms, ".")
    rms_ax.axhline(1, color="0.6", zorder=0)
    rms_ax.set(xlabel=plotting.format_label(fit.problem.observations.dims[0]), ylim=(0, None))
    plotting.set_integer_ticks(rms_ax.xaxis, 5)
    rms_ax.set_title("Root mean square", loc="left")

    _plot_histogram(histogram_ax, residuals)
    caption = "Data minus prediction, in units of the noise. A pattern indicates a misfit."
    return Panel("Residuals", caption, figure)


def _plot_worst_channel(ax: Axes, fit: Fit, residuals: np.ndarray, channel: int) -> None:
    observations = fit.problem.observations
    array = observations.to_data_array(residuals)
    if observations.channel_dim is not None:
        array = array.isel({observations.channel_dim: channel})
    if "colour" in array.dims:
        array = array.mean("colour")
    array = plotting.unflatten_pixels(array, fit.observed.attrs)
    if array.ndim == 1:
        plotting.plot_curve(ax, array)
    else:
        plotting.plot_image(ax, array, is_signed=True)
    ax.set_title(f"Worst channel ({channel})" if len(residuals) > 1 else "Residual", loc="left")


def _plot_histogram(ax: Axes, residuals: np.ndarray) -> None:
    # An odd stride does not alias with an even grid size.
    values = residuals.ravel()[:: residuals.size // CONFIG.max_histogram_cells | 1]
    values = np.clip(values[np.isfinite(values)], -6, 6)
    densities, edges = np.histogram(values, 61, (-6.1, 6.1), density=True)
    ax.stairs(densities, edges, fill=True, alpha=0.6)
    ax.plot(edges, np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi), "k")
    ax.set_title("Histogram and Gaussian", loc="left")


def _create_elbo_panel(fit: Fit) -> Panel:
    trace, source_kl = fit.history["trace"].values, fit.history["source_kl"].values
    figure, axes = plotting.create_axes_grid(2 if source_kl.size else 1, 2, 0.55)
    axes[0].plot(np.arange(1, len(trace) + 1), trace[-1] - trace)
    _set_symlog_scale(axes[0], "nats below the final bound")
    axes[0].set_xlabel("sweep" if fit.method == "ensemble" else "round")
    plotting.set_integer_ticks(axes[0].xaxis, 6)
    caption = "The convergence of the bound from the best initialization."
    if not source_kl.size:
        return Panel("The bound", caption, figure)

    axes[1].bar(range(len(source_kl)), source_kl / fit.problem.observations.values[0].size)
    axes[1].set(xlabel="source", ylabel="KL from the prior, per pixel")
    plotting.set_integer_ticks(axes[1].xaxis)
    caption += " A source whose KL divergence is near zero has learned nothing from the data."
    return Panel("The bound and each source's KL", caption, figure)


def _create_evidence_panel(evidence: xr.DataArray) -> Panel:
    (option,) = evidence.dims
    figure, (ax,) = plotting.create_axes_grid(1, 1, 0.28)
    ax.plot(evidence[option].values, evidence.values, "o-")
    _set_symlog_scale(ax, "nats, from this fit")
    ax.set_xlabel("number of sources" if option == "num_sources" else str(option))
    if evidence[option].dtype.kind == "i":
        plotting.set_integer_ticks(ax.xaxis)
    caption = "The best bound found for each alternative. Five nats are odds of 150 to 1."
    return Panel("Evidence", caption, figure)


def _set_symlog_scale(ax: Axes, label: str) -> None:
    """Make the y axis linear within 1 nat of zero, and logarithmic beyond."""
    ax.set_yscale("symlog", linthresh=1)
    ax.yaxis.set_major_formatter("{x:z,.0f}")
    ax.set_ylabel(label)
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, -0.09), max(high, 1))
