"""The search over the number of points and the form and size of their kernels."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy
from jaxtyping import Float
from scipy import ndimage

from ppfusion.deconvolution import kernels as kernel_operations
from ppfusion.deconvolution.kernels import Kernel
from ppfusion.deconvolution.scene import point_fit, proposals
from ppfusion.deconvolution.scene.config import POINT_CONFIG as CONFIG
from ppfusion.deconvolution.scene.point_fit import TapMask
from ppfusion.deconvolution.scene.state import Points, SceneData, SceneState
from ppfusion.deconvolution.scene_statistics import Frames, Image
from ppfusion.models.scene import get_shape_prior
from ppfusion.operators import ConvolutionGrid, get_central_slices
from ppfusion.preprocessing.statistics import NORMAL_MAD, fill_missing


def compute_resolution(state: SceneState) -> float:
    """Return the first kernel's full width at half maximum, averaged over the axes."""
    return float(
        kernel_operations.compute_width(state.kernels[0]).prod() ** (1 / len(state.grid.taps))
    )


def measure_unresolved_flux(points: Points, kernel: Kernel) -> float:
    """Return the fraction of the flux that lies within one kernel width of another point."""
    position = points.position / kernel_operations.compute_width(kernel)
    distances = scipy.spatial.KDTree(position).query(position, 2)[0][:, 1]
    return float(points.flux[distances < 1].sum() / points.flux.sum())


