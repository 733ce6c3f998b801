import warnings
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import ppfusion as ppf
from analysis import rooms
from analysis.scores import source_snr
from ppfusion import simulate
from ppfusion.chunked import config
from ppfusion.chunked.blocks import BlockSet
from ppfusion.chunked.layout import _align_chunks, label_axes, rechunk_blocks
from ppfusion.chunked.part import load_active_window
from ppfusion.chunked.passes import run_passes
from ppfusion.cli import main
from ppfusion.inference.coordinate_ascent import SweepResult
from ppfusion.results.families import FAMILIES


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    sizes = {"max_block_cell_count": 2**13, "part_cell_count": 2**13, "min_part_pixel_count": 1}
    monkeypatch.setattr(config, "CONFIG", config.ChunkedConfig(**sizes))


@pytest.fixture
def large_blocks(monkeypatch, small_blocks):
    monkeypatch.setattr(config, "CONFIG", replace(config.CONFIG, max_block_cell_count=2**17))


@pytest.fixture(scope="module")
def cube():
    return simulate.drawings(seed=1, size=64)


def test_chunked_fit_matches_in_memory_fit_and_stays_lazy(cube, tmp_path):
    fit = ppf.separate(da.from_array(cube.y, (2, 32, 32)))
    assert fit.mean["sources"].chunks is not None
    chunked, in_memory = (
        source_snr(cube.sources, one.mean["sources"]) for one in (fit, ppf.separate(cube.y))
    )
    assert chunked.mean() > in_memory.mean() - 0.5
    assert fit.num_sources == len(cube.sources)
    assert np.std(fit.predict() - cube.y) < 0.11 * cube.y.std()
    fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    assert loaded.mean["sources"].chunks is not None
    xr.testing.assert_allclose(loaded.mean, fit.mean)
    assert loaded.elbo == fit.elbo
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf") as stored:
        assert stored["full_grid/sources"].dims == ("source", "row", "column")
        assert stored["full_grid_sd/sources"].dims == ("source", "row", "column")
        np.testing.assert_array_equal(stored["full_grid_sd/sources"], loaded.full_grid_sd)


