"""The tile of a box: the elements that one turn of a kernel's inner loop reads as vectors and writes as vectors."""

import math
from typing import NamedTuple

from restride.backends.llvm.shuffles import LANE_BYTES, floor_power_of_two
from restride.backends.llvm.target import LINE
from restride.plan.boxes import main_read
from restride.plan.model import Box, Expression

MAX_UNROLLED_RUN = 64  # elements
MAX_UNROLLED_ROWS = 16
MAX_CONSTANT_STEP = 16  # elements; larger strides are run-time values, so that they cause no compile
MAX_SPREAD_BYTES = 32
MAX_TILE_LOADS = 1024


class Kernel(NamedTuple):
    """All that generated code is specialised on.

    `extents` are the tile's: on the inner loop, on the outer loop, then on loops that are unrolled whole. `strides`
    has those loops' strides for the destination, each read and each table, with None for a run-time value. `lookups`
    names the tables of the destination and of each read. `guides` names for each operand the first that moves just as
    it does, through the same buffer; only those need a pointer.

    A remainder is covered by moving the last tile back, unless the kernel is `exact`, when it finishes element by
    element. A `spread` kernel computes on the whole span of its reads, and picks the result's elements afterwards.
    Where its reads come in groups of neighbours, it combines only the spans of the `leaders`, and picks from that once
    for each of the `taps`, which are the neighbours' distances from their leader in elements.
    """

    expression: Expression
    extents: tuple[int, ...]
    strides: tuple[tuple[int | None, ...], ...]
    lookups: tuple[tuple[int, ...], ...]
    guides: tuple[int, ...]
    vector_bytes: int
    exact: bool = False
    spread: bool = False
    leaders: tuple[int, ...] = ()
    taps: tuple[int, ...] = (0,)

    @property
    def run_bytes(self) -> int:
        """The length of each contiguous run of the destination that a tile writes."""
        last = self.expression[-1]
        element = last.dtype.itemsize * (len(last.args) if last.op == "interleave" else 1)
        return element * math.prod([n for n, stride in zip(self.extents, self.strides[0]) if stride is not None])

    @property
    def backward(self) -> bool:
        """Whether the inner loop runs from its end, because that reads the source forward."""
        steps = [strides[0] for strides in self.strides[1:] if strides[0]]
        return bool(steps) and max(steps) < 0 and not (self.exact or self.turned)

    @property
    def turned(self) -> bool:
        """Whether the kernel transposes. It then moves along the source first, to finish each line that it loads."""
        return self.extents[1] > 1


class Tile(NamedTuple):
    """A kernel, and which of a box's loops its tile lies on. A loop that the box lacks is None."""

    kernel: Kernel
    loops: tuple[int | None, ...]


