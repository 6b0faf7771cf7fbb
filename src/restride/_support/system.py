"""All that restride asks of the operating system, where Linux, macOS and Windows differ."""

import ctypes
import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_MAP_NORESERVE = 0x4000
_HUGE_PAGES_FROM = 4 << 20
_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION as a cache fills it in: relation, level, line, size and type.
_WINDOWS_RECORD = struct.Struct("=8xi4xBxHIi4x")
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1


class Cache(NamedTuple):
    level: int
    size: int
    line: int


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which a system with no `fork` neither has nor needs."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


_first_process = os.getpid()


def is_first_process() -> bool:
    """False after a fork, where OpenMP would wait for threads that are gone."""
    return os.getpid() == _first_process


def reserved(size: int, refusal: MemoryError) -> mmap.mmap:
    """Addresses for which the system promises no memory. Raises `refusal` where there are not so many."""
    try:
        return (
            mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE) if sys.platform == "linux" else mmap.mmap(-1, size)
        )
    except (OSError, OverflowError):
        raise refusal from None


def prefer_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled. NumPy asks the same for its own large arrays."""
    if sys.platform == "linux" and size >= _HUGE_PAGES_FROM:
        start = address + -address % mmap.PAGESIZE
        _madvise()(start, address + size - start, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("madvise", _library()))


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def yield_address() -> int:
    """A C function of no arguments that lets another thread have the processor."""
    function = _library()["SwitchToThread" if sys.platform == "win32" else "sched_yield"]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def data_caches() -> tuple[Cache, ...]:
    """One core's data caches, nearest first. A system may report some or none."""
    found = {"win32": _windows_caches, "darwin": _macos_caches}.get(sys.platform, _linux_caches)()
    return tuple({cache.level: cache for cache in sorted(found) if cache.size}.values())


def line_bytes() -> int:
    """The length of a cache line, as 64 or 128."""
    return 128 if any(cache.line >= 128 for cache in data_caches()[:1]) else 64


def text_of(path: Path) -> str:
    """What a file of /sys or /proc says, or nothing where there is no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def _linux_caches() -> Iterator[Cache]:
    for index in range(8):
        folder = _LINUX_CACHES / f"index{index}"
        if text_of(folder / "type") in ("Data", "Unified"):
            level, kilobytes, line = (
                int(text_of(folder / name).removesuffix("K") or 0) for name in ("level", "size", "coherency_line_size")
            )
            yield Cache(level, kilobytes << 10, line)


def _macos_caches() -> Iterator[Cache]:
    def number(name: str) -> int:
        value, size = ctypes.c_int64(), ctypes.c_size_t(8)
        _library().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return value.value  # still 0 for a name that is unknown

    for level, name in enumerate(("l1dcachesize", "l2cachesize", "l3cachesize"), 1):
        # On Apple's own processors, the plain names describe the efficiency cores.
        yield Cache(level, number(f"hw.perflevel0.{name}") or number(f"hw.{name}"), number("hw.cachelinesize"))


def _windows_caches() -> Iterator[Cache]:
    describe, size = _library().GetLogicalProcessorInformation, ctypes.c_uint32()
    describe(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    describe(records, ctypes.byref(size))
    for relation, level, line, capacity, kind in _WINDOWS_RECORD.iter_unpack(records.raw):
        if relation == _RELATION_CACHE and kind != _INSTRUCTION_CACHE:
            yield Cache(level, capacity, line)
