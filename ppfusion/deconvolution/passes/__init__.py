"""Continues the deconvolution of a window on all of the chunked data."""

from typing import cast

from ppfusion.chunked.blocks import BlockSet
from ppfusion.deconvolution.passes import pixels, scene
from ppfusion.deconvolution.problem import DeconvolutionProblem
from ppfusion.results.fit import Fit


def continue_fit(start: Fit, blocks: BlockSet) -> Fit:
    """Return the fit of the window under the kernels, noise and prior that suit all `blocks`."""
    problem = cast(DeconvolutionProblem, start.problem)
    is_complete = problem.window_covers_frame and start.observed.size == blocks.y.size
    if is_complete or not problem.preprocessing.is_blur_identified:
        return start
    continue_passes = scene.continue_fit if problem.has_scene_prior else pixels.continue_fit
    return continue_passes(start, blocks)
