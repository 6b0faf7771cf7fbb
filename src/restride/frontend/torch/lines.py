"""Putting one call of PyTorch off: its recording, the checks that belong to its own line, and its late results."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from restride._support.cache import BoundedCache
from restride.arrays.torch import host_view
from restride.frontend.capture import twins
from restride.frontend.log import indices, pace
from restride.frontend.log.library import Host
from restride.frontend.log.operations import Described
from restride.frontend.torch import ambient, sizes
from restride.frontend.torch.arguments import Arguments, substituted
from restride.frontend.torch.forms import TorchOperation
from restride.frontend.torch.functions import Function
from restride.frontend.torch.recorder import Recorder
from restride.frontend.torch.recording import Recording, Refusal, Step, own_recording
from restride.frontend.torch.tape import Tape, description_of, others_sharing, overlap
from restride.frontend.torch.values import LateStorage, Value
from restride.runtime.overlap import overlaps_itself

NO_BREAK = Refusal(None)
_STEP_SECONDS = 4e-5  # about what a late tensor costs, beyond a late array
_RECORDING_SECONDS = 1e-4  # about what a dispatch mode adds to a call

recordings: BoundedCache[Recording | Refusal] = BoundedCache(8192)
_for_any_size: BoundedCache[Recording] = BoundedCache(1024)


def forget() -> None:
    recordings.clear()
    _for_any_size.clear()


def _keep(name: object, general: object, recording: Recording | Refusal, given: Arguments) -> None:
    recordings.add(name, recording)
    if (
        general
        and general not in _for_any_size
        and isinstance(recording, Recording)
        and sizes.holds_for_any_size(recording, given.tensors)
    ):
        _for_any_size.add(general, recording)


def is_tracked(tensor: torch.Tensor, value: Value | None) -> bool:
    """What its `requires_grad` is, or will be after a flush."""
    if value is not None and isinstance(value.memory, LateStorage):
        return value.is_connected and value.memory.is_tracked
    return tensor.requires_grad


class Lines:
    """`followed` has the storages of a forced call's arguments and of what comes from them."""

    def __init__(self, host: Host) -> None:
        self._host, self._log = host, host.log
        self.followed: dict[int, Any] = {}

    def follow(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.followed[id(storage)] = weakref.ref(storage)

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        tape = self._log.tape
        return None if tape is None else tape.value_of(tensor)

    def tape_for(self, device: torch.device) -> Tape:
        log = self._log
        is_elsewhere = device.type != "cpu" if log.tape is None else log.tape.device != device
        if is_elsewhere or log.has_selections or log.total >= log.limit:
            log.flush()
        if log.tape is None:
            log.tape = Tape(log, device)
        return log.tape

    def call(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], given: Arguments, modes: Any
    ) -> Any:
        """Gives what PyTorch would return, or a `Refusal`."""
        key, follows = [function, modes, *kwargs, *given.key], []
        for tensor in given.tensors:
            value = self.value_of(tensor)
            follows.append(is_tracked(tensor, value))
            key += description_of(tensor) if value is None else value.description, follows[-1]
        if modes[0] and any(follows) and (ambient.autograd_is_watched() or any(map(_is_stale_view, given.tensors))):
            return NO_BREAK
        recording = recordings.get(name := tuple(key))
        if recording is None:
            start, pattern = pace.clock(), sizes.pattern_of(given.tensors)
            general = pattern and (
                *[part[2:] if type(part) is tuple and part is not modes else part for part in key],
                pattern,
            )
            if general and (known := _for_any_size.get(general)):
                recording = sizes.resized(known, given.tensors)
                self._host.account.note_inference(pace.clock() - start)
            elif hasattr(function.call, "tables_among"):
                recording = own_recording(function.call, args, kwargs, given.tensors, [modes[0] and x for x in follows])
            elif self._host.is_forced:
                recording = _recorded_on_zeros(function, args, kwargs, given, follows)
            else:
                return self._recorded((name, general), function, args, kwargs, given)
            if recording is None:
                return Refusal("is not fused with these arguments")
            _keep(name, general, recording, given)
        if isinstance(recording, Refusal):
            return recording
        if not self._host.is_forced and (not recording.fuses_well or self._is_better_alone(recording)):
            return NO_BREAK
        return self._put_off(recording, given)

    def _is_better_alone(self, recording: Recording) -> bool:
        operations = [] if self._log.flat else [step.operation for step in recording.steps if step.operation]
        return len(operations) == 1 and self._host.account.pace.is_better_alone.get(operations[0], False)

    def _recorded(
        self, names: tuple[object, object], function: Function, args: Any, kwargs: Any, given: Arguments
    ) -> Any:
        """The call itself is recorded, so nothing is computed twice."""
        account = self._host.account
        account.is_settled = False
        if account.is_losing(self._log.work):
            return NO_BREAK
        self._host.expose()
        recorder = Recorder(function, given.tensors, given.floats)
        refusal = recorder.run(args, kwargs)
        start = pace.clock()
        recording = refusal or recorder.recording()
        _keep(*names, recording, given)
        account.note_inference(pace.clock() - start + _RECORDING_SECONDS)
        if type(recording) is Recording and recording.fuses_well:
            twins.mark_callers_useful()  # their next call is the first that can put it off
        return recorder.result if recorder.has_run else recording

    def _put_off(self, recording: Recording, given: Arguments) -> Any:
        tensors = [*given.tensors, *recording.extras]
        self._host.account.loss += _STEP_SECONDS * len(recording.steps)
        for step in recording.steps:
            operands = [tensors[at] for at in step.inputs]
            if step.view is not None:
                function, args, kwargs = step.view
                name = function.overloadpacket.__name__
                made = self.view(operands[0], functools.partial(viewed, function, args, kwargs), name, name == "detach")
            else:
                made = self._line(step, operands, [given.floats[at] for at in step.floats], recording.device)
            for at, tensor in zip(step.outputs, [made] if isinstance(made, torch.Tensor) else made):
                if at is not None:
                    tensors[at] = tensor
        results = [tensors[at] for at in recording.results]
        if self._host.is_forced:
            for tensor in results:
                self.follow(tensor)
        return results[0] if recording.container is None else recording.container(results) if results else None

    def view(self, tensor: torch.Tensor, view: Callable[[torch.Tensor], Any], name: str, detaches: bool) -> Any:
        """Views are PyTorch's own. The tape notes those of late tensors, and those that a gradient goes through."""
        value, has_grad = self.value_of(tensor), torch.is_grad_enabled()
        is_late = value is not None and value.memory.is_late
        if not is_late and not (has_grad and tensor.requires_grad and not detaches and name != "as_strided"):
            return view(tensor)
        if not is_late and (memory := self._log.memory_of(tensor.untyped_storage())) and memory.is_written:
            self._log.flush()  # autograd would take the write for one that came after the view
        may_leave_parent = name == "as_strided" and value is not None and value.parent is not None
        if is_late and (may_leave_parent or not has_grad) and not detaches and is_tracked(tensor, value):
            self._log.flush()
            return view(tensor)
        if is_late and may_leave_parent:
            value.memory.is_sealed = True  # type: ignore[union-attr]
        tape = self._log.tape if is_late else self.tape_for(tensor.device)
        if not is_late and others_sharing(self._log, tensor.untyped_storage()):
            return view(tensor)
        parent, result = tape.placed(tensor), view(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            tape.add_views(parent, result, view, detaches=detaches)
        return result

    def _line(self, step: Step, operands: list[torch.Tensor], floats: list[float], device: torch.device) -> Any:
        log, operation = self._log, step.operation
        assert operation is not None
        target = operation.form.target
        if target is not None and not self._can_write(operation, operands, target):
            return self._run_now(operation, operands, floats)
        if operation.has_positions and not self._has_valid_indices(operation, operands):
            return self._run_now(operation, operands, floats)
        for at, tensor in enumerate(operands):
            if (log.has_borrowed or at == target or self.value_of(tensor) is None) and log.memories:
                others = others_sharing(log, tensor.untyped_storage())
                if others and (at == target or any(other.is_written for other in others)):
                    log.flush()
        tape = self.tape_for(device)
        if target is not None and operation.form.is_tracked and tape.value_of(operands[target]) is None:
            return self._run_now(operation, operands, floats)
        return tape.add(step, [*map(tape.placed, operands)], floats)

    def _can_write(self, operation: TorchOperation, operands: Sequence[torch.Tensor], target: int) -> bool:
        """PyTorch is left with what overlaps, and with a write that changes the history of a tensor from outside."""
        tensor, value = operands[target], self.value_of(operands[target])
        memory = None if value is None else value.memory
        if isinstance(memory, LateStorage):
            if operation.form.is_tracked and (memory.is_sealed or not value.is_connected):  # type: ignore[union-attr]
                return False
            if memory.is_tracked and not operation.form.is_tracked:
                return False
        elif operation.form.is_tracked or not self._log.may_write(memory):
            return False
        elif self._log.tape is not None and self._log.tape.is_tracked:  # a gradient may need what is there now
            self._log.flush()
        if not tensor.is_contiguous() and overlaps_itself(Described(*operation.operands[target])):
            return False
        for at, other in enumerate(operands):
            is_same = other.data_ptr() == tensor.data_ptr() and operation.operands[at] == operation.operands[target]
            if at != target and not (is_same and operation.is_pointwise) and overlap(tensor, other):
                return False
        return True

    def _has_valid_indices(self, operation: TorchOperation, operands: Sequence[torch.Tensor]) -> bool:
        log, (sources, _, positions) = self._log, operation.graph
        found = [log.memory_of(tensor.untyped_storage()) for tensor in operands]
        if indices.are_proved_valid(log.lines(), operation, found):
            return True
        needed = [at for at, source in enumerate(sources) if source in positions.inputs]
        if log.has_borrowed or any(found[at] and found[at].is_written for at in needed):  # type: ignore[union-attr]
            log.flush()
        return positions.are_valid({sources[at]: host_view(operands[at].detach().cpu()) for at in needed})

    def _run_now(self, operation: TorchOperation, operands: list[torch.Tensor], floats: list[float]) -> Any:
        self._log.flush()
        function, arguments = operation.form.call([*operands, *floats], operation.numbers, None)
        with torch._C._DisableAutocast():
            made = function(*arguments)
        signature = operation.form.signature
        if signature.rank_before is not None:
            return torch.ops.aten._unsafe_view.default(made, operation.results[0][0])
        return made if isinstance(made, torch.Tensor) else [made[position] for position, _, _ in signature.results]


def viewed(function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensor: torch.Tensor) -> Any:
    return function(tensor, *args, **kwargs)


def _is_stale_view(tensor: torch.Tensor) -> bool:
    """Autograd refuses some views once their base has been written."""
    try:
        _ = tensor._is_view() and tensor.grad_fn
    except RuntimeError:
        return True
    return False


def _recorded_on_zeros(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], given: Arguments, follows: Sequence[bool]
) -> Recording | Refusal | None:
    """None where that raises, which the real call then may do too."""
    zeros = {id(tensor): _zeros_like(tensor, tracked) for tensor, tracked in zip(given.tensors, follows)}
    options = {name: substituted(value, zeros) for name, value in kwargs.items()}
    recorder = Recorder(function, [*zeros.values()], given.floats)
    try:
        with ambient.warnings_held_back() as heard:
            refusal = recorder.run(substituted([*args], zeros), options)
    except Exception:
        return None
    recording = refusal or recorder.recording()
    return NO_BREAK if heard and type(recording) is Recording else recording


def _zeros_like(tensor: torch.Tensor, is_tracked: bool) -> torch.Tensor:
    size = 1 + sum([(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride())])
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        cells = torch.zeros(max(size, 0), dtype=tensor.dtype, device=tensor.device, requires_grad=is_tracked)
        return (cells.clone() if is_tracked else cells).as_strided(tensor.shape, tensor.stride())
