"""The panels and audio clips of a fusion."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
import xarray as xr
from jaxtyping import Shaped

from ppfusion.report import panels, plotting
from ppfusion.report.config import CONFIG
from ppfusion.report.sections import AudioClip, FamilyReport, Panel
from ppfusion.results.fit import Fit
from ppfusion.tone_mapping import tone_map


def create_panels(fit: Fit) -> Iterator[Panel]:
    """Yield the signal, the data, the response curves, and any kernels of several taps."""
    yield _create_signal_panel(fit)
    yield _create_readings_panel(fit)
    is_room = "noise_spectrum" in fit.mean
    yield _create_noise_panel(fit) if is_room else _create_response_panel(fit)
    if fit.mean["kernels"][0].size > 1:
        yield panels.create_kernels_panel(fit)


def _get_display_channels(fit: Fit) -> xr.DataArray:
    """Return the first sensors' data, as (channel, *grid)."""
    channel_dim = fit.problem.observations.dims[0]
    return fit.observed.transpose(channel_dim, ...)[: CONFIG.max_sensor_count]


def _create_signal_panel(fit: Fit) -> Panel:
    signal = plotting.move_colour_last(fit.mean["signal"])
    caption = "What the sensors have in common, at mean 0 and variance 1."
    if "reference" in signal.attrs:
        caption = f"What sensor {signal.attrs['reference']} would record without its noise."
    if "exposure" in fit.mean.coords:
        signal = plotting.subsample_for_display(signal, signal.dims[:2])
        signal = signal.copy(data=tone_map(signal.values))
        caption = "Radiance, tone-mapped for viewing."
    return Panel("Signal", caption, plotting.plot_gallery([signal], [""]))


def _create_readings_panel(fit: Fit) -> Panel:
    channels = _get_display_channels(fit)
    is_bracket = getattr(fit.problem.options, "log_exposures", None) is not None
    figure = plotting.plot_gallery(
        [plotting.move_colour_last(channel) for channel in channels],
        plotting.format_labels(channels, channels.dims[0]),
        is_compact=True,
        limits=fit.problem.observations.range if is_bracket else None,
    )
    return Panel("Readings", "The data, sensor by sensor.", figure)


def _create_response_panel(fit: Fit) -> Panel:
    response = fit.mean["response"]
    interval = panels.compute_display_interval(fit, "response")
    labels = plotting.format_labels(response, response.dims[0])
    # The exposures of a bracket share one camera, and so one curve.
    is_camera = "exposure" in response.coords
    curve_count = 1 if is_camera else CONFIG.max_sensor_count
    channels = fit.problem.preprocessing.active_channels[:curve_count]
    has_noise_curves = "noise_profile" in fit.mean and "drive" in fit.mean["noise_profile"].dims

    figure, axes = plotting.create_axes_grid(2 if has_noise_curves else 1, 2, 0.7)
    for channel in channels:
        channel_interval = None if interval is None else interval[:, channel]
        plotting.plot_curve(axes[0], response[channel], channel_interval, label=labels[channel])
        if has_noise_curves:
            plotting.plot_curve(axes[1], fit.mean["noise_profile"][channel])
            axes[1].set_ylabel("noise")
    low, high = fit.problem.observations.range
    margin = (high - low) / 10
    axes[0].set(ylabel="reading", ylim=(low - margin, high + margin))
    for ax in axes:
        ax.set_xlabel("log of radiance x time" if is_camera else "filtered signal")
    if not is_camera and len(channels) <= CONFIG.max_legend_count:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="upper left", ncols=4)
    caption = "From the filtered signal to the reading, with any 90% bands."
    return Panel("Response curves", caption, figure)


def _create_noise_panel(fit: Fit) -> Panel:
    spectrum = fit.mean["noise_spectrum"]
    labels = plotting.format_labels(spectrum, spectrum.dims[0])
    channels = fit.problem.preprocessing.active_channels[: CONFIG.max_sensor_count]
    figure, (ax,) = plotting.create_axes_grid(1, 1, 0.35)
    for channel in channels:
        plotting.plot_curve(ax, 20 * np.log10(spectrum[channel]), label=labels[channel])
    unit = "Hz" if fit.problem.preprocessing.sample_rate else "cycles per sample"
    ax.set(xlabel=f"frequency ({unit})", ylabel="dB")
    if len(channels) <= CONFIG.max_legend_count:
        figure.legend(loc="upper left", ncols=4)
    return Panel("Noise", "The spectrum of each sensor's noise and diffuse reverberation.", figure)


def create_audio_clips(fit: Fit) -> Iterator[AudioClip]:
    """Yield the fused signal and the first active sensors, if the signal has a sample rate."""
    signal = fit.mean["signal"]
    sample_rate = signal.attrs.get("sample_rate")
    if not sample_rate or signal.ndim > 1:
        return
    yield AudioClip("fused signal", _encode_wav(signal.values, sample_rate))

    preprocessing = fit.problem.preprocessing
    channels = _get_display_channels(fit)
    labels = plotting.format_labels(channels, channels.dims[0])
    indices = [index for index in preprocessing.active_channels if index < len(channels)]
    for index in indices[: CONFIG.max_audio_channel_count]:
        channel_rate = round(sample_rate * preprocessing.placement_matrices[index, 0, 0])
        yield AudioClip(labels[index], _encode_wav(channels.values[index], channel_rate))


def _encode_wav(samples: Shaped[np.ndarray, " sample"], sample_rate: int) -> bytes:
    """Return the first seconds as a WAV file, centred and normalized. Gaps become silence."""
    samples = samples[: CONFIG.audio_seconds * sample_rate].astype(float)
    samples = np.nan_to_num(samples - np.nanmean(samples))
    peak = np.abs(samples).max() or 1
    stream = io.BytesIO()
    soundfile.write(stream, 0.9 * samples / peak, sample_rate, format="WAV")
    return stream.getvalue()


REPORT = FamilyReport(create_panels, create_audio_clips)
