"""Size limits, and validation of options."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

# 2 GB in float32; a fit needs about three times that.
MAX_CELLS = 500_000_000


def validate_size(shape: Sequence[int], name: str) -> None:
    """Raise ValueError if an array of `shape`, described by `name`, exceeds `MAX_CELLS`."""
    cell_count = math.prod(map(int, shape))
    if cell_count > MAX_CELLS:
        raise ValueError(
            f"{name}: {' x '.join(map(str, shape))} is {cell_count:,} values "
            f"({cell_count * 4 / 1e9:.1f} GB), over the limit of {MAX_CELLS:,}. "
            "Crop, bin or chunk them."
        )


def validate_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return the option `name` as an int.

    Raises:
        ValueError: `value` is a bool, is not an integer, or is outside [low, high].
    """
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not low <= int(value) <= high:
        limits = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {limits}, not {value!r}.")
    return int(value)


def validate_choice[T](name: str, value: T, choices: Collection[Any]) -> T:
    """Return the option `name` unchanged.

    Raises:
        ValueError: `value` is not in `choices`.
    """
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def validate_kernel_shape(
    size: Any, grid: Sequence[int], max_tap_count: float = math.inf
) -> tuple[int, ...]:
    """Return the number of taps along each axis of `grid`.

    Args:
        size: One width for all axes, or a width for each.
        grid: The shape of the data's grid.
        max_tap_count: The limit on the product of the widths.

    Raises:
        ValueError: A width is invalid, or the kernel exceeds `grid` or `max_tap_count`.
    """
    sizes = size if isinstance(size, tuple | list) else [size] * len(grid)
    taps = tuple(validate_integer("kernel_size", width, 1) for width in sizes)
    if len(taps) != len(grid):
        raise ValueError(f"The kernel has {len(taps)} axes, but the grid {grid} has {len(grid)}.")
    if any(width > length for width, length in zip(taps, grid)):
        raise ValueError(f"The kernel, {taps}, is larger than the grid, {tuple(grid)}.")
    if math.prod(taps) > max_tap_count:
        raise ValueError(
            f"An unknown kernel is limited to {max_tap_count:,} taps; {taps} has more."
        )
    return taps
