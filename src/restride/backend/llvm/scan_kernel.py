"""The kernel of a scan stage. A vector of totals holds several lanes, so each lane takes its terms in order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from restride.backend.llvm import records
from restride.backend.llvm.arithmetic import compute, element_type, literal
from restride.backend.llvm.ir import Function, Variable, Vector, module
from restride.backend.llvm.operands import Bases, Elements, Frame, Index
from restride.backend.llvm.shuffles import LANE_BYTES, transpose
from restride.backend.llvm.tiles import Kernel
from restride.plan.model import LEAVES

_TOTALS_BYTES = 8 << 10  # of a row of totals, which stays in the first-level cache
_MOST_STREAMS = 16  # an operand with more rows in a tile is not prefetched

Values: TypeAlias = dict[int, Vector]
"""Those of some steps, at the same indices of a tile."""
Totals: TypeAlias = dict[Index, list[Variable]]
"""For each channel, where each part of its totals is held."""


def scan_source(kernel: Kernel) -> str:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, len(kernel.strides), len(kernel.extents), sum(map(len, kernel.lookups)))
    scan = _Scan(Frame(code, kernel, call), call)
    extents = call.field(records.INNER_EXTENT), call.field(records.OUTER_EXTENT)
    with call.outer_loops(sorted(set(kernel.bases)), staged=0) as origins:
        (scan.row_by_row if kernel.scan[0] else scan.rows_together)(origins, *extents)
    return module(code)


class _Scan:
    """The two walks, and the expression in three parts: the terms, the recurrence, and what is made of the totals."""

    def __init__(self, frame: Frame, call: records.CallReader) -> None:
        self.frame, self.code, self.kernel = frame, frame.code, frame.kernel
        expression, self.total_reads = self.kernel.expression, self.kernel.scan[1:]
        ends, parts = expression[-1].args, len(self.total_reads)
        self.after, self.results = ends[:parts], ends[parts:]
        reads = {step.args[0]: at for at, step in enumerate(expression) if step.op == "read"}
        self.before = [reads[read] for read in self.total_reads]
        self.dtype = expression[self.before[0]].dtype
        recurrence = set(self.before)
        for at in self.steps_for(self.after, ()):
            if not recurrence.isdisjoint(self._operands(at)):
                recurrence.add(at)
        fed = {arg for at in recurrence for arg in self._operands(at)} - recurrence
        self.terms = sorted(at for at in fed if expression[at].op != "literal")
        used = {arg for at in self.steps_for(self.results, recurrence) for arg in self._operands(at)}
        self.carried = sorted(recurrence & {*used, *self.results})
        self._leaves_totals = self.code.test("ne", call.operand_field(self.total_reads[0] + 1, records.AHEAD), 0)

    def _operands(self, at: int) -> tuple[int, ...]:
        op, _, args = self.kernel.expression[at]
        return () if op in (*LEAVES, "literal") else args

    def steps_for(self, wanted: Iterable[int], known: Iterable[int]) -> list[int]:
        """Those that must be computed, in order."""
        needed, known = set(wanted), set(known)
        for at in reversed(range(len(self.kernel.expression))):
            if at in needed and at not in known:
                needed.update(self._operands(at))
        return sorted(needed - known)

    def row_by_row(self, origins: Bases, lanes: str, length: str) -> None:
        """The inner loop goes over lanes, a stretch at a time, and their totals wait in the thread's scratch."""
        code, frame, width = self.code, self.frame, self.kernel.extents[0]
        kind, part_bytes = f"<{width} x {element_type(self.dtype)}>", width * self.dtype.itemsize
        lane_bytes = self.dtype.itemsize * len(self.before)
        column: list[Index] = [(lane, 0) for lane in range(width)]
        last = code.op("sub", lanes, width)
        with code.loop(0, lanes, _TOTALS_BYTES // lane_bytes, never_empty=True) as first:
            count = code.op("smin", code.op("sub", lanes, first), _TOTALS_BYTES // lane_bytes)

            @contextmanager
            def each_tile(row: Bases) -> Iterator[tuple[_Tile, Totals]]:
                # A last tile that is moved back has totals of its own, so it only writes the same values again.
                with code.loop(0, count, width, never_empty=True) as done:
                    bases = frame.moved(row, 0, code.op("smin", code.op("add", first, done), last))
                    slot = code.offset("%scratch", code.op("mul", done, lane_bytes))
                    slots = [code.offset(slot, part * part_bytes) for part in range(len(self.before))]
                    yield _Tile(self, bases, [column]), {(): [Variable(code, each, kind) for each in slots]}

            with each_tile(origins) as (tile, totals):
                tile.load(totals)
            with (
                code.loop(0, length, never_empty=True) as index,
                each_tile(frame.moved(origins, 1, index)) as (tile, totals),
            ):
                tile.prefetch()
                tile.advance_columns(totals)
            with code.when(self._leaves_totals), each_tile(origins) as (tile, totals):
                tile.leave(totals)

    def rows_together(self, origins: Bases, length: str, rows: str) -> None:
        """The inner loop is the scanned one, and the totals of a few rows stay in registers."""
        code, frame, (step, height, *channels) = self.code, self.frame, self.kernel.extents
        kind, pixel = f"<{height} x {element_type(self.dtype)}>", list(itertools.product(*map(range, channels)))

        def tile(bases: Bases, count: int) -> _Tile:
            columns = [[(at, row, *channel) for row in range(height)] for at in range(count) for channel in pixel]
            return _Tile(self, bases, columns)

        totals = {channel: [code.variable("poison", kind) for _ in self.before] for channel in pixel}
        whole, last = code.op("and", length, -step) if step > 1 else 0, code.op("sub", rows, height)
        with code.loop(0, rows, height, never_empty=True) as row:
            starts = frame.moved(origins, 1, code.op("smin", row, last))
            tile(starts, 1).load(totals)
            if step > 1:
                with code.loop(0, whole, step, never_empty=True) as index:
                    block = tile(frame.moved(starts, 0, index), step)
                    block.prefetch()
                    block.advance_rows(totals)
            with code.loop(whole, length) as index:
                tile(frame.moved(starts, 0, index), 1).advance_columns(totals)
            with code.when(self._leaves_totals):
                tile(starts, 1).leave(totals)


class _Tile:
    """Each of `columns` has one index of the scanned loop in several lanes. They are in the order of the terms."""

    def __init__(self, scan: _Scan, bases: Bases, columns: list[list[Index]]) -> None:
        self._scan, self._code, self._bases, self._columns = scan, scan.code, bases, columns
        self._expression, self._indices = scan.kernel.expression, [index for column in columns for index in column]
        self._dtypes = {step.args[0] + 1: step.dtype for step in self._expression if step.op in LEAVES}
        self._dtypes[0] = self._expression[-1].dtype
        self._pointers = {operand: scan.frame.pointer(bases, operand) for operand in self._dtypes}
        self._operands = {operand: self._elements(operand, at) for operand, at in self._pointers.items()}

    def _elements(self, operand: int, pointer: str) -> Elements:
        return Elements(self._scan.frame, operand, pointer, self._dtypes[operand], self._indices)

    def _ahead(self, operand: int) -> str:
        return self._scan.frame.pointer(self._bases, operand, ahead=True)

    def load(self, totals: Totals) -> None:
        for column in self._columns:
            for read, total in zip(self._scan.total_reads, totals[column[0][2:]]):
                total.set(self._operands[read + 1].gather(column).name)

    def leave(self, totals: Totals) -> None:
        for column in self._columns:
            for read, total in zip(self._scan.total_reads, totals[column[0][2:]]):
                self._store(self._elements(read + 1, self._ahead(read + 1)), column, self._held(total))

    def prefetch(self) -> None:
        kernel = self._scan.kernel
        loaded = [step.args[0] + 1 for step in self._expression if step.op == "read"]
        for operand in [0, *loaded]:
            elements, moves = self._operands[operand], kernel.strides[operand][0] != 0
            if moves and operand - 1 not in self._scan.total_reads and len(elements.spans) <= _MOST_STREAMS:
                elements.prefetch(self._ahead(operand))

    def advance_columns(self, totals: Totals) -> None:
        for column in self._columns:
            self._write(column, self._advanced(column, {}, totals))

    def advance_rows(self, totals: Totals) -> None:
        """Terms and results are computed along the rows, as they lie in memory. Only the recurrence is transposed."""
        scan, places, length = self._scan, self._operands[0].places, self._scan.kernel.extents[0]
        in_memory = sorted(self._columns, key=lambda column: places[column[0]][1])
        blocks = [in_memory[start : start + length] for start in range(0, len(in_memory), length)]
        by_column: dict[Index, Values] = {column[0]: {} for column in self._columns}
        by_row = [[self._evaluated(scan.terms, row, {}) for row in zip(*block)] for block in blocks]
        for block, rows in zip(blocks, by_row):
            self._transpose(scan.terms, rows, [by_column[column[0]] for column in block])
        for column in self._columns:
            self._advanced(column, by_column[column[0]], totals)
        for block, rows in zip(blocks, by_row):
            self._transpose(scan.carried, [by_column[column[0]] for column in block], rows)
            for row, values in zip(zip(*block), rows):
                self._write(row, values)

    def _held(self, total: Variable) -> Vector:
        return Vector(total.get(), len(self._columns[0]), element_type(self._scan.dtype))

    def _advanced(self, column: Sequence[Index], values: Values, totals: Totals) -> Values:
        scan, held = self._scan, totals[column[0][2:]]
        values.update(zip(scan.before, map(self._held, held)))
        self._evaluated(scan.after, column, values)
        for total, at in zip(held, scan.after):
            total.set(values[at].name)
        return values

    def _evaluated(self, wanted: Sequence[int], indices: Sequence[Index], values: Values) -> Values:
        code, expression = self._code, self._expression
        for at in self._scan.steps_for(wanted, values):
            op, dtype, args = step = expression[at]
            if op == "read":
                values[at] = self._operands[args[0] + 1].gather(indices)
            elif op == "literal":
                values[at] = literal(code, step, len(indices))
            elif op == "gather":
                values[at] = self._operands[expression[args[0]].args[0] + 1].pick(indices, values[args[1]])
            elif op != "address":
                values[at] = compute(code, op, dtype, expression[args[-1]].dtype, [values[arg] for arg in args])
        return values

    def _transpose(self, steps: Sequence[int], given: Sequence[Values], found: Sequence[Values]) -> None:
        code, length = self._code, len(found)
        for at in steps:
            vectors, square = [values[at] for values in given], LANE_BYTES // self._expression[at].dtype.itemsize
            crossed: list[Vector] = []
            if len(vectors) % square or length % square:
                whole = code.concatenate(vectors)
                crossed = [code.shuffle(whole, None, range(start, whole.length, length)) for start in range(length)]
            for start in range(len(crossed), length, square):
                parts = [code.shuffle(vector, None, range(start, start + square)) for vector in vectors]
                crossed += transpose(code, [code.concatenate(parts[first::square]) for first in range(square)])
            for values, vector in zip(found, crossed):
                values[at] = vector

    def _write(self, indices: Sequence[Index], values: Values) -> None:
        results = self._scan.results
        self._evaluated(results, indices, values)
        for part, at in enumerate(results):
            pointer = self._code.offset(self._pointers[0], part * self._dtypes[0].itemsize)
            self._store(self._elements(0, pointer) if part else self._operands[0], indices, values[at])

    def _store(self, elements: Elements, indices: Sequence[Index], vector: Vector) -> None:
        code, places = self._code, [elements.places[index] for index in indices]
        row, first = places[0]
        is_one_run = places == [(row, first + lane) for lane in range(len(places))]
        for lane, place in enumerate(places[:1] if is_one_run else places):
            stored = vector if is_one_run else code.shuffle(vector, None, [lane])
            code.do(f"store {stored}, ptr {elements.address(*place)}, align 1")
