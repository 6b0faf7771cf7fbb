"""`profile`, turning `fuse` off, and what `explain` says of calls as they go now."""

import inspect
import os
import subprocess
import sys
import threading
import zlib

import numpy as np
import pytest
from capturing import captured, wait_for_the_compiler
from oracle import assert_same

import restride as rs
from restride.frontend.log import pace

X = np.random.default_rng(0).random((200, 300))


def scaled(x):
    return (x[::-1].T - 3) * 2


def spectrum(x):
    found = np.fft.rfft(x * 2 + 1)
    return found.real**2 + found.imag**2


def checked(x):
    zlib.crc32(x)
    return x * 2 if (x * x).sum() > 0 else x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def call_often(fused, count, *args):
    for _ in range(count):
        fused(*args)
        wait_for_the_compiler()


def test_a_row_counts_the_calls_that_ran_a_kernel():
    fused, small = rs.fuse(scaled), rs.fuse(lambda x: x + 1)
    fused(X[:, 1:])
    with captured("compiled"), rs.profile() as report:
        call_often(fused, 5, X)
        call_often(small, 3, X[0])
    fused(X)
    first, second = report.rows
    assert (first.name, first.calls, first.breaks) == ("scaled", 5, [])
    assert first.fused_calls in (4, 5) and 0 < first.kernel_seconds < first.seconds and first.compile_seconds > 0
    assert (second.name, second.calls, second.fused_calls, second.kernel_seconds) == ("<lambda>", 3, 0, 0)
    assert "no work on large arrays" in str(report)


@pytest.mark.parametrize("way", ["default", "llvm"])
@pytest.mark.parametrize(
    ("function", "steps"),
    [(spectrum, {"numpy.fft.rfft": "rfft"}), (checked, {"zlib.crc32": "crc32", "gt": "> 0"})],
)
def test_breaks_have_the_users_line_and_their_time(way, function, steps):
    fused = rs.fuse(function)
    with captured(way), rs.profile() as report:
        for _ in range(3):
            assert np.allclose(fused(X), function(X))
    (row,) = report.rows
    found = {each.operation: (each.filename, each.line, each.calls) for each in row.breaks}
    assert found == {name: (__file__, line_of(function, text), 3) for name, text in steps.items()}
    assert row.breaks == sorted(row.breaks, key=lambda each: -each.seconds)
    assert 0 < row.break_seconds < row.seconds
    assert all(f"{__file__}:{each.line}" in str(report) for each in row.breaks)


def test_a_break_is_timed_apart_from_the_steps_around_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace, "clock", lambda: now[0])
    waiting = np.frompyfunc(lambda seconds, value: now.append(now.pop() + seconds), 2, 1)

    def function(x):
        y = x * 2
        waiting(np.where(x == x.max(), 3.0, 0.0), y)
        now[0] += 10
        return y + 1

    with captured("default"), rs.profile() as report:
        rs.fuse(function)(X)
    assert (report.rows[0].break_seconds, report.rows[0].seconds) == (3, 13)


def test_a_break_inside_a_library_has_the_line_that_called_it():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(300, 300)

    def function(x):
        return layer(x).relu() * 2

    with captured("default"), rs.profile() as report:
        call_often(rs.fuse(function), 3, torch.zeros(300, 300))
    (found,) = report.rows[0].breaks
    assert found[::2][:2] == ("linear", __file__) and found.line == line_of(function, "layer(x)")


def test_a_function_that_now_runs_plain_still_shows_its_breaks():
    fused = rs.fuse(spectrum)
    fused._restride_calls._pace.plain_calls_due = fused._restride_calls._pace.debt = 100
    with rs.profile() as report:
        call_often(fused, 4, X)
    assert [(each.operation, each.calls) for each in report.rows[0].breaks] == [("numpy.fft.rfft", 1)]


def test_inner_callables_other_threads_errors_and_nested_reports():
    inner = rs.fuse(scaled)

    @rs.fuse(strict=True)
    def outer(x):
        return inner(x) + x.shape[1 if x.ndim > 1 else 2]

    with rs.profile() as whole:
        thread = threading.Thread(target=outer, args=[X])
        thread.start()
        thread.join()
        with rs.profile() as part, pytest.raises(IndexError):
            outer(X[0])
    assert [(row.name, row.calls) for row in whole.rows] == [("outer", 2), ("scaled", 2)]
    assert [(row.name, row.calls) for row in part.rows] == [("outer", 1), ("scaled", 1)]


def test_calls_on_stand_ins_are_reported():
    jnp = pytest.importorskip("jax.numpy")
    with rs.profile() as report:
        rs.fuse(lambda x: np.sort(x * 2) + 1)(jnp.ones(8))
    (row,) = report.rows
    assert (row.calls, row.fused_calls, [each[::4] for each in row.breaks]) == (1, 1, [("numpy.sort", 1)])