def choose_tile(box: Box, vector_bytes: int, *, exact: bool = False) -> Tile:
    """The tile for a lowered box in canonical form."""
    extents, dest = box.extents, box.dest.strides
    element = box.dtype.itemsize * box.lanes
    looked_up = {loop for table in box.tables for loop, stride in enumerate(table.strides) if stride}
    if not extents or dest[-1] != element or len(extents) - 1 in looked_up:
        return thin_tile(box, vector_bytes)

    # Short innermost loops are unrolled, until a loop is long enough to fill vectors.
    inner, run, unrolled = len(extents) - 1, element, []
    while (
        inner
        and inner not in looked_up
        and dest[inner - 1] == run * extents[inner]
        and _is_short(extents[inner], run, element)
    ):
        unrolled.append(inner)
        inner, run = inner - 1, run * extents[inner]
    narrowest = min([step.dtype.itemsize for step in box.expression if step.op == "read"] + [box.dtype.itemsize])
    length = _inner_length(run, run // box.dtype.itemsize * narrowest, vector_bytes if exact else LINE)
    length = 1 if inner in looked_up else min(length, floor_power_of_two(extents[inner]))
    if length * run < 8 and not unrolled:
        return thin_tile(box, vector_bytes)

    loops: list[int | None] = [inner, None, *unrolled]
    tile = [length, 1, *[extents[loop] for loop in unrolled]]
    others = [loop for loop in range(inner) if loop not in looked_up]
    if length > 1:
        _follow_source(box, loops, tile, others, exact)
    spread = len(tile) == 2 and tile[1] == 1 < length and _computes_on_spans(box, inner)
    while len(box.reads) * math.prod(tile) * narrowest > MAX_TILE_LOADS * LANE_BYTES and tile[0] > 1:
        tile[0] //= 2
    if spread:
        tile[0] = min(length, vector_bytes // narrowest)
    chosen = _tile(box, loops, tile, vector_bytes, unrolled, exact, spread)
    return chosen._replace(kernel=_sharing_loads(chosen.kernel, box, inner)) if spread else chosen


def _is_short(extent: int, run: int, element: int) -> bool:
    size = extent * run
    return size <= MAX_UNROLLED_RUN * element and (size < 2 * LANE_BYTES or (extent <= 8 and size % LANE_BYTES != 0))


def _inner_length(run: int, narrowest_run: int, least: int) -> int:
    """Enough runs to fill whole lanes of the narrowest type, and whole cache lines where that takes few."""
    length = 1
    while length * run < least or length * narrowest_run % LANE_BYTES:
        length *= 2
    whole_lines = max(length, least // math.gcd(run, least))
    return whole_lines if whole_lines * run <= 4 * LINE else length


def _follow_source(box: Box, loops: list[int | None], tile: list[int], others: list[int], exact: bool) -> None:
    """Where the inner loop skips through the source, add the loops that use the elements in between."""
    position = main_read(box)
    strides, itemsize = box.reads[position].strides, box.read_dtypes[position].itemsize
    skip, square = abs(strides[loops[0] or 0]), LANE_BYTES // itemsize
    between = sorted((abs(strides[loop]), loop) for loop in others if 0 < abs(strides[loop]) < skip)
    rows = 1
    # A transpose takes each element of the destination's run from a source row of its own.
    run = tile[0] * math.prod(tile[2:])
    apart = all(abs(strides[loop or 0]) > 4 * itemsize for loop in loops[2:]) and run % square == 0
    for stride, loop in between:
        extent = box.extents[loop]
        wide = extent >= square or (extent >= 4 and skip > MAX_CONSTANT_STEP * itemsize)
        if rows == 1 and stride == itemsize and apart and wide and not exact and (skip > 4 * itemsize or extent > 4):
            loops[1], tile[1] = loop, min(max(square, 4), floor_power_of_two(extent))
            return
        pixel = len(tile) == 3 and abs(strides[loops[2] or 0]) == itemsize and tile[2] * itemsize
        if stride == pixel < LANE_BYTES and skip > MAX_CONSTANT_STEP * itemsize and extent >= 8 and not exact:
            # A transpose of pixels takes enough from each source row to load a whole lane.
            loops[1], tile[1] = loop, min(floor_power_of_two(LANE_BYTES * 3 // 2 // stride), 8)
            whole_lines = LINE // stride if LINE % stride == 0 else 0
            tile[0] = min(tile[0], max(square, whole_lines) if rows == 1 else 2 * square)
            return
        if stride > MAX_CONSTANT_STEP * itemsize or rows * extent > MAX_UNROLLED_ROWS:
            return
        if skip > MAX_CONSTANT_STEP * itemsize and extent >= square:
            return
        loops.append(loop)
        tile.append(extent)
        rows *= extent


def _computes_on_spans(box: Box, inner: int) -> bool:
    """Reads that all skip alike can be combined first and picked from once, instead of once each."""
    steps = [read.strides[inner] for read in box.reads if read.strides[inner]]
    itemsize = box.dtype.itemsize
    alike = len(steps) > 1 and len(set(steps)) == 1 and steps[0] % itemsize == 0 and steps[0] != itemsize
    uniform = box.lanes == 1 and all(step.dtype.itemsize == itemsize for step in box.expression)
    return alike and uniform and abs(steps[0]) <= min(MAX_SPREAD_BYTES, len(steps) * itemsize * 2)


def _sharing_loads(kernel: Kernel, box: Box, inner: int) -> Kernel:
    """Where reads come in like groups of neighbours, as the rows of a window do, each group can share its loads."""
    if not _combines_in_any_order(box) or len({read._replace(offset=0) for read in box.reads}) > 1:
        return kernel
    groups: dict[int, list[int]] = {}
    leader, reached, itemsize = 0, -math.inf, box.dtype.itemsize
    for offset, position in sorted((read.offset, position) for position, read in enumerate(box.reads)):
        leader = position if offset - reached > abs(box.reads[0].strides[inner]) else leader
        groups.setdefault(leader, []).append(offset - box.reads[leader].offset)
        reached = offset
    distances, *others = set(map(tuple, groups.values()))
    if len(groups) == 1 or others or any(distance % itemsize for distance in distances):
        return kernel
    return kernel._replace(leaders=tuple(sorted(groups)), taps=tuple([distance // itemsize for distance in distances]))


def _combines_in_any_order(box: Box) -> bool:
    """Whether the expression is a sum, maximum or minimum of integers, in which each read stands once."""
    last, steps = box.expression[-1], [step for step in box.expression if step.op != "read"]
    uses = sorted(arg for step in steps for arg in step.args)
    uniform = last.op in ("add", "maximum", "minimum") and all(step[:2] == last[:2] for step in steps)
    return uniform and last.dtype.kind in "iu" and uses == list(range(len(box.expression) - 1))


def thin_tile(box: Box, vector_bytes: int) -> Tile:
    """One kernel serves every thin box of an expression. It runs along the innermost loop that is not tiny."""
    order = range(len(box.extents))[::-1]
    inner = next(
        (loop for loop in order if box.extents[loop] >= 8), max(order, key=box.extents.__getitem__, default=None)
    )
    return _tile(box, [inner, None], [1, 1], vector_bytes, [], exact=False, spread=False)


def line_tile(box: Box, inner: int | None, vector_bytes: int) -> Tile:
    """A tile on one loop that suits any extent and any strides on the others, and writes nothing twice."""
    element = box.dtype.itemsize * box.lanes
    contiguous = inner is not None and box.dest.strides[inner] == element
    length = max(vector_bytes // element, 1) if contiguous else 1
    tile = _tile(box, [inner, None], [floor_power_of_two(length), 1], vector_bytes, [], exact=True, spread=False)
    return tile._replace(kernel=tile.kernel._replace(guides=tuple(range(len(box.accesses)))))


def _tile(
    box: Box, loops: list[int | None], tile: list[int], vector_bytes: int, in_run: list[int], exact: bool, spread: bool
) -> Tile:
    def known(strides: tuple[int, ...], itemsize: int, transposed: bool) -> tuple[int | None, ...]:
        limit = max(MAX_CONSTANT_STEP * itemsize, MAX_SPREAD_BYTES * spread)
        found = [None if loop is None or extent == 1 else strides[loop] for loop, extent in zip(loops, tile)]
        found = [None if stride is None or abs(stride) > limit or stride % itemsize else stride for stride in found]
        if transposed and abs(found[1] or 0) == itemsize and found[0] not in (0, itemsize):
            return None, found[1], *[None] * len(found[2:])
        return tuple(found)

    contiguous = {*in_run, loops[0]} if tile[0] > 1 else set(in_run)
    dest = tuple([box.dest.strides[loop] if loop is not None and loop in contiguous else None for loop in loops])
    reads = [known(read.strides, dtype.itemsize, tile[1] > 1) for read, dtype in zip(box.reads, box.read_dtypes)]
    tables = [known(table.strides, 8, False) for table in box.tables]
    lookups = tuple([tuple([position for position, _ in access.lookups]) for access in (box.dest, *box.reads)])
    first: dict[object, int] = {}
    guides = (0, *[first.setdefault((a.buffer, a.strides), at) for at, a in enumerate(box.accesses[1:], 1)])
    kernel = Kernel(
        box.expression,
        tuple(tile),
        (dest, *reads, *tables),
        lookups,
        guides,
        vector_bytes,
        exact and tile[0] > 1,
        spread,
    )
    return Tile(kernel, tuple(loops))
