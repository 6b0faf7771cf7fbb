"""The walk over a resample stage. Each strip is one task: load it, run each pass, and write it to the destination.

All strips of a box have one shape, so their calls are made at once, with columns of offsets.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from restride._support.dtypes import FLOAT32, Array, DType
from restride._support.layout import ceil_div, reach
from restride._support.symbolic import greatest, unguarded
from restride.backend import StageRunner
from restride.backend.llvm import bands, formulas, permuting, records
from restride.backend.llvm.bands import BandKernel
from restride.backend.llvm.ir import WORD
from restride.backend.llvm.jit import Code
from restride.backend.llvm.table import Table
from restride.backend.llvm.target import LINE, Target
from restride.backend.llvm.tiles import choose_tile
from restride.backend.llvm.workspaces import opening_words, workspace
from restride.backend.lowering import lower
from restride.plan.boxes import canonical
from restride.plan.model import Access, Box, Plan, ResampleStage, Strides
from restride.plan.strips import ROWS, Strips, memory_order, only_reads

_BYTE = np.dtype("uint8")
_LEAST_RUN = 16  # elements; a shorter run, like a pixel, fills vectors by taking several rows
_VECTORS = 4  # that one turn sums along a long run, which hides the latency of an addition
_OVERRUN = _LEAST_RUN * WORD


@functools.cache  # there are a few hundred kernels at most
def _code(kernel: BandKernel) -> Code:
    formulas.interpreter()  # now, so that no later size waits for the compiler
    return Code(bands.band_source(kernel), ["kernel"])


class _Values(NamedTuple):
    """Where each strip's first cell is, between two steps."""

    buffer: int
    offset: records.Word
    strides: Strides
    dtype: DType


class _Loop(NamedTuple):
    extent: int
    dest: int
    source: int


class Resizing(NamedTuple):
    """A table that takes a `workspace` as the strip buffer, and after the plan's buffers a table for each band."""

    table: Table
    share_bytes: int
    entries: list[DType]


def resizing(plan: Plan, stage: ResampleStage, every: list[Strips], target: Target, threads: int) -> Resizing:
    walk = _Walk(plan, stage, target, threads)
    for strips in every:
        walk.add(strips)
    return Resizing(walk.table.finish(), walk.share_bytes, walk.entries)


def resampler(plan: Plan, stage: ResampleStage, every: list[Strips], target: Target, threads: int) -> StageRunner:
    threads = min(threads, sum(len(strips.starts) for strips in every))
    (table, share_bytes, entries), strip = resizing(plan, stage, every, target, threads), stage.strip
    band_tables = [bands.band_table(band, entry) for (_, band), entry in zip(stage.passes, entries)]

    def run(arrays: tuple[Array, ...], tables: Sequence[Array]) -> None:
        table.run((*arrays[:strip], workspace(share_bytes, threads), *arrays[strip + 1 :], *band_tables), threads)

    return run


