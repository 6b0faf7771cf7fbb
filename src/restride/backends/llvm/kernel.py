"""The one generic kernel: load a tile's source runs, shuffle them into the destination's order, compute, store."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from restride._support.dtypes import DType
from restride.backends.llvm import records
from restride.backends.llvm.arithmetic import compute, element_type, literal
from restride.backends.llvm.ir import Function, Operand, Vector, module
from restride.backends.llvm.shuffles import LANE_BYTES, Place, Rows, assemble, floor_power_of_two, transpose
from restride.backends.llvm.target import LINE
from restride.backends.llvm.tiles import Kernel

Index = tuple[int, ...]
Guides = dict[int, str]

_FEW_STREAMS = 8


def kernel_source(kernel: Kernel) -> str:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, len(kernel.strides), len(kernel.extents), sum(map(len, kernel.lookups)))
    frame = _Frame(code, kernel, call)
    along, across = (1, 0) if kernel.turned else (0, 1)
    inner, outer = (call.field(records.INNER_EXTENT + loop) for loop in (along, across))
    length, rows = kernel.extents[along], kernel.extents[across]

    with call.outer_loops(sorted(set(kernel.guides)), staged=0) as origins:
        cursors = {guide: code.variable(origin, "ptr") for guide, origin in origins.items()}
        with code.loop(0, outer, rows, never_empty=True) as row:
            starts = {guide: cursor.get() for guide, cursor in cursors.items()}
            before = code.bookmark()
            whole = code.op("and", inner, -length) if kernel.exact else inner
            with code.loop(0, whole, length, never_empty=not kernel.exact) as index:
                index = index if kernel.exact or length == 1 else code.op("smin", index, code.op("sub", inner, length))
                index = code.op("sub", code.op("sub", inner, length), index) if kernel.backward else index
                _TileBody(frame, kernel.extents, frame.moved(starts, along, index), starts, before).write()
            if kernel.exact:
                with code.loop(whole, inner) as index:
                    _TileBody(
                        frame, (1, *kernel.extents[1:]), frame.moved(starts, along, index), starts, before
                    ).write()
            step = 1 if rows == 1 else code.op("smin", rows, code.op("sub", code.op("sub", outer, rows), row))
            for guide, pointer in frame.moved(starts, across, step).items():
                cursors[guide].set(pointer)
    return module(code)


class _Frame:
    """What a kernel reads from its call, once. Only guides have pointers, and other operands lie at fixed distances."""

    def __init__(self, code: Function, kernel: Kernel, call: records.CallReader) -> None:
        self.code, self.kernel = code, kernel
        field, tile_stride = functools.cache(call.operand_field), functools.cache(call.tile_stride)
        self.strides: list[list[Operand]] = [
            [tile_stride(guide, loop) if stride is None else stride for loop, stride in enumerate(strides)]
            for guide, strides in zip(kernel.guides, kernel.strides)
        ]
        self._distances = [
            0 if guide == operand else code.op("sub", field(operand, records.OFFSET), field(guide, records.OFFSET))
            for operand, guide in enumerate(kernel.guides)
        ]
        self._ahead = [code.op("add", at, field(operand, records.AHEAD)) for operand, at in enumerate(self._distances)]
        positions = itertools.count()
        self.steps = [[call.lookup_step(next(positions)) for _ in tables] for tables in kernel.lookups]
        self.streams = code.test("ne", call.field(records.STREAMS), 0)

    def moved(self, guides: Guides, loop: int, count: Operand) -> Guides:
        """The pointers, `count` indices further along one of the tile's loops."""
        strides = {guide: self.strides[guide][loop] for guide in guides}
        distances = {
            stride: stride and self.code.op("mul", count, stride) for stride in dict.fromkeys(strides.values())
        }
        return {guide: self.code.offset(pointer, distances[strides[guide]]) for guide, pointer in guides.items()}

    def pointer(self, guides: Guides, operand: int) -> str:
        return self.code.offset(guides[self.kernel.guides[operand]], self._distances[operand])

    def ahead(self, guides: Guides, operand: int) -> str:
        """Where the operand prefetches."""
        return self.code.offset(guides[self.kernel.guides[operand]], self._ahead[operand])


