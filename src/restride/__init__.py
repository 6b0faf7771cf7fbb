"""Slice, pad, reshape, transpose, window and stitch tensors in one pass over memory."""

import importlib
from typing import TYPE_CHECKING

from restride._support.errors import BackendError, FusionError, FusionWarning, ShapeError
from restride.frontend.functions import (
    array_split,
    astype,
    broadcast_to,
    clip,
    collate,
    concatenate,
    copy,
    correlate,
    crops,
    expand_dims,
    flip,
    fold,
    moveaxis,
    pad,
    paste,
    repeat,
    reshape,
    resize,
    rint,
    roll,
    slice,
    sliding_window_view,
    split,
    squeeze,
    stack,
    swapaxes,
    take,
    tile,
    transpose,
    unfold,
    unstack,
    warp,
)
from restride.frontend.fused import fuse
from restride.frontend.gradient import vjp
from restride.frontend.reports import profile
from restride.frontend.tensor import Tensor, input, lazy
from restride.frontend.wrappers import Fused
from restride.graph import Dim
from restride.runtime import Explanation, backends, config

if TYPE_CHECKING:
    from restride.tiling import map_tiles
else:

    def __getattr__(name: str) -> object:
        if name != "map_tiles":  # imported on first use, to keep it out of every program's start-up
            raise AttributeError(f"module 'restride' has no attribute {name!r}")
        return importlib.import_module("restride.tiling").map_tiles

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.3.0"

__all__ = [
    "BackendError",
    "Dim",
    "Explanation",
    "Fused",
    "FusionError",
    "FusionWarning",
    "ShapeError",
    "Tensor",
    "array_split",
    "astype",
    "backends",
    "broadcast_to",
    "clip",
    "collate",
    "concatenate",
    "config",
    "copy",
    "correlate",
    "crops",
    "expand_dims",
    "flip",
    "fold",
    "fuse",
    "input",
    "lazy",
    "map_tiles",
    "moveaxis",
    "pad",
    "paste",
    "profile",
    "repeat",
    "reshape",
    "resize",
    "rint",
    "roll",
    "slice",
    "sliding_window_view",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "take",
    "tile",
    "transpose",
    "unfold",
    "unstack",
    "vjp",
    "warp",
]
