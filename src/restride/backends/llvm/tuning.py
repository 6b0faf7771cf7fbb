"""The scheduler's cost model: every number that decides how a stage is walked, derived from the target."""

from typing import NamedTuple

from restride.backends.llvm.target import Target


class Tuning(NamedTuple):
    """All in bytes."""

    unblocked_up_to: int
    """A stage this small stays in cache whatever the order, so its boxes run one after another."""
    streams_from: int
    """A stage that moves this much cannot stay in cache, so its stores bypass it."""
    block: int
    """What a block writes straight to the destination."""
    staged_block: int
    """What a block writes before it is flushed. Small, so that the next loads overlap the streaming stores."""
    shortest_flush: int
    """Shorter runs are mostly partial lines, which cannot be streamed."""
    turned_run: int
    """The runs that a block writes and reads, where the destination's order is not the source's."""
    largest_block: int
    prefetch: int
    turned_prefetch: int
    """How much is read between a prefetch and its load. Too far ahead, rows a power of two apart evict each other."""
    accumulate_block: int
    """What stays in cache while overlapping windows are added to it."""
    round: int
    """What all of a stage's jobs move between them before any goes further."""
    smallest_chunk: int
    chunks_per_thread: int
    cell: int
    """The largest stretch of the destination in which several boxes are walked as one."""


def tuning_for(target: Target) -> Tuning:
    return Tuning(
        unblocked_up_to=target.level1_bytes * 4,
        # A server's last level is shared with many cores, so not all of it counts.
        streams_from=min(target.last_level_bytes, 32 << 20),
        block=target.level1_bytes // 2,
        staged_block=target.level1_bytes // 4,
        shortest_flush=256,
        turned_run=512,
        largest_block=min(target.level2_bytes // 4, 128 << 10),
        prefetch=1024,
        turned_prefetch=6144,
        accumulate_block=target.level2_bytes // 4,
        round=target.level2_bytes // 2,
        smallest_chunk=32 << 10,
        chunks_per_thread=8,
        cell=target.level1_bytes // 2,
    )
