"""Mapped boxes as launches: the kernel's variants, its arguments, and the table of records."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.layout import ceil_div
from restride.backend.gpu.mapping import Mapped, linear_variants, map_box, map_pattern, map_plainly, narrowed
from restride.backend.gpu.patterns import Patterns
from restride.backend.gpu.variants import GROUP, Family, Variant, magic
from restride.plan.boxes import canonical
from restride.plan.model import Box, Expression, Plan

_MAX_BUFFERS = 100  # where a device takes more, the choice among them would only slow each thread
# Compile time grows faster than a kernel's length, and dozens of unrolled bodies would take minutes.
_EXPRESSIONS_PER_KERNEL, _UNROLLED_EXPRESSIONS = 12, 6
_ROUND_BYTES = 2 << 20
_MAX_ROUNDS = 65535


class Launch(NamedTuple):
    """The grid is `groups` by `rounds`. Each round does its share of every box, so that boxes which write into the
    same cache lines, or read the same source, run at about the same time.

    `table` has the place of each group's record, and then the records.
    """

    variants: tuple[Variant, ...]
    buffers: list[int]
    table: Array
    groups: int
    rounds: int


def write_launches(
    plan: Plan, boxes: list[Box], addresses: Mapping[int, int], most_buffers: int
) -> tuple[list[Launch], Array]:
    """One launch, unless there are too many buffers or expressions for one, and the contents of a further buffer."""
    patterns = Patterns(len(plan.buffers), addresses[boxes[0].dest.buffer])
    plain, patterned = patterns.rewrite(boxes)
    parts = [canonical(part) for box in plain for part in narrowed(box)]
    parts += [part for box in patterned for part in narrowed(box)]
    ranks, launches = _ranked_expressions(parts), []
    for first in range(0, len(ranks), _EXPRESSIONS_PER_KERNEL):
        share = [box for box in parts if 0 <= ranks[box.expression] - first < _EXPRESSIONS_PER_KERNEL]
        for batch, buffers in _batches(share, min(most_buffers, _MAX_BUFFERS)):
            mapped, spare = [], set()
            for box, family in zip(batch, families_of(plan, batch, buffers)):
                if any(access.buffer == len(plan.buffers) for access in box.accesses):
                    mapped.append(map_pattern(box, family))
                elif ranks[box.expression] >= _UNROLLED_EXPRESSIONS:
                    mapped.append(map_plainly(box, family))
                else:
                    mapped += map_box(box, family, addresses)
                    spare.update(linear_variants(family))
            launches.append(launch_of(mapped, spare, buffers))
    return launches, patterns.contents


def _ranked_expressions(boxes: Sequence[Box]) -> dict[Expression, int]:
    """Each expression's rank by the bytes that it writes, from 0 for the most."""
    written: Counter[Expression] = Counter()
    for box in boxes:
        written[box.expression] += box.bytes_written
    return {expression: rank for rank, (expression, _) in enumerate(written.most_common())}


def _batches(boxes: Sequence[Box], most: int) -> Iterator[tuple[list[Box], list[int]]]:
    batch: list[Box] = []
    buffers: set[int] = set()
    for box in boxes:
        used = {access.buffer for access in box.accesses}
        if batch and len(buffers | used) > most:
            yield batch, sorted(buffers)
            batch, buffers = [], set()
        batch.append(box)
        buffers |= used
    yield batch, sorted(buffers)


def families_of(plan: Plan, boxes: Sequence[Box], buffers: list[int]) -> list[Family]:
    """Each box's family. A slot is compiled in where every box of the family has the same."""
    shapes: list[Family] = []
    slots: dict[Family, list[int | None]] = {}
    for box in boxes:
        lookups = tuple([tuple([table for table, _ in access.lookups]) for access in (box.dest, *box.reads)])
        shapes.append(Family(box.expression, (), _walkers(plan, box), lookups))
        own = [buffers.index(access.buffer) for access in box.accesses]
        slots[shapes[-1]] = [a if a == b else None for a, b in zip(own, slots.get(shapes[-1], own))]
    return [family._replace(slots=tuple(slots[family])) for family in shapes]


def _walkers(plan: Plan, box: Box) -> tuple[int | None, ...]:
    """The destination has walker 0 to itself. A 0-d array has none, unless a loop or a table steps over its words."""
    numbers: dict[object, int] = {}
    walkers: list[int | None] = [0]
    for access in box.accesses[1:]:
        is_scalar = access.buffer < len(plan.buffers) and not plan.buffers[access.buffer].shape
        if is_scalar and not any(access.strides) and not access.lookups:
            walkers.append(None)
        else:
            walkers.append(numbers.setdefault((access.buffer, access.strides), len(numbers) + 1))
    return tuple(walkers)


def launch_of(mapped: Sequence[Mapped], spare: Iterable[Variant], buffers: list[int]) -> Launch:
    """`spare` variants are compiled in although no box uses them now."""
    variants = tuple(sorted({*spare, *[item.variant for item in mapped]}, key=repr))
    written = sum(item.box.bytes_written for item in mapped)
    rounds = min(ceil_div(written, max(_ROUND_BYTES, len(mapped) << 15)), _MAX_ROUNDS)
    starts: list[int] = []
    words: list[int] = []
    for item in mapped:
        loops = item.item_loops()
        items = math.prod(count for count, _ in loops)
        per_group = 1 if item.variant.mode == "tiled" else GROUP // (item.variant.team * item.variant.warps)
        per_round = ceil_div(items, rounds)
        groups = ceil_div(per_round, per_group)
        per_round = groups * per_group if groups >= 16 else per_round  # whole groups keep the accesses aligned
        header = [variants.index(item.variant), items, per_round, len(starts)]
        starts += [len(words)] * groups
        words += header + _record_body(item, loops, buffers) + [*item.trailer]
    table = np.array([*[start + len(starts) for start in starts], *words], np.int64).astype(np.int32)
    return Launch(variants, buffers, table, len(starts), rounds)


def _record_body(item: Mapped, loops: list[tuple[int, int]], buffers: list[int]) -> list[int]:
    """A record from its RANK on, as `variants` lays it out."""
    box, family, chosen = item.box, item.variant.family, (item.inner, item.repeat)
    walked = [loop for loop in reversed(range(len(loops))) if loops[loop][0] > 1]
    repeat_step = 1 if item.repeat is None else math.prod(loops[item.repeat])
    words = [len(walked), *[1 if loop is None else box.extents[loop] for loop in chosen], repeat_step, item.aligned]
    for access in box.accesses:
        strides = [0 if loop is None or box.extents[loop] == 1 else access.strides[loop] for loop in chosen]
        words += buffers.index(access.buffer), *halves(access.offset), *strides
    words += [half for access in (box.dest, *box.reads) for _, step in access.lookups for half in halves(step)]
    walkers = {walker: access.strides for walker, access in zip(family.walkers, box.accesses) if walker is not None}
    for loop in walked:
        count, step = loops[loop]
        words += count, *magic(count), *[strides[loop] * step for strides in walkers.values()]
        words += [step * (loop == other) for other in chosen]
    return words


def halves(value: int) -> tuple[int, int]:
    return value & 0xFFFFFFFF, value >> 32
