"""Dask arrays over files that are reopened for each chunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppfusion.optional import import_optional

# A worker holds several chunks while it assembles one block of all channels.
CHUNK_BYTES = 2**23


@dataclass(frozen=True)
class LazyArray:
    """An array on disk. It pickles without its values, so it can be sent to a cluster.

    Attributes:
        read_slice: A picklable function that returns the values at an index.
        stored_chunks: The shape of the file's chunks, or None if its values are contiguous.
    """

    read_slice: Callable[[Any], Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stored_chunks: tuple[int, ...] | None = None

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self.read_slice(index)

    def to_dask(self, chunks: Any = None) -> Any:
        """Return a Dask array with `chunks`, or else the file's own, or else automatic ones."""
        meta = np.empty((0,) * self.ndim, self.dtype)
        dask_array = import_optional("dask.array", "dask")
        chunks = dask_array.core.normalize_chunks(
            chunks or self.stored_chunks or "auto", self.shape, CHUNK_BYTES, self.dtype
        )
        return dask_array.from_array(self, chunks, name=False, meta=meta)


def find_contiguous_source(data: Any) -> LazyArray | None:
    """Return the array on disk that the Dask array `data` reads unchanged, if it has no chunks."""
    source = data.dask.get(f"original-{data.name}")
    return source if isinstance(source, LazyArray) and source.stored_chunks is None else None
