"""The passes that a canvas makes over its running totals. Their arithmetic is `fold`'s, from `ops.blending`."""

import functools
from collections.abc import Callable
from typing import Any

from restride import targets
from restride._support.cache import BoundedCache
from restride._support.reductions import COMBINERS
from restride.arrays import describe
from restride.graph import Node, Source, apply, broadcast, cast
from restride.ops.blending import Blend, unless_zero
from restride.runtime import Segment

_SEGMENTS_KEPT = 512

_segments: BoundedCache[Segment] = BoundedCache(_SEGMENTS_KEPT)


class Step:
    """`function(*options, *nodes)` as a function of arrays. Equal steps share their plans, across calls too."""

    def __init__(self, function: Callable[..., Node], *options: object) -> None:
        self._function, self._options = function, options

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        described = [describe(array) for array in arrays]
        key = (self._function, *self._options, *described)
        segment = _segments.get(key)
        if segment is None:
            inputs = [Source((), shape, dtype) for shape, dtype in described]
            segment = _segments.add(key, Segment([self._function(*self._options, *inputs)], inputs, frozen=True))
        return targets.run(segment, [*arrays, *segment.held], None if out is None else [out])[0]


def filled(shape: tuple[int, ...], value: Node) -> Node:
    return broadcast(value, shape)


def added(total: Node, weights: Node) -> Node:
    return apply("add", total, broadcast(weights, total.shape))


def merged(blend: Blend, position: int, running: Node, tile: Node, weights: Node | None = None) -> Node:
    """The total at `position` in the blend's list, after one more tile."""
    total = blend.totals[position]
    term = total.term(tile, weights)
    return term if total.reduce == "last" else apply(COMBINERS[total.reduce], running, term)


def resolved(blend: Blend, *operands: Node) -> Node:
    """The result, from the totals and then any factors of each cell's weight. A cell of no weight is 0."""
    count = len(blend.totals)
    totals, factors = operands[:count], operands[count:]
    if not factors:
        return cast(totals[0], blend.dtype)
    weight = functools.reduce(functools.partial(apply, "multiply"), [broadcast(f, totals[0].shape) for f in factors])
    if blend.reduce == "mean":
        return blend.mean(totals, weight, 0)
    return unless_zero(weight, cast(totals[0], blend.dtype), 0)
