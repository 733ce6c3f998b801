"""Splits delimited text into blocks. pandas parses the long regular runs of lines."""

import csv
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from io import BytesIO, StringIO
from typing import Any, TextIO

import numpy as np
import pandas as pd

from ppfusion.io.tables.cells import (
    COMMA_DECIMAL,
    EMPTY,
    MISSING_MARKERS,
    NUMBER,
    TEXT,
    Block,
    Row,
    detect_decimal_mark,
    is_numeric,
    parse_cell,
    parse_rows,
)
from ppfusion.io.tables.config import CONFIG

WHITESPACE = " "
# The last number of a line lies within this many characters of its end.
LINE_END_LENGTH = 40
QUOTED_CELL = re.compile(r'"[^"]*"')
NUMBER_LINE = re.compile(r"\d\W*$")
MISSING_SPELLINGS = sorted(
    {
        "",
        "NaN",
        *MISSING_MARKERS,
        *map(str.upper, MISSING_MARKERS),
        *map(str.title, MISSING_MARKERS),
    }
)


@dataclass(frozen=True)
class Dialect:
    """The delimiter between cells, and the decimal mark if it is known."""

    delimiter: str
    decimal: str | None


def _detect_delimiter(sample: str, decimal: str | None) -> str:
    """Return the delimiter of the lines that have the most digits, which are data and not notes."""
    lines = QUOTED_CELL.sub('""', sample).split("\n") if '"' in sample else sample.split("\n")
    lines = [line for line in lines if line.strip()]
    data_lines = [
        line for line in lines if NUMBER_LINE.search(line[-LINE_END_LENGTH:]) and "=" not in line
    ]
    lines = data_lines if 4 * len(data_lines) > len(lines) else lines
    probe = lines[max(len(lines) - CONFIG.probe_line_count, 0) // 2 :][: CONFIG.probe_line_count]
    for delimiter in "\t;|":
        if 2 * sum(delimiter in line for line in probe) > len(probe):
            return delimiter

    def has_comma_delimiter(line: str) -> bool:
        cells = line.split(maxsplit=CONFIG.probe_line_count)[: CONFIG.probe_line_count]
        has_only_decimal_commas = all(COMMA_DECIMAL.fullmatch(c) for c in cells if "," in c)
        return not (has_only_decimal_commas and (len(cells) > 1 or decimal == ",")) and "," in line

    return "," if 2 * sum(map(has_comma_delimiter, probe)) > len(probe) else WHITESPACE


def _split_rows(text: str, first_line: int, delimiter: str) -> Iterator[Row]:
    lines: Any = StringIO(text)
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if delimiter == WHITESPACE and cells[:1] == ["#"]:
                cells[:2] = [" ".join(cells[:2])]
            elif delimiter == WHITESPACE and cells == [""]:
                cells = ["nan"]  # a single column quotes its empty cells
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {line} has an unmatched quote or an oversized cell: {error}."
        ) from None


def _read_chunk(stream: TextIO, length: int) -> str:
    """Return about `length` characters, up to the end of a line."""
    return stream.read(length) + stream.readline()


def detect_dialect(stream: TextIO, decimal: str | None) -> Dialect:
    """Infer the dialect from the start of a seekable stream, and rewind it."""
    sample = _read_chunk(stream, CONFIG.sample_length)
    sample += stream.readline()  # the first line of a wide table may be its header
    stream.seek(0)
    delimiter = _detect_delimiter(sample, decimal)
    if decimal is None and ("," not in sample or (delimiter == "," and '"' not in sample)):
        return Dialect(delimiter, "." if "." in sample else None)
    if decimal is None:
        decimal = detect_decimal_mark(_split_rows(sample, 1, delimiter), delimiter)
    return Dialect(delimiter, decimal)


def _read_frame(text: str, decimal: str | None, **options: Any) -> pd.DataFrame:
    frame: pd.DataFrame = pd.read_csv(
        BytesIO(text.encode()),
        decimal=decimal or ".",
        header=None,
        skip_blank_lines=False,
        na_values=MISSING_SPELLINGS,
        keep_default_na=False,
        low_memory=False,
        **options,
    )
    return frame


def _parse_narrow_chunk(text: str, kinds: str, dialect: Dialect) -> tuple[Any, dict[int, Any]]:
    """Return the values and the columns of text, or raise ValueError for an irregular chunk."""
    delimiter = dialect.delimiter
    frame = _read_frame(
        text,
        dialect.decimal,
        sep=r"\s+" if delimiter == WHITESPACE else delimiter,
        skipinitialspace=f"{delimiter} " in text[: CONFIG.min_chunk_length],  # it is slower
        dtype={column: object for column, kind in enumerate(kinds) if kind == TEXT} or None,
    )
    values = np.empty(frame.shape, order="F")
    texts: dict[int, Any] = {}
    for index, (kind, (_, column)) in enumerate(zip(kinds, frame.items(), strict=True)):
        if column.hasnans if kind == TEXT else column.dtype.kind not in "iuf":
            raise ValueError("A column mixes text and numbers.")
        values[:, index] = np.nan if kind == TEXT else column.to_numpy()
        texts |= {index: column.to_numpy()} if kind == TEXT else {}
    # pandas pads a short row with NaN, and does not report it.
    may_be_padded = kinds[-1] != TEXT and np.isnan(values[:, -1]).any()
    if may_be_padded and text.count(delimiter) != len(values) * (len(kinds) - 1):
        raise ValueError("The rows differ in length.")
    return values, texts


