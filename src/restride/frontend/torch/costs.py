"""Whether a group of operators runs faster as one segment than in PyTorch. Time is counted in bytes moved."""

from collections import Counter
from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import torch

from restride.frontend.torch.operators import rule_of
from restride.frontend.torch.tape import Operation, Value
from restride.runtime import Explanation

_OPERATOR_OVERHEAD = 40_000
_SEGMENT_OVERHEAD = 800_000
_BOX_OVERHEAD = 2_000
_SHORTEST_ROW = 16
_POSITIONS = (torch.int32, torch.int64)
_MARGIN = 1.15
_STRIDED_EFFORT = 1.5  # PyTorch's kernels step through memory by the strides, where a segment's use tiles
_BACKWARD_EFFORT = 1.2
_BACKWARD_IS_A_VIEW = ("cat.default", "stack.default", "clone.default", "add.Tensor", "add_.Tensor")


class Cost(NamedTuple):
    forward: float
    backward: float


def of_replay(steps: Sized) -> float:
    """What guards and the loop over steps add to the plain function's own time."""
    return len(steps) * _OPERATOR_OVERHEAD / 2


def fuses_well(operation: Operation) -> bool:
    """PyTorch keeps an operator that it runs in cache, and one that looks up a position for every few elements."""
    rule, size = rule_of(operation.name), (operation.results or operation.written)[0].layout.size
    positions = sum(value.layout.size for value in operation.inputs[1:] if value.layout.dtype in _POSITIONS)
    looks_up = operation.name.lstrip("_").startswith(("index", "unsafe_index", "take"))
    return (rule is None or rule.fuses_well) and not (looks_up and positions * _SHORTEST_ROW > size)


def saving(in_pytorch: Cost, fused: Cost) -> float:
    """The forward pass must gain by itself too, since no backward pass need come."""
    forward = in_pytorch.forward - fused.forward
    return min(forward, forward + in_pytorch.backward - fused.backward)


def in_pytorch(operations: Sequence[Operation], root: Callable[[Value], Value]) -> Cost:
    return Cost(sum(map(_forward, operations)), sum(_backward(operation, root) for operation in operations))


def least(
    operations: Sequence[Operation], inputs: Sequence[Value], outputs: Sequence[Value], root: Callable[[Value], Value]
) -> Cost:
    """For a segment that reads the roots in `inputs` and writes those in `outputs`, in one pass."""
    read: Counter[Value] = Counter()
    for operation in operations:
        for value in operation.inputs:
            read[root(value)] += value.layout.nbytes
    parts = [value.layout.nbytes if value in outputs else min(value.layout.nbytes, read[value]) for value in inputs]
    return Cost(_MARGIN * (sum(parts) + sum(value.layout.nbytes for value in outputs)) + _SEGMENT_OVERHEAD, 0)


def planned(forward: Explanation, backward: Explanation | None) -> Cost:
    def of(plan: Explanation) -> float:
        return _MARGIN * (plan.bytes_read + plan.bytes_written) + plan.boxes * _BOX_OVERHEAD + _SEGMENT_OVERHEAD

    return Cost(of(forward), of(backward) if backward else 0)


def _is_strided(operation: Operation) -> bool:
    """Whether a large operand has gaps or repeats, or another order of axes than the result."""
    result = (operation.results or operation.written)[0].layout
    large = [value.layout for value in operation.inputs if value.layout.size * 16 > result.size]
    return any(
        not layout.is_dense or (len(layout.shape) == len(result.shape) and layout.memory_order != result.memory_order)
        for layout in large
    )


def _forward(operation: Operation) -> float:
    rule, read = (
        rule_of(operation.name),
        operation.inputs[1:] if operation.name == "copy_.default" else operation.inputs,
    )
    traffic = sum(value.layout.nbytes for value in (*read, *operation.results, *operation.written))
    effort = (rule.effort if rule else 1) * (_STRIDED_EFFORT if _is_strided(operation) else 1)
    return _OPERATOR_OVERHEAD + traffic * effort


def _backward(operation: Operation, root: Callable[[Value], Value]) -> float:
    """For each part of a tensor that was read, PyTorch fills a gradient of the whole, and adds that to the others."""
    wholes = [root(value).layout for value in operation.tracked if value.layout.size < root(value).layout.size]
    is_free = not operation.tracked or (operation.name in _BACKWARD_IS_A_VIEW and not _is_strided(operation))
    return (0 if is_free else _BACKWARD_EFFORT * _forward(operation)) + 3 * sum(whole.nbytes for whole in wholes)
