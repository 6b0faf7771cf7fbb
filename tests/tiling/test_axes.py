"""Functions that add, drop, move or scale axes."""

import random

import dask.array as da
import numpy as np
import pytest
import tiled
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")


def image(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_moving_and_adding_axes_only_moves_the_result(cramped, scale):
    @settings(max_examples=30 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        fn, x, options, expected = tiled.random_case(rng)
        order = rng.sample(range(x.ndim + 1), x.ndim + 1)

        def moved(array, leading):
            both = np.stack([array, array], -1)
            return both.transpose(*range(leading), *[axis + leading for axis in order])

        out_axis = [order.index(axis) - rng.choice([0, len(order)]) for axis in options["axis"]]
        source = da.from_array(x, [max(n // 2, 1) for n in x.shape]) if rng.random() < 0.2 else x
        result = rs.map_tiles(lambda b: moved(fn(b), 1), source, out_axis=out_axis, batch_size=2, **options)
        assert_same(np.asarray(result), moved(expected, 0), (x.shape, options))

    check()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, lambda x: da.from_array(x, (8, 8, 3))])
def test_models_that_change_rank(wrap):
    x = image(16, 12, 3)

    def run(fn, **options):
        return np.asarray(rs.map_tiles(lambda b: fn(np.asarray(b)), wrap(x), (8, 4), axis=(0, 1), **options))

    assert_same(run(lambda b: b[..., 0] > 0.5, out_axis=(0, 1), overlap=2, reduce="max"), x[..., 0] > 0.5)
    assert_same(run(lambda b: b.transpose(0, 3, 1, 2), out_axis=(1, 2), flips=(0, 1)), x.transpose(2, 0, 1))
    assert_same(run(lambda b: b.transpose(0, 3, 2, 1), out_axis=(2, 1), finish=lambda s: s.argmax(0)), x.argmax(2).T)
    assert_same(run(lambda b: b.max((1, 2)), out_axis=(None, None)), x.reshape(2, 8, 3, 4, 3).max((1, 3)))
    assert_same(run(lambda b: b.max((1, 3)), out_axis=(None, 0), overlap=(0, 2)), x.reshape(2, 8, 12, 3).max((1, 3)))


def test_a_tile_that_gives_one_value_has_a_cell_of_its_own():
    x, where = image(2, 11), np.arange(11) > 6
    windows = np.stack([x[:, start : start + 4].max(1) for start in (0, 2, 4, 6, 7)], 1)
    options = {"window": 4, "overlap": 2, "out_axis": (None,)}
    assert_same(rs.map_tiles(lambda b: b.max(2), x, weights="hann", batch_size=3, **options), windows)
    skipped = rs.map_tiles(lambda b: b.max(2), x, where=where, empty=-1, **options)
    assert_same(skipped, np.where(np.arange(5) < 2, -1, windows))
    ring = np.stack([np.roll(x, -start, 1)[:, :4].max() for start in range(0, 11, 2)])
    assert_same(rs.map_tiles(lambda b: b.max((1, 2)), x, mode="wrap", **options), ring)


def test_each_result_may_have_its_own_out_axis():
    x, out = image(3, 8, 8), np.empty((2, 2), np.float32)
    results = rs.map_tiles(
        lambda b: {"same": b, "last": b.transpose(0, 2, 3, 1), "peak": b.max((1, 2, 3))},
        x,
        (4, 4),
        out_axis={"last": (0, 1), "peak": (None, None)},
        out={"peak": out},
    )
    assert_same(results["same"], x)
    assert_same(results["last"], x.transpose(1, 2, 0))
    assert_same(out, x.reshape(3, 2, 4, 2, 4).max((0, 2, 4)))


def test_out_may_be_x_when_axes_move(cramped):
    x = image(12, 12)
    rs.map_tiles(lambda b: b.mT, x, (4, 4), out_axis=(1, 0), out=x)
    assert_same(x, image(12, 12).T)


@pytest.mark.parametrize(
    ("fn", "shape", "window", "axis", "hint"),
    [
        (lambda b: b.transpose(0, 3, 1, 2), (16, 16, 3), (8, 8), (0, 1), (1, 2)),
        (lambda b: b.transpose(0, 3, 1, 2)[:, :2, ::2, ::2], (16, 16, 3), (8, 8), (0, 1), (1, 2)),
        (lambda b: b.transpose(0, 2, 3, 1), (4, 16, 16), (8, 8), None, (0, 1)),
        (lambda b: b.mT, (16, 16), (8, 4), None, (1, 0)),
        (lambda b: b.mT, (16, 2), 8, 0, (1,)),
    ],
)
def test_what_looks_like_moved_axes_is_refused(fn, shape, window, axis, hint):
    with pytest.raises(rs.ShapeError) as caught:
        rs.map_tiles(fn, image(*shape), window, axis=axis)
    assert f"moved the tiled axes: pass out_axis={hint}" in str(caught.value)
    result = rs.map_tiles(fn, image(*shape), window, axis=axis, out_axis=hint)
    assert_same(result, fn(image(*shape)[None])[0])


@pytest.mark.parametrize(
    ("out_axis", "error", "message"),
    [
        (None, rs.ShapeError, "unless out_axis"),
        (0, rs.ShapeError, "each of the 2 tiled axes"),
        ((0, 2), rs.ShapeError, "distinct axes"),
        ((1, -1), rs.ShapeError, "distinct axes"),
        ((0, "y"), TypeError, "an int or None"),
        ({"mask": (0, 1)}, ValueError, "out_axis is a dict"),
    ],
)
def test_a_bad_out_axis(out_axis, error, message):
    with pytest.raises(error, match=message):
        rs.map_tiles(lambda b: b[:, 0], image(3, 8, 8), (4, 4), out_axis=out_axis)


@pytest.mark.parametrize("shape", [(35, 29), (5, 18)])
@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 16)])
def test_downsampling_an_odd_extent(shape, batch_size, wrap):
    x = image(*shape).round(1)
    result = rs.map_tiles(lambda b: b[:, ::4, ::4], wrap(x), (16, 16), overlap=4, reduce="max", batch_size=batch_size)
    assert_same(np.asarray(result), x[::4, ::4])


def test_names_follow_the_axes():
    coords = {"time": [1, 2, 3, 4], "level": [850, 500, 250], "lat": np.arange(5.0), "lon": np.arange(6.0)}
    x = xr.DataArray(image(4, 3, 5, 6), coords, name="t")
    options = {"window": (3, 4), "axis": ("lon", "lat")}
    xr.testing.assert_identical(rs.map_tiles(lambda b: b.max(1), x, out_axis=(2, 1), **options), x.max("time"))
    xr.testing.assert_identical(
        rs.map_tiles(lambda b: b.swapaxes(1, 4), x, out_axis=(0, 2), **options),
        x.transpose("lon", "level", "lat", "time"),
    )
    seasons = rs.map_tiles(lambda b: b.max(1), x, 2, axis="time", out_axis=(None,))
    xr.testing.assert_identical(seasons, x.coarsen(time=2).max().drop_vars("time"))
    out = xr.zeros_like(x.max(["time", "level"]))
    rs.map_tiles(lambda b: b.max(1).mT, x, out_axis=(1, 2), finish=lambda s: s.max(0), out=out, **options)
    xr.testing.assert_identical(out, x.max(["time", "level"]))
