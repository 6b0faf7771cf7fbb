"""The scheduler's cost model: the sizes that decide how a stage is walked, derived from the target."""

import functools
from typing import NamedTuple

from restride.backend.llvm.target import LINE, PAGE, Target


class Tuning(NamedTuple):
    """All in bytes, but for the counts of terms and chunks."""

    unblocked_up_to: int
    """A stage this small stays in cache whatever the order, so its boxes run one after another."""
    small_group: int
    """Likewise for one group of a larger stage, such as a part of a join of thousands."""
    streams_from: int
    """A stage that moves this much cannot stay in cache, so its stores bypass it."""
    streams_mostly_writes: bool
    """Whether it also does so where it reads little. A Skylake server then writes faster through the cache."""
    largest_cell: int
    """The longest stretch of the destination in which several boxes are walked as one."""

    block: int
    """What a block writes straight to the destination."""
    staged_block: int
    """What a block writes before it is flushed. Under a page, since a store that crosses one stalls the flush."""
    lagging_block: int
    """What a block of small overlapping windows writes, so that it reads some way through each."""
    accumulate_block: int
    """What stays in cache while overlapping windows are added to it."""
    reduce_block: int
    """The terms, not bytes, that one block of a reduction combines."""
    transposed_run: int
    source_run: int
    """The runs that a block writes and reads, where the destination's order is not the source's."""
    largest_block: int
    shortest_flush: int
    """Shorter runs are mostly partial lines, which cannot be streamed."""
    longest_alternating_row: int
    """Between longer rows, two streams would no longer be in flight together."""

    prefetch: int
    transposed_prefetch: int
    """How much is read between a prefetch and its load. Too far ahead, rows a power of two apart evict each other."""

    round: int
    """What all of a stage's tasks move between them before any goes further."""
    smallest_chunk: int
    chunks_per_thread: int


@functools.cache
def tuning_for(target: Target) -> Tuning:
    level2 = min(target.level2_bytes, 2 << 20)  # a larger one is shared by a cluster of cores
    is_roomy = level2 >= 1 << 20
    # The lines in a transposed block's runs. With room, Zen gains most by longer writes, and Intel by longer reads.
    written, read = (8, 8) if not is_roomy else (32, 16) if target.cpu.startswith("znver") else (8, 32)
    return Tuning(
        unblocked_up_to=target.level1_bytes * 4,
        small_group=16 * LINE,
        # A server's last level is shared with many cores, so not all of it counts.
        streams_from=min(target.last_level_bytes, 32 << 20),
        streams_mostly_writes=target.cpu not in ("skylake-avx512", "cascadelake", "cooperlake"),
        largest_cell=target.level1_bytes // 2,
        block=target.level1_bytes // 2,
        staged_block=PAGE * 7 // 8,
        lagging_block=target.level1_bytes * 3 // 4,
        accumulate_block=level2 // 4,
        reduce_block=level2 // 8,
        transposed_run=written * LINE,
        source_run=read * LINE,
        largest_block=384 << 10 if is_roomy else min(level2 // 4, 128 << 10),
        shortest_flush=4 * LINE,
        longest_alternating_row=32 * LINE,
        prefetch=16 * LINE,
        transposed_prefetch=96 * LINE,
        round=level2 // 2,
        smallest_chunk=level2 // 2,
        chunks_per_thread=12,
    )
