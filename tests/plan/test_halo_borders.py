"""Time steps in place, with boundary rows and probes that lack some of their halo group's axes."""

import itertools

import numpy as np
import pytest

import restride as rs
from restride.frontend.log import programs
from tests.plan.test_halos import fused_and_plain, grid, one_step_in_place
from tests.support import stencils


def smoothed(u):
    return 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def two_rows(u):
    for _ in range(4):
        u[1:-1, 1:-1] = smoothed(u)
        u[0], u[-1] = 0, u[-2]


def one_column(u):
    u[1:-1, 1:-1] = smoothed(u)
    u[:, 0] = u[:, 1]


def edges_without_corners(u):
    for _ in range(4):
        u[1:-1, 1:-1] = smoothed(u)
        u[0, 1:-1], u[-1, 1:-1] = u[1, 1:-1], u[-2, 1:-1]
        u[1:-1, 0], u[1:-1, -1] = u[1:-1, 1], u[1:-1, -2]


def receivers(u):
    record = np.zeros((4, u.shape[1]))
    for step in range(4):
        u[1:-1, 1:-1] = smoothed(u)
        record[step] = u[3]
    return record


BORDERED = [two_rows, one_column, edges_without_corners, receivers]


@pytest.mark.parametrize("function", BORDERED)
def test_borders_cost_no_pass(function, on_llvm):
    u = grid(900, 900)
    plan = fused_and_plain(function, u)
    assert plan.passes == 1
    assert plan.bytes_written < 1.5 * u.nbytes


@pytest.mark.parametrize("function", BORDERED)
def test_borders_where_two_axes_are_cut(function, on_llvm):
    with stencils.tiny_strips(3000), rs.config(threads=2):
        programs.forget()
        fused_and_plain(function, grid(120, 131).copy("F"))


def test_an_inner_loop_of_unknown_length_leaves_the_cuts_to_the_outer_one():
    def life(cells):
        for _ in range(20):
            near = sum(np.roll(cells, shift, (0, 1)) * 1 for shift in itertools.product((-1, 0, 1), repeat=2))
            cells = (near == 3) | (cells & (near == 4))
        return cells

    programs.forget()
    cells = grid(20, 20) > 0.5
    with rs.config(backend="numpy"):
        np.testing.assert_equal(rs.fuse(life, strict=True)(cells), life(cells))
    assert len(programs._programs) == 1


def test_one_step_in_place_is_one_pass_however_large(on_llvm):
    with rs.config(threads=1):
        assert rs.fuse(one_step_in_place).explain(np.zeros((2500, 2500))).passes == 1
