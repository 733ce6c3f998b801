"""Simulated data with known truth, for the demo, the tests and the benchmarks."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from scipy import ndimage, special
from scipy.signal import convolve, lfilter

from ppfusion.validation import validate_choice

# The number of photons that saturates a simulated pixel.
FULL_WELL = 5000


class Mixture(NamedTuple):
    """Noisy mixtures `y`, with the true sources and mixing weights."""

    y: Float[np.ndarray, "channel *grid"]
    sources: Float[np.ndarray, "source *grid"]
    mixing: Float[np.ndarray, "channel source"]


def _sample_strokes(rng: np.random.Generator) -> list[np.ndarray]:
    """Return the strokes of a face, a house and three waves, as complex unit-square points."""
    position = np.linspace(0, 1, 400)

    def make_arc(centre: complex, radius: float, start: float = 0, turns: float = 1) -> np.ndarray:
        phase = 2j * np.pi * (start + turns * position)
        return np.asarray(centre + radius * np.exp(phase))

    def sample_centre() -> complex:
        return complex(*rng.uniform(0.25, 0.75, 2))

    face = [
        make_arc(0, 1),
        make_arc(-0.4 - 0.3j, 0.12),
        make_arc(0.4 - 0.3j, 0.12),
        make_arc(0, 0.6, 0.08, 0.34),
    ]
    corners = np.array([-1 - 0.3j, -1 + 1j, 1 + 1j, 1 - 0.3j, -1 - 0.3j, -1.2j, 1 - 0.3j])
    house = [start + (end - start) * position for start, end in zip(corners, corners[1:])]
    strokes = []
    for figure in (face, house):
        centre = sample_centre()
        size = rng.uniform(0.12, 0.22) * np.exp(1j * rng.normal(0, 0.3))
        strokes += [centre + size * stroke for stroke in figure]
    for _ in range(3):
        wave = position - 0.5 + 1j * rng.uniform(0, 0.06) * np.sin(rng.uniform(5, 25) * position)
        strokes.append(sample_centre() + 0.7 * np.exp(2j * np.pi * rng.random()) * wave)
    return strokes


def drawing(rng: np.random.Generator, size: int = 128) -> np.ndarray:
    """Return a (size, size) drawing of anti-aliased lines of value 1 on a background of 0."""
    image = np.zeros((size, size))
    for stroke in _sample_strokes(rng):
        points = size * np.interp(np.linspace(0, 399, 6 * size), np.arange(400), stroke)
        half_width = rng.uniform(1.0, 1.4)
        for offset in np.ndindex(4, 4):
            row = np.floor(points.imag).astype(int) + offset[0] - 1
            column = np.floor(points.real).astype(int) + offset[1] - 1
            distances = np.abs(points - (column + 1j * row))
            coverage = np.clip(half_width - distances, 0, 1)
            valid = (np.minimum(row, column) >= 0) & (np.maximum(row, column) < size)
            np.maximum.at(image, (row[valid], column[valid]), coverage[valid])
    return image


def mix(sources: np.ndarray, mixing: np.ndarray, noise: float, rng: np.random.Generator) -> Mixture:
    """Return `mixing @ sources` plus Gaussian noise.

    Args:
        sources: Shape (source, *grid).
        mixing: Shape (channel, source).
        noise: The noise sd, as a fraction of the sd of the mixtures.
        rng: The random generator.
    """
    y = np.tensordot(mixing.astype(sources.dtype), sources, 1)
    noise_sd = noise * y.std()
    for channel in y:
        channel += noise_sd * rng.standard_normal(channel.shape, y.dtype)
    return Mixture(y, sources, mixing)


def drawings(
    seed: int, num_sources: int = 3, num_channels: int = 5, size: int = 128, noise: float = 0.1
) -> Mixture:
    """Return line drawings mixed with exponentially distributed weights.

    Args:
        seed: The random seed.
        num_sources: The number of drawings.
        num_channels: The number of mixtures.
        size: The width and height, in pixels.
        noise: The noise sd, as a fraction of the sd of the mixtures.
    """
    rng = np.random.default_rng(seed)
    sources = np.stack([drawing(rng, size) for _ in range(num_sources)])
    return mix(sources, rng.exponential(size=(num_channels, num_sources)), noise, rng)


def peaks(rng: np.random.Generator, num_bins: int) -> np.ndarray:
    """Return a spectrum of three to five narrow Gaussian peaks, shape (num_bins,)."""
    count = rng.integers(3, 6)
    centres = rng.uniform(0.03, 0.97, count)
    widths = rng.uniform(0.005, 0.02, count)
    distance = (np.linspace(0, 1, num_bins)[:, None] - centres) / widths
    return np.asarray(np.exp(-0.5 * distance**2) @ rng.uniform(0.3, 1, count))


def spectra(
    seed: int,
    num_sources: int = 3,
    num_channels: int = 30,
    num_bins: int = 300,
    noise: float = 0.03,
) -> Mixture:
    """Return spectra of Gaussian peaks, mixed in fractions that are uniform on the simplex.

    Args:
        seed: The random seed.
        num_sources: The number of pure spectra.
        num_channels: The number of mixtures.
        num_bins: The length of each spectrum.
        noise: The noise sd, as a fraction of the sd of the mixtures.
    """
    rng = np.random.default_rng(seed)
    sources = np.stack([peaks(rng, num_bins) for _ in range(num_sources)])
    return mix(sources, rng.dirichlet(np.ones(num_sources), num_channels), noise, rng)


NUISANCES = (
    "spikes",
    "shot",
    "overdispersed",
    "offset",
    "fluorescence",
    "drift",
    "levels",
    "faint",
    "rare",
)


def measured_spectra(
    seed: int, nuisance: str, num_channels: int = 30, num_bins: int = 300
) -> Mixture:
    """Return three `spectra` as an imperfect instrument or experiment records them.

    Args:
        seed: The random seed.
        nuisance: One of `NUISANCES`: ten cosmic rays; photon counts; counts with 20% extra scatter;
            a constant; a broad hump of varying height and position; an axis that moves by two
            bins; eight grey levels; a source at 3% of the others; or one in only three channels.
        num_channels: The number of mixtures.
        num_bins: The length of each spectrum.

    Raises:
        ValueError: `nuisance` is unknown.
    """
    validate_choice("nuisance", nuisance, NUISANCES)
    y, sources, mixing = spectra(seed, 3, num_channels, num_bins, noise=0.02)
    noise = y - mixing @ sources
    rng = np.random.default_rng([seed, 1])
    if nuisance == "faint":
        mixing[:, 2] *= 0.03
    elif nuisance == "rare":
        mixing[3:, 2] = 0
    mean = mixing @ sources
    y = mean + noise
    if nuisance == "spikes":
        y.flat[rng.choice(y.size, 10, replace=False)] += rng.uniform(2, 20, 10) * mean.max()
    elif nuisance == "shot":
        y = rng.poisson(rng.choice([30, 300, 3000]) * mean).astype(float)
    elif nuisance == "overdispersed":
        y = rng.poisson(300 * mean * rng.gamma(25, 1 / 25, y.shape)).astype(float)
    elif nuisance == "offset":
        y += rng.choice([0.1, 3, 100])
    elif nuisance == "fluorescence":
        distance = np.linspace(0, 1, num_bins) - rng.uniform(0.4, 0.7, (num_channels, 1))
        y += rng.uniform(1, 4, (num_channels, 1)) * np.exp(-0.5 * (distance / 0.4) ** 2)
    elif nuisance == "drift":
        shifts = np.linspace(-1, 1, num_channels)
        y = noise + [
            ndimage.shift(row, shift, None, 5, "nearest") for row, shift in zip(mean, shifts)
        ]
    elif nuisance == "levels":
        y = np.round(7 * y / y.max())
    return Mixture(y, sources, mixing)


def bands(
    seed: int,
    num_sources: int = 3,
    num_channels: int = 30,
    num_bins: int = 200,
    noise: float = 0.01,
    width: float = 0.2,
    offset: float = 0.1,
) -> Mixture:
    """Return evenly spaced broad bands on an `offset`, mixed with Gamma(3) weights.

    `width` is a fraction of the axis. No mixture is pure, so many factorizations fit equally well.
    """
    rng = np.random.default_rng(seed)
    centres = np.linspace(0.3, 0.7, num_sources)[:, None]
    sources = offset + np.exp(-0.5 * ((np.linspace(0, 1, num_bins) - centres) / width) ** 2)
    return mix(sources, rng.gamma(3, size=(num_channels, num_sources)), noise, rng)


def kernel(shape: str, size: int = 9, angle: float = 0.5) -> np.ndarray:
    """Return a (size, size) kernel that sums to 1 and fills most of its support.

    Args:
        shape: "gaussian", "streak", "disc" or "ring".
        size: The width, in pixels.
        angle: The direction of a streak, in radians.

    Raises:
        ValueError: `shape` is unknown.
    """
    row, column = (np.indices((size, size)) - size // 2) / (size / 9)
    radius = np.hypot(row, column)
    rotated = (column + 1j * row) * np.exp(-1j * angle)
    profiles = {
        "gaussian": np.exp(-0.5 * (radius / 1.5) ** 2),
        "streak": np.clip(1 - np.abs(rotated.imag), 0, 1)
        * np.clip(4.3 - np.abs(rotated.real), 0, 1),
        "disc": np.clip(3.7 - radius, 0, 1),
        "ring": np.clip(1 - np.abs(radius - 3), 0, 1),
    }
    values = profiles[validate_choice("shape", shape, profiles)]
    return np.asarray(values / values.sum())


def blurred(scene: np.ndarray, kernel: np.ndarray, noise: float, seed: int = 0) -> np.ndarray:
    """Return the zero-padded `scene` convolved with `kernel`, plus noise of relative sd `noise`."""
    y = ndimage.convolve(scene, kernel, mode="constant")
    return np.asarray(y + noise * y.std() * np.random.default_rng(seed).normal(size=y.shape))


class Blurred(NamedTuple):
    """Blurred images `y`, with the true sources and kernels."""

    y: Float[np.ndarray, "*channel row column"]
    sources: Float[np.ndarray, "*source row column"]
    kernels: Float[np.ndarray, "*channel tap_row tap_column"]


def blurred_drawings(seed: int, size: int = 128, noise: float = 0.01) -> Blurred:
    """Return 5 mixtures of 3 (size, size) drawings, each blurred by a different 9 x 9 kernel.

    `noise` is the noise sd, as a fraction of the sd of the blurred mixtures.
    """
    rng = np.random.default_rng(seed)
    clean, sources, _ = drawings(seed, size=size, noise=0)
    shapes = "gaussian", "streak", "disc", "ring", "streak"
    kernels = np.stack([kernel(shape, angle=rng.uniform(0, np.pi)) for shape in shapes])
    y = np.stack([blurred(*pair, 0) for pair in zip(clean, kernels)])
    return Blurred(y + noise * y.std() * rng.normal(size=y.shape), sources, kernels)


def stars(seed: int, size: int = 64, noise: float = 0.0) -> Blurred:
    """Return a (size, size) image of separated point sources under an asymmetric 7 x 7 kernel.

    `noise` is the noise sd, as a fraction of the sd of the blurred image.
    """
    rng = np.random.default_rng(seed)
    scene = np.zeros((size, size))
    for corner in np.ndindex(size // 16, size // 16):
        scene[*(16 * np.array(corner) + rng.integers(5, 11, 2))] = rng.uniform(200, 1000)
    row, column = np.indices((7, 7)) - 3
    psf = np.exp(-(row**2 + column**2) / 2) + 0.4 * np.exp(-((row - 1) ** 2 + (column - 2) ** 2))
    psf /= psf.sum()
    return Blurred(blurred(scene, psf, noise, seed), scene, psf)


class Sensed(NamedTuple):
    """Sensor outputs `y`, with the true signal and kernels."""

    y: Float[np.ndarray, "channel *grid"]
    signal: Float[np.ndarray, "*grid"]
    kernels: Float[np.ndarray, "channel *tap"]


def sensed(signal: np.ndarray, kernels: np.ndarray, noise: float, seed: int = 0) -> Sensed:
    """Return the outputs of sensors that filter a signal, add an offset and saturate by tanh.

    Args:
        signal: The input, which is standardised. The result keeps the valid part of the grid.
        kernels: Shape (channel, *taps).
        noise: The sd of the noise added after the tanh.
        seed: The random seed.
    """
    rng = np.random.default_rng([seed, 1])
    signal = (signal - signal.mean()) / signal.std()
    valid = tuple(
        slice((width - 1) // 2, length - width // 2)
        for length, width in zip(signal.shape, kernels.shape[1:])
    )
    filtered = [convolve(signal, kernel, "valid") + rng.normal(0, 0.2) for kernel in kernels]
    y = np.tanh(filtered)
    return Sensed(y + noise * rng.normal(size=y.shape), signal[valid], kernels)


def edge_filters() -> np.ndarray:
    """Return a blur and three edge detectors like those of Roweis's Fig. 4, shape (4, 3, 3)."""
    smooth = np.array([1, 2, 1]) / 4
    slope = np.array([1, 0, -1])
    laplacian = np.array([[0, -1, 0], [-1, 4, -1], [0, -1, 0]]) / 4
    return np.stack(
        [np.outer(smooth, smooth), np.outer(smooth, slope), np.outer(slope, smooth), laplacian]
    )


