"""Files of named arrays, sound, and the binary formats of instruments."""

import pickle

import h5netcdf
import h5py
import jcamp
import numpy as np
import pytest
import scipy.io
import soundfile
import xarray as xr
import zarr
from rsciio import msa

import ppfusion as ppf
from ppfusion.io.exporting import export_results

CUBE = np.random.default_rng(0).random((6, 8, 10))
VALUES = CUBE[0]
WAVELENGTHS = np.linspace(400, 490, 10)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".mat", scipy.io.savemat),
        (".npz", lambda path, arrays: np.savez(path, **arrays)),
        (".h5", write_hdf5),
    ],
)
@pytest.mark.parametrize("cube", [CUBE, np.tile(CUBE[:1, :1], (10, 10, 1))], ids=["box", "cubic"])
def test_bands_are_channels_and_go_back_last(tmp_path, suffix, write, cube):
    write(tmp_path / f"a{suffix}", {"cube": cube, "wavelength": WAVELENGTHS})
    y = ppf.read(tmp_path / f"a{suffix}")
    assert y.dims == ("wavelength", "row", "column")
    np.testing.assert_array_equal(y.transpose(..., "wavelength"), cube)
    sources = y[:2].drop_vars("wavelength").rename(wavelength="source")
    export_results(xr.Dataset({"sources": sources}), y, tmp_path)
    np.testing.assert_array_equal(ppf.read(tmp_path / f"results{suffix}"), cube[..., :2])


def test_matlab_struct_and_picture_shape(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"run": {"data": VALUES}, "nRow": 2, "nCol": 5})
    y = ppf.read(tmp_path / "a.mat")
    np.testing.assert_array_equal(y, VALUES)
    assert (y.name, y.attrs["picture_shape"]) == ("run.data", [2, 5])


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize("chunked", [False, True])
def test_netcdf_missing_values_and_packing(tmp_path, engine, chunked):
    packed = np.array([[-32767, 5, 200], [-3, 7, 100]], np.int16)
    attrs = {"scale_factor": 0.5, "valid_range": np.array([0, 100], np.int16), "units": "K"}
    floats = np.where(packed == -32767, np.float32(9.969209968386869e36), packed)
    time = ("time", [0, 1], {"units": "months since the start"})
    dataset = xr.Dataset(
        {"packed": (("time", "x"), packed, attrs), "floats": (("time", "x"), floats)},
        {"time": time},
    )
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, encoding={"floats": {"_FillValue": None}})
    y = ppf.read(tmp_path / "a.nc", variable="packed", chunked=chunked)
    np.testing.assert_array_equal(y, [[np.nan, 2.5, np.nan], [np.nan, 3.5, 50]])
    assert (y.dims, y.units, y["time"].values.tolist()) == (("time", "x"), "K", [0, 1])
    y = ppf.read(tmp_path / "a.nc", variable="floats", chunked=chunked)
    np.testing.assert_array_equal(y, [[np.nan, 5, 200], [-3, 7, 100]])


def test_plain_hdf5_has_no_default_fill_and_ignores_dangling_links(tmp_path):
    counts = np.full((8, 10), 65535, np.uint16)
    links = {"run/lost": h5py.SoftLink("/nowhere"), "other": h5py.ExternalLink("absent.h5", "/")}
    write_hdf5(tmp_path / "a.h5", {"run/data": counts} | links)
    np.testing.assert_array_equal(ppf.read(tmp_path / "a.h5"), counts, strict=True)


def test_axis_renamed_for_the_fit_does_not_clash_with_the_results(tmp_path):
    write_hdf5(tmp_path / "a.h5", {"image": VALUES})
    y = ppf.read(tmp_path / "a.h5").rename(channel="line")
    mean = xr.Dataset({"sources": y.expand_dims("source"), "background": ("channel", [0.5])})
    export_results(mean, y, tmp_path)
    np.testing.assert_array_equal(ppf.read(tmp_path / "results.h5"), VALUES[None])


