"""The commonest calls of PyTorch, settled in one pass over their tensors: small work, and a line like an earlier one.

Whatever is unusual about a call or about the log sends it the long way, which is what decides; this only repeats that.
"""

from __future__ import annotations

from typing import Any

import torch

from restride.frontend.capture.sites import RUN
from restride.frontend.log.library import LARGE
from restride.frontend.log.log import Log
from restride.frontend.torch.ambient import usual_keys
from restride.frontend.torch.arguments import Arguments
from restride.frontend.torch.functions import Function
from restride.frontend.torch.lines import recordings
from restride.frontend.torch.recording import Recording
from restride.frontend.torch.values import LateStorage, Value

_C = torch._C
NOT_KNOWN: Any = object()
LARGE_TENSOR = 2 * LARGE  # PyTorch's kernels use several threads
USUAL = frozenset({torch.Tensor, torch.nn.Parameter})


def again(function: Function, kwargs: dict[str, Any], given: Arguments, log: Log) -> Any:
    """The call's result, `RUN` if its tensors are small and none is in the log, or `NOT_KNOWN`."""
    tape, tensors = log.tape, given.tensors
    if tape is None:
        if _C._is_torch_function_mode_enabled() or _C._is_tracing():  # it would see the questions below
            return NOT_KNOWN
        is_small = not log.memories and all(
            type(x) in USUAL and not x.is_nested and x.numel() < LARGE_TENSOR for x in tensors
        )
        return RUN if is_small else NOT_KNOWN
    if tape.modes is None or log.has_borrowed or log.has_selections or log.total >= log.limit:
        return NOT_KNOWN
    values: list[Value | None] = []
    is_wanted = is_read = False
    for tensor in tensors:
        if type(tensor) not in USUAL:
            return NOT_KNOWN
        value = tape.values.get(id(tensor))
        if value is not None and value.weak() is tensor:
            is_read, is_wanted = True, is_wanted or value.memory.is_written or tensor.numel() >= LARGE_TENSOR
        elif usual_keys(tensor) and id(storage := tensor.untyped_storage()) not in log.by_owner and storage.resizable():
            value, is_wanted = None, is_wanted or tensor.numel() >= LARGE_TENSOR
        else:
            return NOT_KNOWN
        values.append(value)
    if not is_wanted:
        return NOT_KNOWN if is_read else RUN
    has_grad = torch.is_grad_enabled()
    key, descriptions = [function, (has_grad, *tape.modes), *kwargs, *given.key], []
    for tensor, value in zip(tensors, values):
        if value is None:
            descriptions.append((tensor.shape, tensor.stride(), tensor.dtype, usual_keys(tensor), tensor.get_device()))
        else:
            descriptions.append(value.description)
        is_late = value is not None and type(value.memory) is LateStorage
        follows = value.is_connected and value.memory.is_tracked if is_late else tensor.requires_grad  # type: ignore[union-attr]
        if follows and (has_grad or is_late):
            return NOT_KNOWN
        key += descriptions[-1], follows
    recording = recordings.get(tuple(key))
    if type(recording) is not Recording or not _is_one_line(recording, tape, tensors):
        return NOT_KNOWN
    (step,) = recording.steps
    if not step.outputs:
        written = values[recording.results[0]]
        if not log.may_write(written.memory if written else None):
            return NOT_KNOWN
    placed = [value or tape.placed(x, described) for x, value, described in zip(tensors, values, descriptions)]
    made = tape.add(step, [placed[at] for at in step.inputs], [given.floats[at] for at in step.floats])
    return made[0] if made else tensors[recording.results[0]]


def _is_one_line(recording: Recording, tape: Any, tensors: list[torch.Tensor]) -> bool:
    """One that gives one tensor, and needs no check of indices, of overlap or of what autograd has saved."""
    if len(recording.steps) != 1 or recording.container or not recording.fuses_well or recording.is_tracked:
        return False
    (step,) = recording.steps
    operation = step.operation
    if operation is None or operation.has_positions or recording.device != tape.device:
        return False
    target = operation.form.target
    if target is None:
        return len(recording.extras) == 1 and recording.results == step.outputs and len({*step.inputs}) == len(tensors)
    at = step.inputs[target]
    if recording.extras or recording.results != [at] or tape.is_tracked or not tensors[at].is_contiguous():
        return False
    storage = tensors[at].untyped_storage()
    is_read_too = step.inputs.count(at) > 1 and not operation.is_pointwise
    return not is_read_too and sum([x.untyped_storage() is storage for x in tensors]) == 1
