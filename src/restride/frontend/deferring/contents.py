"""What self-contained code could reach through some values, such as the arrays in a `DataArray` or a masked array."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import sys
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    TracebackType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from restride.frontend.capture import libraries, python
from restride.frontend.capture.libraries import CARRIERS
from restride.frontend.capture.sites import ATOMS
from restride.frontend.log.library import LARGE
from restride.frontend.log.log import Log
from restride.frontend.numpy import effects
from restride.frontend.numpy.functions import Method
from restride.frontend.numpy.placing import Places
from restride.frontend.numpy.survey import ARRAYS

# An array whose work would be put off or that the log uses, one that the log is to write, and a late one.
WORK, PENDING, LATE = 1, 2, 4
# A pending value that even a carrier may read, such as a coordinate or a scalar, and what a mask selects.
FRAGILE, SELECTION = 8, 16
# Something that may run other code, and a Dask array.
UNKNOWN, CHUNKED = 32, 64
# Which kinds of holder there are.
LABELLED, MASKED = 128, 256
# A pending array with no axes, which an empty subscript reads.
SINGLE = 512
NOT_PLAIN = WORK | UNKNOWN | CHUNKED
_ANYTHING = WORK | PENDING | LATE | FRAGILE | UNKNOWN

_DEEPEST, _MOST_OBJECTS_READ = 16, 1024
_Way = Callable[["Contents", Any, int], int]


def _as_labels(found: int) -> int:
    """Nothing is gained on them, and nothing writes to them."""
    return found | FRAGILE if found & PENDING else found & UNKNOWN


class Contents:
    """`visits` counts the objects that were looked into."""

    def __init__(self, log: Log, places: Places, ways: dict[type, _Way | None] | None = None) -> None:
        self._log, self._places, self._ways = log, places, _WAYS if ways is None else ways
        self._open: dict[int, None] = {}
        self.visits = 0

    @functools.cached_property
    def outlines(self) -> Contents:
        """For code that asks only for types, names and sizes. To it, arrays and their usual holders hold nothing."""
        return Contents(self._log, self._places, _WAYS_TO_OUTLINES)

    def _whole(self) -> Contents:
        return self if self._ways is _WAYS else Contents(self._log, self._places)

    def of(self, values: Iterable[Any], depth: int = 0) -> int:
        if depth > _DEEPEST:
            return _ANYTHING
        found, ways = 0, self._ways
        for value in values:
            if (way := ways[type(value)]) is not None:
                self.visits += 1
                found |= way(self, value, depth + 1)
        return found

    def _array(self, array: Any, depth: int) -> int:
        if array.dtype.hasobject:
            is_plain = array.size <= _MOST_OBJECTS_READ and array.dtype.names is None
            return _as_labels(self.of(array.flat, depth)) if is_plain else UNKNOWN
        places = self._places
        memory = places.find(array)
        if memory is None:
            return WORK if array.size >= LARGE or (places.followed and places.is_followed(array)) else 0
        if not memory.is_written:
            return WORK
        is_fragile = array.dtype.kind not in "biufc" or type(array) not in ARRAYS or memory.is_selection
        found = WORK | PENDING | LATE * memory.is_late | SINGLE * (not array.ndim)
        return found | FRAGILE * is_fragile | SELECTION * memory.is_selection

    def _masked(self, array: Any, depth: int) -> int:
        state = vars(array)
        found = MASKED | self._array(np.ndarray.view(array, np.ndarray), depth) | self.of([state.get("_mask")], depth)
        others = [value for name, value in state.items() if name != "_mask"]
        is_usual = type(array) is np.ma.MaskedArray and state.get("_baseclass") is np.ndarray
        return found | _as_labels(self.of(others, depth)) | UNKNOWN * (not is_usual)

    def _items(self, items: Any, depth: int) -> int:
        return 0 if ATOMS.issuperset(map(type, items)) else self.of(items, depth)

    def _mapping(self, mapping: Any, depth: int) -> int:
        return self._items([*mapping, *mapping.values()], depth) if mapping else 0

    def _parts(self, value: Any, depth: int) -> int:
        """Of an object that holds only what the garbage collector sees."""
        if (key := id(value)) in self._open:
            return 0
        self._open[key] = None
        try:
            return self.of(gc.get_referents(value), depth)
        finally:
            del self._open[key]

    def _subclass(self, holder: Any, depth: int) -> int:
        return UNKNOWN | self._parts(holder, depth)

    def _class(self, kind: Any, depth: int) -> int:
        is_known = libraries.is_self_contained(kind.__module__) and kind not in (memoryview, np.memmap)
        return 0 if is_known else UNKNOWN

    def _function(self, function: Any, depth: int) -> int:
        """Of Python. What is not self-contained may reach more than its cells."""
        found = 0 if libraries.is_self_contained(function.__globals__.get("__name__"), function.__name__) else UNKNOWN
        return found | self.of(function.__closure__, depth) if function.__closure__ else found

    def _compiled(self, function: Any, depth: int) -> int:
        owner = getattr(function, "__self__", None)
        is_known = type(function) is Method or libraries.is_self_contained(python.package_of(function))
        acts = (Method(function.__name__) if isinstance(owner, np.ndarray) else function) in _ACTING_OUTSIDE
        return UNKNOWN * (acts or not is_known) | self.of([owner], depth)

    def _cached(self, function: Any, depth: int) -> int:
        return self.of([function.__wrapped__], depth)

    def _calling_iterator(self, iterator: Any, depth: int) -> int:
        """Whoever takes its items runs its function, which may be no carrier."""
        is_generator = type(iterator) is GeneratorType
        if is_generator and iterator.gi_running:
            return _ANYTHING
        carrier = CARRIERS.get(iterator.gi_code.co_qualname) if is_generator else None
        contents = self if carrier and carrier.sees_outlines else self._whole()
        found = contents.of([part for part in gc.get_referents(iterator) if type(part) is not FrameType], depth)
        return found if carrier or not found & WORK else found | UNKNOWN

    def _ufunc(self, ufunc: Any, depth: int) -> int:
        return 0 if getattr(np, ufunc.__name__, None) is ufunc else UNKNOWN

    def _index(self, index: Any, depth: int) -> int:
        """Nothing late becomes an index of pandas, but it may share the memory of an array that the log writes."""
        if not self._log.writes_outside or type(index).__name__ == "RangeIndex":
            return 0
        values = vars(index).get("_data")
        values = getattr(values, "_ndarray", values)
        return _as_labels(self._array(values, depth)) if type(values) is np.ndarray else UNKNOWN

    def _index_holder(self, holder: Any, depth: int) -> int:
        return self._parts(holder, depth) if self._log.writes_outside else 0

    def _variable(self, variable: Any, depth: int) -> int:
        try:
            data, attrs, encoding = variable._data, variable._attrs, variable._encoding
        except AttributeError:  # it is being made
            return LABELLED | self._parts(variable, depth)
        found = LABELLED if (way := _WAYS[type(data)]) is None else LABELLED | way(self, data, depth)
        if attrs and not ATOMS.issuperset(map(type, attrs.values())):
            found |= _as_labels(self.of(attrs.values(), depth))
        if encoding and not ATOMS.issuperset(map(type, encoding.values())):  # codecs are used only to write a file
            found |= _as_labels(self.of(encoding.values(), depth)) & ~UNKNOWN
        return found

    def _coordinates(self, variables: Iterable[Any], indexes: Iterable[Any], depth: int) -> int:
        """Nearly all are indexes with words for attributes, which costs no call to see."""
        others = []
        for each in variables:
            if not (
                _WAYS[type(each)] is Contents._variable
                and _WAYS[type(each._data)] is Contents._index_holder
                and not self._log.writes_outside
                and (not each._attrs or ATOMS.issuperset(map(type, each._attrs.values())))
                and (not each._encoding or not any(map(_IS_NUMPYS.__getitem__, map(type, each._encoding.values()))))
            ):
                others.append(each)
        for each in indexes:
            if _WAYS[type(each)] is not Contents._index_holder or self._log.writes_outside:
                others.append(each)
        return _as_labels(self.of(others, depth)) if others else 0

    def _data_array(self, array: Any, depth: int, mask: int = -1) -> int:
        """Of what its data has, only the `mask` counts."""
        try:
            data, coords, indexes = _slot(array, "_variable"), _slot(array, "_coords"), _slot(array, "_indexes")
        except AttributeError:
            return LABELLED | self._parts(array, depth)
        found = self._variable(data, depth) if _WAYS[type(data)] is Contents._variable else self.of([data], depth)
        return found & mask | self._coordinates(coords.values(), indexes.values(), depth)

    def _dataset(self, dataset: Any, depth: int, mask: int = -1) -> int:
        try:
            variables, names = _slot(dataset, "_variables"), _slot(dataset, "_coord_names")
            indexes, attrs, encoding = _slot(dataset, "_indexes"), _slot(dataset, "_attrs"), _slot(dataset, "_encoding")
        except AttributeError:
            return LABELLED | self._parts(dataset, depth)
        found = self.of([variable for name, variable in variables.items() if name not in names], depth) & mask
        found |= _as_labels(self._items(attrs.values(), depth)) if attrs else 0
        found |= _as_labels(self._items(encoding.values(), depth)) & ~UNKNOWN if encoding else 0
        return (
            LABELLED
            | found
            | self._coordinates([variables[name] for name in names if name in variables], indexes.values(), depth)
        )

    def _coordinates_of(self, view: Any, depth: int) -> int:
        """An object's `coords`, which keeps its data alive and does nothing with it."""
        owner = getattr(view, "_data", None)
        way: Any = _WAYS[type(owner)]
        if way is not Contents._data_array and way is not Contents._dataset:
            return (found := self._parts(view, depth)) | _as_labels(found)
        found = way(self, owner, depth, LABELLED | LATE | FRAGILE)
        return found | WORK | PENDING if found & FRAGILE else found

    def _aligner(self, aligner: Any, depth: int) -> int:
        """Its tables of indexes are made from these."""
        return self.of([vars(aligner).get(name) for name in ("objects", "indexes", "index_vars", "fill_value")], depth)

    def _lazy(self, wrapper: Any, depth: int) -> int:
        """One of xarray's wrappers, around an array in memory or in a file. It may keep indices to apply later."""
        inner, keys = wrapper, list[Any]()
        while type(inner).__module__.startswith(("xarray.core.indexing", "xarray.coding")) and hasattr(inner, "array"):
            keys += getattr(getattr(inner, "key", None), "tuple", ())
            inner = inner.array
        if type(inner).__module__.startswith("xarray.backends"):
            found = WORK * (wrapper.size >= LARGE) | UNKNOWN * self._log.writes_outside
        else:
            found = self._parts(inner, depth) if inner is wrapper else self.of([inner], depth)
        found |= self.of(keys, depth)
        return found | FRAGILE if found & PENDING else found


