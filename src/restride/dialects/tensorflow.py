"""Operators as TensorFlow 2.22 runs them."""

import operator
from typing import Any

from restride import ops
from restride._support.errors import ShapeError
from restride.dialects._arguments import equally_long, vector
from restride.frontend.functions import lift
from restride.graph import Extent, Node, dims, require
from restride.ops.indexing import checked_step

__all__ = ["strided_slice"]

_MAX_RANK = 8
_OP = "tensorflow.strided_slice"


@lift
def strided_slice(
    input_: Node,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    """NumPy's basic indexing, spelled as lists and masks. Bit `i` of a mask refers to entry `i` of the lists.

    An entry is the first of these that applies: an ellipsis, a new axis, an integer index (shrink), a range.
    """
    begin, end = vector(begin, _OP, "begin"), vector(end, _OP, "end")
    strides = [1] * len(begin) if strides is None else vector(strides, _OP, "strides")
    equally_long(_OP, begin=begin, end=end, strides=strides)
    open_begins, open_ends, ellipses, new_axes, shrinks = map(
        operator.index, (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    )
    if ellipses & (ellipses - 1):
        raise ShapeError(f"{_OP}: ellipsis_mask {ellipses:#b} may have only one bit set")
    x, key = input_, list[Any]()
    for entry, (start, stop, stride) in enumerate(zip(begin, end, strides)):
        bit = 1 << entry
        if ellipses & bit:
            key.append(...)
        elif new_axes & bit:
            key.append(None)
        elif shrinks & bit:
            rule = "{}: entry {} is shrunk, so its stride must be positive, not {}"
            x = require(x, dims.less(0, stride), rule, _OP, entry, stride)
            key.append(start)
        else:
            x, stride = checked_step(x, stride, entry, _OP)
            key.append(slice(None if open_begins & bit else start, None if open_ends & bit else stop, stride))
    result = ops.getitem(x, tuple(key))
    if x.ndim <= _MAX_RANK:
        return result
    steps = [stride for entry, stride in zip(key, strides) if entry is not None and entry is not ...]
    rule = "{}: the input has {} axes, and only a slice of all or nothing may have more than {}"
    return require(result, _moves_nothing(x, result, steps), rule, _OP, x.ndim, _MAX_RANK)


def _moves_nothing(x: Node, result: Node, steps: list[Extent]) -> Extent:
    """Whether TensorFlow answers without a kernel, and so without a limit on the rank."""
    size = dims.product(result.shape)
    unit_steps = [dims.equal(step, 1) for step in steps]
    return dims.either(dims.equal(size, 0), dims.both(dims.equal(size, dims.product(x.shape)), *unit_steps))
