"""The operators behind `F.grid_sample` and `F.affine_grid`. Positions round as in PyTorch's kernels for the CPU."""

from collections.abc import Sequence

from restride._support.dtypes import FLOAT32, FLOAT64, INT64
from restride.frontend.torch.operators.table import Call, UnsupportedError, extents, rule
from restride.graph import Node, broadcast, full, reshape
from restride.graph.elementwise import Term
from restride.graph.hints import shared
from restride.graph.movement import sliced, transpose
from restride.ops import sampling
from restride.ops.sampling import Sampler, Tap, number

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _check(x: Node) -> None:
    if x.dtype not in (FLOAT32, FLOAT64):
        raise UnsupportedError("computes positions in half floats, which is left to PyTorch")


@rule("grid_sampler_2d.default", "grid_sampler_3d.default")
def _grid_sample(call: Call, x: Node, grid: Node, method: int, padding: int, align_corners: bool) -> Node:
    _check(x)
    *shape, count = extents(grid)
    taps = [[Tap(sampling.as_cell(sampling.counting(tuple(shape), 0, INT64), shape[0]))]]
    for axis, extent in enumerate(extents(x)[2:], 1):
        unit = Term(reshape(sliced(grid, count + 1, count - axis, 1), shape)) + 1
        half = number(extent - align_corners, unit) * 0.5
        if align_corners or method != NEAREST or count == 3:
            position = unit * half if align_corners else unit * half - 0.5
        else:
            position = unit.apply("fused_multiply_add", half, -0.5)  # as in PyTorch's kernel, which decides ties
        taps.append(GridAxis(extent, padding, align_corners, count == 3).taps(position, method))
    sampler = Sampler(x, (0, *range(2, x.ndim)), tuple(shape))
    values = sampler.blend(taps, full((), x.dtype))
    return transpose(values.node, (0, count + 1, *range(1, count + 1)))


class GridAxis:
    """The kernel for volumes skips a tap that is outside, and clamps NaN to the last cell and not the first."""

    def __init__(self, extent: int, padding: int, align_corners: bool, in_volume: bool) -> None:
        self._extent, self._padding, self._align_corners, self._in_volume = extent, padding, align_corners, in_volume

    def taps(self, position: Term, method: int) -> list[Tap]:
        if method == CUBIC:
            start = position.apply("floor")
            weights = sampling.cubic_weights(position - start, -0.75)
            return [self._tap(self._padded(start + offset), weight) for offset, weight in enumerate(weights, -1)]
        position = self._padded(position)
        if method == NEAREST:
            return [self._tap(position.apply("rint"), None)]
        start = position.apply("floor")
        fraction, first = position - start, self._cell(start)
        cells, weights = [first, first + 1], [fraction.like(1) - fraction, fraction]
        inside = [sampling.is_inside(cell, self._extent) for cell in cells]
        return [*map(Tap, cells, map(Term.only, weights, inside) if self._in_volume else weights, inside)]

    def _cell(self, whole: Term) -> Term:
        return sampling.as_cell(sampling.clamped(whole, -2, number(self._extent, whole)), self._extent)

    def _tap(self, whole: Term, weight: Term | None) -> Tap:
        cell = self._cell(whole)
        return Tap(cell, weight, sampling.is_inside(cell, self._extent) if self._padding == ZEROS else None)

    def _padded(self, position: Term) -> Term:
        if self._padding == REFLECTION and self._extent > self._align_corners:
            period = number(2 * (self._extent - self._align_corners), position)
            distance = (position if self._align_corners else position + 0.5).apply("absolute")
            rest = distance - (distance / period).apply("trunc") * period
            position = rest.apply("minimum", period - rest)
            position = position if self._align_corners else position - 0.5
        if self._padding == ZEROS:
            return position
        last = number(self._extent - 1, position)
        return sampling.clamped(position.replaced(position.is_nan(), last) if self._in_volume else position, 0, last)


@rule("affine_grid_generator.default")
def _affine_grid(call: Call, theta: Node, size: Sequence[int], align_corners: bool) -> Term:
    _check(theta)
    count = len(size) - 2

    def column(at: int) -> Term:
        return Term(broadcast(reshape(sliced(theta, 2, at, 1), (size[0], *[1] * count, count)), call.shape))

    steps = [Term(broadcast(_steps(call, axis, align_corners), call.shape)) for axis in range(count, 0, -1)]
    total = steps[0] * column(0)
    for at in range(1, count):
        total += steps[at] * column(at)
    return total + column(count)


def _steps(call: Call, axis: int, align_corners: bool) -> Node:
    """From -1 to 1 along one axis. Like `torch.linspace`, it counts each half from its own end."""
    index, extent = sampling.counting(call.shape, axis, call.dtype), call.shape[axis]
    if extent == 1:
        return index.node
    last = number(extent - 1, index)
    step, is_early = index.like(2) / last, index < number(extent // 2, index)
    count, end = (index - last).replaced(is_early, index), index.like(1).replaced(is_early, -1)
    line = step.apply("fused_multiply_add", count, end)
    return shared((line if align_corners else line * last / number(extent, index)).node)
