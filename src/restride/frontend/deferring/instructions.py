"""Operators, subscripts, attributes and conditions, each sent to its array library or judged as Python's own."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from restride.frontend.capture import python, twins
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.containers import leaves_in
from restride.frontend.deferring.flushing import IS_UNSEEN, NUMPY_TYPES
from restride.frontend.deferring.protocols import Protocols
from restride.frontend.numpy.capture import is_view_key

_ndarray = np.ndarray
_QUIET_MANAGERS = frozenset({np.errstate, contextlib.nullcontext})
QUIET_METHODS = frozenset({getattr(kind, name) for kind in _QUIET_MANAGERS for name in ("__enter__", "__exit__")})


class Instructions(Protocols):
    def operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        if self.log.finalized_later:
            self._run_due_finalizers()
        first, last = type(operands[0]), type(operands[-1])
        if first is _ndarray and (last is _ndarray or last is float):  # the commonest, so asked first
            result = self.numpy.operator(function, operands, is_tested)
            return self._noted(result) if self._with_finalizers or self._has_unproved_twins else result
        if issubclass(first, self._tensor) or (issubclass(last, self._tensor) and function is not operator.contains):
            return self._noted(self.torch.operator(function, operands, is_tested))
        if first in NUMPY_TYPES or (last in NUMPY_TYPES and function is not operator.contains):
            result = self.numpy.operator(function, operands, is_tested)
            return self._noted(result)
        if IS_HOLDER[first] or (IS_HOLDER[last] and function is not operator.contains):
            return self._holder_operator(function, operands, is_tested)
        if self._is_idle():
            return RUN
        if function is operator.contains and first in (dict, set, frozenset, collections.OrderedDict):
            is_harmless = self._is_key(operands[1])
        elif function in (operator.add, operator.mul):
            is_harmless = all(
                kind in (list, int) or python.is_tuple_type(kind) for kind in (first, last)
            ) or self._is_plain(operands)
        elif function in (operator.eq, operator.ne, operator.contains):
            is_harmless = python.is_plain(operands, self._is_compared_freely)
        else:
            is_harmless = self._is_plain(operands)
        if is_harmless and first in python.CONTAINERS and first is not tuple and function.__name__[0] == "i":
            self.publish(operands[1])
        return (
            RUN
            if is_harmless
            else self.stop(function, operands, {}, IS_UNSEEN if function is not operator.iadd else None)
        )

    def _is_compared_freely(self, value: Any) -> bool:
        by_identity = type(value) is BuiltinFunctionType or python.lookup(type(value), "__eq__") is object.__eq__
        return by_identity or self._is_finished(value)

    def _holder_operator(self, function: Any, operands: tuple[Any, ...], is_tested: bool) -> Any:
        method = python.lookup(type(operands[0]), "__contains__") if function is operator.contains else None
        is_watched = type(method) is FunctionType
        result = self.invoke(method, *operands) if is_watched else self.stop(function, operands, {}, IS_UNSEEN)
        if is_tested and result is not RUN:
            self.test(result)
        return result

    def _noted(self, result: Any) -> Any:
        """After anything that may have added a line."""
        if self._with_finalizers:
            self._delay_finalizers()
        if self._has_unproved_twins and self.log.memories:
            self._has_unproved_twins = False
            twins.mark_callers_useful()
        return result

    def get_item(self, owner: Any, key: Any) -> Any:
        if self.log.finalized_later:
            self._run_due_finalizers()
        kind, log = type(owner), self.log
        has_sure_key = kind is _ndarray and not log.has_scalars and not log.has_selections
        if has_sure_key and (is_view_key(key) or (type(key) is int and owner.ndim > 1)):
            return RUN
        if kind in NUMPY_TYPES:
            self._hooks += 1
            return self._noted(self.numpy.get_item(owner, key))
        if issubclass(kind, self._tensor):
            return self._noted(self.torch.get_item(owner, key))
        is_idle = self._is_idle()
        if kind in python.CONTAINERS or kind in ATOMS:
            if not (is_idle or (kind in python.MAPPINGS and self._is_key(key))):
                self.read(key)
            return RUN
        method = python.lookup(kind, "__getitem__")
        if type(method) is FunctionType:
            twin = self.call(method, (owner, key), {})
            return RUN if twin is method else twin(owner, key)
        if is_idle or (
            self._is_key(key) and (issubclass(kind, tuple | list | type) or (issubclass(kind, dict) and key in owner))
        ):
            return RUN
        if self.has_holders and kind is collections.defaultdict and owner.default_factory in (list, dict, set):
            self.read(key)
            return RUN
        return self.stop(operator.getitem, (owner, key), {}, IS_UNSEEN)

    def set_item(self, owner: Any, key: Any, value: Any, is_private: bool) -> Any:
        if self.log.finalized_later:
            self._run_due_finalizers()
        kind = type(owner)
        if kind in NUMPY_TYPES:
            self._hooks += 1
            return self._noted(self.numpy.set_item(owner, key, value))
        if issubclass(kind, self._tensor):
            return self._noted(self.torch.set_item(owner, key, value))
        if IS_HOLDER[kind] and type(method := python.lookup(kind, "__setitem__")) is FunctionType:
            if not is_private and isinstance(owner, Mapping):
                self._publish_in(owner, value)
            self.invoke(method, owner, key, value)
            return None
        if self._is_idle():
            return RUN
        if kind not in python.CONTAINERS:
            return self.stop(
                operator.setitem,
                (owner, key, value),
                {},
                None if isinstance(owner, dict | collections.UserDict) else IS_UNSEEN,
            )
        is_harmless = self._is_key(key) if kind in python.MAPPINGS else self._is_plain(key)
        if not is_harmless or (type(key) is slice and type(value) not in python.SEQUENCES):
            self.expose()
        elif not is_private:
            self.publish(value)
        return RUN

    def get_attribute(self, owner: Any, name: str) -> Any:
        if self.log.finalized_later:
            self._run_due_finalizers()
        kind = type(owner)
        if kind in NUMPY_TYPES:
            return self.numpy.get_attribute(owner, name)
        if kind is ModuleType and name in owner.__dict__:
            return RUN
        if kind is self._tensor and type(getattr(kind, name, None)) is MethodDescriptorType:
            return RUN
        if issubclass(kind, self._tensor) and self.torch.has_attribute(kind, name):
            return self.torch.get_attribute(owner, name)
        if hasattr(kind, "__del__"):
            self._note_finalizer(owner)
        if self._is_idle() or (getter := python.attribute_getter(owner, name)) is None:
            return RUN
        if IS_HOLDER[kind] and self._is_described(owner, name):
            return RUN
        if getter is MISSING:
            self.expose() if kind is ModuleType else self._expose_to(owner, python.lookup(kind, name))
            return RUN
        try:
            if type(getter) is property:
                return self.invoke(getter.fget, owner)
            return self.invoke(getter, owner, kind if type(getter) is MethodType else name)
        except AttributeError:
            fallback = python.lookup(type(owner), "__getattr__")
            if fallback is MISSING or fallback is getter:
                raise
        return self.invoke(fallback, owner, name)

    def set_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if hasattr(type(owner), "__del__"):
            self._note_finalizer(owner)
        if not self._is_idle():
            if IS_HOLDER[type(owner)]:
                self._publish_in(owner, value)
                return self.set_own_attribute(owner, name, value)
            if type(owner) is _ndarray:
                return self._noted(self.numpy.set_attribute(owner, name, value))
            if python.stores_plainly(owner, name):
                self.publish(value)
            elif (setter := python.property_setter(owner, name)) is not None:
                self.invoke(setter, owner, value)
                return None
            else:
                self.expose()
        return RUN

    def _publish_in(self, holder: Any, value: Any) -> None:
        if self.log.memories and not self._is_private(holder):
            self.publish(value)

    def publish(self, value: Any, owner: Any = None) -> None:
        """Even a flag may tell another thread that an array is done with. With no thread, only the value matters."""
        log = self.log
        if log.memories and (
            log.writes_outside or not python.is_plain(value, self._holds_nothing_late) or python.has_other_threads()
        ):
            log.flush()

    def test(self, value: Any) -> None:
        kind = type(value)
        if kind in NUMPY_TYPES:
            self.numpy.test(value)
        elif issubclass(kind, self._tensor):
            self.torch.test(value)
        elif not (self._is_idle() or kind in python.CONTAINERS):
            method = python.lookup(kind, "__bool__")
            method = python.lookup(kind, "__len__") if method is MISSING else method
            if method is not MISSING and (
                type(method) is FunctionType
                or python.package_of(method) not in ("builtins", "numpy")
                or isinstance(value, np.ndarray)
            ):
                self._before_method(method, value)

    def _before_method(self, method: Any, owner: Any) -> None:
        if not self._may_run(method, owner):
            if IS_HOLDER[type(owner)] and self._is_at_work(owner):
                self.note_break(bool, "needs the values, which are not known yet")
            self.expose()

    def read(self, value: Any) -> None:
        if not (self._is_idle() or self._is_plain(value) or type(value) in (FunctionType, BuiltinFunctionType)):
            if any(map(self._is_at_work, leaves_in([value]))):
                self.note_break("Python", "needs the values, which are not known yet")
            self._expose_to(value)

    def enter(self, manager: Any) -> None:
        is_quiet = type(manager) in _QUIET_MANAGERS or (type(manager) is FunctionType and manager in QUIET_METHODS)
        is_quiet = is_quiet or self._is_out_of_reach(manager)
        if self.log.memories and not is_quiet and not (self._tensor and self.torch.is_quiet(manager)):
            self.expose()
