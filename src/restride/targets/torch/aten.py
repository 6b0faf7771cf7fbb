"""A graph as plain ATen operators, for a trace that must mean the same in a process without restride."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from restride._support.bands import BYTE_MAX, is_summed
from restride.arrays.torch import from_numpy
from restride.graph import (
    Binding,
    Broadcast,
    Cast,
    Concat,
    Crops,
    Fold,
    Grid,
    Guard,
    Iota,
    Map,
    Node,
    Paste,
    Reduce,
    Resample,
    Reshape,
    Scan,
    Slice,
    Transpose,
    Unfold,
    walk,
)
from restride.runtime import Segment, to_host
from restride.targets.torch.arithmetic import Tensor, held_as, mapped, reduced, scanned, stored_as
from restride.targets.torch.extents import binding_for


def lowered(segment: Segment, arrays: Sequence[Any]) -> list[Any]:
    """The segment's results, new and contiguous. PyTorch derives the gradients."""
    devices = [array.device for array in arrays if isinstance(array, torch.Tensor)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    graph, fed = _Graph(binding_for(segment, arrays), device), dict[Node, Any](zip(segment.sources, arrays))
    values: dict[Node, Tensor] = {}
    for node in walk(segment.outputs):
        if node in fed:
            values[node] = held_as(graph.imported(fed[node]), node.dtype)
        else:
            values[node] = _lowered(node, graph, *[values[operand] for operand in node.operands])
    return [
        stored_as(values[output], output.dtype).clone(memory_format=torch.contiguous_format)
        for output in segment.outputs
    ]


class _Graph:
    """Where tensors are made. `sizes` gives PyTorch's integers for an extent, or for a tuple of them."""

    def __init__(self, binding: Binding, device: torch.device) -> None:
        self.sizes: Callable[[Any], Any] = binding.value
        self.device = device

    def imported(self, array: Any) -> Tensor:
        tensor = array if isinstance(array, torch.Tensor) else from_numpy(np.array(to_host(array), order="C"))
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def cells(self, grid: Grid) -> Tensor:
        """The cell of each tap of each window, in shape (count, window)."""
        _, size, count, window, stride, dilation = self.sizes(grid.bounded())
        starts = (self.arange(count) * stride).clamp(max=size - (window - 1) * dilation - 1)
        return starts[:, None] + self.arange(window) * dilation


@functools.singledispatch
def _lowered(node: Node, graph: _Graph, *operands: Tensor) -> Tensor:
    raise NotImplementedError(f"the PyTorch target has no rule for {node.label}")


@_lowered.register
def _guard(node: Guard, graph: _Graph, x: Tensor) -> Tensor:
    if not graph.sizes(node.condition):
        raise node.error(node.message.format(*graph.sizes(node.values)))
    return x


@_lowered.register
def _iota(node: Iota, graph: _Graph) -> Tensor:
    return graph.arange(graph.sizes(node.count))


@_lowered.register
def _reshape(node: Reshape, graph: _Graph, x: Tensor) -> Tensor:
    return x.reshape(graph.sizes(node.shape))


@_lowered.register
def _resample(node: Resample, graph: _Graph, x: Tensor) -> Tensor:
    """The tables are constants, so the trace holds only for these extents of the resized axes."""
    for axis, band in node.passes(graph.sizes):
        taps = x.index_select(axis, graph.imported(band.cells.reshape(-1)))
        if node.picks:
            x = taps
            continue
        weights = graph.imported(band.weights.astype(node.dtype).reshape(*band.cells.shape, *[1] * (x.ndim - axis - 1)))
        terms = taps.unflatten(axis, band.cells.shape) * weights
        x = torch.where(graph.imported(is_summed(band.weights)).view(weights.shape), terms, 0).sum(
            axis + 1, dtype=x.dtype
        )
        x = ((x + (1 << band.bits - 1)) >> band.bits).clamp(0, BYTE_MAX) if band.bits else x
    return x


@_lowered.register
def _transpose(node: Transpose, graph: _Graph, x: Tensor) -> Tensor:
    return x.permute(node.axes)


@_lowered.register
def _slice(node: Slice, graph: _Graph, x: Tensor) -> Tensor:
    start, step, count = graph.sizes((node.start, node.step, node.count))
    if node.count == 0:
        return x.narrow(node.axis, 0, 0)
    last = start + (count - 1) * step
    if step > 0:
        return torch.ops.aten.slice(x, node.axis, start, torch.sym_max(last + 1, start), step)
    part = torch.ops.aten.slice(x, node.axis, last, start + 1, -step)
    if part.dtype == torch.uint64:  # which PyTorch cannot flip
        return part.to(torch.int64).flip(node.axis).to(torch.uint64)
    return part.flip(node.axis)


@_lowered.register
def _concat(node: Concat, graph: _Graph, *parts: Tensor) -> Tensor:
    return torch.cat(parts, node.axis)


@_lowered.register
def _broadcast(node: Broadcast, graph: _Graph, x: Tensor) -> Tensor:
    return x.expand(graph.sizes(node.shape))


@_lowered.register
def _cast(node: Cast, graph: _Graph, x: Tensor) -> Tensor:
    return held_as(x, node.dtype)


@_lowered.register
def _map(node: Map, graph: _Graph, *operands: Tensor) -> Tensor:
    return mapped(node, operands)


@_lowered.register
def _reduce(node: Reduce, graph: _Graph, x: Tensor) -> Tensor:
    axes = [at for at, (n, before) in enumerate(zip(node.shape, node.x.shape)) if n != before and graph.sizes(n) == 1]
    return reduced(x, node.op, axes, node.dtype)


@_lowered.register
def _scan(node: Scan, graph: _Graph, x: Tensor) -> Tensor:
    return scanned(node, x)


@_lowered.register
def _unfold(node: Unfold, graph: _Graph, x: Tensor) -> Tensor:
    for grid in node.grids:
        cells = graph.cells(grid)
        x = x.index_select(grid.axis, cells.flatten()).unflatten(grid.axis, cells.shape).movedim(grid.axis + 1, -1)
    return x


@_lowered.register
def _fold(node: Fold, graph: _Graph, x: Tensor) -> Tensor:
    grids = sorted(node.grids, key=lambda grid: grid.axis)
    axes, taps = [grid.axis for grid in grids], [node.ndim + node.grids.index(grid) for grid in grids]
    cells = torch.zeros((), dtype=torch.int64, device=graph.device)
    for at, grid in enumerate(grids):
        own, shape = graph.cells(grid), [1] * (2 * len(grids))
        shape[at], shape[len(grids) + at] = own.shape
        cells = cells * graph.sizes(grid.size) + own.reshape(shape)
    return _merged(node, graph, x.movedim([*axes, *taps], list(range(cells.ndim))), cells, axes)


@_lowered.register
def _crops(node: Crops, graph: _Graph, x: Tensor, table: Tensor) -> Tensor:
    rank, axes = len(node.axes), list(node.axes)
    cells = _cells_under(graph, table, [x.shape[axis] for axis in axes], graph.sizes(node.window), node.bounds)
    rows = _as_rows(x.movedim(axes, list(range(rank))), rank)
    crops = rows.index_select(0, cells.flatten()).reshape(*cells.shape, *rows.shape[1:])
    return crops.movedim(list(range(1, rank + 1)), [axis + 1 for axis in axes])


@_lowered.register
def _paste(node: Paste, graph: _Graph, x: Tensor, table: Tensor) -> Tensor:
    cells = _cells_under(graph, table, graph.sizes(node.size), graph.sizes(node.window), node.bounds)
    windows = x.movedim([axis + 1 for axis in node.axes], list(range(1, cells.ndim)))
    return _merged(node, graph, windows, cells, list(node.axes))


def _as_rows(x: Tensor, rank: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:])


