"""The table of int64 words that tells native code what to do: how Python writes it, and how generated code reads it.

A *task* is a nest of loops over blocks, with a list of *calls* to make for each block. A call runs one kernel on one
box's part of the block. Extents, strides and offsets are here and not in the kernel, so a new shape needs a new table
but no compile. `driver` has the records of tasks, and this file those of calls.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from restride._support.dtypes import Array
from restride._support.layout import ARRAY_DATA
from restride.backend.llvm.ir import WORD, Function, Variable

Word: TypeAlias = int | Array
"""A number, or a NumPy column of them, which makes many calls at once."""

SCRATCH = -1
"""The buffer that stands for the running thread's own staging block."""
MAX_LOOPS = 80

KERNEL_PARAMETERS = "ptr noalias %call, ptr noalias %place, ptr noalias %arrays, ptr %scratch"

# A call begins with the kernel's address, the call's length in words, whether its stores stream, its numbers of block
# loops and outer loops, and the extents of the tile's two loops. Then come its operands, the step of each table
# lookup, each operand's stride on each block loop, and the outer loops.
ADDRESS, SIZE, STREAMS, BLOCK_RANK, OUTER_RANK, INNER_EXTENT, OUTER_EXTENT, _HEADER = range(8)
# An operand begins with its buffer's position, its offset and its prefetch distance. Its tile strides follow.
BUFFER, OFFSET, AHEAD, _OPERAND_HEADER = range(4)
# `%place` says which block a call is for: whether the same thread did the adjoining block just before, whether it will
# do the adjoining one just after, and then the block's first index on each block loop.
FOLLOWS, IS_FOLLOWED, STARTS = range(3)


class Operand(NamedTuple):
    """`ahead` is how far beyond each load to prefetch."""

    buffer: int
    offset: Word
    ahead: Word
    tile_strides: Sequence[Word]
    block_strides: Sequence[Word]
    outer_strides: Sequence[Word]


def call_words(
    address: int,
    extents: Sequence[Word],
    outer_extents: Sequence[Word],
    operands: Sequence[Operand],
    steps: Sequence[int] = (),
    streams: bool = False,
) -> list[Word]:
    """One call. `extents` are those of the tile's inner and outer loop; `outer_extents` go from the inside out."""
    words: list[Word] = [address, 0, streams, len(operands[0].block_strides), len(outer_extents), *extents]
    for operand in operands:
        words += (operand.buffer, operand.offset, operand.ahead, *operand.tile_strides)
    words += steps
    for level in zip(*[operand.block_strides for operand in operands]):
        words += level
    # Moving on in an outer loop also rewinds those inside it.
    travelled: list[Word] = [0] * len(operands)
    for extent, *strides in zip(outer_extents, *[operand.outer_strides for operand in operands]):
        words += (extent, *[stride - back for stride, back in zip(strides, travelled)])
        travelled = [back + stride * (extent - 1) for stride, back in zip(strides, travelled)]
    words[SIZE] = len(words)
    return words


def make_calls(code: Function, first: str, end: str, arrays: str) -> None:
    """Generates the loop over the calls that lie between two addresses."""
    cursor = code.variable(first, "ptr")
    with code.forever() as called:
        call = cursor.get()
        code.jump_if(code.let(f"icmp eq ptr {call}, {end}"), called)
        kernel = code.word(call, ADDRESS, "ptr")
        code.do(f"call void {kernel}(ptr {call}, ptr %place, ptr {arrays}, ptr %scratch)")
        cursor.set(code.word_at(call, code.word(call, SIZE)))


class CallReader:
    """Generates the code that reads a call."""

    def __init__(self, code: Function, operands: int, tile_rank: int, lookups: int = 0) -> None:
        self._code, self._count = code, operands
        self._operand_size = _OPERAND_HEADER + tile_rank
        self._lookups_at = _HEADER + operands * self._operand_size
        self._blocks_at = self._lookups_at + lookups

    def field(self, index: int) -> str:
        return self._code.word("%call", index)

    def operand_field(self, operand: int, index: int) -> str:
        return self.field(_HEADER + operand * self._operand_size + index)

    def tile_stride(self, operand: int, loop: int) -> str:
        return self.operand_field(operand, _OPERAND_HEADER + loop)

    def lookup_step(self, position: int) -> str:
        return self.field(self._lookups_at + position)

    def _base(self, operand: int, may_be_scratch: bool) -> Variable:
        code, buffer = self._code, self.operand_field(operand, BUFFER)
        pointer = code.variable("%scratch", "ptr")
        with code.when(code.test("ne", buffer, SCRATCH) if may_be_scratch else "true"):
            pointer.set(code.word(code.offset(code.word("%arrays", buffer, "ptr"), ARRAY_DATA), 0, "ptr"))
        pointer.advance(self.operand_field(operand, OFFSET))
        return pointer

    @contextmanager
    def outer_loops(self, operands: Iterable[int], staged: int) -> Iterator[dict[int, str]]:
        """Runs its body at each index of the outer loops, with the operands' addresses. One may be the scratch."""
        code, count = self._code, self._count
        pointers = {operand: self._base(operand, operand == staged) for operand in operands}
        cursor = code.variable(code.word_at("%call", self._blocks_at), "ptr")
        with code.loop(0, self.field(BLOCK_RANK)) as level:
            start = code.word(code.word_at("%place", STARTS), level)
            for operand, pointer in pointers.items():
                pointer.advance(code.op("mul", start, code.word(cursor.get(), operand)))
            cursor.advance(WORD * count)
        loops, rank, counters = cursor.get(), self.field(OUTER_RANK), code.allocate(f"[{MAX_LOOPS} x i64]")
        with code.loop(0, rank) as level:
            code.set_word(counters, level, 0)
        body = code.new_label()
        code.enter(body)
        yield {operand: pointer.get() for operand, pointer in pointers.items()}
        with code.loop(0, rank) as level:
            record, counter = code.word_at(loops, code.op("mul", level, count + 1)), code.word_at(counters, level)
            following = code.op("add", code.word(counter), 1)
            with code.when(code.test("slt", following, code.word(record))):
                code.do(f"store i64 {following}, ptr {counter}")
                for operand, pointer in pointers.items():
                    pointer.advance(code.word(record, operand + 1))
                code.jump(body)
            code.do(f"store i64 0, ptr {counter}")
        code.do("ret void")