class _Walk:
    def __init__(self, plan: Plan, stage: ResampleStage, target: Target, threads: int) -> None:
        self._plan, self._stage, self._target = plan, stage, target
        self._order, self._dtype = memory_order(stage), stage.source.dtype
        self._sums = _BYTE if stage.picks else self._dtype
        self.table = Table(1)
        cells = [stage.source.extents[axis] + band.first_cell for axis, band in stage.passes]
        self.entries = [bands.entry_type(self._sums, size) for size in cells]
        self._threads, self.share_bytes = threads, 0
        self._used = 0

    def add(self, strips: Strips) -> None:
        direct = self._reads_directly(strips)
        for is_direct, chosen in ((True, direct), (False, ~direct)):
            if chosen.any():
                rows = [each[chosen] for each in (strips.starts, strips.origins, strips.source_origins)]
                self._add(strips._replace(starts=rows[0], origins=rows[1], source_origins=rows[2]), is_direct)

    def _add(self, strips: Strips, is_direct: bool) -> None:
        stage, self._used = self._stage, 0
        words = opening_words(stage.strip, len(self._plan.buffers) + len(stage.passes), self._threads)
        if is_direct:
            values = self._in_source(strips)
        else:
            values = self._allocated(strips.shapes[0], [1] * len(self._order))
            dest = Access(stage.strip, 0, values.strides)
            words += self._box_calls(stage.source._replace(extents=strips.shapes[0], dest=dest), strips.source_origins)
        for number in range(len(stage.passes)):
            values, call = self._pass(strips, number, values)
            words += call
        words += self._box_calls(strips.reading(values.strides, cast(int, values.offset)), strips.starts)
        words[records.SIZE] = len(words)
        self.share_bytes = greatest(self.share_bytes, self._used)
        calls = np.empty((len(strips.starts), len(words)), self.table.dtype)
        calls[:] = [0 if isinstance(word, np.ndarray) else word for word in words]
        for column, word in enumerate(words):
            if isinstance(word, np.ndarray):
                calls[:, column] = word
        self.table.add_tasks(calls.reshape(-1), np.arange(len(calls) + 1) * len(words), [], 1)

    def _in_source(self, strips: Strips) -> _Values:
        (read,), (dtype,) = self._stage.source.reads, self._stage.source.read_dtypes
        return _Values(
            read.buffer,
            read.offset + strips.source_origins @ np.array(read.strides, self.table.dtype),
            read.strides,
            dtype,
        )

    def _reads_directly(self, strips: Strips) -> Array:
        """For each strip, whether the first pass finds contiguous runs in the source, and stays inside it."""
        stage, never = self._stage, np.zeros(len(strips.starts), bool)
        if not only_reads(stage.source) or (stage.picks and len(stage.source.expression) > 1):
            return never
        values, shape, itemsize = self._in_source(strips), strips.shapes[0], stage.source.read_dtypes[0].itemsize
        run = 1
        for axis in reversed(self._inner_axes(shape, stage.passes[0].axis)):
            if abs(values.strides[axis]) != run * itemsize:
                return never | (run >= _LEAST_RUN)
            run *= shape[axis]
        run, unit = (run * itemsize, 1) if stage.picks else (run, itemsize)
        beyond = (_lanes(run) - run) * unit if run < _LEAST_RUN else 0
        buffer = self._plan.buffers[values.buffer]
        return np.asarray(
            values.offset + reach(shape, values.strides)[1] + beyond <= reach(buffer.shape, buffer.strides)[1]
        )

    def _inner_axes(self, shape: Sequence[int], axis: int) -> list[int]:
        return [each for each in self._order[self._order.index(axis) + 1 :] if shape[each] > 1]

    def _allocated(self, shape: Sequence[int], signs: Sequence[int], padded: int | None = None) -> _Values:
        """Room in the workspace, laid out as the source is. Stores may pass the end of the axis that is `padded`."""
        strides, size, offset = [0] * len(shape), self._dtype.itemsize, self._used
        for axis in reversed(self._order):
            strides[axis] = -size if signs[axis] < 0 else size
            offset += size * (shape[axis] - 1) * (signs[axis] < 0)
            size = size * shape[axis] + (_LEAST_RUN * self._sums.itemsize if axis == padded else 0)
        self._used += ceil_div(size + _OVERRUN, LINE) * LINE
        return _Values(self._stage.strip, offset, tuple(strides), self._dtype)

    def _pass(self, strips: Strips, number: int, source: _Values) -> tuple[_Values, list[records.Word]]:
        (axis, band), shape, entry = self._stage.passes[number], strips.shapes[number + 1], self.entries[number]
        loads, sums = _BYTE if self._stage.picks else source.dtype, self._sums
        inner = self._inner_axes(shape, axis)
        whole_run = math.prod([shape[each] for each in inner]) * self._dtype.itemsize // sums.itemsize
        permutes = self._permutes(number, source, whole_run)
        overruns = permutes or (whole_run < _LEAST_RUN and whole_run != _lanes(whole_run))
        signs = [1 if each == axis else stride for each, stride in enumerate(source.strides)]
        dest = self._allocated(shape, signs, axis if overruns else None)

        dest_offset = dest.offset
        source_offset = source.offset - (strips.source_origins[:, axis] + band.first_cell) * source.strides[axis]
        run = self._dtype.itemsize // sums.itemsize
        loops: list[_Loop] = []
        for each in reversed(self._order):
            if each == axis or shape[each] == 1:
                continue
            loop = _Loop(shape[each], dest.strides[each], source.strides[each])
            if loop.dest < 0:
                dest_offset += loop.dest * (loop.extent - 1)
                source_offset += loop.source * (loop.extent - 1)
                loop = _Loop(loop.extent, -loop.dest, -loop.source)
            if not loops and each in inner and (loop.dest, loop.source) == (run * sums.itemsize, run * loads.itemsize):
                run *= loop.extent
            else:
                loops.append(loop)

        if run >= _LEAST_RUN:
            most = _VECTORS * self._target.vector_bytes // sums.itemsize
            lanes, chunked, rows = most if run >= most else min(_LEAST_RUN, most), True, 1
        else:
            lanes = _lanes(run) if run == whole_run else 1 << run.bit_length() - 1
            chunked, rows = lanes < run, ROWS if loops else 1
        with unguarded():
            longest = max(loops, key=lambda loop: min(loop.extent, ROWS), default=_Loop(1, 0, 0))
        outer = [loop for loop in loops if loop is not longest]
        kernel = BandKernel(loads, sums, entry, rows, operator.index(lanes), chunked, self._stage.picks)
        wide = permuting.permuted_lanes(self._target)
        kernel = kernel._replace(permuted=(wide, operator.index(run))) if permutes and run == whole_run else kernel
        # Permuting pays while a result is under three quarters of a vector from the next.
        nearness = band.length * wide * 3 // 4 - self._stage.source.extents[axis] * run
        still, pitch = [0] * len(outer), (band.taps + 1) * entry.itemsize
        operands = [
            records.Operand(
                dest.buffer, dest_offset, 0, (dest.strides[axis], longest.dest), (), [o.dest for o in outer]
            ),
            records.Operand(
                source.buffer, source_offset, 0, (source.strides[axis], longest.source), (), [o.source for o in outer]
            ),
            records.Operand(
                len(self._plan.buffers) + number,
                (strips.origins[:, axis] + band.first_row) * pitch,
                0,
                (pitch, 0),
                (),
                still,
            ),
            records.Operand(0, nearness, 0, (run, band.bits), (), still),
        ]
        extents = [loop.extent for loop in outer]
        return dest, records.call_words(_code(kernel).addresses[0], (shape[axis], longest.extent), extents, operands)

    def _permutes(self, number: int, source: _Values, run: int) -> bool:
        """Whether a pass reads short cells that lie side by side in the workspace."""
        axis, lanes = self._stage.passes[number].axis, permuting.permuted_lanes(self._target)
        if self._sums != FLOAT32 or self.entries[number].itemsize != permuting.ENTRY_BYTES:
            return False
        if source.buffer != self._stage.strip or run * permuting.LEAST_RESULTS > lanes:
            return False
        return source.strides[axis] == run * FLOAT32.itemsize

    def _box_calls(self, box: Box, starts: Array) -> list[records.Word]:
        """The calls that run a box from each row of `starts`. Its accesses to the workspace stay where they are."""
        # Accesses that move alike get one number, which finds their buffer and their offsets again after lowering.
        kinds = list(dict.fromkeys([self._kind(access) for access in box.accesses]))
        numbered = [access._replace(buffer=kinds.index(self._kind(access))) for access in box.accesses]
        shifts = [starts @ np.array(strides, self.table.dtype) if strides else 0 for _, strides in kinds]
        words = []
        for part in map(
            canonical, lower(box.with_accesses(box.extents, numbered), native_half=self._target.native_half)
        ):
            tile = choose_tile(part, self._target.vector_bytes)
            outer = [loop for loop, extent in enumerate(part.extents) if extent > 1 and loop not in tile.loops][::-1]
            placed = [a._replace(buffer=kinds[a.buffer][0], offset=a.offset + shifts[a.buffer]) for a in part.accesses]
            words += self.table.call(tile, part.with_accesses(part.extents, placed), outer, [()] * len(placed))
        return words

    def _kind(self, access: Access) -> tuple[int, Strides]:
        return access.buffer, () if access.buffer == self._stage.strip else access.strides


def _lanes(run: int) -> int:
    return 1 << (run - 1).bit_length()
