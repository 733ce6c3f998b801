"""Deconvolution: `deconvolve` and the fast solver of `models.deconvolution`."""

from ppfusion import models
from ppfusion.deconvolution.api import deconvolve
from ppfusion.deconvolution.config import DeconvolutionOptions, DeconvolutionPreprocessing
from ppfusion.deconvolution.passes import continue_fit
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.deconvolution.transform import compute_reach, process_block, transform_frames
from ppfusion.results.families import BlockProcessor, ModelFamily, register_family

__all__ = ["deconvolve"]

register_family(
    ModelFamily(
        problem_type=DeconvolutionProblem,
        options_type=DeconvolutionOptions,
        preprocessing_type=DeconvolutionPreprocessing,
        program=models.deconvolution,
        fit_data=deconvolve,
        transform=transform_frames,
        block_processor=BlockProcessor(
            "sources",
            process_block,
            compute_reach,
            default_channel_axis=None,
            continue_fit=continue_fit,
        ),
    )
)
