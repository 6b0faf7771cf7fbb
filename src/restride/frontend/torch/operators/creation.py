"""Operators that make a new tensor, or replace all of one."""

from collections.abc import Callable

import torch

from restride.arrays.torch import LIBRARY, torch_dtype
from restride.frontend.torch.operators.table import Call, Operand, UnsupportedError, converted, rule
from restride.graph import Iota, Node, apply, broadcast, cast, constant, full, reshape


def _filled(call: Call, value: Operand) -> Node:
    return broadcast(converted(value, call.dtype), call.shape)


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
@rule("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(call: Call, *_: object, **options: object) -> Node:
    return full(call.shape, call.dtype)


@rule("ones", "ones_like", "new_ones")
def _ones(call: Call, *_: object, **options: object) -> Node:
    return _filled(call, 1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(call: Call, *arguments: Operand, **options: object) -> Node:
    return _filled(call, arguments[-1])


@rule("clone", "_to_copy")
def _copy_of(call: Call, x: Node, **options: object) -> Node:
    if x.dtype.kind == "c" and call.dtype.kind != "c":
        raise UnsupportedError("casts complex numbers to real ones")
    return _filled(call, x)


@rule("copy")
def _copy(call: Call, old: Node, x: Node, non_blocking: bool = False) -> Node:
    return _copy_of(call, x)


@rule("arange")
def _arange(call: Call, *bounds: float, **options: object) -> Node:
    if len(bounds) == 1 and call.dtype.kind in "iu":
        return cast(Iota((), call.shape[0]), call.dtype)
    return _computed_now(torch.arange, call, bounds)


@rule("linspace.default")
def _linspace(call: Call, *arguments: float, **options: object) -> Node:
    return _computed_now(torch.linspace, call, arguments)


def _computed_now(function: Callable[..., torch.Tensor], call: Call, arguments: tuple[float, ...]) -> Node:
    """How a range rounds depends on the width of PyTorch's vectors, so PyTorch computes it, once."""
    line = function(*arguments, dtype=torch_dtype(call.dtype), device="cpu" if call.on_cpu else "cuda")
    return constant(LIBRARY.view(line.cpu()))


@rule("eye")
def _eye(call: Call, *sizes: int, **options: object) -> Node:
    return cast(apply("equal", *[positions(call.shape, axis) for axis in (0, 1)]), call.dtype)


def positions(shape: tuple[int, ...], axis: int) -> Node:
    """Each cell's own index on one axis."""
    line = [extent if other == axis % len(shape) else 1 for other, extent in enumerate(shape)]
    return broadcast(reshape(Iota((), shape[axis]), line), shape)
