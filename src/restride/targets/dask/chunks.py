"""Choosing a result's chunks: the sources' chunks, followed through the graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from restride._support.layout import ceil_div
from restride.graph import Concat, Crops, Fold, Node, Paste, Resample, Reshape, Slice, Transpose, Unfold, walk

Sizes: TypeAlias = tuple[int, ...]
"""The extents of the chunks on one axis."""


def chunks_of(output: Node, given: Mapping[Node, Sequence[Sizes]], limit: int) -> tuple[Sizes, ...]:
    """Chunks that each read about one chunk of the sources in `given`, and hold at most about `limit` bytes."""
    found = dict(given)
    node: Any
    for node in walk([output]):
        operands = [found[operand] for operand in node.operands if operand in found]
        if operands:
            found[node] = _followed(node, found, operands) if all(node.shape) else _whole(node.shape)
    return limited(found.get(output) or _whole(output.shape), output.dtype.itemsize, limit)


def regular(extent: int, size: int) -> Sizes:
    count, rest = divmod(extent, max(size, 1))
    return (max(size, 1),) * count + (rest,) * (rest > 0) or (0,)


def limited(chunks: Sequence[Sizes], itemsize: int, limit: int) -> tuple[Sizes, ...]:
    """Outer axes are cut first, which keeps windows whole and runs long."""
    result = list(chunks)
    for axis, sizes in enumerate(chunks):
        parts = ceil_div(math.prod(map(max, result)) * itemsize, limit)
        if parts > 1:
            result[axis] = regular(sum(sizes), ceil_div(max(sizes), parts))
    return tuple(result)


def _whole(shape: Any) -> list[Sizes]:
    return [(extent,) for extent in shape]


def _followed(node: Any, found: Mapping[Node, Sequence[Sizes]], operands: list[Sequence[Sizes]]) -> list[Sizes]:
    x = list(found.get(node.x) or _whole(node.x.shape))
    shape: Any = node.shape
    if isinstance(node, Transpose):
        return [x[axis] for axis in node.axes]
    if isinstance(node, Reshape):
        return _reshaped(x, shape)
    resized: dict[int, Any] = {}
    if isinstance(node, Slice):
        resized = {node.axis: ceil_div(max(x[node.axis]), abs(node.step))}  # type: ignore[arg-type]
    elif isinstance(node, Unfold):
        resized = {grid.axis: ceil_div(max(x[grid.axis]), grid.stride) for grid in node.grids}  # type: ignore[arg-type]
        resized |= {grid.axis: grid.count for grid in node.grids if len(x[grid.axis]) == 1}
        x += _whole(shape[len(x) :])
    elif isinstance(node, Fold):
        resized = {g.axis: max(x[g.axis]) * g.stride for g in node.grids if len(x[g.axis]) > 1}
    elif isinstance(node, Resample):
        resized = {a: ceil_div(max(x[a]) * shape[a], sum(x[a])) for a, _, _ in node.axes}
    elif isinstance(node, Paste):
        x = [(shape[axis],) if axis in node.axes else sizes for axis, sizes in enumerate(x[1:])]
    elif isinstance(node, Crops):
        cells: Any = math.prod(max(x[axis]) for axis in node.axes) // max(math.prod(node.window), 1)
        chunked = any(len(x[axis]) > 1 for axis in node.axes)
        rows = (
            found[node.operands[1]][0]
            if node.operands[1] in found
            else regular(shape[0], cells if chunked else shape[0])
        )
        x = [rows, *[(shape[axis + 1],) if axis in node.axes else sizes for axis, sizes in enumerate(x)]]
    else:
        x = [max(options, key=len) for options in zip(*operands)]
        if isinstance(node, Concat):
            size = max(max(chunks[node.axis]) for chunks in operands)
            padded = len(x[node.axis]) == 1 and shape[node.axis] < 2 * size
            resized = {node.axis: shape[node.axis] if padded else size}
    return [
        regular(extent, resized[axis]) if axis in resized else sizes if sum(sizes) == extent else (extent,)
        for axis, (extent, sizes) in enumerate(zip(shape, x))
    ]


def _reshaped(chunks: Sequence[Sizes], shape: Sequence[int]) -> list[Sizes]:
    """Axes are matched in groups of equal size. In each, a new chunk spans as many flat cells as an old one."""
    old, new = [sizes for sizes in chunks if sum(sizes) != 1], [axis for axis, n in enumerate(shape) if n != 1]
    result = _whole(shape)
    while old:
        before, after = [old.pop()], [new.pop()]
        while excess := math.prod(map(sum, before)) - math.prod(shape[axis] for axis in after):
            if excess < 0:
                before.append(old.pop())
            else:
                after.append(new.pop())
        span, inner = 1, 1
        for sizes in before:
            span, inner = (max(sizes) * inner if max(sizes) > 1 else span), inner * sum(sizes)
        for axis in after:
            result[axis] = before[0] if len(before) == len(after) == 1 else regular(shape[axis], span)
            span //= shape[axis]
    return result
