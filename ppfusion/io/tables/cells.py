"""Parses cells into numbers, and groups rows of the same structure into blocks."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np
from jaxtyping import Float, Shaped

type Cell = str | float
type Row = tuple[int, Sequence[Cell]]

# The kinds of cell. A row's structure is a string with one of these for each cell.
EMPTY, MISSING, NUMBER, TEXT = " ", "?", "1", "a"
MISSING_MARKERS = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "?"})

ASCII_EQUIVALENTS = str.maketrans(
    "\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--."
)
GROUP_SEPARATOR = r"[ \u00a0\u202f\u2009'\u2019]"
SPACE_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}({GROUP_SEPARATOR}\d{{3}})+([.,]\d+)?")
COMMA_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
POINT_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
COMMA_DECIMAL = re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d*),\d+([eE][-+]?\d+)?")
POINT_DECIMAL = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)\.\d+([eE][-+]?\d+)?")
ACCOUNTING_NEGATIVE = re.compile(r"\((\d[\d.,]*[.,]\d+)\)|(\d[\d.,]*)-")
FORTRAN_EXPONENT = re.compile(r"([-+]?\d*\.\d+)[dD]([-+]\d+)")


@dataclass(frozen=True)
class Block:
    """Rows on consecutive lines that have the same kind of cell in each column.

    Attributes:
        line: The line number of the first row, from 1.
        kinds: The kind of each cell of a row. A NUMBER column may also hold missing values.
        values: The numbers, and NaN for every other cell.
        texts: The contents of the TEXT and MISSING columns, by column index.
    """

    line: int
    kinds: str
    values: Float[np.ndarray, "row column"]
    texts: dict[int, Sequence[str] | Shaped[np.ndarray, " row"]]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def filled_count(self) -> int:
        """The number of non-empty cells in a row."""
        return len(self.kinds) - self.kinds.count(EMPTY)

    @property
    def extent(self) -> int:
        """The number of cells up to the last non-empty one."""
        return len(self.kinds.rstrip(EMPTY))

    @property
    def is_numeric(self) -> bool:
        """Whether numbers and missing values are at least half of the non-empty cells."""
        return is_numeric(self.kinds)

    def get_cells(self) -> list[str]:
        """Return the cells of the first row as text."""
        return [
            self.texts[column][0] if column in self.texts else format_number(value)
            for column, value in enumerate(self.values[0].tolist())
        ]

    def get_column(self, column: int) -> Sequence[str] | Shaped[np.ndarray, " row"]:
        """Return the cells of one column as text."""
        if column in self.texts:
            return self.texts[column]
        return [format_number(value) for value in self.values[:, column].tolist()]

    def slice_rows(self, start: int, stop: int | None = None) -> Self:
        """Return the rows from `start` to `stop`."""
        texts = {column: cells[start:stop] for column, cells in self.texts.items()}
        return replace(self, line=self.line + start, values=self.values[start:stop], texts=texts)

    def slice_columns(self, start: int, stop: int) -> Self:
        """Return the columns from `start` to `stop`, with empty ones where there are none."""
        left, right = max(-start, 0), max(stop - max(len(self.kinds), start), 0)
        values = self.values[:, max(start, 0) : stop]
        if left or right:
            values = np.pad(values, ((0, 0), (left, right)), constant_values=np.nan)
        kinds = EMPTY * left + self.kinds[max(start, 0) : stop] + EMPTY * right
        texts = {c - start: cells for c, cells in self.texts.items() if start <= c < stop}
        return replace(self, kinds=kinds, values=values, texts=texts)


def is_numeric(kinds: str) -> bool:
    """Return whether numbers and missing values are at least half of a row's non-empty cells."""
    return kinds.count(NUMBER) + kinds.count(MISSING) >= max(kinds.count(TEXT), 1)


def format_number(value: float) -> str:
    """Return the shortest exact spelling of a number, and "" for NaN."""
    return "" if math.isnan(value) else repr(value).removesuffix(".0")


