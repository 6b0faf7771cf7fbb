"""Everything that a function can reach by the names that it has used so far.

A line cannot read an attribute without naming it, so each name is looked up in each object that is within reach.
That finds more than was read, and never less. What is found is within reach in its turn.

Modules have too many names for that: `x.any()` would reach `torch.any`. So they are asked only for the attributes that
a line takes from them by name, unless they are *loose*: handled as values, in a way that a line does not show.
"""

import functools
import gc
import operator
import sys
import threading
import types
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from restride.frontend.watching import purity, state
from restride.frontend.watching.state import MISSING, Contents, Elements, State

MOST_ITEMS = 20_000
LARGEST_ARRAY_BYTES = 64 << 20

CACHED_FUNCTION: Any = type(functools.cache(abs))

_PATCHES = "restride.frontend.numpy.patching", "restride.frontend.builtin_swaps"
_LOCKS = type(threading.Lock()), type(threading.RLock())
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class HiddenStateError(Exception):
    """The function has reached something whose state cannot be checked. The arguments are its name and the reason."""


class Reach:
    """`adopt` gets the first look at each object, and returns True if it takes care of it."""

    def __init__(self, trusted: frozenset[str], adopt: Callable[[object], bool]) -> None:
        self.state = State()
        self.functions: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self.cached_code: set[types.CodeType] = set()
        """The code behind `functools.cache`, whose results are constants."""
        self._trusted, self._adopt = trusted, adopt
        self._objects: dict[int, object] = {}
        self._pending: list[object] = []
        self._owners: list[Callable[[str], None]] = []
        self._instances: list[Any] = []
        self._names: set[str] = set()
        self._stored: set[str] = set()
        self._special_methods: dict[object, tuple[type, str]] = {}
        self._loose_names: set[str] = set()
        self._loose_modules: list[types.ModuleType] = []
        self._entries: set[tuple[int, str]] = set()
        self._reflects = False
        self._items = 0

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects

    def add(self, *values: object) -> None:
        self._pending += values
        while self._pending:
            value = self._pending.pop()
            if id(value) not in self._objects and not purity.is_inert(value):
                self._objects[id(value)] = value
                if not self._adopt(value):
                    self._visit(value)

    def use(self, names: Iterable[str], stored: Iterable[str] = ()) -> None:
        """Take note of attributes that are about to be read, and of those among them that are about to be set."""
        new = (set(names) - self._names) | (set(stored) - self._stored)
        self._names |= new
        self._stored.update(stored)
        for look_up in list(self._owners) if new else ():
            for name in new:
                look_up(name)
        self.add()

    def use_loosely(self, names: Iterable[str] = (), module: types.ModuleType | None = None) -> None:
        """Take note of attributes whose owner is not known, or of a module that may be such an owner."""
        new = set(names) - self._loose_names
        self._loose_names |= new
        pairs = [(known, name) for known in self._loose_modules for name in new]
        if module is not None and module not in self._loose_modules:
            self._loose_modules.append(module)
            pairs += [(module, name) for name in self._loose_names]
        for pair in pairs:
            self.use_in_module(*pair)

    def use_in_module(self, module: types.ModuleType, name: str) -> None:
        namespace = vars(module)
        if name not in namespace and "__getattr__" in namespace and name in dir(module):  # it is loaded on first use
            with warnings.catch_warnings(action="ignore"):
                self._pending.append(getattr(module, name, None))
        if self._is_trusted(module.__name__):
            self._pending.append(namespace.get(name))
        else:
            self._watch_entry(namespace, name)
        self.add()

    def use_global(self, namespace: dict[str, Any], name: str, builtins: dict[str, Any]) -> None:
        self._watch_entry(namespace, name)
        self.ask(namespace, name)  # a global of this name would hide the built-in
        self.add(namespace.get(name, builtins.get(name)))

    def ask(self, namespace: dict[str, Any], name: str) -> None:
        """Take note of a name whose absence matters too."""
        if name not in namespace and name not in self._stored and self._is_new(namespace, f"no {name}"):
            self.state.probe(functools.partial(namespace.get, name, MISSING))

    def use_everything(self) -> None:
        """For code that works out the names of attributes as it runs."""
        if not self._reflects:
            self._reflects = True
            for instance in list(self._instances):
                self._look_at_all(instance)
            self.add()

    def enter(self, function: types.FunctionType) -> None:
        """Take note of what a function brings to a call."""
        self.functions[function.__code__].remove(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if function in self._special_methods:
            self._look_in_class(*self._special_methods[function])
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch(state.attribute(function, name))
        if cells:
            self._own(lambda name: self._watch(state.cell(cells.pop(name))) if name in cells else None)
        self.add()

    def check_call(self, callee: object) -> None:
        """A compiled class is harmless in `isinstance`, and is judged only when it is called."""
        if isinstance(callee, type):
            for base in callee.__mro__:
                self._check(base.__module__, base.__name__, purity.is_compiled(base))

    def _check(self, module: object, name: str, compiled: bool) -> None:
        reason = purity.impurity(module, name, compiled=compiled, trusted=self._trusted)
        if reason:
            raise HiddenStateError(name if module in (None, "builtins") else f"{module}.{name}", reason)

    def _is_trusted(self, module: object) -> bool:
        package = purity.package_of(module)
        return package in self._trusted or package in purity.UNWATCHED

    def _own(self, look_up: Callable[[str], None]) -> None:
        self._owners.append(look_up)
        for name in list(self._names):
            look_up(name)

    def _watch(self, variable: state.Variable) -> None:
        (self.state.stores if variable.value is MISSING else self.state.variables).append(variable)
        self._pending.append(None if variable.value is MISSING else variable.value)

    def _is_new(self, owner: object, name: str) -> bool:
        known = len(self._entries)
        self._entries.add((id(owner), name))
        return len(self._entries) > known

    def _watch_entry(self, namespace: dict[str, Any], name: str) -> None:
        kind = type(namespace.get(name))  # a stand-in is there for as long as one line runs
        is_stand_in = getattr(kind, "__module__", "") in _PATCHES and not issubclass(kind, types.ModuleType)
        if (name in namespace or name in self._stored) and not is_stand_in and self._is_new(namespace, name):
            self._watch(state.entry(namespace, name))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _PARTS:
            self._pending += [getattr(value, name) for name in _PARTS[kind]]
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif kind in (types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType):
            owner = getattr(value, "__self__", None) or getattr(value, "__objclass__", None)
            bound = not isinstance(owner, types.ModuleType | types.NoneType)
            self._pending += [owner] * bound
            home = (owner if isinstance(owner, type) else type(owner)) if bound else value
            self._check(getattr(home, "__module__", None), value.__name__, compiled=True)
        elif kind is CACHED_FUNCTION and value.cache_info().maxsize == 0:
            self._pending.append(value.__wrapped__)
        elif kind is CACHED_FUNCTION:
            self.cached_code.add(getattr(value.__wrapped__, "__code__", None))  # type: ignore[arg-type]
        elif kind in (types.MappingProxyType, types.CellType):
            self._pending += gc.get_referents(value)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif kind is ContextVar:
            self._watch(variable := state.context_variable(value))
            self.state.probe(variable.read)
        elif kind is np.void:  # a record views its array
            self._pending.append(value.base)
        elif kind not in (object, *_LOCKS) and value is not sys.modules and not issubclass(kind, types.ModuleType):
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._check(function.__module__, function.__name__, compiled=False)
        if self._is_trusted(function.__globals__.get("__name__")):
            self._pending.append(vars(function).get("__wrapped__"))  # a decorator from there may wrap anything
        else:
            self.functions[function.__code__].append(function)
            self._own(functools.partial(self._watch_entry, vars(function)))

    def _visit_class(self, kind: type) -> None:
        self._pending += [*kind.__bases__, type(kind)]
        if kind.__module__ == "builtins" or self._is_trusted(kind.__module__):
            return
        # Python calls special methods with no line that names them.
        special = {
            item: (kind, name) for name, item in vars(kind).items() if name[:2] == "__" and _is_python_code(item)
        }
        if special:  # so that a message names the class, and not one of these
            self._check(kind.__module__, kind.__name__, compiled=False)
        self._special_methods |= special
        self._pending += special
        if not purity.is_compiled(kind):
            self.state.probe(vars(kind).__len__)  # an attribute that appears may hide an inherited one
        self._own(functools.partial(self._look_in_class, kind))

    def _look_in_class(self, kind: type, name: str) -> None:
        if purity.is_compiled(kind):
            found = vars(kind).get(name)
            self._pending.append(getattr(kind, name) if type(found) is types.ClassMethodDescriptorType else None)
        elif (name in self._stored or name in vars(kind)) and self._is_new(kind, name):
            self._watch(state.attribute(kind, name, functools.partial(vars(kind).get, name, MISSING)))

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        package = purity.package_of(kind.__module__)
        if package == "restride":
            self._pending += [getattr(value, name, None) for name in ("__wrapped__", "__func__", "__self__")]
            return
        self._visit_items(value)
        if kind is np.memmap:  # its elements are all that can be read from its file
            return
        if not isinstance(value, tuple | frozenset | list | deque | set | dict | bytearray | threading.local):
            self._check_compiled_state(value)
        self._pending.append(kind)
        if not hasattr(kind, "__slots__") and not kind.__dictoffset__ and not isinstance(value, threading.local):
            return
        if package in self._trusted:
            attributes = getattr(value, "__dict__", {})
            self._pending += [attributes] if kind.__module__.startswith("numpy.polynomial") else attributes.values()
            return
        self._instances.append(value)
        if kind.__dictoffset__ and not isinstance(value, threading.local):
            self.state.probe(vars(value).__len__)  # an attribute that appears may change what `hasattr` says
            self.state.probe(functools.partial(vars, value))
        self.state.probe(functools.partial(type, value))
        self._own(functools.partial(self._look_in_instance, value))
        if self._reflects:
            self._look_at_all(value)

    def _look_at_all(self, instance: object) -> None:
        if hasattr(instance, "__dict__"):
            self.state.namespaces.append((vars(instance), set(vars(instance))))
        for name in _own_names(instance):
            self._look_in_instance(instance, name)

    def _visit_items(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if value.nbytes > LARGEST_ARRAY_BYTES:
                reason = "is too large to check for changes on each call; pass it as an argument"
                raise HiddenStateError(f"an array of shape {value.shape}", reason)
            self.state.arrays.append(Elements(value.view(np.ndarray) if type(value) is not np.ndarray else value))
            self._pending += value.ravel().tolist() if value.dtype == object else ()
        elif isinstance(value, tuple | frozenset | list | deque | set | dict | bytearray):
            self._items += len(value)
            if self._items > MOST_ITEMS:
                reason = "is too long to check for changes on each call; pass in the items that are needed"
                raise HiddenStateError(f"a {type(value).__name__} of {len(value)} items", reason)
            if not isinstance(value, tuple | frozenset):
                self.state.containers.append(Contents(value))
            items = [*value] if isinstance(value, tuple | frozenset) else self.state.containers[-1].value
            self._pending += [*items, value.default_factory if isinstance(value, defaultdict) else None]
            for module in [item for item in items if issubclass(type(item), types.ModuleType)]:
                self.use_loosely(module=module)

    def _check_compiled_state(self, value: Any) -> None:
        """An instance of a compiled class, such as an iterator, a file or a generator of random numbers, hides some."""
        kind = type(value)
        if isinstance(value, np.ufunc):
            return
        if callable(value) and purity.is_compiled(kind) and hasattr(value, "__name__"):  # as Cython's functions are
            self._check(getattr(value, "__module__", None), value.__name__, compiled=True)
            return
        for base in kind.__mro__[:-1]:
            self._check(base.__module__, base.__name__, purity.is_compiled(base))
            if purity.is_compiled(base) and hasattr(base, "__next__"):
                raise HiddenStateError(f"a {kind.__name__}", "is an iterator; take its items outside")
        if purity.is_compiled(kind) and kind.__module__ in ("builtins", "operator"):  # views and getters
            self._pending += gc.get_referents(value)
            if kind in (operator.attrgetter, operator.methodcaller):
                self.use_everything()

    def _look_in_instance(self, value: Any, name: str) -> None:
        if isinstance(value, threading.local):
            if self._is_new(value, name):
                variable = state.attribute(value, name, lambda: vars(value).get(name, MISSING))
                self._watch(variable)
                self.state.probe(variable.read)
        elif type(getattr(type(value), name, None)) is types.MemberDescriptorType:
            if self._is_new(value, name):
                self._watch(variable := state.attribute(value, name))
                if variable.value is MISSING and name not in self._stored:
                    self.state.probe(variable.read)
        elif type(value).__dictoffset__:
            self._watch_entry(vars(value), name)


def _own_names(instance: Any) -> list[str]:
    slots = [name for base in type(instance).__mro__ for name in vars(base).get("__slots__", ())]
    return [*getattr(instance, "__dict__", ()), *slots]


def _is_python_code(value: object) -> bool:
    return isinstance(value, types.FunctionType | staticmethod | classmethod | property)
