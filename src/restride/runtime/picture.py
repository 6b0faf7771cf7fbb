"""A plan as inline SVG: for each stage, the regions that its boxes read beside those that they fill, in one colour."""

import html
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride.plan.model import Access, AccumulateStage, Box, Buffer, Plan, Stage

MAX_STAGES, MAX_BOXES, MAX_SOURCES, MAX_ROWS = 6, 48, 3, 9
WIDTH, MARGIN, LINE, PANEL, COLUMN, CHARACTER = 760, 16, 17, 150, 176, 7.3

# Mid-tones, so that dark digits read on them and they stand out from both light and dark pages.
_COLOURS = ("#5fa8e8", "#f2a04b", "#66bf7d", "#ec7f86", "#b395e0", "#d4c04e", "#56c4c4", "#e692c8", "#b5a08a")
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "less": "<"}
_SAMPLES = 64


class Span(NamedTuple):
    """The positions from `low` to `high` that a box touches on one axis. `step` is 0 where it follows a table."""

    low: int
    high: int
    step: int


Region = tuple[Span, ...]


class _Part(NamedTuple):
    """A box, with each region that it reads beside the position of that buffer."""

    box: Box
    filled: Region
    reads: list[tuple[int, Region]]


def draw(plan: Plan, title: str, captions: Sequence[str]) -> str:
    """Text takes the page's colour, and there is no background."""
    marks, y = [_text(MARGIN, 22, title, weight="bold")], 34.0
    count = len(plan.stages)
    shown = range(count) if count <= MAX_STAGES else [*range(MAX_STAGES - 1), count - 1]
    for position in shown:
        if position == count - 1 and count > MAX_STAGES:
            marks.append(_text(MARGIN, y + LINE, f"and {count - MAX_STAGES} more stages", faint=True))
            y += 2 * LINE
        marks.append(f'<path d="M{MARGIN} {y:g}H{WIDTH - MARGIN}" stroke="currentColor" opacity=".25"/>')
        caption = f"stage {position + 1}: {captions[position]}".replace("->", "\u2192")
        for line in textwrap.wrap(caption, int((WIDTH - 2 * MARGIN) / CHARACTER), max_lines=3):
            y += LINE
            marks.append(_text(MARGIN, y + 3, line))
        y = _stage(plan, plan.stages[position], y + 15, marks)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y:g}" width="{WIDTH}" role="img" '
        f'style="max-width:100%" font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="12" '
        f'fill="currentColor"><title>{html.escape(title)}</title>\n' + "\n".join(marks) + "\n</svg>"
    )


def _stage(plan: Plan, stage: Stage, top: float, marks: list[str]) -> float:
    """Draw one stage from `top` down, and return where it ends."""
    boxes = sorted(stage.boxes, key=lambda box: (-box.bytes_written, box.dest.offset))[:MAX_BOXES]
    if not isinstance(stage, AccumulateStage):
        boxes = [piece for box in boxes for piece in _connected(plan.buffers[stage.buffer], box)]
    total = len(boxes) + max(len(stage.boxes) - MAX_BOXES, 0)
    parts = [_part(plan, stage, box) for box in sorted(boxes, key=lambda box: -box.bytes_written)[:MAX_BOXES]]
    read = list(dict.fromkeys(at for part in parts for at, _ in part.reads if math.prod(plan.buffers[at].shape) > 1))
    sources = sorted(read, key=lambda at: -plan.buffers[at].nbytes)[:MAX_SOURCES]
    sources = [at for at in sources if 100 * plan.buffers[at].nbytes >= plan.buffers[sources[0]].nbytes]
    heights = []
    for column, at in enumerate(sources):
        regions = [(n, region) for n, part in enumerate(parts) for buffer, region in part.reads if buffer == at]
        heights.append(_panel(plan, at, list(dict.fromkeys(regions))[:MAX_BOXES], MARGIN + column * COLUMN, top, marks))
    left = MARGIN + len(sources) * COLUMN + 36 * bool(sources)
    heights.append(_panel(plan, stage.buffer, [(n, part.filled) for n, part in enumerate(parts)], left, top, marks))
    if sources:
        middle = top + 2.5 * LINE + min(heights) / 2
        marks.append(f'<path d="M{left - 52} {middle:g}h32m-7 -5l7 5l-7 5" fill="none" stroke="currentColor"/>')
    y = top + 3.5 * LINE + max(heights) + 8
    for number, part in enumerate(parts[:MAX_ROWS]):
        y += LINE
        marks.append(_rectangle(MARGIN, y - 11, 14, 14, number, 1) + _digit(MARGIN + 7, y, number))
        marks.append(_text(MARGIN + 22, y, _assignment(plan, stage, part)))
    if total > MAX_ROWS:
        y += LINE
        drawn = f"; the largest {MAX_BOXES} are drawn" if total > MAX_BOXES else ""
        marks.append(_text(MARGIN + 22, y, f"and {total - MAX_ROWS} more{drawn}", faint=True))
    return y + 14


