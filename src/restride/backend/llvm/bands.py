"""The kernel of a resample stage: one pass of a band."""

from typing import NamedTuple

import numpy as np

from restride._support.bands import BYTE_MAX, Band, is_summed
from restride._support.dtypes import Array, DType
from restride.backend.llvm import records
from restride.backend.llvm.ir import WORD, Function, Vector, module
from restride.backend.llvm.permuting import Permuting
from restride.backend.llvm.target import LINE

DEST, SOURCE, BAND, RUN = range(4)
"""The operands of a pass. Its inner loop is over results, and its outer loop over rows. `RUN` only holds numbers."""

_AHEAD = 4 * LINE  # each tap is a stream of its own, which the processor follows too late


class BandKernel(NamedTuple):
    """Each turn sums the taps of `lanes` contiguous elements, in each of `rows` rows.

    `loads` is converted to `sums`. A kernel that `picks` copies bytes, and one that is not `chunked` has one turn for
    each result. Nothing here depends on the sizes of the resized axes.
    """

    loads: DType
    sums: DType
    entry: DType
    rows: int
    lanes: int
    chunked: bool
    picks: bool
    permuted: tuple[int, int] | None = None
    """The lanes and the elements of a cell for `permuting`, which a call chooses by an offset of 0 or more in `RUN`."""


def entry_type(sums: DType, size: int) -> DType:
    """Of the table for an axis of `size` cells."""
    weight = np.dtype(sums if sums.itemsize >= 4 else np.float32)
    return np.dtype([("cell", np.int32 if size < 2**31 else np.int64), ("weight", weight)], align=True)


def band_table(band: Band, entry: DType) -> Array:
    """A row for each result: its number of taps, and then the cell and the weight of each."""
    table = np.zeros((band.length, band.taps + 1), entry)
    used = is_summed(band.weights)
    table["cell"][:, 0] = used.sum(1)
    # An unused tap names the row's last cell, which keeps the cells of neighbouring rows close together.
    table["cell"][:, 1:], table["weight"][:, 1:] = np.where(used, band.cells, band.cells.max(1)[:, None]), band.weights
    return table


def _element(dtype: DType) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"i{8 * dtype.itemsize}")


def band_source(kernel: BandKernel) -> str:
    code = Function("kernel", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, 4, 2)
    with call.outer_loops((DEST, SOURCE, BAND), -1) as pointers:
        row_count = call.field(records.OUTER_EXTENT)
        with code.loop(0, row_count, kernel.rows, never_empty=True) as top:
            # Rows past the last repeat it.
            rows = [code.op("smin", code.op("add", top, n), code.op("sub", row_count, 1)) for n in range(kernel.rows)]
            dests, sources = (
                [code.offset(pointers[each], code.op("mul", row, call.tile_stride(each, 1))) for row in rows]
                for each in (DEST, SOURCE)
            )
            written = code.new_label()
            if kernel.permuted:
                with code.when(code.test("sge", call.operand_field(RUN, records.OFFSET), 0)):
                    permuting = Permuting(code, *kernel.permuted)
                    permuting.write(call, dests, sources, pointers[BAND], call.tile_stride(BAND, 0))
                    code.jump(written)
            _Results(code, kernel, call).write(dests, sources, pointers[BAND])
            code.enter(written)
    return module(code)


