"""The symbolic layouts of a tape's values, and the symbolic arguments of its operators.

Whatever cannot be worked out fixes the numbers that it involves. The trace is then right, but serves fewer sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from restride._support.symbolic import Symbolic, all_fixed, example, fixed, is_symbolic
from restride._support.trees import leaves_of, map_leaves
from restride.frontend.torch import schemas
from restride.frontend.torch.sizes.shapes import VIEWS, Placed, dense_like, guard_order, require, shape_rule
from restride.frontend.torch.sizes.symints import inward, outward
from restride.frontend.torch.tape import (
    Blank,
    Layout,
    Operation,
    Position,
    Tape,
    Value,
    flattened,
    instances,
    layout_of,
    substituted,
    with_numbers,
)
from restride.frontend.watching.purity import package_of

_TAKE_ANY_NUMBER = frozenset({"add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "clamp_max"})
_LARGEST_OPERAND = 1 << 40


class Extents(tuple[int, ...]):
    """Passes for a `torch.Size`, which cannot hold symbolic numbers."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    @staticmethod
    def _make(items: Iterable[Any]) -> Any:
        """As for a named tuple, by which a returned one is made again."""
        items = tuple(items)
        return torch.Size(items) if all(type(item) is int for item in items) else Extents(items)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Extents(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Extents(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return repr(torch.Size(self))

    def numel(self) -> int:
        return math.prod(self)


_ANSWERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["shape", "size"], lambda x, _, dim=None: Extents(x.shape) if dim is None else x.shape[dim]),
    **dict.fromkeys(["numel", "nelement"], lambda x, _: math.prod(x.shape)),
    "stride": lambda x, _, dim=None: x.strides if dim is None else x.strides[dim],
    "nbytes": lambda x, itemsize: math.prod(x.shape) * itemsize,
}


