"""The memory in which each thread holds a strip, and the call that opens it to the strip's own calls."""

import functools
import struct

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ARRAY_DATA, ceil_div
from restride.backend.llvm import records
from restride.backend.llvm.ir import WORD, Function, module
from restride.backend.llvm.jit import Code
from restride.backend.llvm.target import LINE

# A strip's call holds further calls. Before them are the workspace's position among the arrays, the number of arrays,
# and where in the workspace the threads' shares begin. It starts with the bytes of a share, and the owner of each.
_WORKSPACE, _ARRAYS, _SHARES, _HEADER = range(records.SIZE + 1, records.SIZE + 5)


def workspace(share_bytes: int, threads: int) -> Array:
    owners = _owners_bytes(threads)
    memory = np.empty(owners + threads * share_bytes + LINE, np.uint8)
    struct.pack_into(f"q{owners - WORD}x", memory.data, 0, share_bytes)
    return memory


def opening_words(position: int, arrays: int, threads: int) -> list[records.Word]:
    """The beginning of a strip's call. Its size is to be set once its own calls follow."""
    return [_code().addresses[0], 0, position, arrays, _owners_bytes(threads)]


def _owners_bytes(threads: int) -> int:
    return ceil_div((1 + threads) * WORD, LINE) * LINE


@functools.cache
def _code() -> Code:
    return Code(strip_source(), ["kernel"])


def strip_source() -> str:
    """Make a strip's calls with a list of arrays in which the workspace begins at this thread's share.

    A thread is known by the address of its scratch, and takes the first share that is free or already its own.
    """
    code = Function("kernel", records.KERNEL_PARAMETERS, hot=False)
    position, count = code.word("%call", _WORKSPACE), code.word("%call", _ARRAYS)
    workspace = code.word(code.offset(code.word("%arrays", position, "ptr"), ARRAY_DATA), 0, "ptr")
    owners = code.word_at(workspace, 1)
    thread, share = code.let("ptrtoint ptr %scratch to i64"), code.variable(0)
    with code.forever() as claimed:
        swap = code.let(f"cmpxchg ptr {code.word_at(owners, share.get())}, i64 0, i64 {thread} monotonic monotonic")
        owner = code.let(f"extractvalue {{ i64, i1 }} {swap}, 0")
        code.jump_if(code.test("eq", owner, 0), claimed)
        code.jump_if(code.test("eq", owner, thread), claimed)
        share.advance(1)
    start = code.op("add", code.word("%call", _SHARES), code.op("mul", share.get(), code.word(workspace)))
    start = code.op(
        "add", start, code.op("and", code.op("sub", 0, code.let(f"ptrtoint ptr {workspace} to i64")), LINE - 1)
    )
    stand_in = code.allocate(f"[{ARRAY_DATA + WORD} x i8]")
    code.set_word(code.offset(stand_in, ARRAY_DATA), 0, code.offset(workspace, start), "ptr")
    arrays = code.let(f"alloca ptr, i64 {count}")
    with code.loop(0, count) as each:
        code.set_word(arrays, each, code.word("%arrays", each, "ptr"), "ptr")
    code.set_word(arrays, position, stand_in, "ptr")
    end = code.word_at("%call", code.word("%call", records.SIZE))
    records.make_calls(code, code.word_at("%call", _HEADER), end, arrays)
    code.do("ret void")
    return module(code)
