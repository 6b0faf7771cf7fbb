"""One kernel that collates parts of any shapes and dtype: it copies their rows, and fills the gaps between them.

A batch is a stack of *planes*, which span its last two padded axes. A block is a range of the batch's bytes.
"""

import array
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from restride._support.dtypes import Array
from restride._support.layout import address_of, ceil_div
from restride.backend.llvm import pool, records
from restride.backend.llvm.ir import Function, module
from restride.backend.llvm.jit import Code
from restride.backend.llvm.table import run_one_task
from restride.backend.llvm.target import LINE, host
from restride.backend.llvm.tuning import tuning_for

# The call's words, after the two that every call begins with. `_FILL_LINE` is the address of a line of the fill.
# The batch's extents follow, innermost first, and then a record for each part: its address, and its start and extent
# on each axis, innermost first. The innermost axis counts bytes.
_STREAMS, _BATCH, _BYTES, _BLOCK, _FILL_LINE, _RANK, _EXTENTS = range(2, 9)

_BLOCK_BYTES, _PREFETCH = 64 << 10, 32 * LINE
_SHARE_OF_CACHE = 8  # the parts are read once, and the batch is for another process or device, so it streams early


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
    """The batch is not empty, a line holds whole elements, and all arrays are in C order.

    Axes beyond those in `extents` have no padding.
    """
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

    streams = not address_of(batch) % LINE and batch.nbytes >= tuning.streams_from // _SHARE_OF_CACHE
    line = array.array("B", fill.tobytes() * (LINE // batch.itemsize))
    words: list[int] = [load().addresses[0], 0, streams, address_of(batch), batch.nbytes, _BLOCK_BYTES]
    words += line.buffer_info()[0], len(shape), *shape
    words += itertools.chain.from_iterable(zip(*fields))
    words[records.SIZE] = len(words)
    blocks = ceil_div(batch.nbytes, _BLOCK_BYTES)
    chunks = min(ceil_div(batch.nbytes, tuning.smallest_chunk), threads * tuning.chunks_per_thread, blocks)
    run_one_task(words, blocks, chunks, threads)


def _kernel() -> Function:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    block, row_bytes, rows = (code.word("%call", field) for field in (_BLOCK, _EXTENTS, _EXTENTS + 1))
    first = code.op("mul", code.word("%place", records.STARTS), block)
    stop = code.op("smin", code.op("add", first, block), code.word("%call", _BYTES))
    size, home = code.op("sub", stop, first), code.offset(code.word("%call", _BATCH, "ptr"), first)
    writer = _LineWriter(code, home, code.test("ne", code.word("%call", _STREAMS), 0))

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
                    source_row = code.op("add", code.op("mul", source_plane, height), code.op("sub", row, top))
                    offset = code.op("add", code.op("mul", source_row, width), code.op("sub", low, begin))
                    source = code.offset(code.word(record, 0, "ptr"), offset)
                    writer.fill_up_to(low)
                    writer.append(source, high, 1)
    writer.fill_up_to(size)
    writer.finish()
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


class _LineWriter:
    """Writes a block from first byte to last, in whole lines. A line of several pieces is assembled in the scratch."""

    def __init__(self, code: Function, home: str, streams: str) -> None:
        self._code, self._home, self._streams, self._written = code, home, streams, code.variable(0)

    def fill_up_to(self, stop: str) -> None:
        self.append(self._code.word("%call", _FILL_LINE, "ptr"), stop, 0)

    def append(self, source: str, stop: str, step: int) -> None:
        """With a `step` of 0, the source is one line that repeats."""
        code, start = self._code, self._written.get()
        self._written.set(stop)

        def source_at(position: str) -> str:
            return code.offset(source, code.op("sub", position, start)) if step else source

        begun, whole_end = code.op("and", start, LINE - 1), code.op("and", stop, -LINE)
        whole = code.op("and", code.op("add", start, LINE - 1), -LINE)
        _copy_short(code, code.offset("%scratch", begun), source, code.op("sub", code.op("smin", whole, stop), start))
        with code.when(code.test("sle", whole, stop)):
            with code.when(code.test("ne", begun, 0)):
                self._store("%scratch", code.op("sub", whole, LINE))
            with code.loop(whole, whole_end, LINE) as position:
                if step:
                    code.prefetch(code.offset(source_at(position), _PREFETCH))
                self._store(source_at(position), position)
            _copy_short(code, "%scratch", source_at(whole_end), code.op("sub", stop, whole_end))

    def finish(self) -> None:
        code, stop = self._code, self._written.get()
        _copy_short(
            code, code.offset(self._home, code.op("and", stop, -LINE)), "%scratch", code.op("and", stop, LINE - 1)
        )

    def _store(self, source: str, position: str) -> None:
        code, kind, done = self._code, f"<{LINE // 8} x i64>", self._code.new_label()
        store = (
            f"store {kind} {code.let(f'load {kind}, ptr {source}, align 1')}, ptr {code.offset(self._home, position)}"
        )
        with code.when(self._streams):
            code.do(f"{store}, align {LINE}, !nontemporal !0")
            code.jump(done)
        code.do(f"{store}, align 1")
        code.enter(done)


def _copy_short(code: Function, target: str, source: str, size: str) -> None:
    """Less than a line, as two copies of a power of two, which may overlap."""
    done = code.new_label()
    code.jump_if(code.test("sle", size, 0), done)
    for width in (LINE >> halvings for halvings in range(1, LINE.bit_length())):
        with code.when(code.test("sge", size, width)):
            for at in (0, code.op("sub", size, width)):
                value = code.let(f"load <{width} x i8>, ptr {code.offset(source, at)}, align 1")
                code.do(f"store <{width} x i8> {value}, ptr {code.offset(target, at)}, align 1")
            code.jump(done)
    code.enter(done)


def _ceil_div(code: Function, numerator: str, denominator: str) -> str:
    return code.op("udiv", code.op("add", numerator, code.op("sub", denominator, 1)), denominator)
