"""Streaming stores for a destination whose rows are not whole cache lines.

A block is assembled in its thread's scratch, and then flushed. Where the thread's next block continues the same runs,
the bytes of a run's last, incomplete line wait in the line before the run, and leave with that block.
"""

import ctypes
import threading

from restride.backend.llvm import records
from restride.backend.llvm.ir import Function, Operand
from restride.backend.llvm.target import LINE, PAGE

LARGEST_BLOCK = 480 << 10


class _Local(threading.local):
    """Not on the stack, of which a thread may have little."""

    def __init__(self) -> None:
        self.scratch = ctypes.create_string_buffer(PAGE + LINE + LARGEST_BLOCK)
        self._lent = [self.scratch]
        self._addresses = (ctypes.c_void_p * 0)()

    def scratches(self, count: int) -> object:
        """The addresses of at least so many, for threads that have none of their own."""
        if len(self._addresses) < count:
            self._lent += [type(self.scratch)() for _ in range(count - len(self._lent))]
            self._addresses = (ctypes.c_void_p * count)(*map(ctypes.addressof, self._lent))
        return self._addresses


local = _Local()


def block_address(code: Function, scratch: str) -> str:
    """One line into a page. A store that crosses a page waits for every streaming store before it."""
    return code.offset(code.offset(scratch, _distance_to(code, scratch, PAGE)), LINE)


def _distance_to(code: Function, pointer: str, alignment: int) -> str:
    return code.op("and", code.op("sub", 0, code.let(f"ptrtoint ptr {pointer} to i64")), alignment - 1)


def flush() -> Function:
    """The kernel that copies a block's runs, which are at least a line long, and streams every whole line.

    A line that is shared with another thread's block, or a distant one, gets ordinary stores of exactly its bytes.
    The operands are the destination, whose `ahead` is the distance to the next block, the scratch, and the source
    to prefetch meanwhile, from `prefetch.next_block`.
    """
    code = Function("flush", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, 3, 2)
    length, onward = call.field(records.INNER_EXTENT), call.operand_field(0, records.AHEAD)
    adjoins = code.test("eq", onward, length)
    follows, is_followed = (
        code.let(f"and i1 {adjoins}, {code.test('ne', code.word('%place', word), 0)}")
        for word in (records.FOLLOWS, records.IS_FOLLOWED)
    )
    pace, upcoming_run, pitch = call.operand_field(2, records.AHEAD), call.tile_stride(2, 0), call.tile_stride(2, 1)
    half_pace, passed, along = code.op("lshr", pace, 1), code.variable(0), code.variable(0)
    with call.outer_loops(range(3), staged=1) as addresses:
        dest, source, upcoming = addresses.values()

        def prefetch_upcoming() -> None:
            address = code.offset(code.offset(upcoming, passed.get()), along.get())
            code.prefetch(address)
            code.prefetch(code.offset(address, half_pace))
            further = code.op("add", along.get(), pace)
            within = code.test("slt", further, upcoming_run)
            along.set(code.select(within, further, 0))
            passed.advance(code.select(within, 0, pitch))

        def copy(to: str, at: Operand, size: int, hint: str = "align 1") -> None:
            value = code.let(f"load <{size} x i8>, ptr {code.offset(source, at)}, align 1")
            code.do(f"store <{size} x i8> {value}, ptr {code.offset(to, at)}, {hint}")

        def copy_part_of_line(start: Operand, count: str) -> None:
            """Two copies of a power of two, which may overlap. A count below 1 copies nothing."""
            done = code.new_label()
            code.jump_if(code.test("sle", count, 0), done)
            code.prefetch(code.offset(code.offset(dest, start), onward), write=True)
            for size in (LINE >> halvings for halvings in range(1, LINE.bit_length())):
                with code.when(code.test("sge", count, size)):
                    copy(dest, start, size)
                    copy(dest, code.op("add", start, code.op("sub", count, size)), size)
                    code.jump(done)
            code.enter(done)

        # Of a run, `head` bytes come before its first line boundary and `tail` after its last. The block before has
        # left `waiting` bytes in front of it, which complete the head to a line.
        head = _distance_to(code, dest, LINE)
        tail = code.op("and", code.op("sub", length, head), LINE - 1)
        waiting = code.op("and", code.op("sub", 0, head), LINE - 1)
        start, stop = code.select(follows, code.op("sub", 0, waiting), head), code.op("sub", length, tail)
        copy_part_of_line(0, start)
        with code.loop(start, stop, LINE) as position:
            prefetch_upcoming()
            copy(dest, position, LINE, f"align {LINE}, !nontemporal !0")
        copy_part_of_line(stop, code.select(is_followed, 0, tail))
        with code.when(is_followed):
            copy(code.offset(source, code.op("sub", 0, length)), code.op("sub", length, LINE), LINE)
    return code
