"""The checks and the advice that are particular to separation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Float

from ppfusion.results.checks import Check
from ppfusion.separation.background import has_floor
from ppfusion.separation.config import SeparationOptions


@dataclass(frozen=True)
class SourceCheckConfig:
    """Thresholds of the checks."""

    min_count_probability: float = 0.1
    """The true count of measured tables has more than this."""
    spike_bin_count: int = 3
    """A cosmic ray hits this many bins at most."""
    spike_energy_fraction: float = 0.9
    """A source with this much of its energy in those bins of one channel is a spike."""
    max_offset_misfit: float = 0.05
    """Sources that reproduce a constant to within this fraction contain an offset."""
    min_bin_count: int = 16
    """On a smaller grid, real sources look like spikes and offsets."""


CONFIG = SourceCheckConfig()


def get_advice(cause: str, options: SeparationOptions, is_constrained: bool) -> str | None:
    """Return the arguments of `separate` that address `cause`, or None if there are none."""
    is_automatic = not isinstance(options.noise, str)
    term = cause.removeprefix("noise_by_").replace("signal", "shot")
    if term in ("outliers", "shot", "channel", "bin"):
        if not is_automatic:
            return 'Try noise="auto", which allows for that.'
        terms = "+".join(sorted({term, *getattr(options.noise, "terms", ())}))
        return f'If that is noise, try noise="{terms}"; otherwise try more sources.'
    if cause not in ("channel_pattern", "grid_pattern"):
        return None
    if is_constrained:
        return "Check the known values, or try more sources."
    suggestions = ["more sources"]
    if options.basis is None or len(options.basis) == 1:
        suggestions.append('baseline="smooth" for a background')
    if not options.model_error:
        suggestions.append("model_error to tolerate it")
    return f"Try {', or '.join(suggestions)}."


def check_count(count: int, history: xr.Dataset, is_scene: bool) -> Iterator[Check]:
    """Check `count` against its probability, which a fit of version 1 or a transform lacks."""
    if "count_probability" not in history:
        return
    tolerances = history["component_tolerance"]
    # A given model_error sets the probabilities, so then the prior's own shares judge it.
    name = "tolerance_share" if tolerances.attrs["has_model_error"] else "count_probability"
    probabilities = history[name].values
    probability = probabilities[count] if count < len(probabilities) else 0.0
    best_count = int(probabilities.argmax())
    if best_count > count:
        # A given count is compared only with its neighbours.
        best_count = max(best_count, tolerances.attrs["best_count"])
    if is_scene and count < best_count:
        # Materials vary, so a scene may have model error even if its residuals are white.
        probability = max(probability, float(history["tolerance_share"][count]))
    passed = probability >= min(CONFIG.min_count_probability, probabilities.max())
    finding = f"A count of {count} has probability {probability:.2f}."
    if count < tolerances.size and tolerances[count] > tolerances.attrs["prior_limit"]:
        passed, best_count = False, max(best_count, tolerances.attrs["best_count"])
        size = float(tolerances[count] / tolerances[0])
        finding = f"The fit leaves out a component {size:.0%} as strong as the strongest."
    advice = (
        f"The data favour {best_count}: leave num_sources, max_sources and model_error unset, or "
        "see the report's plot of the count."
    )
    yield Check("Count", bool(passed), finding, advice)


def check_sources(
    mixing: Float[np.ndarray, "channel source"],
    sources: Float[np.ndarray, "source pixel"],
    may_hold_offset: bool,
) -> Iterator[Check]:
    """Check that no source stands in for a spike, or for an offset."""
    if not len(sources) or sources.shape[1] < CONFIG.min_bin_count:
        return
    energies = np.partition(sources**2, -CONFIG.spike_bin_count, 1)
    fractions = energies[:, -CONFIG.spike_bin_count :].sum(1) / (energies.sum(1) + 1e-30)
    fractions *= (mixing**2).max(0) / ((mixing**2).sum(0) + 1e-30)
    spike_count = int(np.sum(fractions > CONFIG.spike_energy_fraction))
    finding = f"{spike_count} source(s) are one narrow peak in one channel."
    advice = 'Try noise="auto", which sets spikes aside, or mark those cells as NaN.'
    yield Check("Spikes as sources", not spike_count, finding, advice)
    if not may_hold_offset or len(sources) < 2:
        return
    ones = np.ones(sources.shape[1])
    misfit = np.sqrt(np.mean((np.linalg.lstsq(sources.T, ones)[0] @ sources - 1) ** 2))
    has_offset = misfit < CONFIG.max_offset_misfit and has_floor(mixing.mean(0) @ sources)
    finding = f"The sources {'hold a' if has_offset else 'hold no'} flat level beneath their peaks."
    yield Check("Offset as a source", not has_offset, finding, 'Try baseline="auto" or "flat".')
