"""Arrays that are read by slicing, as their own libraries hand them out."""

import dask.array as da
import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import xarray as xr
import zarr
from oracle import assert_same
from tiled import Recording

import restride as rs

X = np.arange(24.0).reshape(12, 2)


def same(batch):
    return batch


@pytest.fixture
def image(tmp_path):
    stored = nibabel.Nifti1Image(np.linspace(0, 1, 60).reshape(5, 4, 3), np.eye(4), dtype=np.int16)
    stored.to_filename(tmp_path / "scaled.nii")
    return nibabel.load(tmp_path / "scaled.nii")


@pytest.fixture
def variable(tmp_path):
    """Makes a netCDF variable of six cells on disk, with these attributes."""
    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("x", 6)

        def make(cells, **attributes):
            made = file.createVariable(f"v{len(file.variables)}", cells.dtype, ("x",), fill_value=-99)
            made[:] = cells
            made.setncatts(attributes)
            return made

        yield make


def test_a_scaled_nifti_file_gives_its_scaled_floats(backend, image):
    assert_same(rs.flip(image.dataobj, 0), np.asarray(image.dataobj)[::-1])


def test_a_scaled_nifti_file_in_parts_tiles_and_chunks(image):
    proxy, values = image.dataobj, np.asarray(image.dataobj)
    assert rs.lazy(proxy).dtype == values.dtype != proxy.dtype
    assert_same(rs.lazy(proxy)[3:0:-2, 1].compute(), values[3:0:-2, 1])
    assert_same(rs.map_tiles(same, proxy, (2, 2), axis=(0, 1)), values)
    assert_same(rs.concatenate([da.from_array(values, 2), proxy]).compute(), np.concatenate([values, values]))
    with pytest.raises(TypeError, match="dtype is int16, but its slices hold float"):
        rs.flip(da.from_array(proxy, 2)).compute()


@pytest.mark.parametrize(
    "attributes", [{}, {"scale_factor": np.float32(0.25)}, {"add_offset": 0.5}, {"_Unsigned": "true"}]
)
def test_a_netcdf_variable_gives_what_its_slices_give(variable, attributes):
    stored = variable(np.arange(-3, 3, dtype=np.int16), **attributes)
    assert_same(rs.flip(stored), stored[:].data[::-1])


def test_slices_that_do_not_fit_the_declared_dtype_are_refused():
    source = Recording(X / 4)
    source.dtype = np.dtype("int16")
    with pytest.raises(TypeError, match="dtype is int16, but its slices hold float64"):
        rs.flip(source)


def test_a_masked_cell_of_a_stored_array_is_refused_if_it_is_read(backend, variable):
    stored, out = variable(np.array([1, 2, 3, -99, 5, 6], np.int32)), np.zeros(6, np.int32)
    assert rs.lazy(stored)[2::-1].compute().tolist() == [3, 2, 1]
    with pytest.raises(TypeError, match="mask"):
        rs.flip(stored, out=out)
    assert not out.any()


def test_masked_chunks_are_refused_whatever_dask_believes_of_them():
    hidden = da.arange(6, chunks=3).map_blocks(np.ma.masked_equal, 4, meta=np.empty(0, int))
    with pytest.raises(TypeError, match="mask"):
        rs.flip(hidden).compute()


@pytest.mark.parametrize("dtype", ["f8", "i2,f4"])
def test_a_subclass_of_a_masked_array(dtype):
    class Measured(np.ma.MaskedArray):
        pass

    x = np.arange(3).astype(dtype)
    assert_same(rs.flip(Measured(x, mask=[0, 0, 0])), x[::-1])
    with pytest.raises(TypeError, match="mask"):
        rs.flip(Measured(x, mask=[0, 1, 0]))


@pytest.mark.parametrize("name", ["row", "id", "store_path", "shards", "chunks", "slope"])
def test_a_data_array_with_any_dimension_name_as_source_and_out(name):
    x = xr.DataArray(X.copy(), dims=(name, "column"))
    out = xr.zeros_like(x)
    assert rs.map_tiles(same, x, 2, axis=0, out=out) is out
    assert_same(out.values, X)
    rs.map_tiles(same, x[::-1], 2, axis=0, out=x)
    assert_same(x.values, X[::-1])


@pytest.mark.opencl_cases(0)
def test_a_data_array_and_its_own_memory(backend):
    x = xr.DataArray(np.arange(4000.0))
    rs.flip(x, out=x.values)
    assert_same(x.values, np.arange(4000.0)[::-1])
    with pytest.raises(ValueError, match="share memory"):
        rs.fuse(lambda a: (a + 1, a - 1))(np.zeros(4000), out=(x, x[::-1]))


def test_data_arrays_that_share_only_coordinates_are_still_written_slab_by_slab():
    x = xr.DataArray(X + 1, coords={"row": np.arange(12), "column": [0, 1]})
    out, written = x.copy(deep=False, data=np.zeros_like(X)), []

    def watch(batch):
        written.append(np.count_nonzero(out.values))
        return batch

    rs.map_tiles(watch, x, 2, axis=0, out=out)
    assert written[-1] > 0


REOPENED = {
    "by path": lambda root: rs.lazy(zarr.open_array(root / "x")),
    "by URL": lambda root: rs.lazy(zarr.open_array(f"file://{root}/x")),
    "through its group's URL": lambda root: rs.lazy(zarr.open_group(f"file://{root}")["x"]),
    "through a wrapper": lambda root: rs.lazy(Recording(zarr.open_array(root / "x"))),
    "by xarray": lambda root: xr.open_zarr(root, chunks=None, consolidated=False)["x"],
    "by xarray and Dask": lambda root: xr.open_zarr(root, consolidated=False)["x"],
}


@pytest.mark.parametrize("reopen", REOPENED.values(), ids=REOPENED)
def test_a_zarr_array_that_is_opened_twice_is_read_before_it_is_overwritten(tmp_path, reopen):
    out = zarr.open_group(tmp_path).create_array("x", data=X + 1, chunks=(2, 2), dimension_names=["a", "b"])
    rs.map_tiles(same, reopen(tmp_path)[::-1], 2, axis=0, out=out)
    assert_same(out[:], X[::-1] + 1)


def test_an_hdf5_or_netcdf_file_that_is_opened_twice(tmp_path, variable):
    with h5py.File(tmp_path / "x.h5", "w") as file, h5py.File(tmp_path / "x.h5", "r+") as again:
        out = file.create_dataset("x", data=X)
        rs.map_tiles(same, rs.lazy(again["x"].astype("f8"))[::-1], 2, axis=0, out=out)
        assert_same(out[:], X[::-1])
        with pytest.raises(ValueError, match="share memory"):
            rs.fuse(lambda a: (a + 1, a - 1))(X, out=(out, again["x"]))
    stored = variable(np.arange(6.0))
    rs.map_tiles(same, rs.lazy(stored)[::-1], 1, out=stored)
    assert stored[:].tolist() == [5, 4, 3, 2, 1, 0]
