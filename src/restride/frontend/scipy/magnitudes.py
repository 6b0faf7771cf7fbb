"""Whether an array holds only finite numbers, told where possible without computing it.

SciPy's running sums and running extremes treat NaN in ways that no window does. Finished arrays are looked at, and the
least and greatest values that they hold are carried through the lines of the log.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.layout import address_of
from restride.frontend.log.library import LARGE
from restride.frontend.log.lines import Line
from restride.frontend.log.log import Log
from restride.frontend.log.memories import Memory
from restride.frontend.log.operations import Layout
from restride.frontend.numpy.placing import Places, layout_of, root_of
from restride.frontend.scipy.routines import Routine
from restride.graph import Broadcast, Cast, Concat, Crops, Map, Node, Reshape, Slice, Source, Transpose, Unfold, walk
from restride.graph.scalars import SCALARS

Ends: TypeAlias = tuple[float, float]
"""The least and the greatest value. Both are finite, or else nothing is known."""

_UNKNOWN: Ends = -math.inf, math.inf
_LONGEST_CHAIN = 32  # lines
# While no operand passes through zero, each of these has its least and its greatest value at a corner.
_AT_CORNERS = frozenset(
    {
        "add",
        "subtract",
        "multiply",
        "divide",
        "negative",
        "absolute",
        "minimum",
        "maximum",
        "sqrt",
        "rint",
        "floor",
        "ceil",
    }
)


class Magnitudes:
    def __init__(self, log: Log, places: Places) -> None:
        self._log, self._places = log, places
        self._memories: list[Memory] | None = None
        self._lines: list[Line] = []
        self._known: dict[object, Ends] = {}

    def is_finite(self, array: Array) -> bool:
        """It flushes if the lines do not tell."""
        memory = self._places.find(array) if array.dtype.kind == "f" else None
        if memory is not None and memory.is_written:
            if memory is self._log.memory_of(root_of(array)) and self._of_late(array, memory) != _UNKNOWN:
                return True
            self._log.flush()
        self._follow_log()
        return self._measured(array) != _UNKNOWN

    def forget(self) -> None:
        """What is found holds only while the log has a line that reads the array, since no write then goes unseen."""
        self._known = {}

    def _follow_log(self) -> None:
        if self._memories is not self._log.memories:
            self._memories, self._known = self._log.memories, {}

    def _measured(self, array: Array) -> Ends:
        if array.dtype.kind != "f" or not array.size:
            return _whole(array.dtype)
        key = address_of(array), layout_of(array)
        if key not in self._known or array.size < LARGE:  # of a small one, a line may hold a copy
            self._known[key] = _ends([array.min(), array.max()])
        return self._known[key]

    def _of_late(self, array: Array, memory: Memory) -> Ends:
        self._follow_log()
        self._lines = self._log.lines()
        try:
            with np.errstate(all="ignore"):
                offset = address_of(array) - memory.address
                return self._before(len(self._lines), memory, offset, layout_of(array))
        finally:
            self._lines = []

    def _before(self, position: int, memory: Memory, offset: int, layout: Layout, depth: int = 0) -> Ends:
        """Those of a view, as the line at `position` finds it."""
        if layout[2].kind != "f":
            return _whole(layout[2])
        if layout[2] != memory.layout[2] or memory.is_shared or memory.is_selection or depth > _LONGEST_CHAIN:
            return _UNKNOWN
        found: list[float] = []
        for at in reversed(range(position)):
            line = self._lines[at]
            if memory in line.written:
                found += self._of_line(at, depth + 1)
                operation = line.operation
                place = -1 if operation.form.target is None else operation.form.target
                if operation.layouts[place][2] != layout[2]:
                    return _UNKNOWN
                if (line.memories[place], line.offsets[place], operation.layouts[place]) == (memory, offset, layout):
                    return _ends(found)
        return _ends([*found, *((0, 0) if memory.is_late else self._measured(memory.array(offset, layout)))])

    def _of_line(self, position: int, depth: int) -> Ends:
        if position not in self._known:
            operation, memories, offsets = self._lines[position]
            routine = getattr(operation.form, "function", None)
            views = [*zip(memories, offsets, operation.operands)]
            if isinstance(routine, Routine):
                given = [(0, 0) if at == 1 else self._before(position, *view, depth) for at, view in enumerate(views)]
                largest = math.inf if _UNKNOWN in given else routine.largest([max(-low, high) for low, high in given])
                self._known[position] = _ends(np.array([-2 * largest, 2 * largest], views[1][2][2]))
            else:
                sources, results, _ = operation.graph
                order = walk(results)
                found: dict[Node, Ends] = {
                    node: self._before(position, *view, depth) for node, view in zip(sources, views) if node in order
                }
                for node in order:
                    found[node] = found.get(node) or _of_node(node, [found[each] for each in node.operands])
                self._known[position] = _ends([end for node in results for end in found[node]])
        return self._known[position]


def _ends(values: Any) -> Ends:
    numbers = [*map(float, values)]
    return (min(numbers), max(numbers)) if all(map(math.isfinite, numbers)) else _UNKNOWN


def _whole(dtype: DType) -> Ends:
    if dtype.kind not in "biu":
        return _UNKNOWN
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _of_node(node: Node, operands: Sequence[Ends]) -> Ends:
    """Ends are computed in the node's own dtype. Rounding never changes an order, so they hold exactly."""
    if node.dtype.kind != "f":
        return _whole(node.dtype)
    if isinstance(node, Source):
        return (
            _ends([node.data.min(), node.data.max()])
            if isinstance(node.data, np.ndarray) and node.data.size
            else _UNKNOWN
        )
    if isinstance(node, Reshape | Transpose | Slice | Broadcast | Unfold | Crops):
        return operands[0]
    op = node.op if isinstance(node, Map) else None
    if isinstance(node, Concat) or op == "where":
        return _ends(itertools.chain(*operands[op == "where" :]))
    if _UNKNOWN in operands:
        return _UNKNOWN
    if isinstance(node, Cast):
        return _ends(np.array(operands[0], node.x.dtype).astype(node.dtype))
    if op is None or op not in _AT_CORNERS:
        return _UNKNOWN
    points = [(low, high, 0) if low < 0 < high else (low, high) for low, high in operands]
    return _ends(SCALARS[op].reference(*np.array([*itertools.product(*points)], node.dtype).T))
