"""Initial sources of new pixels, given the mixing weights."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import eliminate_backward, solve_nonnegative


@dataclass(frozen=True)
class ExtensionConfig:
    """Settings of the least-squares estimates."""

    sweep_count: int = 10
    """Sweeps of non-negative least squares. Together they cost less than one of the ensemble."""
    min_score: float = 1.0
    """Fixing a source at zero lowers the expected error if it is below one standard error."""
    variance_inflation_limits: tuple[float, float] = (3.0, 1e5)
    """Less collinear sources converge in a few sweeps. More collinear ones exceed float32."""
    max_elimination_count: int = 24
    """The cost of backward elimination grows with the cube of the number of sources."""


CONFIG = ExtensionConfig()


def estimate_sources(
    basis: Float[np.ndarray, "axis source"],
    targets: Float[np.ndarray, "block axis pixel"],
    is_signed: bool,
) -> list[Float[np.ndarray, "source pixel"]]:
    """Return each block's sources, for `targets` = `basis` @ sources plus noise of variance 1.

    Coordinate ascent needs dozens of sweeps to find which of several collinear sources are absent
    from a pixel, so that is decided here, with the correlations of their errors.
    """
    dtype = targets.dtype
    if is_signed:
        return list(np.linalg.pinv(basis, rtol=1e-3).astype(dtype) @ targets)
    axis_count, count = basis.shape
    if count <= min(axis_count, CONFIG.max_elimination_count) and np.diag(basis).all():
        inverse = np.linalg.inv(basis)
        covariance = inverse @ inverse.T
        inflation = np.max(np.diag(covariance) * np.sum(basis**2, 0))
        min_inflation, max_inflation = CONFIG.variance_inflation_limits
        if min_inflation < inflation < max_inflation:
            return [
                eliminate_backward(estimates, covariance.astype(dtype), CONFIG.min_score)
                for estimates in inverse.astype(dtype) @ targets
            ]
    return [
        solve_nonnegative(basis.T.astype(dtype), block, CONFIG.sweep_count) for block in targets
    ]
