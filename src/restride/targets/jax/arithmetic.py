"""Casts, scalar operations and reductions, lowered to `lax`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from restride._support.dtypes import INT64, DType, accumulator
from restride._support.scalars import rule_for
from restride.graph import Cast, Map, Reduce, Scan

held = jax.dtypes.canonicalize_dtype


def converted(x: Array, dtype: DType) -> Array:
    return x if x.dtype == held(dtype) else lax.convert_element_type(x, held(dtype))


def reduced(node: Reduce, x: Array) -> Array:
    axes = tuple(axis for axis, extent in enumerate(node.shape) if extent == 1)
    if node.op != "add":
        on_bool, on_numbers = (jnp.any, jnp.max) if node.op == "maximum" else (jnp.all, jnp.min)
        return (on_bool if node.dtype.kind == "b" else on_numbers)(x, axes, keepdims=True)
    return converted(jnp.sum(converted(x, accumulator(node.dtype)), axes, keepdims=True), node.dtype)


def scanned(node: Scan, x: Array) -> Array:
    """Only a loop keeps the order of terms, on which the sums and products of floats depend."""
    combine, x = RULES[node.op], converted(x, node.dtype)
    if node.dtype.kind in "biu":
        return lax.associative_scan(combine, x, axis=node.axis)
    terms = jnp.moveaxis(x, node.axis, 0)
    # With the term first, a tie gives it the gradient.
    _, later = lax.scan(lambda total, term: (combine(term, total),) * 2, terms[0], terms[1:])
    return jnp.moveaxis(jnp.concatenate([terms[:1], later]), 0, node.axis)


def cast(node: Cast, x: Array) -> Array:
    target = held(node.dtype)
    if x.dtype.kind == "c" and target.kind != "c":
        x = x != 0 if target.kind == "b" else lax.real(x)
    if x.dtype == np.uint32 and node.dtype == INT64 and target != INT64:
        x = lax.min(x, np.uint32(2**31 - 1))
    return lax.convert_element_type(x, target)


def mapped(node: Map, *operands: Array) -> Array:
    operands = tuple(converted(value, operand.dtype) for value, operand in zip(operands, node.operands))
    if node.op == "view" and held(node.dtype) != node.dtype:
        raise TypeError(f"view: JAX holds no {node.dtype} unless jax_enable_x64 is set")
    return rule_for(RULES, node.op, "the JAX target")(*operands)


def _rint(x: Array) -> Array:
    return jnp.rint(x) if x.dtype.kind == "c" else lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _absolute(x: Array) -> Array:
    size = jnp.abs(x)
    return jnp.where(x == 0, jnp.zeros_like(size), size)  # so that the gradient at 0 is 0, as in `vjp`


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """JAX has no fused one, but its compiler contracts this where the device can."""
    wide = accumulator(a.dtype)
    return (a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(a.dtype)


def _floor_divide(a: Array, b: Array) -> Array:
    by_zero = jnp.zeros_like(a) if a.dtype.kind in "iu" else a / b
    return lax.stop_gradient(jnp.where(b == 0, by_zero, jnp.floor_divide(a, b)))


RULES: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "fused_multiply_add": _multiply_add,
    "negative": jnp.negative,
    "absolute": _absolute,
    "sign": jnp.sign,
    "signbit": jnp.signbit,
    "copysign": jnp.copysign,
    # As in `vjp`, a tie gives the whole gradient to the first operand; lax.max would halve it.
    "maximum": lambda a, b: lax.select((a < b) | (b != b), b, a),
    "minimum": lambda a, b: lax.select((b < a) | (b != b), b, a),
    "rint": _rint,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "trunc": jnp.trunc,
    "equal": jnp.equal,
    "less": jnp.less,
    "less_equal": jnp.less_equal,
    "where": jnp.where,
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    "invert": jnp.invert,
    "left_shift": jnp.left_shift,
    "right_shift": jnp.right_shift,
    "floor_divide": _floor_divide,
    "remainder": jnp.remainder,
    "fmod": jnp.fmod,
    "sqrt": jnp.sqrt,
    "cbrt": jnp.cbrt,
    "power": jnp.power,
    "exp": jnp.exp,
    "exp2": lambda x: jnp.power(2, x),  # jnp.exp2 loses digits for large x
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "tanh": jnp.tanh,
    "erf": lax.erf,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "arctan": jnp.arctan,
    "arctan2": jnp.arctan2,
    "hypot": jnp.hypot,
    "real": jnp.real,
    "imag": jnp.imag,
    "conjugate": jnp.conjugate,
    "complex": lax.complex,
    "view": lambda x, like: lax.stop_gradient(x).view(like.dtype),
    "detach": lax.stop_gradient,
}
