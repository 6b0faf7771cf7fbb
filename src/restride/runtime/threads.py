"""The limits on threads that the program around us, and its container, have set."""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from restride._support.system import text_of
from restride.backend import openmp as openmp

# Finding the loaded thread pools takes milliseconds, so it is repeated only after a package's worth of imports.
_MODULES_PER_SCAN = 128


def host_limits() -> list[int]:
    """A library that has not been imported cannot have been given a limit, so none is imported here."""
    limits = [*_quota()]
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if wanted.isdecimal():
        limits.append(max(int(wanted), 1))
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if torch_threads is not None:
        limits.append(torch_threads())
    if hasattr(sys.modules.get("threadpoolctl"), "ThreadpoolController"):
        # threadpoolctl limits all the libraries of one kind together, so one that is low by itself means nothing.
        for pools in _pools_by_kind(len(sys.modules) // _MODULES_PER_SCAN):
            limits.append(max([threads() or sys.maxsize for threads in pools]))
    return limits


@functools.lru_cache(1)
def _pools_by_kind(scan: int) -> list[list[Callable[[], int | None]]]:
    """For BLAS and for OpenMP, a function that gives each loaded library's present limit."""
    kinds: dict[str, list[Callable[[], int | None]]] = {}
    for pool in sys.modules["threadpoolctl"].ThreadpoolController().lib_controllers:
        if getattr(pool, "threading_layer", None) not in ("disabled", "sequential"):
            kinds.setdefault(pool.user_api, []).append(pool.get_num_threads)
    return list(kinds.values())


@functools.cache
def _quota() -> tuple[int, ...]:
    return tuple(cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def cpu_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The CPUs' worth of time, rounded up, that each control group above this process allows, in version 1 or 2."""
    for line in text_of(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):  # a container sees its own group at the top
            words = " ".join(text_of(mount / controllers / level / file) for file in files).split()
            if len(words) == 2 and words[0].isdecimal():  # "max" and -1 mean no limit
                yield math.ceil(int(words[0]) / int(words[1]))
