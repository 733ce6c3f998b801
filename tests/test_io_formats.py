"""Properties that every file format must have."""

import gzip
import json
import sys

import numpy as np
import pytest
import scipy.io
import soundfile
import tifffile
import xarray as xr
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import ppfusion as ppf
from ppfusion.io import registry
from ppfusion.io.file_format import FileFormat

UNITS = st.sampled_from(["nm", "1/cm", "counts", "W m-2 sr-1"])
FLOATS = st.floats(-(2.0**40), 2.0**40, width=32) | st.just(np.nan)
LABELS = st.text("abµ°,;\"'= 1", min_size=0, max_size=6).map("s{}s".format)


@st.composite
def draw_axis(draw, dim, length):
    steps = draw(arrays(float, length, elements=st.floats(0.25, 8, width=16)))
    return xr.Variable(
        dim, 400 + draw(st.sampled_from([1, -1])) * steps.cumsum(), {"units": draw(UNITS)}
    )


@st.composite
def draw_spectra(draw):
    labels = draw(st.lists(LABELS, min_size=2, max_size=5, unique=True))
    length = draw(st.integers(6, 12))
    values = draw(arrays(float, (len(labels), length), elements=FLOATS))
    coords = {"sample": labels, "wavelength": draw(draw_axis("wavelength", length))}
    attrs = {
        "units": draw(UNITS),
        "spectra": draw(st.sampled_from(["rows", "columns"])),
        "file_sizes": {"wavelength": length},
    }

    return xr.DataArray(values, coords, ("sample", "wavelength"), "sources", attrs)


@st.composite
def draw_cube(draw, dim, has_axis=True):
    shape = draw(st.tuples(*[st.integers(2, 6)] * 3))
    coords = {dim: draw(draw_axis(dim, shape[0]))} if has_axis else {}
    values = draw(arrays(np.float32, shape, elements=FLOATS))
    return xr.DataArray(values, coords, (dim, "row", "column"), "sources", {"units": draw(UNITS)})


@st.composite
def draw_picture(draw):
    dtype = draw(st.sampled_from(["uint8", "uint16"]))
    shape = draw(st.tuples(st.integers(1, 6), st.integers(1, 6))) + draw(
        st.sampled_from([(), (3,)])
    )
    values = draw(arrays(dtype, shape, elements=st.integers(2, np.iinfo(dtype).max)))
    return xr.DataArray(
        values,
        dims=("row", "column", "colour")[: len(shape)],
        name="sources",
        attrs={"stored_dtype": dtype},
    )


@st.composite
def draw_sound(draw):
    values = draw(
        arrays(
            np.float32,
            st.tuples(st.integers(2, 4), st.integers(1, 20)),
            elements=st.floats(-1, 1, width=32),
        )
    )
    return xr.DataArray(
        values,
        dims=("channel", "sample"),
        name="sources",
        attrs={"sample_rate": draw(st.integers(1, 96000))},
    )


ROUND_TRIPS = {
    **dict.fromkeys(
        [".csv", ".tsv", ".xlsx", ".npz", ".mat", ".nc", ".h5", ".zarr"], draw_spectra()
    ),
    ".npy": draw_cube("channel", has_axis=False).map(lambda array: array.drop_attrs()),
    ".tif": draw_cube("channel", has_axis=False),
    ".fits": draw_cube("channel"),
    ".hdr": draw_cube("band"),
    ".png": draw_picture(),
    ".wav": draw_sound(),
}


def write_array(array, path):
    file_format = registry.find_format(path)
    if file_format.write_dataset:
        file_format.write_dataset({array.name: array}, path)
    else:
        file_format.write(array, path)


def test_every_writer_has_a_round_trip(tmp_path):
    formats = [registry.find_format(tmp_path / f"a{suffix}") for suffix in ROUND_TRIPS]
    assert {(f.write, f.write_dataset) for f in registry.FORMATS} - {(None, None)} == {
        (f.write, f.write_dataset) for f in formats
    }


