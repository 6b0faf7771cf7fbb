"""Losses that PyTorch runs as one operator. A `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from restride import ops
from restride.frontend.torch.operators.table import Call, UnsupportedError, check_finite, extents, rule
from restride.graph import Node, reshape
from restride.graph.elementwise import Term


def _elementwise(call: Call, x: Node, *others: Node | None) -> Call:
    if any(other is not None and (other.dtype != x.dtype or other.ndim > x.ndim) for other in others):
        raise UnsupportedError("has operands of several dtypes or ranks, which is left to PyTorch")
    return call._replace(shape=extents(x))


def _reduced(losses: Term, reduction: int) -> Node:
    return losses.node if reduction == 0 else reshape((ops.mean if reduction == 1 else ops.sum)(losses.node), ())


@rule("binary_cross_entropy_with_logits")
def _cross_entropy_with_logits(
    call: Call,
    logits: Node,
    target: Node,
    weight: Node | None = None,
    pos_weight: Node | None = None,
    reduction: int = 1,
) -> Node:
    each = _elementwise(call, logits, target, weight, pos_weight)
    x, y = each.term(logits), each.term(target)
    is_negative = x < 0  # a selection gives the right slope at 0, where `minimum` and `absolute` would not
    log_sigmoid = x.unless(~is_negative) - (-x).replaced(is_negative, x).apply("exp").apply("log1p")
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((each.term(ops.detach(pos_weight)) - 1) * y + 1)
    losses = (y.like(1) - y) * x - log_sigmoid
    return _reduced(losses if weight is None else losses * each.term(ops.detach(weight)), reduction)


@rule("smooth_l1_loss")
def _smooth_l1(call: Call, x: Node, target: Node, reduction: int = 1, beta: float = 1.0) -> Node:
    check_finite(beta)
    if not beta > 0 or x.shape != target.shape:
        raise UnsupportedError("has no smooth part, or broadcasts its target")
    each = _elementwise(call, x, target)
    distance = (each.term(x) - each.term(target)).apply("absolute")
    near = distance.unless(~(distance < beta))
    return _reduced((distance - 0.5 * beta).replaced(distance < beta, near * 0.5 * near / beta), reduction)
