"""One kernel that resizes photos of any size, with the bits of PyTorch's filters for bytes. It needs no plan.

It works out its own weights, since a random size seldom comes again. Both passes sum rows, 32 bytes at a time, with
AVX2's products of 16-bit pairs. For the first, strips of 32 rows are transposed, and the sums are transposed back.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.layout import address_of
from restride.backend.llvm.ir import Function, Operand, Vector, module
from restride.backend.llvm.jit import Code
from restride.backend.llvm.target import host

LANES, _SIDE = 32, 16
RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_MOST_BITS, _WEIGHT_LIMIT = 22, 1 << 15
_BYTES, _SUMS = f"<{LANES} x i8>", "<8 x i32>"


class _Axis(NamedTuple):
    """`size` cells become `count`, of which `kept` are wanted from `start` on.

    A row of `table` has four bytes for its first cell, four for its number of taps, and two for each weight.
    """

    size: Any
    count: Any
    start: Any
    kept: Any
    pitch: Any
    table: Any


class _Call(NamedTuple):
    """Addresses, and strides in bytes. A pixel's `channels` lie side by side in the source.

    `across` holds a transposed strip, `summed` its sums, and `rows` all that the first pass gives. Sums lie `sum_step`
    apart for neighbouring pixels, and `sum_channel` for channels. Each row of the result has `runs` contiguous parts.
    """

    radius: Any
    planes: Any
    channels: Any
    source: Any
    source_plane: Any
    source_row: Any
    dest: Any
    dest_plane: Any
    dest_row: Any
    runs: Any
    run: Any
    first_sum: Any
    sum_step: Any
    sum_channel: Any
    across: Any
    summed: Any
    rows: Any
    row_pitch: Any
    reals: Any


@functools.cache
def load() -> Callable[[int], None] | None:
    """None on a processor without AVX2."""
    if "+avx2" not in host().features.split(","):
        return None
    code = Code(module(_weights(), _kernel()), ["kernel"])
    kernel: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses[0])
    kernel.code = code
    return kernel


def resize(source: Any, dest: Any, method: str, size: Sequence[int], corner: Sequence[int], is_mirrored: bool) -> bool:
    """Fill `dest` with the part of the resized `source` that begins at `corner`, or say that their layouts do not suit.

    That part `is_mirrored` if it is written from right to left. Both are arrays of bytes that share no memory, with
    the axes of channels, rows and columns.
    """
    (channels, height, width), (_, kept_rows, kept_columns) = source.shape, dest.shape
    (source_plane, source_row, step), (dest_plane, dest_row, dest_step) = source.strides, dest.strides
    planes, runs, run, sum_step, sum_channel = 1, channels, kept_columns, 1, kept_columns
    if step == 1 == dest_step:
        planes, channels, runs = channels, 1, 1
    elif step != channels or source_plane != 1 or (dest_step != 1 and (dest_step, dest_plane) != (channels, 1)):
        return False
    elif dest_step != 1:
        runs, run, sum_step, sum_channel = 1, kept_columns * channels, channels, 1
    if (kernel := load()) is None or height < LANES or run < LANES or width * channels < _SIDE:
        return False
    radius, row_pitch = RADII[method], (kept_columns * channels + 63) & -64
    row_taps, column_taps = 2 * radius * -(-height // size[0]) + 2, 2 * radius * -(-width // size[1]) + 2
    row_entry, column_entry = 8 + 2 * row_taps, 8 + 2 * column_taps
    # The last pair of taps may name the row after the last, with no weight.
    summed = (width + 1) * channels * LANES
    rows = summed + row_pitch * LANES
    reals = rows + (height + 1) * row_pitch
    down = reals + 4 * max(size[0] * row_entry, size[1] * column_entry)
    along = down + size[0] * row_entry
    scratch = np.empty(along + size[1] * column_entry + 64, np.uint8)
    at = (address_of(scratch) + 63) & -64
    words = [radius, planes, channels, address_of(source), source_plane, source_row, address_of(dest), dest_plane]
    words += dest_row, runs, run, *(((kept_columns - 1) * sum_step, -sum_step) if is_mirrored else (0, sum_step))
    words += sum_channel, at, at + summed, at + rows, row_pitch, at + reals
    words += height, size[0], corner[0], kept_rows, row_entry, at + down
    words += width, size[1], corner[1], kept_columns, column_entry, at + along
    call = array.array("q", words)
    kernel(call.buffer_info()[0])
    return True


def _fields(code: Function, words: str, kind: Any, pointers: Sequence[str]) -> Any:
    return kind(*[code.word(words, at, "ptr" if name in pointers else "i64") for at, name in enumerate(kind._fields)])


def _row_of(code: Function, axis: _Axis, index: Operand) -> str:
    return code.offset(axis.table, code.op("mul", index, axis.pitch))


def _span(code: Function, row: str) -> tuple[str, str]:
    first, taps = (code.let(f"zext i32 {code.let(f'load i32, ptr {code.offset(row, at)}')} to i64") for at in (0, 4))
    return first, taps


def _set_span(code: Function, row: str, first: str, taps: Operand) -> None:
    for at, value in ((0, first), (4, taps)):
        code.do(f"store i32 {code.let(f'trunc i64 {value} to i32')}, ptr {code.offset(row, at)}")


def _weights() -> Function:
    """Fills an axis's table, and notes how many fractional bits its weights have."""
    code = Function("weights", "ptr %axis, i64 %radius, ptr %reals, ptr %bits")
    axis = _fields(code, "%axis", _Axis, ["table"])
    with code.when(code.test("eq", "%radius", 0)):
        _picks(code, axis)
        code.set_word("%bits", 0, 1)
    with code.when(code.test("ne", "%radius", 0)):
        bits = _bits_for(code, _real_weights(code, axis))
        code.set_word("%bits", 0, bits)
        unit = code.let(f"sitofp i64 {code.op('shl', 1, bits)} to double")
        with code.loop(axis.start, code.op("add", axis.start, axis.kept)) as index:
            row, reals = _row_of(code, axis, index), _reals_of(code, axis, index)
            taps = _span(code, row)[1]
            with code.loop(0, taps) as tap:
                scaled = code.let(f"fmul double {code.word(reals, tap, 'double')}, {unit}")
                half = code.call("double", "llvm.copysign.f64", "double 0.5", f"double {scaled}")
                whole = code.let(f"fptosi double {code.let(f'fadd double {scaled}, {half}')} to i32")
                code.do(f"store i16 {code.let(f'trunc i32 {whole} to i16')}, ptr {_weight_at(code, row, tap)}")
            code.do(f"store i16 0, ptr {_weight_at(code, row, taps)}")
    code.do("ret void")
    return code


