"""Whether a group of operators runs faster as one segment than in PyTorch. Time is counted in bytes moved."""

from collections import Counter
from collections.abc import Callable, Sequence, Sized

from restride.frontend.torch.operators import rule_of
from restride.frontend.torch.tape import Operation, Value

_OPERATOR_OVERHEAD = 40_000
_SEGMENT_OVERHEAD = 800_000
_AUTOGRAD_OVERHEAD = 1_200_000
_MARGIN = 1.15
_STRIDED_EFFORT = 1.5  # PyTorch's kernels step through memory by the strides, where a segment's use tiles


def _in_pytorch(operation: Operation) -> float:
    rule, changed = rule_of(operation.name), [*operation.results, *operation.written]
    largest = max(value.layout.size for value in changed)
    read = [
        value for value in operation.inputs if not (value in operation.written and operation.name == "copy_.default")
    ]
    order = changed[0].layout.memory_order
    strided = any(
        not value.layout.is_dense or (len(value.layout.shape) == len(order) and value.layout.memory_order != order)
        for value in (*read, *changed)
        if value.layout.size * 16 > largest
    )
    traffic = sum(value.layout.nbytes for value in (*read, *changed))
    return _OPERATOR_OVERHEAD + traffic * (rule.effort if rule else 1) * (_STRIDED_EFFORT if strided else 1)


def of_replay(steps: Sized) -> float:
    """What guards and the loop over steps add to the plain function's own time."""
    return len(steps) * _OPERATOR_OVERHEAD / 2


def saving(
    operations: Sequence[Operation], inputs: Sequence[Value], outputs: Sequence[Value], root: Callable[[Value], Value]
) -> float:
    """`inputs` and `outputs` are the roots that the segment would read and write."""
    read: Counter[Value] = Counter()
    for operation in operations:
        for value in operation.inputs:
            read[root(value)] += value.layout.nbytes
    traffic = sum(value.layout.nbytes for value in outputs)
    traffic += sum(
        value.layout.nbytes if value in outputs else min(value.layout.nbytes, read[value]) for value in inputs
    )
    tracked = any(operation.tracked for operation in operations)
    overhead = _AUTOGRAD_OVERHEAD if tracked else _SEGMENT_OVERHEAD
    return sum(map(_in_pytorch, operations)) - _MARGIN * traffic - overhead
