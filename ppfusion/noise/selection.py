"""Selection of the terms of `InstrumentNoise` by the ELBO."""

from dataclasses import dataclass

import numpy as np

from ppfusion.noise.terms import Cells, TermSettings, compute_noise_elbo, fit_terms
from ppfusion.pixel_selection import select_pixels


@dataclass(frozen=True)
class SelectionConfig:
    """Tuned values of the search over noise terms."""

    min_margin: float = 5.0
    """A term must gain this many nats, since each one makes the fit slower."""
    max_cell_count: int = 2**16
    """Terms are selected on about this many cells, which reveal any term that matters."""
    extreme_bin_count: int = 16
    """That sample includes the bins with the largest residuals, so it cannot miss a spike."""


CONFIG = SelectionConfig()


def _sample_bins(cells: Cells) -> Cells:
    channel_count, bin_count = map(int, cells.y.shape)
    count = max(CONFIG.max_cell_count // channel_count, 4 * CONFIG.extreme_bin_count)
    if bin_count > 1.5 * count:
        priority = np.random.default_rng(0).random(bin_count)
        largest = np.abs((cells.y - cells.mean) / cells.scale).max(0)
        bins = select_pixels(priority, largest, count, CONFIG.extreme_bin_count / count)
        cells = Cells(*(v[:, bins] if np.shape(v)[1:] == (bin_count,) else v for v in cells))
    # Single precision doubles the speed, and its rounding is far below `min_margin`.
    y, mean, variance = (np.ascontiguousarray(values, np.float32) for values in cells[:3])
    return Cells(
        y, mean, variance, np.ascontiguousarray(cells.is_observed), np.float32(cells.scale)
    )


def select_terms(
    cells: Cells, settings: TermSettings, candidates: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[str, float]]:
    """Add or remove one candidate at a time, from `settings.terms`, while the ELBO rises.

    Returns:
        The terms, and for each candidate the nats that including it gains, given the others.
    """
    cells = _sample_bins(cells)
    elbos: dict[frozenset[str], float] = {}

    def compute_elbo(terms: frozenset[str]) -> float:
        if terms not in elbos:
            trial = settings._replace(terms=tuple(terms))
            elbos[terms] = compute_noise_elbo(cells, trial, fit_terms(cells, trial))
        return elbos[terms]

    def compute_score(terms: frozenset[str]) -> float:
        return compute_elbo(terms) - CONFIG.min_margin * len(terms)

    current = frozenset(settings.terms)
    while True:
        best = max((current, *(current ^ {name} for name in candidates)), key=compute_score)
        if best == current:
            break
        current = best
    gains = {
        name: compute_elbo(current | {name}) - compute_elbo(current - {name}) for name in candidates
    }
    return tuple(sorted(current)), gains
