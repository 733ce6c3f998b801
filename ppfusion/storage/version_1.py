"""Migration from format version 1, which named Python classes and their dictionary keys."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.storage.full_grid import open_lazily
from ppfusion.storage.record import Record
from ppfusion.storage.values import PIECES_PRIOR_NAME, pack_arrays, unpack_arrays

# Holds the unlabelled values of a chunked result.
LAZY_GROUP = "large"
CONDITIONED_PREFIX = "held."
MODEL_NAMES = {
    "SeparationTask": "separation",
    "DeconvolutionTask": "deconvolution",
    "FusionTask": "fusion",
    "CustomTask": "custom",
}
PRIOR_NAMES = {
    "LaplaceMixture": "sparse",
    "NormalMixture": "spike_and_slab",
    "HalfLaplace": "half_laplace",
    "Laplace": "laplace",
    "HalfNormal": "half_normal",
    "Normal": "normal",
    "Fixed": PIECES_PRIOR_NAME,
}
# For each model, the keys of `context` that `preprocessing` has under another name.
PREPROCESSING_KEYS = {
    "separation": {"gains": "mixing_gains"},
    "deconvolution": {
        "colour": "colour_axis",
        "dead": "dead_lines",
        "noise": "noise_model",
        "known_noise": "known_noise_sd",
        "offset": "offsets",
        "photo": "differenced",
        "kernels": "known_kernels",
    },
    "fusion": {
        "colour": "colour_axis",
        "rate": "sample_rate",
        "live": "active_channels",
        "rows": "sensor_indices",
        "sizes": "channel_shapes",
        "grid": "grid_shape",
        "matrices": "placement_matrices",
        "offsets": "placement_offsets",
        "centres": "channel_offsets",
        "spreads": "channel_scales",
        "clips": "clip_levels",
        "limits": "censoring_limits",
        "middle": "middle_reading",
        "cells": "cell_indices",
        "log_unit": "log_radiance_unit",
    },
    "custom": {"name": "program_name", "inputs": "input_sites", "sites": "reported_sites"},
}


def migrate_version_1(record: Record, path: Path) -> Record:
    """Return the version 2 record for the version 1 `record` that was read from `path`."""
    old_header, model = record.header, MODEL_NAMES[record.header["task"]]
    groups = {name: _migrate_attributes(group) for name, group in record.groups.items()}

    def rename_keys(context: dict[str, Any]) -> dict[str, Any]:
        return {PREPROCESSING_KEYS[model].get(key, key): value for key, value in context.items()}

    header = {
        "model": model,
        **{key: old_header[key] for key in ("method", "converged", "elbo_error", "warnings")},
        "choices": [],
        "data_name": old_header["name"],
        "channel_dim": old_header["channel_dim"],
        "guide_families": old_header["sites"],
        "options": {key: _migrate_option(value) for key, value in old_header["options"].items()},
        "preprocessing": rename_keys(old_header["context"]),
    }
    arrays = unpack_arrays(groups.pop("context"))
    conditioned_keys = [key for key in arrays if key.startswith(CONDITIONED_PREFIX)]
    groups["conditioned_sites"] = pack_arrays(
        {key.removeprefix(CONDITIONED_PREFIX): arrays.pop(key) for key in conditioned_keys}
    )
    groups["preprocessing"] = pack_arrays(rename_keys(arrays))
    if model == "deconvolution":
        groups["site_means"] = _raise_background(groups["site_means"], groups["mean"], header)
    labels = groups.pop("large_labels", None)
    return Record(header, groups, None if labels is None else _open_full_grid(labels, path))


def _raise_background(
    site_means: xr.Dataset, mean: xr.Dataset, header: dict[str, Any]
) -> xr.Dataset:
    """Version 1 restored its image on a background that was raised towards 0 by up to the noise."""
    sites = unpack_arrays(site_means)
    if "background" in sites:
        noise_sd = np.median(mean["noise_sd"].values) / header["preprocessing"]["scale"]
        sites["background"] = sites["background"] + np.clip(
            -sites["background"], 0, float(noise_sd)
        )
    return pack_arrays(sites)


def _migrate_attributes(group: xr.Dataset) -> xr.Dataset:
    """Return `group` with each variable's one JSON attribute expanded."""
    group = group.copy()
    for variable in group.variables.values():
        variable.attrs = json.loads(variable.attrs.get("json", "{}"))
    return group


def _migrate_option(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"prior", "fields"}:
        return {"prior": PRIOR_NAMES[value["prior"]], "arguments": value["fields"]}
    return value


def _open_full_grid(labels: xr.Dataset, path: Path) -> xr.DataArray:
    ((name, placeholder),) = labels.items()
    attributes = dict(placeholder.attrs)
    values = open_lazily(path, f"{LAZY_GROUP}/values")
    return xr.DataArray(values, labels.coords, attributes.pop("dims"), name, attributes)
