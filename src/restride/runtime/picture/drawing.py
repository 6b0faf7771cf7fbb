"""A plan as inline SVG: for each stage, the regions that its boxes read beside those that they fill, in one colour."""

import html
import itertools
import math
import textwrap
from collections.abc import Sequence

from restride.plan.model import AccumulateStage, Plan, ResampleStage, Stage, written_buffers
from restride.runtime.picture.labels import assignment, buffer_name
from restride.runtime.picture.parts import Region, connected, part_of

MAX_STAGES, MAX_BOXES, MAX_SOURCES, MAX_ROWS = 6, 48, 3, 9
WIDTH, MARGIN, LINE, PANEL, COLUMN, CHARACTER = 760, 16, 17, 150, 176, 7.3

# Mid-tones, so that dark digits read on them and they stand out from both light and dark pages.
_COLOURS = ("#5fa8e8", "#f2a04b", "#66bf7d", "#ec7f86", "#b395e0", "#d4c04e", "#56c4c4", "#e692c8", "#b5a08a")


def draw(plan: Plan, title: str, captions: Sequence[str]) -> str:
    """Text takes the page's colour, and there is no background. Further lines of `title` are notes under it."""
    title, *notes = title.splitlines()
    marks = [_text(MARGIN, 22, title, weight="bold")]
    marks += [_text(MARGIN, 22 + LINE * number, note.strip()) for number, note in enumerate(notes, 1)]
    y = 34.0 + LINE * len(notes)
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
    stage = stage.writes if isinstance(stage, ResampleStage) else stage
    boxes = sorted(stage.boxes, key=lambda box: (-box.bytes_written, box.dest.offset))[:MAX_BOXES]
    if not isinstance(stage, AccumulateStage):
        boxes = [piece for box in boxes for piece in connected(plan.buffers[stage.buffer], box)]
    total = len(boxes) + max(len(stage.boxes) - MAX_BOXES, 0)
    parts = [part_of(plan, stage, box) for box in sorted(boxes, key=lambda box: -box.bytes_written)[:MAX_BOXES]]
    used = dict.fromkeys(at for part in parts for at, _ in part.reads if at not in written_buffers(stage))
    read = [at for at in used if math.prod(plan.buffers[at].shape) > 1]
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
        marks.append(_text(MARGIN + 22, y, assignment(plan, stage, part)))
    if total > MAX_ROWS:
        y += LINE
        drawn = f"; the largest {MAX_BOXES} are drawn" if total > MAX_BOXES else ""
        marks.append(_text(MARGIN + 22, y, f"and {total - MAX_ROWS} more{drawn}", faint=True))
    return y + 14


def _panel(plan: Plan, at: int, regions: list[tuple[int, Region]], left: float, top: float, marks: list[str]) -> float:
    """One buffer, seen along the two axes that best tell its regions apart. Returns the height of its outline."""
    buffer = plan.buffers[at]
    shape, axes = buffer.shape, _telling_axes(buffer.shape, [region for _, region in regions])
    down, across = [None, None, *axes][-2:]
    rows, columns = (1 if axis is None else shape[axis] for axis in (down, across))
    ratio = min(max(math.sqrt(rows / columns), 0.3), 3) if rows > 1 else 0.2
    width, height = PANEL / max(ratio, 1), PANEL * min(ratio, 1)
    marks.append(_text(left, top + 10, buffer_name(plan, at), COLUMN - 8, weight="bold"))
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
