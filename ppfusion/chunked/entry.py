"""Dispatch of Dask arrays from the public fitting functions."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, cast

import xarray as xr

from ppfusion.chunked.fitting import fit_chunks
from ppfusion.nuts_options import accept_nuts_options
from ppfusion.results.families import FAMILIES
from ppfusion.results.fit import Fit


def is_lazy(y: Any) -> bool:
    """Return whether `y` is a Dask array, or a DataArray that holds one."""
    return hasattr(y.data if isinstance(y, xr.DataArray) and y.chunks else y, "dask")


def accept_chunked[F: Callable[..., Fit]](fit_data: F) -> F:
    """Let a family's `fit_data` take a Dask array, and with it a `checkpoint` directory.

    The result also takes the settings of NUTS.
    """

    @accept_nuts_options
    @wraps(fit_data)
    def dispatch_fit(y: Any, *, checkpoint: str | Path | None = None, **options: Any) -> Fit:
        if is_lazy(y):
            family = next(item for item in FAMILIES.values() if item.fit_data is dispatch_fit)
            return fit_chunks(family, y, checkpoint, options)
        if checkpoint is not None:
            raise ValueError("checkpoint is for chunked data. Pass a Dask array.")
        return fit_data(y, **options)

    return cast(F, dispatch_fit)
