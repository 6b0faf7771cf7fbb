"""Formulas that change values. Each rounds where torchvision does, since a later step may magnify a last bit."""

import functools
import operator

import numpy as np

from restride import ops
from restride._support.dtypes import FLOAT32, FLOAT64, DType
from restride.frontend.torch.vision.steps import Operands
from restride.graph import Node, Shape, broadcast, cast, reshape
from restride.graph.elementwise import Term
from restride.graph.hints import shared
from restride.graph.movement import concat, sliced
from restride.ops.filtering import shifted
from restride.ops.sampling import INT32, counting

_UINT8 = np.dtype("uint8")
_BYTE_SCALE = 255.999  # from the unit interval, before truncation


def _channels(x: Term) -> list[Term]:
    return [Term(sliced(x.node, x.node.ndim - 3, channel, 1)) for channel in range(3)]


def _spread(x: Term, shape: Shape) -> Term:
    return Term(broadcast(x.node, shape))


def _multiply_add(a: Term, b: Term | float, c: Term) -> Term:
    return a.apply("fused_multiply_add", b, c)


def _clamped(value: Term, dtype: DType) -> Node:
    """To the range of an image. Bytes are truncated."""
    if dtype == FLOAT32:
        return value.apply("maximum", 0).apply("minimum", 1).node
    return value.cast(INT32).apply("maximum", 0).apply("minimum", 255).cast(dtype).node


def _luminance(x: Node) -> Term:
    """In float32, and whole if the image has bytes."""
    if x.shape[-3] == 1:
        return Term(cast(x, FLOAT32))
    red, green, blue = _channels(Term(cast(x, FLOAT32)))
    total = _multiply_add(blue, 0.114, _multiply_add(green, 0.587, red * 0.2989))
    return total if x.dtype == FLOAT32 else total.apply("floor")


def _blended(x: Node, other: Term, given: Operands) -> Node:
    own = Term(cast(x, FLOAT32)) * given.scalar(x.shape)
    return _clamped(_multiply_add(_spread(other, x.shape), given.scalar(x.shape), own), x.dtype)


def converted(x: Node, given: Operands, dtype: DType, scales: bool) -> Node:
    if not scales:
        return cast(x, dtype)
    return (Term(cast(x, dtype)) * (1 / 255)).node


def normalised(x: Node, given: Operands, means: int, deviations: int) -> Node:
    mean, deviation = (Term(broadcast(reshape(given.vector(n), (n, 1, 1)), x.shape)) for n in (means, deviations))
    return ((Term(x) - mean) / deviation).node


def mixed(x: Node, given: Operands) -> Node:
    """Each image of a batch with the one before it."""
    return (Term(ops.roll(x, 1, 0)) * given.scalar(x.shape) + Term(x) * given.scalar(x.shape)).node


def windowed(x: Node, given: Operands, is_mapped: bool, has_floor: bool, has_ceiling: bool) -> Node:
    """From one range of intensities to the unit interval, or on to another range."""
    value = (Term(x) - given.scalar(x.shape)) / given.scalar(x.shape)
    if is_mapped:
        value = value * given.scalar(x.shape) + given.scalar(x.shape)
    if has_floor:
        value = value.apply("maximum", given.scalar(x.shape))
    return (value.apply("minimum", given.scalar(x.shape)) if has_ceiling else value).node


def inverted(x: Node, given: Operands) -> Node:
    return (Term(x).like(1) - Term(x) if x.dtype == FLOAT32 else ~Term(x)).node


def solarised(x: Node, given: Operands) -> Node:
    is_bright = given.scalar(x.shape).apply("less_equal", Term(cast(x, FLOAT32)))
    return Term(x).replaced(is_bright, Term(inverted(x, given))).node


def posterised(x: Node, given: Operands) -> Node:
    return (Term(x) & _spread(given.scalar(()).cast(INT32).cast(_UINT8), x.shape)).node


def grey(x: Node, given: Operands) -> Node:
    return _clamped(_luminance(x), x.dtype) if x.dtype == _UINT8 else _luminance(x).node


def brightness(x: Node, given: Operands) -> Node:
    return _clamped(Term(cast(x, FLOAT32)) * given.scalar(x.shape), x.dtype)


