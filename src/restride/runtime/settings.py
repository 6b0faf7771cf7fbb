"""Settings, local to a thread or an asyncio task."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from restride import backend as backends
from restride._support.system import usable_cpus
from restride.runtime.threads import host_limits

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


class Settings(NamedTuple):
    backend: str | None = None
    threads: int | None = None
    device: Any = None
    repeatable: bool = False
    """Whether every run must give the same bits, though the backend is not named. A segment sets this."""
    fuse: bool = True


def _from_environment() -> Settings:
    value = os.environ.get("RESTRIDE_FUSE", "").strip().lower()
    if value not in ("", *_ON, *_OFF):
        raise ValueError(f"RESTRIDE_FUSE must be 0 or 1, not {value!r}")
    return Settings(fuse=value not in _OFF)


_settings = ContextVar("restride.settings", default=_from_environment())  # noqa: B039
current_settings = _settings.get


@contextmanager
def config(
    *, backend: str | None = None, threads: int | None = None, device: Any = None, fuse: bool | None = None
) -> Iterator[None]:
    """Change settings inside a `with` block, for this thread or task. What is not given stays as it is.

    A named `backend` runs the plan or raises; "auto" restores the free choice. `threads` is the most that one
    call uses; without it, a call keeps to PyTorch's, OpenMP's and BLAS's limits, and to the container's CPU quota.
    `device` is where host arrays go under a GPU backend: a CUDA ordinal, or for OpenCL a device, a queue, an index or
    part of a device's name. With `fuse=False`, every fused callable is its plain self.
    """
    if backend not in (None, "auto", *backends.NAMES):
        raise ValueError(f"config: backend must be one of auto, {', '.join(backends.NAMES)}, not {backend!r}")
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"config: threads must be at least 1, not {threads}")
    if fuse not in (None, False, True):
        raise ValueError(f"config: fuse must be True or False, not {fuse!r}")
    outer = current_settings()
    token = _settings.set(
        Settings(
            outer.backend if backend is None else None if backend == "auto" else backend,
            outer.threads if threads is None else operator.index(threads),
            outer.device if device is None else device,
            fuse=outer.fuse if fuse is None else bool(fuse),
        )
    )
    try:
        yield
    finally:
        _settings.reset(token)


@contextmanager
def under(settings: Settings) -> Iterator[None]:
    """For work that belongs to an earlier call."""
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


def thread_count(settings: Settings) -> int:
    """The threads that a call may use now: never more than the CPUs that the process may run on."""
    return min([usable_cpus(), *(host_limits() if settings.threads is None else [settings.threads])])
