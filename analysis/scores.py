"""Scores for blind problems. Each removes the freedoms that its problem leaves open."""

from itertools import product

import numpy as np
from scipy import linalg, ndimage, signal
from scipy.optimize import isotonic_regression, linear_sum_assignment


def _normalize_rows(rows, centred):
    rows = np.array(rows, float).reshape(len(rows), -1)
    if centred:
        rows -= rows.mean(1, keepdims=True)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def source_snr(truth, estimate):
    """Decibels for each true source, free of order, scale and offset; 0 if it has no partner."""
    scores = np.zeros(len(truth))
    if len(estimate):
        explained = (_normalize_rows(truth, True) @ _normalize_rows(estimate, True).T) ** 2
        pairs = linear_sum_assignment(explained, maximize=True)
        scores[pairs[0]] = -10 * np.log10(1 + 1e-12 - explained[pairs])
    return scores


def spectral_angle(truth, estimate):
    """Mean radians between each true spectrum and its partner; a right angle if any has none."""
    if len(estimate) < len(truth):
        return np.pi / 2
    angles = np.arccos(
        (_normalize_rows(truth, False) @ _normalize_rows(estimate, False).T).clip(-1, 1)
    )
    return float(angles[linear_sum_assignment(angles)].mean())


def kernel_match(truth, estimate):
    """1 if two kernels are equal up to shift and scale."""
    overlap = signal.correlate(np.asarray(truth, float), np.asarray(estimate, float)).max()
    return float(overlap / np.linalg.norm(truth) / np.linalg.norm(estimate))


def shifted_psnr(truth, estimate, border=15, reach=7):
    """Decibels for a peak of 1, away from the border, at the best shift in quarter pixels."""
    estimate, inner = np.asarray(estimate, float), (slice(border, -border),) * 2

    def compute_error(shift):
        is_integer = np.array_equal(shift, np.round(shift))
        moved = (
            np.roll(estimate, np.int_(shift), (0, 1))
            if is_integer
            else ndimage.shift(estimate, shift, order=1)
        )
        return np.mean((moved - truth)[inner] ** 2)

    coarse = min(product(range(-reach, reach + 1), repeat=2), key=compute_error)
    fine = product(*(centre + np.arange(-3, 4) / 4 for centre in coarse))
    return float(-10 * np.log10(min(map(compute_error, fine))))


def signal_snr(truth, estimate, reach=3):
    """Decibels of a fused signal away from the edges, free of gain, offset and integer shifts."""
    inner, axes = (slice(reach, -reach),) * truth.ndim, tuple(range(truth.ndim))
    shifts = product(range(-reach, reach + 1), repeat=truth.ndim)
    moved = (np.roll(np.asarray(estimate), shift, axes)[inner] for shift in shifts)
    return float(max(source_snr([truth[inner]], [one])[0] for one in moved))


def unseen_exposure_error(scene, frames):
    """Grey levels by which the best rising function of `scene` misses each of `frames`."""
    _, level, counts = np.unique(np.ravel(scene), return_inverse=True, return_counts=True)
    squares = []
    for frame in map(np.ravel, frames):
        rising = isotonic_regression(np.bincount(level, frame) / counts, weights=counts).x
        squares.append(np.mean((rising[level] - frame) ** 2))
    return float(np.sqrt(np.mean(squares)))


def filtered_sdr(clean, estimate, taps=512):
    """Decibels of the part of `estimate` that a filter of `clean` explains, over the rest."""
    clean, estimate = (np.asarray(x, float) - np.mean(np.asarray(x)) for x in (clean, estimate))
    lags = signal.correlate(estimate, clean)
    lags = lags[np.abs(lags).argmax() - taps // 4 :][:taps]
    own = (
        signal.correlate(clean, clean)[clean.size - 1 :][:taps] * np.r_[1 + 1e-9, np.ones(taps - 1)]
    )
    explained = lags @ linalg.solve_toeplitz(own, lags)
    return float(10 * np.log10(explained / (estimate @ estimate - explained)))


def compute_coverage(truth, fit):
    """Return the fraction of the true sources, matched and rescaled, inside the 90% intervals."""
    means = fit.mean["sources"].values
    similarity = _normalize_rows(truth, False) @ _normalize_rows(means, False).T
    order = linear_sum_assignment(-similarity)[1]
    lower, upper = fit.interval("sources").values[:, order]
    expected = truth * ((means[order] * truth).sum(1) / (truth**2).sum(1))[:, None]
    return np.mean((lower <= expected) & (expected <= upper))
