"""Records a tape while a function runs on real tensors, so that PyTorch itself supplies every meaning.

A dispatch mode sees each ATen operator, below autograd and autocast. A function mode sees the calls that the user
wrote, and so notices those that reach a tensor's data or its autograd state without any operator.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from restride import targets
from restride._support.symbolic import example, fixed
from restride._support.trees import leaves_of
from restride.frontend.torch import schemas
from restride.frontend.torch.moving import with_slices_taken
from restride.frontend.torch.sizes.shadow import Shadow
from restride.frontend.torch.tape import (
    Blank,
    Operation,
    Position,
    SegmentCall,
    Site,
    Storage,
    Tape,
    Value,
    current_mode,
    flattened,
    instances,
    layout_of,
    observed,
    substituted,
    with_numbers,
)
from restride.frontend.torch.undo import Undo, generator_states
from restride.frontend.variation import Variation
from restride.runtime import Segment
from restride.runtime.placement import check_count

aten = torch.ops.aten

MOST_OPERATIONS = 50_000
MOST_CHECKED_ELEMENTS = 4096


class Listener(Protocol):
    def give_up(self, site: Site, reason: str, error: Exception | None = None) -> BaseException:
        """The exception that ends the recording. With an `error`, that is raised in its place."""

    def on_function(self, function: Callable[..., Any], name: str) -> None:
        """The user's code is about to call a function of PyTorch's."""

    def on_lasting_history(self, site: Site, value: Value) -> None:
        """Autograd is about to record a write into a tensor from outside, which nothing can take back."""


def why_not_ordinary(tensor: torch.Tensor) -> str | None:
    """What sets a tensor apart from a strided buffer that operators treat in the usual way."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"meets a {type(tensor).__name__}, which may give each operation a meaning of its own"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "meets a sparse, nested or quantized tensor, which is not one strided buffer"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "is inside a transform such as vmap; fuse the work before and after it"
    if tensor.is_conj() or tensor.is_neg():
        return "meets a tensor that is lazily conjugated or negated; call resolve_conj() outside"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"meets a tensor on the device {tensor.device}, where no backend runs"
    return None


