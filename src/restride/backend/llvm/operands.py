"""Where a kernel's operands lie, and how one tile's elements of each are loaded as vectors."""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from restride._support.dtypes import DType
from restride.backend.llvm import records
from restride.backend.llvm.arithmetic import element_type
from restride.backend.llvm.ir import Function, Operand, Vector
from restride.backend.llvm.shuffles import LANE_BYTES, Place, Rows, assemble, floor_power_of_two, transpose
from restride.backend.llvm.target import LINE
from restride.backend.llvm.tiles import Kernel

Index: TypeAlias = tuple[int, ...]
"""A place in a tile."""
Bases: TypeAlias = dict[int, str]
"""The pointer of each operand that is a base."""

_WORD = 4  # bytes


class Frame:
    """What a kernel reads from its call, once. Only bases have pointers, and other operands lie at fixed distances."""

    def __init__(self, code: Function, kernel: Kernel, call: records.CallReader) -> None:
        self.code, self.kernel = code, kernel
        field, tile_stride = functools.cache(call.operand_field), functools.cache(call.tile_stride)
        self.strides: list[list[Operand]] = [
            [tile_stride(base, loop) if stride is None else stride for loop, stride in enumerate(strides)]
            for base, strides in zip(kernel.bases, kernel.strides)
        ]
        self._distances = [
            0 if base == operand else code.op("sub", field(operand, records.OFFSET), field(base, records.OFFSET))
            for operand, base in enumerate(kernel.bases)
        ]
        self._ahead = [code.op("add", at, field(operand, records.AHEAD)) for operand, at in enumerate(self._distances)]
        positions = itertools.count()
        self._lookup_steps = [[call.lookup_step(next(positions)) for _ in tables] for tables in kernel.lookups]
        self.streams = code.test("ne", call.field(records.STREAMS), 0)

    def moved(self, bases: Bases, loop: int, count: Operand) -> Bases:
        """The pointers, `count` indices further along one of the tile's loops."""
        distance = functools.cache(lambda stride: stride and self.code.op("mul", count, stride))
        return {base: self.code.offset(at, distance(self.strides[base][loop])) for base, at in bases.items()}

    def pointer(self, bases: Bases, operand: int, *, ahead: bool = False) -> str:
        """The address of an operand's first element, or that from which it prefetches."""
        code, lookups = self.code, self.kernel.lookups
        pointer = code.offset(bases[self.kernel.bases[operand]], (self._ahead if ahead else self._distances)[operand])
        for table, step in zip(lookups[operand], self._lookup_steps[operand]) if operand < len(lookups) else ():
            pointer = code.offset(pointer, code.op("mul", code.word(self.pointer(bases, len(lookups) + table)), step))
        return pointer


