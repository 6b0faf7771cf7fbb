"""Running a tape's lines one by one in PyTorch, under its own autograd."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from restride.frontend.log.replay import Batch, Replay
from restride.frontend.torch.entries import Entry
from restride.frontend.torch.forms import Operator
from restride.frontend.torch.history import views_following
from restride.frontend.torch.values import LateStorage, Value, tensor_at


class TorchReplay:
    """If a signal's handler raises in the middle, another call does what is left.

    A late tensor that is dead, or that is to get a history, has a twin until its last line. `copied` counts the
    bytes that the plain code would not have moved.
    """

    def __init__(self, batch: Batch, entries: Sequence[Entry]) -> None:
        others = batch.without(Operator)
        self._others, self._entries, self.copied = others and Replay(others), entries, 0
        self._twins: dict[Any, torch.Tensor] = {}
        self._done: list[Any] = []
        self._next = 0
        self._last_use = {
            value.memory: at for at, entry in enumerate(entries) for value in (*entry.operands, *entry.results)
        }

    def __call__(self) -> None:
        if self._others:
            self._others()
            self.copied += self._others.copied
        had_grad = torch.is_grad_enabled()
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                while self._next < len(self._entries):
                    self._run(self._next)
                    self._next += 1
        finally:
            torch._C._set_grad_enabled(had_grad)

    def _find(self, value: Value) -> torch.Tensor | None:
        twin = self._twins.get(value.memory)
        if twin is not None:
            return twin if value.parent is None else None
        tensor = value.tensor()
        return _bare(value) if tensor is None and value.parent is None else tensor

    def _run(self, at: int) -> None:
        entry = operation, operands, floats, results = self._entries[at]
        form, into = operation.form, None
        torch._C._set_grad_enabled(form.is_tracked)
        if len(results) == 1 and _is_filled_at_once(results[0]) and form.filling is not None:
            into = _bare(results[0])
        if len(self._done) == at:
            splits: dict[object, Any] = {}
            tensors = [value.derived(self._find, splits) for value in operands]
            function, arguments = form.call([*tensors, *floats], operation.numbers, into)
            # The call and the note that it has run are one step, which no handler of a signal can come between.
            self._done.extend(itertools.starmap(function, [arguments]))
        if results and into is None and self._done[at] is not None:
            self._deliver(entry, self._done[at])
        self._done[at] = None
        for value in entry.written:
            memory = value.memory
            if isinstance(memory, LateStorage) and memory.last_line == at and memory in self._twins:
                self._give_history(memory)
        for value in (*operands, *results):
            if self._last_use[value.memory] == at:
                self._twins.pop(value.memory, None)

    def _deliver(self, entry: Entry, made: Any) -> None:
        signature = entry.operation.form.signature
        for (position, _, _), value in zip(signature.results, entry.results):
            tensor = made[position] if isinstance(made, list | tuple) else made
            if signature.rank_before is not None:
                tensor = torch.ops.aten._unsafe_view.default(tensor, value.description[0])
            if _is_filled_at_once(value):
                _bare(value).copy_(tensor.detach())
                self.copied += 2 * tensor.nbytes
            else:
                self._twins[value.memory] = tensor

    def _give_history(self, memory: LateStorage) -> None:
        if memory.owner() is None:
            return
        twin, first = self._twins[memory], memory.values[0]
        self.copied += 2 * twin.nbytes
        if (tensor := first.tensor()) is None:  # only detached views are left
            _bare(first).copy_(twin.detach())
            return
        for _ in range(twin._version):
            torch.autograd.graph.increment_version(tensor)
        with torch.enable_grad(), views_following(memory, tensor):
            tensor.copy_(twin)
        del self._twins[memory]


def _is_filled_at_once(value: Value) -> bool:
    return not value.memory.is_tracked and value.memory.owner() is not None  # type: ignore[union-attr]


def _bare(value: Value) -> torch.Tensor:
    """Another tensor over a late one's memory, through which a write changes no version."""
    tensor = value.tensor()
    return tensor_at(value.memory.owner(), 0, value.memory.layout) if tensor is None else tensor.data
