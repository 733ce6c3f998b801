"""Writes results in the format of the input. A result's dimensions decide which file it goes to."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ppfusion.io.axes import is_image
from ppfusion.io.file_format import FileFormat
from ppfusion.io.formats import npy, npz, png, text, tiff
from ppfusion.io.frames import select_frame_attrs
from ppfusion.io.registry import find_format, get_format
from ppfusion.tone_mapping import tone_map

DATASET_STEM = "results"
PREVIEW_NAME = "preview.png"
UNCERTAINTY_SUFFIX = "_sd"
KERNEL_DIM_SUFFIX = "_offset"
# These describe the measured values, and not the results.
MEASUREMENT_ATTRS = ("units", "saturation")
# A kernel shares the sampling of the data, but not their position or colours.
KERNEL_ATTRS = ("voxel_size", "voxel_units", "tiff_kind", "tiff_resolution")


@dataclass(frozen=True)
class PreviewConfig:
    """The contrast of the preview of a fused image."""

    quantiles: tuple[float, float] = (0.002, 0.998)
    """Black and white are set here, so that a few extreme pixels do not flatten the rest."""


def _write_preview(signal: xr.DataArray, path: Path, is_radiance: bool) -> None:
    """Write an 8-bit view of a fused image, which has no grey levels of its own."""
    values = signal.transpose(..., "colour", missing_dims="ignore").values
    has_colours = "colour" in signal.dims
    if has_colours and values.shape[-1] != 3:
        values, has_colours = values.mean(-1), False
    if values.ndim - has_colours == 3:
        values = values.max(0)
    if is_radiance:
        levels = tone_map(values)
    else:
        low, high = np.nanquantile(values, PreviewConfig().quantiles)
        levels = np.nan_to_num(np.clip((values - low) / ((high - low) or 1), 0, 1))
    path.write_bytes(png.encode_png((255 * levels + 0.5).astype(np.uint8)))


def _find_renamed_dims(observed: xr.DataArray) -> dict[Hashable, str]:
    """Return the file's name of each axis that was renamed for the fit, as "band" to "colour"."""
    file_dims = list(observed.attrs.get("file_sizes", ()))
    return {
        dim: file_dim
        for dim, file_dim in zip(reversed(observed.dims), reversed(file_dims))
        if dim not in file_dims and file_dim not in observed.dims
    }


def _collect_results(
    mean: xr.Dataset, sd: xr.Dataset | None, observed: xr.DataArray, shares_dims: bool
) -> dict[str, xr.DataArray]:
    """Return the non-empty results by name, with the axis names and attributes of the input file.

    If `shares_dims`, the results go to one file, in which a name can denote only one axis.
    """
    file_attrs = {k: v for k, v in observed.attrs.items() if k not in MEASUREMENT_ATTRS}
    scene = mean.get("signal", mean.get("sources"))
    if scene is not None and "kernels" in mean:  # only a model with kernels can shift its frames
        file_attrs |= select_frame_attrs(scene, observed)
    renamed_dims = _find_renamed_dims(observed)
    results = {}
    for key, array in mean.items():
        if not array.size:
            continue
        used_dims = mean.dims if shares_dims else array.dims
        renames = {
            dim: file_dim
            for dim, file_dim in renamed_dims.items()
            if dim in array.dims and file_dim not in used_dims
        }
        name, attrs = str(key), file_attrs | array.attrs
        results[name] = array.rename(renames).assign_attrs(attrs)
        if sd is not None and key in sd and array.dtype.kind == "f":
            # A format that normalises its values must scale a result and its uncertainty alike.
            attrs |= {"peak": float(np.abs(array).max())}
            uncertainty = sd[key].rename(renames).assign_attrs(attrs)
            results[name + UNCERTAINTY_SUFFIX] = uncertainty.rename(name + UNCERTAINTY_SUFFIX)
    return results


