"""Tables in which each spectrum carries its own axis: column pairs, sections and long form."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from ppfusion.io.axes import AXIS_CONFIG, Vector, are_axes_equal, build_spectra, is_monotonic
from ppfusion.io.tables.cells import TEXT
from ppfusion.io.tables.config import CONFIG
from ppfusion.io.tables.headers import AxisTitle, Header, parse_units_row
from ppfusion.io.tables.sections import Section
from ppfusion.io.variables import SELECTION_CONFIG

type Matrix = Float[np.ndarray, "row column"]

SECTION_TITLE = re.compile(r"#?\s*(?:title|name|sample)\s*[=:]\s*(.+)", re.IGNORECASE)
POSITION_NAMES = {1: ("position",), 2: ("x", "y"), 3: ("x", "y", "z")}


@dataclass(frozen=True)
class Spectrum:
    """One spectrum with its own axis. The name and the units may be empty."""

    name: str
    axis: Vector
    values: Vector
    units: str = ""


def get_position_names(count: int) -> tuple[str, ...]:
    """Return names for `count` unnamed columns that give the position of each spectrum."""
    return POSITION_NAMES.get(count) or tuple(f"position_{index}" for index in range(count))


def combine_spectra(
    spectra: Sequence[Spectrum],
    title: AxisTitle,
    variable: str | None,
    positions: Mapping[str, Vector] | None = None,
) -> xr.DataArray:
    """Return the spectra that share an axis and units, as (channel, axis).

    Args:
        spectra: All the spectra of a file.
        title: The name and units of their axes.
        variable: The name of a spectrum. It selects all that share its axis and units.
        positions: Coordinates with one value for each spectrum.

    Raises:
        ValueError: If the spectra differ in their axes or units, and `variable` is None.
    """
    names = [spectrum.name or str(index) for index, spectrum in enumerate(spectra)]
    reference = spectra[names.index(variable) if variable in names else 0]
    indices = [
        index
        for index, spectrum in enumerate(spectra)
        if spectrum.units == reference.units and are_axes_equal(reference.axis, spectrum.axis)
    ]
    if variable not in names and len(indices) < len(spectra):
        other_indices = sorted(set(range(len(spectra))) - set(indices))
        listing = ", ".join(
            f"{names[index]} ({len(spectra[index].axis)} values from "
            f"{spectra[index].axis[0]:g} to {spectra[index].axis[-1]:g})"
            for index in [0, *other_indices][: SELECTION_CONFIG.max_listed_count]
        )
        raise ValueError(
            f"its spectra differ in their axes or units: {listing}. Name one with variable "
            "(--variable) to read all that share its axis."
        )
    values = np.stack([spectra[index].values for index in indices])
    array = build_spectra(values, reference.axis, title.name, title.units, reference.units)
    if array.ndim == 1:
        return array
    coords = {name: ("channel", column[indices]) for name, column in (positions or {}).items()}
    if any(spectrum.name for spectrum in spectra):
        coords["channel"] = "channel", np.array(names)[indices]
    return array.assign_coords(coords)


def read_sections(
    sections: Sequence[Section], title: AxisTitle, variable: str | None
) -> xr.DataArray:
    """Read two-column spectra that follow one another, each under its own notes."""
    spectra = []
    for section in sections:
        lines = (" ".join(block.get_cells()).strip() for block in section.preamble)
        titles = [match[1] for line in lines if (match := SECTION_TITLE.fullmatch(line))]
        for block in section.body:
            if block.kinds[1] == TEXT:
                raise ValueError(f"line {block.line} contains {block.texts[1][0]!r}, not a number.")
        values = np.concatenate([block.values for block in section.body])
        spectra.append(Spectrum(titles[-1] if titles else "", values[:, 0], values[:, 1]))
    return combine_spectra(spectra, title, variable)


def read_column_pairs(values: Matrix, header: Header, variable: str | None) -> xr.DataArray | None:
    """Read a table with an axis column before each spectrum. Return None for any other table."""
    pair_count = values.shape[1] // 2
    if values.shape[1] % 2 or pair_count < 2:
        return None
    spectra = []
    for column in range(0, 2 * pair_count, 2):
        if not is_monotonic(values[: AXIS_CONFIG.min_length, column]):
            return None
        is_measured = np.isfinite(values[:, column])
        axis, intensities = values[is_measured, column], values[is_measured, column + 1]
        has_extra_values = np.isfinite(values[~is_measured, column + 1]).any()
        if len(axis) < AXIS_CONFIG.min_length or not is_monotonic(axis) or has_extra_values:
            return None
        spectra.append((axis, intensities))
    names = header.names or [""] * values.shape[1]
    repeats_title = bool(names[0]) and len(set(names[::2])) == 1
    repeats_axis = all(are_axes_equal(spectra[0][0], axis) for axis, _ in spectra)
    if not (repeats_title or repeats_axis) and any(is_monotonic(y) for _, y in spectra):
        return None
    labels, units = names[1::2], header.units[1::2] if header.units else [""] * pair_count
    if header.groups and all(header.groups[::2]) and not any(header.groups[1::2]):
        labels, units = header.groups[::2], parse_units_row(labels) or labels
    title = AxisTitle.from_text(names[0]) if repeats_title else AxisTitle()
    title = AxisTitle(title.name, header.units[0]) if header.units else title
    named = [Spectrum(name, *pair, unit) for name, pair, unit in zip(labels, spectra, units)]
    return combine_spectra(named, title, variable)


def _find_restarts(axis: Vector) -> Vector | None:
    """Return the indices at which an axis starts again, or None if it is not a repeated axis."""
    if len(axis) < AXIS_CONFIG.min_length or not is_monotonic(axis[: AXIS_CONFIG.min_length]):
        return None
    is_reversal = axis[1:] <= axis[:-1] if axis[1] > axis[0] else axis[1:] >= axis[:-1]
    restarts = np.flatnonzero(is_reversal) + 1
    lengths = np.diff(restarts, prepend=0)
    return restarts if (lengths >= AXIS_CONFIG.min_length).all() else None


def read_repeated_axis(values: Matrix, header: Header) -> xr.DataArray | None:
    """Read spectra that are appended below one another. Return None for any other table."""
    restarts = _find_restarts(values[:, 0]) if values.shape[1] > 1 else None
    if restarts is None or not len(restarts) or len(values) % restarts[0]:
        return None
    frames = values.reshape(-1, restarts[0], values.shape[1])
    if not all(are_axes_equal(frames[0, :, 0], axis) for axis in frames[:, :, 0]):
        return None
    title = AxisTitle.from_text(header.names[0]) if header.names else AxisTitle()
    spectra = frames[:, :, 1:].transpose(0, 2, 1).reshape(-1, restarts[0])
    return build_spectra(spectra, frames[0, :, 0], title.name, title.units, None)


def read_long_form(
    values: Matrix, labels: Vector | None, header: Header, variable: str | None
) -> xr.DataArray | None:
    """Read a table with one line for each value. Return None for any other table.

    The last column holds the values. Of the others, one is the axis, and the rest identify the
    spectrum, together with the row `labels`.
    """
    row_count, width = values.shape
    if not 2 <= width <= CONFIG.max_long_form_width or row_count < AXIS_CONFIG.min_length:
        return None
    if labels is not None:
        prefix = labels[: CONFIG.summary_row_count]
        if (width > 2 and labels[0] != labels[1]) or len(set(prefix)) == len(prefix):
            return None
        order = np.argsort(pd.factorize(labels)[0], kind="stable")
        values, labels = values[order], labels[order]
    varying_columns = np.flatnonzero(values[0, :-1] != values[1, :-1])
    if len(varying_columns) != 1 or (width == 2 and labels is None):
        return None
    axis_column = int(varying_columns[0])
    restarts = _find_restarts(values[:, axis_column])
    if restarts is None or (not len(restarts) and axis_column == 0):
        return None
    key_columns = [column for column in range(width - 1) if column != axis_column]
    keys = [values[:, column] for column in key_columns] + ([] if labels is None else [labels])
    changes = np.flatnonzero(np.any([key[1:] != key[:-1] for key in keys], axis=0)) + 1
    if not np.array_equal(changes, restarts):
        return None
    starts = np.concatenate([[0], restarts])
    spectra = [
        Spectrum("" if labels is None else labels[start], rows[:, axis_column], rows[:, -1])
        for start, rows in zip(starts, np.split(values, restarts))
    ]
    names = header.names or []
    key_names = [names[column] for column in key_columns] if all(names or [""]) else None
    positions = dict(
        zip(key_names or get_position_names(len(key_columns)), (k[starts] for k in keys))
    )
    title = AxisTitle.from_text(names[axis_column]) if names else AxisTitle()
    return combine_spectra(spectra, title, variable, positions)
