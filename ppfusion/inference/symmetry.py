"""A program's discrete symmetries, found by probing its density, and the modes that they repeat.

If a group G leaves the joint density unchanged, the evidence is |G| times the mass of one
fundamental domain. Here that is the set of points nearer to the fit than to any of its images. So
an estimate from particles that stayed in that domain is multiplied by |G|, and one from particles
that moved freely between the images is not.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from ppfusion.guide import Sites

type InvarianceTest = Callable[[Callable[[Sites], Sites]], bool]
"""Returns whether a map of the sites leaves the joint density unchanged."""


@dataclass(frozen=True)
class SymmetryConfig:
    """Limits on the search."""

    max_axis_length: int = 32
    """A longer axis runs over data rather than over sources or sensors."""
    max_candidate_count: int = 1000
    """For each axis length. A candidate costs one evaluation of the program."""
    max_flipped_site_count: int = 3
    """A sign moves between two factors of a product, and at most one offset."""
    max_split_size: int = 4
    """A slice with at most this many entries, such as a curve's parameters, may flip in part."""


CONFIG = SymmetryConfig()


class Permutations(NamedTuple):
    """All permutations of `indices`, along one axis of each of several sites at once."""

    axes: dict[str, int]
    indices: list[int]


class Symmetries(NamedTuple):
    """The generators of the group."""

    permutations: list[Permutations]
    flips: list[Sites]
    """Each holds boolean masks of the entries that change sign together."""


def _swap_indices(axes: dict[str, int], first: int, second: int) -> Callable[[Sites], Sites]:
    def swap_sources(sites: Sites) -> Sites:
        swapped = dict(sites)
        for name, axis in axes.items():
            order = np.arange(sites[name].shape[axis])
            order[[first, second]] = second, first
            swapped[name] = sites[name].take(order, axis)
        return swapped

    return swap_sources


def _flip_signs(masks: Sites) -> Callable[[Sites], Sites]:
    return lambda sites: (
        sites | {name: np.where(mask, -sites[name], sites[name]) for name, mask in masks.items()}
    )


def _list_axes(sites: Sites, length: int) -> dict[str, list[int]]:
    axes = {name: np.flatnonzero(np.equal(value.shape, length)) for name, value in sites.items()}
    return {name: indices.tolist() for name, indices in axes.items() if len(indices)}


def _choose_options[T](options: dict[str, list[T]], counts: list[int]) -> Iterator[dict[str, T]]:
    """Yield one option for each site in a subset, for subsets of each size in `counts`."""
    choices = (
        dict(zip(names, choice))
        for count in counts
        for names in itertools.combinations(options, count)
        for choice in itertools.product(*(options[name] for name in names))
    )
    return itertools.islice(choices, CONFIG.max_candidate_count)


def _find_permutations(
    sites: Sites, length: int, is_invariant: InvarianceTest
) -> list[Permutations]:
    options = _list_axes(sites, length)
    found: list[Permutations] = []
    used_sites: set[str] = set()
    pairs = {(0, 1), (length - 2, length - 1)}
    for axes in _choose_options(options, [*range(2, len(options) + 1), 1]):
        if used_sites & axes.keys() or not any(
            is_invariant(_swap_indices(axes, *pair)) for pair in pairs
        ):
            continue
        used_sites |= axes.keys()
        classes: list[list[int]] = []
        for index in range(length):
            matches = (row for row in classes if is_invariant(_swap_indices(axes, row[0], index)))
            if (match := next(matches, None)) is None:
                classes.append([index])
            else:
                match.append(index)
        found += [Permutations(axes, indices) for indices in classes if len(indices) > 1]
    return found


def _create_masks(sites: Sites, parts: dict[str, tuple[int, np.ndarray]], index: int) -> Sites:
    """Return masks that hold each site's `parts` pattern at `index` of its axis."""
    masks = {name: np.zeros(sites[name].shape, bool) for name in parts}
    for name, (axis, pattern) in parts.items():
        np.moveaxis(masks[name], axis, 0)[index] = pattern
    return masks


def _find_slice_flips(sites: Sites, length: int, is_invariant: InvarianceTest) -> Iterator[Sites]:
    """Yield the flips of one index, such as a source or a sensor, along axes of that `length`."""
    options: dict[str, list[tuple[int, np.ndarray]]] = {}
    for name, axes in _list_axes(sites, length).items():
        for axis in axes:
            shape = tuple(np.delete(sites[name].shape, axis))
            patterns = [np.array(True)]
            if math.prod(shape) <= CONFIG.max_split_size:
                subsets = itertools.product((True, False), repeat=math.prod(shape))
                patterns = [np.reshape(subset, shape) for subset in subsets if any(subset)]
            options.setdefault(name, []).extend((axis, pattern) for pattern in patterns)
    for parts in _choose_options(options, list(range(2, CONFIG.max_flipped_site_count + 1))):
        if is_invariant(_flip_signs(_create_masks(sites, parts, length - 1))):
            candidates = (_create_masks(sites, parts, index) for index in range(length))
            yield from (masks for masks in candidates if is_invariant(_flip_signs(masks)))


