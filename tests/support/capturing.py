"""The ways in which a fused call can go, and a comparison of all that two scripts leave behind."""

import contextlib
import ctypes
import itertools
import random
import sys
import types
import warnings
from collections import deque

import numpy as np
import pytest
from differential import assert_same_values

import restride as rs
from restride._support.background import Task
from restride.backend.llvm import pool
from restride.frontend import captured as _  # noqa: F401
from restride.frontend.log import memories, pace, programs
from restride.frontend.numpy import placing, repeats

SIDE = {"default": 184, "compiled": 184, "tiny": 6, "numpy": 6, "llvm": 6}
"""The extent of a square array whose work is put off, for each way."""


def wait_for_the_compiler():
    assert Task(lambda: None).wait(120)


@contextlib.contextmanager
def captured(way):
    """Every call is captured, and unfinished memory is poisoned.

    `compiled` compiles at the first chance, `tiny` takes four cells for a large array, and a backend's name forces it.
    """
    with pytest.MonkeyPatch.context() as patch, rs.config(backend=way if way in ("numpy", "llvm") else "auto"):
        patch.setattr(memories.Memory, "__init__", _poisoning)
        patch.setattr(pace.Pace, "note_captured_call", lambda *args, **kwargs: None)
        patch.setattr(pace.Account, "has_funds", True)
        patch.setattr(pace.Account, "is_losing", lambda *_: False)
        patch.setattr(programs.Timing, "is_slower", False)
        patch.setattr(programs.Run, "_is_worth_own_kernel", lambda run: way == "compiled" and not run.program.task)
        if way == "compiled":
            pool.flush_address()  # loads the compiler, which a short chain would not be worth
        if way == "tiny":
            patch.setattr(repeats, "_repeats", _tiny_repeats)
            patch.setattr(placing, "_COPIED_UP_TO_BYTES", 16)
            for name, module in [*sys.modules.items()]:
                if name.startswith("restride.frontend"):
                    for limit in vars(module).keys() & {"LARGE", "LARGE_IF_SPARSE"}:
                        patch.setattr(module, limit, 4)
        yield


_tiny_repeats = type(repeats._repeats)(8192)
_initialise = memories.Memory.__init__


def _poisoning(memory, owner, address, layout, index):
    _initialise(memory, owner, address, layout, index)
    if type(memory) in (memories.Memory, memories.LateMemory):
        ctypes.memset(address, 0x5B, memories.extent_of(0, layout)[1])


class Box:
    def __init__(self, **items):
        vars(self).update(items)


def parts_of(value, path):
    """Each leaf beside its path. A container is listed as its type."""
    if isinstance(value, dict | Box):
        inner = (value if isinstance(value, dict) else vars(value)).items()
    elif isinstance(value, list | tuple | deque):
        inner = enumerate(value)
    else:
        return [(path, value)]
    return [(path, type(value)), *[part for key, item in inner for part in parts_of(item, f"{path}[{key!r}]")]]


def _layout(array):
    strides = [stride for extent, stride in zip(array.shape, array.strides) if extent > 1 and array.size]
    return strides, {flag: array.flags[flag] for flag in ("C", "F", "WRITEABLE", "OWNDATA")}


def assert_same_state(got, expected):
    """Types, values, dtypes, strides and flags, and which arrays are one object or share memory."""
    got, expected = parts_of(got, "state"), parts_of(expected, "state")
    arrays = []
    for (our_path, ours), (path, theirs) in zip(got, expected, strict=True):
        assert (our_path, type(ours)) == (path, type(theirs)), f"{our_path} is {ours!r}, and {path} is {theirs!r}"
        if isinstance(theirs, np.ndarray | np.generic | float):
            assert_same_values(np.asarray(ours), np.asarray(theirs), path, zero_signs=False)
        elif not isinstance(theirs, types.FunctionType | types.GeneratorType):
            assert ours == theirs, f"{path} is {ours!r}, not {theirs!r}"
        if isinstance(theirs, np.ndarray):
            assert _layout(ours) == _layout(theirs), f"{path} has {_layout(ours)}, not {_layout(theirs)}"
            arrays.append((path, ours, theirs))
    for (first, a, plain_a), (second, b, plain_b) in itertools.combinations(arrays, 2):
        assert (a is b) == (plain_a is plain_b), f"{first} and {second} differ in being one object"
        assert np.may_share_memory(a, b) == np.may_share_memory(plain_a, plain_b), (
            f"{first} and {second} differ in aliasing"
        )


_PRELUDE = """
import collections, contextlib, copy, functools, itertools, math, operator, queue, random, threading, weakref, zlib
import numpy as np
s = Box(u=np.arange(N * N * 1.0).reshape(N, N) % 7, log=[], count=0)
"""


def _script(source, side):
    """A module with no source file."""
    scope = {"__name__": "script", "Box": Box, "N": side}
    exec(compile(_PRELUDE + source, "<script>", "exec"), scope)
    return scope


def _call(function, scope, number):
    """Arguments hold small integers, so that their sums are exact in any order."""
    random.seed(number)
    np.random.seed(number)
    a, b = np.random.randint(0, 9, (2, scope["N"], scope["N"]))
    arguments = a.astype(float), b.astype(np.int32)
    try:
        with warnings.catch_warnings(action="ignore"):
            outcome = function(*arguments)
    except Exception as error:
        frames, trace = [], error.__traceback__
        while trace:
            frames += [trace.tb_lineno] * (trace.tb_frame.f_code.co_filename == "<script>")
            trace = trace.tb_next
        outcome = Box(error=type(error), lines=frames, text=str(error) * isinstance(error, NameError))
    return {"outcome": outcome, "arguments": arguments, "s": scope["s"], "draws": (random.random(), np.random.random())}


def check_script(source, way, calls=3):
    """Calls `f(a, b)` of two copies of a script, of which one is fused. Gives the last outcome."""
    ours, theirs = _script(source, SIDE[way]), _script(source, SIDE[way])
    fused = rs.fuse(ours["f"])
    for number in range(calls):
        expected = _call(theirs["f"], theirs, number)
        with captured(way):
            got = _call(fused, ours, number)
        try:
            assert_same_state(got, expected)
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"call {number}, {way}: {error}\n{source}") from error
        if way == "compiled":
            wait_for_the_compiler()
    return expected["outcome"]
