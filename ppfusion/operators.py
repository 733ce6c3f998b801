"""Linear operators of the forward models: mixing, and convolution by FFT."""

import math
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float
from scipy.fft import next_fast_len

type Index = tuple[Any, ...]
"""An ellipsis, followed by one slice for each grid axis."""


def flatten_grid(values: Any) -> Any:
    """Return a (row, *grid) array as (row, pixel). None and scalars are returned unchanged."""
    if np.ndim(values) < 2:
        return values
    return values.reshape(len(values), math.prod(values.shape[1:]))


def unflatten_grid(values: Any, grid: tuple[int, ...]) -> Any:
    """Invert `flatten_grid`, in float32. A pixel axis of length 1 remains broadcastable."""
    if np.ndim(values) < 2:
        return values
    shape = grid if values.shape[1] > 1 else (1,) * len(grid)
    dtype = bool if values.dtype == bool else np.float32
    return values.astype(dtype).reshape(len(values), *shape)


class _FourierGrid:
    """Fourier transforms over the last axes. With no axes they are the identity."""

    shape: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_corner_index(self, shape: tuple[int, ...]) -> Index:
        """Return the index of the block of `shape` that starts at the origin."""
        return (..., *map(slice, shape))

    def fft(self, values: ArrayLike) -> Array:
        """Return the real FFT of `values`, zero-padded to `shape`."""
        return jnp.fft.rfftn(values, self.shape, self.axes) if self.shape else jnp.asarray(values)

    def ifft(self, spectrum: Array) -> Array:
        """Return the inverse of `fft`."""
        return jnp.fft.irfftn(spectrum, self.shape, self.axes) if self.shape else spectrum

    def sum_grid(self, values: Array) -> Array:
        """Return the sum of `values` over the grid axes."""
        return values.sum(self.axes)

    def expand_dims(self, values: Array) -> Array:
        """Return `values` with an axis of length 1 for each grid axis."""
        return jnp.expand_dims(values, self.axes)