def microphones(sound: np.ndarray, seed: int, order: int = 11, noise: float = 0.03) -> Sensed:
    """Return `sensed` outputs of four microphones, with random filters of `order` taps."""
    kernels = np.random.default_rng([seed, 2]).normal(size=(4, order))
    return sensed(sound, kernels / np.linalg.norm(kernels, axis=1, keepdims=True), noise, seed)


def hum(seed: int, length: int = 8000) -> np.ndarray:
    """Return `length` samples of amplitude-modulated coloured noise, a substitute for speech."""
    rng = np.random.default_rng(seed)
    sound = lfilter([1], [1, -1.1, 0.5], rng.normal(size=length))
    return np.asarray(sound * (1.2 + np.sin(np.arange(length) / 200)))


class Bracket(NamedTuple):
    """An exposure bracket `y`, with the true radiance and exposure times."""

    y: UInt8[np.ndarray, "frame row column"]
    radiance: Float[np.ndarray, "row column"]
    times: Float[np.ndarray, " frame"]


def s_curve(exposure: np.ndarray) -> np.ndarray:
    """Return a camera's S-shaped response in [0, 1], which clips `exposure` to [0, 1]."""
    level = np.clip(exposure, 0, 1) ** (1 / 2.2)
    smoothstep = level**2 * (3 - 2 * level)
    return np.asarray(level + 0.6 * (smoothstep - level))


