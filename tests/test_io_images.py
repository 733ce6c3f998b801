"""Images, cubes and their world coordinates, checked against tifffile, astropy and GDAL."""

import gzip

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import IFDRational

import ppfusion as ppf
from ppfusion.io.exporting import export_results

RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 65535, (6, 8, 3), np.uint16)
CUBE = RNG.integers(1, 1000, (5, 16, 20), np.uint16)
CROP = {"row": slice(3, 12), "column": slice(5, 17)}
CELESTIAL = {
    "CTYPE1": "RA---TAN",
    "CTYPE2": "DEC--TAN",
    "CRVAL1": 250.0,
    "CRVAL2": 36.0,
    "CRPIX1": 4.0,
    "CRPIX2": 7.0,
    "CD1_1": -0.01,
    "CD1_2": 0.002,
    "CD2_1": 0.002,
    "CD2_2": 0.01,
}
SPECTRAL = {"CTYPE3": "WAVE", "CUNIT3": "Angstrom", "CRVAL3": 5000.0, "CRPIX3": 1.0, "CD3_3": 2.0}
SIP = {
    "CTYPE1": "RA---TAN-SIP",
    "CTYPE2": "DEC--TAN-SIP",
    "A_ORDER": 2,
    "B_ORDER": 2,
    "A_2_0": 1e-3,
    "B_0_2": 1e-3,
}


def export_sources(y, directory, source_count=None, **indexers):
    """Export the data as a deconvolution would return them, or as separated sources."""
    sources = y.isel(indexers).astype(np.float32).drop_attrs(deep=False)
    if source_count is None:
        sources = sources.expand_dims("source")
    else:
        dim = y.dims[0]
        sources = sources[:source_count].drop_vars(dim, errors="ignore").rename({dim: "source"})
    export_results(xr.Dataset({"sources": sources}), y.isel(indexers), directory)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_colour_keeps_its_depth_and_alpha_is_a_mask(tmp_path, suffix):
    alpha = np.full((6, 8, 1), 65535, np.uint16)
    alpha[0, 0] = 0
    imagecodecs.imwrite(
        tmp_path / f"a{suffix}",
        np.dstack([RGB, alpha]),
        **({"photometric": "rgb", "extrasample": 2} if suffix == ".tif" else {}),
    )
    y = ppf.read(tmp_path / f"a{suffix}")
    assert y.dims == ("row", "column", "colour")
    np.testing.assert_array_equal(y, np.where(alpha, RGB, np.nan))


def write_jpeg(path, pixels, orientation=1, **settings):
    exif = Image.Exif()
    exif[274] = orientation
    tags = {"time": 0x829A, "f_number": 0x829D, "iso": 0x8827}
    exif.get_ifd(0x8769).update({tags[name]: value for name, value in settings.items()})
    Image.fromarray(pixels).save(path, exif=exif, quality=100)


def test_exif_orients_an_image(tmp_path):
    upright = np.repeat(np.arange(0, 256, 16, np.uint8)[:, None], 8, 1)
    write_jpeg(tmp_path / "a.jpg", np.rot90(upright), orientation=6, time=0.25)
    y = ppf.read(tmp_path / "a.jpg")
    np.testing.assert_allclose(y, upright, atol=2)
    assert y.attrs["exposure_time"] == 0.25


def test_exposure_accounts_for_iso_and_aperture(tmp_path):
    for index, (speed, iso, f_number) in enumerate([(100, 100, 8), (50, 200, 8), (50, 200, 4)]):
        settings = {"time": IFDRational(1, speed), "iso": iso, "f_number": IFDRational(f_number)}
        write_jpeg(tmp_path / f"{index}.jpg", np.zeros((8, 8), np.uint8), **settings)
    np.testing.assert_allclose(ppf.read(tmp_path / "*.jpg")["exposure_time"], [0.01, 0.04, 0.16])
    assert ppf.read(tmp_path / "2.jpg").attrs["exposure_time"] == pytest.approx(2 / 50 / 16)


