"""R-hat and divergences of the chains behind a fit's draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from numpyro.diagnostics import split_gelman_rubin
from scipy import special

from ppfusion.guide import Sites


@dataclass(frozen=True)
class ConvergenceConfig:
    """Limits on R-hat, and on its cost."""

    max_r_hat: float = 1.1
    """It applies to the worst of many entries, which exceeds the usual 1.01 by chance."""
    short_chain_allowance: float = 3.0
    """Divided by the chain length, it is what the worst R-hat of independent draws adds to 1."""
    max_allowance: float = 0.15
    """Keeps the limit low enough to catch a run that is far too short."""
    diagnosed_entry_count: int = 500
    """R-hat and ESS are computed for about this many entries of each variable."""
    min_relative_sd: float = 1e-6
    """An entry that varies by less than this fraction of its mean is constant up to rounding."""


CONFIG = ConvergenceConfig()


def select_varying_entries(samples: xr.DataArray) -> Float[np.ndarray, "chain draw entry"]:
    """Return regularly spaced entries of (chain, draw, ...) `samples`, without constant ones."""
    values = samples.values.reshape(*samples.shape[:2], -1)
    values = values[..., :: max(values.shape[-1] // CONFIG.diagnosed_entry_count, 1)].astype(float)
    varies = values.std((0, 1)) > CONFIG.min_relative_sd * np.abs(values.mean((0, 1)))
    return np.asarray(values[..., varies])


def compute_r_hat(values: Float[np.ndarray, "chain draw entry"]) -> Float[np.ndarray, " entry"]:
    """Return the rank-normalized split R-hat (Vehtari et al. 2021) of each entry."""
    pooled = values.reshape(-1, values.shape[-1])

    def compute_for_ranks(series: np.ndarray) -> np.ndarray:
        ranks = pd.DataFrame(series).rank().to_numpy()  # `scipy.stats` is slow to import.
        scores = special.ndtri((ranks - 3 / 8) / (len(series) + 1 / 4))
        return np.asarray(split_gelman_rubin(scores.reshape(values.shape)))

    deviations = np.abs(pooled - np.median(pooled, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.fmax(compute_for_ranks(pooled), compute_for_ranks(deviations)))


def describe_sampling_problems(samples: xr.Dataset, draws: Sequence[Sites]) -> list[str]:
    """Return a sentence on a high R-hat of `samples`, and one on divergences among `draws`."""
    problems = []
    chain_length = samples.sizes["draw"]
    allowance = min(CONFIG.short_chain_allowance / chain_length, CONFIG.max_allowance)
    r_hats = {
        str(name): float(compute_r_hat(values).max())
        for name, variable in samples.items()
        if chain_length >= 4 and variable.size and (values := select_varying_entries(variable)).size
    }
    failures = {
        name: value for name, value in r_hats.items() if value > CONFIG.max_r_hat + allowance
    }
    if failures:
        listed = ", ".join(f"{value:.2f} for {name}" for name, value in failures.items())
        problems.append(f"The chains have not mixed: R-hat reaches {listed}.")
    if divergence_count := sum(bool(draw.get("diverging", False)) for draw in draws):
        problems.append(f"{divergence_count} of {len(draws)} NUTS transitions diverged.")
    return problems