_ACTING_OUTSIDE = python.ACTING_OUTSIDE | effects.ACTING_OUTSIDE
_SEEN_BY_COLLECTOR = 1 << 14
_slot = object.__getattribute__
_INERT = (np.dtype, enum.Enum, ModuleType, CodeType, UnionType, type(np._NoValue), np.finfo, np.iinfo, np.errstate)
_BY_NAME: dict[str, _Way | None] = {
    "Variable": Contents._variable,
    "IndexVariable": Contents._variable,
    "DataArray": Contents._data_array,
    "Dataset": Contents._dataset,
    "DatasetView": Contents._dataset,
    "DataArrayCoordinates": Contents._coordinates_of,
    "DatasetCoordinates": Contents._coordinates_of,
    "Aligner": Contents._aligner,
    "PandasIndex": Contents._index_holder,
    "PandasIndexingAdapter": Contents._index_holder,
    "MaskedConstant": None,
    "ReprObject": None,
}
_ATOMS_AND_MARKS: frozenset[Any] = ATOMS | {object}
_BY_TYPE: dict[type, _Way | None] = {
    **dict.fromkeys(_ATOMS_AND_MARKS),
    **dict.fromkeys((np.ndarray, np.memmap), Contents._array),
    tuple: Contents.of,
    **dict.fromkeys((list, set, frozenset, collections.deque), Contents._items),
    **dict.fromkeys((BuiltinFunctionType, MethodWrapperType), Contents._compiled),
    **dict.fromkeys((MethodDescriptorType, WrapperDescriptorType, Method, type(np.sum)), Contents._compiled),
    **dict.fromkeys((slice, CellType, MethodType, functools.partial), Contents._parts),
    dict: Contents._mapping,
    FunctionType: Contents._function,
    type(functools.cache(len)): Contents._cached,
    **dict.fromkeys((GeneratorType, map, filter), Contents._calling_iterator),
    **dict.fromkeys((memoryview, FrameType, TracebackType), lambda *_: _ANYTHING),
    np.ufunc: Contents._ufunc,
}


