"""Removal of the scale that two factors of a product can exchange without changing the data."""

import numpy as np
from jaxtyping import Bool, Float

from ppfusion.guide import Sites


def compute_relative_scale(
    values: Float[np.ndarray, "row *rest"], reference: Float[np.ndarray, "row *rest"]
) -> Float[np.ndarray, " row"]:
    """Return the least-squares multiple of each row of `reference` that `values` holds."""
    row_size = int(np.prod(reference.shape[1:]))
    values, reference = (rows.reshape(len(rows), row_size) for rows in (values, reference))
    overlap, energy = (np.einsum("kp,kp->k", rows, reference) for rows in (values, reference))
    return np.asarray(overlap / (energy + 1e-30))


def transfer_source_scale(sites: Sites, scale: Float[np.ndarray, " source"]) -> Sites:
    """Return `sites` with each source divided by `scale`, and its mixing weights multiplied."""
    return sites | {"sources": (sites["sources"].T / scale).T, "mixing": sites["mixing"] * scale}


def align_source_scales(
    draw: Sites, reference: Sites, is_free: Bool[np.ndarray, " source"] | bool = True
) -> Sites:
    """Return `draw` with each source whose scale `is_free` at the scale of `reference`."""
    scale = compute_relative_scale(draw["sources"], reference["sources"])
    return transfer_source_scale(draw, np.where((scale > 0) & is_free, scale, 1))
