"""Collecting tasks into a table, and keeping alive the kernels that it points to."""

import array
import math
from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from restride._support.cache import BoundedCache
from restride._support.dtypes import Array
from restride._support.layout import address_of, ceil_div
from restride._support.symbolic import all_fixed, example, greatest, least, recording
from restride.backend.llvm import driver, pool, records
from restride.backend.llvm.jit import Code
from restride.backend.llvm.kernel import kernel_source
from restride.backend.llvm.scan_kernel import scan_source
from restride.backend.llvm.tiles import Kernel, Tile
from restride.plan.model import Box, Expression, Plan, ResampleStage

_KERNELS_KEPT = 512
_LARGEST_BUNDLE = 64  # every round visits every task of its bundle

_MINOR_SHARE = 128

_kernels: BoundedCache[Code] = BoundedCache(_KERNELS_KEPT)


def run_one_task(words: Sequence[int], blocks: int, chunks: int, threads: int) -> None:
    """Calls that take no arrays, on one loop of blocks. For a table that is used once, this builds no `Table`."""
    first = 1 + driver.TASK_SIZE
    task = chunks, chunks, 1, 1, blocks, first, first + len(words), 1, first + len(words)
    table = array.array("q", (chunks, *task, *words, blocks, 1, blocks - 1))
    pool.run(table.buffer_info()[0], (), min(threads, chunks))


class Table:
    """What one native call does. Work is dealt to threads in chunks that write about `chunk_bytes`."""

    def __init__(self, chunk_bytes: int) -> None:
        self.dtype = np.dtype(np.int64 if recording.get() is None else object)
        self._chunk_bytes = greatest(chunk_bytes, 1)
        self._tasks: list[Array] = []
        self._data: list[Array] = []
        self._length = self._bytes = 0
        self._code: dict[Kernel, Code] = {}
        self.minor: Container[Expression] = ()
        """The expressions that take so little of the plan's time that their kernels need not be fast."""

    def call(
        self,
        tile: Tile,
        box: Box,
        outer: Sequence[int],
        block_strides: Sequence[Sequence[int]],
        ahead: Sequence[int] | None = None,
        streams: bool = False,
    ) -> list[records.Word]:
        """The words that run a box. `outer` lists its loops that are not the tile's, from the inside out."""
        loops = list(tile.loops)
        if loops[1] is None and outer:  # the kernel counts this loop in registers
            loops[1], *outer = outer
        operands = [
            records.Operand(
                access.buffer,
                access.offset,
                ahead[position] if ahead else 0,
                [0 if loop is None else access.strides[loop] for loop in loops],
                block_strides[position],
                [access.strides[loop] for loop in outer],
            )
            for position, access in enumerate(box.accesses)
        ]
        extents = [1 if loop is None else box.extents[loop] for loop in loops[:2]]
        steps = [step for access in (box.dest, *box.reads) for _, step in access.lookups]
        outer_extents = [box.extents[loop] for loop in outer]
        return records.call_words(
            self._address(tile.kernel, box.expression in self.minor), extents, outer_extents, operands, steps, streams
        )

    def _address(self, kernel: Kernel, is_minor: bool) -> int:
        kernel = all_fixed(kernel) if self.dtype.hasobject else kernel
        key = (kernel, "minor") if is_minor else kernel
        code = self._code.get(kernel) or _kernels.get(kernel) or _kernels.get(key)
        source_of = scan_source if kernel.scan else kernel_source
        self._code[kernel] = code or _kernels.add(key, Code(source_of(kernel), ["kernel"], is_minor))
        return self._code[kernel].addresses[0]

    def add_task(self, words: list[records.Word], loops: Sequence[tuple[int, int]], block_bytes: int) -> None:
        self.add_tasks(words, [0, len(words)], loops, block_bytes)

    def add_tasks(
        self,
        words: Sequence[records.Word] | Array,
        edges: Sequence[int] | Array,
        loops: Sequence[tuple[int, int]],
        block_bytes: int,
    ) -> None:
        """One task for each stretch of `words` between two `edges`. `loops` are (extent, block), innermost first."""
        blocks = math.prod([ceil_div(extent, block) for extent, block in loops])
        chunks = least(ceil_div(blocks * block_bytes, self._chunk_bytes), blocks)
        nest = [word for extent, block in loops for word in (ceil_div(extent, block), block, extent - block)]
        tasks = np.empty((len(edges) - 1, driver.TASK_SIZE), self.dtype)
        tasks[:, : driver.BLOCKS] = chunks, chunks, 1, 1  # a bundle of one, with a round for each chunk
        tasks[:, driver.BLOCKS :] = blocks, self._length, self._length, len(loops), self._length + len(words)
        tasks[:, driver.CALLS] += edges[:-1]
        tasks[:, driver.CALLS_END] += edges[1:]
        self._tasks.append(tasks)
        self._data += np.asarray(words, self.dtype), np.array(nest, self.dtype)
        self._length += len(words) + len(nest)
        self._bytes += len(tasks) * blocks * block_bytes

    def finish(self, round_bytes: int | None = None) -> "Table":
        """With `round_bytes`, the tasks advance together, so that the lines they share are still in cache."""
        tasks = np.concatenate(self._tasks)
        if round_bytes is not None and 1 < len(tasks) <= _LARGEST_BUNDLE:
            chunks = ceil_div(self._bytes, self._chunk_bytes)
            rounds = ceil_div(self._chunk_bytes, greatest(round_bytes, 1))
            tasks[:, driver.CHUNKS_END] = 0
            tasks[0, : driver.BLOCKS] = chunks, chunks * rounds, rounds, len(tasks)
        tasks[:, driver.CHUNKS_END] = tasks[:, driver.CHUNKS_END].cumsum()
        tasks[:, driver.CALLS : driver.CALLS_END + 1] += 1 + tasks.size
        tasks[:, driver.LOOPS] += 1 + tasks.size
        self.words = np.concatenate([tasks[-1:, driver.CHUNKS_END], tasks.reshape(-1), *self._data])
        self.address, self.chunks = address_of(self.words), self.words.item(0)
        del self._tasks, self._data
        return self

    def run(self, arrays: tuple[object, ...], threads: int) -> None:
        pool.run(self.address, arrays, min(threads, self.chunks))


def minor_expressions(plan: Plan, boxes: Sequence[Box]) -> set[Expression]:
    """Of these lowered boxes, those at the edges of a stencil and the like.

    A recipe and a resize have none, since their kernels serve other sizes, in which any box may be the largest.
    """
    if recording.get() is not None or any(isinstance(stage, ResampleStage) for stage in plan.stages):
        return set()
    largest = max(math.prod(map(example, box.extents)) for stage in plan.stages for box in stage.boxes)
    cells: Counter[Expression] = Counter()
    for box in boxes:
        cells[box.expression] += math.prod(map(example, box.extents))
    is_tiny = cells.total() * _MINOR_SHARE <= largest
    return {each for each, count in cells.items() if count * _MINOR_SHARE <= largest and (len(each) > 1 or is_tiny)}
