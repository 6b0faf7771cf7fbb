"""Labelled arrays are paired as xarray's own arithmetic pairs them, or are refused."""

import numpy as np
import pytest
import xarray as xr
from oracle import assert_same

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")

X = xr.DataArray(np.arange(1.0, 17).reshape(4, 4), {"lat": [30, 10, -10, -30], "lon": [0, 90, 180, 270]})
CUBE = X * xr.DataArray([1, 2], {"time": [7, 8]}) * xr.DataArray([3, 5], {"band": ["red", "blue"]})
VIEWS = {
    "reversed": lambda x: x.isel(lat=slice(None, None, -1)),
    "transposed": lambda x: x.T,
    "both": lambda x: x.isel(lon=slice(None, None, -1)).T,
}
ORDERS = VIEWS | {"rolled": lambda x: x.roll(lon=1, roll_coords=True)}


def never(batch):
    raise AssertionError("a tile ran")


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_inputs(tmp_path, order):
    order(X * X).to_netcdf(tmp_path / "y.nc")
    with xr.open_dataarray(tmp_path / "y.nc") as lazy:
        for y in (order(X * X), lazy, lazy.chunk(2)):
            xr.testing.assert_equal(rs.map_tiles(lambda b: b[0] - b[1], (X, y), (2, 2)), X - X * X)
    xr.testing.assert_equal(rs.map_tiles(lambda b: b[0] * b[1] - b[2], (X.values, X, order(X)), (2, 2)), X * X - X)


def test_dimensions_that_are_not_tiled():
    y = CUBE.sortby("band").transpose("band", "lon", "time", "lat")
    xr.testing.assert_equal(rs.map_tiles(lambda b: b[0] + b[1], (CUBE, y), 2, axis="lat"), CUBE + y)
    red = CUBE.sel(band=["red"])
    xr.testing.assert_equal(rs.map_tiles(lambda b: b[0] - b[1], (CUBE, red), 2, axis="lat"), CUBE - red.values)
    out = xr.zeros_like(y)
    rs.map_tiles(np.negative, CUBE, 2, axis="lat", out=out)
    xr.testing.assert_equal(out, -y)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_where(order):
    mask = (X.lat > 0) & (X.lon < 100)
    xr.testing.assert_equal(rs.map_tiles(abs, X, (2, 2), where=order(mask)), X.where(mask, 0))


@pytest.mark.parametrize("order", VIEWS.values(), ids=VIEWS)
def test_a_coarse_where(order):
    mask = (X.lat > 0) & (X.lon < 100)
    for coarse in (mask[::2, ::2], mask.coarsen(lat=2, lon=2).max()):
        xr.testing.assert_equal(rs.map_tiles(abs, X, (2, 2), where=order(coarse)), X.where(mask, 0))
    with pytest.raises(ValueError, match="'lat'"):
        rs.map_tiles(never, X, (2, 2), where=mask[:2])


@pytest.mark.parametrize("order", VIEWS.values(), ids=VIEWS)
def test_out(order):
    out = order(xr.zeros_like(X))
    assert rs.map_tiles(np.negative, X, (2, 2), out=out) is out
    xr.testing.assert_equal(out, order(-X))

    outs = {"inner": order(xr.zeros_like(X[1:-1, 1:-1]))}
    both = rs.map_tiles(lambda b: {"inner": b[:, 1:-1, 1:-1], "all": b}, X, (3, 3), overlap=2, margin=1, out=outs)
    assert both["inner"] is outs["inner"]
    xr.testing.assert_equal(both["inner"], order(X[1:-1, 1:-1]))

    halved = X.coarsen(lat=2, lon=2).max()
    out = order(xr.zeros_like(halved))
    rs.map_tiles(lambda b: b.max((1, 2), keepdims=True), X, (2, 2), out=out)
    xr.testing.assert_equal(out, order(halved))

    out = order(xr.zeros_like(X))
    rs.map_tiles(abs, CUBE, (2, 2), axis=("lon", "lat"), finish=lambda block: block.sum((2, 3)), out=out)
    xr.testing.assert_equal(out, order(CUBE.sum(["time", "band"])))


@pytest.mark.parametrize("order", VIEWS.values(), ids=VIEWS)
def test_out_may_be_a_view_of_x(order):
    x = X.copy()
    rs.map_tiles(np.negative, x, (2, 2), overlap=1, out=order(x))
    xr.testing.assert_equal(x, -X)


def test_weights():
    weights = xr.DataArray([[1.0, 2], [3, 4]], dims=("lon", "lat"))
    found = rs.map_tiles(abs, X, (2, 2), reduce="sum", weights=weights)
    assert_same(found.values, X.values * np.tile(weights.values.T, (2, 2)))


@pytest.mark.parametrize(
    "other",
    [X.assign_coords(lat=X.lat + 1), X.assign_coords(lat=[30, 30, 10, 10]), X.rename(lat="y"), X.variable[0]],
    ids=["moved", "repeated", "renamed", "missing"],
)
def test_what_cannot_be_paired_is_refused_by_name(other):
    for x, options in [((X, other), {}), (X, {"where": other > 0}), (X, {"out": other.copy()})]:
        with pytest.raises(ValueError, match="'lat'"):
            rs.map_tiles(never, x, (2, 2), **options)


def test_other_refusals_name_the_dimension():
    for name, x, out in [
        ("lat", (X, X[:3]), None),
        ("time", (CUBE, CUBE.assign_coords(time=[8, 9])), None),
        ("lon", X, ORDERS["rolled"](X)),
        ("lat", X, X.sortby("lat").chunk(2)),
    ]:
        with pytest.raises(ValueError, match=f"'{name}'"):
            rs.map_tiles(never, x, (2, 2), axis=("lat", "lon"), out=out)


def test_a_variable_has_names_and_no_labels(tmp_path):
    X.to_dataset(name="x").to_netcdf(tmp_path / "x.nc", encoding={"x": {"chunksizes": (2, 2)}})
    with xr.open_dataset(tmp_path / "x.nc") as file:
        for x in (X.variable, file["x"].variable, X.chunk(2).variable):
            xr.testing.assert_identical(rs.map_tiles(np.negative, x, 3, axis="lat"), -X.variable)
    xr.testing.assert_identical(rs.map_tiles(np.negative, X.lon.variable, 3), xr.Variable("lon", -X.lon.values))
    out = xr.zeros_like(X.variable.T)
    rs.map_tiles(lambda b: b[0] - b[1], (X, X.sortby("lat").variable.T), (2, 2), out=out)
    assert_same(out.values.T, X.values - X.values[::-1])
