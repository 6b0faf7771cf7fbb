"""Reading a function as PyTorch code: the recorder, under the watcher that guards the function's state."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from restride._support.symbolic import is_symbolic
from restride.frontend import recording
from restride.frontend.general import MOST_ARRAYS, Evidence, General
from restride.frontend.numbers import may_see_through
from restride.frontend.reading import FamilyShortcut, Options, Reading, Tracer
from restride.frontend.shortcuts import is_plain_tensor
from restride.frontend.structure import Arguments
from restride.frontend.tensor import Tensor
from restride.frontend.torch import guards, moving
from restride.frontend.torch.ambient import modes, saved_tensors_are_hooked, saved_tensors_hidden, surroundings
from restride.frontend.torch.recorder import Recorder, why_not_ordinary
from restride.frontend.torch.replay import LateError, Replay, Unscheduled
from restride.frontend.torch.sizes import general as sized
from restride.frontend.torch.tape import Site, Tape, Value
from restride.frontend.watching import CannotFollow, purity
from restride.frontend.watching.bytecode import Line
from restride.frontend.watching.reach import HiddenStateError
from restride.frontend.watching.scope import Scope
from restride.runtime import current_settings
from restride.runtime.program import DivergedError, Program

# What starts with these names changes or reads state that neither operators nor guards show.
_STATEFUL = (
    *("torch.random.", "torch.cuda.random.", "torch.cuda.streams.", "torch.cuda.memory.", "torch.serialization."),
    *("torch.utils.checkpoint.", "torch.autograd.graph.save", "torch.autograd.forward_ad.", "torch.distributed."),
)
_HIDES_CALLS = torch._C.DisableTorchFunction


class NeedsCopies(BaseException):
    """Ends a trace that is about to give an argument an autograd history. It must be made again, on copies."""


class TorchReading(Reading):
    """With `on_copies`, a trace leaves its arguments alone. With `always_fuses`, even work that is too small does."""

    def __init__(self, *, on_copies: bool = False, always_fuses: bool = False) -> None:
        self._on_copies, self._always_fuses = on_copies, always_fuses

    def key_of(self, value: Any) -> Hashable | None:
        if isinstance(value, torch.Tensor):
            return guards.signature_of(value), type(value) is torch.Tensor and bool(value.__dict__)
        if isinstance(value, Tensor):
            raise recording.OuterTensorError
        return (np.ndarray, value.shape, value.dtype) if isinstance(value, np.ndarray) else None

    def may_generalise(self, arguments: Arguments) -> bool:
        may_vary = arguments.has_integers or any(map(is_plain_tensor, arguments.arrays))
        return may_vary and len(arguments.arrays) <= MOST_ARRAYS and not self._on_copies and surroundings() is not False

    def sizeless_key_of(self, value: Any) -> Hashable | None:
        return (torch.Tensor, value.ndim, value.dtype) if is_plain_tensor(value) else self.key_of(value)

    def numbers_of(self, array: Any) -> tuple[Sequence[int], Sequence[int]]:
        return (array.shape, array.stride()) if is_plain_tensor(array) else ((), ())

    def general(self, evidence: Evidence) -> General | None:
        return (sized if isinstance(evidence.program, sized.Sized) else moving).general_of(evidence)

    def family_shortcut(self, arguments: Arguments, shortcut: FamilyShortcut) -> FamilyShortcut | None:
        context = modes()

        def guarded(numbers: list[Any], tensors: list[Any]) -> list[Any] | None:
            if modes() != context or surroundings() is not None or saved_tensors_are_hooked():
                return None
            try:
                return shortcut(numbers, tensors)
            except DivergedError:
                return None
            except LateError as late:
                raise late.error from None

        return guarded if surroundings() is None and arguments.is_flat(is_plain_tensor) else None

    def context(self) -> Hashable:
        return modes(), surroundings(), current_settings().backend is None

    def tracer(self, recorder: recording.Recorder, options: Options) -> TorchTracer:
        always_fuses = self._always_fuses or options.strict or current_settings().backend is not None
        return TorchTracer(recorder, options, self._on_copies, always_fuses)


class TorchTracer(Tracer):
    """The function runs on the real tensors, so its results usually stand, and the first call costs one run."""

    trusted = purity.TRUSTED | {"torch"}
    runs_anywhere = False

    def __init__(self, recorder: recording.Recorder, options: Options, on_copies: bool, always_fuses: bool) -> None:
        super().__init__(recorder, options)
        self._on_copies, self._always_fuses = on_copies, always_fuses
        self._recorder = Recorder(self, recorder.variation)
        self._given: list[Any] = []
        self._found: dict[int, torch.Tensor] = {}
        self._namespaces = guards.Namespaces()
        self._modes = modes()
        self._grad_enabled = torch.is_grad_enabled()

    def stand_in(self, register: int, array: Any) -> Any:
        if self._on_copies and isinstance(array, torch.Tensor) and _can_be_copied(array):
            array = torch.empty_strided(array.shape, array.stride(), dtype=array.dtype, device=array.device).copy_(
                array
            )
        self._given.append(array)
        return array

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self.runs_anywhere and surroundings() is False:
            raise self.watcher.give_up("the call", "is inside a transform or a mode of PyTorch's; fuse around that")
        for array in self._given:
            self.add_argument(array)
        self._namespaces.add(guards.GLOBAL_HOOKS)
        self.watcher.state.containers.append(self._namespaces)
        self.watcher.add(*[hook for hooks in guards.GLOBAL_HOOKS for hook in hooks.values()])
        with saved_tensors_hidden(), self._recorder.recording():
            yield

    def add_argument(self, array: Any) -> None:
        if not isinstance(array, torch.Tensor):
            raise self.watcher.give_up("an argument", "is a NumPy array among tensors; pass it as a tensor")
        self._recorder.add_argument(array)

    def adopt(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            self._found[id(value)] = value
            self._namespaces.add([value.__dict__] if value.__dict__ else [])
            self.watcher.reach.add(*value.__dict__.values())
            return True
        if self._recorder.shadow and (isinstance(value, torch.jit.ScriptFunction) or value is _HIDES_CALLS):
            raise HiddenStateError("compiled code", "may read sizes unseen")
        if isinstance(value, torch.jit.ScriptModule):
            raise HiddenStateError("a TorchScript module", "keeps its state where it cannot be checked")
        if isinstance(value, torch.nn.Module):
            self._namespaces.add(guards.namespaces_of(value))
            self.watcher.reach.use(["forward"])
            self.watcher.reach.add(*guards.read_by_pytorch(value))
            return purity.package_of(type(value).__module__) == "torch"
        if isinstance(value, Tensor):
            raise self.watcher.give_up("a lazy restride.Tensor", "has no values yet; compute it first")
        if isinstance(value, type | FunctionType) and f"{value.__module__}.{value.__name__}".startswith(_STATEFUL):
            raise HiddenStateError(f"{value.__module__}.{value.__name__}", "acts outside the function; call it outside")
        if isinstance(value, torch.Generator):
            raise HiddenStateError("a torch.Generator", "draws random numbers; draw outside, and pass them in")
        # The watcher would judge PyTorch's compiled functions by the package that binds them.
        return isinstance(value, BuiltinFunctionType) and purity.package_of(value.__module__) == "torch"

    def before_line(self, scope: Scope, line: Line) -> None:
        if self.recorder.is_symbolic:
            if may_see_through(scope, line, replaces_type=False):
                raise self.watcher.give_up("the line", "needs the numbers themselves")
            self.builtins.before_line(scope, line)
            if self._recorder.shadow:
                self._recorder.shadow.fix_indices()

    def length_of(self, value: Any) -> Any:
        return value.shape[0] if type(value) is torch.Tensor and value.ndim else len(value)

    def fixes_later(self, number: Any, frame: FrameType) -> bool:
        if self._recorder.shadow:
            self._recorder.shadow.note_index(number, frame)
        return self._recorder.shadow is not None

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor | np.ndarray | Tensor)

    def is_stand_in(self, value: object) -> bool:
        return self._recorder.has_made(value) if isinstance(value, torch.Tensor) else is_symbolic(value)

    def give_up(self, site: Site, reason: str, error: Exception | None = None) -> BaseException:
        cause = self.watcher.cause(site.function, reason)
        self.watcher.failure = self.watcher.failure or CannotFollow(cause, error)
        return self.watcher.failure

    def on_function(self, function: Callable[..., Any], name: str) -> None:
        pass

    def on_lasting_history(self, site: Site, value: Value) -> None:
        arguments = zip(self._recorder.tape.arguments, self._given, self.recorder.arrays)
        is_copy = [given is not array for argument, given, array in arguments if argument.storage is value.storage]
        if is_copy and not self._on_copies:
            raise NeedsCopies
        if not any(is_copy):
            raise self.give_up(site, "gives a gradient to a tensor from outside, by writing into it")

    def finish(self, arrays: Sequence[Any]) -> list[int]:
        return list(range(len(arrays)))

    def finished(self, arrays: Sequence[Any]) -> Tape:
        if not all(isinstance(array, torch.Tensor) for array in arrays):
            raise self.watcher.give_up("a result", "is an array of another library; convert it outside")
        return self._recorder.finish(arrays)

    def program(self, arrays: Sequence[Any]) -> Program:
        watcher, tape = self.watcher, self.finished(arrays)
        if modes() != self._modes:
            raise watcher.give_up("the function", "leaves one of PyTorch's modes changed; use a with block")
        own = [tensor for tensor in (*self._given, *arrays) if type(tensor) is torch.Tensor]
        if any(tensor.__dict__ for tensor in own if id(tensor) not in self._found):
            raise watcher.give_up("a tensor", "has attributes of its own, which no operator shows")
        outside, caches = {value.storage for value in tape.arguments}, bool(watcher.reach.cached_code)
        for value, tensor in tape.captured.items():
            is_known = id(tensor) in self._found or value.storage in tape.constants
            if not is_known and (value.storage in outside or not caches):
                raise watcher.give_up("the function", "meets a tensor that it neither found nor made by an operator")
        pinned = {at: array for at, array in enumerate(self.recorder.arrays) if id(array) in self._found}
        replay: Program
        if self._recorder.is_sized:
            if pinned:
                raise watcher.give_up("an argument", "is also found in another way")
            replay = sized.Sized(
                tape, self._recorder.shadow, always_fuses=self._always_fuses, is_strict=self.options.strict
            )
        elif not self.recorder.is_kept and not self._on_copies:
            replay = Unscheduled(tape)
        else:
            replay = Replay(tape, always_fuses=self._always_fuses, pinned=pinned)
        if self.options.strict and replay.breaks:
            raise CannotFollow(replay.breaks[0])
        if self._on_copies and replay.outcomes:
            raise CannotFollow(replay.breaks[0]._replace(reason="stands beside a write that autograd records"))
        live = {id(tensor): tensor for value, tensor in tape.captured.items() if value.storage not in tape.constants}
        if live or self._found:
            watcher.state.probe(guards.Layouts((live | self._found).values()))
        if self._on_copies or (self._always_fuses and not replay.outcomes and not watcher.state.changed()):
            self._recorder.undo.restore()
        else:
            self.recorder.arrays += arrays
            self.recorder.steps_run = 1
        return replay

    def roll_back(self) -> None:
        self._recorder.undo.restore()
        torch.set_grad_enabled(self._grad_enabled)


def _can_be_copied(tensor: torch.Tensor) -> bool:
    """A copy of a leaf that requires a gradient would accept a write that the leaf itself refuses."""
    return not why_not_ordinary(tensor) and not (tensor.requires_grad and tensor.is_leaf) and 0 not in tensor.stride()
