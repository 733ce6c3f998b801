"""Reads the names and units in a table's header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ppfusion.io.tables.cells import NUMBER, Block

FORMULA_PREFIXES = ("=", "+", "-", "@")
UNITS = re.compile(
    r"[(\[].*[)\]]|units?|-|%\w?|(1/)?[pnuµμmckMGT]?(m|s|V|A|W|Hz|eV|g|M|K)(\^?-1|⁻¹)?"
    r"|(?i:a\.? ?u\.?|arb\.?( units?)?|counts?(/s)?|cts|cps|abs|od|mau|ppm|min|deg|°[CF]?|Å)"
)
NAME_WITH_UNITS = re.compile(r"(?P<name>.*?\S)\s*(\((?P<round>[^()]+)\)|\[(?P<square>[^\[\]]+)\])")
VALUE_UNITS = re.compile(r"\s*\[values: (?P<units>.+)\]$")
AXIS_SEPARATOR = " \\ "


@dataclass(frozen=True)
class AxisTitle:
    """The name of an axis and its units. Either may be empty."""

    name: str = ""
    units: str = ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a title such as "Wavelength (nm)"."""
        if match := NAME_WITH_UNITS.fullmatch(text):
            return cls(match["name"], match["round"] or match["square"])
        return cls(text)

    def __str__(self) -> str:
        return f"{self.name} ({self.units})" if self.units else self.name


@dataclass(frozen=True)
class Corner:
    r"""The cell above the row labels, as in "sample \ wavelength (nm) [values: counts]"."""

    rows: AxisTitle = AxisTitle()
    columns: AxisTitle = AxisTitle()
    units: str = ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the cell. Every part is optional."""
        match = VALUE_UNITS.search(text)
        rows, _, columns = VALUE_UNITS.sub("", text).partition(AXIS_SEPARATOR)
        return cls(
            AxisTitle.from_text(rows), AxisTitle.from_text(columns), match["units"] if match else ""
        )

    def __str__(self) -> str:
        text = f"{self.rows}{AXIS_SEPARATOR}{self.columns}" if self.columns.name else str(self.rows)
        return f"{text} [values: {self.units}]" if self.units else text


@dataclass(frozen=True)
class Header:
    """The rows of text above the data, each with one cell for each column.

    Attributes:
        names: The column names, if there are any.
        units: The row of units under them, if there is one.
        groups: The row above them, if there is one.
    """

    names: list[str] | None = None
    units: list[str] | None = None
    groups: list[str] | None = None


def escape_formula(label: str) -> str:
    """Prefix a quote to a label that a spreadsheet would evaluate."""
    return f"'{label}" if label.lstrip().startswith(FORMULA_PREFIXES) else label


def unescape_formula(label: str) -> str:
    """Undo `escape_formula`."""
    return label[1:] if label[:1] == "'" and label[1:].startswith(FORMULA_PREFIXES) else label


def parse_units_row(cells: Sequence[str]) -> list[str] | None:
    """Return the units without brackets, or None if most of the cells are not units."""
    filled = [cell for cell in cells if cell]
    if 2 * sum(UNITS.fullmatch(cell) is not None for cell in filled) <= len(filled):
        return None
    return ["" if cell == "-" else cell.strip("()[]") for cell in cells]


def _align_row(block: Block, width: int) -> list[str]:
    """Return one cell for each of `width` columns, without comment markers."""
    cells = block.get_cells()
    if block.extent > width:  # Renishaw doubles the delimiters of its header
        cells = [cell for cell in cells if cell]
    if cells and (cells[0].startswith("# ") or all(cell.startswith("#") for cell in cells)):
        cells = [cell.lstrip("# ") for cell in cells]
    elif cells and re.match(r"#[^\W\d]", cells[0]):
        cells[0] = cells[0][1:]
    return (cells + [""] * width)[:width]


def find_header(
    preamble: Sequence[Block], width: int, filled_count: int, has_labels: bool
) -> Header:
    """Find the header among the rows above the data.

    Args:
        preamble: Those rows.
        width: The number of columns of the data.
        filled_count: The number of them that are not empty.
        has_labels: Whether the first column labels the rows, so that R omits its name.
    """

    def is_candidate(block: Block) -> bool:
        first_cell = block.get_cells()[0] if block.kinds else ""
        is_setting = first_cell.endswith(("=", ":")) or (width == 2 and NUMBER in block.kinds)
        is_full = max(filled_count - 1, min(width, 2)) <= block.filled_count <= width
        return (
            len(block) == 1
            and not is_setting
            and (is_full or (has_labels and block.filled_count == 1 == width - 1))
        )

    indices = [index for index, block in enumerate(preamble) if is_candidate(block)]
    if not indices:
        return Header()
    # Only the last run of candidates can be the header. The others are notes.
    run = [index for offset, index in enumerate(reversed(indices)) if index == indices[-1] - offset]
    rows = {}
    for index in run:
        block = preamble[index]
        omits_corner = len(block.kinds) == width - 1 == filled_count - 1
        rows[index] = _align_row(
            block.slice_columns(-1, width - 1) if omits_corner else block, width
        )
    last = run[0]
    units = parse_units_row(rows[last]) if last - 1 in rows else None
    if units is not None and (len(set(rows[last])) < width or width <= 2):
        del rows[last]
    else:
        units = None
    index = max(rows, key=lambda index: len(set(rows[index]) - {""}))
    groups = _align_row(preamble[index - 1], width) if index else None
    return Header(rows[index], units, groups)
