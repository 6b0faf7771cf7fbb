"""How each scalar operation is written as hardware steps. LLVM, OpenCL and CUDA share this table."""

from collections.abc import Callable
from typing import NamedTuple

from restride._support.dtypes import FLOAT32, DType
from restride._support.scalars import rule_for
from restride.backend.lowering import angles, exponentials, floats, integers, roots
from restride.backend.lowering import complex as pairs
from restride.backend.lowering.writer import HALVES, Parts, Value, Writer, where

_ARITHMETIC = {"bool", "float32", "float64", "complex64", "complex128", *HALVES}


class Rule(NamedTuple):
    """A way to write an operation for each kind of operand that it takes.

    Half floats are widened to float32 for `floats`, and the result is rounded once. `stored` takes elements of any
    kind as they lie in memory.
    """

    floats: Callable[..., Value] | None = None
    integers: Callable[..., Value] | None = None
    booleans: Callable[..., Value] | None = None
    complexes: Callable[..., Parts] | None = None
    stored: Callable[..., Parts] | None = None

    def for_numbers(self, dtype: DType) -> Callable[..., Value] | None:
        return self.booleans if dtype.kind == "b" else self.integers if dtype.kind in "iu" else self.floats


def refusal(op: str, source: DType, target: DType) -> str | None:
    """Why a step of an expression that computes cannot be compiled. `source` is its last operand's dtype."""
    if not (target.isnative and (target.kind in "iu" or target.name in _ARITHMETIC)):
        return f"it can move {target} elements, but only the numpy backend can cast them or compute with them"
    if op in ("read", "cast", "interleave"):
        return None
    rule = rule_for(RULES, op, "compiled code")
    if rule.stored or (rule.complexes if source.kind == "c" else rule.for_numbers(source)):
        return None
    if source.kind == "c" and op in ("maximum", "minimum"):
        return "only the numpy backend can order complex numbers"
    return f"only the numpy backend has {op} for {source}"


def write(writer: Writer, op: str, operands: list[Parts], source: DType, target: DType) -> Parts:
    """The steps of a cast or a scalar operation, from operands of dtype `source` to a result of dtype `target`."""
    if op == "cast":
        return writer.cast(operands[0], source, target)
    rule = rule_for(RULES, op, "compiled code")
    if rule.stored:
        return rule.stored(*operands)
    if source.kind == "c" and rule.complexes:
        return rule.complexes(*operands)
    formula = rule.for_numbers(source)
    if formula is None or source.kind == "c":
        raise NotImplementedError(refusal(op, source, target))
    result = formula(*[writer.number(value, source) for (value,) in operands])
    return (writer.to_half(result, target) if target.name in HALVES and result.dtype == FLOAT32 else result,)


def _step(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.op(name, *others)


def _each_part(name: str) -> Callable[..., Parts]:
    return lambda *operands: tuple(_step(name)(*parts) for parts in zip(*operands))


def _ordered(name: str) -> Rule:
    return Rule(_step(name), _step(name), _step(name))


RULES: dict[str, Rule] = {
    "add": Rule(_step("add"), _step("add"), _step("maximum"), _each_part("add")),
    "subtract": Rule(_step("subtract"), _step("subtract"), complexes=_each_part("subtract")),
    "multiply": Rule(_step("multiply"), _step("multiply"), _step("minimum"), pairs.multiply),
    "divide": Rule(_step("divide"), complexes=pairs.divide),
    "fused_multiply_add": Rule(_step("fused_multiply_add")),
    "negative": Rule(_step("negative"), _step("negative"), complexes=_each_part("negative")),
    "absolute": Rule(floats.absolute, integers.absolute, lambda x: x, lambda z: (floats.hypot(*z),)),
    "sign": Rule(floats.sign, integers.sign),
    "signbit": Rule(floats.signbit),
    "copysign": Rule(floats.copysign),
    "maximum": _ordered("maximum"),
    "minimum": _ordered("minimum"),
    "rint": Rule(_step("rint"), complexes=_each_part("rint")),
    "floor": Rule(_step("floor")),
    "ceil": Rule(_step("ceil")),
    "trunc": Rule(_step("trunc")),
    "equal": _ordered("equal")._replace(complexes=pairs.equal),
    "less": _ordered("less"),
    "less_equal": _ordered("less_equal"),
    "where": Rule(stored=lambda condition, a, b: tuple(where(condition[0], *parts) for parts in zip(a, b))),
    "bitwise_and": Rule(integers=_step("and"), booleans=_step("and")),
    "bitwise_or": Rule(integers=_step("or"), booleans=_step("or")),
    "bitwise_xor": Rule(integers=_step("xor"), booleans=_step("xor")),
    "invert": Rule(integers=integers.invert, booleans=lambda x: x ^ 1),
    "left_shift": Rule(integers=integers.left_shift),
    "right_shift": Rule(integers=integers.right_shift),
    "floor_divide": Rule(floats.floor_divide, integers.floor_divide),
    "remainder": Rule(floats.remainder, integers.remainder),
    "fmod": Rule(_step("fmod"), integers.fmod),
    "sqrt": Rule(_step("sqrt")),
    "cbrt": Rule(roots.cbrt),
    "power": Rule(exponentials.power),
    "exp": Rule(exponentials.exp),
    "exp2": Rule(exponentials.exp2),
    "expm1": Rule(exponentials.expm1),
    "log": Rule(exponentials.log),
    "log2": Rule(exponentials.log2),
    "log10": Rule(exponentials.log10),
    "log1p": Rule(exponentials.log1p),
    "tanh": Rule(exponentials.tanh),
    "erf": Rule(exponentials.erf),
    "sin": Rule(angles.sin),
    "cos": Rule(angles.cos),
    "arctan": Rule(angles.arctan),
    "arctan2": Rule(angles.arctan2),
    "hypot": Rule(floats.hypot),
    "real": Rule(complexes=lambda z: z[:1]),
    "imag": Rule(complexes=lambda z: z[1:]),
    "conjugate": Rule(complexes=lambda z: (z[0], -z[1])),
    "complex": Rule(stored=lambda real, imag: (*real, *imag)),
    "view": Rule(stored=lambda x, like: (x[0].view(like[0].dtype),)),
    "detach": Rule(stored=lambda x: x),
}
