"""Which stages form a group. It grows from its last stage toward the sources, for as long as that pays."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from restride._support import background
from restride.plan.aliasing import Aliasing
from restride.plan.boxes import main_read
from restride.plan.buffers import Buffers
from restride.plan.halos import sizing
from restride.plan.halos.borders import axes_along, find_borders, missing_span
from restride.plan.halos.machines import Machine
from restride.plan.halos.overwriting import group_stages
from restride.plan.halos.places import Member, PlacedBox, Span, place_of, placed
from restride.plan.halos.sizing import Axis, Load, Sizing
from restride.plan.limits import is_computable
from restride.plan.model import GroupStage, ReduceStage, Stage, WriteStage, written_buffers

LEAST_SAVED_BYTES = 256 << 10
"""Fewer stay in cache anyway."""
LARGE_BYTES = 32 << 10
_MOST_MEMBERS = 96
_FAR_STEP = 32  # bytes; threads whose reads lie further apart share no sector of memory
_MOST_UNLIKE = 16  # results that differ by so large a part of an extent are not cut alike


def with_halo_groups(stages: Sequence[Stage], buffers: Buffers, aliasing: Aliasing, machine: Machine) -> list[Stage]:
    """The stages in an order in which they can run. `Aliasing.resolved` is still to see to those outside groups."""
    if sum([buffer.nbytes for buffer in buffers]) < LEAST_SAVED_BYTES:
        return list(stages)
    if machine.kernel is None:
        _shape_for_reductions(stages, buffers)
    units = _Units(stages, buffers, machine)
    later: list[Stage] = []
    last: list[Stage] = []
    while units.left:
        ready = [unit for unit in units.ready() if not units.is_border(unit)] or units.ready()
        lead = min(ready, key=lambda unit: (aliasing.outputs.isdisjoint(units.written(unit)), units.size(unit)))
        group = _Group(units, buffers, aliasing, machine)
        group.grow(lead)
        own = [stage for unit in sorted(group.members) for stage in units.stages[unit]]
        if found := group.stages(later):
            own, last = found[:1], [*found[1:], *last]
        later[:0] = own
        units.left -= {lead, *group.members}
    return [*later, *last]


def _shape_for_reductions(stages: Sequence[Stage], buffers: Buffers) -> None:
    """A reduction cuts its terms into runs that ignore their axes. A temporary that it reads takes their shape."""
    simple = {stage.buffer for stage in stages if isinstance(stage, WriteStage) and len(stage.boxes) == 1}
    for box in [placed(stage.boxes[0], buffers).box for stage in stages if isinstance(stage, ReduceStage)]:
        for read in [read for read in box.reads if read.buffer in simple]:
            buffer = buffers[read.buffer]
            place = place_of(read, box.extents, buffer)
            if buffer.role == "temporary" and (place is None or place.tangled):
                pitches = [buffer.nbytes]
                for stride in sorted({*map(abs, read.strides), buffer.dtype.itemsize} - {0}, reverse=True):
                    pitches += [stride] * (pitches[-1] % stride == 0)
                shape = tuple([outer // inner for outer, inner in itertools.pairwise(pitches)])
                buffers[read.buffer] = buffer._replace(shape=shape, strides=tuple(pitches[1:]))


def _suits_a_kernel(stage: Stage) -> bool:
    """On a device, a stage that picks elements or transposes is better served by its own kernel."""
    reads = [read for box in stage.boxes for read in box.reads]
    if not isinstance(stage, WriteStage) or any(read.lookups or any(read.gathered) for read in reads):
        return False
    box = max(stage.boxes, key=lambda box: box.bytes_written)
    loops = zip(box.extents, box.dest.strides, box.reads[main_read(box)].strides)
    steps = [
        step for _, step in sorted([(abs(dest), abs(read)) for extent, dest, read in loops if extent > 1 and read])
    ]
    return not any(box.tables for box in stage.boxes) and (not steps or steps[0] <= max(min(steps), _FAR_STEP))


def _alike_span(member: Member, axes: Sequence[int], extent: int) -> Span | None:
    """On the first of these axes that has about this extent."""
    for axis in axes:
        gap = member.buffer.shape[axis] - extent
        if abs(gap) <= max(extent // _MOST_UNLIKE, min(extent // 4, 8)):
            return Span(axis, 1, gap // 2, gap // 2)
    return None


def _long_loops(member: Member, box: PlacedBox, name: int) -> list[int]:
    """Those on which one of a member's boxes covers most of one of the group's axes."""
    axis = member.spans[name].axis
    return [loop for loop in box.dest.loops_on(axis) if 2 * box.box.extents[loop] >= member.buffer.shape[axis]]


class _Units:
    """The stages, numbered so that those which write the same buffer are one unit. `left` have no place yet."""

    def __init__(self, stages: Sequence[Stage], buffers: Buffers, machine: Machine) -> None:
        self._buffers, self._machine = buffers, machine
        self._borders = find_borders(stages, buffers) if machine.kernel is None else set()
        self.stages = [[*same] for _, same in itertools.groupby(stages, lambda stage: stage.buffer)]
        self.left = set(range(len(self.stages)))
        self.inputs = [{read.buffer for s in same for box in s.boxes for read in box.inputs} for same in self.stages]
        writers = {buffer: unit for unit in self.left for buffer in self.written(unit)}
        self.readers: defaultdict[int, set[int]] = defaultdict(set)
        self.upstream: list[set[int]] = []
        """The large buffers on which each unit depends."""
        for unit, inputs in enumerate(self.inputs):
            self.upstream.append({buffer for buffer in inputs if buffers[buffer].nbytes >= LARGE_BYTES})
            for writer in {writers[buffer] for buffer in inputs if buffer in writers} - {unit}:
                self.readers[writer].add(unit)
                self.upstream[-1] |= self.upstream[writer]
        self.plan_bytes = sum([buffer.nbytes for buffer in buffers if buffer.role in ("source", "output")])
        self._members: dict[int, Member | None] = {}

    def written(self, unit: int) -> tuple[int, ...]:
        return written_buffers(self.stages[unit][0])

    def size(self, unit: int) -> int:
        return self._buffers[self.written(unit)[0]].nbytes

    def is_border(self, unit: int) -> bool:
        return self.written(unit)[0] in self._borders

    def reads_only_sources(self, unit: int) -> bool:
        return not any(unit in readers for readers in self.readers.values())

    def ready(self) -> list[int]:
        """Those that could run last, from the latest."""
        return [unit for unit in sorted(self.left, reverse=True) if self.readers[unit].isdisjoint(self.left)]

    def member(self, unit: int) -> Member | None:
        if unit not in self._members:
            stages = [stage for stage in self.stages[unit] if isinstance(stage, WriteStage | ReduceStage)]
            dtypes = {step.dtype for stage in stages for box in stage.boxes for step in box.expression}
            is_alike = len({self._buffers[buffer].shape for buffer in self.written(unit)}) == 1
            can_join = len(stages) == len(self.stages[unit]) and is_alike and all(map(is_computable, dtypes))
            can_join = can_join and (self._machine.kernel is None or all(map(_suits_a_kernel, stages)))
            self._members[unit] = Member(stages, self._buffers) if can_join else None
        return self._members[unit]


class _Group:
    """Its axes are those of its lead, the member that runs last. An axis is given up when a member lacks it."""

    def __init__(self, units: _Units, buffers: Buffers, aliasing: Aliasing, machine: Machine) -> None:
        self._units, self._buffers, self._aliasing, self._machine = units, buffers, aliasing, machine
        self.members: dict[int, Member] = {}
        self.extents: dict[int, int] = {}
        self.sizing: Sizing | None = None
        self._least_strides: dict[int, int] = {}
        self._upstream: set[int] = set()
        self._collisions: dict[tuple[int, int], bool] = {}
        self._reads: defaultdict[int, list[tuple[Member, PlacedBox, int]]] = defaultdict(list)
        """For each buffer: the boxes that read it, with the position of the access."""

    def stages(self, later: Sequence[Stage]) -> list[Stage] | None:
        """As `group_stages`, if the group pays. Strips that a kernel turns out not to hold are made smaller, once."""
        machine, buffers = self._machine, self._buffers
        if self.sizing is None:
            return None
        if machine.kernel is None:
            return self._cut(self.sizing, later) if self._saves_traffic(self.sizing) or self._saves_copy else None
        half = machine._replace(near_bytes=machine.near_bytes // 2, most_bytes=machine.most_bytes // 2)
        smaller = sizing.best_sizing(self._axes(self.members, self._least_strides), self._load(self.members), half)
        for each in self.sizing, smaller:
            before = [*buffers]
            if each is None or not self._saves_traffic(each) or not (found := self._cut(each, later)):
                break
            assert isinstance(found[0], GroupStage)
            if found[0].workspace_bytes <= machine.kernel.workspace_bytes:
                return found
            buffers[:] = before
        return None

    def _cut(self, chosen: Sizing, later: Sequence[Stage]) -> list[Stage] | None:
        members = [self.members[unit] for unit in sorted(self.members)]
        return group_stages(members, chosen.sizes, self.extents, self._buffers, self._aliasing, later)

    def _saves_traffic(self, chosen: Sizing) -> bool:
        passed, cost = self._load(self.members).passed, chosen.cost
        return passed >= LEAST_SAVED_BYTES and sizing.pass_work(passed, self._units.plan_bytes) > cost

    @property
    def _saves_copy(self) -> bool:
        """Whether a large result would otherwise wait in a temporary, until its old values have been read."""
        large = [unit for unit, member in self.members.items() if member.buffer.nbytes >= LEAST_SAVED_BYTES]
        return any(self._collides(unit, other) for unit in large for other in self.members)

    def grow(self, lead: int) -> None:
        units, member = self._units, self._units.member(lead)
        if member is None or not member.cuttable:
            self.members = {lead: member}  # type: ignore[dict-item]
            return
        self.extents = {axis: member.buffer.shape[axis] for axis in member.cuttable}
        self._join(lead, member, {axis: Span(axis, 1, 0, 0) for axis in self.extents})
        untried = sorted(units.left - {lead}, reverse=True)
        while (unit := next(filter(self._is_within_reach, untried), None)) is not None and len(
            self.members
        ) < _MOST_MEMBERS:
            background.checkpoint()
            untried.remove(unit)
            if (other := units.member(unit)) is not None and (spans := self._spans(unit, other, lead)):
                self._join(unit, other, spans)

    def _spans(self, unit: int, member: Member, lead: int) -> dict[int, Span]:
        """Empty if it is not to join. A border that reads only sources is as well off before the group."""
        units = self._units
        is_read = not units.readers[unit].isdisjoint(units.left)
        if not units.is_border(unit) or units.is_border(lead):
            return self._needed_spans(member) if is_read else self._own_spans(member, self.members[lead])
        if units.reads_only_sources(unit) or any(box.places[0] is None for box in member.every_box):
            return {}
        return self._needed_border_spans(member) if is_read else self._own_border_spans(member, self.members[lead])

    def _is_within_reach(self, unit: int) -> bool:
        """Whether all of its readers are in the group, or it has none and shares a large buffer with the group."""
        readers = self._units.readers[unit] & self._units.left
        return readers <= self.members.keys() if readers else not self._upstream.isdisjoint(self._units.upstream[unit])

    def _join(self, unit: int, member: Member, spans: dict[int, Span]) -> None:
        """If that costs less than a pass over what the member hands on, or reads again."""
        units = self._units
        member.spans = spans
        member.is_needed_later = member.buffer.role == "output" or not units.readers[unit] <= units.left
        members = {**self.members, unit: member}
        strides = {name: self._least_stride(member, name) for name in spans}
        load = self._load(members)
        found = sizing.best_sizing(self._axes(members, strides), load, self._machine)
        if self.members:
            # However many members share their read of it, a temporary that stays in the strip saves its store.
            least = units.size(unit) // 2 if not member.is_needed_later else 0
            saved = max(load.passed - self._load(self.members).passed, least) + self._shared_bytes(unit)
            before = self.sizing.cost if self.sizing else 0.0
            allowed = sizing.pass_work(saved, units.plan_bytes) + load.work // 32
            if found is None or found.cost - before > allowed or not self._fits_a_kernel(members):
                return
        self.members, self.sizing, self._least_strides = members, found, strides
        self.extents = {name: self.extents[name] for name in spans}
        self._upstream |= units.upstream[unit]
        for box in member.every_box:
            for position, access in enumerate(box.box.accesses):
                if position and access.buffer not in member.written:
                    self._reads[access.buffer].append((member, box, position))

    def _fits_a_kernel(self, members: dict[int, Member]) -> bool:
        """A result counts as two arrays, since its rim may have to wait in another."""
        if (limits := self._machine.kernel) is None:
            return True
        written = {buffer for member in members.values() for buffer in member.written}
        inputs = {buffer for unit in members for buffer in self._units.inputs[unit]} - written
        results = sum([len(member.written) for member in members.values() if member.is_needed_later])
        expressions = {each.box.expression for member in members.values() for each in member.every_box}
        return (
            len(inputs) + 2 * results <= limits.arrays
            and len(expressions) <= limits.expressions
            and sum(map(len, expressions)) <= limits.steps
        )

    def _shared_bytes(self, unit: int) -> int:
        """A member that joins lets those stages follow whose results both it and the group depend on."""
        units = self._units
        shared = units.upstream[unit].intersection(self._reads if units.readers[unit] & units.left else self._upstream)
        return max([self._buffers[buffer].nbytes for buffer in shared], default=0)

    def _own_spans(self, member: Member, lead: Member) -> dict[int, Span]:
        """For a member that the group does not read: its axes that are about as long as the lead's, in order."""
        spans, axes = {}, member.cuttable
        for name, extent in self.extents.items():
            if span := _alike_span(member, axes, extent):
                spans[name], axes = span, axes[axes.index(span.axis) + 1 :]
        return spans if member.work <= _MOST_UNLIKE**2 * lead.work else {}

    def _own_border_spans(self, border: Member, lead: Member) -> dict[int, Span]:
        spans: dict[int, Span] = {}
        for name, extent in self.extents.items():
            taken = {span.axis for span in spans.values()}
            axes = [axis for axis in axes_along(border, lead.buffer, name, self._buffers) if axis not in taken]
            spans[name] = _alike_span(border, axes, extent) or missing_span(border)
        return spans

    def _needed_border_spans(self, border: Member) -> dict[int, Span]:
        """It may lack only those axes along which few strips read it."""
        spans, reads = self._needed_spans(border), self._reads[border.written[0]]
        if any(box.places[position] is None for _, box, position in reads):
            return {}
        thin = [name for name in self.extents if not any(_long_loops(reader, box, name) for reader, box, _ in reads)]
        return {name: spans.get(name) or missing_span(border) for name in self.extents if name in spans or name in thin}

    def _needed_spans(self, member: Member) -> dict[int, Span]:
        reads = self._reads[member.written[0]]
        if any(box.places[position] is None for _, box, position in reads):
            return {}
        found = {name: self._needed_span(reads, name) for name in self.extents}
        spans = {name: span for name, span in found.items() if span is not None and span.axis in member.cuttable}
        outermost = {span.axis: name for name, span in reversed(spans.items())}
        return {name: span for name, span in spans.items() if outermost[span.axis] == name}

    def _needed_span(self, reads: Sequence[tuple[Member, PlacedBox, int]], name: int) -> Span | None:
        """Boxes that cover little of the axis are left out: whatever they need is small."""
        spans, tangled = [], set[int]()
        for reader, box, position in reads:
            own, place = reader.spans[name], box.places[position]
            assert place is not None
            tangled |= place.tangled
            for loop in _long_loops(reader, box, name):
                extents, step = box.box.extents, place.steps[loop]
                if step > 0:
                    low, high = place.reach(place.axes[loop], (*extents[:loop], 1, *extents[loop + 1 :]))
                    low, high = low + step * own.low, high + step * (own.high - 1) + 1
                    shift = step * box.dest.corner[own.axis]
                    spans.append(Span(place.axes[loop], step * own.scale, low - shift, high - shift))
        if len({span[:2] for span in spans}) != 1 or spans[0].axis in tangled:
            return None
        return spans[0]._replace(low=min(span.low for span in spans), high=max(span.high for span in spans))

    def _least_stride(self, member: Member, name: int) -> int:
        """Along one of the group's axes, in any large array. Temporaries count too, since rows cost to begin."""
        boxes = member.every_box
        largest = max([self._buffers[access.buffer].nbytes for box in boxes for access in box.box.accesses])
        strides = [
            abs(access.strides[loop]) * member.spans[name].scale
            for box in boxes
            for loop in box.dest.loops_on(member.spans[name].axis)
            for access in box.box.accesses
            if access.strides[loop] and self._buffers[access.buffer].nbytes >= max(largest // _MOST_UNLIKE, LARGE_BYTES)
        ]
        return min([*strides, self._least_strides.get(name, 1 << 62)])

    def _axes(self, members: dict[int, Member], strides: dict[int, int]) -> dict[int, Axis]:
        work, axes = sum([member.work for member in members.values()]), {}
        for name, stride in strides.items():
            spans = [member.spans[name] for member in members.values()]
            halos = [max(span.high - span.low, 0) / span.scale for span in spans]
            mean = sum([halo * member.work for halo, member in zip(halos, members.values())]) / (work or 1)
            axes[name] = Axis(self.extents[name], max(halos), mean, stride)
        return axes

    def _collides(self, writer: int, reader: int) -> bool:
        """Whether one unit overwrites what another reads, or what it reads itself."""
        units, aliasing = self._units, self._aliasing
        if aliasing.outputs.isdisjoint(units.written(writer)) or aliasing.sources.isdisjoint(units.inputs[reader]):
            return False
        if (writer, reader) not in self._collisions:
            self._collisions[writer, reader] = aliasing.collides(units.stages[writer][0], units.stages[reader])
        return self._collisions[writer, reader]

    def _load(self, members: dict[int, Member]) -> Load:
        """A buffer is held from its first use to its last."""
        uses: defaultdict[int, list[int]] = defaultdict(list)
        for unit in [unit for unit in sorted(members) if not self._units.is_border(unit)]:
            for buffer in self._units.inputs[unit].union(members[unit].written):
                uses[buffer].append(unit)
        changes: Counter[int] = Counter()
        passed = 0
        for buffer, units in uses.items():
            if len(units) > 1:
                size = self._buffers[buffer].nbytes
                changes[units[0]] += size
                changes[units[-1] + 1] -= size
                passed += size if buffer in members[units[0]].written else size * (len(units) - 1) // 2
        overwriting = [unit for unit in members if any(self._collides(unit, other) for other in members)]
        for unit in overwriting:  # one that reads a source waits in the strip, until that has been read
            size = members[unit].buffer.nbytes * (not self._aliasing.sources.isdisjoint(self._units.inputs[unit]))
            changes[unit] += size
            passed += size
        peak = max(itertools.accumulate([changes[unit] for unit in sorted(changes)]), default=0)
        streamed = max([member.buffer.nbytes for member in members.values()])
        boxes = sum([len(member.stages) for member in members.values()])
        rims = sizing.pass_work(sum([members[unit].buffer.nbytes for unit in overwriting]), self._units.plan_bytes)
        return Load(sum([member.work for member in members.values()]), peak, streamed, passed, boxes, rims)
