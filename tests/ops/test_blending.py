"""Weighted means of integers, through `fold`, `paste` and `map_tiles`."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs

STARTS = np.array([[0], [2], [4]])


def means_of(tiles, weights):
    """Three tiles of 4 cells that overlap by 2, merged in each of the three ways."""
    remaining = iter(tiles)
    return [
        rs.fold(tiles, 8, 2, reduce="mean", weights=weights),
        rs.paste(tiles, STARTS, 8, reduce="mean", weights=weights),
        rs.map_tiles(lambda _: next(remaining)[None], np.zeros(8), 4, overlap=2, weights=weights),
    ]


def constant_rows(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.max, limits.max - 1, limits.min, limits.min + 1, 2**62 + 2**31, 2**53 + 1, 7], dtype)
    return np.repeat(values[:, None], 8, 1)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.opencl_cases(1)
def test_a_weighted_mean_of_equal_integers_is_that_integer(backend, dtype):
    x = constant_rows(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x, 4, 1)[:, ::2]
    assert_same(rs.fold(windows, 8, 2, reduce="mean", weights="hann"), x)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("name", ["numpy", "llvm", pytest.param("opencl", marks=pytest.mark.large)])
def test_tiles_of_equal_integers_come_back_as_they_were(name, dtype):
    x = constant_rows(dtype)
    with rs.config(backend=name):
        assert_same(rs.map_tiles(lambda t: t, x, 4, overlap=2, weights="hann"), x)


@given(st.sampled_from(["int8", "uint32", "int64", "uint64"]), st.sampled_from([0, 3, 2**20, 2**64]), st.data())
@settings(max_examples=30)
def test_all_three_agree_and_are_close_to_the_exact_mean(dtype, spread, data):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    centre = data.draw(st.sampled_from([least, greatest]) | st.integers(least, greatest))
    cells = st.integers(max(centre - spread, least), min(centre + spread, greatest))
    tiles = np.array(data.draw(st.lists(cells, min_size=12, max_size=12)), dtype).reshape(3, 4)
    weights = np.array(data.draw(st.lists(st.floats(1e-6, 1e3), min_size=4, max_size=4)))
    with rs.config(backend="numpy"):
        first, *others = means_of(tiles, weights)
    for other in others:
        assert_same(other, first)
    for cell, found in enumerate(first.tolist()):
        taps = [(tile, cell - 2 * tile) for tile in range(3) if 0 <= cell - 2 * tile < 4]
        values, shares = [int(tiles[tap]) for tap in taps], [Fraction(weights[tap[1]]) for tap in taps]
        exact = sum(map(Fraction.__mul__, shares, values)) / sum(shares)
        halves_agree = len({round(value / 2**32) for value in values}) == 1
        assert abs(found - exact) <= 0.501 + (0 if halves_agree else max(map(abs, values)) * 2**-50)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_a_mean_that_negative_weights_take_out_of_range_saturates(without_compiling, dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    tiles = np.array([[least] * 4, [greatest] * 4, [least] * 4], dtype)
    for mean in means_of(tiles, np.array([2.0, 2, -1, -1])):
        assert mean.tolist() == [least, least, greatest, greatest, least, least, least, least]


def test_a_tile_of_no_weight_does_not_disturb_the_others(without_compiling):
    tiles = np.array([[2**62 + 12345678901] * 2 + [5, 5]] * 3)
    for mean in means_of(tiles, np.array([0.7, 0.3, 0, 0])):
        assert mean.tolist() == [2**62 + 12345678901] * 6 + [0, 0]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_equal_integers_survive_jax_and_export(dtype):
    import jax
    import onnxruntime

    from restride.onnx import export

    def blended(x):
        return rs.fold(rs.unfold(x, 4, 2), 8, 2, reduce="mean", weights="hann")

    x = constant_rows(dtype)
    with jax.enable_x64(True):
        assert_same(jax.jit(blended)(x), x)
    model = export(blended(rs.input(x.shape, dtype, "x")))
    assert_same(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0], x)
