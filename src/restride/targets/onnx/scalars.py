"""Scalar operations, with NumPy's results where ONNX Runtime's differ."""

import math
from collections.abc import Callable

import numpy as np

from restride._support.dtypes import BOOL, accumulator, is_float
from restride._support.scalars import rule_for
from restride.targets.onnx import formulas
from restride.targets.onnx.builder import Builder, Value, is_text
from restride.targets.onnx.formulas import Symbol, select

Rule = Callable[..., Value]


def apply(builder: Builder, name: str, operands: list[Value]) -> Value:
    dtype = operands[-1].dtype
    if is_text(dtype) and name != "where":
        raise TypeError(f"export: ONNX has no {name} for the dtype {dtype}")
    return rule_for(RULES, name, "the ONNX target")(builder, *operands)


def _operator(name: str, on_bool: str | None = None) -> Rule:
    return lambda builder, *operands: builder.op(on_bool if on_bool and operands[0].dtype == BOOL else name, *operands)


def _formula(formula: Callable[..., Symbol]) -> Rule:
    """Half floats go through the whole formula in float32, and are rounded once."""

    def rule(builder: Builder, *operands: Value) -> Value:
        dtype = operands[0].dtype
        result = formula(*[Symbol(builder, operand).cast(accumulator(dtype)) for operand in operands])
        return result.value if result.dtype == BOOL else result.cast(dtype).value

    return rule


def _widened(name: str) -> Rule:
    return _formula(lambda first, *others: first(name, *others))


def _view(builder: Builder, x: Value, like: Value) -> Value:
    if is_float(x.dtype) or is_float(like.dtype):
        raise TypeError(f"export: ONNX cannot read the bits of {x.dtype} as {like.dtype}")
    return builder.cast(x, like.dtype)


def _on_complex(builder: Builder, *operands: Value) -> Value:
    raise TypeError("export: ONNX Runtime cannot compute with complex numbers")


def _negative(builder: Builder, x: Value) -> Value:
    return builder.op("Sub", builder.constant(0, x.dtype), x) if x.dtype.kind == "u" else builder.op("Neg", x)


def _divide(builder: Builder, a: Value, b: Value) -> Value:
    if np.all(builder.constants.get(a.name, 0) == 1):
        # ONNX Runtime rewrites 1 / x * y as y / x, which rounds differently.
        a, b = builder.op("Neg", a), builder.op("Neg", b)
    return builder.op("Div", a, b)


RULES: dict[str, Rule] = {
    "add": _operator("Add", "Or"),
    "subtract": _operator("Sub"),
    "multiply": _operator("Mul", "And"),
    "divide": _divide,
    "fused_multiply_add": _formula(formulas.multiply_add),
    "negative": _negative,
    "absolute": lambda builder, x: x if x.dtype.kind in "bu" else _widened("Abs")(builder, x),
    "sign": _formula(formulas.sign),
    "signbit": _formula(formulas.signbit),
    "copysign": _formula(formulas.copysign),
    "maximum": _operator("Max", "Or"),
    "minimum": _operator("Min", "And"),
    "rint": lambda builder, x: builder.op("Round", x) if is_float(x.dtype) else x,
    "floor": _widened("Floor"),
    "ceil": _widened("Ceil"),
    "trunc": _formula(formulas.trunc),
    "equal": _operator("Equal"),
    "less": _operator("Less"),
    "less_equal": _operator("LessOrEqual"),
    "where": select,
    "bitwise_and": _operator("BitwiseAnd", "And"),
    "bitwise_or": _operator("BitwiseOr", "Or"),
    "bitwise_xor": _operator("BitwiseXor", "Xor"),
    "invert": _operator("BitwiseNot", "Not"),
    "left_shift": _formula(formulas.left_shift),
    "right_shift": _formula(formulas.right_shift),
    "floor_divide": _formula(formulas.floor_divide),
    "remainder": _formula(formulas.remainder),
    "fmod": _formula(formulas.fmod),
    "sqrt": _widened("Sqrt"),
    "cbrt": _formula(formulas.cbrt),
    "power": _widened("Pow"),
    "exp": _widened("Exp"),
    "exp2": _formula(lambda x: x.constant(2)("Pow", x)),
    "expm1": _formula(formulas.expm1),
    "log": _widened("Log"),
    "log2": _formula(lambda x: x("Log")("Div", math.log(2))),
    "log10": _formula(lambda x: x("Log")("Div", math.log(10))),
    "log1p": _formula(formulas.log1p),
    "tanh": _widened("Tanh"),
    "erf": _formula(formulas.erf),
    "sin": _widened("Sin"),
    "cos": _widened("Cos"),
    "arctan": _formula(formulas.arctan),
    "arctan2": _formula(formulas.arctan2),
    "hypot": _formula(formulas.hypot),
    **dict.fromkeys(("real", "imag", "conjugate", "complex"), _on_complex),
    "view": _view,
    "detach": lambda builder, x: x,
}