def _way_for(kind: type) -> _Way | None:
    """None for what holds nothing."""
    module, bases = str(kind.__module__), {base.__name__ for base in kind.__mro__}
    if kind in _BY_TYPE:
        return _BY_TYPE[kind]
    if issubclass(kind, type):
        return Contents._class
    if issubclass(kind, _INERT):
        return None
    if issubclass(kind, np.generic):
        return Contents._array
    if libraries.has_holders(module) and kind.__name__ in _BY_NAME:
        return _BY_NAME[kind.__name__]
    if issubclass(kind, np.ndarray):
        return Contents._masked if libraries.IS_HOLDER[kind] else lambda *_: _ANYTHING
    if module.startswith(("dask.", "dask_array.")):
        return lambda *_: CHUNKED
    if not libraries.is_self_contained(module):
        return Contents._subclass if libraries.IS_HOLDER[kind] else lambda *_: UNKNOWN
    if issubclass(kind, getattr(sys.modules.get("pandas"), "Index", ())):
        return Contents._index
    if module.startswith("pandas"):
        is_label = bases & {"ExtensionDtype", "ABCTimestamp", "_Timedelta", "_NaT", "_Period", "BaseOffset", "Interval"}
        return None if is_label else lambda *_: UNKNOWN
    if not kind.__flags__ & _SEEN_BY_COLLECTOR:
        return None if module.startswith(("datetime", "cftime")) else lambda *_: UNKNOWN
    return Contents._lazy if "ExplicitlyIndexed" in bases else Contents._parts


