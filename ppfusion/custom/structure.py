"""Recognition of a stock structure in a program, by running it at chosen values of its sites.

A *role* is a latent site of a stock program, such as `mixing`. Shapes suggest which of the user's
sites could play each role. Each such assignment is then tested: both programs are run at the same
random values, and their predictions are compared. Names play no part.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy

from ppfusion.custom.config import CONFIG
from ppfusion.custom.probe import Probe
from ppfusion.custom.sites import get_latent_values, is_unconstrained
from ppfusion.guide import Sites
from ppfusion.inference.tracing import Trace

type Shape = tuple[int, ...]


class SiteMapping(NamedTuple):
    """A site of the user's program, and how the array of a role is arranged to fit it."""

    site: str
    shape: Shape
    is_transposed: bool = False
    is_reversed: bool = False
    """Whether each kernel is reversed, as in a correlation."""

    def arrange_values(self, values: np.ndarray) -> np.ndarray:
        """Return the `values` of the role in the layout of the site."""
        if self.is_reversed:
            values = np.flip(values, tuple(range(1, values.ndim)))
        if self.is_transposed:
            values = values.reshape(len(values), -1).T
        return values.reshape(self.shape)


@dataclass(frozen=True)
class Structure:
    """A stock model, and the sites of a user's program that play its roles."""

    family: str
    shapes: dict[str, Shape]
    """Of every role, whether or not a site plays it."""
    mappings: dict[str, SiteMapping] = field(default_factory=dict)
    similarity: float = 0.0
    """The correlation of the two programs' predictions."""
    is_exact: bool = False
    """Whether the predictions are equal."""
    signal_origin: Shape = ()
    """For fusion, the index of the signal that lies at the data's first cell."""

    @property
    def is_direct(self) -> bool:
        """Whether the sites take the roles' values, rather than some function of them."""
        return self.similarity > CONFIG.min_direct_similarity

    def arrange_values(self, values: Mapping[str, np.ndarray]) -> Sites:
        """Return the `values` of the roles under the names, and in the layouts, of the sites."""
        return {
            mapping.site: mapping.arrange_values(values[role])
            for role, mapping in self.mappings.items()
        }


def _list_mappings(role_shape: Shape, shapes: dict[str, Shape]) -> list[SiteMapping]:
    """Return the sites that have `role_shape`, up to unit axes, flattening and transposition."""

    def squeeze_shape(shape: Shape) -> Shape:
        return tuple(size for size in shape if size != 1)

    flat = role_shape[0], math.prod(role_shape[1:])
    mappings = []
    for name, shape in shapes.items():
        if squeeze_shape(shape) in (squeeze_shape(role_shape), squeeze_shape(flat)):
            mappings.append(SiteMapping(name, shape))
        if shape == flat[::-1] and 1 not in flat:
            mappings.append(SiteMapping(name, shape, is_transposed=True))
    return mappings


