"""Proposes a photograph's kernel from its differences, from coarse to fine resolution.

Each level alternates mean-field updates of the differences and of the kernel (Levin et al. 2011),
under the program's prior. The levels all differ in shape, and compiling one would take longer than
running all, so this module uses NumPy. The ensemble starts from its result.
"""

import math

import numpy as np
from jaxtyping import Float
from scipy import fft, special

from ppfusion.deconvolution import kernels
from ppfusion.deconvolution.config import PYRAMID_CONFIG as CONFIG
from ppfusion.deconvolution.kernels import Kernel
from ppfusion.deconvolution.scene_statistics import Image, compute_differences
from ppfusion.models.deconvolution import EDGES
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.statistics import downsample_image

type Differences = Float[np.ndarray, "direction *padded"]


def compute_edge_moments(linear: np.ndarray, precision: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance of `EDGES` times exp(linear x - precision x^2 / 2)."""
    prior_variances = np.square(EDGES.scales)[:, None]
    variances = 1 / (precision + 1 / prior_variances)
    means = linear * variances
    log_heights = np.log(EDGES.weights)[:, None] + np.log(variances / prior_variances) / 2
    weights = special.softmax(log_heights + linear * means / 2, axis=0)
    mean = np.sum(weights * means, 0)
    spreads = variances + (means - mean) ** 2
    return mean, np.sum(weights * spreads, 0)


class _Level:
    """The differences at one resolution, and the mean of their sharp version."""

    def __init__(self, image: Image, taps: tuple[int, ...]):
        y = compute_differences(image[None])[0].astype(np.float32)
        self.grid = grid = ConvolutionGrid(y.shape[1:], taps)
        self.is_observed = grid.embed_values(np.isfinite(y), grid.frame)
        self.cell_count = max(int(self.is_observed.sum()), 1)
        self.y = grid.embed_values(np.nan_to_num(y), grid.frame)
        self.y /= np.linalg.norm(self.y) / self.cell_count**0.5 or 1
        self.mean = np.zeros_like(self.y)

    def apply_fft(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(fft.rfftn(values, self.grid.shape, self.grid.axes))

    def apply_ifft(self, spectrum: np.ndarray) -> np.ndarray:
        return np.asarray(fft.irfftn(spectrum, self.grid.shape, self.grid.axes))

    def compute_residual(self, blurred_spectrum: np.ndarray) -> Differences:
        return np.asarray((self.y - self.apply_ifft(blurred_spectrum)) * self.is_observed)

    def update_mean(self, kernel: Kernel, noise_variance: float, step_count: int) -> float:
        """Take accelerated proximal steps on `mean`. Return the sum of the cells' variances.

        All pixels get the precision of an interior one, so the proximal step is one lookup table.
        """
        spectrum, gain = self.apply_fft(kernel), float(kernel.sum()) ** 2
        precision = float(np.sum(kernel**2)) / noise_variance
        curvature = gain / noise_variance
        linear = np.geomspace(1e-4, 1e2, CONFIG.table_size) * (precision**0.5 + precision)
        means, variances = compute_edge_moments(linear, precision)
        targets = (linear + (curvature - precision) * means) / curvature
        nodes = (np.arange(CONFIG.table_size) + 0.5) * CONFIG.table_spacing
        ratios = np.interp(nodes, targets, means / targets).astype(np.float32)

        adjoint, extrapolated = spectrum.conj() / gain, self.mean
        for index in range(step_count):
            residual = self.compute_residual(spectrum * self.apply_fft(extrapolated))
            target = extrapolated + self.apply_ifft(adjoint * self.apply_fft(residual))
            indices = (np.abs(target) / CONFIG.table_spacing).astype(np.intp)
            mean = target * ratios.take(indices, mode="clip")
            self.mean, extrapolated = mean, mean + index / (index + 2) * (mean - self.mean)
        variance = np.interp(nodes, targets, variances).take(indices, mode="clip")
        is_reached = np.roll(
            self.is_observed, [-(width // 2) for width in kernel.shape], self.grid.axes
        )
        return float(np.vdot(variance, is_reached))

    def update_kernel(self, kernel: Kernel, variance_sum: float) -> tuple[Kernel, float]:
        """Return the kernel after projected gradient steps, and the mean squared error before."""
        grid, spectrum = self.grid, self.apply_fft(self.mean)
        residual = self.compute_residual(self.apply_fft(kernel) * spectrum)
        squared_error = np.vdot(residual, residual) + variance_sum * np.vdot(kernel, kernel)
        tap_index = grid.get_corner_index(grid.taps)
        cross_spectrum = np.sum(self.apply_fft(residual) * spectrum.conj(), 0)
        gradient = self.apply_ifft(cross_spectrum)[tap_index] - variance_sum * kernel

        # The Gram matrix of the taps is a convolution with the autocorrelation of `mean`.
        lags = self.apply_ifft(np.sum(np.abs(spectrum) ** 2, 0))
        shape = [2 * fft.next_fast_len(width, real=True) for width in grid.taps]
        for axis, size in enumerate(shape):
            lags = lags.take(np.r_[: size // 2, -size // 2 : 0], axis, mode="wrap")
        gram = fft.rfftn(lags).real + variance_sum
        step_size = 1 / (float(gram.max()) + 1e-12)
        current = extrapolated = kernel
        for index in range(CONFIG.kernel_step_count):
            change = fft.irfftn(gram * fft.rfftn(extrapolated - kernel, shape), shape)[tap_index]
            updated = np.maximum(extrapolated + step_size * (gradient - change), 0)
            current, extrapolated = updated, updated + index / (index + 3) * (updated - current)
        return current if current.any() else kernel, float(squared_error) / self.cell_count


def _fit_level(image: Image, kernel: Kernel, added_noise_sds: tuple[float, ...]) -> Kernel:
    level, kernel = _Level(image, kernel.shape), kernel.astype(np.float32)
    noise_variance = added_noise_sds[0] ** 2
    level.update_mean(kernel, noise_variance, CONFIG.warmup_step_count)
    for added_sd in added_noise_sds:
        previous_kernel, previous_mean = kernel, level.mean
        for index in range(CONFIG.sweep_count):
            momentum = max(index - 1, 0) / (index + 2)
            kernel, previous_kernel = (
                np.maximum(kernel + momentum * (kernel - previous_kernel), 0),
                kernel,
            )
            level.mean, previous_mean = (
                level.mean + momentum * (level.mean - previous_mean),
                level.mean,
            )
            variance_sum = level.update_mean(kernel, noise_variance, CONFIG.pixel_step_count)
            kernel, squared_error = level.update_kernel(kernel, variance_sum)
            noise_variance = squared_error + added_sd**2
    return kernels.normalize_kernel(kernel)


def estimate_photo_kernel(image: Image, taps: tuple[int, ...]) -> Kernel:
    """Return a kernel of shape `taps` for a greyscale `image`, which is NaN where missing."""
    level_factor = CONFIG.level_factor
    coarsest_level = max(round(math.log(max(taps) / 3, level_factor)), 0)
    kernel = kernels.create_gaussian_kernel((3,) * image.ndim, 0.7 / level_factor)
    for level in range(coarsest_level, -1, -1):
        factor = level_factor**level
        level_taps = kernels.downsample_shape(taps, factor) if level else taps
        kernel = kernels.upsample_kernel(kernel, level_taps, level_factor)
        kernel = kernels.normalize_kernel(kernel - CONFIG.tap_threshold * kernel.max())
        noise_sds = CONFIG.noise_sds[:-1] if level else CONFIG.noise_sds
        kernel = _fit_level(downsample_image(image, factor), kernel, noise_sds)
    return kernels.centre_kernel(kernel)
