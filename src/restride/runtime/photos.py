"""Resizing photos of ever new sizes by one kernel, where the processor has it."""

from collections.abc import Callable

from restride._support.importing import imported
from restride.runtime import warmup

resize: Callable[..., bool] | None = None
"""That of `backend/llvm/photos.py`, once it is loaded."""
is_tried = False


def load() -> None:
    global resize, is_tried
    if warmup.can_compile() and (module := imported("restride.backend.llvm.photos")).load() is not None:
        resize = module.resize
    is_tried = True
