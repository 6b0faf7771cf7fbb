"""How each box is laid over threads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from restride._support.layout import ceil_div
from restride.backend.gpu.variants import MASKED_READS, TILE_HEIGHT, TILE_WIDTH, VECTOR_BYTES, Family, Variant
from restride.plan.boxes import canonical, main_read, reversed_loop, section
from restride.plan.model import Access, Box

_SPAN_LIMIT = 2**31 - 2**20  # with room for a group that starts at the last item
_BYTES_IN_FLIGHT = 64  # for each thread
LOADS_IN_FLIGHT = 36
_PATTERN_BYTES, _PATTERN_REPEATS = 8, 8
_LEAST_TILE_SIDE = 12


class Mapped(NamedTuple):
    """A box with its variant, and the loops on which a thread takes several elements."""

    box: Box
    variant: Variant
    inner: int | None = None
    repeat: int | None = None
    aligned: int = 0
    """A bit for each read that may be loaded as a vector."""
    trailer: tuple[int, ...] = ()
    """Words that end its record."""

    def item_loops(self) -> list[tuple[int, int]]:
        """For each loop, how many items lie along it and how many indices apart they are."""
        variant, loops = self.variant, [(extent, 1) for extent in self.box.extents]
        steps = (TILE_WIDTH, TILE_HEIGHT) if variant.mode == "tiled" else (variant.width, 1)
        for loop, step in zip((self.inner, self.repeat), steps):
            if loop is not None and step > 1:
                loops[loop] = ceil_div(loops[loop][0], step), step
        if self.repeat is not None and variant.mode != "tiled":
            count, step = loops[self.repeat]
            loops[self.repeat] = ceil_div(count, variant.repeats), step
        return loops


def narrowed(box: Box) -> Iterator[Box]:
    """Parts of a box in each of which every offset, and the number of elements, fits 31 bits."""
    spans = [[abs(stride) * (n - 1) for n, stride in zip(box.extents, access.strides)] for access in box.accesses]
    widest = max(spans, key=sum)
    if sum(widest) < _SPAN_LIMIT:
        yield box
        return
    loop = widest.index(max(widest))
    for start, stop in ((0, box.extents[loop] // 2), (box.extents[loop] // 2, box.extents[loop])):
        yield from narrowed(section(box, loop, start, stop))


def linear_variants(family: Family) -> list[Variant]:
    """The scalar body, then the vector body if there is one. A kernel holds both, since alignment varies by shape."""
    reads = [step for step in family.expression if step.op == "read"]
    moving = [step.dtype.itemsize for step in reads if family.walkers[step.args[0] + 1] is not None]
    last = family.expression[-1]
    element = last.dtype.itemsize * (len(last.args) if last.op == "interleave" else 1)
    width = VECTOR_BYTES // max([element, *moving]) if element & (element - 1) == 0 else 1
    scalar = Variant("linear", family, repeats=min(max(LOADS_IN_FLIGHT // max(len(moving), 1), 1), 8))
    if any(step.op == "store" for step in family.expression):  # neighbouring threads then store to neighbours
        return [scalar]
    if width <= 1 or width * len(moving) > 2 * LOADS_IN_FLIGHT:
        return [scalar]
    repeats = min(_BYTES_IN_FLIGHT // (width * max(sum(moving), element)), LOADS_IN_FLIGHT // width)
    return [scalar, scalar._replace(width=width, repeats=max(repeats, 1))]


def map_plainly(box: Box, family: Family) -> Mapped:
    """One element for each thread, which is the least code."""
    return _linear(box, Variant("linear", family))


def map_pattern(box: Box, family: Family) -> Mapped:
    """A box from `patterns`. A thread looks up its place in the cell once, and repeats over cells."""
    inner, width = len(box.extents) - 1, max(_PATTERN_BYTES // box.dtype.itemsize, 1)
    return _steadied(Mapped(box, Variant("linear", family, min(width, 4), _PATTERN_REPEATS), inner, inner - 1))


def _steadied(mapped: Mapped) -> Mapped:
    """Compile in the strides that are 0, so that what does not change is loaded once."""
    walkers = zip(mapped.variant.family.walkers, mapped.box.accesses)
    loops = list(enumerate((mapped.inner, mapped.repeat)))
    steady = {(walker, n) for walker, access in walkers for n, loop in loops if not access.strides[loop or 0]}
    return mapped._replace(variant=mapped.variant._replace(steady=tuple(sorted(steady, key=repr))))


def map_box(box: Box, family: Family, addresses: Mapping[int, int]) -> list[Mapped]:
    """`addresses` has each buffer's address modulo the sector size."""
    scalar, *vector = linear_variants(family)
    if not box.extents:
        return [Mapped(box, scalar)]
    inner = len(box.extents) - 1
    contiguous = box.dest.strides[inner] == box.dtype.itemsize * box.lanes
    if contiguous and (tiled := _tiled(box, family)):
        return [tiled]
    width = vector[0].width if vector else 1
    size = width * box.dest.strides[inner]
    rows_align = contiguous and not any(stride % size for stride in box.dest.strides[:-1])
    if width == 1 or not rows_align or (addresses[box.dest.buffer] + box.dest.offset) % box.dest.strides[inner]:
        return [_linear(box, scalar)]
    # The ends that do not fill a vector go to the scalar body.
    extent, head = box.extents[inner], -(addresses[box.dest.buffer] + box.dest.offset) % size // box.dest.strides[inner]
    tail = extent - (extent - head) % width
    if tail - head < (width if (head, tail) == (0, extent) else 16 * width):
        return [_linear(box, scalar)]
    body = section(box, inner, head, tail)
    ends = [_linear(canonical(section(box, inner, a, b)), scalar) for a, b in ((0, head), (tail, extent)) if a < b]
    return [_vectorised(body, vector[0], addresses) or _linear(body, scalar), *ends]


