"""Figs. 9-11 of Miskin & MacKay, with simulated drawings in place of the cartoons."""

import numpy as np

import ppfusion as ppf
from analysis.harness import parse_figure_options, plot_histograms, plot_image_grid, save_figure
from ppfusion import simulate


def main():
    options = parse_figure_options(__doc__)
    truth = simulate.drawing(np.random.default_rng(0))
    rows = {}
    for shape in ("gaussian", "streak", "disc", "ring"):
        kernel = simulate.kernel(shape)
        y = simulate.blurred(truth, kernel, noise=0.01)
        mean = ppf.deconvolve(y, kernel_size=9).mean
        rows[shape] = [truth, kernel, y, mean["kernels"][0], mean["sources"][0]]
    figure = plot_image_grid(rows)
    for ax, title in zip(figure.axes, ("hidden", "kernel", "observed", "found kernel", "found")):
        ax.set_title(title)
    save_figure(figure, options, "miskin_9")

    y, sources, kernels = simulate.blurred_drawings(seed=0)
    mean = ppf.deconvolve(y, kernel_size=9, channel_axis=0).mean
    rows = {"hidden": sources, "kernels": kernels, "observed": y}
    rows |= {"found kernels": mean["kernels"], "found": mean["sources"]}
    save_figure(plot_image_grid(rows), options, "miskin_10")
    groups = {"hidden": sources, "observed": y, "recovered": mean["sources"]}
    save_figure(plot_histograms(groups), options, "miskin_11")


if __name__ == "__main__":
    main()
