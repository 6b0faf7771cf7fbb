"""Streaming stores for a destination whose rows are not whole cache lines.

A block is assembled in one half of a thread's scratch. The flush then queues its whole lines, and kernels stream them
out a few at a time while they assemble the next block in the other half, so that memory never waits for either.
"""

import ctypes
import threading

from restride.backends.llvm import records
from restride.backends.llvm.ir import Function, Operand, module
from restride.backends.llvm.target import LINE, PAGE

LARGEST_BLOCK = 160 << 10

# The scratch begins with three offsets: of the half that is being filled, and of the queue's next entry and its end.
_FILLING, _NEXT, _END = range(3)
_ENTRY = 16  # a line's address in the scratch and in the destination
_QUEUE_AT = LINE
_HALVES_AT = _QUEUE_AT + LARGEST_BLOCK // LINE * _ENTRY
_HALF = LARGEST_BLOCK + PAGE // 2  # a load waits for an earlier store that lies a whole number of pages from it


class _Local(threading.local):
    """Not on the stack, of which a thread may have little."""

    def __init__(self) -> None:
        self.scratch = ctypes.create_string_buffer(LINE + _HALVES_AT + 2 * _HALF)


local = _Local()


def aligned_scratch(code: Function, memory: str) -> str:
    return code.offset(memory, _distance_to_line(code, memory))


def _distance_to_line(code: Function, pointer: str) -> str:
    return code.op("and", code.op("sub", 0, code.let(f"ptrtoint ptr {pointer} to i64")), LINE - 1)


def filling(code: Function) -> str:
    """Where the block that is being assembled begins."""
    return code.offset("%scratch", code.op("add", code.word("%scratch", _FILLING), _HALVES_AT))


def drain(code: Function, scratch: str, most: int | None = None) -> None:
    """Stream the next few queued lines, or all."""
    first, end = code.word(scratch, _NEXT), code.word(scratch, _END)
    with code.when(code.test("slt", first, end)):
        stop = end if most is None else code.op("smin", code.op("add", first, most * _ENTRY), end)
        with code.loop(first, stop, _ENTRY, never_empty=True) as position:
            entry = code.offset(code.offset(scratch, _QUEUE_AT), position)
            line = code.let(f"load <{LINE} x i8>, ptr {code.word(entry, 0, 'ptr')}, align 1")
            code.do(f"store <{LINE} x i8> {line}, ptr {code.word(entry, 1, 'ptr')}, align {LINE}, !nontemporal !0")
        code.set_word(scratch, _NEXT, stop)


def flush_source() -> str:
    """The kernel that ends a block, whose runs are at least a line long.

    The lines at each end of a run are shared with a neighbouring block, so they get ordinary stores of their bytes.
    """
    code = Function("kernel", records.KERNEL_PARAMETERS)
    call = records.CallReader(code, 2, 0)
    length, dest_ahead = call.field(records.INNER_EXTENT), call.operand_field(0, records.AHEAD)
    drain(code, "%scratch")
    block, queued = filling(code), code.variable(0)
    with call.outer_loops({1: block}) as (dest, source):

        def copy_part_of_line(start: Operand, count: str) -> None:
            done = code.new_label()
            code.jump_if(code.test("eq", count, 0), done)
            code.prefetch(code.offset(code.offset(dest, start), dest_ahead), write=True)
            for size in (32, 16, 8, 4, 2, 1):
                with code.when(code.test("sge", count, size)):
                    for position in (start, code.op("add", start, code.op("sub", count, size))):
                        value = code.let(f"load <{size} x i8>, ptr {code.offset(source, position)}, align 1")
                        code.do(f"store <{size} x i8> {value}, ptr {code.offset(dest, position)}, align 1")
                    code.jump(done)
            code.enter(done)

        head = _distance_to_line(code, dest)
        tail = code.op("and", code.op("sub", length, head), LINE - 1)
        stop = code.op("sub", length, tail)
        copy_part_of_line(0, head)
        with code.loop(head, stop, LINE) as position:
            entry = code.offset(code.offset("%scratch", _QUEUE_AT), queued.get())
            for word, pointer in enumerate((source, dest)):
                code.set_word(entry, word, code.offset(pointer, position), "ptr")
            queued.advance(_ENTRY)
        copy_part_of_line(stop, tail)
    code.set_word("%scratch", _FILLING, code.op("xor", code.word("%scratch", _FILLING), _HALF))
    code.set_word("%scratch", _NEXT, 0)
    code.set_word("%scratch", _END, queued.get())
    code.do("ret void")
    return module(code)
