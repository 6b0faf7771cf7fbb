"""Kernels on PyTorch's own threads, and under a name in its profiler."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from restride.runtime.threads import openmp

Result = TypeVar("Result")


@functools.cache
def _parallel() -> int | None:
    """None for a build of PyTorch without OpenMP."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def on_its_threads(function: Callable[..., Result], *args: Any) -> Result:
    token = openmp.set(_parallel())
    try:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch.profiler.record_function("restride::kernel"):
                return function(*args)
        return function(*args)
    finally:
        openmp.reset(token)
