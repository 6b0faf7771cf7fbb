"""Boxes as NumPy views and ufuncs: no compile, and every dtype."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from restride._support.dtypes import Array, DType, is_inexact
from restride._support.layout import every_offset, reach
from restride._support.reductions import COMBINERS, identity_of
from restride.backend import StageRunner
from restride.backend.numpy.arithmetic import cast, compute
from restride.backend.numpy.resample import resampler
from restride.plan.accumulate import identity, patches
from restride.plan.boxes import section, with_loops, without_loop
from restride.plan.model import (
    Access,
    AccumulateStage,
    Box,
    GroupStage,
    Plan,
    ReduceStage,
    ResampleStage,
    ScanStage,
    Stage,
    WriteStage,
)
from restride.plan.scanning import total_step

_CHUNK = 1 << 16  # elements; an expression's intermediate values then stay in cache
_SMALL_WINDOW = 64
_LONG_ROW = 128  # of totals; a shorter one is not worth a call for each term
_COMBINERS = {reduce: getattr(np, op) for reduce, op in COMBINERS.items()}


def open_device(choice: object) -> None:
    return None


def refusal(plan: Plan, device: None) -> None:
    return None


def prepare(plan: Plan, stage: Stage, device: None, threads: int) -> StageRunner:
    if isinstance(stage, ResampleStage):
        return resampler(plan, stage, lambda boxes, buffers: _write(boxes, _Memory(buffers)))

    def run(buffers: tuple[Array, ...], tables: Sequence[Array]) -> None:
        with np.errstate(all="ignore"):
            if isinstance(stage, GroupStage):
                _run_strips(plan, stage, buffers)
            elif isinstance(stage, WriteStage):
                _write(stage, _Memory(buffers))
            elif isinstance(stage, ReduceStage):
                _reduce(stage, _Memory(buffers))
            elif isinstance(stage, ScanStage):
                _scan(stage, _Memory(buffers))
            else:
                _accumulate(stage, _Memory(buffers), tables)

    return run


def _run_strips(plan: Plan, group: GroupStage, buffers: tuple[Array, ...]) -> None:
    workspace = np.empty(group.workspace_bytes, np.uint8)
    held = [workspace.view(each.dtype) if each.role == "strip" else array for each, array in zip(plan.buffers, buffers)]
    memory = _Memory(tuple(held))
    for counts, stages in group.runs:
        for index, stage in itertools.product(np.ndindex(counts), stages):
            boxes = [*stage.boxes]
            for start in index:
                boxes = [without_loop(section(box, 0, start, start + 1), 0) for box in boxes]
            if isinstance(stage, WriteStage):
                _write(stage._replace(boxes=tuple(boxes)), memory)
            else:
                _reduce(stage._replace(boxes=tuple(boxes)), memory)


class _Memory:
    """Reads and writes at byte offsets and strides. Arrays that hold references are dense, and are indexed instead."""

    def __init__(self, buffers: tuple[Array, ...]) -> None:
        self._buffers = buffers
        self._spans: dict[int, tuple[Array, int]] = {}

    def view(self, access: Access, extents: Sequence[int]) -> Array:
        array = self._buffers[access.buffer]
        if access.buffer not in self._spans:
            self._spans[access.buffer] = _span(array)
        span, origin = self._spans[access.buffer]
        return np.ndarray(extents, _moved_as(array.dtype), span, origin + access.offset, access.strides)

    def read(self, box: Box, access: Access) -> Array:
        """The values of a read, with extent 1 on each loop that it ignores."""
        extents = [extent if stride else 1 for extent, stride in zip(box.extents, access.strides)]
        array = self._buffers[access.buffer]
        tables = [self.read(box, box.tables[position]) for position, _ in access.lookups]
        if array.dtype.hasobject:
            looked_up = sum(table * step for table, (_, step) in zip(tables, access.lookups))
            offsets = every_offset(extents, access.strides, access.offset) + looked_up
            return array.reshape(-1)[(offsets // array.itemsize)[None]][0, ...]
        if not tables:
            return self.view(access, extents)
        # Each table indexes a further axis, in step with the loops along which any table changes.
        steps = tuple(step for _, step in access.lookups)
        limits = [box.limits[position] + 1 for position, _ in access.lookups]
        everywhere = self.view(access._replace(strides=steps + access.strides), limits + extents)
        picked = [loop for loop in range(len(extents)) if any(table.shape[loop] > 1 for table in tables)]
        others = tuple(loop for loop in range(len(extents)) if loop not in picked)
        grid = np.ix_(*[range(extents[loop]) for loop in picked])
        moved = everywhere.transpose(*range(len(steps)), *[len(steps) + loop for loop in (*picked, *others)])
        key: Any = (*[table.squeeze(others) for table in tables], *grid, ...)
        return moved[key].transpose(np.argsort([*picked, *others]).tolist())

    def gather(self, box: Box, access: Access, distances: Array) -> Array:
        """The elements that lie `distances` bytes from an access."""
        extents = [extent if stride else 1 for extent, stride in zip(box.extents, access.strides)]
        offsets = every_offset(extents, access.strides, access.offset) + distances.astype(np.intp)
        for position, step in access.lookups:
            offsets = offsets + self.read(box, box.tables[position]) * step
        array = self._buffers[access.buffer]
        if array.dtype.hasobject:
            return array.reshape(-1)[(offsets // array.itemsize)[None]][0, ...]
        low, high = box.span(access)
        return self.view(Access(access.buffer, low, (1,)), [high - low + 1])[(offsets - low)[None]][0, ...]

    def write(self, access: Access, extents: Sequence[int], values: Array, combine: np.ufunc | None = None) -> None:
        array = self._buffers[access.buffer]
        if array.dtype.hasobject:
            offsets = every_offset(extents, access.strides, access.offset)
            flat, cells = array.reshape(-1), (offsets // array.itemsize)[None]
            flat[cells] = values[None] if combine is None else combine(flat[cells], values[None])
        elif combine is None:
            self.view(access, extents)[...] = values.view(_moved_as(values.dtype))
        else:
            cells = self.view(access, extents)
            combine(cells, values, out=cells)


def _moved_as(dtype: DType) -> DType:
    """Records move as plain bytes: NumPy would copy them field by field, and lose what lies between."""
    return np.dtype((np.void, dtype.itemsize)) if dtype.names and not dtype.hasobject else dtype


def _span(array: Array) -> tuple[Array, int]:
    """All the bytes between an array's ends, and the place of its first element among them."""
    if array.flags.c_contiguous:
        return array, 0
    low, high = reach(array.shape, array.strides)
    data = array.ctypes.data + low, not array.flags.writeable
    interface = {"version": 3, "typestr": "|u1", "shape": (high - low + array.itemsize,), "data": data}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)), -low