def _propose_role_shapes(shapes: dict[str, Shape], data_shape: Shape) -> Iterator[Structure]:
    """Yield the stock models whose sizes the latent sites' `shapes` suggest."""
    num_channels, *grid = data_shape
    for shape in dict.fromkeys(shapes.values()):
        for count in {size for size in (*shape, 1) if size <= CONFIG.max_source_count}:
            roles = {"sources": (count, *grid), "mixing": (num_channels, count)}
            if num_channels > 1 and (count > 1 or _list_mappings(roles["sources"], shapes)):
                yield Structure("separation", roles)

    all_taps = {shape[-len(grid) :] for shape in shapes.values() if len(shape) >= len(grid)}
    for shape in dict.fromkeys(shapes.values()):
        leading, extent = shape[: -len(grid)], shape[-len(grid) :]
        if len(extent) < len(grid) or len(leading) > 1 or np.less(extent, grid).any():
            continue
        implied_taps = tuple(int(size) + 1 for size in np.subtract(extent, grid))
        for taps in sorted(all_taps | {implied_taps}):
            if math.prod(taps) == 1 or np.greater(np.multiply(taps, 2), grid).any():
                continue
            count, kernel_shape = math.prod(leading), (num_channels, *taps)
            if count <= num_channels and (taps == implied_taps or extent == tuple(grid)):
                roles = {"sources": (count, *extent), "kernels": kernel_shape}
                roles |= {"mixing": (num_channels, count), "background": (num_channels,)}
                yield Structure("deconvolution", roles)
            if count == 1 and num_channels > 1:
                roles = {"signal": (1, *extent), "kernels": kernel_shape}
                yield Structure("fusion", roles, signal_origin=(0,) * len(grid))
                origin = tuple((size - 1) // 2 for size in taps)
                yield Structure("fusion", roles, signal_origin=origin)


def _propose_structures(probe: Probe) -> Iterator[Structure]:
    """Yield every assignment of sites to roles that their shapes allow."""
    trace = probe.trace
    values = get_latent_values(trace)
    shapes = {name: values[name].shape for name in values if probe.effects[name].changes_mean}
    seen = []
    for structure in _propose_role_shapes(shapes, probe.y.shape):
        if structure in seen:
            continue
        seen.append(structure)
        choices: dict[str, list[SiteMapping | None]] = {}
        for role, shape in structure.shapes.items():
            mappings = _list_mappings(shape, shapes)
            if structure.family == "fusion":
                mappings = [p for p in mappings if is_unconstrained(trace[p.site]["fn"].support)]
            if role == "kernels":
                mappings += [mapping._replace(is_reversed=True) for mapping in mappings]
            is_optional = role in ("mixing", "background") and structure.family != "separation"
            choices[role] = [*mappings, *[None] * (is_optional or not mappings)]
        for assignment in itertools.product(*choices.values()):
            assigned = {role: p for role, p in zip(choices, assignment) if p is not None}
            is_distinct = len({p.site for p in assigned.values()}) == len(assigned)
            if is_distinct and _has_required_roles(trace, structure, assigned):
                yield replace(structure, mappings=assigned)


def _has_required_roles(
    trace: Trace, structure: Structure, assigned: dict[str, SiteMapping]
) -> bool:
    if structure.family == "deconvolution":
        num_channels, num_sources = structure.shapes["mixing"]
        sites = [assigned[role].site for role in ("sources", "kernels") if role in assigned]
        signed_count = sum(is_unconstrained(trace[name]["fn"].support) for name in sites)
        if signed_count == 2 and num_channels > 1 and num_sources == 1:  # That is a fusion.
            return False
        needs_mixing = num_sources > 1
        return "sources" in assigned and ("mixing" in assigned or not needs_mixing)
    if structure.family == "fusion":
        return len(assigned) == len(structure.shapes)
    return "mixing" in assigned


def _predict_from_roles(structure: Structure, values: Sites, grid: Shape) -> np.ndarray:
    """Return the linear part of the stock program's prediction."""
    if structure.family == "separation":
        return np.tensordot(values["mixing"], values["sources"], 1)
    kernels, axes = values["kernels"], tuple(range(1, 1 + len(grid)))
    if structure.family == "fusion":
        signal = np.roll(
            values["signal"][0], [-index for index in structure.signal_origin], range(len(grid))
        )
        drives = [scipy.ndimage.convolve(signal, kernel, mode="wrap") for kernel in kernels]
        return np.stack(drives)[(slice(None), *map(slice, grid))]
    scene = np.tensordot(values["mixing"], values["sources"], 1)
    if scene.shape[1:] == grid:
        blurred = np.stack(list(map(_convolve_with_zero_border, scene, kernels)))
    else:
        blurred = scipy.signal.fftconvolve(scene, kernels, "valid", axes)
    return np.asarray(blurred + np.expand_dims(values["background"], axes))


def _convolve_with_zero_border(scene: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return np.asarray(scipy.ndimage.convolve(scene, kernel, mode="constant"))


def _sample_roles(structure: Structure) -> Sites:
    """Return random values, skewed so that a wrong assignment decorrelates the prediction."""
    rng = np.random.default_rng(0)
    values = {role: rng.random(shape) ** 3 for role, shape in structure.shapes.items()}
    if structure.family == "fusion":
        return {role: 0.3 * rng.normal(size=shape) for role, shape in structure.shapes.items()}
    neutral_values = {"mixing": 1.0, "background": 0.0}
    for role in neutral_values.keys() & values.keys() - structure.mappings.keys():
        values[role] = np.full(structure.shapes[role], neutral_values[role])
    return values


def _correlate_channels(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean over channels of the size of the correlation, which ignores their gains."""
    first, second = (rows.reshape(len(rows), -1) for rows in (first, second))
    first, second = (rows - rows.mean(1, keepdims=True) for rows in (first, second))
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.nan_to_num(np.mean(np.abs((first * second).sum(1)) / (norms + 1e-300))))


def _test_structure(probe: Probe, structure: Structure) -> Structure:
    """Return `structure` with the agreement of the two programs' predictions."""
    values = _sample_roles(structure)
    expected = _predict_from_roles(structure, values, probe.y.shape[1:])
    try:
        with np.errstate(all="ignore"):
            actual, _ = probe.predict(probe.trace_at(structure.arrange_values(values)))
            similarity = _correlate_channels(actual, expected)
    except ValueError:  # The values are outside the domain of the user's program.
        return structure
    is_exact = np.allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    return replace(structure, similarity=similarity, is_exact=bool(is_exact))


def find_structure(probe: Probe) -> Structure | None:
    """Return the stock structure whose prediction agrees best with the program's, if any has sites.

    Where the sites are not the roles' values, separation is returned for its mixing weights alone.
    """
    if not probe.is_searchable:
        return None
    proposals = _propose_structures(probe)
    structures = []
    for proposal in itertools.islice(proposals, CONFIG.max_proposal_count):
        structures.append(_test_structure(probe, proposal))
        if structures[-1].is_exact:
            return structures[-1]
    plausible = [s for s in structures if s.similarity > CONFIG.min_similarity]
    if plausible:
        # A role that leaves the correlation unchanged, such as a gain, stays unassigned.
        return max(plausible, key=lambda s: (round(s.similarity, 3), -len(s.mappings)))
    for structure in structures:
        if structure.family == "separation" and _acts_by_channel(probe, structure):
            return replace(structure, mappings={"mixing": structure.mappings["mixing"]})
    return None


def _acts_by_channel(probe: Probe, structure: Structure) -> bool:
    """Return whether the site in the role `mixing` has one row for each channel."""
    mapping = structure.mappings["mixing"]
    values = _sample_roles(structure)["mixing"]
    changed = np.vstack([1 - values[:1], values[1:]])
    try:
        before, after = (
            probe.predict(probe.trace_at({mapping.site: mapping.arrange_values(mixing)}))[0]
            for mixing in (values, changed)
        )
    except ValueError:
        return False
    return np.array_equal(before[1:], after[1:]) and not np.array_equal(before[0], after[0])
