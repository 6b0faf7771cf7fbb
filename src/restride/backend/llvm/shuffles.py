"""Vectors put together from scattered elements, by moves that stay within 16-byte lanes.

Such moves are single instructions on SSE, AVX2, AVX-512 and NEON alike, where a move across lanes may be many.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from restride.backend.llvm.ir import Function, Vector

LANE_BYTES = 16
_FEW_WINDOWS = 4  # so many loads for each lane are still worth shuffling, even if each gives one element

Row: TypeAlias = tuple[int, ...]
"""Names a contiguous run of elements."""
Place: TypeAlias = tuple[Row, int]
"""A row, and the position of an element in it."""


class Rows(NamedTuple):
    """Runs of elements, of which `fetch(row, start, length)` gives a part that lies within `spans[row]`."""

    fetch: Callable[[Row, int, int], Vector]
    spans: dict[Row, range]
    itemsize: int
    in_registers: bool = False


def floor_power_of_two(value: int) -> int:
    return 1 << value.bit_length() - 1


def assemble(code: Function, rows: Rows, places: Sequence[Place]) -> Vector:
    """The elements at `places`, whose number is a power of two."""
    count, (row, first) = len(places), places[0]
    if len(set(places)) == 1:
        return code.shuffle(rows.fetch(row, first, 1), None, [0] * count)
    if not rows.in_registers and all(place == (row, first + step) for step, place in enumerate(places)):
        return rows.fetch(row, first, count)
    width = min(LANE_BYTES // rows.itemsize, count)
    lanes = [_windows(rows, places, range(start, start + width)) for start in range(0, count, width)]
    singles = {} if rows.in_registers else _remove_singles(lanes, places)
    result, filled = None, {}
    for layer in range(max(map(len, lanes))):
        # The next window of every lane, side by side in one vector.
        windows = [lane[min(layer, len(lane) - 1)] if lane else next(filter(None, lanes))[0] for lane in lanes]
        vector = _side_by_side(code, rows, windows, width)
        sources = {
            position: number * width + places[position][1] - window.start
            for number, (window, lane) in enumerate(zip(windows, lanes))
            for position in (window.positions if layer < len(lane) else ())
        }
        if result is None:
            result, filled = vector, sources
        else:
            mask = [count + sources[at] if at in sources else filled.get(at) for at in range(count)]
            result, filled = code.shuffle(result, vector, mask), {at: at for at in (*filled, *sources)}
    if result is not None:
        result = code.shuffle(result, None, [filled.get(at) for at in range(count)])
    for position, (row, index) in singles.items():
        single = rows.fetch(row, index, 1)
        result = result or Vector("poison", count, single.element)
        value = f"{single.element} {code.let(f'extractelement {single}, i32 0')}"
        result = result._replace(name=code.let(f"insertelement {result}, {value}, i32 {position}"))
    assert result is not None
    return result


class _Window(NamedTuple):
    row: Row
    start: int
    length: int
    positions: list[int]


def _windows(rows: Rows, places: Sequence[Place], positions: range) -> list[_Window]:
    """The fewest runs that hold one lane's elements. No run passes the last element that the tile needs."""
    by_row: dict[Row, list[int]] = {}
    for position in positions:
        by_row.setdefault(places[position][0], []).append(position)
    windows = []
    for row, members in by_row.items():
        span = rows.spans[row]
        length = min(len(positions), floor_power_of_two(len(span)))
        on_grid: dict[int, list[int]] = {}
        greedy: dict[int, list[int]] = {}
        start = None
        for position in sorted(members, key=lambda position: places[position][1]):
            index = places[position][1]
            on_grid.setdefault(min(index - (index - span.start) % length, span.stop - length), []).append(position)
            start = min(index, span.stop - length) if start is None or index >= start + length else start
            greedy.setdefault(start, []).append(position)
        # Runs on a grid are shared between vectors, so they win a tie.
        chosen = on_grid if rows.in_registers or len(on_grid) <= len(greedy) else greedy
        windows += [_Window(row, start, length, members) for start, members in chosen.items()]
    return windows


def _remove_singles(lanes: list[list[_Window]], places: Sequence[Place]) -> dict[int, Place]:
    """Where no run gives more than one element, inserting each from memory is cheaper than shuffling."""
    if any(len(window.positions) > 1 for lane in lanes for window in lane):
        return {}
    if all(window.length > 1 for lane in lanes for window in lane) and max(map(len, lanes)) <= _FEW_WINDOWS:
        return {}
    for lane in lanes:
        lane.clear()
    return dict(enumerate(places))


def _side_by_side(code: Function, rows: Rows, windows: list[_Window], width: int) -> Vector:
    row, start = windows[0][:2]
    adjoining = all(window[:3] == (row, start + number * width, width) for number, window in enumerate(windows))
    if adjoining and not rows.in_registers:
        return rows.fetch(row, start, width * len(windows))
    return code.concatenate([code.widened(rows.fetch(*window[:3]), width) for window in windows])


def transpose(code: Function, vectors: list[Vector]) -> list[Vector]:
    """Transpose the square of elements in each lane, in log2(n) rounds of interleaving. A lane holds n elements."""
    width, length = len(vectors), vectors[0].length
    half = width // 2
    masks = [
        [lane + side + index // 2 + index % 2 * length for lane in range(0, length, width) for index in range(width)]
        for side in (0, half)
    ]
    for _ in range(width.bit_length() - 1):
        vectors = [code.shuffle(a, b, mask) for a, b in zip(vectors[:half], vectors[half:]) for mask in masks]
    return vectors
