"""Reductions, running totals, and the normalisations that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from restride import ops
from restride._support.dtypes import BOOL, FLOAT32, FLOAT64, INT64, accumulator, is_float
from restride.frontend.torch.operators.creation import positions
from restride.frontend.torch.operators.table import (
    Call,
    UnsupportedError,
    check_finite,
    converted,
    extents,
    rule,
    widened,
)
from restride.graph import Node, broadcast, cast, reshape
from restride.graph.elementwise import Term

Dims: TypeAlias = Sequence[int] | int | None


def _over(reduce: Callable[..., Node], x: Node, dim: Dims, **options: object) -> Node:
    """The reduced axes stay, with extent 1. To PyTorch an empty list of axes means all."""
    axes = (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))
    return reduce(x, axis=axes if x.ndim else (), keepdims=True, **options)


def _spread(reduce: Callable[..., Node], x: Term, dim: Dims) -> Term:
    return Term(broadcast(_over(reduce, x.node, dim), x.node.shape))


@rule("sum")
def _sum(call: Call, x: Node, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    terms = widened(converted(x, call.dtype))
    return reshape(_over(ops.any if call.dtype == BOOL else ops.sum, terms, dim), call.shape)


@rule("nansum")
def _nansum(call: Call, x: Node, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    if is_float(x.dtype) and not is_float(call.dtype):
        raise UnsupportedError("casts floats that may not be finite to integers")
    return _sum(call, Term(x).unless(Term(x).is_nan()).node, dim)


def _running(name: str) -> Callable[..., Node]:
    def translate(call: Call, x: Node, dim: int, dtype: object = None) -> Node:
        """On the CPU, PyTorch keeps the totals of float32 in float64, and those of half floats in float32."""
        if not call.on_cpu:
            raise UnsupportedError("is left to PyTorch, which takes the terms in another order on a device")
        if not x.ndim:
            return converted(x, call.dtype)
        terms = Term(widened(converted(x, call.dtype)))
        terms = terms.cast(FLOAT64) if call.dtype == FLOAT32 else terms
        totals = Term(ops.accumulate(terms.node, name, dim, terms.dtype))
        starts_from_zero = name == "add" and is_float(call.dtype)  # so that no total is -0.0
        return (totals + 0 if starts_from_zero else totals).cast(call.dtype).node

    return translate


rule("cumsum")(_running("add"))
rule("cumprod")(_running("multiply"))


@rule("count_nonzero")
def _count_nonzero(call: Call, x: Node, dim: Dims = None) -> Node:
    return _sum(call, cast(x, BOOL), dim)


@rule("mean")
def _mean(call: Call, x: Node, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    terms = converted(x, accumulator(call.dtype) if call.on_cpu else call.dtype)
    return reshape(_over(ops.mean, widened(terms), dim), call.shape)


@rule("mse_loss")
def _mse_loss(call: Call, x: Node, target: Node, reduction: int = 1) -> Node:
    """`reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    errors = ops.ufunc("subtract", *[widened(converted(operand, call.dtype)) for operand in (x, target)])
    squares = (Term(errors) * Term(errors)).node
    return squares if reduction == 0 else (_mean if reduction == 1 else _sum)(call, squares)


def _variance(x: Node, dim: Dims, correction: float | None) -> Node:
    return _over(ops.var, widened(x), dim, ddof=1 if correction is None else correction)


def _root(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, as that of PyTorch's norms is."""
    zero = Term(x).equals(0)
    return Term(x).replaced(zero, 1).apply("sqrt").unless(zero).node


@rule("var.correction")
def _var(call: Call, x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Node:
    """On the CPU, PyTorch sums the squares in float64."""
    check_finite(correction or 0)
    if (1 if correction is None else correction) * math.prod(call.shape) >= math.prod(extents(x)):
        raise UnsupportedError("has no degrees of freedom")
    if call.tracked and dim == []:
        raise UnsupportedError("has an empty list of axes, which PyTorch's gradient reads in another way")
    return reshape(_variance(cast(widened(x), FLOAT64) if call.on_cpu else x, dim, correction), call.shape)


@rule("std.correction")
def _std(call: Call, x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Node:
    return _root(_var(call, x, dim, correction))


@rule("var_mean.correction")
def _var_mean(call: Call, x: Node, dim: Dims = None, correction: float | None = None, **_: bool) -> list[Node]:
    return [_var(call, x, dim, correction), _mean(call, x, dim)]


@rule("std_mean.correction")
def _std_mean(call: Call, x: Node, dim: Dims = None, correction: float | None = None, **_: bool) -> list[Node]:
    return [_std(call, x, dim, correction), _mean(call, x, dim)]


@rule("linalg_vector_norm")
def _norm(call: Call, x: Node, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    term = Term(widened(converted(widened(x), call.dtype)))
    if ord == 2:
        return reshape(_root(_over(ops.sum, (term * term).node, dim)), call.shape)
    if ord not in (1, math.inf):
        raise UnsupportedError(f"is of order {ord}, which is left to PyTorch")
    return reshape(_over(ops.sum if ord == 1 else ops.max, term.apply("absolute").node, dim), call.shape)


def _whole(reduce: Callable[..., Node]) -> Callable[..., Node]:
    return lambda call, x, dim=None, keepdim=False: reshape(_over(reduce, widened(x), dim), call.shape)


def _logical(reduce: Callable[..., Node]) -> Callable[..., Node]:
    def translate(call: Call, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
        truth = cast(x, BOOL)
        return truth if dim == [] else reshape(_over(reduce, truth, dim), call.shape)

    return translate


def _position(find: Callable[..., Node]) -> Callable[..., Node]:
    def translate(call: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
        return reshape(cast(find(widened(x), axis=dim if x.ndim else None), INT64), call.shape)

    return translate


def first_extreme(x: Node, axis: int, *, largest: bool) -> Node:
    """The maximum or minimum along an axis, of which only the first of equal values has the gradient."""
    find, reduce = (ops.argmax, ops.max) if largest else (ops.argmin, ops.min)
    first = broadcast(cast(find(x, axis=axis, keepdims=True), INT64), x.shape)
    others = ~Term(positions(extents(x), axis)).equals(Term(first))
    return reduce(Term(x).replaced(others, -np.inf if largest else np.inf).node, axis=axis)


def _with_position(*, largest: bool) -> Callable[..., list[Node]]:
    def translate(call: Call, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
        if call.tracked and x.ndim and is_float(x.dtype):
            values = reshape(first_extreme(widened(x), dim, largest=largest), call.shape)
        else:
            values = _whole(ops.max if largest else ops.min)(call, x, dim)
        return [values, _position(ops.argmax if largest else ops.argmin)(call, x, dim)]

    return translate


rule("amax", "max.default")(_whole(ops.max))
rule("amin", "min.default")(_whole(ops.min))
rule("any")(_logical(ops.any))
rule("all")(_logical(ops.all))
rule("argmax")(_position(ops.argmax))
rule("argmin")(_position(ops.argmin))
rule("max.dim")(_with_position(largest=True))
rule("min.dim")(_with_position(largest=False))


@rule("aminmax.default")
def _aminmax(call: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> list[Node]:
    return [_whole(reduce)(call, x, dim) for reduce in (ops.min, ops.max)]


def _below_largest(call: Call, x: Node, dim: int) -> Term:
    term = call.term(x)
    return term - _spread(ops.max, Term(ops.detach(term.node)), dim)


@rule("_softmax", fuses_well=False)
def _softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Term:
    weights = _below_largest(call, x, dim).apply("exp")
    return weights / _spread(ops.sum, weights, dim)


@rule("_log_softmax", fuses_well=False)
def _log_softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Term:
    shifted = _below_largest(call, x, dim)
    return shifted - _spread(ops.sum, shifted.apply("exp"), dim).apply("log")


@rule("logsumexp")
def _logsumexp(call: Call, x: Node, dim: Dims, keepdim: bool = False) -> Node:
    x = widened(converted(x, call.dtype))
    largest = Term(_over(ops.max, ops.detach(x), dim))
    shift = largest.unless(largest.apply("absolute").equals(math.inf))
    total = _over(ops.sum, (Term(x) - Term(broadcast(shift.node, x.shape))).apply("exp").node, dim)
    return reshape((Term(total).apply("log") + shift).node, call.shape)


def _standardised(x: Node, axes: Sequence[int], eps: float) -> Node:
    scale = (Term(_variance(x, axes, 0)) + eps).apply("sqrt")
    centred = Term(widened(x)) - _spread(ops.mean, Term(widened(x)), axes)
    return (centred * Term(broadcast((scale.like(1) / scale).node, x.shape))).node


def _affine(x: Node, weight: Node | None, bias: Node | None, trailing: int = 0) -> list[Term | None]:
    """`trailing` axes follow those of the weight. The statistics that PyTorch keeps for its backward are left out."""
    term = Term(x)
    for scalar, parameter in (("multiply", weight), ("add", bias)):
        if parameter is not None:
            term = term.apply(scalar, Term(_aligned(parameter, x, trailing)))
    return [term, None, None]


def _aligned(parameter: Node, x: Node, trailing: int) -> Node:
    return broadcast(reshape(cast(parameter, x.dtype), (*parameter.shape, *[1] * trailing)), x.shape)


@rule("native_layer_norm", fuses_well=False)
def _layer_norm(
    call: Call, x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Term | None]:
    return _affine(_standardised(x, range(x.ndim - len(shape), x.ndim), eps), weight, bias)


@rule("native_group_norm", fuses_well=False)
def _group_norm(
    call: Call, x: Node, weight: Node | None, bias: Node | None, n: int, c: int, cells: int, groups: int, eps: float
) -> list[Term | None]:
    grouped = _standardised(reshape(x, (n, groups, c // groups * cells)), [2], eps)
    return _affine(reshape(grouped, x.shape), weight, bias, x.ndim - 2)


@rule("native_batch_norm.default")
def _batch_norm(
    call: Call,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Term | None]:
    if training or mean is None or variance is None:
        raise UnsupportedError("takes the batch's own statistics, which is left to PyTorch")
    x, deviation = widened(x), (Term(widened(variance)) + eps).apply("sqrt")
    scale = (deviation.like(1) if weight is None else Term(cast(weight, deviation.dtype))) / deviation
    if not call.on_cpu:
        return _affine((Term(x) - Term(_aligned(mean, x, x.ndim - 2))).node, scale.node, bias, x.ndim - 2)
    moved = Term(cast(mean, scale.dtype)) * scale
    shift = -moved if bias is None else Term(cast(bias, scale.dtype)) - moved
    return _affine(x, scale.node, shift.node, x.ndim - 2)
