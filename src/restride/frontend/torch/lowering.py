"""Turns operations into nodes. Views and writes are given their meaning here, so that the graph has neither.

Each value is a root, which owns its memory, or a chain of views from a root. Reading a view applies that chain to
the root's present node. Writing through a view undoes the chain, and gives the root a new node.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from restride import ops
from restride._support.dtypes import is_inexact
from restride._support.errors import ShapeError
from restride.arrays.torch import LIBRARY, numpy_dtype
from restride.frontend.torch.operators import Call, Results, UnsupportedError, converted, extents, rule_of
from restride.frontend.torch.schemas import spelling
from restride.frontend.torch.tape import Operation, Position, SegmentCall, Tape, Value, substituted
from restride.graph import Node, Reshape, Slice, Source, Transpose, constant, rebuild, reshape, walk
from restride.graph.elementwise import Term
from restride.graph.movement import transpose
from restride.ops.assignment import updated
from restride.ops.indexing import Span
from restride.runtime import Shaped

_PROMOTE_THEMSELVES = frozenset({"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"})
_LARGEST_LITERAL = 1 << 12
_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"}
    | {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
)


class Lowering:
    """`sources` has the root that each source reads, at the time that its segment runs."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._read = {*tape.results, *[value for operation in tape.operations for value in operation.inputs]}
        self._roots: dict[Value, Value] = {}
        self._nodes: dict[Value, dict[Value, Node]] = {}
        self.sources: dict[Node, Value] = {}

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def is_view(self, value: Value) -> bool:
        return value in self._roots

    def add_view(self, operation: Operation) -> None:
        """Raises UnsupportedError if the view has no nodes."""
        root = self.root(operation.inputs[0])
        nodes = self._viewed(operation)
        self._roots.update(dict.fromkeys(operation.results, root))
        self._nodes[root].update(nodes)

    def node(self, value: Value) -> Node:
        root = self.root(value)
        nodes = self._nodes.get(root) or self._nodes.setdefault(root, {root: self._source(root)})
        missing, base = [], value
        while base not in nodes and base.made_by is not None:
            missing.append(base.made_by)
            base = base.made_by.inputs[0]
        for view in reversed(missing):
            nodes.update(self._viewed(view))
        return nodes[value]

    def set(self, root: Value, node: Node) -> None:
        self._nodes[root] = {root: node}

    def forget(self, root: Value) -> None:
        """From here on the root is read from memory."""
        self._nodes.pop(root, None)

    def changes(self, operation: Operation) -> dict[Value, Node]:
        """The new node of each root that an operation makes or writes. Raises UnsupportedError if it has none."""
        nodes = self._translated(operation)
        if not operation.written:
            return nodes
        ((target, node),) = nodes.items()
        return {self.root(target): self._written(target, node)}

    def _source(self, root: Value) -> Node:
        shape, _, dtype, device = root.layout
        if root.storage in self._tape.constants and root.layout.size <= _LARGEST_LITERAL and device.type == "cpu":
            return constant(LIBRARY.view(self._tape.captured[root]))
        source = Source((), shape, numpy_dtype(dtype))
        self.sources[source] = root
        return source

    def _viewed(self, operation: Operation) -> dict[Value, Node]:
        if operation.name == "as_strided.default":
            _check_dtypes(operation.inputs)
            nodes = {operation.results[0]: self._strided(operation)}
        else:
            nodes = self._translated(operation, is_view=True)
        if self.cuts_gradient(operation):
            return {value: ops.detach(node) for value, node in nodes.items()}
        return nodes

    def cuts_gradient(self, view: Operation) -> bool:
        cuts = view.name in ("detach.default", "view.dtype") or not view.mode.grad or view.mode.inference
        return cuts and view.inputs[0].storage in self._tape.differentiable and self._tape.has_gradients

    def _strided(self, operation: Operation) -> Node:
        (value,), (result,), root = operation.inputs, operation.results, self.root(operation.inputs[0])
        is_relative = len(operation.args) < 4 or operation.args[3] is None
        if not root.layout.is_dense or not (is_relative or not root.storage.external):
            raise UnsupportedError("views memory that its tensor does not cover")
        if operation.tracked and value is not root:
            raise UnsupportedError("is a strided view of a view, whose gradient is left to PyTorch")
        memory = transpose(self.node(root), root.layout.memory_order)
        try:
            return ops.strided(memory, result.layout.shape, result.layout.strides, result.offset - root.offset)
        except ShapeError:
            raise UnsupportedError("views memory that its tensor does not cover") from None

    def _translated(self, operation: Operation, *, is_view: bool = False) -> dict[Value, Node]:
        targets: Sequence[Value | None] = operation.written or operation.outputs
        first = next(filter(None, targets))
        _check_dtypes([*operation.inputs, *filter(None, targets)])

        def operand(value: Value | Position) -> Any:
            if isinstance(value, Position):
                return value.number
            follows = is_view or value in operation.tracked or value.storage not in self._tape.differentiable
            return self.node(value) if follows or not self._tape.has_gradients else ops.detach(self.node(value))

        options = {name: value for name, value in operation.kwargs.items() if name != "out"}
        args, options = substituted((operation.args, options), (Value, Position), operand)
        dtype = numpy_dtype(first.layout.dtype)
        call = Call(
            first.layout.shape, dtype, bool(operation.tracked) and is_inexact(dtype), first.layout.device.type == "cpu"
        )
        rule = rule_of(operation.name)
        results: Results
        try:
            if isinstance(operation.function, SegmentCall):
                results = _inlined(operation.function, args)
            elif rule is None:
                raise UnsupportedError("runs in PyTorch, between the fused parts")
            else:
                results = rule.translate(call, *args, **options)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            raise UnsupportedError(f"has arguments that are left to PyTorch ({error})") from error
        nodes = {}
        for value, result in zip(targets, [results] if isinstance(results, Node | Term) else results):
            node = result.node if isinstance(result, Term) else result
            if value is None or (node is None and value not in self._read):
                continue
            if node is None or node.shape != value.layout.shape:
                raise UnsupportedError("has a result that is left to PyTorch")
            nodes[value] = converted(node, numpy_dtype(value.layout.dtype))
        return nodes

    def _written(self, target: Value, new: Node) -> Node:
        root = self.root(target)
        whole = self.node(root)
        if target is root:
            return new
        if (box := _box(target, root)) is not None:
            spans, order = box
            moving = reshape(new, [extent for extent in new.shape if extent != 1])
            return updated(whole, spans, reshape(transpose(moving, order), [count for _, _, count in spans]))
        view = self.node(target)
        while view is not whole:
            if isinstance(view, Reshape):
                new = reshape(new, view.x.shape)
            elif isinstance(view, Transpose):
                new = transpose(new, np.argsort(view.axes).tolist())
            elif isinstance(view, Slice):
                spans = [(0, 1, extent) for extent in view.x.shape]
                spans[view.axis] = (view.start, view.step, view.count)
                new = updated(view.x, spans, new)
            else:
                raise UnsupportedError("writes through a view whose elements may overlap")
            view = view.x
        return new