@dataclass(frozen=True)
class PeriodicGrid(_FourierGrid):
    """A periodic grid. The data start at index 0, and the remainder is a margin."""

    shape: tuple[int, ...]

    @classmethod
    def with_margin(cls, grid: tuple[int, ...], margin: int) -> PeriodicGrid:
        """Return the smallest grid with a fast FFT that exceeds `grid` by at least `margin`."""
        return cls(tuple(next_fast_len(size + margin, real=True) for size in grid))

    @partial(jax.jit, static_argnums=0)
    def transform_kernels(self, kernels: Any) -> Array:
        """Return the spectra of `kernels`, whose origin is at size // 2."""
        taps = kernels.shape[kernels.ndim - len(self.shape) :]
        kernels = jnp.asarray(kernels)
        padded = jnp.zeros(kernels.shape[: kernels.ndim - len(taps)] + self.shape, kernels.dtype)
        padded = padded.at[self.get_corner_index(taps)].set(kernels)
        return self.fft(jnp.roll(padded, [-(width // 2) for width in taps], self.axes))

    def extract_kernels(self, spectrum: Array, taps: tuple[int, ...]) -> Array:
        """Return the inverse of `transform_kernels`, cropped to the shape `taps`."""
        values = jnp.roll(self.ifft(spectrum), [width // 2 for width in taps], self.axes)
        return values[self.get_corner_index(taps)]

    def broadcast_kernel_spectra(self, kernels: Array, signal: Array) -> Array:
        """Return the kernels' spectra, with an axis of length 1 for each plane axis."""
        return jnp.expand_dims(
            self.transform_kernels(kernels), range(1, 1 + signal.ndim - len(self.shape))
        )

    @partial(jax.jit, static_argnums=(0, 3))
    def convolve_signal(
        self,
        signal: Float[Array, "*signal"],
        kernels: Float[Array, "channel *tap"],
        grid: tuple[int, ...],
    ) -> Float[Array, "channel *grid"]:
        """Return the circular convolution of `signal` with each kernel, cropped to `grid`."""
        spectra = self.broadcast_kernel_spectra(kernels, signal) * self.fft(signal)
        return self.ifft(spectra)[self.get_corner_index(grid)]


@dataclass(frozen=True)
class ConvolutionGrid(_FourierGrid):
    """The geometry of blurring a scene into a frame of shape `grid` with a kernel of shape `taps`.

    The scene exceeds the frame by `taps - 1` along each axis. Arrays on the FFT grid hold the
    kernel and the scene from index 0, and so the frame from index `taps - 1`. Every method acts on
    the last axes, and broadcasts over the others.
    """

    grid: tuple[int, ...]
    taps: tuple[int, ...]
    shares_shape: bool = False
    """Whether the FFT grid is padded further, so that frames of similar sizes get the same one."""

    @property
    def scene(self) -> tuple[int, ...]:
        """The shape of the scene."""
        return tuple(size + width - 1 for size, width in zip(self.grid, self.taps))

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of the FFT grid, on which the convolution does not wrap into the frame."""
        sizes = self.grid
        if self.shares_shape:
            sizes = tuple(round(2 ** (math.ceil(2 * math.log2(size)) / 2)) for size in sizes)
        return tuple(
            next_fast_len(size + width - 1, real=True) for size, width in zip(sizes, self.taps)
        )

    def maximize_frame(self) -> ConvolutionGrid:
        """Return the largest frame's geometry on the same FFT grid, as a key for compilation."""
        sizes = tuple(size - width + 1 for size, width in zip(self.shape, self.taps))
        return ConvolutionGrid(sizes, self.taps)

    @property
    def frame(self) -> Index:
        """The index of the observations on the FFT grid."""
        return (
            ...,
            *(slice(width - 1, width - 1 + size) for size, width in zip(self.grid, self.taps)),
        )

    @property
    def interior_index(self) -> Index:
        """The index of the scene without its margins, for a kernel origin at `taps // 2`."""
        return (
            ...,
            *(slice(start, start + size) for size, (start, _) in zip(self.grid, self.margins)),
        )

    @property
    def margins(self) -> list[tuple[int, int]]:
        """The width of the scene before and after the frame, along each axis."""
        return [((width - 1) // 2, width // 2) for width in self.taps]

    def embed_values(self, values: np.ndarray, index: Index) -> np.ndarray:
        """Return zeros on the FFT grid, with `values` at `index`."""
        result = np.zeros(values.shape[: -len(self.grid)] + self.shape, values.dtype)
        result[index] = values
        return result

    def pad_scene(self, values: np.ndarray, mode: Any = "edge") -> np.ndarray:
        """Return frame-sized `values` as a scene on the FFT grid, padded by `np.pad`'s `mode`."""
        margins = [(0, 0)] * (values.ndim - len(self.grid)) + self.margins
        return self.embed_values(np.pad(values, margins, mode), self.get_corner_index(self.scene))

    def get_support(self, zero_border: bool) -> Index:
        """Return the index of the scene's unknown cells, without margins if `zero_border`."""
        return self.interior_index if zero_border else self.get_corner_index(self.scene)

    def extract_lags(self, spectrum: Array) -> Array:
        """Return the inverse FFT of `spectrum` at the lags from 1 - taps to taps - 1."""
        values = self.ifft(spectrum)
        for axis, width in zip(self.axes, self.taps):
            values = jnp.take(values, np.arange(1 - width, width) % self.shape[axis], axis)
        return values


def blur(scene: ArrayLike, kernels: ArrayLike, num_axes: int) -> Array:
    """Return the valid part of the convolution of `scene` with `kernels`.

    Args:
        scene: Shape (*batch, *scene).
        kernels: Shape (*batch, *taps). The batch axes broadcast against those of `scene`.
        num_axes: The number of trailing axes to convolve over.

    Returns:
        Shape (*batch, *grid), where grid = scene - taps + 1.
    """
    taps = jnp.shape(kernels)[-num_axes:]
    grid = tuple(size - width + 1 for size, width in zip(jnp.shape(scene)[-num_axes:], taps))
    fft_grid = ConvolutionGrid(grid, taps)
    return fft_grid.ifft(fft_grid.fft(scene) * fft_grid.fft(kernels))[fft_grid.frame]


def mix_sources(
    weights: Float[ArrayLike, "channel source"], images: Float[Array, "source *grid"]
) -> Float[Array, "channel *grid"]:
    """Return `weights @ images`, as a sum that XLA fuses with the adjacent operations."""
    expanded = jnp.expand_dims(weights, range(2, images.ndim + 1))
    return reduce(jnp.add, [expanded[:, index] * image for index, image in enumerate(images)])


def get_central_slices(capacity: tuple[int, ...], order: Any) -> tuple[slice, ...]:
    """Return the slices of a kernel of shape `order` within one of shape `capacity`.

    Both origins are at size // 2.
    """
    return tuple(
        slice(size // 2 - width // 2, size // 2 - width // 2 + width)
        for size, width in zip(capacity, order)
    )
