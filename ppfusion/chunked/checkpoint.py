"""Checkpoints: the fit, each pass and each finished block, named by a hash of their inputs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xarray as xr

from ppfusion.atomic_files import stage_file
from ppfusion.optional import import_optional
from ppfusion.results.fit import Fit
from ppfusion.storage.reader import load


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a digest of the arrays' shapes, types and values."""
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(f"{values.shape} {values.dtype}".encode())
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()[:32]


def get_run_directory(
    checkpoint: str | Path, family_name: str, y: xr.DataArray, blocks: Any, options: dict[str, Any]
) -> Path:
    """Return the directory for a run, whose name changes with any value or label of the data."""
    dask = import_optional("dask", "dask")
    hashes = dask.compute(*map(dask.delayed(hash_arrays), blocks.to_delayed().flat))
    settings = {key: value for key, value in options.items() if key != "progress"}
    labels = y.dims, y.coords.to_dataset().compute(), y.attrs
    return (
        Path(checkpoint).resolve() / f"{family_name}-{dask.base.tokenize(hashes, labels, settings)}"
    )


def resume_fit(directory: Path | None, compute_fit: Callable[[], Fit]) -> Fit:
    """Return the fit in `directory`. One that is absent or damaged is computed and saved."""
    if directory is None:
        return compute_fit()
    with suppress(ValueError):
        return load(directory / "part.nc")
    fit = compute_fit()
    fit.save(directory / "part.nc", overwrite=True)
    return fit


def resume_arrays(
    directory: Path | None, inputs: list[np.ndarray], compute: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Return the result for `inputs` in `directory`. One that is absent or damaged is computed."""
    if directory is None:
        return compute()
    path = directory / f"{hash_arrays(*inputs)}.npz"
    # The archive's checksum detects damage.
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as archive:
        return dict(archive)
    arrays = compute()
    with stage_file(path, overwrite=True) as temporary_path:
        np.savez(temporary_path, **arrays)
    return arrays