def bracket(seed: int, size: int = 128, stops: float = 12, count: int = 6) -> Bracket:
    """Return 8-bit frames of a textured scene, two stops apart, with shot noise.

    Args:
        seed: The random seed.
        size: The width and height, in pixels.
        stops: The dynamic range of the scene.
        count: The number of frames.
    """
    rng = np.random.default_rng(seed)
    log_radiance = sum(
        width * ndimage.gaussian_filter(rng.normal(size=(size, size)), width) * width**0.7
        for width in (1, 4, 16)
    )
    radiance = 2 ** (stops * ((log_radiance - np.max(log_radiance)) / np.ptp(log_radiance)))
    times = 0.9 * 4.0 ** np.arange(count)
    photons = rng.poisson(FULL_WELL * np.multiply.outer(times, radiance))
    return Bracket(np.round(255 * s_curve(photons / FULL_WELL)).astype(np.uint8), radiance, times)


def scene(
    seed: int, count: int, side: int = 64, num_bands: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Return a hyperspectral scene whose spectra and brightness vary from pixel to pixel.

    Args:
        seed: The random seed.
        count: The number of materials. The first is dark.
        side: The width and height, in pixels.
        num_bands: The length of each spectrum.

    Returns:
        The data, shape (band, pixel), and the true endmembers, shape (material, band).
    """
    rng = np.random.default_rng(seed)
    wavelength = np.linspace(0, 1, num_bands)
    centres = rng.random((count, 4, 1))
    widths = rng.uniform(0.05, 0.25, (count, 4, 1))
    bands = np.exp(-0.5 * ((wavelength - centres) / widths) ** 2)
    spectra = 0.1 + (rng.uniform(0.1, 0.6, (count, 4, 1)) * bands).sum(1)
    spectra[0] *= 0.12
    fields = ndimage.gaussian_filter(rng.normal(size=(count, side, side)), (0, 4, 4), mode="wrap")
    fractions = special.softmax(6 * fields / fields.std(), 0).reshape(count, -1, 1)
    cosine_basis = np.cos(np.pi * np.outer(range(1, 6), wavelength)) / np.arange(1, 6)[:, None]
    pixel_spectra = spectra[:, None] * (
        1 + 0.05 * rng.normal(size=(count, side**2, 5)) @ cosine_basis
    )
    y = (fractions * pixel_spectra).sum(0).T * np.exp(0.2 * rng.normal(size=side**2))
    return y + 0.01 * y.std() * rng.normal(size=y.shape), spectra


class StarField(NamedTuple):
    """An image of stars `y`, with their true fluxes and positions, the PSF and the sky."""

    y: np.ndarray
    flux: np.ndarray
    position: np.ndarray
    """(star, axis), in pixels. The second star of a blended pair follows all first ones."""
    kernel: np.ndarray
    sky: np.ndarray


def compute_star_profile(
    form: str, rows: np.ndarray, columns: np.ndarray, width: float
) -> np.ndarray:
    """Return a "gaussian", "moffat" or "lopsided" star of unit flux and an FWHM near `width`."""
    validate_choice("form", form, ("gaussian", "moffat", "lopsided"))
    if form == "lopsided":
        lobe = compute_star_profile(
            "gaussian", rows - 0.4 * width, columns - 0.7 * width, 0.8 * width
        )
        return 0.75 * compute_star_profile("gaussian", rows, columns, width) + 0.25 * lobe
    squared_radius = (rows**2 + columns**2) / (width / 2) ** 2
    if form == "gaussian":
        return np.asarray(0.5**squared_radius * 4 * np.log(2) / (np.pi * width**2))
    slope = 2 ** (1 / 3.5) - 1
    return np.asarray((1 + slope * squared_radius) ** -3.5 * 10 * slope / (np.pi * width**2))


def star_field(
    seed: int,
    form: str = "moffat",
    size: int = 128,
    width: float = 3.5,
    sky_slope: float = 0.0,
    cosmic_ray_count: int = 0,
    pair_count: int = 0,
) -> StarField:
    """Return stars at sub-pixel positions on a sky of 150 counts, with shot and read noise.

    Args:
        seed: The random seed.
        form: The PSF: "gaussian", "moffat" or "lopsided".
        size: The width and height, in pixels.
        width: The FWHM, in pixels.
        sky_slope: The counts by which the sky rises across the frame.
        cosmic_ray_count: The number of cosmic-ray tracks.
        pair_count: The number of stars that get a blended companion.
    """
    rng = np.random.default_rng(seed)
    centres = 24 * np.array(list(np.ndindex(size // 24, size // 24))) + 12 + size % 24 / 2
    position = rng.permutation(centres + rng.uniform(-4, 4, centres.shape))
    flux = np.exp(rng.uniform(np.log(2e3), np.log(1e5), len(position)))
    offsets = (
        rng.uniform(1.1, 1.5, pair_count) * width * np.exp(2j * np.pi * rng.random(pair_count))
    )
    position = np.vstack(
        [position, position[:pair_count] + np.column_stack([offsets.real, offsets.imag])]
    )
    flux = np.append(flux, flux[:pair_count] * rng.uniform(0.4, 1, pair_count))
    rows, columns = np.indices((size, size))
    sky = 150 + sky_slope * (0.4 * rows + 0.6 * columns) / size
    light = sky + sum(
        brightness * compute_star_profile(form, rows - row, columns - column, width)
        for brightness, (row, column) in zip(flux, position)
    )
    y = rng.poisson(light) + rng.normal(0, 4, light.shape)
    for row, column in rng.integers(3, size - 3, (cosmic_ray_count, 2)):
        track = np.arange(rng.integers(1, 4))
        y[row + rng.integers(2) * track, column + track] += rng.uniform(1e3, 1e4)
    radius = round(3 * width)
    offsets = np.arange(-radius, radius + 1)
    psf = compute_star_profile(form, offsets[:, None], offsets, width)
    return StarField(y, flux, position, psf / psf.sum(), sky)


def specimen(
    seed: int, structure: str, shape: tuple[int, int, int] = (24, 40, 40), photons: float = 1.0
) -> Blurred:
    """Return photon counts of a confocal stack of "membranes", "filaments" or "puncta".

    The specimen extends past the stack, and lies on a background of 2 counts. `photons`
    multiplies its brightness.
    """
    validate_choice("structure", structure, ("membranes", "filaments", "puncta"))
    rng = np.random.default_rng(seed)
    extent = np.add(shape, 16)
    coordinates = np.moveaxis(np.indices(tuple(extent)), 0, -1)
    scene = np.zeros(extent)
    if structure == "membranes":
        for _ in range(2):
            radii = rng.uniform(0.25, 0.4, 3) * shape
            distance = np.linalg.norm(
                (coordinates - rng.uniform(0.35, 0.65, 3) * extent) / radii, axis=-1
            )
            scene += 200 * np.exp(-0.5 * ((distance - 1) * radii.mean() / 0.7) ** 2)
    else:
        points, brightness = rng.uniform(8, extent - 8, (np.prod(shape) // 1500, 3)), 12_000
        if structure == "filaments":
            headings = rng.normal(size=(len(points) // 3, 1, 3)) * [0.3, 1, 1]
            headings = headings + 5 * ndimage.gaussian_filter1d(
                rng.normal(size=(len(headings), 400, 3)), 40, 1
            )
            paths = np.cumsum(0.2 * headings / np.linalg.norm(headings, axis=-1, keepdims=True), 1)
            points, brightness = (
                (points[: len(paths), None] + paths - paths[:, 200:201]).reshape(-1, 3),
                300,
            )
        counts = np.histogramdd(points, [np.arange(size + 1) for size in extent])[0]
        scene = brightness * ndimage.gaussian_filter(counts, 0.8)
    depth, row, column = np.mgrid[-6:7, -4:5, -4:5]
    psf = np.exp(-0.5 * (depth / 2.2) ** 2 - 0.5 * (row**2 + column**2) / 1.4**2)
    psf /= psf.sum()
    crop = (slice(8, -8),) * 3
    y = rng.poisson(np.maximum(convolve(photons * scene, psf, "same")[crop], 0) + 2)
    return Blurred(y.astype(float), photons * scene[crop], psf)
