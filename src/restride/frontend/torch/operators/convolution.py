"""Convolutions in which each result reads one channel, which are filters and not matrix products."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from restride._support.dtypes import is_float
from restride.frontend.torch.operators.table import Call, UnsupportedError, extents, rule, widened
from restride.graph import Node, broadcast, full, reshape
from restride.graph.elementwise import Term
from restride.graph.hints import shared
from restride.graph.movement import sliced
from restride.ops.filtering import extended

_MOST_TAPS, _MOST_FILTERS = 49, 4  # with more, PyTorch's own kernels reuse their loads better


@rule("convolution.default")
def _convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Node:
    (count, read, *window), (batch, channels, *_) = extents(weight), extents(x)
    if transposed or read != 1 or not is_float(x.dtype):
        raise UnsupportedError("is not a depthwise convolution of floats, and so is left to PyTorch")
    if math.prod(window) > _MOST_TAPS or count > _MOST_FILTERS * channels:
        raise UnsupportedError(f"has more than {_MOST_TAPS} taps, or more than {_MOST_FILTERS} filters for a channel")
    stride, padding, dilation = (
        [*each] * len(window) if len(each) == 1 else each for each in (stride, padding, dilation)
    )
    x, filters, single = widened(x), (channels, count // channels), [1] * len(window)
    shape = (batch, *filters, *call.shape[2:])
    if any(padding):
        margins = {axis: (width, width) for axis, width in enumerate(padding, 2)}
        x = extended(x, margins, ["constant"] * len(window), full((), x.dtype))
    weights = reshape(shared(widened(weight)), (*filters, math.prod(window)))

    def product(at: int, place: Sequence[int]) -> Term:
        tap = x
        for axis, (start, step, gap) in enumerate(zip(place, stride, dilation), 2):
            tap = sliced(tap, axis, start * gap, call.shape[axis], step)
        factor = reshape(sliced(weights, 2, at, 1), (*filters, *single))
        return Term(broadcast(reshape(tap, (batch, channels, 1, *shape[3:])), shape)) * Term(broadcast(factor, shape))

    total = functools.reduce(
        operator.add, itertools.starmap(product, enumerate(itertools.product(*map(range, window))))
    )
    if bias is not None:
        total += Term(broadcast(reshape(widened(bias), (*filters, *single)), shape))
    return shared(reshape(total.node, call.shape))
