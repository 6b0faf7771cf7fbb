"""Which way calls go when nothing forces the plan. Each way must give the same results."""

import collections
import dataclasses
import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from oracle import assert_same
from restride.frontend.following import Attempt
from restride.frontend.routing import Router

import restride as rs
from restride._support.background import Task
from restride._support.trees import leaves_of
from restride.frontend import pacing

LARGE = np.arange(600_000, dtype=np.float32).reshape(600, 1000)
KEPT = np.ones((2, 3))


def scaled(x):
    return (x[::-1].T - 3) * 2


def wait_for_the_compiler():
    assert Task(lambda: None).wait(120)


@pytest.fixture
def replays(monkeypatch):
    """The times of fused calls, which count as far quicker than plain ones unless a test says otherwise."""
    noted, note = [], pacing.Timing.note_fused
    monkeypatch.setattr(pacing.Timing, "note_fused", lambda self, _: note(self, noted.append(1) or 0.0))
    monkeypatch.setattr(pacing.Pace, "spend", lambda *_: None)
    return noted


def test_large_work_runs_plain_while_it_is_compiled(replays):
    fused, release = rs.fuse(scaled), threading.Event()
    Task(release.wait)
    try:
        for _ in range(3):
            assert_same(fused(LARGE), scaled(LARGE))
        assert not replays and "while this is compiled" in str(fused.explain(LARGE))
    finally:
        release.set()
    wait_for_the_compiler()
    assert_same(fused(LARGE), scaled(LARGE))
    assert replays and "plain" not in str(fused.explain(LARGE))


def test_a_plan_that_measures_slower_is_dropped(monkeypatch, replays):
    monkeypatch.setattr(pacing.Timing, "is_slower", property(lambda self: self.is_measured))
    monkeypatch.setattr(pacing.Timing, "is_due", False)
    fused = rs.fuse(scaled)
    for _ in range(20):
        assert_same(fused(LARGE), scaled(LARGE))
        wait_for_the_compiler()
    assert len(replays) in (4, 12) and "calls run as the plain function, which took" in str(fused.explain(LARGE))


def test_small_shapes_that_never_repeat_are_not_traced(traces, monkeypatch):
    monkeypatch.setattr(pacing.Timing, "is_due", False)
    monkeypatch.setattr(pacing.Pace, "pays_at_once", lambda *_: False)
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: False)
    fused = rs.fuse(scaled)
    for rows in range(1, 50):
        assert_same(fused(LARGE[:rows, :9]), scaled(LARGE[:rows, :9]))
    assert len(traces) == 1


def test_a_long_loop_is_given_up_early(monkeypatch):
    def steps(x):
        for _ in range(100_000):
            x = x + 1
        return x

    finished, follow = [], Attempt.follow
    monkeypatch.setattr(Attempt, "follow", lambda self: finished.append(follow(self)) or finished[-1])
    assert rs.fuse(steps)(np.zeros(2)).tolist() == [100_000] * 2
    assert not finished


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x, lambda x: x.T, lambda x: x.T + 1, lambda x: x[1:], lambda x: KEPT, lambda x: KEPT.ravel()),
        *(lambda x: (x + 1).ravel(), lambda x: np.broadcast_to(x + 1, x.shape), lambda x: [y := x + 1, y, y[:1]]),
        lambda x: {"a": (x, x.T), "b": x + 0},
    ],
)
def test_plain_results_are_new_and_c_contiguous(function):

    x, fused = np.arange(6.0).reshape(2, 3), rs.fuse(function)
    for _ in range(5):
        arrays = leaves_of(fused(x))
        for position, (found, expected) in enumerate(zip(arrays, leaves_of(function(x)), strict=True)):
            assert_same(found, expected)
            assert found.flags.c_contiguous and found.flags.writeable
            assert not any(np.shares_memory(found, other) for other in (x, KEPT, *arrays[:position]))


def mirrored(sample):
    sample["image"], sample["top"] = sample["image"][:, ::-1], sample["image"][:1]
    sample["table"] = KEPT
    return sample


@pytest.mark.parametrize("name", ["auto", "numpy"])
@pytest.mark.parametrize("function", [mirrored, lambda sample: (mirrored(sample), 1)])
def test_what_is_stored_in_a_returned_argument_is_new_and_c_contiguous(function, name):
    x, fused = np.arange(6.0).reshape(2, 3), rs.fuse(function)
    for _ in range(5):
        sample = {"image": x, "mask": x.T}
        with rs.config(backend=name):
            result = fused(sample)
        assert (result if function is mirrored else result[0]) is sample
        assert sample["mask"].base is x.base and sample["table"] is KEPT
        for key, expected in (("image", x[:, ::-1]), ("top", x[:1])):
            assert_same(sample[key], expected)
            assert sample[key].flags.c_contiguous and not np.shares_memory(sample[key], x)


def test_plain_results_in_a_user_dict_are_c_contiguous():
    fused = rs.fuse(lambda x: collections.UserDict(pixels=x.T))
    assert all(fused(KEPT)["pixels"].flags.c_contiguous for _ in range(5))


def test_a_function_in_debt_still_traces_other_kinds_of_array():
    fused = rs.fuse(lambda x: x.astype("f4")[::-1])
    for length in range(1, 20):
        fused(np.arange(length))
    fused._pace.debt = 1e9
    assert isinstance(fused(rs.lazy(np.arange(3))), rs.Tensor)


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
    torch = pytest.importorskip("torch")
    fused = rs.fuse(lambda sample: np.flip(image_of(sample)))
    for length in range(1, 5):
        fused(holding(np.arange(length)))
    fused._pace.debt = 1e9
    assert torch.equal(fused(holding(torch.arange(3))), torch.tensor([2, 1, 0]))


def test_a_plain_call_in_another_thread_says_nothing_about_this_one(monkeypatch):
    torch = pytest.importorskip("torch")
    fused, call = rs.fuse(lambda x: np.flip(x)), Router.call

    def overtaken(router, args, *rest):
        result = call(router, args, *rest)
        if isinstance(args[0], torch.Tensor):
            other = threading.Thread(target=call, args=(router, (np.arange(4),), {}, None))
            other.start()
            other.join()
        return result

    monkeypatch.setattr(Router, "call", overtaken)
    for _ in range(2):
        assert fused(torch.arange(3)).tolist() == [2, 1, 0]
        fused._pace.debt = 1e9


DURING_A_COMPILE = """
import os, numpy as np, restride as rs
f, x = rs.fuse(lambda x: x.T * 2), np.ones((999, 999))
f(x)
if os.fork() == 0:
    with rs.config(backend="llvm"):
        os._exit(int(f(x).sum() != 2 * x.size or rs.flip(x).sum() != x.size))
assert os.wait()[1] == 0
rs.fuse(lambda x: np.exp(x.T))(x)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit_during_a_compile():
    subprocess.run([sys.executable, "-c", DURING_A_COMPILE], check=True, timeout=120)
