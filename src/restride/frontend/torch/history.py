"""Autograd's history for late tensors that a kernel has filled.

Each that is alive gets one node, whose gradient is fused. The node reaches back to the nearest tensors that are alive
or come from outside, its *anchors*, so that a hook or a gradient asked of any tensor is as in the plain call.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from restride._support.cache import BoundedCache
from restride.frontend.log import pace
from restride.frontend.log.graphs import memory_order
from restride.frontend.log.keys import Frame, Key, Role
from restride.frontend.log.memories import extent_of
from restride.frontend.log.operations import Layout
from restride.frontend.torch.entries import Entry
from restride.frontend.torch.forms import FLOAT_LAYOUT
from restride.frontend.torch.pullbacks import Pullback
from restride.frontend.torch.recording import layout_of
from restride.frontend.torch.values import LateStorage, Value, tensor_at
from restride.runtime import current_settings

NoteBackward: TypeAlias = Callable[[object, float, int], None]
"""Takes a pullback, its seconds, and the bytes that PyTorch's own backward pass would have moved."""

_autograd = torch._C._autograd
_pullbacks: BoundedCache[Pullback] = BoundedCache(512)


@contextlib.contextmanager
def views_following(memory: LateStorage, tensor: torch.Tensor) -> Iterator[None]:
    """For a block that gives `tensor` a history, which its views then get too.

    Each is taken again, so that its node leads to its own parent. One from before a write leads straight to `tensor`,
    as in PyTorch, which sees to that when it finds that the version has changed.
    """
    alive = {value: view for value in memory.values[1:] if value.is_connected and (view := value.tensor()) is not None}
    stale = [view for value, view in alive.items() if value.is_stale]
    kinds = [*map(_autograd._get_creation_meta, stale)]
    for view in stale:  # the parts of a split would refuse
        _autograd._set_creation_meta(view, _autograd.CreationMeta.DEFAULT)
    with torch.autograd._unsafe_preserve_version_counter(tensor):
        yield
        torch.autograd.graph.increment_version(tensor)
        _ = [view.grad_fn for view in stale]
    for view, kind in zip(stale, kinds):
        _ = view.grad_fn
        _autograd._set_creation_meta(view, kind)
    splits: dict[object, Any] = {}
    for value, view in alive.items():
        if not value.is_stale:
            again = value.derived(lambda each, own=value: None if each is own else each.tensor(), splits)  # type: ignore[misc]
            torch._C._swap_tensor_impl(view, again)


def give_fused_histories(entries: Sequence[Entry], note_backward: NoteBackward | None) -> None:
    with torch.enable_grad():
        for at, entry in enumerate(entries):
            for value in entry.written:
                memory = value.memory
                is_due = isinstance(memory, LateStorage) and memory.is_tracked and memory.last_line == at
                if is_due and (tensor := memory.values[0].tensor()) is not None:
                    _give_history(tensor, memory, _Ancestry(entries[: at + 1], memory), note_backward)  # type: ignore[arg-type]


def _give_history(tensor: torch.Tensor, memory: LateStorage, ancestry: _Ancestry, note: NoteBackward | None) -> None:
    name = ancestry.key, (*ancestry.follows,), (*ancestry.totals,)
    pullback = _pullbacks.get(name) or _pullbacks.add(name, Pullback(*name))
    has_views = any(value.weak() is not None for value in memory.values[1:])
    with views_following(memory, tensor) if has_views else contextlib.nullcontext():
        _apply((pullback, ancestry, tensor, note), *[ancestry.inputs[frame] for frame in pullback.follows])


