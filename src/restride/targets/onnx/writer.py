"""The state of one export: the value that each node has become."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride.graph import Extent, Node, dims
from restride.targets.onnx.builder import Builder, Value
from restride.targets.onnx.extents import Extents


class Written(NamedTuple):
    """A node's value. Along the axes in `thin` it may have extent 1, and is yet to be broadcast."""

    value: Value
    thin: frozenset[int] = frozenset()


class Writer:
    """Operators are merged by reaching back past the previous one, which is dropped if nothing else reads it."""

    def __init__(self, builder: Builder, symbols: dict[str, Value]) -> None:
        self.builder, self.op, self.constant = builder, builder.op, builder.constant
        self.written: dict[Node, Written] = {}
        self.extents = Extents(builder, symbols, self.value)
        self._origins: dict[tuple[str, Value], tuple[Value, Any]] = {}

    def value(self, node: Node) -> Value:
        """The node at its full shape."""
        value, thin = self.written[node]
        return self.expand(value, [n if axis in thin else 1 for axis, n in enumerate(node.shape)]) if thin else value

    def expand(self, x: Value, shape: Sequence[Extent]) -> Value:
        # ONNX Runtime takes an Expand from 1 to a constant 0 for one that does nothing, and removes it.
        empty = [axis for axis, extent in enumerate(shape) if extent == 0]
        x = self.op("Expand", x, self.extents.vector([1 if extent == 0 else extent for extent in shape]))
        zeros = self.constant([0] * len(empty))
        return self.op("Slice", x, zeros, zeros, self.constant(empty)) if empty else x

    def reshape(self, x: Value, shape: Sequence[Extent]) -> Value:
        x, _ = self.origin("Reshape", x, None)
        if x.name in self.builder.constants and all(isinstance(extent, int) for extent in shape):
            array = self.builder.constants[x.name]
            if array.size == dims.product(shape):
                return self.constant(array.reshape(tuple(map(int, shape))), x.dtype)
        return self.remember("Reshape", self.op("Reshape", x, self.extents.vector(shape), allowzero=1), x, None)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        x, earlier = self.origin("Transpose", x, range(len(axes)))
        order = [earlier[axis] for axis in axes]
        return (
            x if order == sorted(order) else self.remember("Transpose", self.op("Transpose", x, perm=order), x, order)
        )

    def origin(self, kind: str, x: Value, default: Any) -> tuple[Value, Any]:
        """The input and arguments of the operator that made `x`, if it is of this kind; else `x` and `default`."""
        return self._origins.get((kind, x), (x, default))

    def remember(self, kind: str, result: Value, x: Value, arguments: Any) -> Value:
        self._origins[kind, result] = x, arguments
        return result
