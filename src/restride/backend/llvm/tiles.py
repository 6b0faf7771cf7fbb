"""The tile of a box: the elements that one turn of a kernel's inner loop reads as vectors and writes as vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride.backend.llvm.ir import WORD
from restride.backend.llvm.picking import gathered_planes, gathered_together, picks_words
from restride.backend.llvm.shuffles import LANE_BYTES, floor_power_of_two
from restride.backend.llvm.target import LINE
from restride.plan.boxes import hardest_read
from restride.plan.model import Access, Box, Expression

_MAX_CONSTANT_STEP = 16  # elements; larger strides are run-time values, so that they cause no compile
_MAX_SPREAD_BYTES = 32  # the longest step between the elements that a spread kernel keeps

# What bounds a kernel's length, and so the time to compile it.
_MAX_UNROLLED_RUN = 64  # elements
_MAX_UNROLLED_ROWS = 16
_MAX_RAGGED_EXTENT = 8  # of a loop that is unrolled only because it ends within a lane
_MAX_RUN_BYTES = 4 * LINE  # to which a run grows for the sake of whole lines
_MAX_LOADED_BYTES = 1024 * LANE_BYTES
_MAX_COMPUTED = 16_384  # steps times elements, unless that would leave vectors partly empty
_MAX_SHUFFLED = 512  # elements that a tile deals out to several rows; more compile slowly, and spill registers

_LEAST_VECTOR_BYTES = 8
_LEAST_THIN_EXTENT = 8  # a shorter loop costs more to enter than to run
_FEW_CHANNELS = 4  # so many interleaved elements are shuffled apart, not transposed
_LEAST_TRANSPOSED = 4  # elements from each source row
_MOST_PIXELS = 8  # from each source row
_LEAST_NEIGHBOURS = 4
_MANY_READS = 12
_LONG_EXPRESSION, _LONG_ROW = 24, 64 * LINE  # with one vector at a time, each step would wait for the one before


class Kernel(NamedTuple):
    """All that generated code is specialised on. Operands are the destination, then the reads, then the tables."""

    expression: Expression
    extents: tuple[int, ...]
    """The tile's: on the inner loop, on the outer loop, then on loops that are unrolled whole."""
    strides: tuple[tuple[int | None, ...], ...]
    """Each operand's on those loops, with None for one that is read from the call at run time."""
    lookups: tuple[tuple[int, ...], ...]
    """The tables that the destination and each read look up."""
    bases: tuple[int, ...]
    """For each operand, the first that moves through the same buffer in the same way. The two share one pointer."""
    vector_bytes: int
    exact: bool = False
    """Whether a remainder is finished element by element. Otherwise the last tile moves back over the one before."""
    spread: bool = False
    """Whether strided reads are loaded with their gaps and computed on whole, and the results picked afterwards."""
    leaders: tuple[int, ...] = ()
    """In a spread kernel whose reads are the rows of a window: the first read of each row. Only these are loaded."""
    taps: tuple[int, ...] = (0,)
    """The distance in elements of each read of such a row from its first."""
    reduce: str | None = None
    """How terms combine, if the inner loop is a reducing one. Each element of the tile then has an accumulator."""
    neighbours: tuple[tuple[int, int], ...] = ()
    """If not empty, for each read: the read whose loads it shares, and its distance from that one in elements."""
    prefetched: tuple[int, ...] | None = None
    """The reads that prefetch, where not all do."""
    scan: tuple[int, ...] = ()
    """In a scan stage: which of the tile's loops is scanned, and then the reads that are the parts of the total."""
    picks_words: bool = False
    """Whether a gather may load the bytes of a pixel as one word, because its operand has room for that."""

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
        return bool(steps) and max(steps) < 0 and not (self.exact or self.transposes)

    @property
    def transposes(self) -> bool:
        """Whether the tile is transposed. It then moves along the source first, to finish each line that it loads."""
        return self.extents[1] > 1


class Tile(NamedTuple):
    """A kernel, and which of a box's loops its tile lies on. A loop that the box lacks is None."""

    kernel: Kernel
    loops: tuple[int | None, ...]


