"""What `explain` returns."""

from restride.plan import audit
from restride.plan.model import Plan, Stage, WriteStage


class Explanation:
    """How a call would run.

    `passes` is 1 plus the number of temporaries, and `reasons` says why each is needed. `scratch_bytes` is the most
    memory that temporaries and regions fetched from storage hold at one time.
    """

    __module__ = "restride"

    def __init__(self, plan: Plan, backend: str) -> None:
        self._plan = plan
        self.backend = backend
        self.reasons: list[str] = [buffer.detail for buffer in plan.with_role("temporary")]
        self.passes = 1 + len(self.reasons)
        self.boxes = sum(len(stage.boxes) for stage in plan.stages)
        self.scratch_bytes = audit.scratch_bytes(plan)
        self.bytes_read = audit.bytes_read(plan)
        self.bytes_written = audit.bytes_written(plan)

    def __repr__(self) -> str:
        lines = [
            f"{_counted(self.passes, 'pass', 'passes')} on {self.backend}, {_counted(self.boxes, 'box', 'boxes')}: "
            f"reads {byte_size(self.bytes_read)}, writes {byte_size(self.bytes_written)}, "
            f"scratch {byte_size(self.scratch_bytes)}"
        ]
        regions = self._plan.with_role("region")
        if regions:
            size = byte_size(sum(region.nbytes for region in regions))
            lines.append(f"  fetches {size} of its sources, in {_counted(len(regions), 'region', 'regions')}")
        lines += [f"  stage {number}: {self._describe(stage)}" for number, stage in enumerate(self._plan.stages, 1)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        """For notebooks: a picture of the stages, and of which source region fills which part of each result."""
        from restride.runtime.picture import draw

        return draw(self._plan, repr(self).partition("\n")[0], [self._describe(stage) for stage in self._plan.stages])

    def _describe(self, stage: Stage) -> str:
        buffer = self._plan.buffers[stage.buffer]
        how = (
            _counted(len(stage.boxes), "box", "boxes")
            if isinstance(stage, WriteStage)
            else f"{stage.reduce} of windows"
        )
        text = f"{how} -> {buffer.role} {buffer.dtype}{list(buffer.shape)}"
        return f"{text}; {buffer.detail}" if buffer.role == "temporary" else text


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"
