"""Halo groups whose results lie in their sources, against NumPy."""

import numpy as np
import pytest

import restride as rs
from tests.plan.test_halos import fused_and_plain, grid
from tests.support import stencils

N = 40
VIEWS = {
    "middle": lambda x: x[10 : 10 + N, 10 : 10 + N],
    "reversed": lambda x: x[10 : 10 + N, 10 : 10 + N][::-1],
    "transposed": lambda x: x[10 : 10 + N, 10 : 10 + N].T,
    "every other": lambda x: x[: 2 * N : 2, 1 : 2 * N + 1 : 2],
    "other rows": lambda x: x.reshape(-1)[1005 : 1005 + N * N].reshape(N, N),
    "further down": lambda x: x[18 : 18 + N, 10 : 10 + N],
}


def two_steps(x):
    for _ in range(2):
        x = x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] + x[1:-1, :-2] * 2
    return x


@pytest.mark.parametrize("source", ["middle", "every other"])
@pytest.mark.parametrize("out", VIEWS)
def test_out_overlaps_the_source(source, out, on_llvm):
    ours, plain = grid(96, 96), grid(96, 96)
    VIEWS[out](plain)[2:-2, 2:-2] = two_steps(VIEWS[source](plain))
    with stencils.tiny_strips(2000), rs.config(threads=2):
        two_steps(rs.lazy(VIEWS[source](ours))).compute(out=VIEWS[out](ours)[2:-2, 2:-2])
    np.testing.assert_equal(ours, plain)


def test_a_result_on_every_other_row_has_thin_rims(on_llvm):
    def zebra(u):
        u[2:-2:2] = u[:-4:2] + u[4::2] - u[1:-3:2]

    u = grid(1801, 900)
    assert fused_and_plain(zebra, u).bytes_written < 0.7 * u.nbytes


def test_a_join_is_not_stored_for_the_sake_of_one_operand(on_llvm):
    def mirrored(u):
        for _ in range(3):
            u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] + u[1:-1, :-2]
            u[0, 1:-1], u[-1, 1:-1] = u[1, 1:-1], u[-2, 1:-1]
            u[1:-1, 0], u[1:-1, -1] = u[1:-1, 1], u[1:-1, -2]

    u = grid(300, 300)
    plan = fused_and_plain(mirrored, u)._plan
    copies = [box for stage in plan.stages for box in stage.boxes if len(box.expression) == 1]
    held = [box for box in copies if plan.buffers[box.dest.buffer].role != "output"]
    assert sum(box.bytes_written for box in held) < u.nbytes / 2
