"""WAV and FLAC, as floats on which full scale is 1."""

import re
from pathlib import Path

import numpy as np
import xarray as xr

from ppfusion.io.file_format import FileFormat, ReadOptions
from ppfusion.optional import import_optional
from ppfusion.validation import validate_size

# libsndfile logs a short data chunk like this, and reads what is there.
SHORT_CHUNK = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A recorder that streams its output cannot know the size, and declares about the largest.
STREAMING_SIZES = (range(2**31 - 2**17, 2**31 + 1), range(2**32 - 2**17, 2**32))
MAX_AMPLITUDE = 0.99


def read_sound(path: Path, options: ReadOptions) -> xr.DataArray:
    """Read (channel, sample), or (sample,) for one channel."""
    with import_optional("soundfile").SoundFile(path) as file:
        validate_size((file.channels, file.frames), "the recording")
        if match := SHORT_CHUNK.search(file.extra_info):
            declared_size, size = map(int, match.groups())
            if size < declared_size and not any(
                declared_size in sizes for sizes in STREAMING_SIZES
            ):
                raise ValueError(f"it is truncated: it has {size:,} of {declared_size:,} bytes.")
        samples = file.read(dtype="float32").T
        if samples.shape[-1] < file.frames:
            raise ValueError(
                f"it is truncated: it has {samples.shape[-1]:,} of {file.frames:,} samples."
            )
        dims = ["channel", "sample"][-samples.ndim :]
        return xr.DataArray(samples, dims=dims, attrs={"sample_rate": file.samplerate})


def can_write_sound(array: xr.DataArray) -> bool:
    """Return whether a result is a waveform, and not a mask."""
    return array.dims[-1:] == ("sample",) and array.ndim <= 2 and array.dtype.kind == "f"


def write_sound(array: xr.DataArray, path: Path) -> None:
    """Write a float WAV, scaled down if it would clip on playback."""
    samples = np.nan_to_num(array.values.T)
    peak = array.attrs.get("peak", np.abs(samples).max())
    gain = MAX_AMPLITUDE / peak if peak > 1 else 1
    import_optional("soundfile").write(
        path, samples * gain, array.attrs["sample_rate"], subtype="FLOAT"
    )


FORMAT = FileFormat(
    name="WAV or FLAC",
    suffixes=(".wav", ".flac"),
    read=read_sound,
    write=write_sound,
    can_write=can_write_sound,
    output_suffix=".wav",
)
