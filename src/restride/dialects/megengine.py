"""Operators as MegEngine 1.13 runs them. Each size is an int or an `(h, w)` pair."""

from typing import Any

from restride import ops
from restride._support.errors import ShapeError
from restride.dialects._arguments import not_empty, per_axis
from restride.frontend.functions import lift
from restride.graph import Node, dims, require

__all__ = ["sliding_window", "sliding_window_transpose"]


@lift
def sliding_window(inp: Node, kernel_size: Any, padding: Any = 0, stride: Any = 1, dilation: Any = 1) -> Node:
    """Windows `(N, C, Gh, Gw, kh, kw)` of images `(N, C, H, W)`, with zeros for taps in the padding."""
    op = "megengine.sliding_window"
    kernel = per_axis(kernel_size, 2, op, "kernel_size")
    return ops.unfold(_checked(inp, 4, op), kernel, **_grid(padding, stride, dilation, op))


@lift
def sliding_window_transpose(
    inp: Node, output_size: Any, kernel_size: Any, padding: Any = 0, stride: Any = 1, dilation: Any = 1
) -> Node:
    """The adjoint of `sliding_window`: each tap added into zeroed images. Integer sums wrap."""
    op = "megengine.sliding_window_transpose"
    x, kernel = _checked(inp, 6, op), per_axis(kernel_size, 2, op, "kernel_size")
    rule = "{}: the input of shape {} must end with kernel_size {}"
    x = require(x, dims.both(*map(dims.equal, x.shape[4:], kernel)), rule, op, x.shape, kernel)
    return ops.fold(x, per_axis(output_size, 2, op, "output_size"), **_grid(padding, stride, dilation, op))


def _checked(x: Node, rank: int, op: str) -> Node:
    if x.dtype.kind == "b":
        raise TypeError(f"{op}: the input must not be bool")
    if x.ndim != rank:
        raise ShapeError(f"{op}: the input must have {rank} axes, not shape {x.shape}")
    return not_empty(x, op)


def _grid(padding: Any, stride: Any, dilation: Any, op: str) -> dict[str, Any]:
    given = {"padding": padding, "stride": stride, "dilation": dilation}
    return {name: per_axis(value, 2, op, name) for name, value in given.items()}
