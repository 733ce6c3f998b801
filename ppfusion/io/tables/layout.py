"""Finds the labels and the orientation of a table's data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from ppfusion.io.axes import (
    AXIS_CONFIG,
    Vector,
    build_coordinate,
    is_evenly_spaced,
    is_monotonic,
    is_spectral_name,
)
from ppfusion.io.file_format import ReadOptions
from ppfusion.io.tables import spectra
from ppfusion.io.tables.cells import EMPTY, MISSING, NUMBER, TEXT, Block, parse_cell
from ppfusion.io.tables.config import CONFIG
from ppfusion.io.tables.headers import (
    AXIS_SEPARATOR,
    AxisTitle,
    Corner,
    Header,
    find_header,
    parse_units_row,
    unescape_formula,
)
from ppfusion.io.tables.sections import Section, find_sections
from ppfusion.io.tables.spectra import Matrix
from ppfusion.preprocessing.observations import RESERVED_DIMS
from ppfusion.validation import validate_size

NUMBER_WITH_SYMBOLS = re.compile(r"[(<>~$€£]? ?[-+]?\d+([.,]\d+)? ?([^\W\d]{1,4}|[%)])?")
LABEL_TITLE = re.compile(r"(sample|channel|source|name|label|id)s?([ _]?(id|name))?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """The columns of numbers of a table, with the text that labels them.

    Attributes:
        values: The numbers.
        header: The header cells of those columns.
        labels: The first column of text, if there is one.
        corner: The header cell of that column.
    """

    values: Matrix
    header: Header
    labels: Vector | None
    corner: str

    def select_columns(self, columns: Sequence[int] | range) -> Self:
        """Return the table with only these columns. A contiguous range is not copied."""
        is_contiguous = columns[-1] - columns[0] == len(columns) - 1
        values = self.values[
            :, slice(columns[0], columns[-1] + 1) if is_contiguous else list(columns)
        ]
        rows = (self.header.names, self.header.units, self.header.groups)
        header = Header(*(row and [row[column] for column in columns] for row in rows))
        return replace(self, values=values, header=header)


def _parse_numbers(cells: Sequence[str]) -> Vector:
    return np.array([parse_cell(cell)[1] for cell in cells])


def _is_counter(values: Vector) -> bool:
    """Return whether the values count up from 0 or 1."""
    is_complete = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return bool(is_complete and (np.diff(values) == 1).all())


def _is_measured(labels: Vector | None) -> bool:
    return labels is not None and labels.dtype.kind == "f" and not _is_counter(labels)


def _is_unlike_data(candidate: Vector, others: Matrix) -> bool:
    """Return whether a short monotonic vector counts the `others`, or lies far above them."""
    finite = others[np.isfinite(others)]
    if len(others) < AXIS_CONFIG.min_length:
        return False
    is_count = len(candidate) > 2 and _is_counter(candidate) and (finite != finite.round()).any()
    return bool(
        is_count
        or candidate.min() > CONFIG.axis_magnitude_ratio * np.abs(finite).max(initial=0) > 0
    )


def _is_axis(candidate: Vector, others: Matrix, description: str, option: str) -> bool:
    """Return whether a row or column of numbers labels the `others`: it alone is monotonic."""
    is_finite = np.isfinite(candidate)
    finite = candidate if is_finite.all() else candidate[is_finite]
    if not len(others) or not is_monotonic(finite):
        return False
    ambiguity = ValueError(
        f"its {description} may be an axis or data. Set {option} to True or False "
        f"(--{option} or --no-{option})."
    )
    if len(finite) < AXIS_CONFIG.min_length:
        if is_finite.all() and _is_unlike_data(candidate, others):
            raise ambiguity
        return False
    others = others[:: max(len(others) // CONFIG.comparison_count, 1)]
    if np.mean([is_monotonic(other) for other in others]) < 0.5:
        if len(finite) < len(candidate):
            raise ValueError(
                f"its {description} is an axis with a gap at position {is_finite.argmin() + 1}. "
                f"Fill the gap, or set {option}=False (--no-{option}) if it is data."
            )
        return True
    is_even = is_evenly_spaced(finite)
    if is_even and np.mean([is_evenly_spaced(other) for other in others]) > 0.5:
        raise ambiguity
    return is_even


def _count_kinds(blocks: Sequence[Block], kind: str) -> Vector:
    """Return how many cells of each column are of `kind`."""
    counts = np.zeros(len(blocks[0].kinds), int)
    for block in blocks:
        counts += len(block) * (np.frombuffer(block.kinds.encode(), np.uint8) == ord(kind))
    return counts


def _has_numeric_header(
    first_row: Block, table: Table, columns: Sequence[int], label_column: int | None
) -> bool:
    """Return whether the first row of `table`, which is `first_row`, labels the columns."""
    row, others = table.values[0], table.values[1:]
    if not len(others):
        if (
            label_column is not None
            and table.header.names is None
            and is_evenly_spaced(row)
            and len(row) >= AXIS_CONFIG.min_length
        ):
            raise ValueError("it contains a header, but no rows of data.")
        return False
    kinds = "".join(first_row.kinds[column] for column in columns)
    if names := table.header.names:
        # Under a header of text, only an unmistakable axis is a second header.
        is_repetitive = len(set(names) - {""}) < len(names) - 1
        start = int(kinds[0] != NUMBER)
        is_plausible = is_monotonic(row[start:]) if is_repetitive else is_evenly_spaced(row[start:])
        return (
            is_plausible
            and not is_monotonic(others[0, start:])
            and _is_axis(row[start:], others[:, start:], "first row", "header")
        )
    numbers = row[np.isfinite(row)]
    if kinds[0] == TEXT and (TEXT not in kinds[1:] or is_monotonic(numbers)):
        return True
    is_long_axis = len(numbers) >= AXIS_CONFIG.min_length and is_monotonic(numbers)
    # An empty first cell is a corner if it is the only gap above a column of labels.
    is_corner = kinds[0] == EMPTY and label_column is None and not np.isnan(others[:, 0]).any()
    if (is_corner and (len(kinds) == 2 or is_monotonic(numbers))) or (
        is_long_axis and (TEXT in kinds or kinds[0] == EMPTY)
    ):
        return True
    if label_column is not None:
        corner = first_row.get_column(label_column)[0]
        is_title = (
            LABEL_TITLE.fullmatch(Corner.from_text(corner).rows.name) or AXIS_SEPARATOR in corner
        )
        if not corner or is_title:
            return True
    has_numeric_corner = is_monotonic(row) or is_monotonic(others[:, 0])
    if has_numeric_corner and _is_axis(row[1:], others[:, 1:], "first row", "header"):
        return True
    return _is_axis(row, others, "first row", "header")


def _validate_cells(
    blocks: Sequence[Block], columns: Sequence[int], ignored_columns: Sequence[int]
) -> None:
    """Reject text in a column of numbers, and numbers in a column that would be ignored."""
    number_columns = set(columns)
    for block in blocks:
        for column in sorted(number_columns.intersection(block.texts)):
            if block.kinds[column] == TEXT:
                cell = block.texts[column][0]
                advice = (
                    " Set decimal (--decimal)." if re.fullmatch(r"[-+\d.]+,[\d.,]+", cell) else ""
                )
                raise ValueError(f"line {block.line} contains {cell!r}, not a number.{advice}")
    for column in ignored_columns:
        cells = [
            (block.line, block.get_column(column)[0])
            for block in blocks
            if block.kinds[column] == TEXT
        ]
        if all(NUMBER_WITH_SYMBOLS.fullmatch(cell) for _, cell in cells):
            raise ValueError(
                f"line {cells[0][0]} contains {cells[0][1]!r}, not a number. Remove the units or "
                "symbols."
            )


def _build_table(section: Section, has_header: bool | None) -> tuple[Table, bool]:
    """Return the section's table, and whether its header is a row of numbers."""
    blocks, width = list(section.body), len(section.body[0].kinds)
    validate_size((section.row_count, width), "the table")
    first_row = blocks[0].slice_rows(0, 1)
    other_rows = [block for block in (blocks[0].slice_rows(1), *blocks[1:]) if len(block)]
    text_counts, number_counts = (_count_kinds(other_rows or blocks, k) for k in (TEXT, NUMBER))
    is_text = text_counts > number_counts
    is_used = _count_kinds(blocks, EMPTY) < section.row_count
    label_column = int(is_text.argmax()) if is_text.any() else None
    header = find_header(section.preamble, width, int(is_used.sum()), label_column == 0)
    used_columns = np.flatnonzero(is_used | np.array([bool(n) for n in header.names or [""]]))
    columns = [c for c in range(used_columns[0], used_columns[-1] + 1) if not is_text[c]]
    if not columns:
        raise ValueError("it contains no columns of numbers.")

    # Narrow blocks are stored by column, and copying them is fastest in the same order.
    values = np.empty(
        (section.row_count, width), order="F" if width <= CONFIG.max_frame_width else "C"
    )
    np.concatenate([block.values for block in blocks], out=values)
    table = Table(values, header, None, "").select_columns(columns)
    is_header_numeric = bool(has_header) and header.names is None
    if has_header is None:
        is_header_numeric = _has_numeric_header(first_row, table, columns, label_column)
    if is_header_numeric and other_rows:
        annotations = [block.slice_columns(0, width).get_cells() for block in section.annotations]
        units = parse_units_row(annotations[0]) if annotations else None
        header = Header(first_row.get_cells(), units)
        table, blocks = Table(values[1:], header, None, "").select_columns(columns), other_rows
        gaps = [
            index
            for index, column in enumerate(columns)
            if first_row.kinds[column] == MISSING or np.isinf(values[0, column])
        ]
        if gaps and has_header is None:
            raise ValueError(f"its first row is an axis with a gap at position {gaps[0] + 1}.")
    elif section.annotations:
        raise ValueError(f"line {section.annotations[0].line} contains text between rows of data.")
    _validate_cells(
        blocks, columns, [c for c in np.flatnonzero(is_text).tolist() if c > columns[0]]
    )
    if label_column is None:
        return table, is_header_numeric
    labels = np.concatenate(
        [np.asarray(block.get_column(label_column), object) for block in blocks]
    )
    corner = header.names[label_column] if header.names else ""
    return replace(table, labels=labels, corner=corner), is_header_numeric