def test_the_notebooks_table_keeps_names_as_text():
    function = lambda x: x  # noqa: E731
    function.__qualname__ = "<script>alert(1)</script>"
    with rs.profile() as report:
        assert str(report) == "no fused callable was called"
        rs.fuse(function)(X)
    assert "<table>" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_fused_work_has_a_name_in_pytorchs_profiler():
    torch = pytest.importorskip("torch")

    def gated(x):
        return (x * 2).sigmoid() * x

    with torch.profiler.profile() as found:
        rs.fuse(gated, strict=True)(torch.ones(8, requires_grad=True)).sum().backward()
    assert {"restride::gated", "restride::kernel", "RestrideFusedBackward"} <= {each.key for each in found.events()}


def test_turned_off_a_callable_is_its_plain_self():
    def function(x):
        return sys._getframe().f_code, np.sort(x * 2)

    fused = rs.fuse(function, strict=True)
    with rs.config(fuse=False, backend="llvm"), rs.profile() as report:
        with rs.config(threads=1):
            assert fused(X)[0] is function.__code__
        assert str(fused.explain(X)).startswith("runs as the plain function: fuse is turned off")
        assert (report.rows[0].calls, report.rows[0].fused_calls) == (1, 0)
        with rs.config(fuse=True), pytest.raises(rs.FusionError):
            fused(X)


def test_turned_off_views_and_out_keep_their_meaning():
    out = np.zeros((300, 200))
    with rs.config(fuse=False):
        assert not np.shares_memory(rs.fuse(np.transpose, views=False)(X), X)
        assert rs.fuse(scaled)(X, out=out) is out
    assert_same(out, np.ascontiguousarray(scaled(X)))


def test_turned_off_inside_a_fused_call():
    inner = rs.fuse(lambda x: sys._getframe().f_code)

    def outer(x):
        with rs.config(fuse=False):
            return inner(x * 2)

    with captured("default"):
        assert rs.fuse(outer)(X) is inner.__code__


@pytest.mark.parametrize(("value", "printed"), [("0", "[1 2]"), ("1", "FusionError"), ("maybe", "must be 0 or 1")])
def test_the_environment_turns_it_off_for_all_threads(value, printed):
    script = "import numpy as np, restride as rs, threading; f = rs.fuse(lambda x: print(np.sort(x)), strict=True)\n"
    script += "threading.Thread(target=f, args=[np.array([2, 1])]).start()"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"RESTRIDE_FUSE": value}, capture_output=True, text=True
    )
    assert printed in done.stdout + done.stderr


def test_explain_says_how_calls_go_now(monkeypatch):
    def first_line(x):
        assert fused.explain(x).passes == 1
        return str(fused.explain(x)).splitlines()[0]

    fused, plain = rs.fuse(scaled), "runs as the plain function: "
    assert first_line(X[:2]) == plain + "it has no work on large arrays that can be fused"
    assert first_line(X).startswith("1 pass") and "no call of this size has run yet" in str(fused.explain(X))
    with captured("default"):
        monkeypatch.setattr("restride.frontend.log.programs._LEAST_RUN_SECONDS", 0)
        call_often(fused, 1, X)
        assert first_line(X) == plain + "its work is not compiled yet"
    with captured("compiled"):
        call_often(fused, 3, X)
        assert first_line(X).startswith("1 pass")
    fused._restride_calls._pace.note_loss(1.0, 0.5, is_trial=True)
    assert first_line(X) == plain + "fusing it has gained no time"
    assert str(rs.fuse(scaled, strict=True).explain(X[:2])).startswith("1 pass")


def test_explain_tells_sizes_apart_in_keywords_and_in_self():
    class Grid:
        def __init__(self, u):
            self.u = u

        @rs.fuse
        def step(self):
            return scaled(self.u)

    fused, large, small = rs.fuse(scaled), Grid(X), Grid(X[:2])
    with captured("compiled"):
        for grid in (large, small):
            call_often(lambda grid: (fused(x=grid.u), grid.step()), 4, grid)
        for found in (fused.explain(x=X), fused.explain(X), large.step.explain()):
            assert str(found).startswith("1 pass") and "has run yet" not in str(found)
        for found in (fused.explain(x=X[:2]), small.step.explain()):
            assert str(found).startswith("runs as the plain function")


def test_building_a_dask_graph_is_no_break():
    xr, _ = pytest.importorskip("xarray"), pytest.importorskip("dask")
    with rs.profile() as report:
        rs.fuse(lambda x: x * 2 + 1)(xr.DataArray(X).chunk(100))
    assert report.rows[0].breaks == [] and "when Dask computes them" in str(report)


def test_a_long_report_shows_its_first_rows():
    with rs.profile() as report:
        for _ in range(40):
            rs.fuse(abs)(1)
    assert len(report.rows) == 40 and str(report).endswith("and 10 more")
