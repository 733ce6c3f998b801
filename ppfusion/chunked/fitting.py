"""Fits the instrument of chunked data, then applies it to each block lazily."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from ppfusion.chunked.blocks import BlockSet
from ppfusion.chunked.checkpoint import get_run_directory, resume_arrays, resume_fit
from ppfusion.chunked.layout import label_axes, rechunk_blocks
from ppfusion.chunked.part import load_active_window
from ppfusion.noise import NOISE_MODELS
from ppfusion.optional import import_optional
from ppfusion.pipeline import emit_warnings, suppress_fit_warnings
from ppfusion.results.chunked_fit import ChunkedFit
from ppfusion.results.families import ModelFamily
from ppfusion.results.fit import Fit

type BlockResult = Literal["mean", "sd", "prediction"]


def _validate_options(options: dict[str, Any]) -> None:
    """Refuse options that tie the model to the whole grid."""
    for name in ("known_sources", "sum_to_one", "zero_border", "sample_rates"):
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"{name} does not apply to chunked data.")
    noise = options.get("noise", "")
    grid_noise_names = [
        "position",
        *(k for k, model in NOISE_MODELS.items() if model.varies_by_bin),
    ]
    noise_varies = not isinstance(noise, str) or {*noise.split("+")} & {*grid_noise_names}
    if noise_varies or options.get("baseline") not in (None, 0, "none", "flat", "offset", "auto"):
        raise ValueError("Chunked data take no noise level or baseline that varies along the grid.")


def _compute_block(block: np.ndarray, part: Fit, result: BlockResult) -> np.ndarray:
    """Return the block's sources or signal, their standard deviations, or its noise-free data."""
    processor = part.family.block_processor
    assert processor is not None
    if result != "sd":
        return processor.process_block(part, block, result == "prediction")
    observations = part.problem.observations
    array = xr.DataArray(block, dims=observations.dims)
    with suppress_fit_warnings():
        sd = part.transform(array).sd[processor.output_name]
    return np.asarray(sd.values.reshape(-1, *block.shape[1:]))


def _resume_block(
    block: np.ndarray, part: Fit, result: BlockResult, directory: Path | None
) -> np.ndarray:
    dtype = part.problem.observations.dtype
    values: np.ndarray = resume_arrays(
        directory, [block], lambda: {result: _compute_block(block, part, result).astype(dtype)}
    )[result]
    return values


def _map_blocks(
    part: Fit,
    block_set: BlockSet,
    result: BlockResult,
    row_count: int,
    directory: Path | None,
) -> Any:
    dask, dask_array = import_optional("dask", "dask"), import_optional("dask.array", "dask")
    blocks, overlap = block_set.blocks, block_set.overlap
    results = blocks.map_blocks(
        _resume_block,
        dask.delayed(part, traverse=False),
        result,
        # Blocks that another fit of the same data left behind are stale.
        directory and directory / f"{result}-{part.elbo!r}",
        chunks=((row_count,), *blocks.chunks[1:]),
        meta=np.empty((0,) * blocks.ndim, part.problem.observations.dtype),
    )
    return dask_array.overlap.trim_internal(results, overlap, "none") if overlap else results


def _add_overlap(block_set: BlockSet, part: Fit) -> BlockSet:
    processor = part.family.block_processor
    if processor is None or processor.compute_reach is None:
        return block_set
    return block_set.add_overlap(processor.compute_reach(part))


def _fit_instrument(family: ModelFamily, block_set: BlockSet, options: dict[str, Any]) -> Fit:
    """Fit the most active window or, if pixels are independent, a sample; then all blocks."""
    processor, fit_data = family.block_processor, family.fit_data
    assert processor is not None and fit_data is not None
    if processor.fit_all_blocks is None:
        part = load_active_window(block_set.y, block_set.blocks)
    else:
        part = block_set.sample_pixels()
    if not part.values.any():
        raise ValueError(
            "The chunked data read as zeros. If they are in a Zarr store, all workers must see it "
            "at the same path: give an absolute one, or open it with ppf.read(path, chunked=True)."
        )
    if processor.fit_all_blocks is not None:
        return processor.fit_all_blocks(part, block_set, options)
    start = fit_data(part, channel_axis=0, **options)
    processor = start.family.block_processor or processor
    if start.method != "ensemble" or processor.continue_fit is None:
        return start
    return processor.continue_fit(start, _add_overlap(block_set, start))


def fit_chunks(
    family: ModelFamily, y: Any, checkpoint: str | Path | None, options: dict[str, Any]
) -> Fit:
    """Return the `ChunkedFit` of the Dask-backed `y`. `options` are those of `family.fit_data`."""
    processor = family.block_processor
    assert processor is not None
    explicit = {
        key: value
        for key, value in options.items()
        if not (isinstance(value, str) and value == "auto")
    }
    options = options | dict(processor.default_options) | explicit
    _validate_options(options)
    y, channels = label_axes(y, options.pop("channel_axis", processor.default_channel_axis))
    blocks, directory = rechunk_blocks(channels, y), None
    if checkpoint is not None:
        family_name = family.problem_type.family_name
        directory = get_run_directory(checkpoint, family_name, channels, blocks, options)
    block_set = BlockSet(channels, blocks, options.get("seed", 0), directory)
    with suppress_fit_warnings():
        part = resume_fit(directory, lambda: _fit_instrument(family, block_set, options))
    # One function may fit the program of another family, as `fuse` does for a room.
    processor = part.family.block_processor or processor

    channel_dim, *grid_dims = channels.dims
    coords = {key: coord for key, coord in channels.coords.items() if channel_dim not in coord.dims}
    template = part.mean[processor.output_name]

    map_blocks = partial(_map_blocks, processor.shrink_fit(part), _add_overlap(block_set, part))
    count = part.num_sources
    mean = map_blocks("mean", 2 * count if processor.returns_sd else count, directory)
    sd = mean[count:] if processor.returns_sd else map_blocks("sd", count, directory)

    def label_result(values: Any) -> xr.DataArray:
        array = xr.DataArray(values, coords, ("source", *grid_dims), template.name, template.attrs)
        return array if "source" in template.dims else array[0]

    prediction = channels.copy(data=map_blocks("prediction", len(blocks), None))
    prediction = prediction.transpose(*y.dims) if y.ndim == channels.ndim else prediction[0]
    fit = ChunkedFit.from_part(
        part,
        full_grid=label_result(mean[:count]),
        full_grid_sd=label_result(sd),
        saves_sd=processor.returns_sd,
        data=y,
        prediction=prediction,
    )
    return emit_warnings(fit)
