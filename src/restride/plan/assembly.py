"""Drafts whose pieces are all finished, turned into the stages of a plan."""

from collections.abc import Sequence

from restride._support.dtypes import is_inexact
from restride._support.reductions import REDUCTION_BY
from restride.plan.aliasing import Alias, Aliasing
from restride.plan.boxes import join_siblings, sharing_lanes
from restride.plan.buffers import Buffers
from restride.plan.finishing import box_of
from restride.plan.halos import with_halo_groups
from restride.plan.halos.machines import Machine
from restride.plan.merging import accumulate_stage
from restride.plan.model import Stage, WriteStage
from restride.plan.piece import ORDERED, Draft, merge_neighbours
from restride.plan.reductions import reduce_stages
from restride.plan.resampling import resample_stage, with_readers_joined
from restride.plan.scanning import scan_stages
from restride.plan.sharing import with_shared_reads


def stages_of(
    drafts: Sequence[Draft], buffers: Buffers, aliases: Sequence[Alias], machine: Machine | None
) -> list[Stage]:
    """`drafts` are in the order in which they can run. With a `machine`, stages may form halo groups."""
    aliasing = Aliasing(aliases, buffers)
    stages = [stage for draft in drafts for stage in _stages(draft, buffers, aliasing)]
    shared = with_shared_reads(stages, buffers) if len(stages) > 1 else stages
    if aliases:  # only a stage with one destination can be sent through a temporary
        safe = len(shared) < len(stages) and aliasing.is_safe(aliasing.ordered(shared))
        stages = aliasing.ordered(shared if safe else stages)
    else:
        stages = with_readers_joined(shared, buffers)
    if machine is not None and (aliases or len(stages) > 1):
        stages = with_halo_groups(stages, buffers, aliasing, machine)
    return aliasing.resolved(stages) if aliases else stages


def _stages(draft: Draft, buffers: Buffers, aliasing: Aliasing) -> list[Stage]:
    buffer = buffers[draft.buffer]
    pieces = merge_neighbours(draft.finished) if len(draft.finished) > 1 else draft.finished
    boxes = [box_of(piece, buffers) for piece in pieces]
    if any(ORDERED in piece.tags for piece in pieces):
        return scan_stages(pieces, boxes, buffers)
    if draft.merging is not None:
        (box,) = boxes
        return [accumulate_stage(box, buffer.strides, draft.merging)]
    if draft.resampling is not None:
        (box,) = boxes
        return [resample_stage(box, draft.resampling, buffers)]
    if draft.reduction is not None:
        reduce, dtype = REDUCTION_BY[draft.reduction.op], draft.reduction.dtype
        reduce = "max" if reduce == "sum" and dtype.kind == "b" else reduce
        rounds = reduce == "sum" and is_inexact(dtype) and buffer.dtype.itemsize <= dtype.itemsize
        return reduce_stages(draft.buffer, boxes, reduce, buffers, rounds=rounds)
    needed = [box for box in boxes if not aliasing.changes_nothing(box)] if aliasing.outputs else boxes
    if not needed:
        return []
    joined = join_siblings(needed)
    if draft.shares_lanes:
        joined = list(map(sharing_lanes, joined))
    return [WriteStage(draft.buffer, tuple(joined), partial=len(needed) < len(boxes))]
