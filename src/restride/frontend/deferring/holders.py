"""The objects of xarray and `numpy.ma`. Their own Python decides all about labels and masks, and is watched only where
it can meet an array at work.

A holder may have late arrays for as long as only the call's frames hold it. So one that has any is private.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, KeysView, Mapping, MappingView, Sequence
from inspect import CO_GENERATOR
from types import FunctionType, GeneratorType, MemberDescriptorType
from typing import Any

import numpy as np

from restride.frontend.capture import libraries, python
from restride.frontend.capture.libraries import CARRIERS, IS_HOLDER
from restride.frontend.capture.python import MISSING
from restride.frontend.capture.sites import ATOMS, RUN
from restride.frontend.deferring.contents import (
    CHUNKED,
    FRAGILE,
    LABELLED,
    LATE,
    MASKED,
    NOT_PLAIN,
    PENDING,
    SELECTION,
    SINGLE,
    UNKNOWN,
    WORK,
    has_large,
)
from restride.frontend.deferring.flushing import NUMPY_TYPES, Flushing
from restride.frontend.numpy import effects

_NOT_CARRIED = FRAGILE | UNKNOWN | CHUNKED
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NO_VARIABLES = ((), ("__class__",))
_DICT_KEYS: Any = type({}.keys())
_IS_ONE_THING = libraries.ByType(lambda kind: IS_HOLDER[kind] or issubclass(kind, np.ndarray | MappingView))
_DESCRIPTIONS = libraries.ByType(lambda kind: {})


class Holders(Flushing):
    def _reached(self, values: Iterable[Any]) -> int:
        self.has_holders = True
        return self.contents.of(values)

    def _is_out_of_reach(self, *values: Any) -> bool:
        """Whether self-contained code may do as it likes with these."""
        if not self.has_holders or self.contents.of(values) & NOT_PLAIN:
            return False
        return not (self.log.writes_outside and python.has_other_threads())

    def _expose_to(self, *values: Any) -> None:
        """Their own code is about to run, unseen."""
        if not self._is_out_of_reach(*values):
            self.expose()

    def _judged(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """What a function of a self-contained module could reach, or 0 if it may run plain."""
        code, contents, self.has_holders = function.__code__, self.contents, True
        if code.co_qualname not in CARRIERS:
            return WORK if has_large(args) else contents.of((function, *args, *kwargs.values())) & NOT_PLAIN
        carrier, given = CARRIERS[code.co_qualname], libraries.arguments_of(code, args, kwargs)
        if not libraries.is_self_contained(module := function.__globals__.get("__name__")):
            return UNKNOWN
        if carrier.sees_outlines and code.co_flags & CO_GENERATOR:  # it is judged when its items are taken
            return 0
        found = 0 if code.co_freevars in _NO_VARIABLES else contents.of(function.__closure__ or ())
        for name in given:
            if (kind := type(value := given[name])) in ATOMS:
                continue
            if name in carrier.several or (name in carrier.single and _IS_ONE_THING[kind]):
                found |= (contents.outlines if carrier.sees_outlines else contents).of((value,))
            else:
                found |= (each := contents.of((value,))) | (FRAGILE if each & PENDING else 0)
        other_kind = LABELLED if module == "numpy.ma.core" else MASKED
        refused = _NOT_CARRIED | other_kind | SINGLE * carrier.handles_arrays
        is_carried = not found & refused and (carrier.applies is None or carrier.applies(given))
        return 0 if is_carried else found & NOT_PLAIN

    def _may_run(self, method: Any, *args: Any) -> bool:
        """Whether a method of a holder, or of something that came from one, can run unseen."""
        if type(method) is not FunctionType or not (self.has_holders or IS_HOLDER[type(args[0])]):
            return self._is_out_of_reach(*args)
        return not self._judged(method, args, {})

    def _may_advance(self, iterator: Any) -> bool:
        """For one that is not watched, such as that over the variables of a dataset."""
        if self.has_holders and type(iterator) is GeneratorType and iterator.gi_code.co_qualname in CARRIERS:
            sees_outlines = CARRIERS[iterator.gi_code.co_qualname].sees_outlines
            return not (self.contents.outlines if sees_outlines else self.contents).of([iterator]) & _NOT_CARRIED
        return self._is_out_of_reach(iterator)

    def _gives_only_keys(self, value: Any) -> bool:
        """Whether its items are those of a mapping, which holds its values out of their reach."""
        kind = type(value)
        if kind is dict or kind is _DICT_KEYS:
            return self._is_out_of_reach(*value)
        mapping = value._mapping if kind is KeysView else value
        is_holder = isinstance(mapping, Mapping) and libraries.has_holders(type(mapping).__module__)
        return not self.contents.of([mapping]) & _NOT_CARRIED if is_holder else self._is_out_of_reach(value)

    def _is_described(self, holder: Any, name: str) -> bool:
        self.has_holders, known = True, _DESCRIPTIONS[type(holder)]
        if name not in known:
            known[name] = libraries.is_free_attribute(type(holder), name)
        return known[name]

    def note_filters(self) -> None:
        self.has_filtered, self.log.quiet_state = True, None

    def set_own_attribute(self, owner: Any, name: str, value: Any) -> Any:
        if not IS_HOLDER[type(owner)]:
            return self.set_attribute(owner, name, value)
        setter = python.lookup(type(owner), "__setattr__")
        if type(setter) is not FunctionType:
            return self._store(owner, name, value)
        self.invoke(setter, owner, name, value)
        return None

    def _store(self, holder: Any, name: str, value: Any) -> Any:
        """As `object.__setattr__` would. A holder that lacks the attribute is being made, so nobody else has it."""
        found = python.lookup(type(holder), name)
        if type(found) is property and type(found.fset) is FunctionType:
            self.invoke(found.fset, holder, value)
            return None
        if self._is_idle():
            return RUN
        is_slot = type(found) is MemberDescriptorType
        if not is_slot and python.lookup(type(found), "__set__") is not MISSING:
            self.expose()
        elif (reached := self._reached((value,))) & LATE:
            is_new = not (_has_slot(holder, found) if is_slot else name in getattr(holder, "__dict__", ()))
            if reached & SELECTION or name == "_name" or not (is_new or self._is_private(holder)):
                self.expose()
        return RUN

    def _is_private(self, holder: Any) -> bool:
        return self._reached((holder,)) & (LATE | UNKNOWN) == LATE

    def _by_methods(self, function: Any, operands: Sequence[Any]) -> Any:
        """An operator on a holder, by the methods that Python would try. `MISSING` if the first cannot be watched."""
        if not self._reached(operands) & WORK:
            return MISSING
        has_begun = False
        for name, (owner, *others) in _methods_tried(function, operands):
            method = python.lookup(type(owner), f"__{name}__")
            if method is MISSING:
                continue
            if type(method) is FunctionType:
                result, has_begun = self.invoke(method, owner, *others), True
            elif type(owner) in ATOMS and type(owner) not in (str, bytes):
                result = method(owner, *others)
            elif not has_begun:
                is_numpys = owner is operands[0] and all(map(_is_numeric, operands)) and name not in ("eq", "ne")
                ufunc = effects.UFUNC_OF.get(function) if is_numpys else None
                return MISSING if ufunc is None or isinstance(owner, int | float) else self.invoke(ufunc, *operands)
            else:
                self.expose()
                result = method(owner, *others)
            if result is not NotImplemented:
                return result
        if function in (operator.eq, operator.ne):
            return (operands[0] is operands[1]) is (function is operator.eq)
        raise TypeError(f"unsupported operand type(s): {' and '.join(repr(type(x).__name__) for x in operands)}")


def _is_numeric(value: Any) -> bool:
    kind = type(value)
    return kind in (int, float, bool) or IS_HOLDER[kind] or (kind in NUMPY_TYPES and kind is not np.flatiter)


def _has_slot(holder: Any, slot: Any) -> bool:
    try:
        slot.__get__(holder)
    except AttributeError:
        return False
    return True


def _methods_tried(function: Any, operands: Sequence[Any]) -> list[tuple[str, Sequence[Any]]]:
    name = function.__name__.strip("_")
    if len(operands) == 1:
        return [(name, operands)]
    in_place = [(name, operands)] if function in effects.UFUNC_IN_PLACE else []
    name, (first, second) = name[len(in_place) :], map(type, operands)
    reflected = _REFLECTED.get(name, f"r{name}")
    tried = [(name, operands), (reflected, operands[::-1])]
    if first is second:
        return in_place + tried[: 1 + (name in _REFLECTED)]
    is_overridden = python.lookup(first, f"__{reflected}__") is not python.lookup(second, f"__{reflected}__")
    return in_place + (tried[::-1] if issubclass(second, first) and (is_overridden or name in _REFLECTED) else tried)
