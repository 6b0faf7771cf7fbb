"""Results that are written into the arrays that they are computed from."""

import random

import fuzz
import numpy as np
import pytest
from graphs import node_of
from oracle import assert_same

import restride as rs
from restride.graph import Source, apply
from restride.runtime import Segment


def test_an_argument_is_written_beside_a_new_result(backend):
    x = np.arange(6, dtype=np.float32)
    source = Source((), x.shape, x.dtype)
    segment = Segment([apply("add", source, source), apply("multiply", source, source)], [source])
    assert segment.explain([x], [x, None]).bytes_written >= 48
    written, new = segment.run([x], [x, None])
    assert written is x
    assert_same(x, np.arange(6, dtype=np.float32) * 2)
    assert_same(new, np.arange(6, dtype=np.float32) ** 2)


def test_a_join_that_changes_one_row_writes_that_row(backend):
    cache, row = np.arange(800.0).reshape(8, 100), -np.ones((1, 100))
    expected = np.concatenate([cache[:3], row, cache[4:]])
    plan = rs.fuse(lambda cache, row: np.concatenate([cache[:3], row, cache[4:]])).explain(cache, row, out=cache)
    if backend in ("numpy", "llvm"):  # a device works on a copy of a host array
        assert (plan.passes, plan.bytes_read, plan.bytes_written, plan.scratch_bytes) == (1, 800, 800, 0)
    assert rs.concatenate([cache[:3], row, cache[4:]], out=cache) is cache
    assert_same(cache, expected)


def test_views_of_the_output_count_too():
    cache, row = np.zeros((8, 100)), np.ones((1, 100))
    plan = rs.fuse(lambda *parts: np.concatenate(parts)).explain(cache[:3], row, cache[4:], out=cache)
    assert plan.bytes_written == row.nbytes


def test_only_what_collides_waits_in_a_temporary(on_llvm):
    def function(x):
        return np.concatenate([x[:10][::-1], x[10:20] * 2, x[20:]])

    x = np.arange(1000.0)
    plan, expected = rs.fuse(function).explain(x, out=x), function(x)
    assert (plan.passes, plan.scratch_bytes, plan.bytes_written) == (1, 80, 240)
    assert_same(rs.fuse(function)(x, out=x), expected)


def test_a_copy_to_out_is_counted():
    x = np.ones(100, np.float32)
    with rs.config(backend="opencl"):
        plan = rs.fuse(lambda x: x * 2).explain(x, out=np.empty_like(x))
    assert (plan.passes, plan.bytes_read, plan.bytes_written) == (2, 800, 800)


STEPS = [
    lambda a, b: a,
    lambda a, b: b,
    lambda a, b: a * 2 + b,
    lambda a, b: a + 1,
    lambda a, b: a[::-1],
    lambda a, b: a.T - b,
    lambda a, b: np.roll(b, 1, 1),
    lambda a, b: np.concatenate([a[:2], b[2:5] + 1, a[5:]]),
    lambda a, b: np.concatenate([b[:, :1], b[:, :1], b[:, 2:]], 1),
    lambda a, b: np.stack([a[:, 1::2], a[:, ::2]], -1).reshape(a.shape),
    lambda a, b: a[[3] * len(a)],
    lambda a, b: np.broadcast_to(a[:1, :1], a.shape) + a,
]


@pytest.mark.parametrize("name", ["numpy", "llvm"])
def test_any_overlap_gives_what_separate_outputs_would(name, scale):
    for seed in range((250 if name == "numpy" else 25) * scale):
        rng = random.Random(seed)
        side = rng.choice([6, 40])
        memory = np.arange(4 * side * (2 * side + 2), dtype=np.int32).reshape(4 * side, -1)

        def view(array, top, rng=rng, side=side):
            top, left, step = top + rng.choice([0, 0, 0, 1]), rng.choice([0, 0, 0, 1]), rng.choice([1, 1, 1, 2])
            part = array[top : top + side, left : left + side * step : step]
            return rng.choice([part, part, part, part.T, part[::-1]])

        a, b, *outs = (view(memory, top) for top in (0, 2 * side, 0, 2 * side))
        outs = rng.choice([outs, [a, b], [b, a], [a, None], [None, b], [a]])
        functions = [rng.choice(STEPS) for _ in outs]
        expected = [function(a, b).copy() for function in functions]
        before = memory.copy()
        with rs.config(backend=name), fuzz.schedule_like_large_work(rng, 32):
            segment = Segment([node_of(f(*tensors)) for tensors in [(rs.lazy(a), rs.lazy(b))] for f in functions])
            results = segment.run(segment.held, outs)
        for result, values in zip(results, expected):
            np.testing.assert_array_equal(result, values, err_msg=f"seed {seed}")
        for out in outs:
            if out is not None:
                out[...] = -1
        assert ((memory == before) | (memory == -1)).all()
