"""Missing cells, periodic axes, and the containers that gridded data comes in."""

import dask.array as da
import netCDF4
import numpy as np
import pytest
import tiled
import torch
import xarray as xr
import zarr
from oracle import assert_same
from scipy import ndimage

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")


def field(*shape):
    return 280 + 10 * np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("reduce", ["mean", "nanmean", "sum", "max", "min", "last"])
@pytest.mark.parametrize("overlap", [0, 2])
def test_cells_that_no_tile_covers_are_empty(reduce, overlap):
    x, where = field(9, 12), np.arange(12)[None] < 2
    result = rs.map_tiles(abs, x, (4, 4), overlap=overlap, where=where, edge="drop", reduce=reduce, empty=np.nan)
    assert_same(np.isnan(result), (np.arange(9)[:, None] >= 8) | (np.arange(12) >= 4))
    assert_same(result[:2, :2], x[:2, :2])


def test_empty_must_fit_the_result():
    labels = rs.map_tiles(lambda b: b.astype("U3"), np.arange(4), 2, where=[True, False], reduce="last", empty="?")
    assert labels.tolist() == ["0", "1", "?", "?"]
    out = np.ones(4, np.uint8)
    for empty in (np.nan, -1):
        with pytest.raises((ValueError, OverflowError), match="empty="):
            rs.map_tiles(abs, out * 2, 2, empty=empty, out=out)
    assert (out == 1).all()


@pytest.mark.opencl_cases(0)
def test_nanmean_leaves_nan_out_of_the_blend(backend):
    x, weights = field(10), np.float32([1, 2, 3, 4])
    x[4] = np.nan

    def model(batch):  # a tile does not know its first cell
        return np.where(np.arange(4) == 0, np.nan, batch + np.arange(4, dtype=np.float32))

    stack, shares = np.full((2, 4, 10), np.nan)
    for row, start in enumerate(range(0, 7, 2)):
        stack[row, start : start + 4] = model(x[start : start + 4])
        shares[row, start : start + 4] = weights
    expected = np.ma.average(np.ma.masked_invalid(stack), 0, np.nan_to_num(shares)).filled(np.nan)
    result = rs.map_tiles(model, x, 4, overlap=2, reduce="nanmean", weights=weights, empty=-1)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert np.isnan(result).nonzero()[0].tolist() == [0, 4]


def test_nanmean_over_mirror_images_other_dtypes_and_gradients():
    def blind(batch):
        return np.where(np.arange(4) == 0, np.nan, batch).astype(batch.dtype)

    for dtype in ("f2", "f8", "c8"):
        x = np.arange(8).astype(dtype)
        assert_same(rs.map_tiles(blind, x, 4, overlap=2, flips=0, reduce="nanmean"), x)
    assert_same(rs.map_tiles(abs, np.arange(8), 4, overlap=2, reduce="nanmean"), np.arange(8))
    x, holes = torch.rand(8, dtype=torch.float64, requires_grad=True), torch.tensor([torch.nan, 0, 0, 0])
    assert torch.autograd.gradcheck(
        lambda x: rs.map_tiles(lambda b: b + holes, x, 4, overlap=2, reduce="nanmean")[1:], x
    )


@pytest.mark.parametrize("size", [3, 11, 12, 36, 41])
@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 13)])
def test_a_filter_has_no_seam_on_a_periodic_axis(size, wrap):
    x = field(14, size)
    expected = ndimage.maximum_filter(x, 5, mode=("nearest", "wrap"))
    options = {"window": (8, 12), "overlap": 4, "margin": 2, "mode": ("edge", "wrap"), "reduce": "max"}
    padded = rs.map_tiles(lambda b: ndimage.maximum_filter(b, (1, 5, 5), mode="nearest"), wrap(x), **options)
    assert_same(np.asarray(padded), expected)
    valid = rs.map_tiles(lambda b: ndimage.maximum_filter(b, (1, 5, 5))[:, 2:-2, 2:-2], wrap(x), **options)
    assert_same(np.asarray(valid), expected[2:-2])


def test_the_date_line_is_like_any_other_meridian():
    def run(x):
        return rs.map_tiles(lambda b: b - b.mean(), x, 12, overlap=8, weights="hann", mode="wrap")

    x = field(36).astype(np.float64)
    np.testing.assert_allclose(run(np.roll(x, 16)), np.roll(run(x), 16), atol=1e-12)
    seen = set()
    rs.map_tiles(lambda b, at: seen.add(at.item()) or b, x[:10], 6, overlap=2, mode="wrap", positions=True)
    assert seen == {0, 4, 8}


