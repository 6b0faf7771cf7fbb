"""Halo groups, against the plain function."""

import numpy as np
import pytest

import restride as rs
from restride.frontend.log import programs
from restride.plan.model import GroupStage
from tests.support import stencils
from tests.support.programs import Program


def grid(*shape, dtype=np.float64):
    return np.random.default_rng(len(shape)).random(shape).astype(dtype)


def fused_and_plain(function, *arguments):
    """The explanation, once both have been seen to give the same bits and to leave the same arguments."""
    ours, plain = ([np.copy(each) for each in arguments] for _ in range(2))
    fused = rs.fuse(function, strict=True)
    np.testing.assert_equal((fused(*ours), ours), (function(*plain), plain))
    return fused.explain(*arguments)


@pytest.mark.parametrize("backend", ["llvm", None])
def test_random_simulations_in_tiny_strips(backend, scale):
    stages = [stage for seed in range(2 * scale) for stage in stencils.check(seed + 1000 * (not backend), backend)]
    assert any(isinstance(stage, GroupStage) for stage in stages)


def heat(u):
    for _ in range(6):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


def periodic(u):
    for _ in range(4):
        u = 0.25 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))
    return u


def ghost_cells(u):
    for _ in range(3):
        u[0], u[-1] = u[-2], u[1]
        u[1:-1] = (u[2:] + u[:-2]) * 0.5 - u[1:-1] * 0.1


def one_step_in_place(u):
    u[1:-1, 1:-1] = u[2:, 1:-1] - u[:-2, 1:-1] + u[1:-1, 2:]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("function", [heat, periodic, ghost_cells, one_step_in_place])
def test_time_steps_cost_one_trip_through_memory(function, order, on_llvm):
    u = grid(1800, 1101).copy(order)
    plan = fused_and_plain(function, u)
    assert plan.passes == 1
    assert plan.scratch_bytes < u.nbytes / 2
    assert plan.bytes_written < 1.5 * u.nbytes


def test_a_reduction_and_its_readers_share_a_trip(on_llvm):
    def standardised(x):
        centred = x - x.max(1, keepdims=True)
        return centred / centred.min(1, keepdims=True), (centred * x).max(1)

    x = grid(3000, 257, dtype=np.float32)
    plan = fused_and_plain(standardised, x)
    assert (plan.passes, plan.bytes_read) == (1, x.nbytes)


def test_a_formula_of_a_thousand_steps_is_one_pass(on_llvm):
    source = "def horner(x):\n    t = x\n" + "".join(f"    t = t * x + {k}.5\n" for k in range(500)) + "    return t"
    horner, _ = Program(source + "\nprogram, arguments = horner, None").load({})
    x = grid(200_000)
    plan = fused_and_plain(horner, x)
    assert (plan.passes, len(plan._plans)) == (1, 1)
    assert plan.scratch_bytes < x.nbytes / 2


def floyd_warshall(path):
    for k in range(len(path)):
        path[:] = np.minimum(path, path[:, k, None] + path[None, k, :])


def sweep(a, b):
    for k in range(1, a.shape[-1]):
        a[..., k] = (b[..., k] - a[..., k - 1] * 0.5) / (1 + b[..., k - 1])


@pytest.mark.parametrize(
    ("function", "arguments"), [(floyd_warshall, [grid(70, 70)]), (sweep, [grid(5, 6, 400), grid(5, 6, 400)])]
)
def test_a_loop_that_moves_through_an_array_repeats_its_programs(function, arguments):
    with rs.config(backend="numpy"):
        fused_and_plain(function, *arguments)
    assert len(programs._programs) <= 6
