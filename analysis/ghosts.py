"""A simulated bracket with a moving object, and its score."""

import numpy as np
from skimage import data

from ppfusion import simulate


def simulate_moving_object(seed):
    """Return five frames in which a patch crosses a photograph, their times, and their scenes."""
    rng, times = np.random.default_rng(seed), 4.0 ** np.arange(-2, 3)
    pictures = data.astronaut(), data.rocket(), data.chelsea()
    background, patch = ((pictures[(seed + k) % 3] / 255) ** 2.2 + 0.004 for k in (0, 1))
    background = background[:280:2, :400:2] * np.geomspace(0.2, 4, 200)[:, None]
    scenes, row = np.array([background] * len(times)), rng.integers(20, 90)
    for index, scene in enumerate(scenes):
        scene[row : row + 32, 20 + 28 * index :][:, :32] = patch[80:208:4, 200:328:4]
    light = rng.poisson(5000 * scenes * times[:, None, None, None]) / 5000
    return np.round(255 * simulate.s_curve(light)).astype(np.uint8), times, scenes


def compute_ghost_fraction(radiance, scenes):
    """Return how much of the path is half a stop, in any colour, from the nearest true scene."""
    is_path, errors = np.ptp(scenes, axis=0).any(-1), np.log2(radiance / scenes)
    errors -= np.median(errors[0][~is_path])
    return (np.abs(errors[:, is_path]).max(-1) > 0.5).mean(1).min()
