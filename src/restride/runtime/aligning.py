"""New NumPy arrays that a kernel is likely to fill."""

import sys
from collections.abc import Callable
from typing import Any

from numpy._core.multiarray import get_handler_name

from restride._support import system
from restride._support.importing import imported
from restride._support.layout import address_of
from restride.runtime import warmup

_ALIGNED_FROM_BYTES = 4 << 20


def made(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`make` gives an unfilled array. A large one starts on a cache line, unless the user has chosen an allocator."""
    array = make(*args, **kwargs)
    if array.nbytes < _ALIGNED_FROM_BYTES or sys.platform != "linux" or not warmup.is_compiler_ready():
        return array
    if get_handler_name() != "default_allocator" or array.dtype.kind not in "biufc":
        return array
    del array
    array = imported("restride.backend.llvm.allocator").aligning_context().copy().run(make, *args, **kwargs)
    system.prefer_huge_pages(address_of(array), array.nbytes)
    return array
