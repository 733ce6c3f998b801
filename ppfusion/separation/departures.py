"""The strongest patterns of the residual, which show what `model_error` tolerates."""

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import compute_svd


def compute_departures(
    residual: Float[np.ndarray, "channel pixel"], count: int
) -> tuple[Float[np.ndarray, "channel departure"], Float[np.ndarray, "departure pixel"]]:
    """Return weights whose largest is 1, and patterns whose product with them fits `residual`."""
    values, left, right = compute_svd(residual, count)
    peaks = np.take_along_axis(left, np.abs(left).argmax(1, keepdims=True), 1)
    return (left / peaks).T.astype(np.float32), values[:count, None] * peaks * right