def _check_dtypes(values: Sequence[Value]) -> None:
    for value in values:
        if str(value.layout.dtype).removeprefix("torch.") not in _DTYPES:
            raise UnsupportedError(f"has {value.layout.dtype} data, which is left to PyTorch")


def check_promotion(operation: Operation) -> None:
    """An operator that writes computes in its operands' dtype, and then casts. Most rules compute in the result's."""
    is_pointwise = torch.Tag.pointwise in getattr(operation.function, "tags", ())
    if (
        not operation.written
        or not is_pointwise
        or spelling(operation.function).removesuffix("_") in _PROMOTE_THEMSELVES
    ):
        return
    operands = [value.layout for value in operation.inputs if value.layout.shape or "out" in operation.kwargs]
    if any(layout.dtype not in (operation.written[0].layout.dtype, torch.bool) for layout in operands):
        raise UnsupportedError("writes another dtype than it reads, which is left to PyTorch")


def _inlined(call: SegmentCall, arrays: Sequence[object]) -> list[Node]:
    if call.segment.deciding:
        raise UnsupportedError("gives a shape that depends on the values")
    if any(node.dtype.kind == "c" for node in walk(call.segment.outputs)):
        raise UnsupportedError("computes with complex numbers, and so runs by itself")
    bound = call.segment.bind([Shaped(extents(a), a.dtype) if isinstance(a, Node) else a for a in arrays])
    fed: dict[Node, Node] = {
        source: a if isinstance(a, Node) else constant(a) for source, a in zip(bound.sources, arrays)
    }
    return rebuild(bound.outputs, lambda node: fed.get(node, node))


def _box(view: Value, root: Value) -> tuple[list[Span], list[int]] | None:
    """If a view takes one slice of each of its root's axes: those slices, and the order that its own axes have there.

    One assignment of a box keeps a loop of them flat, where undoing each view in turn would nest them.
    """
    outer, inner = root.layout, view.layout
    if inner.dtype != outer.dtype or not outer.is_dense:
        return None
    axes = [axis for axis in outer.memory_order if outer.shape[axis] != 1]
    spans, rest = [(0, 1, 1)] * len(outer.shape), view.offset - root.offset
    for axis in axes:
        start, rest = divmod(rest, outer.strides[axis])
        spans[axis] = (start, 1, 1)
    taken = []
    for count, stride in zip(inner.shape, inner.strides):
        if count == 1:
            continue
        found = next((axis for axis in axes if outer.strides[axis] <= stride), None)
        if found is None or found in taken or stride % outer.strides[found]:
            return None
        start, step = spans[found][0], stride // outer.strides[found]
        if start + (count - 1) * step >= outer.shape[found]:
            return None
        spans[found] = (start, step, count)
        taken.append(found)
    return list(spans), np.argsort(taken).tolist()
