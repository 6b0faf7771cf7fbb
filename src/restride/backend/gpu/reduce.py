"""A reduce stage as launches, one for each box in order, and how a box's terms are shared among threads.

The order of terms is the plan's, so threads share only what that order leaves independent:

- Each accumulator of a total has a thread of its own. Such a *team* reads neighbouring terms, and combines its
  accumulators by shuffles within a warp. With one accumulator, neighbouring threads own neighbouring totals.
- Where that leaves most of a device idle, all the warps of a group compute terms into shared memory, from which the
  first warp combines them in order.
"""

import math

from restride.backend.gpu.launches import Launch, families_of, halves, launch_of
from restride.backend.gpu.mapping import Mapped, narrowed
from restride.backend.gpu.variants import GROUP, WARP, Variant
from restride.backend.lowering import lower_term
from restride.plan.boxes import main_read, with_loops
from restride.plan.model import Box, Plan, ReduceStage

_BUSY_FROM_THREADS = 1 << 15
_STAGED_FROM_STEPS = 32  # fewer do not pay for the barriers
_TERMS_IN_FLIGHT, _UNROLLED_STEPS = 4, 256


def reduce_launches(plan: Plan, stage: ReduceStage, native_half: bool) -> list[Launch]:
    launches = []
    for unlowered, accumulators in zip(stage.boxes, stage.accumulators):
        box = lower_term(unlowered, native_half=native_half)
        reducing, buffers = box.reducing, sorted({access.buffer for access in box.accesses})
        totals = with_loops(box, _along_the_source(unlowered))
        team = min(accumulators, WARP)
        steps = box.extents[reducing[-1]] // accumulators if reducing else 1
        is_staged = math.prod(totals.extents) * team < _BUSY_FROM_THREADS and steps >= _STAGED_FROM_STEPS
        variant = Variant(
            "reduce",
            families_of(plan, [box], buffers)[0],
            repeats=min(max(_UNROLLED_STEPS // len(box.expression), 1), _TERMS_IN_FLIGHT),
            axes=len(reducing),
            team=team,
            warps=GROUP // WARP if is_staged else 1,
            reduce=stage.reduce,
            accumulators=accumulators,
        )
        trailer: list[int] = []
        for loop in reducing:
            trailer += box.extents[loop], *[half for access in box.accesses for half in halves(access.strides[loop])]
        mapped = [Mapped(part, variant, trailer=tuple(trailer)) for part in narrowed(totals)]
        launches.append(launch_of(mapped, [], buffers))
    return launches


def _along_the_source(box: Box) -> list[int]:
    """The loops over totals, with the main read's shortest stride last: there are many reads for each write."""
    strides = box.reads[main_read(box)].strides
    return sorted(range(len(box.reducing), len(box.extents)), key=lambda loop: -(abs(strides[loop]) or math.inf))
