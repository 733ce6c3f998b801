"""The commands: their results, their errors, and what they do to the output directory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage

import ppfusion as ppf
from ppfusion.cli import main, output
from ppfusion.cli.output import MANIFEST_NAME, OutputDirectory


@pytest.fixture
def csv(table, tmp_path):
    path = tmp_path / "spectra.csv"
    names = ["=1+1", *(f"s{n}" for n in range(1, 60))]
    pd.DataFrame(table.y, names, np.arange(400, 440)).to_csv(path)
    return str(path)


@pytest.fixture
def forbid_fitting(monkeypatch):
    monkeypatch.setattr(ppf, "fit", lambda *_, **__: pytest.fail("fitted"), raising=False)


def list_names(directory):
    return {path.name for path in directory.iterdir()} - {MANIFEST_NAME}


def test_separate_writes_a_fit_a_report_and_tables(csv, table_fit, tmp_path, capsys):
    directory = tmp_path / "out"
    assert main(["separate", csv, "-o", str(directory), "--uncertainty"]) == 0
    fit = ppf.load(directory / "fit.nc")
    assert fit.elbo == pytest.approx(table_fit.elbo, abs=0.5)
    for name, expected in (("sources", fit.mean), ("sources_sd", fit.sd)):
        actual = pd.read_csv(directory / f"{name}.csv", index_col=0)
        np.testing.assert_allclose(actual, expected["sources"], 1e-3)
        assert float(actual.columns[0]) == 400
    assert pd.read_csv(directory / "mixing.csv").iloc[0, 0] == "'=1+1"

    report = (directory / "report.html").read_bytes()
    capsys.readouterr()
    assert main(["separate", csv, "-o", str(directory), "--num-sources", "2"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (directory / "report.html").read_bytes() == report

    assert main(["separate", csv, "-o", str(directory), "--overwrite"]) == 0
    assert "sources.csv" in list_names(directory)
    assert "sources_sd.csv" not in list_names(directory)


def test_compare_writes_its_table(csv, tmp_path):
    assert main(["compare", csv, "-o", str(tmp_path), "--num-sources", "2-4"]) == 0
    assert pd.read_csv(tmp_path / "comparison.csv", index_col=0)["elbo"].idxmax() == 3


@pytest.mark.slow
def test_deconvolve_returns_each_stain_in_order(tmp_path):
    rng, scene = np.random.default_rng(0), np.zeros((2, 40, 40))
    for stain in scene:
        stain[tuple(rng.integers(5, 35, (2, 8)))] = 20000
    kernel = np.outer(*[np.exp(-0.5 * (np.arange(-3, 4) / 1.2) ** 2)] * 2)
    y = rng.poisson(ndimage.convolve(scene, kernel[None] / kernel.sum()) + 100).astype(np.uint16)
    metadata = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite(tmp_path / "cells.tif", y, imagej=True, resolution=(10, 10), metadata=metadata)
    np.save(tmp_path / "psf.npy", kernel)
    arguments = [str(tmp_path / "cells.tif"), "--kernel", str(tmp_path / "psf.npy")]
    assert main(["deconvolve", *arguments, "-o", str(tmp_path / "out")]) == 0
    restored = ppf.read(tmp_path / "out/sources.tif")
    assert restored.attrs["tiff_axes"]["channel"] == "C"
    assert restored.attrs["voxel_size"] == {"row": 0.1, "column": 0.1}
    for actual, expected in zip(restored.values, scene, strict=True):
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.csv", None, "No such file"),
        ("empty.csv", b"", "empty"),
        ("flat.csv", b"1,1\n1,1\n", "constant"),
        ("notes.doc", b"text", "unsupported file format"),
        ("broken.npz", b"not an archive", "Cannot read"),
    ],
)
def test_bad_file_prints_one_line(tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["separate", str(tmp_path / name), "-o", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("forbid_fitting")
@pytest.mark.parametrize("role", ["data", "link", "option"])
def test_overwrite_never_replaces_an_input(csv, tmp_path, capsys, role):
    path, content = tmp_path / "sources.csv", Path(csv).read_bytes()
    path.write_bytes(content)
    (tmp_path / "link.csv").symlink_to(path)
    arguments = {
        "data": [path],
        "link": [tmp_path / "link.csv"],
        "option": [csv, "--known-sources", path],
    }
    assert main(["separate", *map(str, arguments[role]), "-o", str(tmp_path), "--overwrite"]) == 1
    assert "would be replaced" in capsys.readouterr().err
    assert path.read_bytes() == content


@pytest.mark.usefixtures("forbid_fitting")
def test_overwrite_never_replaces_the_header_of_an_input(tmp_path, capsys):
    (tmp_path / "sources.img").write_bytes(bytes(8))
    (tmp_path / "sources.hdr").write_text("ENVI")
    assert (
        main(["separate", str(tmp_path / "sources.img"), "-o", str(tmp_path), "--overwrite"]) == 1
    )
    assert "sources.hdr has the name of a result" in capsys.readouterr().err


@pytest.mark.usefixtures("forbid_fitting")
def test_output_directory_is_checked_before_fitting(csv, tmp_path, capsys, monkeypatch):
    (tmp_path / "mixing.csv").write_text("the user's own")
    for directory, cause in ((tmp_path, "mixing.csv exists"), (f"{csv}/out", "is a file")):
        assert main(["separate", csv, "-o", str(directory)]) == 1
        assert cause in capsys.readouterr().err

    def deny_access(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(output, "TemporaryDirectory", deny_access)  # root can write anywhere
    assert main(["separate", csv, "-o", str(tmp_path / "out")]) == 1
    assert "Cannot write to the output directory" in capsys.readouterr().err


def publish_files(output_directory, *names):
    with output_directory.stage_results() as directory:
        for name in names:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text("result")


def test_overwrite_removes_only_unedited_results_of_the_last_run(tmp_path):
    publish_files(OutputDirectory(tmp_path, False), "stale", "edited", "input", "a.zarr/old")
    (tmp_path / "edited").write_text("annotated")
    (tmp_path / "notes").write_text("result")
    publish_files(OutputDirectory(tmp_path, True, [tmp_path / "input"]), "a.zarr/new")
    assert list_names(tmp_path) == {"edited", "input", "notes", "a.zarr"}
    assert list_names(tmp_path / "a.zarr") == {"new"}


def test_failed_or_clashing_run_changes_nothing(tmp_path):
    (tmp_path / "data").write_text("measured")
    directory = OutputDirectory(tmp_path, True, [tmp_path / "data"])
    with pytest.raises(ValueError, match="would be replaced"):
        publish_files(directory, "a", "data")
    with pytest.raises(KeyboardInterrupt), directory.stage_results() as staging:
        (staging / "a").write_text("partial")
        raise KeyboardInterrupt
    assert list_names(tmp_path) == {"data"}
    assert (tmp_path / "data").read_text() == "measured"


def run_with_import_log(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ppfusion", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    text, modules = run_with_import_log("--help")
    assert "separate" in text
    assert "argparse" in modules
    assert not modules & {"jax", "xarray", "matplotlib"}


def test_info_describes_a_file_without_importing_jax(tmp_path):
    rows = "".join(f"{400 + n},{n % 3},{n % 2 or ''}\n" for n in range(8))
    (tmp_path / "a.csv").write_text("wavelength,a,b\nnm,counts,counts\n" + rows)
    text, modules = run_with_import_log("info", str(tmp_path / "a.csv"))
    expected_lines = {
        "a.csv (text): 2 channel x 8 wavelength, float64",
        "  channel: a, b",
        "  wavelength: 400, 401, 402, ..., 407 nm",
        "  units: counts",
        "  missing cells: 4 of 16 (25.0%)",
    }
    assert expected_lines <= set(text.splitlines())
    assert "xarray" in modules
    assert "jax" not in modules


def test_info_describes_each_file_if_they_differ(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.ones(3))
    np.save(tmp_path / "b.npy", np.ones(4))
    assert main(["info", str(tmp_path / "*.npy")]) == 0
    text = capsys.readouterr().out
    assert "b.npy (NumPy array): 4 bin" in text
    assert "differ in shape" in text


def test_separate_prints_choices_and_failed_checks(csv, tmp_path, capsys):
    options = "--num-sources", "2", "--model-error", "0.01", "--no-drift"
    assert main(["separate", csv, "-o", str(tmp_path / "out"), *options]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("Failed check (count)") == 1
    assert "outliers: omitted (over included" in printed.out
    assert ppf.load(tmp_path / "out/fit.nc").problem.options.model_error == 0.01