def _normalize_spelling(cell: str) -> str:
    """Respell the signs, digit groups and exponents that do not depend on the decimal mark."""
    cell = cell.translate(ASCII_EQUIVALENTS)
    if match := ACCOUNTING_NEGATIVE.fullmatch(cell):
        return f"-{match[1] or match[2]}"
    if match := FORTRAN_EXPONENT.fullmatch(cell):
        return f"{match[1]}e{match[2]}"
    return re.sub(GROUP_SEPARATOR, "", cell) if SPACE_GROUPED.fullmatch(cell) else cell


def parse_cell(cell: Cell, decimal: str | None = None) -> tuple[str, float]:
    """Return the kind of a stripped cell, and its value or NaN.

    Args:
        cell: Text, or a number from a workbook.
        decimal: The decimal mark. With None, a cell that contains a comma is text.
    """
    if not isinstance(cell, str):
        return NUMBER, cell
    if not cell:
        return EMPTY, math.nan
    # Python would read the label 1_2 as twelve.
    if "_" not in cell and not (decimal == "," and "." in cell):
        try:
            value = float(cell)
        except ValueError:
            pass
        else:
            return MISSING if math.isnan(value) else NUMBER, value
    if cell.lower() in MISSING_MARKERS:
        return MISSING, math.nan
    cell = _normalize_spelling(cell)
    if decimal == "." and COMMA_GROUPED.fullmatch(cell):
        cell = cell.replace(",", "")
    elif decimal == "," and (COMMA_DECIMAL.fullmatch(cell) or POINT_GROUPED.fullmatch(cell)):
        cell = cell.replace(".", "").replace(",", ".")
    try:
        return (TEXT, math.nan) if "_" in cell else (NUMBER, float(cell))
    except ValueError:
        return TEXT, math.nan


def detect_decimal_mark(rows: Iterable[Row], delimiter: str | None) -> str | None:
    """Return the decimal mark that most cells use, or None if no number has one.

    Raises:
        ValueError: If every comma could equally separate thousands.
    """
    comma_count, point_count, ambiguous_cells = 0, 0, []
    for line, cells in rows:
        for cell in cells:
            if not isinstance(cell, str):
                continue
            spelling = _normalize_spelling(cell.strip()) if "," in cell else cell.strip()
            if POINT_DECIMAL.fullmatch(spelling):
                point_count += 1
            elif COMMA_GROUPED.fullmatch(spelling) and spelling == cell.strip().replace(
                "\u2212", "-"
            ):
                ambiguous_cells.append((line, cell))
            elif COMMA_DECIMAL.fullmatch(spelling):
                comma_count += 1
    if comma_count and comma_count + len(ambiguous_cells) >= point_count:
        return ","
    if ambiguous_cells and len(ambiguous_cells) > point_count and delimiter == ";":
        return ","
    if point_count:
        return "."
    if ambiguous_cells:
        line, cell = ambiguous_cells[0]
        raise ValueError(
            f"on line {line}, the comma in {cell!r} may mark decimals or thousands. "
            "Set decimal (--decimal) to ',' or '.'."
        )
    return None


def parse_rows(rows: Iterable[Row], decimal: str | None) -> Iterator[Block]:
    """Parse rows cell by cell, and skip the empty ones. Each row of text is a block of its own."""

    def parse_row(row: Row) -> tuple[int, str, Sequence[Cell], Sequence[float]]:
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in row[1]]
        parsed = [parse_cell(cell, decimal) for cell in cells]
        return row[0], "".join([kind for kind, _ in parsed]), cells, [v for _, v in parsed]

    # Lines are consecutive while their difference from the running index is constant.
    groups = groupby(
        enumerate(map(parse_row, rows)), lambda item: (item[1][0] - item[0], item[1][1])
    )
    for (_, kinds), group in groups:
        if not kinds.strip(EMPTY):
            continue
        members = [member for _, member in group]
        text_columns = [column for column, kind in enumerate(kinds) if kind in (TEXT, MISSING)]
        for run in [members] if is_numeric(kinds) else [[member] for member in members]:
            lines, _, cells, values = zip(*run)
            yield Block(
                lines[0],
                kinds,
                np.array(values, float),
                {column: [row[column] for row in cells] for column in text_columns},
            )
