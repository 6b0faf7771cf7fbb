"""Pooling, over the last one to three axes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from restride import ops
from restride._support.dtypes import is_float
from restride.frontend.torch.operators.reductions import first_extreme
from restride.frontend.torch.operators.table import Call, UnsupportedError, extents, rule, widened
from restride.graph import Node, apply, broadcast, constant, reshape
from restride.graph.elementwise import Term
from restride.ops.interpolating import interpolate

Sizes = Sequence[int]

_FEW_TAPS = 32


def _each(sizes: Sizes | int, count: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed


def _windows(
    x: Node, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, fill: float
) -> Node:
    """`counts` windows on each axis. The padding at the far end is whatever the last window needs."""
    widths = {
        axis: (p, (count - 1) * s + (k - 1) * d + 1 - p - extents(x)[axis])
        for axis, count, k, s, p, d in zip(
            range(x.ndim - len(counts), x.ndim), counts, kernel, stride, padding, dilation
        )
    }
    return ops.unfold(ops.pad(x, widths, constant_values=fill), kernel, stride, dilation=dilation)


def _largest(call: Call, windows: Node) -> list[Node | None]:
    """Of equal values in a window, the first has the gradient."""
    kernel = extents(windows)[len(call.shape) :]
    if math.prod(kernel) <= _FEW_TAPS:
        taps = [ops.getitem(windows, (..., *tap)) for tap in itertools.product(*map(range, kernel))]
        return [functools.reduce(functools.partial(apply, "maximum"), taps), None]
    flat = reshape(windows, (*call.shape, math.prod(kernel)))
    return [first_extreme(flat, -1, largest=True) if call.tracked else ops.max(flat, axis=-1), None]


def _max_pool(count: int) -> Callable[..., list[Node | None]]:
    def translate(
        call: Call,
        x: Node,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> list[Node | None]:
        lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
        grid = (_each(sizes, count) for sizes in (kernel, stride or kernel, padding, dilation))
        kernel, stride, padding, dilation = grid
        return _largest(call, _windows(widened(x), call.shape[-count:], kernel, stride, padding, dilation, lowest))

    return translate


def _avg_pool(count: int) -> Callable[..., Term]:
    def translate(
        call: Call,
        x: Node,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Term:
        if not is_float(x.dtype):
            raise UnsupportedError("takes the mean of integers, which is left to PyTorch")
        counts = call.shape[-count:]
        kernel, stride, padding = (_each(sizes, count) for sizes in (kernel, stride or kernel, padding))
        windows = _windows(widened(x), counts, kernel, stride, padding, [1] * count, 0)
        total = Term(ops.sum(windows, axis=tuple(range(-count, 0))))
        if not ceil_mode and (count_include_pad or not any(padding)):
            return total / (divisor_override or math.prod(kernel))
        lengths = []
        for extent, number, k, s, p in zip(extents(x)[-count:], counts, kernel, stride, padding):
            starts, margin = np.arange(number) * s - p, p if count_include_pad else 0
            lengths.append(np.minimum(starts + k, extent + margin) - np.maximum(starts, -margin))
        cells = functools.reduce(np.multiply.outer, lengths)
        if divisor_override or cells.min() == cells.max():
            return total / (divisor_override or int(cells.max()))
        return total / Term(broadcast(constant(cells, total.dtype), call.shape))

    return translate


def _adaptive_max_pool(call: Call, x: Node, size: Sizes) -> list[Node | None]:
    if any(extent % count for extent, count in zip(extents(x)[-len(size) :], size)):
        raise UnsupportedError("has windows of several sizes")
    kernel = [extent // count for extent, count in zip(extents(x)[-len(size) :], size)]
    return _largest(call, ops.unfold(widened(x), kernel, kernel))


def _adaptive_avg_pool(call: Call, x: Node, size: Sizes) -> Node | Term:
    sides = extents(x)[-len(size) :]
    if not any(extent % count for extent, count in zip(sides, size)):
        return _avg_pool(len(size))(call, x, [extent // count for extent, count in zip(sides, size)])
    if not is_float(x.dtype):
        raise UnsupportedError("takes the mean of integers, which is left to PyTorch")
    return interpolate(x, size, "area")


for _count in (2, 3):
    rule(f"max_pool{_count}d_with_indices.default")(_max_pool(_count))
    rule(f"avg_pool{_count}d")(_avg_pool(_count))
    rule(f"adaptive_max_pool{_count}d.default")(_adaptive_max_pool)
    rule(f"_adaptive_avg_pool{_count}d", fuses_well=False)(_adaptive_avg_pool)
