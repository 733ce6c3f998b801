"""Excel workbooks."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.io.tables.cells import NUMBER, Block, Cell, detect_decimal_mark, parse_rows
from ppfusion.io.tables.config import CONFIG
from ppfusion.io.tables.layout import interpret_table
from ppfusion.io.tables.rows import iterate_rows
from ppfusion.io.variables import select_variable
from ppfusion.optional import import_optional

MAX_COLUMN_COUNT = 16_384
MAX_TITLE_LENGTH = 31


@contextmanager
def _open_workbook(path: Path, data_only: bool) -> Iterator[Any]:
    # openpyxl warns about styles and extensions, which hold no data.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=UserWarning):
        yield import_optional("openpyxl").load_workbook(stream, read_only=True, data_only=data_only)


def _iterate_cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield each row's number and its cells, whatever size the sheet declares."""
    sheet.reset_dimensions()
    yield from ((line, cells) for line, cells in enumerate(sheet.iter_rows(), 1) if cells)


def _to_cell(value: Any) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return "" if value is None else str(value)


def _read_rows(path: Path, sheet: Any) -> tuple[dict[int, list[Cell]], list[str]]:
    """Return the non-empty rows by number, and the addresses of formulas without a saved value."""
    rows: dict[int, list[Cell]] = {}
    formulas = set()
    for line, cells in _iterate_cells(sheet):
        filled = [cell for cell in cells if cell.value is not None]
        formulas |= {(line, cell.column) for cell in filled if cell.data_type == "f"}
        if filled:
            rows[line] = [_to_cell(cell.value) for cell in cells[: filled[-1].column]]
    if not formulas:
        return rows, []
    with _open_workbook(path, data_only=True) as workbook:
        results = [
            cell
            for line, cells in _iterate_cells(workbook[sheet.title])
            for column, cell in enumerate(cells, 1)
            if (line, column) in formulas
        ]
    # Some libraries save 0 as the value of every formula.
    are_placeholders = len(results) > 1 and all(cell.value == 0 for cell in results)
    unevaluated = []
    for cell in results:
        is_unevaluated = are_placeholders or (cell.value is None and cell.data_type == "n")
        rows[cell.row][cell.column - 1] = 0.0 if is_unevaluated else _to_cell(cell.value)
        unevaluated += [cell.coordinate] if is_unevaluated else []
    return rows, unevaluated


def _measure_numbers(blocks: list[Block]) -> tuple[int, int]:
    """Return the count of rows of numbers, and the mean count of numbers in one."""
    counts = [(len(block), block.kinds.count(NUMBER)) for block in blocks if block.is_numeric]
    row_count = sum(rows for rows, _ in counts)
    return row_count, round(sum(rows * columns for rows, columns in counts) / max(row_count, 1))


def read_excel(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read the sheet named by `options.variable`, or else the one that holds the numbers."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > CONFIG.max_workbook_bytes:
        raise ValueError(
            f"it expands to {size:,} bytes, over the limit of {CONFIG.max_workbook_bytes:,}."
        )
    with _open_workbook(path, data_only=False) as workbook:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title == options.variable]
        contents = {sheet.title: _read_rows(path, sheet) for sheet in sheets or workbook.worksheets}
    # Any decimal mark serves to count the numbers.
    tables = {
        title: list(parse_rows(rows.items(), options.decimal or ","))
        for title, (rows, _) in contents.items()
    }
    shapes = {title: _measure_numbers(blocks) for title, blocks in tables.items()}
    title = select_variable(shapes, options.variable)
    rows, unevaluated = contents[title]
    if unevaluated:
        raise ValueError(
            f"the formula in cell {unevaluated[0]} of sheet {title!r} has no saved value. "
            "Open the workbook in a spreadsheet program, and save it again."
        )
    blocks = tables[title]
    if options.decimal is None and (decimal := detect_decimal_mark(rows.items(), None)) != ",":
        has_number_text = any(
            isinstance(c, str) and re.search(r"\d[.,]\d", c) for row in rows.values() for c in row
        )
        blocks = list(parse_rows(rows.items(), decimal)) if has_number_text else blocks
    return interpret_table(blocks, options, is_ragged=True)


def write_excel(arrays: Mapping[str, xr.DataArray], path: Path) -> None:
    """Write one sheet for each result. Labels are stored as text, and never as formulas."""
    openpyxl = import_optional("openpyxl")
    workbook = openpyxl.Workbook(write_only=True)
    for name, array in arrays.items():
        sheet = workbook.create_sheet(re.sub(r"[\\/*?:\[\]]", "_", name)[:MAX_TITLE_LENGTH])
        for row in iterate_rows(array, MAX_COLUMN_COUNT):
            for column, value in enumerate(row):
                if isinstance(value, str):
                    row[column] = openpyxl.cell.WriteOnlyCell(sheet, value)
                    row[column].data_type = "s"
                elif not math.isfinite(value):
                    row[column] = "#N/A"
            sheet.append(row)
    workbook.save(path)


FORMAT = FileFormat(
    name="Excel",
    suffixes=(".xlsx", ".xlsm"),
    read=read_excel,
    write_dataset=write_excel,
    output_suffix=".xlsx",
)
