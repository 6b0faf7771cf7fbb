"""Reductions: their values, their accuracy, the order of their terms, and what they store."""

import math
import random

import fuzz
import numpy as np
import pytest
from graphs import explain, node_of, reduced, run
from oracle import assert_same

import restride as rs
from restride.graph import Reduce, apply, broadcast
from restride.ops import reducing
from restride.ops.gather import take

UFUNCS = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}


def whole_numbers(shape, dtype, seed=0):
    values = np.random.default_rng(seed).integers(-90, 90, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def expected(x, axes, op):
    wide = x.astype(np.float64) if x.dtype.kind == "f" else x
    with np.errstate(over="ignore"):
        return UFUNCS[op].reduce(wide, axes, dtype=wide.dtype, keepdims=True).astype(x.dtype)


def assert_like_numpy_backend(node):
    with rs.config(backend="numpy"):
        reference = run(node)
    assert run(node).tobytes() == reference.tobytes()


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "op"),
    [
        ((5, 37), (1,), "float32", "add"),
        ((20_011,), (0,), "float64", "add"),
        ((700, 70), (0,), "float16", "add"),
        ((61, 50, 3), (0, 1), "float32", "add"),
        ((9, 3, 40), (0, 2), "complex64", "add"),
        ((3, 300), (1,), "uint8", "maximum"),
        ((50, 9), (0,), "int16", "minimum"),
        ((4, 100), (1,), "bool", "add"),
        ((40, 4, 5), (1, 2), "float32", "maximum"),
    ],
)
@pytest.mark.opencl_cases(2)
def test_reductions_equal_numpy(shape, axes, dtype, op, backend):
    x = whole_numbers(shape, dtype)
    assert_same(run(reduced(x, axes, op)), expected(x, axes, op))


def random_case(rng):
    """Some movement of an array that users might hold, as a tensor and as NumPy's result."""
    shape = [rng.choice([1, 2, 3, 5, 17, 33, 70, 300, 1100]) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > 150_000:
        shape[shape.index(max(shape))] //= 3
    dtype = rng.choice(["float32", "float32", "float64", "float16", "uint8", "int32", "int64", "bool", "complex128"])
    order = rng.sample(range(len(shape)), len(shape))
    x = whole_numbers(shape, dtype, rng.randrange(99)).transpose(order)
    x = fuzz.guarded(rng, x[tuple(slice(None, None, rng.choice([1, 1, 1, -1, 2])) for _ in shape)])
    axis = rng.randrange(x.ndim)
    step = rng.choice(
        [
            lambda v: v,
            lambda v: np.concatenate([v, np.flip(v, axis), v], axis),
            lambda v: np.pad(v, [(1, 2) if other == axis else (0, 0) for other in range(v.ndim)], "edge"),
            lambda v: np.lib.stride_tricks.sliding_window_view(v, min(v.shape[axis], 7), axis),
            lambda v: np.broadcast_to(v, (3, *v.shape)),
            lambda v: np.take(v, [0, -1, 0] * 13, axis),
        ]
    )
    return step(rs.lazy(x)), step(x)


def check_random_reduction(rng):
    tensor, x = random_case(rng)
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    op = "add" if x.dtype.kind == "c" else rng.choice(["add", "add", "maximum", "minimum"])
    assert_same(run(reduced(tensor, axes, op)), expected(x, axes, op))
    if x.dtype == np.float64:  # with terms that round, only the same order gives the same bits
        assert_like_numpy_backend(reduced(tensor / 7, axes))


def test_random_reductions(backend, scale):
    for seed in range({"numpy": 100, "llvm": 15}.get(backend, 1) * scale):
        rng = random.Random(seed)
        with fuzz.schedule_like_large_work(rng, rng.choice([16, 32, 64])):
            check_random_reduction(rng)


@pytest.mark.parametrize("axes", [(0,), (0, 1), (0, 1, 2)])
@pytest.mark.opencl_cases(1)
def test_bits_depend_on_no_backend_and_no_thread_count(axes, backend):
    node = reduced(np.random.default_rng(0).normal(size=(401, 333, 3)), axes)
    assert_like_numpy_backend(node)
    with rs.config(threads=1):
        assert_like_numpy_backend(node)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_are_as_accurate_as_numpys_pairwise_ones(dtype, on_llvm):
    x = np.random.default_rng(0).random((40, 50_001)).astype(dtype)
    exact = np.array([row.astype(np.longdouble).sum() for row in x])
    assert abs(run(reduced(x, 1))[:, 0] - exact).mean() <= 1.25 * abs(x.sum(1) - exact).mean()


@pytest.mark.parametrize("length", [5, 37])
@pytest.mark.parametrize("op", ["maximum", "minimum"])
@pytest.mark.opencl_cases(1)
def test_a_nan_anywhere_wins(length, op, backend):
    x = np.where(np.eye(length + 1, length), np.nan, 1).astype(np.float32)
    assert_same(run(reduced(x, 1, op)), expected(x, 1, op))


@pytest.mark.parametrize("length", [0, 3, 40])
def test_a_sum_starts_from_zero(length, without_compiling):
    assert run(reduced(np.full((2, length), -0.0), 1)).tobytes() == bytes(16)


def test_the_gradient_of_a_broadcast_is_one_pass():
    gradient = np.ones((3000, 500), np.float32)
    plan = rs.vjp(lambda x: rs.broadcast_to(x, gradient.shape), gradient[:1])[1].explain(gradient)
    assert plan.passes == 1
    assert plan.scratch_bytes < gradient.nbytes / 50


@pytest.mark.parametrize("window", [(2, 2), (5, 5), (9, 9)])
def test_windows_are_never_built(window, on_llvm):
    x = whole_numbers((60, 70), "float32")

    def long_chain(windows):
        for _ in range(12):
            windows = np.maximum(windows + 1, windows * -1)
        return windows

    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), window)
    node = reduced(long_chain(rs.unfold(rs.lazy(x), window, padding=1)), (2, 3))
    assert explain(node).scratch_bytes < 4 * x.nbytes
    assert_same(run(node), expected(long_chain(windows), (2, 3), "add"))


