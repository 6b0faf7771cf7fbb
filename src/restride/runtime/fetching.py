"""A result that is just a large region of a stored array is fetched into place, so that it is not held twice."""

import itertools
import math

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.arrays import Stored
from restride.plan.model import Buffer, Plan, WriteStage

BLOCK_BYTES = 16 << 20


def copied_region(plan: Plan) -> Buffer | None:
    """The region that is the plan's one result, element for element, if it is larger than a block."""
    if len(plan.stages) != 1 or not isinstance(plan.stages[0], WriteStage) or len(plan.stages[0].boxes) != 1:
        return None
    (box,) = plan.stages[0].boxes
    region, outputs = plan.buffers[box.reads[0].buffer], plan.with_role("output")
    copies = len(box.expression) == len(outputs) == 1 and box.reads[0][1:] == box.dest[1:]
    return region if copies and region.role == "region" and region.nbytes == outputs[0].nbytes > BLOCK_BYTES else None


def fetch_into(result: Array, source: Stored, copy: Buffer) -> None:
    """Fill a dense array from a `Stored` view, block by block."""
    target = result.reshape(copy.shape)
    for block in itertools.product(*_cuts(source, copy)):
        there = [range(axis.start, axis.stop, axis.step)[part] for axis, part in zip(copy.region, block)]
        target[block] = source.read(tuple(slice(cells.start, cells[-1] + 1, cells.step) for cells in there))


def block_bytes(source: Stored, copy: Buffer) -> int:
    """The most that `fetch_into` holds at one time."""
    longest = [max(part.stop - part.start for part in parts) for parts in _cuts(source, copy)]
    return math.prod(longest) * copy.dtype.itemsize


def _cuts(source: Stored, copy: Buffer) -> list[list[slice]]:
    """The blocks along each axis. Each takes whole chunks of the storage, so that none is decoded twice."""
    chunks = getattr(source.array, "chunks", None)
    if not isinstance(chunks, tuple) or [*map(type, chunks)] != [int] * len(copy.shape):
        chunks = (1,) * len(copy.shape)
    least = [min(ceil_div(chunk, axis.step), n) for chunk, axis, n in zip(chunks, copy.region, copy.shape)]
    room = BLOCK_BYTES // (math.prod(least) * copy.dtype.itemsize)
    cuts: list[list[slice]] = []
    for chunk, axis, extent, unit in reversed(list(zip(chunks, copy.region, copy.shape, least))):
        width = max(room, 1) * max(chunk, axis.step // chunk * chunk)
        borders = range(axis.start // width * width + width, axis.stop, width) if room * unit < extent else ()
        edges = sorted({0, *[ceil_div(border - axis.start, axis.step) for border in borders], extent})
        cuts.insert(0, list(itertools.starmap(slice, itertools.pairwise(edges))))
        room //= ceil_div(extent, unit)
    return cuts
