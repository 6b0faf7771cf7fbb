"""The one generic kernel: load a tile's source runs, shuffle them into the destination's order, compute, store."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._support.reductions import COMBINERS, identity_of
from restride.backend.llvm import records
from restride.backend.llvm.arithmetic import compute, literal
from restride.backend.llvm.ir import Function, Vector, module
from restride.backend.llvm.operands import Bases, Elements, Frame, Index
from restride.backend.llvm.shuffles import Rows, assemble, floor_power_of_two
from restride.backend.llvm.target import LINE
from restride.backend.llvm.tiles import Kernel
from restride.plan.model import LEAVES, Step

_MOST_STREAMS = 64  # a read with more rows in a tile is not prefetched
_FEW_STREAMS = 8  # up to so many in all, the first line of each row is prefetched too


class _Row(NamedTuple):
    """A row of tiles: its first pointers, and the place in the code just before its loop."""

    starts: Bases
    before: list[str]


def kernel_source(kernel: Kernel) -> str:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, len(kernel.strides), len(kernel.extents), sum(map(len, kernel.lookups)))
    frame = Frame(code, kernel, call)
    along, across = (1, 0) if kernel.transposes else (0, 1)
    row_extent, row_count = (call.field(records.INNER_EXTENT + loop) for loop in (along, across))
    height = kernel.extents[across]
    with call.outer_loops(sorted(set(kernel.bases)), staged=0) as origins:
        cursors = {base: code.variable(origin, "ptr") for base, origin in origins.items()}
        with code.loop(0, row_count, height, never_empty=True) as done:
            starts = {base: cursor.get() for base, cursor in cursors.items()}
            (_reduce_row if kernel.reduce else _write_row)(frame, _Row(starts, code.bookmark()), along, row_extent)
            left = code.op("sub", code.op("sub", row_count, height), done)
            step = 1 if height == 1 else code.op("smin", height, left)
            for base, pointer in frame.moved(starts, across, step).items():
                cursors[base].set(pointer)
    return module(code)


def _write_row(frame: Frame, row: _Row, along: int, extent: str) -> None:
    code, kernel, length = frame.code, frame.kernel, frame.kernel.extents[along]
    whole, last = code.op("and", extent, -length) if kernel.exact else extent, code.op("sub", extent, length)
    with code.loop(0, whole, length, never_empty=not kernel.exact) as index:
        index = index if kernel.exact or length == 1 else code.op("smin", index, last)
        index = code.op("sub", last, index) if kernel.backward else index
        _TileBody(frame, row, frame.moved(row.starts, along, index), kernel.extents).write()
    if kernel.exact:
        with code.loop(whole, extent) as index:
            _TileBody(frame, row, frame.moved(row.starts, along, index), (1, *kernel.extents[1:])).write()


def _reduce_row(frame: Frame, row: _Row, along: int, extent: str) -> None:
    """Combine a run of terms into one total, in the order that `ReduceStage` describes."""
    code, kernel, count = frame.code, frame.kernel, frame.kernel.extents[along]
    assert kernel.reduce is not None
    op, last = COMBINERS[kernel.reduce], kernel.expression[-1]
    dtype, parts = last.dtype, len(last.args) if last.op == "interleave" else 1
    start = literal(
        code, Step("literal", dtype, (int(identity_of(kernel.reduce, dtype).view(f"u{dtype.itemsize}")),)), count
    )
    accumulators = [code.variable(start.name, start.type) for _ in range(parts)]

    def combined(a: Vector, b: Vector) -> Vector:
        return compute(code, op, dtype, dtype, (a, b))

    def add_group(index: str, mask: str | None = None) -> None:
        terms = _TileBody(frame, row, frame.moved(row.starts, along, index), kernel.extents).terms()
        for accumulator, term in zip(accumulators, terms):
            before = start._replace(name=accumulator.get())
            after = combined(before, term)
            accumulator.set(code.let(f"select <{count} x i1> {mask}, {after}, {before}") if mask else after.name)

    with code.loop(0, code.op("and", extent, -count), count, never_empty=True) as index:
        add_group(index)
    left = code.op("and", extent, count - 1)
    with code.when(code.test("ne", left, 0)):  # the last group is moved back, and its first terms are already in
        single = code.let(f"insertelement <1 x i8> poison, i8 {code.let(f'trunc i64 {left} to i8')}, i32 0")
        lefts = code.shuffle(Vector(single, 1, "i8"), None, [0] * count)
        from_end = ", ".join(f"i8 {count - 1 - lane}" for lane in range(count))
        add_group(code.op("sub", extent, count), code.let(f"icmp ugt {lefts}, <{from_end}>"))
    for part, accumulator in enumerate(accumulators):
        held = start._replace(name=accumulator.get())
        while half := held.length // 2:
            held = combined(code.shuffle(held, None, range(half)), code.shuffle(held, None, range(half, 2 * half)))
        address = code.offset(frame.pointer(row.starts, 0), part * dtype.itemsize)
        total = held._replace(name=code.let(f"load {held.type}, ptr {address}, align 1"))
        code.do(f"store {combined(total, held)}, ptr {address}, align 1")


class _TileBody:
    def __init__(self, frame: Frame, row: _Row, bases: Bases, extents: Index) -> None:
        self._frame, self._code, self._kernel, self._row, self._bases = frame, frame.code, frame.kernel, row, bases
        self._indices = indices = list(itertools.product(*map(range, extents)))
        kernel = frame.kernel
        self._dest = Elements(frame, 0, frame.pointer(bases, 0), kernel.expression[-1].dtype, indices)
        self._reads: dict[int, Elements] = {}
        self._invariant: set[int] = set()  # reads that are the same all along the row, and loaded before it
        self._neighbours = kernel.neighbours or [(read, 0) for read in range(len(kernel.lookups) - 1)]
        self._addressed: dict[int, Elements] = {}
        self._known: dict[object, Vector] = {}  # values that the channels of a gather have in common
        # For each further destination: addresses, their vectors, and the size of an element.
        self._stores: defaultdict[int, list[tuple[str, Vector, int]]] = defaultdict(list)
        for op, dtype, (read,) in [step for step in kernel.expression if step.op in LEAVES]:
            if self._neighbours[read][0] != read:
                continue
            beyond = max([distance for first, distance in kernel.neighbours if first == read], default=0)
            if op == "address":
                self._addressed[read] = Elements(
                    frame, read + 1, frame.pointer(bases, read + 1), dtype, indices, beyond
                )
                continue
            if kernel.strides[read + 1][kernel.transposes] == 0 and not kernel.lookups[read + 1]:
                self._invariant.add(read)
                with self._code.at(row.before):
                    pointer = frame.pointer(row.starts, read + 1)
            else:
                pointer = frame.pointer(bases, read + 1)
            self._reads[read] = Elements(frame, read + 1, pointer, dtype, indices, beyond)
        self._width = kernel.vector_bytes // min(each.dtype.itemsize for each in (self._dest, *self._reads.values()))

    def terms(self) -> list[Vector]:
        """The value of each lane of the expression, over the whole tile."""
        self._prefetch()
        return self._evaluate(functools.partial(self._read, indices=self._indices), self._indices)

    def write(self) -> None:
        code, dest = self._code, self._dest
        if len(self._indices) > 1:
            self._prefetch()
        runs: dict[Index, list[Index]] = {}
        for index in sorted(self._indices, key=dest.places.__getitem__):
            runs.setdefault(dest.places[index][0], []).append(index)
        size = dest.dtype.itemsize
        stores = [(dest.address(row, at), vector, size) for row, run in runs.items() for at, vector in self._run(run)]
        stores += itertools.chain.from_iterable(self._stores.values())
        done = code.new_label()
        if self._kernel.run_bytes % LINE == 0 and not self._kernel.exact:
            with code.when(self._frame.streams):
                for address, vector, itemsize in stores:
                    align = min(vector.length * itemsize, LINE)
                    code.do(f"store {vector}, ptr {address}, align {align}, !nontemporal !0")
                code.jump(done)
        for address, vector, _ in stores:
            code.do(f"store {vector}, ptr {address}, align 1")
        code.enter(done)

    def _prefetch(self) -> None:
        moving = [(read + 1, elements) for read, elements in self._reads.items() if read not in self._invariant]
        if self._kernel.prefetched is not None:
            moving = [each for each in moving if each[0] - 1 in self._kernel.prefetched]
        for operand, elements in moving[-1:] if self._kernel.spread else moving:  # spread reads overlap; the last leads
            if len(elements.spans) <= _MOST_STREAMS:
                elements.prefetch(self._frame.pointer(self._bases, operand, ahead=True))
            if len(moving) * len(elements.spans) <= _FEW_STREAMS:
                with self._code.at(self._row.before):  # an unaligned row begins in a line that no tile ends in
                    elements.prefetch_first(self._frame.pointer(self._row.starts, operand, ahead=True))

    def _run(self, run: list[Index]) -> list[tuple[int, Vector]]:
        """The vectors of one contiguous run of the destination, each after its position in the run."""
        stores, start = [], 0
        while start < len(run):
            part = run[start : start + min(self._width, floor_power_of_two(len(run) - start))]
            if self._kernel.spread and len(part) > 1:
                lanes = [self._spread(part)]
            else:
                lanes = self._evaluate(functools.partial(self._read, indices=part), part)
            if len(lanes) == 1:
                stores.append((start, lanes[0]))
            else:
                rows = self._held({(lane,): {0: vector} for lane, vector in enumerate(lanes)})
                places = [((lane,), position) for position in range(len(part)) for lane in range(len(lanes))]
                for first in range(0, len(places), len(part)):
                    vector = assemble(self._code, rows, places[first : first + len(part)])
                    stores.append((start * len(lanes) + first, vector))
            start += len(part)
        return stores

    def _evaluate(self, read: Callable[[int], Vector], part: Sequence[Index]) -> list[Vector]:
        """The value of each lane of the expression."""
        values: list[Vector] = []
        expression = self._kernel.expression
        for position, step in enumerate(expression):
            op, args = step.op, step.args
            key = self._key(position, values, part) if self._addressed else None
            if key in self._known:
                values.append(self._known[key])
            elif op == "read":
                values.append(read(args[0]))
            elif op == "literal":
                values.append(literal(self._code, step, len(part)))
            elif op == "interleave":
                return [values[arg] for arg in args]
            elif op == "address":
                values.append(Vector("poison", len(part), "ptr"))
            elif op in ("gather", "store"):
                (position, shift), value = self._neighbours[expression[args[0]].args[0]], values[args[1]]
                elements = self._addressed[position]
                if op == "store":
                    address = elements.address(*elements.places[part[0]])
                    self._stores[position].append((address, value, step.dtype.itemsize))
                values.append(value if op == "store" else elements.pick(part, value, shift))
            else:
                operands = [values[arg] for arg in args]
                values.append(compute(self._code, op, step.dtype, expression[args[-1]].dtype, operands))
            if key is not None:
                self._known[key] = values[-1]
        return values[-1:]

    def _key(self, position: int, values: Sequence[Vector], part: Sequence[Index]) -> object:
        """Equal wherever in the tile a step has the same value. None for one that is not worth keeping."""
        op, _, args = self._kernel.expression[position]
        if op == "read":
            return position, *map(self._reads[self._neighbours[args[0]][0]].places.__getitem__, part)
        if op in ("address", "gather", "store", "interleave"):
            return None
        return position, len(part), *[values[arg] for arg in args if op != "literal"]

    def _read(self, read: int, indices: Sequence[Index]) -> Vector:
        read, shift = self._neighbours[read]
        with self._code.at(self._row.before) if read in self._invariant else contextlib.nullcontext():
            return self._reads[read].gather(indices, shift)

    def _spread(self, part: Sequence[Index]) -> Vector:
        """Compute on every element between the ends of the reads, then pick those of the result."""
        skipping = next(elements for elements in self._reads.values() if elements.known[0])
        places = [skipping.places[index] for index in part]
        row, (low, high) = places[0][0], sorted((places[0][1], places[-1][1]))
        kernel, last = self._kernel, self._kernel.expression[-1]

        def combined(vectors: list[Vector]) -> Vector:
            return functools.reduce(lambda *pair: compute(self._code, last.op, last.dtype, last.dtype, pair), vectors)

        def at(start: int) -> Vector:
            def read(position: int) -> Vector:
                elements = self._reads[position]
                return elements.load(row, start, len(part)) if elements.known[0] else self._read(position, part)

            return combined([*map(read, kernel.leaders)]) if kernel.leaders else self._evaluate(read, part)[0]

        stop = high + kernel.taps[-1] + 1
        starts = [min(start, stop - len(part)) for start in range(low, stop, len(part))]
        span = self._held({row: {start: at(start) for start in starts}})
        return combined([assemble(self._code, span, [(row, at + tap) for row, at in places]) for tap in kernel.taps])

    def _held(self, vectors: dict[Index, dict[int, Vector]]) -> Rows:
        """Rows whose elements are in vectors already, each vector under the position where it starts."""

        def fetch(row: Index, start: int, length: int) -> Vector:
            first, vector = next((at, v) for at, v in vectors[row].items() if at <= start <= at + v.length - length)
            return self._code.shuffle(vector, None, range(start - first, start - first + length))

        spans = {row: range(min(held), max(held) + held[max(held)].length) for row, held in vectors.items()}
        return Rows(functools.cache(fetch), spans, self._dest.dtype.itemsize, in_registers=True)
