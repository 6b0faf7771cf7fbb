"""An accumulate stage as a gather: one thread owns each cell, and walks the patches of the cell's bin."""

import math

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.backend.gpu.launches import Launch, families_of, launch_of
from restride.backend.gpu.mapping import Mapped, narrowed
from restride.backend.gpu.variants import Variant
from restride.backend.lowering import lower
from restride.plan.accumulate import Patches, binned, identity, patches
from restride.plan.boxes import canonical, combining
from restride.plan.model import Access, AccumulateStage, Plan

_MAX_BINS = 1 << 20
_MAX_BIN_SHIFT = 30  # so that a cell's distance from a patch in its bin fits 32 bits


def gather_launches(
    plan: Plan, stage: AccumulateStage, starts: Array | None, native_half: bool
) -> tuple[list[Launch], Array]:
    """The launch, and the contents of one further buffer that it reads, whose position is after the plan's."""
    (box,) = lower(combining(stage.box, stage.reduce), native_half=native_half)
    stage, extra = stage._replace(box=box), len(plan.buffers)
    terms = [position for position, read in enumerate(box.reads) if read.buffer != stage.buffer]
    bins = _bins(patches(stage, starts), [axis.size for axis in stage.axes], terms)
    constants = b"".join(
        value.tobytes().ljust(-value.itemsize % 8 + value.itemsize) for value in (stage.fill, identity(stage))
    )

    free, axes = stage.free_loops, stage.axes

    def over_cells(buffer: int, offset: int, strides: list[int], merged: list[int] | None = None) -> Access:
        return Access(buffer, offset, (*[strides[loop] for loop in free], *(merged or [0] * len(axes))))

    nowhere = [0] * len(box.extents)
    # An element of several words has a last loop over them, which the constants follow too.
    words = [*nowhere[:-1], box.dtype.itemsize * (box.dtype.itemsize * box.lanes < stage.fill.itemsize)]
    # The fill and the identity, then the bins' table. Each merged coordinate is the distance of an operand from that.
    others = [over_cells(extra, bins.nbytes + at, words) for at in (0, len(constants) // 2)]
    others += [over_cells(extra, 0, nowhere, [int(a == b) for b in range(len(axes))]) for a in range(-1, len(axes))]
    cells = box._replace(
        extents=(*[box.extents[loop] for loop in free], *[axis.size for axis in axes]),
        dest=over_cells(stage.buffer, 0, list(box.dest.strides), [axis.dest_stride for axis in axes]),
        reads=tuple(over_cells(read.buffer, 0, list(read.strides)) for read in box.reads),
        tables=tuple(others),
    )
    boxes = list(narrowed(canonical(cells)))
    buffers = sorted({access.buffer for access in cells.accesses})
    mapped = [
        Mapped(part, Variant("gather", family, axes=len(axes)))
        for part, family in zip(boxes, families_of(plan, boxes, buffers))
    ]
    return [launch_of(mapped, [], buffers)], np.concatenate([bins, np.frombuffer(constants, np.int64)])


def _bins(found: Patches, sizes: list[int], terms: list[int]) -> Array:
    """Each axis's number of bins and their extent's logarithm, where each bin's patches begin, and the patches."""
    spans = np.median((found.count - 1) * found.step + 1, axis=0).tolist() if len(found.start) else sizes
    # Bins of half a patch list few that miss a given cell. Patches that cover all the axis need no bins on it.
    shifts = [
        size.bit_length() if 4 * span > 3 * size else max(int(span).bit_length() - 2, 0)
        for span, size in zip(spans, sizes)
    ]
    while math.prod(ceil_div(size, 1 << shift) for size, shift in zip(sizes, shifts)) > max(
        _MAX_BINS, len(found.start)
    ):
        shifts = [shift + 1 for shift in shifts]
    shifts = [min(shift, _MAX_BIN_SHIFT) for shift in shifts]
    found, edges = binned(found, sizes, [1 << shift for shift in shifts])
    count = len(found.start)
    places = np.stack([found.start, found.count, np.where(found.count > 1, found.step, 1)], axis=2)
    reads = np.concatenate([found.offset[:, None], found.stride], axis=1).transpose(0, 2, 1)[:, terms]
    rows = np.concatenate([part.reshape(count, math.prod(part.shape[1:])) for part in (places, reads)], axis=1)
    header = [word for size, shift in zip(sizes, shifts) for word in (ceil_div(size, 1 << shift), shift)]
    return np.concatenate([header, len(header) + len(edges) + edges * rows.shape[1], rows.reshape(-1)]).astype(np.int64)
