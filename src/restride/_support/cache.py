"""A bounded cache, and keys that tell apart values which Python calls equal."""

import struct
from collections import OrderedDict
from typing import Any, Generic, TypeVar

import numpy as np

Value = TypeVar("Value")


class BoundedCache(OrderedDict[object, Value], Generic[Value]):
    """Forgets its oldest entry when full. A hit is a plain `get`, and takes no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def add(self, key: object, value: Value) -> Value:
        self[key] = value
        while len(self) > self.capacity:
            try:
                self.popitem(False)
            except KeyError:  # another thread has evicted at the same time
                break
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.capacity,)


def value_key(value: Any) -> object:
    """A key for a static argument, in which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if isinstance(value, tuple | list):
        return (kind, *map(value_key, value))
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.generic | np.ndarray):
        content = value_key(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, value.dtype, value.shape, content
    if isinstance(value, dict):
        return (kind, *map(value_key, value.items()))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(value_key, value))
    if kind is slice:
        return kind, value_key((value.start, value.stop, value.step))
    parameters = getattr(kind, "__dataclass_params__", None)
    if parameters is not None and parameters.eq:
        fields = (name for name, field in kind.__dataclass_fields__.items() if field.compare)
        return (kind, *(value_key(getattr(value, name, None)) for name in fields))
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"an argument that is not an array must be hashable, and a {kind.__name__} is not") from None
    return kind, value
