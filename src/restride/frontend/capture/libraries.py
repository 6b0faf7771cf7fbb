"""What is known of xarray and `numpy.ma`, whose objects are *holders* of arrays, and of the code that they lean on.

They are self-contained: their code reaches no array, and nobody else's code, but through its arguments. And it stores
nothing where other code looks, but in an attribute of a holder. So a function that is given no array at work runs
plain. So does a *carrier*, which passes arrays on, or takes views of them, without reading or writing an element.

A function that is not named here is watched, so a version that renames one loses only time.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

_HOLDING = ("xarray.", "numpy.ma.")
_SUPPORTING = (
    *("builtins.", "_operator.", "operator.", "itertools.", "functools.", "_functools.", "collections.", "math."),
    *("_collections.", "_collections_abc.", "abc.", "copy.", "typing.", "types.", "enum.", "contextlib.", "re."),
    *("datetime.", "numbers.", "inspect.", "packaging.", "numpy.", "pandas.", "cftime."),
)
# These use files or screens, or look up names in their caller's frame.
_ACTING_OUTSIDE = (
    *("xarray.backends.", "xarray.plot.", "xarray.tutorial.", "pandas.io.", "pandas.plotting."),
    *("pandas.core.computation.", "numpy.lib._npyio_impl.", "numpy.lib._format_impl.", "numpy.lib.format."),
    *("numpy.ctypeslib.", "numpy.matrixlib.", "numpy.lib._index_tricks_impl."),
)
_NAMES_ACTING_OUTSIDE = frozenset({"to_netcdf", "to_zarr", "dump_to_store", "close", "eval", "query"})
_MOST_TYPES = 2048


class ByType(dict[type, Any]):
    """The answers of a function, of which a known one costs no call."""

    def __init__(self, function: Callable[[type], Any]) -> None:
        self._function = function

    def __missing__(self, kind: type) -> Any:
        if len(self) > _MOST_TYPES:
            self.clear()
        answer = self[kind] = self._function(kind)
        return answer


@functools.lru_cache(4096)
def has_holders(module: object) -> bool:
    return f"{module}.".startswith(_HOLDING)


@functools.lru_cache(4096)
def is_self_contained(module: object, name: str = "") -> bool:
    """For a function or a class of this module."""
    dotted = f"{module}."
    is_known = dotted.startswith(_HOLDING) or dotted.startswith(_SUPPORTING)
    return is_known and not dotted.startswith(_ACTING_OUTSIDE) and name not in _NAMES_ACTING_OUTSIDE


def may_be_chunked() -> bool:
    """Whether xarray is loaded, and a version of Dask whose tasks can be read."""
    return "dask._task_spec" in sys.modules and "dask.array" in sys.modules and "xarray" in sys.modules


IS_HOLDER = ByType(lambda kind: any(has_holders(base.__module__) for base in kind.__mro__))

_DESCRIBING = frozenset(
    """dims shape ndim dtype size sizes nbytes attrs encoding name variable variables coords xindexes data_vars
    num_inputs num_outputs all_core_dims mask baseclass hardmask""".split()  # noqa: SIM905
)


def is_free_attribute(kind: type, name: str) -> bool:
    """Whether it is a slot, a method or a description, in a class of these libraries."""
    found = inspect.getattr_static(kind, name, None) if has_holders(kind.__module__) else None
    return type(found) in (MemberDescriptorType, FunctionType) or (type(found) is property and name in _DESCRIBING)


Arguments = Mapping[str, Any]


class Carrier(NamedTuple):
    """The parameters that may be an unfinished array or a holder of one, those that may be a collection of such, and
    what must be true of the arguments. No other argument may reach one."""

    single: frozenset[str]
    several: frozenset[str]
    applies: Callable[[Arguments], bool] | None
    handles_arrays: bool = False
    """Whether it takes an array out of its holder, or is given a bare one."""
    sees_outlines: bool = False
    """Whether it asks only for the types, names and sizes of those parameters, so that their contents do not matter."""


def _carriers(names: str, parameters: str, applies: Callable[[Arguments], bool] | None = None) -> dict[str, Carrier]:
    words = parameters.split()
    several = frozenset(word[1:] for word in words if word[0] == "*")
    return dict.fromkeys(names.split(), Carrier(frozenset(words), several, applies))


def _is_basic(index: Any) -> bool:
    return type(index) is int or type(index) is slice or index is ...


def _takes_view(given: Arguments) -> bool:
    key = given.get("key", given.get("indx"))
    entries = key if type(key) is tuple else (key,)
    return all(map(_is_basic, entries)) and not all(type(entry) is int for entry in entries)


def _selects_views(given: Arguments) -> bool:
    indexers = given.get("indexers") or {}
    keywords = [value for name, value in given.items() if name not in ("self", "indexers", "drop", "missing_dims")]
    return type(indexers) is dict and all(map(_is_basic, (*indexers.values(), *keywords)))


def _has_core_dims(given: Arguments) -> bool:
    """A variable that lacks one is printed into a message."""
    pairs = zip(given["signature"].input_core_dims, given["variable_args"])
    return all({*dims} <= {*getattr(each, "dims", dims)} for dims, each in pairs if dims)


def _is_base_variable(given: Arguments) -> bool:
    """An index variable makes an index of the data that it is given."""
    return type(given["self"]).__name__ == "Variable"


def _is_shallow(given: Arguments) -> bool:
    return given.get("deep") is False and given.get("data") is None


def _are_aligned(given: Arguments) -> bool:
    """Whether the indexes of one name are equal, so that no data will be moved."""
    objects = given["objects"]
    if given.get("copy") is not False or type(objects) not in (tuple, list):
        return False
    first = dict(given.get("indexes") or {})
    for each in [inner for outer in objects for inner in (outer.values() if type(outer) is dict else [outer])]:
        has_indexes = hasattr(type(each), "xindexes")
        if not has_indexes and isinstance(each, Mapping):
            return False
        indexes = each._indexes if hasattr(type(each), "_indexes") else each.xindexes if has_indexes else {}
        for name, index in indexes.items():
            other = first.setdefault(name, index)
            if other is not index and not (type(other) is type(index) and other.equals(index)):
                return False
    return True


def _are_separate(given: Arguments) -> bool:
    """Whether the variables of a new dataset are aligned, and none is merged with a coordinate or becomes an index."""
    variables, coords = given.get("data_vars"), given.get("coords")
    if type(variables) is not dict or not (coords is None or hasattr(type(coords), "xindexes")):
        return False
    if not all(type(each).__name__ in ("DataArray", "Variable") for each in variables.values()):
        return False
    taken = {name for each in variables.values() for name in (*each.dims, *getattr(each, "_coords", ()))}
    is_free = taken.isdisjoint(variables) and not any(name in variables for name in coords or ())
    return is_free and _are_aligned({"objects": [variables, coords], "copy": False})


def _keeps_data(given: Arguments) -> bool:
    aligner = given["self"]
    return not getattr(aligner, "copy", True) and not any(getattr(aligner, "reindex", {0: True}).values())


_OF_OUTLINES = {
    **_carriers("get_array_namespace result_type", "*values *arrays_and_dtypes"),
    **_carriers("apply_ufunc.<locals>.<genexpr> apply_variable_ufunc.<locals>.<genexpr>", "*.0"),
    **_carriers("join_dict_keys ordered_set_intersection", "*objects *all_keys"),
    **_carriers("_check_core_dims", "*variable_args", _has_core_dims),
    **_carriers("result_name _all_of_type _first_of_type _get_coords_list", "*objects *args"),
    **_carriers("_unified_dims unified_dim_sizes", "*variables"),
    **_carriers("NamedArray.get_axis_num NamedArray._get_axis_num NamedArray._parse_dimensions", "self"),
    **_carriers("Rolling._mapping_to_list Rolling._get_keep_attrs Coarsen._get_keep_attrs Weighted._check_dim", "self"),
    **_carriers("DataArray.get_axis_num DataArray.__len__ NamedArray.__len__ DataArray._item_key_to_dict", "self"),
    **_carriers("NamedArray._check_shape Variable._pad_options_dim_to_index", "self"),
}
_OF_LABELS = {
    # Questions about dtypes and indexers
    **_carriers("_contains_cftime_datetimes _is_numeric_aggregatable_dtype", "array var"),
    **_carriers("Variable._broadcast_indexes Dataset._validate_indexers Dataset._get_indexers_coords", "self"),
    **_carriers("map_index_queries", "obj"),
    # Coordinates
    **_carriers("build_output_coords_and_indexes", "*args"),
    **_carriers("Coordinates._merge_raw", "self other"),
    **_carriers("align deep_align", "*objects", _are_aligned),
    **_carriers("_assert_prioritized_valid determine_coords", "*grouped *prioritized *list_of_mappings"),
    **_carriers("Aligner.__init__", "*objects"),
    **_carriers("Aligner.find_matching_indexes Aligner.find_matching_unindexed_dims Aligner.align_indexes", "self"),
    **_carriers("Aligner.assert_unindexed_dim_sizes_equal Aligner._get_dim_pos_indexers", "self"),
    **_carriers("Aligner._get_indexes_and_vars", "self obj"),
    **_carriers("Aligner.reindex_all", "self", _keeps_data),
    **_carriers("DataArray._replace_maybe_drop_dims", "self variable"),
    **_carriers("DataArray._replace", "self variable", lambda given: "attrs" not in given),  # with them it copies
    **_carriers("DataArray._to_temp_dataset DataArray._from_temp_dataset", "self dataset"),
    # Holders as mappings
    **_carriers("Mapping.items Mapping.keys Mapping.values MappingView.__len__ KeysView.__contains__", "self"),
    **_carriers("ItemsView.__iter__ KeysView.__iter__ ValuesView.__iter__", "self"),
    **_carriers("Frozen.__getitem__ Frozen.__iter__ Frozen.__len__ Frozen.__contains__", "self"),
    **_carriers("Frozen.__init__", "*mapping"),
    **_carriers("Dataset.__contains__ Dataset.__len__ Dataset.__iter__ Dataset._construct_dataarray", "self"),
    **_carriers("DataVariables.__iter__ DataVariables.__len__ DataVariables.__contains__", "self"),
    **_carriers("DataVariables.__iter__.<locals>.<genexpr> DataVariables.__getitem__", "self"),
    **_carriers("AbstractCoordinates.__iter__ AbstractCoordinates.__len__ AbstractCoordinates.__contains__", "self"),
    **_carriers("DataArrayCoordinates.__getitem__ DatasetCoordinates.__getitem__ AttrAccessMixin.__getattr__", "self"),
    **_carriers("Dataset.__getitem__ DataArray.__getitem__", "self", lambda given: type(given.get("key")) is str),
    **_carriers("AttrAccessMixin.__setattr__", "self", lambda given: given.get("name") != "coords"),
    **_carriers("NamedArray.attrs Variable.encoding DataArray.attrs DataArray.name Dataset.attrs", "self"),
}
_OF_ARRAYS = {
    # Taking the data out, and putting it in new holders
    **_carriers("Variable.data Variable.values DataArray.data DataArray.values", "self", lambda given: len(given) < 2),
    **_carriers("as_compatible_data as_indexable Variable.__init__ NamedArray.__init__", "data array"),
    **_carriers("DataArray.__init__ from_array", "data"),
    **_carriers("Variable._replace Variable.to_base_variable", "self data", _is_base_variable),
    **_carriers("NamedArray.copy DataArray.copy Dataset.copy", "self", _is_shallow),
    **_carriers("Dataset.__init__", "*data_vars", _are_separate),
    **_carriers("Dataset._construct_direct calculate_dimensions", "*variables"),
    **_carriers(
        "Dataset._replace Dataset._replace_with_new_dims", "self *variables", lambda given: not given.get("inplace")
    ),
    **_carriers("DataArray.rolling DataArray.coarsen Dataset.rolling Dataset.coarsen", "self"),
    **_carriers("DataArray.weighted Dataset.weighted", "self"),
    **_carriers("Dataset.drop_vars DataArray.drop_vars", "self", lambda given: not callable(given.get("names"))),
    # Views
    **_carriers("Variable.set_dims Variable.transpose DataArray.transpose Dataset.transpose", "self"),
    **_carriers("broadcast_compat_data _broadcast_compat_data", "variable self other"),
    **_carriers("Variable.isel DataArray.isel Dataset.isel", "self", _selects_views),
    **_carriers("Variable.__getitem__ MaskedArray.__getitem__", "self", _takes_view),
    # numpy.ma
    **_carriers("getdata get_masked_subclass", "a *arrays"),
    **_carriers("MaskedArray._update_from MaskedArray._get_data MaskedArray._delegate_binop", "self obj other"),
}
CARRIERS = {
    **_OF_LABELS,
    **{name: each._replace(sees_outlines=True) for name, each in _OF_OUTLINES.items()},
    **{name: each._replace(handles_arrays=True) for name, each in _OF_ARRAYS.items()},
}
"""By qualified name, for code of a self-contained module."""

QUESTIONS = frozenset(
    """is_duck_array is_dict_like is_duck_dask_array is_chunked_array is_dask_collection is_allowed_extension_array
    get_array_namespace getmask is_mask""".split()  # noqa: SIM905
)
"""These only look at the type of an array or a holder."""
FILTERING = frozenset(
    {warnings.filterwarnings, warnings.simplefilter}
    | {getattr(warnings.catch_warnings, name) for name in ("__enter__", "__exit__")}
)
"""These libraries only silence warnings with them, so work may be put off across their calls."""
MAKERS = frozenset({"make_mask_none"})
"""These are given no array, but are watched so that the one that they make is late."""


def arguments_of(code: CodeType, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """By the names of their parameters."""
    given = dict(zip(code.co_varnames[: code.co_argcount], args), **kwargs)
    if code.co_flags & inspect.CO_VARARGS:
        given[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = args[code.co_argcount :]
    return given
