"""What `fuse` gives: an object that is what it wraps in all but how it is called."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol

from restride._support.cache import BoundedCache
from restride.frontend.options import Options
from restride.runtime import Explanation

# Python looks these up on the class, so `__getattr__` is never asked for them.
_FORWARDED = """len getitem setitem delitem iter reversed contains next bool enter exit str
    add radd iadd mul rmul or ror and rand matmul rmatmul rshift lshift""".split()  # noqa: SIM905


class Calls(Protocol):
    """How the calls of one fused callable go."""

    options: Options
    label: str
    """A format for the `repr` of what it wraps."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def explain(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation: ...


class Fused:
    """A callable whose work on arrays runs as few passes over memory. See `fuse`."""

    __slots__ = ()
    __module__ = "restride"
    _restride_target: Any
    _restride_calls: Calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._restride_calls.call(self._restride_target, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """How calls with these arguments go now, and their plan. The function runs once, on copies of the arrays."""
        return self._restride_calls.explain(self._restride_target, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        target = self._restride_target
        if type(target) is MethodType and getattr(target.__self__, target.__name__, None) == self:
            return getattr, (target.__self__, target.__name__)
        if type(target) is FunctionType:  # as a decorator, this object has taken the name by which pickle would find it
            module, name = sys.modules.get(target.__module__), target.__qualname__
            found: Any = functools.reduce(lambda scope, part: getattr(scope, part, None), name.split("."), module)
            # Another process has no such `__main__`, so cloudpickle sends its functions whole.
            if found is self and not (target.__module__ == "__main__" and "cloudpickle" in _asking_module()):
                return name
        return wrapped, (target, self._restride_calls)

    def __copy__(self) -> Any:
        return self._restride_around(copy.copy(self._restride_target))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target = copy.deepcopy(self._restride_target, memo)
        return memo.get(id(self)) or self._restride_around(target)

    def _restride_around(self, target: Any) -> Any:
        return self if target is self._restride_target else wrapped(target, self._restride_calls)

    def __init_subclass__(cls) -> None:
        """It comes first among the bases, so that the wrapped class does not hear of a subclass."""


def _asking_module() -> str:
    """That of the code that has called the caller."""
    frame = sys._getframe(1)
    frame = frame.f_back or frame
    while frame.f_back and frame.f_globals.get("__name__") == "inspect":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def wrapped(target: Any, calls: Calls) -> Any:
    kind = type(target)
    wrapper: Any = object.__new__(_classes.get(kind) or _classes.add(kind, _class_for(kind)))
    object.__setattr__(wrapper, "_restride_target", target)
    object.__setattr__(wrapper, "_restride_calls", calls)
    if not issubclass(type(wrapper), _Proxy):
        object.__setattr__(wrapper, "__dict__", target.__dict__)
    return wrapper


_classes: BoundedCache[type] = BoundedCache(256)


def _class_for(kind: type) -> type:
    if issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return _module_class(kind)
    namespace: dict[str, Any] = {
        f"__{name}__": _forwarded(f"__{name}__") for name in _FORWARDED if hasattr(kind, f"__{name}__")
    }
    namespace["__dict__"] = property(lambda self: self._restride_target.__dict__)
    namespace["__annotations__"] = property(lambda self: self._restride_target.__annotations__)
    if hasattr(kind, "__get__"):
        namespace["__get__"] = _bound
    if issubclass(kind, type):  # `inspect` does not unwrap a class
        namespace["__signature__"] = property(lambda self: inspect.signature(self._restride_target))
    if kind is MethodType:
        namespace["__func__"] = property(_unbound)
        namespace["__new__"] = lambda cls, function, instance: function.__get__(instance)
    return type(
        "Fused",
        (_Proxy,),
        namespace
        | {"__slots__": (), "__doc__": _Of("__doc__", Fused.__doc__), "__module__": _Of("__module__", "restride")},
    )


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._restride_target, name)(*args)


def _bound(self: Any, instance: Any, owner: type | None = None) -> Any:
    target = self._restride_target
    may_be_traced = isinstance(target, FunctionType) and instance is not None and "torch._dynamo" in sys.modules
    if may_be_traced and sys.modules["torch"].compiler.is_dynamo_compiling():  # it follows no `__get__` of Python's own
        return functools.partial(self, instance)
    found = target.__get__(instance, owner)
    return self if found is target else wrapped(found, self._restride_calls)


def _unbound(self: Any) -> Any:
    """The class's own, if it has one: `weakref.WeakMethod` would lose any other."""
    method, calls = self._restride_target, self._restride_calls
    found = [vars(kind).get(method.__name__) for kind in type(method.__self__).__mro__]
    own = (each for each in found if isinstance(each, Fused) and each._restride_calls is calls)
    return next(own, None) or wrapped(method.__func__, calls)


class _Of(str):
    """An attribute that every class has for itself. The class has this string, and an instance its target's."""

    __slots__ = ("_name",)
    _name: str

    def __new__(cls, name: str, text: str | None) -> _Of:
        made = super().__new__(cls, text)
        made._name = name
        return made

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return str(self) if instance is None else getattr(instance._restride_target, self._name)


class _Proxy(Fused):
    """Its attributes are those of its target."""

    __slots__ = ("__dict__", "__weakref__", "_restride_calls", "_restride_target")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """cloudpickle and Dynamo would take a function apart, and so lose the wrapper."""
        asking = _asking_module()
        is_taken_apart = asking.endswith("cloudpickle") or asking.startswith("torch._dynamo")
        return type(self) if is_taken_apart else self._restride_target.__class__

    @property
    def __wrapped__(self) -> Any:
        return self._restride_target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._restride_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._restride_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._restride_target, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._restride_target), "explain"]

    def __eq__(self, other: object) -> Any:
        return self._restride_target == (other._restride_target if isinstance(other, Fused) else other)

    def __hash__(self) -> int:
        return hash(self._restride_target)

    def __repr__(self) -> str:
        return self._restride_calls.label.format(repr(self._restride_target))


def _module_class(kind: type) -> type:
    """A subclass, whose instances share the module's `__dict__`. So `generate` and its like call the fused module."""

    base = sys.modules["torch.nn"].Module

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if base.__call__ is not base._wrapped_call_impl and self._restride_calls.options.semantics != "numpy":
            return kind.__call__(self, *args, **kwargs)  # fx is tracing, and looks each module up in its parent
        return self._restride_calls.call(self._restride_target, args, kwargs)

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """`type(module)(...)` makes a plain module. With no arguments it may be PyTorch's way to a blank one."""
        is_blank = not args and not kwargs and sys._getframe(1).f_code.co_name.startswith("_replicate")
        return object.__new__(kind) if is_blank else kind(*args, **kwargs)

    def set_class(self: Any, new_kind: type) -> None:
        """As a parametrization does."""
        self._restride_target.__class__ = new_kind
        vars(object)["__class__"].__set__(self, _module_class(new_kind))

    namespace = {
        "__slots__": ("_restride_calls", "_restride_target"),
        "__call__": call,
        "__new__": new,
        "__class__": property(lambda self: type(self._restride_target), set_class),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    return type(kind)(kind.__name__, (Fused, kind), namespace)
