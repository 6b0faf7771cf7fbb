"""What `explain` returns."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Protocol

from restride._support.tables import counted
from restride.plan import traffic
from restride.plan.model import (
    AccumulateStage,
    GroupStage,
    Plan,
    ReduceStage,
    ResampleStage,
    ScanStage,
    Stage,
    WriteStage,
    ungrouped,
    written_buffers,
)


class Break(Protocol):
    """A step that runs in its own library, between fused segments."""

    @property
    def operation(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def filename(self) -> str: ...
    @property
    def line(self) -> int: ...


class Explanation:
    """How a call would run.

    `passes` is 1 plus the number of temporaries, or the number of times that a large source is read if that is more.
    `reasons` says why each further pass is needed. `scratch_bytes` is the most memory that temporaries, running totals
    and regions fetched from storage hold at one time. `breaks` lists the steps that run in their own library; the
    figures cover only the fused work around them. The first line of its text says if calls now run plain, and why.
    """

    __module__ = "restride"

    def __init__(self, plan: Plan, backend: str, checks: Sequence[Plan] = (), copied_bytes: int = 0) -> None:
        """`checks` run before the plan. `copied_bytes` of its results are then copied to `out=`."""
        self._plans, self._why_plain = [plan], ""
        self._notes = ["a first sweep checks that the indices are in bounds"] if checks else []
        self.backend = backend
        self.breaks: list[Break] = []
        self.reasons: list[str] = [buffer.reason for buffer in plan.with_role("temporary")]
        if (sweeps := traffic.sweeps(plan)) > 1 + len(self.reasons):
            self._notes.append(f"{sweeps} stages each read the same source")
            self.reasons += ["a further stage reads the same source"] * (sweeps - 1 - len(self.reasons))
        if copied_bytes:
            self._notes.append("out= cannot be written directly, so the result is copied there")
            self.reasons.append(self._notes[-1])
        self.passes: int = 1 + len(self.reasons)
        self.boxes: int = sum(len(stage.boxes) for stage in plan.stages)
        self.scratch_bytes: int = traffic.scratch_bytes(plan) + copied_bytes
        self.bytes_read: int = sum(map(traffic.bytes_read, [plan, *checks])) + copied_bytes
        self.bytes_written: int = sum(map(traffic.bytes_written, [plan, *checks])) + copied_bytes

    @classmethod
    def joined(
        cls, parts: Sequence[Explanation], breaks: Sequence[Break] = (), remark: str = "", *, is_plain: bool = False
    ) -> Explanation:
        """Segments that run one after another. If calls now run plain all the same, the `remark` says why."""
        whole = cls.__new__(cls)
        whole._plans = [plan for part in parts for plan in part._plans]
        whole._why_plain = remark if is_plain else ""
        whole._notes = [remark] * bool(remark and parts and not is_plain)
        whole._notes += [each for part in parts for each in part._notes]
        whole.backend = " and ".join(dict.fromkeys(part.backend for part in parts)) or "plain"
        whole.breaks = [*[each for part in parts for each in part.breaks], *breaks]
        whole.reasons = [reason for part in parts for reason in part.reasons]
        whole.passes = sum(part.passes for part in parts)
        whole.boxes = sum(part.boxes for part in parts)
        whole.scratch_bytes = max((part.scratch_bytes for part in parts), default=0)
        whole.bytes_read = sum(part.bytes_read for part in parts)
        whole.bytes_written = sum(part.bytes_written for part in parts)
        return whole

    @property
    def _plan(self) -> Plan:
        (plan,) = self._plans
        return plan

    def __repr__(self) -> str:
        lines = self._remarks()
        for number, plan in enumerate(self._plans, 1):
            lines += [f"segment {number}:", *_indented(_outline(plan))] if len(self._plans) > 1 else _outline(plan)
        return "\n".join([self._headline(), *_indented(lines)])

    def _repr_html_(self) -> str:
        """For notebooks: a picture of the stages, and of which source region fills which part of each result."""
        from restride.runtime.picture import draw

        alone = len(self._plans) == 1 and not self.breaks
        text = "\n".join([self._headline(), *_indented(self._remarks())])
        pictures = [
            draw(plan, text if alone else f"segment {number}", [_describe(plan, stage) for stage in plan.stages])
            for number, plan in enumerate([p._replace(stages=tuple(ungrouped(p.stages))) for p in self._plans], 1)
        ]
        return pictures[0] if alone else "\n".join(["<div>", f"<pre>{html.escape(text)}</pre>", *pictures, "</div>"])

    def _headline(self) -> str:
        if self._why_plain:
            return f"runs as the plain function: {self._why_plain}"
        return self._summary() if self._plans else "runs as the plain function"

    def _summary(self) -> str:
        return (
            f"{counted(self.passes, 'pass', 'passes')} on {self.backend}, {counted(self.boxes, 'box', 'boxes')}: "
            f"reads {byte_size(self.bytes_read)}, writes {byte_size(self.bytes_written)}, "
            f"scratch {byte_size(self.scratch_bytes)}"
        )

    def _remarks(self) -> list[str]:
        breaks = [f"break at {each.filename}:{each.line}: {each.operation}: {each.reason}" for each in self.breaks]
        unused = (
            [f"its plan, which calls do not use now, is {self._summary()}"] if self._why_plain and self._plans else []
        )
        return [*unused, *self._notes, *breaks]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _outline(plan: Plan) -> list[str]:
    lines = []
    for number, stage in enumerate(plan.stages, 1):
        if isinstance(stage, GroupStage):
            strips = counted(sum(run.strips for run in stage.runs), "strip", "strips")
            lines.append(f"stage {number}: a halo group, in {strips} that hold {byte_size(stage.workspace_bytes)}")
            lines += _indented([_describe(plan, member) for member in stage.members])
        else:
            lines.append(f"stage {number}: {_describe(plan, stage)}")
    regions = plan.with_role("region")
    if regions:
        size = byte_size(sum(region.nbytes for region in regions))
        lines.insert(0, f"fetches {size} of its sources, in {counted(len(regions), 'region', 'regions')}")
    return lines


def _describe(plan: Plan, stage: Stage) -> str:
    buffers, how = (
        [plan.buffers[at] for at in sorted(written_buffers(stage))],
        counted(len(stage.boxes), "box", "boxes"),
    )
    if isinstance(stage, ResampleStage):
        axes, boxes = counted(len(stage.passes), "axis", "axes"), counted(len(stage.writes.boxes), "box", "boxes")
        how = f"resize of {axes}, then {boxes}"
    elif isinstance(stage, ScanStage):
        how = f"scan of {how}"
    elif isinstance(stage, ReduceStage | AccumulateStage):
        how = f"{stage.reduce} of {'windows' if isinstance(stage, AccumulateStage) else how}"
    part = "part of " if isinstance(stage, WriteStage) and stage.partial else ""
    text = f"{how} -> " + ", ".join(f"{part}{buffer.role} {buffer.dtype}{list(buffer.shape)}" for buffer in buffers)
    return f"{text}; {buffers[0].reason}" if buffers[0].reason and buffers[0].role != "strip" else text


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