def _find_site_flips(sites: Sites, is_invariant: InvarianceTest) -> Iterator[Sites]:
    options = {name: [np.ones(value.shape, bool)] for name, value in sites.items()}
    for masks in _choose_options(options, list(range(1, CONFIG.max_flipped_site_count + 1))):
        if is_invariant(_flip_signs(masks)):
            yield masks


def _select_exclusive_entries(flips: list[Sites]) -> list[Sites]:
    """Return the entries of each flip that no other flip changes."""
    names = {name for masks in flips for name in masks}
    counts = {
        name: sum(masks[name].astype(int) for masks in flips if name in masks) for name in names
    }
    return [{name: mask & (counts[name] == 1) for name, mask in masks.items()} for masks in flips]


def find_symmetries(
    sites: Sites, signed_names: set[str], is_invariant: InvarianceTest
) -> Symmetries:
    """Return the permutations and the independent sign flips that pass `is_invariant`.

    Args:
        sites: One value of each latent site.
        signed_names: The sites whose support includes negative values.
        is_invariant: Tests one candidate.
    """
    lengths = {size for value in sites.values() for size in value.shape}
    lengths = {length for length in lengths if 1 <= length <= CONFIG.max_axis_length}
    signed = {name: value for name, value in sites.items() if name in signed_names and value.size}
    permutations = [
        found
        for length in sorted(lengths - {1})
        for found in _find_permutations(sites, length, is_invariant)
    ]
    candidates = [_find_slice_flips(signed, length, is_invariant) for length in sorted(lengths)]
    flips: list[Sites] = []
    for masks in itertools.chain(*candidates, _find_site_flips(signed, is_invariant)):
        exclusive = _select_exclusive_entries([*flips, masks])
        if all(any(mask.any() for mask in entries.values()) for entries in exclusive):
            flips.append(masks)
    return Symmetries(permutations, flips)


def _match_indices(
    group: Permutations, draw: Sites, reference: Sites, flipped_names: set[str]
) -> np.ndarray:
    """Return the index of `reference` that each of the group's indices in `draw` resembles."""
    count = len(group.indices)
    similarity = np.zeros((count, count))
    for name, axis in group.axes.items():
        rows, reference_rows = (
            np.moveaxis(sites[name], axis, 0)[group.indices].reshape(count, -1).astype(float)
            for sites in (draw, reference)
        )
        products = rows @ reference_rows.T / (np.vdot(reference_rows, reference_rows) or 1)
        similarity += np.abs(products) if name in flipped_names else products
    return np.asarray(scipy.optimize.linear_sum_assignment(similarity, maximize=True)[1])


def estimate_log_multiplicity(
    symmetries: Symmetries,
    draws: list[Sites],
    weights: Float[np.ndarray, " draw"],
    reference: Sites,
) -> float:
    """Return the log of the factor by which an estimate from `draws` undercounts the evidence.

    Args:
        symmetries: The group.
        draws: The final particles of a sampler that started at `reference`.
        weights: Their importance weights, which sum to 1.
        reference: The sites' means under the guide.
    """
    total = 0.0
    flipped_names = {name for masks in symmetries.flips for name in masks}
    for group in symmetries.permutations:
        identity = np.arange(len(group.indices))
        matches = np.array(
            [_match_indices(group, draw, reference, flipped_names) for draw in draws]
        )
        # Indices that are confused at all bound the fraction from below, where a count would be 0.
        confusion = np.any(matches[..., None] == identity, 0)
        sizes = np.bincount(scipy.sparse.csgraph.connected_components(confusion, directed=False)[1])
        min_fraction = 1 / math.prod(math.factorial(size) for size in sizes)
        fraction = max(weights @ (matches == identity).all(1), min_fraction)
        total += math.lgamma(len(identity) + 1) + math.log(fraction)
    for masks in _select_exclusive_entries(symmetries.flips):
        overlaps = [
            sum(np.vdot(draw[name] * mask, reference[name]) for name, mask in masks.items())
            for draw in draws
        ]
        total += math.log(max(2 * weights @ np.greater(overlaps, 0), 1))
    return total
