"""Coordinates in the principal subspace of the channels, for faster sweeps of a wide table.

The data are `decoder.T @ coordinates` plus a remainder that is orthogonal to that subspace. The
remainder is nearly all noise, and meets the factors only in two matrix products. A sweep that skips
them approximates the ELBO, at a cost that does not grow with the number of channels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.inference.factorization import estimate_signal_rank


@dataclass(frozen=True)
class CompressionConfig:
    """The size of the subspace."""

    rank_step: int = 16
    """The rank is a multiple of this, so that similar tables share a compilation."""
    extra_rank: int = 4
    """Directions beyond the signal's, for sources that are too faint for its estimate."""
    extreme_pixel_count: int = 4
    """The subspace includes the pixels that it fits worst, which may hold a rare source."""
    min_channel_ratio: int = 3
    """With fewer channels for each direction, the products are not what limits a sweep."""


CONFIG = CompressionConfig()


class PrincipalAxes(NamedTuple):
    """The singular values and left singular vectors of a table's whitened data."""

    values: Float[np.ndarray, " axis"]
    vectors: Float[np.ndarray, "axis channel"]
    signal_rank: int


class Compression(NamedTuple):
    """A table in a subspace of its channels. `encoder @ decoder.T` is the identity."""

    coordinates: ArrayLeaf
    """Shape (block, rank, pixel)."""
    encoder: ArrayLeaf
    """Shape (rank, channel), as is `decoder`."""
    decoder: ArrayLeaf
    channel_weights: ArrayLeaf
    """Shape (channel,). The remainder is orthogonal under these weights."""
    remainder_energy: ArrayLeaf
    """The weighted sum of the remainder's squares."""
    is_exact: ArrayLeaf
    """Whether a sweep includes the products with the remainder."""


def compute_principal_axes(
    blocks: Float[np.ndarray, "block channel pixel"],
    channel_weights: Float[np.ndarray, " channel"],
    shape: tuple[int, int],
) -> PrincipalAxes:
    """Return the axes of `blocks`, whose channels have those weights. `shape` omits the padding."""
    gram: np.ndarray = np.sum([block @ block.T for block in blocks], 0, float)
    scales = np.sqrt(channel_weights)
    eigenvalues, eigenvectors = np.linalg.eigh(gram * np.outer(scales, scales))
    # Sums in float32 leave this fraction of the largest eigenvalue in every other.
    values = eigenvalues[::-1].clip(1e-7 * eigenvalues[-1] + 1e-30) ** 0.5
    rank = estimate_signal_rank(values[: min(shape)], shape)
    return PrincipalAxes(values, eigenvectors.T[::-1], rank)


def select_rank(count: int, channel_count: int) -> int | None:
    """Return the rank of a subspace for `count` components, or None if it would save too little."""
    rank = count + CONFIG.extra_rank + CONFIG.extreme_pixel_count
    rank = CONFIG.rank_step * math.ceil(rank / CONFIG.rank_step)
    return rank if CONFIG.min_channel_ratio * rank <= channel_count else None


def compress_channels(
    blocks: Float[np.ndarray, "block channel pixel"],
    channel_weights: Float[np.ndarray, " channel"],
    pixel_weights: Float[np.ndarray, "block pixel"],
    axes: PrincipalAxes,
    rank: int,
) -> Compression:
    """Return `blocks` in their leading `axes`, and in the directions of the worst-fitted pixels."""
    scales = np.sqrt(channel_weights, dtype=float)

    def build_maps(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        encoder = directions * scales
        decoder = directions / np.where(scales > 0, scales, 1)
        return encoder.astype(blocks.dtype), decoder.astype(blocks.dtype)

    leading_rank = rank - CONFIG.extreme_pixel_count
    encoder, decoder = build_maps(axes.vectors[:leading_rank])
    coordinates = np.empty((len(blocks), rank, blocks.shape[2]), blocks.dtype)
    energies = np.empty(pixel_weights.shape)
    for index, block in enumerate(blocks):
        coordinates[index, :leading_rank] = encoder @ block
        remainder = decoder.T @ coordinates[index, :leading_rank]
        remainder -= block
        energies[index] = channel_weights @ np.square(remainder, out=remainder)
    energies *= pixel_weights

    extremes = np.argpartition(-energies, CONFIG.extreme_pixel_count, None)
    block_indices, pixels = np.unravel_index(extremes[: CONFIG.extreme_pixel_count], energies.shape)
    spectra = blocks[block_indices, :, pixels] * scales
    directions = np.linalg.qr(np.vstack([axes.vectors[:leading_rank], spectra]).T).Q.T
    directions[:leading_rank] = axes.vectors[:leading_rank]  # QR may change their signs.
    encoder, decoder = build_maps(directions)
    coordinates[:, leading_rank:] = encoder[leading_rank:] @ blocks
    energies -= pixel_weights * np.square(coordinates[:, leading_rank:]).sum(1)
    return Compression(coordinates, encoder, decoder, channel_weights, energies.sum(), np.True_)
