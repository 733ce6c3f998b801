"""From a `Fit` to a netCDF file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore

from ppfusion.guide import Sites
from ppfusion.results.chunked_fit import ChunkedFit
from ppfusion.results.fit import Fit
from ppfusion.results.problem import drop_derived_sites
from ppfusion.storage.full_grid import append_lazy_groups
from ppfusion.storage.labels import encode_group
from ppfusion.storage.record import FORMAT_VERSION, FULL_GRID_GROUP, FULL_GRID_SD_GROUP, Record
from ppfusion.storage.values import encode_json_value, get_file_keys, pack_arrays, split_settings


def write_fit(fit: Fit, path: Path) -> None:
    """Write `fit` to a new file at `path`, in the current format."""
    record = _build_record(fit.part)
    header = json.dumps(record.header, default=encode_json_value)
    root = xr.Dataset(attrs={"ppfusion_format": FORMAT_VERSION, "header": header})
    # `to_netcdf` imports Dask and its scheduler to choose a lock, which takes half a second.
    with h5netcdf.File(path, "w", decode_vlen_strings=True) as file:
        root.dump_to_store(H5NetCDFStore(file))
        for name, group in record.groups.items():
            encode_group(group).load().dump_to_store(H5NetCDFStore(file.create_group(name)))
    if isinstance(fit, ChunkedFit):
        results = {FULL_GRID_GROUP: fit.full_grid}
        if fit.saves_sd and fit.full_grid_sd is not None:
            results[FULL_GRID_SD_GROUP] = fit.full_grid_sd
        append_lazy_groups(results, path)


def _build_record(fit: Fit) -> Record:
    problem = fit.problem
    preprocessing = {
        key: getattr(problem.preprocessing, name)
        for key, name in get_file_keys(type(problem.preprocessing)).items()
    }
    header: dict[str, Any] = {
        "model": problem.family_name,
        "method": fit.method,
        "converged": fit.converged,
        "elbo_error": fit.elbo_error,
        "warnings": fit.warnings,
        "choices": [choice._asdict() for choice in fit.choices],
        "data_name": fit.observed.name,
        "channel_dim": problem.observations.channel_dim,
        "guide_families": fit.posterior.sites,
    }
    groups = {
        "observed": fit.observed.to_dataset(name="observed"),
        "mean": fit.mean,
        "history": fit.history,
        "params": pack_arrays(fit.posterior.params),
        "site_means": pack_arrays(fit.site_means),
        "conditioned_sites": pack_arrays(problem.conditioned_sites),
    }
    header["options"], groups["options"] = split_settings(problem.options.to_kwargs())
    header["preprocessing"], groups["preprocessing"] = split_settings(preprocessing)
    if problem.stores_draws:
        groups["draws"] = _stack_draws(fit, fit.sample_sites(fit.num_draws, 0), fit.num_chains)
        groups["ensemble"] = _stack_draws(fit, fit.sample_ensemble_sites())
    if fit.chains is not None:
        groups["chains"] = pack_arrays(fit.chains)
    return Record(header, groups)


def _stack_draws(fit: Fit, draws: Iterable[Sites], chain_count: int = 1) -> xr.Dataset:
    """Return the aligned draws as (chain, draw, ...)."""
    aligned = [drop_derived_sites(fit.problem.align_draw(draw, fit.site_means)) for draw in draws]
    shape = chain_count, len(aligned) // chain_count
    chains = {
        name: np.stack([draw[name] for draw in aligned]).reshape(*shape, *np.shape(first))
        for name, first in aligned[0].items()
    }
    return pack_arrays({"diverging": np.zeros(shape, bool)} | chains)
