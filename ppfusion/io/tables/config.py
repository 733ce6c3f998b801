"""Tuned values for reading tables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableConfig:
    """Limits and thresholds for text tables and workbooks."""

    max_text_bytes: int = 200_000_000
    """Larger tables belong in a binary format, which can be read in chunks."""
    max_workbook_bytes: int = 500_000_000
    """The limit on a workbook's uncompressed XML, which is parsed at a few MB per second."""
    sample_length: int = 2**16
    """This many characters decide the delimiter and the decimal mark."""
    probe_line_count: int = 20
    """The delimiter is judged on this many lines, which outvote a stray note."""
    chunk_length: int = 2**20
    """Chunks of this many characters amortise a call to pandas, and stay in the CPU's cache."""
    heap_bytes: int = 30_000_000
    """More than pandas allocates for a chunk, and under glibc's largest mmap threshold."""
    min_chunk_length: int = 2**14
    """Shorter text is parsed cell by cell, which is as fast as calling pandas."""
    max_frame_width: int = 32
    """pandas has a cost for each column, so wider rows are parsed as one long column."""
    max_label_column_count: int = 8
    """Only this many leading cells of a wide row are examined for labels."""
    max_long_form_width: int = 6
    """A line for each value has at most X, Y, Z, time, the axis and the value."""
    max_note_row_count: int = 2
    """Numbers in a preamble or footer rarely resemble the data on more consecutive lines."""
    summary_row_count: int = 1000
    """Rows such as "Total" are looked for this far from the end of a block, where they occur."""
    axis_magnitude_ratio: float = 10
    """A few ordered values this much larger than all the others may be wavelengths, not data."""
    comparison_count: int = 20
    """A candidate axis is compared with this many of the other rows or columns."""


CONFIG = TableConfig()
