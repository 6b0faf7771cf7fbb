"""What rewritten code asks before an instruction, and the `Capture` that answers.

A site is a constant of the rewritten code, which is subscripted with the instruction's operands. It gives them back, in
reverse order, and the instruction then runs as it was written, in the user's own frame. Where the capture has done the
work already, the instruction gets a `Ready` instead, which answers any operator with the result.
"""

from __future__ import annotations

import gc
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType
from typing import Any

from restride.frontend.capture import twins

RUN: Any = object()
"""In the place of a result: the instruction is to run as it stands."""

ATOMS = frozenset({int, float, bool, str, type(None), complex, bytes, type(...), range})
"""Types whose values hold no array, and whose operators run nobody's code."""


class Capture(ABC):
    """One call's way with each kind of instruction. `is_private` says that only a local variable holds `owner`."""

    @abstractmethod
    def operator(self, function: Callable[..., Any], operands: tuple[Any, ...], is_tested: bool) -> Any:
        """The result or `RUN`. With `is_tested`, the result is a condition."""

    @abstractmethod
    def get_item(self, owner: Any, key: Any) -> Any: ...

    @abstractmethod
    def set_item(self, owner: Any, key: Any, value: Any, is_private: bool) -> Any: ...

    @abstractmethod
    def get_attribute(self, owner: Any, name: str) -> Any: ...

    @abstractmethod
    def set_attribute(self, owner: Any, name: str, value: Any) -> Any: ...

    @abstractmethod
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_private: bool = False) -> Any:
        """What to call with these arguments. `is_private` is about the owner of a method."""

    @abstractmethod
    def publish(self, value: Any, owner: Any) -> None:
        """The value is about to be stored in `owner`, where other code may find it."""

    @abstractmethod
    def iterate(self, value: Any) -> Any:
        """An iterator, or `RUN`."""

    @abstractmethod
    def unpack(self, value: Any) -> Any:
        """What to take items from, to be stored unseen."""

    @abstractmethod
    def test(self, value: Any) -> None:
        """The value is about to be a condition."""

    @abstractmethod
    def read(self, value: Any) -> None:
        """The value is about to be hashed or formatted."""

    @abstractmethod
    def enter(self, manager: Any) -> None:
        """A `with` block begins, or a method of its manager is about to run."""

    @abstractmethod
    def turn(self, loop: Loop, iterator: Any) -> bool:
        """A turn of a loop begins. Whether the rest of the loop is to run as plain code."""

    @abstractmethod
    def resumes(self, frame: FrameType) -> bool:
        """Whether a generator goes on as rewritten code, until its next `yield`."""

    @abstractmethod
    def expose(self) -> None:
        """Code that cannot be seen is about to run."""

    def call_from_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`call`, in the code of a library with holders."""
        return self.call(function, args, kwargs)

    def set_own_attribute(self, owner: Any, name: str, value: Any) -> Any:
        """`set_attribute`, in the same code."""
        return self.set_attribute(owner, name, value)

    def note_filters(self) -> None:
        """The same code is about to change the filters of warnings."""
        self.expose()

    def invoke(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(function, args, kwargs)(*args, **kwargs)


active: ContextVar[Capture] = ContextVar("restride.capture")
_capture = active.get


class Ready(list[Any]):
    """Holds one result. It gives that to a call, to a unary operator, or to a binary one whose other operand is 0."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self[0]


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Ready, f"__{_name}__", list.__getitem__)
    setattr(Ready, f"__i{_name}__", list.__getitem__)
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "contains"):
    setattr(Ready, f"__{_name}__", list.__getitem__)
for _name in ("neg", "pos", "invert", "iter"):
    setattr(Ready, f"__{_name}__", list.pop)


class ReadyAttribute(list[Any]):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return self[0]

    def __setattr__(self, name: str, value: Any) -> None:
        pass


def _references(operands: tuple[Any, ...], at: int) -> int:
    return sys.getrefcount(operands[at])


def _references_to_owner(method: Any) -> int:
    return sys.getrefcount(method.__self__)


def _is_unshared(operands: tuple[Any, ...], value: Any) -> bool:
    """Whether the last operand is a cell that holds the value, and that no closure has yet."""
    is_alone = _references(operands, -1) == _HELD_BY_OPERANDS + 1
    return is_alone and any(held is value for held in gc.get_referents(operands[-1]))


_HELD_BY_OPERANDS = _references(([],), 0)
_HELD_BY_METHOD = _references_to_owner([].append)


class Binary:
    def __init__(self, function: Callable[..., Any], *, is_tested: bool = False) -> None:
        self._function, self._is_tested = function, is_tested

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        if type(operands[0]) not in ATOMS or type(operands[1]) not in ATOMS:
            result = _capture().operator(self._function, operands, self._is_tested)
            if result is not RUN:
                return 0, Ready((result,))
        return operands[::-1]


class Contains:
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        result = _capture().operator(operator.contains, operands[::-1], True)
        return operands[::-1] if result is RUN else (Ready((result,)), 0)


class Unary:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __getitem__(self, value: Any) -> Any:
        result = RUN if type(value) in ATOMS else _capture().operator(self._function, (value,), False)
        return value if result is RUN else Ready((result,))


class GetItem:
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        owner, key = operands
        if type(key) is not int or type(owner) not in (tuple, list):
            result = _capture().get_item(owner, key)
            if result is not RUN:
                return 0, Ready((result,))
        return key, owner


