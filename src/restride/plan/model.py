"""What a plan is made of. Offsets and strides count bytes from a buffer's first element."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from restride._support.dtypes import Array, DType

Role: TypeAlias = Literal["source", "output", "temporary", "region", "table", "constant", "iota"]


class Buffer(NamedTuple):
    """An array that a plan reads or writes.

    A `region` is a dense copy of the part `detail` (a tuple of slices) of the source at `origin`. A `table`
    holds the checked starts of the plan's table at `origin`. A `constant` holds the array `detail`, an `iota`
    counts up from 0, and a `temporary` has in `detail` the reason why it is needed.
    """

    role: Role
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    origin: int = 0
    detail: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Access(NamedTuple):
    """The address `offset + sum(index * stride)` in a buffer, with one stride for each loop of a box.

    Each of `lookups` is `(position, step)`, and adds `step` times the value of the box's table at `position`.
    """

    buffer: int
    offset: int
    strides: tuple[int, ...]
    lookups: tuple[tuple[int, int], ...] = ()


class Step(NamedTuple):
    """One value of an expression, made from the earlier values at `args`.

    `op` is `read` (args: the position of a read), `cast`, a NumPy function's name, or `interleave`, which
    only ends an expression and writes its operands to consecutive elements.
    """

    op: str
    dtype: DType
    args: tuple[int, ...]


Expression: TypeAlias = tuple[Step, ...]


class Box(NamedTuple):
    """A loop nest that writes an expression of its reads. `tables` read int64 values, each from 0 to its limit."""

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
        by_position = {step.args[0]: step.dtype for step in self.expression if step.op == "read"}
        return [by_position[position] for position in range(len(self.reads))]

    @property
    def bytes_written(self) -> int:
        return math.prod(self.extents) * self.lanes * self.dtype.itemsize

    def with_accesses(self, extents: tuple[int, ...], accesses: list[Access]) -> "Box":
        reads = len(self.reads) + 1
        return Box(
            extents, accesses[0], tuple(accesses[1:reads]), self.expression, tuple(accesses[reads:]), self.limits
        )


class WriteStage(NamedTuple):
    """Boxes that between them write each element of one buffer once."""

    buffer: int
    boxes: tuple[Box, ...]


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


Stage: TypeAlias = WriteStage | AccumulateStage


class Table(NamedTuple):
    """Run-time starts: the graph node that gives them, and what makes them valid."""

    starts: Any
    axes: tuple[int, ...]
    extents: tuple[int, ...]
    window: tuple[int, ...]
    bounds: str


class Plan(NamedTuple):
    """Stages in the order in which they run. Buffers are the sources, then the outputs, then the rest.

    With `in_place`, the output is also a source, so no element may be computed twice.
    """

    buffers: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    tables: tuple[Table, ...]
    in_place: bool = False

    def with_role(self, role: Role) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role == role]

    @property
    def dtypes(self) -> set[DType]:
        expressions = {box.expression for stage in self.stages for box in stage.boxes}
        return {step.dtype for expression in expressions for step in expression}