def _tiled(box: Box, family: Family) -> Mapped | None:
    """A transpose: the main read is nearly contiguous along an outer loop, and far from it along the inner one."""
    position = main_read(box)
    read, itemsize, inner = box.reads[position], box.read_dtypes[position].itemsize, len(box.extents) - 1
    along = [
        loop for loop in range(inner) if 0 < abs(read.strides[loop]) <= 2 * itemsize < abs(read.strides[inner]) // 4
    ]
    along = [loop for loop in along if min(box.extents[loop], box.extents[inner]) >= _LEAST_TILE_SIDE]
    if not along or box.tables or len(box.expression) > 32:
        return None
    return Mapped(
        box, Variant("tiled", family, transposed=position), inner, min(along, key=lambda loop: abs(read.strides[loop]))
    )


def _vectorised(box: Box, variant: Variant, addresses: Mapping[int, int]) -> Mapped | None:
    """For a destination that is aligned for vectors: planes, or a linear body, or None where scalars are faster."""
    inner, dtypes = len(box.extents) - 1, box.read_dtypes

    def is_aligned(read: Access, size: int, others: Sequence[int]) -> bool:
        steps = [addresses[read.buffer] + read.offset, *[read.strides[loop] for loop in others]]
        return not any(step % size for step in [*steps, *[step for _, step in read.lookups]])

    looked_up = any(table.strides[inner] for table in box.tables)
    aligned = [
        not looked_up
        and read.strides[inner] == dtype.itemsize
        and is_aligned(read, variant.width * dtype.itemsize, range(inner))
        for read, dtype in zip(box.reads, dtypes)
    ]
    bits = sum(flag << position for position, flag in enumerate(aligned[:MASKED_READS]))
    position = main_read(box)
    read, itemsize = box.reads[position], dtypes[position].itemsize
    for loop in range(inner):
        channels, others = box.extents[loop], [other for other in range(inner) if other != loop]
        if channels > 4 or (abs(read.strides[loop]), read.strides[inner]) != (itemsize, channels * itemsize):
            continue
        forward = box if read.strides[loop] > 0 else reversed_loop(box, loop)
        if not box.tables and is_aligned(forward.reads[position], variant.width * itemsize, others):
            planes = variant._replace(mode="planes", repeats=channels, transposed=position)
            return _steadied(Mapped(forward, planes, inner, loop, bits))
    # Neighbouring threads' single loads would lie so far apart that each took a cache access of its own.
    if not aligned[position] and variant.width * abs(read.strides[inner]) > 2 * VECTOR_BYTES:
        return None
    return _linear(box, variant)._replace(aligned=bits)


def _linear(box: Box, variant: Variant) -> Mapped:
    """The repeat loop is the innermost that wastes few threads, and leaves them long runs of the destination."""
    if not box.extents:
        return Mapped(box, variant)
    inner = len(box.extents) - 1
    counts = [*box.extents[:-1], box.extents[inner] // variant.width]

    def cost(loop: int) -> tuple[bool, float, int]:
        threads = ceil_div(counts[loop], variant.repeats)
        waste = threads * variant.repeats / counts[loop]
        return threads * math.prod(counts[loop + 1 :]) < min(128, math.prod(counts) // 16), max(waste, 1.15), -loop

    return Mapped(box, variant, inner, min(range(len(counts)), key=cost))
