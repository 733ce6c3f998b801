"""Blind separation of linear mixtures."""

from ppfusion import models
from ppfusion.results.families import BlockProcessor, ModelFamily, register_family
from ppfusion.separation.api import separate, separate_many
from ppfusion.separation.block_updates import drop_pixels, process_block
from ppfusion.separation.chunked_fitting import fit_all_blocks
from ppfusion.separation.config import SeparationOptions, SeparationPreprocessing
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.transform import transform_data

__all__ = ["separate", "separate_many"]

register_family(
    ModelFamily(
        SeparationProblem,
        SeparationOptions,
        SeparationPreprocessing,
        program=models.separation,
        fit_data=separate,
        transform=transform_data,
        block_processor=BlockProcessor(
            "sources",
            process_block,
            default_options=(("baseline", "offset"), ("drift", False)),
            fit_all_blocks=fit_all_blocks,
            shrink_fit=drop_pixels,
            returns_sd=True,
        ),
    )
)
