"""The data and the parameters of a scene's fit, and their prediction in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene import periodic
from ppfusion.deconvolution.scene.config import FIELD_CONFIG
from ppfusion.deconvolution.scene_statistics import Frames
from ppfusion.models import scene as terms
from ppfusion.operators import ConvolutionGrid

KNOWN = "known"
"""The form of kernels that are not fitted."""


def select_background_degree(space: tuple[int, ...]) -> int:
    """Return the degree of the background. A stack's few planes could not constrain a quadratic."""
    return 2 if len(space) < 3 else 1


@dataclass(frozen=True)
class SceneData:
    """Frames of unit scale, and the precision of each cell as a solver takes it to be."""

    y: Frames
    """NaN where missing."""
    clipped: Bool[np.ndarray, "channel plane *space"]
    weight: Frames
    """0 where missing, and small or 0 at outliers."""
    noise_sd: Frames
    """The noise of a cell that is not an outlier."""
    zero_border: bool = False
    masks_spikes: bool = True
    """False if the kernel is so sharp that a point could pass for a spike."""
    has_background: bool = True
    """False in a tile, from which the whole frame's background has been subtracted."""
    frame_cell_count: int = 0
    """In a tile, the size of the whole frame, over which a new point's position is searched."""
    pooling_width: float = FIELD_CONFIG.pooling_width
    """The width of the window in which a field's covariance is stationary."""

    @property
    def space(self) -> tuple[int, ...]:
        return self.y.shape[2:]

    @cached_property
    def basis(self) -> Float[np.ndarray, "term *space"]:
        """The background's basis functions."""
        if not self.has_background:
            return np.zeros((0, *self.space), np.float32)
        return terms.create_polynomial_basis(self.space, select_background_degree(self.space))

    def compute_residual(self, prediction: Frames) -> Frames:
        """Return y - prediction, with 0 at missing cells and at satisfied lower bounds."""
        residual = np.nan_to_num(self.y - prediction)
        residual = np.where(self.clipped & (residual < 0), 0, residual)
        return np.asarray(residual)

    def compute_misfit(self, prediction: Frames) -> float:
        """Return the negative log likelihood, up to a constant of `weight`."""
        return float(np.sum(self.weight * self.compute_residual(prediction) ** 2, dtype=float)) / 2

    def subtract_frames(self, frames: Frames | float) -> SceneData:
        """Return the data without a known contribution."""
        return replace(self, y=self.y - frames)


class Points(NamedTuple):
    """Positions are in pixels of the frame."""

    flux: Float[np.ndarray, "point plane"]
    position: Float[np.ndarray, "point axis"]

    @classmethod
    def create_empty(cls, plane_count: int, axis_count: int) -> Points:
        return cls(np.zeros((0, plane_count)), np.zeros((0, axis_count)))

    def select_points(self, index: np.ndarray | list[int]) -> Points:
        return Points(self.flux[index], self.position[index])

    def join_points(self, other: Points) -> Points:
        return Points(*(np.concatenate(pair) for pair in zip(self, other)))


class Field(NamedTuple):
    """A smooth field is the square of `root`."""

    root: Float[np.ndarray, "source plane *period"]
    precisions: Float[np.ndarray, "source term"]

    @property
    def period(self) -> tuple[int, ...]:
        return self.root.shape[2:]


