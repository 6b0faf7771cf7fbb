"""`vjp`: a function's result, and the fused function that carries a gradient back through it."""

from collections.abc import Callable, Sequence
from typing import Any

from restride import targets
from restride._support.errors import ShapeError
from restride._support.importing import imported
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.arrays import adapter
from restride.frontend import computing
from restride.frontend.options import Options
from restride.frontend.tensor import Tensor, as_array, lazy, promotion_of
from restride.frontend.tracing import source_of
from restride.graph import Node, Reshape, Source, dims, gradients, require, unknowns
from restride.graph.movement import reshape
from restride.ops import astype
from restride.runtime import Explanation


@targets.hidden_from_dynamo
def vjp(fn: Callable[..., Any], /, *arrays: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`fn(*arrays)`, and a pullback that maps a gradient of that result to a tuple with one for each array.

    `fn` runs once. The pullback takes `out=`, and has an `explain` method. Where `fn` is not linear, it keeps a
    copy of the arrays that it needs. With a tensor among the arrays, the result and the gradients are tensors.
    """
    foreign = imported("restride.frontend.foreign")
    is_lazy = any(issubclass(type(array), Tensor) for array in arrays)
    # A node of its own for each argument keeps apart two that are the same tensor, and what `fn` closes over.
    inputs = [Reshape((node,), node.shape) for node in map(_node_of, arrays)]
    capture = foreign.StandingIn(Options(), differentiates=True)
    with foreign.capturing(capture):
        given = [Tensor(node, promotion_of(array)) for node, array in zip(inputs, arrays)]
        result = map_leaves(lazy, capture.invoke(fn, *given))
    tensors = leaves_of(result)
    is_lazy |= not computing.can_compute(tensors)
    pullback = _Pullback(inputs, result, is_lazy)
    if is_lazy:
        return result, pullback
    values = iter(targets.run(*computing.segment_of([tensor._node for tensor in tensors], pullback.sources)))
    pullback.save_inputs()
    return map_leaves(lambda _: next(values), result), pullback


def _node_of(value: Any) -> Node:
    if issubclass(type(value), Tensor):
        return value._node
    source = source_of(as_array(value))
    return Source((), source.shape, source.dtype, computing.ARGUMENT, source.data)


class _Pullback:
    def __init__(self, inputs: Sequence[Node], result: Any, is_lazy: bool) -> None:
        self._inputs, self._result, self._is_lazy = inputs, result, is_lazy
        self.sources: list[Any] = [node.x for node in inputs]
        self._outputs = [tensor._node for tensor in leaves_of(result)]
        self._saved: dict[int, Any] = {}

    def save_inputs(self) -> None:
        """Copies the arguments that a gradient reads, since the caller may change them before it is asked for."""
        seeds = [Source((), output.shape, output.dtype) for output in self._outputs]
        read = set(unknowns(gradients(self._outputs, seeds, self._inputs))[0])
        self._saved = {at: adapter(x.data).snapshot(x.data) for at, x in enumerate(self.sources) if x in read}

    @targets.hidden_from_dynamo
    def __call__(self, gradient: Any, *, out: Any = None) -> tuple[Any, ...]:
        given = self._cotangents(gradient)
        nodes = self._gradients(given)
        if self._is_lazy or any(issubclass(type(value), Tensor) for value in given):
            if out is not None:
                raise TypeError("out= needs arrays: with a Tensor among the arguments, give it to .compute()")
            return tuple(map(Tensor, nodes))
        segment, arrays = computing.segment_of(nodes, self.sources)
        arrays = [self._saved.get(at, array) for at, array in enumerate(arrays)]
        results = targets.run(segment, arrays, None if out is None else leaves_of(out))
        return tuple(results) if out is None else out

    def explain(self, gradient: Any) -> Explanation:
        segment, arrays = computing.segment_of(self._gradients(self._cotangents(gradient)))
        return segment.explain(arrays)

    def _cotangents(self, gradient: Any) -> list[Any]:
        is_nested = isinstance(self._result, tuple | list | dict)
        given = leaves_of(in_order_of(self._result, gradient, "vjp: the gradient")) if is_nested else [gradient]
        if len(given) != len(self._outputs):
            raise ShapeError(
                f"vjp: the function returns {len(self._outputs)} arrays, and the pullback got {len(given)}"
            )
        return given

    def _gradients(self, given: Sequence[Any]) -> list[Node]:
        cotangents = [_fitted(_node_of(value), output) for value, output in zip(given, self._outputs)]
        return gradients(self._outputs, cotangents, self._inputs)


def _fitted(gradient: Node, output: Node) -> Node:
    same = dims.both(int(gradient.ndim == output.ndim), *map(dims.equal, gradient.shape, output.shape))
    rule = "vjp: the gradient has shape {}, and the result has shape {}"
    gradient = require(gradient, same, rule, gradient.shape, output.shape)
    return astype(reshape(gradient, output.shape), output.dtype, casting="same_kind")
