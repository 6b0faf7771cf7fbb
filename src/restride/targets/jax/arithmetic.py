"""Casts, scalar operations and reductions, lowered to `lax`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from restride._support.dtypes import INT64, DType, accumulator

held = jax.dtypes.canonicalize_dtype


def converted(x: Any, dtype: DType) -> Any:
    return x if x.dtype == held(dtype) else lax.convert_element_type(x, held(dtype))


def reduced(node: Any, x: Any) -> Any:
    axes = tuple(axis for axis, extent in enumerate(node.shape) if extent == 1)
    return converted(jnp.sum(converted(x, accumulator(node.dtype)), axes, keepdims=True), node.dtype)


def cast(node: Any, x: Any) -> Any:
    target = held(node.dtype)
    if x.dtype.kind == "c" and target.kind != "c":
        x = x != 0 if target.kind == "b" else lax.real(x)
    if x.dtype == np.uint32 and node.dtype == INT64 and target != INT64:
        x = lax.min(x, np.uint32(2**31 - 1))
    return lax.convert_element_type(x, target)


def mapped(node: Any, *operands: Any) -> Any:
    operands = tuple(converted(value, operand.dtype) for value, operand in zip(operands, node.operands))
    if node.op in ("maximum", "minimum"):
        # As in `vjp`, a tie gives the whole gradient to the first operand; lax.max would halve it.
        a, b = operands
        return lax.select((a < b if node.op == "maximum" else b < a) | (b != b), b, a)
    if node.op == "rint" and node.dtype.kind != "c":
        return lax.round(*operands, lax.RoundingMethod.TO_NEAREST_EVEN)
    return getattr(jnp, node.op)(*operands)
