"""What a plan is made of. Offsets and strides count bytes from a buffer's first element."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from restride._support.bands import Pass
from restride._support.dtypes import Array, DType
from restride._support.layout import reach

Role: TypeAlias = Literal[
    "source", "output", "temporary", "small", "totals", "strip", "region", "table", "constant", "iota"
]
Strides: TypeAlias = tuple[int, ...]

SCRATCH_ROLES = ("temporary", "small", "totals")
"""Buffers that stages write, and that are freed after their last read."""
LEAVES = ("read", "address")
"""Steps whose argument is the position of an access, and not of an earlier step."""


class Buffer(NamedTuple):
    """An array that a plan reads or writes.

    - A dense `output` may have another shape than the result that it holds, with the same cells in the same order.
    - A `temporary` holds a value that could not be fused, and costs a pass. `reason` says why.
    - A `small` one holds a value far smaller than the work that reads it, and `totals` are a reduction's.
    - A `strip` is never held whole: a resized array, or what one stage of a halo group hands to another.
    - A `region` is a dense copy of the part `region` of the source at `origin`.
    - A `table` holds the checked starts of the plan's table at `origin`.
    - A `constant` holds `value`, and an `iota` counts up from 0.
    """

    role: Role
    shape: tuple[int, ...]
    strides: Strides
    dtype: DType
    origin: int = 0
    region: tuple[slice, ...] = ()
    value: Array | None = None
    reason: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Access(NamedTuple):
    """The address `offset + sum(index * stride)` in a buffer, with one stride for each loop of a box.

    Each of `lookups` is `(position, step)`, and adds `step` times the value of the box's table at `position`.
    `gathered` is the least and the greatest offset that a `gather` step may add.
    """

    buffer: int
    offset: int
    strides: Strides
    lookups: tuple[tuple[int, int], ...] = ()
    gathered: tuple[int, int] = (0, 0)

    def moved(self, offset: int, strides: Strides) -> "Access":
        return Access(self.buffer, offset, strides, self.lookups, self.gathered)


class Step(NamedTuple):
    """One value of an expression, made from the earlier values at `args`.

    `op` is `cast`, the name of a scalar operation, or one of these:

    - `read` is the element at one of the box's `reads`, and `address` is its place. Their arg is its position there.
    - `gather` takes an address and a signed number of bytes, and is the element that far from the address.
    - `store` takes an address and a value, and writes the value there after all of the index's reads.
    - `same` only ends an expression, and repeats an earlier value.
    - `interleave` only ends an expression, and writes its operands to consecutive elements.
    """

    op: str
    dtype: DType
    args: tuple[int, ...]


Expression: TypeAlias = tuple[Step, ...]


class Box(NamedTuple):
    """A loop nest that writes the last value of an expression to `dest`.

    `reads` are the accesses that the expression names. `tables` read int64 values, each from 0 to its limit.
    """

    extents: tuple[int, ...]
    dest: Access
    reads: tuple[Access, ...]
    expression: Expression
    tables: tuple[Access, ...] = ()
    limits: tuple[int, ...] = ()

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.dest, *self.reads, *self.tables)

    @property
    def dtype(self) -> DType:
        return self.expression[-1].dtype

    @property
    def lanes(self) -> int:
        """How many consecutive elements each index writes."""
        last = self.expression[-1]
        return len(last.args) if last.op == "interleave" else 1

    @property
    def read_dtypes(self) -> list[DType]:
        by_position = {step.args[0]: step.dtype for step in self.expression if step.op in LEAVES}
        return [by_position[position] for position in range(len(self.reads))]

    @property
    def stores(self) -> list[int]:
        """The positions of those `reads` that are further destinations."""
        return [self.expression[step.args[0]].args[0] for step in self.expression if step.op == "store"]

    @property
    def inputs(self) -> Sequence[Access]:
        """The accesses whose elements are read."""
        stores = self.stores
        return [read for position, read in enumerate(self.reads) if position not in stores] if stores else self.reads

    @property
    def reducing(self) -> list[int]:
        """The loops on which the destination stands still."""
        return [loop for loop, stride in enumerate(self.dest.strides) if not stride]

    def span(self, access: Access) -> tuple[int, int]:
        """The least and greatest byte offsets of an access's elements, whatever the tables and the data hold."""
        low, high = reach(self.extents, access.strides, access.offset)
        for position, step in access.lookups:
            low, high = low + min(step, 0) * self.limits[position], high + max(step, 0) * self.limits[position]
        return low + access.gathered[0], high + access.gathered[1]

    @property
    def bytes_written(self) -> int:
        return math.prod(self.extents) * self.lanes * self.dtype.itemsize

    def with_accesses(self, extents: tuple[int, ...], accesses: list[Access]) -> "Box":
        reads = len(self.reads) + 1
        return Box(
            extents, accesses[0], tuple(accesses[1:reads]), self.expression, tuple(accesses[reads:]), self.limits
        )


class WriteStage(NamedTuple):
    """Boxes that between them write each element of one buffer once, and through `store` steps those of `also`.

    A `partial` stage leaves the rest of its buffers as they were. One that works `in_place` reads elements that it
    writes, so no element may be computed twice.
    """

    buffer: int
    boxes: tuple[Box, ...]
    also: tuple[int, ...] = ()
    partial: bool = False
    in_place: bool = False