class _Operand:
    """One operand within one tile. Loops with a run-time stride pick a row, and the others a position in it."""

    def __init__(self, frame: _Frame, operand: int, pointer: str, dtype: DType, indices: list[Index]) -> None:
        self._code, self._pointer, self.dtype = frame.code, pointer, dtype
        self.moved_to = functools.partial(_Operand, frame, operand, dtype=dtype, indices=indices)
        self._strides, self.known = frame.strides[operand], frame.kernel.strides[operand]
        self.places = {index: self._place(index) for index in indices}
        positions: dict[Any, list[int]] = {}
        for row, position in self.places.values():
            positions.setdefault(row, []).append(position)
        self.spans = {row: range(min(found), max(found) + 1) for row, found in positions.items()}
        self.load = functools.cache(self._load)
        self.row_pointer = functools.cache(self._row_pointer)

    def _place(self, index: Index) -> Place:
        row = tuple([0 if stride is not None else at for at, stride in zip(index, self.known)])
        return row, sum([at * stride for at, stride in zip(index, self.known) if stride]) // self.dtype.itemsize

    def _row_pointer(self, row: Index) -> str:
        """Each row is a step from the one before, which keeps few addresses in registers."""
        loop = next((loop for loop, at in enumerate(row) if at), None)
        if loop is None:
            return self._pointer
        return self._code.offset(self.row_pointer((*row[:loop], row[loop] - 1, *row[loop + 1 :])), self._strides[loop])

    def address(self, row: Index, position: int) -> str:
        return self._code.offset(self.row_pointer(row), position * self.dtype.itemsize)

    def _load(self, row: Index, start: int, length: int) -> Vector:
        vector = Vector("", length, element_type(self.dtype))
        return vector._replace(name=self._code.let(f"load {vector.type}, ptr {self.address(row, start)}, align 1"))

    def gather(self, indices: Sequence[Index]) -> Vector:
        return assemble(self._code, Rows(self.load, self.spans, self.dtype.itemsize), [self.places[i] for i in indices])