def test_a_few_terms_fuse_with_their_neighbours():
    node = reduced(rs.lazy(np.ones((20, 100, 100), np.float32)) * 2, 0, "maximum")
    plan = explain(apply("negative", node))
    assert (plan.passes, plan.boxes, plan.scratch_bytes) == (1, 1, 0)


@pytest.mark.parametrize(("length", "sweeps"), [(12, 2), (500, 1)])
def test_equal_reductions_are_computed_once_and_not_for_each_use(length, sweeps, on_llvm):
    x = whole_numbers((length, 3000), "float32")
    node = node_of(x)
    first, second = (broadcast(Reduce((node,), (1, 3000), "maximum"), x.shape) for _ in range(2))
    result = apply("multiply", apply("subtract", node, first), second)
    plan = explain(result)
    assert plan.passes == sweeps
    assert sweeps * x.nbytes <= plan.bytes_read < (sweeps + 0.2) * x.nbytes
    assert_same(run(result), (x - x.max(0)) * x.max(0))


@pytest.mark.parametrize(("shape", "axis"), [((70, 90, 20), 2), ((20, 70, 90), 0), ((70, 90, 7), 2), ((70, 90, 32), 2)])
def test_an_argmax_with_a_palette_is_one_box(shape, axis, on_llvm):
    x, palette = whole_numbers(shape, "float32"), whole_numbers((shape[axis], 3), "uint8")
    x.reshape(-1)[::501] = np.nan
    node = take(node_of(palette), reducing.argmax(node_of(x), axis), 0)
    plan = explain(node)
    assert (plan.passes, plan.boxes, plan.scratch_bytes) == (1, 1, 0)
    assert plan.bytes_read < 1.01 * x.nbytes
    assert_same(run(node), palette[x.argmax(axis)])


@pytest.mark.parametrize("place", [0, 2048, 99_999])
def test_a_long_argmax_counts_without_a_long_buffer(place, on_llvm):
    x = np.zeros(100_003, np.float32)
    x[place:] = 1
    node = reducing.argmax(node_of(x))
    assert explain(node).bytes_read < 2.2 * x.nbytes
    assert run(node) == place


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_neighbouring_terms_share_loads_and_stay_inside_the_array(dtype, on_llvm):
    rng = random.Random(0)
    for window, stride in ((4, 1), (5, 5), (16, 3), (19, 21)):
        x = fuzz.guarded(rng, whole_numbers((window + 77 * stride,), dtype))[:: rng.choice([1, -1])]
        windows = np.lib.stride_tricks.sliding_window_view(x, window)[::stride]
        node = reduced(rs.unfold(rs.lazy(x), window, stride), 1, "maximum")
        assert_same(run(node), expected(windows, 1, "maximum"))
