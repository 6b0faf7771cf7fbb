"""What `Tensor.shape` gives while sizes are symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch


class Extents(tuple[int, ...]):
    """Passes for a `torch.Size`, which cannot hold symbolic numbers."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    @staticmethod
    def _make(items: Iterable[Any]) -> Any:
        """As for a named tuple, by which a returned one is made again."""
        items = tuple(items)
        return torch.Size(items) if all(type(item) is int for item in items) else Extents(items)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Extents(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Extents(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return repr(torch.Size(self))

    def numel(self) -> int:
        return math.prod(self)