_IS_NUMPYS = libraries.ByType(lambda kind: issubclass(kind, np.ndarray | np.generic | list | tuple | dict))
_WAYS = libraries.ByType(_way_for)
_HAVING_OUTLINES = (Contents._array, Contents._variable, Contents._data_array, Contents._dataset)
_WAYS_TO_OUTLINES = libraries.ByType(lambda kind: None if _WAYS[kind] in _HAVING_OUTLINES else _WAYS[kind])


def has_large(values: Iterable[Any]) -> bool:
    """A quick look, which is enough to know that a function must be watched."""
    for value in values:
        way = _WAYS[type(value)]
        if way is Contents._data_array:
            try:
                value, way = _slot(value, "_variable"), Contents._variable
            except AttributeError:  # it is being made
                continue
        if way is Contents._variable:
            value = getattr(value, "_data", None)
        if type(value) is np.ndarray and value.size >= LARGE:
            return True
    return False


def data_in(holder: Any) -> list[Any]:
    """The arrays of a masked array, or those of xarray's data variables, as they are held."""
    if isinstance(holder, np.ndarray):
        return [np.ndarray.view(holder, np.ndarray), vars(holder).get("_mask")]
    return [variable._data for variable in variables_in(holder)]


def variables_in(holder: Any) -> list[Any]:
    """Apart from coordinates."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(holder, xarray.Dataset | xarray.DataArray | xarray.Variable):
        return []
    if isinstance(holder, xarray.Dataset):
        return [*holder.data_vars.variables.values()]
    return [holder.variable if isinstance(holder, xarray.DataArray) else holder]
