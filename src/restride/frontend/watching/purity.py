"""Which code needs no watching, and which compiled code may read or change what cannot be seen."""

import sys
import types

from restride._support.cache import value_key

TRUSTED = frozenset(
    {"numpy", "ml_dtypes", "einops", "abc", "enum", "inspect", "numbers", "re", "typing", "typing_extensions"}
    | {"warnings", "copy", "dataclasses"}
)
"""Packages whose results follow from their arguments. Their own lines are not watched, but their callbacks are."""
REFLECTIVE = frozenset({"copy", "dataclasses"})
"""Those of them that read attributes whose names no line spells."""
UNWATCHED = frozenset({"restride", "importlib", "_frozen_importlib", "_frozen_importlib_external"})
"""Packages in which nothing is watched until the call returns."""

_PURE_COMPILED = frozenset(
    {"builtins", "math", "cmath", "_operator", "operator", "itertools", "_functools", "functools", "_collections"}
    | {"collections", "_abc", "_struct", "_sre", "_bisect", "_heapq", "_weakref", "weakref", "_json", "_codecs"}
    | {"_string", "_statistics", "_typing", "types", "unicodedata", "decimal", "_decimal", "_contextvars", "_thread"}
    | {"datetime", "_datetime", "sys"}
)
_IMPURE_NAMES = {
    "builtins": {"print", "input", "open", "exec", "eval", "breakpoint", "globals", "__import__", "memoryview"},
    "_thread": {"start_new_thread", "start_new", "start_joinable_thread", "get_ident", "get_native_id"},
    "datetime": {"now", "today", "utcnow"},
    "sys": {"exit", "settrace", "setprofile", "getrefcount", "getsizeof"},
    "numpy": {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "save", "savez"}
    | {"savez_compressed", "savetxt", "seterrcall", "set_printoptions"},
    "restride": {"map_tiles"},
}
_RANDOM = ("numpy.random", "random", "_random", "secrets")
_INERT = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType, types.GenericAlias),
    types.UnionType,
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def random_states() -> list[object]:
    """Those of the two global generators, which a function may reach in a way that no line shows."""
    python, numpy = sys.modules.get("random"), sys.modules.get("numpy.random.mtrand")
    return [python and python.getstate(), numpy and value_key(numpy.get_state(legacy=False))]


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def is_inert(value: object) -> bool:
    """Whether a value has no state, and leads to none."""
    return isinstance(value, _INERT) and not hasattr(value, "__dict__")


def is_compiled(kind: type) -> bool:
    """Whether a class is not written in Python."""
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    slots = (vars(kind).get(name) for name in ("__new__", "__init__"))
    return any(isinstance(slot, types.BuiltinFunctionType | types.WrapperDescriptorType) for slot in slots)


def impurity(module: object, name: str, *, compiled: bool, trusted: frozenset[str]) -> str | None:
    """Why a function or a class cannot be followed, if it cannot. The reason goes after its name in a sentence."""
    package = package_of(module)
    if isinstance(module, str) and (module in _RANDOM or module.startswith("numpy.random.")):
        return "draws random numbers; draw them outside, and pass them in as an array"
    if name in _IMPURE_NAMES.get(package, ()) or package in ("_io", "io", "time", "posix", "nt", "_warnings"):
        return None if name == "fspath" else "acts outside the function, or reads from there; call it outside"
    if package == "PIL" and name == "fromarray":
        return "needs a real array; call it outside, or resize the array with restride.dialects.pillow.resize"
    if compiled and name == "resize" and module in (None, "cv2"):  # OpenCV's functions name no module
        return "is compiled code that cannot be followed; in the place of OpenCV's, use restride.dialects.opencv.resize"
    if compiled and package not in _PURE_COMPILED and package not in trusted and package != "restride":
        return "is compiled code that cannot be followed; call it outside, and fuse the work before and after it"
    return None
