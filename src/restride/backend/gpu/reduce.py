"""A reduce stage as launches, one for each box in order. A thread owns one total, and walks its terms."""

from restride.backend.gpu.launches import Launch, families_of, halves, launch_of
from restride.backend.gpu.mapping import Mapped, narrowed
from restride.backend.gpu.variants import Variant
from restride.backend.lowering import lower_term
from restride.plan.boxes import with_loops
from restride.plan.model import Plan, ReduceStage


def reduce_launches(plan: Plan, stage: ReduceStage, native_half: bool) -> list[Launch]:
    launches = []
    for box, accumulators in zip(stage.boxes, stage.accumulators):
        box = lower_term(box, native_half=native_half)
        reducing, buffers = box.reducing, sorted({access.buffer for access in box.accesses})
        (family,) = families_of(plan, [box], buffers)
        variant = Variant("reduce", family, axes=len(reducing), reduce=stage.reduce, accumulators=accumulators)
        trailer: list[int] = []
        for loop in reducing:
            trailer += box.extents[loop], *[half for access in box.accesses for half in halves(access.strides[loop])]
        totals = with_loops(box, range(len(reducing), len(box.extents)))
        mapped = [Mapped(part, variant, trailer=tuple(trailer)) for part in narrowed(totals)]
        launches.append(launch_of(mapped, [], buffers))
    return launches
