"""The result of any inference method, before it is labelled and converted to the data's units."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppfusion.guide import Posterior
from ppfusion.inference.coordinate_ascent import OptimizationResult


class Solution(NamedTuple):
    """A fitted posterior and its ELBO, for the standardised data."""

    posterior: Posterior
    means: dict[str, np.ndarray]
    """The posterior mean of each site of the program."""
    terms: dict[str, float]
    """The ELBO, term by term."""
    trace: Float[np.ndarray, " sweep"]
    """The ELBO after each sweep."""
    converged: bool
    source_kl: Float[np.ndarray, " source"]
    """The KL divergence of each source from its prior. It is empty if the method gives none."""
    error: float = 0.0
    """The ELBO's Monte Carlo standard error."""

    @classmethod
    def from_result(
        cls,
        result: OptimizationResult,
        posterior: Posterior,
        means: dict[str, np.ndarray],
        source_kl: np.ndarray,
    ) -> Solution:
        """Return a solution with the ELBO terms, trace and convergence flag of `result`."""
        terms = {name: float(value) for name, value in result.last_sweep.terms.items()}
        return cls(posterior, means, terms, result.trace, result.converged, source_kl)

    def replace_terms(
        self, posterior: Posterior, means: dict[str, np.ndarray], terms: dict[str, Any]
    ) -> Solution:
        """Return a copy with these fields, and the trace shifted to end on the new ELBO."""
        terms = {name: float(value) for name, value in terms.items()}
        trace = self.trace + sum(terms.values()) - sum(self.terms.values())
        return self._replace(posterior=posterior, means=means, terms=terms, trace=trace)
