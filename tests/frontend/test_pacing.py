"""Which way calls go when nothing forces the plan. Time is what the tests say it is."""

import collections
import dataclasses
import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from capturing import wait_for_the_compiler
from oracle import assert_same

import restride as rs
from restride._support.background import Task
from restride.frontend import captured
from restride.frontend.log import kernels, log, pace, programs, replay

X = np.arange(60_000, dtype=np.float32).reshape(200, 300)


def scaled(x):
    return (x[::-1].T - 3) * 2


class Clock:
    """It moves only when a batch runs, or when a test moves it. `runs` has the way in which each batch ran."""

    def __init__(self):
        self.now, self.seconds, self.runs, self.captures = 0.0, {"library": 2e-3, "kernel": 2e-4}, [], 0

    def ticking(self, way, function):
        def run(*args):
            self.now += self.seconds[way]
            self.runs.append(way)
            return function(*args)

        return run

    def calling(self, function):
        """Each call takes 10 ms more."""

        def slow(x):
            self.now += 0.01
            return function(x)

        return slow


@pytest.fixture
def clock(monkeypatch):
    clock, call = Clock(), captured.call

    def counted(*args):
        clock.captures += 1
        return call(*args)

    monkeypatch.setattr(pace, "clock", lambda: clock.now)
    monkeypatch.setattr(programs, "held_seconds", lambda: clock.now)
    monkeypatch.setattr(programs, "_LONGEST_WAIT", 0)
    monkeypatch.setattr(captured, "call", counted)
    monkeypatch.setattr(replay.Replay, "__call__", clock.ticking("library", replay.Replay.__call__))
    monkeypatch.setattr(kernels.Kernel, "bound", clock.ticking("kernel", kernels.Kernel.bound))
    return clock


def call_often(fused, count, x=X):
    for _ in range(count):
        assert_same(fused(x), scaled(x))
        wait_for_the_compiler()


def test_a_single_call_compiles_nothing(clock):
    call_often(rs.fuse(scaled), 1)
    assert clock.runs == ["library"]
    assert [program.task for program in programs._programs.values()] == [None]


def test_the_library_does_the_work_while_it_is_compiled(clock):
    fused, release = rs.fuse(scaled), threading.Event()
    Task(release.wait)
    try:
        for _ in range(3):
            assert_same(fused(X), scaled(X))
    finally:
        release.set()
    wait_for_the_compiler()
    call_often(fused, 3)
    assert clock.runs == ["library"] * 3 + ["kernel"] * 3


def test_a_kernel_that_measures_slower_is_dropped(clock):
    clock.seconds["kernel"] = 3e-3
    call_often(rs.fuse(clock.calling(scaled)), 30)
    assert 0 < clock.runs.count("kernel") <= programs._TRIALS and clock.runs[-1] == "library"


def test_work_that_takes_no_time_is_not_compiled(clock):
    clock.seconds["library"] = 1e-5
    call_often(rs.fuse(clock.calling(scaled)), 30)
    assert set(clock.runs) == {"library"}


def test_nothing_is_compiled_without_funds(clock):
    fused = rs.fuse(scaled)
    call_often(fused, 1)
    fused._restride_calls._pace.funds = -1.0
    call_often(fused, 10)
    assert set(clock.runs) == {"library"}


def test_calls_that_put_nothing_off_are_seldom_captured(clock):
    def quick(x):
        clock.now += 1e-5
        return scaled(x)

    call_often(rs.fuse(quick), 300, X[:3, :3])
    assert not clock.runs and 1 < clock.captures < 15


def test_a_function_is_captured_again_when_its_arrays_grow(clock):
    fused = rs.fuse(clock.calling(scaled))
    call_often(fused, 10, X[:3, :3])
    call_often(fused, 10)
    assert "kernel" in clock.runs


def test_a_long_loop_repeats_a_few_short_programs(clock):
    def heat(u):
        for _ in range(300):
            u[1:-1] += 0.25 * (u[2:] + u[:-2] - 2 * u[1:-1])
        return u

    assert_same(rs.fuse(heat)(X % 7), heat(X % 7))
    assert 0 < len(programs._programs) <= 3
    assert max(len(key.lines) for key, _ in programs._programs) < log.MOST_LINES // 4


def test_a_scalar_loop_stops_being_logged(clock):
    def total(x):
        y, found = x + 1, 0.0
        for at in range(2000):
            found += y[at % 200, 0]
        return found

    assert rs.fuse(total)(X) == total(X)
    assert len(clock.runs) == 1


Pair = collections.namedtuple("Pair", "image label")
Sample = dataclasses.make_dataclass("Sample", ["image"], slots=True)


def holding_itself(x):
    sample = {"image": x}
    sample["sample"] = sample
    return sample


@pytest.mark.parametrize(
    ("holding", "image_of"),
    [
        (lambda x: Pair(x, 1), lambda s: s.image),
        (Sample, lambda s: s.image),
        (lambda x: [types.SimpleNamespace(image=x)], lambda s: s[0].image),
        (lambda x: collections.OrderedDict(image=x), lambda s: s["image"]),
        (holding_itself, lambda s: s["image"]),
    ],
)
def test_a_function_in_debt_sees_other_kinds_of_array_in_any_container(holding, image_of):
    fused = rs.fuse(lambda sample: np.flip(image_of(sample)))
    for length in range(1, 5):
        fused(holding(np.arange(length)))
    fused._restride_calls._pace.plain_calls_due = 99
    assert isinstance(fused(holding(rs.lazy(np.arange(3)))), rs.Tensor)


DURING_A_COMPILE = """
import os, numpy as np, restride as rs
f, x = rs.fuse(lambda x: x.T * 2), np.ones((999, 999))
f(x), f(x)
if os.fork() == 0:
    with rs.config(backend="llvm"):
        os._exit(int(f(x).sum() != 2 * x.size or rs.flip(x).sum() != x.size))
assert os.wait()[1] == 0
rs.fuse(lambda x: np.exp(x.T))(x)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit_during_a_compile():
    subprocess.run([sys.executable, "-c", DURING_A_COMPILE], check=True, timeout=120)