def simulate_pixels(seed, faint_level=0.0):
    """Return 32 channels of 3 sources, and of a fourth at `faint_level`."""
    rng = np.random.default_rng(seed)
    sources = rng.exponential(size=(4, 8192)) * (rng.random((4, 8192)) < 0.5)
    clean = (rng.gamma(1, size=(32, 4)) * [1, 1, 1, faint_level]) @ sources
    return (clean + 0.05 * rng.normal(size=clean.shape)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("is_clean", [True, False])
@pytest.mark.usefixtures("large_blocks")
def test_passes_reach_bound_and_spread_of_in_memory_fit(is_clean):
    y, rng = simulate_pixels(0), np.random.default_rng(1)
    if not is_clean:
        y[rng.random(y.shape) < 0.002] += 10
        y = np.where(rng.random(y.shape) < 0.03, np.nan, y + 2)
    options = {"noise": "gaussian" if is_clean else "outliers", "model_error": 0}
    expected = ppf.separate(y, num_sources=3, prior="sparse", **options)
    fit = ppf.separate(da.from_array(y, (32, 4096)), num_sources=3, prior="sparse", **options)
    assert fit.part.observed.size < y.size / 30
    assert fit.elbo == pytest.approx(expected.elbo, rel=2e-4 if is_clean else 1e-3)
    np.testing.assert_allclose(fit.mean["mixing"], expected.mean["mixing"], atol=0.01)
    if is_clean:
        is_present = expected.mean["sources"].values > 0.5
        ratios = (fit.sd["sources"].values / expected.sd["sources"].values)[is_present]
        assert 0.85 < np.median(ratios) < 1.15


@pytest.mark.slow
@pytest.mark.usefixtures("large_blocks")
def test_source_too_faint_for_sample_is_found_in_all_blocks():
    y = simulate_pixels(0, faint_level=0.009)
    assert ppf.separate(y[:, :256]).num_sources == 3
    fit = ppf.separate(da.from_array(y, (32, 4096)))
    assert fit.num_sources == 4
    assert fit.choices[0].alternative == "3"
    assert fit.choices[0].margin > 10


def test_smooth_prior_is_refused(cube):
    with pytest.raises(ValueError, match="does not apply to chunked data"):
        ppf.separate(da.from_array(cube.y), prior="smooth")


def test_checkpoint_is_not_reused_after_unsampled_values_change(cube, tmp_path):
    fit = ppf.separate(da.from_array(cube.y, (5, 32, 32)), checkpoint=tmp_path)
    is_sampled = np.isin(cube.y[0], fit.part.observed[0])
    changed = np.where(is_sampled, cube.y, np.float32(0.999) * cube.y)
    ppf.separate(da.from_array(changed, (5, 32, 32)), checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_zarr_store_is_not_read_as_zeros_from_another_directory(cube, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    da.from_array(cube.y).to_zarr("cube.zarr")
    y = ppf.read("cube.zarr", chunked=True)
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(y, cube.y)
    with pytest.raises(ValueError, match="read as zeros"):
        ppf.separate(da.zeros_like(y.data))
    (tmp_path / "cube.zarr").rename(tmp_path / "moved.zarr")
    with pytest.raises(FileNotFoundError, match="cannot see"):
        y.compute()


def test_interrupted_run_resumes_and_recomputes_damaged_blocks(cube, tmp_path, monkeypatch):
    y, checkpoint = da.from_array(cube.y, (5, 32, 32)), tmp_path / "checkpoint"
    expected = ppf.separate(y).mean["sources"].values
    family, calls = FAMILIES["separation"], []

    def fail_on_third_block(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise MemoryError
        return family.block_processor.process_block(*arguments)

    processor = replace(family.block_processor, process_block=fail_on_third_block)
    monkeypatch.setitem(FAMILIES, "separation", replace(family, block_processor=processor))
    with pytest.raises(MemoryError), dask.config.set(scheduler="synchronous"):
        ppf.separate(y, checkpoint=checkpoint).save(tmp_path / "out/fit.nc")
    assert not list((tmp_path / "out").iterdir())
    np.testing.assert_array_equal(ppf.separate(y, checkpoint=checkpoint).mean["sources"], expected)
    assert len(calls) == 5

    damaged = [next(checkpoint.glob(name)) for name in ("*/mean*/*", "*/passes/*", "*/part.nc")]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:200])
    np.testing.assert_array_equal(ppf.separate(y, checkpoint=checkpoint).mean["sources"], expected)
    assert len(calls) == 6


def test_checkpoint_is_not_reused_after_labels_change(cube, tmp_path):
    for first_band in (0, 400):
        bands = first_band + np.arange(5)
        y = xr.DataArray(da.from_array(cube.y), {"band": bands}, ("band", "row", "column"))
        fit = ppf.separate(y, checkpoint=tmp_path)
        np.testing.assert_array_equal(fit.mean["band"], bands)


def test_loaded_fit_refuses_replaced_file(cube, tmp_path):
    fit = ppf.separate(da.from_array(cube.y))
    fit.save(tmp_path / "fit.nc")
    loaded = ppf.load(tmp_path / "fit.nc")
    fit.save(tmp_path / "fit.nc", overwrite=True)
    with pytest.raises(ValueError, match="has changed"):
        loaded.mean["sources"].compute()


@pytest.mark.slow
def test_command_runs_on_cluster(cube, tmp_path):
    xr.DataArray(cube.y, dims=("band", "y", "x"), name="cube").to_netcdf(
        tmp_path / "cube.nc", engine="h5netcdf"
    )
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        assert (
            main(
                [
                    "separate",
                    str(tmp_path / "cube.nc"),
                    "-o",
                    str(tmp_path),
                    "--scheduler",
                    cluster.scheduler_address,
                ]
            )
            == 0
        )
        assert cluster.scheduler.n_tasks > 0
    assert source_snr(cube.sources, ppf.load(tmp_path / "fit.nc").mean["sources"]).mean() > 22


@pytest.mark.slow
def test_block_boundaries_leave_no_artifacts(monkeypatch):
    y, truth, _ = simulate.microphones(simulate.hum(0, 4100), 0, order=5)
    fused = ppf.fuse(da.from_array(y, (4, 2048)), kernel_size=5)
    assert fused.elbo == pytest.approx(ppf.fuse(y, kernel_size=5).elbo, rel=5e-3)
    [snr] = source_snr([truth], [fused.mean["signal"]])
    assert snr > 24
    expected_sd = fused.mean["signal"].std() * 10 ** (-snr / 20)
    assert 0.5 < np.median(fused.full_grid_sd) / expected_sd < 2

    # Both fits learn the prior from all cells, so that only the blocks differ.
    monkeypatch.setattr(config, "CONFIG", replace(config.CONFIG, part_cell_count=16384))
    rng = np.random.default_rng(0)
    y = np.convolve(
        rng.exponential(size=16384) * (rng.random(16384) < 0.02), [0.25, 0.5, 0.25], "same"
    )
    y += 0.01 * rng.normal(size=y.size)
    tiled, whole = (ppf.deconvolve(one, kernel=[1, 2, 1]) for one in (da.from_array(y, 8192), y))
    assert abs(tiled.mean["sources"] - whole.mean["sources"]).max() < 0.03
    assert 0.7 < tiled.full_grid_sd.mean() / whole.sd["sources"].mean() < 1.4


@pytest.mark.parametrize("channel_axis", [0, 1, -1, None])
def test_contiguous_file_is_read_in_blocks_without_rechunking(tmp_path, channel_axis):
    values = np.random.default_rng(0).random((21, 34, 55))
    np.save(tmp_path / "cube.npy", values)
    stored = ppf.read(tmp_path / "cube.npy", chunked=True)
    expected = values[None] if channel_axis is None else np.moveaxis(values, channel_axis, 0)
    for gain, data in ((1, stored), (2, 2 * stored)):
        y, channels = label_axes(data, channel_axis)
        blocks = rechunk_blocks(channels, y)
        np.testing.assert_array_equal(blocks, gain * expected)
        assert blocks.numblocks[0] == 1 < blocks.npartitions
        assert any("rechunk" in name for name in blocks.dask.layers) == (gain == 2)


@pytest.mark.slow
def test_chunked_file_deconvolves_with_the_labels_of_one_in_memory(tmp_path):
    y, _, kernel = simulate.stars(seed=0, size=48)
    np.save(tmp_path / "image.npy", y)
    expected, chunked = (
        ppf.deconvolve(ppf.read(tmp_path / "image.npy", chunked=is_chunked), kernel=kernel)
        for is_chunked in (False, True)
    )
    assert chunked.mean["sources"].dims == expected.mean["sources"].dims
    assert chunked.observed.name == expected.observed.name
    assert source_snr(expected.mean["sources"].values, chunked.mean["sources"].values) > 20


def test_block_cores_cover_each_cell_once():
    values = np.arange(70 * 50.0).reshape(1, 70, 50)
    y = xr.DataArray(da.from_array(values, (1, 30, 24)), dims=("channel", "row", "column"))

    def mark_core(block):
        assert block.values[0, 0, 0] == values[0, *block.origin]
        indices = block.values[0, *block.core].astype(int).ravel()
        return {"counts": np.bincount(indices, minlength=values.size)}

    block_set = BlockSet(y, y.data, 0).add_overlap(np.array([3, 1]))
    np.testing.assert_array_equal(block_set.sum_blocks(mark_core)["counts"], 1)


def test_passes_halve_step_that_lowers_bound():
    def run_pass(value):
        return SweepResult(-1.5 * value, {"likelihood": -(value**2)}, value)

    result = run_passes(run_pass, np.array(1.0), 1e-6)
    assert result.converged
    assert abs(result.last_sweep.factors) < 1e-2
    assert (np.diff(result.trace) > -1e-6).all()


def add_noise_at_start(y, sd):
    """Make the first quarter noisier, so that it holds the most active window."""
    is_noisy = np.arange(y.shape[-1]) < y.shape[-1] // 4
    return y + sd * is_noisy * np.random.default_rng(0).normal(size=y.shape)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppfusion.FitWarning")
def test_room_passes_reach_noise_and_bound_of_in_memory_fit(monkeypatch):
    sizes = {"max_block_cell_count": 2 * 24_000, "part_cell_count": 2 * 12_000}
    monkeypatch.setattr(config, "CONFIG", replace(config.CONFIG, **sizes))
    y = rooms.simulate_room(rooms.simulate_voice(1, 48_000), 1, 2, 0.2, 25)
    y, options = add_noise_at_start(y, 0.5 * y.std()), {"kernel_size": "long", "reference": 0}
    expected, fit = (ppf.fuse(values, **options) for values in (y, da.from_array(y, (2, 24_000))))
    window = ppf.fuse(fit.part.observed, **options)
    errors = [abs(one.mean["noise_sd"] / expected.mean["noise_sd"] - 1) for one in (fit, window)]
    assert errors[0].max() < errors[1].max() / 2
    assert abs(fit.elbo - expected.elbo) < 0.03 * abs(expected.elbo)


@pytest.mark.slow
def test_passes_fit_kernel_to_stars_outside_window(monkeypatch):
    sizes = {"max_block_cell_count": 96**2, "part_cell_count": 48**2}
    monkeypatch.setattr(config, "CONFIG", replace(config.CONFIG, **sizes))
    y = simulate.star_field(1, size=192).y
    expected, fit = ppf.deconvolve(y), ppf.deconvolve(da.from_array(y, 96))
    assert fit.problem.options.num_points < expected.problem.options.num_points / 5
    assert fit.elbo == pytest.approx(expected.elbo, rel=3e-3)
    np.testing.assert_allclose(fit.mean["kernel_width"], expected.mean["kernel_width"], rtol=1e-3)
    sources = fit.mean["sources"][0].values
    assert np.median(np.abs(sources[95] - sources[96])) < 0.05 * fit.mean["noise_sd"]


@pytest.mark.parametrize("row, column", [(0, 0), (130, 470), (580, 250)])
def test_window_covers_the_only_structure(row, column):
    values = np.zeros((1, 600, 500))
    values[0, row : row + 20, column : column + 20] = np.random.default_rng(0).random((20, 20))
    y = xr.DataArray(da.from_array(values, (1, 200, 250)), dims=("channel", "row", "column"))
    window = load_active_window(y, y.data)
    assert window.size < values.size / 30
    assert window.sum() == pytest.approx(values.sum())


def test_threads_leave_warning_filters_unchanged(cube):
    fit, filters = ppf.separate(da.from_array(cube.y, (5, 16, 16))), list(warnings.filters)
    fit.mean["sources"].compute(scheduler="threads", num_workers=4)
    assert warnings.filters == filters


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(1, 700))
def test_blocks_join_or_divide_stored_chunks(stored_sizes, max_size):
    sizes = _align_chunks(tuple(stored_sizes), max_size)
    edges, stored_edges = set(np.cumsum(sizes)), set(np.cumsum(stored_sizes))
    assert sum(sizes) == sum(stored_sizes)
    assert 0 < min(sizes) <= max(sizes) <= max_size
    assert edges <= stored_edges or stored_edges <= edges