def _weight_at(code: Function, row: str, tap: Operand) -> str:
    return code.offset(row, code.op("add", code.op("mul", tap, 2), 8))


def _reals_of(code: Function, axis: _Axis, index: str) -> str:
    return code.offset("%reals", code.op("mul", index, code.op("mul", axis.pitch, 4)))


def _picks(code: Function, axis: _Axis) -> None:
    size, count = (code.let(f"sitofp i64 {extent} to float") for extent in (axis.size, axis.count))
    step = code.let(f"fdiv float {size}, {count}")
    with code.loop(axis.start, code.op("add", axis.start, axis.kept)) as index:
        position = code.let(f"fmul float {code.let(f'sitofp i64 {index} to float')}, {step}")
        cell = code.op("smin", code.let(f"fptosi float {position} to i64"), code.op("sub", axis.size, 1))
        row = _row_of(code, axis, index)
        _set_span(code, row, cell, 1)
        code.do(f"store i32 2, ptr {code.offset(row, 8)}")


def _real_weights(code: Function, axis: _Axis) -> str:
    """Those of every row, since the greatest of all, which this gives, decides the precision."""

    def real(name: str, a: object, b: object) -> str:
        return code.let(f"f{name} double {a}, {b}")

    def as_real(value: str) -> str:
        return code.let(f"sitofp i64 {value} to double")

    def chosen(condition: str, a: object, b: object) -> str:
        return code.let(f"select i1 {condition}, double {a}, double {b}")

    def greater(a: object, b: object) -> str:
        return chosen(real("cmp ogt", a, b), a, b)

    def filtered(x: str) -> str:
        near = real("add", real("mul", real("mul", real("sub", real("mul", 1.5, x), 2.5), x), x), 1.0)
        far = real("mul", real("sub", real("mul", real("add", real("mul", real("sub", x, 5.0), x), 8.0), x), 4.0), -0.5)
        cubic = chosen(real("cmp olt", x, 1.0), near, chosen(real("cmp olt", x, 2.0), far, 0.0))
        return chosen(code.test("eq", "%radius", 1), greater(real("sub", 1.0, x), 0.0), cubic)

    step, greatest = real("div", as_real(axis.size), as_real(axis.count)), code.variable("0.0", "double")
    stretch = greater(step, 1.0)
    reach, inverse = real("mul", stretch, as_real("%radius")), real("div", 1.0, stretch)
    with code.loop(0, axis.count) as index:
        centre, reals = real("mul", step, real("add", as_real(index), 0.5)), _reals_of(code, axis, index)
        low, high = (
            code.let(f"fptosi double {real('add', real(to, centre, reach), 0.5)} to i64") for to in ("sub", "add")
        )
        first, total = code.op("smax", low, 0), code.variable("0.0", "double")
        taps = code.op("sub", code.op("smin", high, axis.size), first)
        _set_span(code, _row_of(code, axis, index), first, taps)
        with code.loop(0, taps) as tap:
            distance = real("add", real("sub", as_real(code.op("add", first, tap)), centre), 0.5)
            weight = filtered(code.call("double", "llvm.fabs.f64", f"double {real('mul', distance, inverse)}"))
            code.set_word(reals, tap, weight, "double")
            total.set(real("add", total.get(), weight))
        with code.loop(0, taps) as tap:
            weight = real("div", code.word(reals, tap, "double"), total.get())
            code.set_word(reals, tap, weight, "double")
            greatest.set(greater(weight, greatest.get()))
    return greatest.get()


