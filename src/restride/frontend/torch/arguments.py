"""A call's arguments taken apart: its tensors, its floats, and a key for all the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from restride.frontend.capture.sites import ATOMS
from restride.frontend.torch.ambient import usual_keys
from restride.frontend.torch.functions import INERT

_Tensor = torch.Tensor
_SMALLEST_FLOAT, _LARGEST_FLOAT = 1e-30, 6e4  # no conversion of these raises, or gives 0
_SEQUENCES = frozenset({list, tuple, torch.Size})


class Arguments:
    """With `takes_floats`, ordinary floats are operands, so that their values make no new program.

    It `is_foreign` if it has anything whose use may run other code, and `is_unique` if it has a generator.
    """

    is_foreign = is_unique = False

    def __init__(self, values: Iterable[Any], *, takes_floats: bool = False) -> None:
        self._takes_floats = takes_floats
        self._places: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self.floats: list[float] = []
        self.key: list[Any] = []
        self._take(values)

    def _take(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if issubclass(kind, _Tensor):
                at = self._places.setdefault(id(value), len(self.tensors))
                if at == len(self.tensors):
                    self.tensors.append(value)
                key += _Tensor, at
            elif kind is float or kind is np.float64:
                if self._takes_floats and _SMALLEST_FLOAT < abs(value) < _LARGEST_FLOAT and abs(value) != 1:
                    if value not in self.floats:
                        self.floats.append(float(value))
                    key += float, self.floats.index(value)
                else:
                    key += kind, value.hex()
            elif kind is complex:
                key += kind, repr(value)
            elif kind in ATOMS or kind in INERT or kind is np.int64 or (kind is type and value in ATOMS):
                key += kind, value
            elif kind in _SEQUENCES:
                key += kind, len(value)
                self._take(value)
            elif kind is slice:
                key.append(kind)
                self._take((value.start, value.stop, value.step))
            elif kind is torch.Generator:
                self.is_unique = True
            else:
                self.is_foreign = True


def substituted(value: Any, others: dict[int, torch.Tensor]) -> Any:
    """With other tensors, by the identity of those that it has."""
    if type(value) in (list, tuple):
        return type(value)([substituted(item, others) for item in value])
    if type(value) is slice:
        return slice(*substituted([value.start, value.stop, value.step], others))
    return others.get(id(value), value)


def copy_of(tensor: torch.Tensor, storages: dict[int, Any]) -> torch.Tensor:
    """With its strides, and sharing with other copies what it shares. `storages` has those that are copied already."""
    if not usual_keys(tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor.clone()
    storage = tensor.untyped_storage()
    copied = storages.get(id(storage)) or storages.setdefault(id(storage), [storage.clone()])
    copy = tensor.new_empty(0).detach().set_(copied[0], tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad) if tensor.is_leaf else _Computed.apply(copy, tensor)


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """Makes the first tensor no leaf, so that it may be written in place."""

    @staticmethod
    def forward(ctx: Any, copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(copy)
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None
