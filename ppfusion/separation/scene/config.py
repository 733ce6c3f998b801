"""The tuned values of the unmixing of scenes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SceneConfig:
    """Settings of the marginal likelihood of a scene, and of its maximization."""

    extra_dimension_count: int = 2
    """Principal components beyond the materials' own. More let variability outweigh the faces."""
    segment_count: int = 4
    """Gaussians along an edge of the simplex, enough for the variability to change along it."""
    max_variability_ratio: float = 3.0
    """A material varies at most this many times as much as the scene does outside the simplex.
    Without a limit, the mixtures along an edge can pass for the variability of one end."""
    cluster_restarts: int = 2
    """Runs of k-means for each start. The starts differ anyway."""
    dark_fraction: float = 0.02
    """A pixel below this fraction of the median brightness is noise or a border, and is not fit."""
    min_noise_fraction: float = 1e-3
    """Noise-free scenes get this much noise, relative to their spread, for a finite optimum."""
    closure_noise_ratio: float = 2.0
    """Constant brightness is proposed if the pixels lie within this many noise SDs of a plane."""
    constant_brightness_sd: float = 0.01
    """The spread of the log brightness that the program calls constant."""
    search_pixel_count: int = 2048
    """Enough to rank the starts, and to hold 100 pixels of a material that covers 5%."""
    final_pixel_count: int = 6144
    """More pixels move the spectra by less than their variability does."""
    search_iterations: int = 40
    """Starts in different basins are ranked correctly after this many steps of L-BFGS."""
    finalist_count: int = 2
    """The best starts continue, since the ranking is still close for scenes without pure pixels."""
    final_iterations: int = 120
    """The spectra then move by less than 0.002 radians."""
    cluster_multiples: tuple[int, ...] = (2, 5)
    """Starts are corners among K + 1 cluster centres, and among these multiples of K."""
    hull_cluster_multiple: int = 12
    """The minimum-volume start encloses this multiple of K centres, whose noise is averaged."""
    hull_penalty: float = 30.0
    """Its cost for a negative fraction, which lets centres lie a few percent outside."""
    max_pixel_count: int = 32_768
    """The principal axes of this many pixels show a material that is barely above the noise."""
    min_present_fraction: float = 0.01
    """The guide puts each pixel on one face: that of the materials above this mean fraction."""
    bound_draw_count: int = 16
    """Draws for the terms of the ELBO that have no closed form."""
    block_size: int = 4096
    """Pixels whose posterior is computed at once, which bounds the memory."""
