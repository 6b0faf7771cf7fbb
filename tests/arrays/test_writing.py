"""An `out=` in storage reads back as the result, or is refused before any work."""

import contextlib

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from oracle import assert_same

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")


def never(batch):
    raise AssertionError("a tile ran")


def cached(array):
    assert array.values.shape == array.shape
    return array


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outs")
    data = xr.Dataset({"x": ("n", np.zeros(6))}, {"n": np.arange(6.0)})
    data.to_netcdf(folder / "x.nc")
    data.to_zarr(folder / "zarr", consolidated=False)
    np.save(folder / "x.npy", np.zeros(6))
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = np.zeros(6)
    return folder


UNWRITTEN = {
    "from_zarr": ("Dask", lambda at, _: da.from_zarr(at / "zarr/x")),
    "a view of an inlined from_zarr": ("Dask", lambda at, _: da.from_zarr(at / "zarr/x", inline_array=True)[::-1]),
    "Dask on HDF5": ("Dask", lambda at, keep: da.from_array(keep(h5py.File(at / "x.h5", "r+"))["x"])),
    "Dask on a memory map": ("Dask", lambda at, _: da.from_array(np.load(at / "x.npy", "r+"))),
    "open_zarr": ("Dask", lambda at, _: xr.open_zarr(at / "zarr", consolidated=False)["x"]),
    "unchunked": ("lazily", lambda at, _: xr.open_zarr(at / "zarr", consolidated=False, chunks=None)["x"]),
    "open_dataset": ("lazily", lambda at, keep: keep(xr.open_dataset(at / "x.nc"))["x"]),
    "once looked at": ("lazily", lambda at, keep: cached(keep(xr.open_dataset(at / "x.nc"))["x"])),
    "a Variable": ("lazily", lambda at, keep: keep(xr.open_dataset(at / "x.nc"))["x"].variable),
    "an index": ("read-only", lambda at, keep: keep(xr.open_dataset(at / "x.nc"))["n"]),
    "a read-only map": ("read-only", lambda at, _: xr.DataArray(np.load(at / "x.npy", "r"))),
    "read-only Zarr": ("read-only", lambda at, _: zarr.open_array(at / "zarr/x", mode="r")),
    "read-only HDF5": ("read-only", lambda at, keep: keep(h5py.File(at / "x.h5"))["x"]),
}


@pytest.mark.parametrize(("cause", "opened"), UNWRITTEN.values(), ids=UNWRITTEN)
def test_an_out_that_would_not_be_written_is_refused(folder, cause, opened):
    with contextlib.ExitStack() as stack:
        out = opened(folder, stack.enter_context)
        for x in (np.ones(6), da.ones(6)):
            with pytest.raises(ValueError, match=cause):
                rs.map_tiles(never, x, 2, out=out)
            with pytest.raises(ValueError, match=cause):
                rs.flip(x, out=out)


def test_an_out_in_memory_is_written_again_and_again(folder):
    with xr.open_dataset(folder / "x.nc") as file:
        loaded = file["x"].load()
    for out in (loaded, loaded.chunk(4), da.empty(6, chunks=4), da.from_array(np.zeros(6), 4)):
        for x in (np.arange(6.0), np.ones(6)):
            rs.map_tiles(np.negative, x, 2, out=out)
            assert_same(np.asarray(out), -x)


@contextlib.contextmanager
def packed(path, dtype="i2", fill_value=None, **attributes):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", 4)
        variable = file.createVariable("x", dtype, ("n",), fill_value=fill_value)
        variable.setncatts({"scale_factor": 0.5, "add_offset": 10.0} | attributes)
        yield variable


WRITERS = {
    "tiles": lambda x, out: rs.map_tiles(lambda b: b, x, 2, out=out),
    "Dask tiles": lambda x, out: rs.map_tiles(lambda b: b, da.from_array(x, 2), 2, out=out),
    "an operation": lambda x, out: rs.copy(x, out=out),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fill_value": -99},
        {"missing_value": np.int16(-99)},
        {"missing_value": np.int16([-99, -98])},
        {"dtype": "u1", "fill_value": 255},
        {"dtype": "i1", "fill_value": -1, "_Unsigned": "true"},
    ],
    ids=str,
)
def test_nan_in_a_packed_variable_reads_back_as_missing(tmp_path, write, options):
    x = np.array([10, np.nan, 11.5, 100])
    with packed(tmp_path / "x.nc", **options) as variable:
        write(x, variable)
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        assert file["x"][:].tolist() == [10, None, 11.5, 100]
    if "fill_value" in options:
        assert_same(xr.load_dataset(tmp_path / "x.nc")["x"].values, x)


def test_nan_reads_back_as_missing_where_the_result_is_held_or_resumed(tmp_path):
    def holed(batch):
        return np.where(batch > 2, np.nan, batch)

    with packed(tmp_path / "x.nc", fill_value=-99) as variable:
        for _ in range(2):
            rs.map_tiles(holed, np.arange(4.0), 2, out=variable, resume=tmp_path / "progress")
            assert variable[:].tolist() == [0, 1, 2, None]
        variable[:] = np.arange(4.0)
        rs.map_tiles(holed, rs.lazy(variable)[::-1], 2, out=variable)
        assert variable[:].tolist() == [None, 2, 1, 0]


@pytest.mark.parametrize(("value", "cause"), [(74, "-54 to 73.5"), (-np.inf, "-inf"), (np.nan, "_FillValue")])
def test_a_value_that_cannot_be_packed_is_an_error(tmp_path, value, cause):
    with packed(tmp_path / "x.nc", "i1") as variable:
        variable[:] = 0
        with pytest.raises(ValueError, match=cause):
            rs.map_tiles(lambda b: b, np.array([1.0, value, 1, 1]), 2, out=variable)
        assert variable[:2].tolist() == [0, 0]


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_read_only_netcdf_variable_is_refused_before_any_tile(tmp_path, form):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=form) as file:
        file.createDimension("n", 4)
        file.createVariable("x", "f8", ("n",))[:] = 1
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        with pytest.raises(ValueError, match="read-only"):
            rs.map_tiles(never, np.zeros(4), 2, out=file["x"])
        assert file["x"][:].tolist() == [1] * 4


def test_the_axes_of_an_hdf5_array_dtype_come_last_in_any_operation(tmp_path):
    x = np.arange(12.0).reshape(4, 3)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", (4,), np.dtype(("f8", 3)))
        assert rs.copy(x, out=dataset) is dataset
        assert_same(rs.lazy(dataset)[1:, ::2].compute(), x[1:, ::2])
        assert_same(rs.fuse(lambda a: a.T + 1)(dataset), x.T + 1)
        rs.flip(dataset, out=dataset)
        assert_same(dataset[...], np.flip(x))
    with h5py.File(tmp_path / "x.h5") as file, pytest.raises(ValueError, match="read-only"):
        rs.copy(x, out=file["x"])