def test_png_is_not_subject_to_the_size_limit_of_pillow(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    np.testing.assert_array_equal(ppf.read(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize(
    ("suffix", "output"), [(".png", ".png"), (".jpg", ".png"), (".tif", ".tif")]
)
def test_colour_profile_reaches_the_result(tmp_path, suffix, output):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray((RGB >> 8).astype(np.uint8)).save(tmp_path / f"a{suffix}", icc_profile=profile)
    export_sources(ppf.read(tmp_path / f"a{suffix}"), tmp_path)
    if output == ".png":
        with Image.open(tmp_path / "sources.png") as image:
            assert image.info["icc_profile"] == profile
    else:
        with tifffile.TiffFile(tmp_path / "sources.tif") as file:
            assert (file.pages.first.iccprofile, file.series[0].axes) == (profile, "YXS")


def test_fractions_from_png_bands_are_visible_and_exact(tmp_path):
    for index, band in enumerate(CUBE):
        (tmp_path / f"band{index}.png").write_bytes(imagecodecs.png_encode(band))
    y = ppf.read(tmp_path / "band*.png")
    export_sources((y / 1000).assign_attrs(y.attrs), tmp_path, source_count=2)
    assert imagecodecs.imread(tmp_path / "sources_1.png").max() > 60000
    np.testing.assert_allclose(tifffile.imread(tmp_path / "sources.tif"), CUBE[:2] / 1000, 1e-6)


@pytest.mark.parametrize("convention", ["imagej", "ome"])
def test_hyperstack_keeps_its_axes_and_voxel_size(tmp_path, convention):
    stack = RNG.integers(0, 1000, (7, 2, 6, 8), np.uint16)
    calibration = (
        {"spacing": 0.3, "unit": "um"}
        if convention == "imagej"
        else {"PhysicalSizeZ": 0.3, "PhysicalSizeY": 0.1, "PhysicalSizeX": 0.2}
    )
    tifffile.imwrite(
        tmp_path / "a.tif",
        stack,
        resolution=(5, 10),
        metadata={"axes": "ZCYX"} | calibration,
        **{convention: True},
    )
    y = ppf.read(tmp_path / "a.tif")
    assert y.dims == ("channel", "plane", "row", "column")
    assert y.attrs["voxel_size"] == pytest.approx({"plane": 0.3, "row": 0.1, "column": 0.2})
    export_sources(y, tmp_path, source_count=2)
    with tifffile.TiffFile(tmp_path / "sources.tif") as file:
        assert (file.series[0].axes, file.series[0].kind) == ("ZCYX", convention)
        np.testing.assert_array_equal(file.asarray(), stack)
    assert ppf.read(tmp_path / "sources.tif").attrs["voxel_size"] == y.attrs["voxel_size"]


def test_interleaved_bands_read_back_equal(tmp_path):
    pixels = np.moveaxis(CUBE, 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    y = ppf.read(tmp_path / "a.tif")
    np.testing.assert_array_equal(y, CUBE)
    export_sources(y, tmp_path)
    with tifffile.TiffFile(tmp_path / "sources.tif") as file:
        assert len(file.pages) == 1
        np.testing.assert_array_equal(file.asarray(), pixels)


def test_photometric_interpretations(tmp_path):
    path, grey, rgb = (
        tmp_path / "a.tif",
        (RGB[..., 0] >> 8).astype(np.uint8),
        (RGB >> 8).astype(np.uint8),
    )
    tifffile.imwrite(path, 255 - grey, photometric="miniswhite")
    np.testing.assert_array_equal(ppf.read(path), grey)
    ramp = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(path, grey, colormap=ramp)
    np.testing.assert_array_equal(ppf.read(path), grey)
    palette = RNG.integers(0, 65535, (3, 256), np.uint16)
    tifffile.imwrite(path, grey, colormap=palette)
    np.testing.assert_array_equal(ppf.read(path), palette.T[grey])
    planes = np.concatenate([np.moveaxis(rgb, -1, 0), np.full((1, 6, 8), 255, np.uint8)])
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", extrasamples=[2])
    np.testing.assert_array_equal(ppf.read(path), rgb)
    tifffile.imwrite(path, np.full((16, 16, 3), [200, 30, 90], np.uint8), compression="jpeg")
    np.testing.assert_allclose(ppf.read(path)[0, 0], [200, 30, 90], atol=2)
    for mode, name in (("CMYK", "SEPARATED"), ("YCbCr", "YCBCR"), ("LAB", "CIELAB")):
        Image.new(mode, (8, 8)).save(path)
        with pytest.raises(ValueError, match=name):
            ppf.read(path)


@pytest.mark.parametrize(
    ("driver", "suffix", "output"), [("GTiff", ".tif", ".tif"), ("ENVI", ".img", ".dat")]
)
@pytest.mark.parametrize("crop", [{}, CROP], ids=["whole", "cropped"])
@pytest.mark.parametrize("angle", [0, 20])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_gdal_places_the_result(tmp_path, driver, suffix, output, crop, angle):
    transform = (
        rasterio.Affine.translation(4e6, 3e6)
        @ rasterio.Affine.rotation(angle)
        @ rasterio.Affine.scale(30, -30)
    )
    values = CUBE.copy()
    values[:, 4, 6] = 0
    profile = {
        "width": 20,
        "height": 16,
        "count": 5,
        "dtype": "uint16",
        "crs": "EPSG:3035",
        "nodata": 0,
    }
    with rasterio.open(
        tmp_path / f"a{suffix}", "w", driver, transform=transform, **profile
    ) as file:
        file.write(values)
        file.scales, file.offsets = [0.5] * 5, [0, 1, 2, 3, 4]
    y = ppf.read(tmp_path / f"a{suffix}")
    expected = np.where(values, values / 2 + np.arange(5)[:, None, None], np.nan)
    np.testing.assert_array_equal(y, expected)
    export_sources(y, tmp_path, source_count=2, **crop)
    with (
        rasterio.open(tmp_path / f"a{suffix}") as source,
        rasterio.open(tmp_path / f"sources{output}") as result,
    ):
        assert result.crs == source.crs
        np.testing.assert_allclose(
            result.xy(1, 2), source.xy(4, 7) if crop else source.xy(1, 2), atol=1e-3, rtol=0
        )
        np.testing.assert_array_equal(result.read(), y.isel(crop)[:2])


def test_envi_bad_bands_scale_factor_and_default_byte_order(tmp_path):
    RGB.tofile(tmp_path / "cube.dat")
    header = "ENVI\nsamples = 8\nlines = 6\nbands = 3\ndata type = 12\ninterleave = bip\n"
    header += "wavelength = {1, 2, 4}\nbbl = {1, 0, 1}\nreflectance scale factor = 1000\n"
    (tmp_path / "cube.hdr").write_text(header)
    for name in ("cube.hdr", "cube.dat"):
        cube = ppf.read(tmp_path / name)
        np.testing.assert_allclose(cube.transpose(..., "band"), RGB * [1e-3, np.nan, 1e-3], 1e-6)
        assert cube["band"].values.tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("shape", "cards", "source_count"),
    [
        ((16, 20), CELESTIAL, None),
        ((16, 20), CELESTIAL | SIP, None),
        ((1, 1, 16, 20), CELESTIAL | SPECTRAL, None),
        ((5, 16, 20), CELESTIAL | SPECTRAL, 2),
        ((5, 1, 16, 20), CELESTIAL, 2),
        ((5, 16, 20), CELESTIAL | SPECTRAL, 1),
    ],
)
@pytest.mark.parametrize("crop", [{}, CROP], ids=["whole", "cropped"])
def test_astropy_places_the_result(tmp_path, shape, cards, source_count, crop):
    values = CUBE.ravel()[: np.prod(shape)].reshape(shape)
    fits.writeto(tmp_path / "a.fits", values, fits.Header(cards | {"OBJECT": "M13"}))
    y = ppf.read(tmp_path / "a.fits")
    export_sources(y, tmp_path, source_count, **crop)
    header = fits.getheader(tmp_path / "sources.fits")
    expected = WCS(
        fits.Header({k: v for k, v in cards.items() if k not in SPECTRAL})
    ).pixel_to_world(*((7, 4) if crop else (2, 1)))
    assert WCS(header).celestial.pixel_to_world(2, 1).separation(expected).arcsec < 1e-6
    assert header["OBJECT"] == "M13"
    assert WCS(header).has_spectral == (shape[0] == 1)
    expected_values = y.isel(crop)[:source_count].squeeze()
    np.testing.assert_array_equal(
        fits.getdata(tmp_path / "sources.fits").squeeze(), expected_values
    )


def test_separated_frames_keep_their_distortion(tmp_path):
    for index in range(3):
        fits.writeto(tmp_path / f"a{index}.fits", CUBE[index], fits.Header(CELESTIAL | SIP))
    export_sources(ppf.read(tmp_path / "a?.fits"), tmp_path, source_count=2)
    expected = WCS(fits.Header(CELESTIAL | SIP)).pixel_to_world(15, 2)
    for index in range(2):
        values, header = fits.getdata(tmp_path / "sources.fits", index, header=True)
        assert WCS(header).pixel_to_world(15, 2).separation(expected).arcsec < 1e-6
        np.testing.assert_array_equal(values, CUBE[index])


def test_fused_image_takes_the_wcs_of_the_frame_on_its_grid(tmp_path):
    for index in range(3):
        header = fits.Header(CELESTIAL | {"CRPIX1": 4.0 - index})
        fits.writeto(tmp_path / f"a{index}.fits", CUBE[0, :, index : index + 16], header)
    y = ppf.read(tmp_path / "a?.fits")
    signal = -y.isel(channel=1, drop=True).astype(float).drop_attrs()
    export_results(xr.Dataset({"signal": signal, "kernels": ("channel", np.ones(3))}), y, tmp_path)
    assert fits.getheader(tmp_path / "signal.fits")["CRPIX1"] == 3


def test_fits_spectra_must_share_their_wavelengths(tmp_path):
    cards = {"CTYPE1": "WAVE", "CUNIT1": "Angstrom", "CRVAL1": 5000.0, "CRPIX1": 2.0, "CDELT1": 2.0}
    for index in range(2):
        fits.writeto(tmp_path / f"a{index}.fits", CUBE[index, 0], fits.Header(cards))
    y = ppf.read(tmp_path / "a?.fits")
    assert (y["bin"].values[:2].tolist(), y["bin"].units) == ([4998, 5000], "Angstrom")
    export_sources(y, tmp_path, source_count=2, bin=slice(4, None))
    wcs = WCS(fits.getheader(tmp_path / "sources.fits")).spectral
    assert wcs.pixel_to_world(0).to_value("Angstrom") == pytest.approx(5006)
    fits.writeto(tmp_path / "a2.fits", CUBE[2, 0], fits.Header(cards | {"CRVAL1": 5001.0}))
    with pytest.raises(ValueError, match=r"a0\.fits and a2\.fits differ"):
        ppf.read(tmp_path / "a?.fits")


def test_fits_logarithmic_and_tabulated_wavelengths(tmp_path):
    expected = 10 ** (3.5 + 1e-4 * np.arange(20))
    cards = {"CRVAL1": 3.5, "CD1_1": 1e-4, "DC-FLAG": 1}
    fits.writeto(tmp_path / "iraf.fits", CUBE[0, 0], fits.Header(cards))
    cards = {
        "CTYPE1": "WAVE-LOG",
        "CUNIT1": "nm",
        "CRPIX1": 1,
        "CRVAL1": expected[0],
        "CDELT1": expected[0] * 1e-4 * np.log(10),
    }
    fits.writeto(tmp_path / "log.fits", CUBE[0, 0], fits.Header(cards))
    table = np.rec.fromarrays(
        [CUBE[0, 0].astype(float), np.log10(expected)], names=["flux", "loglam"]
    )
    fits.BinTableHDU(table).writeto(tmp_path / "table.fits")
    for name in ("iraf", "log", "table"):
        y = ppf.read(tmp_path / f"{name}.fits")
        np.testing.assert_array_equal(y, CUBE[0, 0])
        np.testing.assert_allclose(y["bin"], expected)


def test_fits_extensions_of_one_name_need_a_variable(tmp_path):
    primary = fits.PrimaryHDU(header=fits.Header({"EXPTIME": 30.0}))
    extensions = [fits.ImageHDU(CUBE[ver], name="SCI", ver=ver) for ver in (1, 2)]
    fits.HDUList([primary, *extensions]).writeto(tmp_path / "a.fits")
    with pytest.raises(ValueError, match=r"SCI,1 .*SCI,2 .*--variable"):
        ppf.read(tmp_path / "a.fits")
    for variable in ("SCI,2", "2"):
        y = ppf.read(tmp_path / "a.fits", variable=variable)
        np.testing.assert_array_equal(y, CUBE[2])
        assert y.attrs["exposure_time"] == 30


def test_compressed_fits_and_blank_values(tmp_path):
    header = fits.Header({"BLANK": int(CUBE[0, 0, 0]) - 32768})
    fits.writeto(tmp_path / "a.fits", CUBE[0], header)
    (tmp_path / "a.fits.gz").write_bytes(gzip.compress((tmp_path / "a.fits").read_bytes()))
    np.testing.assert_array_equal(
        ppf.read(tmp_path / "a.fits.gz"), np.where(CUBE[0] == CUBE[0, 0, 0], np.nan, CUBE[0])
    )
    fits.CompImageHDU(CUBE[0]).writeto(tmp_path / "a.fits.fz")
    export_sources(ppf.read(tmp_path / "a.fits.fz"), tmp_path)
    np.testing.assert_array_equal(fits.getdata(tmp_path / "sources.fits"), CUBE[0])


def test_masks_kernels_and_uncertainty_go_by_their_dimensions(tmp_path):
    fits.writeto(tmp_path / "a.fits", CUBE[0], fits.Header(CELESTIAL | {"BUNIT": "adu"}))
    y = ppf.read(tmp_path / "a.fits")
    image = y.drop_attrs().astype(float)
    mean = xr.Dataset(
        {
            "sources": image.expand_dims("source").assign_attrs(units="adu"),
            "any_mask": image > 500,
            "kernels": (("channel", "row_offset", "column_offset"), np.ones((1, 3, 3))),
            "noise_sd": 2.0,
        }
    )
    directory = tmp_path / "out"
    directory.mkdir()
    export_results(mean, y, directory, sd=mean[["sources"]] / 8)
    names = {"sources.fits", "sources_sd.fits", "any_mask.fits", "kernels.tif", "noise_sd.csv"}
    assert {path.name for path in directory.iterdir()} == names
    np.testing.assert_array_equal(fits.getdata(directory / "sources_sd.fits"), CUBE[0] / 8)
    mask, header = fits.getdata(directory / "any_mask.fits", header=True)
    np.testing.assert_array_equal(mask, CUBE[0] > 500)
    assert (header["CRVAL1"], header.get("BUNIT")) == (250, None)
    assert fits.getheader(directory / "sources.fits")["BUNIT"] == "adu"