class _TileBody:
    def __init__(
        self, frame: _Frame, extents: Index, guides: Guides, row_starts: Guides, before_row: list[str]
    ) -> None:
        self._frame, self._code, self._kernel = frame, frame.code, frame.kernel
        self._guides, self._row_starts, self._before_row = guides, row_starts, before_row
        self._indices = indices = list(itertools.product(*map(range, extents)))
        expression, lookups = frame.kernel.expression, frame.kernel.lookups
        self._entries = [self._code.word(frame.pointer(guides, at)) for at in range(len(lookups), len(frame.strides))]
        pointers = [self._looked_up(frame.pointer(guides, operand), operand) for operand in range(len(lookups))]
        self._dest = _Operand(frame, 0, pointers[0], expression[-1].dtype, indices)
        self._reads: dict[int, _Operand] = {}
        self._invariant: set[int] = set()  # reads that are the same all along the inner loop, and loaded before it
        for read, dtype in ((step.args[0], step.dtype) for step in expression if step.op == "read"):
            if frame.kernel.strides[read + 1][frame.kernel.turned] == 0 and not lookups[read + 1]:
                self._invariant.add(read)
                with self._code.at(before_row):
                    pointers[read + 1] = frame.pointer(row_starts, read + 1)
            self._reads[read] = _Operand(frame, read + 1, pointers[read + 1], dtype, indices)
        self._width = frame.kernel.vector_bytes // min(
            operand.dtype.itemsize for operand in (self._dest, *self._reads.values())
        )
        self._transposed = functools.cache(self._transposed_square)

    def write(self) -> None:
        code, dest = self._code, self._dest
        if len(self._indices) > 1:
            self._prefetch()
        runs: dict[Any, list[Index]] = {}
        for index in sorted(self._indices, key=dest.places.__getitem__):
            runs.setdefault(dest.places[index][0], []).append(index)
        stores = [(dest.address(row, start), vector) for row, run in runs.items() for start, vector in self._run(run)]
        done = code.new_label()
        if self._kernel.run_bytes % LINE == 0 and not self._kernel.exact:
            with code.when(self._frame.streams):
                for address, vector in stores:
                    align = min(vector.length * dest.dtype.itemsize, LINE)
                    code.do(f"store {vector}, ptr {address}, align {align}, !nontemporal !0")
                code.jump(done)
        for address, vector in stores:
            code.do(f"store {vector}, ptr {address}, align 1")
        code.enter(done)

    def _prefetch(self) -> None:
        code, frame = self._code, self._frame
        moving = [(read + 1, operand) for read, operand in self._reads.items() if read not in self._invariant]
        for number, operand in moving[-1:] if self._kernel.spread else moving:  # spread reads overlap; the last leads
            ahead = operand.moved_to(self._looked_up(frame.ahead(self._guides, number), number))
            for row, span in operand.spans.items() if len(operand.spans) <= LINE else ():
                for position in reversed(span[:: -LINE // operand.dtype.itemsize]):
                    code.prefetch(ahead.address(row, position))
            if len(moving) * len(operand.spans) <= _FEW_STREAMS and not self._kernel.lookups[number]:
                with code.at(self._before_row):  # an unaligned row begins in a line that no tile ends in
                    first = operand.moved_to(frame.ahead(self._row_starts, number))
                    for row, span in operand.spans.items():
                        code.prefetch(first.address(row, span[0]))

    def _looked_up(self, pointer: str, operand: int) -> str:
        for table, step in zip(self._kernel.lookups[operand], self._frame.steps[operand]):
            pointer = self._code.offset(pointer, self._code.op("mul", self._entries[table], step))
        return pointer

    def _run(self, run: list[Index]) -> list[tuple[int, Vector]]:
        """The vectors of one contiguous run of the destination, each after its position in the run."""
        stores, start = [], 0
        while start < len(run):
            part = run[start : start + min(self._width, floor_power_of_two(len(run) - start))]
            if self._kernel.spread and len(part) > 1:
                lanes = [self._spread(part)]
            else:
                lanes = self._evaluate(functools.partial(self._read, indices=part), len(part))
            if len(lanes) == 1:
                stores.append((start, lanes[0]))
            else:
                rows = self._held({lane: {0: vector} for lane, vector in enumerate(lanes)})
                places = [(lane, position) for position in range(len(part)) for lane in range(len(lanes))]
                for first in range(0, len(places), len(part)):
                    stores.append(
                        (start * len(lanes) + first, assemble(self._code, rows, places[first : first + len(part)]))
                    )
            start += len(part)
        return stores

    def _evaluate(self, read: Callable[[int], Vector], length: int) -> list[Vector]:
        """The value of each lane of the expression."""
        values: list[Vector] = []
        expression = self._kernel.expression
        for step in expression:
            if step.op == "read":
                values.append(read(step.args[0]))
            elif step.op == "literal":
                values.append(literal(self._code, step, length))
            elif step.op == "interleave":
                return [values[arg] for arg in step.args]
            else:
                args = [values[arg] for arg in step.args]
                values.append(compute(self._code, step.op, step.dtype, expression[step.args[-1]].dtype, args))
        return values[-1:]

    def _read(self, read: int, indices: Sequence[Index]) -> Vector:
        operand = self._reads[read]
        if read in self._invariant:
            with self._code.at(self._before_row):
                return operand.gather(indices)
        square = LANE_BYTES // operand.dtype.itemsize
        rows, positions = zip(*[operand.places[index] for index in indices])
        span = operand.spans[rows[0]]
        is_column = len(set(rows)) == len(rows) and len(set(positions)) == 1 and len(span) > 1
        if not (self._kernel.turned and is_column) or len(indices) % square:
            return operand.gather(indices)
        length = min(len(indices), self._kernel.vector_bytes // operand.dtype.itemsize)
        width = min(square, floor_power_of_two(len(span)))
        start = min(positions[0] - (positions[0] - span.start) % width, span.stop - width)
        squares = [self._transposed(read, rows[at : at + length], start, width) for at in range(0, len(rows), length)]
        return self._code.concatenate([vectors[positions[0] - start] for vectors in squares])

    def _transposed_square(self, read: int, rows: tuple[Index, ...], position: int, width: int) -> list[Vector]:
        """Up to a lane's worth of columns from `position`, each as a vector over `rows`."""
        operand, code = self._reads[read], self._code
        square = LANE_BYTES // operand.dtype.itemsize
        loaded = [code.widened(operand.load(row, position, width), square) for row in rows]
        return transpose(code, [code.concatenate(loaded[first::square]) for first in range(square)])

    def _spread(self, part: Sequence[Index]) -> Vector:
        """Compute on every element between the ends of the reads, then pick those of the result."""
        skipping = next(operand for read, operand in self._reads.items() if operand.known[0])
        places = [skipping.places[index] for index in part]
        row, (low, high) = places[0][0], sorted((places[0][1], places[-1][1]))

        kernel, last = self._kernel, self._kernel.expression[-1]

        def combined(vectors: list[Vector]) -> Vector:
            return functools.reduce(lambda *pair: compute(self._code, last.op, last.dtype, last.dtype, pair), vectors)

        def at(start: int) -> Vector:
            def read(position: int) -> Vector:
                operand = self._reads[position]
                return operand.load(row, start, len(part)) if operand.known[0] else self._read(position, part)

            return combined([*map(read, kernel.leaders)]) if kernel.leaders else self._evaluate(read, len(part))[0]

        stop = high + kernel.taps[-1] + 1
        starts = [min(start, stop - len(part)) for start in range(low, stop, len(part))]
        span = self._held({row: {start: at(start) for start in starts}})
        return combined([assemble(self._code, span, [(row, at + tap) for row, at in places]) for tap in kernel.taps])

    def _held(self, vectors: dict[Any, dict[int, Vector]]) -> Rows:
        """Rows whose elements are in vectors already, each vector under the position where it starts."""

        def fetch(row: Any, start: int, length: int) -> Vector:
            first, vector = next((at, v) for at, v in vectors[row].items() if at <= start <= at + v.length - length)
            return self._code.shuffle(vector, None, range(start - first, start - first + length))

        spans = {row: range(min(held), max(held) + held[max(held)].length) for row, held in vectors.items()}
        return Rows(functools.cache(fetch), spans, self._dest.dtype.itemsize, in_registers=True)