class _Ancestry:
    """The lines that a late tensor comes from, as a key whose first frame is that tensor.

    `inputs` has the tensor or the float for each frame that is read. An anchor that is dense is seen in memory order,
    which `orders` has. Those in `cut` are read in parts, and so get a C-contiguous gradient from PyTorch.
    `follows` has the frames that may get a gradient. `totals` has the memories of reductions that the kernel has
    filled, though their tensors are dead.
    """

    def __init__(self, entries: Sequence[Entry], memory: LateStorage) -> None:
        self.inputs: dict[int, Any] = {}
        self.orders: dict[int, list[int]] = {}
        self.cut: set[int] = set()
        self.follows: list[int] = []
        self.totals: dict[int, Any] = {}
        self._frames: list[Frame] = [(Role.FILLED, memory.layout, False)]
        self._late: dict[Any, int] = {memory: 0}
        self._followed: set[Any] = {memory}
        self._known: dict[object, int] = {}
        self._splits: dict[object, Any] = {}
        lines = []
        for at in reversed(range(len(entries))):
            entry = operation, operands, floats, results = entries[at]
            if not any(value.memory in self._late for value in entry.written):
                continue
            line: list[Any] = [operation]
            is_followed = any(value.memory in self._followed for value in entry.written)
            for value, layout, follows in zip(operands, operation.operands, operation.form.signature.follows):
                line += self._place(value, layout, follows and is_followed, at)
            for number in floats:
                line += self._input(np.array(number), (Role.READ, FLOAT_LAYOUT, True)), 0
            for value in results:
                line += self._late_frame(value.memory), 0
            if operation.is_total and (own := results[0].memory) is not memory and own.last_line == at:  # type: ignore[union-attr]
                self.totals[self._late[own]] = own
            lines.append((*line,))
        self.key = Key((*self._frames,), (*reversed(lines),))

    def _input(self, value: Any, frame: Frame) -> int:
        self.inputs[len(self._frames)] = value
        self._frames.append(frame)
        return len(self._frames) - 1

    def _late_frame(self, memory: Any) -> int:
        if memory not in self._late:
            self._late[memory] = len(self._frames)
            self._frames.append((Role.DEAD, memory.layout, False))
        return self._late[memory]

    def _place(self, value: Value, layout: Layout, follows: bool, line: int) -> tuple[int, int]:
        memory = value.memory
        for anchor in value.ancestors():
            if (tensor := anchor.tensor()) is not None:
                break
        if tensor is None or (isinstance(memory, LateStorage) and memory.last_line >= line):
            if follows:
                self._followed.add(memory)
            return self._late_frame(memory), value.offset
        whole, offset = layout_of(*anchor.description[:3]), value.offset - anchor.offset
        order, size = memory_order(whole), extent_of(0, whole)[1]
        is_dense = size == tensor.nbytes and tensor.permute(order).is_contiguous()
        if not (is_dense and whole[2] == layout[2] and offset >= 0 and extent_of(offset, layout)[1] <= size):
            anchor, tensor, whole, offset, is_dense = value, value.derived(Value.tensor, self._splits), layout, 0, False
        frame = self._known.get((anchor, follows))
        if frame is None:
            if is_dense:
                whole = tuple([whole[0][axis] for axis in order]), tuple([whole[1][axis] for axis in order]), whole[2]
            frame = self._known[anchor, follows] = self._input(tensor, (Role.READ, whole, not is_dense))
            if is_dense and order != sorted(order):
                self.orders[frame] = order
            if follows:
                self.follows.append(frame)
        if math.prod(layout[0]) < tensor.numel():
            self.cut.add(frame)
        return frame, offset


class RestrideFused(torch.autograd.Function):  # type: ignore[misc]
    """It saves a copy of an anchor that PyTorch's operators would not have saved, since that may be written next."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Pullback, _Ancestry, torch.Tensor, Any], *anchors: torch.Tensor) -> torch.Tensor:
        pullback, ancestry, result, note = given
        inputs = {frame: ancestry.inputs[frame] for frame in pullback.kept}
        tensors = {frame: value for frame, value in inputs.items() if type(value) is not np.ndarray}
        with torch.enable_grad():
            saved = [x if frame in pullback.saved_by_pytorch else x.clone() for frame, x in tensors.items()]
        ctx.save_for_backward(*saved)
        values = {frame: value for frame, value in inputs.items() if frame not in tensors}
        for frame in pullback.totals:
            values[frame] = tensor_at(ancestry.totals[frame].owner(), 0, ancestry.totals[frame].layout).clone()
        ctx.state = pullback, [*tensors], values, ancestry.orders, ancestry.cut, note, current_settings()
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        pullback, frames, values, orders, cut, note, settings = ctx.state
        if cotangent is None:
            return (None,) * (1 + len(pullback.follows))
        start, inputs = pace.clock(), dict(values)
        with torch._C.DisableTorchFunctionSubclass():
            for frame, tensor in zip(frames, ctx.saved_tensors if frames else ()):  # with none, it may run twice
                tensor = tensor if frame in pullback.follows else tensor.detach()
                inputs[frame] = tensor.permute(orders[frame]) if frame in orders else tensor
            found = pullback(inputs, cotangent, settings)
            for frame in orders.keys() & found.keys():
                found[frame] = found[frame].permute(np.argsort(orders[frame]).tolist())
                if frame in cut:
                    found[frame] = found[frame].contiguous()
        if note is not None:
            note(pullback, pace.clock() - start, pullback.plain_work)
        return None, *map(found.get, pullback.follows)


# The Python half of `Function.apply` only looks for transforms, under which nothing is put off.
_apply = super(torch.autograd.Function, RestrideFused).apply
