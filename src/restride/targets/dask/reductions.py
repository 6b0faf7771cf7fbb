"""Reductions across chunks, as trees of tasks, so that no task holds a whole axis."""

from collections.abc import Sequence
from typing import NamedTuple

from restride.graph import Node, Reduce
from restride.targets.dask.chunks import Sizes, regular

_FAN_IN = 16


class Level(NamedTuple):
    """One level of a tree. Each chunk of its operand, as `chunks` cuts that, becomes one cell on each of `axes`."""

    op: str
    axes: tuple[int, ...]
    chunks: tuple[Sizes, ...]

    @property
    def result_chunks(self) -> tuple[Sizes, ...]:
        return tuple((1,) * len(sizes) if axis in self.axes else sizes for axis, sizes in enumerate(self.chunks))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.result_chunks))

    def operand_cells(self, cells: Sequence[range]) -> list[range]:
        """The cells of the operand behind one chunk of the result."""
        return [
            range(sum(sizes[: part.start]), sum(sizes[: part.stop])) if axis in self.axes else part
            for axis, (part, sizes) in enumerate(zip(cells, self.chunks))
        ]

    def applied(self, chunk: Node) -> Node:
        return Reduce((chunk,), tuple(1 if axis in self.axes else n for axis, n in enumerate(chunk.shape)), self.op)


def levels(node: Reduce, chunks: Sequence[Sizes]) -> list[Level]:
    """The tree for a reduction whose operand has these chunks; none where no chunk boundary crosses it."""
    axes = tuple(axis for axis, extent in enumerate(node.shape) if extent != node.x.shape[axis])
    cut = tuple(tuple(filter(None, sizes)) for sizes in chunks)
    if 0 in node.x.shape or all(len(cut[axis]) == 1 for axis in axes):
        return []
    tree = [Level(node.op, axes, cut)]
    while tree[-1].shape != node.shape:
        grouped, room = list(tree[-1].result_chunks), _FAN_IN
        for axis in axes:
            count = len(grouped[axis])
            grouped[axis], room = regular(count, room), room // min(count, room)
        tree.append(Level(node.op, axes, tuple(grouped)))
    return tree
