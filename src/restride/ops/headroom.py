"""Powers of two that keep the sum behind a float mean from overflowing.

Terms and divisor are scaled alike, so the mean keeps its bits unless a scaled term is subnormal.
"""

import math

import numpy as np

from restride._support.dtypes import Array, DType
from restride.graph import Extent, Iota, Node, Reduce, apply, cast, dims, full, movement

# Weights are first brought under 2, and their sum stays under a half, which leaves room for rounding.
_ROOM_FOR_WEIGHTS = 4


def share_of(depth: int) -> float:
    """The greatest power of two of which `depth` add up to at most 1."""
    parts = 1
    while parts < depth:
        parts *= 2
    return 1 / parts


def scaled_array(weights: Array, depth: int) -> Array:
    """`weights`, scaled for a cell on which `depth` windows land."""
    exponent = math.frexp(np.abs(weights).max(initial=1))[1]
    return weights * 2.0 ** (1 - exponent) * share_of(_ROOM_FOR_WEIGHTS * depth)


def scaled_node(weights: Node, depth: Extent, are_small: bool) -> Node:
    """`scaled_array` for weights that are read at run time. If they `are_small`, none is above 1."""
    share = share_node(_ROOM_FOR_WEIGHTS * depth, weights.ndim, weights.dtype)
    if not are_small and 0 not in weights.shape:
        largest = Reduce((apply("absolute", weights),), share.shape, "maximum")
        share = apply("multiply", share, _inverse_power(largest))
    return apply("multiply", weights, movement.broadcast(share, weights.shape))


def share_node(depth: Extent, rank: int, dtype: DType) -> Node:
    """`share_of` a depth that may be unknown, as one element with `rank` axes."""
    if dims.is_known(depth):
        return full((1,) * rank, dtype, share_of(depth))  # type: ignore[arg-type]
    count = movement.reshape(cast(movement.sliced(Iota((), depth + 1), 0, depth, 1), dtype), (1,) * rank)
    return _inverse_power(apply("subtract", apply("add", count, count), full(count.shape, dtype, 1)))


def _inverse_power(x: Node) -> Node:
    """The power of two that takes `x` under 2, or 1 if it is there. Each step finds one bit of the exponent."""
    power = one = full(x.shape, x.dtype, 1)
    for bit in reversed(range(7 if x.dtype.itemsize == 4 else 10)):
        lower = apply("multiply", power, full(x.shape, x.dtype, 2.0 ** -(2**bit)))
        power = apply("where", apply("less_equal", one, apply("multiply", x, lower)), lower, power)
    return power