def saturation(x: Node, given: Operands) -> Node:
    return _blended(x, Term(shared(_luminance(x).node)), given)


def contrast(x: Node, given: Operands) -> Node:
    total = Term(ops.sum(_luminance(x).node, (-3, -2, -1), FLOAT64, keepdims=True)).cast(FLOAT32)
    return _blended(x, Term(shared((total / given.scalar(total.node.shape)).node)), given)


def stretched(x: Node, given: Operands) -> Node:
    """Each channel's extremes become those of the range."""
    low, high = (Term(cast(extreme(x, (-2, -1), keepdims=True), FLOAT32)) for extreme in (ops.min, ops.max))
    is_flat, unit = high.equals(low), 1 if x.dtype == FLOAT32 else 1 / 255
    start, length = low.replaced(is_flat, 0), ((high - low) * unit).replaced(is_flat, 1)
    start, length = (Term(broadcast(shared(each.node), x.shape)) for each in (start, length))
    return _clamped((Term(cast(x, FLOAT32)) - start) / length, x.dtype)


def hue(x: Node, given: Operands) -> Node:
    image = Term(x if x.dtype == FLOAT32 else converted(x, given, FLOAT32, True))
    sextant, purity, value = (Term(broadcast(shared(each.node), x.shape)) for each in _turned(image, given))
    start = sextant.apply("floor")
    partial, rest = purity * (sextant - start), purity.like(1) - purity
    # Green and blue do what red does, two and four sextants later.
    own = start - _spread(counting(x.shape, x.ndim - 3, FLOAT32) * 2, x.shape)
    own = own.replaced(own < 0, own + 6)
    share = rest.replaced(own.equals(1), partial.like(1) - partial).replaced(own.equals(4), partial + rest)
    lowered = share * value if x.dtype == _UINT8 else Term(_clamped(share * value, FLOAT32))
    result = lowered.replaced((own - 2.5).apply("absolute") > 2, value)
    return result.node if x.dtype == FLOAT32 else _clamped(result * _BYTE_SCALE, x.dtype)


def _turned(image: Term, given: Operands) -> tuple[Term, Term, Term]:
    """Each pixel's new hue in sextants, its saturation and its value."""
    red, green, blue = _channels(image)
    value = red.apply("maximum", green).apply("maximum", blue)
    span = value - red.apply("minimum", green).apply("minimum", blue)
    is_grey, is_red, is_green = span.equals(0), value.equals(red), value.equals(green)

    def chosen(for_red: Term | float, for_green: Term | float, for_blue: Term | float) -> Term:
        return red.like(for_blue).replaced(is_green, for_green).replaced(is_red, for_red)

    divisor = span.replaced(is_grey, 1)
    ahead, behind = ((value - each) / divisor for each in (chosen(blue, red, green), chosen(green, blue, red)))
    angle = (ahead + chosen(0, 2, 4) - behind) * (1 / 6) + 1
    angle = angle - angle.apply("trunc") + given.scalar(red.node.shape)
    return (angle - angle.apply("floor")) * 6, span / value.replaced(is_grey, 1), value


def blurred(x: Node, given: Operands, rows: int, columns: int) -> Node:
    return ops.correlate(x, (given.vector(rows), given.vector(columns)), mode="reflect")


def sharpened(x: Node, given: Operands) -> Node:
    """The outermost cells stay as they are."""
    down, across, (height, width) = x.ndim - 2, x.ndim - 1, x.shape[-2:]
    shape, image = (*x.shape[:-2], height - 2, width - 2), cast(x, FLOAT32)
    taps = [shifted(image, {down: row, across: column}, shape) for row in range(3) for column in range(3)]
    centre = taps[4]
    smooth = (functools.reduce(operator.add, taps) + centre * 4) * (1 / 13)
    smooth = smooth if x.dtype == FLOAT32 else smooth.apply("rint")
    inner = _clamped(_multiply_add(smooth - centre, given.scalar(shape), centre), x.dtype)
    edges = _clamped(Term(x), FLOAT32) if x.dtype == FLOAT32 else x
    middle = sliced(edges, down, 1, height - 2)
    middle = concat([sliced(middle, across, 0, 1), inner, sliced(middle, across, width - 1, 1)], across)
    return concat([sliced(edges, down, 0, 1), middle, sliced(edges, down, height - 1, 1)], down)
