"""Guards for what PyTorch's own code reads unwatched: the attributes of modules, and the layouts of tensors."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from restride.frontend.watching.state import Contents, _same

_PARTS = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
)
GLOBAL_HOOKS = [
    value
    for name, value in vars(torch.nn.modules.module).items()
    if name.startswith("_global") and isinstance(value, dict)
]


def namespaces_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    attributes = vars(module)
    return [attributes, *[attributes[name] for name in _PARTS if name in attributes]]


def read_by_pytorch(module: torch.nn.Module) -> list[object]:
    """The objects that calling a module may use with no watched line that names them."""
    attributes, *parts = namespaces_of(module)
    found = [type(module), *[item for part in parts for item in part.values()]]
    if any(base.__module__.startswith("torch.") and base is not torch.nn.Module for base in type(module).__mro__):
        found += [item for name, item in attributes.items() if name not in _BOOKKEEPING]
    return found


_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


class Namespaces(Contents):
    """The items of many dicts, compared in one pass, since a model has thousands and each call checks them all."""

    __slots__ = ("_copies", "_dicts", "_lengths")

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        self._lengths: list[int] = []
        self.value = []

    def add(self, dicts: Iterable[dict[Any, Any]]) -> None:
        for namespace in dicts:
            self._dicts.append(namespace)
            self._copies.append(dict(namespace))
            self._lengths.append(len(namespace))
            self.value += dict.values(namespace)

    def holds(self) -> bool:
        if list(map(len, self._dicts)) != self._lengths:
            return False
        items = list(itertools.chain.from_iterable(map(dict.values, self._dicts)))
        return all(map(operator.is_, items, self.value)) or all(map(_same, items, self.value))

    def read(self) -> list[Any]:
        """The position and a copy of each dict that has changed."""
        pairs = enumerate(zip(self._dicts, self._copies))
        return [
            (position, dict(now))
            for position, (now, then) in pairs
            if now.keys() != then.keys() or any(now[key] is not item for key, item in then.items())
        ]

    def write(self, items: list[Any]) -> None:
        for position, contents in items:
            self._dicts[position].clear()
            self._dicts[position].update(contents)

    def restore(self) -> None:
        self.write([(position, self._copies[position]) for position, _ in self.read()])


def signature_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """All that a tape depends on in a tensor."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return type(tensor), tensor.layout, tensor.is_nested
    lazy = tensor.is_conj() or tensor.is_neg()
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, lazy


class Layouts:
    """Tensors that keep their identity may still change, as under `module.half()` or `requires_grad_()`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        self._signatures = list(map(signature_of, self._tensors))

    def __call__(self) -> bool:
        return list(map(signature_of, self._tensors)) == self._signatures