class Recorder:
    """`undo` takes back the writes and the draws of the recorded call.

    Where sizes or floats vary it `is_sized`, and a trace on symbolic numbers has a `shadow`.
    Elsewhere such numbers may only move slices.
    """

    def __init__(self, listener: Listener, variation: Variation | None = None) -> None:
        self.tape, self.undo = Tape(), Undo()
        self._listener, self._variation = listener, variation
        self._values: dict[torch.Tensor, Value] = WeakIdKeyDictionary()
        self.is_sized = variation is not None and variation.varies(
            [*leaves_of(variation.layouts), *[n for n in variation.scalars if isinstance(n, float)]]
        )
        self.shadow = Shadow(self._values.get) if variation and self.is_sized and not variation.is_check else None
        self._storages: dict[StorageWeakRef, Storage] = {}
        self._borrowed: dict[Storage, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators = generator_states([torch.device("cpu")])
        self._function: str | None = None
        self._unseen: dict[int, torch.Tensor] = {}
        self._suspended = False
        self._has_had_grad_mode = self.tape.mode.grad

    def add_argument(self, tensor: torch.Tensor) -> None:
        self._check_ordinary(tensor)
        position, value = len(self.tape.arguments), self._external(tensor)
        self.tape.arguments.append(value)
        if self.shadow and self._variation and any(layout := self._variation.layouts[position]):
            self.shadow.add_argument(value, *layout)

    def has_made(self, tensor: torch.Tensor) -> bool:
        return tensor in self._values and self._values[tensor].made_by is not None

    @contextmanager
    def recording(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # a cached cast of a parameter would look like a constant
        token = targets.observer.set(self._segment)
        try:
            with _Functions(self), _Operators(self):
                yield
        finally:
            targets.observer.reset(token)

    def finish(self, results: Sequence[torch.Tensor]) -> Tape:
        if self.shadow:
            self.shadow.fix_indices()
        self._function = "a result"
        self.tape.results = [self._value(tensor) for tensor in results]
        if any(value.storage in self._borrowed for value in self.tape.results):
            self._give_up("shares its memory with a NumPy array")
        self._function = "the function"
        if not all(now.numpy(force=True).tobytes() == then.numpy().tobytes() for now, then in self._borrowed.values()):
            self._give_up("changes a NumPy array whose memory a tensor shares")
        self._check_generators()
        return self.tape

    def _give_up(self, reason: str) -> NoReturn:
        raise self._listener.give_up(self._site("the function"), reason)

    def _site(self, operator: str) -> Site:
        frame = sys._getframe()
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "restride"):
            frame = frame.f_back
        return Site(self._function or operator, frame.f_code.co_filename, frame.f_lineno)

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        suspended, self._suspended = self._suspended, True
        try:
            yield
        finally:
            self._suspended = suspended

    def function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call in the user's code."""
        if self._suspended:
            return function(*args, **kwargs)
        self._has_had_grad_mode |= torch.is_grad_enabled()
        name = self._function = schemas.spelling(function)
        try:
            self._listener.on_function(function, name)
            if self.shadow is not None:
                return self._shadowed(self.shadow, name, function, args, kwargs)
            if self._variation is not None and not self.is_sized:
                args = with_slices_taken(name, args, kwargs, self._variation, self._narrowed)
                args, kwargs = with_numbers((args, kwargs), fixed)
            return self._called(name, function, args, kwargs)
        finally:
            self._function, self._unseen = None, {}

    def _called(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in schemas.METADATA:
            return function(*args, **kwargs)
        if reason := schemas.why_unfollowable(function, name, kwargs):
            self._give_up(reason)
        if whole := schemas.as_one_operator(name, args, kwargs):
            with self._unrecorded():
                return self._recorded(*whole, {})
        self._unseen = {id(tensor): tensor for tensor in instances((args, kwargs), torch.Tensor)}
        for tensor in self._unseen.values():
            self._check_ordinary(tensor)
        for item in (*args, *kwargs.values()) if name in schemas.MAY_IGNORE_VALUES else ():
            self._unseen.pop(id(item), None)
        result = function(*args, **kwargs)
        self._check_unseen(name, result)
        return result

    def _shadowed(
        self, shadow: Shadow, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name in schemas.METADATA:
            args, kwargs = with_numbers((args, kwargs), fixed)
            return shadow.metadata(name, function(*args, **kwargs), args, kwargs, _caller())
        with self._unrecorded():
            call, first = shadow.prepared(args, kwargs, _caller()), len(self.tape.operations)
        try:
            result = self._called(name, function, *with_numbers((args, kwargs), example if call else fixed))
        except Exception:  # which the function may catch
            shadow.fix_all(call)
            raise
        if call is not None:
            with self._unrecorded():
                shadow.follow(function, call, self.tape.operations[first:], result)
        return result

    def _narrowed(self, tensor: torch.Tensor, axis: int, start: Any, length: int) -> torch.Tensor:
        self._unseen = {}
        result = aten.slice.Tensor(tensor, axis, example(start), example(start) + length)
        operation, positions = self.tape.operations[-1], (Position(start), Position(start + length))
        operation.args, operation.moves = (operation.args[0], axis, *positions), True
        self.tape.positions += positions
        return result

    def _check_unseen(self, name: str, result: Any) -> None:
        """A tensor that went into a call, and reached no operator and no result, was read directly."""
        returned = set(map(id, instances(result, torch.Tensor)))
        for tensor in [tensor for key, tensor in self._unseen.items() if key not in returned]:
            if name != "storage_offset" and tensor.numel() > MOST_CHECKED_ELEMENTS:
                self._give_up("reads a tensor's values into Python; do that outside")
            with self._unrecorded():
                self._recorded(torch.Tensor.storage_offset if name == "storage_offset" else _contents, (tensor,), {})

    def operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An ATen operator that is about to run."""
        if self._suspended or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if self.shadow and self._function is None:  # compiled code has called it
            self.shadow.fix_all()
        for tensor in instances((args, kwargs), torch.Tensor):
            self._unseen.pop(id(tensor), None)
        with self._unrecorded():
            if operator is aten.lift_fresh.default:
                return self._constant(args[0])
            return self._recorded(operator, args, kwargs)

    def _segment(self, segment: Segment, arrays: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
        """One of restride's own operations."""
        token = targets.observer.set(None)
        if self.shadow:
            self.shadow.fix_all()
        try:
            with self._unrecorded():
                if not instances((list(arrays), outs), torch.Tensor):
                    return targets.run(segment, arrays, outs)
                results = self._recorded(SegmentCall(segment), substituted(tuple(arrays), np.ndarray, np.array), {})
            if not all(isinstance(item, torch.Tensor) for item in (*results, *(outs or ()))):
                self._give_up("mixes tensors with the arrays of another library")
            if outs is None:
                return results
            check_count(outs, len(results))
            if any(layout_of(a)[::2] != layout_of(b)[::2] for a, b in zip(outs, results)):
                self._give_up("is given an out= that does not fit")
            return [out.copy_(result) for out, result in zip(outs, results)]
        finally:
            targets.observer.reset(token)

    def _recorded(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operation, written = self._operation(function, args, kwargs), schemas.written(function, args, kwargs)
        for tensor in written:
            self._before_write(operation, tensor)
        operation.is_random = schemas.is_random(function, args, kwargs)
        if operation.is_random:
            devices = [*[value.layout.device for value in operation.inputs], *instances(kwargs, torch.device)]
            devices = list({torch.empty(0, device=device).device for device in ["cpu", *devices]})
            self._check_generators()
            self.undo.before_draw(devices)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self._listener.give_up(operation.site, "raised an exception, which other values may not", error)
            raise
        if operation.is_random:
            self._generators |= generator_states(devices)
        self._complete(operation, result, written)
        return result

    def _before_write(self, operation: Operation, tensor: torch.Tensor) -> None:
        value = self._values[tensor]
        if value.storage in self._borrowed:
            self._give_up("writes into the memory of a NumPy array")
        if value.made_by is None and schemas.may_change_layout(operation.function, tensor):
            self._give_up("changes the shape or the strides of a tensor from outside; use the form without _")
        if value.storage.external and not schemas.view_out_of_place(operation.function):
            if operation.tracked and not schemas.updates_statistics(operation.function):
                self._listener.on_lasting_history(operation.site, value)
            self.undo.before_write(tensor)

    def _check_generators(self) -> None:
        if not all(torch.equal(generator.get_state(), state) for generator, state in self._generators.items()):
            self._give_up("sets the state of the random generator; seed it outside")

    def _check_ordinary(self, tensor: torch.Tensor) -> None:
        if reason := why_not_ordinary(tensor):
            self._give_up(reason)

    def _operation(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operation:
        if schemas.takes_only_a_layout(function):
            self._check_ordinary(args[0])
            args = (Blank(layout_of(args[0])), *args[1:])
        mode, tensors = current_mode(), instances((args, kwargs), torch.Tensor)
        values = {id(tensor): self._value(tensor) for tensor in tensors}
        requiring = frozenset(values[id(tensor)] for tensor in tensors if tensor.requires_grad)
        # PyTorch switches forward-mode gradients off while the `forward` of a custom function runs.
        if requiring and self._has_had_grad_mode and not mode.inference and not torch._C._is_fwd_grad_enabled():
            self._give_up("is inside a custom autograd function, whose backward would be lost")
        if instances((args, kwargs), torch.Generator):
            self._give_up("draws from a generator of its own; draw outside, and pass the numbers in")
        if instances((args, kwargs), (torch.UntypedStorage, torch.ScriptObject)):
            self._give_up("takes an object whose state cannot be checked")
        if len(self.tape.operations) >= MOST_OPERATIONS:
            self._give_up(f"comes after {MOST_OPERATIONS:,} other operators; fuse the body of the loop")
        args, kwargs = substituted((args, kwargs), torch.Tensor, lambda tensor: values[id(tensor)])
        site = self._site(schemas.spelling(function))
        return Operation(function, args, kwargs, list(values.values()), requiring, mode, site)

    def _complete(self, operation: Operation, result: Any, written: list[torch.Tensor]) -> None:
        view, leaves = schemas.view_out_of_place(operation.function), flattened(result)
        for tensor in written:
            value = self._values[tensor]
            if view is None and (layout_of(tensor), tensor.storage_offset()) == (value.layout, value.offset):
                operation.written.append(value)
                continue
            if view is None and not _is_empty_and_new(value):
                self._give_up("changes the shape or the strides of a tensor in place")
            operation.function = view or operation.function
            del self._values[tensor]  # from here on the tensor is another value
            if view is None:
                self._storages.pop(_memory(tensor), None)
        operation.outputs = [self._result(operation, leaf) for leaf in leaves]
        if operation.tracked:
            self.tape.differentiable.update(value.storage for value in (*operation.results, *operation.written))
        if schemas.depends_on_values(operation.function, operation.args, leaves):
            operation.expected = observed(result)
        self.tape.operations.append(operation)

    def _result(self, operation: Operation, leaf: Any) -> Value | None:
        if not isinstance(leaf, torch.Tensor) or leaf in self._values:
            return None
        self._check_ordinary(leaf)
        storage = self._storages.setdefault(_memory(leaf), Storage(external=False))
        value = self._values[leaf] = Value(layout_of(leaf), leaf.storage_offset(), storage, operation)
        return value

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor made from Python data, which is new in each call unless it wraps a NumPy array."""
        self._check_ordinary(tensor)
        if tensor in self._values:
            return tensor
        original = tensor.clone()
        self._complete(self._operation(aten.clone.default, (original,), {}), tensor, [])
        self.tape.constants.add(self._values[original].storage)
        if not tensor.untyped_storage().resizable():
            self._borrowed[self._values[tensor].storage] = tensor, original
        return tensor

    def _value(self, tensor: torch.Tensor) -> Value:
        self._check_ordinary(tensor)
        value = self._values.get(tensor)
        if value is None:
            storage = self._storages.get(_memory(tensor))
            if storage is not None and not storage.external:
                self._give_up("meets an alias of a tensor that no operator made, such as a new Parameter")
            value = self._external(tensor)
            self.tape.captured[value] = tensor
        elif tensor.requires_grad and value.storage not in self.tape.differentiable:
            self._give_up("meets a tensor whose gradient does not come from PyTorch's own operators")
        return value

    def _external(self, tensor: torch.Tensor) -> Value:
        storage = self._storages.setdefault(_memory(tensor), Storage(external=True))
        if tensor.requires_grad:
            self.tape.differentiable.add(storage)
        value = self._values[tensor] = Value(layout_of(tensor), tensor.storage_offset(), storage)
        return value


def _caller() -> FrameType:
    """The frame whose call into PyTorch is being recorded."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    """While this key lives, no other storage gets the same address."""
    return StorageWeakRef(tensor.untyped_storage())


def _is_empty_and_new(value: Value) -> bool:
    return 0 in value.layout.shape and value.made_by is not None and not value.made_by.is_view


def _contents(tensor: torch.Tensor) -> str:
    return repr(tensor.tolist())


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._recorder.function(function, args, kwargs or {})


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports Dynamo, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if schemas.is_composite(operator):  # autograd would have taken it apart, but inference mode skips autograd
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        return self._recorder.operator(operator, args, kwargs or {})
