"""What `fold`, `crops` and `paste` mean, in cases small enough to work out on paper."""

import numpy as np
import pytest
from oracle import assert_same

import restride as rs

WINDOWS = np.float32([[1, 8, 3], [4, 5, 2]])


@pytest.mark.opencl_cases(0)
def test_float16_windows_of_40000_have_a_mean_of_40000(backend):
    windows = np.full((4, 4), 40000, np.float16)
    assert_same(rs.fold(windows, 7, reduce="mean"), np.full(7, 40000, np.float16))
    assert_same(rs.paste(windows, [[0], [1], [1], [3]], 7, reduce="mean"), np.full(7, 40000, np.float16))


@pytest.mark.opencl_cases(0)
def test_a_shifted_last_window_and_its_mean(backend):
    x = np.arange(1, 9)
    windows = rs.unfold(x, 5, 2, edge="shift")
    assert_same(windows, np.add.outer([0, 2, 3], np.arange(1, 6)))
    assert_same(rs.fold(windows, 8, 2, edge="shift", reduce="mean"), x)


@pytest.mark.opencl_cases(0)
def test_zero_total_weight_gives_fill(backend):
    options = {"reduce": "mean", "weights": [0, 1, 0], "fill": -1}
    assert_same(rs.fold(WINDOWS, 4, **options), np.float32([-1, 8, 5, -1]))
    assert_same(rs.paste(WINDOWS, [[0], [1]], 4, **options), np.float32([-1, 8, 5, -1]))


@pytest.mark.parametrize(("reduce", "middle"), [("sum", 7), ("mean", 3.5), ("max", 4), ("min", 3), ("last", 4)])
@pytest.mark.opencl_cases(2)
def test_reductions_and_cells_that_nothing_covers(backend, reduce, middle):
    expected = np.float32([1, 8, middle, 5, 2, -9])
    assert_same(rs.fold(WINDOWS, 6, 2, reduce=reduce, fill=-9), expected)
    assert_same(rs.paste(WINDOWS, [[0], [2]], 6, reduce=reduce, fill=-9), expected)


def test_integer_sums_wrap_and_means_round_half_to_even(backend):
    windows = np.uint8([[0, 255, 1], [254, 2, 0]])
    assert_same(rs.fold(windows, 4), np.uint8([0, 253, 3, 0]))
    assert_same(rs.fold(windows, 4, reduce="mean"), np.uint8([0, 254, 2, 0]))


def test_named_weights(backend):
    def weights(name, *window):
        return rs.fold(np.ones((1,) * len(window) + window, np.float32), window, weights=name)

    np.testing.assert_allclose(weights("hann", 4), np.sin(np.pi * np.array([1, 3, 5, 7]) / 8) ** 2, rtol=1e-6)
    bell = np.exp(-0.5 * ((np.arange(9) - 4) * 8 / 9) ** 2)
    np.testing.assert_allclose(weights("gaussian", 9, 9), np.outer(bell, bell).clip(1e-3), rtol=1e-6)


def test_crops_that_leave_the_array(backend):
    x, starts = np.arange(1, 6), [[-1], [3]]
    assert_same(rs.crops(x, starts, 3, bounds="clamp"), [[1, 2, 3], [3, 4, 5]])
    assert_same(rs.crops(x, starts, 3, bounds="pad"), [[0, 1, 2], [4, 5, 0]])
    for start in starts:
        with pytest.raises(IndexError):
            rs.crops(x, [start], 3)


def test_batched_crops_come_from_their_own_sample(backend):
    assert_same(rs.crops(np.arange(10).reshape(2, 5), [[3], [1]], 2, batched=True), [[3, 4], [6, 7]])


def test_paste_discards_what_is_outside_and_last_follows_the_order_given(backend):
    assert_same(rs.paste(WINDOWS, [[1], [-1]], 3, reduce="last"), np.float32([5, 2, 8]))


@pytest.mark.parametrize("dtype", ["uint64", "int64"])
@pytest.mark.opencl_cases(0)
def test_a_weighted_mean_of_the_greatest_integers_does_not_wrap(dtype, backend):
    windows = np.full((2, 2), np.iinfo(dtype).max - 1, dtype)
    mean = rs.paste(windows, [[0], [1]], 3, reduce="mean", weights=np.float32([1, 2]))
    assert mean.tolist() == [np.iinfo(dtype).max - 1] * 3