def _connected(target: Buffer, box: Box) -> list[Box]:
    """One box may fill places that lie far apart, such as both borders of an image. Those are drawn separately."""

    def area(box: Box) -> int:
        return math.prod(span.high - span.low + 1 for span in region_of(target, box.dest, box.extents))

    pieces = [box]
    for loop in [loop for loop, extent in enumerate(box.extents) if extent == 2 and not box.tables][:6]:
        extents = (*pieces[0].extents[:loop], 1, *pieces[0].extents[loop + 1 :])
        halves = [
            piece.with_accesses(extents, [a._replace(offset=a.offset + half * a.strides[loop]) for a in piece.accesses])
            for piece in pieces
            for half in (0, 1)
        ]
        if 2 * area(halves[0]) < area(pieces[0]):
            pieces = halves
    return pieces


def _part(plan: Plan, stage: Stage, box: Box) -> _Part:
    target = plan.buffers[stage.buffer]
    if isinstance(stage, AccumulateStage):
        filled = tuple(Span(0, extent - 1, 1) for extent in target.shape)
    else:
        lanes = box.dest._replace(strides=(*box.dest.strides, target.dtype.itemsize))
        filled = region_of(target, lanes, (*box.extents, box.lanes))
    reads = [(read.buffer, region_of(plan.buffers[read.buffer], read, box.extents)) for read in box.reads]
    return _Part(box, filled, reads)


