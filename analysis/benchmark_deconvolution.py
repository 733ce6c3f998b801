"""Deconvolution beside Richardson-Lucy, which is given the true kernel and its best step count."""

import numpy as np
from scipy import ndimage, optimize, signal
from skimage import color, data, restoration, transform

import ppfusion as ppf
from analysis.harness import (
    call_in_subprocess,
    get_seeds,
    print_figures,
    read_memory_bytes,
    run_benchmark,
    time_call,
)
from analysis.scores import kernel_match, shifted_psnr
from ppfusion import simulate

KERNEL_SHAPES = "gaussian", "moffat", "streak", "disc", "ring"
STEP_COUNTS = 5, 10, 20, 40, 80, 160, 320, 640, 1280


def run_richardson_lucy(y, kernel, steps):
    return restoration.richardson_lucy(y.clip(0), kernel, steps, clip=False)


def create_kernel(shape, angle):
    if shape != "moffat":
        return simulate.kernel(shape, angle=angle)
    kernel = simulate.compute_star_profile("moffat", *np.mgrid[-4:5, -4:5], 3.0)
    return kernel / kernel.sum()


def measure_drawings(options):
    for shape in KERNEL_SHAPES:
        for seed in get_seeds(options, 2):
            rng = np.random.default_rng(seed)
            truth, kernel = simulate.drawing(rng), create_kernel(shape, rng.uniform(0, 3))
            y = simulate.blurred(truth, kernel, 0.01, seed)
            fit, seconds = time_call(ppf.deconvolve, y, kernel_size=9)
            peer_psnr = max(
                shifted_psnr(truth, run_richardson_lucy(y, kernel, n)) for n in STEP_COUNTS[3::2]
            )
            gain = shifted_psnr(truth, fit.mean["sources"][0]) - peer_psnr
            passes = all(check.passed for check in fit.diagnose())
            match = kernel_match(kernel, fit.mean["kernels"][0])
            noise = fit.problem.noise_model.description
            print_figures(
                shape, match=match, lead_dB=gain, noise=noise, seconds=seconds, checks_pass=passes
            )


def measure_mixtures(options):
    records = []
    for seed in get_seeds(options, 2):
        y, _, kernels = simulate.blurred_drawings(seed)
        fit, seconds = time_call(ppf.deconvolve, y, kernel_size=9, channel_axis=0)
        worst = min(map(kernel_match, kernels, fit.mean["kernels"]))
        records.append([fit.num_sources == 3, worst >= 0.95, worst, seconds])
    count_accuracy, kernel_accuracy = np.mean(records, 0)[:2]
    worst, seconds = np.min(records, 0)[2:]
    print_figures(
        "mixtures",
        count_right=count_accuracy,
        all_kernels_good=kernel_accuracy,
        worst_match=worst,
        seconds=seconds,
    )


def measure_point_sources(options):
    records = []
    for seed in get_seeds(options, 4):
        y, truth, kernel = simulate.stars(seed)
        y[:, np.argwhere(truth)[0, 1] + 1] = np.nan
        restored = ppf.deconvolve(y, kernel=kernel).mean["sources"][0].values
        for row, column in np.argwhere(truth):
            patch = restored[row - 3 : row + 4, column - 3 : column + 4]
            position_error = np.hypot(*np.subtract(ndimage.center_of_mass(patch), 3))
            records.append([abs(patch.sum() / truth[row, column] - 1), position_error])
    flux, position = np.max(records, 0)
    print_figures("points", worst_flux_error=flux, worst_position_error=position)


def measure_star_profile(image, stars, half_width=20):
    """Return the FWHM, the flux and the relative minimum ring of the stars' mean profile."""
    mean = np.mean(
        [
            image[r - half_width : r + half_width + 1, c - half_width : c + half_width + 1]
            for r, c in stars
        ],
        0,
    )
    radius = np.hypot(*np.indices(mean.shape) - half_width)
    mean -= mean[radius > half_width - 2].mean()
    rings = ndimage.mean(mean, radius.round().astype(int), range(half_width))
    (_, width), _ = optimize.curve_fit(
        lambda r, a, w: a * np.exp(-0.5 * (r / w) ** 2), radius.ravel(), mean.ravel(), (rings[0], 3)
    )
    return 2.355 * abs(width), mean[radius < half_width - 5].sum(), rings.min() / rings.max()


