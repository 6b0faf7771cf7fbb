"""Indices that the kernel computes itself: lookup tables, and indexing by large arrays."""

import numpy as np
import pytest
from graphs import explain, node_of, run
from oracle import assert_same

import restride as rs

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (70, 71)).astype(np.uint8)


def is_in_kernel(tensor):
    plan = explain(node_of(tensor))._plan
    return not plan.tables and any(step.op == "gather" for s in plan.stages for b in s.boxes for step in b.expression)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((256,), "uint8"), ((256, 3), "uint8"), ((300,), "float32"), ((256, 2), "complex64")]
)
@pytest.mark.opencl_cases(1)
def test_a_lookup_table_needs_no_check(shape, dtype, backend):
    lut = RNG.integers(0, 200, shape).astype(dtype)
    result = rs.lazy(lut)[::-1][rs.lazy(IMAGE).T]
    assert is_in_kernel(result)
    assert explain(node_of(result)).bytes_read <= IMAGE.nbytes + lut.nbytes
    assert_same(run(node_of(result)), lut[::-1][IMAGE.T])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
@pytest.mark.parametrize("mode", ["raise", "clip", "wrap"])
@pytest.mark.parametrize("extent", [128, 1000])
@pytest.mark.parametrize("name", ["numpy", "llvm"])
def test_indices_mean_what_they_do_in_numpy(dtype, mode, extent, name):
    lut, reach = np.arange(extent, dtype=np.int32) * 3, extent if mode == "raise" else 3000
    limits = np.iinfo(dtype)
    index = RNG.integers(max(-reach, limits.min), min(reach, limits.max + 1), 5003).astype(dtype)
    result = np.take(rs.lazy(lut), rs.lazy(index), mode=mode)
    assert is_in_kernel(result)
    with rs.config(backend=name):
        assert_same(run(node_of(result)), np.take(lut, index.astype(np.int64), mode=mode))


def test_a_bad_index_raises_before_any_write(backend):
    for bad in (200, -201, -(2**63)):
        index, out = np.zeros(5000, np.int64), np.full(5000, 7.0)
        index[4321] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 200"):
            run(node_of(rs.lazy(np.ones(200))[rs.lazy(index)]), outs=[out])
        assert (out == 7).all()


@pytest.mark.parametrize(("dtype", "bad"), [("uint8", 100), ("int8", -101), ("uint64", 2**64 - 1)])
def test_a_bad_index_of_any_type_raises(dtype, bad, without_compiling):
    with pytest.raises(IndexError, match="out of bounds"):
        run(node_of(rs.lazy(np.ones(100))[rs.lazy(np.full(5000, bad, dtype))]))


def test_the_check_runs_on_every_call(on_llvm):
    fused, lut, index = rs.fuse(lambda lut, index: lut[index]), np.ones(200), np.zeros(5000, np.int32)
    for _ in range(3):
        assert fused(lut, index).sum() == 5000
    with pytest.raises(IndexError):
        fused(lut, index + 200)


def test_arithmetic_that_wraps_proves_nothing(without_compiling):
    index = np.clip(rs.lazy(np.full(5000, 100, np.int8)), 0, 100) + np.int8(100)
    assert_same(run(node_of(rs.lazy(np.arange(300))[index])), np.full(5000, 300 - 56))


def test_several_index_arrays_and_tables_of_tables(backend):
    x = RNG.normal(size=(40, 50)).astype(np.float32)
    rows, columns = RNG.integers(-40, 40, (2, 90, 60))
    order = RNG.permutation(50)

    def function(x, rows, columns, order):
        return (x.T * 2)[order[columns], rows] + 1

    result = function(*map(rs.lazy, (x, rows, columns, order)))
    assert is_in_kernel(result)
    assert_same(run(node_of(result)), function(x, rows, columns, order))


def test_a_table_that_is_joined_is_stored_first(on_llvm):
    lut = np.arange(100, dtype=np.int16)
    result = np.pad(rs.lazy(lut), 78, "reflect")[rs.lazy(IMAGE)]
    assert_same(run(node_of(result)), np.pad(lut, 78, "reflect")[IMAGE])


@pytest.mark.parametrize("dtype", ["longdouble", "S3", "datetime64[s]"])
def test_elements_that_can_only_be_moved_are_still_taken_and_copied(dtype, on_llvm):
    lut = np.arange(256).astype(dtype)
    assert (run(node_of(rs.lazy(lut)[rs.lazy(IMAGE)])) == lut[IMAGE]).all()
    assert all((copy == lut).all() for copy in rs.fuse(lambda x: (x.copy(), x.copy()))(lut))