def region_of(buffer: Buffer, access: Access, extents: Sequence[int]) -> Region:
    """The bounds, axis by axis, of what a loop nest touches."""
    first = _coordinates(buffer, np.array([access.offset]))[:, 0]
    low, high, gaps = first.copy(), first.copy(), np.zeros_like(first)
    forward, whole, order = np.zeros(len(first), bool), np.zeros(len(first), bool), _slowest_first(buffer)
    for extent, stride in zip(extents, access.strides):
        steps = np.union1d(np.arange(min(extent, _SAMPLES)), (extent - 1) - np.arange(min(extent, _SAMPLES)))
        moves = _coordinates(buffer, access.offset + steps * stride) - first[:, None]
        low, high = low + moves.min(axis=1), high + moves.max(axis=1)
        if extent < 2 or (moves == moves[:, 1:2] * steps).all():
            gaps, forward = np.gcd(gaps, moves[:, min(extent - 1, 1)]), forward | (moves[:, -1] > 0)
            continue
        # A loop that runs across several axes wraps around all but the slowest of them.
        slowest = int(moves[order].any(axis=1).argmax())
        for rank, axis in enumerate(order[slowest:]):
            pitch = buffer.strides[axis]
            if moves[axis].any() or abs(pitch) >= abs(stride):
                gap = math.gcd(stride // pitch, buffer.shape[axis]) if rank and stride % pitch == 0 else 1
                gaps[axis] = math.gcd(gaps[axis], gap)
                whole[axis] |= rank > 0
                forward[axis] |= stride * pitch > 0
    looked_up = {abs(step) for _, step in access.lookups}
    last = access.offset + sum((extent - 1) * stride for extent, stride in zip(extents, access.strides))
    corner = _coordinates(buffer, np.array([last]))[:, 0]
    spans = []
    for axis, extent in enumerate(buffer.shape):
        if abs(buffer.strides[axis]) in looked_up and extent > 1:
            spans.append(Span(0, extent - 1, 0))
            continue
        gap = int(gaps[axis]) or 1
        start, end = int(min(low[axis], corner[axis])), int(max(high[axis], corner[axis]))
        if start < 0 or end >= extent:
            start, end, gap = 0, extent - 1, 1
        elif whole[axis]:
            start, end = start % gap, extent - 1 - (extent - 1 - start) % gap
        spans.append(Span(start, end, gap if forward[axis] or start == end else -gap))
    return tuple(spans)


def _slowest_first(buffer: Buffer) -> list[int]:
    moving = [axis for axis, extent in enumerate(buffer.shape) if extent > 1 and buffer.strides[axis]]
    return sorted(moving, key=lambda axis: -abs(buffer.strides[axis]))


def _coordinates(buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
    """The index on each axis of the elements at these byte offsets."""
    result = np.zeros((len(buffer.shape), len(offsets)), np.int64)
    rest = offsets - sum(min(stride, 0) * (extent - 1) for extent, stride in zip(buffer.shape, buffer.strides))
    for axis in _slowest_first(buffer):
        stride, last = buffer.strides[axis], buffer.shape[axis] - 1
        index = np.clip(rest // abs(stride), 0, last)
        result[axis], rest = index if stride > 0 else last - index, rest - index * abs(stride)
    return result


def _panel(plan: Plan, at: int, regions: list[tuple[int, Region]], left: float, top: float, marks: list[str]) -> float:
    """One buffer, seen along the two axes that best tell its regions apart. Returns the height of its outline."""
    buffer = plan.buffers[at]
    shape, axes = buffer.shape, _telling_axes(buffer.shape, [region for _, region in regions])
    down, across = [None, None, *axes][-2:]
    rows, columns = (1 if axis is None else shape[axis] for axis in (down, across))
    ratio = min(max(math.sqrt(rows / columns), 0.3), 3) if rows > 1 else 0.2
    width, height = PANEL / max(ratio, 1), PANEL * min(ratio, 1)
    marks.append(_text(left, top + 10, _name(plan, at), COLUMN - 8, weight="bold"))
    marks.append(_text(left, top + 10 + LINE, f"{buffer.dtype}{list(shape)}".replace(" ", ""), COLUMN - 8, faint=True))
    top += 2.2 * LINE

    def bounds(region: Region, axis: int | None) -> tuple[int, int]:
        return (0, 1) if axis is None else (region[axis].low, region[axis].high + 1)

    places = [(number, bounds(region, across), bounds(region, down)) for number, region in regions]
    x, y = _scale(columns, [p[1] for p in places], left, width), _scale(rows, [p[2] for p in places], top, height)
    # Large regions go underneath. Those that look alike from this side are one rectangle with several numbers.
    alike: dict[tuple[float, float, float, float], dict[int, None]] = {}
    for number, (x0, x1), (y0, y1) in places:
        alike.setdefault((x[x0], y[y0], x[x1] - x[x0], y[y1] - y[y0]), {})[number] = None
    labels: list[tuple[float, float, int]] = []
    for (a, b, w, h), numbers in sorted(alike.items(), key=lambda item: -item[0][2] * item[0][3]):
        marks.append(_rectangle(a, b, w, h, min(numbers), 0.92))
        listed = [number for number in numbers if number < MAX_ROWS][: int((w + 4) // 14)] if h >= 10 else []
        labels = [label for label in labels if not (a < label[0] < a + w and b < label[1] < b + h)]
        labels += [(a + w / 2 + 14 * (i - (len(listed) - 1) / 2), b + h / 2, n) for i, n in enumerate(listed)]
    later = {number for numbers in alike.values() for number in sorted(numbers)[1:]}
    for a, b, number in labels:
        marks.append(
            (_rectangle(a - 6, b - 6, 12, 12, number, 1) if number in later else "") + _digit(a, b + 4, number)
        )
    marks.append(
        f'<rect x="{left:g}" y="{top:g}" width="{width:g}" height="{height:g}" fill="none" stroke="currentColor"/>'
    )
    names = [f"axis {axis} {arrow}" for axis, arrow in ((down, "\u2193"), (across, "\u2192")) if axis is not None]
    marks.append(_text(left, top + height + 15, ", ".join(names), faint=True))
    return height


def _telling_axes(shape: Sequence[int], regions: Sequence[Region]) -> list[int]:
    def worth(axes: tuple[int, ...]) -> tuple[int, int, int]:
        seen = {tuple(region[axis][:2] for axis in axes) for region in regions[:MAX_ROWS]}
        cut_in_largest = sum(region[axis][:2] != (0, shape[axis] - 1) for region in regions[:1] for axis in axes)
        return cut_in_largest, len(seen), math.prod(shape[axis] for axis in axes)

    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    return list(max(itertools.combinations(long, min(len(long), 2)), key=worth))


def _scale(extent: int, spans: list[tuple[int, int]], start: float, length: float) -> dict[int, float]:
    """Where each boundary lies. The scale is not linear, so that a border one cell wide stays visible."""
    cuts = sorted({0, extent, *itertools.chain(*spans)})
    least = min(13, 0.7 * length / (len(cuts) - 1))
    spare = length - least * (len(cuts) - 1)
    return {cut: round(start + index * least + spare * cut / extent, 1) for index, cut in enumerate(cuts)}


def _name(plan: Plan, at: int) -> str:
    buffer = plan.buffers[at]
    if buffer.role == "region":
        return f"fetched{at}"
    peers = [position for position, other in enumerate(plan.buffers) if other.role == buffer.role]
    if buffer.role == "source":
        peers = [position for position in peers if plan.buffers[position].shape or position == at]
    if buffer.role == "temporary":
        return f"temp{[stage.buffer for stage in plan.stages].index(at) + 1}"
    name = {"source": "in", "output": "out"}.get(buffer.role, buffer.role)
    return name if len(peers) == 1 else f"{name}{peers.index(at)}"


def _assignment(plan: Plan, stage: Stage, part: _Part) -> str:
    """The box as a line of NumPy, with each region as its bounds."""
    values: list[str] = []
    for step in part.box.expression:
        if step.op == "read":
            at, region = part.reads[step.args[0]]
            values.append(_indexed(plan, at, region) if plan.buffers[at].shape else "constant")
            continue
        operands = [values[position] for position in step.args]
        if step.op in _SYMBOLS:
            text = "(" + f" {_SYMBOLS[step.op]} ".join(operands) + ")"
        else:
            text = f"{step.dtype if step.op == 'cast' else step.op}({', '.join(operands)})"
        values.append(text[:200])
    value = values[-1][1:-1] if part.box.expression[-1].op in _SYMBOLS else values[-1]
    merge = f"{stage.reduce} of " if isinstance(stage, AccumulateStage) else ""
    return f"{_indexed(plan, stage.buffer, part.filled)} \u2190 {merge}{value}"


def _indexed(plan: Plan, at: int, region: Region) -> str:
    entries = list(map(_slice_text, region, plan.buffers[at].shape))
    return _name(plan, at) + ("" if set(entries) <= {":"} else f"[{', '.join(entries)}]")


def _slice_text(span: Span, extent: int) -> str:
    low, high, step = span
    if not step:
        return "?"
    if low == high and extent > 1:
        return str(low)
    if step > 0:
        text = f"{low or ''}:{high + 1 if high + 1 < extent else ''}"
    else:
        text = f"{high if high + 1 < extent else ''}:{low - 1 if low else ''}"
    return text if step == 1 else f"{text}:{step}"


def _rectangle(x: float, y: float, width: float, height: float, number: int, opacity: float) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill-opacity="{opacity:g}" '
        f'fill="{_COLOURS[number % len(_COLOURS)]}" stroke="#222" stroke-opacity=".5" stroke-width=".5"/>'
    )


def _digit(x: float, y: float, number: int) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="middle" font-size="11" fill="#111">{number + 1}</text>'


def _text(x: float, y: float, text: str, width: float = 0, *, weight: str = "", faint: bool = False) -> str:
    """One line, cut to fit. The whole of a cut line shows under the pointer."""
    room = int((width or WIDTH - MARGIN - x) / CHARACTER)
    content = html.escape(text)
    if len(text) > room:
        content = f"{html.escape(text[: room - 1])}\u2026<title>{html.escape(text[:400])}</title>"
    style = (f' font-weight="{weight}"' if weight else "") + (' opacity=".7"' if faint else "")
    return f'<text x="{x:g}" y="{y:.1f}"{style}>{content}</text>'