def _parse_wide_chunk(text: str, kinds: str, dialect: Dialect) -> tuple[Any, dict[int, Any]]:
    """Do the same as `_parse_narrow_chunk`, by parsing all the numbers as one column."""
    label_count, delimiter = kinds.rfind(TEXT) + 1, dialect.delimiter
    lines = text.split("\n")
    if not lines[-1]:
        lines.pop()
    if delimiter == WHITESPACE:
        lines = [" ".join(line.split()) for line in lines]
    if len({line.count(delimiter) for line in lines}) > 1:
        raise ValueError("The rows differ in length.")
    *label_columns, numbers = zip(*(line.split(delimiter, label_count) for line in lines))
    # Each label is replaced by an empty cell.
    empty_cells = delimiter * label_count
    column = "".join([piece for row in numbers for piece in (empty_cells, row, delimiter)])
    frame = _read_frame(
        column, dialect.decimal, sep="\x1f", lineterminator=delimiter, names=[0], dtype=float
    )
    texts = {
        index: [cell for cells in csv.reader(labels, strict=True) for cell in cells or [""]]
        if '"' in text
        else labels
        for index, labels in enumerate(label_columns)
    }
    if any(len(labels) != len(lines) for labels in texts.values()):
        raise ValueError("A label contains a delimiter.")
    return frame[0].to_numpy().reshape(len(lines), -1), texts


def _parse_regular_chunk(text: str, line: int, dialect: Dialect) -> Block | None:
    """Parse lines that all have the structure of the first one. Return None if they do not."""
    first_line = text[: text.find("\n") + 1]
    separator = None if dialect.delimiter == WHITESPACE else dialect.delimiter
    leading_cells = first_line.split(separator, CONFIG.max_frame_width)
    is_wide = len(leading_cells) > CONFIG.max_frame_width
    try:
        if is_wide:
            cells = [cell.strip('"') for cell in leading_cells[: CONFIG.max_label_column_count]]
        else:
            cells = [
                cell
                for _, row in _split_rows(first_line, line, dialect.delimiter)
                for cell in map(str, row)
            ]
        kinds = "".join(parse_cell(cell.strip(), dialect.decimal)[0] for cell in cells)
        if not is_numeric(kinds):
            return None
        values, texts = (_parse_wide_chunk if is_wide else _parse_narrow_chunk)(
            text, kinds, dialect
        )
    except ValueError, KeyError, csv.Error:
        return None
    is_missing = np.isnan(values)
    has_gaps = np.count_nonzero(is_missing) > len(values) * len(texts)
    if has_gaps and is_missing.all(axis=1).any():
        return None
    if any(parse_cell(cells[-1].strip(), dialect.decimal)[0] != TEXT for cells in texts.values()):
        return None
    is_empty = is_missing.all(axis=0) if has_gaps else np.zeros(values.shape[1], bool)
    column_kinds = np.where(is_empty, EMPTY, NUMBER)
    column_kinds[list(texts)] = TEXT
    return Block(line, "".join(column_kinds.tolist()), values, texts)


def _parse_chunk(text: str, line: int, dialect: Dialect) -> Generator[Block, None, int]:
    """Yield the blocks of a chunk that begins at `line`, and return the next line's number.

    Bisection isolates the irregular lines, which are parsed cell by cell.
    """
    if len(text) > CONFIG.min_chunk_length:
        if (block := _parse_regular_chunk(text, line, dialect)) is not None:
            yield block
            return line + len(block)
        middle = text.rfind("\n", 0, len(text) // 2) + 1 or text.find("\n") + 1
        if 0 < middle < len(text) and text.count('"', 0, middle) % 2 == 0:
            line = yield from _parse_chunk(text[:middle], line, dialect)
            return (yield from _parse_chunk(text[middle:], line, dialect))
    yield from parse_rows(_split_rows(text, line, dialect.delimiter), dialect.decimal)
    return line + text.count("\n")


def _validate_last_value(text: str, decimal: str) -> None:
    """Reject an unterminated last line that has fewer decimals than the fixed count above it."""
    *lines, last_line = text.rsplit("\n", CONFIG.probe_line_count + 1)[1:] or [""]
    fraction = re.compile(rf"{re.escape(decimal)}(\d*)$")
    *digit_counts, last_count = (
        len(match[1]) if (match := fraction.search(one[-LINE_END_LENGTH:].rstrip())) else 0
        for one in (*lines, last_line)
    )
    is_fixed = len(lines) == CONFIG.probe_line_count and len(set(digit_counts)) == 1
    if (
        is_fixed
        and last_count < digit_counts[0]
        and re.fullmatch(r"[-+\d.,;\s]+", last_line[-LINE_END_LENGTH:])
    ):
        raise ValueError(
            f"it is truncated: its last value has {last_count} decimals, and those above "
            f"have {digit_counts[0]}. If it is complete, add a line break at the end."
        )


def parse_stream(stream: TextIO, dialect: Dialect) -> Iterator[Block]:
    """Yield the blocks of a text stream, in order."""
    text = _read_chunk(stream, CONFIG.min_chunk_length)
    while text.count('"') % 2 and (next_line := stream.readline()):
        text += next_line  # a quoted cell of the header spans lines
        if len(text) > CONFIG.chunk_length:
            break
    yield from parse_rows(_split_rows(text, 1, dialect.delimiter), dialect.decimal)
    line = 1 + text.count("\n")
    # After freeing a block this large, glibc reuses pandas' buffers instead of mapping new pages.
    np.empty(CONFIG.heap_bytes, np.uint8)
    while chunk := _read_chunk(stream, CONFIG.chunk_length):
        line = yield from _parse_chunk(text := chunk, line, dialect)
    if not text.endswith("\n"):
        _validate_last_value(text, dialect.decimal or ".")
