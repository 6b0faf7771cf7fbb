"""Repeating a call into PyTorch on *twins*: tensors with symbolic layouts, and no data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from restride._support.symbolic import Symbolic, example, fixed
from restride._support.trees import map_leaves
from restride.frontend.torch import schemas
from restride.frontend.torch.sizes.shapes import VIEWS, Placed, dense_like, guard_order, require, shape_rule
from restride.frontend.torch.sizes.symints import inward, outward
from restride.frontend.torch.tape import (
    Blank,
    Layout,
    Operation,
    Value,
    instances,
    substituted,
    with_numbers,
)

_TAKE_ANY_NUMBER = frozenset({"add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "clamp_max"})
_LARGEST_OPERAND = 1 << 40


class Twin(torch.Tensor):  # type: ignore[misc]
    placed: Placed
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(placed: Placed, layout: Layout) -> Twin:
        shape, strides = [*map(outward, placed.shape)], [*map(outward, placed.strides)]
        twin = Twin._make_wrapper_subclass(Twin, shape, strides, dtype=layout.dtype, device=layout.device)
        twin.placed = placed
        return twin

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        raise TypeError("a twin has no data")


class Repeating(TorchDispatchMode):  # type: ignore[misc]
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
            self.placed[value] = checked(placed, value)
            twins.append(Twin.of(placed, value.layout))
        returns = operation.function._schema.returns  # type: ignore[attr-defined]
        return tuple(twins) if len(returns) > 1 else twins if isinstance(returns[0].type, torch.ListType) else twins[0]


def interpolate(
    operations: Sequence[Operation], input: Twin, size: Any = None, scale_factor: Any = None, **options: object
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


def checked(placed: Placed, value: Value) -> Placed:
    """An extent stays symbolic only from 2 on, since PyTorch treats 0 and 1 in ways of their own."""
    for extent in placed.shape:
        _ = extent > 1 or fixed(extent)
    require(map_leaves(example, placed) == (*value.layout[:2], value.offset))
    return placed


def real_layout(tensor: torch.Tensor) -> Placed:
    return Placed(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _placed_of(tensor: torch.Tensor) -> Placed:
    return tensor.placed if type(tensor) is Twin else real_layout(tensor)