def _is_kernel_image(array: xr.DataArray) -> bool:
    offset_sizes = [n for dim, n in array.sizes.items() if str(dim).endswith(KERNEL_DIM_SUFFIX)]
    return len(offset_sizes) > 1 and max(offset_sizes) > 1


def _write_kernel_image(kernels: xr.DataArray, path: Path) -> None:
    attrs: dict[str, Any] = {k: v for k, v in kernels.attrs.items() if k in KERNEL_ATTRS}
    dims = [*map(str, kernels.dims[:-2]), "row", "column"]
    dims = ["plane" if dim.endswith(KERNEL_DIM_SUFFIX) else dim for dim in dims]
    tiff.write_tiff(xr.DataArray(kernels.values, dims=dims, attrs=attrs), path)


def _write_result(
    array: xr.DataArray, directory: Path, name: str, file_format: FileFormat, suffix: str
) -> None:
    stem = re.sub(r"[^\w.-]", "_", name)
    if file_format is not npy.FORMAT and _is_kernel_image(array):
        _write_kernel_image(array, directory / f"{stem}.tif")
        return
    if file_format not in (npy.FORMAT, text.FORMAT) and is_image(array):
        array = array.squeeze("source", drop=True) if array.sizes.get("source") == 1 else array
    if file_format.write and file_format.can_write(array):
        file_format.write(array, directory / f"{stem}{suffix}")
    elif is_image(array):
        tiff.write_tiff(array, directory / f"{stem}.tif")
    elif "sample" in array.dims and "sample_rate" in array.attrs:
        npy.write_npy(array, directory / f"{stem}.npy")
    else:
        text.write_text(array, directory / f"{stem}.csv")


def _get_output_suffix(file_format: FileFormat, input_suffix: str) -> str:
    """Return the suffix of results for an input of this format and suffix."""
    if file_format is text.FORMAT and input_suffix == ".tsv":
        return input_suffix
    return file_format.output_suffix or input_suffix


def build_name_pattern(result_names: Iterable[str], input_path: Path) -> str:
    """Return a regular expression for every file name that these results may be exported to.

    Raises:
        ValueError: If `input_path` is not in a supported format.
    """
    file_format = find_format(input_path)
    suffix = _get_output_suffix(file_format, input_path.suffix.lower())
    names = list(result_names)
    patterns = [re.escape(PREVIEW_NAME)] if "signal" in names else []
    if file_format.write_dataset:
        return "|".join([*patterns, re.escape(DATASET_STEM + suffix)])
    suffixes = {".csv", ".tif", ".npy", suffix, *file_format.companion_suffixes}
    stem = rf"({'|'.join(map(re.escape, names))})({UNCERTAINTY_SUFFIX}|_\d+)?"
    return "|".join([*patterns, f"{stem}({'|'.join(map(re.escape, sorted(suffixes)))})"])


def export_results(
    mean: xr.Dataset, observed: xr.DataArray, directory: Path, sd: xr.Dataset | None = None
) -> None:
    """Write each result in the format of the file that `observed` was read from.

    Args:
        mean: The results.
        observed: The data. Results of data that came from no file are written as `.npz`.
        directory: An existing directory. Files in it may be replaced.
        sd: Standard deviations, each written as "<result>_sd".
    """
    file_format = get_format(observed.attrs.get("format", npz.FORMAT.name))
    suffix = _get_output_suffix(file_format, observed.attrs.get("suffix", ".npz"))
    results = _collect_results(mean, sd, observed, file_format.write_dataset is not None)
    if "signal" in mean and mean["signal"].ndim - ("colour" in mean["signal"].dims) > 1:
        _write_preview(mean["signal"], directory / PREVIEW_NAME, "exposure" in mean.coords)
    if file_format.write_dataset:
        file_format.write_dataset(results, directory / f"{DATASET_STEM}{suffix}")
        return
    for name, array in results.items():
        _write_result(array, directory, name, file_format, suffix)
