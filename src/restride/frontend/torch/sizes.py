"""The recording of elementwise work for new sizes, from one for other sizes.

Its result has the operands' broadcast shape. The order of its axes in memory depends only on how their strides compare.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from restride.frontend.log.inference import strides_in_order
from restride.frontend.torch.forms import TorchOperation
from restride.frontend.torch.recording import Recording, layout_of

_KEEPING_THE_SHAPE = ("clone.default", "_to_copy.default", "flip.default")


def pattern_of(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...] | None:
    """All about their sizes that the choice of operators and of strides depends on. None unless they broadcast."""
    if not tensors or _broadcast_shape(tensors) is None:
        return None
    pattern: list[Any] = []
    for tensor in tensors:
        shape, strides = tensor.shape, tensor.stride()
        steps = sorted({0, *strides})
        reach = sum([(extent - 1) * stride for extent, stride in zip(shape, strides)])
        pattern += (*[extent == 1 for extent in shape],), (*map(steps.index, strides),), reach + 1 == math.prod(shape)
        pattern += tensor.is_contiguous(), torch.ops.aten.is_non_overlapping_and_dense.default(tensor)
    return (*pattern,)


def _broadcast_shape(tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    rank = max([tensor.ndim for tensor in tensors])
    axes = [{*extents, 1} for extents in zip(*[(1,) * (rank - x.ndim) + (*x.shape,) for x in tensors])]
    return (*map(max, axes),) if all(len(extents) < 3 and 0 not in extents for extents in axes) else None


def holds_for_any_size(recording: Recording, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `resized` serves other tensors with the pattern of these, which are its own."""
    if len(recording.steps) != 1 or any(extra is not None for extra in recording.extras):
        return False
    (step,) = recording.steps
    operation = step.operation
    if operation is None or operation.form.signature.rank_before is not None or len({*step.inputs}) != len(tensors):
        return False
    is_elementwise = operation.is_pointwise or operation.form.name in _KEEPING_THE_SHAPE
    has_no_ties = all(len({*x.stride()} - {0}) >= sum(extent > 1 for extent in x.shape) for x in tensors)
    return is_elementwise and has_no_ties and resized(recording, tensors).steps[0].blanks == step.blanks


def resized(recording: Recording, tensors: Sequence[torch.Tensor]) -> Recording:
    (step,), shape = recording.steps, _broadcast_shape(tensors)
    old, blanks = step.operation, []
    assert old is not None and shape is not None
    for blank in step.blanks:
        order = sorted(range(len(blank.shape)), key=lambda axis: (-blank.strides[axis], blank.shape[axis] == 1))
        blanks.append(blank._replace(shape=shape, strides=strides_in_order(shape, order, 1)))
    operands = [layout_of(x.shape, x.stride(), x.dtype) for x in [tensors[at] for at in step.inputs]]
    extents = [*shape] * max(len(blanks), 1)
    numbers, results = [*extents, *old.numbers[len(extents) :]], [layout_of(*blank[:3]) for blank in blanks]
    new = TorchOperation(old.form, numbers, [*operands, *old.operands[len(operands) :]], results)
    new.saves, new.has_positions = old.saves, False
    return recording._replace(steps=[step._replace(operation=new, blanks=blanks)])
