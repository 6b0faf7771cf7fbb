"""An array with rules of its own keeps them in a fused call."""

import numpy as np
import pytest
from capturing import captured
from oracle import assert_same

import restride as rs


@pytest.fixture(autouse=True, params=["default", "tiny", "numpy"])
def _each_way(request):
    with captured(request.param):
        yield


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sortby("lat"),
        lambda x: x.mean(),
        lambda x: x["lat"],
        lambda x: x.mean("a"),
        lambda x: np.maximum(x, np.ones((4, 2)) * 3),
        lambda x: x.copy(data=x.values * 2 + 1),
    ],
)
def test_a_data_array_keeps_its_labels_and_skips_nan(function):
    xr = pytest.importorskip("xarray")
    x = xr.DataArray([[1, 2], [3, np.nan], [5, 6], [7, 8]], {"lat": [30, 10, -10, -30]}, ("lat", "a"))
    xr.testing.assert_identical(rs.fuse(function)(x), function(x))


def test_a_series_keeps_its_index_and_its_degrees_of_freedom():
    pd = pytest.importorskip("pandas")
    series = pd.Series([1, 2, 4])
    assert rs.fuse(lambda s: s.std())(series) == pytest.approx(1.528, abs=1e-3)
    pd.testing.assert_series_equal(rs.fuse(lambda s: s - s[::-1])(series), series * 0)


def test_a_data_frame_gets_finished_columns():
    pd = pytest.importorskip("pandas")

    def function(x):
        frame = pd.DataFrame({"a": x + 1})
        frame["b"] = x * 2
        return frame + (x - 1)[:, None]

    pd.testing.assert_frame_equal(rs.fuse(function)(np.arange(9.0)), function(np.arange(9.0)))


def test_a_netcdf_variable_keeps_its_missing_values(tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("x", 4)
        variable = file.createVariable("t", "f4", "x", fill_value=-999)
        variable[:] = np.ma.masked_equal([1, 0, 3, 5], 0)
        doubled, mean = rs.fuse(lambda v: (v[:] * 2, v[:].mean()))(variable)
    assert (doubled.tolist(), mean) == ([2, None, 6, 10], 3)


def test_a_masked_array_and_a_matrix_keep_their_arithmetic():
    x = np.arange(9.0).reshape(3, 3)
    assert rs.fuse(lambda m: (m + 1).sum())(np.ma.masked_less(x, 7)) == 17
    with pytest.warns(PendingDeprecationWarning):
        assert_same(rs.fuse(lambda m: m * (x + 1))(np.matrix(x)).A, x @ (x + 1))


def test_a_dask_array_may_be_computed_in_the_call():
    da = pytest.importorskip("dask.array")
    x = da.arange(8.0, chunks=4)
    assert rs.fuse(lambda x: x.mean().compute())(x) == 3.5
    assert_same(rs.fuse(lambda x: x[::-1] + 1)(x).compute(), np.arange(8.0, 0, -1))
