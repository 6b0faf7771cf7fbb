"""Indexing, assignment and strided views, against NumPy."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same
from samples import counting

import restride as rs
from restride import ops
from restride.frontend.tensor import call

EXAMPLES = {"numpy": 200, "llvm": 16, "opencl": 1, "cuda": 12}


def random_key(rng, shape):
    picked, key, axis = rng.choice([(), (3,), (2, 1), (20,)]), [], 0
    while axis < len(shape) and rng.random() < 0.9:
        n, kind = shape[axis], rng.randrange(8)
        generator = np.random.default_rng(rng.randrange(999))
        if kind == 0:
            key.append(rng.randrange(-n, n))
        elif kind in (1, 2):
            key.append(generator.integers(-n, n, picked))
        elif kind == 3 and not any(isinstance(entry, np.ndarray) for entry in key):
            key.append(generator.random(shape[axis : axis + rng.randint(1, 2)]) < 0.5)
            axis, picked = axis + key[-1].ndim - 1, ()
        else:
            bounds = [rng.choice([None, rng.randint(-n - 1, n + 1)]) for _ in range(2)]
            key.append(slice(*bounds, rng.choice([1, 1, -1, 2, -3])))
        axis += 1
    for extra in (None, *[...] * (axis == len(shape))):
        if rng.random() < 0.2:
            key.insert(rng.randint(0, len(key)), extra)
    return tuple(key)


def test_reads_and_chains_of_assignments_equal_numpys(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        x = counting([rng.randint(1, 7) for _ in range(rng.randint(1, 4))])
        tensor = rs.lazy(x.copy())
        for step in range(rng.randint(1, 4)):
            key = random_key(rng, x.shape)
            shape = x[key].shape
            value = -counting([rng.choice([n, n, 1]) for n in shape[rng.randint(0, len(shape)) :]]) - 100 * step
            x[key] = value
            tensor = call(ops.assign, tensor, key, value)
        key = random_key(rng, x.shape)
        assert_same(tensor.compute(), x, seed)
        assert_same(call(ops.getitem, tensor, key).compute(), x[key], seed)

    check()


@pytest.mark.parametrize("key", [np.s_[1:], np.s_[1::3, ::-1], np.s_[-1], np.s_[2:-1:2, 1]])
def test_assignment_with_unknown_extents(key):
    tensor = call(ops.assign, rs.input(("n", 3), "int32", "x"), key, -1)
    for rows in range(1, 9):
        expected = counting((rows, 3))
        expected[key] = -1
        assert_same(tensor.compute(x=counting((rows, 3))), expected)


def test_a_filled_canvas_is_one_pass():
    canvas, tile = rs.lazy(np.zeros((300, 300))), np.ones((10, 10))
    for row, column in np.ndindex(30, 30):
        canvas = call(ops.assign, canvas, np.s_[10 * row : 10 * row + 10, 10 * column : 10 * column + 10], tile)
    assert (canvas.explain().passes, canvas.compute().sum()) == (1, 90_000)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=4))
def test_strided_views_equal_numpys(loops):
    x, shape, strides = counting((200,)), [n for n, _ in loops], [stride for _, stride in loops]
    expected = np.lib.stride_tricks.as_strided(x[100:], shape, [4 * stride for stride in strides])
    with rs.config(backend="numpy"):
        assert_same(call(ops.strided, x, shape, strides, 100).compute(), expected)


@pytest.mark.parametrize("offset", [-9, -2, 0, 1, 4, 9])
def test_diagonals_equal_numpys(offset):
    x = counting((4, 3, 5))
    assert_same(call(ops.diagonal, x, offset, 2, 0).compute(), x.diagonal(offset, 2, 0))


def test_take_along_axis(backend):
    x, indices = counting((4, 3, 5)), np.random.default_rng(0).integers(-3, 3, (4, 6, 1))
    assert_same(call(ops.take_along_axis, x, indices, 1).compute(), np.take_along_axis(x, indices, 1))
