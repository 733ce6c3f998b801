"""Figs. 4-7 of Roweis, beside his own estimator. With --data, Figs. 5-7 use real recordings."""

import numpy as np
from matplotlib.figure import Figure

import ppfusion as ppf
from analysis import roweis
from analysis.benchmark_fusion import crop_photograph, load_bracket, load_voices
from analysis.harness import parse_figure_options, plot_image_grid, print_figures, save_figure
from analysis.rooms import delay_and_sum
from analysis.scores import filtered_sdr, signal_snr
from ppfusion import simulate


def plot_synthetic(options):
    """Fig. 4: photographs through four saturating sensors with 3 x 3 filters."""
    rows = {}
    for name in ("camera", "astronaut"):
        y, truth, kernels = simulate.sensed(crop_photograph(name, 0), simulate.edge_filters(), 0.02)
        mean, (baseline, _) = ppf.fuse(y, kernel_size=3).mean, roweis.estimate_signal(y, 3)
        rows |= {
            f"{name}: truth, readings": [truth, *y],
            f"{name}: found": [mean["signal"], *mean["kernels"]],
        }
        rows[f"{name}: paper's, true filters"] = [baseline, *kernels]
        print_figures(
            name, snr=signal_snr(truth, mean["signal"]), papers=signal_snr(truth, baseline)
        )
    save_figure(plot_image_grid(rows, "gray", 2.4), options, "roweis_4")


def plot_exposures(options):
    """Figs. 5 and 6: two exposures without filters, and six with 3 x 3 filters."""
    frames = (
        load_bracket(options.data / "memorial")[0][2:14:2, 40:-40:3, 40:-40:3, 1]
        if options.data
        else simulate.bracket(0).y
    )
    for number, inputs, size in ((5, frames[[1, 4]], 1), (6, frames, 3)):
        mean = ppf.fuse(inputs, kernel_size=size).mean
        signal = mean["signal"].clip(*mean["signal"].quantile([0.001, 0.999]).values)
        baseline, _ = roweis.estimate_signal(inputs / 127.5 - 1, size)
        # The last image only reserves the axes of the response curves.
        rows = {"frames": inputs, "signal": [signal, baseline, baseline]}
        figure = plot_image_grid(rows, "gray", 2.4)
        axes = figure.axes[len(figure.axes) // 2 :]
        axes[2].clear()
        axes[2].plot(mean["drive"], mean["response"].T)
        axes[2].set(aspect="auto", ylim=(0, 260))
        for ax, title in zip(axes, ("ppfusion", "the paper's estimator", "response curves")):
            ax.set_title(title)
        save_figure(figure, options, f"roweis_{number}")


def plot_microphones(options):
    """Fig. 7 on simulated microphones, for which the true signal is known."""
    y, truth, _ = simulate.microphones(
        load_voices(options)[0][:32_000] if options.data else simulate.hum(0), 0
    )
    tracks = {"microphone 0": y[0], "microphone 1": y[1], "reference": truth}
    tracks |= {
        "fused": ppf.fuse(y, kernel_size=11).mean["signal"],
        "the paper's estimator": roweis.estimate_signal(y, 11)[0],
    }
    figure = Figure((9, 7), layout="constrained")
    for ax, (name, track) in zip(figure.subplots(len(tracks), sharex=True), tracks.items()):
        ax.plot(np.asarray(track), linewidth=0.4)
        ax.set_title(
            name if name == "reference" else f"{name}: {filtered_sdr(truth, track, 64):.1f} dB",
            loc="left",
        )
    save_figure(figure, options, "roweis_7_simulated")


def plot_meeting(options):
    """Fig. 7: two microphones of a real meeting room, and the signal from all eight."""
    if not options.data:
        return
    y = ppf.read(str(options.data / "meeting/*.wav"))
    fit, rate = ppf.fuse(y), y.attrs["sample_rate"]
    reference = fit.mean["signal"].attrs["reference"]
    opposite = (reference + len(y) // 2) % len(y)
    tracks = {f"microphone {index + 1}": y.values[index] for index in (reference, opposite)}
    tracks |= {"delay-and-sum": delay_and_sum(y.values), "fused": fit.mean["signal"].values}
    figure = Figure((12, 8), layout="constrained")
    axes = figure.subplots(len(tracks), 2, sharex=True, sharey="col")
    top = 20 * np.log10(y.values.std()) - 10
    for (waveform_ax, spectrum_ax), (name, track) in zip(axes, tracks.items()):
        waveform_ax.plot(np.arange(len(track)) / rate, track, linewidth=0.4)
        waveform_ax.set_title(name, loc="left")
        spectrum_ax.specgram(
            track, NFFT=512, Fs=rate, noverlap=384, vmin=top - 70, vmax=top, cmap="magma"
        )
        spectrum_ax.set_ylabel("Hz")
    for ax in axes[-1]:
        ax.set_xlabel("seconds")
    save_figure(figure, options, "roweis_7")


if __name__ == "__main__":
    options = parse_figure_options(__doc__)
    for plot_figure in (plot_synthetic, plot_exposures, plot_microphones, plot_meeting):
        plot_figure(options)
