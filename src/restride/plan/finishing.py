"""A piece whose leaves have all reached buffers, turned into a box."""

import functools

import numpy as np

from restride._support.dtypes import DType
from restride._support.layout import reach
from restride.plan.boxes import ExpressionBuilder
from restride.plan.buffers import Buffers
from restride.plan.model import Access, Box
from restride.plan.piece import DEST, RESULT, Piece


def box_of(piece: Piece, buffers: Buffers) -> Box:
    return _Finisher(piece, buffers).box()


class _Finisher:
    """A loop that stands for a run-time position becomes a table lookup, or a gather if the box computes it."""

    def __init__(self, piece: Piece, buffers: Buffers) -> None:
        self._piece, self._buffers = piece, buffers
        self._builder = ExpressionBuilder[Access]()
        self._values: dict[int, int] = {}
        self._dtypes: dict[int, DType] = {}
        self._loops = [loop for loop, tag in enumerate(piece.tags) if tag <= 0]
        self._looked_up: list[int] = []
        self._computed: list[int] = []
        for loop, tag in enumerate(piece.tags):
            if tag > 0 and piece.extents[loop] > 1:
                in_table = tag in piece.targets and buffers[self._buffer(tag)].role == "table"
                (self._looked_up if in_table else self._computed).append(loop)

    def box(self) -> Box:
        piece = self._piece
        self._evaluate()
        return Box(
            tuple([piece.extents[loop] for loop in self._loops]),
            self._access(DEST, piece.draft.buffer),
            self._builder.reads,
            self._builder.expression,
            tuple([self._access(piece.tags[loop], self._buffer(piece.tags[loop])) for loop in self._looked_up]),
            tuple([piece.extents[loop] - 1 for loop in self._looked_up]),
        )

    def _buffer(self, slot: int) -> int:
        target = self._piece.targets[slot]
        assert isinstance(target, int)
        return target

    def _access(self, slot: int, buffer: int) -> Access:
        offset, *steps = self._piece.rows[slot]
        lookups = tuple([(position, steps[loop]) for position, loop in enumerate(self._looked_up) if steps[loop]])
        strides = tuple([steps[loop] * (self._piece.extents[loop] > 1) for loop in self._loops])
        return Access(buffer, offset, strides, lookups)

    def _evaluate(self) -> None:
        """Write the steps that the result needs, each after its arguments."""
        piece, values, dtypes = self._piece, self._values, self._dtypes
        definitions = {step.slot: step for step in piece.steps}
        pending = [RESULT]
        while pending:
            slot = pending[-1]
            is_leaf = slot in piece.targets
            picking = [loop for loop in self._computed if piece.rows[slot][loop + 1]] if is_leaf else []
            args = [piece.tags[loop] for loop in picking] if is_leaf else definitions[slot].args
            missing = [arg for arg in reversed(args) if arg not in values]
            if missing:
                pending += missing
                continue
            pending.pop()
            if is_leaf:
                access = self._access(slot, self._buffer(slot))
                dtypes[slot] = self._buffers[access.buffer].dtype
                values[slot] = (
                    self._gather(slot, access, picking) if picking else self._builder.read(access, dtypes[slot])
                )
            elif (dtype := definitions[slot].dtype) is None:
                values[slot], dtypes[slot] = values[args[0]], dtypes[args[0]]
            else:
                values[slot] = self._builder.step(definitions[slot].op, dtype, [values[arg] for arg in args])
                dtypes[slot] = dtype

    def _gather(self, slot: int, access: Access, loops: list[int]) -> int:
        """Each position is clamped here, so the read stays in its buffer whatever the data holds."""
        piece, builder = self._piece, self._builder
        steps = [piece.rows[slot][loop + 1] for loop in loops]
        low, high = reach([piece.extents[loop] for loop in loops], steps)
        signed = np.dtype("int32" if high - low < 2**31 else "int64")

        def integer(value: int, dtype: DType) -> int:
            return builder.read(Access(self._buffers.integer(value, dtype), 0, (0,) * len(self._loops)), dtype)

        def distance(loop: int, step: int) -> int:
            value, dtype, last = self._values[piece.tags[loop]], self._dtypes[piece.tags[loop]], piece.extents[loop] - 1
            assert dtype.kind == "u"
            if last < np.iinfo(dtype).max:
                value = builder.step("minimum", dtype, (value, integer(last, dtype)))
            value = builder.step("cast", signed, (value,))
            return value if step == 1 else builder.step("multiply", signed, (value, integer(step, signed)))

        offset = functools.reduce(lambda *pair: builder.step("add", signed, pair), map(distance, loops, steps))
        dtype = self._dtypes[slot]
        return builder.step(
            "gather", dtype, (builder.read(access._replace(gathered=(low, high)), dtype, "address"), offset)
        )
