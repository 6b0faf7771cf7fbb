"""One kernel that collates parts of any shapes and dtype: it copies their rows, and fills the gaps between them.

A batch is a stack of *planes*, which span its last two padded axes. A block is a range of the batch's bytes.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import address_of, ceil_div
from restride.backend.llvm import pool, records
from restride.backend.llvm.ir import Function, Variable, module
from restride.backend.llvm.jit import Code
from restride.backend.llvm.table import run_one_task
from restride.backend.llvm.target import LINE, host
from restride.backend.llvm.tuning import tuning_for

# The call's words, after the two that every call begins with. `_FILL_BYTE` is -1 where the fill's bytes differ, and
# then gaps are copied from `_PATTERN`. The batch's extents follow, innermost first, and then a record for each part:
# its address, and its start and extent on each axis, innermost first. The innermost axis counts bytes.
_STREAMS, _BATCH, _BYTES, _BLOCK, _FILL_BYTE, _PATTERN, _PATTERN_BYTES, _MEMCPY, _MEMSET, _RANK, _EXTENTS = range(2, 13)

_DIRECT_BLOCK = 64 << 10
_PATTERN_ELEMENTS = 2048

_LIBC = [ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0 for name in ("memcpy", "memset")]


@functools.cache
def load() -> Code:
    pool.run_alone(True)
    return Code(module(_kernel()), ["kernel"])


def write_batch(
    batch: Array,
    addresses: Sequence[int],
    starts: Sequence[Sequence[int] | None],
    extents: Sequence[Sequence[int]],
    fill: Array,
    threads: int,
) -> None:
    """The batch is not empty, and it and the parts are in C order. Axes beyond those in `extents` have no padding."""
    tuning, count, rank = tuning_for(host()), len(addresses), len(extents)
    unit = math.prod(batch.shape[rank + 1 :]) * batch.itemsize
    shape: list[int] = []
    fields: list[Iterable[int]] = [addresses]
    for axis in reversed(range(rank)):
        shape.append(batch.shape[axis + 1] * unit)
        fields += map(unit.__mul__, starts[axis] or [0] * count), map(unit.__mul__, extents[axis])
        unit = 1
    while len(shape) < 2:
        shape.append(unit)
        fields += [0] * count, [unit] * count
        unit = 1

    # Streaming stores take whole lines from a block that is assembled in the thread's scratch.
    is_aligned = not address_of(batch) % LINE and not LINE % batch.itemsize
    streams = is_aligned and 3 * batch.nbytes // 2 >= tuning.streams_from
    block = tuning.staged_block // LINE * LINE if streams else ceil_div(_DIRECT_BLOCK, batch.itemsize) * batch.itemsize
    byte, *others = set(fill.tobytes())
    pattern = np.full(_PATTERN_ELEMENTS, fill, batch.dtype) if others else fill
    words: list[int] = [load().addresses[0], 0, streams, address_of(batch), batch.nbytes, block]
    words += -1 if others else byte, address_of(pattern), pattern.nbytes, *_LIBC, len(shape), *shape
    words += itertools.chain.from_iterable(zip(*fields))
    words[records.SIZE] = len(words)
    blocks = ceil_div(batch.nbytes, block)
    chunks = min(ceil_div(batch.nbytes, tuning.smallest_chunk), threads * tuning.chunks_per_thread, blocks)
    run_one_task(words, blocks, chunks, threads)


def _kernel() -> Function:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    block, row_bytes, rows = (code.word("%call", field) for field in (_BLOCK, _EXTENTS, _EXTENTS + 1))
    first = code.op("mul", code.word("%place", records.STARTS), block)
    stop = code.op("smin", code.op("add", first, block), code.word("%call", _BYTES))
    size, home = code.op("sub", stop, first), code.offset(code.word("%call", _BATCH, "ptr"), first)
    # The last block may end inside a line.
    streams = code.let(f"and i1 {code.test('ne', code.word('%call', _STREAMS), 0)}, {code.test('eq', size, block)}")
    target, written = code.let(f"select i1 {streams}, ptr %scratch, ptr {home}"), code.variable(0)

    plane_bytes = code.op("mul", row_bytes, rows)
    with code.loop(code.op("udiv", first, plane_bytes), _ceil_div(code, stop, plane_bytes)) as plane:
        record, source_plane, has_data = _locate(code, plane)
        with code.when(has_data):
            left, width, top, height = (code.word(record, field) for field in range(1, 5))
            origin = code.op("sub", code.op("mul", plane, plane_bytes), first)  # of the plane, from the block's start
            rows_before = code.op("udiv", code.op("smax", code.op("sub", 0, origin), 0), row_bytes)
            rows_end = _ceil_div(code, code.op("sub", size, origin), row_bytes)
            bottom = code.op("smin", code.op("add", top, height), rows_end)
            with code.loop(code.op("smax", top, rows_before), bottom) as row:
                begin = code.op("add", code.op("add", origin, left), code.op("mul", row, row_bytes))
                low, high = code.op("smax", begin, 0), code.op("smin", code.op("add", begin, width), size)
                with code.when(code.test("slt", low, high)):
                    _fill_up_to(code, target, written, low)
                    source_row = code.op("add", code.op("mul", source_plane, height), code.op("sub", row, top))
                    offset = code.op("add", code.op("mul", source_row, width), code.op("sub", low, begin))
                    source = code.offset(code.word(record, 0, "ptr"), offset)
                    _copy(code, code.offset(target, low), source, code.op("sub", high, low))
                    written.set(high)
    _fill_up_to(code, target, written, size)

    with code.when(streams), code.loop(0, size, LINE) as at:
        line = code.let(f"load <{LINE // 8} x i64>, ptr {code.offset(target, at)}, align {LINE}")
        code.do(f"store <{LINE // 8} x i64> {line}, ptr {code.offset(home, at)}, align {LINE}, !nontemporal !0")
    code.do("ret void")
    return code


def _locate(code: Function, plane: str) -> tuple[str, str, str]:
    """For a plane of the batch: its part's record, its number among that part's planes, and whether it is one."""
    rank, extents = code.word("%call", _RANK), code.word_at("%call", _EXTENTS)
    part = code.variable(plane)
    with code.loop(2, rank) as axis:
        part.set(code.op("udiv", part.get(), code.word(extents, axis)))
    record_size = code.op("add", code.op("mul", rank, 2), 1)
    record = code.word_at(code.word_at(extents, rank), code.op("mul", part.get(), record_size))
    rest, number, stride, outside = code.variable(plane), code.variable(0), code.variable(1), code.variable(0)
    with code.loop(2, rank) as axis:
        span, extent = code.word_at(record, code.op("mul", axis, 2)), code.word(extents, axis)
        index, own = code.op("sub", code.op("urem", rest.get(), extent), code.word(span, 1)), code.word(span, 2)
        outside.advance(code.select(code.test("ult", index, own), 0, 1))
        number.advance(code.op("mul", index, stride.get()))
        stride.set(code.op("mul", stride.get(), own))
        rest.set(code.op("udiv", rest.get(), extent))
    return record, number.get(), code.test("eq", outside.get(), 0)


def _fill_up_to(code: Function, target: str, written: Variable, stop: str) -> None:
    start, byte = written.get(), code.word("%call", _FILL_BYTE)
    with code.when(code.test("slt", start, stop)):
        with code.when(code.test("sge", byte, 0)):
            memset, value = code.word("%call", _MEMSET, "ptr"), code.let(f"trunc i64 {byte} to i32")
            gap, size = code.offset(target, start), code.op("sub", stop, start)
            code.let(f"call ptr {memset}(ptr {gap}, i32 {value}, i64 {size})")
        pattern, length = code.word("%call", _PATTERN, "ptr"), code.word("%call", _PATTERN_BYTES)
        with code.when(code.test("slt", byte, 0)), code.loop(start, stop, length) as at:
            _copy(code, code.offset(target, at), pattern, code.op("smin", length, code.op("sub", stop, at)))


def _copy(code: Function, target: str, source: str, size: str) -> None:
    code.let(f"call ptr {code.word('%call', _MEMCPY, 'ptr')}(ptr {target}, ptr {source}, i64 {size})")


def _ceil_div(code: Function, numerator: str, denominator: str) -> str:
    return code.op("udiv", code.op("add", numerator, code.op("sub", denominator, 1)), denominator)
