"""`Tensor`: an array that is not computed yet, and the ways between tensors and nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import targets
from restride._support.dtypes import DType
from restride._support.trees import leaves_of
from restride.arrays import Promotion, library_of
from restride.frontend import layouts
from restride.frontend.array_methods import ArrayMethods
from restride.frontend.inputs import declared, fed, missing, segment_of
from restride.frontend.memory import View
from restride.frontend.promotion import Operand, keeps_dtype, mixes_dtypes, promoted
from restride.frontend.tracing import source_of, tracing
from restride.graph import Dim, Node, Shape, cast, walk
from restride.runtime import Explanation, Segment
from restride.targets import hidden_from_dynamo


class Tensor(ArrayMethods):
    """An array that is not computed yet. Operations on it move no data."""

    __slots__ = ("_promotion", "_segment", "_view")
    __module__ = "restride"

    def __init__(self, node: Node | View, promotion: Promotion | None = None) -> None:
        if not isinstance(node, Node | View):
            raise TypeError("a Tensor is made by restride.lazy(array) or restride.input(shape, dtype)")
        self._view = node if isinstance(node, View) else View.owning(node, layouts.dense(node))
        self._promotion = promotion
        self._segment: Segment | None = None

    @property
    def _node(self) -> Node:
        backing = self._view.memory.backing
        return self._view.node if backing is None else to_nodes(self._view.real(backing))

    @property
    def shape(self) -> Shape:
        """An int where the extent is known, and a `Dim` elsewhere."""
        state = tracing.get()
        if state is None or state.extents is None:
            return self._view.shaped.shape
        return tuple(map(state.extents.outward, self._view.shaped.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._view = self.reshape(shape, copy=False)._view

    @property
    def dtype(self) -> DType:
        return self._view.shaped.dtype

    @hidden_from_dynamo
    def compute(self, /, *, out: Any = None, **inputs: Any) -> Any:
        """The values, given an array for each named input."""
        segment, arrays = self._fed(inputs, shapes_allowed=False)
        return targets.run(segment, arrays, None if out is None else [out])[0]

    @hidden_from_dynamo
    def infer(self, /, **inputs: Any) -> tuple[int, ...]:
        """The concrete shape, or the error that `compute` would raise, given each input's shape or array."""
        segment, arrays = self._fed(inputs, shapes_allowed=True)
        return segment.infer(arrays)[0]

    @hidden_from_dynamo
    def explain(self, /, *, out: Any = None, **inputs: Any) -> Explanation:
        """How `compute` would run."""
        segment, arrays = self._fed(inputs, shapes_allowed=False)
        return segment.explain(arrays, None if out is None else [out])

    def _fed(self, inputs: dict[str, Any], shapes_allowed: bool) -> tuple[Segment, list[Any]]:
        node = self._node
        # Other inputs may give the same extents.
        if self._segment is None or self._segment.outputs[0] is not node or missing(self._segment, inputs):
            self._segment = segment_of(node, inputs)
        given = {name: value._node if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return self._segment, fed(self._segment, given, shapes_allowed)

    def __reduce__(self) -> tuple[Any, ...]:
        # Operands come first, so that pickling a long chain does not recurse.
        return _from_nodes, (walk([self._node]), self._promotion)


class Scalar(Tensor):
    """What NumPy gives as a scalar and not as an array with no axes. It is immutable, and is no sequence."""

    __slots__ = ()
    __module__ = "restride"
    __iter__ = __len__ = None  # type: ignore[assignment]
    _is_scalar = True


@hidden_from_dynamo
def lazy(array: Any) -> Tensor:
    """A tensor that reads `array` when it is computed, and then only the part that it needs."""
    if isinstance(array, Tensor):
        return array
    array = as_array(array)
    return borrowed(Tensor(to_nodes(array), promotion_of(array)))


@hidden_from_dynamo
def input(shape: Sequence[int | str | Dim | None], dtype: Any = "float32", name: str | None = None) -> Tensor:
    """A tensor whose values are given later, by `name`. An extent that is a string or None is unknown until then.

    Extents with the same string are equal, across inputs too.
    """
    return borrowed(Tensor(declared(shape, dtype, name)))


def borrowed(tensor: Tensor) -> Tensor:
    """Mark a new tensor as standing for somebody else's array, which is never changed in place."""
    tensor._view.memory.borrowed = True
    return tensor


def promotion_of(value: Any) -> Promotion | None:
    """The dtype rules of a tensor or an array, where they are not NumPy's."""
    if isinstance(value, Tensor):
        return value._promotion
    library = library_of(value)
    return None if library is None else library.promotion(value)


@hidden_from_dynamo
def call(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Apply a function of nodes to tensors and arrays."""
    promotions = [promotion_of(leaf) for leaf in leaves_of((args, kwargs)) if type(leaf) is not int]
    promotion = next(filter(None, promotions), None)
    if promotion is not None:
        if mixes_dtypes(operation, kwargs):
            return Tensor(*promoted(operation, promotion, args, kwargs, _operand))
        if promotions[0] is None or not keeps_dtype(operation):
            promotion = promotion.strong
    return _to_tensors(operation(*to_nodes(args), **to_nodes(kwargs)), promotion)


def _operand(value: Any) -> Operand:
    tensor = lazy(value)
    return Operand(tensor._node, tensor._promotion)


def to_nodes(value: Any) -> Any:
    """`value` with each tensor and each array in it replaced by a node."""
    if isinstance(value, Tensor):
        return value._node
    kind = type(value)
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(
            [item if type(item) is int else to_nodes(item) for item in value]
        )
    if kind is dict:
        return {key: to_nodes(item) for key, item in value.items()}
    if kind is slice:
        return slice(to_nodes(value.start), to_nodes(value.stop), to_nodes(value.step))
    state = tracing.get()
    if library_of(value) is None:
        return value if state is None or state.extents is None else state.extents.inward(value)
    return source_of(value) if state is None else state.source_of(value)


def as_array(value: Any) -> Any:
    return np.asarray(value) if library_of(value) is None else value


def _from_nodes(nodes: list[Node], promotion: Promotion | None) -> Tensor:
    return Tensor(nodes[-1], promotion)


def _to_tensors(result: Any, promotion: Promotion | None) -> Any:
    if isinstance(result, Node):
        return Tensor(result if promotion is None else cast(result, promotion.held(result.dtype)), promotion)
    if isinstance(result, tuple | list):
        return type(result)([_to_tensors(item, promotion) for item in result])
    return result
