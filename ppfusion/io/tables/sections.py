"""Separates the rows of data in a table from its titles, notes and footers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NoReturn, Self

import numpy as np

from ppfusion.io.axes import AXIS_CONFIG, is_monotonic
from ppfusion.io.tables.cells import EMPTY, NUMBER, TEXT, Block
from ppfusion.io.tables.config import CONFIG

COMMENT = re.compile(r"#(\s|$)|;|//|%\s")
SUMMARY_LABELS = frozenset({"total", "totals", "sum", "mean", "average"})


@dataclass(frozen=True)
class Section:
    """A run of data rows, all of one width, and the rows above it.

    Attributes:
        preamble: The titles, notes and headers above the data, at their own widths.
        body: The data. Its first row may be a header of numbers.
        annotations: Rows of text, such as units, between a header of numbers and the data.
    """

    preamble: Sequence[Block]
    body: Sequence[Block]
    annotations: Sequence[Block] = ()

    @property
    def row_count(self) -> int:
        """The number of rows in the body."""
        return sum(map(len, self.body))


@dataclass(frozen=True)
class RowStructure:
    """The structure of the rows that hold most of a table's numbers.

    Attributes:
        start: The index of the first column in use.
        width: The number of cells in a row.
        min_width: The same, without the empty cells that a trailing delimiter adds.
        filled_count: The typical number of non-empty cells.
        is_labelled: Whether rows begin with text.
        is_ragged: Whether a row may omit its trailing empty cells, as in a workbook.
    """

    start: int
    width: int
    min_width: int
    filled_count: int
    is_labelled: bool
    is_ragged: bool

    @classmethod
    def from_blocks(cls, blocks: Sequence[Block], is_ragged: bool) -> Self:
        """Infer the structure. Each row votes with its count of numbers."""
        votes = [
            (block, len(block) * block.kinds.count(NUMBER))
            for block in blocks
            if block.is_numeric and NUMBER in block.kinds
        ]
        if not votes:
            raise ValueError("it contains no rows of numbers.")
        widths: Counter[int] = Counter()
        filled_counts: Counter[int] = Counter()
        for block, weight in votes:
            widths[len(block.kinds)] += weight
            filled_counts[block.filled_count] += weight
        width = max(widths, key=lambda width: (widths[width], width))
        filled_count = filled_counts.most_common(1)[0][0]
        rows = [
            block
            for block, _ in votes
            if (is_ragged or len(block.kinds) == width) and 2 * block.filled_count > filled_count
        ] or [block for block, _ in votes]
        start = min(len(block.kinds) - len(block.kinds.lstrip(EMPTY)) for block in rows)
        labelled_count = sum(len(block) for block in rows if block.kinds[start] == TEXT)
        if is_ragged:
            dense_rows = [block for block in blocks if 2 * block.filled_count > filled_count > 2]
            width = max(
                block.extent for block in (*rows, *dense_rows, *(b for b, _ in votes if len(b) > 1))
            )
        return cls(
            start=start,
            width=width,
            min_width=max(block.extent for block in rows),
            filled_count=filled_count,
            is_labelled=2 * labelled_count > sum(map(len, rows)),
            is_ragged=is_ragged,
        )

    def has_width(self, block: Block) -> bool:
        """Return whether the rows have as many cells as the data."""
        return block.extent <= self.width and (self.is_ragged or len(block.kinds) >= self.min_width)

    def get_leading_text(self, block: Block) -> str:
        """Return the text in the first column of the first row, or "" if there is none."""
        is_text = block.kinds[self.start : self.start + 1] == TEXT
        return str(block.texts[self.start][0]) if is_text else ""

    def is_comment(self, block: Block) -> bool:
        """Return whether the rows begin with a comment marker that is not part of a label."""
        is_labelled_data = self.is_labelled and block.is_numeric and self.has_width(block)
        return not is_labelled_data and COMMENT.match(self.get_leading_text(block)) is not None

    def is_setting(self, block: Block) -> bool:
        """Return whether the rows are like "Points, 1024", in a table without text labels."""
        has_name = bool(self.get_leading_text(block))
        return has_name and not self.is_labelled and block.kinds.count(NUMBER) <= 1

    def can_be_data(self, block: Block) -> bool:
        """Return whether rows that lie between rows of data are data too."""
        if not self.has_width(block) or self.is_comment(block) or self.is_setting(block):
            return False
        is_label_only = block.filled_count == 1 and bool(self.get_leading_text(block))
        return block.is_numeric or is_label_only

    def is_data(self, block: Block) -> bool:
        """Return whether rows are data wherever they lie."""
        is_dense = 2 * block.filled_count > self.filled_count
        is_sparse_numbers = TEXT not in block.kinds and block.filled_count > 1
        return block.is_numeric and self.can_be_data(block) and (is_dense or is_sparse_numbers)


def _raise_row_error(block: Block, structure: RowStructure) -> NoReturn:
    if not structure.has_width(block):
        raise ValueError(
            f"line {block.line} has {len(block.kinds)} cells, but the data have {structure.width}."
        )
    column = block.kinds.find(TEXT, structure.start + structure.is_labelled)
    raise ValueError(f"line {block.line} contains {block.get_cells()[column]!r}, not a number.")


def _are_adjacent(upper: Block, lower: Block) -> bool:
    return upper.line + len(upper) == lower.line


def _is_axis_row(block: Block) -> bool:
    values = block.values[0][np.isfinite(block.values[0])]
    return len(values) >= AXIS_CONFIG.min_length and is_monotonic(values)


def _find_data_range(blocks: list[Block], structure: RowStructure) -> tuple[int, int]:
    """Return the indices of the first and last block of data.

    Raises:
        ValueError: If a row next to the data is a damaged row of data, and not a note.
    """
    indices = [index for index, block in enumerate(blocks) if structure.is_data(block)]
    if not indices:
        raise ValueError("it contains no rows of numbers.")
    first, last = indices[0], indices[-1]
    has_gaps = any(
        EMPTY in blocks[index].kinds[structure.start + 1 : structure.min_width]
        or blocks[index].extent < structure.min_width
        for index in indices[1:]
    )

    def is_sparse_data(block: Block) -> bool:
        if not (block.is_numeric and structure.can_be_data(block)):
            return False
        if structure.is_labelled and not has_gaps and block.kinds.count(NUMBER) == 1:
            raise ValueError(
                f"line {block.line} may be a note or data. Separate a note by an empty line, or "
                "fill the empty cells of data with NaN."
            )
        return True

    def is_mistyped_number(block: Block) -> bool:
        has_number = re.search(r"(?<![A-Za-z\d])\d", structure.get_leading_text(block)) is not None
        is_setting = structure.is_setting(block) and not structure.is_comment(block)
        return is_setting and has_number and block.is_numeric and structure.has_width(block)

    while last + 1 < len(blocks) and _are_adjacent(blocks[last], block := blocks[last + 1]):
        if not is_sparse_data(block):
            leading_kind = TEXT if structure.is_labelled else NUMBER
            begins_like_data = block.kinds[structure.start :].startswith(leading_kind)
            has_numbers = NUMBER in block.kinds and TEXT not in block.kinds[structure.start + 1 :]
            is_cut = has_numbers and not structure.has_width(block)
            has_bad_cells = not structure.is_labelled and structure.has_width(block)
            is_damaged = begins_like_data and (is_cut or has_bad_cells)
            if (is_damaged and not structure.is_comment(block)) or is_mistyped_number(block):
                _raise_row_error(block, structure)
            break
        last += 1
    while first > 0 and _are_adjacent(block := blocks[first - 1], blocks[first]):
        if _is_axis_row(blocks[first]) or not is_sparse_data(block):
            if is_mistyped_number(block) and first == 2 and not blocks[0].is_numeric:
                _raise_row_error(block, structure)
            is_dense = block.is_numeric and 2 * block.filled_count > structure.filled_count
            if is_dense and not (
                structure.has_width(block)
                or structure.is_comment(block)
                or structure.is_setting(block)
            ):
                # R and some instruments omit the cells of the header above the row labels.
                omitted_count = structure.width - len(block.kinds)
                is_header = _is_axis_row(block) or (structure.is_labelled and omitted_count == 1)
                if len(block) > 1 or omitted_count < 1 or TEXT in block.kinds or not is_header:
                    _raise_row_error(block, structure)
                first -= 1
                blocks[first] = block.slice_columns(-omitted_count, len(block.kinds))
            break
        first -= 1
    has_no_units = len(blocks[first]) == 1 and set(blocks[first].get_cells()) <= {"-", "--", ""}
    return first + (has_no_units and 0 < first < last), last


def _validate_no_summary(block: Block, structure: RowStructure) -> None:
    """Reject a row such as "Total". Only the end of a long block is examined."""
    labels = block.texts.get(structure.start, ())
    for row in range(max(len(labels) - CONFIG.summary_row_count, 0), len(labels)):
        if labels[row].lower().rstrip(":") in SUMMARY_LABELS:
            raise ValueError(
                f"line {block.line + row}, {labels[row]!r}, is a summary and not data. Remove it."
            )


def _merge_sections(sections: list[Section]) -> list[Section]:
    """Join the sections that only a repeated header, or the units under a header, separate."""
    merged = [sections[0]]
    header_rows = [block.get_cells() for block in sections[0].preamble[-2:]]
    for section in sections[1:]:
        previous = merged[-1]
        annotations = previous.annotations
        is_under_header = (
            len(merged) == 1
            and previous.row_count == 1
            and _is_axis_row(previous.body[0])
            and not any(NUMBER in block.kinds for block in section.preamble)
        )
        if is_under_header:
            annotations = section.preamble
        elif not all(block.get_cells() in header_rows for block in section.preamble):
            merged.append(section)
            continue
        merged[-1] = Section(previous.preamble, [*previous.body, *section.body], annotations)
    return merged


def _drop_notes(sections: list[Section]) -> list[Section]:
    """Drop lines of a preamble or footer that happen to resemble the data."""
    largest_count = max(section.row_count for section in sections)

    def is_note(section: Section, separator: Sequence[Block]) -> bool:
        is_short = section.row_count <= CONFIG.max_note_row_count
        is_minor = largest_count >= AXIS_CONFIG.min_length * section.row_count
        return is_short and is_minor and sum(map(len, separator)) > 1

    while len(sections) > 1 and is_note(sections[0], sections[1].preamble):
        sections = sections[1:]
    while len(sections) > 1 and is_note(sections[-1], sections[-1].preamble):
        sections = sections[:-1]
    return sections


def _are_separate_spectra(sections: Sequence[Section]) -> bool:
    """Return whether each section has two columns, with an axis that restarts in each."""
    if any(block.kinds.rstrip(EMPTY)[2:] for section in sections for block in section.body):
        return False
    axes = [np.concatenate([block.values[:, 0] for block in section.body]) for section in sections]
    is_continued = is_monotonic(np.concatenate(axes))
    return not is_continued and all(
        len(a) >= AXIS_CONFIG.min_length and is_monotonic(a) for a in axes
    )


def find_sections(blocks: list[Block], is_ragged: bool) -> list[Section]:
    """Return the table's data: one section, or one for each spectrum of a list of spectra.

    Args:
        blocks: The non-empty rows of the file.
        is_ragged: Whether a row may omit its trailing empty cells.

    Raises:
        ValueError: If there are no data, or a row among them is damaged.
    """
    structure = RowStructure.from_blocks(blocks, is_ragged)
    first, last = _find_data_range(blocks, structure)
    sections, preamble, separators = [], blocks[:first], {}
    rows = [block for block in blocks[first : last + 1] if not structure.is_comment(block)]
    for is_data, group in groupby(rows, structure.can_be_data):
        run = list(group)
        if not is_data:
            preamble = run
            continue
        for block in run:
            _validate_no_summary(block, structure)
        body = [block.slice_columns(structure.start, structure.width) for block in run]
        separators[body[0].line] = preamble
        preamble = [
            b.slice_columns(structure.start, max(len(b.kinds), structure.start)) for b in preamble
        ]
        sections.append(Section(preamble, body))
    sections = _drop_notes(_merge_sections(sections))
    if len(sections) > 1 and not _are_separate_spectra(sections):
        _raise_row_error(separators[sections[1].body[0].line][0], structure)
    return sections