def measure_m13(options):
    y = ppf.read(options.data / "m13/M13_blue_0001.fits")
    fit, seconds = time_call(ppf.deconvolve, y)
    smoothed = ndimage.gaussian_filter(y.values.astype(float), 3)
    height = smoothed - ndimage.uniform_filter(smoothed, 61)
    stars = np.argwhere(height == ndimage.maximum_filter(height, 61))
    stars = stars[(stars.min(1) > 30) & (np.subtract(y.shape, stars).min(1) > 30)]
    stars = stars[np.argsort(-height[*stars.T])[:20]]
    before, after = (
        measure_star_profile(image.values, stars) for image in (y, fit.mean["sources"][0])
    )
    width, flux = np.divide(after[:2], before[:2])
    taps = fit.mean["kernels"].shape[1:]
    print_figures(
        "m13", taps=taps, width_ratio=width, flux_ratio=flux, darkest_ring=after[2], seconds=seconds
    )


def measure_bead(options):
    """Richardson-Lucy cannot skip a voxel, so it gets the mean of the observed neighbours."""
    y, psf = (ppf.read(options.data / f"bead/{name}.tif").values for name in ("data", "kernel"))
    psf = psf / psf.sum()
    is_held_out = np.random.default_rng(options.seed).random(y.shape) < 0.1
    neighbour_mean = ndimage.uniform_filter(y * ~is_held_out, 3) / ndimage.uniform_filter(
        1.0 * ~is_held_out, 3
    )
    records = []
    for steps in STEP_COUNTS[:7]:
        restored, seconds = time_call(
            run_richardson_lucy,
            np.where(is_held_out, neighbour_mean, y).astype(y.dtype),
            psf,
            steps,
        )
        records.append(
            [
                np.sqrt(np.mean((signal.convolve(restored, psf, "same") - y)[is_held_out] ** 2)),
                seconds,
                steps,
            ]
        )
    error, seconds, steps = min(records)
    print_figures("bead, Richardson-Lucy", error=error, seconds=seconds, steps=steps)
    ppf.deconvolve(np.where(is_held_out, np.nan, y), kernel=psf)  # Compiles, untimed.
    fit, seconds = time_call(ppf.deconvolve, np.where(is_held_out, np.nan, y), kernel=psf)
    print_figures(
        "bead",
        error=np.sqrt(np.mean((fit.predict().values - y)[is_held_out] ** 2)),
        seconds=seconds,
    )


def measure_sharp_images(options):
    rng = np.random.default_rng(options.seed)
    scenes = {
        "drawing": simulate.drawing(rng),
        "camera": data.camera()[::2, ::2] / 255,
        "astronaut": color.rgb2gray(data.astronaut())[:256, 100:356],
        "coins": data.coins()[:256, :256] / 255,
    }
    for name, truth in scenes.items():
        fit = ppf.deconvolve(
            truth + 0.01 * truth.std() * rng.normal(size=truth.shape), kernel_size=9
        )
        psnr = -10 * np.log10(np.mean((fit.mean["sources"][0].values - truth) ** 2))
        print_figures(
            f"sharp {name}", prior=fit.prior, psnr=psnr, peak_tap=fit.mean["kernels"].values.max()
        )


def profile_large_fit(row_count):
    tile = transform.rescale(data.astronaut(), 2, channel_axis=2).astype("f4")
    tile = ndimage.convolve(tile, simulate.kernel("streak", 15)[..., None], mode="wrap")
    y = np.tile((255 * tile).round().astype("u1"), (3, 4, 1))[:row_count, : row_count * 4 // 3]
    _, seconds = time_call(lambda: ppf.deconvolve(y, kernel_size=21).mean)
    return {
        "megapixels": y.size / 3e6,
        "cold_seconds": seconds,
        "peak_GB": read_memory_bytes() / 1e9,
    }


def measure_large_photograph(options):
    for row_count in (1500, 3000):
        print_figures(
            "colour photograph",
            **call_in_subprocess(
                "analysis.benchmark_deconvolution", "profile_large_fit", row_count
            ),
        )


if __name__ == "__main__":
    cases = (
        measure_drawings,
        measure_mixtures,
        measure_point_sources,
        measure_m13,
        measure_bead,
        measure_sharp_images,
        measure_large_photograph,
    )
    run_benchmark(__doc__, cases, need_data=(measure_m13, measure_bead))
