"""Slices and joins. A join that is a border becomes a Pad."""

from restride.graph import Broadcast, Concat, Extent, Node, Reshape, Slice, dims
from restride.targets.onnx.builder import Value, is_text
from restride.targets.onnx.extents import FAR
from restride.targets.onnx.writer import Writer


def sliced(writer: Writer, x: Value, axis: int, start: Extent, count: Extent, step: Extent = 1) -> Value:
    end = start + count * step
    # Going backward, ONNX counts an end of -1 from the far side, and clamps an empty slice's start into the axis.
    backward = dims.less(step, 0)
    end = dims.where(dims.both(backward, dims.less(end, 0)), -FAR, end)
    start, end = (dims.where(dims.both(backward, dims.equal(count, 0)), 0, bound) for bound in (start, end))
    source, spans = writer.origin("Slice", x, {})
    source, spans = (x, {}) if axis in spans else (source, spans)
    spans = spans | {axis: (start, end, axis, step)}
    arguments = map(writer.extents.vector, zip(*spans.values()))
    return writer.remember("Slice", writer.op("Slice", source, *arguments), source, spans)


def slice_of(writer: Writer, node: Slice) -> Value:
    """A run of a repeated axis, as in a border that may be wider than its array, is gathered and never repeated."""
    axis, period = node.axis, _period(node.x, node.axis)
    if period is None or node.step != 1:
        return sliced(writer, writer.value(node.x), axis, node.start, node.count, node.step)
    op, one = writer.op, writer.extents.one
    cells = op("Add", writer.extents.iota(node.count), one(node.start))
    cells = op("Mod", cells, one(dims.maximum(period.shape[axis], 1)))
    match period:
        case Concat(operands=(body, Slice(step=-1) as mirror)) if (
            mirror.x is body and period.axis == mirror.axis == axis
        ):
            extent, period = body.shape[axis], body
            cells = op("Where", op("Less", cells, one(extent)), cells, op("Sub", one(mirror.start + extent), cells))
    return op("Gather", writer.value(period), cells, axis=axis)


def _period(node: Node, axis: int) -> Node | None:
    """The array that `node` repeats whole along `axis`, if it is such a repetition."""
    match node:
        case Reshape(x=Broadcast(x=Reshape(x=period) as single) as copies) if (
            axis < period.ndim == node.ndim < copies.ndim
        ):
            head, (length, *tail), count = period.shape[:axis], period.shape[axis:], copies.shape[axis]
            shapes = (*head, 1, length, *tail), (*head, count, length, *tail), (*head, count * length, *tail)
            return period if (single.shape, copies.shape, node.shape) == shapes else None
    return None


def padded(
    writer: Writer, x: Value, rank: int, axis: int, widths: tuple[Extent, Extent], mode: str, fill: Value | None = None
) -> Value:
    kind = f"Pad {mode} {fill and fill.name}"
    source, borders = writer.origin(kind, x, {})
    source, borders = (x, {}) if axis in borders else (source, borders)
    borders = borders | {axis: widths}
    # Widths for every axis: ONNX Runtime overlooks Pad's `axes` when it moves a Transpose across.
    pads = writer.extents.vector([borders.get(other, (0, 0))[side] for side in (0, 1) for other in range(rank)])
    result = writer.op("Pad", source, pads, *[fill] if fill else [], mode=mode)
    return writer.remember(kind, result, source, borders)


def concat(writer: Writer, node: Concat) -> Value:
    if len(node.operands) <= 3 and not is_text(node.dtype):
        for position, body in enumerate(node.operands):
            head, tail = node.operands[:position], node.operands[position + 1 :]
            if len(head) > 1 or len(tail) > 1:
                continue
            sides = [_border(writer, part, body, node.axis, part in head) for part in (*head, *tail)]
            if len(set(sides)) == 1 and sides[0] is not None and head != tail:
                before, after = (sum(part.shape[node.axis] for part in side) for side in (head, tail))
                return padded(writer, writer.value(body), node.ndim, node.axis, (before, after), *sides[0])
    return writer.op("Concat", *map(writer.value, node.operands), axis=node.axis)


def _border(writer: Writer, part: Node, body: Node, axis: int, leading: bool) -> tuple[str, Value | None] | None:
    """The mode and fill with which Pad would put `part` beside `body`."""
    extent, width = body.shape[axis], part.shape[axis]
    inner = part.x if isinstance(part, Broadcast) else part
    if isinstance(inner, Reshape) and not inner.x.shape:
        return "constant", writer.value(inner.x)
    if not isinstance(inner, Slice) or inner.x is not body or inner.axis != axis:
        return None
    if inner.count == dims.minimum(extent, 1) and inner.start == (0 if leading else extent - 1):
        return "edge", None
    if inner is part and (inner.start, inner.step) == (width if leading else extent - 2, -1):
        return "reflect", None
    # ONNX Runtime cannot wrap an empty array.
    filled = all(dims.less(0, n) == 1 for n in body.shape)
    if inner is part and filled and (inner.start, inner.step) == (extent - width if leading else 0, 1):
        return "wrap", None
    return None