class Shadow:
    """`value_of` gives the value of a tensor that is on the tape, or else None."""

    def __init__(self, value_of: Callable[[torch.Tensor], Value | None]) -> None:
        self._value_of = value_of
        self._placed: dict[Value, Placed] = {}
        self._arguments: dict[Operation, tuple[Any, Any]] = {}
        self._indices: list[tuple[Any, FrameType, int]] = []

    def add_argument(self, value: Value, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self._placed[value] = _checked(Placed(shape, strides, value.offset), value)

    def fix_all(self, call: Call | None = None) -> None:
        """For code that can look at tensors unseen, and for a call that has failed."""
        all_fixed([*self._placed.values(), call and call.numbers])

    def note_index(self, number: Any, frame: FrameType) -> None:
        """PyTorch's argument parser takes a number as an index only to check its type, and then passes it on."""
        self._indices.append((number, frame, frame.f_lasti))

    def fix_indices(self, passed_on: Sequence[Any] = (), caller: FrameType | None = None) -> None:
        """All but those that the running instruction of `caller` has given to PyTorch."""
        for number, frame, instruction in self._indices:
            if not (frame is caller and instruction == frame.f_lasti and any(n is number for n in passed_on)):
                fixed(number)
        self._indices.clear()

    def metadata(self, name: str, answer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        """What the function gets in the place of the plain `answer`. restride's own code gets that, but for `len`."""
        is_users = package_of(caller.f_globals.get("__name__")) != "restride" or caller.f_code.co_name == "length_of"
        operands = self.operands(args, kwargs)
        if operands and name in _ANSWERS and is_users and not kwargs.keys() - {"dim"}:
            return _ANSWERS[name](operands[0], args[0].itemsize, *all_fixed(args[1:]), **all_fixed(kwargs))
        if operands and name == "is_contiguous":
            guard_order(operands[0])
        elif operands and name == "__len__":
            fixed(operands[0].shape[0])
        elif name in (*_ANSWERS, "dim_order", "is_same_size"):
            all_fixed(operands)
        return Extents(answer) if is_users and type(answer) is torch.Size else answer

    def operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Placed]:
        """The layouts of a call's tensors, where those are symbolic."""
        values = map(self._value_of, instances((args, kwargs), torch.Tensor))
        return [self._placed[value] for value in values if value in self._placed]

    def prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Call | None:
        """A call that the function is about to make, if any of its numbers is symbolic."""
        numbers: list[Any] = []
        with_numbers((args, kwargs), numbers.append)
        self.fix_indices(numbers, caller)
        numbers += leaves_of(self.operands(args, kwargs))
        if all(not is_symbolic(number) or number.is_fixed for number in numbers):
            return None

        def twin(tensor: torch.Tensor) -> _Twin:
            value = self._value_of(tensor)
            return _Twin.of(self._placed.get(value) or _real(tensor), layout_of(tensor))  # type: ignore[arg-type]

        args, kwargs = substituted(with_numbers((args, kwargs), outward), torch.Tensor, twin)
        return Call(args, kwargs, numbers)

    def follow(self, function: Callable[..., Any], call: Call, operations: Sequence[Operation], result: Any) -> None:
        """Repeat a call that has just run these `operations`."""
        mode = _Repeating(operations)
        function = functools.partial(_interpolate, operations) if function is F.interpolate else function
        try:
            require(*[isinstance(leaf, torch.Tensor | None) for leaf in flattened(result)])
            with mode:
                function(*call.args, **call.kwargs)
            require(mode.is_complete)
        except Exception:  # an operator has no rule, or PyTorch's code takes no symbolic numbers here
            all_fixed(call.numbers)
            return
        self._placed |= mode.placed
        self._arguments |= mode.arguments

    def apply_to(self, tape: Tape) -> None:
        """Put the symbolic layouts on the tape, and a `Position` for each symbolic argument."""

        def position(number: Any) -> Any:
            if not is_symbolic(number := _settled(number)):
                return number
            tape.positions.append(Position(number))
            return tape.positions[-1]

        def with_positions(item: Any) -> Any:
            return Blank(map_leaves(position, item.layout)) if type(item) is Blank else position(item)

        for value, placed in self._placed.items():
            shape, strides, value.offset = map_leaves(_settled, placed)
            value.layout = value.layout._replace(shape=shape, strides=strides)
        for operation, arguments in self._arguments.items():
            count = len(tape.positions)
            operation.args, operation.kwargs = substituted(arguments, (Symbolic, Blank), with_positions)
            operation.is_sized = len(tape.positions) > count
        tape.is_sized = True


class Call(NamedTuple):
    """A call's arguments with a twin for each tensor, and all the `numbers` in those."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    numbers: list[Any]


class _Twin(torch.Tensor):  # type: ignore[misc]
    """A tensor with a symbolic layout, and no data."""

    placed: Placed
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(placed: Placed, layout: Layout) -> _Twin:
        shape, strides = [*map(outward, placed.shape)], [*map(outward, placed.strides)]
        twin = _Twin._make_wrapper_subclass(_Twin, shape, strides, dtype=layout.dtype, device=layout.device)
        twin.placed = placed
        return twin

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        raise TypeError("a twin has no data")


class _Repeating(TorchDispatchMode):  # type: ignore[misc]
    """Expects the operators that the real call ran, and raises at any other."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        super().__init__()
        self._expected, self._has_failed = list(operations)[::-1], False
        self.placed: dict[Value, Placed] = {}
        self.arguments: dict[Operation, tuple[Any, Any]] = {}

    @property
    def is_complete(self) -> bool:
        return not self._expected and not self._has_failed

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if schemas.is_composite(operator):
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        try:
            operation = self._expected.pop()
            if operator is torch.ops.aten.lift_fresh.default:
                return args[0]
            require(operator is operation.function, not operation.is_random, operation.expected is None)
            return self._repeated(operation, args, kwargs or {})
        except Exception:
            self._has_failed = True  # in case PyTorch catches it
            raise

    def _repeated(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = inward((args, kwargs))
        operands = [_placed_of(tensor) for tensor in instances(given, torch.Tensor)]
        self.arguments[operation] = _on_the_tape(operation, given, operands)
        _guard_scalars(operation, *given)
        placed_args, placed_kwargs = substituted(given, torch.Tensor, _placed_of)
        if operation.name in VIEWS:
            found = VIEWS[operation.name](*placed_args, **placed_kwargs)
            results = found if isinstance(found, list) else [found]
        else:
            require("out" not in operation.name.partition(".")[2], len(operation.written) < 2)
            shape = shape_rule(operation.function)(*placed_args, **placed_kwargs)
            if operation.written:
                # Whether PyTorch refuses operands that overlap could depend on the sizes.
                (target,) = operation.written
                require(*[other is target or other.storage is not target.storage for other in operation.inputs])
                require(tuple(shape) == operands[0].shape, *[n == 1 or s != 0 for n, s in zip(*operands[0][:2])])
                return args[0]
            for operand in operands:
                guard_order(operand)
            results = [dense_like(shape, value.layout.strides) for value in operation.results]
        twins = []
        for value, placed in zip(operation.outputs, results, strict=True):
            assert value is not None
            self.placed[value] = _checked(placed, value)
            twins.append(_Twin.of(placed, value.layout))
        returns = operation.function._schema.returns  # type: ignore[attr-defined]
        return tuple(twins) if len(returns) > 1 else twins if isinstance(returns[0].type, torch.ListType) else twins[0]


def _interpolate(
    operations: Sequence[Operation], input: _Twin, size: Any = None, scale_factor: Any = None, **options: object
) -> None:
    """`F.interpolate`, whose own way to its operator takes no symbolic numbers."""
    (operation,), extents = operations, input.placed.shape[2:]
    given = size if scale_factor is None else scale_factor
    each = given if isinstance(given, list | tuple) else [given] * len(extents)
    if scale_factor is not None:
        each = [outward(math.floor(extent * float(factor))) for extent, factor in zip(extents, each)]
    require("upsample" in operation.name)
    operation.function(input, each, *operation.args[2:])


def _guard_scalars(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A number that is an operand, and not a size, stays symbolic only where no value of it can make PyTorch raise."""
    dtype, given = (
        (operation.results or operation.written)[0].layout.dtype,
        schemas.named_arguments(operation.function, args, kwargs),
    )
    if (operation.name, dtype) == ("arange.default", torch.int64):
        return
    takes_any = schemas.spelling(operation.function).removesuffix("_") in _TAKE_ANY_NUMBER
    takes_any &= dtype in (torch.float32, torch.float64) and not given.get("rounding_mode")
    for argument in operation.function._schema.arguments:  # type: ignore[attr-defined]
        if "int" not in str(argument.type).lower():
            for number in instances([given.get(argument.name)], Symbolic):
                _ = (takes_any and abs(number) < _LARGEST_OPERAND) or fixed(number)


def _on_the_tape(operation: Operation, given: Any, operands: Sequence[Placed]) -> Any:
    """The symbolic arguments, with the operation's values for tensors. Raises unless their examples are its own."""
    recorded = instances((operation.args, operation.kwargs), (Value, Blank))
    items = []
    for item, placed in zip(recorded, operands, strict=True):
        require(map_leaves(example, placed[:2]) == item.layout[:2])
        is_blank = type(item) is Blank
        items.append(Blank(item.layout._replace(shape=placed.shape, strides=placed.strides)) if is_blank else item)

    def filled(values: Iterable[Any]) -> Any:
        remaining = iter(values)
        return substituted(given, torch.Tensor, lambda _: next(remaining))

    operator: Any = operation.function
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    calls = with_numbers(filled(recorded), example), (operation.args, operation.kwargs)
    require(len({repr(defaults | schemas.named_arguments(operator, *call)) for call in calls}) == 1)
    return filled(items)


def _checked(placed: Placed, value: Value) -> Placed:
    """An extent stays symbolic only from 2 on, since PyTorch treats 0 and 1 in ways of their own."""
    for extent in placed.shape:
        _ = extent > 1 or fixed(extent)
    require(map_leaves(example, placed) == (*value.layout[:2], value.offset))
    return placed


def _real(tensor: torch.Tensor) -> Placed:
    return Placed(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _placed_of(tensor: torch.Tensor) -> Placed:
    return tensor.placed if type(tensor) is _Twin else _real(tensor)


def _settled(number: Any) -> Any:
    return number.example if is_symbolic(number) and number.is_fixed else number
