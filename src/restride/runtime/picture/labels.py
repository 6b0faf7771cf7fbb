"""Buffers and boxes as names and lines of NumPy."""

from restride.plan.model import AccumulateStage, Plan, ReduceStage, ScanStage, Stage
from restride.runtime.picture.parts import Part, Region, Span

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "less": "<"}


def buffer_name(plan: Plan, at: int) -> str:
    buffer = plan.buffers[at]
    if buffer.role == "region":
        return f"fetched{at}"
    peers = [position for position, other in enumerate(plan.buffers) if other.role == buffer.role]
    if buffer.role == "source":
        peers = [position for position in peers if plan.buffers[position].shape or position == at]
    if buffer.role == "temporary":
        return f"temp{[*dict.fromkeys([*[stage.buffer for stage in plan.stages], at])].index(at) + 1}"
    name = {"source": "in", "output": "out"}.get(buffer.role, buffer.role)
    return name if len(peers) == 1 else f"{name}{peers.index(at)}"


def assignment(plan: Plan, stage: Stage, part: Part) -> str:
    """The box as a line of NumPy, with each region as its bounds."""
    values: list[str] = []
    for step in part.box.expression:
        if step.op == "read":
            at, region = part.reads[step.args[0]]
            values.append(_indexed(plan, at, region) if plan.buffers[at].shape else "constant")
            continue
        if step.op == "address":
            values.append(buffer_name(plan, part.reads[step.args[0]][0]))
            continue
        operands = [values[position] for position in step.args]
        if step.op == "gather":
            text = f"{operands[0]}[?]"
        elif step.op == "same":
            text = operands[0]
        elif step.op in _SYMBOLS:
            text = "(" + f" {_SYMBOLS[step.op]} ".join(operands) + ")"
        else:
            text = f"{step.dtype if step.op == 'cast' else step.op}({', '.join(operands)})"
        values.append(text[:200])
    value = values[-1][1:-1] if part.box.expression[-1].op in _SYMBOLS else values[-1]
    merge = f"{stage.reduce} of " if isinstance(stage, ReduceStage | AccumulateStage) else ""
    merge = "scan of " if isinstance(stage, ScanStage) else merge
    stores = [
        f"; {values[a]} \u2190 {values[b]}" for op, _, (a, b) in [s for s in part.box.expression if s.op == "store"]
    ]
    return f"{_indexed(plan, stage.buffer, part.filled)} \u2190 {merge}{value}{''.join(stores)}"


def _indexed(plan: Plan, at: int, region: Region) -> str:
    entries = list(map(_slice_text, region, plan.buffers[at].shape))
    return buffer_name(plan, at) + ("" if set(entries) <= {":"} else f"[{', '.join(entries)}]")


def _slice_text(span: Span, extent: int) -> str:
    low, high, step = span
    if not step:
        return "?"
    if low == high and extent > 1:
        return str(low)
    if step > 0:
        text = f"{low or ''}:{high + 1 if high + 1 < extent else ''}"
    else:
        text = f"{high if high + 1 < extent else ''}:{low - 1 if low else ''}"
    return text if step == 1 else f"{text}:{step}"