@dataclass(frozen=True)
class SceneState:
    """The mode of the posterior."""

    grid: ConvolutionGrid
    kernel_form: str
    """`KNOWN`, or one of `models.scene.KERNEL_FORMS`."""
    kernel_parameters: np.ndarray
    """The taps of known and free kernels, which sum to 1, or the shapes of parametric ones."""
    mixing: Float[np.ndarray, "channel source"]
    background: Float[np.ndarray, "channel plane term"]
    points: Points
    field: Field | None = None
    learns_mixing: bool = True
    point_complexity: float = 0.0
    """The nats that the points, and a kernel fitted to them, cost the log evidence."""
    field_complexity: float = 0.0
    """The same for the field."""

    @cached_property
    def kernels(self) -> Kernels:
        if self.kernel_form in (KNOWN, "free"):
            return self.kernel_parameters
        form, taps = self.kernel_form, self.grid.taps
        return np.asarray(terms.build_parametric_kernels(form, self.kernel_parameters, taps))

    def fix_instrument(self) -> SceneState:
        """Return the state with its kernels and mixing weights known."""
        return replace(self, kernel_form=KNOWN, kernel_parameters=self.kernels, learns_mixing=False)

    @property
    def frame_origin(self) -> list[int]:
        """The index at which a circular convolution holds the frame."""
        return [width - 1 for width in self.grid.taps]

    @property
    def interior_origin(self) -> list[int]:
        """The index of the scene's cell under the frame's first cell."""
        return [before for before, _ in self.grid.margins]

    def blur_periodic(self, values: Float[np.ndarray, "source plane *period"]) -> Frames:
        mixed = np.tensordot(self.mixing[:, : len(values)].astype(values.dtype), values, 1)
        blurred = periodic.convolve_values(mixed, self.kernels)
        return periodic.unfold_values(blurred, self.frame_origin, self.grid.grid)

    def blur_scene(self, scene: Float[np.ndarray, "source plane *scene"]) -> Frames:
        grid = self.grid
        return self.blur_periodic(grid.embed_values(scene, grid.get_corner_index(grid.scene)))

    def _blur_points(self, zero_border: bool) -> Frames:
        if not len(self.points.flux):
            return np.zeros((*self.background.shape[:2], *self.grid.grid), np.float32)
        scene = render_points(self.points, self.grid, zero_border)
        return self.blur_scene(scene[None].astype(np.float32))

    def predict_points(self, data: SceneData) -> Frames:
        return self._blur_points(data.zero_border)

    def create_support(self, zero_border: bool) -> Float[np.ndarray, "*period"]:
        """Return 1 where the field is part of the scene, and 0 elsewhere."""
        assert self.field is not None
        if not zero_border:
            return np.ones(self.field.period, np.float32)
        ones = np.ones(self.grid.grid, np.float32)
        return periodic.fold_values(ones, self.interior_origin, self.field.period)

    def render_field(self, zero_border: bool) -> Float[np.ndarray, "source plane *scene"]:
        shape = self.grid.scene
        if self.field is None:
            return np.zeros((self.mixing.shape[1], self.background.shape[1], *shape), np.float32)
        squares = self.create_support(zero_border) * self.field.root**2
        return periodic.unfold_values(squares, [0] * len(shape), shape)

    def _blur_field(self, zero_border: bool) -> Frames | float:
        if self.field is None:
            return 0.0
        return self.blur_periodic(self.create_support(zero_border) * self.field.root**2)

    def predict_field(self, data: SceneData) -> Frames | float:
        return self._blur_field(data.zero_border)

    def predict_light(self, zero_border: bool) -> Frames:
        """Return the prediction without the background."""
        return np.asarray(self._blur_points(zero_border) + self._blur_field(zero_border))

    def predict_background(self, data: SceneData) -> Frames:
        return np.tensordot(self.background.astype(np.float32), data.basis, 1)

    def predict(self, data: SceneData) -> Frames:
        return np.asarray(self.predict_light(data.zero_border) + self.predict_background(data))

    def compute_log_evidence(self, data: SceneData) -> float:
        """Return the Laplace estimate, up to a constant that depends only on `data`."""
        misfit = data.compute_misfit(self.predict(data))
        return -misfit - self.point_complexity - self.field_complexity


def compute_outer_product(
    factors: list[np.ndarray], operation: Callable[..., np.ndarray] = np.multiply
) -> np.ndarray:
    """Combine one (point, size) array for each axis into (point, product of the sizes)."""

    def combine_axes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        size = first.shape[1] * second.shape[1]
        return operation(first[:, :, None], second[:, None]).reshape(len(first), size)

    return reduce(combine_axes, factors)


def flatten_indices(
    indices: list[Int[np.ndarray, "point size"]], shape: tuple[int, ...]
) -> Int[np.ndarray, "point cell"]:
    """Return the flat indices of the boxes that `indices` span, clipped to `shape`."""
    strides = np.cumprod((1, *shape[:0:-1]))[::-1]
    offsets = [index.clip(0, size - 1) * step for index, size, step in zip(indices, shape, strides)]
    return compute_outer_product(offsets, np.add)


def find_neighbours(position: Float[np.ndarray, " point"]) -> Int[np.ndarray, "point offset"]:
    """Return the pixels along one axis over which each point is interpolated."""
    radius = terms.INTERPOLATION_RADIUS
    pixels = np.floor(position).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    return np.asarray(pixels)


def find_supported(
    pixels: np.ndarray, grid: ConvolutionGrid, axis: int, zero_border: bool
) -> np.ndarray:
    """Return which of the frame's coordinates `pixels` along `axis` belong to the scene."""
    before, after = (0, 0) if zero_border else grid.margins[axis]
    return (pixels >= -before) & (pixels < grid.grid[axis] + after)


def render_points(
    points: Points,
    grid: ConvolutionGrid,
    zero_border: bool,
    interpolate: Callable[[np.ndarray], np.ndarray] = terms.compute_interpolation_weights,
) -> Float[np.ndarray, "plane *scene"]:
    """Return the image of `models.scene.sample_points`, in time proportional to the points."""
    indices, weights = [], []
    for axis, position in enumerate(points.position.T):
        pixels = find_neighbours(position)
        is_supported = find_supported(pixels, grid, axis, zero_border)
        indices.append(pixels + grid.margins[axis][0])
        weights.append(interpolate(pixels - position[:, None]) * is_supported)
    cells, stamps = flatten_indices(indices, grid.scene).ravel(), compute_outer_product(weights)
    size = int(np.prod(grid.scene))
    planes = [np.bincount(cells, (stamps * flux[:, None]).ravel(), size) for flux in points.flux.T]
    return np.reshape(planes, (-1, *grid.scene)).astype(float, copy=False)
