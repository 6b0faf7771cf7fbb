"""What a rule is, and PyTorch's promotion and rounding, which rules share.

A rule takes a `Call`, and then the operator's own arguments with a node for each tensor. Its defaults are those of
the operator's schema. PyTorch has already checked the arguments, and has said what shape and dtype the result has.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from restride._support.dtypes import FLOAT32, DType, accumulator, is_float
from restride._support.symbolic import example, is_symbolic
from restride.arrays.torch import numpy_dtype, torch_dtype
from restride.graph import Node, broadcast, cast, constant
from restride.graph.elementwise import Term

Operand: TypeAlias = Node | float
Results: TypeAlias = Node | Term | Sequence[Node | Term | None]
Function = TypeVar("Function", bound=Callable[..., Results])

_LARGEST_PARAMETER = 1e30


class UnsupportedError(TypeError):
    """These arguments are left to PyTorch. The message says why, and follows the operator's name in a sentence."""


class Varying:
    """A Python float that each call supplies, as a node. It is finite, and neither 0, 1 nor -1."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __neg__(self) -> "Varying":
        return Varying((-Term(self.node)).node)


class Call(NamedTuple):
    """The shape and dtype of the operator's first result. `tracked` says whether autograd follows it."""

    shape: tuple[int, ...]
    dtype: DType
    tracked: bool
    on_cpu: bool

    def term(self, operand: Operand, dtype: DType | None = None) -> Term:
        """An operand as PyTorch computes with it: converted to `dtype`, and widened if that is a half float."""
        node = widened(converted(operand, self.dtype if dtype is None else dtype))
        return Term(broadcast(node, self.shape))


class Rule(NamedTuple):
    """`fuses_well` is false where PyTorch's one kernel beats the several passes that the rule's nodes need."""

    translate: Callable[..., Results]
    fuses_well: bool = True


_RULES: dict[str, Rule] = {}


def rule(*names: str, fuses_well: bool = True) -> Callable[[Function], Function]:
    """Enter a rule for operators, as `max`, or for single overloads, as `max.dim`."""

    def enter(function: Function) -> Function:
        _RULES.update(dict.fromkeys(names, Rule(function, fuses_well)))
        return function

    return enter


def rule_of(name: str) -> Rule | None:
    """The rule for an overload. An operator that works in place has that of the one that does not."""
    operator, _, overload = name.partition(".")
    if not operator.endswith("__"):
        operator = operator.removesuffix("_")
    return _RULES.get(f"{operator}.{overload}") or _RULES.get(operator)


def converted(operand: Operand, dtype: DType) -> Node:
    """PyTorch's conversion: integers wrap, and everything reaches a half float by way of float32."""
    steps = [FLOAT32, dtype] if accumulator(dtype) != dtype else [dtype]
    if isinstance(operand, Varying):
        if not is_float(dtype) and dtype.kind != "c":
            raise UnsupportedError("converts a float to an integer")
        return converted(operand.node, dtype)
    if isinstance(operand, Node):
        for step in steps if operand.dtype != dtype else []:
            operand = cast(operand, step)
        return operand
    if is_symbolic(operand) and is_float(dtype):  # each call supplies it
        return converted(constant(operand, steps[0]), dtype)
    value = np.asarray(operand)
    with np.errstate(all="ignore"):
        for step in steps:
            value = value.astype(step)
    return constant(value)


def widened(x: Node) -> Node:
    if x.dtype.kind == "c":
        raise UnsupportedError("computes with complex numbers, which is left to PyTorch")
    return cast(x, accumulator(x.dtype))


def common_dtype(a: Operand, b: Operand) -> DType:
    """`torch.result_type`, in which a tensor with axes outranks one without, and that a Python number."""
    samples = [
        torch.empty((0,) * min(x.ndim, 1), dtype=torch_dtype(x.dtype), device="cpu")
        if isinstance(x, Node)
        else 0.5
        if isinstance(x, Varying)
        else example(x)
        for x in (a, b)
    ]
    return numpy_dtype(torch.result_type(*samples))


def check_finite(*parameters: float) -> None:
    """For a formula that equals PyTorch's only while these are numbers of an ordinary size."""
    if not all(abs(parameter) < _LARGEST_PARAMETER for parameter in parameters):
        raise UnsupportedError("has a parameter that is huge or not a number")


def floating(dtype: DType) -> DType:
    return dtype if is_float(dtype) or dtype.kind == "c" else numpy_dtype(torch.get_default_dtype())


def extents(x: Node) -> tuple[int, ...]:
    """The shape, which in a log is always known."""
    return x.shape  # type: ignore[return-value]


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.ndim, 1)
