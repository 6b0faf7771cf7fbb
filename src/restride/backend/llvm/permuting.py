"""A pass of a band along the contiguous axis, for processors that can permute two vectors by run-time indices.

One vector holds several neighbouring results. For each tap, two vectors are loaded from the first result's cell on, and
every lane picks its own cell from those. Results whose cells lie beyond are left to the next turn.
"""

from restride.backend.llvm import records
from restride.backend.llvm.ir import Function, Vector
from restride.backend.llvm.target import Target

LEAST_RESULTS = 4
"""With fewer in a vector, rows side by side are faster."""
ENTRY_BYTES = 8
"""Of a tap in the band's table: an int32 cell and a float32 weight."""
_FLOAT = 4


def permuted_lanes(target: Target) -> int:
    """The float32 lanes that one instruction permutes, or 0."""
    widest = 64 if "+avx512bw" in target.features else 32 if "+avx2" in target.features else 0
    return min(widest, target.vector_bytes) // _FLOAT if target.vector_bytes >= 32 else 0


class Permuting:
    """`run` is the number of elements in a cell. Loads pass the last cell by two vectors, and stores by one."""

    def __init__(self, code: Function, lanes: int, run: int) -> None:
        self._code, self._lanes, self._run, self._results = code, lanes, run, lanes // run
        self._floats, self._integers, self._flags = (f"<{lanes} x {kind}>" for kind in ("float", "i32", "i1"))

    def write(self, call: records.CallReader, dests: list[str], sources: list[str], band: str, pitch: str) -> None:
        code, count = self._code, call.field(records.INNER_EXTENT)
        last, first = code.op("sub", count, 1), code.variable(0)
        with code.forever() as finished:
            start = first.get()
            results = [code.op("smin", code.op("add", start, n), last) for n in range(self._results)]
            totals, reached = self._sums(sources, [code.offset(band, code.op("mul", r, pitch)) for r in results], pitch)
            place = code.op("mul", start, self._run * _FLOAT)
            for dest, total in zip(dests, totals):
                code.do(f"store {self._floats} {total}, ptr {code.offset(dest, place)}, align 1")
            first.advance(reached)
            code.jump_if(code.test("sge", first.get(), count), finished)

    def _sums(self, sources: list[str], rows: list[str], pitch: str) -> tuple[list[str], str]:
        """A vector for each source, and how many of its results are complete."""
        code, floats, integers, flags, lanes = self._code, self._floats, self._integers, self._flags, self._lanes
        totals, missed = [code.variable("zeroinitializer", floats) for _ in sources], code.variable(0)
        channels = f"<{', '.join(f'i32 {lane % self._run}' for lane in range(lanes))}>"
        with code.loop(ENTRY_BYTES, pitch, ENTRY_BYTES, never_empty=True) as tap:
            cells, weights = self._taps([code.offset(row, tap) for row in rows])
            base = code.let(f"load i32, ptr {code.offset(rows[0], tap)}")
            ahead = code.let(f"sub {cells}, {code.shuffle(cells, None, [0] * lanes).name}")
            index = code.let(
                f"add {integers} {code.let(f'mul {integers} {ahead}, splat (i32 {self._run})')}, {channels}"
            )
            weight_bits = code.let(f"bitcast {floats} {weights} to {integers}")
            is_used = code.let(f"icmp ne {integers} {weight_bits}, zeroinitializer")
            is_far = code.let(f"icmp uge {integers} {ahead}, splat (i32 {2 * lanes // self._run})")
            bits = code.let(f"bitcast {flags} {code.let(f'and {flags} {is_far}, {is_used}')} to i{lanes}")
            missed.set(code.op("or", missed.get(), code.let(f"zext i{lanes} {bits} to i64")))
            distance = code.op("mul", code.let(f"zext i32 {base} to i64"), self._run * _FLOAT)
            for source, total in zip(sources, totals):
                product = code.let(f"fmul {floats} {self._picked(code.offset(source, distance), index)}, {weights}")
                before = total.get()
                after = code.let(f"fadd {floats} {before}, {product}")
                total.set(code.let(f"select {flags} {is_used}, {floats} {after}, {floats} {before}"))
        # A branch lets the next turn start before this one's cells are known.
        reached = code.variable(self._results)
        with code.when(code.test("ne", missed.get(), 0)):
            reached.set(code.op("udiv", code.call("i64", "llvm.cttz.i64", f"i64 {missed.get()}", "i1 true"), self._run))
        return [total.get() for total in totals], reached.get()

    def _taps(self, entries: list[str]) -> tuple[Vector, str]:
        """Each lane's cell and weight. Lanes to spare repeat the first result."""
        code, pairs, kind = self._code, "poison", f"<{len(entries)} x i64>"
        for position, entry in enumerate(entries):
            pairs = code.let(f"insertelement {kind} {pairs}, i64 {code.word(entry)}, i32 {position}")
        words = Vector(code.let(f"bitcast {kind} {pairs} to <{2 * len(entries)} x i32>"), 2 * len(entries), "i32")
        owners = [lane // self._run % self._results for lane in range(self._lanes)]
        cells, weights = (code.shuffle(words, None, [2 * owner + part for owner in owners]) for part in range(2))
        return cells, code.let(f"bitcast {weights} to {self._floats}")

    def _picked(self, place: str, index: str) -> str:
        code, floats, indices = self._code, self._floats, f"{self._integers} {index}"
        low, high = (
            code.let(f"load {floats}, ptr {code.offset(place, n * self._lanes * _FLOAT)}, align 1") for n in (0, 1)
        )
        if self._lanes == 16:
            return code.call(
                floats, "llvm.x86.avx512.vpermi2var.ps.512", f"{floats} {low}", indices, f"{floats} {high}"
            )
        low, high = (code.call(floats, "llvm.x86.avx2.permps", f"{floats} {half}", indices) for half in (low, high))
        is_high = code.let(f"icmp sge {indices}, splat (i32 {self._lanes})")
        return code.let(f"select {self._flags} {is_high}, {floats} {high}, {floats} {low}")
