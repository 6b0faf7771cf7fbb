"""Our symbolic numbers as PyTorch's `SymInt`s, which its C++ code computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.experimental.sym_node  # gives SymInt its operators

from restride._support.symbolic import as_index, example, fixed, greatest, is_symbolic, least
from restride.frontend.torch.tape import substituted


def _operation(function: Any) -> Callable[..., _Node]:
    return lambda *nodes: _Node(function(*[node.number for node in nodes]))


class _Node:
    """What a `SymInt`, a `SymFloat` or a `SymBool` holds. A comparison is decided at once, which leaves its guard.

    PyTorch raises where it needs a method that is not here.
    """

    constant = None

    def __init__(self, number: Any) -> None:
        self.number, self.hint, self.pytype = number, example(number), type(example(number))

    add, sub, mul, mod, neg = map(_operation, (operator.add, operator.sub, operator.mul, operator.mod, operator.neg))
    floordiv = int_floordiv = _operation(operator.floordiv)
    sym_min, sym_max, abs = map(_operation, (least, greatest, abs))
    eq, ne, lt, le = map(_operation, (operator.eq, operator.ne, operator.lt, operator.le))
    gt, ge, sym_not = map(_operation, (operator.gt, operator.ge, operator.not_))
    and_ = sym_and = _operation(operator.and_)
    or_ = sym_or = _operation(operator.or_)

    def wrap_int(self, number: int) -> _Node:
        return _Node(number)

    def guard_int(self, *place: object) -> Any:
        return fixed(self.number)

    wrap_bool = wrap_float = wrap_int
    int_ = bool_ = guard_float = guard_bool = expect_true = expect_size = guard_int
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard_int

    def clone(self) -> _Node:
        return self

    def is_int(self) -> bool:
        return self.pytype is int

    def is_bool(self) -> bool:
        return self.pytype is bool

    def has_hint(self) -> bool:
        return True

    def is_float(self) -> bool:
        return self.pytype is float

    def is_constant(self) -> bool:
        return False

    is_symbolic = has_hint
    is_nested_int = is_constant

    def maybe_as_int(self) -> None:
        return None

    maybe_as_float = maybe_as_bool = maybe_as_int

    def str(self) -> Any:
        return repr(self.hint)


def outward(number: Any) -> Any:
    if not is_symbolic(number) or number.is_fixed:
        return example(number)
    return torch.SymFloat(_Node(number)) if type(number.example) is float else torch.SymInt(_Node(as_index(number)))


def inward(arguments: Any) -> Any:
    return substituted(arguments, (torch.SymInt, torch.SymFloat, torch.SymBool), lambda number: number.node.number)