def _evaluate(box: Box, memory: _Memory, values: list[Array] | None = None) -> list[Array]:
    """The value of each lane. Further destinations are written on the way.

    `values` has those of the first steps, and gets those of the others.
    """
    values = [] if values is None else values
    stores: list[tuple[Access, Array]] = []
    for op, dtype, args in box.expression[len(values) :]:
        if op == "read":
            values.append(memory.read(box, box.reads[args[0]]))
        elif op == "address":
            values.append(np.empty(0))
        elif op == "gather":
            values.append(memory.gather(box, box.reads[box.expression[args[0]].args[0]], values[args[1]]))
        elif op in ("store", "same"):
            values.append(values[args[-1]].copy())  # a view would change if what it shows were written first
            stores += [(box.reads[box.expression[args[0]].args[0]], values[-1])] if op == "store" else []
        elif op == "interleave":
            return [values[arg] for arg in args]
        elif op == "cast":
            values.append(cast(values[args[0]], box.expression[args[0]].dtype, dtype))
        else:
            values.append(compute(op, [values[arg] for arg in args]))
    result = values[-1].copy() if stores and box.expression[-1].op == "read" else values[-1]
    for access, value in stores:
        memory.write(access, box.extents, value)
    return [result]


def _chunks(box: Box, *, whole_rows: bool = False) -> Iterator[Box]:
    """With `whole_rows`, the last loop is not cut."""
    size = math.prod(box.extents)
    if whole_rows and size == box.extents[-1]:
        yield box
        return
    if size <= _CHUNK or (len(box.expression) == 1 and not box.tables and not box.reducing):
        yield box
        return
    loop = next(loop for loop, extent in enumerate(box.extents) if extent > 1)
    extent = box.extents[loop]
    step = max(_CHUNK * extent // size, 1)
    for start in range(0, extent, step):
        yield from _chunks(section(box, loop, start, min(start + step, extent)), whole_rows=whole_rows)


def _run_box(box: Box, memory: _Memory, combine: np.ufunc | None = None) -> None:
    for chunk in _chunks(box):
        for lane, values in enumerate(_evaluate(chunk, memory)):
            dest = chunk.dest._replace(offset=chunk.dest.offset + lane * values.itemsize) if lane else chunk.dest
            memory.write(dest, chunk.extents, values, combine)


def _write(stage: WriteStage, memory: _Memory) -> None:
    for box in stage.boxes:
        _run_box(box, memory)


def _reduce(stage: ReduceStage, memory: _Memory) -> None:
    combine = _COMBINERS[stage.reduce]
    for box, accumulators in zip(stage.boxes, stage.accumulators):
        kept = len(box.extents) - len(box.reducing)
        # With the reducing loops last, no chunk cuts the run that the accumulators share.
        for chunk in _chunks(with_loops(box, [*range(len(box.reducing), len(box.extents)), *box.reducing])):
            terms = np.broadcast_to(_evaluate(chunk, memory)[0], chunk.extents)
            if accumulators > 1:
                terms = _combined_runs(terms, accumulators, stage.reduce)
            cells = with_loops(chunk, range(kept))
            totals = memory.read(cells, cells.dest)
            totals = _in_order(combine, totals.reshape(-1), terms.reshape(totals.size, -1).T)
            memory.write(cells.dest, cells.extents, totals.reshape(cells.extents))


def _combined_runs(terms: Array, count: int, reduce: str) -> Array:
    """The last axis combined through `count` accumulators, in the order that `ReduceStage` describes."""
    combine, (*outer, length) = _COMBINERS[reduce], terms.shape
    whole = length - length % count
    start = np.broadcast_to(identity_of(reduce, terms.dtype), (*outer, count))
    held = _in_order(combine, start, np.moveaxis(terms[..., :whole].reshape(*outer, -1, count), -2, 0))
    last = held[..., count - length % count :]
    combine(last, terms[..., whole:], out=last)
    while count := count // 2:
        held = combine(held[..., :count], held[..., count:])
    return held


def _in_order(combine: np.ufunc, start: Array, rows: Array) -> Array:
    """A new array of `start` combined with one row after another. `ufunc.reduce` promises no order."""
    if not is_inexact(rows.dtype):
        return combine(start, combine.reduce(rows, axis=0, dtype=type(rows.dtype)))
    if start.size < _LONG_ROW:
        return combine.accumulate(np.concatenate([start[None], rows]), axis=0)[-1]
    totals = start.copy()
    for row in rows:
        combine(totals, row, out=totals)
    return totals


def _scan(stage: ScanStage, memory: _Memory) -> None:
    for box, end in zip(stage.boxes, stage.ends):
        at, rank = total_step(box, stage.totals), len(box.extents)
        op, _, (start, term) = box.expression[at]
        for lanes in _chunks(with_loops(box, [*range(1, rank), 0]), whole_rows=True):
            total = None
            for chunk in _chunks(lanes):
                values: list[Array] = []
                _evaluate(chunk._replace(expression=box.expression[:at]), memory, values)
                total = np.broadcast_to(values[start], (*chunk.extents[:-1], 1)) if total is None else total
                totals = np.concatenate([total, np.broadcast_to(values[term], chunk.extents)], -1)
                total = getattr(np, op).accumulate(totals, -1, out=totals)[..., -1:]
                memory.write(chunk.dest, chunk.extents, _evaluate(chunk, memory, [*values, totals[..., 1:]])[0])
            if end and total is not None:
                read = lanes.reads[box.expression[start].args[0]]
                memory.write(read._replace(offset=read.offset + end), total.shape, total)


def _accumulate(stage: AccumulateStage, memory: _Memory, tables: Sequence[Array]) -> None:
    box, free, combine = stage.box, stage.free_loops, _COMBINERS.get(stage.reduce)
    outer = tuple(box.extents[loop] for loop in free)
    dest_strides = [axis.dest_stride for axis in stage.axes]
    whole = Access(stage.buffer, 0, (*[box.dest.strides[loop] for loop in free], *dest_strides))
    whole_extents = (*outer, *[axis.size for axis in stage.axes])
    memory.write(whole, whole_extents, stage.fill)
    start = identity(stage)
    restarts = start.tobytes() != stage.fill.tobytes()
    starts = None if stage.table is None else tables[stage.table]
    if starts is not None and math.prod(box.extents[1:]) < _SMALL_WINDOW and not box.dtype.hasobject:
        _scatter(stage, memory, starts, memory.view(whole, whole_extents), start if restarts else None)
        return

    def boxes() -> Iterator[Box]:
        for first, count, step, offsets, strides in zip(*[column.tolist() for column in patches(stage, starts)]):
            offset = sum(cell * stride for cell, stride in zip(first, dest_strides))
            dest = Access(stage.buffer, offset, (*whole.strides[: len(free)], *map(int.__mul__, step, dest_strides)))
            reads = [
                Access(read.buffer, at, (*[read.strides[loop] for loop in free], *along))
                for read, at, along in zip(box.reads, offsets, zip(*strides))
            ]
            yield Box((*outer, *count), dest, tuple(reads), box.expression)

    for patch in boxes() if restarts else ():
        memory.write(patch.dest, patch.extents, start)
    for patch in boxes():
        _run_box(patch, memory, combine)


def _scatter(stage: AccumulateStage, memory: _Memory, starts: Array, canvas: Array, restart: Array | None) -> None:
    """Many small windows at once: `ufunc.at` combines repeated cells in order."""
    grid = np.ix_(*map(range, stage.box.extents))
    merged = [column[grid[0]] + grid[axis.tap_loop] - axis.origin for column, axis in zip(starts.T, stage.axes)]
    inside = functools.reduce(np.logical_and, [(c >= 0) & (c < axis.size) for c, axis in zip(merged, stage.axes)])
    inside = np.broadcast_to(inside, stage.box.extents)
    indices = (*[grid[loop] for loop in stage.free_loops], *merged, *_evaluate(stage.box, memory))
    *cells, values = (np.broadcast_to(array, inside.shape)[inside] for array in indices)
    if restart is not None:
        canvas[tuple(cells)] = restart.view(canvas.dtype)
    if stage.reduce == "last":
        canvas[tuple(cells)] = values.view(canvas.dtype)
    else:
        _COMBINERS[stage.reduce].at(canvas, tuple(cells), values)
