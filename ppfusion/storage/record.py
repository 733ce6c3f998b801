"""`Record`: the contents of a saved fit as plain data. docs/saved-fits.md specifies them."""

from dataclasses import dataclass
from typing import Any

import xarray as xr

FORMAT_VERSION = 2
FULL_GRID_GROUP = "full_grid"
FULL_GRID_SD_GROUP = "full_grid_sd"


@dataclass(frozen=True)
class Record:
    """What a file holds. A migration maps one version's record to the next version's."""

    header: dict[str, Any]
    """The JSON attribute `header`."""
    groups: dict[str, xr.Dataset]
    """The netCDF groups, by name."""
    full_grid: xr.DataArray | None = None
    """For chunked data, the lazy result that covers the whole grid."""
    full_grid_sd: xr.DataArray | None = None
