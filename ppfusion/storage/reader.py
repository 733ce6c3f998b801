"""From a netCDF file of any format version to a `Fit`."""

import json
from pathlib import Path

import h5py
import xarray as xr

from ppfusion.choices import Choice
from ppfusion.guide import Posterior
from ppfusion.preprocessing.observations import Observations
from ppfusion.results.chunked_fit import ChunkedFit
from ppfusion.results.families import FAMILIES
from ppfusion.results.fit import Fit
from ppfusion.storage.full_grid import open_lazy_group
from ppfusion.storage.labels import decode_group
from ppfusion.storage.record import FORMAT_VERSION, FULL_GRID_GROUP, FULL_GRID_SD_GROUP, Record
from ppfusion.storage.values import decode_json_value, get_file_keys, join_settings, unpack_arrays
from ppfusion.storage.version_1 import LAZY_GROUP, migrate_version_1


def load(path: str | Path) -> Fit:
    """Read a fit that `Fit.save` wrote, in this or an earlier version. No code is run.

    Args:
        path: The netCDF file.

    Returns:
        The fit. The full-grid result of chunked data stays lazy.

    Raises:
        ValueError: The file is unreadable, damaged, not a saved fit, or of a later format.
    """
    try:
        return _build_fit(_read_record(Path(path)))
    except (OSError, KeyError, TypeError, RuntimeError, ValueError) as error:
        cause = f"it is damaged ({error!r})" if isinstance(error, KeyError | TypeError) else error
        raise ValueError(f"Cannot read {path} as a saved fit: {cause}") from error


def _read_record(path: Path) -> Record:
    with h5py.File(path) as file:
        version = file.attrs.get("ppfusion_format")
    if version is None:
        raise ValueError("it has no attribute ppfusion_format.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, and this ppfusion reads versions up to "
            f"{FORMAT_VERSION}. Upgrade ppfusion."
        )
    with xr.open_datatree(path, engine="h5netcdf", phony_dims="sort") as tree:
        groups = {name: decode_group(node.to_dataset()) for name, node in tree.children.items()}
        full_grid, full_grid_sd = (
            open_lazy_group(groups.pop(name), path, name) if name in groups else None
            for name in (FULL_GRID_GROUP, FULL_GRID_SD_GROUP)
        )
        loaded = {name: group.load() for name, group in groups.items() if name != LAZY_GROUP}
        record = Record(json.loads(tree.attrs["header"]), loaded, full_grid, full_grid_sd)
    return migrate_version_1(record, path) if version == 1 else record


def _build_fit(record: Record) -> Fit:
    header, groups = record.header, record.groups
    family = FAMILIES[header["model"]]
    field_names = get_file_keys(family.preprocessing_type)
    preprocessing = join_settings(header["preprocessing"], groups["preprocessing"])
    observed = groups["observed"]["observed"].rename(header["data_name"])
    problem = family.problem_type(
        Observations(observed, header["channel_dim"]),
        family.options_type.from_kwargs(join_settings(header["options"], groups["options"])),
        family.preprocessing_type(**{field_names[k]: v for k, v in preprocessing.items()}),
        unpack_arrays(groups["conditioned_sites"]),
    )
    saved_draws = None
    if "draws" in groups:
        saved_draws = unpack_arrays(groups["draws"]), unpack_arrays(groups["ensemble"])
    fit = Fit(
        problem,
        Posterior(decode_json_value(header["guide_families"]), unpack_arrays(groups["params"])),
        unpack_arrays(groups["site_means"]),
        groups["history"],
        method=header["method"],
        converged=header["converged"],
        known_elbo_error=header["elbo_error"],
        warnings=tuple(header["warnings"]),
        chains=unpack_arrays(groups["chains"]) if "chains" in groups else None,
        saved_draws=saved_draws,
        choices=tuple(Choice(**choice) for choice in header["choices"]),
        saved_mean=groups["mean"],
    )
    if record.full_grid is None:
        return fit
    return ChunkedFit.from_part(
        fit, full_grid=record.full_grid, full_grid_sd=record.full_grid_sd, saves_sd=True
    )