@pytest.mark.parametrize("suffix", ROUND_TRIPS)
@given(data=st.data())
def test_round_trip_keeps_values_axes_and_units(tmp_path_factory, suffix, data):
    expected = data.draw(ROUND_TRIPS[suffix])
    path = tmp_path_factory.mktemp("round_trip") / f"array{suffix}"
    write_array(expected, path)
    actual = ppf.read(path)
    if suffix == ".xlsx":  # a workbook stores 16 digits
        xr.testing.assert_allclose(actual, expected, rtol=1e-15, atol=0)
    else:
        xr.testing.assert_equal(actual, expected)
    for key in ("units", "sample_rate", "stored_dtype"):
        assert key not in expected.attrs or actual.attrs[key] == expected.attrs[key]
    for dim in expected.coords:
        assert actual[dim].attrs.get("units") == expected[dim].attrs.get("units")
    assert json.loads(json.dumps(actual.attrs)) == actual.attrs


STACK = np.random.default_rng(0).integers(0, 255, (8, 64, 64), np.uint8)
CUBE = xr.DataArray(STACK.astype(np.float32), dims=("band", "row", "column"), name="cube")
TABLE = xr.DataArray(
    np.random.default_rng(0).random((7, 400)),
    {"nm": np.arange(400) + 0.5},
    ("channel", "nm"),
    "table",
)


def write_gzipped_fits(path):
    fits.writeto(path.with_suffix(""), STACK)
    path.write_bytes(gzip.compress(path.with_suffix("").read_bytes()))


def write_tiff_pages(path):
    first, *others = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=others)


WRITERS = {
    **dict.fromkeys(
        ["a.npy", "a.npz", "a.mat", "a.nc", "a.fits", "a.tif", "a.hdr", "a.zarr"],
        lambda path: write_array(CUBE, path),
    ),
    **dict.fromkeys(["a.csv", "a.xlsx"], lambda path: write_array(TABLE, path)),
    **dict.fromkeys(["a.png", "a.jpg"], lambda path: Image.fromarray(STACK[0]).save(path)),
    **dict.fromkeys(
        ["a.wav", "a.flac"], lambda path: soundfile.write(path, STACK.ravel() / 256, 8000)
    ),
    "classic.nc": lambda path: CUBE.to_netcdf(path, engine="scipy"),
    "compressed.mat": lambda path: scipy.io.savemat(path, {"a": STACK}, do_compression=True),
    "imagej.tif": lambda path: tifffile.imwrite(path, STACK, imagej=True),
    "a.ome.tif": lambda path: tifffile.imwrite(path, STACK, ome=True),
    "deflate.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib"),
    "pages.tif": write_tiff_pages,
    "a.fits.gz": write_gzipped_fits,
    "a.fits.fz": lambda path: fits.CompImageHDU(STACK).writeto(path),
    "a.jdx": lambda path: pytest.importorskip("jcamp").writefile(
        path, {"title": "a", "x": TABLE["nm"].values, "y": TABLE.values[0]}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0.05, 0.3, 0.6, 0.9])
def test_truncated_file_raises_and_is_named(tmp_path, name, fraction):
    path = tmp_path / name
    WRITERS[name](path)
    ppf.read(path)
    target = (
        max(
            (file for file in tmp_path.rglob("*") if file.is_file()),
            key=lambda file: file.stat().st_size,
        )
        if path.suffix in (".hdr", ".zarr")
        else path
    )
    target.write_bytes(target.read_bytes()[: int(fraction * target.stat().st_size)])
    with pytest.raises(ValueError, match=f"Cannot read .*{name}"):
        ppf.read(path)


@pytest.mark.parametrize("file_format", registry.FORMATS, ids=lambda file_format: file_format.name)
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_file_of_another_format_raises_and_is_named(tmp_path, file_format):
    path = tmp_path / f"wrong{file_format.suffixes[0]}"
    path.write_bytes(b"These words are not data.\n" * 40)
    with pytest.raises(ValueError, match=f"Cannot read .*{path.name}"):
        ppf.read(path)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "brukeropus", None)
    (tmp_path / "scan.0").write_bytes(b"\n\n\xfe\xfe")
    with pytest.raises(ValueError, match=r"ppfusion\[instruments\]"):
        ppf.read(tmp_path / "scan.0")


def test_a_new_format_is_one_registration(tmp_path, monkeypatch):
    def read_bytes(path, options):
        return xr.DataArray(np.frombuffer(path.read_bytes(), np.uint8), dims="bin")

    monkeypatch.setattr(
        registry, "FORMATS", (*registry.FORMATS, FileFormat("bytes", (".bin",), read_bytes))
    )
    (tmp_path / "a.bin").write_bytes(bytes([3, 1, 4]))
    assert ppf.read(tmp_path / "a.bin").values.tolist() == [3, 1, 4]
