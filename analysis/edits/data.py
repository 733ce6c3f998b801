"""The data sets of the edits. Each function returns (y, the noise-free y)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

from ppfusion import simulate

SOURCE_COUNT = 3
TAP_COUNT = 7
FILTER_ORDER = 3


class Edit(NamedTuple):
    """A program `model(y)` with a deterministic site "prediction", and its data."""

    model: Callable
    create_data: Callable
    kind: str
    """"prior" if only priors or site names differ from a stock program, else "other"."""


def add_noise(clean, level=0.03):
    return clean + level * clean.std() * np.random.default_rng(1).normal(size=clean.shape), clean


def create_spectra(seed=3, num_channels=20, num_bins=100):
    _, sources, mixing = simulate.spectra(seed, SOURCE_COUNT, num_channels, num_bins)
    return add_noise(mixing @ sources)


def create_spiky_spectra():
    y, clean = create_spectra()
    rng = np.random.default_rng(2)
    return y + (rng.random(y.shape) < 0.02) * rng.exponential(1.0, y.shape), clean


def create_counts():
    clean = 100 * create_spectra()[1] + 1
    return np.random.default_rng(2).poisson(clean), clean


def create_lines(seed=0, length=200, channel_count=1):
    """Return sparse lines under a skewed kernel in each channel, on a constant background."""
    rng = np.random.default_rng(seed)
    scene = (rng.random(length + TAP_COUNT - 1) < 0.06) * rng.gamma(3, 1, length + TAP_COUNT - 1)
    kernels = [np.roll([0.03, 0.15, 0.35, 0.25, 0.13, 0.06, 0.03], c) for c in range(channel_count)]
    clean = np.stack([np.convolve(scene, kernel, "valid") for kernel in kernels]) + 0.1
    return add_noise(clean, 0.05)


def create_stars(seed=0, size=24):
    rng = np.random.default_rng(seed)
    shape = (size + 4, size + 4)
    scene = (rng.random(shape) < 0.025) * rng.gamma(4, 2, shape)
    kernel = ndimage.gaussian_filter(signal.unit_impulse((5, 5), "mid"), (1.1, 0.7))
    return add_noise(signal.convolve(scene, kernel, "valid")[None], 0.05)


def create_tracks(seed=0, length=300, curve=np.tanh):
    """Return four sensors' readings of one coloured signal, through filters and a curve."""
    rng = np.random.default_rng(seed)
    sound = signal.lfilter([0.6], [1, -0.8], rng.normal(size=length + FILTER_ORDER - 1))
    kernels = 0.4 * rng.normal(size=(4, FILTER_ORDER))
    drives = np.stack([np.convolve(sound, kernel, "valid") for kernel in kernels])
    return add_noise(rng.uniform(1, 2, (4, 1)) * curve(drives + 0.2 * rng.normal(size=(4, 1))))


def create_bands(seed=7):
    """Return mixtures of broad, overlapping bands, with weights that sum to 1."""
    rng = np.random.default_rng(seed)
    centres = np.array([[0.25], [0.5], [0.7]])
    bands = np.exp(-0.5 * ((np.linspace(0, 1, 60) - centres) / 0.08) ** 2)
    return add_noise(rng.dirichlet(np.ones(SOURCE_COUNT), 15) @ bands)


def create_drawings():
    _, sources, mixing = simulate.drawings(5, SOURCE_COUNT, 6, 16)
    return add_noise(mixing @ sources.reshape(SOURCE_COUNT, -1), 0.1)


def create_sloping_bands():
    slopes = np.random.default_rng(0).normal(0, 0.05, (15, 2))
    return add_noise(create_bands()[1] + slopes @ np.vander(np.linspace(-1, 1, 60), 2).T)


def create_unevenly_noisy_bands():
    y, clean = create_bands(8)
    return clean + np.geomspace(0.3, 5, len(y))[:, None] * (y - clean), clean


def create_line_counts():
    clean = 60 * create_lines(4)[1]
    return np.random.default_rng(0).poisson(clean), clean


def create_spiky_tracks():
    y, clean = create_tracks(6)
    return y + (np.random.default_rng(0).random(y.shape) < 0.02), clean
