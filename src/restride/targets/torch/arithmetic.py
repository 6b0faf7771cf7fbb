"""Casts, scalar operations and reductions, as ATen operators that keep NumPy's meaning."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from restride._support.dtypes import DType, accumulator
from restride._support.scalars import rule_for
from restride.arrays.torch import torch_dtype
from restride.graph import Map, Scan

Tensor: TypeAlias = torch.Tensor


def _is_widened(dtype: DType) -> bool:
    """PyTorch has few operators for uint16 and uint32, so inside a graph their values are held as int64."""
    return dtype.kind == "u" and dtype.itemsize in (2, 4)


def held_as(x: Tensor, dtype: DType) -> Tensor:
    """`x` cast to `dtype`, in the form in which a graph holds that."""
    if x.is_complex() and dtype.kind != "c":
        x = x != 0 if dtype.kind == "b" else x.real
    if _is_widened(dtype):
        return x.to(torch.int64) & (256**dtype.itemsize - 1)
    return stored_as(x, dtype)


def stored_as(x: Tensor, dtype: DType) -> Tensor:
    """A held value, with the PyTorch dtype that `dtype` names."""
    return x if x.dtype == torch_dtype(dtype) else x.to(torch_dtype(dtype))


def mapped(node: Map, operands: Sequence[Tensor]) -> Tensor:
    if node.op == "view":
        operands = [stored_as(value, operand.dtype) for value, operand in zip(operands, node.operands)]
    return held_as(rule_for(RULES, node.op, "the PyTorch target")(*operands), node.dtype)


def reduced(x: Tensor, op: str, axes: Sequence[int], dtype: DType) -> Tensor:
    if not axes:
        return x
    if op == "add":
        return held_as(held_as(x, accumulator(dtype)).sum(axes, keepdim=True), dtype)
    return rule_for({"maximum": torch.amax, "minimum": torch.amin}, op, "a PyTorch reduction")(x, axes, keepdim=True)


def scanned(node: Scan, x: Tensor) -> Tensor:
    """Floats are summed in PyTorch's own way. It scans by no bitwise operation, so for those each bit goes alone."""
    if node.op in _SCANS:
        return held_as(_SCANS[node.op](x.to(torch.int64) if node.dtype.kind in "bu" else x, node), node.dtype)
    places = torch.arange(8 * node.dtype.itemsize, device=x.device)
    counts = (x.to(torch.int64)[..., None] >> places & 1 ^ int(node.op == "bitwise_and")).cumsum(node.axis)
    bits = counts & 1 if node.op == "bitwise_xor" else (counts > 0) ^ (node.op == "bitwise_and")
    return held_as((bits.to(torch.int64) << places).sum(-1) & (1 if node.dtype.kind == "b" else -1), node.dtype)


def _running_extreme(find: Callable[..., Sequence[Tensor]]) -> Callable[[Tensor, Scan], Tensor]:
    def scan(x: Tensor, node: Scan) -> Tensor:
        if node.dtype.name != "uint64":
            return find(x, node.axis)[0]
        top_bit = torch.iinfo(torch.int64).min  # with that flipped, these are in the order of signed integers
        return find(x ^ top_bit, node.axis)[0] ^ top_bit

    return scan


_SCANS: dict[str, Callable[[Tensor, Scan], Tensor]] = {
    "add": lambda x, node: x.cumsum(node.axis),
    "multiply": lambda x, node: x.cumprod(node.axis),
    "maximum": _running_extreme(torch.cummax),
    "minimum": _running_extreme(torch.cummin),
}


def _cbrt(x: Tensor) -> Tensor:
    """The exponent is not exactly a third, for which a step of Newton's method makes up."""
    rough = x.abs().pow(1 / 3).copysign(x).detach()
    return torch.where(rough.isfinite() & (rough != 0), rough + (x / (rough * rough) - rough) / 3, x)


def _rint(x: Tensor) -> Tensor:
    return torch.complex(x.real.round(), x.imag.round()) if x.is_complex() else x.round()


def _sign(x: Tensor) -> Tensor:
    return torch.where(x != x, x.detach(), x.sign())


def _dividing(operator: Callable[..., Tensor], quotient: bool = False) -> Callable[..., Tensor]:
    """An integer division by 0 gives 0, where PyTorch raises. One by -1 may overflow, which traps."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return operator(a.detach(), b.detach()) if quotient else operator(a, b)
        special = (b == 0) | (b == -1) if b.dtype.is_signed else b == 0
        return torch.where(special, a * b if quotient else 0, operator(a, torch.where(special, 1, b)))

    return divide


RULES: dict[str, Callable[..., Tensor]] = {
    # PyTorch's own multiplies a complex operand by `alpha`, which turns an infinite part into NaN.
    "add": lambda a, b: torch.complex(a.real + b.real, a.imag + b.imag) if a.is_complex() else a + b,
    "subtract": lambda a, b: torch.complex(a.real - b.real, a.imag - b.imag) if a.is_complex() else a - b,
    "multiply": torch.mul,
    "divide": torch.div,
    "fused_multiply_add": lambda a, b, c: torch.addcmul(c, a, b),
    "negative": torch.neg,
    "absolute": lambda x: x if x.dtype == torch.bool else x.abs(),
    "sign": _sign,
    "signbit": torch.signbit,
    "copysign": torch.copysign,
    # A tie gives the whole gradient to the first operand; torch.maximum would halve it.
    "maximum": lambda a, b: torch.where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: torch.where((b < a) | (b != b), b, a),
    "rint": _rint,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
    "equal": torch.eq,
    "less": torch.lt,
    "less_equal": torch.le,
    "where": torch.where,
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_xor": torch.bitwise_xor,
    "invert": torch.bitwise_not,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "floor_divide": _dividing(torch.floor_divide, quotient=True),
    "remainder": _dividing(torch.remainder),
    "fmod": _dividing(torch.fmod),
    "sqrt": torch.sqrt,
    "cbrt": _cbrt,
    "power": torch.pow,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "expm1": torch.expm1,
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "log1p": torch.log1p,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "arctan": torch.atan,
    "arctan2": torch.atan2,
    "hypot": torch.hypot,
    "real": torch.real,
    "imag": torch.imag,
    "conjugate": torch.conj_physical,
    "complex": torch.complex,
    "view": lambda a, b: a.view(b.dtype),
    "detach": torch.detach,
}
