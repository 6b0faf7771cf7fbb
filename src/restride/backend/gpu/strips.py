"""A halo group as one launch. A group of threads takes one strip through all its stages, in shared memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from restride.backend.gpu.launches import Launch, halves
from restride.backend.gpu.mapping import LOADS_IN_FLIGHT, narrowed
from restride.backend.gpu.variants import GROUP, RUN_COUNTS, WARP, Family, Variant, magic
from restride.backend.lowering import lower
from restride.plan.boxes import canonical
from restride.plan.model import Box, Expression, GroupStage, Plan, Strides

_WORKSPACE_STEP = 4 << 10  # bytes, so that similar shapes share a kernel
_MOST_REPEATS = 4

_Kind: TypeAlias = tuple[Expression, tuple[bool, ...]]


class _Part(NamedTuple):
    """A box in one strip. `moves` has each operand's strides from strip to strip."""

    box: Box
    moves: tuple[Strides, ...]
    held: tuple[bool, ...]

    @property
    def kind(self) -> _Kind:
        return self.box.expression, self.held


def strip_launch(plan: Plan, group: GroupStage, native_half: bool) -> Launch:
    cuts = len(group.runs[0].counts)
    runs = [
        [[part for box in stage.boxes for part in _parts(plan, box, cuts, native_half)] for stage in run.stages]
        for run in group.runs
    ]
    alike: defaultdict[_Kind, list[_Part]] = defaultdict(list)
    for part in [part for run in runs for stage in run for part in stage]:
        alike[part.kind].append(part)
    buffers = arrays_of(plan, group)
    workspace = group.workspace_bytes + -group.workspace_bytes % _WORKSPACE_STEP
    variants = {kind: _variant(parts, buffers, workspace) for kind, parts in alike.items()}
    numbers = {kind: number for number, kind in enumerate(variants)}

    headers: list[int] = []
    words: list[int] = []
    strips = 0
    for run, stages in zip(group.runs, runs):
        records_at = len(runs) * (RUN_COUNTS + cuts) + len(words)
        headers += strips, strips + run.strips, records_at, len(stages), *run.counts
        strips += run.strips
        for parts in stages:
            words.append(len(parts))
            thread = 0  # each box begins at another warp, so that thin ones run side by side
            for part in parts:
                items, kind = math.prod(part.box.extents), part.kind
                body = [items, thread % GROUP, *_record_body(part, variants[kind], buffers)]
                words += numbers[kind], 2 + len(body), *body
                thread += items + -items % WARP
    return Launch(tuple(variants.values()), buffers, np.array(headers + words, np.int64).astype(np.int32), strips, 1)


def arrays_of(plan: Plan, group: GroupStage) -> list[int]:
    """The buffers that lie in the device's memory."""
    used = {a.buffer for run in group.runs for stage in run.stages for box in stage.boxes for a in box.accesses}
    return sorted([buffer for buffer in used if plan.buffers[buffer].role != "strip"])


def _parts(plan: Plan, box: Box, cuts: int, native_half: bool) -> Iterator[_Part]:
    for lowered in lower(box, native_half=native_half):
        accesses = lowered.accesses
        moves = tuple([access.strides[:cuts] for access in accesses])
        held = tuple([plan.buffers[access.buffer].role == "strip" for access in accesses])
        first = lowered.with_accesses(lowered.extents[cuts:], [a.moved(a.offset, a.strides[cuts:]) for a in accesses])
        yield from [_Part(canonical(part), moves, held) for part in narrowed(first)]


def _variant(parts: Sequence[_Part], buffers: list[int], workspace: int) -> Variant:
    """One body for all parts of a kind, so operands share a walker only if they move alike in every part."""
    expression, held = parts[0].kind
    numbers: dict[object, int] = {}
    slots, walkers = list[int | None](), list[int | None]()
    for operand, is_held in enumerate(held):
        own = {part.box.accesses[operand].buffer for part in parts}
        slots.append(None if is_held or len(own) > 1 else buffers.index(*own))
        strides = tuple([part.moves[operand] + part.box.accesses[operand].strides for part in parts])
        stands = operand > 0 and not any(map(any, strides))
        walkers.append(None if stands else numbers.setdefault((is_held, strides), len(numbers)))
    # Only loads from the device's memory are slow enough to need several items in flight.
    loads = sum([not is_held and walker is not None for is_held, walker in zip(held[1:], walkers[1:])])
    is_thin = all(math.prod(part.box.extents) <= 2 * GROUP for part in parts)
    return Variant(
        "strip",
        Family(expression, tuple(slots), tuple(walkers), ()),
        repeats=1 if is_thin or not loads else min(max(LOADS_IN_FLIGHT // loads, 1), _MOST_REPEATS),
        axes=max(1, *[len(part.box.extents) for part in parts]),
        held=held,
        cuts=len(parts[0].moves[0]),
        workspace=workspace,
    )


def _record_body(part: _Part, variant: Variant, buffers: list[int]) -> list[int]:
    """A record from its operands on, as `variants` lays it out."""
    box, accesses, words = part.box, part.box.accesses, list[int]()
    for access, is_held in zip(accesses, part.held):
        words += 0 if is_held else buffers.index(access.buffer), *halves(access.offset)
    leaders = variant.family.leaders
    words += [half for operand in leaders for move in part.moves[operand] for half in halves(move)]
    for loop in range(len(box.extents) - 1, len(box.extents) - 1 - variant.axes, -1):
        extent = box.extents[loop] if loop >= 0 else 1
        words += extent, *magic(extent), *[accesses[operand].strides[loop] if loop >= 0 else 0 for operand in leaders]
    return words
