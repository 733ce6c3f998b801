"""The division of a table into padded blocks of pixels, and its transfer to the device."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from ppfusion.inference.coordinate_ascent import enable_high_precision
from ppfusion.separation.config import SweepConfig
from ppfusion.separation.table import Table
from ppfusion.separation.updates import Blocks, SweepData

CONFIG = SweepConfig()


@dataclass(frozen=True)
class BlockLayout:
    """Converts between (row, pixel) arrays and zero-padded (block, row, block_pixel) arrays."""

    num_pixels: int
    num_blocks: int
    block_size: int
    padded_channel_count: int
    is_small: bool
    """Whether shapes are rounded up coarsely, because compiling costs more than the padding."""
    dtype: type

    @classmethod
    def from_table(cls, table: Table, dtype: type) -> Self:
        """Return the layout for `table`, with arrays of that `dtype`."""
        channel_count, num_pixels = table.y.shape
        is_small = table.y.size <= CONFIG.max_small_cells
        padded_pixel_count = num_pixels
        if table.y.size <= CONFIG.max_padded_cells:
            padded_pixel_count = _round_up_size(num_pixels, is_small)
            if table.basis is None and table.closure is None and table.known_mixing is None:
                channel_count = _round_up_size(channel_count, is_small)
        num_blocks = math.ceil(padded_pixel_count / CONFIG.block_size)
        block_size = math.ceil(padded_pixel_count / num_blocks)
        return cls(num_pixels, num_blocks, block_size, channel_count, is_small, dtype)

    def split_rows(
        self,
        rows: Float[np.ndarray, "row pixel"],
        min_row_count: int = 0,
        scale: float = 1,
        offset: float = 0,
    ) -> Float[np.ndarray, "block padded_row block_pixel"]:
        """Return `(rows - offset) / scale` in blocks, with rows of zeros up to `min_row_count`."""
        shape = self.num_blocks, max(min_row_count, len(rows)), self.block_size
        blocks = _allocate_aligned_zeros(shape, self.dtype)
        for index, block in enumerate(blocks):
            values = rows[:, index * self.block_size : (index + 1) * self.block_size]
            values = values - np.float64(offset) if offset else values
            divisor = np.result_type(values.dtype, self.dtype).type(scale)
            np.divide(values, divisor, out=block[: len(rows), : values.shape[1]])
        return blocks

    def join_blocks(
        self, blocks: Float[np.ndarray, "block padded_row #block_pixel"], row_count: int
    ) -> Float[np.ndarray, "row pixel"]:
        """Invert `split_rows`, for the first `row_count` rows."""
        blocks = blocks[:, :row_count]
        blocks = np.broadcast_to(blocks, (*blocks.shape[:2], self.block_size))
        return np.concatenate(list(blocks), axis=1)[:, : self.num_pixels]


def split_table(
    table: Table, layout: BlockLayout
) -> tuple[Blocks, Bool[np.ndarray, "block channel block_pixel"] | None]:
    """Return the table's arrays in blocks, and the mask of observed cells if any is missing."""
    y = layout.split_rows(table.y, layout.padded_channel_count, table.scale, table.offset)
    is_observed = None
    if any(np.isnan(block.sum()) for block in y):
        is_observed = ~np.isnan(y)
        y[~is_observed] = 0

    weight = is_observed
    noise_weights = table.noise_model.weights
    if noise_weights is not None:
        if len(noise_weights) > 1:
            padding = layout.padded_channel_count - len(noise_weights)
            noise_weights = np.pad(noise_weights, [(0, padding), (0, 0)])
        if noise_weights.shape[1] > 1:
            noise_weights = layout.split_rows(noise_weights)
        else:
            noise_weights = np.tile(noise_weights.astype(layout.dtype), (layout.num_blocks, 1, 1))
        weight = noise_weights if is_observed is None else is_observed * noise_weights

    pixel_mask = layout.split_rows(np.ones((1, layout.num_pixels)))
    basis, known_sources = (
        None if rows is None else layout.split_rows(rows)
        for rows in (table.basis, table.known_sources)
    )
    return Blocks(y, pixel_mask, weight, basis, known_sources), is_observed


def build_sweep_data(
    table: Table, layout: BlockLayout, blocks: Blocks, num_observed: int
) -> SweepData:
    """Return the constant input of a sweep, on the device."""
    known_mixing: np.ndarray | None
    closure: np.ndarray | None
    known_mixing, closure = (
        None if values is None else values.astype(layout.dtype)
        for values in (table.known_mixing, table.closure)
    )
    data = SweepData(
        blocks=blocks,
        channel_mask=(np.arange(layout.padded_channel_count) < len(table.y)).astype(layout.dtype),
        known_mixing=known_mixing,
        closure=closure,
        num_cells=np.float64(table.y.size),
        num_observed=np.float64(num_observed),
        known_precision=np.float64(table.noise_model.known_precision),
        model_error=np.float64(table.noise_model.model_error),
        extra_squared_error=np.float64(table.noise_model.extra_squared_error),
        source_prior=table.source_prior,
        mixing_prior=table.mixing_prior,
    )
    with enable_high_precision():
        device_data: SweepData = jax.device_put(data)
    return device_data


def _round_up_size(size: int, is_coarse: bool) -> int:
    """Return the next of 8, 16, 32, 64, 96, 128, 192 and so on, or of 4 sizes in each octave."""
    power = 1 << max(size - 1, 7).bit_length()
    step = max(power // 8, 8) if not is_coarse else power // 4 if size > 64 else power
    return step * math.ceil(size / step)


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return zeros on a 64-byte boundary, which JAX on a CPU uses without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)
