"""Tensors and their storages, as one log knows them."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from restride._support.layout import array_at
from restride.arrays.torch import torch_dtype
from restride.frontend.log.memories import LateMemory, OutsideMemory
from restride.frontend.log.operations import Layout

_users_of = getattr(torch._C, "_storage_Use_Count", None)  # some builds of PyTorch 2.6 and 2.7 lack it


def tensor_at(storage: Any, start: int, layout: Layout) -> torch.Tensor:
    """It begins `start` bytes into the storage, and has no history."""
    shape, strides, dtype = layout
    blank, size = torch.empty(0, dtype=torch_dtype(dtype), device=storage.device), dtype.itemsize
    return blank.set_(storage, start // size, shape, [stride // size for stride in strides])


class LateStorage(LateMemory):
    """`values` has the tensor that it was made for, and then the views of that. `last_line` is the last that writes it.

    It `is_tracked` if that tensor is to get a history, and `is_sealed` if it has views that a write must not give one.
    """

    __slots__ = ("is_sealed", "is_tracked", "last_line", "on_cpu", "values")

    values: list[Value]
    is_sealed: bool
    is_tracked: bool
    last_line: int
    on_cpu: bool

    def buffer(self, offset: int, layout: Layout) -> Any:
        return self.array(offset, layout) if self.on_cpu else tensor_at(self.owner(), offset, layout)


class OutsideStorage(OutsideMemory):
    """It `is_borrowed` if PyTorch has not allocated it, or has lent it to NumPy."""

    __slots__ = ("is_borrowed", "on_cpu", "values")

    values: list[Value]
    is_borrowed: bool
    on_cpu: bool

    def hold(self) -> Any:
        return self.owner

    @property
    def is_orphan(self) -> bool:
        held = [value for value in self.values if value.held is not None]
        return (
            _users_of is not None
            and _users_of(self.owner._cdata) <= len(held) + 1
            and all(map(Value.is_only_held, held))
        )

    def buffer(self, offset: int, layout: Layout) -> Any:
        if self.on_cpu:
            return array_at(self.address + offset, *layout)
        return tensor_at(self.owner, offset - self.start, layout)


class Value:
    """A tensor that is `offset` bytes into its memory. Only one from outside, that is no known view, is `held`.

    A view is `view(parent)`, or a `part` of that. It `is_connected` if gradients pass from it to the tensor that has
    no parent. It was taken after so many `lines`.
    """

    __slots__ = ("description", "held", "is_connected", "lines", "memory", "offset", "parent", "part", "view", "weak")

    def __init__(
        self,
        tensor: torch.Tensor,
        description: tuple[Any, ...],
        memory: LateStorage | OutsideStorage,
        offset: int,
        parent: Value | None = None,
        view: Callable[[torch.Tensor], Any] | None = None,
        part: int | None = None,
        is_connected: bool = True,
        lines: int = 0,
    ) -> None:
        self.weak, self.held = weakref.ref(tensor), tensor if parent is None and not memory.is_late else None
        self.description, self.memory, self.offset = description, memory, offset
        self.parent, self.view, self.part, self.is_connected = parent, view, part, is_connected
        self.lines = lines
        memory.values.append(self)

    def tensor(self) -> torch.Tensor | None:
        """None if it is dead."""
        tensor = self.weak()
        if tensor is not None:
            tensor._fix_weakref()  # it may have lived on in C++ alone
        return tensor

    @property
    def is_stale(self) -> bool:
        """Whether it is a view from before a write, whose gradient PyTorch passes straight to the base."""
        is_view = self.parent is not None and self.is_connected
        return is_view and isinstance(self.memory, LateStorage) and self.lines <= self.memory.last_line

    def ancestors(self) -> Iterator[Value]:
        """It, and then those that its gradient passes through."""
        value, skips = self, False
        while value.parent is not None:
            if not skips:
                yield value
            value, skips = value.parent, skips or value.is_stale
        yield value

    def is_only_held(self) -> bool:
        return _references(self) <= _HELD_BY_VALUE

    def derived(self, find: Callable[[Value], torch.Tensor | None], splits: dict[object, Any]) -> torch.Tensor:
        """What `find` gives for it, or else its views of what that gives for an ancestor.

        `splits` keeps the parts of each split, so that it is not made again for each of them.
        """
        start, tensor = next((each, found) for each in self.ancestors() if (found := find(each)) is not None)
        path: list[Any] = []
        value: Any = self
        while value is not start:
            path.append(value)
            value = value.parent
        for value in reversed(path):
            view: Any = value.view
            if value.part is None:
                tensor = view(tensor)
            else:
                tensor = (splits.get(view) or splits.setdefault(view, view(tensor)))[value.part]
        return tensor


def _references(value: Any) -> int:
    return sys.getrefcount(value.held)


_HELD_BY_VALUE = _references(types.SimpleNamespace(held=[]))
