"""`DeconvolutionProblem`: maps blurred frames to the program's data, and its sites to results."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from scipy import ndimage

from ppfusion import models, priors
from ppfusion.deconvolution import checks, encoding, final_image, outputs, sampling
from ppfusion.deconvolution.config import (
    FINAL_IMAGE_CONFIG,
    SCENE_CONFIG,
    DeconvolutionOptions,
    DeconvolutionPreprocessing,
)
from ppfusion.deconvolution.kernels import Kernels
from ppfusion.deconvolution.scene import restoration, tiles
from ppfusion.deconvolution.scene.sites import convert_to_state
from ppfusion.deconvolution.scene.state import Points, SceneState, render_points
from ppfusion.deconvolution.scene_statistics import Frames, compute_differences
from ppfusion.distributions import Pieces
from ppfusion.guide import Posterior, Sites
from ppfusion.inference.forward import compute_prediction
from ppfusion.models.scene import build_parametric_kernels, create_polynomial_basis
from ppfusion.noise import NOISE_MODELS, KnownNoise, NoiseModel, create_noise_model
from ppfusion.operators import ConvolutionGrid
from ppfusion.preprocessing.statistics import estimate_noise_sd
from ppfusion.preprocessing.subsampling import get_window_index
from ppfusion.results.checks import Check
from ppfusion.results.problem import Problem, Variables


class Instrument(NamedTuple):
    """The map from sources to frames of unit scale."""

    kernels: Kernels
    """Each sums to 1, and `mixing` holds its gain."""
    mixing: Float[np.ndarray, "channel source"]
    background: Float[np.ndarray, "channel plane"]


@dataclass(frozen=True)
class DeconvolutionProblem(Problem[DeconvolutionOptions, DeconvolutionPreprocessing]):
    """The program is fitted to a window of the frames or, for photographs, to its differences."""

    fixed_noise_sd: float | None = None
    """Replaces `window_noise_sd`, so that all blocks of chunked data share one level."""

    family_name = "deconvolution"
    title = "Deconvolution"
    max_draw_count = 52
    has_independent_draws = True
    noise_check_axes = ("channel",)

    # The program and its input.

    @property
    def program(self) -> Callable[..., None]:
        return models.deconvolution

    @property
    def has_scene_prior(self) -> bool:
        """Whether the sources are points and smooth fields, and not independent pixels."""
        return self.options.prior is None

    @property
    def has_fast_elbo(self) -> bool:
        return self.has_scene_prior or super().has_fast_elbo

    @property
    def has_closed_form_elbo(self) -> bool:
        return not self.has_scene_prior and super().has_closed_form_elbo

    @property
    def prior_name(self) -> str:
        if self.preprocessing.differenced:
            return "photo"
        if self.options.prior is None:
            return self.preprocessing.scene_prior
        return priors.get_prior_name(self.options.prior)

    @property
    def noise_model(self) -> NoiseModel:
        return create_noise_model(self.options.noise, self.options.noise_scale)

    @property
    def scale(self) -> float:
        return self.preprocessing.scale

    @property
    def planes(self) -> Frames:
        """The observations in their own units."""
        return self.observations.to_planes(self.preprocessing.colour_axis)

    @property
    def window_index(self) -> tuple[Any, ...]:
        """Selects the part of `frames` that the program is fitted to."""
        return get_window_index(np.asarray(self.preprocessing.window).tolist())

    @property
    def window_covers_frame(self) -> bool:
        return bool(self.planes[self.window_index].shape == self.planes.shape)

    def get_scene_index(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the index of the part of the scene that is blurred into `frames[index]`."""
        parts = zip(index[1:], self.grid.taps)
        return (..., *(slice(part.start, part.stop + width - 1) for part, width in parts))

    @property
    def program_taps(self) -> tuple[int, ...]:
        """The shape of the program's kernels."""
        size = self.options.kernel_size
        return (size,) * (self.planes.ndim - 2) if isinstance(size, int) else tuple(size)

    @property
    def grid(self) -> ConvolutionGrid:
        """The geometry of the final image, which has the whole frame and all known taps."""
        known_kernels = self.preprocessing.known_kernels
        taps = self.program_taps if known_kernels is None else known_kernels.shape[1:]
        return ConvolutionGrid(self.planes.shape[2:], taps)

    def expand_to_space(self, values: np.ndarray) -> np.ndarray:
        """Return a two-dimensional array with an axis of length 1 for each spatial axis."""
        return np.expand_dims(values, tuple(range(2, self.planes.ndim)))

    @cached_property
    def frames(self) -> Frames:
        """The observations at unit scale, NaN where missing or dead."""
        planes = self.planes
        frames = np.empty(planes.shape, np.float32)
        for index in np.ndindex(frames.shape[:2]):
            light = planes[index]
            if self.preprocessing.is_srgb:
                light = encoding.decode_srgb(light, self.preprocessing.white_level)
            frames[index] = (light - self.preprocessing.offsets[index]) / self.scale
        for axis, line in self.preprocessing.dead_lines:
            np.moveaxis(frames, axis, 0)[line] = np.nan
        return frames

    def find_clipped(self, index: tuple[Any, ...]) -> Bool[np.ndarray, "channel plane *space"]:
        """Return which cells of `frames[index]` are lower bounds."""
        saturation = self.preprocessing.saturation
        is_saturated = self.planes[index] >= (np.inf if saturation is None else saturation)
        return np.asarray(is_saturated & ~np.isnan(self.frames[index]))

    def find_glare(self, index: tuple[Any, ...]) -> Bool[np.ndarray, "channel 1 *space"]:
        """Return the cells of `frames[index]` that are clipped or, for sRGB, nearby."""
        clipped = self.find_clipped(index)
        glare: np.ndarray = np.any(clipped, axis=1, keepdims=True)
        if self.preprocessing.is_srgb:
            # A colour that clips in one plane is usually a lit surface, and not a lamp.
            is_highlight = clipped.mean(1, keepdims=True) > 0.5
            size, axes = 2 * SCENE_CONFIG.glare_radius + 1, range(2, self.planes.ndim)
            glare |= ndimage.maximum_filter(is_highlight, size, axes=axes)
        return glare

    @cached_property
    def photographs(self) -> Float[np.ndarray, "channel *space"]:
        """The window in greyscale, NaN where there is glare."""
        window = self.window_index
        return np.asarray(np.where(self.find_glare(window), np.nan, self.frames[window]).mean(1))

    @cached_property
    def difference_scale(self) -> float:
        """The root mean square of a photograph's differences in `frames`, and otherwise 1."""
        if not self.preprocessing.differenced:
            return 1.0
        differences = compute_differences(self.photographs)
        return float(np.sqrt(np.nansum(differences**2) / differences.size)) or 1.0

    @cached_property
    def y(self) -> np.ndarray:
        if self.preprocessing.differenced:
            return np.asarray(compute_differences(self.photographs) / self.difference_scale)
        window: np.ndarray = self.frames[self.window_index]
        return window[:, 0] if self.preprocessing.colour_axis is None else window

    @property
    def log_jacobian(self) -> float:
        if self.noise_model.is_discrete:
            return 0.0
        return -int(np.isfinite(self.y).sum()) * math.log(self.scale * self.difference_scale)

    @property
    def data_selection(self) -> tuple[Hashable, ...]:
        selection: tuple[Hashable, ...] = ("differences",) if self.preprocessing.differenced else ()
        selection += ("linear light",) if self.preprocessing.is_srgb else ()
        if self.y.size != self.planes.size:
            selection += ("window", *np.ravel(self.preprocessing.window).tolist())
        return selection

    # Noise. Standard deviations are for `frames` unless a docstring says otherwise.

    def create_noise_model(self, index: tuple[Any, ...]) -> NoiseModel:
        """Return the noise model of `frames[index]`, before it is fitted."""
        if self.preprocessing.noise_model != KnownNoise.name:
            return self.noise_model
        sd = np.broadcast_to(self.preprocessing.known_noise_sd, self.observations.values.shape)
        return KnownNoise(self._to_planes(sd)[index] / self.scale)

    def _to_planes(self, values: np.ndarray) -> np.ndarray:
        colour_axis = self.preprocessing.colour_axis
        return values[:, None] if colour_axis is None else np.moveaxis(values, colour_axis, 1)

    @property
    def _image_noise(self) -> NoiseModel:
        """The program's noise model or, for a photograph, that of the second stage."""
        if self.preprocessing.differenced:
            return NOISE_MODELS[self.preprocessing.noise_model]()
        return self.noise_model

    @property
    def noise_varies_by_channel(self) -> bool:
        return self._image_noise.varies_by_channel

    @property
    def allows_outliers(self) -> bool:
        return self._image_noise.is_robust or self._image_noise.is_discrete

    @cached_property
    def window_noise_sd(self) -> float:
        """The estimate from the window's finest detail, which needs no fit."""
        if self.fixed_noise_sd is not None:
            return self.fixed_noise_sd
        return estimate_noise_sd(self.frames[self.window_index], len(self.grid.taps))

    def compute_frame_noise_sd(
        self, sites: Sites, index: tuple[Any, ...], prediction: Frames | None
    ) -> np.ndarray:
        """Return the noise of `frames[index]`. Shot noise needs their `prediction`."""
        model = self.create_noise_model(index)
        if self.preprocessing.noise_model == KnownNoise.name:
            sd = np.asarray(model.scale)
        elif self.preprocessing.differenced:
            return self.expand_to_space(self.compute_channel_noise_sd(sites)[:, None])
        else:
            if (
                model.varies_by_bin
                and self.planes[index].shape != self.planes[self.window_index].shape
            ):
                sites = {
                    name: value for name, value in sites.items() if not name.endswith("_weight")
                }
            plane = slice(None) if self.preprocessing.colour_axis is not None else 0
            sd = model.compute_sd(sites, lambda: np.asarray(prediction)[:, plane])
            sd = sd[:, None] if sd.ndim == self.planes.ndim - 1 else sd
        return sd.reshape(sd.shape or (1,) * self.planes.ndim)

    def compute_channel_noise_sd(self, sites: Sites) -> Float[np.ndarray, " channel"]:
        """Return each channel's noise at its background. A photograph's is a direct estimate."""
        if self.preprocessing.differenced:
            if not self.noise_varies_by_channel:
                return np.full(len(self.planes), self.window_noise_sd)
            frames = self.frames[self.window_index]
            return np.array([estimate_noise_sd(frame, len(self.grid.taps)) for frame in frames])
        background = self.expand_to_space(self.extract_instrument(sites).background)
        sd = self.compute_frame_noise_sd(sites, self.window_index, background)
        return np.broadcast_to(np.median(sd.reshape(len(sd), -1), 1), len(self.planes))

    def compute_typical_noise_sd(self, sites: Sites) -> float:
        """Return the median of `compute_channel_noise_sd`."""
        return float(np.median(self.compute_channel_noise_sd(sites)))

    def compute_effective_noise_sd(self, sites: Sites) -> float:
        """Return the noise that the final image assumes, which includes the kernel's error."""
        if not self.preprocessing.differenced:
            added_sd = FINAL_IMAGE_CONFIG.min_noise_sd
        elif self.options.kernels is None:
            added_sd = FINAL_IMAGE_CONFIG.blind_kernel_noise_sd
        else:
            added_sd = FINAL_IMAGE_CONFIG.known_kernel_noise_sd
        if self.preprocessing.is_srgb:
            config, peak = FINAL_IMAGE_CONFIG, (self.preprocessing.saturation or 0) / self.scale
            factor = np.interp(peak, config.glare_contrasts, config.srgb_error_factors)
            added_sd *= float(factor)
        return math.hypot(self.compute_typical_noise_sd(sites), added_sd)

    def compute_residual_sd(self, sites: Sites, mean: xr.Dataset) -> np.ndarray:
        """Return each reading's noise, or 0 for a dead or saturated one, which has no residual."""
        sd = self._compute_reading_sd(sites)
        is_excluded = np.isnan(self.frames) | self.find_glare((...,))
        if not is_excluded.any():
            return sd
        colour_axis = self.preprocessing.colour_axis
        return np.where(self.observations.from_planes(is_excluded, colour_axis), 0, sd)

    def _compute_reading_sd(self, sites: Sites) -> np.ndarray:
        if self.preprocessing.noise_model == KnownNoise.name:
            return np.asarray(self.preprocessing.known_noise_sd)
        if self.preprocessing.differenced:
            sd = self.to_data_units(np.array(self.compute_effective_noise_sd(sites)))
            if not self.preprocessing.is_srgb:
                return sd
            levels = np.nan_to_num(self.observations.values)
            white_level = self.preprocessing.white_level
            light = encoding.decode_srgb(levels, white_level)
            return np.asarray(encoding.encode_srgb(light + sd, white_level) - levels)
        prediction = self.predict_frames(sites) if self.noise_model.varies_by_cell else None
        sd = self.to_data_units(self.compute_frame_noise_sd(sites, (...,), prediction))
        return self.observations.from_planes(sd, self.preprocessing.colour_axis)

    # From sites to results.

    def convert_to_state(self, sites: Sites) -> SceneState:
        """Return the window's state, if the problem `has_scene_prior`."""
        grid = ConvolutionGrid(self.planes[self.window_index].shape[2:], self.program_taps)
        return convert_to_state(sites, self.options, grid)

    def add_source_hyperparameters(self, means: Sites, posterior: Posterior) -> Sites:
        """Return `means` with the point estimates that define a mixture prior on the pixels."""
        names = {f"sources.{name}" for name in ("weights", "rates", "precisions")}
        return means | {name: posterior.params[name] for name in names & posterior.params.keys()}

    def get_source_pieces(self, sites: Sites) -> Pieces | None:
        """Return the fitted prior of independent pixels, or None for a photograph."""
        prior = self.options.prior
        if prior is None or self.preprocessing.differenced:
            return None
        hyper: Any = prior.extract_hyper("sources", sites)
        return prior.pieces(hyper)

    def extract_instrument(self, sites: Sites) -> Instrument:
        """Return the instrument, with the second stage's kernels if `sites` has them."""
        kernels = sites.get("final_kernels", sites.get("kernels", self.preprocessing.known_kernels))
        if "kernel_shape" in sites:
            kernels = build_parametric_kernels(
                self.options.kernel_form, sites["kernel_shape"], self.program_taps
            )
        assert kernels is not None
        gains = sites.get("kernels", kernels).reshape(len(kernels), -1).sum(1)
        shape = self.planes.shape[:2]
        background = sites.get("background", np.zeros(shape, np.float32)).reshape(shape)
        kernels = np.stack([kernel / kernel.sum() for kernel in kernels])
        return Instrument(kernels, sites["mixing"] * gains[:, None], background)

    def compute_sky(self, sites: Sites) -> Float[np.ndarray, "channel plane *#space"]:
        """Return the background of each cell of `frames`."""
        if "sky" in sites:
            return sites["sky"]
        sky = self.expand_to_space(self.extract_instrument(sites).background)
        if "background_shape" in sites:
            basis = create_polynomial_basis(self.grid.grid, self.options.background_degree)[1:]
            sky = sky + np.tensordot(
                sites["background_shape"].reshape(*sky.shape[:2], -1), basis, 1
            )
        return sky

    def get_points(self, sites: Sites) -> Points:
        """Return the points of the whole frame."""
        if "catalog_flux" in sites:
            return Points(sites["catalog_flux"], sites["catalog_position"])
        if "point_flux" in sites:
            return Points(
                sites["point_flux"].reshape(-1, self.planes.shape[1]), sites["point_position"]
            )
        return Points.create_empty(self.planes.shape[1], len(self.grid.taps))

    def get_scene(self, sites: Sites) -> Float[np.ndarray, "source plane *scene"] | None:
        """Return the sources without their points, or None if `sites` do not cover the frame."""
        covers_frame = self.window_covers_frame and self.grid.taps == self.program_taps
        if "scene" in sites or self.preprocessing.differenced or not covers_frame:
            return sites.get("scene")
        if self.has_scene_prior:
            return self.convert_to_state(sites).render_field(self.options.zero_border)
        sources = sites["sources"]
        if self.preprocessing.colour_axis is None:
            sources = sources[:, None]
        if self.options.zero_border:
            return np.pad(sources, [(0, 0)] * 2 + self.grid.margins)
        return sources

    def predict_frames(self, sites: Sites, index: tuple[Any, ...] = (...,)) -> Frames:
        """Return the noise-free `frames[index]`. For memory, it blurs one plane at a time."""
        kernels, mixing, _ = self.extract_instrument(sites)
        scene, points = self.get_scene(sites), self.get_points(sites)
        assert scene is not None
        prediction = np.broadcast_to(self.compute_sky(sites), self.planes.shape)[index].astype(
            np.float32
        )
        scene = scene[self.get_scene_index(index)]
        if len(points.flux):
            origin = [part.start for part in index[1:]] or 0
            grid = ConvolutionGrid(prediction.shape[2:], self.grid.taps)
            scene = scene.copy()
            scene[0] += render_points(
                points._replace(position=points.position - origin), grid, self.options.zero_border
            )
        for channel, plane in np.ndindex(prediction.shape[:2]):
            prediction[channel, plane] += compute_prediction(
                self.program,
                {
                    "sources": scene[:, plane].astype(np.float32),
                    "mixing": mixing[channel, None],
                    "mixing_rate": 1.0,
                },
                shape=(1, *prediction.shape[2:]),
                kernels=kernels[channel, None],
                num_sources=len(scene),
                background=False,
            )[0]
        return np.asarray(prediction)

    def predict(self, sites: Sites) -> Float[np.ndarray, "channel *grid"]:
        prediction = self.to_data_units(self.predict_frames(sites))
        prediction += self.expand_to_space(self.preprocessing.offsets)
        if self.preprocessing.is_srgb:
            white_level = self.preprocessing.white_level
            prediction = np.minimum(encoding.encode_srgb(prediction, white_level), white_level)
        return self.observations.from_planes(prediction, self.preprocessing.colour_axis)

    def add_scene(self, means: Sites) -> Sites:
        """Return `means` with the derived sites that hold the whole frame's image."""
        if self.has_scene_prior:
            return tiles.add_tiled_scene(self, means)
        return final_image.add_scene(self, means)

    def complete_means(self, means: Sites) -> Sites:
        return means if self.has_scene_prior and self.window_covers_frame else self.add_scene(means)

    def compute_outputs(self, sites: Sites, reference: Sites) -> Variables:
        return outputs.compute_outputs(self, sites, reference)

    def _get_estimator(self, name: str) -> str:
        if not self.preprocessing.is_blur_identified:
            return "unchanged input" if name == "sources" else "no blur"
        if name == "kernels" and self.options.kernels is not None:
            return "known"
        if self.has_scene_prior:
            return "correlated Gaussian"
        if not self.preprocessing.differenced:
            return "expectation propagation" if name == "sources" else "ensemble"
        if name == "sources":
            return "second stage: total variation"
        return "second stage: joint refinement" if len(self.planes) == 1 else "ensemble"

    def label_outputs(self, variables: Variables) -> xr.Dataset:
        results = super().label_outputs(variables)
        for name in results.keys() & {"sources", "kernels", "point_flux", "point_position"}:
            results[name].attrs["estimator"] = self._get_estimator(str(name))
        if "axis" in results.dims:
            tap_dims = results["kernels"].dims[-len(self.grid.taps) :]
            results = results.assign_coords(
                axis=[str(dim).removesuffix("_offset") for dim in tap_dims]
            )
        return results

    def run_model_checks(self, means: Sites, history: xr.Dataset) -> Iterator[Check]:
        if self.has_scene_prior and self.preprocessing.is_blur_identified:
            yield from checks.check_kernel(self, means)

    def get_advice(self, cause: str) -> str:
        if cause in ("grid_pattern", "frequent_outliers"):
            return "Check a known kernel, or try a larger kernel_size or another prior."
        if cause == "outliers":
            return "Check the kernel. If these are hot pixels or cosmic rays, mark them as NaN."
        if cause == "noise_by_channel":
            return 'Pass noise="channel", or deconvolve the channels one by one.'
        return super().get_advice(cause)

    @property
    def outputs_in_data_units(self) -> set[str]:
        return {"sources", "background", "noise_sd", "point_flux"}

    def sample_posterior(
        self, posterior: Posterior, means: Sites, count: int, seed: int
    ) -> Iterator[Sites]:
        sample = restoration.sample_posterior if self.has_scene_prior else sampling.sample_posterior
        return sample(self, posterior, means, count, seed)

    def align_draw(self, draw: Sites, reference: Sites) -> Sites:
        return outputs.align_draw(self, draw, reference)
