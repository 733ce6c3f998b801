"""The parts of a report, and the interface through which a model family supplies them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.figure import Figure

from ppfusion.results.fit import Fit


class Panel(NamedTuple):
    """One figure with its heading."""

    title: str
    caption: str
    figure: Figure


class AudioClip(NamedTuple):
    """One audio player with its heading."""

    title: str
    wav: bytes


@dataclass(frozen=True)
class FamilyReport:
    """The sections that are particular to one model family."""

    create_panels: Callable[[Fit], Iterable[Panel]]
    create_audio_clips: Callable[[Fit], Iterable[AudioClip]] | None = None
