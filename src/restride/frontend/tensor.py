"""`Tensor`: a thin wrapper of a node, with NumPy's methods and protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from restride import ops, targets
from restride._support.dtypes import Array, DType
from restride._support.trees import leaves_of
from restride.arrays import Promotion, is_array, library_of
from restride.frontend import array_api
from restride.frontend.inputs import declared, fed, missing, segment_of
from restride.frontend.promotion import Operand, keeps_dtype, mixes_dtypes, promoted
from restride.frontend.tracing import source_of, tracing
from restride.graph import Dim, Extent, Node, Shape, cast, dims, walk
from restride.ops.arithmetic import UFUNCS
from restride.runtime import Explanation, Segment, to_host
from restride.targets import hidden_from_dynamo

_NUMPY_VIEWS = {
    *(np.array_split, np.broadcast_to, np.expand_dims, np.flip, np.lib.stride_tricks.sliding_window_view),
    *(np.moveaxis, np.reshape, np.split, np.squeeze, np.swapaxes, np.transpose, np.unstack),
}


class _Memory:
    """Stands for the buffer that an array and its views would share in NumPy, and counts the writes to it."""

    __slots__ = ("borrowed", "version")

    def __init__(self) -> None:
        self.borrowed = False
        self.version = 0


def _method(operation: Callable[..., Any], *, view: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = call(operation, self, *args, **kwargs)
        return self._viewed_by(result) if view else result

    method.__name__, method.__doc__ = operation.__name__, operation.__doc__
    return method


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: call(ops.ufunc, name, *((other, self) if reflected else (self, other)))


def _refusal(what: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> Any:
        raise TypeError(f"a restride Tensor does not support {what}")

    return refuse


class Tensor:
    """An array that is not computed yet. Operations on it move no data."""

    __slots__ = ("_latest", "_memory", "_promotion", "_segment", "_version")
    __module__ = "restride"

    def __init__(self, node: Node, promotion: Promotion | None = None) -> None:
        if not isinstance(node, Node):
            raise TypeError("a Tensor is made by restride.lazy(array) or restride.input(shape, dtype)")
        self._latest = node
        self._promotion = promotion
        self._segment: Segment | None = None
        self._memory = _Memory()
        self._version = 0

    @property
    def _node(self) -> Node:
        if self._version != self._memory.version:
            raise TypeError(
                "in NumPy this tensor could share memory with one that has since been changed in place, and restride "
                "does not carry such a change across views: write `y = y + ...` in place of `y += ...`"
            )
        return self._latest

    @property
    def shape(self) -> Shape:
        """An int where the extent is known, and a `Dim` elsewhere."""
        state = tracing.get()
        if state is None or state.extents is None:
            return self._latest.shape
        return tuple(map(state.extents.outward, self._latest.shape))

    @property
    def dtype(self) -> DType:
        return self._latest.dtype

    @property
    def ndim(self) -> int:
        return self._latest.ndim

    @property
    def size(self) -> Extent:
        return dims.product(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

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
        if self._segment is None or missing(self._segment, inputs):  # other inputs may give the same extents
            self._segment = segment_of(node, inputs)
        given = {name: value._node if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return self._segment, fed(self._segment, given, shapes_allowed)

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        return self._viewed_by(call(ops.reshape, self, shape[0] if len(shape) == 1 else shape, order))

    def transpose(self, *axes: Any) -> Tensor:
        return self._viewed_by(call(ops.transpose, self, axes[0] if len(axes) == 1 else axes or None))

    def ravel(self, order: str = "C") -> Tensor:
        return self.reshape(-1, order=order)

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def astype(self, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tensor:
        """Cast to another dtype."""
        result = call(ops.astype, self, dtype, order=order, casting=casting)
        return self if not copy and result.dtype == self.dtype else result

    def __getitem__(self, key: Any) -> Tensor:
        result = call(ops.getitem, self, key)
        entries = key if isinstance(key, tuple) else (key,)
        gathers = any(isinstance(entry, Tensor | list | tuple) or is_array(entry) for entry in entries)
        return result if gathers else self._viewed_by(result)

    swapaxes = _method(ops.swapaxes, view=True)
    squeeze = _method(ops.squeeze, view=True)
    repeat = _method(ops.repeat)
    take = _method(ops.take)
    clip = _method(ops.clip)
    copy = _method(ops.copy)
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)

    def _viewed_by(self, view: Tensor) -> Tensor:
        view._memory, view._version = self._memory, self._version
        return view

    def _in_place(self, name: str, other: Any) -> Tensor:
        """As in NumPy, `x *= y` keeps the shape and dtype of `x`. Where NumPy's effect would differ, it is refused."""
        if self._promotion is not None:  # such a library's arrays are immutable, and `x *= y` is `x = x * y`
            return call(ops.ufunc, name, self, other)
        if self._memory.borrowed or not self.ndim:
            effect = "would change the caller's array" if self.ndim else "acts differently on a scalar and a 0-d array"
            raise TypeError(f"in NumPy this in-place {name} {effect}: write `x = x + ...` in place of `x += ...`")
        result = call(ops.ufunc, name, self, other).astype(self.dtype, casting="same_kind")
        self._latest, self._segment = call(ops.broadcast_to, result, self._latest.shape)._node, None
        self._version = self._memory.version = self._version + 1
        return self

    def __iadd__(self, other: Any) -> Tensor:
        return self._in_place("add", other)

    def __isub__(self, other: Any) -> Tensor:
        return self._in_place("subtract", other)

    def __imul__(self, other: Any) -> Tensor:
        return self._in_place("multiply", other)

    def __itruediv__(self, other: Any) -> Tensor:
        return self._in_place("divide", other)

    def __neg__(self) -> Tensor:
        return call(ops.ufunc, "negative", self)

    def __pos__(self) -> Tensor:
        return self.copy()

    # Python's defaults for these would answer, and answer wrongly.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal("comparisons")
    __bool__ = _refusal("truth tests, since its values are not known yet")
    __float__ = __int__ = __complex__ = _refusal("conversion to a Python number, since its values are not known yet")
    __setitem__ = _refusal("assignment: build the result with pad, concatenate or paste")
    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a tensor with no axes")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Operands come first, so that pickling a long chain does not recurse.
        return _from_nodes, (walk([self._node]), self._promotion)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The array API's functions, as far as restride has them."""
        if api_version not in (None, *array_api.VERSIONS):
            raise ValueError(f"api_version must be one of {', '.join(array_api.VERSIONS)}, not {api_version!r}")
        return array_api

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Tensor has no buffer to share: its values are computed into a new array")
        return np.asarray(to_host(self.compute()), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Tensor:
        if ufunc.__name__ not in UFUNCS or method != "__call__":
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            raise TypeError(f"numpy.{name} is not an operation that restride can fuse")
        if "out" in kwargs:
            raise TypeError(
                f"numpy.{ufunc.__name__} takes no out= with a restride Tensor: write `a = a + t` in place of `a += t`"
            )
        if kwargs:
            raise TypeError(f"numpy.{ufunc.__name__} takes no {', '.join(kwargs)}= on a restride Tensor")
        return call(ops.ufunc, ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is np.shape:
            return self.shape
        if function is np.ravel:
            return self.ravel(*args[1:], **{name: value for name, value in kwargs.items() if name != "a"})
        from_numpy = ops.NUMPY_FUNCTIONS.get(function)
        if from_numpy is None:
            raise TypeError(f"{function.__module__}.{function.__name__} is not an operation that restride can fuse")
        result = call(from_numpy, *args, **kwargs)
        if function in _NUMPY_VIEWS or (function is np.astype and not kwargs.get("copy", True)):
            data = args[0] if args else next((value for value in kwargs.values() if type(value) is Tensor), None)
            for view in leaves_of(result):
                (data if isinstance(data, Tensor) else borrowed(view))._viewed_by(view)
        return result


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
    tensor._memory.borrowed = True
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
