"""Factorizations with one source fewer or one more. The ELBO decides which to accept."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from ppfusion.inference.factorization import Factors, compute_svd, solve_nonnegative


def propose_deletions(factors: Factors) -> Iterator[Factors]:
    """Yield `factors` with each source merged into the others, in order of increasing error."""
    count = len(factors.mixing)
    candidates = []
    for source in range(count):
        is_other = np.arange(count) != source
        # Either the source's weights or its pixels are regressed on those of the others.
        for side in (0, 1):
            regressed, absorbing = factors[side], factors[1 - side]
            coefficients = solve_nonnegative(regressed[is_other], regressed[source, :, None])
            residual = regressed[source] - coefficients[:, 0] @ regressed[is_other]
            error = (residual @ residual) * (absorbing[source] @ absorbing[source])
            candidates.append((error, source, side, coefficients))
    proposed_sources = set()
    for _, source, side, coefficients in sorted(candidates, key=lambda candidate: candidate[0]):
        if source not in proposed_sources:
            proposed_sources.add(source)
            remaining = [np.delete(factor, source, 0) for factor in factors]
            remaining[1 - side] += coefficients * factors[1 - side][source]
            yield Factors(*remaining)


def propose_additions(
    factors: Factors, residual: Float[np.ndarray, "channel pixel"]
) -> Iterator[Factors]:
    """Yield `factors` with a source from the worst pixel, from a split, and from the residual."""
    singular_values, (left,), (right,) = compute_svd(residual, 1)
    magnitude = singular_values[0]
    mixing, sources = factors

    if len(mixing):
        worst_pixel = np.argmax((residual**2).sum(0))
        weights = np.maximum(sources[:, worst_pixel] @ mixing + residual[:, worst_pixel], 0)
        extended = np.vstack([mixing, weights])
        yield Factors(extended, solve_nonnegative(extended, mixing.T @ sources + residual))

        parent = np.argmax(sources @ np.abs(right) / (np.linalg.norm(sources, axis=1) + 1e-30))
        child = sources[parent] * (right > 0)
        remaining = sources.copy()
        remaining[parent] -= child
        shift = magnitude * left * (child @ right) / (child @ child + 1e-30)
        weights = np.maximum(mixing[parent] + shift, 0)
        yield Factors(np.vstack([mixing, weights]), np.vstack([remaining, child]))

    positive_parts = [
        (magnitude * np.maximum(sign * left, 0), np.maximum(sign * right, 0)) for sign in (1, -1)
    ]
    weights, source = max(
        positive_parts, key=lambda pair: (pair[0] @ pair[0]) * (pair[1] @ pair[1])
    )
    yield Factors(np.vstack([mixing, weights]), np.vstack([sources, source]))


def propose_background(factors: Factors) -> Factors:
    """Return `factors` with the component that all channels share as a source of its own.

    That component fits equally well when spread over other sources, so no residual reveals it.
    """
    prediction = factors.mixing.T @ factors.sources
    background = prediction.min(0)
    mixing = np.maximum(factors.mixing - factors.mixing.min(1, keepdims=True), 0)
    sources = solve_nonnegative(mixing, prediction - background, 50)
    return Factors(np.vstack([mixing, np.ones(len(prediction))]), np.vstack([sources, background]))
