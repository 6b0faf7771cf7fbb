"""NumPy's own functions, with their own argument names, as operations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from restride.ops import arithmetic, gather, indexing, joining, padding, shaping, windows
from restride.ops.arguments import choice, operand

_VIEW_OR_COPY = ("copy", "device", "subok", "writeable")
"""NumPy's options that change no value."""


def _renamed(operation: Callable[..., Any], data: str, *others: str) -> Callable[..., Any]:
    """NumPy calls the first argument `data`. `others` name the next ones, where their order is not the operation's."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if others:
            args, kwargs = args[:1], dict(zip(others, args[1:]), **kwargs)
        if kwargs.pop("out", None) is not None:
            raise TypeError(f"numpy.{operation.__name__} takes no out= on a restride Tensor: give it to the fused call")
        first, *rest = args or [kwargs.pop(data)]
        options = {name: value for name, value in kwargs.items() if name not in _VIEW_OR_COPY}
        return operation(first if data == "arrays" else operand(first), *rest, **options)

    return function


def _pad(x: Any, pad_width: Any, mode: Any = "constant", *, reflect_type: str = "even", **options: Any) -> Any:
    choice(reflect_type, ("even",), "pad", "reflect_type")
    return padding.pad(x, pad_width, mode, **options)


NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array_split: _renamed(joining.array_split, "ary"),
    np.astype: _renamed(arithmetic.astype, "x"),
    np.broadcast_to: _renamed(shaping.broadcast_to, "array", "shape", "subok"),
    np.clip: _renamed(arithmetic.clip, "a", "a_min", "a_max", "out"),
    np.concatenate: _renamed(joining.concatenate, "arrays", "axis", "out"),
    np.copy: _renamed(arithmetic.copy, "a", "order", "subok"),
    np.expand_dims: _renamed(shaping.expand_dims, "a"),
    np.flip: _renamed(indexing.flip, "m"),
    np.lib.stride_tricks.sliding_window_view: _renamed(windows.sliding_window_view, "x"),
    np.moveaxis: _renamed(shaping.moveaxis, "a"),
    np.ndim: lambda a: a.ndim,
    np.pad: _renamed(_pad, "array"),
    np.repeat: _renamed(joining.repeat, "a"),
    np.reshape: _renamed(shaping.reshape, "a"),
    np.roll: _renamed(joining.roll, "a"),
    np.shape: lambda a: a.shape,
    np.split: _renamed(joining.split, "ary"),
    np.squeeze: _renamed(shaping.squeeze, "a"),
    np.stack: _renamed(joining.stack, "arrays", "axis", "out"),
    np.swapaxes: _renamed(shaping.swapaxes, "a"),
    np.take: _renamed(gather.take, "a", "indices", "axis", "out", "mode"),
    np.tile: _renamed(joining.tile, "A"),
    np.transpose: _renamed(shaping.transpose, "a"),
    np.unstack: _renamed(joining.unstack, "x"),
}
