"""Sensor fusion: one signal, and each sensor's filter, response curve and noise."""

from functools import partial

from ppfusion import models
from ppfusion.fusion.api import fuse
from ppfusion.fusion.chunked_fitting import continue_fit
from ppfusion.fusion.config import FusionOptions, FusionPreprocessing
from ppfusion.fusion.problem import FusionProblem
from ppfusion.fusion.room import chunked_fitting as room_chunked_fitting
from ppfusion.fusion.room import transform as room_transform
from ppfusion.fusion.room.config import RoomOptions
from ppfusion.fusion.room.problem import RoomProblem
from ppfusion.fusion.transform import compute_reach, process_block, simulate
from ppfusion.fusion.transform import transform as transform_data
from ppfusion.results.families import BlockProcessor, ModelFamily, register_family

__all__ = ["fuse"]

register_family(
    ModelFamily(
        problem_type=FusionProblem,
        options_type=FusionOptions,
        preprocessing_type=FusionPreprocessing,
        program=models.fusion,
        fit_data=fuse,
        transform=transform_data,
        simulate=simulate,
        block_processor=BlockProcessor(
            "signal", process_block, compute_reach, continue_fit=continue_fit
        ),
    )
)
register_family(
    ModelFamily(
        problem_type=RoomProblem,
        options_type=RoomOptions,
        preprocessing_type=FusionPreprocessing,
        program=models.room,
        fit_data=partial(fuse, kernel_size="long"),
        transform=room_transform.transform,
        simulate=room_transform.simulate,
        block_processor=BlockProcessor(
            "signal",
            room_transform.process_block,
            room_transform.compute_reach,
            continue_fit=room_chunked_fitting.continue_fit,
        ),
    )
)
