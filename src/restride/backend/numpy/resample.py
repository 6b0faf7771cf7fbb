"""A resample stage, strip by strip."""

from collections.abc import Callable, Sequence

import numpy as np

from restride._support.bands import BYTE_MAX, Band, is_summed
from restride._support.dtypes import Array
from restride.backend import StageRunner
from restride.plan.model import Access, Box, Plan, ResampleStage, WriteStage
from restride.plan.strips import STRIP_BYTES, strips_of

_STRIP_BYTES = 4 * STRIP_BYTES  # each strip costs many calls
_MANY_TAPS = 64


def resampler(plan: Plan, stage: ResampleStage, write: Callable[[WriteStage, tuple[Array, ...]], None]) -> StageRunner:
    """`write` runs a write stage on some buffers."""
    every, others = strips_of(plan, stage, _STRIP_BYTES)

    @np.errstate(all="ignore")
    def run(buffers: tuple[Array, ...], tables: Sequence[Array]) -> None:
        def holding(strip: Array) -> tuple[Array, ...]:
            return (*buffers[: stage.strip], strip, *buffers[stage.strip + 1 :])

        write(stage.writes._replace(boxes=tuple(others)), buffers)
        for strips in every:
            for start, origin, first in zip(
                *[a.tolist() for a in (strips.starts, strips.origins, strips.source_origins)]
            ):
                values = np.empty(strips.shapes[0], stage.source.dtype)
                source = stage.source._replace(extents=values.shape, dest=Access(stage.strip, 0, values.strides))
                write(WriteStage(stage.strip, (_moved(source, first, stage.strip),)), holding(values))
                for axis, band in stage.passes:
                    rows = slice(origin[axis], origin[axis] + strips.shapes[-1][axis])
                    part = Band(band.cells[rows] - first[axis], band.weights[rows], band.bits)
                    values = values.take(part.cells[:, 0], axis) if stage.picks else _summed(values, axis, part)
                values = np.ascontiguousarray(values)
                box = _moved(strips.reading(values.strides), start, stage.strip)
                write(stage.writes._replace(boxes=(box,)), holding(values))

    return run


def _moved(box: Box, start: Sequence[int], strip: int) -> Box:
    accesses = [
        access
        if access.buffer == strip
        else access.moved(access.offset + sum(at * step for at, step in zip(start, access.strides)), access.strides)
        for access in box.accesses
    ]
    return box.with_accesses(box.extents, accesses)


def _summed(x: Array, axis: int, band: Band) -> Array:
    def terms(cells: Array, weights: Array) -> Array:
        factors = weights.astype(x.dtype).reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        products = x.take(cells, axis)
        products *= factors
        used = is_summed(factors)
        return products if band.bits or used.all() else np.where(used, products, 0)

    total = np.zeros((*x.shape[:axis], len(band.cells), *x.shape[axis + 1 :]), x.dtype)
    if band.taps > _MANY_TAPS:  # unlike a sum, a running sum keeps the order
        total += terms(band.cells, band.weights).cumsum(axis + 1, x.dtype).take(-1, axis + 1)
    else:
        for cells, weights in zip(band.cells.T, band.weights.T):
            total += terms(cells, weights)
    return np.clip(total + (1 << band.bits - 1) >> band.bits, 0, BYTE_MAX) if band.bits else total
