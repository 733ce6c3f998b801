"""Conversion of options, priors and arrays to and from JSON and netCDF groups."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppfusion import priors
from ppfusion.distributions.scalar import ScalarDensity
from ppfusion.joint_priors import JOINT_PRIORS, JointPrior
from ppfusion.noise import NOISE_MODELS, NoiseModel

# The name under which a prior that is not in `priors.NAMED` is saved, as its pieces.
PIECES_PRIOR_NAME = "pieces"
# The name under which a NumPyro distribution is saved, as its class name and arguments.
SCALAR_PRIOR_NAME = "distribution"


def encode_json_value(value: Any) -> Any:
    """Return a JSON form of a value that `json` cannot serialize. Unknown objects become text."""
    if isinstance(value, priors.Prior):
        return _encode_prior(value)
    if isinstance(value, JointPrior):
        return {"prior": value.name, "arguments": asdict(value)}
    if isinstance(value, NoiseModel):
        defaults = asdict(type(value)())
        arguments = {key: item for key, item in asdict(value).items() if item != defaults[key]}
        return {"noise": value.name, "arguments": arguments}
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else str(value)


def _encode_prior(prior: priors.Prior) -> dict[str, Any]:
    if isinstance(prior, priors.ScalarPrior):
        return {"prior": SCALAR_PRIOR_NAME, "arguments": asdict(prior.density)}
    names = [name for name, named in priors.NAMED.items() if type(named) is type(prior)]
    if names:
        return {"prior": names[0], "arguments": asdict(prior)}
    pieces = prior.pieces({})
    arguments = {key: getattr(pieces, key) for key in ("weights", "rates", "precisions")}
    return {"prior": PIECES_PRIOR_NAME, "arguments": arguments | {"mirrored": pieces.signed}}


def decode_json_value(value: Any) -> Any:
    """Invert `encode_json_value`. Lists become tuples."""
    if isinstance(value, list):
        return tuple(map(decode_json_value, value))
    if not isinstance(value, dict) or value.keys() not in (
        {"prior", "arguments"},
        {"noise", "arguments"},
    ):
        return value
    arguments = {key: decode_json_value(item) for key, item in value["arguments"].items()}
    if "noise" in value:
        return NOISE_MODELS[value["noise"]](**arguments)
    if value["prior"] == SCALAR_PRIOR_NAME:
        return priors.ScalarPrior(ScalarDensity(**arguments))
    if value["prior"] in JOINT_PRIORS:
        return JOINT_PRIORS[value["prior"]](**arguments)
    if value["prior"] == PIECES_PRIOR_NAME:
        return priors.Fixed(**arguments)
    return replace(priors.NAMED[value["prior"]], **arguments)


def pack_arrays(arrays: Mapping[str, Any]) -> xr.Dataset:
    """Return arrays as a group, each with dimensions of its own."""
    return xr.Dataset(
        {
            name: ([f"{name}_{axis}" for axis in range(np.ndim(array))], np.asarray(array))
            for name, array in arrays.items()
        }
    )


def unpack_arrays(group: xr.Dataset) -> dict[str, np.ndarray]:
    """Invert `pack_arrays`."""
    return {str(name): array.values for name, array in group.items()}


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], xr.Dataset]:
    """Return the settings that go into the JSON header, and a group of those that are arrays."""
    arrays = {
        key: value for key, value in settings.items() if isinstance(value, np.ndarray | jax.Array)
    }
    return {key: value for key, value in settings.items() if key not in arrays}, pack_arrays(arrays)


def join_settings(header_settings: Mapping[str, Any], group: xr.Dataset) -> dict[str, Any]:
    """Invert `split_settings`."""
    decoded = {key: decode_json_value(value) for key, value in header_settings.items()}
    return decoded | unpack_arrays(group)


def get_file_keys(dataclass_type: type) -> dict[str, str]:
    """Return the field name for each file key of a dataclass of `stored_as` fields."""
    return {field.metadata["file_key"]: field.name for field in fields(dataclass_type)}
