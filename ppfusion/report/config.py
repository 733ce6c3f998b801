"""Sizes and limits of the report, which keep it quick to draw and small enough to send."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportConfig:
    """Each limit applies to the figures alone. The fit keeps all its results."""

    figure_width: float = 9.0
    """In inches. At `dpi` it fills the page's column."""
    dpi: int = 110
    label_padding: float = 0.08
    """In inches. It covers a tick, or the gap between a label and the tick labels."""
    line_height: float = 0.23
    """In inches. It holds a title, an axis label or an exponent, with its gap."""
    cell_padding: float = 0.04
    """In inches. It keeps the labels of neighbouring axes apart."""
    max_image_side: int = 700
    """Images are subsampled to about this many pixels, the most that a panel can show."""
    max_curve_points: int = 4000
    """A curve of twice as many points is drawn as the envelope of its blocks."""
    max_interval_cells: int = 200_000
    """Larger data get no interval bands, whose draws would take longer than the report."""
    max_histogram_cells: int = 4_000_000
    """Enough residuals to show the tails of their distribution."""
    max_gallery_count: int = 64
    """More sources or kernels would be too small to read."""
    max_material_count: int = 12
    """Each material takes two axes."""
    max_sensor_count: int = 16
    """Each sensor's data are drawn in full."""
    max_example_count: int = 4
    """The number of rows shown of a secondary result, such as the baselines."""
    max_legend_count: int = 8
    """More lines cannot be told apart by colour."""
    max_bar_channel_count: int = 40
    """The mixing weights of more channels are drawn as curves."""
    audio_seconds: int = 15
    """A clip of this length adds about 2 MB to the page."""
    max_audio_channel_count: int = 4
    """The number of sensors that get a clip, besides the fused signal."""


CONFIG = ReportConfig()
