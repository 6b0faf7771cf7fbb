"""Casts, scalar operations and reductions, lowered to `lax`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from restride._support.dtypes import INT64, DType, accumulator
from restride._support.scalars import rule_for
from restride.graph import Cast, Map, Reduce

held = jax.dtypes.canonicalize_dtype


def converted(x: Array, dtype: DType) -> Array:
    return x if x.dtype == held(dtype) else lax.convert_element_type(x, held(dtype))


def reduced(node: Reduce, x: Array) -> Array:
    axes = tuple(axis for axis, extent in enumerate(node.shape) if extent == 1)
    return converted(jnp.sum(converted(x, accumulator(node.dtype)), axes, keepdims=True), node.dtype)


def cast(node: Cast, x: Array) -> Array:
    target = held(node.dtype)
    if x.dtype.kind == "c" and target.kind != "c":
        x = x != 0 if target.kind == "b" else lax.real(x)
    if x.dtype == np.uint32 and node.dtype == INT64 and target != INT64:
        x = lax.min(x, np.uint32(2**31 - 1))
    return lax.convert_element_type(x, target)


def mapped(node: Map, *operands: Array) -> Array:
    operands = tuple(converted(value, operand.dtype) for value, operand in zip(operands, node.operands))
    return rule_for(RULES, node.op, "the JAX target")(*operands)


def _rint(x: Array) -> Array:
    return jnp.rint(x) if x.dtype.kind == "c" else lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


RULES: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "negative": jnp.negative,
    "absolute": lambda x: jnp.where(x == 0, jnp.zeros_like(x), jnp.abs(x)),  # the gradient at 0 is 0
    # As in `vjp`, a tie gives the whole gradient to the first operand; lax.max would halve it.
    "maximum": lambda a, b: lax.select((a < b) | (b != b), b, a),
    "minimum": lambda a, b: lax.select((b < a) | (b != b), b, a),
    "rint": _rint,
    "equal": jnp.equal,
    "less": jnp.less,
    "where": jnp.where,
}
