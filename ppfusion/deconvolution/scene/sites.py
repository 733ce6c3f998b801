"""Conversion between a `SceneState` and the sites of `models.deconvolution`."""

import numpy as np

from ppfusion.deconvolution.config import DeconvolutionOptions
from ppfusion.deconvolution.scene.state import KNOWN, Field, Points, SceneState
from ppfusion.guide import Sites
from ppfusion.operators import ConvolutionGrid


def convert_to_sites(state: SceneState, has_planes: bool) -> Sites:
    """Return the values of the scene's sites. They have a plane axis only if `has_planes`."""
    plane = slice(None) if has_planes else 0
    sites = {
        "mixing": state.mixing,
        "background": state.background[:, plane, 0],
        "background_shape": state.background[:, plane, 1:],
    }
    if state.kernel_form != KNOWN:
        sites["kernels" if state.kernel_form == "free" else "kernel_shape"] = (
            state.kernel_parameters
        )
    if len(state.points.flux):
        sites |= {
            "point_flux": state.points.flux[:, plane],
            "point_position": state.points.position,
        }
    if state.field is not None:
        sites |= {
            f"smooth_root_{index}": root[plane] for index, root in enumerate(state.field.root)
        }
    return {name: np.asarray(value, np.float32) for name, value in sites.items()}


def convert_to_state(
    sites: Sites, options: DeconvolutionOptions, grid: ConvolutionGrid
) -> SceneState:
    """Invert `convert_to_sites`. `grid` is that of the program's data."""
    channel_count, plane_count = len(sites["mixing"]), sites["background"][0].size
    background = np.concatenate([sites["background"][..., None], sites["background_shape"]], -1)
    form, parameters = KNOWN, options.kernels
    if parameters is None:
        form = options.kernel_form
        parameters = sites["kernels" if form == "free" else "kernel_shape"]
    points = Points.create_empty(plane_count, len(grid.grid))
    if options.num_points:
        flux = sites["point_flux"].reshape(-1, plane_count)
        points = Points(flux.astype(float), sites["point_position"].astype(float))
    field = None
    if options.smooth:
        roots = [sites[f"smooth_root_{index}"] for index in range(options.num_sources)]
        shape = -1, plane_count, *(options.smooth_period or grid.shape)
        field = Field(np.reshape(roots, shape), sites["smooth.precisions"])
    return SceneState(
        grid,
        form,
        parameters.astype(float),
        sites["mixing"].astype(float),
        background.reshape(channel_count, plane_count, -1).astype(float),
        points,
        field,
    )
