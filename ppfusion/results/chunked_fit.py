"""A `Fit` whose full-grid result stays lazy."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xarray as xr

from ppfusion.results.fit import Fit


def _get_init_arguments(fit: Fit) -> dict[str, Any]:
    return {item.name: getattr(fit, item.name) for item in fields(Fit) if item.init}


@dataclass(frozen=True, repr=False, eq=False)
class ChunkedFit(Fit):
    """The report and the draws are those of `part`: a sample of the pixels, or a window."""

    full_grid: xr.DataArray = field(default_factory=xr.DataArray)
    """The sources or the signal, on the whole grid."""
    full_grid_sd: xr.DataArray | None = None
    """Their standard deviations given the instrument, unless a saved fit lacks them."""
    saves_sd: bool = False
    data: xr.DataArray | None = None
    """The whole of the data. A saved fit does not hold them."""
    prediction: xr.DataArray | None = None

    @classmethod
    def from_part(cls, part: Fit, **lazy_results: Any) -> Self:
        """Return the fit of `part`, extended by the fields of this class."""
        return cls(**_get_init_arguments(part), **lazy_results)

    @cached_property
    def part(self) -> Fit:
        return Fit(**_get_init_arguments(self))

    def _drop_grid(self, results: xr.Dataset) -> xr.Dataset:
        return results.drop_dims(self.problem.observations.grid_dims, errors="ignore")

    @property
    def observed(self) -> xr.DataArray:
        return self.part.observed if self.data is None else self.data

    @cached_property
    def mean(self) -> xr.Dataset:
        return self._drop_grid(self.part.mean).assign({self.full_grid.name: self.full_grid})

    @property
    def sd(self) -> xr.Dataset:
        """The instrument's given the part alone, and the lazy ones of the whole grid."""
        sd = self._drop_grid(self.part.sd)
        if self.full_grid_sd is None:
            return sd
        return sd.assign({self.full_grid.name: self.full_grid_sd})

    def log_evidence(self, num_steps: int = 2000, seed: int = 0) -> tuple[float, float]:
        raise ValueError("log_evidence needs the data in memory. That of fit.part is available.")

    def save(self, path: str | Path, *, overwrite: bool = False, uncertainty: bool = False) -> None:
        """Write the fit block by block. `uncertainty` adds the standard deviations of any model."""
        Fit.save(replace(self, saves_sd=self.saves_sd or uncertainty), path, overwrite=overwrite)

    def interval(self, name: str, probability: float = 0.9) -> xr.DataArray:
        if name == self.full_grid.name:
            raise ValueError(
                f"For intervals on chunked {name}, use transform on a region in memory."
            )
        return self.part.interval(name, probability)

    def predict(self) -> xr.DataArray:
        if self.prediction is None:
            raise ValueError("A saved fit of chunked data does not hold them. Use transform.")
        return self.prediction
