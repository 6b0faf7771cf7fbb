"""A fused function's Python runs once in every call, so all that it does beside array work simply happens."""

import functools
import gc
import signal
import sys
import threading
import traceback
import warnings
import weakref

import effects
import numpy as np
import pytest
from capturing import Box, captured, check_script, wait_for_the_compiler
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.frontend.log import programs, replay

X = np.arange(200 * 200.0).reshape(200, 200)
X.flags.writeable = False
EXAMPLES = {"default": 20, "compiled": 6, "tiny": 50, "numpy": 20, "llvm": 6}


@pytest.mark.parametrize("way", EXAMPLES)
def test_random_programs_leave_what_their_plain_twins_leave(way, scale):
    @settings(max_examples=EXAMPLES[way] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        check_script(effects.program(seed), way)

    check()


@pytest.fixture(params=["default", "compiled"])
def calls(request):
    """The numbers of three calls. Under `compiled`, the later ones run kernels."""
    with captured(request.param):
        yield (wait_for_the_compiler() or number for number in range(3))


@pytest.mark.parametrize("way", ["default", "tiny", "numpy"])
def test_a_function_with_no_source_file_has_its_work_put_off(way):
    check_script("def f(a, b):\n    return (a + b) * 2", way)
    assert [len(key.lines) for key, _ in programs._programs] == [2]


def test_the_writes_of_another_thread_stay(calls):
    state, counts = {"turns": 0}, np.zeros(X.shape)

    def update():
        state["turns"] += 1
        counts[...] += 1

    @rs.fuse
    def function(x):
        before = x * state["turns"] + counts
        worker = threading.Thread(target=update)
        worker.start()
        worker.join()
        return before, x * state["turns"] + counts

    for number in calls:
        before, after = function(X)
        assert_same(before, X * number + number)
        assert_same(after, X * (number + 1) + number + 1)
    assert state["turns"] == counts.min() == 3


def test_a_thread_that_polls_a_flag_finds_the_array_finished(calls):
    @rs.fuse
    def function(x, shared):
        x += 1
        shared.is_done = True
        for _ in range(20):  # too few turns to end the log
            pass
        return x * 2

    def look(frame, event, argument):
        if shared.is_done and frame.f_code.co_name == "function":
            seen.append(x[0, 0])
        return look

    for _ in calls:
        x, shared, seen, earlier = X.copy(), Box(is_done=False), [], sys.gettrace()
        sys.settrace(look)  # stands for a thread that is scheduled between any two lines
        try:
            function(x, shared)
        finally:
            sys.settrace(earlier)
        assert set(seen) == {1}


def test_a_lock_is_taken_once_in_each_call(calls):
    lock, total, seen = threading.Lock(), np.zeros(X.shape), []

    @rs.fuse
    def function(x):
        assert lock.acquire(timeout=5)
        ordered = np.sort(-x)
        total[...] += ordered
        lock.release()
        seen.append(probe[0, 0])
        return ordered + 1

    probe = memoryview(total)
    for _ in calls:
        assert_same(function(X), np.sort(-X) + 1)
    assert seen == [-199, -398, -597] and not lock.locked()


def test_a_handler_runs_whenever_its_error_is_raised(calls):
    def function(x, scale):
        try:
            return np.linalg.inv(x * scale) + 1
        except np.linalg.LinAlgError:
            return x - 1

    fused, eye = rs.fuse(function), np.eye(200)
    for number in calls:
        assert_same(fused(eye, number % 2), function(eye, number % 2))


def test_an_error_comes_from_its_line_after_the_earlier_writes(calls):
    def function(x):
        x += 1
        x[:, :3] = x
        x += 1

    for _ in calls:
        x = X.copy()
        with pytest.raises(ValueError, match="broadcast") as caught:
            rs.fuse(function)(x)
        assert traceback.extract_tb(caught.tb)[-1].line == "x[:, :3] = x"
        assert_same(x, X + 1)


def test_a_cached_function_in_a_closure_is_left_as_it_is(calls):
    state = Box(gain=0)
    gain = original = functools.lru_cache(lambda: state.gain)
    fused = rs.fuse(lambda x: np.sort(x + 1) * gain())
    for number in calls:
        state.gain = number
        gain.cache_clear()
        assert_same(fused(X), (X + 1) * number)
        assert gain is original and gain.cache_info()[:2] == (0, 1)


def test_a_hit_in_a_cache_does_not_end_the_log():
    gain = functools.lru_cache(lambda a, b=0: 2)
    gain(1), gain(1, b=2), gain((1,))
    with captured("default"):
        rs.fuse(lambda x: (x + 1) * gain(1) * gain(1, b=2) * gain((1,)))(X)
    assert len(programs._programs) == 1


def test_type_and_identity_are_those_of_real_arrays(calls):
    def function(sample):
        worked = {key: value * 2 if type(value) is np.ndarray else value for key, value in sample.items()}
        return worked["image"] + 1, type(worked["image"]), sample["image"] is X, worked["image"] is X

    for _ in calls:
        result, *facts = rs.fuse(function)({"image": X, "name": "cat"})
        assert_same(result, X * 2 + 1)
        assert facts == [np.ndarray, True, False]


def test_a_polynomial_that_changes_and_a_reference_that_does_not(calls):
    curve = np.poly1d([1.0, 0.0])
    fused = rs.fuse(lambda x: x * curve(2) + (x is X))
    for number in calls:
        curve[0] = number
        assert_same(fused(X), X * (2 + number) + 1)
        assert_same(fused(X.copy()), X * (2 + number))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
def test_the_error_of_a_signal_handler_ends_a_loop(calls):
    def expire(*_):
        raise TimeoutError

    @rs.fuse
    def forever(x):
        while True:
            x += 1

    earlier = signal.signal(signal.SIGALRM, expire)
    try:
        for _ in calls:
            x = np.zeros(X.shape)
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                forever(x)
            assert x.min() == x.max()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("line", range(3))
def test_an_interrupted_flush_makes_each_write_once(line, monkeypatch):
    run, due = replay.Replay._run, [line]

    def interrupted(self, at):
        if at in due:
            due.clear()
            raise TimeoutError
        run(self, at)

    def function(x):
        x += 1
        x[...] = x * 2
        try:
            x.tolist()
        except TimeoutError:
            return x + 1

    monkeypatch.setattr(replay.Replay, "_run", interrupted)
    with captured("default"):
        assert_same(rs.fuse(function)(X.copy()), X * 2 + 3)


class Simulation:
    def __init__(self):
        self.u = X.copy()

    @rs.fuse
    def step(self, x, hook):
        self.u[1:] += (x[1:] + x[:-1]) * hook()
        return self.u * 2


def test_nothing_of_a_call_is_kept_alive(calls):
    def call():
        simulation, x, held = Simulation(), X.copy(), Box()
        result = simulation.step(x, hook := lambda: len([held]))
        return [*map(weakref.ref, (simulation, simulation.u, x, held, hook, result))]

    gc.disable()
    try:
        for _ in calls:
            assert [reference() is None for reference in call()] == [True] * 6
    finally:
        gc.enable()


def test_a_write_through_a_returned_view_is_not_lost(calls):
    def doubled(a):
        a *= 2
        return a

    for _ in calls:
        x = X.copy()
        rs.fuse(lambda a: a[10:-10])(x)[...] = 1
        assert rs.fuse(doubled)(x) is x
        assert (x[10:-10] == 2).all() and (x[:10] == X[:10] * 2).all()


def test_a_generator_goes_on_after_its_call_and_in_another_thread(calls):
    def scaled(x):
        while True:
            yield (x := x * 2)

    @rs.fuse
    def function(x):
        stream = scaled(x + 1)
        next(stream)
        return stream

    for _ in calls:
        stream, found = function(X), []
        worker = threading.Thread(target=lambda: found.append(next(stream)))  # noqa: B023
        worker.start()
        worker.join()
        assert_same(found[0], (X + 1) * 4)
        assert_same(next(stream), (X + 1) * 8)


def test_a_warning_is_given_in_every_call_from_its_own_line(calls):
    @rs.fuse
    def function(x):
        y = x + 1
        warnings.warn("careful", stacklevel=1)
        return y

    for _ in calls:
        with pytest.warns(UserWarning, match="careful") as caught:
            function(X)
        assert [each.filename for each in caught] == [__file__]


def test_a_runtime_warning_that_is_an_error_is_raised(calls):
    for _ in calls:
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            rs.fuse(lambda x: 1 / (x - 1))(X)


def test_compiling_leaves_the_filters_of_warnings_alone(calls, monkeypatch):
    def function(x):
        return np.pad(x.T + 1, 1, constant_values=7).var(0, ddof=1, keepdims=True) * np.hstack([x.T, x.T])[:1, :202]

    entered, fused = [], rs.fuse(function)
    monkeypatch.setattr(warnings.catch_warnings, "__init__", lambda *args, **kwargs: entered.append(kwargs))
    for _ in calls:
        fused(X)
    wait_for_the_compiler()
    monkeypatch.undo()
    assert not entered


@pytest.fixture
def on_signal():
    """Installs a handler of SIGINT for one test."""
    earlier = signal.getsignal(signal.SIGINT)
    yield functools.partial(signal.signal, signal.SIGINT)
    signal.signal(signal.SIGINT, earlier)


def interrupted(function, *args):
    """A signal arrives before each line of the function."""

    def trace(frame, event, argument):
        if event == "line" and frame.f_code.co_name == function.__name__ and frame.f_lineno not in lines:
            lines.add(frame.f_lineno)
            signal.raise_signal(signal.SIGINT)
        return trace

    earlier, lines = sys.gettrace(), {function.__code__.co_firstlineno}
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_signal_handler_sees_earlier_writes_and_keeps_its_own(library, calls, on_signal):
    def step(u):
        u += 1
        u *= 2
        u[1:] = 7
        u += 1
        return u

    def checkpoint(*_):
        seen.append(grid[-1, :2].tolist())
        grid[-1, 0] = -len(seen)

    pytest.importorskip(f"{library}.linalg")  # the folder of tests beside this file would pass for `torch`
    zeros, fused = sys.modules[library].zeros, rs.fuse(step)
    for _ in calls:
        on_signal(signal.default_int_handler)
        fused(zeros((300, 300)))
        on_signal(checkpoint)
        outcomes = []
        for function in (step, fused):
            grid, seen = zeros((300, 300)), []
            interrupted(function, grid)
            outcomes.append([*seen, grid[-1, :2].tolist()])
        assert outcomes[0] == outcomes[1]


def test_a_signal_handler_that_only_sets_a_flag_leaves_writes_fused(on_signal):
    def stop(*_):
        state.is_stopping = True

    def step(u):
        u += 1
        u *= 2

    state = Box()
    on_signal(stop)
    programs.forget()
    with captured("default"):
        rs.fuse(step)(X.copy())
    assert [len(key.lines) for key, _ in programs._programs] == [2]


@pytest.mark.parametrize("way", ["__del__", "finalize", "ref"])
def test_the_finalizer_of_an_object_that_is_only_held_sees_earlier_writes(way, calls):
    def look(*_):
        seen.append(x[0, 0])
        x[0, 0] = 10

    kind = type("Guard", (), {"__del__": look} if way == "__del__" else {})
    watch = getattr(weakref, way, None)

    @rs.fuse
    def function(x):
        guard = kind()
        _reference = watch and watch(guard, look)
        x += 1
        del guard
        x *= 2

    for _ in calls:
        x, seen = X.copy(), []
        function(x)
        assert (seen, x[0, 0]) == ([1], 20)
