"""A scan stage as launches, one for each box in order. A thread owns one total, and walks its terms."""

from restride.backend.gpu.launches import Launch, families_of, halves, launch_of
from restride.backend.gpu.mapping import Mapped, narrowed
from restride.backend.gpu.variants import Variant
from restride.backend.lowering.scans import lower_scan
from restride.plan.boxes import without_loop
from restride.plan.model import Plan, ScanStage


def scan_launches(plan: Plan, stage: ScanStage, native_half: bool) -> list[Launch]:
    launches = []
    for unlowered, end in zip(stage.boxes, stage.ends):
        box, totals = lower_scan(unlowered, stage.totals, native_half=native_half)
        buffers = sorted({access.buffer for access in box.accesses})
        variant = Variant("scan", families_of(plan, [box], buffers)[0], totals=totals)
        numbers = box.extents[0], end, *[access.strides[0] for access in box.accesses]
        trailer = tuple([half for number in numbers for half in halves(number)])
        mapped = [Mapped(part, variant, trailer=trailer) for part in narrowed(without_loop(box, 0))]
        launches.append(launch_of(mapped, [], buffers))
    return launches
