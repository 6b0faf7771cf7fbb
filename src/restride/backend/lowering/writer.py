"""Writing steps on the types that hardware has, and converting every other number type to and from those."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from restride._support.dtypes import FLOAT32, FLOAT64, INT64, DType
from restride.plan.boxes import ExpressionBuilder
from restride.plan.model import Expression

UINT8, UINT16, UINT32, UINT64, INT32 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64", "int32"))
HALVES = ("float16", "bfloat16")


def storage(dtype: DType) -> DType:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return UINT8 if dtype.kind == "b" else UINT16 if dtype.name in HALVES else dtype


class Value:
    """The result of one step. Its operators write further steps, in which a Python number takes the value's dtype."""

    def __init__(self, writer: Writer, position: int, dtype: DType) -> None:
        self.writer, self.position, self.dtype = writer, position, dtype

    def op(self, name: str, *others: Operand) -> Value:
        return self.writer.op(name, self, *others)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.writer.literal(other, self.dtype)

    def to(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.writer.op("cast", self, to=dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type of the same size. The `bitcast` step joins only floats and unsigned words."""
        if dtype == self.dtype or "f" not in (dtype.kind, self.dtype.kind):
            return self.to(dtype)
        word = np.dtype(f"u{dtype.itemsize}")
        if dtype.kind == "f":
            return self.writer.op("bitcast", self.to(word), to=dtype)
        return self.writer.op("bitcast", self, to=word).to(dtype)

    @property
    def bits(self) -> Value:
        return self.view(np.dtype(f"u{self.dtype.itemsize}"))

    def __neg__(self) -> Value:
        return self.op("negative")

    def __add__(self, other: Operand) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.op("subtract", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __and__(self, other: Operand) -> Value:
        return self.op("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.op("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.op("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.op("shift_left", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.op("shift_right", other)

    def __mul__(self, other: Operand) -> Value:
        return self.op("multiply", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.op("divide", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.writer.op("divide", other, self)

    def __lt__(self, other: Operand) -> Value:
        return self.op("less", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other).op("less_equal", self)

    def equals(self, other: Operand) -> Value:
        return self.op("equal", other)


Operand: TypeAlias = Value | float
Parts: TypeAlias = tuple[Value, ...]
"""One element: a complex number's two parts, or else one value."""


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return condition.op("where", a, b)


class Writer:
    """Writes lowered steps. `backend/llvm/arithmetic.py` and `backend/gpu/arithmetic.py` print each kind of step.

    Most are named after the NumPy function that they do. A comparison gives a byte, 0 or 1. `where` tests any byte, and
    `choose` one that is known to be 0 or 1. `quotient` divides unsigned integers, never by 0, and no shift passes the
    width. `far_sin` and `far_cos` take a flag, an angle and the result to keep where the flag is not set.
    `fused_multiply_add` always rounds once, and `multiply_add` only where that is quicker.
    """

    def __init__(self, native_half: bool) -> None:
        self.builder = ExpressionBuilder[tuple[int, int]]()
        self._native_half = native_half
        self._truths: set[int] = set()  # steps that are known to be 0 or 1

    def finished(self, lanes: Parts) -> Expression:
        if len(lanes) > 1:
            self.op("interleave", *lanes)
        elif lanes[0].position != len(self.builder.expression) - 1:
            self.op("bitcast", lanes[0])
        return self.builder.expression

    def read(self, position: int, dtype: DType) -> Parts:
        """An element of the box's read at `position`. `builder.reads` pairs that with each part's byte offset."""
        part = storage(dtype)
        keys = [(position, offset) for offset in range(0, dtype.itemsize, part.itemsize)]
        return tuple(Value(self, self.builder.read(key, part), part) for key in keys)

    def op(self, name: str, *operands: Operand, to: DType | None = None) -> Value:
        """Python numbers among the operands take the dtype of the last value."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        args = [(x if isinstance(x, Value) else self.literal(x, dtype)).position for x in operands]
        compares = name in ("equal", "less", "less_equal")
        result = UINT8 if compares else dtype if to is None else to
        name = "choose" if name == "where" and args[0] in self._truths else name
        position = self.builder.step(name, result, args)
        if compares or (name in ("and", "or", "xor") and self._truths.issuperset(args)):
            self._truths.add(position)
        return Value(self, position, result)

    def literal(self, number: float, dtype: DType) -> Value:
        bits = int(np.array(number, dtype).view(f"u{dtype.itemsize}"))
        position = self.builder.step("literal", dtype, (bits,))
        if dtype == UINT8 and bits < 2:
            self._truths.add(position)
        return Value(self, position, dtype)

    def cast(self, parts: Parts, source: DType, target: DType) -> Parts:
        values = [self.number(part, source) for part in parts]
        if target.kind == "b":
            return (self._any(self._nonzero(value) for value in values),)
        if target.name in HALVES:
            return (self.to_half(values[0], target),)
        part = storage(target)
        real = self._converted(values[0], part)
        if target.kind != "c":
            return (real,)
        return real, self._converted(values[1], part) if len(values) > 1 else self.literal(0, part)

    def _any(self, flags: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.op, "or"), flags)

    def _nonzero(self, value: Value) -> Value:
        return value.equals(0) ^ 1

    def _converted(self, value: Value, target: DType) -> Value:
        if value.dtype.kind == "f" and target.kind in "iu" and (target.itemsize < 4 or target == UINT32):
            # A wider signed integer first: out of range, NumPy wraps where the hardware would saturate.
            value = self.op("cast", value, to=INT64 if target == UINT32 else INT32)
        return value if value.dtype == target else self.op("cast", value, to=target)

    def number(self, value: Value, dtype: DType) -> Value:
        """The number that a stored value stands for."""
        if dtype.kind == "b":
            return value if value.position in self._truths else self.op("minimum", value, 1)
        if dtype.name not in HALVES:
            return value
        if dtype.name == "float16" and self._native_half:
            return self.op("widen_half", value, to=FLOAT32)
        bits = self.op("cast", value, to=UINT32)
        if dtype.name == "bfloat16":
            return self.op("bitcast", self.op("shift_left", bits, 16), to=FLOAT32)
        # In a float32's place, the exponent is 112 too low; the product is exact, for subnormals too.
        magnitude = self.op("shift_left", self.op("and", bits, 0x7FFF), 13)
        scaled = (magnitude.view(FLOAT32) * 2.0**112).bits
        unsigned = self.op(
            "where", self.op("less", magnitude, 0x7C00 << 13), scaled, self.op("or", magnitude, 0xFF << 23)
        )
        return self.op(
            "bitcast", self.op("or", unsigned, self.op("shift_left", self.op("and", bits, 0x8000), 16)), to=FLOAT32
        )

    def magnitude(self, value: Value) -> Value:
        return self.op("maximum", value, self.op("negative", value))

    def to_half(self, value: Value, target: DType) -> Value:
        if value.dtype.kind != "f":
            exact_enough = target.name == "float16" or value.dtype.itemsize < 4
            value = self._converted(value, FLOAT32) if exact_enough else self._integer_to_odd(value)
        if value.dtype == FLOAT64:
            value = self._float_to_odd(value)
        if target.name == "float16" and self._native_half:
            return self.op("narrow_half", value, to=UINT16)
        bits = value.bits
        magnitude, sign = self.op("and", bits, 0x7FFFFFFF), self.op("and", self.op("shift_right", bits, 16), 0x8000)
        if target.name == "bfloat16":
            rounded, quiet_nan = self._shifted_to_even(magnitude, 16), 0x7FC0
        else:
            normal = self.op("minimum", self._shifted_to_even(self.op("subtract", magnitude, 112 << 23), 13), 0x7C00)
            # Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
            lifted = (magnitude.view(FLOAT32) + 0.5).bits
            tiny = self.op("less", magnitude, 113 << 23)
            rounded, quiet_nan = self.op("where", tiny, self.op("subtract", lifted, 126 << 23), normal), 0x7E00
        unsigned = self.op("where", self.op("less", 0xFF << 23, magnitude), quiet_nan, rounded)
        return self.op("cast", self.op("or", unsigned, sign), to=UINT16)

    def _shifted_to_even(self, bits: Value, places: int) -> Value:
        odd = self.op("and", self.op("shift_right", bits, places), 1)
        return self.op("shift_right", self.op("add", self.op("add", bits, (1 << places - 1) - 1), odd), places)

    def _float_to_odd(self, value: Value) -> Value:
        """A float32 whose last bit records any loss, so that rounding it again gives the once-rounded half."""
        nearest = self.op("cast", value, to=FLOAT32)
        back, bits = self.op("cast", nearest, to=FLOAT64), nearest.bits
        overshot = self.op("cast", self.op("less", self.magnitude(value), self.magnitude(back)), to=UINT32)
        odd = self.op("or", self.op("subtract", bits, overshot), 1)
        return self.op("bitcast", self.op("where", self.op("equal", back, value), bits, odd), to=FLOAT32)

    def _integer_to_odd(self, value: Value) -> Value:
        """The same for integers: bits that a float64 would lose collapse into one that it keeps."""
        if value.dtype.itemsize == 8:
            sticky = self.op(
                "and",
                self.op("or", value, self.op("add", self.op("and", value, 0x7FF), 0x7FF)),
                ~0x7FF & (2**64 - 1 if value.dtype == UINT64 else -1),
            )
            small = self.op("less", self.magnitude(self.op("cast", value, to=FLOAT64)), 2.0**53)
            value = self.op("where", small, value, sticky)
        return self.op("cast", value, to=FLOAT64)