class Elements:
    """One operand within one tile. Loops with a run-time stride pick a row, and the others a position in it.

    Its neighbours read up to `beyond` elements further, through the same loads.
    """

    def __init__(
        self, frame: Frame, operand: int, pointer: str, dtype: DType, indices: list[Index], beyond: int = 0
    ) -> None:
        self._code, self._kernel, self._pointer, self.dtype = frame.code, frame.kernel, pointer, dtype
        self._strides, self.known = frame.strides[operand], frame.kernel.strides[operand]
        self.places = {index: self._place(index) for index in indices}
        positions: dict[Index, list[int]] = {}
        for row, position in self.places.values():
            positions.setdefault(row, []).append(position)
        self.spans = {row: range(min(found), max(found) + beyond + 1) for row, found in positions.items()}
        self._transposes = frame.kernel.transposes or beyond > 0
        self.load = functools.cache(self._load)
        self._row_pointer = functools.cache(self._step_to_row)
        self._columns = functools.cache(self._transposed)
        self._channels, self._has_neighbours = functools.cache(self._pick_channels), beyond > 0

    def _place(self, index: Index) -> Place:
        row = tuple([0 if stride is not None else at for at, stride in zip(index, self.known)])
        return row, sum([at * stride for at, stride in zip(index, self.known) if stride]) // self.dtype.itemsize

    def _step_to_row(self, origin: str, row: Index) -> str:
        """Each row is a step from the one before, which keeps few addresses in registers."""
        loop = next((loop for loop, at in enumerate(row) if at), None)
        if loop is None:
            return origin
        before = self._row_pointer(origin, (*row[:loop], row[loop] - 1, *row[loop + 1 :]))
        return self._code.offset(before, self._strides[loop])

    def address(self, row: Index, position: int, origin: str | None = None) -> str:
        return self._code.offset(self._row_pointer(origin or self._pointer, row), position * self.dtype.itemsize)

    def prefetch(self, origin: str) -> None:
        """The tile's lines as seen from `origin`, but for a first one that the tile before ends in."""
        for row, span in self.spans.items():
            for position in reversed(span[:: -LINE // self.dtype.itemsize]):
                self._code.prefetch(self.address(row, position, origin))

    def prefetch_first(self, origin: str) -> None:
        for row, span in self.spans.items():
            self._code.prefetch(self.address(row, span[0], origin))

    def _load(self, row: Index, start: int, length: int) -> Vector:
        vector = Vector("", length, element_type(self.dtype))
        return vector._replace(name=self._code.let(f"load {vector.type}, ptr {self.address(row, start)}, align 1"))

    def gather(self, indices: Sequence[Index], shift: int = 0) -> Vector:
        """The elements `shift` after `indices`. One from each of many rows is a column of a transposed square."""
        square = LANE_BYTES // self.dtype.itemsize
        places = [(row, position + shift) for row, position in map(self.places.__getitem__, indices)]
        rows, positions = zip(*places)
        span = self.spans[rows[0]]
        is_column = len(set(rows)) == len(rows) and len(set(positions)) == 1 and len(span) > 1
        if not (self._transposes and is_column) or len(rows) % square:
            return assemble(self._code, Rows(self.load, self.spans, self.dtype.itemsize), places)
        length = min(len(rows), self._kernel.vector_bytes // self.dtype.itemsize)
        width = min(square, floor_power_of_two(len(span)))
        start = min(positions[0] - (positions[0] - span.start) % width, span.stop - width)
        squares = [self._columns(rows[at : at + length], start, width) for at in range(0, len(rows), length)]
        return self._code.concatenate([columns[positions[0] - start] for columns in squares])

    def pick(self, indices: Sequence[Index], distances: Vector, shift: int = 0) -> Vector:
        """The elements that lie `shift` elements and then some bytes from `indices`.

        Gather instructions are no faster than this on any processor, and on some they are several times slower.
        """
        places = [(row, position + shift) for row, position in map(self.places.__getitem__, indices)]
        if len(set(places)) > 1 or self.known[0] != 0:
            return self._picked(distances, [places], element_type(self.dtype))[0]
        return self._channels(distances)[places[0]]

    def _pick_channels(self, distances: Vector) -> dict[Place, Vector]:
        """All that the tile has at these distances, such as a pixel's channels. Each distance is read once."""
        (row, span), *other_rows = self.spans.items()
        if not other_rows and self._kernel.picks_words and self.dtype.itemsize == 1 and 1 < len(span) <= _WORD:
            words, code = self._words(distances, (row, span.start), len(span)), self._code
            moved = [code.let(f"lshr {words}, splat (i32 {8 * byte})") for byte in range(len(span))]
            parts = [code.let(f"trunc {words.type} {each} to <{words.length} x i8>") for each in moved]
            return {(row, position): Vector(part, words.length, "i8") for position, part in zip(span, parts)}
        places = [(row, position) for row, span in self.spans.items() for position in span]
        places = places if self._has_neighbours else [*dict.fromkeys(self.places.values())]
        columns = [[place] * distances.length for place in places]
        return dict(zip(places, self._picked(distances, columns, element_type(self.dtype))))

    def _words(self, distances: Vector, first: Place, count: int) -> Vector:
        """Words whose low `count` bytes begin at these distances. The spare bytes lie within the operand too."""
        code, spare, kind = self._code, _WORD - count, distances.type
        if not spare:
            return self._picked(distances, [[first] * distances.length], "i32")[0]
        is_far = f"<{distances.length} x i1> {code.let(f'icmp sge {distances}, splat (i32 {spare})')}"
        back = code.let(f"select {is_far}, {kind} splat (i32 {spare}), {kind} zeroinitializer")
        earlier = distances._replace(name=code.let(f"sub {distances}, {back}"))
        (words,) = self._picked(earlier, [[first] * distances.length], "i32")
        return words._replace(name=code.let(f"lshr {words}, {code.let(f'shl {kind} {back}, splat (i32 3)')}"))

    def _picked(self, distances: Vector, columns: Sequence[Sequence[Place]], element: str) -> list[Vector]:
        """A vector for each column. Loading the distances back from the stack is cheaper than extracting them."""
        code, kind, address = self._code, distances.element, functools.cache(self.address)
        slot = code.allocate(distances.type, LINE)
        code.do(f"store volatile {distances}, ptr {slot}")
        results = [Vector("poison", distances.length, element)] * len(columns)
        for lane, places in enumerate(zip(*columns)):
            distance = code.let(
                f"load volatile {kind}, ptr {code.let(f'getelementptr {kind}, ptr {slot}, i64 {lane}')}"
            )
            for at, (place, result) in enumerate(zip(places, results)):
                pointer = code.let(f"getelementptr i8, ptr {address(*place)}, {kind} {distance}")
                value = code.let(f"load {element}, ptr {pointer}, align 1")
                results[at] = result._replace(name=code.let(f"insertelement {result}, {element} {value}, i32 {lane}"))
        return results

    def _transposed(self, rows: tuple[Index, ...], start: int, width: int) -> list[Vector]:
        """Up to a lane's worth of columns from `start`, each as a vector over `rows`."""
        code, square = self._code, LANE_BYTES // self.dtype.itemsize
        loaded = [code.widened(self.load(row, start, width), square) for row in rows]
        return transpose(code, [code.concatenate(loaded[first::square]) for first in range(square)])
