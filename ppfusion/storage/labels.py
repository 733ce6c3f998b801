"""Names and attributes that xarray allows but netCDF refuses or reinterprets."""

import json
import re
from collections.abc import Callable, Hashable
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import xarray as xr

from ppfusion.storage.values import encode_json_value

# Holds the attributes that cannot be ordinary netCDF attributes.
JSON_ATTRIBUTE = "ppfusion_attributes"
# Readers decode a variable by these attributes, which would change its values.
CF_ENCODING_ATTRIBUTES = frozenset(
    {
        *("add_offset", "bounds", "calendar", "coordinates", "dtype", "grid_mapping"),
        *("missing_value", "scale_factor", "valid_max", "valid_min", "valid_range"),
    }
)


def _is_ordinary_attribute(key: Hashable, value: Any) -> bool:
    # HDF5 reserves upper-case names, and netCDF those with a leading underscore.
    if not re.fullmatch(r"[a-z][a-z0-9_]*", str(key)) or key in CF_ENCODING_ATTRIBUTES:
        return False
    if isinstance(value, str):
        return value != "" and value.isprintable() and not (key == "units" and "since" in value)
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**63)


def encode_attributes(attributes: dict[Any, Any]) -> dict[str, Any]:
    """Return netCDF attributes: text and numbers as they are, and the rest in `JSON_ATTRIBUTE`."""
    encoded = {k: value for k, value in attributes.items() if _is_ordinary_attribute(k, value)}
    if rest := {str(k): value for k, value in attributes.items() if k not in encoded}:
        encoded[JSON_ATTRIBUTE] = json.dumps(rest, default=encode_json_value)
    return encoded


def _decode_attributes(attributes: dict[Any, Any]) -> dict[str, Any]:
    decoded = {k: v.item() if isinstance(v, np.generic) else v for k, v in attributes.items()}
    rest: dict[str, Any] = json.loads(decoded.pop(JSON_ATTRIBUTE, "{}"))
    return decoded | rest


def encode_name(name: Hashable) -> str:
    """Return `name` with "%", "/" and white space percent-encoded."""
    return re.sub(r"[%/\s\x00]", lambda match: quote(match[0], safe=""), str(name))


def _rename_all(group: xr.Dataset, rename: Callable[[str], str]) -> xr.Dataset:
    new_names = {name: rename(str(name)) for name in (*group.dims, *group.variables)}
    return group.rename({old: new for old, new in new_names.items() if old != new})


def encode_group(group: xr.Dataset) -> xr.Dataset:
    """Return a copy of `group` that netCDF can hold."""
    stacked_dims = [dim for dim, index in group.indexes.items() if index.nlevels > 1]
    group = group.reset_index([dim for dim in stacked_dims if dim in group.dims]).drop_encoding()
    for name in list(group.variables):
        attributes = group[name].attrs
        if group[name].dtype == object:
            group[name] = group[name].astype(str)
        elif group[name].dtype == np.float16:
            group[name] = group[name].astype(np.float32)
        group[name].attrs = encode_attributes(attributes)
        if group[name].dtype.kind in "iuf" and group[name].size > 1:
            group[name].encoding = {"fletcher32": True}  # a damaged array then fails to load
    group.attrs = encode_attributes(group.attrs)
    return _rename_all(group, encode_name)


def decode_group(group: xr.Dataset) -> xr.Dataset:
    """Invert `encode_group`."""
    group = _rename_all(group, unquote).drop_encoding()
    for variable in group.variables.values():
        variable.attrs = _decode_attributes(variable.attrs)
    group.attrs = _decode_attributes(group.attrs)
    return group
