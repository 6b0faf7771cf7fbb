"""`vjp`: a function's result, and the fused function that carries a gradient back through it."""

import functools
from collections.abc import Callable
from typing import Any

from restride._support.errors import ShapeError
from restride._support.trees import in_order_of, leaves_of
from restride.frontend.fused import Fused, fuse
from restride.frontend.options import Options
from restride.frontend.tensor import Tensor, as_array, lazy, promotion_of
from restride.frontend.tracing import following
from restride.graph import Node, Reshape, dims, gradients, require
from restride.graph.movement import reshape
from restride.ops import astype


def vjp(fn: Callable[..., Any], /, *arrays: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """`fn(*arrays)`, and a pullback that maps a gradient of that result to a tuple with one for each array.

    The pullback is a fused call: it takes `out=`, and has an `explain` method. It reads `arrays` again where `fn`
    is not linear. With a tensor among the arrays, the result and the gradients are tensors.
    """
    arrays = tuple(array if isinstance(array, Tensor) else as_array(array) for array in arrays)
    fused = fuse(fn)
    if "_passes" not in vars(fused):
        options = Options(semantics="numpy", needs_graph=True)
        forward, backward = (functools.partial(part, fused._function) for part in (_on_copies, _pulled_back))
        vars(fused)["_passes"] = Fused(forward, options), Fused(backward, options)
    forward, backward = vars(fused)["_passes"]
    result = forward(*arrays)
    return result, _Pullback(backward, arrays, isinstance(result, tuple | list | dict))


def _on_copies(fn: Callable[..., Any], *arrays: Tensor) -> Any:
    """The pullback reads the arrays again, so `fn` must not change them. A copy costs nothing in a graph."""
    tracer = following.get()
    outer, tracer.differentiates = tracer.differentiates, True
    try:
        return tracer.watcher.run(fn, tuple(lazy(array).copy("K") for array in arrays), {})
    finally:
        tracer.differentiates = outer


class _Pullback:
    def __init__(self, backward: Fused, arrays: tuple[Any, ...], nested: bool) -> None:
        self._backward, self._arrays, self._nested = backward, arrays, nested

    def __call__(self, gradient: Any, *, out: Any = None) -> tuple[Any, ...]:
        return self._backward(self._arrays, self._cotangents(gradient), out=out)

    def explain(self, gradient: Any) -> Any:
        return self._backward.explain(self._arrays, self._cotangents(gradient))

    def _cotangents(self, gradient: Any) -> Any:
        return gradient if self._nested or isinstance(gradient, Tensor) else as_array(gradient)


def _pulled_back(fn: Callable[..., Any], arrays: tuple[Tensor, ...], gradient: Any) -> tuple[Tensor, ...]:
    # A node of its own for each argument keeps apart two that are the same tensor, and what `fn` closes over.
    inputs = [Reshape((array._node,), array.shape) for array in map(lazy, arrays)]
    result = _on_copies(fn, *[Tensor(node, promotion_of(array)) for node, array in zip(inputs, arrays)])
    outputs = [lazy(leaf)._node for leaf in leaves_of(result)]
    given = leaves_of(in_order_of(result, gradient, "vjp: the gradient"))
    if len(given) != len(outputs):
        raise ShapeError(f"vjp: the function returns {len(outputs)} arrays, and the pullback got {len(given)}")
    cotangents = [_fitted(lazy(value)._node, output) for value, output in zip(given, outputs)]
    return tuple(map(Tensor, gradients(outputs, cotangents, inputs)))


def _fitted(gradient: Node, output: Node) -> Node:
    same = dims.both(int(gradient.ndim == output.ndim), *map(dims.equal, gradient.shape, output.shape))
    rule = "vjp: the gradient has shape {}, and the result has shape {}"
    gradient = require(gradient, same, rule, gradient.shape, output.shape)
    return astype(reshape(gradient, output.shape), output.dtype, casting="same_kind")
