"""Formulas that move cells."""

import functools
import operator

from restride._support.dtypes import FLOAT32, INT64
from restride.frontend.torch.operators.sampling import LINEAR, NEAREST, ZEROS, GridAxis
from restride.frontend.torch.operators.table import extents
from restride.frontend.torch.vision.steps import Operands
from restride.graph import Node, Shape, broadcast, cast, full
from restride.graph.elementwise import Term
from restride.graph.movement import sliced
from restride.graph.resampling import rounded_to
from restride.ops.interpolating import interpolate
from restride.ops.sampling import Sampler, Tap, added, counting


def cropped(x: Node, given: Operands) -> Node:
    top, left, height, width = given.sizes(4)
    return sliced(sliced(x, x.ndim - 2, top, height), x.ndim - 1, left, width)


def flipped(x: Node, given: Operands, axis: int) -> Node:
    return sliced(x, x.ndim + axis, x.shape[axis] - 1, x.shape[axis], -1)


def coloured(x: Node, given: Operands) -> Node:
    return broadcast(x, (*x.shape[:-3], 3, *x.shape[-2:]))


def _through_floats(x: Node) -> Node:
    """torchvision moves wide integers as float32."""
    return cast(cast(x, FLOAT32), x.dtype) if x.dtype.kind == "i" and x.dtype.itemsize > 2 else x


def resized(x: Node, given: Operands, method: str, antialias: bool) -> Node:
    return _through_floats(interpolate(x, given.sizes(2), method, antialias=antialias))


def warped(x: Node, given: Operands, is_nearest: bool, fills: int, is_contracted: bool) -> Node:
    """An affine map. A position decides which cell is nearest, so it rounds as in PyTorch's `bmm` and `grid_sample`."""
    grid = tuple(given.sizes(2))
    column, row = (counting(grid, axis, FLOAT32) for axis in (1, 0))
    column, row = (index - given.scalar(index.node.shape) for index in (column, row))
    taps = []
    for extent in extents(x)[-2:]:
        unit = _product(column, row, given, grid, is_contracted) + 1
        half = given.scalar(grid)
        position = unit.apply("fused_multiply_add", half, -0.5) if is_nearest else unit * half - 0.5
        taps.append(GridAxis(extent, ZEROS, False, False).taps(position, NEAREST if is_nearest else LINEAR))
    sampler = Sampler(x, (x.ndim - 2, x.ndim - 1), grid)
    fill = given.vector(fills) if fills else full((), FLOAT32)
    if is_nearest:
        fill = fill if x.dtype == FLOAT32 else cast(cast(fill, INT64), x.dtype)
        return _through_floats(sampler.placed(sampler.value([each[0] for each in taps], fill).node))
    return sampler.placed(_interpolated(sampler, taps, fill if fills else None, x))


def _product(column: Term, row: Term, given: Operands, grid: Shape, is_contracted: bool) -> Term:
    across, slope = column * given.scalar(column.node.shape), given.scalar(row.node.shape)
    if is_contracted:
        row, slope, across = (Term(broadcast(each.node, grid)) for each in (row, slope, across))
        return row.apply("fused_multiply_add", slope, across) + given.scalar(grid)
    return added(across, row * slope) + given.scalar(grid)


def _interpolated(sampler: Sampler, taps: list[list[Tap]], fill: Node | None, x: Node) -> Node:
    """With a fill, torchvision fades to zero and then to the fill, each by the share of taps that are outside."""
    kept = [[Tap(tap.cell, tap.weight.only(tap.inside)) for tap in axis] for axis in taps]  # type: ignore[union-attr, arg-type]
    value = sampler.blend(taps if x.dtype == FLOAT32 else kept, full((), FLOAT32))
    if fill is not None:
        rows, columns = (functools.reduce(operator.add, [tap.weight for tap in axis]) for axis in kept)
        background = Term(broadcast(fill, sampler.shape))
        value = (value - background) * sampler.spread(rows * columns) + background  # type: ignore[operator]
    return rounded_to(value.node, x.dtype, is_near_range=True)
