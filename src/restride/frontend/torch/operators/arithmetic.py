"""Elementwise operators, with PyTorch's promotion, its rounding of half floats, and its gradients at ties."""

import math
from collections.abc import Callable

import numpy as np
import torch

from restride import ops
from restride._support.dtypes import BOOL, DType, accumulator, is_float
from restride.arrays.torch import torch_dtype
from restride.frontend.torch.operators.table import (
    Call,
    Operand,
    UnsupportedError,
    common_dtype,
    converted,
    extents,
    floating,
    rule,
)
from restride.graph import Node
from restride.graph.elementwise import Term

_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh erf isnan isinf signbit"
_FLOAT_FUNCTIONS = {name: name for name in _SAME_NAME.split()} | {"atan": "arctan"}
_UNARY = {"neg": "negative", "bitwise_not": "invert"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round.default": "rint"}
_BINARY = {
    **{name: name for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"__lshift__": "left_shift", "__ilshift__": "left_shift", "bitwise_left_shift": "left_shift"},
    **{"__rshift__": "right_shift", "__irshift__": "right_shift", "bitwise_right_shift": "right_shift"},
}
_FLOAT_BINARY = {"hypot": "hypot", "copysign": "copysign"}
_HAS_OTHER_TIES = torch.__version__ >= "2.14"  # of clamp, fmax and fmin
_HAS_FLAT_ORIGIN = torch.__version__ >= "2.10"  # the gradient of atan2(0, 0) is 0, and not NaN
_LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")} | {"logical_not": "invert"}


def _ufunc(name: str, *terms: Term) -> Term:
    return Term(ops.ufunc(name, *[term.node for term in terms]))


def _enter(table: dict[str, str], make: Callable[[str], Callable[..., Term]]) -> None:
    for name, scalar in table.items():
        rule(name)(make(scalar))


def _rounding(scalar: str) -> Callable[..., Term]:
    return lambda call, x: call.term(x).apply(scalar) if is_float(call.dtype) else call.term(x)


def _binary(scalar: str, dtype: Callable[[Operand, Operand], DType] = common_dtype) -> Callable[..., Term]:
    return lambda call, a, b: _ufunc(scalar, call.term(a, dtype(a, b)), call.term(b, dtype(a, b)))


def _logical(scalar: str) -> Callable[..., Term]:
    def translate(call: Call, *operands: Node) -> Term:
        if call.tracked:
            raise UnsupportedError("writes into a tensor whose gradient PyTorch then passes on unchanged")
        return _ufunc(scalar, *[call.term(operand, BOOL) for operand in operands])

    return translate


_enter(_FLOAT_FUNCTIONS, lambda scalar: lambda call, x: _ufunc(scalar, call.term(x, floating(x.dtype))))
_enter(_UNARY, lambda scalar: lambda call, x: call.term(x).apply(scalar))
_enter(_ROUNDINGS, _rounding)
_enter(_BINARY, _binary)
_enter(_FLOAT_BINARY, lambda scalar: _binary(scalar, lambda a, b: floating(common_dtype(a, b))))
_enter(_LOGICAL, _logical)


def _operands(call: Call, a: Operand, b: Operand, dtype: DType, *, scales: bool) -> tuple[Term, Term]:
    """A lone number beside a tensor of half floats is not always rounded to a half float first.

    On the CPU it stays whole as the second operand of a product or quotient, and on CUDA wherever it stands.
    """

    def term(operand: Operand, stays_whole: bool) -> Term:
        lone = not isinstance(operand, Node) or (call.on_cpu and math.prod(extents(operand)) == 1)
        return call.term(operand, accumulator(dtype) if lone and stays_whole else dtype)

    return term(a, not call.on_cpu), term(b, scales or not call.on_cpu)


def multiply_add(a: Term, b: Term, c: Term) -> Term:
    """`a * b + c`, without the rounding of the product that PyTorch's fused instruction avoids."""
    return a.apply("fused_multiply_add", b, c) if is_float(a.dtype) else a * b + c


@rule("add")
def _add(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Term:
    dtype = common_dtype(a, b)
    x, y = _operands(call, a, b, dtype, scales=False)
    if alpha == 1:
        return x + y
    if alpha == -1 and dtype != BOOL:
        return x - y
    return multiply_add(y, call.term(alpha, dtype if call.on_cpu else accumulator(dtype)), x)


@rule("sub")
def _sub(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Term:
    return _add(call, a, b, -alpha)


@rule("rsub")
def _rsub(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Term:
    return _add(call, b, a, -alpha)


@rule("mul")
def _mul(call: Call, a: Operand, b: Operand) -> Term:
    x, y = _operands(call, a, b, common_dtype(a, b), scales=True)
    return x * y


def _check_divisor(divisor: Operand, dtype: DType) -> None:
    if (isinstance(divisor, Node) or divisor == 0) and not is_float(dtype):
        raise UnsupportedError("divides by a tensor of integers, and must raise if one is zero")


@rule("div")
def _div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    dtype = common_dtype(a, b) if rounding_mode else floating(common_dtype(a, b))
    _check_divisor(b, dtype)
    x, y = _operands(call, a, b, dtype, scales=True)
    if rounding_mode and accumulator(dtype) != dtype and isinstance(b, Node):
        raise UnsupportedError("rounds each step of the division to a half float")
    if rounding_mode == "floor":
        return x.apply("floor_divide", y)
    if rounding_mode == "trunc":
        return (x / y).apply("trunc") if is_float(dtype) else (x - x.apply("fmod", y)).apply("floor_divide", y)
    if not call.on_cpu and not isinstance(b, Node):  # there PyTorch multiplies by the reciprocal
        return x * (y.like(1) / y)
    return x / y


@rule("floor_divide")
def _floor_divide(call: Call, a: Operand, b: Operand) -> Term:
    return _div(call, a, b, "floor")


@rule("remainder")
def _remainder(call: Call, a: Operand, b: Operand) -> Term:
    _check_divisor(b, common_dtype(a, b))
    dtype = common_dtype(a, b)
    if not is_float(dtype):
        return _binary("remainder")(call, a, b)
    rest, divisor = _binary("fmod")(call, a, b), call.term(b, dtype)  # unlike NumPy's, a zero keeps the sign of `a`
    return (rest + divisor).replaced(rest.equals(0) | (rest < 0).equals(divisor < 0), rest)


@rule("fmod")
def _fmod(call: Call, a: Operand, b: Operand) -> Term:
    _check_divisor(b, common_dtype(a, b))
    return _binary("fmod")(call, a, b)


@rule("atan2")
def _atan2(call: Call, a: Node, b: Node) -> Term:
    y, x = call.term(a), call.term(b)
    if not (call.tracked and _HAS_FLAT_ORIGIN):
        return _ufunc("arctan2", y, x)
    origin = y.equals(0) & x.equals(0)
    return _ufunc("arctan2", *[term.replaced(origin, Term(ops.detach(term.node))) for term in (y, x)])


@rule("reciprocal")
def _reciprocal(call: Call, x: Node) -> Term:
    return call.term(1) / call.term(x)


@rule("rsqrt")
def _rsqrt(call: Call, x: Node) -> Term:
    return call.term(1) / call.term(x).apply("sqrt")


@rule("pow")
def _pow(call: Call, base: Operand, exponent: Operand) -> Term:
    dtype = common_dtype(base, exponent)
    x = call.term(base, dtype)
    if not isinstance(exponent, Node):
        if dtype == np.float16 and call.on_cpu and exponent in (0.5, -0.5):  # there it is C's `pow`, and no root
            x = (x + 0).replaced(x.equals(-math.inf), math.inf)
        square = converted((x * x).node, dtype) if dtype.name == "bfloat16" else (x * x).node
        special: dict[float, Callable[[], Term]] = {
            1: lambda: x,
            2: lambda: x * x,
            3: lambda: call.term(square, x.dtype) * x,
            0.5: lambda: x.apply("sqrt"),
            -0.5: lambda: x.like(1) / x.apply("sqrt"),
            -1: lambda: x.like(1) / x,
            -2: lambda: x.like(1) / call.term(square, x.dtype),
        }
        if exponent in special:
            return special[exponent]()
        return Term(ops.ufunc("power", x.node, np.array(exponent).astype(dtype).item()))
    if not is_float(dtype):
        raise UnsupportedError("raises integers to powers that may be negative")
    y = call.term(exponent, dtype)
    if math.prod(extents(exponent)) != math.prod(call.shape):  # NumPy takes a root for a repeated 0.5, and PyTorch not
        x = x.replaced(x.equals(-math.inf) & y.equals(0.5), math.inf)
    return x.apply("power", y)


@rule("abs")
def _abs(call: Call, x: Node) -> Term:
    if x.dtype.kind == "c" and not call.tracked:
        return _ufunc("absolute", Term(x))
    return call.term(x, x.dtype).apply("absolute")


@rule("sign", "sgn")
def _sign(call: Call, x: Node) -> Term:
    term = call.term(x)
    if x.dtype == BOOL:
        return term
    return term.apply("sign").unless(term.is_nan()) if is_float(x.dtype) else term.apply("sign")


@rule("frac")
def _frac(call: Call, x: Node) -> Term:
    return call.term(x) - call.term(x).apply("trunc")


@rule("round.decimals")
def _round(call: Call, x: Node, decimals: int) -> Term:
    term, scale = call.term(x), 10.0 ** abs(decimals)
    return (term * scale).apply("rint") / scale if decimals >= 0 else (term / scale).apply("rint") * scale


@rule("deg2rad")
def _deg2rad(call: Call, x: Node) -> Term:
    return call.term(x) * (math.pi / 180)


@rule("rad2deg")
def _rad2deg(call: Call, x: Node) -> Term:
    return call.term(x) * (180 / math.pi)


@rule("isposinf")
def _isposinf(call: Call, x: Node) -> Term:
    return call.term(x, floating(x.dtype)).equals(math.inf)


@rule("isneginf")
def _isneginf(call: Call, x: Node) -> Term:
    return call.term(x, floating(x.dtype)).equals(-math.inf)


@rule("logit")
def _logit(call: Call, x: Node, eps: float | None = None) -> Term:
    term = call.term(x)
    if eps is not None and not eps < 0:
        if not eps <= 0.5:
            raise UnsupportedError("has bounds that cross, where PyTorch's kernels disagree")
        precision = call.dtype if call.on_cpu else term.dtype  # in which `1 - eps` may round to 1
        low = call.term(eps, precision)
        term = term.apply("maximum", low).apply("minimum", call.term((low.like(1) - low).node, precision))
    return (term / (term.like(1) - term)).apply("log")


def _extreme(scalar: str) -> Callable[..., Term]:
    def translate(call: Call, a: Node, b: Node) -> Term:
        x, y = call.term(a), call.term(b)
        result = x.apply(scalar, y)
        # At a tie each operand gets half of the gradient.
        return result.replaced(x.equals(y), x * 0.5 + y * 0.5) if call.tracked else result

    return translate


_enter({"maximum": "maximum", "minimum": "minimum"}, _extreme)


def _check_ties(call: Call) -> None:
    if call.tracked and _HAS_OTHER_TIES:
        raise UnsupportedError("has a gradient at ties that is left to PyTorch")


@rule("fmax")
def _fmax(call: Call, a: Node, b: Node) -> Term:
    _check_ties(call)
    return _ufunc("fmax", call.term(a), call.term(b))


@rule("fmin")
def _fmin(call: Call, a: Node, b: Node) -> Term:
    _check_ties(call)
    return _ufunc("fmin", call.term(a), call.term(b))


@rule("clamp", "clamp_min")
def _clamp(call: Call, x: Node, min: Operand | None = None, max: Operand | None = None) -> Term:
    """A value exactly on a bound keeps its gradient, until PyTorch 2.14."""
    term = call.term(x)
    if isinstance(min, Node) or isinstance(max, Node):
        _check_ties(call)
    if call.tracked and isinstance(min, Node) and isinstance(max, Node):  # equal bounds give the lower no gradient
        lower, upper = call.term(min), call.term(max)
        min = lower.replaced(lower.equals(upper), Term(ops.detach(lower.node))).node
    for bound, scalar in ((min, "maximum"), (max, "minimum")):
        if bound is None:
            continue
        limit = call.term(bound)
        if isinstance(bound, Node) or bound != bound:  # a NaN, found without fixing a symbolic number
            term = term.apply(scalar, limit)
        else:  # a selection keeps the sign of a zero, as PyTorch does
            term = term.replaced(term < limit if scalar == "maximum" else limit < term, limit)
    if call.tracked and _HAS_OTHER_TIES:
        inside = [call.term(min) < term] if min is not None else []
        inside += [term < call.term(max)] if max is not None else []
        return Term(ops.detach(term.node)).replaced(inside[0] & inside[-1], term)
    return term


@rule("clamp_max")
def _clamp_max(call: Call, x: Node, max: Operand) -> Term:
    return _clamp(call, x, None, max)


@rule("lerp")
def _lerp(call: Call, a: Node, b: Node, weight: Operand) -> Term:
    """From the nearer end, so that weights of 0 and 1 give the ends themselves."""
    x, y, w = call.term(a), call.term(b), call.term(weight, accumulator(call.dtype))
    near = w.apply("absolute") < 0.5
    return multiply_add((w - 1).replaced(near, w), y - x, y.replaced(near, x))


def _scaled(call: Call, x: Node, value: float) -> Term:
    return call.term(x) if value == 1 else call.term(x) * call.term(value, accumulator(call.dtype))


@rule("addcmul")
def _addcmul(call: Call, x: Node, a: Node, b: Node, value: float = 1) -> Term:
    return multiply_add(_scaled(call, a, value), call.term(b), call.term(x))


@rule("addcdiv")
def _addcdiv(call: Call, x: Node, a: Node, b: Node, value: float = 1) -> Term:
    return call.term(x) + _scaled(call, a, value) / call.term(b)


@rule("nan_to_num")
def _nan_to_num(
    call: Call, x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Term:
    term = result = call.term(x)
    if not is_float(x.dtype):
        return term
    largest = torch.finfo(torch_dtype(x.dtype)).max
    for found, given, default in (
        (term.is_nan(), nan, 0.0),
        (term.equals(math.inf), posinf, largest),
        (term.equals(-math.inf), neginf, -largest),
    ):
        result = result.replaced(found, call.term(default if given is None else given))
    return result
