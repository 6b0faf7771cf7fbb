"""Boxes that the CPU scheduler sets apart: a wide stencil's borders, and the ends of rows in an unaligned `out=`."""

import random
from unittest import mock

import numpy as np
import pytest
from fuzz import schedule_like_large_work
from oracle import assert_same

import restride as rs
from restride.arrays import aligned_empty
from restride.backend.llvm import schedule, table

pytestmark = pytest.mark.usefixtures("on_llvm")

WEIGHTS = np.arange(49, dtype=np.int32).reshape(7, 7) - 20


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_wide_stencil_is_one_pass_of_few_kernels(mode):
    def stencil(x):
        padded = np.pad(x, 3, mode)
        return sum(WEIGHTS[i, j] * padded[i : i + 40, j : j + 70] for i, j in np.ndindex(7, 7))

    x, fused = np.random.default_rng(0).integers(-99, 99, (40, 70), np.int32), rs.fuse(stencil)
    with mock.patch.object(table, "kernel_source", wraps=table.kernel_source) as compiled:
        assert_same(fused(x), stencil(x))
    assert fused.explain(x).passes == 1 and compiled.call_count <= 3


@pytest.mark.parametrize(("dtype", "shift"), [("u1", 5), ("u2", 62), ("f4", 16), ("f8", 48)])
@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 2, 0)])
def test_a_transpose_into_an_array_that_begins_inside_a_line(dtype, shift, axes):
    x = np.random.default_rng(0).integers(0, 255, (512 // np.dtype(dtype).itemsize, 3, 37)).astype(dtype)
    memory = aligned_empty((x.nbytes + 256,), np.dtype("u1"), 0)
    memory[:] = 255
    out = memory[shift : shift + x.nbytes].view(dtype).reshape(x.transpose(axes).shape)
    with (
        schedule_like_large_work(random.Random(0), 32, streams_from=0),
        mock.patch.object(schedule, "peeled", wraps=schedule.peeled) as peeled,
    ):
        rs.fuse(lambda x: x.transpose(axes))(x, out=out)
    assert_same(out, x.transpose(axes).copy())
    assert peeled.called and (memory[:shift] == 255).all() and (memory[shift + x.nbytes :] == 255).all()