def _read_individual_spectra(table: Table, variable: str | None) -> xr.DataArray | None:
    """Read a table in which the axis is repeated for each spectrum. Otherwise return None."""
    array = spectra.read_long_form(table.values, table.labels, table.header, variable)
    if array is None and table.labels is None:
        array = spectra.read_column_pairs(table.values, table.header, variable)
    if array is None and table.labels is None:
        array = spectra.read_repeated_axis(table.values, table.header)
    return array


def _split_metadata(table: Table, options: ReadOptions) -> tuple[Table, dict[str, Vector]]:
    """Separate the columns, such as X and Y, that lie beside a header that is an axis."""
    names = table.header.names
    if names is None or options.index is False or options.spectra == "columns":
        return table, {}
    numbers = _parse_numbers(names)
    axis_columns = np.flatnonzero(np.isfinite(numbers))
    other_columns = np.flatnonzero(np.isnan(numbers)).tolist()
    axis = numbers[axis_columns]
    is_plain_index = other_columns == [0] and table.labels is None
    if (
        not other_columns
        or is_plain_index
        or len(axis) < max(len(other_columns), 3)
        or not is_monotonic(axis)
    ):
        return table, {}
    if other_columns == [0] and _is_counter(table.values[:, 0]):
        return table, {}
    has_first_axis = table.labels is None and is_monotonic(table.values[:, 0]) and all(names)
    is_irregular = not is_evenly_spaced(axis) or _is_counter(axis)
    if options.spectra is None and has_first_axis and (is_spectral_name(names[0]) or is_irregular):
        return table, {}  # spectra in columns, of which some have numbers for names
    for column in other_columns:
        is_inside = axis_columns[0] < column < axis_columns[-1]
        is_trailing_gap = not names[column] and column > axis_columns[-1]
        has_number = re.search(r"\d\d|\d\.\d|^#", names[column]) is not None
        is_leading_gap = not names[column] and table.labels is not None
        if is_inside or (
            options.index is None and (is_trailing_gap or has_number or is_leading_gap)
        ):
            raise ValueError(
                f"the column headed {names[column]!r} may contain labels or data. Correct its "
                "header, or set index to True or False (--index or --no-index)."
            )
    default_names = spectra.get_position_names(len(other_columns))
    metadata = {
        names[column] or default_name: table.values[:, column]
        for column, default_name in zip(other_columns, default_names)
    }
    return table.select_columns(axis_columns.tolist()), metadata