def test_netcdf_groups_need_not_align(tmp_path):
    with h5netcdf.File(tmp_path / "a.nc", "w") as file:
        file.dimensions = {"x": 3}
        file.create_variable("x", ("x",), data=[1, 2, 3])
        group = file.create_group("scan")
        group.dimensions = {"y": 8, "x": 10}
        group.create_variable("data", ("y", "x"), data=VALUES)
    xr.testing.assert_equal(ppf.read(tmp_path / "a.nc"), xr.DataArray(VALUES, dims=("y", "x")))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_results_open_in_xarray_with_their_grid_mapping(tmp_path, suffix):
    coords = {
        "wavelength": ("wavelength", WAVELENGTHS, {"units": "nm"}),
        "x": np.arange(8.0),
        "time": np.datetime64("2020-01-01", "ns"),
    }
    cube = xr.DataArray(
        CUBE, coords, ("y", "x", "wavelength"), attrs={"units": "W", "grid_mapping": "crs"}
    )
    dataset = xr.Dataset({"radiance": cube, "crs": ((), 0, {"crs_wkt": "WKT"})})
    options = {"consolidated": False} if suffix == ".zarr" else {}
    (dataset.to_zarr if options else dataset.to_netcdf)(tmp_path / f"a{suffix}", **options)
    y = ppf.read(tmp_path / f"a{suffix}")
    assert y.attrs["channel_axis"] == "wavelength"
    export_results(xr.Dataset({"fitted": y.transpose("wavelength", ...)}), y, tmp_path)
    with xr.open_dataset(tmp_path / f"results{suffix}", **options) as results:
        xr.testing.assert_identical(results["fitted"].drop_vars("crs"), cube.rename("fitted"))
        assert results["crs"].crs_wkt == "WKT"


@pytest.mark.parametrize(("fill_value", "expected"), [(0, [0, -9]), (-9, [0, np.nan])])
def test_zarr_2_zero_is_not_missing(tmp_path, fill_value, expected):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    attributes = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    group.create_array(
        "data", data=np.array([[0.0, -9.0]] * 2), fill_value=fill_value, attributes=attributes
    )
    np.testing.assert_array_equal(ppf.read(tmp_path / "a.zarr")[0], expected)


