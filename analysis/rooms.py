"""Simulated rooms and recorders, and the simple method that fusion must match."""

import numpy as np
from scipy import signal

SAMPLE_RATE = 16_000
SOUND_SPEED = 343
OVERSAMPLING = 8


def simulate_voice(seed, length=32_000):
    """Return syllables of a gliding pitch and of hiss through random formants, with pauses."""
    rng, parts = np.random.default_rng(seed), []
    while sum(map(len, parts)) < length:
        count = rng.integers(1500, 4000)
        phase = np.cumsum(np.linspace(*rng.uniform(90, 220, 2), count)) / SAMPLE_RATE
        sound = np.diff(np.floor(phase), prepend=0) + rng.uniform(0.01, 0.1) * rng.normal(
            size=count
        )
        formants = [
            signal.lfilter(*signal.iirpeak(rng.uniform(*band), 4, SAMPLE_RATE), sound)
            for band in ((300, 900), (900, 2500), (2500, 6000))
        ]
        parts += [sum(formants) * np.hanning(count), np.zeros(rng.integers(1500))]
    voice = np.concatenate(parts)[:length] * signal.windows.tukey(length, 0.1)
    return voice / voice.std()


def simulate_melody(seed, length=32_000):
    """Return sustained harmonic notes, which earlier frames predict as well as they do echoes."""
    rng, time = np.random.default_rng(seed), np.arange(length) / SAMPLE_RATE
    melody = np.zeros(length)
    for start in np.arange(0, time[-1], 0.4):
        phases = np.outer(2 * np.pi * 220 * 2 ** (rng.integers(18) / 12) * time, range(1, 9))
        note = np.sin(phases + rng.uniform(0, 6, 8)) @ (1 / np.arange(1, 9))
        melody += note * ((time > start) & (time < start + 0.8)) * np.exp(-np.abs(time - start))
    return melody * signal.windows.tukey(length, 0.1) / melody.std()


def simulate_room(sound, seed, microphone_count, reverberation_time, snr, source_seed=0):
    """Return the tracks of a random shoebox room by the image-source method, with white noise.

    The microphones span 16 cm, 60 cm or the whole room, by `seed`. `snr` is in decibels.
    """
    rng = np.random.default_rng(seed)
    size = rng.uniform([4, 3, 2.4], [8, 6, 3.2])
    offsets = (0.08, 0.3, 3)[seed % 3] * rng.uniform(-1, 1, (microphone_count, 3))
    microphones = np.clip(rng.uniform(0.8, size - 0.8) + offsets, 0.3, size - 0.3)
    rng = np.random.default_rng([seed, source_seed, 1])
    source = rng.uniform(0.6, size - 0.6)
    # Eyring's formula gives the walls' reflection coefficient.
    area = 2 * (size * np.roll(size, 1)).sum()
    reflection = np.exp(-0.161 * size.prod() / area / reverberation_time / 2)
    reach = np.minimum(np.ceil(SOUND_SPEED * reverberation_time / size).astype(int), 30)
    cells = np.indices(2 * reach + 1).reshape(3, -1).T - reach
    images = cells * size + np.where(cells % 2, size - source, source)
    gains, tracks = (-reflection) ** np.abs(cells).sum(1), []
    for microphone in microphones:
        distances = np.linalg.norm(images - microphone, axis=1)
        delays = np.round(distances / SOUND_SPEED * SAMPLE_RATE * OVERSAMPLING).astype(int)
        response = signal.resample_poly(np.bincount(delays, gains / distances), 1, OVERSAMPLING)
        tracks.append(signal.fftconvolve(sound, response)[: len(sound)])
    y = np.array(tracks)
    return y + rng.normal(0, y.std() * 10 ** (-snr / 20), y.shape)


def apply_clock_drift(track, ppm):
    """Return what a recorder whose clock is fast by `ppm` parts per million would store."""
    fine = signal.resample_poly(track, 16, 1)
    return np.interp(16 * np.arange(len(track)) / (1 + ppm / 1e6), np.arange(len(fine)), fine)


def delay_and_sum(y):
    """Return the mean of the tracks, aligned to whole samples by the phase transform."""
    cross = np.fft.rfft(y) * np.fft.rfft(y[0]).conj()
    lags = np.fft.irfft(cross / (np.abs(cross) + 1e-12)).argmax(1)
    return np.mean([np.roll(track, -lag) for track, lag in zip(y, lags)], 0)
