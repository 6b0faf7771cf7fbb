"""Activation functions. At each kink the gradient is PyTorch's, and no branch that is not taken can overflow.

The `maximum` and `minimum` of the graph give a tie's gradient to their first operand.
"""

import math

from restride import ops
from restride.frontend.torch.operators.table import Call, UnsupportedError, check_finite, rule
from restride.graph import Node
from restride.graph.elementwise import Term


def _between(x: Term, low: float, high: float) -> Term:
    """A value exactly on a bound has no gradient."""
    return x.like(high).apply("minimum", x.like(low).apply("maximum", x))


def _falling(x: Term) -> Term:
    """`exp(-abs(x))`, with a slope at 0."""
    return (-x).replaced(x < 0, x).apply("exp")


def _gated(call: Call, value: Term, gate: Term) -> Term:
    """`value * sigmoid(gate)`. PyTorch's own formula is shorter, but its gradient would divide infinities."""
    if not call.tracked:
        return value / ((-gate).apply("exp") + 1)
    small = _falling(gate)
    return value * (gate.like(1).replaced(gate < 0, small) / (small + 1))


def _soft_ramp(x: Term) -> Term:
    """`log(1 + exp(x))`."""
    return x.unless(x < 0) + _falling(x).apply("log1p")


@rule("relu")
def _relu(call: Call, x: Node) -> Term:
    return call.term(0).apply("maximum", call.term(x))


@rule("hardtanh")
def _hardtanh(call: Call, x: Node, min_val: float = -1, max_val: float = 1) -> Term:
    return call.term(max_val).apply("minimum", call.term(min_val).apply("maximum", call.term(x)))


@rule("threshold")
def _threshold(call: Call, x: Node, threshold: float, value: float) -> Term:
    term = call.term(x)
    return term.replaced(term.apply("less_equal", threshold), call.term(value))


@rule("leaky_relu")
def _leaky_relu(call: Call, x: Node, negative_slope: float = 0.01) -> Term:
    term = call.term(x)
    return (term * negative_slope).replaced(term > 0, term)


@rule("_prelu_kernel")
def _prelu(call: Call, x: Node, weight: Node) -> Term:
    term = call.term(x)
    return (term * call.term(weight)).replaced(term > 0, term)


@rule("elu")
def _elu(call: Call, x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    check_finite(alpha, scale, input_scale)
    term = call.term(x)
    below = (term.unless(term > 0) * input_scale).apply("expm1") * (alpha * scale)
    return below.replaced(term > 0, term * scale)


@rule("celu")
def _celu(call: Call, x: Node, alpha: float = 1) -> Term:
    return _elu(call, x, alpha, 1, 1 / alpha)


@rule("sigmoid")
def _sigmoid(call: Call, x: Node) -> Term:
    return _gated(call, call.term(1), call.term(x))


@rule("silu")
def _silu(call: Call, x: Node) -> Term:
    return _gated(call, call.term(x), call.term(x))


@rule("glu")
def _glu(call: Call, x: Node, dim: int = -1) -> Term:
    value, gate = ops.split(x, 2, dim)
    return call.term(value) * _gated(call, call.term(1), call.term(gate))


@rule("gelu")
def _gelu(call: Call, x: Node, approximate: str = "none") -> Term:
    term = call.term(x)
    if approximate == "tanh":
        curve = ((term + term * term * term * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        curve = (term * math.sqrt(0.5)).apply("erf")
    return term * 0.5 * (curve + 1)


@rule("softplus")
def _softplus(call: Call, x: Node, beta: float = 1, threshold: float = 20) -> Term:
    check_finite(beta)
    if beta == 0:
        raise UnsupportedError("divides by a beta of 0")
    term = call.term(x)
    return (_soft_ramp(term * beta) / beta).replaced(term * beta > threshold, term)


@rule("mish")
def _mish(call: Call, x: Node) -> Term:
    return call.term(x) * _soft_ramp(call.term(x)).apply("tanh")


@rule("log_sigmoid_forward")
def _log_sigmoid(call: Call, x: Node) -> list[Term | None]:
    return [-_soft_ramp(-call.term(x)), None]


@rule("hardsigmoid")
def _hardsigmoid(call: Call, x: Node) -> Term:
    return _between(call.term(x) + 3, 0, 6) / 6


@rule("hardswish")
def _hardswish(call: Call, x: Node) -> Term:
    return call.term(x) * _between(call.term(x) + 3, 0, 6) / 6


@rule("hardshrink")
def _hardshrink(call: Call, x: Node, lambd: float = 0.5) -> Term:
    check_finite(lambd)
    term = call.term(x)
    return term.unless(term.apply("absolute").apply("less_equal", call.term(lambd)))


@rule("softshrink")
def _softshrink(call: Call, x: Node, lambd: float = 0.5) -> Term:
    term = call.term(x)
    return term - term.apply("maximum", -lambd).apply("minimum", lambd)
