"""Blind deconvolution of JPEGs that were blurred in linear light, and of Levin's photographs."""

import io
import time

import numpy as np
import scipy.io
from matplotlib import cbook
from PIL import Image
from scipy import ndimage
from skimage import data
from sklearn.datasets import load_sample_image

import ppfusion as ppf
from analysis.harness import call_in_subprocess, get_seeds, print_figures, run_benchmark, time_call
from analysis.scores import kernel_match, shifted_psnr

# The settings were tuned on scikit-image's astronaut, chelsea, rocket, coffee and
# immunohistochemistry, and not on these.
PHOTOGRAPH_LOADERS = {
    "china": lambda: load_sample_image("china.jpg"),
    "flower": lambda: load_sample_image("flower.jpg"),
    "motorcycle": lambda: data.stereo_motorcycle()[0],
    "portrait": lambda: np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg", False))),
}
BLUR_NAMES = "shake", "defocus", "lamps"


def create_shake_kernel(rng, size=21):
    """Return the trace of a smooth random path about 13 pixels across."""
    path = np.cumsum(ndimage.gaussian_filter1d(rng.normal(size=(400, 2)), 40, 0), 0)
    path = (path - path.mean(0)) * 13 / np.ptp(path, axis=0).max() + size / 2
    kernel = ndimage.gaussian_filter(np.histogramdd(path, [np.arange(size + 1)] * 2)[0], 0.5)
    return kernel / kernel.sum()


def create_disc_kernel(radius, size=13):
    distance = np.hypot(*(np.indices((8 * size,) * 2) - (8 * size - 1) / 2)) / 8
    kernel = (distance <= radius).reshape(size, 8, size, 8).mean((1, 3))
    return kernel / kernel.sum()


def simulate_jpeg(picture, blur_name, seed):
    """Return the 8-bit JPEG, the sharp picture from 0 to 1, and the kernel."""
    rng = np.random.default_rng(seed)
    row, column = (rng.integers(size - 287) for size in picture.shape[:2])
    light = (picture[row : row + 288, column : column + 288] / 255) ** 2.2
    kernel = (
        create_disc_kernel(rng.uniform(3, 5))
        if blur_name == "defocus"
        else create_shake_kernel(rng)
    )
    if blur_name == "lamps":
        light *= 0.3
        for row, column in rng.integers(25, 260, (8, 2)):
            light[row : row + 3, column : column + 3] = rng.uniform(10, 50)
    blurred = ndimage.convolve(light, kernel[..., None]) ** (1 / 2.2)
    levels = np.clip(255 * blurred + rng.normal(0, 1.5, blurred.shape), 0, 255).round()
    stream = io.BytesIO()
    Image.fromarray(levels.astype(np.uint8)).save(stream, "JPEG", quality=92)
    return np.asarray(Image.open(stream)), np.minimum(light, 1) ** (1 / 2.2), kernel


def compute_grey_psnr(truth, levels):
    return shifted_psnr(truth.mean(-1), np.clip(levels, 0, 255).mean(-1) / 255)


def measure_jpegs(options):
    for blur_name in BLUR_NAMES:
        records = []
        for load_picture, seed in zip(PHOTOGRAPH_LOADERS.values(), get_seeds(options)):
            y, truth, kernel = simulate_jpeg(load_picture(), blur_name, seed)
            mean = ppf.deconvolve(y).mean
            gain = compute_grey_psnr(truth, mean["sources"].values[0]) - compute_grey_psnr(truth, y)
            records.append([gain, kernel_match(kernel, mean["kernels"][0])])
        gains, matches = np.transpose(records)
        print_figures(
            blur_name, mean_gain_dB=gains.mean(), gains=gains.round(1), matches=matches.round(2)
        )


def measure_levin(options):
    records = []
    for path in sorted((options.data / "levin").glob("*.mat")):
        case = scipy.io.loadmat(path)
        fit, seconds = time_call(ppf.deconvolve, case["y"], kernel_size=31)
        records.append([shifted_psnr(case["x"], fit.mean["sources"][0]), seconds])
    psnr, seconds = np.transpose(records)
    print_figures("levin", mean_psnr=psnr.mean(), worst=psnr.min(), seconds=np.median(seconds))


def profile_first_calls(seed):
    """Return the seconds of each fit in a new process, of sizes within 10% of 255 x 255."""
    rng = np.random.default_rng(seed)
    y = ndimage.convolve(data.camera() / 255, create_shake_kernel(rng))
    y += rng.normal(0, 0.005, y.shape)
    y = y[rng.integers(200) :, rng.integers(200) :]
    shapes = {"first": (255, 255), "repeated": (255, 255), "smaller": (232, 245)}
    seconds = {}
    for name, (height, width) in (shapes | {"larger": (280, 270)}).items():
        start = time.perf_counter()
        ppf.deconvolve(y[:height, :width]).mean.load()
        seconds[f"{name}_seconds"] = time.perf_counter() - start
    return seconds


def measure_first_calls(options):
    seconds = call_in_subprocess(
        "analysis.benchmark_photographs", "profile_first_calls", options.seed
    )
    print_figures("blind photograph", **seconds)


if __name__ == "__main__":
    cases = measure_jpegs, measure_levin, measure_first_calls
    run_benchmark(__doc__, cases, need_data=(measure_levin,))