def _cells_under(graph: _Graph, table: Tensor, extents: Sequence[int], window: Sequence[int], bounds: str) -> Tensor:
    """The flat cell under each tap, in shape (windows, *window). A window that is outside gets a cell that is too."""
    rank, cells = len(extents), torch.zeros(table.shape[0], *[1] * len(extents), dtype=torch.int64, device=graph.device)
    valid = cells == 0
    for axis, (extent, width) in enumerate(zip(extents, window)):
        starts = table[:, axis].to(torch.int64).reshape(cells.shape[0], *[1] * rank)
        if table.dtype == torch.uint64:  # those from 2**63 on have come out negative
            far = starts % extent + 2**64 % extent if bounds == "wrap" else torch.iinfo(torch.int64).max
            starts = torch.where(starts < 0, far, starts)
        if bounds == "wrap":
            starts = starts % extent
        elif bounds == "index":
            starts = torch.where(starts < 0, starts + extent, starts)
        inside = starts.clamp(0, extent - width)
        if bounds in ("raise", "index"):
            valid = valid & (inside == starts)
        cells = cells * extent + inside + graph.arange(width).reshape(width, *[1] * (rank - axis - 1))
    return torch.where(valid, cells, math.prod(extents))


def _merged(node: Fold | Paste, graph: _Graph, windows: Tensor, cells: Tensor, axes: list[int]) -> Tensor:
    """The merge of `windows`, whose leading axes are those of `cells`. They are combined in that order."""
    size = [graph.sizes(node.shape[axis]) for axis in axes]
    rows, cells = _as_rows(windows, cells.ndim), cells.flatten()
    count, rest, column = math.prod(size), rows.shape[1:], (-1, *[1] * (rows.ndim - 1))
    last = cells.new_full((count,), -1).scatter_reduce(0, cells, graph.arange(cells.shape[0]), "amax")
    canvas = rows.new_zeros((count, *rest))
    if node.reduce == "sum":
        canvas = held_as(canvas.index_add(0, cells, rows), node.dtype)
    elif node.reduce == "last":
        canvas = torch.cat([rows.new_zeros((1, *rest)), rows]).index_select(0, last + 1)
    else:
        # PyTorch counts a starting value that ties with the result when it shares out the gradient.
        canvas = canvas + math.nan if canvas.is_floating_point() else canvas
        places = cells.reshape(column).expand(rows.shape)
        canvas = canvas.scatter_reduce(0, places, rows, f"a{node.reduce}", include_self=False)
    canvas = torch.where((last >= 0).reshape(column), canvas, held_as(graph.imported(node.fill), node.dtype))
    return canvas.reshape((*size, *rest)).movedim(list(range(len(axes))), axes)