def _bits_for(code: Function, greatest: str) -> str:
    bits = code.variable(0)
    with code.forever() as found:
        unit = code.let(f"sitofp i64 {code.op('shl', 2, bits.get())} to double")
        rounded = code.let(f"fadd double {code.let(f'fmul double {greatest}, {unit}')}, 0.5")
        code.jump_if(code.let(f"fcmp oge double {rounded}, {float(_WEIGHT_LIMIT)}"), found)
        code.jump_if(code.test("eq", bits.get(), _MOST_BITS), found)
        bits.advance(1)
    return bits.get()


def _kernel() -> Function:
    code = Function("kernel", "ptr %call")
    call = _fields(code, "%call", _Call, ["source", "dest", "across", "summed", "rows", "reals"])
    axes, bits = [], []
    for number in range(2):
        words, noted = code.word_at("%call", len(_Call._fields) + number * len(_Axis._fields)), code.allocate("i64")
        code.do(f"call void @weights(ptr {words}, i64 {call.radius}, ptr {call.reals}, ptr {noted})")
        axes.append(_fields(code, words, _Axis, ["table"]))
        bits.append(code.let(f"trunc i64 {code.word(noted)} to i32"))
    (down, along), (top, bottom) = axes, _reach(code, axes[0])
    with code.loop(0, call.planes) as plane:
        with code.loop(top, bottom, LANES) as row:
            row = code.op("smin", row, code.op("sub", down.size, LANES))
            place = code.op("add", code.op("mul", plane, call.source_plane), code.op("mul", row, call.source_row))
            _turn_strip(code, call, along, code.offset(call.source, place))
            _sum_columns(code, call, along, bits[1])
            _turn_back(code, call, along, code.offset(call.rows, code.op("mul", row, call.row_pitch)))
        _sum_rows(code, call, down, bits[0], code.offset(call.dest, code.op("mul", plane, call.dest_plane)))
    code.do("ret void")
    return code


def _reach(code: Function, axis: _Axis) -> tuple[str, str]:
    """The first cell that the kept results read, and the one past the last."""
    last = code.op("sub", code.op("add", axis.start, axis.kept), 1)
    return _span(code, _row_of(code, axis, axis.start))[0], code.op("add", *_span(code, _row_of(code, axis, last)))


def _interleaved(code: Function, a: Vector, b: Vector) -> list[Vector]:
    """The bytes of the low halves of each 16, and then those of the high halves."""
    cells = [[lane + half + at for lane in (0, _SIDE) for at in range(8)] for half in (0, 8)]
    return [code.shuffle(a, b, [cell + other for cell in each for other in (0, LANES)]) for each in cells]


def _transposed(code: Function, rows: list[Vector]) -> list[Vector]:
    """Two squares of 16 bytes, side by side."""
    for _ in range(4):
        rows = [part for pair in zip(rows[:8], rows[8:]) for part in _interleaved(code, *pair)]
    return rows


def _loaded(code: Function, place: str, length: int = LANES) -> Vector:
    return Vector(code.let(f"load <{length} x i8>, ptr {place}, align 1"), length, "i8")


def _turn_strip(code: Function, call: _Call, along: _Axis, strip: str) -> None:
    left, right, width = (code.op("mul", cell, call.channels) for cell in (*_reach(code, along), along.size))
    with code.loop(left, right, _SIDE) as column:
        column = code.op("smin", column, code.op("sub", width, _SIDE))
        places = [code.offset(strip, column)]
        for _ in range(LANES - 1):
            places.append(code.offset(places[-1], call.source_row))
        halves = [_loaded(code, place, _SIDE) for place in places]
        rows = [code.concatenate(pair) for pair in zip(halves[:_SIDE], halves[_SIDE:])]
        first = code.offset(call.across, code.op("mul", column, LANES))
        for at, vector in enumerate(_transposed(code, rows)):
            code.do(f"store {vector}, ptr {code.offset(first, at * LANES)}, align 1")