class _Shape(NamedTuple):
    """An unfinished tile: `length` indices of its inner loop, `height` of its outer, and all of the `unrolled`."""

    inner: int | None
    length: int
    unrolled: tuple[int, ...] = ()
    outer: int | None = None
    height: int = 1

    def extents(self, box: Box) -> tuple[int, ...]:
        return self.length, self.height, *[box.extents[loop] for loop in self.unrolled]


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
        and run // element * extents[inner] * sum(any(read.strides) for read in box.reads) <= _MAX_SHUFFLED
    ):
        unrolled.append(inner)
        inner, run = inner - 1, run * extents[inner]
    narrowest = min([dtype.itemsize for dtype in (box.dtype, *box.read_dtypes)])
    has_short_tail = exact and (len(box.expression) < _LONG_EXPRESSION or extents[inner] * run < _LONG_ROW)
    length = _inner_length(run, run // box.dtype.itemsize * narrowest, vector_bytes if has_short_tail else LINE)
    length = 1 if inner in looked_up else floor_power_of_two(min(length, extents[inner]))
    if length * run < _LEAST_VECTOR_BYTES and not unrolled:
        return thin_tile(box, vector_bytes)

    shape = _Shape(inner, length, tuple(unrolled))
    if length > 1:
        shape = _follow_source(
            box, shape, [loop for loop in range(inner) if dest[loop] and loop not in looked_up], exact
        )
        if shape.outer is None and not shape.unrolled:
            shape = shape._replace(unrolled=gathered_planes(box, inner))
        if shape.outer is None and not shape.unrolled and _computes_on_spans(box, inner):
            shape = shape._replace(length=min(length, vector_bytes // narrowest))
            tile = _tile(box, shape, vector_bytes, exact=exact, spread=True)
            return tile._replace(kernel=_sharing_loads(tile.kernel, box, inner))
    most = _MAX_LOADED_BYTES // narrowest // len(box.reads)
    if shape.outer is None and len(shape.unrolled) > len(unrolled):
        most = min(most, _MAX_SHUFFLED // sum(read.strides[inner] != 0 for read in box.reads))
    sizes = [dtype.itemsize for read, dtype in zip(box.reads, box.read_dtypes) if read.strides[inner]]
    if len(sizes) >= _MANY_READS and shape.outer is None and max(sizes) > box.dtype.itemsize:
        # Many wide values for each narrow result would not stay in registers for a whole line of results.
        longest = max(vector_bytes // max(sizes), LANE_BYTES // box.dtype.itemsize)
        shape = shape._replace(length=min(shape.length, longest))
    steps = sum(step.op != "literal" for step in box.expression)
    most = min(most, max(_MAX_COMPUTED // steps, math.prod(shape.extents(box)[1:]) * LANE_BYTES))
    while math.prod(shape.extents(box)) > most and shape.length > 1:
        shape = shape._replace(length=shape.length // 2)
    tile = _tile(box, shape, vector_bytes, in_run=unrolled, exact=exact)
    if shape.outer is not None:
        return tile
    kernel = _with_neighbours(tile.kernel, box, inner)
    if any(step.op == "gather" for step in box.expression):
        kernel = kernel._replace(neighbours=gathered_together(box, kernel.neighbours), picks_words=picks_words(box))
    return tile._replace(kernel=kernel)


def _with_neighbours(kernel: Kernel, box: Box, inner: int) -> Kernel:
    """Reads that lie side by side, as the terms of a short reduction do, are loaded together.

    Where each index has its own long run of them, the runs are rows, which are transposed.
    """
    loaded = [step.args[0] for step in box.expression if step.op == "read"]
    loaded = [read for read in loaded if box.reads[read].strides[inner] and not box.reads[read].lookups]
    groups: list[list[int]] = []
    dtypes, neighbours, strides = box.read_dtypes, [(read, 0) for read in range(len(box.reads))], list(kernel.strides)
    for read in sorted(loaded, key=lambda read: (kernel.bases[read + 1], box.reads[read].offset)):
        before, size = groups[-1][-1] if groups else read, dtypes[read].itemsize
        alike = (kernel.bases[read + 1], dtypes[read]) == (kernel.bases[before + 1], dtypes[before])
        if alike and box.reads[read].offset - box.reads[before].offset in range(size, (_FEW_CHANNELS + 1) * size, size):
            groups[-1].append(read)
        else:
            groups.append([read])
    groups = [group for group in groups if len(group) >= _LEAST_NEIGHBOURS]
    for first, *others in groups:
        size = dtypes[first].itemsize
        for read in others:
            neighbours[read] = first, (box.reads[read].offset - box.reads[first].offset) // size
        if len(others) + 1 >= LANE_BYTES // size and abs(box.reads[first].strides[inner]) > _FEW_CHANNELS * size:
            strides[first + 1] = (None, *strides[first + 1][1:])
    return kernel._replace(neighbours=tuple(neighbours), strides=tuple(strides)) if groups else kernel


def _is_short(extent: int, run: int, element: int) -> bool:
    size = extent * run
    ragged = extent <= _MAX_RAGGED_EXTENT and size % LANE_BYTES != 0
    return size <= _MAX_UNROLLED_RUN * element and (size < 2 * LANE_BYTES or ragged)


def _inner_length(run: int, narrowest_run: int, least: int) -> int:
    """Enough runs to fill whole lanes of the narrowest type, and whole cache lines where that takes few."""
    length = 1
    while length * run < least or length * narrowest_run % LANE_BYTES:
        length *= 2
    whole_lines = max(length, least // math.gcd(run, least))
    return whole_lines if whole_lines * run <= _MAX_RUN_BYTES else length


def _follow_source(box: Box, shape: _Shape, free: list[int], exact: bool) -> _Shape:
    """Where the inner loop skips through the source, add those of the `free` loops that use the elements in between.

    Short loops are unrolled, from the source's innermost. A long one ends the search, and may be transposed.
    """
    position = hardest_read(box)
    strides, itemsize = [abs(stride) for stride in box.reads[position].strides], box.read_dtypes[position].itemsize
    per_lane, skip = LANE_BYTES // itemsize, strides[shape.inner or 0]
    skips_far = skip > _MAX_CONSTANT_STEP * itemsize
    # A transpose of elements takes each one of the destination's run from a source row of its own.
    own_rows = all(strides[loop] > _FEW_CHANNELS * itemsize for loop in shape.unrolled)
    fills_squares = own_rows and math.prod(shape.extents(box)) % per_lane == 0
    rows = 1
    for stride, loop in sorted((strides[loop], loop) for loop in free if 0 < strides[loop] < skip):
        extent = box.extents[loop]
        if not exact and stride == itemsize and fills_squares and rows == 1:
            wide = extent >= per_lane or (extent >= _LEAST_TRANSPOSED and skips_far)
            if wide and (skip > _FEW_CHANNELS * itemsize or extent > _FEW_CHANNELS):
                height = floor_power_of_two(min(max(per_lane, _LEAST_TRANSPOSED), extent))
                return shape._replace(outer=loop, height=height)
        if not exact and skips_far and extent >= _MOST_PIXELS and stride < LANE_BYTES:
            channels = [(strides[channel], box.extents[channel] * itemsize) for channel in shape.unrolled]
            if channels == [(itemsize, stride)]:
                return _transposing_pixels(shape._replace(outer=loop), stride, per_lane, into_planes=rows > 1)
        too_long = rows * extent > _MAX_UNROLLED_ROWS or (skips_far and extent >= per_lane)
        if too_long or stride > _MAX_CONSTANT_STEP * itemsize:
            break
        shape, rows = shape._replace(unrolled=(*shape.unrolled, loop)), rows * extent
    return shape


def _transposing_pixels(shape: _Shape, pixel_bytes: int, per_lane: int, *, into_planes: bool) -> _Shape:
    """About a lane of pixels from each source row. Where pixels stay whole, enough rows to write a line if they can."""
    height = min(floor_power_of_two(LANE_BYTES * 3 // 2 // pixel_bytes), _MOST_PIXELS)
    per_line = 0 if LINE % pixel_bytes else LINE // pixel_bytes
    longest = 2 * per_lane if into_planes else max(per_lane, per_line)
    return shape._replace(length=min(shape.length, longest), height=height)


def _computes_on_spans(box: Box, inner: int) -> bool:
    """Reads that all skip alike can be combined first and picked from once, instead of once each."""
    steps = [read.strides[inner] for read in box.reads if read.strides[inner]]
    itemsize = box.dtype.itemsize
    alike = len(steps) > 1 and len(set(steps)) == 1 and steps[0] % itemsize == 0 and steps[0] != itemsize
    uniform = box.lanes == 1 and all(
        step.dtype.itemsize == itemsize and step.op != "address" for step in box.expression
    )
    return alike and uniform and abs(steps[0]) <= min(_MAX_SPREAD_BYTES, len(steps) * itemsize * 2)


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
    longest = max(order, key=box.extents.__getitem__, default=None)
    inner = next((loop for loop in order if box.extents[loop] >= _LEAST_THIN_EXTENT), longest)
    return _tile(box, _Shape(inner, 1), vector_bytes)


def reducing_tile(box: Box, accumulators: int, reduce: str, vector_bytes: int) -> Tile:
    """A tile along the last reducing loop, with one index for each accumulator."""
    tile = _tile(box, _Shape(box.reducing[-1], accumulators), vector_bytes)
    return tile._replace(kernel=_with_neighbours(tile.kernel._replace(reduce=reduce), box, box.reducing[-1]))


def totals_tile(box: Box, vector_bytes: int) -> Tile:
    """A tile of totals that lie side by side, for a box whose expression updates them. It writes nothing twice."""
    tile = choose_tile(box, vector_bytes, exact=True)
    if tile.loops[0] in box.reducing:  # only the last may be the innermost, or the order of terms would change
        return _tile(box, _Shape(box.reducing[-1], 1), vector_bytes)
    return tile


def scanning_tile(
    box: Box, loops: tuple[int | None, ...], extents: tuple[int, ...], scan: tuple[int, ...], vector_bytes: int
) -> Tile:
    """A tile of these extents on these loops. The destination's strides are compiled in as a read's are."""
    shape = _Shape(loops[0], extents[0], tuple([loop or 0 for loop in loops[2:]]), loops[1], extents[1])
    kernel, size = _tile(box, shape, vector_bytes).kernel, box.dtype.itemsize
    steps = [None if loop is None or n == 1 else box.dest.strides[loop] for loop, n in zip(loops, extents)]
    dest = tuple(
        [None if step is None or abs(step) > _MAX_CONSTANT_STEP * size or step % size else step for step in steps]
    )
    return Tile(kernel._replace(strides=(dest, *kernel.strides[1:]), scan=scan), loops)


def line_tile(box: Box, inner: int | None, vector_bytes: int) -> Tile:
    """A tile on one loop that suits any extent and any strides on the others, and writes nothing twice."""
    element = box.dtype.itemsize * box.lanes
    contiguous = inner is not None and box.dest.strides[inner] == element
    length = max(vector_bytes // element, 1) if contiguous else 1
    tile = _tile(box, _Shape(inner, floor_power_of_two(length)), vector_bytes, exact=True)
    return tile._replace(kernel=tile.kernel._replace(bases=tuple(range(len(box.accesses)))))


def _tile(
    box: Box, shape: _Shape, vector_bytes: int, *, in_run: Sequence[int] = (), exact: bool = False, spread: bool = False
) -> Tile:
    """`in_run` are the unrolled loops that lie inside the inner loop in the destination."""
    loops, extents = (shape.inner, shape.outer, *shape.unrolled), shape.extents(box)

    def compiled_in(access: Access, itemsize: int) -> tuple[int | None, ...]:
        limit = max(_MAX_CONSTANT_STEP * itemsize, _MAX_SPREAD_BYTES * spread)
        found = [None if loop is None or n == 1 else access.strides[loop] for loop, n in zip(loops, extents)]
        found = [None if stride is None or abs(stride) > limit or stride % itemsize else stride for stride in found]
        if abs(found[1] or 0) == itemsize and found[0] not in (0, itemsize):
            return None, found[1], *[None] * len(shape.unrolled)  # every other loop picks a row of the square
        return tuple(found)

    contiguous = {*in_run, shape.inner} if shape.length > 1 else set(in_run)
    dest = tuple([box.dest.strides[loop] if loop is not None and loop in contiguous else None for loop in loops])
    reads = [compiled_in(read, dtype.itemsize) for read, dtype in zip(box.reads, box.read_dtypes)]
    tables = [compiled_in(table, WORD) for table in box.tables]
    lookups = tuple([tuple([position for position, _ in access.lookups]) for access in (box.dest, *box.reads)])
    first: dict[object, int] = {}
    bases = (0, *[first.setdefault((a.buffer, a.strides), at) for at, a in enumerate(box.accesses[1:], 1)])
    exact = exact and shape.length > 1
    kernel = Kernel(box.expression, extents, (dest, *reads, *tables), lookups, bases, vector_bytes, exact, spread)
    return Tile(kernel, loops)
