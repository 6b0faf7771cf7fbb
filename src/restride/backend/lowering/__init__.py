"""Expressions rewritten over the few types that hardware has, for the backends that generate code.

After lowering, every value is an integer, a float32 or a float64. Booleans are bytes, half floats are their 16 bits,
complex numbers are two lanes, and anything that is only moved is a run of unsigned words.
"""

import functools

import numpy as np

from restride.backend.lowering import rules
from restride.backend.lowering.writer import Parts, Value, Writer, storage
from restride.plan.boxes import complete_boxes
from restride.plan.model import LEAVES, Access, Box, Expression, Plan, Step


def unsupported(plan: Plan) -> str | None:
    """Why generated code cannot run a plan, if it cannot."""
    for stage in plan.stages:
        for expression in {box.expression for box in complete_boxes(stage)}:
            computes = not _only_moves(expression)
            for op, dtype, args in expression:
                if dtype.hasobject:
                    return f"{dtype} elements hold references, which only the numpy backend can move"
                op = "read" if op in (*LEAVES, "gather", "store", "same") else op
                if computes and (
                    reason := rules.refusal(op, dtype if op == "read" else expression[args[-1]].dtype, dtype)
                ):
                    return reason
    return None


def lower(box: Box, *, native_half: bool = True) -> list[Box]:
    """Boxes that write the same bytes. An element of several words adds a last loop."""
    if not _only_moves(box.expression):
        return [lower_term(box, native_half=native_half)]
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


def lower_term(box: Box, *, native_half: bool = True) -> Box:
    """The box with its values as numbers, even if it only moves them, so that a kernel can go on to combine them."""
    expression, parts = _lowered(box.expression, native_half)
    return box._replace(reads=tuple([_moved(box.reads[read], offset) for read, offset in parts]), expression=expression)


def _only_moves(expression: Expression) -> bool:
    return all(step.op in ("read", "interleave") for step in expression)


def _moved(access: Access, offset: int) -> Access:
    return access._replace(offset=access.offset + offset) if offset else access


def _with_loop(access: Access, stride: int) -> Access:
    return access._replace(strides=(*access.strides, stride))


@functools.lru_cache(1024)
def _lowered(expression: Expression, native_half: bool) -> tuple[Expression, tuple[tuple[int, int], ...]]:
    """The lowered expression, and for each of its reads the original read and a byte offset into its element."""
    writer = Writer(native_half)
    values: list[Parts] = []
    for op, dtype, args in expression:
        if op == "read":
            values.append(writer.read(args[0], dtype))
        elif op == "address":
            kind = storage(dtype)
            keys = [(args[0], offset) for offset in range(0, dtype.itemsize, kind.itemsize)]
            values.append(tuple(Value(writer, writer.builder.read(key, kind, op), kind) for key in keys))
        elif op in ("gather", "store"):
            values.append(tuple(writer.op(op, at, *values[args[1]], to=at.dtype) for at in values[args[0]]))
        elif op in ("interleave", "same"):
            values.append(tuple(part for arg in args for part in values[arg]))
        else:
            values.append(rules.write(writer, op, [values[arg] for arg in args], expression[args[-1]].dtype, dtype))
    return writer.finished(values[-1]), writer.builder.reads
