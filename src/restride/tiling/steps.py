"""The passes over tiles and running totals. The arithmetic of merging is `fold`'s, from `ops.blending`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from restride import ops, targets
from restride._support.cache import BoundedCache
from restride._support.dtypes import Array, DType, is_number
from restride._support.reductions import COMBINERS
from restride.arrays import describe
from restride.graph import Node, Source, apply, broadcast, cast, full, movement
from restride.ops import reducing
from restride.ops.blending import Blend, unless_zero
from restride.plan.aliasing import Alias
from restride.runtime import Segment, current_settings
from restride.runtime.job import Job, Layout

_SEGMENTS_KEPT = 512

_HostRun: TypeAlias = Callable[[Sequence[Array], Array], object]

_segments: BoundedCache[Segment] = BoundedCache(_SEGMENTS_KEPT)
_host_runs: BoundedCache[_HostRun] = BoundedCache(2 * _SEGMENTS_KEPT)


class Step:
    """`function(*options, *nodes)` as a function of arrays. Equal steps share their plans, across calls too."""

    def __init__(self, function: Callable[..., Node], *options: object) -> None:
        self._function, self._options = function, options

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        segment = self._segment(arrays)
        return targets.run(segment, [*arrays, *segment.held], None if out is None else [out])[0]

    def run_on_host(self, arrays: Sequence[Array], out: Array) -> None:
        """A call with no search for overlap. `out` must be the first array itself, or apart from all of them."""
        layouts = [(array.shape, array.strides, array.dtype) for array in (*arrays, out)]
        key = (self._function, *self._options, current_settings(), out is arrays[0], *layouts)
        run = _host_runs.get(key) or _host_runs.add(key, self._host_run(arrays, out))
        run(arrays, out)

    def _host_run(self, arrays: Sequence[Array], out: Array) -> _HostRun:
        segment = self._segment(arrays)
        held, views = segment.held, [*arrays, *segment.held]
        if not segment.is_on_host([*arrays, out]) or not all(is_number(array.dtype) for array in (*arrays, out)):
            return lambda arrays, out: segment.run([*arrays, *held], [out])
        bound, aliases = segment.bind(views), (Alias(0, len(views), 0),) * (out is arrays[0])
        strides = None if out.flags.c_contiguous else out.strides
        layout = Layout(tuple([view.strides for view in views]), (strides,), aliases)
        settings = current_settings()._replace(repeatable=True)
        job = Job(bound, layout, settings, None, dict(zip(bound.sources[len(arrays) :], held)))
        return lambda arrays, out: job.run([*arrays, *held], [*arrays, *held], [out])

    def _segment(self, arrays: Sequence[Any]) -> Segment:
        described = [describe(array) for array in arrays]
        key = (self._function, *self._options, *described)
        segment = _segments.get(key)
        if segment is None:
            inputs = [Source((), shape, dtype) for shape, dtype in described]
            outputs = [self._function(*self._options, *inputs)]
            # A resumed job must give the same bits, though it compiles its kernels at another tile.
            segment = _segments.add(key, Segment(outputs, inputs, frozen=True, repeatable=True))
        return segment


def filled(shape: tuple[int, ...], value: Node) -> Node:
    return broadcast(value, shape)


def padded(axes: Sequence[tuple[int, int, int, tuple[int, int], int, str]], fill: Node, *parts: Node) -> Node:
    """One tile, from parts in C order. Each of `axes` has its number, window, count of parts, `Reach`, and mode."""
    joined = list(parts)
    for axis, _, count, *_ in reversed(axes):
        joined = [movement.concat(joined[at : at + count], axis) for at in range(0, len(joined), count)]
    (tile,) = joined
    for axis, window, _, widths, skipped, mode in axes:
        tile = movement.sliced(ops.pad(tile, {axis: widths}, mode, constant_values=fill), axis, skipped, window)
    return tile


def converted(dtype: DType, x: Node) -> Node:
    return cast(x, dtype)


def mirrored(axes: tuple[int, ...], x: Node) -> Node:
    return ops.flip(x, axes)


def added(shape: tuple[int, ...], total: Node, weights: Node) -> Node:
    return apply("add", broadcast(total, shape), broadcast(weights, shape))


def merged(blend: Blend, position: int, running: Node, *terms: Node) -> Node:
    """The total at `position` in the blend's list, after more tiles. Before the first, it may be a scalar.

    `terms` are the tiles in order, each followed by its weights if the blend has any.
    """
    total = blend.totals[position]
    for at in range(0, len(terms), 1 + blend.weighted):
        term = total.term(terms[at], terms[at + 1] if blend.weighted else None)
        is_last = total.reduce == "last"
        running = term if is_last else apply(COMBINERS[total.reduce], broadcast(running, term.shape), term)
    return running


def merged_mirror(blend: Blend, position: int, axes: tuple[int, ...], running: Node, tiles: Node) -> Node:
    return merged(blend, position, running, mirrored(axes, tiles))


def averaged(blend: Blend, count: int, *totals: Node) -> Node:
    return blend.mean(totals, full(totals[0].shape, blend.weight_dtype, count), 0)


class Labels(NamedTuple):
    """The position of the greatest or the least score along `axis`."""

    function: str
    axis: int
    keepdims: bool
    dtype: DType


class Resolution(NamedTuple):
    """How a block of `shape` gets its values. So many `terms` of `merged` are not in its totals yet."""

    blend: Blend
    shape: tuple[int, ...]
    terms: int


def resolved(resolution: Resolution, outcome: Labels | DType, *operands: Node) -> Node:
    """A block of that dtype, or its labels.

    The operands are the totals and any terms. Where cells have a weight, the value of a cell that has none follows, and
    then the weight's factors.
    """
    blend, shape, terms = resolution
    count = len(blend.totals)
    totals = [
        broadcast(merged(blend, position, total, *operands[count : count + terms]), shape)
        for position, total in enumerate(operands[:count])
    ]
    rest = [broadcast(operand, shape) for operand in operands[count + terms :]]
    values = _normalised(blend, totals, rest[0], rest[1:]) if rest else cast(totals[0], blend.dtype)
    if not isinstance(outcome, Labels):
        return cast(values, outcome)
    return cast(getattr(reducing, outcome.function)(values, outcome.axis, outcome.keepdims), outcome.dtype)


def _normalised(blend: Blend, totals: Sequence[Node], empty: Node, factors: Sequence[Node]) -> Node:
    weight = functools.reduce(functools.partial(apply, "multiply"), factors)
    if blend.reduce == "mean":
        return blend.mean(totals, weight, empty)
    return unless_zero(weight, cast(totals[0], blend.dtype), empty)
