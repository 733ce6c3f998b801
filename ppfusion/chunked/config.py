"""Sizes of the part and the blocks of a chunked fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChunkedConfig:
    """Tuned values of a chunked fit."""

    part_cell_count: int = 2**20
    """The instrument is fitted on about this many cells, which determine it well."""
    min_part_pixel_count: int = 2**14
    """A sample from all blocks has at least this many pixels, however many channels there are."""
    max_block_cell_count: int = 2**21
    """Processing a block takes about fifteen times its memory."""
    novel_fraction: float = 0.01
    """This much of the sample is its most novel pixels. More would bias the noise model."""
    directed_novel_fraction: float = 0.1
    """The same for a sample that must show a faint source along a known direction."""
    novelty_rank: int = 8
    """A pixel's novelty is what this many principal components of a random sample leave of it."""
    min_novelty_sample_size: int = 256
    """Those components are estimated from at least this many pixels."""
    reduction_width: int = 8
    """Sums are added this many at a time, so that no worker holds those of many blocks."""
    max_pass_count: int = 25
    """Each pass reads all the data. From a fitted part, a few are enough."""
    max_halving_count: int = 1
    """If a step still lowers the bound after this many halvings, the passes have converged."""
    margin_1d: int = 256
    """Blocks overlap by the model's reach and this many samples, since sound has long memory."""
    margin_nd: int = 12
    """The same for images and stacks."""


CONFIG = ChunkedConfig()