class SetItem:
    def __init__(self, *, is_local: bool) -> None:
        self._is_local = is_local

    def __getitem__(self, operands: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        is_private = self._is_local and _references(operands, 1) == _HELD_BY_OPERANDS + 1
        value, owner, key = operands
        return (key, owner, value) if _capture().set_item(owner, key, value, is_private) is RUN else (0, {}, None)


class SetItemInCell:
    """`SetItem` for the value of a variable that closures may share. The cell comes last."""

    def __getitem__(self, operands: tuple[Any, Any, Any, Any]) -> tuple[Any, Any, Any]:
        is_private = _references(operands, 1) == _HELD_BY_OPERANDS + 1 and _is_unshared(operands, operands[1])
        value, owner, key, _ = operands
        return (key, owner, value) if _capture().set_item(owner, key, value, is_private) is RUN else (0, {}, None)


class GetAttribute:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, owner: Any) -> Any:
        result = _capture().get_attribute(owner, self._name)
        return owner if result is RUN else ReadyAttribute((result,))


class GetInherited(GetAttribute):
    def __getitem__(self, operands: tuple[type, Any]) -> None:
        _capture().get_attribute(super(*operands), self._name)


class SetAttribute:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        value, owner = operands
        is_done = _capture().set_attribute(owner, self._name, value) is not RUN
        return ReadyAttribute() if is_done else owner, value


class SetGlobal:
    def __getitem__(self, value: Any) -> Any:
        _capture().publish(value, sys._getframe(1).f_globals)
        return value


class SetCell:
    """A variable that closures share. While there is no such closure, only the frame holds its cell."""

    def __getitem__(self, operands: tuple[Any, Any]) -> Any:
        if _references(operands, 1) != _HELD_BY_OPERANDS + 1:
            _capture().publish(*operands)
        return operands[0]


class Call:
    """Takes the callable and its arguments, of which the last have `names`, and gives what to call."""

    def __init__(self, names: tuple[str, ...], *, is_of_local: bool) -> None:
        self._names, self._is_of_local = names, is_of_local

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        function, names = operands[0], self._names
        is_private = (
            self._is_of_local and type(function) is type(len) and _references_to_owner(function) == _HELD_BY_METHOD + 1
        )
        if not names:
            return _capture().call(function, operands[1:], {}, is_private)
        return _capture().call(function, operands[1 : -len(names)], dict(zip(names, operands[-len(names) :])))


class CallInCell:
    """`Call` with no keywords, for a method of the value of a variable that closures may share. The cell comes last."""

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        function = operands[0]
        is_private = (
            type(function) is BuiltinFunctionType
            and _references_to_owner(function) == _HELD_BY_METHOD + 1
            and _is_unshared(operands, function.__self__)
        )
        return _capture().call(function, operands[1:-1], {}, is_private)


class CallUnpacked:
    """`function(*args, **kwargs)`. It gives what to call and what to unpack."""

    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, Any]:
        capture, (function, args, *kwargs) = _capture(), operands
        if type(args) is not tuple:
            args = tuple(capture.unpack(args))
        if kwargs and type(kwargs[0]) is not dict:
            capture.expose()
            return function, args
        return capture.call(function, args, kwargs[0] if kwargs else {}), args


class Iterate:
    def __getitem__(self, value: Any) -> Any:
        result = _capture().iterate(value)
        return value if result is RUN else Ready((result,))


class Unpack:
    def __getitem__(self, value: Any) -> Any:
        return value if type(value) is tuple or type(value) is list else _capture().unpack(value)


class Test:
    def __getitem__(self, value: Any) -> Any:
        if type(value) not in ATOMS:
            _capture().test(value)
        return value


class Read:
    def __getitem__(self, value: Any) -> None:
        if type(value) not in ATOMS:
            _capture().read(value)


class Merge:
    """`**mapping`."""

    def __getitem__(self, mapping: Any) -> None:
        if type(mapping) is not dict:
            _capture().expose()


class Enter:
    def __getitem__(self, manager: Any) -> None:
        _capture().enter(manager)


class Import:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, _: None) -> None:
        if self._name not in sys.modules:
            _capture().expose()


class Unknown:
    def __getitem__(self, _: None) -> None:
        _capture().expose()


class Loop:
    is_in_library = False

    def __getitem__(self, iterator: Any) -> bool:
        return _capture().turn(self, iterator)


class Handler:
    """A generator's `finally` or `except` begins. Watched code may have dropped it, which is no instruction."""

    def __getitem__(self, _: None) -> None:
        frame: Any = sys._getframe(1)
        while (frame := frame.f_back) is not None:
            module = frame.f_globals.get("__name__")
            if module == _OPENS_LOG:
                return _capture().expose()
            if not str(module).startswith(_PASS_CALLS_ON) and not twins.is_rewritten(frame.f_code):
                break  # either nothing is put off, or the garbage collector has interrupted the log's own work
        return None


_OPENS_LOG, _PASS_CALLS_ON = "restride.frontend.captured", (__name__, "restride.frontend.deferring")


class Resume:
    """A generator may be resumed after its call is over, or by code that must not see unfinished arrays."""

    def __getitem__(self, _: None) -> bool:
        capture = _capture(None)
        return capture is not None and capture.resumes(sys._getframe(1))
