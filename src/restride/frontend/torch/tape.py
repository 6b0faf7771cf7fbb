"""The PyTorch lines of one log, with the tensors that each is given."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from restride._support.layout import array_at
from restride.frontend.log.lines import CONSTANT
from restride.frontend.log.log import Log
from restride.frontend.log.memories import BorrowedMemory, OutsideMemory
from restride.frontend.torch import ambient, history
from restride.frontend.torch.ambient import usual_keys
from restride.frontend.torch.entries import Entry
from restride.frontend.torch.recording import Step, layout_of
from restride.frontend.torch.replay import TorchReplay
from restride.frontend.torch.values import LateStorage, OutsideStorage, Value
from restride.targets.torch.threads import on_its_threads

_MOST_OVERLAP_WORK = 1 << 10


def description_of(tensor: torch.Tensor) -> Any:
    """None unless its work can be put off."""
    keys = usual_keys(tensor)
    return (tensor.shape, tensor.stride(), tensor.dtype, keys, tensor.get_device()) if keys else None


class Tape:
    """`values` finds a tensor by its identity. All lines are on one `device`."""

    is_tracked = is_settled = False

    def __init__(self, log: Log, device: torch.device) -> None:
        self._log, self.device, self.on_host = weakref.proxy(log), device, device.type == "cpu"
        modes = None if torch._C._len_torch_function_stack() else ambient.modes()
        self.modes = modes and modes[1:]
        """All but whether gradients are on. Changing any of them flushes."""
        self.values: dict[int, Value] = {}
        self.entries: list[Entry] = []
        self._totals: list[Any] = []
        """Storages that are kept alive, so that a kernel fills them for the backward pass."""

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        value = self.values.get(id(tensor))
        return value if value is not None and value.weak() is tensor else None

    def placed(self, tensor: torch.Tensor, description: Any = None) -> Value:
        """Its value, which is added if it comes from outside."""
        value = self.value_of(tensor)
        if value is None:
            storage, address = tensor.untyped_storage(), tensor.data_ptr()
            memory = self._log.memory_of(storage) or self._outside(tensor, storage, address)
            value = self.values[id(tensor)] = Value(
                tensor, description or description_of(tensor), memory, address - memory.address
            )
        return value

    def _outside(self, tensor: torch.Tensor, storage: Any, address: int) -> OutsideStorage:
        log, size, root = self._log, storage.nbytes(), tensor if tensor._base is None else tensor._base
        layout = layout_of(root.shape, root.stride(), root.dtype)
        if root.nbytes != size or 0 in layout[1] or root.dtype != tensor.dtype:
            layout = layout_of([size // tensor.itemsize], [1], tensor.dtype)
        memory = OutsideStorage(storage, address, layout, len(log.memories), storage.data_ptr() - address)
        memory.values, memory.on_cpu, memory.is_borrowed = [], self.on_host, not storage.resizable()
        log.has_borrowed |= memory.is_borrowed
        log.note_held(size)
        log.add_memory(memory, id(storage))
        return memory

    def add_views(self, parent: Value, result: Any, view: Callable[[torch.Tensor], Any], *, detaches: bool) -> None:
        memory, is_several = parent.memory, not isinstance(result, torch.Tensor)
        if isinstance(memory, LateStorage):
            memory.is_sealed |= is_several or not (detaches or torch.is_grad_enabled())
        for at, tensor in enumerate(result if is_several else [result]):
            if self.value_of(tensor) is None:
                is_connected = parent.is_connected and not detaches and tensor.dtype is parent.description[2]
                offset = tensor.data_ptr() - memory.address if tensor.numel() else 0
                part = at if is_several else None
                self.values[id(tensor)] = Value(
                    tensor, description_of(tensor), memory, offset, parent, view, part, is_connected, len(self.entries)
                )

    def add(self, step: Step, operands: Sequence[Value], floats: Sequence[float]) -> list[torch.Tensor]:
        """A line. Gives its late results."""
        log, operation = self._log, step.operation
        assert operation is not None
        line: list[Any] = [operation]
        for value in operands:
            line += value.memory.index, value.offset
        line += [CONSTANT, 0] * len(floats)
        tensors, results, is_tracked = [], list[Value](), operation.form.is_tracked
        for (shape, strides, dtype, has_history), layout in zip(step.blanks, operation.results):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            storage = tensor.untyped_storage()
            memory = LateStorage(weakref.ref(storage), tensor.data_ptr(), layout, len(log.memories))
            memory.values, memory.on_cpu, memory.last_line = [], self.on_host, len(self.entries)
            memory.is_tracked, memory.is_sealed = has_history, False
            log.add_memory(memory, id(storage))
            if is_tracked and operation.is_total:
                self._totals.append(storage)
            if len(operation.descriptions) == len(results):
                operation.descriptions += (description_of(tensor),)
            value = self.values[id(tensor)] = Value(tensor, operation.descriptions[len(results)], memory, 0)
            line += memory.index, 0
            tensors.append(tensor)
            results.append(value)
        if (target := operation.form.target) is not None:
            written = operands[target].memory
            if isinstance(written, LateStorage):
                written.last_line, written.is_tracked = len(self.entries), written.is_tracked or is_tracked
            else:
                written.is_written = log.writes_outside = True
        entry, constants = Entry(operation, operands, floats, results), [*map(np.array, floats)]
        self.is_tracked |= is_tracked
        self.entries += [entry]
        log.add(line, constants)
        log.work += operation.work
        return tensors

    # What the log asks at a flush

    run = staticmethod(on_its_threads)

    def replay(self, batch: Any) -> TorchReplay:
        self.is_settled = True
        return TorchReplay(batch, self.entries)

    def settle(self, note_backward: history.NoteBackward | None) -> None:
        """After a kernel, which PyTorch has not seen."""
        if self.is_settled:
            return
        self.is_settled = True
        with torch._C.DisableTorchFunction():
            for entry in self.entries:
                entry.count_write()
            if self.is_tracked:
                history.give_fused_histories(self.entries, note_backward)

    def close(self) -> None:
        """A memory and its values refer to each other."""
        for value in self.values.values():
            value.memory.values = []


def others_sharing(log: Log, storage: Any) -> list[OutsideMemory]:
    """The other memories of the log that may cover its bytes. Two that are borrowed may be maps of one file."""
    is_borrowed = not storage.resizable()
    if not (is_borrowed or log.has_borrowed):
        return []
    low, found = storage.data_ptr(), []
    for memory in log.memories:
        if isinstance(memory, OutsideMemory) and memory.owner is not storage:
            may_be_map = is_borrowed and (type(memory) is BorrowedMemory or getattr(memory, "is_borrowed", False))
            if may_be_map or (memory.extent[0] < low + storage.nbytes() and low < memory.extent[1]):
                found.append(memory)
    return found


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they may share a cell."""
    if first.untyped_storage() is not second.untyped_storage():
        return not (first.untyped_storage().resizable() and second.untyped_storage().resizable())
    a, b = (array_at(x.data_ptr(), *layout_of(x.shape, x.stride(), x.dtype)) for x in (first, second))
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