def _sum_columns(code: Function, call: _Call, along: _Axis, bits: str) -> None:
    pitch, rounding = code.op("mul", call.channels, LANES), _rounding(code, bits)
    with code.loop(0, along.kept, never_empty=True) as column:
        row = _row_of(code, along, code.op("add", column, along.start))
        first, taps = _span(code, row)
        cells = code.offset(call.across, code.op("mul", first, pitch))
        place = code.op("add", call.first_sum, code.op("mul", column, call.sum_step))
        with code.loop(0, call.channels, never_empty=True) as channel:
            total = _sum(code, code.offset(cells, code.op("mul", channel, LANES)), pitch, row, taps, rounding)
            at = code.op("add", place, code.op("mul", channel, call.sum_channel))
            code.do(f"store {_BYTES} {total}, ptr {code.offset(call.summed, code.op('mul', at, LANES))}, align 1")


def _turn_back(code: Function, call: _Call, along: _Axis, strip: str) -> None:
    with code.loop(0, code.op("mul", along.kept, call.channels), _SIDE) as column:
        first = code.offset(call.summed, code.op("mul", column, LANES))
        rows = _transposed(code, [_loaded(code, code.offset(first, at * LANES)) for at in range(_SIDE)])
        upper = code.offset(strip, column)
        places = [upper, code.offset(upper, code.op("mul", call.row_pitch, _SIDE))]
        for vector in rows:
            for place, start in zip(places, (0, _SIDE)):
                code.do(f"store {code.shuffle(vector, None, range(start, start + _SIDE))}, ptr {place}, align 1")
            places = [code.offset(place, call.row_pitch) for place in places]


def _sum_rows(code: Function, call: _Call, down: _Axis, bits: str, plane: str) -> None:
    rounding = _rounding(code, bits)
    with code.loop(0, down.kept, never_empty=True) as index, code.loop(0, call.runs, never_empty=True) as run:
        row = _row_of(code, down, code.op("add", index, down.start))
        first, taps = _span(code, row)
        cells = code.offset(
            call.rows, code.op("add", code.op("mul", first, call.row_pitch), code.op("mul", run, call.run))
        )
        dest = code.offset(
            plane, code.op("add", code.op("mul", index, call.dest_row), code.op("mul", run, call.dest_plane))
        )
        with code.loop(0, call.run, LANES, never_empty=True) as column:
            column = code.op("smin", column, code.op("sub", call.run, LANES))
            total = _sum(code, code.offset(cells, column), call.row_pitch, row, taps, rounding)
            code.do(f"store {_BYTES} {total}, ptr {code.offset(dest, column)}, align 1")


def _splat(code: Function, value: str) -> str:
    first = Vector(code.let(f"insertelement <1 x i32> poison, i32 {value}, i32 0"), 1, "i32")
    return code.shuffle(first, None, [0] * 8).name


def _rounding(code: Function, bits: str) -> tuple[str, str]:
    """What a sum starts from, and its shift."""
    return _splat(code, code.let(f"lshr i32 {code.let(f'shl i32 1, {bits}')}, 1")), _splat(code, bits)


def _sum(code: Function, cells: str, pitch: str, row: str, taps: str, rounding: tuple[str, str]) -> str:
    """Of rows that lie `pitch` apart, two at a time. Packing undoes the order in which they were unpacked."""
    totals, place = [code.variable(rounding[0], _SUMS) for _ in range(4)], code.variable(cells, "ptr")
    words, zeros = "<16 x i16>", Vector("zeroinitializer", LANES, "i8")
    with code.loop(0, taps, 2, never_empty=True) as tap:
        pair = _splat(code, code.let(f"load i32, ptr {_weight_at(code, row, tap)}, align 2"))
        weights = f"{words} {code.let(f'bitcast {_SUMS} {pair} to {words}')}"
        pairs = _interleaved(code, _loaded(code, place.get()), _loaded(code, code.offset(place.get(), pitch)))
        for total, wide in zip(totals, [part for each in pairs for part in _interleaved(code, each, zeros)]):
            values = f"{words} {code.let(f'bitcast {wide} to {words}')}"
            total.set(
                code.let(f"add {_SUMS} {total.get()}, {code.call(_SUMS, 'llvm.x86.avx2.pmadd.wd', values, weights)}")
            )
        place.advance(code.op("mul", pitch, 2))
    shifted = [f"{_SUMS} {code.let(f'ashr {_SUMS} {total.get()}, {rounding[1]}')}" for total in totals]
    halves = [f"{words} {code.call(words, 'llvm.x86.avx2.packssdw', *shifted[at : at + 2])}" for at in (0, 2)]
    return code.call(_BYTES, "llvm.x86.avx2.packuswb", *halves)
