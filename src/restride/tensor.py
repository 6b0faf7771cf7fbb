"""`Tensor`: a thin wrapper of a node, with NumPy's methods and protocols."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from restride import interop, ops
from restride._support.dtypes import Array, DType, as_dtype, native
from restride._support.errors import ShapeError
from restride.arrays import library_of
from restride.graph import Dim, Extent, Node, Shape, Source, dims, unknowns
from restride.ops.arithmetic import UFUNCS
from restride.runtime import Explanation, Program, Shaped

_unnamed = itertools.count()


def _method(operation: Callable[..., Any]) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return call(operation, self, *args, **kwargs)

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

    __slots__ = ("_node", "_program")
    __module__ = "restride"

    def __init__(self, node: Node) -> None:
        self._node = node
        self._program: Program | None = None

    @property
    def shape(self) -> Shape:
        """An int where the extent is known, and a `Dim` elsewhere."""
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> Extent:
        return dims.product(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def compute(self, /, *, out: Any = None, **inputs: Any) -> Any:
        """The values, given an array for each named input."""
        program, arrays = self._fed(inputs, shapes_allowed=False)
        return interop.run(program, arrays, None if out is None else [out])[0]

    def infer(self, /, **inputs: Any) -> tuple[int, ...]:
        """The concrete shape, or the error that `compute` would raise, given each input's shape or array."""
        program, arrays = self._fed(inputs, shapes_allowed=True)
        return program.infer(arrays)[0]

    def explain(self, /, *, out: Any = None, **inputs: Any) -> Explanation:
        """How `compute` would run."""
        program, arrays = self._fed(inputs, shapes_allowed=False)
        return program.explain(arrays, None if out is None else [out])

    def _fed(self, inputs: dict[str, Any], shapes_allowed: bool) -> tuple[Program, list[Any]]:
        if self._program is None:
            leaves = unknowns([self._node])[0]
            if any(leaf.data is None and leaf.name is None for leaf in leaves):
                raise TypeError(
                    "a tensor that is traced by fuse has no values yet. Every result is a new C-contiguous array, so "
                    "use .copy() in place of np.array, np.asarray or np.ascontiguousarray"
                )
            self._program = Program([self._node], [leaf for leaf in leaves if leaf.data is None])
        program = self._program
        named = program.sources[: len(program.sources) - len(program.held)]
        missing = sorted({str(source.name) for source in named} - inputs.keys())
        if missing:
            raise TypeError(f"this tensor needs the inputs {missing}, by keyword; it got {sorted(inputs)}")
        values_matter = [position in program.deciding for position in range(len(named))]
        fed = [_fed_value(s, inputs[str(s.name)], shapes_allowed, v) for s, v in zip(named, values_matter)]
        return program, [*fed, *program.held]

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        return call(ops.reshape, self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Tensor:
        return call(ops.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def ravel(self, order: str = "C") -> Tensor:
        return self.reshape(-1, order=order)

    flatten = ravel
    swapaxes = _method(ops.swapaxes)
    squeeze = _method(ops.squeeze)
    repeat = _method(ops.repeat)
    take = _method(ops.take)
    astype = _method(ops.astype)
    clip = _method(ops.clip)
    copy = _method(ops.copy)
    __getitem__ = _method(ops.getitem)
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)

    def _in_place(self, name: str, other: Any) -> Tensor:
        """As in NumPy, `x *= y` keeps the shape and dtype of `x`. It rebinds the name, and changes no other tensor."""
        result = call(ops.ufunc, name, self, other).astype(self.dtype, casting="same_kind")
        return call(ops.broadcast_to, result, self.shape)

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

    # Python's defaults for these would answer, and answer wrongly.
    __eq__ = __ne__ = _refusal("comparisons")
    __bool__ = _refusal("truth tests, since its values are not known yet")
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
        return Tensor, (self._node,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Tensor has no buffer to share: its values are computed into a new array")
        return np.asarray(self.compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Tensor:
        if ufunc.__name__ not in UFUNCS or method != "__call__":
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            raise TypeError(f"numpy.{name} is not an operation that restride can fuse")
        if kwargs:
            raise TypeError(f"numpy.{ufunc.__name__} takes no {', '.join(kwargs)}= on a restride Tensor")
        return call(ops.ufunc, ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        from_numpy = ops.NUMPY_FUNCTIONS.get(function)
        if from_numpy is None:
            raise TypeError(f"{function.__module__}.{function.__name__} is not an operation that restride can fuse")
        return call(from_numpy, *args, **kwargs)


def lazy(array: Any) -> Tensor:
    """A tensor that reads `array` when it is computed, and then only the part that it needs."""
    return array if isinstance(array, Tensor) else Tensor(source_of(as_array(array)))


def input(shape: Sequence[int | str | Dim | None], dtype: Any = "float32", name: str | None = None) -> Tensor:
    """A tensor whose values are given later, by `name`. An extent that is a string or None is unknown until then.

    Extents with the same string are equal, across inputs too.
    """
    name = f"input_{next(_unnamed)}" if name is None else name
    if not isinstance(name, str) or name == "out":
        raise ValueError(f"input: name must be a string other than 'out', not {name!r}")
    extents: list[Extent] = []
    for axis, extent in enumerate(shape):
        if extent is None or isinstance(extent, str):
            extent = dims.symbol(f"{name}.shape[{axis}]" if extent is None else extent)
        elif isinstance(extent, Dim):
            atom = dims.symbol_atom(extent)
            if atom is None or atom.op != "symbol":
                raise ShapeError(f"input: axis {axis} must be an int, a name or None, not the expression {extent}")
        elif operator.index(extent) < 0:
            raise ShapeError(f"input: axis {axis} has the negative extent {extent}; None stands for an unknown one")
        extents.append(extent if isinstance(extent, Dim) else operator.index(extent))
    source = Source((), tuple(extents), native(as_dtype(dtype)), name)
    for atom in filter(None, [dims.symbol_atom(extent) for extent in extents]):
        atom.origin = source
    return Tensor(source)


def call(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Apply a function of nodes to tensors and arrays."""
    return _to_tensors(operation(*map(to_nodes, args), **{name: to_nodes(value) for name, value in kwargs.items()}))


def to_nodes(value: Any) -> Any:
    """`value` with each tensor and each array in it replaced by a node."""
    if isinstance(value, Tensor):
        return value._node
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) is int else to_nodes(item) for item in value])
    if kind is dict:
        return {key: to_nodes(item) for key, item in value.items()}
    if kind is slice:
        return slice(to_nodes(value.start), to_nodes(value.stop), to_nodes(value.step))
    return value if library_of(value) is None else source_of(value)


def as_array(value: Any) -> Any:
    return np.asarray(value) if library_of(value) is None else value


def source_of(array: Any, *, held: bool = True) -> Source:
    shape, dtype = library_of(array).describe(array)  # type: ignore[union-attr]
    return Source((), shape, dtype, data=array if held else None)


def _to_tensors(result: Any) -> Any:
    if isinstance(result, Node):
        return Tensor(result)
    return type(result)(map(_to_tensors, result)) if isinstance(result, tuple | list) else result


def _fed_value(source: Source, value: Any, shapes_allowed: bool, values_matter: bool) -> Any:
    if isinstance(value, Tensor):
        return value.compute()
    if library_of(value) is not None:
        return value
    flat = isinstance(value, tuple | list) and all(isinstance(item, int | np.integer) for item in value)
    if shapes_allowed and flat and (isinstance(value, tuple) or not values_matter):
        if any(extent < 0 for extent in value):
            raise ShapeError(f"input {source.name!r} cannot have the shape {value}: an extent is negative")
        return Shaped(tuple(map(int, value)), source.dtype)
    given = np.asarray(value)
    if given.size and given.dtype.kind in "fc" and source.dtype.kind in "biu":
        raise TypeError(f"input {source.name!r} was declared with dtype {source.dtype}, and got {given.dtype} values")
    return np.asarray(value, source.dtype)
