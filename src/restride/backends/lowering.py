"""Expressions rewritten over the few types that hardware has, for the backends that generate code.

After lowering, every value is an integer, a float32 or a float64. Booleans are bytes, half floats are their 16 bits,
complex numbers are two lanes, and anything that is only moved is a run of unsigned words.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import FLOAT32, FLOAT64, INT64, DType
from restride.plan.accumulate import combining
from restride.plan.boxes import ExpressionBuilder
from restride.plan.model import Access, AccumulateStage, Box, Expression, Plan, Step

UINT8, UINT16, UINT32, UINT64, INT32 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64", "int32"))
_HALVES = ("float16", "bfloat16")
_ARITHMETIC = {"bool", "float32", "float64", "complex64", "complex128", *_HALVES}


def unsupported(plan: Plan) -> str | None:
    """Why generated code cannot run a plan, if it cannot."""
    for stage in plan.stages:
        boxes = [combining(stage)] if isinstance(stage, AccumulateStage) else stage.boxes
        for expression in {box.expression for box in boxes}:
            computes = not _only_moves(expression)
            for op, dtype, _ in expression:
                if dtype.hasobject:
                    return f"{dtype} elements hold references, which only the numpy backend can move"
                if computes and not (dtype.isnative and (dtype.kind in "iu" or dtype.name in _ARITHMETIC)):
                    return (
                        f"it can move {dtype} elements, but only the numpy backend can cast them or compute with them"
                    )
                if dtype.kind == "c" and op in ("maximum", "minimum"):
                    return "only the numpy backend can order complex numbers"
    return None


def lower(box: Box, *, native_half: bool = True) -> list[Box]:
    """Boxes that write the same bytes. An element of several words adds a last loop."""
    if not _only_moves(box.expression):
        expression, parts = _lowered(box.expression, native_half)
        reads = tuple([_moved(box.reads[read], offset) for read, offset in parts])
        return [box._replace(reads=reads, expression=expression)]
    itemsize = box.dtype.itemsize
    word = np.dtype(f"u{min(itemsize & -itemsize, 8)}")
    if word.itemsize == itemsize:
        return [box._replace(expression=tuple([Step(op, word, args) for op, _, args in box.expression]))]
    last = box.expression[-1]
    lanes = [box.expression[arg] for arg in last.args] if last.op == "interleave" else [last]
    return [
        Box(
            (*box.extents, itemsize // word.itemsize),
            _with_loop(_moved(box.dest, lane * itemsize), word.itemsize),
            (_with_loop(box.reads[step.args[0]], word.itemsize),),
            (Step("read", word, (0,)),),
            tuple([_with_loop(table, 0) for table in box.tables]),
            box.limits,
        )
        for lane, step in enumerate(lanes)
    ]


def _only_moves(expression: Expression) -> bool:
    return all(step.op in ("read", "interleave") for step in expression)


def _moved(access: Access, offset: int) -> Access:
    return access._replace(offset=access.offset + offset) if offset else access


def _with_loop(access: Access, stride: int) -> Access:
    return access._replace(strides=(*access.strides, stride))


@functools.lru_cache(1024)
def _lowered(expression: Expression, native_half: bool) -> tuple[Expression, Any]:
    """The lowered expression, and for each of its reads the original read and a byte offset into its element."""
    writer = _Writer(native_half)
    values: list[tuple[_Value, ...]] = []
    for op, dtype, args in expression:
        if op == "read":
            part = _storage(dtype)
            offsets = range(0, dtype.itemsize, part.itemsize)
            values.append(tuple(_Value(writer.builder.read((args[0], at), part), part) for at in offsets))  # type: ignore[arg-type]
        elif op == "interleave":
            values.append(tuple(part for arg in args for part in values[arg]))
        elif op == "cast":
            values.append(writer.cast(values[args[0]], expression[args[0]].dtype, dtype))
        else:
            values.append(writer.compute(op, [values[arg] for arg in args], expression[args[-1]].dtype))
    return writer.finished(values[-1]), writer.builder.reads


def _storage(dtype: DType) -> DType:
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return UINT8 if dtype.kind == "b" else UINT16 if dtype.name in _HALVES else dtype


class _Value(NamedTuple):
    position: int
    dtype: DType


class _Writer:
    """Writes lowered steps. Beside NumPy's functions they use `literal` (args: the bits), `bitcast`, `and`, `or`,
    `shift_left`, `shift_right`, and where the hardware has them `widen_half` and `narrow_half`."""

    def __init__(self, native_half: bool) -> None:
        self.builder = ExpressionBuilder()
        self._native_half = native_half

    def finished(self, lanes: tuple[_Value, ...]) -> Expression:
        if len(lanes) > 1:
            self.op("interleave", *lanes)
        elif lanes[0].position != len(self.builder.expression) - 1:
            self.op("bitcast", lanes[0])
        return self.builder.expression

    def op(self, name: str, *operands: Any, to: DType | None = None) -> _Value:
        """Python numbers among the operands take the dtype of the last value."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, _Value)][-1]
        args = [(x if isinstance(x, _Value) else self.literal(x, dtype)).position for x in operands]
        result = UINT8 if name in ("equal", "less") else dtype if to is None else to
        return _Value(self.builder.step(name, result, args), result)

    def literal(self, number: float, dtype: DType) -> _Value:
        bits = int(np.array(number, dtype).view(f"u{dtype.itemsize}"))
        return _Value(self.builder.step("literal", dtype, (bits,)), dtype)

    def compute(self, op: str, operands: list[tuple[_Value, ...]], dtype: DType) -> tuple[_Value, ...]:
        if op == "where":
            return tuple(self.op(op, operands[0][0], a, b) for a, b in zip(*operands[1:]))
        if dtype.kind == "c":
            return self._complex(op, operands)
        values = [self._number(value, dtype) for (value,) in operands]
        if dtype.kind == "b":
            op = {"add": "maximum", "multiply": "minimum"}.get(op, op)
        result = self.op(op, *values)
        return (self._to_half(result, dtype) if dtype.name in _HALVES and result.dtype == FLOAT32 else result,)

    def cast(self, parts: tuple[_Value, ...], source: DType, target: DType) -> tuple[_Value, ...]:
        values = [self._number(part, source) for part in parts]
        if target.kind == "b":
            return (self._any(self._nonzero(value) for value in values),)
        if target.name in _HALVES:
            return (self._to_half(values[0], target),)
        part = _storage(target)
        real = self._converted(values[0], part)
        if target.kind != "c":
            return (real,)
        return real, self._converted(values[1], part) if len(values) > 1 else self.literal(0, part)

    def _any(self, flags: Iterable[_Value]) -> _Value:
        return functools.reduce(functools.partial(self.op, "or"), flags)

    def _nonzero(self, value: _Value) -> _Value:
        return self.op("equal", self.op("equal", value, 0), 0)

    def _converted(self, value: _Value, target: DType) -> _Value:
        if value.dtype.kind == "f" and target.kind in "iu" and (target.itemsize < 4 or target == UINT32):
            # A wider signed integer first: out of range, NumPy wraps where the hardware would saturate.
            value = self.op("cast", value, to=INT64 if target == UINT32 else INT32)
        return value if value.dtype == target else self.op("cast", value, to=target)

    def _number(self, value: _Value, dtype: DType) -> _Value:
        """The number that a stored value stands for."""
        if dtype.kind == "b":
            return self.op("minimum", value, 1)
        if dtype.name not in _HALVES:
            return value
        if dtype.name == "float16" and self._native_half:
            return self.op("widen_half", value, to=FLOAT32)
        bits = self.op("cast", value, to=UINT32)
        if dtype.name == "bfloat16":
            return self.op("bitcast", self.op("shift_left", bits, 16), to=FLOAT32)
        # In a float32's place, the exponent is 112 too low; the product is exact, for subnormals too.
        magnitude = self.op("shift_left", self.op("and", bits, 0x7FFF), 13)
        scaled = self._bits(self.op("multiply", self.op("bitcast", magnitude, to=FLOAT32), 2.0**112))
        unsigned = self.op(
            "where", self.op("less", magnitude, 0x7C00 << 13), scaled, self.op("or", magnitude, 0xFF << 23)
        )
        return self.op(
            "bitcast", self.op("or", unsigned, self.op("shift_left", self.op("and", bits, 0x8000), 16)), to=FLOAT32
        )

    def _bits(self, value: _Value) -> _Value:
        return self.op("bitcast", value, to=np.dtype(f"u{value.dtype.itemsize}"))

    def _magnitude(self, value: _Value) -> _Value:
        return self.op("maximum", value, self.op("negative", value))

    def _to_half(self, value: _Value, target: DType) -> _Value:
        if value.dtype.kind != "f":
            exact_enough = target.name == "float16" or value.dtype.itemsize < 4
            value = self._converted(value, FLOAT32) if exact_enough else self._integer_to_odd(value)
        if value.dtype == FLOAT64:
            value = self._float_to_odd(value)
        if target.name == "float16" and self._native_half:
            return self.op("narrow_half", value, to=UINT16)
        bits = self._bits(value)
        magnitude, sign = self.op("and", bits, 0x7FFFFFFF), self.op("and", self.op("shift_right", bits, 16), 0x8000)
        if target.name == "bfloat16":
            rounded, quiet_nan = self._shifted_to_even(magnitude, 16), 0x7FC0
        else:
            normal = self.op("minimum", self._shifted_to_even(self.op("subtract", magnitude, 112 << 23), 13), 0x7C00)
            # Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
            lifted = self._bits(self.op("add", self.op("bitcast", magnitude, to=FLOAT32), 0.5))
            tiny = self.op("less", magnitude, 113 << 23)
            rounded, quiet_nan = self.op("where", tiny, self.op("subtract", lifted, 126 << 23), normal), 0x7E00
        unsigned = self.op("where", self.op("less", 0xFF << 23, magnitude), quiet_nan, rounded)
        return self.op("cast", self.op("or", unsigned, sign), to=UINT16)

    def _shifted_to_even(self, bits: _Value, places: int) -> _Value:
        odd = self.op("and", self.op("shift_right", bits, places), 1)
        return self.op("shift_right", self.op("add", self.op("add", bits, (1 << places - 1) - 1), odd), places)

    def _float_to_odd(self, value: _Value) -> _Value:
        """A float32 whose last bit records any loss, so that rounding it again gives the once-rounded half."""
        nearest = self.op("cast", value, to=FLOAT32)
        back, bits = self.op("cast", nearest, to=FLOAT64), self._bits(nearest)
        overshot = self.op("cast", self.op("less", self._magnitude(value), self._magnitude(back)), to=UINT32)
        odd = self.op("or", self.op("subtract", bits, overshot), 1)
        return self.op("bitcast", self.op("where", self.op("equal", back, value), bits, odd), to=FLOAT32)

    def _integer_to_odd(self, value: _Value) -> _Value:
        """The same for integers: bits that a float64 would lose collapse into one that it keeps."""
        if value.dtype.itemsize == 8:
            sticky = self.op(
                "and",
                self.op("or", value, self.op("add", self.op("and", value, 0x7FF), 0x7FF)),
                ~0x7FF & (2**64 - 1 if value.dtype == UINT64 else -1),
            )
            small = self.op("less", self._magnitude(self.op("cast", value, to=FLOAT64)), 2.0**53)
            value = self.op("where", small, value, sticky)
        return self.op("cast", value, to=FLOAT64)

    def _complex(self, op: str, operands: list[tuple[_Value, ...]]) -> tuple[_Value, ...]:
        if op == "equal":
            return (self.op("and", *[self.op(op, *parts) for parts in zip(*operands)]),)
        if op not in ("multiply", "divide"):
            return tuple(self.op(op, *parts) for parts in zip(*operands))
        add, subtract, times, over = (
            functools.partial(self.op, name) for name in ("add", "subtract", "multiply", "divide")
        )
        (a, b), (c, d) = operands
        if op == "multiply":
            return subtract(times(a, c), times(b, d)), add(times(a, d), times(b, c))
        # Smith's method scales by the larger part of the divisor, so that no product overflows needlessly.
        tall = self.op("less", self._magnitude(c), self._magnitude(d))
        large, small, first, second = (self.op("where", tall, *pair) for pair in ((d, c), (c, d), (b, a), (a, b)))
        ratio = over(small, large)
        scale = over(1, add(large, times(small, ratio)))
        crossed = self.op("where", tall, subtract(times(b, ratio), a), subtract(b, times(a, ratio)))
        zero = self.op("equal", large, 0)
        results = times(add(first, times(second, ratio)), scale), times(crossed, scale)
        return tuple(self.op("where", zero, over(part, 0), result) for part, result in zip((a, b), results))
