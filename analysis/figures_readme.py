"""The README's figure: blurred mixtures of simulated drawings, and their deconvolution."""

import ppfusion as ppf
from analysis.harness import parse_figure_options, plot_image_grid, save_figure
from ppfusion import simulate


def main():
    options = parse_figure_options(__doc__)
    y = simulate.blurred_drawings(seed=0).y
    mean = ppf.deconvolve(y, kernel_size=9, channel_axis=0).mean
    rows = {"given": y, "blurs found": mean["kernels"], "sources found": mean["sources"]}
    save_figure(plot_image_grid(rows, size=1.25), options, "result")


if __name__ == "__main__":
    main()
