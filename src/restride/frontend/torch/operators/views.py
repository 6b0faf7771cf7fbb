"""Operators whose results share their input's memory."""

import itertools
from collections.abc import Sequence
from typing import Any

from restride import ops
from restride._support.symbolic import as_index, greatest, least
from restride.frontend.torch.operators.table import Call, UnsupportedError, axis_of, extents, rule
from restride.graph import Node, broadcast, reshape
from restride.graph.movement import sliced


@rule("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach")
def _reshaped(call: Call, x: Node, *_: object) -> Node:
    return reshape(x, call.shape)


@rule("view.dtype")
def _reinterpreted(call: Call, x: Node, dtype: object) -> Node:
    if call.dtype.kind in "bc" or x.dtype.kind == "c":
        raise UnsupportedError("views the data as booleans or complex numbers")
    return ops.view(x, call.dtype)


@rule("view_as_real")
def _view_as_real(call: Call, x: Node) -> Node:
    if call.tracked:
        raise UnsupportedError("needs the gradient of complex numbers, which is left to PyTorch")
    return ops.stack([ops.real(x), ops.imag(x)], -1)


@rule("expand")
def _expand(call: Call, x: Node, size: object, implicit: bool = False) -> Node:
    return broadcast(x, call.shape)


@rule("permute")
def _permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return ops.transpose(x, list(dims))


@rule("transpose", "t")
def _transpose(call: Call, x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    return ops.swapaxes(x, dim0, dim1) if x.ndim else x


def clamped(bound: Any, default: int, extent: int) -> Any:
    """An end of a forward slice, as a position from 0 to `extent`."""
    if bound is None:
        return default
    bound = as_index(bound)
    return greatest(bound + extent, 0) if bound < 0 else least(bound, extent)


@rule("slice")
def _slice(call: Call, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return sliced(x, axis_of(x, dim), clamped(start, 0, extents(x)[dim]), call.shape[dim], step)


@rule("select")
def _select(call: Call, x: Node, dim: int, index: int) -> Node:
    return reshape(sliced(x, axis_of(x, dim), index % extents(x)[dim], 1), call.shape)


@rule("split", "unsafe_split")
def _split(call: Call, x: Node, size: int, dim: int = 0) -> list[Node]:
    extent = extents(x)[dim]
    whole = int((extent - 1) // size)
    return _split_with_sizes(call, x, [*[size] * whole, extent - whole * size], dim)


@rule("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(call: Call, x: Node, sizes: Sequence[int], dim: int = 0) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [sliced(x, axis_of(x, dim), start, size) for start, size in zip(starts, sizes)]


@rule("unbind")
def _unbind(call: Call, x: Node, dim: int = 0) -> Sequence[Node]:
    return ops.unstack(x, axis=dim)


@rule("unfold")
def _unfold(call: Call, x: Node, dimension: int, size: int, step: int) -> Node:
    return ops.unfold(x, size, step, axis=dimension) if x.ndim else reshape(x, call.shape)


@rule("diagonal")
def _diagonal(call: Call, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return ops.diagonal(x, offset, dim1, dim2)
