"""PyTorch code under capture: which of its operators and calls run at once, which are put off, and which are breaks.

Views are taken at once. So is small work, unless it touches memory that the log is to write.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from types import GetSetDescriptorType, MethodWrapperType
from typing import Any

import torch

from restride.frontend.capture import python
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.log.library import MOST_PARTS, Host
from restride.frontend.torch import ambient, functions, repeats, subclasses
from restride.frontend.torch.arguments import Arguments
from restride.frontend.torch.functions import Function, Kind, function_of
from restride.frontend.torch.lines import NO_BREAK, Lines, is_tracked, viewed
from restride.frontend.torch.recording import HAS_UNKNOWN_SHAPE, NEEDS_VALUES, NOT_FUSED, Refusal
from restride.frontend.torch.repeats import LARGE_TENSOR, USUAL
from restride.frontend.torch.tape import others_sharing

_LARGEST_MADE = 1 << 24  # the pages of a larger one may never be touched

# What a survey of tensors may find.
_LARGE, _FOLLOWED, _READ, _PENDING, _ODD, _SUBCLASS = (1 << bit for bit in range(6))
_WANTED = _LARGE | _FOLLOWED | _PENDING

_Tensor, _Base = torch.Tensor, torch._C.TensorBase
_COMMON_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device", "grad", "requires_grad"})
_BASIC = frozenset({int, slice, type(None), type(...)})
_SURVEY_SECONDS, _REPEAT_SECONDS = 1e-5, 4e-6  # about what a look at a call costs, the long way and the short
_HAS_OWN_RULES = "has an operand with rules of its own"
_GET_ITEM, _SET_ITEM, _COPY = map(function_of, (operator.getitem, operator.setitem, _Base.copy_))


class TorchCapture:
    """Methods give the result, or `RUN` where PyTorch is to do the work now."""

    def __init__(self, host: Host) -> None:
        self._host, self._log, self._is_forced = host, host.log, host.is_forced
        self._lines = Lines(host)

    def _survey(self, tensors: Iterable[torch.Tensor]) -> int:
        found, log, followed = 0, self._log, self._lines.followed
        self._host.account.loss += _SURVEY_SECONDS
        for tensor in tensors:
            kind = type(tensor)
            if kind not in USUAL and subclasses.has_own_rules(kind) and torch._C._is_torch_function_enabled():
                with torch._C.DisableTorchFunctionSubclass():
                    found |= _SUBCLASS | self._survey((tensor,))
                continue
            value = None if log.tape is None else log.tape.value_of(tensor)
            if value is not None:
                found |= _PENDING if value.memory.is_written else _READ
            elif not ambient.usual_keys(tensor):
                found |= _ODD
                continue
            elif log.memories:
                storage = tensor.untyped_storage()
                memory = log.memory_of(storage)
                for each in others_sharing(log, storage) + ([memory] if memory else []):
                    found |= _ODD | _PENDING if each.is_late else _PENDING if each.is_written else _READ
            if tensor.numel() >= LARGE_TENSOR:
                found |= _LARGE
            if followed and (known := followed.get(id(storage := tensor.untyped_storage()))) and known() is storage:
                found |= _FOLLOWED
        return found

    # What the capture of Python asks

    def is_finished(self, value: Any) -> bool:
        """Whether any code may have it, and Python's own functions run no other code on it."""
        if not isinstance(value, _Tensor):
            return type(value) in functions.INERT
        return ambient.modes() is not None and not self._survey((value,)) & ~(
            _LARGE | _FOLLOWED * (not self._is_forced)
        )

    def is_late(self, tensor: torch.Tensor) -> bool:
        return ambient.modes() is None or bool(self._survey((tensor,)) & (_PENDING | _ODD))

    def is_at_work(self, tensor: torch.Tensor) -> bool:
        return ambient.modes() is not None and bool(self._survey((tensor,)) & _WANTED)

    def follow(self, tensor: torch.Tensor) -> None:
        if ambient.usual_keys(tensor) and ambient.modes() is not None:
            with torch._C.DisableTorchFunctionSubclass():
                self._lines.follow(tensor)

    def is_quiet(self, manager: Any) -> bool:
        """For a context manager, or a method of one."""
        return type(manager) in functions.QUIET_MANAGERS or (callable(manager) and manager in functions.QUIET_METHODS)

    def is_unwatched(self, function: Any) -> bool:
        return functions.is_unwatched(function.__globals__["__name__"])

    def test(self, tensor: torch.Tensor) -> None:
        if not self.is_finished(tensor):
            if self.is_at_work(tensor):
                self._host.note_break(bool, NEEDS_VALUES)
            self._host.expose()

    # Instructions

    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        for operand in operands:
            kind = type(operand)
            if kind in USUAL or kind in ATOMS or isinstance(operand, float):
                continue
            if not (issubclass(kind, _Tensor) and subclasses.keeps_operators(kind)):
                return self._host.stop(function, operands, {}, _HAS_OWN_RULES)
        if is_tested or function is operator.contains or function is divmod:
            is_harmless = all(type(x) in ATOMS or self.is_finished(x) for x in operands)
            return RUN if is_harmless else self._host.stop(function, operands, {}, NEEDS_VALUES)
        return self._computed(function_of(function), operands, {})

    def get_item(self, x: torch.Tensor, key: Any) -> Any:
        if type(x) not in USUAL and not subclasses.keeps_operators(type(x)):
            return self._host.stop(operator.getitem, (x, key), {}, _HAS_OWN_RULES)
        return (self._viewed if _is_basic(key) else self._computed)(_GET_ITEM, (x, key), {})

    def set_item(self, x: torch.Tensor, key: Any, value: Any) -> Any:
        if type(x) not in USUAL and not subclasses.keeps_operators(type(x)):
            return self._host.stop(operator.setitem, (x, key, value), {}, _HAS_OWN_RULES)
        if _is_basic(key) and type(x) in USUAL and type(value) in USUAL and ambient.modes() is not None:
            found = self._survey((x, value))
            if found & _WANTED and not found & _ODD:  # a view and a copy, so that the corner is in no key
                target = self._lines.view(x, operator.itemgetter(key), "getitem", False)
                if value.ndim and value.shape == target.shape and value.device == target.device:
                    if self._computed(_COPY, (target, value), {}) is RUN:
                        target.copy_(value)
                    return None
        return self._computed(_SET_ITEM, (x, key, value), {})

    def has_attribute(self, kind: type, name: str) -> bool:
        """Whether getting it runs PyTorch's compiled code."""
        if kind in USUAL and name in _COMMON_ATTRIBUTES:
            return True
        found = python.lookup(kind, name)
        return type(found) is GetSetDescriptorType and found.__objclass__ is _Base

    def get_attribute(self, x: torch.Tensor, name: str) -> Any:
        if not self._log.memories and name not in functions.VIEWING_ATTRIBUTES:
            return RUN
        if type(x) in USUAL and name in functions.DESCRIBING_ATTRIBUTES:
            return RUN
        found = _ODD if ambient.modes() is None else self._survey((x,))
        if found & _SUBCLASS and not found & _ODD:
            return self._by_handler(getattr, (x, name), {}, [x])
        if name in functions.DESCRIBING_ATTRIBUTES and not found & _ODD:
            return RUN
        value = self._lines.value_of(x)
        if name == "requires_grad" and not found & _ODD:
            return is_tracked(x, value)
        if name == "data" and found & _PENDING and torch.is_grad_enabled() and value and value.memory.is_late:
            self._host.expose()  # a node must save this view, which has a version of its own
            return RUN
        if name in functions.VIEWING_ATTRIBUTES and not found & _ODD and not x.is_complex():
            return (
                self._lines.view(x, operator.attrgetter(name), name, name in functions.DETACHING)
                if found & _WANTED
                else RUN
            )
        if found & ~(_LARGE | _FOLLOWED) and not (name == "grad" and (value is None or value.held is not None)):
            self._host.expose()
        return RUN

    # Calls

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`function` is compiled code of PyTorch's."""
        if type(function) is MethodWrapperType and function.__name__ == "__get__" and len(args) == 1:
            name = getattr(function.__self__, "__name__", "")
            if isinstance(args[0], _Tensor) and python.lookup(_Tensor, name) is function.__self__:
                return self.get_attribute(args[0], name)
        owner = getattr(function, "__self__", None)
        if isinstance(owner, _Tensor | torch.Size | torch.Generator) or type(owner) in functions.QUIET_MANAGERS:
            unbound = getattr(_Base if isinstance(owner, _Tensor) else type(owner), function.__name__, None)
            if unbound is None:
                return self._host.stop(function, args, kwargs, NOT_FUSED)
            function, args = unbound, (owner, *args)
        elif owner is not None and getattr(function, "__module__", None) is None:
            return self._by_kind(Function(function), args, kwargs)  # a cache would keep its owner alive
        if function is _Base.__getitem__ or function is _Base.__setitem__:
            handle = self.get_item if function is _Base.__getitem__ else self.set_item
            if len(args) == 2 + (function is _Base.__setitem__) and subclasses.keeps_operators(type(args[0])):
                return handle(*args)
        return self._by_kind(function_of(function), args, kwargs)

    def _by_kind(self, known: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if known.kind is Kind.COMPUTING:
            return self._computed(known, args, kwargs)
        if known.kind is Kind.VIEWING:
            return self._viewed(known, args, kwargs)
        if known.kind is Kind.HARMLESS or (
            known.kind is Kind.DESCRIBING
            and args
            and type(args[0]) in USUAL
            and len(args) < 3
            and not kwargs
            and ATOMS.issuperset(map(type, args[1:]))
        ):
            return RUN
        if known.kind is Kind.OPAQUE:
            return self._host.stop(known.call, args, kwargs, NOT_FUSED)
        return self._described(known, args, kwargs)

    def call_ours(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of restride's own operations."""
        given, modes = Arguments((*args, *kwargs.values())), ambient.modes()
        found = _ODD if modes is None or given.is_foreign or given.is_unique else self._survey(given.tensors)
        if found & (_ODD | _SUBCLASS) or not found & _WANTED or kwargs.get("out") is not None:
            return self._host.stop(function, args, kwargs, None)
        result = self._lines.call(function_of(function), args, kwargs, given, modes)
        return self._host.stop(function, args, kwargs, result.reason) if type(result) is Refusal else result

    def _by_handler(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any]) -> Any:
        call = subclasses.handler_call(function, args, kwargs, tensors)
        if call is None:
            return self._host.stop(function, args, kwargs, _HAS_OWN_RULES)
        result = self._host.invoke(*call)
        if result is NotImplemented:
            raise TypeError(
                f"no implementation found for {call[1]} on types that implement __torch_function__: {call[2]}"
            )
        return result

    def _described(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = Arguments((*args, *kwargs.values()))
        found = _ODD if given.is_foreign or ambient.modes() is None else self._survey(given.tensors)
        if found & _ODD or (len(given.tensors) > 1 and function.name not in ("result_type", "is_same_size")):
            return self._host.stop(function.call, args, kwargs, None)
        return self._by_handler(function.call, args, kwargs, given.tensors) if found & _SUBCLASS else RUN

    def _viewed(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args or not isinstance(args[0], _Tensor):
            return self._computed(function, args, kwargs)
        if function.name == "as_subclass":
            with torch._C.DisableTorchFunctionSubclass():
                found = _ODD if ambient.modes() is None else self._survey(args[:1])
                if (
                    found & _ODD
                    or [*map(type, args[1:])] == []
                    or args[1].__torch_dispatch__ is not _Tensor.__torch_dispatch__
                ):
                    return self._host.stop(function.call, args, kwargs, None)
                view = functools.partial(viewed, function.call, args[1:], kwargs)
                return self._lines.view(args[0], view, function.name, False) if found & _WANTED else RUN
        given = Arguments((*args[1:], *kwargs.values()))
        if given.tensors or given.is_foreign:
            return self._computed(function, args, kwargs)
        found = _ODD if ambient.modes() is None else self._survey(args[:1])
        if found & _ODD:
            return self._host.stop(function.call, args, kwargs, None)
        if found & _SUBCLASS:
            return self._by_handler(function.call, args, kwargs, args[:1])
        if not found & _WANTED:
            return RUN
        rest = [[*each] if type(each) is list else each for each in args[1:]]
        options = {name: [*each] if type(each) is list else each for name, each in kwargs.items()}
        view = functools.partial(viewed, function.call, rest, options)
        detaches = function.name in functions.DETACHING or torch.dtype in given.key
        return self._lines.view(args[0], view, function.name, detaches)

    def _computed(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = Arguments((*args, *kwargs.values()), takes_floats=function.takes_any_float)
        if not (self._is_forced or given.is_foreign or given.is_unique or function.is_break or function.for_each):
            result = repeats.again(function, kwargs, given, self._log)
            self._host.account.loss += _REPEAT_SECONDS if result is RUN else _REPEAT_SECONDS * 5
            if result is not repeats.NOT_KNOWN and not (
                result is RUN and self._is_large_all_the_same(function, args, given)
            ):
                return result
        modes = ambient.modes()
        found = _ODD if modes is None or given.is_foreign else self._survey(given.tensors)
        if found & _ODD:
            return self._host.stop(function.call, args, kwargs, _HAS_OWN_RULES if given.tensors else None)
        if found & _SUBCLASS:
            return self._by_handler(function.call, args, kwargs, given.tensors)
        if found & _READ and (function.may_write or "out" in kwargs):
            found |= _PENDING
        if not found & _WANTED and not self._is_large_all_the_same(function, args, given):
            return RUN
        if function.for_each is not None and _are_parallel(args) and not self._needs_history(given.tensors):
            return self._for_each(function, args, kwargs)
        if function.is_break or given.is_unique:
            result = Refusal(NOT_FUSED)
        elif len(given.tensors) > MOST_PARTS and not self._is_forced:
            result = NO_BREAK
        else:
            result = self._lines.call(function, args, kwargs, given, modes)
        if type(result) is not Refusal:
            return result
        if not found & _PENDING and not self._is_forced:
            if result.reason is not None:
                self._host.note_break(function.call, result.reason)
            return RUN
        is_known = (
            result.reason == HAS_UNKNOWN_SHAPE and given.tensors[1:] and not self._survey(given.tensors[1:]) & _WANTED
        )
        return self._host.stop(function.call, args, kwargs, None if is_known else result.reason, may_raise=True)

    def _is_large_all_the_same(self, function: Function, args: Sequence[Any], given: Arguments) -> bool:
        """Whether it makes a large tensor from nothing, or by broadcasting."""
        if function.name in functions.CREATING:
            sizes = args[len(given.tensors) :]
            sizes = sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes
            is_large = all(type(size) is int for size in sizes) and LARGE_TENSOR <= math.prod(sizes) <= _LARGEST_MADE
            return is_large or (self._is_forced and bool(self._lines.followed))
        if len(given.tensors) != 2 or not function.takes_any_float:
            return False
        if (a := given.tensors[0].shape) == (b := given.tensors[1].shape):
            return False
        return math.prod(map(max, (1,) * (len(b) - len(a)) + (*a,), (1,) * (len(a) - len(b)) + (*b,))) >= LARGE_TENSOR

    def _needs_history(self, tensors: Sequence[torch.Tensor]) -> bool:
        """PyTorch gives all results of a `_foreach` function one node, which separate lines would not have."""
        return torch.is_grad_enabled() and any(is_tracked(tensor, self._lines.value_of(tensor)) for tensor in tensors)

    def _for_each(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        each, results = function.for_each, []
        assert each is not None
        for at in range(len(args[0])):
            own, options = [x[at] if type(x) in (list, tuple) else x for x in args], dict(kwargs)
            if each.name.startswith("addc") and len(own) == 4:
                options["value"] = own.pop()
            result = self._computed(each, own, options)
            results.append(each.call(*own, **options) if result is RUN else result)
        return functions.for_each_result(function, args[0], results)


def _is_basic(key: Any) -> bool:
    """Whether it takes a view, with no tensor among its bounds."""
    for entry in key if type(key) is tuple else (key,):
        kind = type(entry)
        if kind not in _BASIC or (
            kind is slice and not _BASIC.issuperset(map(type, (entry.start, entry.stop, entry.step)))
        ):
            return False
    return True


def _are_parallel(args: Sequence[Any]) -> bool:
    """Whether the first is a list of tensors, and each other is a list as long or a number."""
    if not args or type(args[0]) not in (list, tuple):
        return False
    return all(len(x) == len(args[0]) if type(x) in (list, tuple) else type(x) in (int, float) for x in args)
