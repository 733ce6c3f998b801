"""`Check`, and the advice for each cause of a failed one."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Check(NamedTuple):
    """The result of one diagnostic."""

    name: str
    passed: bool
    finding: str
    advice: str
    """What to try if the check failed."""

    @property
    def message(self) -> str:
        """The text of the warning for a failure."""
        return f"Failed check ({self.name.lower()}): {self.finding} {self.advice}"


DEFAULT_ADVICE: Mapping[str, str] = MappingProxyType(
    {
        "outliers": "Mark bad cells as NaN, or give the likelihood heavier tails.",
        "frequent_outliers": "So many are a misfit and not chance. Look at where they lie.",
        "noise_level": "Check the known noise and its units, or let the level be learned.",
        "noise_by_channel": "Give each channel a noise level of its own.",
        "noise_by_bin": "Give each bin a noise level of its own.",
        "noise_by_signal": "Let the noise grow with the signal.",
        "channel_pattern": "The program lacks a term that the channels share.",
        "grid_pattern": "The program lacks a smooth term, or the noise is correlated.",
    }
)
"""By cause, for any program. `Problem.get_advice` replaces it with a model's own arguments."""
