"""Boxes that share memory sectors, rewritten as one box that writes whole sectors.

A store that fills only part of a 32-byte sector makes the GPU read the rest from memory. A padded row, whose borders
and interior are boxes of their own, would pay that all along its length. Such boxes repeat one cell many times, so a
small table can say where each element of the cell comes from, and threads can then follow the destination alone.
"""

import math
from collections.abc import Sequence

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.layout import every_offset
from restride.backend.gpu.variants import SECTOR
from restride.backend.groups import Group, group_boxes
from restride.backend.lowering.writer import UINT8
from restride.plan.boxes import ExpressionBuilder, canonical, factored, section
from restride.plan.model import Access, Box

LEAST_BYTES = 8 << 20
_MAX_CELL_BYTES = 256 << 10
_MAX_TABLE_ELEMENTS = 1 << 18
_LEAST_REPEATS = 8
_MAX_ORIGINS = 3


class Patterns:
    """Rewrites boxes, and gathers the tables that they need into the contents of one further buffer."""

    def __init__(self, buffer: int, dest_address: int) -> None:
        self._buffer, self._dest_address = buffer, dest_address
        self._tables: list[bytes] = []

    @property
    def contents(self) -> Array:
        return np.frombuffer(b"".join(self._tables), np.int64)

    def rewrite(self, boxes: list[Box]) -> tuple[list[Box], list[Box]]:
        """The boxes that stay as they are, and new ones whose last loop runs over a table."""
        if sum(box.bytes_written for box in boxes) < LEAST_BYTES:
            return boxes, []
        plain: list[Box] = []
        patterned = []
        for group in group_boxes(boxes, _MAX_CELL_BYTES, _MAX_CELL_BYTES):
            cells = self._cells_per_table(group)
            if not cells:
                plain += map(canonical, group.boxes)
                continue
            loop, extent = group.shared - 1, group.boxes[0].extents[group.shared - 1]
            whole = extent - extent % cells
            plain += [canonical(section(box, loop, whole, extent)) for box in group.boxes if whole < extent]
            members = [factored(section(box, loop, 0, whole), loop, cells) for box in group.boxes]
            patterned.append(self._joined(group._replace(boxes=members, cell_bytes=cells * group.cell_bytes)))
        return plain, patterned

    def _cells_per_table(self, group: Group) -> int:
        """How many cells make whole sectors, or 0 where a table would not help."""
        first, shared = group.boxes[0], group.shared
        alike = all(box.expression == first.expression and not box.tables for box in group.boxes)
        alike = alike and not any(step.op == "address" for step in first.expression)
        if len(group.boxes) == 1 or not shared or not alike or first.lanes > 1 or all(map(_fills_sectors, group.boxes)):
            return 0
        cells = SECTOR // math.gcd(group.cell_bytes, SECTOR)
        *outer, stride = first.dest.strides[:shared]
        aligned = not any(step % SECTOR for step in (self._dest_address + group.cell_offset, stride * cells, *outer))
        repeats = first.extents[shared - 1] >= _LEAST_REPEATS * cells and (cells == 1 or stride == group.cell_bytes)
        small = cells * group.cell_bytes <= _MAX_TABLE_ELEMENTS * first.dtype.itemsize
        few = all(len(_origins(group, read)) <= _MAX_ORIGINS for read in range(len(first.reads)))
        return cells if aligned and repeats and small and few else 0

    def _joined(self, group: Group) -> Box:
        first, shared = group.boxes[0], group.shared
        itemsize, builder = first.dtype.itemsize, ExpressionBuilder[Access]()
        length = group.cell_bytes // itemsize
        tables: list[Access] = []

        def in_first_cell(box: Box, access: Access) -> Array:
            return every_offset(box.extents[shared:], access.strides[shared:], access.offset)

        def chosen(read: int, dtype: DType) -> int:
            """One read of the boxes as a lookup in each of its origins, of which masks keep one."""
            value = None
            for (buffer, strides), members in _origins(group, read).items():
                offsets, mask = np.full(length, members[0].reads[read].offset), np.zeros(length, UINT8)
                for box in members:
                    places = (in_first_cell(box, box.dest) - group.cell_offset) // itemsize
                    offsets[places], mask[places] = in_first_cell(box, box.reads[read]), 1
                access = Access(buffer, int(offsets.min()), (*strides, 0))
                if np.ptp(offsets):
                    access = access._replace(lookups=((len(tables), 1),))
                    tables.append(self._stored(offsets - offsets.min(), shared))
                own = builder.read(access, dtype)
                if value is not None:
                    own = builder.step("where", dtype, (builder.read(self._stored(mask, shared), UINT8), own, value))
                value = own
            assert value is not None
            return value

        values: list[int] = []
        for op, dtype, args in first.expression:
            operands = args if op in ("read", "literal") else [values[arg] for arg in args]
            values.append(chosen(args[0], dtype) if op == "read" else builder.step(op, dtype, operands))
        dest = Access(first.dest.buffer, group.cell_offset, (*first.dest.strides[:shared], itemsize))
        return Box((*first.extents[:shared], length), dest, builder.reads, builder.expression, tuple(tables))

    def _stored(self, values: Array, shared: int) -> Access:
        offset = sum(map(len, self._tables))
        self._tables.append(values.tobytes().ljust(values.nbytes + -values.nbytes % 16))
        return Access(self._buffer, offset, (*[0] * shared, values.itemsize))


def _fills_sectors(box: Box) -> bool:
    *outer, inner = box.dest.strides
    return inner == box.dtype.itemsize and not any(
        n % SECTOR for n in (box.dest.offset, inner * box.extents[-1], *outer)
    )


def _origins(group: Group, read: int) -> dict[tuple[int, Sequence[int]], list[Box]]:
    """The boxes whose reads can share a table: those of one buffer that move alike from cell to cell."""
    found: dict[tuple[int, Sequence[int]], list[Box]] = {}
    for box in group.boxes:
        found.setdefault((box.reads[read].buffer, box.reads[read].strides[: group.shared]), []).append(box)
    return found
