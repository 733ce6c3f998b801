"""States the user's noise model in the units of a problem's frames."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from ppfusion.noise import GaussianNoise, InstrumentNoise, KnownNoise, NoiseModel
from ppfusion.noise.weighted import ChannelNoise, StudentTNoise

if TYPE_CHECKING:
    from ppfusion.deconvolution.problem import DeconvolutionProblem


def _select_photo_noise(model: NoiseModel) -> str:
    """Return the name of the nearest model that the second stage of a photograph has."""
    if not model.learns_precision:
        return KnownNoise.name
    if model.is_robust or model.varies_by_bin:
        return StudentTNoise.name
    return ChannelNoise.name if model.varies_by_channel else GaussianNoise.name


def apply_noise_option(problem: DeconvolutionProblem, model: NoiseModel) -> DeconvolutionProblem:
    """Return `problem` with `model`, which refers to the data over `observations.scale`."""
    observations, preprocessing = problem.observations, problem.preprocessing
    known_sd = model.scale * observations.scale
    if preprocessing.differenced:
        if model.is_discrete:
            counts = ndimage.uniform_filter(
                np.nan_to_num(problem.planes.astype(np.float32)),
                3,
                axes=range(2, problem.planes.ndim),
            )
            variance: np.ndarray = np.maximum(counts, 1)
            known_sd = observations.from_planes(np.sqrt(variance), preprocessing.colour_axis)
        preprocessing = replace(
            preprocessing, noise_model=_select_photo_noise(model), known_noise_sd=known_sd
        )
        return replace(problem, preprocessing=preprocessing)
    option = model.to_option()
    if isinstance(model, InstrumentNoise):
        # Saturation is the program's argument `clipped`, and the pixels' sweep has no quantization.
        step = model.step * observations.scale / problem.scale if problem.has_scene_prior else 0.0
        option = replace(model, step=step, limits=None)
    options = replace(
        problem.options, noise=option, noise_scale=problem.scale if model.is_discrete else 1.0
    )
    return replace(
        problem, options=options, preprocessing=replace(preprocessing, known_noise_sd=known_sd)
    )
