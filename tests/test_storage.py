import json
from pathlib import Path
from urllib.parse import unquote

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import ppfusion as ppf
from ppfusion import priors
from ppfusion.storage.record import FORMAT_VERSION
from ppfusion.storage.values import decode_json_value, encode_json_value

SAVED_FITS = sorted(Path(__file__).parent.glob("saved/*.nc"))
for_each_saved_fit = pytest.mark.parametrize("path", SAVED_FITS, ids=lambda path: path.stem)


@pytest.fixture
def saved_path(labelled_fit, tmp_path):
    labelled_fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_saved_fit_loads_identically(labelled_fit, saved_path):
    loaded = ppf.load(saved_path)
    for name in ("observed", "mean", "sd", "history"):
        xr.testing.assert_identical(getattr(loaded, name), getattr(labelled_fit, name))
    assert (loaded.elbo, loaded.converged, loaded.method) == (labelled_fit.elbo, True, "ensemble")
    np.testing.assert_equal(
        loaded.problem.options.to_kwargs(), labelled_fit.problem.options.to_kwargs()
    )
    np.testing.assert_equal(loaded.posterior.params, labelled_fit.posterior.params)


def test_plain_xarray_reads_means_with_units(labelled_fit, saved_path):
    with xr.open_dataset(saved_path, group="mean", engine="h5netcdf") as mean:
        assert mean["sources"].attrs["units"] == "counts"
        assert mean[mean["sources"].dims[1]].attrs["units"] == "1/cm"
        np.testing.assert_array_equal(mean["sources"], labelled_fit.mean["sources"])


def test_header_names_no_class(saved_path):
    with h5py.File(saved_path) as file:
        text = file.attrs["header"]
    header = json.loads(text)
    assert header["model"] == "separation"
    assert header["options"]["mixing_prior"]["prior"] == "half_laplace"
    assert "Problem" not in text
    assert "Laplace" not in text


def round_trip_json(value):
    return decode_json_value(json.loads(json.dumps(value, default=encode_json_value)))


@pytest.mark.parametrize("prior", priors.NAMED.values(), ids=priors.NAMED)
def test_named_prior_survives_json(prior):
    assert round_trip_json(prior) == prior


def test_user_prior_is_saved_as_its_pieces():
    class TwoRates(priors.Prior):
        def pieces(self, hyper):
            return ppf.distributions.Pieces(jnp.array([0.25, 0.75]), jnp.array([1.0, 8.0]))

    assert round_trip_json(TwoRates()) == priors.Fixed((0.25, 0.75), (1.0, 8.0))


def test_save_never_overwrites_or_leaves_partial_file(labelled_fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    path.write_text("earlier")
    with pytest.raises(FileExistsError, match="overwrite"):
        labelled_fit.save(path)

    def write_and_interrupt(fit, temporary_path):
        temporary_path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("ppfusion.storage.writer.write_fit", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        labelled_fit.save(path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_load_refuses_later_format(saved_path):
    with h5py.File(saved_path, "r+") as file:
        file.attrs["ppfusion_format"] = 99
    with pytest.raises(ValueError, match="format version 99"):
        ppf.load(saved_path)


@pytest.mark.parametrize("kept_fraction", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_load_names_damaged_file(saved_path, kept_fraction, is_truncated):
    content = saved_path.read_bytes()
    kept = content[: int(kept_fraction * len(content))]
    saved_path.write_bytes(kept if is_truncated else kept.ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=r"fit\.nc as a saved fit"):
        ppf.load(saved_path)


@for_each_saved_fit
def test_released_fit_opens_unchanged_and_saves_again(path, tmp_path):
    loaded = ppf.load(path)
    with xr.open_datatree(path, engine="h5netcdf", phony_dims="sort") as stored:
        for name, values in stored["mean"].data_vars.items():
            np.testing.assert_array_equal(loaded.part.mean[unquote(name)], values)
        assert loaded.elbo == stored["history"]["terms"].sum()
    loaded.save(tmp_path / "again.nc")
    xr.testing.assert_identical(ppf.load(tmp_path / "again.nc").mean, loaded.mean)


@pytest.mark.slow
# The chains of the saved abundance fit mix slowly, which `sd` rightly reports.
@pytest.mark.filterwarnings("ignore:The draws behind sd and interval are unreliable")
@for_each_saved_fit
def test_released_fit_computes_results_on_demand(path):
    fit = ppf.load(path).part
    with np.load(path.with_name("predictions.npz")) as released:  # every 37th cell
        expected = released[path.stem]
    tolerance = 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(fit.predict().values.ravel()[::37], expected, atol=tolerance)
    assert np.nanmedian(np.abs(fit.residuals)) < 1.2
    if path.stem.startswith(f"{FORMAT_VERSION}-"):
        return  # Each model's own tests draw from fits of the current format, and report them.
    for name in {"sources", "signal", "slope"} & fit.mean.keys():
        assert np.isfinite(fit.sd[name]).all()
        assert 0 < fit.sd[name].mean() < 0.3 * abs(fit.mean[name]).max()
    assert "</html>" in fit._repr_html_().replace("&lt;", "<").replace("&gt;", ">")