def dataset():
    coords = {"time": [1, 2, 3], "lat": np.linspace(-60, 60, 9), "lon": np.arange(12) * 30}
    tas = xr.DataArray(field(3, 9, 12), coords)
    return xr.Dataset({"bounds": ("time", [4, 5, 6]), "land": tas[0].drop_vars("time") > 285, "tas": tas})


@pytest.mark.parametrize("axis", [None, ("lat", "lon"), (1, 2)])
def test_a_dataset_is_a_dict_of_the_variables_that_have_the_tiled_dimensions(axis):
    x = dataset()
    result = rs.map_tiles(lambda b: {"tas": -b["tas"], "land": ~b["land"]}, x, (4, 6), axis=axis)
    xr.testing.assert_identical(result, xr.Dataset({"tas": -x.tas, "land": ~x.land}))
    one = rs.map_tiles(lambda b: b["tas"] * b["land"][:, None], x, (4, 6), axis=axis)
    xr.testing.assert_equal(one, x.tas * x.land)
    out = xr.zeros_like(x[["tas"]])
    assert rs.map_tiles(lambda b: {"tas": -b["tas"]}, x, (4, 6), axis=axis, out=out) is out
    xr.testing.assert_identical(out.tas, -x.tas)


def test_labelled_dask_arrays_stay_lazy_and_labelled():
    x, batches = dataset().chunk(lat=4, lon=6), []
    result = rs.map_tiles(lambda b: batches.append(b) or -b, x.tas, (4, 6), overlap=2, reduce="max")
    assert isinstance(result.data, da.Array) and len(batches) == 1 and not batches[0].any()
    xr.testing.assert_identical(result, -x.tas)
    both = rs.map_tiles(lambda b: {"peak": b["tas"].max(1), "land": b["land"]}, x, (4, 6))
    assert all(isinstance(variable.data, da.Array) for variable in both.values())
    xr.testing.assert_identical(both, xr.Dataset({"peak": x.tas.max("time"), "land": x.land}))


@pytest.mark.parametrize("dtype", ["f4", "i2", "packed"])
def test_missing_cells_of_a_netcdf_variable_are_nan(tmp_path, dtype):
    values = np.ma.masked_greater(field(9, 12).round(), 288)
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension(name, extent) for name, extent in zip("yx", values.shape)]
        x = file.createVariable("x", dtype.replace("packed", "i2"), dims, fill_value=-999, chunksizes=(4, 4))
        if dtype == "packed":
            x.scale_factor = np.float32(0.5)
        x[:] = values
        for source in (x, x[:]):
            assert_same(rs.map_tiles(np.negative, source, (4, 6)), -values.filled(np.nan))
        if dtype != "i2":
            rs.map_tiles(np.negative, x, (4, 6), overlap=2, out=x)
            assert_same(x[:].filled(np.nan), -values.filled(np.nan))


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 4)])
def test_a_new_netcdf_out_grows_along_unlimited_time(cramped, tmp_path, wrap):
    x = field(10, 6).astype(np.float64) / 3
    with netCDF4.Dataset(tmp_path / "y.nc", "w") as file:
        out = file.createVariable("y", "f4", [file.createDimension("time"), file.createDimension("lon", 6)])
        assert rs.map_tiles(np.negative, wrap(x), (4, 4), overlap=2, out=out) is out
        assert_same(out[:].data, -x.astype(np.float32))
        with pytest.raises(rs.ShapeError, match="out= has shape"):
            rs.map_tiles(np.negative, wrap(x[:8]), (4, 4), out=out)


@pytest.mark.parametrize("finish", [None, np.sqrt])
def test_out_may_hold_floats_of_another_precision(cramped, tmp_path, finish):
    x, options = field(9, 7).astype(np.float64) / 3, {"window": [4, 4], "overlap": [2, 1], "axis": [0, 1]}
    expected = (finish or abs)(tiled.map_tiles(lambda b: b[:, ::-1], x, **options)).astype(np.float32)
    stored = zarr.create_array(tmp_path, shape=x.shape, dtype="f4", chunks=(4, 4))
    overlapping = x.view(np.float32)[:, :7]
    for out in (np.empty(x.shape, "f4"), torch.empty(x.shape), stored, overlapping):
        rs.map_tiles(lambda b: b[:, ::-1], x, finish=finish, out=out, **options)
        assert_same(np.asarray(out[...]), expected)
