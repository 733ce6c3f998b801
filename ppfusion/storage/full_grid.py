"""The result of a chunked fit, written and read one block at a time."""

from itertools import batched
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from ppfusion.optional import import_optional
from ppfusion.storage.labels import encode_attributes, encode_group, encode_name

# The writing process computes this many blocks at once for each worker thread.
BLOCKS_PER_THREAD = 16


def append_lazy_groups(results: dict[str, xr.DataArray], path: Path) -> None:
    """Add Dask-backed arrays with equal chunks to the file, each in the group that is its key.

    They are computed together, since they may share tasks. This process writes, so a worker may
    die safely.
    """
    dask_array = import_optional("dask.array", "dask")
    for group_name, result in results.items():
        labels = encode_group(result.coords.to_dataset())
        labels.to_netcdf(path, "a", group=group_name, engine="h5netcdf")
    arrays: list[Any] = [result.data for result in results.values()]
    indices = dask_array.core.slices_from_chunks(arrays[0].chunks)
    tasks = zip(indices, zip(*(array.to_delayed(optimize_graph=False).flat for array in arrays)))
    with h5netcdf.File(path, "r+") as file:
        variables = [_create_variable(file[name], result) for name, result in results.items()]
        for batch in batched(tasks, BLOCKS_PER_THREAD * _count_threads(arrays[0])):
            for index, blocks in dask_array.compute(*batch):
                for variable, values in zip(variables, blocks):
                    variable[index] = values


def _create_variable(group: Any, result: xr.DataArray) -> Any:
    dims = [encode_name(dim) for dim in result.dims]
    for dim, size in zip(dims, result.shape):
        if dim not in group.dimensions:
            group.dimensions[dim] = size
    chunks = result.data.chunksize if result.size else None
    variable = group.create_variable(
        str(result.name), dims, result.dtype, chunks=chunks, fletcher32=bool(chunks)
    )
    variable.attrs.update(encode_attributes(result.attrs))
    return variable


def _count_threads(blocks: Any) -> int:
    dask = import_optional("dask", "dask")
    client = getattr(dask.base.get_scheduler(collections=[blocks]), "__self__", None)
    if client is not None and hasattr(client, "nthreads"):
        return max(int(sum(client.nthreads().values())), 1)
    return int(dask.system.CPU_COUNT)


def open_lazy_group(group: xr.Dataset, path: Path, group_name: str) -> xr.DataArray:
    """Return the one variable of an open `group`, with its labels in memory and its values lazy."""
    ((name, result),) = group.items()
    values = open_lazily(path, f"{group_name}/{encode_name(name)}")
    coords = result.coords.to_dataset().load().coords
    return xr.DataArray(values, coords, result.dims, name, result.attrs)


def open_lazily(path: Path, dataset_name: str) -> Any:
    """Return an HDF5 dataset as a Dask array whose blocks fail if the file is replaced."""
    dask_array = import_optional("dask.array", "dask")
    with h5py.File(path) as file:
        dataset = file[dataset_name]
        return dask_array.map_blocks(
            _read_block,
            path.resolve(),
            dataset_name,
            _get_file_version(path),
            chunks=dask_array.core.normalize_chunks(dataset.chunks or -1, dataset.shape),
            meta=np.empty((0,) * dataset.ndim, dataset.dtype),
        )


def _get_file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def _read_block(
    path: Path, dataset_name: str, file_version: str, block_info: dict[Any, Any]
) -> np.ndarray:
    if _get_file_version(path) != file_version:
        raise ValueError(f"{path} has changed since this fit was loaded. Load it again.")
    index = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    with h5py.File(path) as file:
        return np.asarray(file[dataset_name][index])