def test_bare_zarr_array_keeps_its_dimension_names(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, dimension_names=["sample", "nm"])
    xr.testing.assert_equal(
        ppf.read(tmp_path / "a.zarr"), xr.DataArray(VALUES, dims=("sample", "nm"))
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_reads_the_finest_level(tmp_path, zarr_format):
    axes = [{"name": name, "unit": "micrometer"} for name in "tczyx"]
    levels = [
        {
            "path": str(n),
            "coordinateTransformations": [
                {"type": "scale", "scale": [1, 1, 3, 2**n / 4, 2**n / 4]}
            ],
        }
        for n in range(2)
    ]
    metadata = {"multiscales": [{"axes": axes, "datasets": levels}]}
    group = zarr.open_group(
        tmp_path / "a.ome.zarr",
        zarr_format=zarr_format,
        attributes=metadata if zarr_format == 2 else {"ome": metadata},
    )
    stack = CUBE.reshape(1, 2, 3, 8, 10)
    group["0"], group["1"] = stack, stack[..., ::2, ::2]
    y = ppf.read(tmp_path / "a.ome.zarr")
    np.testing.assert_array_equal(y, stack[0])
    assert y.dims == ("channel", "plane", "row", "column")
    assert (y["plane"].values.tolist(), y["row"][1], y["row"].units) == (
        [0, 3, 6],
        0.25,
        "micrometer",
    )


def test_oversized_or_ambiguous_input_raises_before_reading(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (50_000, 20_000), "f4", chunks=(1000, 1000))
    with pytest.raises(ValueError, match="over the limit"):
        ppf.read(tmp_path / "a.h5")
    assert ppf.read(tmp_path / "a.h5", chunked=True).shape == (50_000, 20_000)
    np.savez(tmp_path / "two.npz", a=VALUES, b=VALUES)
    with pytest.raises(ValueError, match="several arrays"):
        ppf.read(tmp_path / "two.npz")


@pytest.mark.parametrize(
    ("suffix", "write"),
    [(".npy", np.save), (".h5", lambda path, values: write_hdf5(path, {"data": values}))],
)
def test_chunked_array_pickles_without_its_values(tmp_path, suffix, write):
    values = np.tile(VALUES, (100, 10))
    write(tmp_path / f"a{suffix}", values)
    content = pickle.dumps(ppf.read(tmp_path / f"a{suffix}", chunked=True))
    assert len(content) < values.nbytes / 50
    np.testing.assert_array_equal(pickle.loads(content), values)


def test_unequal_recordings_are_labelled_by_rate(tmp_path):
    soundfile.write(tmp_path / "a.flac", VALUES[0], 8000)
    soundfile.write(tmp_path / "b.flac", VALUES[1, :7], 6000)
    y = ppf.read(tmp_path / "*.flac")
    assert y["sample_rate"].values.tolist() == [8000, 6000]
    assert y.isnull().sum("sample").values.tolist() == [0, 3]


def test_streamed_wav_is_not_truncated(tmp_path):
    soundfile.write(tmp_path / "a.wav", VALUES[0], 8000)
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_allclose(ppf.read(tmp_path / "a.wav"), VALUES[0], atol=1e-4)


def test_sound_and_its_uncertainty_share_a_gain(tmp_path):
    soundfile.write(tmp_path / "a.wav", VALUES.T, 8000)
    mean = xr.Dataset(
        {"signal": ("sample", 4 * VALUES[0]), "outliers": (("channel", "sample"), VALUES > 0.5)}
    )
    export_results(mean, ppf.read(tmp_path / "a.wav"), tmp_path, sd=mean[["signal"]] / 10)
    signal, uncertainty = (ppf.read(tmp_path / f"signal{suffix}.wav") for suffix in ("", "_sd"))
    assert signal.max() == pytest.approx(0.99)
    np.testing.assert_allclose(uncertainty, signal / 10, 1e-6)
    np.testing.assert_array_equal(np.load(tmp_path / "outliers.npy"), VALUES > 0.5)


def test_jcamp(tmp_path):
    spectrum = {
        "title": "test",
        "x": WAVELENGTHS,
        "y": VALUES[0],
        "xunits": "NANOMETERS",
        "yunits": "ABSORBANCE",
    }
    jcamp.writefile(tmp_path / "a.jdx", spectrum)
    y = ppf.read(tmp_path / "a.jdx")
    np.testing.assert_allclose(y, VALUES[0], atol=1e-4)
    np.testing.assert_allclose(y["wavelength"], WAVELENGTHS)
    assert (y.units, y["wavelength"].units) == ("absorbance", "nm")


@pytest.mark.filterwarnings("ignore:Due to '_pack_':DeprecationWarning")
def test_spc(tmp_path):
    spc_io = pytest.importorskip("spc_io")
    file = spc_io.SPC(xarray=spc_io.high_level.EvenAxis(400, 490, 10))
    for index, values in enumerate(VALUES):
        file.add_subfile(yarray=values, z=index)
    raw = file.to_spc_raw()
    raw.main_header.fxtype = type(raw.main_header.fxtype)(3)  # nanometres
    raw.calcuate_offsets()
    raw.main_header.flogoff = 0  # the library writes an empty log that it cannot read
    (tmp_path / "a.spc").write_bytes(raw._to_bytes_as_is())
    y = ppf.read(tmp_path / "a.spc")
    np.testing.assert_allclose(y, VALUES, 1e-6)
    np.testing.assert_allclose(y["wavelength"], WAVELENGTHS)
    (tmp_path / "a.spc").write_bytes((tmp_path / "a.spc").read_bytes()[:700])
    with pytest.raises(ValueError, match=r"a\.spc"):
        ppf.read(tmp_path / "a.spc")


def test_msa(tmp_path):
    axis = {
        "name": "Energy",
        "units": "eV",
        "size": 10,
        "offset": 400.0,
        "scale": 10.0,
        "navigate": False,
        "index_in_array": 0,
    }
    metadata = {"General": {"title": "test"}, "Signal": {"signal_type": ""}}
    msa.file_writer(
        tmp_path / "a.msa",
        {"data": VALUES[0], "axes": [axis], "metadata": metadata, "original_metadata": {}},
    )
    y = ppf.read(tmp_path / "a.msa")
    np.testing.assert_allclose(y, VALUES[0], atol=1e-6)
    assert (y["Energy"].values.tolist(), y["Energy"].units) == (WAVELENGTHS.tolist(), "eV")
    (tmp_path / "a.msa").write_bytes((tmp_path / "a.msa").read_bytes()[:-70])
    with pytest.raises(ValueError, match=r"a\.msa.*truncated"):
        ppf.read(tmp_path / "a.msa")


def test_hyperspy_spectrum_image_has_its_energies_as_channels(tmp_path):
    with h5py.File(tmp_path / "a.hspy", "w") as file:
        file.attrs.update(file_format="HyperSpy", file_format_version="3.1")
        signal = file.create_group("Experiments/map")
        signal["data"] = CUBE
        for name in ("metadata/General", "metadata/Signal", "original_metadata"):
            signal.create_group(name)
        for index, (name, units) in enumerate([("y", "um"), ("x", "um"), ("Energy", "keV")]):
            axis = {
                "name": name,
                "units": units,
                "size": CUBE.shape[index],
                "scale": 0.5,
                "offset": 1.0,
            }
            signal.create_group(f"axis-{index}").attrs.update(axis, navigate=index < 2)
    y = ppf.read(tmp_path / "a.hspy")
    assert y.dims == ("Energy", "row", "column")
    np.testing.assert_array_equal(y.transpose(..., "Energy"), CUBE)
    export_results(
        xr.Dataset({"sources": y[:2].drop_vars("Energy").rename(Energy="source")}), y, tmp_path
    )
    assert ppf.read(tmp_path / "sources.tif").attrs["voxel_size"] == {"row": 0.5, "column": 0.5}
