"""ONNX's casts and integer division, where they differ from NumPy's, as expressions that still fuse."""

import ml_dtypes
import numpy as np

from restride._support.dtypes import DType, is_float, is_integer
from restride.frontend.tensor import Tensor

_EXPONENT_ONLY = "float8_e8m0fnu"


def cast(x: Tensor, dtype: DType, saturate: bool, round_mode: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype.hasobject:
        printable = x.astype(np.uint8) if x.dtype.kind == "b" else x
        return (printable.astype(np.float32) if _is_narrow(x.dtype) else printable).astype(str).astype(object)
    if x.dtype.hasobject:
        x = x.astype(dtype if is_integer(dtype) else np.float64)
    elif _is_narrow(x.dtype):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)  # exact; narrow types lack casts to each other
    if dtype.name == _EXPONENT_ONLY:
        x = _power_of_two(x.astype(np.float64), saturate, round_mode)
    elif dtype.name.startswith("float8") and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = x.clip(-largest, largest)
    return x.astype(dtype)


def _is_narrow(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    def flag(value: Tensor) -> Tensor:
        return value.astype(bool).astype(np.float64)

    inside = x.clip(2.0**-127, 2.0**127)
    near = inside.astype(_EXPONENT_ONLY).astype(np.float64)
    below = near / (1 + flag((near - inside).clip(min=0)))
    excess = inside / below - 1
    goes_up = flag(excess) if round_mode == "up" else 1 - flag((0.5 - excess).clip(min=0))
    power = below if round_mode == "down" else below * (1 + goes_up)
    kept = 1 - flag(x - inside)
    return power if saturate else power * (kept / kept)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero. Where their divisor is 0 the result means nothing, and the caller raises."""
    if not is_integer(a.dtype):
        return a / b
    if a.dtype.itemsize < 8:
        divisor = b.astype(np.float64) + (1 - b.astype(bool).astype(np.float64))
        return (a.astype(np.float64) / divisor).astype(np.int64).astype(a.dtype)
    if a.dtype.kind == "u":
        return _long_division(a, b.clip(min=1))
    sign_a, sign_b = a.clip(-1, 1), b.clip(-1, 1)
    magnitude = _long_division((a * sign_a).astype(np.uint64), (b * sign_b).astype(np.uint64).clip(min=1))
    return magnitude.astype(np.int64) * sign_a * sign_b


def _long_division(a: Tensor, b: Tensor) -> Tensor:
    """`a // b` in uint64. Two float64 estimates that are sure to fall short leave at most 1 to add."""

    def estimate(numerator: Tensor) -> Tensor:
        return (numerator.astype(np.float64) / b.astype(np.float64) * (1 - 2.0**-50)).astype(np.uint64)

    quotient = estimate(a)
    quotient = quotient + estimate(a - quotient * b)
    shortfall = b - (a - quotient * b).clip(max=b)
    return quotient + (1 - shortfall.clip(max=1))