def _find_index_column(table: Table, index: bool | None) -> int | None:
    """Return the column of numbers that labels the rows, if there is one."""
    values, names = table.values, table.header.names
    if index is not None or values.shape[1] < 2:
        return 0 if index else None
    if names is not None:
        has_text_corner = np.isnan(parse_cell(names[0])[1])
        is_corner = (
            has_text_corner and len(names) > 2 and np.isfinite(_parse_numbers(names[1:])).all()
        )
        is_titled = AXIS_SEPARATOR in names[0] or names[0] in ("bin", "channel", "source")
        if is_corner or not names[0] or is_titled:
            return 0
        if (
            is_spectral_name(names[0])
            and not is_spectral_name(names[1])
            and is_monotonic(values[:, 0])
        ):
            return 0
    if _is_axis(values[:, 0], values[:, 1:].T, "first column", "index"):
        return 0
    if is_evenly_spaced(values[:, -1]) and _is_axis(
        values[:, -1], values[:, :-1].T, "last column", "index"
    ):
        if names is not None and is_spectral_name(names[-1]):
            return len(names) - 1
        raise ValueError(
            "its last column is evenly spaced, like an axis. Move it to the front, or set "
            "index=False (--no-index) if it is data."
        )
    return None


def _are_spectra_in_columns(table: Table, column_labels: Vector | None, corner: Corner) -> bool:
    """Spectra run along the axis that has measured numbers for labels, or else the longer one."""
    row_count, column_count = table.values.shape
    if table.labels is None and column_labels is None:
        return bool(column_count == 1)
    has_row_axis, has_column_axis = _is_measured(table.labels), _is_measured(column_labels)
    has_numeric_rows = table.labels is not None and table.labels.dtype.kind == "f"
    if has_numeric_rows and (is_spectral_name(corner.rows) or corner.rows.name == "bin"):
        return True
    if is_spectral_name(corner.columns):
        return False
    return has_row_axis if has_row_axis != has_column_axis else bool(row_count > column_count)


