"""Borders: stages that touch a thin part of large arrays, as a boundary row or a probe does.

A border lacks some of a group's axes. Its buffer gets one more axis, of one cell, which stands for those, so that the
first strip along them computes all of it. Otherwise each temporary that a border reads would be stored whole.
"""

import math
from collections import Counter
from collections.abc import Sequence

from restride.plan.buffers import Buffers
from restride.plan.halos.places import Member, Span
from restride.plan.model import Buffer, Stage, WriteStage, written_buffers

_THIN = 16


def find_borders(stages: Sequence[Stage], buffers: Buffers) -> set[int]:
    """The buffers that borders write. Each is given its axis of one cell."""
    borders, writers = set[int](), Counter([buffer for stage in stages for buffer in written_buffers(stage)])
    for stage in stages:
        if not isinstance(stage, WriteStage) or buffers[stage.buffer].role not in ("output", "temporary", "small"):
            continue
        inputs = {read.buffer for box in stage.boxes for read in box.inputs}
        touched = sum([math.prod(box.extents) * len(box.inputs) for box in stage.boxes])
        wide = {at for at in inputs if at in borders or touched * _THIN <= math.prod(buffers[at].shape)}
        if wide and inputs & writers.keys() <= wide and writers[stage.buffer] == 1:
            borders.update(written_buffers(stage))
    for at in borders:
        buffers[at] = buffers[at]._replace(shape=(*buffers[at].shape, 1), strides=(*buffers[at].strides, 0))
    return borders


def missing_span(border: Member) -> Span:
    """On an axis of the group that the border lacks."""
    return Span(len(border.buffer.shape) - 1, 1, 0, 0)


def axes_along(border: Member, lead: Buffer, name: int, buffers: Buffers) -> list[int]:
    """The border's axes that lie along one of the lead's. In a square array only strides can tell."""
    pitch, found = lead.strides[name] / lead.dtype.itemsize, []
    largest = max(border.every_box, key=lambda each: each.box.bytes_written)
    read = max(largest.box.inputs, key=lambda each: buffers[each.buffer].nbytes)
    for axis in border.cuttable:
        steps = [abs(read.strides[loop]) for loop in largest.dest.loops_on(axis)]
        if steps and pitch / 3 < steps[0] / buffers[read.buffer].dtype.itemsize < pitch * 3:
            found.append(axis)
    return found
