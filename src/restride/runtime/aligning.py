"""New NumPy arrays that a kernel is likely to fill."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy._core.multiarray import get_handler_name

from restride._support import system
from restride._support.dtypes import Array, DType
from restride._support.importing import imported
from restride._support.layout import address_of
from restride.runtime import warmup

FROM_BYTES = 4 << 20


def made(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`make` gives an unfilled array. A large one starts on a cache line, unless the user has chosen an allocator."""
    array = make(*args, **kwargs)
    if array.nbytes < FROM_BYTES or not _may_align() or array.dtype.kind not in "biufc":
        return array
    del array
    array = _context().copy().run(make, *args, **kwargs)
    system.prefer_huge_pages(address_of(array), array.nbytes)
    return array


def result(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Array:
    """The same for a large result that may never be filled. Whoever fills it is to ask for huge pages."""
    if dtype.kind not in "biufc" or not _may_align():
        return np.ndarray(shape, dtype, None, 0, strides)
    return _context().copy().run(np.ndarray, shape, dtype, None, 0, strides)


def _may_align() -> bool:
    return sys.platform == "linux" and warmup.is_compiler_ready() and get_handler_name() == "default_allocator"


@functools.cache
def _context() -> contextvars.Context:
    return imported("restride.backend.llvm.allocator").aligning_context()
