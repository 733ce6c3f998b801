"""The checks of a fusion's residuals, and advice in terms of the arguments of `fuse`."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType

import numpy as np
from scipy import fft, special

from ppfusion.fusion.channels import Readings
from ppfusion.fusion.config import OUTPUT
from ppfusion.fusion.sensors import SensorProblem
from ppfusion.guide import Sites
from ppfusion.results.checks import Check
from ppfusion.results.residual_checks import CONFIG as RESIDUAL_CONFIG
from ppfusion.results.residual_checks import ResidualChecker

ADVICE: Mapping[str, str] = MappingProxyType(
    {
        "outliers": 'Try noise="student_t" for clicks, or give the saturation of clipped sensors.',
        "frequent_outliers": "The frames disagree widely. Check their alignment and exposures.",
        "noise_level": "Check the known noise and its units, or leave noise out to learn it.",
        "noise_by_channel": 'Try noise="channel", which gives each sensor a level of its own.',
        "noise_by_signal": 'Try noise="level" or response="flexible".',
        "grid_pattern": 'Leave kernel_size out, or for sound try kernel_size="long".',
        "response": 'Try response="flexible", or give the saturation of clipped sensors.',
        "camera_response": (
            "The frames do not share one curve at these exposures. Check exposure_times, and that "
            "no frame was edited on its own."
        ),
        "shared": (
            "There may be a second source, or echoes longer than the filters: try a larger "
            'kernel_size, or "long". The result is the loudest source, or a blend.'
        ),
    }
)


def _compute_shared_power(residuals: Readings, axis_count: int) -> float:
    """Return the power that standardized residuals share in several bands, relative to chance."""
    spectra = fft.rfftn(residuals, axes=range(-axis_count, 0), norm="ortho")
    indices = np.indices(spectra.shape[1:])[-axis_count:].reshape(axis_count, -1)
    spectra = spectra.reshape(len(residuals), -1)
    if axis_count > 1:
        block_shape = np.array([[max(size // 6, 1)] for size in residuals.shape[-axis_count:]])
        block_indices: np.ndarray = indices // block_shape
        order: np.ndarray = np.lexsort(block_indices)
        spectra = spectra[:, order]
    bands = np.array_split(spectra, 18, 1)
    eigenvalues = [
        np.linalg.eigvalsh(band @ band.conj().T)[-1] / max(band.shape[1], 1) for band in bands
    ]
    # The upper edge of the Marchenko-Pastur distribution.
    noise_eigenvalue = (1 + np.sqrt(len(residuals) / max(bands[0].shape[1], 1))) ** 2
    return float(np.quantile(eigenvalues, 0.8) / noise_eigenvalue)


def _compute_curve_misfit(residuals: Readings, drives: Readings) -> float:
    """Return the mean square, beyond chance, of the residuals' averages at each level of drive."""
    # By chance, the total is chi-squared with a degree of freedom for each group.
    group_count = len(residuals) * RESIDUAL_CONFIG.signal_level_count
    total = -float(special.chdtri(group_count, OUTPUT.false_alarm_rate))
    for values, drive in zip(residuals, drives):
        is_finite = np.isfinite(values)
        ordered = values[is_finite][np.argsort(drive[is_finite])]
        groups = np.array_split(ordered, RESIDUAL_CONFIG.signal_level_count)
        total += sum(group.sum() ** 2 / len(group) for group in groups if len(group))
    return max(total, 0) / max(int(np.isfinite(residuals).sum()), 1)


def run_sensor_checks(problem: SensorProblem, sites: Sites) -> Iterator[Check]:
    """Yield the checks of the cells that the program sees, in units of each cell's own noise."""
    options, drives = problem.options, problem.compute_drives(sites)
    prediction = problem.evaluate_curves(sites, drives)
    errors = np.where(problem.is_uncensored, problem.y - prediction, np.nan)
    if not np.isfinite(errors).any():
        return
    residuals = errors / problem.evaluate_noise(sites, drives)
    relative_error = float(np.sqrt(np.nanmean(errors**2)) / np.nanstd(problem.y))
    flat_shape = len(residuals), -1
    checker = ResidualChecker(residuals.reshape(flat_shape), relative_error, ADVICE.__getitem__)
    yield checker.check_outliers(options.heavy_tails)
    if options.heavy_tails:
        residuals[np.abs(residuals) > RESIDUAL_CONFIG.outlier_threshold] = np.nan
        checker = ResidualChecker(residuals.reshape(flat_shape), relative_error, ADVICE.__getitem__)
    if options.noise_varies == "known":
        yield checker.check_noise_level()
    if options.shares_noise:
        yield from checker.check_even_noise("channel", prediction.reshape(flat_shape))
    if options.noise_varies is None:
        yield from checker.check_even_noise("signal", prediction.reshape(flat_shape))
    misfit = _compute_curve_misfit(residuals, drives)
    is_camera = options.log_exposures is not None
    yield Check(
        "Response curves",
        misfit < (OUTPUT.max_camera_misfit if is_camera else OUTPUT.max_curve_misfit),
        f"The readings depart from their curves by {misfit**0.5:.2f} times the noise.",
        ADVICE["camera_response" if is_camera else "response"],
    )
    if axis_count := len(options.kernel_shape):
        yield checker.check_grid_pattern()
        ratio = _compute_shared_power(np.nan_to_num(residuals), axis_count)
        passed = ratio < OUTPUT.shared_power_ratio
        finding = "" if passed else "One signal does not explain these data. "
        finding += f"The residuals share {ratio:.1f} times the power that chance gives."
        yield Check("One signal", passed, finding, ADVICE["shared"])
