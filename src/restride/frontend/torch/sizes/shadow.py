"""The symbolic layouts of a tape's values, and the symbolic arguments of its operators.

Whatever cannot be worked out fixes the numbers that it involves. The trace is then right, but serves fewer sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from restride._support.symbolic import Symbolic, all_fixed, fixed, is_symbolic
from restride._support.trees import leaves_of, map_leaves
from restride.frontend.torch.sizes.extents import Extents
from restride.frontend.torch.sizes.shapes import Placed, guard_order, require
from restride.frontend.torch.sizes.symints import outward
from restride.frontend.torch.sizes.twins import Repeating, Twin, checked, interpolate, real_layout
from restride.frontend.torch.tape import (
    Blank,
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
        self._placed[value] = checked(Placed(shape, strides, value.offset), value)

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

        def twin(tensor: torch.Tensor) -> Twin:
            value = self._value_of(tensor)
            return Twin.of(self._placed.get(value) or real_layout(tensor), layout_of(tensor))  # type: ignore[arg-type]

        args, kwargs = substituted(with_numbers((args, kwargs), outward), torch.Tensor, twin)
        return Call(args, kwargs, numbers)

    def follow(self, function: Callable[..., Any], call: Call, operations: Sequence[Operation], result: Any) -> None:
        """Repeat a call that has just run these `operations`."""
        mode = Repeating(operations)
        function = functools.partial(interpolate, operations) if function is F.interpolate else function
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


def _settled(number: Any) -> Any:
    return number.example if is_symbolic(number) and number.is_fixed else number