class _Results:
    """The loop over a pass's results, for one group of rows."""

    def __init__(self, code: Function, kernel: BandKernel, call: records.CallReader) -> None:
        self._code, self._kernel, self._call = code, kernel, call
        self._type = f"<{kernel.rows * kernel.lanes} x {_element(kernel.sums)}>"
        self._cell_stride = call.tile_stride(SOURCE, 0)
        self._run, self._bits = call.tile_stride(RUN, 0), call.tile_stride(RUN, 1)

    def write(self, dests: list[str], sources: list[str], band: str) -> None:
        code, kernel, call = self._code, self._kernel, self._call
        dest_stride, band_stride = call.tile_stride(DEST, 0), call.tile_stride(BAND, 0)
        with code.loop(0, call.field(records.INNER_EXTENT), never_empty=True) as result:
            taps, place = code.offset(band, code.op("mul", result, band_stride)), code.op("mul", result, dest_stride)
            if not kernel.chunked:
                self._turn(dests, place, sources, taps)
                return
            with code.loop(0, self._run, kernel.lanes, never_empty=True) as lane:
                lane = code.op("smin", lane, code.op("sub", self._run, kernel.lanes))
                moved = [code.offset(source, code.op("mul", lane, kernel.loads.itemsize)) for source in sources]
                self._turn(dests, code.op("add", place, code.op("mul", lane, kernel.sums.itemsize)), moved, taps)

    def _turn(self, dests: list[str], place: str, sources: list[str], taps: str) -> None:
        code, kernel, size = self._code, self._kernel, self._kernel.entry.itemsize
        row_type = f"<{kernel.lanes} x {_element(kernel.sums)}>"
        if kernel.picks:
            distance = code.op("mul", self._cell(code.offset(taps, size)), self._cell_stride)
            rows = [code.let(f"load {row_type}, ptr {code.offset(source, distance)}, align 1") for source in sources]
        else:
            total = Vector(self._sum(sources, taps), kernel.rows * kernel.lanes, _element(kernel.sums))
            starts = range(0, total.length, kernel.lanes)
            rows = [code.shuffle(total, None, range(start, start + kernel.lanes)).name for start in starts]
        for dest, row in zip(dests, rows):
            code.do(f"store {row_type} {row}, ptr {code.offset(dest, place)}, align 1")

    def _sum(self, sources: list[str], taps: str) -> str:
        code, kernel, kind, size = self._code, self._kernel, self._type, self._kernel.entry.itemsize
        prefix, element = "f" * (kernel.sums.kind == "f"), _element(kernel.sums)
        total = code.variable("zeroinitializer", kind)
        with code.loop(0, code.op("mul", self._cell(taps), size), size) as tap:
            entry = code.offset(code.offset(taps, tap), size)
            distance = code.op("mul", self._cell(entry), self._cell_stride)
            weight = code.let(f"load {element}, ptr {code.offset(entry, size // 2)}")
            places = [code.offset(source, distance) for source in sources]
            if kernel.chunked and kernel.loads != kernel.sums:  # only a pass that reads the source itself converts
                for ahead in range(_AHEAD, _AHEAD + kernel.lanes * kernel.loads.itemsize, LINE):
                    code.prefetch(code.offset(places[0], ahead))
            values = self._values(places)
            product = code.let(f"{prefix}mul {kind} {values}, {self._splat(weight)}")
            total.set(code.let(f"{prefix}add {kind} {total.get()}, {product}"))
        return total.get() if prefix else self._as_byte(total.get())

    def _cell(self, entry: str) -> str:
        kind = _element(self._kernel.entry["cell"])
        value = self._code.let(f"load {kind}, ptr {entry}")
        return value if kind == "i64" else self._code.let(f"zext {kind} {value} to i64")

    def _splat(self, value: str) -> str:
        element, length = _element(self._kernel.sums), self._kernel.rows * self._kernel.lanes
        first = Vector(self._code.let(f"insertelement <1 x {element}> poison, {element} {value}, i32 0"), 1, element)
        return self._code.shuffle(first, None, [0] * length).name

    def _values(self, places: list[str]) -> str:
        """The rows side by side, in the type of the sums."""
        code, (loads, sums, _, rows, lanes, *_) = self._code, self._kernel
        element, row_bytes = _element(loads), lanes * loads.itemsize
        narrow = f"<{rows * lanes} x {element}>"
        if row_bytes <= WORD:  # as one integer for each row, which a single instruction loads and inserts
            word, words = f"i{8 * row_bytes}", "poison"
            for row, place in enumerate(places):
                value = code.let(f"load {word}, ptr {place}, align 1")
                words = code.let(f"insertelement <{rows} x {word}> {words}, {word} {value}, i32 {row}")
            values = code.let(f"bitcast <{rows} x {word}> {words} to {narrow}")
        else:
            loaded = [code.let(f"load <{lanes} x {element}>, ptr {place}, align 1") for place in places]
            values = code.concatenate([Vector(name, lanes, element) for name in loaded]).name
        if loads == sums:
            return values
        conversion = ("sitofp", "uitofp") if sums.kind == "f" else ("sext", "zext")
        return code.let(f"{conversion[loads.kind == 'u']} {narrow} {values} to {self._type}")

    def _as_byte(self, total: str) -> str:
        code, kind = self._code, self._type
        bits = code.let(f"trunc i64 {self._bits} to i32")
        half = code.let(f"lshr i32 {code.let(f'shl i32 1, {bits}')}, 1")
        value = code.let(f"ashr {kind} {code.let(f'add {kind} {total}, {self._splat(half)}')}, {self._splat(bits)}")
        for name, limit in (("smax", 0), ("smin", BYTE_MAX)):
            intrinsic = f"llvm.{name}.v{self._kernel.rows * self._kernel.lanes}i32"
            value = code.call(kind, intrinsic, f"{kind} {value}", f"{kind} {self._splat(str(limit))}")
        return value
