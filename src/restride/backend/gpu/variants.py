"""What GPU code is specialised on, and the int32 records that hold everything else.

A kernel has one *variant* of its body for each kind of box in a stage. Each group of threads looks up its box's record,
and a thread finds its place in the box by multiplying, never dividing. A record keeps offsets within a box below
2**31 and adds them to a 64-bit base, so arrays of any size get 32-bit index arithmetic.
"""

from typing import Literal, NamedTuple

from restride.plan.model import Expression

GROUP, WARP = 256, 32
"""Threads in a group, and those among them that can exchange registers."""
VECTOR_BYTES, SECTOR = 16, 32
"""The widest load or store of one thread, and the bytes that memory moves as a unit."""
MASKED_READS = 31
"""How many reads have a bit in a record's ALIGNED word. Later ones are never loaded as vectors."""
TILE_WIDTH, TILE_HEIGHT = 64, 64
"""A transposed tile's extent along the destination and along the source."""

# A record's header. Operands follow, then two words for each lookup's step, then the loops from the inside out.
VARIANT, ITEMS, ROUND_ITEMS, FIRST_GROUP, RANK, INNER_EXTENT, REPEAT_EXTENT, REPEAT_STEP, ALIGNED, HEADER = range(10)
# An operand. The base takes two words.
SLOT, BASE, _, INNER_STRIDE, REPEAT_STRIDE, OPERAND = range(6)
# A loop. Its stride for each walker follows.
EXTENT, MAGIC, SHIFT, LOOP = range(4)

# A halo group's table begins with its runs, each of which ends with its counts. At RUN_RECORDS lie, for each stage,
# its number of boxes and then their records.
RUN_START, RUN_STOP, RUN_RECORDS, RUN_STAGES, RUN_COUNTS = range(5)
# The header of such a record. Each operand's slot and base follow, then two words for each walker's move on each of
# the run's loops, then the loops from the inside out.
_, STRIP_SIZE, STRIP_ITEMS, STRIP_THREAD, STRIP_HEADER = range(5)
STRIP_OPERAND = BASE + 2


class Family(NamedTuple):
    """Boxes that differ only in numbers. Operands are the destination, the reads, then the tables.

    `slots` has each operand's kernel argument, or None where that differs between boxes. Operands with equal strides
    share a *walker*, which is an offset from their bases; a single value has the walker None.
    """

    expression: Expression
    slots: tuple[int | None, ...]
    walkers: tuple[int | None, ...]
    lookups: tuple[tuple[int, ...], ...]
    """For the destination and each read, the tables that it looks up."""

    @property
    def walker_count(self) -> int:
        """With two more than the operands use: a thread's index on the inner loop and on the repeat loop."""
        return len(set(self.walkers) - {None}) + 2

    @property
    def leaders(self) -> list[int]:
        """The first operand of each walker."""
        return [self.walkers.index(walker) for walker in range(len(set(self.walkers) - {None}))]

    @property
    def loops_at(self) -> int:
        return HEADER + OPERAND * len(self.slots) + 2 * sum(map(len, self.lookups))


class Variant(NamedTuple):
    """One body. A thread takes `width` neighbours on the inner loop, at `repeats` places on the repeat loop.

    That is one *item* of a box, except that a tile is one item of a whole group, and a total one item of a `team`
    of neighbouring threads in each of so many `warps`. Such a thread has `repeats` terms in flight.

    - `linear` writes its neighbours as one vector.
    - `planes` loads `repeats` interleaved channels of the read `transposed` as vectors, and writes one to each plane.
    - `tiled` passes the read `transposed` through a shared tile, so that both sides are coalesced.
    - `gather` combines the terms of one cell of an accumulate stage with `axes` merged axes.
    - `reduce` combines into one total by `reduce`, over `axes` reducing loops and with `accumulators`. Its record ends
      with each of those loops' extent, and then two words for each operand's stride.
    - `scan` carries one total, whose parts are the reads `totals`. Its record ends with two words each for the number
      of terms, the distance to where the total is left, and each operand's stride.
    - `strip` computes a box of `axes` loops in a halo group, whose runs have `cuts` loops. The operands that are `held`
      lie in `workspace` bytes of shared memory.

    `steady` lists walkers that stand still, as (walker, 0) on the inner loop and (walker, 1) on the repeat loop.
    """

    mode: Literal["linear", "planes", "tiled", "gather", "reduce", "scan", "strip"]
    family: Family
    width: int = 1
    repeats: int = 1
    transposed: int = 0
    axes: int = 0
    team: int = 1
    warps: int = 1
    steady: tuple[tuple[int | None, int], ...] = ()
    reduce: str = ""
    accumulators: int = 1
    totals: tuple[int, ...] = ()
    held: tuple[bool, ...] = ()
    cuts: int = 0
    workspace: int = 0


def magic(divisor: int) -> tuple[int, int]:
    """`n // divisor` is `(high_word(n * m) + n) >> shift` for every n below 2**31. Gives m and the shift."""
    shift = (divisor - 1).bit_length()
    return ((1 << shift) - divisor << 32) // divisor + 1, shift
