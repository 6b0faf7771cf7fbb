"""Expressions rewritten over the few types that hardware has, for the backends that generate code.

After lowering, every value is an integer, a float32 or a float64. Booleans are bytes, half floats are their 16 bits,
complex numbers are two lanes, and anything that is only moved is a run of unsigned words.
"""

import functools
from typing import Any

import numpy as np

from restride.backend.lowering import rules
from restride.backend.lowering.writer import Parts, Writer
from restride.plan.accumulate import combining
from restride.plan.model import Access, AccumulateStage, Box, Expression, Plan, Step


def unsupported(plan: Plan) -> str | None:
    """Why generated code cannot run a plan, if it cannot."""
    for stage in plan.stages:
        boxes = [combining(stage)] if isinstance(stage, AccumulateStage) else stage.boxes
        for expression in {box.expression for box in boxes}:
            computes = not _only_moves(expression)
            for op, dtype, args in expression:
                if dtype.hasobject:
                    return f"{dtype} elements hold references, which only the numpy backend can move"
                if computes and (
                    reason := rules.refusal(op, dtype if op == "read" else expression[args[-1]].dtype, dtype)
                ):
                    return reason
    return None


def lower(box: Box, *, native_half: bool = True) -> list[Box]:
    """Boxes that write the same bytes. An element of several words adds a last loop."""
    if not _only_moves(box.expression):
        expression, parts = _lowered(box.expression, native_half)
        reads = tuple([_moved(box.reads[read], offset) for read, offset in parts])
        return [box._replace(reads=reads, expression=expression)]
    itemsize = box.dtype.itemsize
    word = np.dtype(f"u{min(itemsize & -itemsize, 8)}")
    if word.itemsize == itemsize:
        return [box._replace(expression=tuple([Step(op, word, args) for op, _, args in box.expression]))]
    last = box.expression[-1]
    lanes = [box.expression[arg] for arg in last.args] if last.op == "interleave" else [last]
    return [
        Box(
            (*box.extents, itemsize // word.itemsize),
            _with_loop(_moved(box.dest, lane * itemsize), word.itemsize),
            (_with_loop(box.reads[step.args[0]], word.itemsize),),
            (Step("read", word, (0,)),),
            tuple([_with_loop(table, 0) for table in box.tables]),
            box.limits,
        )
        for lane, step in enumerate(lanes)
    ]


def _only_moves(expression: Expression) -> bool:
    return all(step.op in ("read", "interleave") for step in expression)


def _moved(access: Access, offset: int) -> Access:
    return access._replace(offset=access.offset + offset) if offset else access


def _with_loop(access: Access, stride: int) -> Access:
    return access._replace(strides=(*access.strides, stride))


@functools.lru_cache(1024)
def _lowered(expression: Expression, native_half: bool) -> tuple[Expression, Any]:
    """The lowered expression, and for each of its reads the original read and a byte offset into its element."""
    writer = Writer(native_half)
    values: list[Parts] = []
    for op, dtype, args in expression:
        if op == "read":
            values.append(writer.read(args[0], dtype))
        elif op == "interleave":
            values.append(tuple(part for arg in args for part in values[arg]))
        else:
            values.append(rules.write(writer, op, [values[arg] for arg in args], expression[args[-1]].dtype, dtype))
    return writer.finished(values[-1]), writer.builder.reads