class ReduceStage(NamedTuple):
    """Boxes, in order, that combine their values by `reduce` into the totals that a buffer already holds.

    A box's reducing loops come first, and run in C order, so every backend gives the same bits. Where a box has several
    `accumulators`, each run of its last reducing loop is combined before it meets the total. Term `i` goes to
    accumulator `i % count`, and a last, incomplete group goes to the last accumulators. Then the second half of the
    accumulators is combined into the first, until one is left.
    """

    buffer: int
    boxes: tuple[Box, ...]
    reduce: str
    accumulators: tuple[int, ...]


class MergedAxis(NamedTuple):
    """An axis of an accumulate stage's destination on which windows may overlap.

    Tap `t` of window `i` lands on cell `start(i) + t * dilation - origin`, and is dropped outside `size`.
    `start(i)` is `min(i * step, last)`, or comes from the stage's table. `i` and `t` are loops of the stage's box.
    """

    size: int
    dest_stride: int
    origin: int
    window_loop: int
    tap_loop: int
    step: int = 1
    dilation: int = 1
    last: int = 0


class AccumulateStage(NamedTuple):
    """Windows combined by `reduce`, in C order of the windows.

    `box` computes the windows' values; its destination strides are 0 on the loops that `axes` name.
    """

    buffer: int
    box: Box
    axes: tuple[MergedAxis, ...]
    reduce: str
    fill: Array
    table: int | None

    @property
    def boxes(self) -> tuple[Box, ...]:
        return (self.box,)

    @property
    def free_loops(self) -> list[int]:
        """The loops that map one to one onto the destination's other axes."""
        merged = {loop for axis in self.axes for loop in (axis.window_loop, axis.tap_loop)}
        return [loop for loop in range(len(self.box.extents)) if loop not in merged]


class ResampleStage(NamedTuple):
    """An array that is resized a strip at a time, and a write stage that reads it as the strips are made.

    `source` computes the array, with a loop for each of its axes. Its destination only names the `strip` buffer, which
    stands for the result of `passes`. Where the stage `picks`, each pass copies one tap.
    """

    source: Box
    passes: tuple[Pass, ...]
    picks: bool
    writes: WriteStage

    @property
    def buffer(self) -> int:
        return self.writes.buffer

    @property
    def strip(self) -> int:
        return self.source.dest.buffer

    @property
    def boxes(self) -> tuple[Box, ...]:
        return (self.source, *self.writes.boxes)


class ScanStage(NamedTuple):
    """Boxes, in order, that keep a running total along their first loop, and write each of their elements once.

    One step combines a read of `totals` with a term. At each later index, that read is the step's value at the index
    before. Where a box's entry in `ends` is not 0, it leaves its last totals so many bytes past its read of them.
    """

    buffer: int
    boxes: tuple[Box, ...]
    totals: int
    ends: tuple[int, ...]


class StripRun(NamedTuple):
    """Strips that differ only in their place. Every box begins with the loops `counts`, which pick a strip.

    One strip goes through all `stages` in order. Offsets into `strip` buffers count from its thread's workspace.
    """

    counts: tuple[int, ...]
    stages: tuple[WriteStage | ReduceStage, ...]

    @property
    def strips(self) -> int:
        return math.prod(self.counts)


class GroupStage(NamedTuple):
    """A halo group: `runs` do what its `members` would, a strip at a time. Strips may run in any order, or at once.

    The members are over whole buffers. They say what is computed, and are never run.
    """

    members: tuple[WriteStage | ReduceStage, ...]
    runs: tuple[StripRun, ...]
    written: tuple[int, ...]
    workspace_bytes: int
    in_place: bool

    @property
    def buffer(self) -> int:
        return self.written[0]

    @property
    def boxes(self) -> tuple[Box, ...]:
        return tuple([box for member in self.members for box in member.boxes])


Stage: TypeAlias = WriteStage | ReduceStage | AccumulateStage | ResampleStage | ScanStage | GroupStage


def ungrouped(stages: Sequence[Stage]) -> list[Stage]:
    return [each for stage in stages for each in (stage.members if isinstance(stage, GroupStage) else (stage,))]


def written_buffers(stage: Stage) -> tuple[int, ...]:
    if isinstance(stage, GroupStage):
        return stage.written
    stage = stage.writes if isinstance(stage, ResampleStage) else stage
    return (stage.buffer, *stage.also) if isinstance(stage, WriteStage) else (stage.buffer,)


class Table(NamedTuple):
    """The run-time starts of some windows, with a column for each of `axes`, and what makes them valid."""

    windows: int
    axes: tuple[int, ...]
    extents: tuple[int, ...]
    window: tuple[int, ...]
    bounds: str


class Plan(NamedTuple):
    """Stages in the order in which they run. Buffers are the sources, then the outputs, then the rest."""

    buffers: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    tables: tuple[Table, ...]

    def with_role(self, role: Role) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role == role]

    @property
    def dtypes(self) -> set[DType]:
        expressions = {box.expression for stage in self.stages for box in stage.boxes}
        return {step.dtype for expression in expressions for step in expression}