def _correlate_frames(frames: Frames, kernels: np.ndarray) -> Image:
    """Return the sum over frames of their correlation with their kernel, about its origin."""
    total = np.zeros(frames.shape[2:])
    for frame, kernel in zip(frames.sum(1), kernels):
        padded = np.pad(frame, [(width // 2, (width - 1) // 2) for width in kernel.shape])
        total += scipy.signal.fftconvolve(padded, np.flip(kernel), "valid")
    return total


def detect_points(data: SceneData, state: SceneState, exclusion_radius: float) -> Points:
    """Return the maxima of the matched filter on the residual that would raise the evidence."""
    kernels = (state.kernels.T * state.mixing[:, 0]).T
    light = state.predict_points(data)
    residual = data.compute_residual(light + state.predict_background(data))
    precision = _correlate_frames(data.weight, kernels**2)
    precision = np.maximum(precision, 1e-6 * precision.max() + 1e-30)
    flux = _correlate_frames(data.weight * residual, kernels) / precision
    score = flux * precision**0.5
    # Noise that is correlated between cells widens the distribution of the score.
    score /= max(np.median(np.abs(score - np.median(score))) / NORMAL_MAD, 1)

    size = 2 * max(round(exclusion_radius), 1) + 1
    nearby_flux = ndimage.maximum_filter(
        _correlate_frames(data.weight * light, kernels) / precision, size
    )
    score *= flux > CONFIG.min_flux_ratio * nearby_flux
    cell_count = data.frame_cell_count or score.size
    threshold = math.sqrt(2 * (math.log(cell_count) + CONFIG.detection_margin))
    is_new = (score > threshold) & (score == ndimage.maximum_filter(score, size))
    order = np.argsort(-score[is_new])[: max(CONFIG.max_point_count - len(state.points.flux), 0)]
    fluxes = np.repeat(flux[is_new][order, None], data.y.shape[1], 1)
    return Points(fluxes, np.argwhere(is_new)[order].astype(float))


def _remove_points(points: Points, significance: np.ndarray, resolution: float) -> Points:
    """Remove insignificant points, but only the weakest of a blend, whose flux the nearest gets."""
    flux = points.flux.copy()
    is_kept, is_protected = np.ones(len(flux), bool), np.zeros(len(flux), bool)
    for index in np.argsort(points.flux.sum(1)):
        if significance[index] >= CONFIG.min_significance or is_protected[index]:
            continue
        is_kept[index] = False
        distance = np.linalg.norm(points.position - points.position[index], axis=1)
        distance[~is_kept] = np.inf
        if distance.min() < resolution:
            flux[distance.argmin()] += flux[index]
            is_protected[distance.argmin()] = True
    return Points(flux, points.position).select_points(is_kept)


def fit_and_prune(data: SceneData, state: SceneState, taps: TapMask | None = None) -> SceneState:
    """Return the mode after removing each point that the data do not require."""
    while True:
        state, equations = point_fit.fit_points(data, state, taps)
        if not len(state.points.flux):
            return state
        significance = point_fit.compute_flux_significance(equations, state.points)
        if significance.min() >= CONFIG.min_significance:
            return state
        points = _remove_points(state.points, significance, compute_resolution(state))
        state = replace(state, points=points)


def estimate_remainder(data: SceneData, state: SceneState) -> Frames:
    """Return the extended light that neither the points nor the background explain."""
    residual = data.y - state.predict_points(data) - state.predict_background(data)
    residual = fill_missing(np.where(data.weight > 0, residual, np.nan), len(data.space))
    return proposals.estimate_extended_light(residual, compute_resolution(state))


def isolate_points(data: SceneData, state: SceneState) -> SceneData:
    """Return `data` without extended light, and without the spikes that the residual shows."""
    data = data.subtract_frames(estimate_remainder(data, state))
    if not data.masks_spikes:
        return data
    light = state.predict_points(data)
    residual = data.compute_residual(light + state.predict_background(data))
    nearby = ndimage.maximum_filter(light, 5, axes=range(2, light.ndim))
    is_spike = proposals.detect_spikes(
        residual, data.noise_sd + CONFIG.kernel_tolerance * nearby / 2
    )
    return replace(data, weight=data.weight * ~is_spike)


def add_points(data: SceneData, state: SceneState, taps: TapMask | None = None) -> SceneState:
    """Alternate detection and fitting until no point is gained."""
    for _ in range(CONFIG.detection_round_count):
        isolated, count = isolate_points(data, state), len(state.points.flux)
        new_points = detect_points(isolated, state, compute_resolution(state))
        state = fit_and_prune(
            isolated, replace(state, points=state.points.join_points(new_points)), taps
        )
        if len(state.points.flux) <= count:
            break
    return state


def estimate_object_size(data: SceneData, state: SceneState) -> float:
    """Return the standard deviation of the objects themselves, less three standard errors.

    To first order, a variance v adds v / 2 times the Laplacian to the image of a point.
    """
    data = isolate_points(data, state)
    points = detect_points(data, state, compute_resolution(state))
    state = point_fit.fit_points(data, replace(state, points=points))[0]
    light, root_weight = state.predict_points(data), np.sqrt(data.weight)
    residual = data.compute_residual(light + state.predict_background(data))
    laplacian = ndimage.laplace(light, mode="nearest", axes=range(2, light.ndim))
    design = np.reshape([root_weight * laplacian / 2, root_weight * light], (2, -1)).astype(float)
    covariance = np.linalg.pinv(design @ design.T)
    variance = covariance[0] @ (design @ (root_weight * residual).ravel())
    return math.sqrt(max(variance - 3 * covariance[0, 0] ** 0.5, 0))


def _estimate_shifts(data: SceneData, width: float) -> Float[np.ndarray, "channel axis"]:
    """Return the displacement of each channel from the first, by cross-correlation."""
    axes = tuple(range(1, data.y.ndim - 1))
    images = fill_missing(np.where(data.weight > 0, data.y, np.nan), len(axes)).mean(1)
    images = ndimage.gaussian_filter(images, width, axes=axes) - ndimage.gaussian_filter(
        images, 3 * width, axes=axes
    )
    images = np.maximum(images, 0) ** 0.5
    images -= images.mean(axes, keepdims=True)
    peaks = [scipy.signal.correlate(image, images[0]) for image in images]
    lags = np.array([np.unravel_index(peak.argmax(), peak.shape) for peak in peaks])
    return np.asarray(lags - data.space + 1.0)


def _initialize_kernels(
    data: SceneData, state: SceneState, width: float, taps: tuple[int, ...] | None
) -> SceneState:
    """Return `state` with round Moffat kernels of standard deviation `width`, in register."""
    axis_count = len(data.space)
    shifts = _estimate_shifts(data, width) if len(data.y) > 1 else np.zeros((1, axis_count))
    if taps is None:
        sizes = CONFIG.parametric_size * kernel_operations.WIDTH_PER_SD * width + 2 * np.abs(
            shifts
        ).max(0)
        taps = tuple(int(min(size, length - 1)) | 1 for size, length in zip(sizes, data.space))
    shapes = np.tile(get_shape_prior("moffat", taps)[0], (len(data.y), 1)).astype(float)
    shapes[:, :axis_count] = shifts
    shapes[:, axis_count : 2 * axis_count] = np.log(0.9 * width)
    grid = ConvolutionGrid(data.space, taps)
    return replace(state, grid=grid, kernel_form="moffat", kernel_parameters=shapes)


def _create_tap_mask(state: SceneState, size: float) -> TapMask:
    """Return a box about each kernel's peak, `size` times the kernel's width along each axis."""
    masks = []
    for kernel in state.kernels:
        offsets = (
            np.moveaxis(np.indices(kernel.shape), 0, -1)
            - kernel_operations.compute_centroid(kernel).round()
            - np.array(kernel.shape) // 2
        )
        radius = np.maximum(size * kernel_operations.compute_width(kernel) / 2, 3)
        masks.append((np.abs(offsets) <= radius).all(-1))
    return np.array(masks)


def _propose_free_kernels(data: SceneData, start: SceneState) -> Iterator[SceneState]:
    """Yield fits of free kernels of increasing size, each from the last."""
    state, previous_count = start, 0
    for size in CONFIG.free_sizes:
        taps = _create_tap_mask(start, size)
        if (
            taps.sum() == previous_count
            or taps[0].sum() * data.y[0, 0].size > CONFIG.max_design_size
        ):
            return
        previous_count = taps.sum()
        kernels = np.stack([kernel / kernel.sum() for kernel in state.kernels * taps])
        state = replace(state, kernel_form="free", kernel_parameters=kernels)
        isolated = isolate_points(data, state)
        state = fit_and_prune(isolated, state, taps)
        if not len(state.points.flux):
            return
        state = fit_and_prune(isolated, _centre_kernels(state), taps)
        state = add_points(data, state, taps)
        yield state


def _crop_kernels(state: SceneState) -> SceneState:
    """Return `state` with at most one tap of zeros around its free kernels."""
    offsets = np.argwhere(state.kernels.any(0)) - np.array(state.grid.taps) // 2
    taps = tuple(np.minimum(2 * np.abs(offsets).max(0) + 3, state.grid.taps).tolist())
    kernels = state.kernels[:, *get_central_slices(state.grid.taps, taps)]
    return replace(state, grid=ConvolutionGrid(state.grid.grid, taps), kernel_parameters=kernels)


def _centre_kernels(state: SceneState) -> SceneState:
    """Return `state` with the shift that the data leave free between kernels and points fixed.

    Points that share a sub-pixel phase are put on the pixels. Otherwise the peak is the origin.
    """
    kernel = state.kernels[0]
    zoom = (4 * np.array(kernel.shape) - 3) / kernel.shape
    core = np.maximum(ndimage.zoom(kernel / kernel.max(), zoom, mode="mirror") - 0.9, 0)
    shift = np.array(kernel.shape) // 2 - np.array(ndimage.center_of_mass(core)) / 4
    phases = np.exp(2j * np.pi * (state.points.position - shift)).mean(0)
    if len(state.points.flux) > 2 and np.abs(phases).min() > CONFIG.min_phase_coherence:
        shift += np.angle(phases) / (2 * np.pi)
    if len(state.kernels) > 1 or (np.abs(shift) > 1.5).any():
        shift -= shift.round()
    kernels = np.stack(
        [ndimage.shift(kernel, shift, order=5, mode="grid-constant") for kernel in state.kernels]
    )
    kernels = np.stack([k / k.sum() for k in np.maximum(kernels, 0) * (state.kernels > 0)])
    points = state.points._replace(position=state.points.position - shift)
    return replace(state, kernel_parameters=kernels, points=points)


def fits_within_noise(data: SceneData, state: SceneState) -> bool:
    """Return whether the cells that the points light have residuals no larger than the noise."""
    light = state.predict_points(data)
    residual = data.compute_residual(light + state.predict_background(data))
    squared_scores = (data.weight * residual**2)[light > 3 * data.noise_sd]
    return bool(squared_scores.sum() <= squared_scores.size + 2 * np.sqrt(2 * squared_scores.size))


def search_kernels(
    data: SceneData, state: SceneState, width: float, taps: tuple[int, ...] | None
) -> tuple[SceneState, dict[str, float]]:
    """Return the best points and kernels, and the log evidence of each form of kernel.

    Args:
        data: The frames.
        state: Gives the initial background and mixing weights.
        width: The standard deviation of the brightest peaks.
        taps: The shape of the kernels, or None to select it.
    """
    state = _initialize_kernels(data, state, width, taps)
    # Only well-separated maxima start the fit, so that a kernel's second lobe is not a point.
    isolated = isolate_points(data, state)
    primary = detect_points(isolated, state, 2 * compute_resolution(state))
    start = fit_and_prune(isolated, replace(state, points=primary))
    if not len(start.points.flux):
        return start, {}
    moffat = add_points(data, start)
    isolated = isolate_points(data, moffat)
    gaussian = replace(
        moffat, kernel_form="gaussian", kernel_parameters=moffat.kernel_parameters[:, :-1]
    )
    candidates = {"moffat": moffat, "gaussian": fit_and_prune(isolated, gaussian)}

    def compute_evidence(candidate: SceneState) -> float:
        """Candidates are compared on the same cells, each without its own extended light."""
        compact = data.subtract_frames(estimate_remainder(data, candidate))
        return candidate.compute_log_evidence(replace(compact, weight=isolated.weight))

    evidence = {form: compute_evidence(candidate) for form, candidate in candidates.items()}
    previous = -np.inf
    is_adequate = fits_within_noise(isolated, moffat) and len(moffat.points.flux) < 1.5 * len(
        start.points.flux
    )
    for candidate in () if is_adequate else _propose_free_kernels(data, start):
        current = compute_evidence(candidate)
        if current < previous:
            break
        candidates["free"], evidence["free"], previous = candidate, current, current
    best = candidates[max(evidence, key=evidence.__getitem__)]
    if best.kernel_form == "free" and taps is None:
        best = _crop_kernels(best)
    return best, evidence
