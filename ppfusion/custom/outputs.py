"""The results of a user's program: its sites, with dimensions inferred from their shapes."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ppfusion.guide import Sites
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.observations import Observations
from ppfusion.results.problem import Variables


def compute_outputs(
    observations: Observations,
    names: Sequence[str],
    sites: Sites,
    reference: Sites,
    plate_dims: Mapping[str, Sequence[Hashable]],
) -> Variables:
    """Return the sites in `names`, in the conventions of the stock models.

    `sources` and `signal` are cropped to the data's grid. Each of `kernels` sums to 1, and each
    source's largest mixing weight in `reference` is then 1. `plate_dims` names the axes of the
    sites that are in plates, and has "" for an axis that is in none.
    """
    values = {name: np.asarray(sites[name]) for name in names}
    grid = observations.values.shape[1:]
    if "signal" in values and _covers_grid(values["signal"].shape, grid):
        values["signal"] = values["signal"][*map(slice, grid)]

    num_sources = None
    if "sources" in values and values["sources"].ndim == len(grid) + 1:
        num_sources, *source_grid = values["sources"].shape
        if _covers_grid(source_grid, grid):
            kernel_shape = tuple(full - size + 1 for full, size in zip(source_grid, grid))
            values["sources"] = values["sources"][
                ConvolutionGrid(grid, kernel_shape).interior_index
            ]
            values |= _normalize_kernels(values, reference)
    variables: Variables = {}
    sizes = dict(zip(observations.dims, observations.values.shape))
    for name, value in values.items():
        inferred_dims = _infer_dims(observations, name, value.shape, num_sources)
        dims: list[Hashable] = []
        for axis, (plate, size) in enumerate(
            zip(plate_dims.get(name, [""] * value.ndim), value.shape)
        ):
            # A dimension has one size, is used once in a variable, and is not another variable.
            candidates = plate, inferred_dims[axis], f"{name}_{axis}"
            is_valid = [
                d and d not in (*dims, *values) and sizes.get(d, size) == size for d in candidates
            ]
            dims.append(next(itertools.compress(candidates, is_valid)))
            sizes[dims[-1]] = size
        variables[name] = tuple(dims), value
    return variables


def _covers_grid(shape: Sequence[int], grid: Sequence[int]) -> bool:
    return len(shape) == len(grid) and all(full >= size for full, size in zip(shape, grid))


def _normalize_kernels(values: Sites, reference: Sites) -> Sites:
    """Return the rescaled kernels, mixing and sources, or nothing if those are not a blur."""
    if not {"kernels", "mixing"} <= values.keys():
        return {}
    sources, kernels, mixing = values["sources"], values["kernels"], values["mixing"]
    if kernels.ndim != sources.ndim or mixing.shape != (len(kernels), len(sources)):
        return {}
    kernel_axes = tuple(range(1, kernels.ndim))
    gains = kernels.sum(kernel_axes)
    reference_gains: np.ndarray = reference["kernels"].sum(kernel_axes)
    reference_weights: np.ndarray = reference["mixing"] * reference_gains[:, None]
    peak_weights: np.ndarray = abs(reference_weights).max(0)
    return {
        "kernels": (kernels.T / gains).T,
        "mixing": mixing * gains[:, None] / peak_weights,
        "sources": (sources.T * peak_weights).T,
    }


def _infer_dims(
    observations: Observations, name: str, shape: tuple[int, ...], num_sources: int | None
) -> tuple[Hashable, ...]:
    """Return the dimensions of the data or the sources that match `shape`, or else new ones."""
    channel_dim, *grid_dims = observations.dims
    num_channels, *grid = observations.values.shape
    if name == "kernels" and len(shape) == 1 + len(grid) and shape[0] == num_channels:
        return channel_dim, *(f"{dim}_offset" for dim in grid_dims)
    if name == "mixing" and shape == (num_channels, num_sources):
        return channel_dim, "source"
    # Of two equal shapes, the later entry takes precedence.
    dims_by_shape: dict[tuple[int | None, ...], tuple[Hashable, ...]] = {
        (num_channels, *grid): (channel_dim, *grid_dims),
        (*grid,): (*grid_dims,),
        (num_channels,): (channel_dim,),
        (num_sources,): ("source",),
        (num_channels, num_sources): (channel_dim, "source"),
        (num_sources, *grid): ("source", *grid_dims),
    }
    return dims_by_shape.get(shape) or tuple(f"{name}_{axis}" for axis in range(len(shape)))
