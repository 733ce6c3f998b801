"""Applies a fit's kernels to new frames, and to the blocks of chunked data."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from ppfusion.deconvolution.api import create_problem
from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.fitting import describe_misfit, fit_frames
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.guide import Sites
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.noise import NOISE_MODELS, InstrumentNoise
from ppfusion.pipeline import emit_warnings
from ppfusion.preprocessing.observations import Observations
from ppfusion.results.fit import Fit
from ppfusion.results.problem import drop_derived_sites


def transform_frames(fit: Fit, y: Any, channels: Any) -> Fit:
    """Return the deconvolution of `y` by the kernels and mixing of `fit`. See `Fit.transform`."""
    fitted = cast(DeconvolutionProblem, fit.problem)
    preprocessing = fitted.preprocessing
    observations = fitted.observations.align_channels(y, channels).copy()
    options = DeconvolutionOptions(
        kernels=fit.mean["kernels"].values.astype(np.float32),
        zero_border=fitted.options.zero_border,
    )
    prior = preprocessing.scene_prior if fitted.has_scene_prior else fitted.options.prior
    # Known standard deviations belong to the original data, so the new level is learned.
    noise_type = NOISE_MODELS[preprocessing.noise_model]
    is_known = not (noise_type.learns_precision or noise_type.is_discrete)
    problem = create_problem(
        observations,
        preprocessing.colour_axis,
        options,
        None,
        "photo" if preprocessing.differenced else prior,
        InstrumentNoise.name if is_known else noise_type.name,
        preprocessing.saturation,
        not preprocessing.is_srgb,
    )
    problem = replace(
        problem, conditioned_sites={"mixing": fit.mean["mixing"].values.astype(np.float32)}
    )
    counts = range(fit.num_sources, fit.num_sources + 1)
    new_fit = fit_frames(problem, None, counts, "ensemble", SolverConfig())
    return emit_warnings(new_fit, *describe_misfit(new_fit))


def compute_reach(fit: Fit) -> Int[np.ndarray, " axis"]:
    """Return the shape of the kernels."""
    return np.array(fit.mean["kernels"].shape[1:])


def replace_block(
    fitted: DeconvolutionProblem, block: Float[np.ndarray, "channel *grid"]
) -> DeconvolutionProblem:
    """Return the problem whose window is all of `block`."""
    dims = fitted.observations.dims
    observations = Observations(xr.DataArray(block, dims=dims), dims[0])
    space = observations.to_planes(fitted.preprocessing.colour_axis).shape[2:]
    preprocessing = replace(
        fitted.preprocessing,
        dead_lines=np.empty((0, 2), int),
        window=np.array([(0, size) for size in space]),
    )
    return DeconvolutionProblem(
        observations, fitted.options, preprocessing, fixed_noise_sd=fitted.window_noise_sd
    )


def extract_instrument_sites(fit: Fit) -> Sites:
    """Return the means from which `add_scene` restores other frames."""
    problem = cast(DeconvolutionProblem, fit.problem)
    means = problem.add_source_hyperparameters(fit.site_means, fit.posterior)
    final_kernels = {"final_kernels": means["final_kernels"]} if "final_kernels" in means else {}
    means.pop("outliers", None)
    return drop_derived_sites(means) | final_kernels


def process_block(
    fit: Fit, block: Float[np.ndarray, "channel *grid"], is_prediction: bool
) -> np.ndarray:
    """Return the (source, *grid) sources of `block` or, if `is_prediction`, its prediction."""
    problem = replace_block(cast(DeconvolutionProblem, fit.problem), block)
    means = problem.add_scene(extract_instrument_sites(fit))
    if is_prediction:
        return problem.predict(means)
    return problem.compute_outputs(means, means)["sources"][1]
