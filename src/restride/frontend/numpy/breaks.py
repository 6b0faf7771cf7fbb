"""A step that NumPy runs itself: at once where its operands are known, and otherwise between two segments."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from restride._support.cache import value_key
from restride._support.dtypes import Array, is_inexact
from restride._support.trees import leaves_of, map_leaves
from restride.frontend.layouts import Layout
from restride.frontend.memory import Recipe, View, on_array, read_only
from restride.frontend.numpy.values import backed, is_known, known_value, replace_contents, tensors_in
from restride.frontend.tensor import Scalar, Tensor
from restride.frontend.watching import purity

if TYPE_CHECKING:
    from restride.frontend.numpy.reading import NumpyTracer

_CONSTANTS = (np.generic, np.dtype, np.ufunc, type, enum.Enum, type(np._NoValue))
_MOST_VALUES = 1024  # that one step may hand to Python, since each is compared on every call
_WRITE_FIRST = (operator.setitem, operator.imatmul, np.put, np.place, np.putmask, np.copyto, np.fill_diagonal)
_WRITE_FIRST_BY_NAME = ("at", "sort", "partition", "put", "fill", "put_along_axis")


class Method(NamedTuple):
    """Calls the method of this name on its first argument."""

    name: str

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, self.name)(*args, **kwargs)


def name_of(function: Any) -> str:
    if isinstance(function, Method):
        return f"ndarray.{function.name}"
    owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None) or "numpy"
    if isinstance(owner, np.ufunc):
        return f"numpy.{owner.__name__}.{function.__name__}"
    return function.__name__ if module in ("builtins", "_operator") else f"{module}.{function.__name__}"


def _map_operands(change: Callable[[Any], Any], tree: Any) -> Any:
    def leaf(item: Any) -> Any:
        return slice(*map(change, (item.start, item.stop, item.step))) if type(item) is slice else change(item)

    return map_leaves(leaf, tree)


def with_known_values(tree: Any) -> Any:
    return _map_operands(lambda leaf: known_value(leaf) if isinstance(leaf, Tensor) and is_known(leaf) else leaf, tree)


def run_now(running: NumpyTracer, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Every tensor among the arguments is known, so this is part of tracing, and no break."""
    tensors = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
    reals = {key: known_value(tensor) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if not tensor._view.writable:
            reals[key] = read_only(reals[key])
    args, kwargs = _map_operands(lambda leaf: reals.get(id(leaf), leaf), (args, kwargs))
    leaves = leaves_of((args, kwargs))
    has_callback = any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves)
    result = running.watcher.run(function, args, kwargs) if has_callback else function(*args, **kwargs)

    def as_tensor(leaf: Any) -> Any:
        same = next((tensors[key] for key, real in reals.items() if leaf is real), None)
        if same is not None or purity.is_inert(leaf) or isinstance(leaf, np.generic):
            return leaf if same is None else same
        is_array = isinstance(leaf, np.ndarray)
        shared = [tensors[key] for key, real in reals.items() if not is_array or np.may_share_memory(leaf, real)]
        for tensor in shared:
            tensor._view.memory.escaped = True
        borrowed = is_array and any(isinstance(item, np.ndarray) and np.may_share_memory(leaf, item) for item in leaves)
        return leaf if borrowed else backed(leaf)

    return map_leaves(as_tensor, result)


class _Operand:
    """Stands for a tensor among the arguments of a recorded call: a view of one of the registers that it reads."""

    def __init__(self, position: int, view: Recipe, is_scalar: bool, is_written: bool) -> None:
        self.position, self.view, self.is_scalar, self.is_written = position, view, is_scalar, is_written

    def array(self, registers: Sequence[Array]) -> Any:
        array = on_array(self.view, registers[self.position])
        # A function that writes where it was not expected to then fails, and does not change a register.
        return array[()] if self.is_scalar else array.copy("K") if self.is_written else read_only(array)


class _Replay:
    """A recorded call. Its arrays are those that it returns, and then those that it writes."""

    def __init__(self, function: Callable[..., Any], arguments: Any, operands: list[_Operand]) -> None:
        self._function, self._arguments, self._operands = function, arguments, operands
        self.first: tuple[Any, list[Any]] | None = None

    def __call__(self, *registers: Array) -> tuple[list[Array], object]:
        given = [operand.array(registers) for operand in self._operands]
        by_operand = dict(zip(self._operands, given))
        args, kwargs = _map_operands(lambda x: by_operand[x] if type(x) is _Operand else x, self._arguments)
        result = self._function(*args, **kwargs)
        if self.first is None:
            self.first = result, given
        written = [array for array, operand in zip(given, self._operands) if operand.is_written]
        leaves = leaves_of(result)
        outcome = [
            (type(leaf), leaf.shape, leaf.strides, leaf.dtype, _overlaps(leaf, given))
            if _is_array(leaf)
            else value_key(leaf)
            for leaf in leaves
        ]
        return [*[np.asarray(leaf) for leaf in leaves if _is_array(leaf)], *written], outcome


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.number | np.bool)