def _build_labels(labels: Vector) -> Vector:
    if labels.dtype.kind == "f":
        return labels
    text = labels.astype(str)
    is_padded = np.strings.startswith(text, "'") | np.strings.endswith(text, " ")
    text[is_padded] = [unescape_formula(label.strip()) for label in text[is_padded]]
    return text


def _label_table(table: Table, options: ReadOptions) -> xr.DataArray:
    table, metadata = _split_metadata(table, options)
    index_column = None if metadata else _find_index_column(table, options.index)
    axis_units = ""
    if index_column is not None:
        index, header = table.values[:, index_column], table.header
        if table.labels is None or not _is_counter(index):
            table = replace(
                table, labels=index, corner=header.names[index_column] if header.names else ""
            )
            axis_units = header.units[index_column] if header.units else ""
        table = table.select_columns([c for c in range(table.values.shape[1]) if c != index_column])
    column_labels = None
    if (names := table.header.names) is not None:
        numbers = _parse_numbers(names)
        column_labels = numbers if np.isfinite(numbers).all() else np.array(names, object)
    corner = Corner.from_text(unescape_formula(table.corner))
    if options.spectra is not None:
        is_transposed = options.spectra == "columns"
    else:
        is_transposed = not metadata and _are_spectra_in_columns(table, column_labels, corner)

    dims = ["bin", "channel"] if is_transposed else ["channel", "bin"]
    titles = AxisTitle(corner.rows.name, axis_units or corner.rows.units), corner.columns
    coords: dict[str, Any] = {}
    for axis, (title, labels) in enumerate(zip(titles, (table.labels, column_labels))):
        if title.name and title.name not in (*RESERVED_DIMS, *dims):
            dims[axis] = title.name
        if labels is not None:
            coords[dims[axis]] = build_coordinate(dims[axis], _build_labels(labels), title.units)
    for name, column in metadata.items():
        coords[f"{name}_" if name in (*RESERVED_DIMS, *dims) else name] = dims[0], column
    attrs = {"spectra": "columns" if is_transposed else "rows"}
    column_units = set(table.header.units or ()) - {""}
    if units := corner.units or (column_units.pop() if len(column_units) == 1 else ""):
        attrs["units"] = units
    # Unlike the DataArray constructor, this does not copy long labels.
    array = xr.Dataset({"table": (dims, table.values, attrs)}, coords)["table"].rename(None)
    array = array.T if is_transposed else array
    return array.squeeze(array.dims[0], drop=True) if len(array) == 1 else array


def interpret_table(blocks: list[Block], options: ReadOptions, is_ragged: bool) -> xr.DataArray:
    """Return a table's spectra as (channel, bin), or as (bin,) if there is only one.

    Args:
        blocks: The non-empty rows of the file.
        options: The user's answers to ambiguities.
        is_ragged: Whether a row may omit its trailing empty cells.

    Raises:
        ValueError: If the table is damaged, or is ambiguous and `options` do not resolve it.
    """
    sections = find_sections(blocks, is_ragged)
    if len(sections) > 1:
        names = find_header(sections[0].preamble, 2, 2, has_labels=False).names
        title = AxisTitle.from_text(names[0]) if names else AxisTitle()
        return spectra.read_sections(sections, title, options.variable)
    table, is_header_numeric = _build_table(sections[0], options.header)
    if options.index is not False and options.spectra != "rows" and not is_header_numeric:
        array = _read_individual_spectra(table, options.variable)
        if array is not None:
            return array
    return _label_table(table, options)
