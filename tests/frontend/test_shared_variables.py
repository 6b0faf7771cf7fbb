"""A list or a dict in a variable that nested functions share takes late arrays until such a function exists."""

import numpy as np
import pytest
from capturing import captured, check_script

import restride as rs
from restride.frontend.log import programs

STORES = {
    "results = []": ["results.append(x)", "results.append((x, x + 1))", "results[:] = [x]"],
    "results = {}": ["results[0] = x", "results.setdefault(0, x)"],
}
CASES = [(start, store) for start, stores in STORES.items() for store in stores]


@pytest.fixture
def runs(monkeypatch):
    found, begin = [], programs.Run.__init__
    monkeypatch.setattr(programs.Run, "__init__", lambda *args: found.append(None) or begin(*args))
    return found


@pytest.mark.parametrize(("start", "store"), CASES)
def test_a_store_before_the_first_closure_does_not_flush(start, store, runs):
    source = f"""
def f(a, b):
    {start}
    for x in (a * 2, a + b):
        {store}
    def first():
        return np.sum(results[0], 0) * 3
    return first()
"""
    check_script(source, "tiny", calls=1)
    assert len(runs) == 1


@pytest.mark.parametrize(("start", "store"), CASES)
@pytest.mark.parametrize("shared", ["lambda: results", "[results, lambda: results][0].copy"])
def test_a_store_that_other_code_could_find_flushes_first(start, store, shared, monkeypatch):
    scope, sizes, begin = {"__name__": "script"}, [], programs.Run.__init__
    lines = ["global reach", start, f"reach = {shared}", "x = a * 2", store, "return results"]
    exec("def f(a):\n" + "".join(f"    {line}\n" for line in lines), scope)
    monkeypatch.setattr(programs.Run, "__init__", lambda *args: sizes.append(len(scope["reach"]())) or begin(*args))
    with captured("tiny"):
        assert len(rs.fuse(scope["f"])(np.ones((4, 4)))) == 1
    assert sizes == [0]
