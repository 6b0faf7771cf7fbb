"""Running a table: on the calling thread alone, or with helpers that wait in native code between calls."""

import ctypes
import functools
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from restride._support import system
from restride.backend import kernel_result, openmp
from restride.backend.llvm import allocator, driver, staging
from restride.backend.llvm.jit import Code
from restride.backend.llvm.target import host

_POINTER, _OBJECT, _COUNT = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64
# As a result type, ctypes calls it before Python can run a signal's handler.
_RETURNED: Any = kernel_result.set

is_loaded = False


@functools.cache
def _driver() -> dict[str, int]:
    global is_loaded
    names = "alone", "together", "serve", "in_team", "flush"
    code = Code(driver.driver_source(host()), names)
    # Never freed, since a daemon thread may still be in it when the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(_OBJECT(code))
    if sys.platform == "linux":  # now, so that no call waits for it
        allocator.aligning_context()
    is_loaded = True
    return dict(zip(names, code.addresses))


def flush_address() -> int:
    return _driver()["flush"]


@functools.cache
def run_alone(release_gil: bool) -> Callable[[int, tuple[object, ...], object], None]:
    """A function of a table's address, a tuple of NumPy arrays and the thread's scratch."""
    prototype = (ctypes.CFUNCTYPE if release_gil else ctypes.PYFUNCTYPE)(_RETURNED, _POINTER, _OBJECT, _POINTER)
    return prototype(_driver()["alone"])


def run(table: int, arrays: tuple[object, ...], threads: int) -> None:
    if threads <= 1:
        run_alone(True)(table, arrays, staging.local.scratch)
    elif (parallel := openmp.get()) and system.is_first_process():
        _in_team()(parallel, table, arrays, staging.local.scratches(threads), threads)
    else:
        _pool().run(table, arrays, threads - 1)


@functools.cache
def _in_team() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(_RETURNED, _POINTER, _POINTER, _OBJECT, _POINTER, _COUNT)(_driver()["in_team"])


class _Pool:
    def __init__(self) -> None:
        self._mailbox = (ctypes.c_int64 * driver.MAILBOX_SIZE)()
        self._mailbox[driver.YIELD] = system.yield_address()
        together = ctypes.CFUNCTYPE(_RETURNED, _POINTER, _POINTER, _OBJECT, _POINTER, _COUNT)
        self._together = together(_driver()["together"])
        self._serve = ctypes.CFUNCTYPE(None, _POINTER, _POINTER)(_driver()["serve"])
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = 0

    def run(self, table: int, arrays: tuple[object, ...], helpers: int) -> None:
        while self._threads < helpers:
            self._threads += 1
            threading.Thread(target=self._help, name="restride", daemon=True).start()
        for _ in range(helpers - self._mailbox[driver.SPINNING] - self._wakeups.qsize()):
            self._wakeups.put(None)
        self._together(self._mailbox, table, arrays, staging.local.scratch, helpers)

    def _help(self) -> None:
        while True:
            self._wakeups.get()
            self._serve(self._mailbox, staging.local.scratch)


_pool = functools.cache(_Pool)
system.at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork
