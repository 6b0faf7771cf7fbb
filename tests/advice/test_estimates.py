"""The ranking, on a clock that moves only when the library runs a line, and with kernels of a known speed."""

from types import FunctionType

import numpy as np
import pytest
from oracle import assert_same

from restride.advice import estimates, loading, probes, rehearsal
from restride.frontend.log import kernels, pace, replay

SCRIPT = b"""
def laplacian(u): return u[:-2] + u[2:] - 2 * u[1:-1]
def step(u): u[1:-1] += 0.25 * laplacian(u)
def shade(u): return (u * 2 + 1) / 3
def once(u): return u * 5 + 1
def tiny(u): return u[0] * 2 + 1
def main(u):
    for turn in range(100):
        step(u), tiny(u)
        if turn % 2: shade(u)
    return once(u)
"""
LINE_SECONDS, KERNEL_SECONDS = 0.1, 0.05


@pytest.fixture
def now(monkeypatch):
    now, run_line, time_on_scratch = [0.0], replay.Replay._run, kernels.Kernel.time_on_scratch

    def slow_line(*args):
        now[0] += LINE_SECONDS
        run_line(*args)

    monkeypatch.setattr(pace, "clock", lambda: now[0])
    monkeypatch.setattr(replay.Replay, "_run", slow_line)
    monkeypatch.setattr(kernels.Kernel, "time_on_scratch", lambda *args: time_on_scratch(*args) * 0 + KERNEL_SECONDS)
    monkeypatch.setattr(probes, "probes", [])
    monkeypatch.setattr(probes, "_scopes", {})
    monkeypatch.setattr(probes, "_FIRST_CALLS", 100)
    monkeypatch.setattr(rehearsal.stopwatch, "added", 0.0)
    return now


def test_functions_are_ranked_by_their_saving(now):
    plain, probed = {}, {"__name__": "script"}
    exec(SCRIPT, plain)
    exec(loading.compiled(SCRIPT, "script.py"), probed)
    given = [np.random.default_rng(0).random((200, 200)) for _ in range(2)]
    assert_same(probed["main"](given[0]), plain["main"](given[1]))
    assert_same(*given)
    ranked = {probe.name: saving for probe, saving in estimates.ranking(probes.probes, now[0])}
    assert [*ranked] == ["step", "shade"]
    assert ranked["step"] == pytest.approx(100 * (5 * LINE_SECONDS - KERNEL_SECONDS), rel=0.1)
    assert ranked["shade"] == pytest.approx(50 * (3 * LINE_SECONDS - KERNEL_SECONDS), rel=0.1)
    assert "step" in estimates.advice(probes.probes, now[0], "").splitlines()[3]


def test_a_tiny_function_loses_its_probe(now, monkeypatch):
    monkeypatch.setattr(probes, "_CALLS_TO_JUDGE", 3)
    script = {"__name__": "script"}
    exec(loading.compiled(b"def f(x): return x + 1\nclass A:\n  def m(self): return 1\nkept = [f]", "s.py"), script)
    assert [script["kept"][0](script["A"]().m()) for _ in range(6)] == [2] * 6
    assert type(script["f"]) is type(script["A"].m) is FunctionType


def test_a_trial_copies_no_array_of_which_it_uses_little(now, monkeypatch):
    monkeypatch.setattr(kernels, "_SMALL_SCRATCH", 0)
    script, x = {"__name__": "script"}, np.zeros((40_000, 32))
    exec(loading.compiled(b"def f(x): x[:, 0] = x[:, 0] * 2 + 1", "s.py"), script)
    for _ in range(4):
        script["f"](x)
    (chain,) = probes.probes[0].chains.values()
    assert chain.trials and not chain.rates and x.sum() == 15 * len(x)