def _overlaps(array: Any, others: Sequence[Any]) -> list[bool]:
    return [
        type(other) is np.ndarray and array.base is not None and np.may_share_memory(array, other) for other in others
    ]


def run_between_segments(
    running: NumpyTracer, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], reason: str
) -> Any:
    """Compute the tensors among the arguments, call NumPy on them, and go on with tensors for what it gives."""
    name, watcher = name_of(function), running.watcher
    if not running.allows_breaks:
        raise watcher.give_up(name, reason)
    targets = written(function, args, kwargs)
    if not all(isinstance(target, Tensor) for target in targets):
        raise watcher.give_up(name, "writes into an array from outside; make that with numpy.empty, or pass it in")
    tensors = list({id(t): t for t in tensors_in((args, kwargs))}.values())
    registers, views = running.materialise(tensors, name)
    operands = {
        id(tensor): _Operand(position, view, tensor._is_scalar, any(tensor is target for target in targets))
        for position, (tensor, view) in enumerate(zip(tensors, views))
    }

    def frozen(leaf: Any) -> Any:
        if type(leaf) is np.ndarray:
            return read_only(leaf.copy("K"))
        if id(leaf) in operands or purity.is_inert(leaf) or isinstance(leaf, _CONSTANTS):
            return operands.get(id(leaf), leaf)
        raise watcher.give_up(name, f"is given a {type(leaf).__name__}, which cannot be followed; call it outside")

    replay = _Replay(function, _map_operands(frozen, (args, kwargs)), list(operands.values()))
    try:
        made = iter(running.recorder.call(replay, registers, watcher.cause(name, reason)))
    except Exception as error:
        raise watcher.give_up(name, f"raises {type(error).__name__}: {error}", error) from None
    running.break_at(name, reason)
    assert replay.first is not None
    (result, given), replay.first = replay.first, (None, [])
    _check_result(running, name, leaves_of(result))

    def as_tensor(leaf: Any) -> Any:
        if not _is_array(leaf):
            return leaf
        register = next(made)
        same = [tensor for tensor, array in zip(tensors, given) if leaf is array]
        if same:
            return same[0]
        tensor = from_register(running, register, Tensor if isinstance(leaf, np.ndarray) else Scalar)
        for other, shared in zip(tensors, _overlaps(leaf, given)):
            if shared:
                tensor._view.memory.entangle(other._view.memory)
        return tensor

    result = map_leaves(as_tensor, result)
    for tensor in [tensor for tensor in tensors if operands[id(tensor)].is_written]:
        replace_contents(tensor, running.recorder.source(next(made)))
    return result


def from_register(running: NumpyTracer, register: int, kind: type[Tensor] = Tensor) -> Tensor:
    array = running.recorder.arrays[register]
    shape, strides = running.recorder.layout_of(register)
    view = View.owning(running.recorder.source(register), Layout(shape, strides, array.itemsize))
    view.memory.register = register
    return kind(view)


def _check_result(running: NumpyTracer, name: str, leaves: list[Any]) -> None:
    strange = [
        leaf
        for leaf in leaves
        if not (type(leaf) is np.ndarray or isinstance(leaf, np.generic) or purity.is_inert(leaf))
    ]
    if strange or len(leaves) > _MOST_VALUES or any(isinstance(leaf, np.void) for leaf in leaves):
        raise running.watcher.give_up(name, "gives Python objects that cannot be followed; call it outside")
    smooth = (is_inexact(leaf.dtype) if _is_array(leaf) else isinstance(leaf, float | complex) for leaf in leaves)
    if running.differentiates and any(smooth):
        raise running.watcher.give_up(name, "is not fused, so no gradient can be carried through it")


def written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that NumPy is known to write into."""
    name = function.name if isinstance(function, Method) else function.__name__
    in_place = (
        getattr(function, "__module__", None) == "_operator" and name[0] == "i" and name not in ("index", "invert")
    )
    by_name = name in _WRITE_FIRST_BY_NAME and function is not np.sort and function is not np.partition
    first = (in_place or by_name or function in _WRITE_FIRST) and not getattr(args[0], "_is_scalar", False)
    return [
        *args[:first],
        *[target for target in leaves_of(kwargs.get("out")) if target is not None and target is not ...],
    ]
